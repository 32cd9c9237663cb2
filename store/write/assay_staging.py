"""Converting an assay's inputs to staged parts in bounded memory."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from epiduck.common.arrays import Bools, Ints, to_floats
from epiduck.common.messages import EpiduckError
from epiduck.genomics.assays import Assay
from epiduck.store.format import files, parts
from epiduck.store.format.manifest import Origin, Part
from epiduck.store.format.transactions import Transaction
from epiduck.store.write.numbering import FeatureEncoder, StringEncoder
from epiduck.store.write.sources import LongSource, Source, WideSource, WriteSummary

# The number of cells that are sorted in memory at once.
LONG_RUN_CELLS = 2**22
WIDE_RUN_CELLS = 2**24
FLUSH_BLOCKS = 16
# Attributes that must be uniform within a table but are not exposed as columns.
HIDDEN_ATTRIBUTES = ("normalisation", "context")


@dataclass
class StagedPart:
    part: Part
    index: Ints
    # Whether the file has the encoding of a committed part.
    is_final: bool = False


@dataclass
class _CellBatch:
    """Consecutive rows of a long input, with features and samples as numbers."""

    source: Source
    first_row: int
    feature: Ints
    sample: Ints
    values: dict[str, NDArray[Any]]


def get_part_layout(part: Part) -> tuple[Any, ...]:
    """Return the part's columns and attributes. Only parts with equal layouts can be merged."""
    return tuple(part.columns), tuple(sorted(part.attributes.items()))


