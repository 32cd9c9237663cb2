"""A logistic model of each site's methylated reads, with beta-binomial variance and an empirical Bayes dispersion.

A site's p-value is averaged over the posterior of its dispersion, as limma's moderated t is over that of its variance.
The prior is estimated from the sites, separately for three ranges of methylation. It also covers the correlation of a
subject's samples, which may therefore differ from site to site.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from scipy.special import chdtri, ndtri

from epiduck.common.arrays import Floats, Ints
from epiduck.common.messages import EpiduckError
from epiduck.genomics.matrix import Matrix
from epiduck.udfs.core.seeds import derive_seeds
from epiduck.udfs.stats.bisulfite.kernels import (
    DISPERSIONS,
    LANE_COUNT,
    MINOR_FRACTION,
    RESIDUAL_DF,
    SAMPLE_COUNT,
    TERM_DF,
    CandidateModels,
    average_candidates,
    fit_sites,
)
from epiduck.udfs.stats.result_notes import TOO_FEW, explain_missing_p

_PRIOR_SITE_COUNT = 4000
_MINOR_FRACTION_EDGES = (0.05, 0.2)
_MOMENT_SITE_COUNT = 1500
_CORRELATIONS = (0.0, 0.5, 0.8, 0.95)
# The factor by which a small group's dispersion may exceed its average ratio to the others' at one site.
_MINORITY_EXCESS = 8
_BLOCK_ROWS = 2048


class BetaBinomialFit(NamedTuple):
    """One element per feature, in the matrix's order, and NaN where `note` is not NULL."""

    # The log2 odds ratio, which is a difference of M-values. It is NaN for a term of several columns.
    estimate: Floats
    # The normal deviate of the p-value, or its chi-square per degree of freedom for a term of several columns.
    statistic: Floats
    p_value: Floats
    dispersion: Floats
    n_samples: NDArray[np.int32]
    note: pa.Array


def fit_beta_binomial(
    source: Matrix,
    covariates: Floats,
    term: Floats,
    subjects: NDArray[Any] | None = None,
    groups: NDArray[Any] | None = None,
) -> BetaBinomialFit:
    """Test the columns of `term` at each site of `source`, adjusted for `covariates` and an intercept.

    The other arguments have one row per sample. Samples with equal `subjects` are correlated, and each of `groups`
    may have a dispersion of its own.
    """
    sample_count = source.shape[1]
    subject_codes = np.arange(sample_count) if subjects is None else np.unique(subjects, return_inverse=True)[1]
    order = np.argsort(subject_codes, kind="stable")
    source, term = source.take_samples(order), term.reshape(sample_count, -1)[order]
    basis, covariate_count, term_norm = _build_basis(covariates[order], term)
    subject_starts = np.r_[0, np.cumsum(np.bincount(subject_codes))]
    # Sites are chosen and summed in the order of their keys' hashes, so the order of the rows has no effect.
    site_order = np.argsort(derive_seeds(source.features, 0))
    group_codes = np.zeros(sample_count, int) if groups is None else np.unique(groups[order], return_inverse=True)[1]
    ones = np.ones(group_codes.max() + 1)
    models = CandidateModels(basis, covariate_count, subject_starts, group_codes, 0.02 * ones, ones[None], np.zeros(1))
    models = _add_structures(models, _estimate_group_dispersions(source, site_order[:_MOMENT_SITE_COUNT], models))
    log_prior = _estimate_prior(source, site_order[:_PRIOR_SITE_COUNT], models)
    dispersions = np.outer(models.multipliers[:, group_codes].mean(axis=1), DISPERSIONS).ravel()

    def fit_block(_: slice, beta: Floats, depth: Floats) -> Floats:
        summary, log_likelihood, chi_square, estimate = fit_sites(beta, depth, models)
        log_likelihood += log_prior[_find_strata(summary)]
        df = summary[:, TERM_DF].copy()
        return np.hstack([summary, average_candidates(log_likelihood, chi_square, estimate, df, dispersions)])

    fitted = source.apply(fit_block, "beta", "depth", label="Testing read counts", block_rows=_BLOCK_ROWS).T
    p_value, chi_square, estimate, dispersion = fitted[-4:]
    p_value, df = np.minimum(p_value, 1), fitted[TERM_DF]
    if term.shape[1] == 1:
        estimate = estimate / (term_norm * np.log(2))
        statistic = np.copysign(np.where(p_value > 0, ndtri(p_value / 2), np.sqrt(chi_square)), estimate)
    else:
        estimate = np.full(len(p_value), np.nan)
        statistic = np.where(p_value > 0, chdtri(df, p_value), chi_square) / df
    causes = {TOO_FEW: fitted[SAMPLE_COUNT] < 2, "values do not vary": fitted[MINOR_FRACTION] <= 1e-9}
    note = explain_missing_p(p_value, causes, "the term is not estimable from the samples that have reads")
    return BetaBinomialFit(estimate, statistic, p_value, dispersion, fitted[SAMPLE_COUNT].astype(np.int32), note)


