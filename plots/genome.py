"""Figures with genomic position on the x axis."""

import re

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from epiduck.plots import style

# Where the query has no `state_code`, a segment beyond this log2 ratio is coloured as a gain or a loss.
ALTERATION_THRESHOLD = 0.2


class _GenomeAxis:
    """An axis of concatenated chromosomes, each as long as its maximum position in the data."""

    def __init__(self, frame: pd.DataFrame, end: str) -> None:
        ends = frame.groupby("chrom")[end].max()
        self.lengths = ends[sorted(ends.index, key=_get_chromosome_sort_key)].clip(lower=1)
        self.starts = self.lengths.cumsum() - self.lengths

    def to_axis_positions(self, frame: pd.DataFrame, column: str) -> np.ndarray:
        return np.asarray(self.starts.reindex(frame.chrom).to_numpy(float) + frame[column].to_numpy(float))

    def draw_chromosomes(self, panels: list[Axes]) -> None:
        total = self.lengths.sum()
        for axes in panels:
            for start, length in zip(self.starts[1::2], self.lengths[1::2], strict=True):
                axes.axvspan(start, start + length, color="#F2F2F2", linewidth=0, zorder=0)
            axes.set_xlim(0, total)
            axes.tick_params(axis="x", length=0)
        # Short chromosomes are labelled only where the label fits.
        middles, labelled, last = self.starts + self.lengths / 2, [], -np.inf
        for name, middle in middles.items():
            if middle - last > total * 0.012 * max(len(str(name).removeprefix("chr")), 2):
                labelled.append(name)
                last = middle
        panels[-1].set_xticks(middles[labelled], [str(name).removeprefix("chr") for name in labelled])
        panels[-1].set_xlabel("Chromosome")


def _get_chromosome_sort_key(name: object) -> tuple[int, str]:
    match = re.fullmatch(r"(?:chr)?(?:(\d+)|([XYM]))", str(name))
    return (1000 if not match else int(match[1]) if match[1] else 100 + "XYM".index(match[2])), str(name)


def draw_profile(data: style.FigureData) -> Figure:
    frame = data.select_finite_rows("chrom", "start_pos", "end_pos")
    genome, samples = _GenomeAxis(frame, "end_pos"), frame.groupby("sample_id")
    figure, panels = style.create_panels(len(samples), 1, 1.7, sharex=True, sharey=True)
    for axes, (sample, rows) in zip(panels, samples, strict=True):
        markers, segments = rows.dropna(subset="log2_ratio"), rows.dropna(subset="seg_mean")
        style.draw_points(
            axes, genome.to_axis_positions(markers, "start_pos"), markers.log2_ratio, style.GREY, 1.5, rasterized=True
        )
        means = segments.seg_mean.to_numpy(float)
        has_states = "state_code" in segments and segments.state_code.notna().any()
        signs = (
            segments.state_code.fillna(0).to_numpy(float) if has_states else means * (abs(means) > ALTERATION_THRESHOLD)
        )
        colours = np.select([signs > 0, signs < 0], [style.RED, style.BLUE], style.BLACK)
        ends = genome.to_axis_positions(segments, "start_pos"), genome.to_axis_positions(segments, "end_pos")
        axes.hlines(means, *ends, colors=list(colours), linewidth=1.8, capstyle="projecting", zorder=3)
        axes.axhline(0, color=style.BLACK, linewidth=0.4)
        axes.set(title=sample, ylabel="log₂ ratio")
    y_limit = np.nanmax(
        [1, 1.15 * frame.seg_mean.astype(float).abs().max(), frame.log2_ratio.astype(float).abs().quantile(0.999)]
    )
    panels[0].set_ylim(-y_limit, y_limit)
    genome.draw_chromosomes(panels)
    return figure


