"""Newton's method for every regression model, over many groups or features in one call."""

import math

import numpy as np

from epiduck.common.arrays import Floats, Ints
from epiduck.udfs.core.jit import kernel
from epiduck.udfs.stats.regression.likelihoods import (
    evaluate_conditional_likelihood,
    evaluate_cox_likelihood,
    evaluate_glm_likelihood,
)

LINEAR, LOGISTIC, CONDITIONAL, EFRON, BRESLOW = range(5)
# The status of a term.
ESTIMATED, ALIASED, INFINITE, UNCONVERGED = range(4)
# The columns of a fit's summary.
N, EVENTS, LOGLIK_ZERO, LOGLIK_REDUCED, LOGLIK = range(5)
# The rows of `responses`.
OUTCOME, TIME, STRATUM = range(3)

_MAX_ITERATIONS = 200
# A term is aliased when the others leave less than this fraction of its information.
_ALIAS_TOLERANCE = 1e-11


@kernel
def fit_many(
    model: int,
    starts: Ints,
    ends: Ints,
    varying: Floats,
    stride: int,
    covariates: Floats,
    responses: Floats,
    ridge: float,
    summary: Floats,
    terms: Floats,
) -> None:
    """Fit rows `starts[g]:ends[g]` for each g, excluding those where `varying[g * stride + row]` is missing.

    `varying` is the tested term, except in a linear model, where it is the outcome and the tested term is in
    `responses[OUTCOME]`. `terms[g]` gets each term's estimate, standard error and status: the intercept if
    the model has one, the covariates, and last the tested term, so that it is the one marked as aliased.
    """
    first = 1 if model <= LOGISTIC else 0
    p, max_rows = first + len(covariates) + 1, 1
    for g in range(len(starts)):
        max_rows = max(max_rows, ends[g] - starts[g])
    x, complete_responses, eta = np.empty((p, max_rows)), np.empty((3, max_rows)), np.empty(max_rows)
    vectors, factor, status = np.zeros((6, p)), np.empty((p, p)), np.empty(p)
    centre, scale, penalty, beta, reduced, solved = (
        vectors[0],
        vectors[1],
        vectors[2],
        vectors[3],
        vectors[4],
        vectors[5],
    )
    reusable, null_loglik, reduced_loglik = False, 0.0, 0.0
    for g in range(len(starts)):
        # A plain 0 would make numba compile every callee a second time, for that constant.
        n, events = int(np.int64(0)), 0.0
        for i in range(starts[g], ends[g]):
            value = varying[g * stride + i]
            if math.isfinite(value):
                x[0, n] = 1.0
                for j in range(len(covariates)):
                    x[first + j, n] = covariates[j, i]
                x[p - 1, n] = responses[OUTCOME, i] if model == LINEAR else value
                complete_responses[OUTCOME, n] = value if model == LINEAR else responses[OUTCOME, i]
                complete_responses[TIME, n], complete_responses[STRATUM, n] = responses[TIME, i], responses[STRATUM, i]
                events += complete_responses[OUTCOME, n]
                n += 1
        summary[g, N], summary[g, EVENTS] = n, events
        if n == 0:
            continue
        for j in range(first, p):
            centre[j], scale[j] = _standardise_values(x[j], n)
            penalty[j] = ridge / (scale[j] * scale[j])
        outcome_mean, outcome_scale = (
            _standardise_values(complete_responses[OUTCOME], n) if model == LINEAR else (0.0, 1.0)
        )
        is_complete = stride > 0 and n == ends[g] - starts[g]
        if model != LINEAR and not (is_complete and reusable):
            for j in range(p):
                reduced[j] = 0.0
            null_loglik, reduced_loglik = _maximise_likelihood(
                model, n, p - 1, x, complete_responses, penalty, reduced, eta, factor, status
            )
            for j in range(p - 1):
                if status[j] != ESTIMATED:
                    for k in range(p):
                        reduced[k] = 0.0
        reusable = is_complete
        for j in range(p):
            beta[j] = reduced[j]
        best = _maximise_likelihood(model, n, p, x, complete_responses, penalty, beta, eta, factor, status)[1]
        summary[g, LOGLIK_ZERO], summary[g, LOGLIK_REDUCED], summary[g, LOGLIK] = null_loglik, reduced_loglik, best
        for j in range(p):
            # Each reported term is a combination of the standardised ones.
            estimate = outcome_mean if j < first else 0.0
            for k in range(p):
                if j < first:
                    solved[k] = 1.0 if k == 0 else -centre[k] / scale[k]
                else:
                    solved[k] = 1 / scale[k] if k == j else 0.0
                estimate += solved[k] * beta[k] * outcome_scale
            terms[g, 0, j], terms[g, 2, j] = estimate, status[j]
            terms[g, 1, j] = math.sqrt(_solve_lower_triangular(factor, p, solved)) * outcome_scale


