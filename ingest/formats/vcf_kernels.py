"""Kernels that parse the sample columns of a VCF. Cell i is `text[offsets[i]:offsets[i + 1]]`."""

import numpy as np
from numpy.typing import NDArray

from epiduck.common.arrays import Floats, Ints
from epiduck.udfs.core.jit import kernel

Bytes = NDArray[np.uint8]
Offsets = NDArray[np.int32]

NO_GENOTYPE, UNLISTED_ALLELE = 1, 2
_COLON, _COMMA, _DOT, _SLASH, _BAR, _ZERO = b":,./|0"


@kernel
def find_values(text: Bytes, offsets: Offsets, cells: Ints, field_indices: Ints, spans: Offsets) -> None:
    """Fill `spans` with each cell's field offsets. A span is empty if its field index is negative or out of range."""
    for row in range(len(cells)):
        offset, end, fields_to_skip = offsets[cells[row]], offsets[cells[row] + 1], field_indices[row]
        while fields_to_skip and offset < end:
            fields_to_skip -= text[offset] == _COLON
            offset += 1
        spans[row, 0] = offset
        while offset < end and text[offset] != _COLON:
            offset += 1
        spans[row, 1] = offset


@kernel
def read_counts(text: Bytes, spans: Offsets, starts: Ints, values: Floats) -> bool:
    """Parse lists of integers and dots into `values[starts[i]:starts[i + 1]]`. Returns False on other syntax."""
    count = 0
    for row in range(len(spans)):
        offset, end = spans[row, 0], spans[row, 1]
        while offset < end:
            first, value = offset, 0.0
            while offset < end and 0 <= np.int64(text[offset]) - _ZERO <= 9:
                value = 10 * value + (np.int64(text[offset]) - _ZERO)
                offset += 1
            if offset == first and text[offset] == _DOT:
                value, offset = np.nan, offset + 1
            if (
                offset == first
                or offset - first > 15
                or (offset < end and (text[offset] != _COMMA or offset + 1 == end))
            ):
                return False
            values[count] = value
            count, offset = count + 1, offset + 1
        starts[row + 1] = count
    return True


@kernel
def read_genotypes(
    text: Bytes, offsets: Offsets, field_indices: Ints, record: Ints, number: Ints, n_alts: Ints, dosages: Floats
) -> tuple[int, int, int]:
    """Fill `dosages`, alleles by samples, from the cells of one sample after another.

    A dosage is twice the allele's fraction of GT. If GT is partly missing, it is -1 if the rest has the allele, and
    otherwise NaN. Returns (error code, allele index, sample index).
    """
    for allele in range(dosages.shape[0]):
        row = record[allele]
        for sample in range(dosages.shape[1]):
            cell = sample * len(field_indices) + row
            offset, end, fields_to_skip = offsets[cell], offsets[cell + 1], field_indices[row]
            while fields_to_skip and offset < end:
                fields_to_skip -= text[offset] == _COLON
                offset += 1
            if offset < end and (text[offset] == _SLASH or text[offset] == _BAR):
                offset += 1
            ploidy, copies, missing = 0, 0, False
            while True:
                first, called = offset, 0
                while offset < end and offset - first < 9 and 0 <= np.int64(text[offset]) - _ZERO <= 9:
                    called = 10 * called + int(np.int64(text[offset]) - _ZERO)
                    offset += 1
                if offset == first:
                    missing = True
                    offset += offset < end and text[offset] == _DOT
                if called > n_alts[row]:
                    return UNLISTED_ALLELE, allele, sample
                ploidy, copies = ploidy + 1, copies + (called == number[allele])
                if offset == end or text[offset] == _COLON:
                    break
                if text[offset] != _SLASH and text[offset] != _BAR:
                    return NO_GENOTYPE, allele, sample
                offset += 1
            dosages[allele, sample] = (-1 if copies else np.nan) if missing else 2 * copies / ploidy
    return 0, 0, 0
