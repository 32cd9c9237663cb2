"""Synchronising DuckDB's catalog with one commit."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import duckdb
import pyarrow as pa

from epiduck.common.messages import notify
from epiduck.common.quoting import quote_identifier, quote_literal
from epiduck.store import statements
from epiduck.store.catalog.builtins import BuiltinCatalog
from epiduck.store.catalog.definitions import is_built_in_view
from epiduck.store.catalog.mentions import expand_definitions, expand_user_definitions, find_mentioned_names
from epiduck.store.catalog.user_functions import UserFunctions
from epiduck.store.catalog.views import ROW_SCHEMA, build_ingested_views
from epiduck.store.format.integrity import find_damaged_files
from epiduck.store.format.manifest import MACRO, REPAIR_ADVICE, RESULT, USER_TABLE, VIEW, Entry, Manifest
from epiduck.store.write.saved_tables import build_saved_rows_query
from epiduck.udfs.core.sources import ASSAY_SCHEMA, StoredAssays
lazy from epiduck.store.catalog.dependencies import is_fresh, is_self_contained_macro


@dataclass(frozen=True)
class CatalogObject:
    """A table, view or macro in the catalog. A new `oid` means that it was created again."""

    schema: str
    name: str
    kind: str
    oid: int
    sql: str = ""


class CatalogSynchronizer:
    def __init__(self, db: duckdb.DuckDBPyConnection, root: Path, stored: StoredAssays) -> None:
        self.db, self.root = db, root
        self.locate: Callable[[str], Path] = (root / "data").joinpath
        self._views: dict[str, str] = {}
        self._manifest = Manifest()
        self.functions = UserFunctions()
        # The saved macros that are in DuckDB's catalog.
        self._macros: dict[str, str] = {}
        self._installs_macros_eagerly = False
        self._built_in: dict[str, str] = {}
        # The stored results being served, by lower-case name.
        self.fresh: set[str] = set()
        # Recorded at creation, since listing functions is slow.
        self.temporary_macros: set[str] = set()
        db.execute(f"CREATE SCHEMA {ROW_SCHEMA}; CREATE SCHEMA {ASSAY_SCHEMA}")
        self.catalog = BuiltinCatalog(db, stored, [f"memory.{ROW_SCHEMA}", f"memory.{ASSAY_SCHEMA}"])

    def synchronize(self, manifest: Manifest, results: bool = True) -> None:
        """Apply the differences from the previous commit. Without `results`, stored results are not served."""
        self._manifest, entries = manifest, list(manifest.entries.values())
        views = {name: f"AS {query}" for name, query in self._build_ingested_views().items()}
        views |= {
            _qualify_name(e.name): f"AS {build_saved_rows_query(self.locate, e)}"
            for e in entries
            if e.kind == USER_TABLE
        }
        views = {name: f"WITH (defer_binding) {text}" for name, text in views.items()}
        views |= {
            _qualify_name(entry.name): statements.add_defer_binding(entry.sql)
            for entry in entries
            if entry.kind == VIEW
        }
        views |= self._serve_results(manifest, results)
        removed = self._views.keys() - views.keys()
        script = [f"DROP VIEW IF EXISTS memory.{name}" for name in removed]
        script += [f"CREATE OR REPLACE VIEW {name} {text}" for name, text in views.items() - self._views.items()]
        for statement in script:
            try:
                self._execute_single_statement(statement)
            except duckdb.ParserException as error:
                notify(f"A saved view cannot be parsed: {str(error).splitlines()[0]}")
        self._views = views
        for name, _ in self._macros.items() - self._get_saved_macros().items():
            self._drop_macro(name)
        if self._installs_macros_eagerly:
            self.install_self_contained_macros()

    def set_functions(self, functions: UserFunctions) -> None:
        """Replace the users' functions in DuckDB's catalog."""
        for name, function in self.functions.items():
            if functions.get(name) is not function:
                self.catalog.remove_function(function.declaration)
        for name, function in functions.items():
            if self.functions.get(name) is not function:
                self.catalog.add_function(function.declaration)
        self.functions = functions

    def _execute_single_statement(self, text: str) -> None:
        """Run SQL that includes text from a manifest, which may be someone else's."""
        statement, *others = self.db.extract_statements(text)
        if others:
            raise duckdb.ParserException("a definition must be exactly one statement")
        self.db.execute(statement).fetchall()

    def _build_ingested_views(self) -> dict[str, str]:
        """Matching sample ids reads the sheets. If one is damaged, only the views that need it fail, when queried."""
        try:
            return build_ingested_views(self.root, self._manifest)
        except OSError, pa.ArrowException, KeyError, ValueError:
            entries = self._manifest.entries
            sheets = {key: entry for key, entry in entries.items() if entry.kind in ("samples", "subjects")}
            sheet_files = {name for entry in sheets.values() for name in entry.files}
            if not (problems := find_damaged_files(self.root, self._manifest, sheet_files)):
                raise
        others = replace(self._manifest, entries={key: entries[key] for key in entries.keys() - sheets.keys()})
        failing_query = f"FROM query(error({quote_literal(f'{problems[0]} {REPAIR_ADVICE}')}))"
        names = {"samples", "unmatched_samples", *(entry.name.lower() for entry in sheets.values())}
        return build_ingested_views(self.root, others) | {
            f"{ROW_SCHEMA}.{quote_identifier(name)}": failing_query for name in names
        }

    def _serve_results(self, manifest: Manifest, serve: bool) -> dict[str, str]:
        """A stored result replaces its view while no dependency has changed or is shadowed by a TEMP object."""
        results = [
            e for e in manifest.entries.values() if serve and e.kind == RESULT and is_fresh(e, manifest, self.functions)
        ]
        hidden = {*(self.list_temporary_relations() if results else ()), *self.temporary_macros}
        rows = {e.name: build_saved_rows_query(self.locate, e) for e in results if not hidden.intersection(e.reads)}
        self.fresh = {name.lower() for name in rows}
        built_in = {
            name: query for name, query in rows.items() if is_built_in_view(name) and not manifest.get_relation(name)
        }
        for name in self._built_in.keys() | built_in.keys():
            if self._built_in.get(name) != built_in.get(name):
                self.catalog.replace_view(name, built_in.get(name))
        self._built_in = built_in
        return {
            _qualify_name(name): f"WITH (defer_binding) AS {query}"
            for name, query in rows.items()
            if name not in built_in
        }

    def _get_saved_macros(self) -> dict[str, str]:
        return {entry.name: entry.sql for entry in self._manifest.entries.values() if entry.kind == MACRO}

    def _get_pending_macros(self) -> dict[str, str]:
        return {name: text for name, text in self._get_saved_macros().items() if name not in self._macros}

    def install_self_contained_macros(self) -> None:
        """Install, now and at each later commit, the saved macros that have no input outside the store."""
        self._installs_macros_eagerly = True
        self._create_macros(
            {
                name: sql
                for name, sql in self._get_pending_macros().items()
                if is_self_contained_macro(name.lower(), self._manifest, self.functions)
            }
        )

    def install_macros(self, text: str | None = None) -> None:
        """Install the saved macros that `text` can reach, by default all.

        DuckDB binds a macro as it is created, which opens any file that it reads. So none is installed until needed.
        """
        pending = self._get_pending_macros()
        if pending and text is not None:
            mentioned = find_mentioned_names(expand_definitions(text, self._manifest), map(str.lower, pending))
            pending = {name: sql for name, sql in pending.items() if name.lower() in mentioned}
        self._create_macros(pending)

    def _create_macros(self, pending: dict[str, str]) -> None:
        self._macros |= pending
        # A macro is bound as it is created, so one that calls another may need a retry.
        while pending:
            failures = {}
            for name, sql in pending.items():
                try:
                    self.catalog.install_named(expand_user_definitions(sql, self._manifest))
                    self._execute_single_statement(f"CREATE OR REPLACE MACRO {_qualify_name(name)} {sql}")
                except duckdb.Error as error:
                    failures[name] = error
            if len(failures) == len(pending):
                for name, failure in failures.items():
                    notify(f"The macro {name} is saved but cannot be bound: {str(failure).splitlines()[0]}")
                    del self._macros[name]
                return
            pending = {name: pending[name] for name in failures}

    def _drop_macro(self, name: str) -> None:
        self._macros.pop(name, None)
        try:
            self.db.execute(f"DROP MACRO IF EXISTS {_qualify_name(name)}")
        except duckdb.CatalogException:
            self.db.execute(f"DROP MACRO TABLE IF EXISTS {_qualify_name(name)}")

    def load_table(self, entry: Entry, rows: bool = True) -> None:
        """Replace the view of a saved table by a DuckDB table, so that a statement can write to it.

        Without `rows` the table is left empty.
        """
        name = _qualify_name(entry.name)
        if self._views.pop(name, None) is not None:
            self.db.execute(f"DROP VIEW {name}; {entry.sql}")
            if not rows:
                return
            [(column_names,)] = self.db.execute(
                "SELECT list(column_name) FROM duckdb_columns() "
                "WHERE database_name = 'memory' AND schema_name = 'main' AND table_name = ? AND NOT is_generated",
                [entry.name],
            ).fetchall()
            columns = ", ".join(map(quote_identifier, column_names))
            self.db.execute(
                f"INSERT INTO {name} ({columns}) SELECT {columns} FROM ({build_saved_rows_query(self.locate, entry)})"
            )

    def drop_objects(self, objects: list[CatalogObject]) -> None:
        """Drop the objects that statements created, changed or dropped, so that `synchronize` restores them."""
        for item in objects:
            name = f"{item.schema}.{quote_identifier(item.name)}"
            if item.kind == MACRO:
                self._drop_macro(item.name)
            else:
                self._views.pop(name, None)
        tables = {item.name for item in self.list_objects(macros=False) if item.kind == USER_TABLE}
        # The newest first, since a table can only refer to an older one.
        for item in sorted(objects, key=lambda item: -item.oid):
            if item.kind != MACRO:
                kind = "TABLE" if item.name in tables else "VIEW"
                self.db.execute(f"DROP {kind} IF EXISTS memory.{item.schema}.{quote_identifier(item.name)}")

    def list_objects(self, macros: bool) -> list[CatalogObject]:
        store_filter = "WHERE database_name = 'memory' AND NOT internal"
        query = f"""
            SELECT schema_name, table_name, '{USER_TABLE}', table_oid, sql || coalesce((
                SELECT string_agg(i.sql, ' ') FROM duckdb_indexes() i WHERE i.table_oid = t.table_oid
            ), '') FROM duckdb_tables() t {store_filter}
            UNION ALL SELECT schema_name, view_name, '{VIEW}', view_oid, '' FROM duckdb_views() {store_filter}"""
        if macros:
            query += f""" UNION SELECT schema_name, function_name, '{MACRO}', function_oid, ''
                FROM duckdb_functions() {store_filter}"""
        return [CatalogObject(*row) for row in self.db.execute(query).fetchall()]

    def get_temporary_views(self) -> dict[str, str]:
        """Return the CREATE statement of each TEMP view by its lower-case name."""
        query = "SELECT lower(view_name), sql FROM duckdb_views() WHERE temporary AND NOT internal"
        return dict(self.db.execute(query).fetchall())

    def list_temporary_relations(self) -> list[str]:
        query = """SELECT lower(table_name) FROM duckdb_tables() WHERE temporary
            UNION SELECT lower(view_name) FROM duckdb_views() WHERE temporary AND NOT internal"""
        return [name for (name,) in self.db.execute(query).fetchall()]


def _qualify_name(name: str) -> str:
    return f"main.{quote_identifier(name)}"
