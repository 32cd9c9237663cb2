"""Logistic regression under the elastic-net penalty, by coordinate descent (Friedman et al. 2010)."""

import math

import numpy as np

from epiduck.common.arrays import Bools, Floats
from epiduck.common.parallel import check_cancelled
from epiduck.udfs.core.jit import kernel


def fit_penalty_path(
    x: Floats, is_case: Bools, alpha: float, penalty_fractions: Floats, tolerance: float = 1e-10
) -> Floats:
    """Coefficients, then the intercept, for standardised features × samples: one row per penalty.

    `penalty_fractions` descend, and are relative to the smallest penalty that keeps every coefficient at 0.
    Cases and controls each have total weight 0.5. Descent ends when no step changes the log odds by more than
    `tolerance`, in weighted squares.
    """
    y, weight = is_case.astype(np.float64), compute_balanced_weights(is_case)
    max_penalty = np.abs(x @ (weight * (y - 0.5))).max(initial=0)
    path = np.zeros((len(penalty_fractions), len(x) + 1))
    for index, fraction in enumerate(penalty_fractions):
        check_cancelled()
        if fraction < 1 and max_penalty > 0:
            # The path is nearly linear, so extrapolation gives a good warm start.
            previous, fit = path[max(index - 1, 0)], path[index]
            extrapolated = 2 * previous - path[max(index - 2, 0)]
            fit[:] = np.where(extrapolated * previous > 0, extrapolated, 0)
            _run_coordinate_descent(
                x, y, weight, max_penalty * fraction, max_penalty * fraction * (1 - alpha) / alpha, tolerance, fit
            )
    return path


def compute_balanced_weights(is_case: Bools) -> Floats:
    return np.where(is_case, 0.5 / int(is_case.sum()), 0.5 / int((~is_case).sum()))


# Reassociation makes the sums several times faster. The inputs contain no NaN.
@kernel(fastmath={"reassoc", "contract"})
def _run_coordinate_descent(
    x: Floats, y: Floats, weight: Floats, lasso: float, ridge: float, tolerance: float, fit: Floats
) -> None:
    """Move `fit` to the optimum: Newton steps, each solved over the features that can be nonzero."""
    p, n = x.shape
    curvature, residual, initial_residual = np.empty(n), np.empty(n), np.empty(n)
    active, scales = np.empty(p, np.int64), np.empty(p)
    log_odds = np.empty(n)
    for i in range(n):
        log_odds[i] = fit[p]
    for j in range(p):
        if fit[j] != 0:
            for i in range(n):
                log_odds[i] += fit[j] * x[j, i]
    for _ in range(200):
        total = 0.0
        for i in range(n):
            probability = 1 / (1 + math.exp(-log_odds[i]))
            variance = probability * (1 - probability)
            curvature[i] = weight[i] * (variance if variance > 1e-5 else 1e-5)
            residual[i] = initial_residual[i] = weight[i] * (y[i] - probability)
            total += curvature[i]
        n_active = 0
        for j in range(p):
            gradient, scale = 0.0, 0.0
            for i in range(n):
                gradient += x[j, i] * residual[i]
                scale += x[j, i] * x[j, i] * curvature[i]
            if fit[j] != 0 or abs(gradient) > lasso:
                active[n_active], scales[n_active] = j, scale
                n_active += 1
        # A Newton step need be no more exact than its quadratic approximation.
        sweeps, max_change, sweep_tolerance = 0, np.inf, tolerance
        while max_change > sweep_tolerance and sweeps < 1000:
            step = 0.0
            for i in range(n):
                step += residual[i] / total
            for i in range(n):
                residual[i] -= step * curvature[i]
            fit[p] += step
            sweeps, max_change = sweeps + 1, total * step * step
            for index in range(n_active):
                j, scale = active[index], scales[index]
                row, gradient = x[j], 0.0
                for i in range(n):
                    gradient += row[i] * residual[i]
                gradient += scale * fit[j]
                size = (abs(gradient) - lasso) / (scale + ridge)
                step = (math.copysign(size, gradient) if size > 0 else 0.0) - fit[j]
                if step != 0:
                    fit[j] += step
                    for i in range(n):
                        residual[i] -= step * curvature[i] * row[i]
                    max_change = scale * step * step if scale * step * step > max_change else max_change
            if sweeps == 1 and max_change / 30 > sweep_tolerance:
                sweep_tolerance = max_change / 30
        for i in range(n):
            log_odds[i] += (initial_residual[i] - residual[i]) / curvature[i]
        if sweeps == 1:
            return
