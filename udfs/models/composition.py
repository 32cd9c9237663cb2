"""Cell composition as covariates: known fractions, and the components by which the controls differ."""

import numpy as np
import pyarrow as pa
from scipy import special

from epiduck.common.arrays import Bools, Floats, to_floats
from epiduck.common.messages import EpiduckError, format_list, notify
from epiduck.genomics.sheets import get_column

_MAX_COMPONENTS, _CONTROLS_PER_COMPONENT = 5, 8
# Components come from this fraction of the probes: the most variable in controls, which field defects are not.
_VARIABLE_FRACTION = 0.25
# A probe follows composition if that is significant within the groups, and is a marker with this adjusted R².
_MAX_WITHIN_P, _MIN_POOLED_R2 = 0.02, 0.4
_MIN_MARKERS, _MAX_MARKERS = 10, 500


def pivot_fractions(fractions: pa.Table, samples: list[str]) -> tuple[list[str], Floats]:
    """Cell types × the given samples, from a result of `cell_fractions()`."""
    ids, types, values = (get_column(fractions, name, "fractions") for name in ("sample_id", "cell_type", "fraction"))
    sample_ids = np.array(ids.to_pylist(), str)
    used = np.isin(sample_ids, samples)
    if not used.any():
        raise EpiduckError(f"fractions has none of the samples {format_list(samples, 3)}.")
    if absent := sorted(set(samples) - set(sample_ids)):
        notify(f"{len(absent):,} of {len(samples):,} samples have no fractions: {format_list(absent, 4)}.")
    names, type_index = np.unique(np.array(types.to_pylist(), str)[used], return_inverse=True)
    cell = type_index * len(samples) + np.searchsorted(samples, sample_ids[used])
    if len(np.unique(cell)) < len(cell):
        raise EpiduckError("fractions has more than one row for a sample and cell type. Keep one of each.")
    pivoted = np.full((len(names), len(samples)), np.nan)
    pivoted.flat[cell] = to_floats(values)[used]
    return names.tolist(), pivoted


def estimate_components(beta: Floats, is_control: Bools) -> Floats:
    """Components × samples: those of the controls that exceed noise, with the cases projected on them."""
    controls = beta[:, is_control]
    beta = beta[(~np.isnan(controls)).sum(axis=1) >= max(0.8 * is_control.sum(), 2)]
    mean, sd = np.nanmean(beta[:, is_control], axis=1), np.nanstd(beta[:, is_control], axis=1, ddof=1)
    rows = np.argsort(-sd, kind="stable")[: int(_VARIABLE_FRACTION * np.count_nonzero(sd))]
    if not len(rows):
        return np.empty((0, len(is_control)))
    z = np.nan_to_num((beta[rows] - mean[rows, None]) / sd[rows, None])
    loadings, singular_values, _ = np.linalg.svd(z[:, is_control], full_matrices=False)
    # The largest singular value of noise is near √probes + √samples.
    n_components = np.count_nonzero(singular_values > 1.1 * (np.sqrt(len(rows)) + np.sqrt(is_control.sum())))
    return np.asarray(loadings.T[: min(n_components, _MAX_COMPONENTS, is_control.sum() // _CONTROLS_PER_COMPONENT)] @ z)


def remove_composition(beta: Floats, covariates: Floats, is_case: Bools) -> tuple[Bools, Floats]:
    """Which probes follow `covariates` (rows × samples), and those probes' residuals from them.

    A marker of composition gets NaN, since error in the covariates would leave part of its effect in the residuals.
    """
    markers = _centre_rows(beta[_find_markers(beta, covariates)[0]][:_MAX_MARKERS], [is_case | True])
    if len(markers) >= _MIN_MARKERS:
        # Many markers measure composition more precisely than the covariates that identified them.
        covariates = np.vstack([covariates, np.linalg.eigh(markers.T @ markers)[1][:, -1]])
    is_marker, residuals = _find_markers(beta, covariates)
    within_r2, _, n_terms = _regress_rows(beta, covariates, [is_case, ~is_case])
    if not 0 < n_terms < (df := len(is_case) - 2 - n_terms):
        within_r2, n_terms, df = np.zeros(len(beta)), 1, 1
    # R² has a beta distribution under the null hypothesis.
    is_follower = special.betaincc(n_terms / 2, df / 2, within_r2) < _MAX_WITHIN_P
    residuals[is_marker] = np.nan
    return is_follower | is_marker, residuals[is_follower | is_marker]


def _find_markers(beta: Floats, covariates: Floats) -> tuple[Bools, Floats]:
    """Which probes are markers of `covariates`, and every probe's residuals from them."""
    r2, residuals, n_terms = _regress_rows(beta, covariates, [np.ones(beta.shape[1], bool)])
    df = beta.shape[1] - 1
    return (1 - r2) * df < (1 - _MIN_POOLED_R2) * (df - n_terms), residuals


def _regress_rows(beta: Floats, covariates: Floats, groups: list[Bools]) -> tuple[Floats, Floats, int]:
    """Each probe's R² and residuals, with a mean for each of `groups`; and the rank of the covariates."""
    vectors, singular_values, _ = np.linalg.svd(_centre_rows(covariates, groups).T, full_matrices=False)
    basis, centred = vectors[:, singular_values > 1e-6 * max(singular_values.max(), 1e-3)], _centre_rows(beta, groups)
    projections = centred @ basis
    r2 = (projections**2).sum(axis=1) / np.maximum((centred**2).sum(axis=1), 1e-300)
    return r2.clip(max=1), np.where(np.isnan(beta), np.nan, centred - projections @ basis.T), basis.shape[1]


def _centre_rows(values: Floats, groups: list[Bools]) -> Floats:
    """Each row minus its mean in each group of columns, with 0 for missing."""
    centred = np.empty(values.shape)
    for members in groups:
        block = values[:, members]
        n = np.maximum((~np.isnan(block)).sum(axis=1, keepdims=True), 1)
        centred[:, members] = np.nan_to_num(block - np.nansum(block, axis=1, keepdims=True) / n)
    return centred
