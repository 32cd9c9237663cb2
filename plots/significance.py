"""Figures of p-values."""

import numpy as np
from matplotlib.figure import Figure
from scipy.special import betaincinv, chdtri

from epiduck.plots import style
from epiduck.udfs.stats.adjustment import adjust_p_values

FDR = 0.05


def draw_volcano(data: style.FigureData) -> Figure:
    frame = data.select_finite_rows("effect", "p_value")
    height, effect = style.compute_minus_log10(frame.p_value), frame.effect.to_numpy()
    significant = np.asarray(frame.q_value if "q_value" in frame else adjust_p_values(frame.p_value.to_numpy())) < FDR
    figure, axes = style.create_single_panel(height=3.1)
    for name, colour, members in (
        (f"q ≥ {FDR}", style.GREY, ~significant),
        ("Lower", style.BLUE, significant & (effect < 0)),
        ("Higher", style.RED, significant & (effect >= 0)),
    ):
        style.draw_points(axes, effect[members], height[members], colour, 5, gid=f"{name} ({members.sum():,})")
    x_limit = 1.08 * np.abs(effect).max() or 1
    names = {"delta_beta": "Difference in mean β, case − control", "difference": "Difference, case − control"}
    axes.set(
        xlabel=names.get(data.labels["effect"], data.labels["effect"]), ylabel=style.LOG_P, xlim=(-x_limit, x_limit)
    )
    axes.set_ylim(bottom=0)
    legend_options = {"loc": "lower center", "bbox_to_anchor": (0.5, 1), "ncols": 3, "columnspacing": 0.4}
    style.add_legend(axes, markerscale=2, handletextpad=0, **legend_options)
    return figure


def draw_qq(data: style.FigureData) -> Figure:
    p = np.sort(data.select_finite_rows("p_value").p_value.to_numpy())
    n = len(p)
    # Large p-values overlap in the plot, so ranks are subsampled geometrically.
    ranks = np.unique(np.geomspace(1, n, 20_000).round().astype(int))
    expected = -np.log10((ranks - 0.5) / n)
    band = np.unique(np.geomspace(1, n, 200).round())
    low, high = (-np.log10(betaincinv(band, n + 1 - band, level)) for level in (0.975, 0.025))
    figure, axes = style.create_single_panel(height=3.1)
    axes.fill_between(-np.log10((band - 0.5) / n), low, high, color="#E2E2E2", linewidth=0, gid="95% band by chance")
    axes.plot([0, expected[0]], [0, expected[0]], color=style.BLACK, linewidth=0.6)
    style.draw_points(axes, expected, style.compute_minus_log10(p)[ranks - 1], style.BLUE)
    axes.set(xlabel=f"Expected {style.LOG_P}", ylabel=f"Observed {style.LOG_P}", xlim=(0, None), ylim=(0, None))
    axes.set_title(f"{n:,} tests, inflation λ = {chdtri(1, np.median(p)) / chdtri(1, 0.5):.2f}")
    style.add_legend(axes, loc="upper left")
    return figure
