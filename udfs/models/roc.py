"""ROC curves and their areas. A higher score always indicates a case, and NaN scores are excluded.

A batch of scores is passed as consecutive runs: each row's sorted controls, then its sorted cases.
"""

from typing import NamedTuple

import numpy as np

from epiduck.common.arrays import Bools, Floats, Ints
from epiduck.udfs.core.jit import kernel
from epiduck.udfs.stats.distributions import compute_critical_z
from epiduck.udfs.stats.moments import GroupedRuns, compute_run_moments, ignore_float_errors


class AucEstimate(NamedTuple):
    auc: Floats
    ci_low: Floats
    ci_high: Floats
    variance: Floats
    n_cases: Ints
    n_controls: Ints


def compute_auc(score: Floats, is_case: Bools) -> float:
    """Compute the probability that a case scores above a control, with a tie as 0.5. NaN without both groups."""
    return float(compute_aucs(_to_runs(score, is_case))[0])


def compute_balanced_accuracy(predicted: Bools, is_case: Bools) -> float:
    """The mean of sensitivity and specificity. NaN without both groups."""
    return compute_auc(predicted.astype(np.float64), is_case)


def compute_roc_curve(score: Floats, is_case: Bools) -> Floats:
    """Thresholds from infinity down, with the sensitivity and specificity of calling `score >= threshold` a case."""
    return compute_roc_curves(_to_runs(score, is_case))[1]


def compute_aucs(scores: GroupedRuns) -> Floats:
    return _compute_placements(scores)[1]


@ignore_float_errors
def estimate_delong_interval(scores: GroupedRuns, confidence: float) -> AucEstimate:
    """The AUC with DeLong's interval, clipped to [0, 1]. The interval needs two samples in each group."""
    placements, area = _compute_placements(scores)
    n = np.diff(scores.bounds)
    variance = (compute_run_moments(placements).variance / n / n[:, ::-1] ** 2).sum(axis=1)
    margin = compute_critical_z(confidence) * np.sqrt(variance)
    return AucEstimate(area, np.maximum(area - margin, 0), np.minimum(area + margin, 1), variance, n[:, 1], n[:, 0])


def compute_roc_curves(scores: GroupedRuns) -> tuple[Ints, Floats]:
    """Where each row's points start, and the points as `compute_roc_curve` returns them."""
    offsets = np.zeros(len(scores.bounds) + 1, np.int64)
    points = np.empty((3, len(scores.values) + len(scores.bounds)))
    _fill_curve_points(*scores, offsets, points)
    return offsets, points[:, : offsets[-1]]


def _to_runs(score: Floats, is_case: Bools) -> GroupedRuns:
    scored, is_case = ~np.isnan(score), np.asarray(is_case, bool)
    controls, cases = np.sort(score[scored & ~is_case]), np.sort(score[scored & is_case])
    return GroupedRuns(
        np.concatenate([controls, cases], dtype=np.float64), np.array([[0, len(controls), scored.sum()]])
    )


def _compute_placements(scores: GroupedRuns) -> tuple[GroupedRuns, Floats]:
    placements, area = np.empty(len(scores.values)), np.empty(len(scores.bounds))
    _count_lower_scores(*scores, placements, area)
    return GroupedRuns(placements, scores.bounds), area


@kernel
def _count_lower_scores(values: Floats, bounds: Ints, placements: Floats, area: Floats) -> None:
    """For each score, how many of the other group's lie below it."""
    for row in range(len(bounds)):
        u_statistic = 0.0
        for group in range(2):
            first, stop = bounds[row, 1 - group], bounds[row, 2 - group]
            below = at_or_below = first
            for i in range(bounds[row, group], bounds[row, group + 1]):
                while below < stop and values[below] < values[i]:
                    below += 1
                while at_or_below < stop and values[at_or_below] <= values[i]:
                    at_or_below += 1
                placements[i] = (below + at_or_below) / 2 - first
                u_statistic += group * placements[i]
        area[row] = u_statistic / ((bounds[row, 1] - bounds[row, 0]) * (bounds[row, 2] - bounds[row, 1]))


@kernel
def _fill_curve_points(values: Floats, bounds: Ints, offsets: Ints, points: Floats) -> None:
    point_index = 0
    for row in range(len(bounds)):
        start, middle, stop = bounds[row, 0], bounds[row, 1], bounds[row, 2]
        # The controls and the cases that lie below the threshold end here.
        controls, cases, threshold = middle, stop, np.inf
        while True:
            points[0, point_index], points[1, point_index] = threshold, 1 - (cases - middle) / (stop - middle)
            points[2, point_index] = (controls - start) / (middle - start)
            point_index += 1
            if controls == start and cases == middle:
                break
            threshold = values[controls - 1] if controls > start else -np.inf
            threshold = max(threshold, values[cases - 1] if cases > middle else -np.inf)
            while controls > start and values[controls - 1] == threshold:
                controls -= 1
            while cases > middle and values[cases - 1] == threshold:
                cases -= 1
        offsets[row + 1] = point_index
