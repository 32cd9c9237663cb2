"""Starting DuckDB, and reading Parquet with it."""

import tempfile
import uuid
from collections.abc import Iterable
from pathlib import Path

import duckdb

from epiduck.common import settings
from epiduck.common.quoting import quote_literal


def open_duckdb(spill: Path | None = None) -> duckdb.DuckDBPyConnection:
    """An in-memory database within the process's allocation, with automatic installation of extensions disabled."""
    config: dict[str, str | bool | int | float | list[str]] = {
        "threads": settings.get_thread_count(),
        "temp_directory": str(spill or Path(tempfile.gettempdir()) / f"epiduck-{uuid.uuid4().hex}"),
        "autoinstall_known_extensions": False,
    }
    if memory := settings.get_memory_limit():
        config["memory_limit"] = f"{memory}B"
    connection = duckdb.connect(config=config)
    connection.execute("SET enable_progress_bar = false")
    return connection


def read_parquet(paths: Iterable[Path]) -> str:
    """A scan of files. A parent directory named `a=b` must not become a column."""
    return (
        f"read_parquet({quote_literal([str(path) for path in paths])}, union_by_name = true, hive_partitioning = false)"
    )


def copy_to_parquet(connection: duckdb.DuckDBPyConnection, query: str, path: Path) -> int:
    """Write a query's rows, and return the row count."""
    options = "FORMAT parquet, COMPRESSION zstd, COMPRESSION_LEVEL 1"
    [(rows,)] = connection.execute(f"COPY ({query}) TO {quote_literal(str(path))} ({options})").fetchall()
    return int(rows)
