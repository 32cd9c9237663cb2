"""Cell fractions of mixed samples, given the β of pure cell types.

Both methods solve normal equations, which are as small as the number of cell types. `design` is probes × terms,
`betas` is samples × probes with NaN for missing, and a sample whose probes leave the terms collinear gets NaN.
"""

import math

import numpy as np

from epiduck.common.arrays import Bools, Floats
from epiduck.udfs.core.jit import kernel
from epiduck.udfs.stats.moments import compute_dot_product


def estimate_robust_fractions(reference: Floats, betas: Floats, max_iterations: int) -> Floats:
    """Robust partial correlations: Huber regression with an intercept, negatives set to 0, scaled to sum to 1."""
    # Centring leaves the slopes as they are, and keeps the equations well conditioned.
    design = np.column_stack([reference - reference.mean(axis=0), np.ones(len(reference))])
    coefficients = np.empty((len(betas), design.shape[1]))
    _fit_huber_regressions(design, design.T.copy(), design.T @ design, betas, max_iterations, coefficients)
    positive = np.maximum(coefficients[:, :-1], 0)
    total = positive.sum(axis=1, keepdims=True)
    # A sample with one β at every probe has slopes that are only rounding error.
    return np.asarray(positive / np.where(total > 1e-9, total, np.nan))


def estimate_projected_fractions(reference: Floats, betas: Floats, sum_to_one: bool) -> Floats:
    """Constrained projection: least squares with fractions of at least 0 that sum to 1, or to at most 1."""
    # A cell type with β of 0 everywhere is the slack variable of the inequality constraint.
    design = reference.copy() if sum_to_one else np.column_stack([reference, np.zeros(len(reference))])
    fractions = np.empty((len(betas), design.shape[1]))
    _fit_projections(design, design.T.copy(), design.T @ design, betas, reference.shape[1], fractions)
    return fractions[:, : reference.shape[1]]


@kernel
def _fit_huber_regressions(
    design: Floats, terms: Floats, full_gram: Floats, betas: Floats, max_iterations: int, coefficients: Floats
) -> None:
    """As MASS::rlm: reweight until the residuals change by 1e-4 of their size."""
    n_probes, k = design.shape
    gram, weighted_gram, factor = np.empty((k, k)), np.empty((k, k)), np.empty((k, k))
    moment, weighted_moment = np.empty(k), np.empty(k)
    y, present, residual, sizes = np.empty(n_probes), np.empty(n_probes), np.empty(n_probes), np.empty(n_probes)
    previous, all_terms = np.empty(n_probes), np.empty(k, np.bool_)
    for a in range(k):
        all_terms[a] = True
    for sample in range(len(betas)):
        n = _fill_normal_equations(design, terms, full_gram, betas[sample], y, present, gram, moment)
        slopes = coefficients[sample]
        _solve_cholesky(gram, moment, all_terms, k, factor, slopes)
        for iteration in range(max_iterations + 1):
            for i in range(n_probes):
                previous[i], residual[i] = residual[i], y[i]
            for a in range(k):
                slope = slopes[a]
                for i in range(n_probes):
                    residual[i] -= terms[a, i] * slope * present[i]
            for i in range(n_probes):
                previous[i] -= residual[i]
                sizes[i] = residual[i] + previous[i]
            converged = iteration > 0 and compute_dot_product(previous, previous) <= 1e-8 * compute_dot_product(
                sizes, sizes
            )
            if converged or iteration == max_iterations or math.isnan(slopes[0]):
                break
            for i in range(n_probes):
                sizes[i] = abs(residual[i]) if present[i] else math.inf
            limit = 1.345 * _select_median(sizes, n) / 0.6745
            if limit < 1e-14:
                break
            for a in range(k):
                weighted_moment[a] = moment[a]
                for b in range(k):
                    weighted_gram[a, b] = gram[a, b]
            # Most probes keep a weight of 1, so only the others are visited, to subtract the weight they lose.
            for i in range(n_probes):
                if abs(residual[i]) > limit:
                    _subtract_probe_weight(
                        design, i, y[i], 1 - limit / abs(residual[i]), weighted_gram, weighted_moment
                    )
            _solve_cholesky(weighted_gram, weighted_moment, all_terms, k, factor, slopes)


