"""Saving a relation as a Parquet file that restores exactly the same types and values."""

import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import duckdb

from epiduck.common.quoting import quote_identifier
from epiduck.store.engine import copy_to_parquet, read_parquet
from epiduck.store.format.manifest import Entry, Part
from epiduck.store.format.transactions import Transaction

# Parquet would round or convert these types, so they are stored as text.
_TYPES_STORED_AS_TEXT = re.compile(r"\b(U?HUGEINT|INTERVAL|BIT|BIGNUM|TIME WITH TIME ZONE|TIME_NS)\b")


def save_rows(transaction: Transaction, db: duckdb.DuckDBPyConnection, entry: Entry, relation: str) -> Entry:
    types = {name: sql_type for name, sql_type, *_ in db.execute(f"DESCRIBE {relation}").fetchall()}
    columns = (
        f"{quote_identifier(name)}::{_TYPES_STORED_AS_TEXT.sub('VARCHAR', sql_type)} AS {quote_identifier(name)}"
        for name, sql_type in types.items()
    )
    path = transaction.allocate_file()
    row_count = copy_to_parquet(db, f"SELECT {', '.join(columns)} FROM {relation}", path)
    return replace(entry, parts=[Part(path.name, row_count, columns=list(types))], types=types)


def build_saved_rows_query(locate: Callable[[str], Path], entry: Entry) -> str:
    columns = ", ".join(
        f"{quote_identifier(name)}::{sql_type} AS {quote_identifier(name)}" for name, sql_type in entry.types.items()
    )
    return f"SELECT {columns} FROM {read_parquet([locate(entry.parts[0].file)])}"
