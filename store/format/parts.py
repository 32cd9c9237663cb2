"""The Parquet files of an assay: one row per feature, with a list over samples for each value.

A dense part lists every sample, with NaN for missing. A sparse part lists the samples that have a value. Rows are
sorted by feature number, so a range of features is a range of rows in every part.
"""

import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from epiduck.common import settings
from epiduck.common.arrays import Ints, make_contiguous
from epiduck.genomics.assays import Assay
from epiduck.genomics.matrix import scatter_cells
from epiduck.store.format.manifest import Part
from epiduck.udfs.core.sources import ARROW_TYPES

Values = Mapping[str, NDArray[Any]]
# Maps a file name in a manifest to its path.
FileLocator = Callable[[str], Path]

GROUP_CELLS, GROUP_ROWS = 2**19, 2**15
# An ingest merges dozens of staged parts at once, with a few row groups of each in memory.
INTERMEDIATE_GROUP_CELLS = 2**16
SAMPLE_INDEX_COLUMN = "sample_index"


def get_key_schema(assay: Assay) -> pa.Schema:
    return pa.schema({key: ARROW_TYPES[kind] for key, kind in assay.keys.items()})


def build_dense_rows(assay: Assay, keys: pa.Table, values: Values) -> pa.Table:
    """Build a dense part's rows from arrays of shape (features, samples)."""
    width = next(iter(values.values())).shape[1]
    return _build_rows(assay, keys, np.arange(len(keys) + 1) * width, values)


def build_sparse_rows(assay: Assay, keys: pa.Table, lengths: Ints, sample: NDArray[Any], values: Values) -> pa.Table:
    """Build a sparse part's rows from cells sorted by feature. `lengths` is each feature's cell count."""
    return _build_rows(assay, keys, np.concatenate([[0], np.cumsum(lengths)]), {SAMPLE_INDEX_COLUMN: sample, **values})


def _build_rows(assay: Assay, keys: pa.Table, offsets: Ints, values: Values) -> pa.Table:
    for name, cells in values.items():
        dtype = np.int32 if name == SAMPLE_INDEX_COLUMN else np.float32 if assay.single_precision else np.float64
        flat = np.ascontiguousarray(cells, dtype).ravel()
        elements = pa.Array.from_buffers(pa.from_numpy_dtype(dtype), len(flat), [None, pa.py_buffer(flat)])
        # Non-nullable lists need no definition level per value, so Parquet decodes them at close to memory speed.
        list_type = pa.list_(pa.field("element", elements.type, nullable=False))
        buffers = [None, pa.py_buffer(offsets.astype(np.int32))]
        lists = pa.Array.from_buffers(list_type, len(keys), buffers, children=[elements])
        keys = keys.append_column(pa.field(name, list_type, nullable=False), lists)
    return keys