@kernel
def _fit_projections(
    design: Floats, terms: Floats, full_gram: Floats, betas: Floats, n_types: int, fractions: Floats
) -> None:
    """Lawson and Hanson's active sets.

    Where fractions sum to 1, the residual is (design - y) × fractions. Its minimum norm over all such fractions
    is found by non-negative least squares of [design - y; 1] on [0; 1], with the solution scaled to sum to 1.
    """
    n_probes, k = design.shape
    gram, factor, moment, ones, trial = np.empty((k, k)), np.empty((k, k)), np.empty(k), np.empty(k), np.empty(k)
    y, present, free = np.empty(n_probes), np.empty(n_probes), np.empty(k, np.bool_)
    for sample in range(len(betas)):
        n = _fill_normal_equations(design, terms, full_gram, betas[sample], y, present, gram, moment)
        weights, squares = fractions[sample], compute_dot_product(y, y)
        for a in range(k):
            free[a] = True
        _solve_cholesky(gram, moment, free, n_types, factor, weights)
        if math.isnan(weights[0]):
            continue
        for a in range(k):
            free[a], weights[a], ones[a] = False, 0.0, 1.0
            for b in range(a + 1):
                gram[a, b] = gram[b, a] = (gram[a, b] - moment[a] - moment[b] + squares) / n + 1
        for _ in range(10 * k):
            entering, max_gradient = -1, 1e-13
            for a in range(k):
                gradient = 1 - compute_dot_product(gram[a], weights)
                if not free[a] and gradient > max_gradient:
                    entering, max_gradient = a, gradient
            if entering < 0:
                break
            free[entering] = True
            _solve_cholesky(gram, ones, free, k, factor, trial)
            # Rounding alone can give a positive gradient to a term that the free terms already span.
            if not trial[entering] > 0:
                break
            while True:
                step, leaving = 1.0, -1
                for a in range(k):
                    if free[a] and trial[a] <= 0 and weights[a] <= step * (weights[a] - trial[a]):
                        step, leaving = weights[a] / (weights[a] - trial[a]), a
                for a in range(k):
                    weights[a] += step * (trial[a] - weights[a])
                if leaving < 0:
                    break
                free[leaving], weights[leaving] = False, 0.0
                _solve_cholesky(gram, ones, free, k, factor, trial)
        total = compute_dot_product(weights, ones)
        for a in range(k):
            weights[a] /= total


@kernel
def _fill_normal_equations(
    design: Floats,
    terms: Floats,
    full_gram: Floats,
    beta: Floats,
    y: Floats,
    present: Floats,
    gram: Floats,
    moment: Floats,
) -> int:
    """Fill the normal equations over the probes that a sample has, and count those. `y` is 0 at the others."""
    n = len(beta)
    for a in range(len(gram)):
        for b in range(len(gram)):
            gram[a, b] = full_gram[a, b]
    for i in range(len(beta)):
        y[i], present[i] = beta[i], 1.0
        if math.isnan(beta[i]):
            y[i], present[i] = 0.0, 0.0
            _subtract_probe_weight(design, i, y[i], 1 - present[i], gram, moment)
            n -= 1
    for a in range(len(gram)):
        moment[a] = compute_dot_product(terms[a], y)
    return n


@kernel
def _subtract_probe_weight(design: Floats, i: int, y: float, weight: float, gram: Floats, moment: Floats) -> None:
    """Subtract `weight` times probe i's contribution from the equations' lower triangle."""
    for a in range(len(moment)):
        weighted_term = weight * design[i, a]
        moment[a] -= weighted_term * y
        for b in range(a + 1):
            gram[a, b] -= weighted_term * design[i, b]


@kernel
def _solve_cholesky(gram: Floats, moment: Floats, free: Bools, k: int, factor: Floats, solution: Floats) -> None:
    """Cholesky on the first k terms that are `free`. The others get 0, and all get NaN if those are collinear."""
    for a in range(k):
        for b in range(a + 1):
            remainder = gram[a, b]
            for c in range(b):
                remainder -= factor[a, c] * factor[b, c]
            if not (free[a] and free[b]):
                factor[a, b] = 1.0 if a == b else 0.0
            elif b < a:
                factor[a, b] = remainder / factor[b, b]
            else:
                factor[a, a] = math.sqrt(remainder) if remainder > 1e-11 * gram[a, a] + 1e-12 else math.nan
        remainder = moment[a] if free[a] else 0.0
        for c in range(a):
            remainder -= factor[a, c] * solution[c]
        solution[a] = remainder / factor[a, a]
    for a in range(k - 1, -1, -1):
        for c in range(a + 1, k):
            solution[a] -= factor[c, a] * solution[c]
        solution[a] /= factor[a, a]


@kernel
def _select_median(values: Floats, n: int) -> float:
    """The median of the n smallest values, by quickselect, which reorders them."""
    low, high, middle = 0, len(values) - 1, n // 2
    while low < high:
        pivot = values[(low + high) // 2]
        values[(low + high) // 2], values[high] = values[high], pivot
        split = low
        # Swapping every time avoids an unpredictable branch.
        for i in range(low, high):
            value = values[i]
            values[i], values[split] = values[split], value
            split += value < pivot
        values[high], values[split] = values[split], pivot
        if split == middle:
            break
        low, high = (split + 1, high) if split < middle else (low, split - 1)
    below = values[middle] if n % 2 else values[0]
    for i in range(middle):
        below = values[i] if values[i] > below else below
    return float(below + values[middle]) / 2
