"""Illumina's IDAT version 3: one colour channel of one array.

The file is `IDAT`, an int64 version, an int32 count of fields, then a uint16 code and an int64 offset for each.
Everything is little-endian. Every count and offset is checked against the file's size before it is used.
"""

from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from epiduck.common.messages import EpiduckError
from epiduck.ingest.inputs import Input, make_read_error

# The largest methylation array, EPICv2, takes 14 MB.
MAX_BYTES = 256 * 2**20
_CHUNK_BYTES = 16 * 2**20

_COUNT, _ADDRESSES, _SD, _MEAN, _BEADS, _BARCODE, _CHIP_TYPE, _POSITION = 1000, 102, 103, 104, 107, 402, 403, 404
_FIELD = np.dtype([("code", "<u2"), ("offset", "<i8")])


@dataclass(frozen=True)
class Idat:
    addresses: NDArray[np.int32]
    mean: NDArray[np.uint16]
    sd: NDArray[np.uint16] | None
    n_beads: NDArray[np.uint8] | None
    barcode: str | None
    chip_type: str | None
    position: str | None


def read_idat(input_file: Input) -> Idat:
    try:
        with input_file.open() as stream:
            chunks = list(islice(iter(lambda: stream.read(_CHUNK_BYTES), b""), MAX_BYTES // _CHUNK_BYTES + 1))
    except OSError as error:
        raise make_read_error(input_file.name, error) from None
    if sum(map(len, chunks)) > MAX_BYTES:
        raise EpiduckError(
            f"{input_file.name} contains more than {MAX_BYTES >> 20} MB, which is too large for a methylation array."
        )
    return parse_idat(b"".join(chunks), input_file.name)


def parse_idat(data: bytes, name: str) -> Idat:
    def make_error(fault: str) -> EpiduckError:
        return EpiduckError(f"{name} is corrupt or truncated: {fault}. Copy or download it again.")

    spans: list[tuple[int, int, str]] = []

    def read_array(label: str, dtype: Any, count: int, offset: int) -> NDArray[Any]:
        end = offset + count * np.dtype(dtype).itemsize
        if not 0 <= offset <= end <= len(data):
            raise make_error(f"its {label} would lie outside its {len(data):,} bytes")
        for start, stop, other in spans:
            if offset < stop and start < end:
                raise make_error(f"its {label} would overlap its {other}")
        spans.append((offset, end, label))
        return np.frombuffer(data, dtype, count, offset)

    def read_field(label: str, code: int, dtype: str, count: int) -> NDArray[Any]:
        if code not in offsets:
            raise make_error(f"it has no {label}")
        return read_array(label, dtype, count, offsets[code])

    def read_text(label: str, code: int) -> str | None:
        if code not in offsets:
            return None
        # The length comes first, in groups of 7 bits.
        length = 0
        for byte_index in range(5):
            byte = int(read_array(label, "u1", 1, offsets[code] + byte_index)[0])
            length |= (byte & 0x7F) << 7 * byte_index
            if byte < 0x80:
                break
        return read_array(label, "u1", length, offsets[code] + byte_index + 1).tobytes().decode(errors="replace")

    if data[:4] != b"IDAT":
        raise EpiduckError(f"{name} is not an IDAT file: it does not start with 'IDAT'.")
    [(_, version, n_fields)] = read_array("header", "S4,<i8,<i4", 1, 0).tolist()
    if version != 3:
        raise EpiduckError(
            f"{name} is IDAT version {version}. Methylation arrays use version 3; expression arrays use version 1."
        )
    offsets: dict[int, int] = dict(read_array("list of fields", _FIELD, min(n_fields, 2**16), 16).tolist())
    count = int(read_field("count of addresses", _COUNT, "<i4", 1)[0])
    if count < 1:
        raise make_error(f"it declares {count:,} addresses")
    addresses = read_field("addresses", _ADDRESSES, "<i4", count)
    # Scanners write addresses in ascending order, which makes this check one pass.
    ordered = addresses if (addresses[1:] > addresses[:-1]).all() else np.unique(addresses)
    if len(ordered) < count or ordered[0] < 0:
        raise make_error("its addresses are negative or repeated")
    return Idat(
        addresses,
        read_field("intensities", _MEAN, "<u2", count),
        read_field("standard deviations", _SD, "<u2", count) if _SD in offsets else None,
        read_field("bead counts", _BEADS, "u1", count) if _BEADS in offsets else None,
        read_text("barcode", _BARCODE),
        read_text("chip type", _CHIP_TYPE),
        read_text("position", _POSITION),
    )
