"""The state that a DuckDB connection owns: the running statement's entries, and its cancellation token.

A UDF receives only SQL values. So each connection holds a key in a SQL variable, every macro passes that key to its
UDF, and Python objects travel between the UDFs of one statement as integer tokens.
"""

import itertools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import duckdb

from epiduck.common import parallel
from epiduck.common.quoting import quote_identifier, quote_literal
from epiduck.udfs.core.interrupts import watch_interrupts

# The SQL expressions that macros pass to UDFs. The query id is volatile, so only volatile UDFs take it.
CONNECTION_KEY = "getvariable('_epiduck_connection')"
QUERY_ID = "current_query_id()"

_keys = itertools.count()
_state_by_connection: WeakKeyDictionary[duckdb.DuckDBPyConnection, ConnectionState] = WeakKeyDictionary()
_state_by_key: WeakValueDictionary[int, ConnectionState] = WeakValueDictionary()
_active_state: ContextVar[ConnectionState] = ContextVar("connection_state")


class ConnectionState:
    """A connection runs one statement at a time, so a new query id means that the previous statement has ended."""

    def __init__(self, schemas: str) -> None:
        # What the connection and its cursors append to their search path.
        self.schemas = schemas
        self.cancellation = threading.Event()
        self._query_id: int | None = None
        self._entries: dict[int, Any] = {}
        self._lock = threading.Lock()

    @property
    def has_entries(self) -> bool:
        return bool(self._entries)

    def cancel_statement(self) -> None:
        """Stop the running functions at their next slice. Later calls get a new token."""
        cancellation, self.cancellation = self.cancellation, threading.Event()
        cancellation.set()

    def begin_statement(self, query_id: int) -> None:
        with self._lock:
            if query_id != self._query_id:
                self._query_id, self._entries = query_id, {}

    def end_statement(self) -> None:
        self._entries = {}

    def add_entry(self, value: Any) -> int:
        """Retain `value` until the statement ends, and return its token."""
        token = next(_keys)
        self._entries[token] = value
        return token

    def ensure_entry(self, token: int, create: Callable[[], Any]) -> Any:
        with self._lock:
            if token not in self._entries:
                self._entries[token] = create()
            return self._entries[token]

    def get_entry(self, token: int) -> Any:
        return self._entries[token]

    def pop_entry(self, token: int) -> Any:
        return self._entries.pop(token)


class _Connection(duckdb.DuckDBPyConnection):
    """A DuckDB cursor inherits neither the search path nor variables, and DuckDB cannot interrupt a running UDF."""

    __slots__ = ()

    def cursor(self) -> duckdb.DuckDBPyConnection:
        cursor = super().cursor()
        attach_state(cursor, get_state(self).schemas)
        return cursor

    duplicate = cursor

    def interrupt(self) -> None:
        super().interrupt()
        get_state(self).cancel_statement()

    def close(self) -> None:
        super().close()
        get_state(self).end_statement()

    def __exit__(self, *_: object) -> None:
        self.close()


def attach_state(connection: duckdb.DuckDBPyConnection, schemas: str) -> None:
    """Give a connection its state, and append the comma-separated `schemas` to its search path."""
    key = next(_keys)
    [(search_path, database, schema)] = connection.execute(
        "SELECT current_setting('search_path'), current_database(), current_schema()"
    ).fetchall()
    search_path = search_path or f"{quote_identifier(database)}.{quote_identifier(schema)}"
    if not search_path.endswith(schemas):
        search_path += f",{schemas}"
    connection.execute(
        f"SET search_path = {quote_literal(search_path)}; SET VARIABLE _epiduck_connection = {key}"
    ).fetchall()
    _state_by_connection[connection] = _state_by_key[key] = ConnectionState(schemas)
    # A connection cannot be constructed as a subclass, so this one object changes its class.
    connection.__class__ = _Connection
    watch_interrupts(_cancel_all_statements)


def get_state(connection: duckdb.DuckDBPyConnection) -> ConnectionState:
    return _state_by_connection[connection]


def prepare_connection(connection: duckdb.DuckDBPyConnection) -> None:
    """Before a statement, which may call no function: free the previous one's entries, and watch for Ctrl-C."""
    if (state := get_state(connection)).has_entries:
        # DuckDB refuses a query while the previous result is still being read, and then its entries are in use.
        with suppress(duckdb.Error):
            connection.execute("SELECT 1").fetchall()
            state.end_statement()
    # An event loop, such as the REPL's prompt, removes the watch when it closes.
    watch_interrupts(_cancel_all_statements)


def get_active_state() -> ConnectionState:
    """The state of the connection whose statement called the running UDF."""
    return _active_state.get()


@contextmanager
def activate_state(key: int, query_id: int | None = None) -> Iterator[None]:
    """Run a UDF's body for the connection with this `key`."""
    state = _state_by_key[key]
    if query_id is not None:
        state.begin_statement(query_id)
    with _active_state.set(state), parallel.cancellation.set(state.cancellation):
        yield


def _cancel_all_statements() -> None:
    for reference in _state_by_key.valuerefs():
        if state := reference():
            state.cancel_statement()
