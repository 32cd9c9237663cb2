"""Opening an input as a table, whether it is text, Parquet, a workbook, an R object or in memory."""

import csv
import io
from collections.abc import Iterator
from datetime import datetime, time
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
lazy from python_calamine import CalamineError, CalamineWorkbook

from epiduck.common.messages import EpiduckError, format_list, notify
from epiduck.ingest.inputs import Input, make_read_error
from epiduck.ingest.options import Options
from epiduck.ingest.tabular.cells import fold_name
from epiduck.ingest.tabular.delimited import TextTable
from epiduck.ingest.tabular.frames import from_pandas
from epiduck.ingest.tabular.header import HeaderPredicate
from epiduck.ingest.tabular.r_objects import read_r_tables
from epiduck.ingest.tabular.tables import ArrowTable, Table

_BATCH_CELLS = 2**21
_WORKBOOK = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_R_DATA, _R_OBJECT = (b"RDX2\n", b"RDX3\n"), b"X\n\0\0\0"


def open_table(input_file: Input, options: Options, is_header: HeaderPredicate = lambda cells: False) -> Table:
    """For text, the header is the first line that `is_header` accepts, or else the first mostly non-empty one."""
    header_by_column = input_file.header_by_column
    if not header_by_column:
        return _open_container(input_file, options, is_header)
    headers = {fold_name(header) for header in header_by_column.values()}
    table = _open_container(input_file, options, lambda names: headers <= set(map(fold_name, names)))
    table.rename_columns(header_by_column)
    return table


def _open_container(input_file: Input, options: Options, is_header: HeaderPredicate) -> Table:
    if input_file.table is not None:
        return _open_arrow_table(input_file, options, input_file.table)
    if input_file.head.startswith(b"PAR1"):
        return _open_parquet(input_file, options)
    if input_file.head.startswith(_WORKBOOK):
        return make_text_table(input_file, options, _read_worksheet(input_file, options), is_header)
    if input_file.head.startswith((*_R_DATA, _R_OBJECT)) or input_file.name.lower().endswith(
        (".rds", ".rda", ".rdata")
    ):
        return _open_arrow_table(input_file, options, _read_r_object(input_file, options))
    table = TextTable(input_file, options, is_header)
    table.allows_ragged_rows = True
    return table


def _open_arrow_table(input_file: Input, options: Options, table: pa.Table) -> Table:
    batch_rows = _BATCH_CELLS // max(table.num_columns, 1) + 1
    return ArrowTable(input_file, options, table.column_names, lambda: table.to_batches(batch_rows))


def _open_parquet(input_file: Input, options: Options) -> Table:
    try:
        schema = pq.read_schema(input_file.path)
    except (OSError, pa.ArrowException) as error:
        raise make_read_error(input_file.name, error) from None
    # pandas writes its index last. An unnamed integer index is only a row number and is dropped.
    index = [name for name in (schema.pandas_metadata or {}).get("index_columns", []) if name in schema.names]
    unnamed = [name for name in index if name.startswith("__index_level_")]
    order = [name for name in index if name not in unnamed or not pa.types.is_integer(schema.field(name).type)]
    order += [name for name in schema.names if name not in index]

    def iter_batches() -> Iterator[pa.RecordBatch]:
        with pq.ParquetFile(input_file.path, pre_buffer=False, buffer_size=2**16) as file:
            for batch in file.iter_batches(_BATCH_CELLS // len(order) + 1):
                yield batch.select(order) if index else batch

    return ArrowTable(input_file, options, ["" if name in unnamed else name for name in order], iter_batches)


def _select_member(input_file: Input, options: Options, names: list[str], member_kind: str) -> str:
    if options.member in names:
        return options.member
    if options.member or not names:
        raise EpiduckError(
            f"{input_file.name} has no {member_kind} {options.member or 'with data'}. Available: {format_list(names)}."
        )
    if len(names) > 1:
        notify(
            f"{input_file.name}: read the {member_kind} {names[0]}. Use --member to select one of {format_list(names)}."
        )
    return names[0]


def _read_worksheet(input_file: Input, options: Options) -> list[list[str]]:
    assert input_file.path
    try:
        with input_file.path.open("rb") as file, CalamineWorkbook.from_filelike(file) as book:
            names = [name for name in book.sheet_names if book.get_sheet_by_name(name, load_merged_cells=False).height]
            rows = book.get_sheet_by_name(
                _select_member(input_file, options, names, "worksheet"), load_merged_cells=False
            ).to_python(skip_empty_area=False)
    except CalamineError as error:
        raise EpiduckError(
            f"{input_file.name} is not a readable workbook ({error}). If it is an archive, extract it first."
        ) from None
    return [[_format_cell(value) for value in row] for row in rows]


def make_text_table(
    input_file: Input, options: Options, rows: list[list[str]], is_header: HeaderPredicate = bool
) -> Table:
    """Wrap `rows` as a TextTable, so that they get the same header detection and parsing as a text file."""
    text = io.StringIO()
    csv.writer(text, delimiter="\t").writerows(rows)
    return TextTable(input_file, options, is_header, text.getvalue().encode())


def _format_cell(value: Any) -> str:
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e15:
        return str(int(value))
    return str(value.date() if isinstance(value, datetime) and value.time() == time() else value)


def _read_r_object(input_file: Input, options: Options) -> pa.Table:
    tables = read_r_tables(input_file, options.member)
    if len(tables) > 1 and not options.member:
        raise EpiduckError(
            f"{input_file.name} contains several tables: {format_list(tables)}. Choose one with --member."
        )
    selected = tables[_select_member(input_file, options, list(tables), "table")]
    if hasattr(selected, "iloc"):
        return from_pandas(selected)
    if len(getattr(selected, "coords", ())) < 2:
        raise EpiduckError(f"{input_file.name} contains a matrix without row and column names. In R, set its dimnames.")
    return from_pandas(selected.to_pandas().rename_axis(index=None))