def draw_frequencies(data: style.FigureData) -> Figure:
    frame = data.select_finite_rows("chrom", "start_pos", "end_pos", "gained", "lost")
    genome, levels = _GenomeAxis(frame, "end_pos"), list(style.iter_groups(frame))
    figure, panels = style.create_panels(len(levels), 1, 1.3, sharex=True, sharey=True)
    for axes, (name, _, rows) in zip(panels, levels, strict=True):
        for index, (_, genes) in enumerate(rows.sort_values("start_pos").groupby("chrom")):
            x = (genome.to_axis_positions(genes, "start_pos") + genome.to_axis_positions(genes, "end_pos")) / 2
            for label, colour, percent in (
                ("Gained", style.RED, 100 * genes.gained),
                ("Lost", style.BLUE, -100 * genes.lost),
            ):
                axes.fill_between(x, percent, step="mid", color=colour, linewidth=0.3, gid=None if index else label)
        axes.axhline(0, color=style.BLACK, linewidth=0.5)
        axes.yaxis.set_major_formatter(lambda value, _: f"{abs(value):g}")
        axes.set(title=name, ylabel="Samples (%)")
    y_limit = max(110 * frame[["gained", "lost"]].max().max(), 10)
    panels[0].set_ylim(-y_limit, y_limit)
    style.add_legend(panels[0], loc="lower right", bbox_to_anchor=(1, 0.97), ncols=2, borderpad=0)
    genome.draw_chromosomes(panels)
    return figure


def draw_manhattan(data: style.FigureData) -> Figure:
    frame = data.select_finite_rows("chrom", "pos", "p_value")
    genome = _GenomeAxis(frame, "pos")
    figure, axes = style.create_single_panel(style.PAGE_WIDTH, 2.4)
    x, height = genome.to_axis_positions(frame, "pos"), style.compute_minus_log10(frame.p_value)
    odd = frame.chrom.isin(genome.lengths.index[1::2]).to_numpy()
    for members, colour in ((~odd, style.BLUE), (odd, style.SKY)):
        style.draw_points(axes, x[members], height[members], colour, 4)
    test_count = len(data.select_finite_rows("p_value"))
    label = f"Bonferroni threshold, 0.05 / {test_count:,}"
    if test_count > len(frame):
        label += f" ({test_count - len(frame):,} have no position)"
    axes.axhline(-np.log10(0.05 / test_count), color=style.RED, linewidth=0.7, linestyle="--", gid=label)
    axes.set(ylabel=style.LOG_P, ylim=(0, None))
    style.add_legend(axes, loc="lower right", bbox_to_anchor=(1, 0.97), borderpad=0)
    genome.draw_chromosomes([axes])
    return figure


def draw_density(data: style.FigureData) -> Figure:
    genome = _GenomeAxis(data.select_finite_rows("chrom", "end_pos"), "end_pos")
    frame = data.select_finite_rows("chrom", "start_pos", "density")
    figure, axes = style.create_single_panel(style.PAGE_WIDTH, 2.4)
    top = frame.nsmallest(5, "rank") if "rank" in frame else frame.nlargest(5, "density")
    for rows, colour, width in ((frame, style.BLUE, 0.7), (top, style.RED, 1.2)):
        axes.vlines(
            genome.to_axis_positions(rows, "start_pos"),
            0,
            rows.density,
            color=colour,
            linewidth=width,
            rasterized=len(rows) > 2000,
        )
    total = genome.lengths.sum()
    label_positions: list[tuple[float, float]] = []
    for x, row in zip(genome.to_axis_positions(top, "start_pos"), top.itertuples(), strict=True):
        # A label that would overlap an earlier one is omitted.
        if all(
            abs(x - label_x) > 0.13 * total or abs(row.density - y) > 0.09 * frame.density.max()
            for label_x, y in label_positions
        ):
            side = "left" if x < 0.06 * total else "right" if x > 0.94 * total else "center"
            text = f"{row.chrom}:{row.start_pos / 1e6:.1f} Mb"
            axes.annotate(text, (x, row.density), (0, 2), textcoords="offset points", ha=side, fontsize="small")
            label_positions.append((x, row.density))
    axes.set(ylabel="SNVs per bin ÷ exon density", ylim=(0, 1.12 * frame.density.max() or 1))
    genome.draw_chromosomes([axes])
    return figure
