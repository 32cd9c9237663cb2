"""Drawing a figure from a query, and saving it."""

import importlib
from pathlib import Path
from typing import IO

import matplotlib
from matplotlib.figure import Figure

from epiduck.common.messages import EpiduckError
from epiduck.plots import data, style
from epiduck.store.catalog.session import Session
from epiduck.store.format.files import replace_atomically

FORMATS = ("png", "svg", "pdf")


def draw_figure(session: Session, name: str, query: str | None = None, path: Path | None = None) -> Figure:
    file_format = path.suffix[1:].lower() if path else ""
    if path and file_format not in FORMATS:
        raise EpiduckError(f"{path}: the extension must be .png, .svg or .pdf.")
    rows, labels = data.query_figure_rows(session, name, query)
    session.install_builtins(
        "auc( roc_curve( kaplan_meier( log_rank_test(" if "curves" in data.get_figure_spec(name).draw_function else ""
    )
    module, function = data.get_figure_spec(name).draw_function.split(".")
    with matplotlib.rc_context(style.SETTINGS):
        draw = getattr(importlib.import_module(f"epiduck.plots.{module}"), function)
        figure: Figure = draw(style.FigureData(rows.df(), labels, rows))
    if path:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replace_atomically(path) as temporary_path:
            save_figure(figure, temporary_path, file_format)
    return figure


def save_figure(figure: Figure, target: Path | IO[bytes], file_format: str, dpi: int = 300) -> None:
    with matplotlib.rc_context(style.SETTINGS):
        figure.savefig(target, format=file_format, dpi=dpi)
