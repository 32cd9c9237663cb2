"""Conversion of an aggregate's list arguments to runs, sorted so that rounding is independent of row order."""

from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from epiduck.common.arrays import Floats, Ints, flatten_lists, to_arrow, to_floats
from epiduck.common.messages import EpiduckError
from epiduck.udfs.core.jit import kernel
from epiduck.udfs.stats.moments import GroupedRuns


def align_lists(**lists: pa.Array) -> tuple[Ints, list[pa.Array]]:
    """The offsets that the named lists share, and the elements of each. A row with a NULL list is empty."""
    is_valid = np.all([np.asarray(array.is_valid()) for array in lists.values()], axis=0)
    if not is_valid.all():
        lists = {name: array.take(pa.array(np.arange(len(is_valid)), mask=~is_valid)) for name, array in lists.items()}
    (first, (offsets, _)), *others = parts = [(name, flatten_lists(array)) for name, array in lists.items()]
    for name, (other_offsets, _) in others:
        for row in np.flatnonzero(other_offsets != offsets)[:1]:
            raise EpiduckError(
                f"{first} has {offsets[row] - offsets[row - 1]} elements and "
                f"{name} has {other_offsets[row] - other_offsets[row - 1]}. "
                "The lists must have equal lengths, with one element per sample."
            )
    return offsets, [elements for _, (_, elements) in parts]


def get_row_indices(offsets: Ints) -> Ints:
    return np.repeat(np.arange(len(offsets) - 1), np.diff(offsets))


def encode_indicators(name: str, flags: pa.Array) -> Ints:
    """1 for true, 0 for false and -1 for NULL."""
    values = to_floats(flags)
    missing = np.isnan(values)
    for invalid_value in values[(values != 0) & (values != 1) & ~missing][:1]:
        raise EpiduckError(
            f"{name} has the value {invalid_value:g}. It must be true or false, as in tissue = 'tumour'."
        )
    return np.asarray((values == 1).astype(np.int64) - missing)


def encode_labels(labels: pa.Array) -> tuple[Ints, pa.Array]:
    """Each label's index among the sorted distinct labels, or -1 for NULL, and those labels."""
    names = labels.unique().drop_null().sort()
    return np.array(pc.index_in(labels, names).fill_null(-1), np.int64), names


def split_by_case(value: pa.Array, is_case: pa.Array, name: str = "value") -> GroupedRuns:
    offsets, (values, flags) = align_lists(**{name: value, "is_case": is_case})
    return _build_sorted_runs(offsets, to_floats(values), encode_indicators("is_case", flags), 2)


def split_by_label(value: pa.Array, label: pa.Array) -> tuple[GroupedRuns, Ints, pa.Array]:
    """Each row's groups in order of label, and for each row and group, its label's index among the labels."""
    offsets, (values, labels) = align_lists(value=value, label=label)
    codes, names = encode_labels(labels)
    numbers, original_codes = reindex_within_rows(offsets, codes)
    return _build_sorted_runs(offsets, to_floats(values), numbers, original_codes.shape[1]), original_codes, names


def reindex_within_rows(offsets: Ints, codes: Ints) -> tuple[Ints, Ints]:
    """Renumber `codes` from 0 within each row. Also return the original code of each row and number."""
    has_label, size = codes >= 0, codes.max(initial=0) + 1
    coded = pa.array(get_row_indices(offsets)[has_label] * size + codes[has_label]).dictionary_encode()
    cells, cell = np.unique(coded.dictionary, return_inverse=True)
    row, code = np.divmod(cells, size)
    number = np.arange(len(cells)) - np.searchsorted(row, row)
    numbers, original_codes = codes.copy(), np.zeros((len(offsets) - 1, number.max(initial=0) + 1), np.int64)
    numbers[has_label], original_codes[row, number] = number[cell][np.asarray(coded.indices)], code
    return numbers, original_codes


def compute_differences(x: pa.Array, y: pa.Array) -> GroupedRuns:
    offsets, (first, second) = align_lists(x=x, y=y)
    with np.errstate(invalid="ignore"):
        return _build_sorted_runs(offsets, to_floats(first) - to_floats(second), np.zeros(len(first), np.int64), 1)


def get_complete_pairs(x: pa.Array, y: pa.Array) -> tuple[Floats, Floats, Ints]:
    offsets, (first, second) = align_lists(x=x, y=y)
    # Complex numbers sort by their real part, then their imaginary part.
    pairs = np.column_stack([to_floats(first), to_floats(second)]).view(np.complex128)[:, 0]
    complete = ~np.isnan(pairs)
    pairs, offsets = pairs[complete], np.append(0, np.cumsum(complete))[offsets]
    for start, stop in pairwise(offsets.tolist()):
        pairs[start:stop].sort()
    return pairs.real.copy(), pairs.imag.copy(), offsets


def build_struct_lists(offsets: Ints, **fields: object) -> pa.Array:
    """One list of structs for each row."""
    arrays = [to_arrow(values) for values in fields.values()]
    return pa.LargeListArray.from_arrays(offsets, pa.StructArray.from_arrays(arrays, names=list(fields)))


def _build_sorted_runs(offsets: Ints, values: Floats, groups: Ints, n_groups: int) -> GroupedRuns:
    grouped, bounds = np.empty(len(values)), np.zeros((len(offsets) - 1, n_groups + 1), np.int64)
    size = _partition_by_group(offsets, values, groups, grouped, bounds)
    needs_sort = np.diff(bounds) > 1
    for start, stop in zip(bounds[:, :-1][needs_sort].tolist(), bounds[:, 1:][needs_sort].tolist(), strict=True):
        grouped[start:stop].sort()
    return GroupedRuns(grouped[:size], bounds)


@kernel
def _partition_by_group(offsets: Ints, values: Floats, groups: Ints, grouped: Floats, bounds: Ints) -> int:
    size = 0
    for i in range(len(bounds)):
        ends = bounds[i, 1:]
        for j in range(offsets[i], offsets[i + 1]):
            if groups[j] >= 0 and values[j] == values[j]:
                ends[groups[j]] += 1
        # `ends` is the write cursor of a counting sort: it begins at each group's start offset.
        bounds[i, 0] = size
        for g in range(len(ends)):
            ends[g], size = size, size + ends[g]
        for j in range(offsets[i], offsets[i + 1]):
            if groups[j] >= 0 and values[j] == values[j]:
                grouped[ends[groups[j]]] = values[j]
                ends[groups[j]] += 1
    return size
