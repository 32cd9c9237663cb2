"""Histograms and scatter plots rendered as terminal text."""

from collections.abc import Iterator

import numpy as np

from epiduck.common.messages import EpiduckError
from epiduck.plots.data import query_figure_rows
from epiduck.store.catalog.session import Session

TERMINAL_FIGURES = ("histogram", "scatter")
BINS, HEIGHT = 20, 16
# The bit of each dot in a Braille character, by row and column.
_DOTS = np.array([[0x01, 0x08], [0x02, 0x10], [0x04, 0x20], [0x40, 0x80]])


def render_text_plot(session: Session, name: str, query: str | None, width: int) -> Iterator[str]:
    rows, labels = query_figure_rows(session, name, query)
    columns = [column for column in ("#1", "#2") if column in labels]
    finite = rows.filter(" AND ".join(f'isfinite("{column}")' for column in columns)).fetchnumpy()
    values = [np.asarray(finite[column], float) for column in columns]
    if not len(values[0]):
        raise EpiduckError("No row has finite values to draw.")
    names, width = [labels[column] for column in columns], int(np.clip(width, 40, 110)) - 24
    if name == "histogram":
        return _render_histogram(values[0], names[0], width)
    return _render_scatter(values[0], values[1], names, width)


def _render_histogram(values: np.ndarray, name: str, width: int) -> Iterator[str]:
    counts, edges = np.histogram(values, min(BINS, len(np.unique(values))))
    yield f"{name}: {len(values):,} values from {values.min():.4g} to {values.max():.4g}"
    for count, edge in zip(counts, edges, strict=False):
        full_blocks, eighths = divmod(int(np.ceil(8 * width * count / counts.max())), 8)
        yield f"{edge:>10.4g} ┤{'█' * full_blocks}{' ▏▎▍▌▋▊▉'[eighths].strip()} {count:,}"


def _render_scatter(x: np.ndarray, y: np.ndarray, names: list[str], width: int) -> Iterator[str]:
    dots = np.histogram2d(-y, x, (4 * HEIGHT, 2 * width))[0] > 0
    cells = np.einsum("irjc,rc->ij", dots.reshape(HEIGHT, 4, width, 2), _DOTS)
    yield names[1]
    for row_index, row in enumerate(cells):
        tick = {0: f"{y.max():.4g}", HEIGHT - 1: f"{y.min():.4g}"}.get(row_index, "")
        yield f"{tick:>10} │" + "".join(chr(0x2800 + bits) if bits else " " for bits in row).rstrip()
    yield f"{'':>10} └{'─' * width}"
    yield f"{'':>11}{x.min():<10.4g}{names[0]:^{width - 19}}{x.max():>10.4g}"
