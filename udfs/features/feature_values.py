"""The values that a per-feature test reads: a cohort's samples, on the test's scale, without unexpressed genes."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from epiduck.common import parallel
from epiduck.common.arrays import Bools, Floats, Ints
from epiduck.genomics.design import Cohort
from epiduck.genomics.matrix import BATCH_CELLS, Matrix
from epiduck.udfs.features.scaled_matrix import LOG2, LOG_CPM, BlockTransform, ScaledMatrix
from epiduck.udfs.stats.adjustment import Adjustment, adjust_p_values
lazy from epiduck.udfs.features.voom import CountFilter, VoomModel
lazy from epiduck.udfs.stats.regression.least_squares import ModelBasis

type FeatureStatistics = dict[str, Floats]
# Receives a slice of the features, their values, and the values' weights or None.
type BlockWork = Callable[[slice, Floats, Floats | None], FeatureStatistics]


@dataclass(frozen=True)
class FeatureValues:
    source: Matrix
    value: str
    scale: str
    transform: BlockTransform | None = None
    voom: VoomModel | None = None
    # For expression that is not stored as logs: which genes have any signal, and which have enough to be tested.
    is_expressed: Bools | None = None
    is_tested: Bools | None = None

    @classmethod
    def from_cohort(
        cls, data: ScaledMatrix, cohort: Cohort, min_group_size: float, basis: ModelBasis | None = None
    ) -> Self:
        """Counts are filtered for groups of `min_group_size`, and get voom's weights if a model's `basis` is given."""
        if data.scale not in (LOG_CPM, LOG2):
            source, transform = data.select_cohort(cohort)
            return cls(source, data.value, data.scale, transform)
        source = _load_if_small(cohort.select_samples(data.matrix))
        all_genes = source.restore_features()
        count_filter = CountFilter.from_counts(all_genes, data.min_count * (data.scale == LOG_CPM), min_group_size)

        def classify_genes(_: slice, counts: Floats) -> Bools:
            return np.column_stack(count_filter.classify_genes(counts))

        is_expressed, is_tested = source.apply(classify_genes, data.value).T
        if basis is None or data.scale == LOG2 or data.trend is not None or not is_tested.any():
            assert data.create_transform
            return cls(source, data.value, data.scale, data.create_transform(source), None, is_expressed, is_tested)
        is_kept = is_tested if source.shape == all_genes.shape else all_genes.apply(classify_genes, data.value)[:, 1]
        voom = VoomModel.from_counts(all_genes.take_features(is_kept), basis)
        return cls(source, data.value, data.scale, None, voom, is_expressed, is_tested)

    def map(
        self, work: BlockWork, summarise_beta: Callable[[Floats], FeatureStatistics] | None = None
    ) -> FeatureStatistics:
        """Concatenate the results of `work` on each block, and of `summarise_beta` on its untransformed β."""

        def process_block(rows: slice, *blocks: Floats) -> FeatureStatistics:
            # This comes first, because the transform may overwrite the block.
            summary = summarise_beta(blocks[0]) if summarise_beta else {}
            values, weights = blocks[-1], None
            if self.voom:
                values, weights = self.voom.convert_counts(values)
            elif self.transform:
                values = self.transform(values)
            if self.is_tested is not None:
                values[~self.is_tested[rows]] = np.nan
            return work(rows, values, weights) | summary

        names = dict.fromkeys(["beta" if summarise_beta else self.value, self.value])
        return concatenate_statistics(self.source.map(process_block, *names, label="Testing features"))

    def build_result(self, columns: dict[str, Any], adjustment: Adjustment = "bh") -> dict[str, Any]:
        """Add the keys, `q_value`, `scale`, and the notes of the genes that were filtered out."""
        note = columns["note"].cast(pa.string())
        if self.is_tested is not None:
            reason = pc.if_else(self.is_expressed, "too few reads", "not expressed in these samples")
            note = pc.if_else(self.is_tested, note, reason)
        q_value = adjust_p_values(columns["p_value"], adjustment)
        return {**self.source.keys, **columns, "q_value": q_value, "scale": self.scale, "note": note}


@dataclass(frozen=True)
class _LoadedCells:
    """The one value of a matrix, in memory. `rows` and `columns` are those of the matrix that it was read from."""

    values: Floats
    rows: Ints
    columns: Ints

    def has_value(self, value: str) -> bool:
        return value == "value"

    is_stored = has_value

    def read_blocks(self, values: Sequence[str], rows: Ints, columns: Ints) -> list[Floats]:
        block = self.values.take(np.searchsorted(self.rows, rows), axis=0)
        if np.array_equal(columns, self.columns):
            return [block]
        order = np.argsort(self.columns)
        return [block.take(order[np.searchsorted(self.columns, columns, sorter=order)], axis=1)]


def _load_if_small(source: Matrix) -> Matrix:
    """Decode expression once, since filtering, TMM and voom read it five times. A cluster's workers read their own."""
    all_genes = source.restore_features()
    if parallel.runners or math.prod(all_genes.shape) > BATCH_CELLS:
        return source
    return replace(source, cells=_LoadedCells(all_genes.load("value"), all_genes.rows, all_genes.columns))


def concatenate_statistics(parts: Iterable[FeatureStatistics]) -> FeatureStatistics:
    part_list = list(parts)
    # Concatenating the transposes keeps each group's column contiguous.
    return {name: np.concatenate([part[name].T for part in part_list], axis=-1).T for name in part_list[0]}
