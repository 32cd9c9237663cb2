"""Conversion of cells to text, numbers and booleans, including missing-value markers and number formats."""

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

TEXT, NUMBER, INTEGER, BOOLEAN = pa.string(), pa.float64(), pa.int64(), pa.bool_()

MISSING = [
    *("", ".", "NA", "na", "N/A", "n/a", "N.A.", "n.a.", "NaN", "nan", "NULL", "null", "Null", "#N/A", "<NA>", "'--"),
    *("[Not Available]", "[Not Applicable]", "[Not Evaluated]", "[Not Reported]", "[Unknown]", "[Discrepancy]"),
]
# These can be valid factor levels, so they mean missing only in numeric columns.
_MISSING_NUMBER = ["-", "--", "–", "—", "?", "none", "missing", "unknown", "not reported", *map(str.lower, MISSING)]
_TRUE, _FALSE = ["true", "t", "yes", "y", "1"], ["false", "f", "no", "n", "0"]

_NUMBER = r"^[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf(inity)?)$"
_GROUPED = r"^[-+]?[1-9]\d{0,2}(%s\d{3})+(%s\d+)?$"
_SPACES = r"[ '’\x{a0}\x{202f}]"


class CellError(Exception):
    """An invalid cell. `args` is (row index, message)."""


def find_first(mask: Any) -> int | None:
    """The index of the first true element of a NumPy or Arrow mask, or None."""
    if not isinstance(mask, np.ndarray):
        return int(pc.index(mask, True).as_py()) if pc.any(mask).as_py() else None
    return int(mask.argmax()) if mask.any() else None


def _reject_cells(mask: Any, cells: pa.ChunkedArray, reason: str) -> None:
    if (row := find_first(mask)) is not None:
        raise CellError(row, f"{str(cells[row].as_py())[:60]!r} {reason}")


@lru_cache(2**14)
def fold_name(name: str) -> str:
    """The comparison key of a column name: lower case, without punctuation."""
    return re.sub(r"[\W_]+", "", name.lower())


def is_number(cell: str) -> bool:
    """Whether `cell` is a number, or a bound such as <1E-16, in any supported number format."""
    return re.fullmatch(r"(?i)<?[-+−]?(\d+([.,'’\s]\d{3})*([.,]\d*)?|[.,]\d+)(e[-+]?\d+)?", cell.strip()) is not None


def is_text(cells: pa.ChunkedArray) -> bool:
    return bool(cells.type == TEXT)


def extract_spans(text: NDArray[np.uint8], spans: NDArray[Any]) -> pa.Array:
    """A binary array with `text[start:end]` for each (start, end) row of `spans`."""
    starts, lengths = spans[:, 0], spans[:, 1] - spans[:, 0]
    offsets = np.append(0, np.cumsum(lengths))
    span_bytes = text[np.arange(offsets[-1]) + np.repeat(starts - offsets[:-1], lengths)]
    buffers = [None, pa.py_buffer(offsets.astype(np.int32)), pa.py_buffer(span_bytes)]
    return pa.Array.from_buffers(pa.binary(), len(spans), buffers)


