"""The risk score: the fraction of the top field defects at which a sample lies outside the normals' range."""

from dataclasses import astuple, dataclass
from functools import partial
from typing import Self

import numpy as np
from scipy import special

from epiduck.common.arrays import Bools, Floats, Ints
from epiduck.common.parallel import parallel_map, split_range
from epiduck.genomics.matrix import Matrix
from epiduck.udfs.features.probe_ranking import sort_probes
from epiduck.udfs.field_defects.adjustment import AdjustedComparison
from epiduck.udfs.field_defects.ievora import VarianceScreen
from epiduck.udfs.models.adaptive_index import break_ties, sum_top_features
from epiduck.udfs.stats.moments import compute_group_moments

# The paper's grid, from its own choice outwards, since the first of equally good settings is taken.
P_THRESHOLDS = (1e-3, 5e-4, 5e-3, 1e-4, 1e-2, 5e-5, 1e-5)
N_TOP_STEP = 50
# The maximum number of probes that tuning considers. The paper finds 4,062 and uses 469.
MAX_TUNED_PROBES = 5000
# The maximum number of β values in memory.
BATCH_CELLS = 2**22


@dataclass(frozen=True)
class NormalRange:
    """The normals' β at each probe."""

    n: Floats
    mean: Floats
    sd: Floats

    @classmethod
    def from_betas(cls, beta: Floats, is_reference: Bools) -> Self:
        moments = compute_group_moments(beta, is_reference)
        return cls(moments.n[:, 1], moments.mean[:, 1], np.sqrt(moments.variance[:, 1]))

    def take_probes(self, probes: Ints) -> Self:
        return type(self)(self.n[probes], self.mean[probes], self.sd[probes])

    def compute_z_scores(self, beta: Floats, is_member: Bools | None = None) -> Floats:
        """Probes × samples. A sample with `is_member` is compared with the other members."""
        n, sd = self.n[:, None], np.where(self.sd > 0, self.sd, np.nan)[:, None]
        z = (beta - self.mean[:, None]) / sd
        if is_member is not None and is_member.any():
            member_z = z[:, is_member]
            with np.errstate(divide="ignore", invalid="ignore"):
                variance_of_rest = (n - 1 - member_z * member_z * n / (n - 1)) / np.where(n > 2, n - 2, np.nan)
                z[:, is_member] = (
                    member_z * n / (n - 1) / np.sqrt(np.where(variance_of_rest > 0, variance_of_rest, np.nan))
                )
        return z


def compute_z_threshold(p_threshold: float) -> float:
    return float(-special.ndtri(p_threshold / 2))


def sum_defect_statistics(z: Floats, n_top: Ints, p_thresholds: tuple[float, ...]) -> Floats:
    """From ranked probes × samples, sums × `n_top` × samples: values, evidence, then defects at each threshold."""
    abs_z = np.abs(z)
    evidence = np.nan_to_num(-(special.log_ndtr(-abs_z) + np.log(2)) / np.log(10))
    # On this grid sums are exact, so a score does not depend on how its probes were split into blocks.
    evidence = np.rint(evidence * 2**30) / 2**30
    counted = [~np.isnan(z), evidence, *(abs_z > compute_z_threshold(p) for p in p_thresholds)]
    return np.stack([sum_top_features(statistic, n_top) for statistic in counted])


@dataclass(frozen=True)
class RiskScores:
    """Settings × samples, where the settings run through `n_top` within each threshold."""

    score: Floats
    n_defects: Floats
    n_present: Floats

    @classmethod
    def from_sums(cls, sums: Floats, n_features: Ints, min_present: float) -> Self:
        """From `sum_defect_statistics` and the probe count at each `n_top`. With no probes, every score is 0."""
        n_present, evidence, n_defects, n_expected = sums[0], sums[1], sums[2:], n_features[:, None]
        has_enough = (n_present >= min_present * n_expected) & ((n_present > 0) | (n_expected == 0))
        denominator = np.where(has_enough, np.maximum(n_present, 1), np.nan)
        score = break_ties(n_defects / denominator, np.maximum(evidence, 0) / denominator)
        return cls(np.concatenate(score), np.concatenate(n_defects), np.tile(n_present, (len(n_defects), 1)))


