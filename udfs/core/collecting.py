"""A query's long rows as a Matrix. They stream in from DuckDB, and their values go to temporary files."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from epiduck.common.arrays import (
    Floats,
    Ints,
    count_occurrences,
    find_distinct_rows,
    find_run_starts,
    make_contiguous,
    to_floats,
)
from epiduck.common.messages import EpiduckError
from epiduck.common.parallel import split_range
from epiduck.common.spill import SpilledArray
from epiduck.genomics.assays import Assay
from epiduck.genomics.matrix import BLOCK_CELLS, Matrix, scatter_cells

PACKED_ROWS = 2**17


class RowCollector:
    """Run-length encoded rows. The rows of a run share their feature and attributes, which are stored once."""

    def __init__(self, assay: Assay) -> None:
        self.assay = assay
        self._chunks: list[pa.StructArray] = []
        self._pending_rows = 0
        self._lock = threading.Lock()
        self._run_keys: list[pa.Table] = []
        self._lengths: list[Ints] = []
        self._ids: dict[str | None, int] = {}
        self._sample = SpilledArray(np.int32)
        self._values: dict[str, SpilledArray] = {}

    def add_chunk(self, chunk: pa.StructArray) -> None:
        with self._lock:
            self._chunks.append(chunk)
            self._pending_rows += len(chunk)
            if self._pending_rows >= PACKED_ROWS:
                self._pack_chunks()

    def _pack_chunks(self) -> None:
        rows = pa.Table.from_struct_array(pa.concat_arrays(self._chunks))
        self._chunks, self._pending_rows = [], 0
        rows = rows.rename_columns([name.lower() for name in rows.column_names])
        run_keys = rows.select(
            [name for name in rows.column_names if name in (*self.assay.keys, *self.assay.attributes)]
        )
        starts = find_run_starts(run_keys)
        self._run_keys.append(run_keys.take(starts))
        self._lengths.append(np.diff(starts, append=len(rows)))
        value_names = [*self.assay.values, *["_row"] * bool(self.assay.counter)]
        for name, column in zip(rows.column_names, rows.columns, strict=True):
            if name in self._values or (name in value_names and column.null_count < len(column)):
                values = np.asarray(column) if column.type == pa.float32() else to_floats(column)
                if name not in self._values:
                    self._values[name] = SpilledArray(values.dtype)
                    self._values[name].pad_to_size(self._sample.size)
                self._values[name].append(values)
        coded = make_contiguous(rows["sample_id"]).cast(pa.string()).dictionary_encode(null_encoding="encode")
        numbers = [self._ids.setdefault(name, len(self._ids)) for name in coded.dictionary.to_pylist()]
        self._sample.append(np.array(numbers, np.int32).take(coded.indices.to_numpy()))

    def get_run_keys(self) -> pa.Table:
        """The keys and attributes of every run."""
        if self._chunks:
            self._pack_chunks()
        return pa.concat_tables(self._run_keys)

    def build_matrix(
        self, name: str, keys: pa.Table, attributes: dict[str, str | None], column_names: Sequence[str]
    ) -> Matrix:
        """`keys` has a row for each run, and `column_names` lists the relation's columns."""
        assay, sample, values = self.assay, self._sample, self._values
        if None in self._ids:
            raise EpiduckError(f"{name} has rows with no sample_id.")
        ids = sorted(map(str, self._ids))
        # An all-NULL column counts as absent, unless it is the assay's own measure.
        for column_name in {next(iter(assay.values)), *assay.derived}.intersection(column_names) - values.keys():
            values[column_name] = SpilledArray(np.float32)
            values[column_name].pad_to_size(sample.size)
        features, feature = find_distinct_rows(keys)
        lengths = np.concatenate(self._lengths)
        if assay.counter and assay.counter not in keys.column_names:
            feature_by_cell = np.repeat(feature, lengths)
            count = count_occurrences(feature_by_cell * len(ids) + sample.map_values(), values["_row"].map_values())
            features, feature = find_distinct_rows(
                features.take(feature_by_cell).append_column(assay.counter, pa.array(count))
            )
            lengths = np.ones(sample.size, np.int64)
        order, ends = np.argsort(feature, kind="stable"), np.cumsum(lengths)
        cells = _CollectedCells(assay, feature[order], (ends - lengths)[order], ends[order], sample, values, len(ids))
        columns = np.array([self._ids[column_name] for column_name in ids], np.int64)
        matrix = Matrix(name, features, ids, attributes, cells, np.arange(len(features)), columns)
        cells.reject_duplicates(matrix)
        return matrix


@dataclass
class _CollectedCells:
    """Runs of cells, sorted by their feature."""

    assay: Assay
    feature: Ints
    starts: Ints
    ends: Ints
    sample: SpilledArray
    values: dict[str, SpilledArray]
    n_samples: int

    def has_value(self, value: str) -> bool:
        derived = self.assay.derived.get(value)
        return value in self.values or (derived is not None and derived.source in self.values)

    def is_stored(self, value: str) -> bool:
        return value in self.values

    def read_blocks(self, values: Sequence[str], rows: Ints, columns: Ints) -> list[Floats]:
        derived = [None if value in self.values else self.assay.derived[value] for value in values]
        stored = [
            self.values[derivation.source if derivation else value].map_values()
            for value, derivation in zip(values, derived, strict=True)
        ]
        blocks = (block.take(columns, axis=1) for block in self._fill_blocks(stored, rows))
        return [
            derivation.compute(block) if derivation else block
            for block, derivation in zip(blocks, derived, strict=True)
        ]

    def reject_duplicates(self, matrix: Matrix) -> None:
        def count_filled(run: slice) -> Ints:
            [block] = self._fill_blocks([np.broadcast_to(1.0, self.sample.size)], matrix.rows[run])
            return np.asarray(np.count_nonzero(block == 1, axis=1))

        filled_counts = np.concatenate(
            [count_filled(run) for run in split_range(len(matrix.rows), 1 + BLOCK_CELLS // self.n_samples)]
        )
        for row in np.flatnonzero(filled_counts < np.bincount(self.feature, self.ends - self.starts))[:1]:
            key = ":".join(map(str, matrix.features.slice(row, 1).to_pylist()[0].values()))
            raise EpiduckError(f"{matrix.name} has more than one row for a sample at {key}. Keep one of each.")

    def _fill_blocks(self, values: Sequence[NDArray[Any]], rows: Ints) -> list[Floats]:
        blocks = [np.full((len(rows), self.n_samples), np.nan) for _ in values]
        if len(rows) and values:
            runs = np.arange(*np.searchsorted(self.feature, [rows[0], rows[-1] + 1]))
            targets = np.searchsorted(rows, self.feature[runs])
            is_requested = rows[targets] == self.feature[runs]
            runs = runs[is_requested]
            scatter_cells(
                blocks, targets[is_requested], self.starts[runs], self.ends[runs], self.sample.map_values(), values
            )
        return list(blocks)
