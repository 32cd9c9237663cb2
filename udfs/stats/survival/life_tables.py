"""Kaplan–Meier curves and the log-rank test, for many groups at once."""

import numpy as np

from epiduck.common.arrays import Floats, Ints
from epiduck.common.parallel import check_cancelled, split_range
from epiduck.udfs.core.jit import kernel
from epiduck.udfs.stats.distributions import compute_critical_z
from epiduck.udfs.stats.moments import ignore_float_errors
from epiduck.udfs.stats.regression.fitting import RegressionDesign

# The approximate number of covariance matrix elements in memory at a time.
_BATCH_CELLS = 2**22


def estimate_survival_curves(design: RegressionDesign, offsets: Ints) -> tuple[Ints, dict[str, Floats]]:
    """Return each group's offset into the curves, and the curves at each distinct time."""
    event, time, _ = design.responses
    starts, steps = np.zeros_like(offsets), np.empty((6, len(time)))
    _compute_curve_steps(event, time, offsets, starts, steps)
    return starts, build_curve_columns(*steps[:, : starts[-1]])


@ignore_float_errors
def build_curve_columns(
    times: Floats, at_risk: Floats, events: Floats, censored: Floats, survival: Floats, log_variance: Floats
) -> dict[str, Floats]:
    """Add Greenwood's standard error and R's default (log) 95% confidence limits to the steps of curves."""
    log_std_error = np.where(survival > 0, np.sqrt(log_variance), np.nan)
    limit_factor = np.exp(compute_critical_z(0.95) * log_std_error)
    counts = {"time": times, "n_at_risk": at_risk, "n_events": events, "n_censored": censored}
    limits = {"ci_low": survival / limit_factor, "ci_high": np.minimum(survival * limit_factor, 1)}
    return {**counts, "survival": survival, "std_error": survival * log_std_error, **limits}


def find_median_times(starts: Ints, times: Floats, curves: Floats) -> Floats:
    """Return the first time at which each curve is ≤ 0.5, or the midpoint of a plateau at exactly 0.5."""

    def find_first_below(level: float) -> Floats:
        below = np.append(np.flatnonzero(curves < level), len(curves))
        first = below[below.searchsorted(starts[:-1])]
        return np.where(first < starts[1:], np.append(times, np.nan)[first], np.nan)

    reached, passed = find_first_below(0.5 + 1e-8), find_first_below(0.5 - 1e-8)
    return np.where(np.isnan(passed), reached, (reached + passed) / 2)


def compute_log_rank(design: RegressionDesign, offsets: Ints, arm: Ints, n_arms: Ints) -> tuple[Floats, Ints]:
    """Each group's chi-square statistic and its degrees of freedom. Its arms are numbered from 0."""
    event, time, stratum = design.responses
    statistic, df = np.zeros(len(n_arms)), np.zeros(len(n_arms), np.int64)
    for size in np.unique(n_arms[n_arms > 1]).tolist():
        same_size_groups = np.flatnonzero(n_arms == size)
        for batch in (
            same_size_groups[run] for run in split_range(len(same_size_groups), max(_BATCH_CELLS // size**2, 1))
        ):
            check_cancelled()
            excess, covariance = np.zeros((len(batch), size)), np.zeros((len(batch), size, size))
            _accumulate_log_rank(event, time, stratum, arm, offsets[batch], offsets[batch + 1], excess, covariance)
            statistic[batch], df[batch] = compute_quadratic_forms(excess, covariance)
    return np.where(df > 0, statistic, np.nan), df


def compute_quadratic_forms(scores: Floats, covariances: Floats) -> tuple[Floats, Ints]:
    """Return the chi-square of each vector of `scores`, and the rank of its covariance, which may be singular."""
    variances, axes = np.linalg.eigh(covariances)
    informative = variances > 1e-10 * np.maximum(variances[..., -1:], 1)
    projection = np.einsum("...a,...ab->...b", scores, axes)
    return (projection**2 / np.where(informative, variances, np.inf)).sum(axis=-1), informative.sum(axis=-1)


@kernel
def _compute_curve_steps(event: Floats, time: Floats, offsets: Ints, starts: Ints, steps: Floats) -> None:
    """Each group's rows must be sorted by descending time."""
    step_index = 0
    for group in range(len(offsets) - 1):
        first = offsets[group]
        survival, variance, events, exit_count = 1.0, 0.0, 0.0, 0
        for i in range(offsets[group + 1] - 1, first - 1, -1):
            events, exit_count = events + event[i], exit_count + 1
            if i == first or time[i - 1] != time[i]:
                at_risk = i - first + exit_count
                survival *= 1 - events / at_risk
                variance += events / (at_risk * (at_risk - events))
                steps[0, step_index], steps[1, step_index], steps[2, step_index], steps[3, step_index] = (
                    time[i],
                    at_risk,
                    events,
                    exit_count - events,
                )
                steps[4, step_index], steps[5, step_index] = survival, variance
                step_index, events, exit_count = step_index + 1, 0.0, 0
        starts[group + 1] = step_index


@kernel
def _accumulate_log_rank(
    event: Floats,
    time: Floats,
    stratum: Floats,
    arm: Ints,
    starts: Ints,
    ends: Ints,
    excess: Floats,
    covariance: Floats,
) -> None:
    """Accumulate observed minus expected events by arm, and their covariance.

    Rows must be sorted by stratum, then by descending time.
    """
    arms = excess.shape[1]
    at_risk, arm_events = np.zeros(arms), np.zeros(arms)
    for group in range(len(starts)):
        n = event_count = 0.0
        for i in range(starts[group], ends[group]):
            n, event_count = n + 1, event_count + event[i]
            at_risk[arm[i]] += 1
            arm_events[arm[i]] += event[i]
            last = i + 1 == ends[group] or stratum[i + 1] != stratum[i]
            if event_count and (last or time[i + 1] != time[i]):
                weight = event_count * (n - event_count) / max(n - 1, 1.0) / (n * n)
                for a in range(arms):
                    excess[group, a] += arm_events[a] - event_count * at_risk[a] / n
                    arm_events[a] = 0.0
                    covariance[group, a, a] += weight * at_risk[a] * (n - at_risk[a])
                    # Only the lower triangle is read.
                    for b in range(a):
                        covariance[group, a, b] -= weight * at_risk[a] * at_risk[b]
                event_count = 0.0
            if last:
                n = 0.0
                for a in range(arms):
                    at_risk[a] = 0.0