def _build_basis(covariates: Floats, term: Floats) -> tuple[Floats, int, float]:
    """Return the orthonormal model columns, how many precede the term, and the last one's residual norm."""
    fixed = np.column_stack([np.ones(len(term)), covariates])
    basis, covariate_count, norm = np.empty((len(term), 0)), 0, 0.0
    for index, column in enumerate(np.column_stack([fixed, term]).T):
        residual = column - basis @ (column @ basis)
        residual -= basis @ (residual @ basis)
        norm = float(np.linalg.norm(residual))
        if norm > 1e-7 * np.linalg.norm(column):
            basis = np.column_stack([basis, residual / norm])
            covariate_count += index < fixed.shape[1]
    if basis.shape[1] == covariate_count:
        raise EpiduckError("The tested term is collinear with the covariates; remove the collinear ones.")
    if basis.shape[1] == len(basis):
        raise EpiduckError("There are too few samples to estimate a dispersion. Add samples, or use fewer covariates.")
    return np.ascontiguousarray(basis), covariate_count, norm


def _map_sites(source: Matrix, sites: Ints, work: Callable[[Floats, Floats], Floats]) -> Floats:
    """Return the rows of `work(beta, depth)` for `sites`, in that order."""
    results = source.take_features(sites).apply(lambda _, beta, depth: work(beta, depth), "beta", "depth")
    return results[np.argsort(np.argsort(sites))]


def _estimate_group_dispersions(source: Matrix, sites: Ints, models: CandidateModels) -> Floats:
    """Return each group's dispersion over all `sites`, by the method of moments."""
    leverage, membership = (models.basis**2).sum(axis=1), np.eye(models.groups.max() + 1)[models.groups]

    def sum_moments(beta: Floats, depth: Floats) -> Floats:
        means = beta.copy()
        summary = fit_sites(means, depth, models)[0]
        is_used = (depth > 0) & (summary[:, [TERM_DF]] > 0)
        residual_share = np.maximum(1 - leverage * len(leverage) / np.maximum(summary[:, [SAMPLE_COUNT]], 1), 0)
        variance = np.where(is_used, residual_share * means * (1 - means), 0)
        binomial = variance / np.maximum(depth, 1)
        excess = np.where(is_used, (beta - means) ** 2, 0) - binomial
        return np.hstack([excess @ membership, (variance - binomial) @ membership])

    excess, scale = _map_sites(source, sites, sum_moments).sum(axis=0).reshape(2, -1)
    # A group with few values stays near the pooled estimate.
    pooled = excess.sum() / max(scale.sum(), 1e-9)
    return np.asarray(np.clip((excess + 5 * pooled) / (scale + 5), 0.003, 0.5))


def _add_structures(models: CandidateModels, group_dispersions: Floats) -> CandidateModels:
    """Cross the groups' relative dispersions with the correlations that repeated samples may have."""
    profiles, sizes = [group_dispersions], np.bincount(models.groups)
    # The level is at risk only where a small group varies more. Skewed fractions mimic the opposite case.
    if (is_small := sizes < sizes.max() / 1.5).any():
        profiles.append(group_dispersions * np.where(is_small, _MINORITY_EXCESS, 1))
    multipliers = [np.maximum(profile / profile.max(), 1 / 32) for profile in profiles]
    correlations = _CORRELATIONS if np.diff(models.subject_starts).max() > 1 else _CORRELATIONS[:1]
    return models._replace(
        working_dispersions=group_dispersions,
        multipliers=np.repeat(multipliers, len(correlations), axis=0),
        correlations=np.tile(correlations, len(multipliers)),
    )


def _find_strata(summary: Floats) -> Ints:
    return np.searchsorted(_MINOR_FRACTION_EDGES, summary[:, MINOR_FRACTION])


def _estimate_prior(source: Matrix, sites: Ints, models: CandidateModels) -> Floats:
    """Return the log prior of the candidates in each stratum of methylation."""
    fitted = _map_sites(source, sites, lambda beta, depth: np.hstack(fit_sites(beta, depth, models)[:2]))
    fitted = fitted[(fitted[:, TERM_DF] > 0) & (fitted[:, RESIDUAL_DF] > 0)]
    strata, log_likelihood = _find_strata(fitted), fitted[:, -len(models.correlations) * LANE_COUNT :]
    # With few sites the prior stays near this log-normal.
    initial = np.tile(np.exp(-0.5 * ((np.log(DISPERSIONS) + 4) / 2) ** 2), len(models.correlations))
    initial = 0.8 * _fit_mixture(log_likelihood, initial) + 0.2 * initial / initial.sum()
    stratum_count = len(_MINOR_FRACTION_EDGES) + 1
    return np.log([_fit_mixture(log_likelihood[strata == index], initial) for index in range(stratum_count)])


def _fit_mixture(log_likelihood: Floats, initial: Floats, pseudocount: float = 10) -> Floats:
    """Estimate the candidates' weights by EM, with `pseudocount` additional sites distributed as `initial`."""
    likelihood = np.exp(np.maximum(log_likelihood - log_likelihood.max(axis=1, keepdims=True), -100))
    weights = initial = initial / initial.sum()
    for _ in range(200):
        counts = weights * (1 / (likelihood @ weights) @ likelihood) + pseudocount * initial
        weights = counts / counts.sum()
    return weights
