"""The `history` view on a connection that has none of the store's other views and macros."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import duckdb

from epiduck.common.messages import notify
from epiduck.common.quoting import quote_identifier
from epiduck.store.catalog.views import ROW_SCHEMA, build_ingested_views
from epiduck.store.engine import open_duckdb
from epiduck.store.format.integrity import validate_layout
from epiduck.store.format.manifest import DamagedStoreError, Manifest, list_commits, read_latest_manifest


@contextmanager
def open_history(root: Path) -> Iterator[duckdb.DuckDBPyConnection | None]:
    """Yield a connection with the view `history` of the readable commits, or None if the store has no commit."""
    validate_layout(root)
    try:
        read_latest_manifest(root)
    except DamagedStoreError as error:
        notify(str(error))
    if not (commits := list_commits(root)):
        yield None
        return
    query = build_ingested_views(root, Manifest(commit=commits[-1]))[f"{ROW_SCHEMA}.{quote_identifier('history')}"]
    with open_duckdb() as connection:
        connection.execute(f"CREATE VIEW history AS {query}")
        yield connection
