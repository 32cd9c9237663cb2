"""Any input with rows and columns, read in chunks on a thread pool."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial, reduce
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from epiduck.common import settings
from epiduck.common.arrays import Bools
from epiduck.common.messages import EpiduckError, format_list, notify
from epiduck.common.parallel import map_with_prefetch
from epiduck.ingest.inputs import EmptyInputError, Input, make_read_error
from epiduck.ingest.options import Options
from epiduck.ingest.tabular import cells
from epiduck.ingest.tabular.cells import TEXT, CellError, fold_name
from epiduck.ingest.tabular.inference import DATE, TypeInference, parse_dates
from epiduck.ingest.tabular.rules import RowRule, apply_rules
from epiduck.store.write.accounting import RowLedger

# For each column of a batch, its index in the input and its type. None keeps the input's type.
type ColumnSelection = Mapping[str, tuple[int, pa.DataType | None]]


class Table(ABC):
    """`names` is the header, `preamble` the lines above it, and `first_rows` a few rows as text, for detection."""

    names: list[str]
    preamble: list[str]
    first_rows: list[list[str]]
    # Whether to keep unnamed columns. In a .ped file they are genotypes.
    unnamed_columns = True
    # Whether a row may omit trailing text cells, or have extra cells that continue its last one.
    allows_ragged_rows = False
    # The number of lines in `preamble` that have the shape of a data row.
    preamble_row_count = 0

    def __init__(self, input_file: Input, options: Options) -> None:
        self.input_file, self.options, self.name = input_file, options, input_file.name
        # Columns that may hold bounds, such as <1E-16, which are read as the bound itself.
        self.bounded: set[int] = set()
        # The headers that --column has replaced in `names`.
        self.replaced_names: list[str] = []
        self._date_formats: dict[int, str] = {}
        # For each chunk read: the number of rows yielded, and the packed mask of those rows.
        self._chunk_rows: list[tuple[int, NDArray[np.uint8] | None]] = []

    @abstractmethod
    def _iter_chunks(self) -> Iterator[Any]: ...

    @abstractmethod
    def _read_columns(self, chunk_index: int, chunk: Any, selection: ColumnSelection) -> list[pa.ChunkedArray]:
        """The selected columns of `chunk`, with text trimmed. Their types may still need conversion."""

    @abstractmethod
    def _describe_chunk_row(self, chunk_index: int, row: int) -> str: ...

    def find_column(self, aliases: str) -> int | None:
        """The index of the column named by the first matching alias in the space-separated `aliases`."""
        folded = [fold_name(name) for name in self.names]
        for alias in map(fold_name, aliases.split()):
            if folded.count(alias) > 1:
                raise EpiduckError(f"{self.name} has more than one column {self.names[folded.index(alias)]}. Keep one.")
            if alias in folded:
                return folded.index(alias)
        return None

    def rename_columns(self, header_by_column: Mapping[str, str]) -> None:
        """Give each header its standard name. Another column that has such a name gains the suffix _2."""
        name_by_index = {}
        for name, header in header_by_column.items():
            index = self.names.index(header) if self.names.count(header) == 1 else self.find_column(fold_name(header))
            if index is None:
                raise EpiduckError(
                    f"--column is {name}={header}, but {self.name} has no column {header}. "
                    f"Its columns are: {format_list(self.names, 40)}."
                )
            name_by_index[index] = name
        self.replaced_names = [self.names[index] for index in name_by_index]
        taken = set(map(fold_name, header_by_column))
        self.names = [
            name_by_index.get(index, f"{name}_2" if fold_name(name) in taken else name)
            for index, name in enumerate(self.names)
        ]

    def describe_row(self, row: int) -> str:
        """The input location, such as "line 7", of row index `row` of the most recent read."""
        for chunk_index, (count, row_mask) in enumerate(self._chunk_rows):
            if row < count:
                return self._describe_chunk_row(
                    chunk_index, row if row_mask is None else int(np.flatnonzero(np.unpackbits(row_mask))[row])
                )
            row -= count
        raise IndexError(row)

    def read_batches(self, selection: ColumnSelection, rules: Sequence[RowRule] = ()) -> Iterator[pa.Table]:
        return self.map_batches(lambda batch: batch, selection, rules)

    def read_all(self, selection: ColumnSelection, rules: Sequence[RowRule] = ()) -> pa.Table:
        """All the rows at once, for small tables."""
        batches = list(self.read_batches(selection, rules))
        if not sum(map(len, batches)):
            raise EmptyInputError(self.name)
        return pa.concat_tables(batches)

    def map_batches[R](
        self, function: Callable[[pa.Table], R], selection: ColumnSelection, rules: Sequence[RowRule] = ()
    ) -> Iterator[R]:
        """Yield `function(batch)` for each batch that has rows, in order.

        `rules` receive trimmed text, and numbers may still be text. The excluded rows go to `input_file.ledger`.
        """

        def read_chunk(numbered: tuple[int, Any]) -> tuple[int, NDArray[np.uint8] | None, list[R], RowLedger]:
            batch = pa.table(self._read_columns(*numbered, selection), list(selection))
            ledger = RowLedger()
            row_mask = None if verbatim else self._compute_row_mask(numbered, batch, rules, ledger)
            try:
                batch = self._convert_batch(batch if row_mask is None else batch.filter(row_mask), selection)
            except CellError as error:
                row, reason = error.args
                location = self._describe_chunk_row(
                    numbered[0], row if row_mask is None else int(np.flatnonzero(row_mask)[row])
                )
                raise EpiduckError(f"{self.name}, {location}, {reason}.") from None
            return (
                len(batch),
                None if row_mask is None else np.packbits(row_mask),
                [function(batch)] if len(batch) else [],
                ledger,
            )

        self._chunk_rows = []
        total_ledger = self.input_file.ledger = RowLedger()
        total_ledger.skip_rows("above the header", self.preamble_row_count)
        verbatim = not rules and not any(data_type for _, data_type in selection.values())
        for count, row_mask, results, ledger in map_in_parallel(read_chunk, enumerate(self._iter_chunks_checked())):
            self._chunk_rows.append((count, row_mask))
            total_ledger.merge(ledger)
            yield from results

    def find_empty_columns(self, column_indices: Iterable[int]) -> set[int]:
        """The subset of `column_indices` whose columns are entirely missing."""
        empty = {
            column_index
            for column_index in column_indices
            if all(row[column_index] in cells.MISSING for row in self.first_rows if row[column_index:])
        }
        for batch in (
            self.read_batches({str(column_index): (column_index, None) for column_index in empty}) if empty else ()
        ):
            empty -= {int(name) for name in batch.column_names if batch[name].null_count < len(batch)}
        return empty

    def infer_types(
        self, column_indices: Iterable[int], rules: Sequence[RowRule] = ()
    ) -> dict[int, pa.DataType | None]:
        """The types of columns, from a pass over all their cells."""
        columns = {column_index: TypeInference() for column_index in column_indices}
        for batch in (
            self.read_batches({str(column_index): (column_index, TEXT) for column_index in columns}, rules)
            if columns
            else ()
        ):
            for inference, column in zip(columns.values(), batch.columns, strict=True):
                inference.add(column, self.options.decimal)
        for column_index, inference in columns.items():
            if inference.kind == DATE:
                self._date_formats[column_index] = inference.date_formats[0]
            elif inference.ambiguity:
                notify(f"{self.name}: the column {self.names[column_index]} {inference.ambiguity}.")
        return {column_index: inference.kind for column_index, inference in columns.items()}

    def _iter_chunks_checked(self) -> Iterator[Any]:
        try:
            yield from self._iter_chunks()
        except (OSError, pa.ArrowException) as error:
            raise make_read_error(self.name, error) from None

    def _compute_row_mask(
        self, numbered: tuple[int, Any], batch: pa.Table, rules: Sequence[RowRule], ledger: RowLedger
    ) -> Bools | None:
        """The mask of the rows that have values and match no rule, or None if all do."""
        has_values = None
        if all(column.null_count for column in batch.columns):
            has_values = np.asarray(reduce(pc.or_, (column.is_valid() for column in batch.columns)), bool)
        if has_values is not None and not has_values.all():
            # Blank lines and comments are not data, so they are not counted.
            ledger.skip_rows("no values", int((~has_values).sum()) - self._count_blank_rows(*numbered))
            rules = [RowRule("", lambda _: ~has_values), *rules]
        row_mask = apply_rules(batch, rules, ledger, partial(self._describe_chunk_row, numbered[0]))
        del ledger.skipped[""]
        return row_mask

    def _count_blank_rows(self, chunk_index: int, chunk: Any) -> int:
        return 0

    def _convert_batch(self, batch: pa.Table, selection: ColumnSelection) -> pa.Table:
        columns = batch.columns
        conversions = [
            (position, column_index, data_type)
            for position, (column_index, data_type) in enumerate(selection.values())
            if data_type and columns[position].type != data_type
        ]
        if not conversions:
            return batch
        mark = self.options.decimal or cells.detect_decimal_mark(
            columns[position]
            for position, _, data_type in conversions
            if columns[position].type == TEXT and data_type != DATE
        )
        for position, column_index, data_type in conversions:
            label = f"column {self.names[column_index] or column_index + 1}"
            if column_index in self.bounded and columns[position].type == TEXT:
                columns[position] = pc.utf8_ltrim(columns[position], "< ")
            if data_type == DATE:
                columns[position] = parse_dates(columns[position], self._date_formats[column_index])
            try:
                columns[position] = cells.convert_cells(columns[position], data_type, mark)
            except CellError as error:
                raise CellError(error.args[0], f"{label}: {error.args[1]}") from None
            except pa.ArrowException:
                raise CellError(0, f"{label}: {columns[position].type} cannot be read as {data_type}") from None
        return pa.table(columns, batch.column_names)


class ArrowTable(Table):
    """A table whose columns have types already: Parquet, a data frame, an R object."""

    def __init__(
        self, input_file: Input, options: Options, names: list[str], read: Callable[[], Iterable[Any]]
    ) -> None:
        super().__init__(input_file, options)
        self.names, self.preamble = [name.strip() for name in names], []
        self._read, self._starts = read, [0]
        top = [column[:3].to_pylist() for batch in islice(self._iter_chunks_checked(), 1) for column in batch.columns]
        self.first_rows = [["" if cell is None else str(cell) for cell in row] for row in zip(*top, strict=True)]

    def _iter_chunks(self) -> Iterator[Any]:
        self._starts = [0]
        for batch in self._read():
            self._starts.append(self._starts[-1] + len(batch))
            yield batch

    def _read_columns(self, chunk_index: int, chunk: Any, selection: ColumnSelection) -> list[pa.ChunkedArray]:
        columns = []
        for column_index, data_type in selection.values():
            column = pa.chunked_array([chunk.column(column_index)])
            if pa.types.is_dictionary(column.type):
                column = column.cast(column.type.value_type)
            if column.type in (TEXT, pa.large_string(), pa.string_view()):
                column = cells.trim_cells(column.cast(TEXT)) if data_type else column.cast(TEXT)
            elif pa.types.is_floating(column.type) and not (data_type and pa.types.is_floating(data_type)):
                column = pc.if_else(pc.is_nan(column), None, column)
            columns.append(column)
        return columns

    def _describe_chunk_row(self, chunk_index: int, row: int) -> str:
        return f"row {self._starts[chunk_index] + row + 1}"

    def infer_types(
        self, column_indices: Iterable[int], rules: Sequence[RowRule] = ()
    ) -> dict[int, pa.DataType | None]:
        return dict.fromkeys(column_indices)


@cache
def _get_pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(settings.get_thread_count(), "epiduck-ingest")


def map_in_parallel[T, R](function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """Yield `function(item)` in order, computing a few results ahead. `items` is consumed lazily."""
    return map_with_prefetch(
        lambda item: _get_pool().submit(function, item), items, min(2 * settings.get_thread_count(), 16)
    )
