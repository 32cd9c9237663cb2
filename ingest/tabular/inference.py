"""Type inference for a text column, from all its cells."""

import pyarrow as pa
import pyarrow.compute as pc

from epiduck.ingest.tabular.cells import BOOLEAN, INTEGER, NUMBER, TEXT, CellError, detect_decimal_mark, parse_numbers

DATE = pa.date32()
_DATE_FORMATS = (
    *(f"%Y{mark}%m{mark}%d" for mark in "-/"),
    *(f"{order.replace(' ', mark)}{mark}%Y" for order in ("%d %m", "%m %d") for mark in "/.-"),
    *("%d %b %Y", "%d-%b-%Y", "%b %d %Y", "%b %d, %Y"),
)
# Enough distinct values to distinguish a factor from a measurement.
_MAX_LEVELS = 200


def parse_dates(cells: pa.ChunkedArray, date_format: str) -> pa.ChunkedArray:
    return pc.strptime(cells, date_format, "s", error_is_null=True).cast(DATE)


def _match_all(cells: pa.ChunkedArray, pattern: str) -> bool:
    return bool(pc.all(pc.match_substring_regex(cells, pattern), min_count=0).as_py())


def _match_any(cells: pa.ChunkedArray, pattern: str) -> bool:
    return bool(pc.any(pc.match_substring_regex(cells, pattern)).as_py())


class TypeInference:
    """Infers the narrowest type that represents every cell without loss: 007 and T stay text."""

    def __init__(self) -> None:
        self._possible = {BOOLEAN, INTEGER, NUMBER}
        self.date_formats = list(_DATE_FORMATS)
        self._levels: set[str] = set()
        self._has_number = False
        self._non_numeric: str | None = None

    def add(self, cells: pa.ChunkedArray, mark: str | None) -> None:
        if not self._possible and not self.date_formats and len(self._levels) >= _MAX_LEVELS:
            return
        distinct = pa.chunked_array([pc.unique(cells).drop_null()])
        if not len(distinct):
            return
        if len(self._levels) < _MAX_LEVELS:
            self._levels.update(distinct[:_MAX_LEVELS].to_pylist())
        if BOOLEAN in self._possible and not _match_all(distinct, "(?i)^(true|false)$"):
            self._possible.discard(BOOLEAN)
        if self.date_formats:
            dated = _match_all(distinct, r"^(19|20)\d\d[-/]\d|\w\W+\w+\W+(19|20)\d\d$")
            self.date_formats = [
                candidate for candidate in self.date_formats if dated and _match_date_format(distinct, candidate)
            ]
        if NUMBER in self._possible:
            self._add_numbers(distinct, mark or detect_decimal_mark([distinct]) or ",")

    def _add_numbers(self, distinct: pa.ChunkedArray, mark: str) -> None:
        try:
            numbers = parse_numbers(distinct, mark)
        except CellError as error:
            self._possible -= {INTEGER, NUMBER}
            self._non_numeric = distinct[error.args[0]].as_py()
            return
        self._has_number |= numbers.null_count < len(numbers)
        if _match_any(distinct, r"^[-+]?0\d|^\d{16,}$"):
            self._possible -= {INTEGER, NUMBER}
        elif INTEGER in self._possible and not _match_all(
            distinct.filter(numbers.is_valid()), r"^[-+]?\d+(\W\d{3}){2,}$|^[-+]?\d+$"
        ):
            self._possible.discard(INTEGER)

    @property
    def kind(self) -> pa.DataType:
        if not self._levels:
            return pa.null()
        if BOOLEAN in self._possible:
            return BOOLEAN
        if self._has_number and NUMBER in self._possible:
            return INTEGER if INTEGER in self._possible else NUMBER
        return DATE if len(self.date_formats) == 1 else TEXT

    @property
    def ambiguity(self) -> str | None:
        """The reason that a column inferred as text may have been intended otherwise, or None."""
        if self.kind != TEXT:
            return None
        if self.date_formats:
            return "is kept as text, because its dates may be day-first or month-first. Write them as 2021-03-14"
        numbers = [
            candidate
            for candidate in self._levels
            if candidate.replace(",", ".").lstrip("-").replace(".", "", 1).isdigit()
        ]
        measured = len(numbers) > 30 or any(not candidate.lstrip("-").isdigit() for candidate in numbers)
        if self._non_numeric and measured and 2 * len(numbers) > len(self._levels):
            return f"is kept as text, since {self._non_numeric[:40]!r} is not a number"
        spellings: dict[str, str] = {}
        for level in sorted(self._levels) if len(self._levels) < _MAX_LEVELS else ():
            if (other := spellings.setdefault(level.casefold().rstrip("."), level)) != level:
                return f"has both {other!r} and {level!r}, which SQL treats as different values"
        return None


def _match_date_format(distinct: pa.ChunkedArray, date_format: str) -> bool:
    dates = parse_dates(distinct, date_format)
    # strptime rolls 30 February over into March.
    return not dates.null_count and not _match_any(distinct.filter(pc.less(pc.day(dates), 4)), r"\b(29|30|31)\b")
