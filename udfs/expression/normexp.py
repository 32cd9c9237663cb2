"""Normexp background correction of array intensities."""

from collections.abc import Callable

import numpy as np
from scipy.special import erfcx

from epiduck.common.arrays import Floats

# Curvature is highest among the dimmest spots, which are kept individually. Brighter spots are binned.
_N_UNBINNED, _LOG_BIN_WIDTH = 500, 0.01


def fit_normexp(intensity: Floats) -> Floats:
    """Fit μ, σ and α of normal noise plus exponential signal by saddle-point likelihood (Silver et al. 2009)."""
    x = np.sort(intensity[~np.isnan(intensity)])
    if len(x) < 4 or x[0] == x[-1]:
        return np.full(3, np.nan)
    starts = np.arange(min(_N_UNBINNED, len(x)))
    if len(x) > _N_UNBINNED:
        bin_starts = np.geomspace(
            _N_UNBINNED, len(x), int(np.log(len(x) / _N_UNBINNED) / _LOG_BIN_WIDTH) + 1, endpoint=False
        )
        starts = np.union1d(starts, bin_starts.astype(np.int64))
    weight = np.diff(starts, append=len(x)).astype(float)
    bin_means = np.add.reduceat(x, starts) / weight
    mu = next((q for q in np.quantile(x, [0.05, 0.1]) if q > x[0]), x[0] + 0.05 * (x[-1] - x[0]))
    sigma, alpha = np.sqrt(np.mean((x[x < mu] - mu) ** 2)), max(x.mean() - mu, 1e-6)
    start = np.array([mu, np.log(sigma), np.log(alpha)])
    with np.errstate(all="ignore"):
        mu, *log_parameters = _minimise_nelder_mead(
            lambda parameters: _compute_negative_log_likelihood(parameters, bin_means, weight), start
        )
    return np.array([mu, *np.exp(log_parameters)])


def _minimise_nelder_mead(cost: Callable[[Floats], float], start: Floats) -> Floats:
    """Nelder and Mead's search, in Nash's (1990) variant and with R's stopping rule.

    The likelihood is so flat that SciPy's variant converges to a different point, and dim spots then differ from
    limma's by 0.3%.
    """
    vertices = start + np.vstack([np.zeros(3), 0.1 * abs(start).max() * np.eye(3)])
    costs = np.array([cost(vertex) for vertex in vertices])
    tolerance = np.sqrt(np.finfo(float).eps) * abs(costs[0])

    def replace_if_better(index: int, point: Floats) -> bool:
        if better := (value := cost(point)) < costs[index]:
            vertices[index], costs[index] = point, value
        return bool(better)

    for _ in range(250):
        best, worst = int(costs.argmin()), int(costs.argmax())
        if costs[worst] - costs[best] <= tolerance:
            break
        centroid = (vertices.sum(axis=0) - vertices[worst]) / 3
        reflected = replace_if_better(worst, 2 * centroid - vertices[worst])
        if costs[worst] < costs[best]:
            replace_if_better(worst, 2 * vertices[worst] - centroid)
        elif not replace_if_better(worst, (vertices[worst] + centroid) / 2) and not reflected:
            vertices[:] = (vertices + vertices[best]) / 2
            costs[:] = [cost(vertex) for vertex in vertices]
    return np.array(vertices[costs.argmin()])


def _compute_negative_log_likelihood(parameters: Floats, x: Floats, weight: Floats) -> float:
    """Return the negative second-order saddle-point log likelihood, from K(θ) = μθ + σ²θ²/2 − log(1 − αθ)."""
    sigma, alpha = np.exp(parameters[1:])
    variance, excess = sigma * sigma, x - parameters[0]
    # K′(θ) = x is a quadratic in u = α / (1 − αθ). Each form of its root avoids cancellation on one side.
    shifted = excess - variance / alpha
    root = np.sqrt(shifted * shifted + 4 * variance) + abs(shifted)
    u = np.where(shifted > 0, root / 2, 2 * variance / root)
    theta, curvature = 1 / alpha - 1 / u, variance + u * u
    curvature_ratio = u * u / curvature
    log_density = np.log(u / (alpha * np.sqrt(2 * np.pi * curvature))) + theta * (variance * theta / 2 - excess)
    total = (weight * (log_density + curvature_ratio * curvature_ratio * (3 / 4 - 5 / 6 * curvature_ratio))).sum()
    return -float(total) if np.isfinite(total) else np.inf


def compute_expected_signal(intensity: Floats, mu: float, sigma: float, alpha: float) -> Floats:
    """Return the expected signal given each intensity, which is always positive."""
    z = (intensity - mu - sigma * sigma / alpha) / sigma
    # For z < -1e4 the two terms cancel catastrophically, so their asymptotic limit is used.
    with np.errstate(divide="ignore"):
        return np.asarray(sigma * np.where(z < -1e4, -1 / z, z + np.sqrt(2 / np.pi) / erfcx(-z / np.sqrt(2))))
