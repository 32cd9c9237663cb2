"""Pearson's and Spearman's correlations, on the pairs in which both values are present."""

import math
from functools import cache
from itertools import permutations
from typing import NamedTuple

import numpy as np

from epiduck.common.arrays import Floats, Ints
from epiduck.udfs.core.jit import kernel
from epiduck.udfs.stats.distributions import apply_alternative, compute_normal_p, compute_t_p
from epiduck.udfs.stats.hypothesis.ranks import compute_exact_p, has_no_rank_ties, rank_runs, select_tail
from epiduck.udfs.stats.moments import REASSOCIATION_FLAGS, ignore_float_errors

# R enumerates all permutations up to the first sample size, and uses an Edgeworth series up to the second.
_MAX_EXACT_N, _MAX_SERIES_N = 9, 1290


class CorrelationResult(NamedTuple):
    n: Floats
    correlation: Floats
    statistic: Floats
    p_value: Floats


def compute_pearson(x: Floats, y: Floats, offsets: Ints, alternative: str = "two_sided") -> CorrelationResult:
    """Correlate each run `x[offsets[i] : offsets[i + 1]]` with `y`, which has the same layout or is one shared run."""
    return _test_correlation(*_compute_centred_sums(x, y, offsets), alternative)


def compute_spearman(
    x: Floats, y: Floats, offsets: Ints, alternative: str = "two_sided", exact: bool = True, series: bool = False
) -> CorrelationResult:
    """As `compute_pearson`, on ranks. Without ties, p is `exact` for n ≤ 9, and may use R's `series` for larger n."""
    x_ranks, y_ranks = np.empty((2, len(x)))
    _mask_incomplete_pairs(x, y, offsets, x_ranks, y_ranks)
    n, xx, yy, xy = _compute_centred_sums(rank_runs(x_ranks, offsets), rank_runs(y_ranks, offsets), offsets)
    result = _test_correlation(n, xx, yy, xy, alternative)
    has_no_ties = has_no_rank_ties(n, xx) & has_no_rank_ties(n, yy) & (n > 1)
    # An integer statistic that is 0 at a correlation of -1 and increases with the correlation.
    agreement = np.rint(xx + xy)
    mask = exact & has_no_ties & (n <= _MAX_EXACT_N)
    result.p_value[mask] = compute_exact_p(agreement[mask], _count_spearman_null, [n[mask]], alternative)
    mask = series & has_no_ties & (n > _MAX_EXACT_N) & (n <= _MAX_SERIES_N)
    if mask.any():
        tails = (_compute_edgeworth_tail(n[mask], (sign * xy[mask] - 0.5) / xx[mask]) for sign in (-1, 1))
        result.p_value[mask] = select_tail(next(tails), next(tails), alternative)
    return result


def _compute_centred_sums(x: Floats, y: Floats, offsets: Ints) -> tuple[Floats, Floats, Floats, Floats]:
    n, xx, yy, xy = sums = np.empty((4, len(offsets) - 1))
    _sum_centred_products(x, y, offsets, sums)
    return n, xx, yy, xy


@ignore_float_errors
def _test_correlation(n: Floats, xx: Floats, yy: Floats, xy: Floats, alternative: str) -> CorrelationResult:
    r = np.clip(xy / np.sqrt(xx * yy), -1, 1)
    t = np.where(n > 2, r * np.sqrt((n - 2) / ((1 - r) * (1 + r))), np.nan)
    return CorrelationResult(n, r, t, apply_alternative(compute_t_p(t, n - 2), t, alternative))


@cache
def _count_spearman_null(n: int) -> Floats:
    products = np.array(list(permutations(range(n))), np.int8) @ np.arange(n)
    return np.bincount(products - products.min()).astype(np.float64)


def _compute_edgeworth_tail(n: Floats, rho: Floats) -> Floats:
    """P(correlation > rho) by the Edgeworth series of Best and Roberts 1975."""
    x, b = rho * np.sqrt(n - 1), 1 / n
    terms = [
        0.2274 + 0.2531 * b + 0.1745 * b**2,
        -0.0758 + 0.1033 * b + 0.3932 * b**2,
        -0.0879 * b - 0.0151 * b**2,
        0.0072 * b - 0.0831 * b**2,
        0.0131 * b**2,
        -0.00046 * b**2,
    ]
    correction = x * b * sum(term * x ** (2 * power) for power, term in enumerate(terms)) * np.exp(-x * x / 2)
    return np.clip(apply_alternative(compute_normal_p(x), x, "greater") + correction, 0, 1)


@kernel
def _mask_incomplete_pairs(xs: Floats, ys: Floats, offsets: Ints, masked_xs: Floats, masked_ys: Floats) -> None:
    for i in range(len(offsets) - 1):
        start, stop = offsets[i], offsets[i + 1]
        x, y = xs[start:stop], ys[start:stop] if len(ys) == len(xs) else ys
        masked_x, masked_y = masked_xs[start:stop], masked_ys[start:stop]
        for j in range(len(x)):
            present = (x[j] == x[j]) & (y[j] == y[j])
            masked_x[j] = x[j] if present else math.nan
            masked_y[j] = y[j] if present else math.nan


@kernel(fastmath=REASSOCIATION_FLAGS)
def _sum_centred_products(xs: Floats, ys: Floats, offsets: Ints, sums: Floats) -> None:
    for i in range(len(offsets) - 1):
        x = xs[offsets[i] : offsets[i + 1]]
        y = ys[offsets[i] : offsets[i + 1]] if len(ys) == len(xs) else ys
        x_origin = y_origin = 0.0
        for j in range(len(x)):
            x_origin, y_origin = x[j], y[j]
            if x_origin == x_origin and y_origin == y_origin:
                break
        n = x_sum = y_sum = xx = yy = xy = 0.0
        for j in range(len(x)):
            present = (x[j] == x[j]) & (y[j] == y[j])
            dx, dy = x[j] - x_origin, y[j] - y_origin
            dx, dy = dx if present else 0.0, dy if present else 0.0
            n += 1.0 if present else 0.0
            x_sum += dx
            y_sum += dy
            xx += dx * dx
            yy += dy * dy
            xy += dx * dy
        sums[0, i], sums[1, i] = n, xx - x_sum * x_sum / n
        sums[2, i], sums[3, i] = yy - y_sum * y_sum / n, xy - x_sum * y_sum / n
