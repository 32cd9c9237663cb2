"""The residuals, robust errors and permutation test of a Cox model."""

from itertools import pairwise, starmap

import numpy as np

from epiduck.common.arrays import Floats, Ints
from epiduck.udfs.core.jit import kernel
from epiduck.udfs.core.seeds import Seeds, draw_index
from epiduck.udfs.stats.regression import newton
from epiduck.udfs.stats.regression.fitting import EFRON, RegressionDesign
from epiduck.udfs.stats.regression.likelihoods import evaluate_cox_likelihood
from epiduck.udfs.stats.resampling.permutation import STOP_AFTER, compute_sequential_p, is_as_extreme


def _find_run_starts(*columns: Floats) -> Ints:
    """Where each run of equal rows begins."""
    return np.flatnonzero(np.any([np.diff(column, prepend=np.nan) != 0 for column in columns], axis=0))


def _fit_covariates(design: RegressionDesign) -> Floats:
    """The estimates for the design's covariates alone, large where they are infinite and 0 where aliased."""
    if not len(design.covariates) or not len(design.rows):
        return np.zeros(len(design.covariates))
    return design.fit_features(np.zeros((1, design.rows.max() + 1))).terms[0, 0, :-1]


def _compute_expected_events(design: RegressionDesign, x: Floats, beta: Floats) -> tuple[Floats, Floats]:
    """Each row's expected number of events, and the information, for terms by rows `x`."""
    (p, n), (event, time, stratum) = x.shape, design.responses
    expected, information = beta @ x, np.zeros((p, p))
    evaluate_cox_likelihood(design.model == EFRON, n, p, x, event, time, stratum, expected, np.zeros(p), information)
    return expected, information + np.tril(information, -1).T


def compute_martingale_residuals(design: RegressionDesign) -> Floats:
    """Observed minus expected events under the covariates and strata, for the design's rows in its order."""
    expected = _compute_expected_events(design, design.covariates, _fit_covariates(design))[0]
    return design.responses[newton.OUTCOME] - expected  # type: ignore[no-any-return]


def _compute_score_residuals(design: RegressionDesign, x: Floats, beta: Floats) -> Floats:
    """Return each row's contribution to the score, as terms × rows."""
    event, time, stratum = design.responses
    residuals = np.empty_like(x)
    edges = [*_find_run_starts(stratum), len(time)]
    for run in starmap(slice, pairwise(edges)):
        terms, eta, is_event = x[:, run], beta @ x[:, run], event[run]
        risk = np.exp(eta - eta.max())
        starts = _find_run_starts(time[run])
        tie = np.searchsorted(starts, np.arange(len(risk)), "right") - 1
        weighted = np.vstack([risk, risk * terms])
        at_risk = np.cumsum(np.add.reduceat(weighted, starts, axis=1), axis=1)
        event_sums, event_counts = (
            np.add.reduceat(weighted * is_event, starts, axis=1),
            np.add.reduceat(is_event, starts),
        )
        # One column per event, whose risk set excludes a fraction of the events tied with it (Efron).
        event_ties = tie[is_event > 0]
        tie_fraction = (
            (np.arange(len(event_ties)) - np.searchsorted(event_ties, event_ties))
            / event_counts[event_ties]
            * (design.model == EFRON)
        )
        sums = at_risk[:, event_ties] - tie_fraction * event_sums[:, event_ties]
        means = sums / sums[0]
        by_time = np.zeros((3, len(means), len(starts)))
        np.add.at(
            by_time.T,
            event_ties,
            np.transpose([means / sums[0], tie_fraction * means / sums[0], means / event_counts[event_ties]]),
        )
        exposure = np.cumsum(by_time[0][:, ::-1], axis=1)[:, ::-1][:, tie] - is_event * by_time[1][:, tie]
        residuals[:, run] = is_event * (terms - by_time[2][1:, tie]) - risk * (terms * exposure[0] - exposure[1:])
    return residuals


def compute_robust_statistics(
    design: RegressionDesign, tested: Floats, cluster: Ints, beta: Floats
) -> tuple[Floats, float]:
    """Sandwich standard errors at `beta` (covariates, then the tested term), and that term's robust score test."""
    x = np.vstack([design.covariates, tested])
    x = x - x.mean(axis=1, keepdims=True)
    scale = np.where(x.any(axis=1), x.std(axis=1), 1)
    x /= scale[:, None]

    def compute_influence(coefficients: Floats) -> Floats:
        parts = np.linalg.pinv(
            _compute_expected_events(design, x, coefficients * scale)[1], 1e-11
        ) @ _compute_score_residuals(design, x, coefficients * scale)
        return np.array([np.bincount(cluster, part) for part in parts])

    with np.errstate(all="ignore"):
        under_null = compute_influence(np.append(_fit_covariates(design), 0))[-1]
        errors = np.sqrt((compute_influence(beta) ** 2).sum(axis=1)) / scale
        return errors, float(under_null.sum() ** 2 / (under_null**2).sum())


def compute_score_permutation_p(
    design: RegressionDesign, tested: Floats, residuals: Floats, max_permutations: int, state: Seeds
) -> float:
    """Compute the two-sided p of the Cox score by permuting the covariate-adjusted `tested` within strata."""
    edges = np.append(_find_run_starts(design.responses[newton.STRATUM]), len(tested))
    x = np.vstack([design.covariates, tested])
    x -= np.repeat(np.add.reduceat(x, edges[:-1], axis=1) / np.diff(edges), np.diff(edges), axis=1)
    adjusted = x[-1] - np.linalg.lstsq(x[:-1].T, x[-1])[0] @ x[:-1] if len(x) > 1 else x[-1]
    return _permute_scores(adjusted, residuals, edges, max_permutations, state)


@kernel
def _permute_scores(values: Floats, residuals: Floats, edges: Ints, max_permutations: int, state: Seeds) -> float:
    observed, hits, done = 0.0, 0, 0
    for i in range(len(values)):
        observed += values[i] * residuals[i]
    while done < max_permutations and hits < STOP_AFTER:
        score = 0.0
        for run in range(len(edges) - 1):
            for i in range(edges[run], edges[run + 1]):
                j = i + draw_index(state, edges[run + 1] - i)
                values[i], values[j] = values[j], values[i]
                score += values[i] * residuals[i]
        hits, done = hits + is_as_extreme(abs(score), abs(observed)), done + 1
    return compute_sequential_p(hits, done, STOP_AFTER)
