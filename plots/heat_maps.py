"""Heat maps of features by samples."""

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from scipy.cluster import hierarchy

from epiduck.common.messages import EpiduckError
from epiduck.plots import style

MAX_CLUSTERED = 5_000
MAX_TICK_LABELS = 60
_DIVERGING = colormaps["RdBu_r"].with_extremes(bad="#888888")


def _pivot_matrix(frame: pd.DataFrame, feature: str, value: str) -> pd.DataFrame:
    if frame.duplicated([feature, "sample_id"]).any():
        raise EpiduckError("A heat map requires one row per feature and sample_id, but the query has duplicates.")
    return frame.pivot(index=feature, columns="sample_id", values=value)


def draw_field_defects(data: style.FigureData) -> Figure:
    """Draw z-scores, with each tissue's samples sorted by defect count and gains above losses."""
    frame = data.select_finite_rows("z")
    z, levels = _pivot_matrix(frame, "probe_id", "z"), list(style.iter_groups(frame))
    z_limit = 10
    z = z.loc[z.clip(-z_limit, z_limit).mean(axis=1).sort_values(ascending=False).index]
    sizes = [members.sample_id.nunique() for *_, members in levels]
    figure = style.create_figure(style.PAGE_WIDTH, 3.8)
    panels = figure.subplots(1, len(levels), sharey=True, width_ratios=sizes, squeeze=False)[0]
    for axes, (name, _, members), size in zip(panels, levels, sizes, strict=True):
        block = z[members.sample_id.unique()]
        block = block[(block.abs() > 3).sum().sort_values(kind="stable").index]
        image = axes.imshow(block, cmap=_DIVERGING, vmin=-z_limit, vmax=z_limit, aspect="auto", interpolation="nearest")
        axes.set(title=name, xlabel=f"{size:,} samples", xticks=[], yticks=[])
        axes.spines[:].set_visible(True)
    panels[0].set_ylabel(f"{len(z):,} probes")
    figure.colorbar(image, ax=list(panels), label="z-score against normal tissue", extend="both", shrink=0.6, pad=0.02)
    return figure


def draw_clustered(data: style.FigureData) -> Figure:
    """Ward's clustering of rows and columns. β is shown as it is, and other values as z-scores within each row."""
    frame = data.select_finite_rows("value")
    values = _pivot_matrix(frame, "feature", "value")
    if not 2 <= min(values.shape) <= max(values.shape) <= MAX_CLUSTERED:
        size = " × ".join(f"{count:,}" for count in values.shape)
        raise EpiduckError(f"A clustered heat map needs 2 to {MAX_CLUSTERED:,} features and samples, not {size}.")
    is_beta = data.labels["value"].lower() == "beta"
    if not is_beta:
        values = values.sub(values.mean(axis=1), axis=0).div(values.std(axis=1).replace(0, 1).fillna(1), axis=0)
    filled = values.T.fillna(values.mean(axis=1)).T.to_numpy()
    height = 1.6 + 0.085 * np.clip(len(values), 20, MAX_TICK_LABELS)
    figure = style.create_figure(style.PAGE_WIDTH, height)
    figure.get_layout_engine().set(w_pad=0.01, h_pad=0.01, wspace=0, hspace=0)  # type: ignore[union-attr, call-arg]
    mosaic = [[".", "samples"], [".", "groups"], ["features", "cells"]]
    axes = figure.subplot_mosaic(mosaic, width_ratios=[1, 10], height_ratios=[0.6, 0.12, height - 0.9])  # type: ignore[arg-type]
    values = values.iloc[
        _draw_dendrogram(axes["features"], filled, horizontal=True), _draw_dendrogram(axes["samples"], filled.T)
    ]
    low, high = (0, 1) if is_beta else (-3, 3)
    cells = axes["cells"]
    image = cells.imshow(values, cmap=_DIVERGING, vmin=low, vmax=high, aspect="auto", interpolation="nearest")
    cells.yaxis.tick_right()
    for axis, names, rotation in ((cells.yaxis, values.index, 0), (cells.xaxis, values.columns, 90)):
        tick_labels = list(map(str, names)) if len(names) <= MAX_TICK_LABELS else []
        axis.set_ticks(range(len(tick_labels)), tick_labels, fontsize=5.5, rotation=rotation)
    cells.tick_params(length=0)
    cells.set(xlabel=f"{values.shape[1]:,} samples", frame_on=False)
    label = "Methylation (β)" if is_beta else "z-score within row"
    figure.colorbar(image, ax=cells, label=label, shrink=0.4, pad=0.02, extend="neither" if is_beta else "both")
    axes["groups"].set_axis_off()
    if "group" in frame:
        levels = list(style.iter_groups(frame))
        colours = {sample: to_rgb(colour) for _, colour, members in levels for sample in members.sample_id.unique()}
        axes["groups"].imshow([[colours[sample] for sample in values.columns]], aspect="auto", interpolation="nearest")
        keys = [Patch(color=colour) for _, colour, _ in levels]
        figure.legend(keys, [name for name, *_ in levels], loc="outside upper center", ncols=min(len(levels), 8))
    return figure


def _draw_dendrogram(axes: Axes, rows: np.ndarray, horizontal: bool = False) -> np.ndarray:
    """Draw the dendrogram of `rows`, and return the leaf order."""
    merges = hierarchy.linkage(rows, "ward")
    order = hierarchy.leaves_list(merges)
    positions, level = list(np.argsort(order).astype(float)), [0.0] * len(order)
    links = []
    for left, right, distance, _ in merges:
        a, b = int(left), int(right)
        links.append(
            [(positions[a], level[a]), (positions[a], distance), (positions[b], distance), (positions[b], level[b])]
        )
        positions.append((positions[a] + positions[b]) / 2)
        level.append(distance)
    axes.add_collection(
        LineCollection(list(np.array(links)[:, :, :: -1 if horizontal else 1]), colors=style.BLACK, linewidths=0.5)
    )
    leaf_limits, height_limits = (-0.5, len(order) - 0.5), (0, 1.02 * level[-1] or 1)
    axes.set(xlim=height_limits[::-1], ylim=leaf_limits[::-1]) if horizontal else axes.set(
        xlim=leaf_limits, ylim=height_limits
    )
    axes.set_axis_off()
    return np.asarray(order)
