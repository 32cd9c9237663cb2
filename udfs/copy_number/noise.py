"""Robust estimates of a sample's baseline and noise."""

from itertools import pairwise

import numpy as np
lazy from scipy.ndimage import maximum_filter

from epiduck.common.arrays import Floats, Ints

# Corrects the variance for the trimming of a Gaussian's outer 5%.
_TRIM_CORRECTION = 1.317798
_SMOOTHING_RADIUS = 10


def estimate_marker_sd(x: Floats) -> float:
    """The noise SD, from the smallest 95% of the differences between adjacent markers; robust to breakpoints."""
    n_retained = round(0.95 * (len(x) - 1))
    if n_retained < 1:
        return 0.0
    steps = np.partition(np.diff(x) ** 2, n_retained - 1)[:n_retained]
    return float(np.sqrt(_TRIM_CORRECTION * steps.mean() / 2))


def smooth_outliers(x: Floats, boundaries: Ints) -> Floats:
    """Shrink a marker that is over 4 SDs above or below its ten neighbours on each side to 2 SDs from their median."""
    sd, result = estimate_marker_sd(x), x.copy()
    neighbours = np.arange(-_SMOOTHING_RADIUS, _SMOOTHING_RADIUS + 1) != 0
    for low, high in pairwise(boundaries):
        values = x[low:high]
        for sign in (1, -1) if len(values) > 1 else ():
            neighbour_max = maximum_filter(sign * values, footprint=neighbours, mode="constant", cval=-np.inf)
            for index in np.flatnonzero(sign * values - neighbour_max > 4 * sd):
                result[low + index] = (
                    np.median(values[max(index - _SMOOTHING_RADIUS, 0) : index + _SMOOTHING_RADIUS + 1]) + sign * 2 * sd
                )
    return result


def estimate_neutral_level(bins: Floats) -> float:
    """The s that minimises median |bin - s|: the middle of the shortest interval that holds over half of the bins."""
    ordered = np.sort(bins[np.isfinite(bins)])
    if not len(ordered):
        return np.nan
    half = len(ordered) // 2
    low = np.argmin(ordered[half:] - ordered[: len(ordered) - half])
    return float(ordered[low] + ordered[low + half]) / 2


def estimate_central_spread(bins: Floats, fraction: float) -> tuple[float, float]:
    """The median and standard deviation of the central `fraction` of the bins, with no correction for trimming."""
    ordered = np.sort(bins[np.isfinite(bins)])
    tail = round(len(ordered) * (1 - fraction) / 2)
    central = ordered[tail : len(ordered) - tail]
    return (float(np.median(central)), float(central.std(ddof=1))) if len(central) > 1 else (np.nan, np.nan)