@kernel(no_cpython_wrapper=True)
def _standardise_values(values: Floats, n: int) -> tuple[float, float]:
    """Centre and scale in place. A constant becomes exactly 0."""
    origin, mean, squares = values[0], 0.0, 0.0
    for i in range(n):
        values[i] -= origin
        mean += values[i]
    mean /= n
    for i in range(n):
        values[i] -= mean
        squares += values[i] * values[i]
    scale = math.sqrt(squares / n) if squares > 0 else 1.0
    inverse = 1 / scale
    for i in range(n):
        values[i] *= inverse
    return origin + mean, scale


@kernel(no_cpython_wrapper=True)
def _maximise_likelihood(
    model: int,
    n: int,
    p: int,
    x: Floats,
    complete_responses: Floats,
    penalty: Floats,
    beta: Floats,
    eta: Floats,
    factor: Floats,
    status: Floats,
) -> tuple[float, float]:
    """Move `beta` to the maximum. Return the first and last log-likelihoods, and the information's Cholesky factor.

    A term is infinite if Newton's method still updates it after the likelihood has converged.
    """
    step, score, y = np.zeros(p), np.empty(p), complete_responses[OUTCOME]
    initial, best, gain, converged = np.nan, -np.inf, np.inf, False
    for _ in range(_MAX_ITERATIONS):
        for i in range(n):
            eta[i] = 0.0
        loglik = 0.0
        for j in range(p):
            coefficient = beta[j]
            for i in range(n):
                eta[i] += coefficient * x[j, i]
            loglik -= penalty[j] * coefficient * coefficient / 2
            score[j] = -penalty[j] * coefficient
            for k in range(j + 1):
                factor[j, k] = penalty[j] if j == k else 0.0
        if model <= LOGISTIC:
            loglik += evaluate_glm_likelihood(model == LOGISTIC, n, p, x, y, eta, score, factor)
        elif model == CONDITIONAL:
            loglik += evaluate_conditional_likelihood(n, p, x, y, complete_responses[STRATUM], eta, score, factor)
        else:
            loglik += evaluate_cox_likelihood(
                model == EFRON, n, p, x, y, complete_responses[TIME], complete_responses[STRATUM], eta, score, factor
            )
        if not loglik >= best - 1e-10 * (1 + abs(best)):
            for j in range(p):
                step[j] /= 2
                beta[j] -= step[j]
            continue
        is_first_iteration, best = math.isnan(initial), loglik
        if is_first_iteration:
            initial = loglik
        for j in range(p):
            for k in range(j + 1):
                residual = factor[j, k]
                for m in range(k):
                    residual -= factor[j, m] * factor[k, m]
                if k < j:
                    factor[j, k] = residual / factor[k, k]
                    continue
                is_singular = not residual > _ALIAS_TOLERANCE * (
                    max(factor[j, j], 1.0) if is_first_iteration else factor[j, j]
                )
                if is_first_iteration:
                    status[j] = ALIASED if is_singular else ESTIMATED
                elif is_singular and status[j] == ESTIMATED:
                    status[j] = INFINITE
                factor[j, j] = math.sqrt(residual) if status[j] == ESTIMATED else np.inf
        converged, gain = gain < 1e-10, _solve_lower_triangular(factor, p, score)
        converged = converged or gain < 1e-15
        for j in range(p - 1, -1, -1):
            for k in range(j + 1, p):
                score[j] -= factor[k, j] * step[k]
            step[j] = score[j] / factor[j, j]
            beta[j] += step[j]
        if converged:
            break
    for j in range(p):
        if status[j] == ESTIMATED and (abs(step[j]) > 1e-4 or not converged):
            status[j] = INFINITE if converged else UNCONVERGED
    return initial, best


@kernel(no_cpython_wrapper=True)
def _solve_lower_triangular(factor: Floats, p: int, values: Floats) -> float:
    """Solve the lower triangle in place, and return the solution's squared norm."""
    squares = 0.0
    for j in range(p):
        for k in range(j):
            values[j] -= factor[j, k] * values[k]
        values[j] /= factor[j, j]
        squares += values[j] * values[j]
    return squares
