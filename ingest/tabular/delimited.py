"""Text tables. The file is split into chunks at line boundaries, which pyarrow parses in parallel."""

import csv
import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from threading import RLock
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv as arrow_csv

from epiduck.common.messages import EpiduckError, notify
from epiduck.ingest.inputs import Input, make_read_error
from epiduck.ingest.options import Options
from epiduck.ingest.tabular import cells
from epiduck.ingest.tabular.cells import MISSING, TEXT
from epiduck.ingest.tabular.header import (
    MAX_CELL_LINES,
    MAX_LINE_BYTES,
    HeaderPredicate,
    count_preamble_rows,
    has_closing_quote,
    has_open_quote,
    is_blank,
    join_quoted_lines,
    make_line_length_error,
    read_head,
    split_line,
)
from epiduck.ingest.tabular.tables import ColumnSelection, Table

# Wide tables use larger chunks, to amortise the per-column overhead over enough rows.
CHUNK_BYTES, COLUMN_BYTES = 2**21, 2**13
# Text that exceeds this multiple of its compressed size is checked for repeated rows.
_MIN_CHECKED_EXPANSION = 20
_FIRST_ROW_COUNT = 20
_BOM = b"\xef\xbb\xbf"


class TextTable(Table):
    def __init__(
        self, input_file: Input, options: Options, is_header: HeaderPredicate, text: bytes | None = None
    ) -> None:
        """`text`, if not None, is UTF-8 content to read instead of the file."""
        super().__init__(input_file, options)
        self._text = text
        with self._open_lines() as lines:
            head = read_head(self.name, lines, is_header)
        self.separator = head.separator
        self.preamble = [line.rstrip("\r\n") for line in head.lines[: head.header]]
        self._skipped = head.lines[: head.header + 1]
        data_lines = (
            line_index for line_index in range(head.header + 1, len(head.lines)) if not is_blank(head.lines[line_index])
        )
        self.first_rows = [head.get_cells(line_index) for line_index in islice(data_lines, _FIRST_ROW_COUNT)]
        self.preamble_row_count = count_preamble_rows(head, self.first_rows[0]) if self.first_rows else 0
        self._has_reported_ragged_row = False
        # Locating rows re-reads the input, so the line counts of chunks and the last chunk's rows are cached.
        self._chunk_line_counts: list[int] = []
        self._located_chunk: tuple[int, list[int]] = (-1, [])
        self._chunk_cursor: tuple[int, Iterator[bytes]] | None = None
        self._locating_lock = RLock()
        self.names = head.get_cells(head.header)
        self._header: list[str] | None = list(self.names)
        self.names = [" ".join(name.splitlines()) for name in self.names]
        if self.names[0].startswith("#") and not cells.is_number(self.names[0].lstrip("#")):
            self.names[0] = self.names[0].lstrip("# ") or "#"
        rows = [row for row in self.first_rows if len(row) > 1]
        # R omits the row-name column from the header.
        if rows and all(len(row) == len(self.names) + 1 for row in rows):
            self.names.insert(0 if any(row[-1] for row in rows) else len(self.names), "")

    def treat_header_as_row(self, names: Sequence[str] = ()) -> None:
        """Treat the detected header as the first data row. Columns beyond `names` are unnamed."""
        assert self._header
        self.first_rows.insert(0, self._header)
        self.names = [*names, *[""] * len(self._header)][: len(self._header)]
        self._skipped, self._header = self._skipped[:-1], None

    def split_at_spaces(self) -> None:
        """Use any run of spaces and tabs as the separator."""
        self.separator = " "
        self.names, *self.first_rows = (" ".join(row).split() for row in [self.names, *self.first_rows])
        self._header = list(self.names)

    def pop_header_rows(self, count: int = 1) -> list[list[str]]:
        """Remove the first `count` data rows and return them, as additional header lines."""
        rows: list[list[str]] = []
        skipped = list(self._skipped)
        with self._open_lines() as lines:
            for line in islice(join_quoted_lines(lines), len(skipped), None):
                if len(rows) < count:
                    skipped.append(line)
                if not is_blank(line):
                    rows.append(split_line(line, self.separator))
                if len(rows) == count + _FIRST_ROW_COUNT:
                    break
        self._skipped, self.first_rows = skipped, rows[count:]
        return rows[:count]

    @contextmanager
    def _open_lines(self) -> Iterator[Iterator[str]]:
        try:
            with io.TextIOWrapper(io.BufferedReader(self._open_stream()), "utf-8-sig", newline="") as file:
                yield iter(lambda: file.readline(MAX_LINE_BYTES), "")
        except UnicodeError:
            raise self._make_encoding_error() from None
        except (OSError, csv.Error) as error:
            raise make_read_error(self.name, error) from None

    def _open_stream(self, raw_file: pa.NativeFile | None = None) -> Any:
        if self._text is not None:
            return pa.BufferReader(self._text)
        try:
            return pa.transcoding_input_stream(
                self.input_file.open(raw_file), self.options.encoding or "utf-8", "utf-8"
            )
        except LookupError:
            raise EpiduckError(f"--encoding is {self.options.encoding!r}, which is not an encoding.") from None

    def _make_encoding_error(self) -> EpiduckError:
        return EpiduckError(
            f"{self.name} is not {self.options.encoding or 'UTF-8'} text. "
            "Save it as UTF-8, or specify its encoding, such as --encoding cp1252 or --encoding utf-16."
        )

    def _iter_chunks(self) -> Iterator[bytes]:
        size = min(max(CHUNK_BYTES, COLUMN_BYTES * len(self.names)), MAX_LINE_BYTES)
        raw_file = pa.OSFile(str(self.input_file.path)) if self._text is None else None
        byte_count = 0
        with self._open_stream(raw_file) as stream:
            try:
                rest = stream.read(3).removeprefix(_BOM)
                header_bytes = sum(len(line.encode()) for line in self._skipped)
                rest = (rest + stream.read(header_bytes))[header_bytes:]
                while block := stream.read(size):
                    byte_count += len(block)
                    if raw_file:
                        check_expansion(self.name, block, byte_count / raw_file.tell())
                    end = _find_last_row_end(block, rest) if len(block) == size else len(block)
                    if end:
                        yield b"".join((rest, memoryview(block)[:end]))
                    rest = block[end:] if end else rest + block
                    if len(rest) >= MAX_LINE_BYTES:
                        raise make_line_length_error(self.name, "a line")
            except UnicodeError:
                raise self._make_encoding_error() from None
            if rest:
                yield rest

    def _read_columns(self, chunk_index: int, chunk: bytes, selection: ColumnSelection) -> list[pa.ChunkedArray]:
        data_types: dict[int, pa.DataType] = {}
        accented = not chunk.isascii()
        for column_index, data_type in selection.values():
            direct = (
                data_type
                and (pa.types.is_floating(data_type) or data_type == cells.INTEGER)
                and self.options.decimal != ","
            )
            data_types[column_index] = (
                data_type if direct and data_types.get(column_index, data_type) == data_type else TEXT
            )
        # Try the target types first, then text for unusual number formats, then line-by-line normalisation.
        texts, parsed = dict.fromkeys(data_types, TEXT), None
        if self._is_well_formed(chunk):
            parsed = self._parse_chunk(chunk, data_types) if data_types != texts else None
            if parsed is None and not (self._header and self._skipped[-1].strip().encode() in chunk):
                parsed = self._parse_chunk(chunk, texts)
        # Fewer rows than lines means quoted line breaks, or stray quotes that have merged rows.
        if parsed is None or (b'"' in chunk and len(parsed) < chunk.count(b"\n") + (not chunk.endswith(b"\n"))):
            parsed = self._parse_chunk(self._normalise_chunk(chunk_index, chunk), texts)
        if parsed is None:
            raise EpiduckError(
                f"{self.name}, near {self._describe_chunk_row(chunk_index, 0)}: the rows cannot be parsed."
            )
        columns = dict(zip(data_types, parsed.columns, strict=True))
        padded = accented or any(mark in chunk for mark in {b" ", b'"', b"\t"} - {self.separator.strip(" ").encode()})
        for column_index, column in columns.items() if padded else ():
            if column.type == TEXT:
                # macOS writes decomposed accents (NFD), which would not match the same id in NFC.
                stripped = pc.utf8_trim_whitespace(pc.utf8_normalize(column, "NFC") if accented else column)
                columns[column_index] = column if stripped.equals(column) else cells.trim_cells(stripped)
        return [columns[column_index] for column_index, _ in selection.values()]

    def _is_well_formed(self, chunk: bytes) -> bool:
        if any(mark in chunk and (chunk.startswith(mark) or b"\n" + mark in chunk) for mark in (b"#", b"!")):
            return False
        # An unclosed quote would merge the following rows into one cell.
        return b'"' not in chunk or chunk.count(b'"') % 2 == 0

    def _parse_chunk(self, chunk: bytes, data_types: dict[int, pa.DataType]) -> pa.Table | None:
        names = [str(column_index) for column_index in range(len(self.names))]
        types = {names[column_index]: data_type for column_index, data_type in data_types.items()}
        try:
            return arrow_csv.read_csv(
                pa.BufferReader(chunk or b"\n"),
                arrow_csv.ReadOptions(use_threads=False, column_names=names, block_size=len(chunk) + 2),
                arrow_csv.ParseOptions(delimiter=self.separator, newlines_in_values=True),
                arrow_csv.ConvertOptions(
                    column_types=types, include_columns=list(types), null_values=MISSING, strings_can_be_null=True
                ),
            )
        except pa.ArrowInvalid:
            return None

    def _iter_rows(self, chunk_index: int, chunk: bytes) -> Iterator[tuple[int, list[str]]]:
        """Yield (line index, cells) for each row that pyarrow counts. Rows without data have no cells."""
        try:
            lines = io.StringIO(chunk.decode(), newline="").readlines()
        except UnicodeError:
            raise self._make_encoding_error() from None
        line_index = 0
        while line_index < len(lines):
            start, line = line_index, lines[line_index]
            line_index += 1
            if '"' in line and not line.startswith("#"):
                # A quoted cell may contain line breaks.
                while has_open_quote(line, self.separator):
                    following = lines[line_index] if line_index < len(lines) else '"x'
                    is_stray = '"' in following.replace('""', "") and not has_closing_quote(following, self.separator)
                    if is_stray or line_index - start > MAX_CELL_LINES:
                        raise EpiduckError(
                            f"{self.name}, {self._describe_line(chunk_index, start)}: a quote is never closed."
                        )
                    line += following
                    line_index += 1
                if line_index - start > 1 and self._are_separate_rows(lines[start:line_index]):
                    raise EpiduckError(
                        f"{self.name}, {self._describe_line(chunk_index, start)}: a quote would merge "
                        f"{line_index - start} complete rows into one. Remove the stray quotes."
                    )
            if line.strip("\r\n"):
                row = [] if is_blank(line) else split_line(line, self.separator)
                yield start, [] if row == self._header or self._is_comment(row) else row

    def _are_separate_rows(self, lines: list[str]) -> bool:
        """Whether lines that a quote joins each have a full row's cells, as where " is a ditto mark."""
        rows = [line.rstrip("\r\n").split(self.separator) for line in lines]
        is_full = len(self.names) > 1 and all(len(row) == len(self.names) for row in rows)
        return is_full and (self.separator == "\t" or all('"' in row for row in (rows[0], rows[-1])))

    def _count_blank_rows(self, chunk_index: int, chunk: bytes) -> int:
        return sum(not any(row) for _, row in self._iter_rows(chunk_index, chunk))

    def _is_comment(self, row: list[str]) -> bool:
        """A row that starts with # or ! is a comment, unless it has the header's cell count and other values."""
        if not row or not row[0].startswith(("#", "!")):
            return False
        return row[0].startswith("##") or len(row) != len(self.names) or (len(row) > 1 and not any(row[1:]))

    def _normalise_chunk(self, chunk_index: int, chunk: bytes) -> bytes:
        width, buffer = len(self.names), io.StringIO()
        writer = csv.writer(buffer, delimiter=self.separator, lineterminator="\r\n")
        for line, row in self._iter_rows(chunk_index, chunk):
            if row and (any(row[width:]) or any(self.names[len(row) :])):
                if not self._is_ragged(row):
                    raise EpiduckError(
                        f"{self.name}, {self._describe_line(chunk_index, line)} has {len(row):,} cells where {width:,} "
                        f"are expected: {self.separator.join(row)[:60]!r}. Correct or remove that line."
                    )
                if not self._has_reported_ragged_row:
                    self._has_reported_ragged_row = True
                    notify(
                        f"{self.name}, {self._describe_line(chunk_index, line)} has {len(row):,} cells, not {width:,}. "
                        f"In such rows, absent cells are missing, and extra cells are appended to {self.names[-1]}."
                    )
                if len(row) > width:
                    row[width - 1] = " ".join(filter(None, row[width - 1 :]))
            writer.writerow((row + [""] * (width - len(row)))[:width])
        return buffer.getvalue().encode()

    def _is_ragged(self, row: list[str]) -> bool:
        """Whether a row of the wrong length differs only in trailing text columns, with no cell shifted."""
        width = len(self.names)
        # An extra comma is as likely to be inside an earlier cell.
        if not self.allows_ragged_rows or self.separator == " " or (len(row) > width and self.separator != "\t"):
            return False
        samples = [other for other in self.first_rows if len(other) == width]
        if not samples or not self._header or 2 * len(row) <= width:
            return False
        for index, column in enumerate(zip(*samples, strict=True)):
            values = [cell for cell in column if cell not in MISSING]
            is_numeric = bool(values) and all(map(cells.is_number, values))
            if index >= len(row) or (index == width - 1 and len(row) > width):
                # If several cells are omitted, all but the last must be optional, or the row may be truncated.
                if is_numeric or (len(row) <= index < width - 1 and len(values) == len(column)):
                    return False
            elif is_numeric and row[index] not in MISSING and not cells.is_number(row[index]):
                return False
        return True

    def _read_chunk(self, chunk_index: int) -> bytes:
        """Read a chunk again. Calls in ascending order share one pass over the input."""
        next_index, chunks = self._chunk_cursor or (0, self._iter_chunks())
        if next_index > chunk_index:
            next_index, chunks = 0, self._iter_chunks()
        chunk = b""
        for index, chunk in zip(range(next_index, chunk_index + 1), chunks, strict=False):
            self._chunk_line_counts[index : index + 1] = [len(chunk.splitlines())]
        self._chunk_cursor = chunk_index + 1, chunks
        return chunk

    def _describe_line(self, chunk_index: int, line: int) -> str:
        with self._locating_lock:
            if len(self._chunk_line_counts) < chunk_index:
                self._read_chunk(chunk_index - 1)
            header_line_count = len("".join(self._skipped).encode().splitlines())
            return f"line {header_line_count + sum(self._chunk_line_counts[:chunk_index]) + line + 1}"

    def _describe_chunk_row(self, chunk_index: int, row: int) -> str:
        with self._locating_lock:
            if self._located_chunk[0] != chunk_index:
                rows = self._iter_rows(chunk_index, self._read_chunk(chunk_index))
                self._located_chunk = chunk_index, [line for line, _ in rows]
            lines = self._located_chunk[1]
            return self._describe_line(chunk_index, lines[row] if row < len(lines) else 0)


