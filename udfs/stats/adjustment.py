"""Multiple-testing adjustment of p-values. NaN stays NaN and does not count as a test."""

from functools import cache
from typing import Literal

import numpy as np

from epiduck.common.arrays import Floats
from epiduck.common.messages import notify

type Adjustment = Literal["bh", "by", "holm", "bonferroni", "storey"]

_LAMBDAS = np.minimum(0.05 + 0.05 * np.arange(19), 0.95)


def adjust_p_values(p: Floats, method: Adjustment = "bh") -> Floats:
    """Adjust `p` as R's `p.adjust` does, or as `qvalue` does for Storey's method."""
    tested = np.flatnonzero(~np.isnan(p))
    order = tested[np.argsort(p[tested])]
    ascending, n = p[order], len(order)
    rank = np.arange(1, n + 1)
    if method == "bonferroni":
        scaled = ascending * n
    elif method == "holm":
        scaled = np.maximum.accumulate(ascending * rank[::-1])
    else:
        effective_test_count = n * np.sum(1 / rank) if method == "by" else n
        scaled = np.minimum.accumulate((effective_test_count / rank * ascending)[::-1])[::-1]
    adjusted = np.full(len(p), np.nan)
    adjusted[order] = np.minimum(scaled, 1) * (estimate_pi0(ascending) if method == "storey" and n else 1)
    return adjusted


def estimate_pi0(p: Floats, cutoff: float | None = None) -> float:
    """Estimate Storey's proportion of true nulls from the p-values ≥ `cutoff`, or smoothed over a grid of cutoffs."""
    ascending = np.sort(p[~np.isnan(p)])
    if not len(ascending):
        return np.nan
    cutoffs = _LAMBDAS if cutoff is None else np.array([cutoff])
    proportions = (1 - np.searchsorted(ascending, cutoffs) / len(ascending)) / (1 - cutoffs)
    estimate = float(proportions @ _compute_smoother_weights() if cutoff is None else proportions[0])
    if proportions[-1] == 0 or estimate <= 0:
        notify("There are too few large p-values to estimate Storey's pi0; using pi0 = 1, which is equivalent to BH.")
        return 1.0
    return min(estimate, 1.0)


@cache
def _compute_smoother_weights() -> Floats:
    """Return the weights that evaluate a cubic smoothing spline (3 df, equally spaced knots) at its last knot."""
    inner = len(_LAMBDAS) - 2
    second_difference = np.diff(np.eye(len(_LAMBDAS)), 2, axis=0)
    overlap = (4 * np.eye(inner) + np.eye(inner, k=1) + np.eye(inner, k=-1)) / 6
    eigenvalues, eigenvectors = np.linalg.eigh(second_difference.T @ np.linalg.solve(overlap, second_difference))
    low, high = 1e-3, 1e6
    for _ in range(50):
        penalty = (low * high) ** 0.5
        shrinkage = 1 / (1 + penalty * eigenvalues)
        low, high = (penalty, high) if shrinkage.sum() > 3 else (low, penalty)
    return np.asarray(eigenvectors @ (shrinkage * eigenvectors[-1]))
