"""Nearest-centroid subtypes (Parker et al. 2009), and the centring that they depend on."""

import re
import warnings
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from epiduck.common.arrays import Bools, Floats, to_floats
from epiduck.common.messages import EpiduckError, format_list, notify
from epiduck.genomics.context import record_decision
from epiduck.genomics.design import Cohort
from epiduck.genomics.matrix import Matrix
from epiduck.genomics.scales import get_expression_scale
from epiduck.genomics.sheets import find_tumours
from epiduck.udfs.expression import receptors
from epiduck.udfs.expression.subtype_batches import compute_residuals, compute_rms, find_batch_shifts, remove_gain
from epiduck.udfs.expression.symbols import load_genes
from epiduck.udfs.features.log_transform import create_log_transform
from epiduck.udfs.models.anchors import compute_column_medians
from epiduck.udfs.stats.hypothesis.ranks import compute_average_ranks

UNBALANCED_NOTE = (
    f"centring needs {receptors.MIN_GROUP_SIZE} ER-positive and {receptors.MIN_GROUP_SIZE} ER-negative "
    "tumours. Give the sheet a "
    "column er, or pass centring := a saved fit_centring() of a mixed cohort from this platform, or "
    "scaling := 'none' for values that are already centred on one"
)
# The minimum number of genes for separating basal from luminal tumours.
MIN_AXIS_GENES = 10
# Halves of the ER-positive NKI tumours are 3 standard deviations apart (5 in small subsets); the full cohort's, 10.
MIN_AXIS_SEPARATION = 6.0
# Subtypes of equal ER status differ along luminal minus basal by less than this fraction of their own separation.
MIN_AXIS_FRACTION = 0.9
# A gene this many of the reference's SDs below its centre, and this far on the log scale, has a failed probe.
_FAILED_PROBE_SDS, _FAILED_PROBE_LOG2 = 5, 3
UNCENTRED_NOTE = "not centred: too few tumours of one ER status, and the values are log ratios"