@dataclass(frozen=True)
class DefectSelections:
    """The field defects that each of several training sets gives on its own, best first."""

    # The probes that any of them selects.
    source: Matrix
    rows: dict[bytes, Ints]

    @classmethod
    def from_training_sets(
        cls,
        comparison: AdjustedComparison,
        training_masks: list[Bools],
        max_q_variance: float,
        max_p_t: float,
        max_probes: int,
    ) -> Self:
        source, groups, training = comparison.source, comparison.groups, np.array(training_masks)
        screen = VarianceScreen(training & ~groups.is_case, training & groups.is_case, max_q_variance)
        selected_probes = []
        for variable in screen.select_probes(source, "Selecting field defects"):
            is_defect = variable.hypervariable & (variable.p_t < max_p_t)
            probes = sort_probes(source, variable.probes[is_defect].astype(np.int64), variable.p_t[is_defect])
            selected_probes.append(probes[: max(max_probes, MAX_TUNED_PROBES)])
        is_explained = comparison.find_composition_effects(selected_probes, training_masks, max_q_variance, max_p_t)
        selected_probes = [
            probes[~mask][:max_probes] for probes, mask in zip(selected_probes, is_explained, strict=True)
        ]
        used = np.unique(np.concatenate(selected_probes))
        rows = {
            mask.tobytes(): np.searchsorted(used, probes)
            for mask, probes in zip(training_masks, selected_probes, strict=True)
        }
        return cls(source.take_features(used), rows)

    @property
    def sizes(self) -> list[int]:
        return [len(rows) for rows in self.rows.values()]

    def get_rows(self, training: Bools) -> Ints:
        return self.rows[training.tobytes()]


@dataclass(frozen=True)
class RiskScoreGrid:
    """Scores held-out samples under every setting of the grid."""

    selections: DefectSelections
    n_top: Ints
    p_thresholds: tuple[float, ...]
    scores: dict[bytes, RiskScores]
    # Of all controls, at each selected probe.
    reference: NormalRange

    @classmethod
    def from_selections(
        cls,
        selections: DefectSelections,
        comparison: AdjustedComparison,
        training_masks: list[Bools],
        n_top: Ints,
        p_thresholds: tuple[float, ...],
        min_present: float,
        as_published: bool = False,
    ) -> Self:
        """`as_published` compares held-out samples with the normals among them, as the paper does."""
        is_case = comparison.groups.is_case

        def sum_held_out(batch: slice, beta: Floats, training: Bools) -> Floats:
            rows = selections.get_rows(training)
            ranks = np.flatnonzero((rows >= batch.start) & (rows < batch.stop))
            selected_beta = beta[rows[ranks] - batch.start]
            z = NormalRange.from_betas(selected_beta, ~is_case & (training != as_published)).compute_z_scores(
                selected_beta[:, ~training]
            )
            return sum_defect_statistics(z / comparison.spread[~training], np.searchsorted(ranks, n_top), p_thresholds)

        source = selections.source
        sums = [np.zeros((2 + len(p_thresholds), len(n_top), (~training).sum())) for training in training_masks]
        normals = np.empty((3, source.shape[0]))
        for batch in split_range(source.shape[0], max(BATCH_CELLS // len(is_case), 1)):
            beta = source.take_features(batch).load("beta")
            normals[:, batch] = astuple(NormalRange.from_betas(beta, ~is_case))
            for total, part in zip(
                sums, parallel_map(partial(sum_held_out, batch, beta), training_masks, "Scoring"), strict=True
            ):
                total += part
        scores = {
            training.tobytes(): RiskScores.from_sums(
                total, np.minimum(n_top, len(selections.get_rows(training))), min_present
            )
            for training, total in zip(training_masks, sums, strict=True)
        }
        return cls(selections, n_top, p_thresholds, scores, NormalRange(*normals))

    def get_held_out_scores(self, training: Bools) -> RiskScores:
        return self.scores[training.tobytes()]

    def get_score_matrix(self, training: Bools) -> Floats:
        scores = np.full((len(self.n_top) * len(self.p_thresholds), len(training)), np.nan)
        scores[:, ~training] = self.get_held_out_scores(training).score
        return scores

    def get_setting(self, setting_index: int, training: Bools) -> tuple[int, float]:
        """How many probes a setting uses from a training set, and its threshold."""
        threshold, top = divmod(setting_index, len(self.n_top))
        return min(int(self.n_top[top]), len(self.selections.get_rows(training))), self.p_thresholds[threshold]


def make_n_top_grid(max_probes: int) -> Ints:
    """From `max_probes` down through the multiples of 50, so that a tie selects the more stable, larger model."""
    return np.append(max_probes, np.arange(N_TOP_STEP, max_probes, N_TOP_STEP)[::-1])
