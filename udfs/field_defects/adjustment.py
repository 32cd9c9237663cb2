"""A comparison's β with batch effects removed, and the selected probes that only reflect cell composition."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa

from epiduck.common.arrays import Bools, Floats, Ints
from epiduck.common.parallel import split_range
from epiduck.genomics.design import Comparison
from epiduck.genomics.matrix import Matrix
from epiduck.udfs.field_defects.calibration import BetaAnchors, select_first_probes
from epiduck.udfs.field_defects.ievora import STATISTICS, compute_statistics
from epiduck.udfs.models.composition import estimate_components, pivot_fractions, remove_composition

_BATCH_CELLS = 2**22


@dataclass(frozen=True)
class AdjustedComparison:
    groups: Comparison
    # The samples of `groups`, in their order.
    source: Matrix
    spread: Floats
    # None if nothing is adjusted, as in the paper.
    anchors: BetaAnchors | None
    fractions: pa.Table | None

    @classmethod
    def from_comparison(cls, groups: Comparison, source: Matrix, fractions: pa.Table | None, adjust: bool) -> Self:
        source = groups.select_samples(source)
        if not adjust:
            return cls(groups, source, np.ones(len(source.samples)), None, None)
        anchors = BetaAnchors.from_training(source)
        calibration = anchors.calibrate_samples(source)
        return cls(groups, calibration.correct_matrix(source), calibration.spread, anchors, fractions)

    def find_composition_effects(
        self, rows_by_set: list[Ints], sample_masks: list[Bools], max_p_variance: float, max_p_t: float
    ) -> list[Bools]:
        """For each set of selected rows, those that fail iEVORA in its samples once composition is removed."""
        selected = np.unique(np.concatenate(rows_by_set))
        is_explained = [np.zeros(len(rows), bool) for rows in rows_by_set]
        if self.anchors is None or not len(selected) or not len(covariates := self._build_covariates(selected)):
            return is_explained
        for batch in split_range(len(selected), max(_BATCH_CELLS // len(self.spread), 1)):
            beta = self.source.take_features(selected[batch]).load("beta")
            for rows, mask, result in zip(rows_by_set, sample_masks, is_explained, strict=True):
                indices, is_case = np.flatnonzero(np.isin(rows, selected[batch])), self.groups.is_case[mask]
                values = beta[np.searchsorted(selected[batch], rows[indices])][:, mask]
                is_follower, residuals = remove_composition(values, covariates[:, mask], is_case)
                tests = dict(zip(STATISTICS, compute_statistics(np.ascontiguousarray(residuals), is_case), strict=True))
                passes = (tests["p_variance"] < max_p_variance) & (tests["p_t"] < max_p_t)
                result[indices[is_follower]] = ~(passes & (tests["log2_var_ratio"] > 0))
        return is_explained

    def _build_covariates(self, selected: Ints) -> Floats:
        """Known fractions, and components of an arbitrary part of the array together with the selected probes."""
        chosen, array = self.source.take_features(selected), self.source.restore_features()
        pools = [pool.take_features(select_first_probes(pool)) for pool in (chosen, array)]
        ids = [probe for pool in pools for probe in pool.features["probe_id"].to_pylist()]
        beta = np.vstack([pool.load("beta") for pool in pools])[np.unique(ids, return_index=True)[1]]
        components = estimate_components(beta, ~self.groups.is_case)
        if self.fractions is None or not len(self.fractions):
            return components
        return np.vstack([components, pivot_fractions(self.fractions, self.groups.samples)[1]])