class AssayStager:
    def __init__(self, transaction: Transaction, assay: Assay, features: FeatureEncoder, summary: WriteSummary) -> None:
        self.transaction, self.assay, self.features, self.summary = transaction, assay, features, summary
        self._source_samples: list[tuple[Source, list[str]]] = []
        self._staged_parts: list[StagedPart] = []
        # The number of non-missing cells read for each sample.
        self.cell_counts: Counter[str] = Counter()
        self._samples = StringEncoder()
        self._pending_batches: dict[tuple[Any, ...], list[_CellBatch]] = defaultdict(list)

    def add_source(self, source: Source) -> None:
        samples = self._add_wide(source) if isinstance(source, WideSource) else self._add_long(source)
        if not samples:
            raise EpiduckError(f"{source.name} has no rows of data.")
        self._source_samples.append((source, samples))

    @property
    def origins(self) -> list[Origin]:
        return [Origin(source.name, source.sha256, samples=samples) for source, samples in self._source_samples]

    def finish_parts(self) -> list[StagedPart]:
        while self._pending_batches:
            self._spill_batches(self._pending_batches.popitem()[1])
        return self._staged_parts

    def describe_feature(self, feature: int) -> str:
        return ":".join(str(column[feature]) for column in self.features.table.columns)

    def _select_keys(self, table: pa.Table) -> pa.Table:
        return table.select(list(self.assay.keys)).cast(parts.get_key_schema(self.assay))

    def _get_attributes(self, source: Source) -> dict[str, str | None]:
        names = [*self.assay.attributes, *(name for name in HIDDEN_ATTRIBUTES if name in source.attributes)]
        return {name: source.attributes.get(name) for name in names}

    def _count_cells(self, values: parts.Values) -> Bools | None:
        """Add a block's cells to the summary. Return the mask of the missing ones, or None if there are none."""
        missing: Bools = np.isnan(next(iter(values.values())))
        self.summary.rows_read += missing.size
        self.summary.rows_missing += (missing_count := int(np.count_nonzero(missing)))
        return missing if missing_count else None

    def _add_wide(self, source: WideSource) -> list[str]:
        keys: list[pa.Table] = []
        columns: list[str] = []
        flushes: list[Future[None]] = []
        sample_counts = np.zeros(len(source.samples), np.int64)

        def iter_tables() -> Iterator[pa.Table]:
            for block_keys, block_values in source.blocks:
                values = {name: block_values[name] for name in self.assay.values if name in block_values}
                columns[:] = values
                keys.append(self._select_keys(block_keys))
                missing = self._count_cells(values)
                sample_counts[:] += len(block_keys) - (0 if missing is None else missing.sum(axis=0, dtype=np.int32))
                yield parts.build_dense_rows(self.assay, keys[-1], values)
                if len(keys) % FLUSH_BLOCKS == 0:
                    flushes.append(flusher.submit(files.sync_path, path))

        path = self.transaction.allocate_file()
        # Syncing in the background overlaps disk writes with parsing, which shortens the commit.
        with ThreadPoolExecutor(1) as flusher:
            parts.write_part(path, self.assay, iter_tables())
        for flush in flushes:
            flush.result()
        cell_count = int(sample_counts.sum())
        self.cell_counts.update(dict(zip(source.samples, sample_counts.tolist(), strict=True)))
        if not sum(map(len, keys)):
            return []
        if len(set(source.samples)) < len(source.samples):
            duplicate_sample = next(
                sample for position, sample in enumerate(source.samples) if sample in source.samples[:position]
            )
            raise EpiduckError(f"{source.name} has more than one column for sample {duplicate_sample}; remove one.")
        index = self.features.encode_keys(pa.concat_tables(keys), source.distinct)
        part = Part(path.name, len(index), list(source.samples), columns, self._get_attributes(source))
        if (np.diff(index) > 0).all():
            self._staged_parts.append(StagedPart(replace(part, cells=cell_count), index, is_final=True))
        else:
            self._sort_wide(source, part, index)
        return source.samples

    def _sort_wide(self, source: WideSource, part: Part, index: Ints) -> None:
        """Split a part whose features are out of order into sorted runs, which are merged like other staged parts."""
        row_offset = 0
        with pq.ParquetFile(self.transaction.locate_file(part.file)) as file:
            for batch in file.iter_batches(max(WIDE_RUN_CELLS // len(part.samples), 1)):
                run = index[row_offset : row_offset + len(batch)]
                order, path = np.argsort(run, kind="stable"), self.transaction.allocate_file()
                repeats = np.flatnonzero(np.diff(run[order]) == 0)
                if len(conflicts := repeats[_compare_rows(batch, part.columns, order[repeats], order[repeats + 1])]):
                    position = conflicts[np.argmin(order[conflicts + 1])]
                    first, second = (source.describe_row(row_offset + int(row)) for row in order[position:][:2])
                    raise EpiduckError(
                        f"{source.name}, {second}: {self.describe_feature(run[order[position]])} is also in {first}, "
                        "with different values; remove one row."
                    )
                order = np.delete(order, repeats + 1)
                row_offset += len(batch)
                parts.write_part(path, self.assay, [pa.Table.from_batches([batch]).take(order)])
                self._staged_parts.append(StagedPart(replace(part, file=path.name, rows=len(order)), run[order]))
        self.transaction.locate_file(part.file).unlink()

    def _add_long(self, source: Source) -> list[str]:
        assert isinstance(source, LongSource)
        buffered: list[_CellBatch] = []
        seen: set[int] = set()
        row_offset, first_part_index = 0, len(self._staged_parts)
        for batch in _coalesce_batches(source, self.features):
            values = {name: to_floats(batch[name]) for name in self.assay.values if name in batch.column_names}
            missing = self._count_cells(values)
            sample = self._samples.encode_strings(batch["sample_id"].cast(pa.string()))
            row_counts = np.bincount(sample)
            counts = row_counts - (0 if missing is None else np.bincount(sample[missing], minlength=len(row_counts)))
            present = np.flatnonzero(row_counts)
            seen.update(present.tolist())
            names = self._samples.known.take(present).to_pylist()
            self.cell_counts.update(dict(zip(names, counts[present].tolist(), strict=True)))
            buffered.append(
                _CellBatch(
                    source,
                    row_offset,
                    self.features.encode_keys(self._select_keys(batch), row_offset=row_offset),
                    sample,
                    values,
                )
            )
            row_offset += len(batch)
            if sum(len(cells.sample) for cells in buffered) >= LONG_RUN_CELLS:
                self._spill_batches(buffered)
                buffered = []
        # Attributes such as the scale are known only after the whole input has been read.
        for staged_part in self._staged_parts[first_part_index:]:
            staged_part.part = replace(staged_part.part, attributes=self._get_attributes(source))
        if buffered:
            part_layout = get_part_layout(
                Part("", 0, columns=list(buffered[0].values), attributes=self._get_attributes(source))
            )
            self._pending_batches[part_layout] += buffered
            if sum(len(cells.sample) for cells in self._pending_batches[part_layout]) >= LONG_RUN_CELLS:
                self._spill_batches(self._pending_batches.pop(part_layout))
        return [self._samples.known[position].as_py() for position in sorted(seen)]

    def _spill_batches(self, buffered: list[_CellBatch]) -> None:
        sample = np.concatenate([cells.sample for cells in buffered])
        present = np.bincount(sample) > 0
        width = int(present.sum())
        cell = np.concatenate([cells.feature for cells in buffered]) * width + (np.cumsum(present) - 1)[sample]
        order, cell = _sort_cells(cell)
        values = {
            name: np.concatenate([cells.values[name] for cells in buffered])[order] for name in buffered[0].values
        }
        if len(duplicates := np.flatnonzero(np.diff(cell) == 0)):
            self._reject_duplicate_cells(buffered, order, duplicates, values)
            cell = np.delete(cell, duplicates)
            values = {name: np.delete(column, duplicates) for name, column in values.items()}
        feature, sample = np.divmod(cell, width)
        starts = np.flatnonzero(np.diff(feature, prepend=-1))
        index, path = feature[starts], self.transaction.allocate_file()
        lengths = np.diff(starts, append=len(feature))
        rows = parts.build_sparse_rows(self.assay, self.features.table.take(index), lengths, sample, values)
        parts.write_part(path, self.assay, [rows], is_final=False)
        samples = self._samples.known.take(np.flatnonzero(present)).to_pylist()
        part = Part(path.name, len(index), samples, list(values), self._get_attributes(buffered[0].source), sparse=True)
        self._staged_parts.append(StagedPart(part, index))

    def _reject_duplicate_cells(
        self, buffered: list[_CellBatch], order: Ints, duplicates: Ints, values: parts.Values
    ) -> None:
        """Raise if two rows have different values for a cell."""
        starts = np.cumsum([0] + [len(cells.sample) for cells in buffered])
        first, second = (
            np.searchsorted(starts, order[index], side="right") - 1 for index in (duplicates, duplicates + 1)
        )
        is_invalid = np.zeros(len(duplicates), bool)
        for column in values.values():
            is_invalid |= ~np.isclose(column[duplicates], column[duplicates + 1], rtol=0, atol=0, equal_nan=True)
        if is_invalid.any():
            index = np.flatnonzero(is_invalid)[np.argmin(order[duplicates[is_invalid] + 1])]
            locations = []
            for batch_index, position in (
                (first[index], order[duplicates[index]]),
                (second[index], order[duplicates[index] + 1]),
            ):
                cells, row = buffered[batch_index], int(position - starts[batch_index])
                locations.append(f"{cells.source.name}, {cells.source.describe_row(cells.first_row + row)}")
            sample, key = self._samples.known[cells.sample[row]], self.describe_feature(cells.feature[row])
            raise EpiduckError(
                f"{locations[1]}: duplicate of {locations[0]}, for sample {sample} at {key}, "
                "with different values; remove one row."
            )


def _compare_rows(batch: pa.RecordBatch, columns: list[str], left: Ints, right: Ints) -> Bools:
    """Return whether each pair of a dense part's rows differs in any value."""
    differs = np.zeros(len(left), bool)
    for name in columns if len(left) else ():
        first, second = (to_floats(batch[name].take(rows).flatten()).reshape(len(rows), -1) for rows in (left, right))
        differs |= ~np.isclose(first, second, rtol=0, atol=0, equal_nan=True).all(axis=1)
    return differs


def _sort_cells(cell: Ints) -> tuple[Ints, Ints]:
    """Return the stable argsort of `cell` and the sorted values. Packing in each index lets one sort compute both."""
    bits = len(cell).bit_length()
    if int(cell.max()).bit_length() + bits > 63:
        order = np.argsort(cell, kind="stable")
        return order, cell[order]
    cell <<= bits
    cell |= np.arange(len(cell))
    cell.sort()
    return cell & (2**bits - 1), cell >> bits


def _coalesce_batches(source: LongSource, features: FeatureEncoder) -> Iterator[pa.Table]:
    """Yield batches that are large enough to amortise the feature lookup."""
    buffered: list[pa.Table] = []
    for batch in source.batches:
        size = features.batch_rows
        for start in range(0, len(batch), size):
            buffered.append(batch.slice(start, size))
            if sum(map(len, buffered)) >= size:
                yield pa.concat_tables(buffered)
                buffered = []
    if buffered:
        yield pa.concat_tables(buffered)
