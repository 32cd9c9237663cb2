"""A mark's odds ratios in matched sets: per sd, by peak of its distribution, and by the cases' subtype."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
from scipy import special
lazy from scipy import ndimage, signal

from epiduck.common.arrays import Floats, Ints
from epiduck.common.messages import EpiduckError, notify
from epiduck.genomics.design import Comparison
from epiduck.genomics.sheets import get_column
from epiduck.udfs.stats.regression.fitting import CONDITIONAL, RegressionDesign, RegressionFits
from epiduck.udfs.stats.regression.grouped_rows import encode_levels

_MAX_PEAKS = 3
_BINS = 256
_EM_ITERATIONS = 30
# The prior sd of the difference in M-value between two platforms.
_SHIFT_SD = 0.5
ESTIMATES = ("odds_ratio", "ci_low", "ci_high", "p_value")


@dataclass(frozen=True)
class MatchedSets:
    """Arrays are by sample. `design` keeps those that have a set and every covariate."""

    is_case: Floats
    covariates: Floats
    sets: Floats
    design: RegressionDesign

    @classmethod
    def from_comparison(cls, groups: Comparison, matched_by: str, covariates: Sequence[str]) -> MatchedSets:
        is_case, terms = groups.is_case.astype(float), groups.build_covariates(covariates)[1]
        sets = encode_levels(get_column(groups.sheet, matched_by))
        design = RegressionDesign.from_arrays(CONDITIONAL, is_case, terms, stratum=sets)
        sets_by_status = [sets[design.rows][is_case[design.rows] == side] for side in (0, 1)]
        if not len(np.intersect1d(*sets_by_status)):
            raise EpiduckError(f"No value of {matched_by} has both a case and a control with every covariate.")
        if excluded_count := len(sets) - len(design.rows):
            notify(f"{excluded_count:,} samples lack {matched_by} or a covariate and were excluded.")
        return cls(is_case, terms, sets, design)

    def mask_excluded(self, block: Floats) -> Floats:
        """Set to NaN the samples of `block` (features by samples) that the design excludes."""
        return np.where(np.isin(np.arange(block.shape[1]), self.design.rows) & np.isfinite(block), block, np.nan)

    def fit_per_sd(self, block: Floats) -> RegressionFits:
        return self.design.fit_features(scale_by_sd(self.mask_excluded(block)))

    def fit_each_term(self, terms: Floats) -> list[dict[str, Any]]:
        """Return the estimates and test of each row of `terms`, adjusted for the other rows."""
        estimates = []
        for index, term in enumerate(terms):
            others = np.column_stack([self.covariates, np.delete(terms, index, axis=0).T])
            fit = (
                RegressionDesign.from_arrays(CONDITIONAL, self.is_case, others, stratum=self.sets)
                .fit_groups(term)
                .to_columns()
            )
            estimates.append({name: fit[name][0] for name in (*ESTIMATES, "loglik")} | {"note": fit["note"][0].as_py()})
        return estimates


def compute_unrelated_carrier_probabilities(
    m_values: Floats, parameters: Floats, prior: float, recalibrate: bool
) -> Floats:
    """Return each unrelated person's carrier probability at one probe, from the families' mu0, sd0, mu1 and sd1.

    Another platform shifts the values and changes their spread, and a population has its own carrier rate. So
    `recalibrate` fits a common shift, a common factor of the sds and the prior by EM, without using case status.
    """
    means, sds, values = parameters[::2], parameters[1::2], m_values[np.isfinite(m_values)]
    if not len(values) or not np.isfinite(parameters).all():
        return np.full(len(m_values), np.nan)

    def compute_log_terms(x: Floats, shift: Floats, scale: Floats, weight: Floats) -> Floats:
        """Starts by groups by people."""
        group_sds = (scale[:, None] * sds)[..., None]
        z = (x - shift[:, None, None] - means[:, None]) / group_sds
        return np.asarray(np.log(np.column_stack([1 - weight, weight])[..., None] / group_sds) - z * z / 2)

    # The starts: no shift, and the median at the mean of either group.
    shift, scale, weight = np.append(0, np.median(values) - means), np.ones(3), np.full(3, prior)
    best = 0
    if recalibrate:
        for _ in range(_EM_ITERATIONS):
            shares = special.softmax(compute_log_terms(values, shift, scale, weight), axis=1)
            precision, residuals = shares / sds[:, None] ** 2, values - means[:, None]
            shift = (precision * residuals).sum(axis=(1, 2)) / precision.sum(axis=(1, 2))
            squares = (precision * (residuals - shift[:, None, None]) ** 2).sum(axis=(1, 2))
            scale, weight = (
                np.maximum(np.sqrt(squares / len(values)), 0.25),
                (shares[:, 1].sum(axis=1) + prior) / (len(values) + 1),
            )
        loglik = special.logsumexp(compute_log_terms(values, shift, scale, weight), axis=1).sum(axis=1)
        # A single peak fits either group equally well. A normal prior on the shift prefers the nearer one.
        best = int(np.argmax(loglik - (shift / _SHIFT_SD) ** 2 / 2))
    return np.asarray(special.softmax(compute_log_terms(m_values, shift, scale, weight)[best], axis=0)[1])


def scale_by_sd(block: Floats) -> Floats:
    sd = np.ma.masked_invalid(block).std(axis=1, ddof=1).filled(0)
    return block / np.where(sd > 0, sd, 1)[:, None]


def find_valleys(m_values: Floats) -> Floats:
    """Return the M-values that separate up to three peaks of a smoothed histogram.

    A peak's prominence must exceed 2.5 Poisson standard errors, and its height 1.5 times that of its valley.
    """
    if len(m_values) < 20 or not np.ptp(m_values):
        return np.empty(0)
    width = max(0.6 * m_values.std() * len(m_values) ** -0.2, np.ptp(m_values) / _BINS)
    counts, edges = np.histogram(m_values, _BINS, (m_values.min() - 3 * width, m_values.max() + 3 * width))
    bins = width / (edges[1] - edges[0])
    # Scaled so that a height's variance is the height itself.
    height = ndimage.gaussian_filter1d(counts.astype(float), bins, mode="constant") * 2 * np.sqrt(np.pi) * bins
    peaks, shape = signal.find_peaks(height, prominence=0)
    prominence = shape["prominences"]
    z_scores = np.where(3 * prominence > height[peaks], prominence / np.sqrt(2 * height[peaks] - prominence), 0)
    selected_peaks = np.sort(peaks[[index for index in np.argsort(-z_scores)[:_MAX_PEAKS] if z_scores[index] > 2.5]])
    lowest = [
        left + np.flatnonzero(height[left:right] == height[left:right].min()).mean()
        for left, right in pairwise(selected_peaks)
    ]
    return edges[0] + (np.array(lowest) + 0.5) * (edges[1] - edges[0])  # type: ignore[no-any-return]


def fit_by_peak(
    sets: MatchedSets, m_values: Floats, beta: Floats, cuts: Sequence[float] | None
) -> list[dict[str, Any]]:
    """Return a row per non-empty peak, with the largest as reference. `cuts` are on the β scale."""
    is_finite = np.isfinite(m_values)
    side = np.digitize(m_values, find_valleys(m_values[is_finite])) if cuts is None else np.digitize(beta, sorted(cuts))
    levels, sizes = np.unique(side[is_finite], return_counts=True)
    if not len(levels):
        return [{"note": "no complete rows"}]
    reference, members = int(np.argmax(sizes)), (side == levels[:, None]) & is_finite
    fits = sets.fit_each_term(np.where(is_finite, np.delete(members, reference, axis=0), np.nan))
    reduced_loglik = sets.design.fit_features(m_values[None]).to_columns()["loglik_reduced"][0]
    overall = _compute_joint_p(fits, reduced_loglik, 0)
    fits.insert(reference, {"odds_ratio": 1.0} if fits else {"note": "one peak"})
    return [
        {
            **fit,
            "peak": index + 1,
            "is_reference": index == reference,
            "beta_low": beta[is_member].min(),
            "beta_high": beta[is_member].max(),
            "n_cases": sets.is_case[is_member].sum(),
            "n_controls": (1 - sets.is_case[is_member]).sum(),
            "p_overall": overall,
        }
        for index, (fit, is_member) in enumerate(zip(fits, members, strict=True))
    ]


def assign_subtypes(sets: MatchedSets, labels: pa.Array, name: str) -> tuple[list[str], Ints]:
    """Return the subtype names, and each sample's index of its set's case subtype, or -1 if none."""
    subtype_by_set: dict[float, str] = {}
    for set_id, is_case, label in zip(sets.sets, sets.is_case, labels.cast(pa.string()).to_pylist(), strict=True):
        if is_case and label is not None and not np.isnan(set_id) and subtype_by_set.setdefault(set_id, label) != label:
            raise EpiduckError(
                f"A matched set has cases with {name} {subtype_by_set[set_id]!r} and {label!r}. Split such sets."
            )
    names = sorted(set(subtype_by_set.values()))
    if not 2 <= len(names) <= 20:
        raise EpiduckError(f"Cases have {len(names):,} values of {name}. subtype must name a column with 2 to 20.")
    return names, np.array(
        [names.index(subtype_by_set[set_id]) if set_id in subtype_by_set else -1 for set_id in sets.sets]
    )


def fit_by_subtype(sets: MatchedSets, m_values: Floats, names: list[str], subtype: Ints) -> list[dict[str, Any]]:
    """Return a row per subtype, with its odds ratio per sd and the heterogeneity test."""
    scaled = np.where(subtype >= 0, scale_by_sd(m_values[None])[0], np.nan)
    members = subtype == np.arange(len(names))[:, None]
    fits = sets.fit_each_term(scaled * members)
    p_heterogeneity = _compute_joint_p(fits, sets.design.fit_groups(scaled).to_columns()["loglik"][0], 1)
    return [
        {
            **fit,
            "subtype": name,
            "n_cases": sets.is_case[is_member & np.isfinite(scaled)].sum(),
            "p_heterogeneity": p_heterogeneity,
        }
        for fit, name, is_member in zip(fits, names, members, strict=True)
    ]


def _compute_joint_p(fits: list[dict[str, Any]], reduced_loglik: float, reduced_term_count: int) -> float:
    """Return the likelihood ratio p-value of the estimable terms against the reduced model."""
    df = sum(not np.isnan(fit["p_value"]) for fit in fits) - reduced_term_count
    return float(special.chdtrc(df, max(2 * (fits[0]["loglik"] - reduced_loglik), 0))) if df > 0 else np.nan