def trim_cells(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    """Strip whitespace, and replace the markers in `MISSING` with NULL."""
    cells = pc.utf8_trim_whitespace(cells)
    missing = pc.is_in(cells, value_set=pa.array(MISSING))
    return pc.if_else(missing, None, cells) if pc.any(missing).as_py() else cells


def detect_decimal_mark(columns: Iterable[pa.ChunkedArray]) -> str | None:
    """The decimal mark of numbers stored as text, or None if they are ambiguous, as 1,234 is."""
    cells = pa.chunked_array([chunk for column in columns for chunk in column.chunks], TEXT)
    commas = cells.filter(pc.match_substring(cells, ","))
    if not len(commas):
        return "," if pc.any(pc.match_substring_regex(cells, r"^\d{1,3}(\.\d{3}){2,}$")).as_py() else "."
    if pc.any(
        pc.match_substring_regex(commas, r"^[^,]*,(\d{1,2}|\d{4,}|\d+[eE].*)$|^(-?0?|-?\d{4,}|.*\..*),\d+$")
    ).as_py():
        return ","
    return "." if pc.any(pc.match_substring_regex(cells, r"\.\d+$|,\d{3},")).as_py() else None


def convert_cells(cells: pa.ChunkedArray, data_type: pa.DataType, mark: str | None = ".") -> pa.ChunkedArray:
    """Convert `cells` to `data_type`, or raise CellError. Text must already be trimmed."""
    if cells.type == data_type:
        return cells
    if pa.types.is_null(data_type):
        return pa.chunked_array([pa.nulls(len(cells))])
    if data_type == TEXT:
        # An id stored as the float 200144450018.0 is formatted without a decimal point or an exponent.
        is_integral = pa.types.is_floating(cells.type) and pc.all(pc.equal(cells, pc.floor(cells))).as_py()
        return (cells.cast(INTEGER) if is_integral else cells).cast(TEXT)
    if data_type == BOOLEAN:
        lowercase = pc.utf8_lower(convert_cells(cells, TEXT))
        true, false = (pc.is_in(lowercase, value_set=pa.array(spellings)) for spellings in (_TRUE, _FALSE))
        _reject_cells(pc.and_not(lowercase.is_valid(), pc.or_(true, false)), cells, "is neither true nor false")
        return pc.if_else(lowercase.is_valid(), true, None)
    numbers = parse_numbers(cells, mark or "." * (data_type == INTEGER)) if is_text(cells) else cells
    if data_type == INTEGER and pa.types.is_floating(numbers.type):
        fractional = pc.or_(pc.not_equal(numbers, pc.floor(numbers)), pc.greater(pc.abs(numbers), 2.0**53))
        _reject_cells(fractional, cells, "is not an integer")
        if is_text(cells):
            _reject_rounded_integers(cells, numbers)
    return numbers.cast(data_type, safe=False)


def _reject_rounded_integers(cells: pa.ChunkedArray, numbers: pa.ChunkedArray) -> None:
    """Raise if scientific notation has lost digits, as in 1.23E+08. R's 1e+05 is exact: it is used where shorter."""
    for row in np.flatnonzero(pc.match_substring(cells, "e+", ignore_case=True).fill_null(False)):
        text, digit_count = cells[row].as_py(), len(f"{abs(numbers[row].as_py()):.0f}")
        written_count = sum(map(str.isdigit, text.lower().partition("e")[0]))
        if written_count < digit_count and ("E" in text or (written_count > 2 and len(text) >= digit_count)):
            raise CellError(
                int(row), f"{text!r} has been rounded, as by a spreadsheet. Export the column with all its digits"
            )


def parse_numbers(cells: pa.ChunkedArray, mark: str) -> pa.ChunkedArray:
    try:
        numbers = cells.cast(NUMBER)
        if mark != ",":
            return pc.if_else(pc.is_nan(numbers), None, numbers)
    except pa.ArrowInvalid:
        pass
    text = pc.replace_substring(pc.utf8_lower(cells), "−", "-")
    text = pc.if_else(pc.is_in(text, value_set=pa.array(_MISSING_NUMBER)), None, text)
    if not mark:
        ambiguity = "may have a decimal comma or a thousands separator. Pass --decimal , or --decimal ."
        _reject_cells(pc.match_substring_regex(text, _GROUPED % (",", r"\.")), cells, ambiguity.removesuffix("."))
    point, group = (",", rf"(\.|{_SPACES})") if mark == "," else (r"\.", f"(,|{_SPACES})")
    grouped = pc.match_substring_regex(text, _GROUPED % (group, point))
    if pc.any(grouped).as_py():
        text = pc.if_else(grouped, pc.replace_substring_regex(text, group, ""), text)
    if mark == ",":
        _reject_cells(
            pc.match_substring(text, "."), cells, "has a decimal point, but other numbers use a decimal comma"
        )
        text = pc.replace_substring(text, ",", ".")
    _reject_cells(pc.invert(pc.match_substring_regex(text, _NUMBER)), cells, "is not a number")
    return text.cast(NUMBER)


def set_column(batch: pa.Table, name: str, values: pa.Array) -> pa.Table:
    """Replace the column `name`, or append it if it is absent."""
    if name in batch.column_names:
        return batch.set_column(batch.column_names.index(name), name, values)
    return batch.append_column(name, values)
