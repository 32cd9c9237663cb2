"""Average ranks, and the tests computed from their moments. The variance of the ranks corrects for ties."""

import math
from collections.abc import Callable
from functools import cache
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from epiduck.common.arrays import Bools, Floats, Ints
from epiduck.udfs.core.jit import kernel
from epiduck.udfs.stats.distributions import apply_alternative, compute_chi2_p, compute_normal_p
from epiduck.udfs.stats.moments import (
    GroupedRuns,
    HypothesisResult,
    Moments,
    compute_run_moments,
    ignore_float_errors,
    partition_squares,
)

# As in R, p-values are exact for fewer values than this.
EXACT_BELOW = 50
# A sort key packs a column index and the leading bits of its value. Wider rows leave too few bits for the value.
_MAX_PACKED_WIDTH = 4096


class RankTestResult(NamedTuple):
    statistic: Floats
    z: Floats
    p_value: Floats
    exact: Bools


def compute_average_ranks(block: Floats) -> Floats:
    """Ranks within each row, from 1. Ties share their mean, and NaN stays NaN."""
    offsets = np.arange(len(block) + 1) * block.shape[1]
    return rank_runs(np.array(block, np.float64, order="C").reshape(-1), offsets).reshape(block.shape)


def rank_runs(values: Floats, offsets: Ints) -> Floats:
    """Overwrite each run `values[offsets[i] : offsets[i + 1]]` with its ranks."""
    lengths = np.diff(offsets)
    width = int(lengths.max(initial=0))
    keys = np.empty(len(values), np.uint32)
    if 0 < width <= _MAX_PACKED_WIDTH and lengths.min() == width:
        # Sorting 32-bit keys is four times faster than argsort, and leaves each row nearly sorted.
        mask = 2 ** (width - 1).bit_length() - 1
        _pack_sort_keys(values.reshape(-1, width), mask, keys.reshape(-1, width))
        keys.reshape(-1, width).sort()
    else:
        mask = 2**32 - 1
        for start, stop in pairwise(offsets.tolist()):
            keys[start:stop] = values[start:stop].argsort()
    _assign_ranks(values, offsets, keys, mask, width)
    return values


def compute_rank_moments(runs: GroupedRuns) -> Moments:
    """Each group's moments of the ranks over all groups, which overwrite the values."""
    rank_runs(runs.values, np.append(runs.bounds[:, 0], len(runs.values)))
    return compute_run_moments(runs)


@ignore_float_errors
def run_rank_sum_test(
    ranks: Moments, alternative: str = "two_sided", exact: bool = True, correct: bool = True
) -> RankTestResult:
    """Wilcoxon's test of group 1 against group 0, from `compute_rank_moments`. The statistic is R's W."""
    n, m = ranks.n.T
    total, squares = m + n, np.add(*partition_squares(ranks))
    w = np.where(n > 0, np.rint(m * (2 * ranks.mean[:, 1] - m - 1)) / 2, np.nan)
    z, p = _compute_normal_approximation(w - m * n / 2, m * n * squares / (total * (total - 1)), alternative, correct)
    is_exact = exact & (np.maximum(m, n) < EXACT_BELOW) & has_no_rank_ties(total, squares) & ~np.isnan(w)
    p[is_exact] = compute_exact_p(w[is_exact], _count_rank_sum_null, [m[is_exact], n[is_exact]], alternative)
    return RankTestResult(w, z, p, is_exact)


@ignore_float_errors
def run_signed_rank_test(
    differences: Floats, offsets: Ints, alternative: str = "two_sided", exact: bool = True, correct: bool = True
) -> RankTestResult:
    """Wilcoxon's test that each run of differences is centred on 0. The statistic is R's V."""
    ranks = rank_runs(_compute_nonzero_magnitudes(differences), offsets)
    n, zeros, v, squares = sums = np.zeros((4, len(offsets) - 1))
    _sum_signed_ranks(differences, ranks, offsets, sums)
    v[n + zeros == 0] = np.nan
    z, p = _compute_normal_approximation(v - n * (n + 1) / 4, squares / 4, alternative, correct)
    is_exact = exact & (n > 0) & (n < EXACT_BELOW) & (zeros == 0) & has_no_rank_ties(n, squares - n * (n + 1) ** 2 / 4)
    p[is_exact] = compute_exact_p(v[is_exact], _count_signed_rank_null, [n[is_exact]], alternative)
    return RankTestResult(v, z, p, is_exact)


@ignore_float_errors
def run_kruskal_test(ranks: Moments) -> HypothesisResult:
    """Kruskal and Wallis's H, from `compute_rank_moments`."""
    between, within = partition_squares(ranks)
    df = (ranks.n > 0).sum(axis=1) - 1.0
    h = np.where(df > 0, (ranks.n.sum(axis=1) - 1) * between / (between + within), np.nan)
    return HypothesisResult(h, np.where(np.isnan(h), np.nan, df), compute_chi2_p(h, df))


@ignore_float_errors
def compute_dunn_z(ranks: Moments, feature: Ints, first: Ints, second: Ints) -> Floats:
    """Dunn's z for the given pairs of groups, from `compute_rank_moments`."""
    variance = np.add(*partition_squares(ranks)) / (ranks.n.sum(axis=1) - 1)
    one, other = ranks.take_features((feature, first)), ranks.take_features((feature, second))
    return np.asarray((one.mean - other.mean) / np.sqrt(variance[feature] * (1 / one.n + 1 / other.n)))


