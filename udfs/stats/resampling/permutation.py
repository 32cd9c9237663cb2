"""Permutation p-values that stop early (Besag and Clifford 1991).

A feature stops once `stop_after` permutations have equalled or exceeded its statistic. Its p-value is then valid,
with a relative error near 1 / sqrt(stop_after), so most permutations are spent on the features with small p-values.
"""

from collections.abc import Callable

import numpy as np

from epiduck.common.arrays import Bools, Floats, Ints
from epiduck.common.parallel import check_cancelled
from epiduck.udfs.core.jit import kernel
from epiduck.udfs.stats.moments import compute_group_moments, ignore_float_errors, run_welch_test
from epiduck.udfs.stats.resampling.folds import LabelPermutations

STOP_AFTER = 20
# The relative tolerance within which a permuted statistic equals the observed one.
_RELATIVE_TOLERANCE = 1e-9
_BATCH_CELLS, _MAX_BATCH_SIZE = 2**20, 2048


@kernel
def is_as_extreme(permuted: float, observed: float) -> bool:
    """Return whether `permuted` ≥ `observed` within rounding. NaN counts as true, which is conservative."""
    return not permuted < observed - _RELATIVE_TOLERANCE * min(abs(observed), 1e300)


@kernel
def compute_sequential_p(hits: int, done: int, stop_after: int) -> float:
    """The p-value after `done` permutations, of which `hits` reached the observed statistic. Never 0."""
    return hits / done if hits >= stop_after else (hits + 1) / (done + 1)


def compute_permutation_p(
    observed: Floats, permuted: Callable[[Ints, slice], Floats], n_permutations: int, stop_after: int = STOP_AFTER
) -> tuple[Floats, Ints]:
    """Each feature's p-value, NaN where `observed` is, and how many permutations it took.

    `permuted(features, run)` gives the statistics of those features (rows) under a run of the permutations
    (columns). The test is upper-tailed, so pass absolute values for a two-sided test.
    """
    p = np.full(len(observed), np.nan)
    hits, done = np.zeros((2, len(observed)), np.int64)
    active = np.flatnonzero(~np.isnan(observed))
    start = 0
    while len(active) and start < n_permutations:
        check_cancelled()
        size = min(max(start, 64), max(_BATCH_CELLS // len(active), 64), _MAX_BATCH_SIZE, n_permutations - start)
        statistics = np.array(permuted(active, slice(start, start + size)), np.float64, order="C")
        _count_hits(statistics, np.array(observed[active]), active, stop_after, hits, done, p)
        active = active[hits[active] < stop_after]
        start += size
    return p, done


@ignore_float_errors
def run_welch_permutation_test(
    block: Floats, permutations: LabelPermutations, stop_after: int = STOP_AFTER
) -> tuple[Floats, Floats, Ints]:
    """Welch's t for each row, its two-sided p-value under shuffled boolean labels, and the permutations used."""
    is_case = permutations.labels
    moments = compute_group_moments(block, is_case)
    t = run_welch_test(moments).statistic
    present = ~np.isnan(block)
    deviations = np.where(present & ~np.isnan(t)[:, None], block, 0)
    deviations -= present * np.nan_to_num(t * 0 + moments.mean[:, 0])[:, None]
    powers = np.stack([present, deviations, deviations**2], axis=1)
    totals = powers.sum(axis=2)

    def compute_statistics(features: Ints, labels: Bools) -> Floats:
        sums = powers[features].reshape(3 * len(features), len(is_case)) @ labels.T.astype(np.float64)
        return _compute_absolute_t(sums.reshape(len(features), 3, len(labels)), totals[features])

    observed = compute_statistics(np.arange(len(block)), is_case[None])[:, 0]
    p, done = compute_permutation_p(
        observed + 0 * t,
        lambda features, run: compute_statistics(features, permutations.get_rows(run)),
        permutations.count,
        stop_after,
    )
    return t, p, done


@kernel
def _compute_absolute_t(sums: Floats, totals: Floats) -> Floats:
    """|t| from the cases' count, sum and sum of squares under each permutation, and those of all samples."""
    absolute_t = np.empty((len(sums), sums.shape[2]))
    for i in range(len(sums)):
        for j in range(sums.shape[2]):
            m, x, xx = sums[i, 0, j], sums[i, 1, j], sums[i, 2, j]
            n, y, yy = totals[i, 0] - m, totals[i, 1] - x, totals[i, 2] - xx
            variance = (xx - x * x / m) / (m * (m - 1)) + (yy - y * y / n) / (n * (n - 1))
            absolute_t[i, j] = abs(x / m - y / n) / np.sqrt(variance) if min(m, n) > 1 else np.nan
    return absolute_t


@kernel
def _count_hits(
    statistics: Floats, observed: Floats, active: Ints, stop_after: int, hits: Ints, done: Ints, p: Floats
) -> None:
    for row in range(len(active)):
        i = active[row]
        for column in range(statistics.shape[1]):
            done[i] += 1
            hits[i] += is_as_extreme(statistics[row, column], observed[row])
            if hits[i] == stop_after:
                break
        p[i] = compute_sequential_p(hits[i], done[i], stop_after)
