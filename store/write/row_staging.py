"""Staging the inputs of a row table as Parquet files, which can often be committed without a rewrite."""

from bisect import bisect_right
from collections.abc import Iterable, Mapping
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from epiduck.common.messages import EpiduckError
from epiduck.store.format.manifest import Origin
from epiduck.store.format.schemas import COLUMN_TYPES, RowKind
from epiduck.store.format.transactions import Transaction
from epiduck.store.write.sources import LongSource

GROUP_ROWS, GROUP_BYTES = 2**17, 2**26


class StagedRows:
    """A file with the rows of consecutive inputs that share a schema. The kind's standard columns come first."""

    def __init__(self, path: Path, columns: Mapping[str, str], input_schema: pa.Schema) -> None:
        self.path, self.input_schema, self.rows = path, input_schema, 0
        standard_types = {name: COLUMN_TYPES[kind] for name, kind in columns.items()}
        input_names = {name.lower(): name for name in input_schema.names}
        fields = {input_names.get(name, name): kind for name, kind in standard_types.items()}
        self.schema = pa.schema(fields | dict(zip(input_schema.names, input_schema.types, strict=True)))
        # Whether the schema equals the one that DuckDB would write, so that the file needs no rewrite.
        self.is_final = list(self.schema)[: len(standard_types)] == list(pa.schema(standard_types)) and all(
            kind in (*COLUMN_TYPES.values(), pa.date32()) for kind in self.schema.types
        )
        self._inputs: list[tuple[int, LongSource]] = []
        self._buffer: list[pa.Table] = []
        # A small limit abandons dictionary encoding early for columns with unique values, such as positions.
        self._writer = pq.ParquetWriter(path, self.schema, compression="zstd", dictionary_pagesize_limit=2**16)

    def add_batch(self, source: LongSource, batch: pa.Table) -> None:
        if not self._inputs or self._inputs[-1][1] is not source:
            self._inputs.append((self.rows, source))
        column_by_name = dict(zip(batch.column_names, batch.columns, strict=True))
        columns = [
            column_by_name[field.name] if field.name in column_by_name else pa.nulls(len(batch), field.type)
            for field in self.schema
        ]
        self._buffer.append(pa.table(columns, schema=self.schema))
        self.rows += len(batch)
        if sum(map(len, self._buffer)) >= GROUP_ROWS or self._buffer[-1].nbytes * len(self._buffer) >= GROUP_BYTES:
            self._flush_buffer()

    def _flush_buffer(self) -> None:
        if self._buffer:
            rows, self._buffer = pa.concat_tables(self._buffer), []
            self._writer.write_table(rows, len(rows) // max(len(rows) // GROUP_ROWS, 1) + 1)

    def close(self) -> None:
        self._flush_buffer()
        self._writer.close()

    def describe_row(self, row: int) -> str:
        first_row, source = self._inputs[bisect_right(self._inputs, row, key=lambda item: item[0]) - 1]
        return f"{source.name}, {source.describe_row(row - first_row)}"


def stage_rows(
    transaction: Transaction, kind: RowKind, sources: Iterable[LongSource]
) -> tuple[list[StagedRows], list[Origin]]:
    """Return the staged files, and an origin with the samples of each source."""
    staged: list[StagedRows] = []
    source_samples: list[tuple[LongSource, set[str]]] = []
    for source in sources:
        samples, row_count = set[str](), None
        for batch in source.batches:
            # Sheets may describe the same samples, so each gets a separate file that identifies it.
            if row_count is None and (not staged or kind.merges or staged[-1].input_schema != batch.schema):
                if staged:
                    staged[-1].close()
                staged.append(StagedRows(transaction.allocate_file(), kind.columns, batch.schema))
            staged[-1].add_batch(source, batch)
            row_count = (row_count or 0) + len(batch)
            for name in (name for name in batch.column_names if name.lower() == "sample_id"):
                samples.update(pc.unique(batch[name].cast(pa.string())).drop_null().to_pylist())
        if row_count is None or not (row_count or source.samples):
            raise EpiduckError(f"{source.name} has no rows of data.")
        source_samples.append((source, samples))
    staged[-1].close()
    return staged, [
        Origin(source.name, source.sha256, samples=sorted({*row_samples, *source.samples}))
        for source, row_samples in source_samples
    ]
