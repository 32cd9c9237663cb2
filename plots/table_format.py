"""Formatting values and rows as human-readable text."""

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any

from wcwidth import wcwidth

Row = Sequence[Any]

# Column widths are computed from this many rows, so that output can start before the last row is read.
MEASURED_ROWS = 2_000
MAX_CELL_WIDTH = 60
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def escape_control_characters(text: str) -> str:
    """Escape the control and bidirectional characters that a terminal would interpret."""
    return _CONTROL.sub(lambda match: repr(match[0])[1:-1], text)


def format_cell(value: Any) -> str:
    """Format a value. Floats have four significant digits, or three in scientific notation."""
    match value:
        case None:
            return "NULL"
        case bool():
            return str(value).lower()
        case float() if math.isfinite(value) and value:
            if not 1e-3 <= abs(value) < 1e12:
                return f"{value:.3g}" if abs(value) < 1e-4 or abs(value) > 1 else f"{value:.2e}"
            return f"{value:.4g}" if abs(value) < 1000 else f"{value:.0f}"
        case float():
            return f"{value:g}"
        case dict():
            return (
                "{" + ", ".join(f"{format_cell(key)}: {format_cell(element)}" for key, element in value.items()) + "}"
            )
        case list() | tuple():
            return "[" + ", ".join(map(format_cell, value)) + "]"
    return escape_control_characters(str(value))


def _measure_width(text: str) -> int:
    return len(text) if text.isascii() else sum(max(wcwidth(character), 0) for character in text)


def _pad_cell(text: str, width: int, align_right: bool, truncate: bool) -> str:
    if truncate and _measure_width(text) > width:
        text = text[: width - 1]
        while _measure_width(text) >= width:
            text = text[:-1]
        text += "…"
    padding = " " * (width - _measure_width(text))
    return padding + text if align_right else text + padding


def format_table(columns: Sequence[str], rows: Iterable[Row], max_width: int | None = None) -> Iterator[str]:
    """Yield aligned lines. To fit `max_width`, truncate long cells, then omit columns and list their names."""
    rows = iter(rows)
    head = list(islice(rows, MEASURED_ROWS))
    names = [escape_control_characters(name) for name in columns]
    texts = [[format_cell(value) for value in row] for row in head]
    widths = [max(map(_measure_width, column)) for column in zip(names, *texts, strict=True)]
    align_right = [any(is_number(row[index]) for row in head) for index in range(len(names))]
    visible_count = len(names)
    if max_width and sum(widths) + 2 * (visible_count - 1) > max_width:
        widths = [min(width, MAX_CELL_WIDTH if len(names) > 1 else max_width, max_width) for width in widths]
        while visible_count > 1 and sum(widths[:visible_count]) + 2 * (visible_count - 1) > max_width:
            visible_count -= 1

    def format_line(cells: Sequence[str]) -> str:
        return "  ".join(
            _pad_cell(cells[index], widths[index], align_right[index], bool(max_width))
            for index in range(visible_count)
        ).rstrip()

    yield format_line(names)
    yield format_line(["─" * width for width in widths])
    yield from map(format_line, chain(texts, ([format_cell(value) for value in row] for row in rows)))
    if visible_count < len(names):
        yield f"Omitted columns: {', '.join(names[visible_count:])} (.mode vertical shows every column)"


def format_vertical(columns: Sequence[str], rows: Iterable[Row]) -> Iterator[str]:
    names = [escape_control_characters(name) for name in columns]
    width = max(map(_measure_width, names))
    for number, row in enumerate(rows, 1):
        yield f"── row {number:,} ──"
        yield from (
            f"{_pad_cell(name, width, False, False)}  {format_cell(value)}"
            for name, value in zip(names, row, strict=True)
        )


def is_number(value: Any) -> bool:
    return not isinstance(value, bool) and hasattr(value, "real")