def write_part(path: Path, assay: Assay, tables: Iterable[pa.Table], is_final: bool = True) -> None:
    """Write `tables` in row groups of similar size. An intermediate file (`is_final` false) is not compressed."""
    writer = None
    try:
        for table in tables:
            writer = writer or pq.ParquetWriter(
                path, table.schema, **_choose_encodings(assay, table.column_names, is_final)
            )
            if len(table):
                cell_count = sum(len(chunk.values) for chunk in table.columns[-1].chunks)
                group_count = max(
                    round(cell_count / (GROUP_CELLS if is_final else INTERMEDIATE_GROUP_CELLS)),
                    round(len(table) / GROUP_ROWS),
                    1,
                )
                writer.write_table(table, -(-len(table) // group_count))
    finally:
        if writer:
            writer.close()


def _choose_encodings(assay: Assay, names: list[str], is_final: bool) -> dict[str, Any]:
    keys = list(assay.keys)
    if not is_final:
        return {"compression": "none", "use_dictionary": False, "write_statistics": False}
    if SAMPLE_INDEX_COLUMN not in names:
        # Measurements compress poorly, and plain encoding is several times faster to read.
        return {"compression": dict.fromkeys(keys, "zstd"), "use_dictionary": False, "write_statistics": keys}
    return {"compression": "zstd", "write_statistics": keys}


def write_table(path: Path, table: pa.Table) -> str:
    pq.write_table(table, path, compression="zstd", use_dictionary=False, write_statistics=False)
    return path.name


def read_table(path: Path) -> pa.Table:
    with pq.ParquetFile(path) as file:
        return file.read(use_threads=False)


class PartReader:
    """Reads ranges of features from one part. Thread-safe and picklable."""

    def __init__(self, part: Part, path: Path, index: Ints | None) -> None:
        self.part, self.path, self._index = part, path, index
        self._metadata = pq.read_metadata(path)
        sizes = [self._metadata.row_group(group).num_rows for group in range(self._metadata.num_row_groups)]
        self._starts = np.concatenate([[0], np.cumsum(sizes)]).astype(np.int64)
        # Adjacent ranges share row groups, so an LRU cache lets each group be decoded once.
        self._slot = lru_cache(settings.get_thread_count() + 2)(_create_cache_slot)

    @classmethod
    def open(cls, part: Part, locate: FileLocator) -> PartReader:
        index = make_contiguous(read_table(locate(part.index))["feature"]).to_numpy() if part.index else None
        return cls(part, locate(part.file), index)

    def __reduce__(self) -> tuple[Any, ...]:
        return PartReader, (self.part, self.path, self._index)

    @property
    def is_contiguous(self) -> bool:
        """Whether row i holds feature i."""
        return self._index is None

    @property
    def index(self) -> Ints:
        """The feature number of each row."""
        return np.arange(self.part.rows) if self._index is None else self._index

    def read(self, columns: Sequence[str], features: Ints) -> Iterable[tuple[Ints, list[NDArray[Any]]]]:
        """Yield, per row group, the indices into the ascending `features` that it contains, and their values."""
        for targets, group, rows in self._locate_features(features):
            yield targets, self._read_values(group, tuple(columns), rows)

    def read_cells(self, columns: Sequence[str], features: Ints) -> Iterable[list[NDArray[Any]]]:
        """Yield, per row group, each stored cell's index into `features`, its sample's index, and its values."""
        for targets, group, rows in self._locate_features(features):
            offsets, *lists = self._get_decoded_group(group, tuple(columns))
            lengths = offsets[rows + 1] - offsets[rows]
            within_row = np.arange(lengths.sum()) - np.repeat(np.cumsum(lengths) - lengths, lengths)
            cells = np.repeat(offsets[rows], lengths) + within_row
            samples = [] if self.part.sparse else [within_row]
            yield [np.repeat(targets, lengths), *samples, *(values[cells] for values in lists)]

    def _locate_features(self, features: Ints) -> Iterable[tuple[Ints, int, Ints]]:
        """Yield, per row group, the indices into `features` that it contains, its number, and their rows in it."""
        if self._index is None or not self.part.rows:
            targets = np.arange(np.searchsorted(features, self.part.rows))
            rows = features[targets]
        else:
            rows = np.searchsorted(self._index, features)
            targets = np.flatnonzero(self._index[np.minimum(rows, len(self._index) - 1)] == features)
            rows = rows[targets]
        boundaries = np.searchsorted(rows, self._starts)
        for group in np.flatnonzero(np.diff(boundaries)):
            group_slice = slice(boundaries[group], boundaries[group + 1])
            yield targets[group_slice], int(group), rows[group_slice] - self._starts[group]

    def _get_decoded_group(self, group: int, columns: tuple[str, ...]) -> list[NDArray[Any]]:
        lock, decoded = self._slot(group, columns)
        with lock:
            if not decoded:
                decoded += self._decode_row_group(
                    group, [SAMPLE_INDEX_COLUMN, *columns] if self.part.sparse else list(columns)
                )
        return decoded

    def _read_values(self, group: int, columns: tuple[str, ...], rows: Ints) -> list[NDArray[Any]]:
        width = len(self.part.samples)
        offsets, *lists = self._get_decoded_group(group, columns)
        if not self.part.sparse:
            return [cells.reshape(-1, width)[as_slice(rows)] for cells in lists]
        blocks = [np.full((len(rows), width), np.nan) for _ in columns]
        scatter_cells(blocks, np.arange(len(rows)), offsets[rows], offsets[rows + 1], lists[0], lists[1:])
        return list(blocks)

    def _decode_row_group(self, group: int, columns: list[str]) -> list[NDArray[Any]]:
        # Reading through a small buffer keeps the pages in the processor's cache while they are decoded.
        with pq.ParquetFile(self.path, metadata=self._metadata, pre_buffer=False, buffer_size=2**16) as file:
            table = file.read_row_group(group, columns, use_threads=False)
        lists = [make_contiguous(table[column]) for column in columns]
        return [
            np.from_dlpack(lists[0].offsets).astype(np.int64),
            *(np.from_dlpack(list_array.values) for list_array in lists),
        ]


def _create_cache_slot(group: int, columns: tuple[str, ...]) -> tuple[Any, list[NDArray[Any]]]:
    return threading.Lock(), []


def as_slice(indices: Ints) -> Ints | slice:
    """Return `indices` as a slice if they are consecutive, since NumPy copies slices much faster."""
    if len(indices) and indices[-1] - indices[0] == len(indices) - 1 and (indices[1:] > indices[:-1]).all():
        return slice(indices[0], indices[-1] + 1)
    return indices
