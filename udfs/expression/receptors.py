"""ER, PR and HER2 status, parsed from the sheet or inferred from the expression of each receptor's gene."""

import re
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
lazy from scipy.special import expit

from epiduck.common.arrays import Floats
from epiduck.common.messages import notify
from epiduck.genomics.design import Cohort, select_cohort
from epiduck.genomics.matrix import Matrix
from epiduck.genomics.sheets import get_column, normalise_level
lazy from epiduck.udfs.models.roc import compute_auc, compute_roc_curve

GENES = {"er": "ESR1", "pr": "PGR", "her2": "ERBB2"}
# The minimum number of positive and of negative tumours for fitting a cut-off or a centre.
MIN_GROUP_SIZE = 5
# Modes this many standard deviations apart overlap by 7%. The halves of one skewed mode are closer.
MIN_SEPARATION = 3.0

_STATUS_BY_LABEL = {
    **dict.fromkeys(("1", "+", "pos", "positive", "true", "yes", "y", "p", "amplified"), 1.0),
    **dict.fromkeys(("0", "-", "−", "neg", "negative", "false", "no", "n", "not amplified"), 0.0),
}


@dataclass(frozen=True)
class ReceptorCutoff:
    value: float = np.nan
    basis: str | None = None
    auc: float = np.nan
    note: str | None = None


def select_assayed_cohort(sheet: pa.Table, source: Matrix) -> Cohort:
    """Select the samples of `source` that are in `sheet`, or all of them if `sheet` is empty."""
    if not len(sheet):
        return Cohort(source.samples, pa.table({"sample_id": source.samples}))
    assayed = np.isin(get_column(sheet, "sample_id").cast(pa.string()).to_pylist(), source.samples)
    return select_cohort(sheet.filter(assayed) if assayed.any() else sheet, source)


def parse_recorded_status(cohort: Cohort, receptor: str) -> Floats:
    """Return 1, 0 or NaN for each sample, from a column such as `er`, `ER status` or `er_ihc`."""
    for name in cohort.sheet.column_names:
        if not re.fullmatch(rf"{receptor}([ _.](status|ihc|positive|status_by_ihc))?", name, re.I):
            continue
        values = [normalise_level(value).removeprefix(receptor).strip() for value in cohort.sheet[name].to_pylist()]
        if not any(re.match(r"\d", value) and value not in _STATUS_BY_LABEL for value in values):
            return np.array([_STATUS_BY_LABEL.get(value, np.nan) for value in values])
        notify(f"Sheet column {name} was ignored: it contains numeric scores. Recode it as positive or negative.")
    return np.full(len(cohort.samples), np.nan)


def has_both_statuses(status: Floats) -> bool:
    return bool(min((status == 0).sum(), (status == 1).sum()) >= MIN_GROUP_SIZE)


def fit_cutoff(expression: Floats, status: Floats) -> ReceptorCutoff:
    """Fit the cut-off that maximises Youden's J against `status`, or else the boundary between two modes."""
    present = ~np.isnan(expression)
    if not present.any():
        return ReceptorCutoff(note="the gene was not measured in a tumour")
    expression, status = expression[present], status[present]
    is_recorded = ~np.isnan(status)
    if has_both_statuses(status):
        area = compute_auc(expression[is_recorded], status[is_recorded] == 1)
        if area <= 0.5:
            return ReceptorCutoff(auc=area, note="expression is no higher in the tumours recorded as positive")
        thresholds, sensitivity, specificity = compute_roc_curve(expression[is_recorded], status[is_recorded] == 1)
        best_index = int(np.argmax(sensitivity + specificity))
        return ReceptorCutoff(thresholds[best_index : best_index + 2].mean(), "recorded status", area)
    boundary = find_mode_boundary(expression)
    if np.isnan(boundary):
        return ReceptorCutoff(note="no recorded status, and expression does not fall into two clear groups")
    return ReceptorCutoff(boundary, "two modes")


def find_mode_boundary(values: Floats) -> float:
    """Return the decision boundary of a two-normal, equal-variance mixture, or NaN if `values` is unimodal."""
    x, n = np.sort(values), len(values)
    if n < 2 * MIN_GROUP_SIZE or x[0] == x[-1]:
        return np.nan
    # Each row is one EM run from a different initial split.
    responsibility = (np.arange(n) >= n * np.array([[0.1], [0.3], [0.5], [0.7], [0.9]])).astype(float)
    for _ in range(100):
        upper_weight = np.clip(responsibility.mean(axis=1, keepdims=True), 1e-9, 1 - 1e-9)
        upper_mean = (responsibility @ x)[:, None] / (n * upper_weight)
        lower_mean = ((1 - responsibility) @ x)[:, None] / (n * (1 - upper_weight))
        variance = np.maximum(
            x.var() - upper_weight * (1 - upper_weight) * (upper_mean - lower_mean) ** 2, 1e-9 * x.var()
        )
        log_odds = (
            np.log(upper_weight / (1 - upper_weight))
            + (upper_mean - lower_mean) * (x - (upper_mean + lower_mean) / 2) / variance
        )
        responsibility = expit(log_odds)
    lower_log_density = (
        np.log(1 - upper_weight) - np.log(variance / x.var()) / 2 - (x - lower_mean) ** 2 / (2 * variance)
    )
    log_likelihood_gain = (lower_log_density + np.logaddexp(0, log_odds)).sum(axis=1) + n / 2
    best_index = int(np.argmax(log_likelihood_gain))
    n_low = int((log_odds[best_index] < 0).sum())
    separated = (upper_mean - lower_mean)[best_index, 0] >= MIN_SEPARATION * np.sqrt(variance[best_index, 0])
    # BIC must favour the mixture, which has two more parameters.
    if log_likelihood_gain[best_index] > np.log(n) and separated and MIN_GROUP_SIZE <= n_low <= n - MIN_GROUP_SIZE:
        return float(x[n_low - 1 : n_low + 1].mean())
    return np.nan
