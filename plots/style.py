"""The style shared by all figures: journal column widths and a colour-blind-safe palette."""

import io
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from epiduck.common.messages import EpiduckError
from epiduck.genomics.tissues import classify_tumour

# Widths in inches of one column and of a page.
COLUMN_WIDTH, PAGE_WIDTH = 3.5, 7.2
# Okabe and Ito's palette.
BLUE, RED, GREEN, ORANGE, PINK, SKY, YELLOW = (
    "#0072B2",
    "#D55E00",
    "#009E73",
    "#E69F00",
    "#CC79A7",
    "#56B4E9",
    "#F0E442",
)
GREY, BLACK = "#B0B0B0", "#222222"
COLOURS = (BLUE, RED, GREEN, ORANGE, PINK, SKY, BLACK, YELLOW)
MAX_PANELS = 24
# A tissue has the same colour and order in every figure.
_TISSUES = {"normal": BLUE, "adjacent": ORANGE, "tumour": RED}

SETTINGS: dict[Any, Any] = {
    "font.size": 7.5,
    "axes.titlesize": 8,
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.linewidth": 0.6,
    "xtick.major.width": 0.6,
    "ytick.major.width": 0.6,
    "lines.linewidth": 1.2,
    "legend.frameon": False,
    "legend.fontsize": 7,
    "savefig.dpi": 300,
    # Text stays text in PDF, and a user's $ is never read as mathematics.
    "pdf.fonttype": 42,
    "text.parse_math": False,
    "svg.hashsalt": "epiduck",
}
LOG_P = "−log₁₀ p"


@dataclass(frozen=True)
class FigureData:
    frame: pd.DataFrame
    # The query's name for each column of `frame`.
    labels: dict[str, str]
    # The same rows as a relation, for statistics that SQL already has.
    rows: Any

    def select_finite_rows(self, *columns: str) -> pd.DataFrame:
        """Return the rows that have a finite value in each of `columns`."""
        frame = self.frame.replace({name: {np.inf: np.nan, -np.inf: np.nan} for name in columns}).dropna(subset=columns)
        if frame.empty:
            raise EpiduckError(f"No row has a value for {' and '.join(self.labels[name] for name in columns)}.")
        return frame


class _NotebookFigure(Figure):
    """Jupyter displays a plain figure only once pyplot has been imported."""

    def _repr_png_(self) -> bytes:
        with matplotlib.rc_context(SETTINGS):
            self.savefig(image := io.BytesIO(), format="png", dpi=120)
        return image.getvalue()


def create_figure(width: float, height: float) -> Figure:
    return _NotebookFigure((width, height), layout="constrained")


def create_single_panel(width: float = COLUMN_WIDTH, height: float = 2.8) -> tuple[Figure, Axes]:
    figure = create_figure(width, height)
    return figure, figure.subplots()


def create_panels(count: int, max_columns: int, height: float, **sharing: Any) -> tuple[Figure, list[Axes]]:
    if count > MAX_PANELS:
        raise EpiduckError(f"The query needs {count:,} panels; the maximum is {MAX_PANELS}. Filter it.")
    columns = min(count, max_columns)
    rows = math.ceil(count / columns)
    figure = create_figure(max(PAGE_WIDTH * columns / max_columns, COLUMN_WIDTH), height * rows + 0.5)
    axes = list(figure.subplots(rows, columns, squeeze=False, **sharing).flat)
    for unused_axes in axes[count:]:
        unused_axes.remove()
    return figure, axes[:count]


def _name_tissue(label: str) -> str:
    """The key of `_TISSUES` for a tissue's label, or the empty string."""
    if (is_tumour := classify_tumour(label)) is None:
        return ""
    return "tumour" if is_tumour else "adjacent" if "adjacent" in label.lower() else "normal"


def _get_group_sort_key(label: str) -> tuple[int, str]:
    return [*_TISSUES, ""].index(_name_tissue(label)), label


def iter_groups(frame: pd.DataFrame) -> Iterator[tuple[str, str, pd.DataFrame]]:
    """Yield each group's name, colour and rows. Without a `group` column there is one unnamed group."""
    if "group" not in frame:
        yield "", BLUE, frame
        return
    names = frame["group"].astype("string").fillna("not stated")
    levels = sorted(set(names) - {"not stated"}, key=_get_group_sort_key)
    if len(levels) > 2 * len(COLOURS):
        raise EpiduckError(f"The query has {len(levels):,} groups; the maximum is {2 * len(COLOURS)}. Filter it.")
    colours = {level: _TISSUES.get(_name_tissue(level)) for level in levels}
    if len(set(colours.values()) - {None}) < len(levels):
        colours = dict(zip(levels, COLOURS * 2, strict=False))
    for level in levels + ["not stated"] * bool((names == "not stated").any()):
        yield level, colours.get(level) or GREY, frame[names == level]


def add_legend(axes: Axes, **options: Any) -> None:
    """Add a legend. Labels are passed explicitly, since Matplotlib omits those that start with an underscore."""
    if labelled := [(artist, artist.get_gid()) for artist in axes.get_children() if artist.get_gid()]:
        axes.legend(*zip(*labelled, strict=True), **options)


def compute_minus_log10(p_values: Any) -> np.ndarray:
    """Return -log10 p, replacing a p-value that underflowed to 0 by the smallest positive one."""
    p = np.asarray(p_values, float)
    if ((p < 0) | (p > 1)).any():
        raise EpiduckError("p_value has values outside 0 to 1.")
    return np.asarray(-np.log10(np.maximum(p, p[p > 0].min(initial=1))))


def draw_points(axes: Axes, x: Any, y: Any, colour: Any, size: float = 6, **options: Any) -> None:
    """Draw a scatter. Above 2,000 points it is rasterised, which keeps SVG and PDF files small."""
    options = {"markersize": math.sqrt(size), "markeredgewidth": 0, "rasterized": len(x) > 2000, **options}
    axes.plot(np.asarray(x), np.asarray(y), "o", color=colour, **options)
