"""Running SQL on a store: each statement sees the newest commit, and what it creates is committed."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import duckdb

from epiduck.common.messages import EpiduckError
from epiduck.common.quoting import quote_identifier
from epiduck.genomics.assays import Assay
from epiduck.genomics.matrix import Matrix
from epiduck.store import statements
from epiduck.store.catalog.builtins import CATALOG
from epiduck.store.catalog.definitions import is_built_in_view
from epiduck.store.catalog.mentions import expand_user_definitions, find_mentioned_names
from epiduck.store.catalog.synchronizer import CatalogObject, CatalogSynchronizer
from epiduck.store.catalog.user_functions import UserFunctions
from epiduck.store.engine import open_duckdb
from epiduck.store.errors import get_function_hint
from epiduck.store.format.integrity import validate_layout, verify_files
from epiduck.store.format.locks import Lease
from epiduck.store.format.manifest import (
    RESULT,
    USER_TABLE,
    VIEW,
    Entry,
    Manifest,
    make_entry_key,
    read_latest_manifest,
    read_manifest,
)
from epiduck.store.format.matrices import open_stored_matrix
from epiduck.store.format.schemas import DEFAULT_TABLES, STORE_VIEWS
from epiduck.store.format.transactions import Transaction, begin_transaction, create_store
from epiduck.store.write.saved_tables import save_rows
from epiduck.udfs.core.connections import prepare_connection
from epiduck.udfs.user.loading import FunctionSource
lazy from epiduck.store.catalog.dependencies import find_dependencies

_READS = (duckdb.StatementType.SELECT, duckdb.StatementType.EXPLAIN, duckdb.StatementType.MULTI)
# Without the private views of the built-ins, and those in which the REPL keeps its results.
_SHOW_TABLES = f"""FROM (SHOW TABLES) WHERE NOT regexp_matches(name, '^_result_\\d+$') AND name NOT IN (
    SELECT view_name FROM duckdb_views() WHERE database_name = '{CATALOG}' AND starts_with(view_name, '_'))"""


def _can_have_index(entry: Entry, index: str) -> bool:
    return entry.kind == USER_TABLE and bool(find_mentioned_names(entry.sql, [index]))


class Session:
    """A connection to a store, for one thread at a time."""

    def __init__(
        self,
        path: str | Path,
        *,
        commit: int | None = None,
        create: bool = True,
        functions: UserFunctions | None = None,
    ) -> None:
        self.root = Path(path).expanduser().absolute()
        if create and commit is None:
            create_store(self.root)
        else:
            validate_layout(Path(path).expanduser())
        self.pinned = commit is not None
        # Recorded with each commit that SQL makes.
        self.options: dict[str, Any] = {}
        self._lease: Lease | None = None
        self.manifest = read_latest_manifest(self.root) if commit is None else read_manifest(self.root, commit)
        self._acquire_lease(self.manifest)
        if self.manifest.vacuumed:
            raise EpiduckError(f"Commit {commit} has been vacuumed away. Only its history is left.")
        self.connection = open_duckdb()
        self.synchronizer = CatalogSynchronizer(self.connection, self.root, self.open_matrix)
        self.catalog = self.synchronizer.catalog
        self.synchronizer.set_functions(UserFunctions.load() if functions is None else functions)
        self.synchronizer.synchronize(self.manifest)
        # While statements are unsaved: the catalog before them, and the text of the views and macros they made.
        self._before: list[CatalogObject] | None = None
        self._texts: dict[int, str] = {}
        self._called_functions: set[str] = set()
        self._prepared: dict[str, set[str]] = {}
        self._macros = self._in_transaction = False
        # Whether the last statement returned only a status or a count of changed rows.
        self.returned_status = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        # An exception that is already propagating explains why the transaction did not reach its COMMIT.
        self._in_transaction &= error_type is None
        self.close()

    def close(self) -> None:
        """Close the connection. An open transaction is rolled back, which is an error."""
        was_in_transaction, self._in_transaction = self._in_transaction, False
        self.connection.close()
        self._release_lease()
        if was_in_transaction:
            raise EpiduckError("A transaction was left open, so nothing since its BEGIN was saved. End it with COMMIT.")

    def __del__(self) -> None:
        self._release_lease()

    def _release_lease(self) -> None:
        if lease := getattr(self, "_lease", None):
            self._lease = None
            with suppress(OSError):
                lease.release()

    def _acquire_lease(self, manifest: Manifest) -> None:
        while True:
            self._release_lease()
            # A read-only store cannot take a lease; vacuum's grace period covers its readers.
            with suppress(OSError):
                self._lease = Lease(self.root, manifest.commit)
            # Vacuum never deletes the newest commit, so one that is still the newest with its lease held is safe.
            self.manifest = (
                read_manifest(self.root, manifest.commit) if self.pinned else read_latest_manifest(self.root, manifest)
            )
            if (self.manifest.commit, self.manifest.time) == (manifest.commit, manifest.time):
                return
            manifest = self.manifest

    @property
    def functions(self) -> UserFunctions:
        """The loaded users' functions, by name."""
        return self.synchronizer.functions

    @property
    def _can_results_expire(self) -> bool:
        """Whether a stored result can become stale without a commit, because a notebook's function has changed."""
        return self.functions.can_change and any(entry.kind == RESULT for entry in self.manifest.entries.values())

    def load_functions(self, *sources: FunctionSource) -> list[str]:
        """Load decorated functions, or those of Python files or modules, and return their names.

        Loading one again replaces it.
        """
        if self._in_transaction:
            raise EpiduckError("Functions cannot be loaded in a transaction. End it with COMMIT or ROLLBACK.")
        previous = self.functions
        self.synchronizer.set_functions(previous.extend(sources))
        self.synchronizer.synchronize(self.manifest)
        return [name for name, function in self.functions.items() if previous.get(name) is not function]

    def refresh(self) -> bool:
        """Move to the newest commit, and return whether it changed."""
        if self.pinned or self._in_transaction:
            return False
        newest = read_latest_manifest(self.root, self.manifest)
        if newest is self.manifest:
            return False
        validate_layout(self.root)
        self._acquire_lease(newest)
        self.synchronizer.synchronize(self.manifest)
        return True

    def open_matrix(self, name: str, assay: Assay) -> Matrix:
        """A stored assay, by its table's name."""
        entry = self.manifest.get_relation(name)
        assert entry
        if entry.kind != assay.name:
            raise EpiduckError(f"{name} holds {entry.kind}, but this function needs {assay.name}.")
        return open_stored_matrix(entry, self.synchronizer.locate)

    def sql(self, text: str, params: Any = None) -> duckdb.DuckDBPyRelation:
        """Run statements, and return the last one's result as a relation: None if it has none, as in DuckDB."""
        result = None
        parsed = self.connection.extract_statements(text)
        for number, statement in enumerate(parsed, 1):
            if result is not None:
                result.materialize()
            result = self._run_statement(statement, params if number == len(parsed) else None)
        return result  # type: ignore[return-value]

    def read_query(self, query: str) -> duckdb.DuckDBPyRelation:
        """Run a read-only query on the current commit."""
        self.install_builtins(query)
        return self.connection.sql(query)

    def install_builtins(self, text: str) -> None:
        """Install the built-ins and saved macros that a statement can reach.

        One that builds SQL or asks about the catalog can reach any of them.
        """
        text = expand_user_definitions(text, self.manifest)
        if re.search(r"\b(?:query\w*\s*\(|duckdb_|information_schema|show\s)|\|\|\s*'", text, re.I):
            self.install_all()
        self.catalog.install_named(text)
        if not self._in_transaction:
            self.synchronizer.install_macros(text)

    def install_all(self) -> None:
        """Install every built-in, and every saved macro that has no input outside the store."""
        self.catalog.install_all()
        if not self._in_transaction:
            self.synchronizer.install_self_contained_macros()

    def verify_inputs(self, text: str) -> None:
        """Raise if a file that the statement `text` reads is damaged."""
        if self.manifest.files:
            temporary_views = self.synchronizer.get_temporary_views()
            while mentioned := find_mentioned_names(text, temporary_views):
                text = "\n;".join([*map(temporary_views.pop, mentioned), text])
            dependencies = find_dependencies(text, self.manifest, self.functions, self.synchronizer.fresh)
            entries = dependencies.list_entries(self.manifest)
            used_entries = (e for e in entries if e.kind != RESULT or e.name.lower() in self.synchronizer.fresh)
            verify_files(self.root, self.manifest, (name for entry in used_entries for name in entry.files))

    def to_query(self, name_or_query: str) -> str:
        self.refresh()
        if self.manifest.get_relation(name_or_query) or re.fullmatch(r"\w+", name_or_query):
            return f"FROM {quote_identifier(name_or_query)}"
        return (
            f"FROM {name_or_query}"
            if re.match(r"(?!(?:FROM|SELECT|VALUES)\b)\w+[(.]", name_or_query, re.I)
            else name_or_query
        )

    def select_rows(self, name_or_query: str) -> duckdb.DuckDBPyRelation:
        """The rows of a table, view, table function call or query."""
        relation: duckdb.DuckDBPyRelation | None = self.sql(self.to_query(name_or_query))
        if relation is None:
            raise EpiduckError("That statement gives no rows. Name a table or view, or give a query.")
        return relation

    def _run_statement(self, statement: duckdb.Statement, params: Any) -> duckdb.DuckDBPyRelation | None:
        text = statements.strip_terminator(statement.query)
        prepare_connection(self.connection)
        if not self.refresh() and not self._in_transaction and self._can_results_expire:
            self.synchronizer.synchronize(self.manifest)
        self.install_builtins(text)
        if statements.is_show_tables(text):
            text = _SHOW_TABLES
        targets = self._find_targets(text)
        self.returned_status = False
        if statement.type in _READS and not targets:
            return self._bind_statement(text, params)
        if keyword := statements.get_unsupported_keyword(text):
            raise EpiduckError(
                f"A store cannot keep {keyword}: it saves tables, views and macros. TEMP objects are allowed."
            )
        word = statements.get_first_keyword(text)
        if word in ("BEGIN", "START") and not self._in_transaction:
            # A DuckDB transaction can write to one database only, and the built-ins are in another.
            self.catalog.install_all()
            self.synchronizer.install_macros()
            # A stored result could not follow changes that are not yet committed.
            self.synchronizer.synchronize(self.manifest, results=False)
        if word == "DROP" and any(map(self._is_built_in, targets)):
            if re.search(r"\bIF\s+EXISTS\b", statements.mask_literals(text), re.I):
                return None
            raise EpiduckError(f"{min(targets)} is built in and cannot be dropped. CREATE OR REPLACE can shadow it.")
        if index := statements.get_dropped_index(text):
            targets |= {e.name.lower() for e in self.manifest.entries.values() if _can_have_index(e, index)}
        if statements.copies_rows(text):
            self.verify_inputs(text)
        self._called_functions |= find_mentioned_names(expand_user_definitions(text, self.manifest), self.functions)
        failed = True
        try:
            self._open_targets(text, targets)
            if word in ("COMMIT", "END") and self._in_transaction:
                self._check_transaction()
            result = self._bind_statement(text, params)
            rows = None if result is None else result.materialize()
            self._record_definition(text)
            self.returned_status = rows is not None and rows.columns in (["Count"], ["Success"])
            failed = False
        finally:
            if statement.type == duckdb.StatementType.TRANSACTION:
                self._in_transaction = word in ("BEGIN", "START") and (self._in_transaction or not failed)
            if not self._in_transaction:
                self._commit_catalog_changes(save=not failed and word not in ("ROLLBACK", "ABORT"))
        return rows

    def _bind_statement(self, text: str, params: Any) -> duckdb.DuckDBPyRelation | None:
        try:
            return self.connection.sql(text, params=params)
        except duckdb.CatalogException as error:
            if self.catalog.is_complete:
                if hint := get_function_hint(str(error)):
                    raise duckdb.CatalogException(f"{error}\n{hint}") from None
                raise
        # The statement may build a function's name from text, and DuckDB's "Did you mean" should suggest built-ins.
        self.catalog.install_all()
        return self._bind_statement(text, params)

    def _check_transaction(self) -> None:
        """DuckDB silently turns the COMMIT of an aborted transaction into a ROLLBACK."""
        try:
            self.connection.execute("SELECT 1").fetchall()
        except duckdb.TransactionException:
            self.connection.rollback()
            raise EpiduckError(
                "COMMIT failed: an earlier statement of the transaction failed, so nothing since its BEGIN was saved."
            ) from None

    def _find_targets(self, text: str) -> set[str]:
        """A prepared statement writes when it is executed."""
        targets = statements.find_write_targets(text)
        if name := statements.get_prepared_name(text):
            if statements.get_first_keyword(text) == "PREPARE":
                self._prepared[name] = targets
            targets = targets | self._prepared.get(name, set())
        return targets

    def _is_built_in(self, name: str) -> bool:
        """Whether the name reaches a built-in view, or the empty placeholder of a default table."""
        if not is_built_in_view(name) and name not in DEFAULT_TABLES:
            return False
        return name not in {
            *self.synchronizer.list_temporary_relations(),
            *(item.name.lower() for item in self.synchronizer.list_objects(False)),
        }

    def _open_targets(self, text: str, targets: set[str]) -> None:
        # Listing functions is slow, so it is done only where a macro may be involved.
        if self._before is None:
            self._macros = bool(
                re.search(r"\b(MACRO|FUNCTION|BEGIN|START|IMPORT)\b", statements.mask_literals(text), re.I)
            )
            self._before = self.synchronizer.list_objects(self._macros)
        # A table whose file is damaged can still be dropped.
        is_dropped = statements.is_drop_table(text) and not self._in_transaction
        for name in targets - set(self.synchronizer.list_temporary_relations()) if targets else ():
            entry = self.manifest.get_relation(name)
            if entry and entry.kind == USER_TABLE and is_dropped:
                self.synchronizer.load_table(entry, rows=False)
            elif entry and entry.kind == USER_TABLE:
                verify_files(self.root, self.manifest, entry.files)
                self.synchronizer.load_table(entry)
            else:
                self._reject_ingested(name)

    def _reject_ingested(self, name: str) -> None:
        entry = self.manifest.get_relation(name)
        listed = name.lower() == "samples" and any(other.samples for other in self.manifest.entries.values())
        if name.lower() in STORE_VIEWS:
            raise EpiduckError(f"{name} is kept by the store and cannot be changed. Choose another name.")
        if (entry and entry.is_ingested) or (listed and not entry):
            raise EpiduckError(
                f"{name} is an ingested table, which SQL cannot change. Ingest a corrected file with --replace, "
                f"remove a sample with `epiduck withdraw`, remove the table with `epiduck drop`, "
                f"or work on a copy: CREATE TABLE my_{name} AS FROM {name}."
            )

    def _record_definition(self, text: str) -> None:
        if macro := statements.get_temporary_macro_name(text):
            self.synchronizer.temporary_macros.add(macro)
        if (definition := statements.extract_definition(text)) is not None and self._before is not None:
            known = {item.oid for item in self._before} | self._texts.keys()
            for item in self.synchronizer.list_objects(self._macros):
                if item.oid not in known and item.kind != USER_TABLE:
                    self._texts[item.oid] = definition

    def _commit_catalog_changes(self, save: bool) -> None:
        """Commit what statements did to the catalog, then synchronise it with the newest commit."""
        before, self._before = self._before or [], None
        after = self.synchronizer.list_objects(self._macros)
        created, dropped = (
            [item for item in after if item not in before],
            [item for item in before if item not in after],
        )
        try:
            if save and (created or dropped):
                if self.pinned:
                    raise EpiduckError(
                        f"Commit {self.manifest.commit} is open for reading only. TEMP objects are allowed."
                    )
                options = self.options | self.functions.build_options(self._called_functions)
                with begin_transaction(self.root, "sql", options, base=self.manifest) as transaction:
                    self._record_changes(transaction, created, dropped)
        finally:
            self._texts, self._called_functions = {}, set()
            self.synchronizer.drop_objects(created + dropped)
            if not self.refresh():
                self.synchronizer.synchronize(self.manifest)

    def _record_changes(
        self, transaction: Transaction, created: list[CatalogObject], dropped: list[CatalogObject]
    ) -> None:
        for item in created + dropped:
            if item.schema != "main":
                self._reject_ingested(item.name)
                raise EpiduckError(f"The schema {item.schema} is reserved. Create {item.name} with no schema.")
        renamed = {item.oid: transaction.get_entry(make_entry_key(item.name, item.kind)) for item in dropped}
        for item in dropped:
            transaction.drop_entry(make_entry_key(item.name, item.kind))
        for item in created:
            if item.kind == USER_TABLE:
                if re.search(r"\bREFERENCES\b", statements.mask_literals(item.sql)):
                    raise EpiduckError("A store cannot keep a foreign key. Create the table without it.")
                if re.search(r"\bCOLLATE\b", statements.mask_literals(item.sql)):
                    raise EpiduckError("A store cannot keep a column's collation. Put COLLATE in the query or a view.")
                entry = Entry(item.name, USER_TABLE, sql=item.sql)
                transaction.put_entry(
                    save_rows(transaction, self.connection, entry, f"memory.main.{quote_identifier(item.name)}")
                )
            elif text := self._texts.get(item.oid) or getattr(renamed.get(item.oid), "sql", None):
                transaction.put_entry(Entry(item.name, item.kind, sql=text))
            else:
                raise EpiduckError(
                    f"The {item.kind} {item.name} cannot be kept. Create it with a plain CREATE statement."
                )
        for item in dropped:
            if item.kind == VIEW and transaction.get_entry(make_entry_key(item.name)) is None:
                transaction.drop_entry(make_entry_key(item.name, RESULT))
