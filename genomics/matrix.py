"""An assay as a matrix of features by samples, read one block at a time."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from epiduck.common.arrays import Floats, Ints
from epiduck.common.messages import EpiduckError
from epiduck.common.parallel import parallel_map, split_range
from epiduck.genomics.assays import VALUE_COLUMNS, Assay, find_assay

# A block of this many cells stays in the processor's cache between reading and use.
BLOCK_CELLS = 2**18
BATCH_CELLS = 2**25


class CellReader(Protocol):
    """The storage of a matrix's values: Parquet parts, or the rows of a query."""

    def has_value(self, value: str) -> bool: ...

    def is_stored(self, value: str) -> bool: ...

    def read_blocks(self, values: Sequence[str], rows: Ints, columns: Ints) -> list[Floats]:
        """One array per value, for ascending `rows` and distinct `columns`, with NaN for missing."""


@dataclass(frozen=True)
class Matrix:
    """Samples are sorted by id. The order of features is unspecified, so break ties and seed by their keys."""

    name: str
    features: pa.Table
    samples: list[str]
    attributes: Mapping[str, str | None]
    cells: CellReader
    rows: Ints
    columns: Ints
    # The features and rows before the argument `features` selected among them.
    unfiltered: tuple[pa.Table, Ints] | None = None

    @property
    def assay(self) -> Assay:
        assay = find_assay([*self.features.column_names, *filter(self.has_value, VALUE_COLUMNS)])
        assert assay
        return assay

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.rows), len(self.columns)

    @property
    def keys(self) -> dict[str, pa.ChunkedArray]:
        """The features' key columns, ready to put in a result."""
        return dict(zip(self.features.column_names, self.features.columns, strict=True))

    def has_value(self, value: str) -> bool:
        return self.cells.has_value(value)

    def is_stored(self, value: str) -> bool:
        """Whether `value` is stored for every sample, and not derived from another scale."""
        return self.cells.is_stored(value)

    def take_samples(self, selection: NDArray[Any] | slice) -> Matrix:
        """The samples selected by a mask, a slice, or distinct indices in the order given."""
        indices = np.arange(len(self.samples))[selection]
        return replace(self, samples=[self.samples[i] for i in indices], columns=self.columns[indices])

    def take_features(self, selection: NDArray[Any] | slice) -> Matrix:
        """The features selected by a mask, a slice or indices. They keep the matrix's order."""
        is_selected = np.zeros(len(self.rows), bool)
        is_selected[selection] = True
        indices = np.flatnonzero(is_selected)
        return replace(self, features=self.features.take(indices), rows=self.rows[indices])

    def restore_features(self) -> Matrix:
        """These samples with every feature, for what must not depend on `features`, such as library sizes."""
        features, rows = self.unfiltered or (self.features, self.rows)
        return replace(self, features=features, rows=rows, unfiltered=None)

    def map[R](
        self, work: Callable[..., R], *values: str, label: str = "", block_rows: int | None = None
    ) -> Iterator[R]:
        """Yield `work(rows, *blocks)` for each block of features, in order, using every core.

        `rows` is the block's slice of the features. There is one block for each of `values`: features by
        samples, C-ordered, with NaN for missing, which `work` may overwrite.
        """
        for value in values:
            if not self.has_value(value):
                raise EpiduckError(f"{self.name} has no column {value}.")
        cells, columns = self.cells, self.columns
        size = block_rows or min(max(BLOCK_CELLS // max(len(columns), 1), 128), 8192)
        blocks = [(block, self.rows[block]) for block in split_range(len(self.rows), size) or [slice(0, 0)]]
        return parallel_map(lambda block: work(block[0], *cells.read_blocks(values, block[1], columns)), blocks, label)

    def apply(
        self, work: Callable[..., NDArray[Any]], *values: str, label: str = "", block_rows: int | None = None
    ) -> NDArray[Any]:
        """As `map`, for `work` that returns one row per feature. The rows are concatenated."""
        return np.concatenate(list(self.map(work, *values, label=label, block_rows=block_rows)))

    def load(self, value: str) -> Floats:
        """Read the entire matrix into memory. Select features or samples first if it may be large."""
        loaded = np.empty(self.shape)
        for rows, block in self.map(lambda rows, block: (rows, block), value, label=f"Reading {self.name}"):
            loaded[rows] = block
        return loaded

    def split_sample_batches(self) -> list[Matrix]:
        """Batches of samples that are each small enough to load, for methods that work sample by sample."""
        size = max(BATCH_CELLS // max(len(self.rows), 1), 1)
        return [self.take_samples(run) for run in split_range(len(self.samples), size)]


def scatter_cells(
    blocks: Sequence[Floats],
    targets: Ints,
    starts: Ints,
    ends: Ints,
    sample: NDArray[Any],
    values: Sequence[NDArray[Any]],
) -> None:
    """Fill the rows `targets` of each block from runs of sparse cells, each of which names its sample's column."""
    lengths = ends - starts
    cell_indices: Any = slice(starts[0], ends[-1]) if len(starts) else slice(0)
    if (starts[1:] != ends[:-1]).any():
        cell_indices = np.arange(lengths.sum()) + np.repeat(starts - (np.cumsum(lengths) - lengths), lengths)
    cells = np.repeat(targets * blocks[0].shape[1], lengths) + sample[cell_indices]
    for block, cell_values in zip(blocks, values, strict=True):
        block.ravel()[cells] = cell_values[cell_indices]
