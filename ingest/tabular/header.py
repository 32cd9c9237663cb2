"""Detection of a text table's separator and header from its first lines."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass

from epiduck.common.messages import EpiduckError
from epiduck.ingest.inputs import EmptyInputError
from epiduck.ingest.tabular.cells import is_number

MAX_LINE_BYTES = 2**24
MAX_COLUMNS = 200_000
SEPARATORS = "\t;,| "
# The limits on sampled lines, excluding comments, and on sampled characters in total.
_MAX_SAMPLED_LINES, _MAX_SAMPLED_CHARACTERS = 40, 2**27
_MAX_PREAMBLE_LINES = 1_000_000
MAX_CELL_LINES = 1_000
_COMMENT = re.compile(r'"?[#@!]')

# Returns whether a line's cells are a header that the reader recognises.
type HeaderPredicate = Callable[[list[str]], bool]


@dataclass
class TextHead:
    separator: str
    # The sampled lines, and the index of the header (of the first row, if there is no header).
    lines: list[str]
    header: int

    def get_cells(self, line: int) -> list[str]:
        return split_line(self.lines[line], self.separator)


def split_line(line: str, separator: str) -> list[str]:
    text = line.strip() if separator == " " else line.rstrip("\r\n")
    if '"' in text and len(text) < csv.field_size_limit():
        # Under a separator that is only being tried, a quoted line break may be outside quotes.
        with suppress(csv.Error):
            return [cell.strip() for cell in next(csv.reader([text], delimiter=separator, skipinitialspace=True), [])]
    return [cell.strip().strip('"') for cell in text.split(None if separator == " " else separator)]


def is_blank(line: str) -> bool:
    return not line.strip(f'{SEPARATORS}"\r\n')


def has_open_quote(text: str, separators: str) -> bool:
    """Whether a cell starts with an unclosed quote. Quotes inside a cell are literal characters."""
    start = rf'(?:^|(?<=[{re.escape(separators)}])) *"'
    return re.search(start, re.sub(rf'{start}(?:[^"]|"")*+"', "x", text)) is not None


def has_closing_quote(line: str, separators: str) -> bool:
    """Whether `line`, which continues a quoted cell, has a quote that is followed by the end of a cell."""
    return re.match(rf'(?:[^"]|"")*+" *(?:[{re.escape(separators)}\r\n]|$)', line) is not None


def join_quoted_lines(lines: Iterable[str]) -> Iterator[str]:
    """Join the lines of a row that has line breaks in quoted cells, while the separator is not yet known."""
    pending: list[str] = []
    for line in lines:
        if not pending and (line.count('"') % 2 == 0 or _COMMENT.match(line) or not has_open_quote(line, SEPARATORS)):
            yield line
            continue
        pending.append(line)
        if len(pending) > 1 and has_closing_quote(line, SEPARATORS):
            if line.count('"') % 2:
                yield "".join(pending)
                pending = []
        elif (len(pending) > 1 and '"' in line.replace('""', "")) or (
            len(pending) > MAX_CELL_LINES or sum(map(len, pending)) >= MAX_LINE_BYTES
        ):
            yield from pending
            pending = []
    yield from pending


def read_head(name: str, text: Iterable[str], is_header: HeaderPredicate) -> TextHead:
    lines: list[str] = []
    body: list[int] = []
    size = 0
    for line in join_quoted_lines(text):
        if len(lines) > _MAX_PREAMBLE_LINES:
            raise EpiduckError(f"{name} starts with over {_MAX_PREAMBLE_LINES:,} comments or blank lines. Remove them.")
        if "\0" in line:
            raise EpiduckError(f"{name} is not a table of UTF-8 text. If it is UTF-16, pass --encoding utf-16.")
        if len(line) >= MAX_LINE_BYTES:
            raise make_line_length_error(name, f"line {len(lines) + 1}")
        if not is_blank(line) and not _COMMENT.match(line):
            body.append(len(lines))
        lines.append(line)
        size += len(line)
        if len(body) >= _MAX_SAMPLED_LINES or size > (
            2**20 if len(body) > 3 and size < 2**22 * len(body) else _MAX_SAMPLED_CHARACTERS
        ):
            break
    if not body:
        raise EmptyInputError(name)
    head = TextHead(_detect_separator([lines[index] for index in body]), lines, body[0])
    rows = {index: head.get_cells(index) for index in body}
    if (columns := max(map(len, rows.values()))) > MAX_COLUMNS:
        raise EpiduckError(
            f"{name} has {columns:,} columns, which exceeds the limit of {MAX_COLUMNS:,}. "
            "Check whether it is transposed."
        )
    width = max(
        max((index + 1 for index, cell in enumerate(rows[line]) if cell), default=0) for line in body[len(body) // 2 :]
    )
    filled = (index for index, row in rows.items() if sum(map(bool, row[1:])) + 1 > max(width / 2, width > 1))
    generic = next(filled, body[0])
    # For one column with row names, R writes a header of one cell.
    if width == 2 and len(rows[body[0]]) == 1 and generic in body[1:2] and is_number(rows[generic][1]):
        generic = body[0] if " " not in rows[body[0]][0] or lines[body[0]].startswith('"') else generic
    below = [rows[index] for index in body if index > generic][:2]
    # Labels that span several columns leave empty cells, and precede the real header.
    if len(below) == 2 and not all(rows[generic][1:width]) and all(below[0][:width]):
        generic = body[body.index(generic) + (not any(map(is_number, below[0])) and any(map(is_number, below[1])))]
    # The last comment line before the rows may be the header.
    commented = [index for index in range(generic) if lines[index].startswith(("#", '"#')) and index not in rows][-1:]
    head.header = next((index for index in [*body, *commented] if is_header(head.get_cells(index))), generic)
    return head


def count_preamble_rows(head: TextHead, row: list[str]) -> int:
    """The number of lines above the header that have the width of the data `row`, and numbers where it has them."""
    numeric = [index for index, cell in enumerate(row) if is_number(cell)]
    count = 0
    # GCT's second line has the dimensions.
    for line in head.lines[2 * head.lines[0].startswith("#1.") : head.header] if numeric else ():
        if not _COMMENT.match(line):
            candidates = (split_line(line, separator) for separator in (head.separator, " "))
            count += any(len(cells) == len(row) and all(is_number(cells[i]) for i in numeric) for cells in candidates)
    return count


def make_line_length_error(name: str, location: str) -> EpiduckError:
    return EpiduckError(
        f"{name}, {location} is longer than the limit of {MAX_LINE_BYTES >> 20} MB. Check that the file is a table."
    )


def _detect_separator(lines: list[str]) -> str:
    """The separator that gives most lines the same cell count. A header may have one cell fewer, as in R."""
    if 2 * sum("\t" in line.strip() for line in lines) > len(lines):
        return "\t"

    def count_agreeing_lines(separator: str) -> float:
        widths = Counter(len(split_line(line, separator)) if separator in line else 1 for line in lines)
        width, count = max(((w, n) for w, n in widths.items() if w > 1), key=lambda item: item[::-1], default=(0, 0))
        if separator == " " and widths[1] and not lines[0].startswith('"'):
            # A list of names, some with spaces in them.
            return count * (width > 2 or 4 * widths[1] < count)
        return count + 0.5 * (width > 2 and widths[width - 1] > 0)

    return max(SEPARATORS, key=count_agreeing_lines)
