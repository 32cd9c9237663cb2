"""Running a statement at the prompt: a preview of its rows, its row count, and the last-result view `_`."""

import re
import time
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import Any

import duckdb
import pyarrow as pa

from epiduck.api import Store
from epiduck.common.messages import EpiduckError
from epiduck.console.terminal import print_message
from epiduck.store.catalog.contents import get_row_count
from epiduck.store.catalog.mentions import find_mentioned_names
from epiduck.store.statements import extract_definition, mask_literals, unquote_name

# A result up to this size is cached as `_`, so that reusing it does not rerun the query.
MAX_CACHED_BYTES = 2**28
# How long to continue reading after the first batch, in order to count the rows.
COUNTING_SECONDS = 0.5
_WHOLE_TABLE = re.compile(r'\s*(?:SELECT\s+\*\s+)?FROM\s+(\w+|"(?:[^"]|"")+")\s*;?\s*', re.I)


@dataclass(frozen=True)
class ResultPreview:
    columns: list[str]
    rows: list[tuple[Any, ...]]
    count: int
    # False if there may be more rows than `count`.
    is_count_exact: bool


class ResultCache:
    def __init__(self, store: Store) -> None:
        self.store = store
        self._number = 0

    def run_statement(self, statement: str, max_rows: int) -> ResultPreview | None:
        if extract_definition(statement) and re.search(r"\b(?:FROM|JOIN)\s+_\b", mask_literals(statement), re.I):
            raise EpiduckError("A saved view cannot read _, which changes with each result. Use CREATE TABLE.")
        relation: duckdb.DuckDBPyRelation | None = self.store.sql(statement)
        if relation is not None and self.store.returned_status:
            # `_` remains the result of the last query.
            for (count,) in relation.fetchall():
                print_message(f"{count:,} row{'s' * (count != 1)} written")
            return None
        if relation is None:
            return None
        known_count = self._get_manifest_row_count(statement)
        with ThreadPoolExecutor(1) as executor:
            # Arrow's reader does not check for Ctrl-C, so it runs on a worker while this thread handles the signal.
            future = executor.submit(_read_first_rows, relation, max_rows, known_count)
            try:
                table, count, is_exhausted = future.result()
            finally:
                while not wait([future], timeout=0.05).done:
                    self.store.connection.interrupt()
        # A result may have duplicate column names, but a queryable table may not.
        rows = self.store.connection.from_arrow(
            table[:max_rows].rename_columns(list(map(str, range(table.num_columns))))
        )
        preview = ResultPreview(
            relation.columns,
            rows.fetchall(),
            count if known_count is None else known_count,
            is_exhausted or known_count is not None,
        )
        self._save_last_result(table if is_exhausted and len(table) == count else relation, statement)
        return preview

    def _get_manifest_row_count(self, statement: str) -> int | None:
        match = _WHOLE_TABLE.fullmatch(mask_literals(statement))
        name = unquote_name(match[1]) if match else ""
        entry = self.store.manifest.get_relation(name)
        return (
            get_row_count(entry)
            if entry and name.lower() not in self.store.synchronizer.list_temporary_relations()
            else None
        )

    def _save_last_result(self, result: pa.Table | duckdb.DuckDBPyRelation, statement: str) -> None:
        """Define `_` as the cached rows if `result` is a table, and otherwise as a view of the query."""
        db, previous_name = self.store.connection, f"_result_{self._number}"
        self._number += 1
        name = f"_result_{self._number}"
        if isinstance(result, pa.Table):
            db.register(name, result)
            db.execute(f"DROP VIEW IF EXISTS temp.{previous_name}")
        elif find_mentioned_names(statement, ["_"]):
            db.execute(f"CREATE TEMP VIEW {name} AS WITH _ AS (FROM {previous_name}) FROM ({result.sql_query()}\n)")
        else:
            db.execute(f"CREATE TEMP VIEW {name} AS {result.sql_query()}")
        db.execute(f"CREATE OR REPLACE TEMP VIEW _ AS FROM {name}")


def _read_first_rows(
    relation: duckdb.DuckDBPyRelation, max_rows: int, known_count: int | None
) -> tuple[pa.Table, int, bool]:
    """Return the first rows, the number of rows read, and whether the result was exhausted."""
    batches: list[pa.RecordBatch] = []
    count, size, deadline, is_exhausted = 0, 0, None, True
    with relation.to_arrow_reader(2**15) as reader:
        for batch in reader:
            deadline = deadline or time.monotonic() + COUNTING_SECONDS * (known_count is None)
            if size < MAX_CACHED_BYTES or count < max_rows:
                batches.append(batch)
            count, size = count + len(batch), size + batch.nbytes
            if count > max_rows and count != known_count and time.monotonic() > deadline:
                is_exhausted = False
                break
        return pa.Table.from_batches(batches, reader.schema), count, is_exhausted
