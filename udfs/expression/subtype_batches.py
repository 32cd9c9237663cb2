"""Batch effects among the intrinsic genes, measured by what no combination of centroids explains."""

import re
from dataclasses import dataclass

import numpy as np

from epiduck.common.arrays import Bools, Floats, Ints
from epiduck.genomics.covariates import is_batch_name, read_categories
from epiduck.genomics.design import Cohort

_PLATFORM_NAME = re.compile(r"(?i)(\w+_)?(platform|study|cohort|dataset|series)(_?id)?")
_UNIT_NAME = re.compile(r"(?i)subject|patient|donor|individual|pair|family")
# A batch is shifted if its genes' SD of shifts exceeds this fraction of the SD of a sample's residuals.
_MIN_RELATIVE_SHIFT = 0.5
_MIN_BATCH_SIZE = 5
# A gain is removed if it differs from 1 by this many standard errors.
_MIN_GAIN_T = 3.5


def compute_residuals(terms: Floats, values: Floats) -> Floats:
    """Genes × samples, after each sample's regression on `terms`, scaled to the variance of the errors."""
    residuals = np.full(values.shape, np.nan)
    for sample, column in enumerate(values.T):
        is_present = ~np.isnan(column)
        design = np.column_stack([terms[is_present], np.ones(is_present.sum())])
        if len(design) >= 2 * design.shape[1]:
            coefficients, _, rank, _ = np.linalg.lstsq(design, column[is_present])
            inflation = np.sqrt(len(design) / (len(design) - rank))
            residuals[is_present, sample] = (column[is_present] - design @ coefficients) * inflation
    return residuals


def compute_rms(values: Floats) -> Floats:
    """Each column's root mean square, ignoring NaN."""
    columns = np.ascontiguousarray(values.T)
    n = (~np.isnan(columns)).sum(axis=1)
    return np.asarray(np.sqrt(np.nansum(columns**2, axis=1) / np.where(n, n, np.nan)))


def remove_gain(centroids: Floats, centre: Floats, centred: Floats) -> Floats:
    """Undo a platform's compression or stretching of the log scale, which leaves each gene's level in `centred`."""
    level = compute_residuals(centroids, np.where(np.isnan(centred), np.nan, centre[:, None]))
    residuals, corrected = compute_residuals(centroids, centred), centred.copy()
    for sample in range(centred.shape[1]):
        is_present = ~np.isnan(residuals[:, sample])
        x, y = level[is_present, sample], residuals[is_present, sample]
        if x @ x > 1e-9:
            slope = x @ y / (x @ x)
            error_variance = ((y - slope * x) ** 2).sum() / max(len(x) - centroids.shape[1] - 2, 1)
            corrected[:, sample] -= slope * centre * (slope**2 * (x @ x) > _MIN_GAIN_T**2 * error_variance)
    return corrected


@dataclass(frozen=True)
class BatchShifts:
    """A column of the sheet whose levels shift the genes."""

    column: str
    codes: Ints
    # For each sample, the SD over genes of its level's shift from the cohort; 0 if that is negligible.
    shift_sd: Floats


def find_batch_shifts(cohort: Cohort, residuals: Floats, is_tumour: Bools, column: str | None) -> BatchShifts | None:
    """The shifts by `column`, or else by the column named like a batch or platform that has the largest."""
    names = [
        name
        for name in cohort.sheet.column_names
        if (is_batch_name(name) and not _UNIT_NAME.search(name)) or _PLATFORM_NAME.fullmatch(name)
    ]
    best = None
    for name in names if column is None else [column]:
        codes, shift_sd = read_categories(cohort.sheet, name).codes, np.zeros(len(is_tumour))
        for code in np.unique(codes):
            members = residuals[:, (codes == code) & is_tumour]
            if members.shape[1] >= _MIN_BATCH_SIZE:
                shifts = np.nanmean(members, axis=1) - np.nanmean(residuals[:, is_tumour], axis=1)
                variance = np.nanmean(np.nanvar(members, axis=1, ddof=1))
                excess = np.nanmean(shifts**2) - variance / members.shape[1]
                shift_sd[codes == code] = np.sqrt(excess) if excess > _MIN_RELATIVE_SHIFT**2 * variance else 0
        if shift_sd.sum() > (best.shift_sd.sum() if best else 0):
            best = BatchShifts(name, codes, shift_sd)
    return best


def compute_margin_sd(centroids: Floats, values: Floats, order: Ints, shift_sd: Floats) -> Floats:
    """The SD of each sample's margin between the centroids `order[:, -2:]` under random shifts of its genes."""
    similarity = np.asarray(np.corrcoef(centroids.T))[order[:, -1], order[:, -2]]
    spread = compute_rms(compute_residuals(centroids[:, :0], values))
    n_genes = np.maximum((~np.isnan(values)).sum(axis=0), 1)
    return np.asarray(shift_sd / np.where(spread > 0, spread, np.nan) * np.sqrt(2 * (1 - similarity) / n_genes))
