"""An embedded analytical store for cancer genomics and epigenomics."""

lazy from collections.abc import Iterable
lazy from pathlib import Path

lazy import duckdb

from epiduck.version import VERSION as __version__
lazy from epiduck.api import Store
lazy from epiduck.store.catalog.builtins import register_builtins
lazy from epiduck.store.catalog.user_functions import UserFunctions
lazy from epiduck.udfs.user.decorators import (
    aggregate_function,
    feature_function,
    sample_function,
    scalar_function,
    table_function,
)
lazy from epiduck.udfs.user.loading import FunctionSource

__all__ = [
    "Store",
    "__version__",
    "aggregate_function",
    "connect",
    "feature_function",
    "register",
    "sample_function",
    "scalar_function",
    "table_function",
]


def connect(
    path: str | Path, *, commit: int | None = None, create: bool = True, functions: Iterable[FunctionSource] = ()
) -> Store:
    """Open a store, creating it if there is none. An earlier `commit` opens for reading only.

    `functions` lists your own decorated functions, or the Python files or modules that declare them.
    """
    sources = [functions] if isinstance(functions, str) else functions
    store = Store(path, commit=commit, create=create, functions=UserFunctions.load(sources))
    # A relation's own methods can name any function, so all are installed now.
    store.install_all()
    return store


def register(connection: duckdb.DuckDBPyConnection) -> duckdb.DuckDBPyConnection:
    """Add epiduck's functions and views to a DuckDB connection, without writing to its database."""
    register_builtins(connection)
    return connection