def check_expansion(name: str, block: bytes, expansion: float) -> None:
    """Check a large `block` for repeated rows if its file has decompressed to `expansion` times its size."""
    if len(block) >= 2**20 and expansion > _MIN_CHECKED_EXPANSION:
        reject_repeated_rows(name, block[: 2**18].splitlines())


def reject_repeated_rows(name: str, lines: list[bytes]) -> None:
    """Raise if most `lines` are repeats, since a small archive of them can expand to more rows than fit in memory."""
    if 4 * len(set(lines)) < len(lines):
        example = lines[1].decode(errors="replace")[:60]
        raise EpiduckError(f"{name} consists of repeated rows, such as {example!r}. Remove the duplicates.")


def _find_last_row_end(text: bytes, before: bytes) -> int:
    """The end offset of the last complete row in `text`, ignoring quoted line breaks; 0 if there is none."""
    last = end = text.rfind(b"\n") + 1 or text.rfind(b"\r", 0, -1) + 1
    if b'"' not in text and b'"' not in before:
        return end
    quotes = before.count(b'"') + text.count(b'"', 0, end)
    while quotes % 2 and end and last - end < 2**16:
        earlier = text.rfind(b"\n", 0, end - 1) + 1
        quotes, end = quotes - text.count(b'"', earlier, end), earlier
    return last if quotes % 2 else end
