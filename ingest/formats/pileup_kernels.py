"""Kernels that count bases in samtools pileups. A CSV parser cannot be used, because quotes, dots and # are data."""

import numpy as np
from numpy.typing import NDArray

from epiduck.common.arrays import Ints
from epiduck.udfs.core.jit import kernel

Bytes = NDArray[np.uint8]

ERROR_MESSAGES = (
    None,
    "the column count differs from that of the first line",
    "the position, the reference base or a depth is invalid",
    "the bases are not in pileup notation",
    "the depth differs from the number of bases or of their qualities",
)
# The slots of a sample's counts after A, C, G and T.
AS_REFERENCE, OTHER = 4, 5
_SKIP, _READ_START, _INDEL, _BRACKET, _INVALID = range(6, 11)
_BYTE_CLASSES = np.full(256, _INVALID, np.uint8)
for _letters, _code in (
    *((base + base.lower(), offset) for offset, base in enumerate("ACGT")),
    (".,=", AS_REFERENCE),
    # Deleted and skipped bases, and ambiguous ones, are reads of no allele.
    ("*#<>NRYSWKMBDHVnryswkmbdhv", OTHER),
    ("$", _SKIP),
    ("^", _READ_START),
    ("+-", _INDEL),
    ("[", _BRACKET),
):
    _BYTE_CLASSES[list(_letters.encode())] = _code
_TAB, _LINE_FEED, _ZERO, _CLOSING = b"\t\n0]"


@kernel
def count_bases(text: Bytes, stride: int, sites: Ints, counts: NDArray[np.int32]) -> tuple[int, int, int]:
    """Fill a row for each line of `text`, which ends in a line feed. Each sample has `stride` columns.

    `sites` gets the line's number, the start and end of its chromosome in `text`, its position and its reference
    base; `counts` is lines by samples by slots. Returns (rows filled, error code, line index).
    """
    tab_offsets = np.empty(4 + stride * counts.shape[1], np.int64)
    row, line, start = 0, 0, 0
    while start < len(text):
        columns, end = 0, start
        tab_offsets[0] = start - 1
        while text[end] != _LINE_FEED:
            if text[end] == _TAB:
                columns += 1
                if columns == len(tab_offsets) - 1:
                    return row, 1, line
                tab_offsets[columns] = end
            end += 1
        tab_offsets[columns + 1] = end
        if end > start:
            if columns != len(tab_offsets) - 2:
                return row, 1, line
            position = _parse_integer(text, tab_offsets[1] + 1, tab_offsets[2])
            if position < 1 or tab_offsets[1] == start or tab_offsets[3] - tab_offsets[2] != 2:
                return row, 2, line
            sites[row, 0], sites[row, 1], sites[row, 2] = line, start, tab_offsets[1]
            sites[row, 3], sites[row, 4] = position, text[tab_offsets[2] + 1]
            for sample in range(counts.shape[1]):
                error_code = _count_sample(text, tab_offsets, 3 + stride * sample, counts[row, sample])
                if error_code:
                    return row, error_code, line
            row += 1
        line, start = line + 1, end + 1
    return row, 0, line


@kernel
def _count_sample(text: Bytes, tab_offsets: Ints, column: int, counts: NDArray[np.int32]) -> int:
    depth = _parse_integer(text, tab_offsets[column] + 1, tab_offsets[column + 1])
    offset, end = tab_offsets[column + 1] + 1, tab_offsets[column + 2]
    if depth <= 0:
        return 2 if depth else 4 * (end - offset > 1)
    reads = 0
    while offset < end:
        byte_class = _BYTE_CLASSES[text[offset]]
        offset += 1
        if byte_class <= OTHER:
            counts[byte_class] += 1
            reads += 1
        elif byte_class == _READ_START:
            offset += 1
        elif byte_class == _INDEL:
            digits = offset
            while offset < end and 0 <= np.int64(text[offset]) - _ZERO <= 9:
                offset += 1
            offset += max(_parse_integer(text, digits, offset), 0)
        elif byte_class == _BRACKET:
            while offset < end and text[offset - 1] != _CLOSING:
                offset += 1
        elif byte_class == _INVALID:
            return 3
    return 3 if offset > end else 4 * (reads != depth or tab_offsets[column + 3] - end - 1 != depth)


@kernel
def _parse_integer(text: Bytes, start: int, end: int) -> int:
    """The non-negative integer in `text[start:end]`, or -1 if it is invalid."""
    if not 0 < end - start <= 12:
        return -1
    value = 0
    for offset in range(start, end):
        digit = np.int64(text[offset]) - _ZERO
        if not 0 <= digit <= 9:
            return -1
        value = 10 * value + int(digit)
    return value
