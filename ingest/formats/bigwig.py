"""bigWig and bigBed files, decoded by oxbow."""

from collections.abc import Iterable, Iterator
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
lazy import oxbow

from epiduck.common.arrays import Ints
from epiduck.common.messages import EpiduckError
from epiduck.common.parallel import check_cancelled
from epiduck.genomics.builds import detect_build_from_contigs
from epiduck.genomics.chromosomes import normalise_chromosome
from epiduck.ingest.inputs import Input, make_read_error
from epiduck.ingest.tabular.cells import INTEGER, NUMBER, TEXT
from epiduck.store.write.sources import LongSource
from epiduck.udfs.intervals.index import IntervalIndex, expand_ranges

_BIGWIG_MAGIC, _BIGBED_MAGIC = bytes.fromhex("26fc8f88"), bytes.fromhex("ebf28987")
_BYTE_ORDERS: dict[bytes, Literal["little", "big"]] = {
    _BIGWIG_MAGIC: "little",
    _BIGWIG_MAGIC[::-1]: "big",
    _BIGBED_MAGIC: "little",
    _BIGBED_MAGIC[::-1]: "big",
}
_BATCH_ROWS = 2**18
# A query takes about as long as decoding this much of a file, so smaller gaps between windows are read through.
_QUERY_COST_BYTES = 2**14


def is_bigwig_or_bigbed(input_file: Input) -> bool:
    return input_file.head[:4] in _BYTE_ORDERS


def read_bigwig_or_bigbed(input_file: Input, within: IntervalIndex | None) -> LongSource:
    """The file's intervals, read lazily. With `within`, a bigWig is read only there and clipped to it."""
    source = LongSource(name=input_file.name, batches=())
    source.batches = _read_batches(input_file, source, within)
    return source


def _read_batches(input_file: Input, source: LongSource, within: IntervalIndex | None) -> Iterator[pa.Table]:
    _check_complete(input_file)
    is_bigwig = input_file.head[:4] in (_BIGWIG_MAGIC, _BIGWIG_MAGIC[::-1])
    for table in _coalesce_batches(_scan_file(input_file, is_bigwig, source, within)):
        try:
            columns = _convert_values(table["value"]) if is_bigwig else _split_bed_fields(table["rest"])
        except pa.ArrowInvalid as error:
            raise EpiduckError(f"{input_file.name}: the score column is not numeric ({error}).") from None
        start, end = pc.add(table["start"].cast(INTEGER), 1), table["end"].cast(INTEGER)
        yield pa.table({"chrom": table["chrom"], "start_pos": start, "end_pos": end, **columns})


def _scan_file(
    input_file: Input, is_bigwig: bool, source: LongSource, within: IntervalIndex | None
) -> Iterator[pa.RecordBatch]:
    """Yield oxbow's batches, which are 0-based, and set the build of `source`."""
    assert input_file.path
    path = str(input_file.path.absolute())
    open_file = oxbow.from_bigwig if is_bigwig else oxbow.from_bigbed
    try:
        scanner = open_file(path).scanner()
        lengths = scanner.chrom_sizes()
        source.attributes["build"] = detect_build_from_contigs(lengths)
        # A bigBed query would repeat an item in every window that it overlaps.
        if within and is_bigwig:
            max_gap = _QUERY_COST_BYTES * sum(length for _, length in lengths) // input_file.path.stat().st_size
            for name, windows in _group_windows(lengths, within, max_gap):
                region = f"{name}:[{windows[0, 0]},{windows[-1, 1]}]"
                for batch in map(pa.record_batch, scanner.scan_query(region, batch_size=_BATCH_ROWS)):
                    yield _clip_to_windows(batch, windows) if len(windows) > 1 else batch
        else:
            yield from map(pa.record_batch, scanner.scan(batch_size=_BATCH_ROWS))
    except KeyboardInterrupt, SystemExit, GeneratorExit:
        raise
    except BaseException as error:
        # oxbow reports corrupt data as a bare Exception or as a Rust panic, which derives from BaseException.
        raise make_read_error(input_file.name, error) from None


def _check_complete(input_file: Input) -> None:
    """From format version 4, the file ends with a copy of its magic number."""
    assert input_file.path
    magic = input_file.head[:4]
    version = int.from_bytes(input_file.head[4:6], _BYTE_ORDERS[magic])
    with input_file.path.open("rb") as file:
        if file.read(4) != magic:
            raise EpiduckError(f"{input_file.name} is a compressed bigWig or bigBed file. Decompress it first.")
        file.seek(-4, 2)
        if file.tell() < 64 or (version >= 4 and file.read() != magic):
            raise EpiduckError(f"{input_file.name} is truncated: the end-of-file magic number is missing.")


def _group_windows(
    lengths: Iterable[tuple[str, int]], within: IntervalIndex, max_gap: int
) -> Iterator[tuple[str, Ints]]:
    """The file's chromosome name and the 1-based (start, end) rows of each run of windows at most `max_gap` apart."""
    for name, length in lengths:
        windows = np.array(within.get_merged_ranges(normalise_chromosome(name)), np.int64).reshape(-1, 2)
        windows = windows[(windows[:, 0] <= length) & (windows[:, 1] >= np.maximum(windows[:, 0], 1))].clip(1, length)
        if len(windows):
            for group in np.split(windows, np.flatnonzero(windows[1:, 0] - windows[:-1, 1] > max_gap) + 1):
                yield name, group


def _clip_to_windows(batch: pa.RecordBatch, windows: Ints) -> pa.RecordBatch:
    """One row for each overlap of a 0-based interval with one of the sorted, disjoint `windows`."""
    starts, ends = (batch[name].to_numpy() for name in ("start", "end"))
    first = windows[:, 1].searchsorted(starts, "right")
    rows, window = expand_ranges(first, np.maximum(windows[:, 0].searchsorted(ends, "right") - first, 0))
    clipped = {
        "start": np.maximum(starts[rows], windows[window, 0] - 1),
        "end": np.minimum(ends[rows], windows[window, 1]),
    }
    columns = [clipped[name] if name in clipped else batch[name].take(rows) for name in batch.schema.names]
    return pa.record_batch(columns, batch.schema.names).cast(batch.schema)


def _coalesce_batches(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.Table]:
    """Concatenate the batches of small windows, since every table has a fixed cost downstream."""
    pending, row_count = [], 0
    for batch in batches:
        check_cancelled()
        pending.append(batch)
        row_count += batch.num_rows
        if row_count >= _BATCH_ROWS:
            yield pa.Table.from_batches(pending).combine_chunks()
            pending, row_count = [], 0
    if row_count:
        yield pa.Table.from_batches(pending).combine_chunks()


def _convert_values(values: pa.ChunkedArray) -> dict[str, pa.ChunkedArray]:
    # The shortest decimal that round-trips the 32-bit value is the one that was written.
    return {"score": values.cast(TEXT).cast(NUMBER)}


def _split_bed_fields(rest: pa.ChunkedArray) -> dict[str, pa.ChunkedArray]:
    """BED's fourth to sixth fields, from the tab-separated text after the interval. Absent or "." is NULL."""
    fields = pc.extract_regex(rest, r"^(?P<name>[^\t]*)\t?(?P<score>[^\t]*)\t?(?P<strand>[^\t]*)").flatten()
    name, score, strand = (pc.if_else(pc.is_in(field, pa.array(["", "."])), None, field) for field in fields)
    return {"name": name, "score": score.cast(NUMBER), "strand": strand}
