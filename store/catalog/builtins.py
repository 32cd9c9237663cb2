"""The built-in functions and views on a DuckDB connection."""

import re
from collections.abc import Sequence

import duckdb

from epiduck.genomics.assays import ASSAYS
from epiduck.store.catalog.definitions import get_definition, is_built_in_view, list_built_in_names
from epiduck.store.format.schemas import (
    DEFAULT_TABLES,
    REJECTED_ROWS,
    REJECTED_ROWS_COLUMNS,
    TABLE_SAMPLES,
    build_empty_query,
)
from epiduck.udfs.core.connections import attach_state
from epiduck.udfs.core.declare import Function, create_udf, load_functions
from epiduck.udfs.core.parameters import OMITTED_RELATION, retain_relation
from epiduck.udfs.core.sources import StoredAssays, build_source_macro, collect_rows

# An attached in-memory catalog, so that nothing is written to a user's own database.
CATALOG = "_epiduck"
_SCHEMAS = (f"{CATALOG}.main", f"{CATALOG}.empty")
# The relations that exist, with no rows, until the store has them.
EMPTY_RELATIONS = {
    **DEFAULT_TABLES,
    "table_samples": TABLE_SAMPLES,
    REJECTED_ROWS: REJECTED_ROWS_COLUMNS,
    "cell_reference": {"probe_id": "VARCHAR"},
    OMITTED_RELATION: {"sample_id": "VARCHAR", OMITTED_RELATION: "INTEGER"},
}


def register_builtins(connection: duckdb.DuckDBPyConnection) -> None:
    if connection.execute(f"FROM duckdb_databases() WHERE database_name = '{CATALOG}'").fetchall():
        attach_state(connection, ",".join(_SCHEMAS))
    else:
        BuiltinCatalog(connection).install_all()


class BuiltinCatalog:
    """Users' own names come first on the search path, then the built-ins, then empty default tables.

    Built-ins can be installed as statements name them, so that a short command does not pay for them all.
    """

    def __init__(
        self, connection: duckdb.DuckDBPyConnection, stored: StoredAssays | None = None, schemas: Sequence[str] = ()
    ) -> None:
        self.connection, self._stored = connection, stored
        self._installed: set[str] = set()
        self._has_arguments = False
        connection.execute(
            f"ATTACH ':memory:' AS {CATALOG} (READ_WRITE); CREATE SCHEMA {CATALOG}.empty;"
            + ";".join(
                f"CREATE VIEW {CATALOG}.empty.{name} AS {build_empty_query(columns)}"
                for name, columns in EMPTY_RELATIONS.items()
            )
        )
        attach_state(connection, ",".join([*schemas, *_SCHEMAS]))

    @property
    def is_complete(self) -> bool:
        return self._installed >= list_built_in_names()

    def install_all(self) -> None:
        for name in sorted(list_built_in_names()):
            self._install_builtin(name)

    def install_named(self, text: str) -> None:
        """Install the functions that the text calls, the views that it mentions, and all that those need."""
        for name, call in re.findall(r"(\w+)[\s\"]*(\(?)", text.lower()):
            if name in list_built_in_names() and (call or is_built_in_view(name)):
                self._install_builtin(name)

    def add_function(self, function: Function) -> None:
        """Install a user's function beside the built-ins."""
        self._install_arguments()
        function.register_udf(self.connection, self._stored)
        self.install_named(sql := function.build_macro())
        self.connection.execute(f"CREATE OR REPLACE MACRO {CATALOG}.main.{sql}")

    def remove_function(self, function: Function) -> None:
        kind = "MACRO TABLE" if function.kind == "table function" else "MACRO"
        self.connection.execute(f'DROP {kind} IF EXISTS {CATALOG}.main."{function.name}"').fetchall()
        self.connection.remove_function(f"_udf_{function.name}")

    def replace_view(self, name: str, query: str | None) -> None:
        """Serve a built-in view from another query, or with None as it is defined."""
        self._installed.discard(name)
        if query is None:
            return self._install_builtin(name)
        self._installed.add(name)
        self._create_view(name, f"AS {query}")

    def _install_builtin(self, name: str) -> None:
        if name in self._installed:
            return
        self._installed.add(name)
        try:
            self._create_builtin(name)
        except BaseException:
            self._installed.discard(name)
            raise

    def _create_builtin(self, name: str) -> None:
        sql = get_definition(name).sql
        if is_built_in_view(name):
            self._create_view(name, sql.removeprefix(name))
            return self.install_named(sql)
        if name in load_functions():
            self._install_arguments()
            load_functions()[name].register_udf(self.connection, self._stored)
        # DuckDB binds a macro as it is created, so whatever it calls comes first.
        self.install_named(sql)
        self.connection.execute(f"CREATE OR REPLACE MACRO {CATALOG}.main.{sql}")

    def _create_view(self, name: str, text: str) -> None:
        self.connection.execute(f"CREATE OR REPLACE VIEW {CATALOG}.main.{name} WITH (defer_binding) {text}")

    def _install_arguments(self) -> None:
        if not self._has_arguments:
            self._has_arguments = True
            create_udf(self.connection, "_keep", retain_relation, "BIGINT", volatile=True)
            create_udf(self.connection, "_collect", collect_rows, "UBIGINT", volatile=True)
            self.connection.execute(
                ";".join(f"CREATE MACRO {CATALOG}.main.{build_source_macro(a)}" for a in [*ASSAYS.values(), None])
            )