@dataclass(frozen=True)
class Centroids:
    # Each gene's identifiers, in the order of the table's columns.
    names: list[list[str | None]]
    subtypes: list[str]
    values: Floats

    @classmethod
    def from_table(cls, table: pa.Table) -> Centroids:
        def is_subtype(field: pa.Field) -> bool:
            data_type = field.type
            numeric = (
                pa.types.is_floating(data_type) or pa.types.is_decimal(data_type) or pa.types.is_integer(data_type)
            )
            return numeric and not re.search(r"entrez|gene|probe|(\b|_)id$|^column0*$|^$", field.name, re.I)

        subtypes = [field.name for field in table.schema if is_subtype(field)]
        keys = [name for name in table.column_names if name not in subtypes]
        if len(subtypes) < 2 or not keys or not len(table):
            raise EpiduckError(
                "centroids must have a row per gene, an id column, and numeric columns for two or more subtypes. "
                f"The table has {len(table):,} rows and the columns {format_list(table.column_names)}."
            )
        table = table.sort_by(keys[0])
        ids = [table[key].cast(pa.string()).to_pylist() for key in keys]
        values = np.column_stack([to_floats(table[name]) for name in subtypes])
        for row in np.flatnonzero(~np.isfinite(values).all(axis=1))[:1]:
            raise EpiduckError(f"centroids has a missing or non-finite value for {ids[0][row]}; fix or remove the row.")
        if repeated := sorted({str(a) for a, b in zip(ids[0], ids[0][1:], strict=False) if a == b}):
            raise EpiduckError(f"centroids has more than one row for {format_list(repeated)}; remove the duplicates.")
        return cls([list(gene_ids) for gene_ids in zip(*ids, strict=True)], subtypes, values)

    @property
    def genes(self) -> list[str | None]:
        return [gene_ids[0] for gene_ids in self.names]

    def compute_correlations(self, values: Floats) -> Floats:
        """Return Spearman's correlation of each sample with each centroid, over its non-missing genes."""
        correlations = np.full((values.shape[1], len(self.subtypes)), np.nan)
        patterns, pattern = np.unique(~np.isnan(values), axis=1, return_inverse=True)
        for index, present in enumerate(patterns.T):
            has_pattern, mean_rank = pattern.ravel() == index, (present.sum() + 1) / 2
            # Centred ranks are multiples of a half, so these sums are exact and equal correlations tie.
            sample_ranks = compute_average_ranks(values[present][:, has_pattern].T).T - mean_rank
            centroid_ranks = compute_average_ranks(self.values[present].T).T - mean_rank
            with np.errstate(invalid="ignore"):
                correlations[has_pattern] = (
                    sample_ranks.T
                    @ centroid_ranks
                    / np.sqrt(np.outer((sample_ranks**2).sum(axis=0), (centroid_ranks**2).sum(axis=0)))
                )
        return correlations

    def infer_er_status(self, values: Floats, by_esr1: Floats) -> Floats:
        """Return 1 or 0 for each tumour, or all NaN unless the cohort clearly has both ER statuses.

        ESR1 is often bimodal within one status, so `by_esr1` is accepted only if the other genes clearly separate
        luminal from basal. Otherwise tumours are split along that axis. Neither result depends on how the genes are
        centred.
        """
        measured = np.isnan(values).mean(axis=1) < 0.5
        basal, her2, luminal = (self._match_subtypes(pattern) for pattern in ("basal", "her2|erbb2", "lum"))
        if not (basal.any() and luminal.any()) or measured.sum() < MIN_AXIS_GENES or len(by_esr1) < 2:
            return by_esr1
        model, values = self.values[measured], values[measured]
        model, values = model - model.mean(axis=0), values - np.nanmedian(values, axis=1, keepdims=True)
        values = np.nan_to_num(values - np.nanmean(values, axis=0))
        by_axis = _split_by_variance((model[:, luminal].mean(axis=1) - model[:, basal].mean(axis=1)) @ values)
        for status, negative in ((by_esr1, basal | her2), (by_axis, basal)):
            if receptors.has_both_statuses(status):
                separations = _compute_separations(model, values, status)
                max_separation = separations[luminal].max(axis=0)
                # HER2-enriched tumours are mostly ER-negative, but about as distant from basal as luminal tumours are.
                min_separation = separations[her2][:, basal].max(initial=MIN_AXIS_SEPARATION)
                if (
                    max_separation[basal].max() > min_separation
                    and max_separation[negative].max() > MIN_AXIS_FRACTION * separations.max()
                ):
                    return status
        return np.full(len(by_axis), np.nan)

    def _match_subtypes(self, pattern: str) -> Bools:
        return np.array([bool(re.match(pattern, name, re.I)) for name in self.subtypes])


def _split_by_variance(score: Floats) -> Floats:
    """Return 1 above and 0 below the threshold that minimises the within-group variance of `score`."""
    sorted_scores, n_below = np.sort(score), np.arange(1, len(score))
    between_variance = np.cumsum(sorted_scores - sorted_scores.mean())[:-1] ** 2 / (n_below * n_below[::-1])
    return np.asarray(score > sorted_scores[between_variance.argmax()], float)


def _compute_separations(model: Floats, values: Floats, status: Floats) -> Floats:
    """Return the distance from status 0 to 1 along each pairwise centroid difference, in gene standard deviations."""
    groups = values[:, status == 1], values[:, status == 0]
    mean_difference = groups[0].mean(axis=1) - groups[1].mean(axis=1)
    pooled_sd = np.sqrt(np.mean(np.hstack([group - group.mean(axis=1, keepdims=True) for group in groups]) ** 2))
    centroid_differences = model[:, :, None] - model[:, None, :]
    return np.asarray(
        np.nan_to_num(
            np.tensordot(mean_difference, centroid_differences, 1) / np.linalg.norm(centroid_differences, axis=0)
        )
        / max(pooled_sd, 1e-9)
    )


