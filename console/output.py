"""Printing a complete result, for scripts and pipes."""

import shutil
import sys
import tempfile
from collections.abc import Callable
from itertools import chain, islice
from pathlib import Path

import duckdb

from epiduck.console.terminal import show_progress
from epiduck.plots import table_format
from epiduck.store.export.text_files import write_text

OUTPUT_FORMATS = ("table", "vertical", "csv", "tsv", "json")
PLAN_COLUMNS = ["explain_key", "explain_value"]


def format_plan(rows: list[tuple[str, ...]]) -> list[str]:
    """Return the lines of EXPLAIN's output, which is preformatted text."""
    return [table_format.escape_control_characters(line) for _, plan in rows for line in plan.splitlines()]


def print_rows(rows: duckdb.DuckDBPyRelation, mode: str, engine_percent: Callable[[], float] | None = None) -> None:
    """Print `rows` in the format `mode`. Output starts after the query succeeds, so a pipe gets no partial result."""
    if mode == "table" and rows.columns == PLAN_COLUMNS:
        return print(*format_plan(rows.fetchall()), sep="\n")
    if mode in ("table", "vertical"):
        with show_progress(engine_percent):
            values = rows.iter_rows()
            first = list(islice(values, 1))
        format_rows = table_format.format_table if mode == "table" else table_format.format_vertical
        sys.stdout.writelines(f"{line}\n" for line in format_rows(rows.columns, chain(first, values)))
        return
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "rows"
        with show_progress(engine_percent):
            write_text(rows, path, mode)
        sys.stdout.flush()
        with path.open("rb") as file:
            shutil.copyfileobj(file, sys.stdout.buffer)
    sys.stdout.buffer.flush()
