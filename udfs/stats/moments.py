"""Counts, means and variances of groups, and the tests that are computed from them.

Groups are numbered from 0. With a boolean `is_case`, controls are group 0 and cases group 1, and differences are
case minus control.
"""

import math
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from epiduck.common.arrays import Floats, Ints
from epiduck.udfs.core.jit import kernel
from epiduck.udfs.stats.distributions import compute_chi2_p, compute_f_p, compute_t_p

# Sums may be reordered, so that they use vector instructions. NaN keeps its meaning.
REASSOCIATION_FLAGS = {"reassoc", "nsz"}
ignore_float_errors = np.errstate(divide="ignore", invalid="ignore", over="ignore")


class Moments(NamedTuple):
    """Each array is features × groups. `squares` sums squared deviations, and is exactly 0 for equal values."""

    n: Floats
    mean: Floats
    squares: Floats

    @property
    def variance(self) -> Floats:
        return self.squares / np.where(self.n > 1, self.n - 1, np.nan)

    def take_features(self, features: Any) -> Moments:
        return Moments(self.n[features], self.mean[features], self.squares[features])


class HypothesisResult(NamedTuple):
    """NaN where a feature cannot be tested."""

    statistic: Floats
    df: Floats
    p_value: Floats


class TTestResult(NamedTuple):
    statistic: Floats
    df: Floats
    p_value: Floats
    std_error: Floats


class GroupedRuns(NamedTuple):
    """Group g of feature i is `values[bounds[i, g] : bounds[i, g + 1]]`, which may hold NaN."""

    values: Floats
    bounds: Ints


def compute_group_moments(block: Floats, groups: NDArray[Any]) -> Moments:
    """Moments of each row of a block, given each column's group, or -1 to exclude it. NaN is skipped."""
    order, group_offsets = _order_by_group(groups)
    if np.array_equal(order, np.arange(block.shape[1])):
        return compute_run_moments(as_grouped_runs(block, groups))
    results = np.empty((3, len(group_offsets) - 1, len(block)))
    _fill_block_moments(block, order, group_offsets, *results)
    return _to_moments(results)


def compute_run_moments(runs: GroupedRuns) -> Moments:
    results = np.empty((3, runs.bounds.shape[1] - 1, len(runs.bounds)))
    _fill_run_moments(*runs, *results)
    return _to_moments(results)


def as_grouped_runs(block: Floats, groups: NDArray[Any]) -> GroupedRuns:
    """A block whose columns are already in order of group, without a copy."""
    return GroupedRuns(block.reshape(-1), np.arange(len(block))[:, None] * block.shape[1] + _order_by_group(groups)[1])


def average_column_runs(block: Floats, starts: Ints) -> Floats:
    """Return each row's mean over the columns `starts[j] : starts[j + 1]`, or `block` if every run is one column."""
    if len(starts) - 1 == block.shape[1]:
        return block
    bounds = np.arange(len(block))[:, None] * block.shape[1] + starts
    return np.ascontiguousarray(compute_run_moments(GroupedRuns(block.reshape(-1), bounds)).mean)


def compute_paired_differences(block: Floats, cases: Ints, controls: Ints) -> tuple[Floats, Moments]:
    """Case minus control for matched columns, and the moments of controls and of cases in complete pairs."""
    differences, results = np.empty((len(block), len(cases))), np.empty((3, 2, len(block)))
    _fill_paired_differences(block, cases, controls, differences, *results)
    return differences, _to_moments(results)


def sort_into_runs(block: Floats, groups: NDArray[Any]) -> GroupedRuns:
    """A copy of a block's values, ascending within each row and group, with NaN last."""
    order, group_offsets = _order_by_group(groups)
    values = block.take(order, axis=1)
    for start, stop in pairwise(group_offsets):
        values[:, start:stop].sort()
    return GroupedRuns(values.reshape(-1), np.arange(len(block))[:, None] * len(order) + group_offsets)


def _order_by_group(groups: NDArray[Any]) -> tuple[Ints, Ints]:
    """The columns in order of group, and where each group starts among them."""
    numbers = np.asarray(groups, np.int64)
    sizes = np.bincount(numbers + 1, minlength=3 if groups.dtype == bool else 2)
    return np.argsort(numbers, kind="stable")[sizes[0] :], np.cumsum(sizes) - sizes[0]


def _to_moments(results: Floats) -> Moments:
    # Each group is contiguous, because NumPy is slow along a short last axis.
    return Moments(*results.transpose(0, 2, 1))


@ignore_float_errors
def run_welch_test(moments: Moments) -> TTestResult:
    """Group 1 against group 0, with Satterthwaite's degrees of freedom."""
    n, mean_variances = moments.n, moments.variance / moments.n
    variance = mean_variances.sum(axis=1)
    df = 1 / ((mean_variances / variance[:, None]) ** 2 / (n - 1)).sum(axis=1)
    return _run_t_test(moments.mean[:, 1], moments.mean[:, 0], variance, df)


@ignore_float_errors
def run_student_test(moments: Moments) -> TTestResult:
    """Group 1 against group 0, with a pooled variance."""
    df = moments.n.sum(axis=1) - 2
    variance = moments.squares.sum(axis=1) / df * (1 / moments.n).sum(axis=1)
    return _run_t_test(moments.mean[:, 1], moments.mean[:, 0], variance, df)


@ignore_float_errors
def run_one_sample_test(moments: Moments) -> TTestResult:
    """The mean of group 0 against 0. On differences, this is the paired t test."""
    return _run_t_test(moments.mean[:, 0], 0.0, (moments.variance / moments.n)[:, 0], moments.n[:, 0] - 1)