@dataclass(frozen=True)
class Centring:
    centre: Floats
    divisor: Floats
    # Each gene's standard deviation, used to detect values from another platform.
    sd: Floats
    scaling: str
    note: str | None = None
    # The median and the upper limit, over the reference's samples, of the SD that the centroids leave unexplained.
    residual_sd: float = np.nan
    max_residual_sd: float = np.nan

    def apply(self, values: Floats) -> Floats:
        return (values - self.centre[:, None]) / np.where(self.divisor > 0, self.divisor, np.nan)[:, None]


@dataclass(frozen=True)
class IntrinsicGeneData:
    """A cohort's log expression of the centroids' genes (genes by samples) and of ESR1."""

    centroids: Centroids
    cohort: Cohort
    scale: str
    values: Floats
    esr1: Floats

    @classmethod
    def from_assay(cls, centroids: Centroids, sheet: pa.Table, source: Matrix) -> IntrinsicGeneData:
        cohort, scale = receptors.select_assayed_cohort(sheet, source), get_expression_scale(source)
        selected_assay = cohort.select_samples(source)
        values = load_genes(
            selected_assay, [*centroids.names, ["ESR1"]], create_log_transform(selected_assay, scale, per_sample=True)
        )
        if np.isnan(values[:-1]).all():
            raise EpiduckError(
                f"{source.name} has none of the centroids' genes. "
                f"It has {format_list(source.features['gene'][:3])}, and "
                f"centroids has {format_list(centroids.genes, 3)}. Add a column with matching ids to centroids."
            )
        return cls(centroids, cohort, scale, values[:-1], values[-1])

    def fit_centring(self, scaling: str) -> Centring | None:
        """Fit the centring on this cohort, or return None if it cannot be balanced by ER status."""
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # raised for all-NaN genes
            return self._fit_balanced() if scaling == "balanced" else self._fit_unbalanced(scaling)

    def measure_residuals(self, centring: Centring) -> Centring:
        """`centring` with the residual SDs against which later samples are checked."""
        sd = compute_rms(compute_residuals(self.centroids.values, centring.apply(self.values)))
        if not len(sd := sd[~np.isnan(sd)]):
            return centring
        return replace(
            centring,
            residual_sd=float(np.median(sd)),
            max_residual_sd=float(max(np.median(sd) + 3 * sd.std(), 1.001 * sd.max())),
        )

    def apply_frozen(self, centring: Centring) -> tuple[Floats, Floats]:
        """Centred values without failed probes and gain; and the SD of each sample's shifts beyond the reference's."""
        deviation = self.values - centring.centre[:, None]
        is_failed = (
            deviation - compute_column_medians(deviation)
            < -np.fmax(_FAILED_PROBE_SDS * centring.sd, _FAILED_PROBE_LOG2)[:, None]
        )
        centre = centring.centre / np.where(centring.divisor > 0, centring.divisor, np.nan)
        values = np.where(is_failed, np.nan, centring.apply(self.values))
        # Log ratios have no levels from which to measure a gain.
        if np.nanstd(centring.centre) > np.nanmedian(centring.sd):
            values = remove_gain(self.centroids.values, centre, values)
        sd = compute_rms(compute_residuals(self.centroids.values, values))
        return values, np.sqrt(np.where(sd > centring.max_residual_sd, sd**2 - centring.residual_sd**2, 0))

    def apply_by_batch(self, centring: Centring, column: str | None) -> tuple[Floats, Floats]:
        """Values centred within each shifted batch that can be balanced; and the SD of the shifts that remain."""
        values = centring.apply(self.values)
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # raised for all-NaN genes
            residuals = compute_residuals(self.centroids.values, values)
            shifts = find_batch_shifts(self.cohort, residuals, find_tumours(self.cohort.sheet), column)
        if shifts is None:
            return values, np.zeros(values.shape[1])
        shift_sd, n_centred = shifts.shift_sd.copy(), 0
        for members in (shifts.codes == code for code in np.unique(shifts.codes)):
            batch = replace(
                self, cohort=self.cohort.take(members), values=self.values[:, members], esr1=self.esr1[members]
            )
            own = batch.fit_centring("balanced") if members.sum() >= 2 * receptors.MIN_GROUP_SIZE else None
            if own and own.scaling == "balanced":
                values[:, members], shift_sd[members], n_centred = own.apply(batch.values), 0, n_centred + members.sum()
        record_decision(
            f"Genes shift with {shifts.column}, so {n_centred:,} of {len(shift_sd):,} samples are centred within it."
        )
        return values, shift_sd

    def _get_er_status(self) -> Floats:
        is_tumour = find_tumours(self.cohort.sheet)
        status = np.where(is_tumour, receptors.parse_recorded_status(self.cohort, "er"), np.nan)
        if receptors.has_both_statuses(status) or 2 * np.count_nonzero(~np.isnan(status)) > is_tumour.sum():
            return status
        esr1 = self.esr1[is_tumour]
        by_esr1 = np.heaviside(esr1 - receptors.find_mode_boundary(esr1[~np.isnan(esr1)]), 1)
        status[is_tumour] = self.centroids.infer_er_status(self.values[:, is_tumour], by_esr1)
        return status

    def _fit_balanced(self) -> Centring | None:
        status, values = self._get_er_status(), self.values[:, find_tumours(self.cohort.sheet)]
        sd, ones = np.nanstd(values, axis=1, ddof=1), np.ones(len(values))
        known = np.flatnonzero(~np.isnan(status))
        # A subject's further tumours would give it extra weight in the centre.
        status[np.delete(known, np.unique(self.cohort.subjects[known], return_index=True)[1])] = np.nan
        if receptors.has_both_statuses(status):
            centre = np.array([_compute_balanced_median(gene, status) for gene in self.values])
            # A gene with one value in every tumour has a failed probe.
            return Centring(np.where(sd > 1e-9, centre, np.nan), ones, sd, "balanced")
        if self.scale == "log" and _are_log_ratios(values):
            return Centring(0 * ones, ones, sd, "none", UNCENTRED_NOTE)
        return None

    def _fit_unbalanced(self, scaling: str) -> Centring:
        values = self.values
        sd, ones = np.nanstd(values, axis=1, ddof=1), np.ones(len(values))
        if scaling == "none":
            return Centring(0 * ones, ones, sd, scaling)
        if not 0.4 <= np.nanmean(self._get_er_status()) <= 0.85:
            notify(f"scaling := '{scaling}' miscalls subtypes unless ER status is mixed; this cohort may be skewed.")
        if scaling == "median":
            return Centring(np.nanmedian(values, axis=1), ones, sd, scaling)
        if scaling == "scale":
            return Centring(np.nanmean(values, axis=1), sd, sd, scaling)
        low, high = np.nanquantile(values, [0.025, 0.975], axis=1)
        return Centring((low + high) / 2, (high - low) / 2, sd, scaling)


