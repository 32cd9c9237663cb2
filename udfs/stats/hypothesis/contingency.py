"""Tests of contingency tables. A 2 × 2 table has a, b in the first row and c, d in the second."""

import math
from typing import Any

import numpy as np

from epiduck.common.arrays import Floats
from epiduck.udfs.core.jit import kernel
from epiduck.udfs.stats.distributions import compute_chi2_p, compute_critical_z
from epiduck.udfs.stats.moments import HypothesisResult, ignore_float_errors

# As in R, a table counts as at most as probable as the observed one within this relative tolerance.
_TOLERANCE_FACTOR = 1 + 1e-7


def run_fisher_test(tables: Floats, alternative: str = "two_sided", confidence: float = 0.95) -> dict[str, Floats]:
    """Fisher's exact test of each row (a, b, c, d), with the conditional odds ratio and its two-sided limits."""
    results = np.full((6, len(tables)), np.nan)
    _run_fisher_tests(np.array(tables, np.float64, order="C"), (1 - confidence) / 2, results)
    p = np.minimum(results[("two_sided", "less", "greater").index(alternative)], 1)
    return {"p_value": p, "odds_ratio": results[3], "ci_low": results[4], "ci_high": results[5]}


@ignore_float_errors
def run_chi_square_test(tables: Floats, correct: bool = True) -> tuple[HypothesisResult, Floats]:
    """Pearson's test of each table, without its empty rows and columns, and its smallest expected count."""
    rows, columns = tables.sum(axis=2), tables.sum(axis=1)
    expected = rows[:, :, None] * columns[:, None, :] / rows.sum(axis=1)[:, None, None]
    df = np.maximum((rows > 0).sum(axis=1) - 1.0, 0) * ((columns > 0).sum(axis=1) - 1)
    yates = np.where(correct & (df == 1), 0.5, 0)[:, None, None]
    terms = np.maximum(np.abs(tables - expected) - yates, 0) ** 2 / expected
    statistic = np.where(df > 0, np.sum(terms, axis=(1, 2), where=expected > 0), np.nan)
    min_expected = np.min(expected, axis=(1, 2), where=expected > 0, initial=np.inf)
    return HypothesisResult(statistic, df + 0 * statistic, compute_chi2_p(statistic, df)), min_expected + 0 * statistic


@ignore_float_errors
def compute_yates_statistic(x1: Any, n1: Any, x2: Any, n2: Any) -> Floats:
    """Compute the Yates-corrected chi-square of x1/n1 against x2/n2 in closed form. The arguments broadcast."""
    n, hits = np.add(n1, n2, dtype=np.float64), np.add(x1, x2, dtype=np.float64)
    excess = np.maximum(np.abs(x1 * n - hits * n1) - n / 2, 0)
    return np.asarray(n * excess**2 / (hits * (n - hits) * n1 * n2))


@ignore_float_errors
def estimate_proportion_difference(tables: Floats, correct: bool, confidence: float) -> dict[str, Floats]:
    """a / (a + b) minus c / (c + d), with the interval of R's prop.test."""
    n = tables.sum(axis=2)
    proportion = tables[:, :, 0] / n
    difference = proportion[:, 0] - proportion[:, 1]
    margin = compute_critical_z(confidence) * np.sqrt((proportion * (1 - proportion) / n).sum(axis=1))
    margin += correct * np.minimum((1 / n).sum(axis=1) / 2, np.abs(difference))
    low, high = np.maximum(difference - margin, -1), np.minimum(difference + margin, 1)
    return {"difference": difference, "ci_low": low, "ci_high": high}


@kernel
def _run_fisher_tests(tables: Floats, tail: float, results: Floats) -> None:
    sums = np.empty(8)
    for i in range(len(tables)):
        a, b, c, d = tables[i, 0], tables[i, 1], tables[i, 2], tables[i, 3]
        if not a + b + c + d > 0:
            continue
        _sum_table_weights(a, b, c, d, 1.0, 1e-305, 0.0, sums)
        _sum_table_weights(a, b, c, d, 1.0, 1e-305, sums[3] * _TOLERANCE_FACTOR, sums)
        results[0, i], results[1, i], results[2, i] = sums[4] / sums[0], sums[1] / sums[0], sums[2] / sums[0]
        is_minimum, is_maximum = min(a, d) == 0, min(b, c) == 0
        results[3, i] = 0.0 if is_minimum else math.inf if is_maximum else _solve_odds_ratio(a, b, c, d, math.nan, sums)
        results[4, i] = 0.0 if is_minimum else _solve_odds_ratio(a, b, c, d, tail, sums)
        results[5, i] = math.inf if is_maximum else 1 / _solve_odds_ratio(b, a, d, c, tail, sums)


@kernel(no_cpython_wrapper=True)
def _solve_odds_ratio(a: float, b: float, c: float, d: float, tail: float, sums: Floats) -> float:
    """Solve for the odds ratio at which P(first cell ≥ a) = `tail`, or its mean is `a` if `tail` is NaN."""
    if tail == 0:
        return 0.0
    log_odds = math.log((a + 0.5) * (d + 0.5) / ((b + 0.5) * (c + 0.5)))
    for _ in range(200):
        _sum_table_weights(a, b, c, d, math.exp(log_odds), 1e-30, 0.0, sums)
        mean = sums[5] / sums[0]
        if math.isnan(tail):
            step = -mean / (sums[6] / sums[0] - mean * mean)
        else:
            # The logarithm of the tail is concave, so Newton's method converges monotonically.
            step = math.log(tail * sums[0] / sums[2]) / (sums[7] / sums[2] - mean)
        log_odds += max(min(step, 1.0), -1.0)
        if not abs(step) > 1e-9:
            break
    return math.exp(log_odds)


@kernel(no_cpython_wrapper=True)
def _sum_table_weights(
    a: float, b: float, c: float, d: float, odds: float, min_weight: float, extreme_weight: float, sums: Floats
) -> None:
    """Sum the weights of the tables with these margins, outwards from the mode, down to `min_weight`.

    With k the first cell minus `a`, `sums` receives: all weights; those with k ≤ 0, k ≥ 0 and k = 0; those of at most
    `extreme_weight`; weights times k and k²; and weights times k where k ≥ 0.
    """
    first, last = -min(a, d), min(b, c)
    mode, upper_bound = first, last
    while mode < upper_bound:
        k = np.floor((mode + upper_bound) / 2)
        if odds * (b - k) * (c - k) > (a + k + 1) * (d + k + 1):
            mode = k + 1
        else:
            upper_bound = k
    for j in range(len(sums)):
        sums[j] = 0.0
    for direction in (1.0, -1.0):
        k, weight = mode, 1.0
        while weight > min_weight:
            if direction > 0 or k < mode:
                sums[0] += weight
                sums[1] += weight * (k <= 0)
                sums[2] += weight * (k >= 0)
                sums[3] += weight * (k == 0)
                sums[4] += weight * (weight <= extreme_weight)
                sums[5] += weight * k
                sums[6] += weight * k * k
                sums[7] += weight * max(k, 0.0)
            if direction > 0:
                weight *= odds * (b - k) * (c - k) / ((a + k + 1) * (d + k + 1))
            else:
                weight *= (a + k) * (d + k) / (odds * (b - k + 1) * (c - k + 1))
            k += direction