def _run_t_test(mean: Floats, other: Floats | float, variance: Floats, df: Floats) -> TTestResult:
    # As in R, a standard error within rounding error indicates constant data.
    rounding = 2.2e-15 * np.maximum(np.abs(mean), np.abs(other))
    std_error = np.where((variance > rounding**2) & (df > 0), np.sqrt(variance), np.nan)
    t = (mean - other) / std_error
    return TTestResult(t, np.where(np.isnan(t), np.nan, df), compute_t_p(t, df), std_error)


@ignore_float_errors
def run_bartlett_test(moments: Moments) -> HypothesisResult:
    """Equal variances, if values are normal. NaN if a group has one value or is constant, where R gives p = 0."""
    present = moments.n > 0
    group_df = np.where(present, moments.n - 1, 0)
    total, df = group_df.sum(axis=1), present.sum(axis=1) - 1.0
    pooled = moments.squares.sum(axis=1) / total
    log_ratio_sum = np.where(present, group_df * np.log(pooled[:, None] / moments.variance), 0).sum(axis=1)
    statistic = log_ratio_sum / (1 + (np.where(present, 1 / group_df, 0).sum(axis=1) - 1 / total) / (3 * df))
    statistic = np.where(np.isfinite(statistic) & (df > 0), np.maximum(statistic, 0), np.nan)
    return HypothesisResult(statistic, np.where(np.isnan(statistic), np.nan, df), compute_chi2_p(statistic, df))


@ignore_float_errors
def partition_squares(moments: Moments) -> tuple[Floats, Floats]:
    """The sums of squares of a one-way analysis of variance."""
    mean = np.where(moments.n > 0, moments.mean, 0)
    grand_mean = (moments.n * mean).sum(axis=1) / moments.n.sum(axis=1)
    return (moments.n * (mean - grand_mean[:, None]) ** 2).sum(axis=1), moments.squares.sum(axis=1)


@ignore_float_errors
def run_anova(moments: Moments) -> HypothesisResult:
    """One-way analysis of variance. `df` is the numerator's."""
    between, within = partition_squares(moments)
    df = (moments.n > 0).sum(axis=1) - 1.0
    residual_df = moments.n.sum(axis=1) - df - 1
    f = np.where((within > 1e-24 * between) & (df > 0), between / df / (within / residual_df), np.nan)
    return HypothesisResult(f, np.where(np.isnan(f), np.nan, df), compute_f_p(f, np.maximum(df, 1), residual_df))


def compute_median_distance_moments(runs: GroupedRuns) -> Moments:
    """Moments of the distances from each group's median, which overwrite the sorted values."""
    _convert_to_distances(*runs)
    return compute_run_moments(runs)


@kernel(fastmath=REASSOCIATION_FLAGS)
def summarise_values(values: Floats) -> tuple[float, float, float]:
    """The count, mean and summed squared deviations of the values that are not NaN."""
    # Shifting by one of the values avoids cancellation at a large offset, and gives 0 when all are equal.
    origin = math.nan
    for i in range(len(values)):
        origin = values[i]
        if origin == origin:
            break
    n = total = squares = 0.0
    for i in range(len(values)):
        present = values[i] == values[i]
        deviation = values[i] - origin if present else 0.0
        n += 1.0 if present else 0.0
        total += deviation
        squares += deviation * deviation
    return n, origin + total / n, squares - total * total / n if n else 0.0


@kernel
def _fill_block_moments(
    block: Floats, order: Ints, group_offsets: Ints, n: Floats, mean: Floats, squares: Floats
) -> None:
    ordered = np.empty(len(order))
    for i in range(len(block)):
        for j in range(len(order)):
            ordered[j] = block[i, np.uint64(order[j])]
        for g in range(len(group_offsets) - 1):
            n[g, i], mean[g, i], squares[g, i] = summarise_values(ordered[group_offsets[g] : group_offsets[g + 1]])


@kernel
def _fill_run_moments(values: Floats, bounds: Ints, n: Floats, mean: Floats, squares: Floats) -> None:
    for i in range(len(bounds)):
        for g in range(bounds.shape[1] - 1):
            n[g, i], mean[g, i], squares[g, i] = summarise_values(values[bounds[i, g] : bounds[i, g + 1]])


@kernel
def _fill_paired_differences(
    block: Floats, cases: Ints, controls: Ints, differences: Floats, n: Floats, mean: Floats, squares: Floats
) -> None:
    complete = np.empty((2, len(cases)))
    for i in range(len(block)):
        for j in range(len(cases)):
            case, control = block[i, np.uint64(cases[j])], block[i, np.uint64(controls[j])]
            differences[i, j] = case - control
            complete[0, j] = control if case == case else case
            complete[1, j] = case if control == control else control
        for g in range(2):
            n[g, i], mean[g, i], squares[g, i] = summarise_values(complete[g])


@kernel
def _convert_to_distances(values: Floats, bounds: Ints) -> None:
    for i in range(len(bounds)):
        for g in range(bounds.shape[1] - 1):
            run = values[bounds[i, g] : bounds[i, g + 1]]
            n = len(run)
            while n and math.isnan(run[n - 1]):
                n -= 1
            if n:
                low, high = run[(n - 1) // 2], run[n // 2]
                for j in range(n):
                    # Written so that the two middle values get exactly the same distance.
                    run[j] = abs((run[j] - low) + (run[j] - high)) / 2


@kernel(fastmath=REASSOCIATION_FLAGS | {"contract"})
def compute_dot_product(x: Floats, y: Floats) -> float:
    total = 0.0
    for i in range(len(x)):
        total += x[i] * y[i]
    return total
