"""Arrow to NumPy and back. Missing is NaN in NumPy and NULL in Arrow."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

type Floats = NDArray[np.float64]
type Ints = NDArray[np.int64]
type Bools = NDArray[np.bool_]
# A result by column name: NumPy or Arrow arrays, lists, or one value for every row.
type Columns = Mapping[str, Any]


def make_contiguous(array: pa.Array | pa.ChunkedArray) -> pa.Array:
    if not isinstance(array, pa.ChunkedArray):
        return array
    return array.chunk(0) if array.num_chunks == 1 else array.combine_chunks()


def to_floats(array: pa.Array | pa.ChunkedArray) -> Floats:
    """Numbers or booleans as a writable array, because numba compiles again for read-only ones."""
    return np.array(make_contiguous(array).cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False))


def flatten_lists(lists: pa.Array) -> tuple[Ints, pa.Array]:
    """Offsets and elements of a list array: row i is elements[offsets[i]:offsets[i + 1]], empty if NULL."""
    offsets = np.zeros(len(lists) + 1, np.int64)
    np.cumsum(lists.value_lengths().fill_null(0).to_numpy(), out=offsets[1:])
    return offsets, lists.flatten()


def decode_notes(codes: NDArray[Any], reasons: Sequence[str | None]) -> pa.Array:
    """The `note` column, from a kernel's codes that index `reasons`."""
    return pa.array(reasons, pa.string()).take(codes.astype(np.int64))


def find_run_starts(keys: pa.Table) -> Ints:
    """The rows that differ from the row before them."""
    is_start = np.arange(len(keys)) == 0
    for values in (column for column in keys.columns if column.null_count < len(column)):
        after, before = values[1:], values[:-1]
        differs = pc.not_equal(after, before)
        if values.null_count:
            differs = pc.coalesce(differs, pc.xor(after.is_null(), before.is_null()))
        is_start[1:] |= np.asarray(differs, bool)
    return np.flatnonzero(is_start)


def find_distinct_rows(keys: pa.Table) -> tuple[pa.Table, Ints]:
    """The distinct rows, sorted, and the index of each input row among them."""
    # Hashing first leaves only the distinct rows to sort.
    code, count = np.zeros(len(keys), np.int64), min(len(keys), 1)
    for values in keys.columns:
        coded = make_contiguous(values).dictionary_encode(null_encoding="encode")
        if count > 1:
            coded = pa.array(code * len(coded.dictionary) + np.asarray(coded.indices)).dictionary_encode()
        code, count = np.asarray(coded.indices).astype(np.int64), len(coded.dictionary)
    representative = np.empty(count, np.int64)
    representative[code] = np.arange(len(code))
    distinct = keys.take(representative)
    order = np.asarray(pc.sort_indices(distinct, [(name, "ascending") for name in keys.column_names]))
    rank_by_code = np.empty(count, np.int64)
    rank_by_code[order] = np.arange(count)
    return distinct.take(order), rank_by_code[code]


def count_occurrences(groups: Ints, order: Ints) -> Ints:
    """Each element's number, from 1, among those of its group when they are taken in `order`."""
    ranked = np.lexsort((order, groups))
    index = np.arange(len(ranked))
    first = np.maximum.accumulate(np.where(np.diff(groups[ranked], prepend=-1) != 0, index, 0))
    count = np.empty(len(ranked), np.int64)
    count[ranked] = index - first + 1
    return count


def to_arrow(values: Any) -> pa.Array:
    """An Arrow array with NULL for NaN, which DuckDB would order above every number."""
    if isinstance(values, pa.Array | pa.ChunkedArray):
        array = make_contiguous(values)
        return to_arrow(to_floats(array)) if pa.types.is_floating(array.type) else array
    if isinstance(values, np.ndarray) and values.ndim == 2:
        offsets = np.arange(len(values) + 1) * values.shape[1]
        return pa.LargeListArray.from_arrays(offsets, to_arrow(values.ravel()))
    return pa.array(values, from_pandas=True)


def to_struct(columns: Columns | pa.Table, names: Sequence[str]) -> pa.Array:
    """The named columns as one struct array, with single values repeated down their column."""
    values = [columns[name] for name in names]
    single = [value is None or np.isscalar(value) for value in values]
    size = next((len(value) for value, is_single in zip(values, single, strict=True) if not is_single), 1)
    arrays = [
        pa.repeat(to_arrow([value])[0], size) if is_single else to_arrow(value)
        for value, is_single in zip(values, single, strict=True)
    ]
    return pa.StructArray.from_arrays(arrays, names=list(names))
