"""Figures with a point or a bar for each sample or feature."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure

from epiduck.plots import style

MAX_BARS = 30


def draw_betas(data: style.FigureData) -> Figure:
    frame = data.select_finite_rows("beta")
    levels = list(style.iter_groups(frame))
    probes = sorted(set(frame.probe_id))
    figure, panels = style.create_panels(len(probes), 3, 1.7, sharey=True)
    jitter = np.random.default_rng(0)
    for axes, probe in zip(panels, probes, strict=True):
        for index, (_, colour, members) in enumerate(levels):
            if len(values := members.beta[members.probe_id == probe]):
                style.draw_points(axes, index + jitter.uniform(-0.25, 0.25, len(values)), values, colour, alpha=0.7)
                axes.plot([index - 0.35, index + 0.35], [values.median()] * 2, color=style.BLACK, linewidth=1)
        label_options: dict[str, Any] = (
            {"rotation": 40, "ha": "right"} if sum(len(name) for name, *_ in levels) > 26 else {}
        )
        axes.set_xticks(range(len(levels)), [name for name, *_ in levels], **label_options)
        axes.set(title=probe, ylim=(-0.03, 1.03), xlim=(-0.6, len(levels) - 0.4))
    figure.supylabel("Methylation (β); lines are medians", fontsize="medium")
    return figure


def draw_pca(data: style.FigureData) -> Figure:
    frame = data.select_finite_rows("pc1", "pc2")
    shares = (
        [f" ({share:.1%} of variance)" for share in frame.variance_explained.iloc[0]]
        if "variance_explained" in frame
        else ["", ""]
    )
    return _draw_grouped_scatter(data, "pc1", "pc2", f"PC1{shares[0]}", f"PC2{shares[1]}")


def draw_scatter(data: style.FigureData) -> Figure:
    return _draw_grouped_scatter(data, "#1", "#2", data.labels["#1"], data.labels["#2"])


def _draw_grouped_scatter(data: style.FigureData, x: str, y: str, x_label: str, y_label: str) -> Figure:
    frame = data.select_finite_rows(x, y)
    figure, axes = style.create_single_panel(style.COLUMN_WIDTH + 1.0 * ("group" in frame))
    for index, (name, colour, members) in enumerate(style.iter_groups(frame)):
        size = 14 if len(frame) < 1000 else 3
        style.draw_points(
            axes, members[x], members[y], colour, size, alpha=0.8, gid=name and f"{name} ({len(members):,})"
        )
        axes.lines[-1].set_marker("os^DvP"[index % 6])
    axes.set(xlabel=x_label, ylabel=y_label)
    style.add_legend(axes, loc="upper left", bbox_to_anchor=(1, 1), handletextpad=0.1)
    return figure


def draw_histogram(data: style.FigureData) -> Figure:
    values = data.select_finite_rows("#1")["#1"]
    figure, axes = style.create_single_panel()
    counts, edges = np.histogram(values, int(np.clip(np.sqrt(len(values)), 5, 50)))
    axes.stairs(counts, edges, fill=True, color=style.BLUE)
    axes.set(xlabel=data.labels["#1"], ylabel="Count")
    axes.yaxis.set_major_formatter("{x:,g}")
    return figure


def draw_importance(data: style.FigureData) -> Figure:
    frame = data.select_finite_rows("importance").groupby("feature").importance.mean()
    top_features = frame[frame.abs().nlargest(MAX_BARS).index[::-1]]
    figure, axes = style.create_single_panel(height=0.7 + 0.17 * len(top_features))
    axes.barh(range(len(top_features)), top_features, color=style.BLUE, height=0.7)
    axes.set_yticks(range(len(top_features)), map(str, top_features.index))
    axes.tick_params(axis="y", length=0)
    axes.set_xlabel(
        data.labels["importance"].capitalize()
        + f" (top {len(top_features)} of {len(frame):,})" * (len(top_features) < len(frame))
    )
    return figure
