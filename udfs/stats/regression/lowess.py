"""Robust local regression."""

import numpy as np

from epiduck.common.arrays import Floats


def fit_lowess(x: Floats, y: Floats, span: float) -> Floats:
    """The fitted value at each `x`."""
    order = np.argsort(x, kind="stable")
    return np.interp(x, *fit_lowess_curve(x[order], y[order], span))


def fit_lowess_curve(x: Floats, y: Floats, span: float, n_iterations: int = 3) -> tuple[Floats, Floats]:
    """Cleveland's (1979) robust local regression on ascending `x`, at knots 1% of its range apart."""
    n = len(x)
    window_size, x_range = min(max(int(span * n + 1e-7), 2), n), x[-1] - x[0]
    anchors = [x[0]]
    while anchors[-1] < x[-1]:
        next_index, step_end = np.searchsorted(x, [anchors[-1], anchors[-1] + 0.01 * x_range], "right")
        anchors.append(x[max(next_index, step_end - 1)])
    # A window moves right while the point that it would gain is nearer than the one that it would lose.
    window_starts = np.searchsorted(x[: n - window_size] + x[window_size:], 2 * np.array(anchors))
    windows = []
    for anchor, window_start in zip(anchors, window_starts, strict=True):
        radius = max(anchor - x[window_start], x[window_start + window_size - 1] - anchor)
        window = slice(window_start, max(window_start + window_size, np.searchsorted(x, anchor, "right")))
        distance = abs(x[window] - anchor) / (radius or 1.0)
        tricube_base = 1 - distance * distance * distance
        windows.append((window, tricube_base * tricube_base * tricube_base))
    robustness, centred = np.ones(n), x - x.mean()
    terms = np.array([np.ones(n), centred, centred * centred, y, centred * y])
    for _ in range(n_iterations + 1):
        weighted = terms * robustness
        total, *sums = np.array([np.einsum("ij,j->i", weighted[:, window], tricube) for window, tricube in windows]).T
        with np.errstate(all="ignore"):
            mean_x, mean_xx, mean_y, mean_xy = sums / total
            variance = mean_xx - mean_x * mean_x
            slope = np.where(variance > (0.001 * x_range) ** 2, (mean_xy - mean_x * mean_y) / variance, 0)
        anchor_fits = mean_y + slope * (np.array(anchors) - x.mean() - mean_x)
        anchor_fits = np.where(total > 0, anchor_fits, y[np.searchsorted(x, anchors)])
        residual = abs(y - np.interp(x, anchors, anchor_fits))
        if (limit := 6 * np.median(residual)) <= 1e-7 * residual.mean():
            break
        robustness = (1 - np.minimum(residual / limit, 1) ** 2) ** 2
    return np.array(anchors), anchor_fits