def has_no_rank_ties(n: Floats, squares: Floats) -> Bools:
    """Return whether ranks have no ties. Any tie lowers their summed squared deviations by at least 0.5."""
    return squares > n * (n * n - 1) / 12 - 0.25


def compute_exact_p(statistic: Floats, counts: Callable[..., Floats], sizes: list[Floats], alternative: str) -> Floats:
    """Compute p-values of an integer statistic whose symmetric null frequencies, from 0, are `counts(*sizes)`."""
    less, greater = np.empty((2, len(statistic)))
    shape = (EXACT_BELOW,) * len(sizes)
    size_codes = np.ravel_multi_index([size.astype(np.int64) for size in sizes], shape)
    for size_code in np.unique(size_codes):
        indices = np.flatnonzero(size_codes == size_code)
        cumulative = np.cumsum(counts(*map(int, np.unravel_index(size_code, shape))))
        value = np.rint(statistic[indices]).astype(np.int64)
        less[indices], greater[indices] = cumulative[value] / cumulative[-1], cumulative[-1 - value] / cumulative[-1]
    return select_tail(less, greater, alternative)


def select_tail(less: Floats, greater: Floats, alternative: str) -> Floats:
    if alternative == "two_sided":
        return np.asarray(np.minimum(2 * np.minimum(less, greater), 1))
    return less if alternative == "less" else greater


def _compute_normal_approximation(
    excess: Floats, variance: Floats, alternative: str, correct: bool
) -> tuple[Floats, Floats]:
    direction = {"less": -1, "greater": 1}.get(alternative, np.sign(excess))
    z = (excess - correct * direction / 2) / np.sqrt(variance)
    return np.where(variance > 0, z, np.nan), apply_alternative(compute_normal_p(z), z, alternative)


@cache
def _count_rank_sum_null(m: int, n: int) -> Floats:
    """Count the orderings of m cases and n controls that give each W, by recursion on the largest value's group."""
    if not m or not n:
        return np.ones(1)
    counts = np.zeros(m * n + 1)
    counts[n:] = _count_rank_sum_null(m - 1, n)
    counts[: m * (n - 1) + 1] += _count_rank_sum_null(m, n - 1)
    return counts


@cache
def _count_signed_rank_null(n: int) -> Floats:
    if not n:
        return np.ones(1)
    return np.pad(_count_signed_rank_null(n - 1), (0, n)) + np.pad(_count_signed_rank_null(n - 1), (n, 0))


@kernel
def _pack_sort_keys(block: Floats, mask: int, keys: NDArray[Any]) -> None:
    for i in range(len(block)):
        row, key = block[i], keys[i]
        # Shifting by one of the values keeps the leading bits distinct at any offset.
        origin = 0.0
        for j in range(len(row)):
            if math.isfinite(row[j]):
                origin = row[j]
                break
        for j in range(len(row)):
            bits = np.int64(np.float32(row[j] - origin).view(np.int32))
            ordered = bits ^ ((bits >> 31) | 0x80000000)
            key[j] = ((ordered if row[j] == row[j] else -1) & ~mask) | j


@kernel
def _assign_ranks(values: Floats, offsets: Ints, keys: NDArray[Any], mask: int, width: int) -> None:
    ascending, column = np.empty(width), np.empty(width, np.uint32)
    for i in range(len(offsets) - 1):
        run, key = values[offsets[i] : offsets[i + 1]], keys[offsets[i] : offsets[i + 1]]
        n, largest, tied = 0, -math.inf, False
        for j in range(len(run)):
            column_index = np.uint32(key[j] & mask)
            value = run[column_index]
            if value > largest:
                ascending[j], column[j], largest = value, column_index, value
            elif value == value:
                insert_index = j
                while insert_index and ascending[insert_index - 1] > value:
                    ascending[insert_index], column[insert_index] = (
                        ascending[insert_index - 1],
                        column[insert_index - 1],
                    )
                    insert_index -= 1
                ascending[insert_index], column[insert_index] = value, column_index
                tied |= insert_index > 0 and ascending[insert_index - 1] == value
            else:
                break
            n += 1
        for j in range(n):
            run[column[j]] = j + 1
        first = 0
        for j in range(1, n + 1 if tied else 0):
            if j == n or ascending[j] != ascending[first]:
                for k in range(first, j if j > first + 1 else 0):
                    run[column[k]] = (first + j + 1) / 2
                first = j


def _compute_nonzero_magnitudes(differences: Floats) -> Floats:
    sizes = np.abs(differences)
    sizes[sizes == 0] = np.nan
    return sizes


@kernel
def _sum_signed_ranks(differences: Floats, ranks: Floats, offsets: Ints, sums: Floats) -> None:
    for i in range(len(offsets) - 1):
        difference, rank = differences[offsets[i] : offsets[i + 1]], ranks[offsets[i] : offsets[i + 1]]
        n, zeros, positive, squares = 0, 0, 0.0, 0.0
        for j in range(len(rank)):
            rank_value = rank[j] if rank[j] == rank[j] else 0.0
            n += rank_value > 0
            zeros += difference[j] == 0
            positive += rank_value * (difference[j] > 0)
            squares += rank_value * rank_value
        sums[0, i], sums[1, i], sums[2, i], sums[3, i] = n, zeros, positive, squares
