"""Reading a stored assay as a Matrix, by concatenating the sample columns of its parts."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from epiduck.common.arrays import Floats, Ints
from epiduck.genomics.assays import ASSAYS, Assay
from epiduck.genomics.matrix import Matrix
from epiduck.store.format.manifest import Entry, Part
from epiduck.store.format.parts import FileLocator, PartReader, as_slice, read_table


class CellConflictError(Exception):
    """Two parts have different values for one cell. The arguments are the feature number and the sample id."""


class StoredCells:
    """Reads blocks of values from several parts. Committed parts have disjoint samples; staged parts may overlap."""

    def __init__(self, assay: Assay, readers: Sequence[PartReader]) -> None:
        self.assay, self.readers = assay, readers
        index_by_sample: dict[str, int] = {}
        self._columns: list[Ints] = []
        self._shared: list[bool] = []
        for reader in readers:
            self._shared.append(any(sample in index_by_sample for sample in reader.part.samples))
            indices = [
                -1 if sample is None else index_by_sample.setdefault(sample, len(index_by_sample))
                for sample in reader.part.samples
            ]
            self._columns.append(np.array(indices, np.int64))
        self.samples = list(index_by_sample)

    def list_features(self) -> Ints:
        """Return the ascending numbers of the features that occur in any part."""
        indexes = [reader.index for reader in self.readers]
        is_present = np.zeros(max((index[-1] + 1 for index in indexes if len(index)), default=0), bool)
        for index in indexes:
            is_present[index] = True
        return np.flatnonzero(is_present)

    def has_value(self, value: str) -> bool:
        return any(self._find_stored_column(reader.part, value) for reader in self.readers)

    def is_stored(self, value: str) -> bool:
        return all(value in reader.part.columns for reader in self.readers)

    def _find_stored_column(self, part: Part, value: str) -> str | None:
        sources = [value, self.assay.derived[value].source] if value in self.assay.derived else [value]
        return next((name for name in sources if name in part.columns), None)

    def read_blocks(self, values: Sequence[str], rows: Ints, columns: Ints) -> list[Floats]:
        # Filling in stored order copies contiguous ranges; a final pass restores the requested sample order.
        # A single part is reordered during the copy.
        fill_order = columns if len(self.readers) == 1 else np.sort(columns)
        output_index = np.full(len(self.samples) + 1, -1)
        output_index[fill_order] = np.arange(len(columns))
        shape = len(rows), len(columns)
        blocks = [np.empty(shape) if self._is_complete(value, rows) else np.full(shape, np.nan) for value in values]
        for reader, part_columns, shared in zip(self.readers, self._columns, self._shared, strict=True):
            selected = np.flatnonzero(output_index[part_columns] >= 0)
            stored_columns = [
                (index, name)
                for index, value in enumerate(values)
                if (name := self._find_stored_column(reader.part, value))
            ]
            if not len(selected) or not stored_columns:
                continue
            selected = selected[np.argsort(output_index[part_columns[selected]], kind="stable")]
            target_columns, source_columns = as_slice(output_index[part_columns[selected]]), as_slice(selected)
            for targets, group_values in reader.read([name for _, name in stored_columns], rows):
                target_rows = as_slice(targets)
                cells = (
                    (target_rows, target_columns)
                    if isinstance(target_rows, slice) or isinstance(target_columns, slice)
                    else np.ix_(target_rows, target_columns)
                )
                for (index, name), all_values in zip(stored_columns, group_values, strict=True):
                    selection = (
                        all_values[:, source_columns]
                        if isinstance(source_columns, slice)
                        else all_values.take(source_columns, axis=1)
                    )
                    if name != values[index]:
                        selection = self.assay.derived[values[index]].compute(selection.astype(np.float64))
                    if shared:
                        selection = self._overlay_values(
                            blocks[index][cells], selection, rows[targets], part_columns[selected]
                        )
                    blocks[index][cells] = selection
        if (fill_order == columns).all():
            return list(blocks)
        return [block.take(output_index[columns], axis=1) for block in blocks]

    def count_cells(self) -> int:
        return sum(reader.part.cells for reader in self.readers)

    def read_cells(self, values: Sequence[str], rows: Ints, columns: Ints) -> tuple[Ints, Ints, Floats]:
        """Return each stored cell's index into `rows` and into `columns`, and its stored `values`, values by cells."""
        output_index = np.full(len(self.samples) + 1, -1)
        output_index[columns] = np.arange(len(columns))
        pieces = [(np.empty(0, np.int64), np.empty(0, np.int64), np.empty((len(values), 0)))]
        for reader, part_columns in zip(self.readers, self._columns, strict=True):
            names = [value for value in values if value in reader.part.columns]
            for row, sample, *stored in reader.read_cells(names, rows) if names else ():
                column = output_index[part_columns[sample]]
                is_selected = column >= 0
                cells = np.full((len(values), is_selected.sum()), np.nan)
                for name, stored_values in zip(names, stored, strict=True):
                    cells[values.index(name)] = stored_values[is_selected]
                pieces.append((row[is_selected], column[is_selected], cells))
        row, column, cells = (np.concatenate(arrays, axis=-1) for arrays in zip(*pieces, strict=True))
        return row, column, cells

    def _is_complete(self, value: str, rows: Ints) -> bool:
        """Whether reading `value` writes every cell of the ascending `rows`, so that none needs to start as NaN."""
        last_row = rows[-1] if len(rows) else -1
        return not any(self._shared) and all(
            reader.is_contiguous and last_row < reader.part.rows and self._find_stored_column(reader.part, value)
            for reader in self.readers
        )

    def _overlay_values(self, existing: Floats, incoming: NDArray[Any], rows: Ints, columns: Ints) -> Floats:
        for row, column in np.argwhere(np.abs(existing - incoming) > 0)[:1]:
            raise CellConflictError(int(rows[row]), self.samples[columns[column]])
        return np.where(np.isnan(incoming), existing, incoming)


def open_stored_cells(entry: Entry, locate: FileLocator) -> StoredCells:
    return StoredCells(ASSAYS[entry.kind], [PartReader.open(part, locate) for part in entry.parts])


def open_stored_matrix(entry: Entry, locate: FileLocator) -> Matrix:
    assert entry.features
    cells = open_stored_cells(entry, locate)
    rows = cells.list_features()
    features = read_table(locate(entry.features))
    if len(rows) < len(features):
        features = features.take(rows)
    sample_order = sorted(range(len(cells.samples)), key=cells.samples.__getitem__)
    attributes = {name: get_attribute(entry.parts, name) for name in cells.assay.attributes}
    samples = [cells.samples[index] for index in sample_order]
    return Matrix(entry.name, features, samples, attributes, cells, rows, np.array(sample_order, np.int64))


def get_attribute(parts: Sequence[Part], name: str) -> str | None:
    return next((value for part in parts if (value := part.attributes.get(name))), None)