def _compute_balanced_median(values: Floats, status: Floats) -> float:
    """Return the weighted median, with equal total weight on ER-positive and ER-negative tumours."""
    order = np.argsort(values)[: np.count_nonzero(~np.isnan(values))]
    order = order[~np.isnan(status[order])]
    positive = status[order] == 1
    if positive.all() or not positive.any():
        return np.nan
    cumulative_weight = np.cumsum(np.where(positive, (~positive).sum(), positive.sum()))
    median_indices = [
        np.searchsorted(cumulative_weight, cumulative_weight[-1] // 2),
        np.searchsorted(cumulative_weight, cumulative_weight[-1] // 2, "right"),
    ]
    return float(values[order[median_indices]].mean())


def _are_log_ratios(values: Floats) -> bool:
    """Whether `values` resemble log ratios to a tumour pool: near 0, but not centred on this cohort itself."""
    if values.shape[1] < 2 * receptors.MIN_GROUP_SIZE:
        return False
    sd = np.nanmedian(np.nanstd(values, axis=1, ddof=1))
    medians, means = (np.sqrt(np.nanmean(x**2)) for x in (np.nanmedian(values, axis=1), np.nanmean(values, axis=1)))
    return bool(medians < 2 * sd and min(medians, means) > 0.25 * sd)
