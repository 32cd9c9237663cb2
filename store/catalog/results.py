"""Stored results: a view's materialised rows, which are served while its dependencies are unchanged."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import duckdb

from epiduck.common.messages import EpiduckError, format_list, notify
from epiduck.common.quoting import quote_identifier
from epiduck.store.catalog.definitions import is_built_in_view
from epiduck.store.catalog.dependencies import compute_fingerprint, find_dependencies, is_fresh
from epiduck.store.catalog.session import Session
from epiduck.store.catalog.user_functions import UserFunctions
from epiduck.store.errors import get_function_hint
from epiduck.store.format.manifest import RESULT, VIEW, Entry, Manifest, make_entry_key
from epiduck.store.format.transactions import begin_transaction
from epiduck.store.write.saved_tables import save_rows


def list_stale_views(manifest: Manifest, names: Sequence[str], functions: UserFunctions) -> list[str]:
    """Return the views among `names` whose stored result is absent or out of date."""
    views = [_resolve_view_name(manifest, name) for name in names]
    stored = {name: manifest.entries.get(make_entry_key(name, RESULT)) for name in views}
    return [name for name, entry in stored.items() if not entry or not is_fresh(entry, manifest, functions)]


def list_refreshable_results(session: Session) -> list[str]:
    """Return the stored results, without those that call a user's function that is not loaded."""
    names = []
    for name in list_result_names(session.manifest):
        try:
            session.read_query(f"FROM {quote_identifier(name)}")
        except duckdb.Error as error:
            if hint := get_function_hint(str(error)):
                notify(f"{name} was not refreshed, because it calls a function that does not exist. {hint}")
                continue
        names.append(name)
    return names


def list_result_names(manifest: Manifest) -> list[str]:
    return [entry.name for entry in manifest.entries.values() if entry.kind == RESULT]


def materialize_views(root: Path, names: Sequence[str], functions: UserFunctions) -> list[str]:
    """Materialise the stale views among `names` in one commit, and return their names."""
    # A separate connection keeps the caller's TEMP objects out of a result that all users share.
    with Session(root, create=False, functions=functions) as session:
        manifest = session.manifest
        queries = {name: f"FROM {quote_identifier(name)}" for name in list_stale_views(manifest, names, functions)}
        dependencies = {name: find_dependencies(query, manifest, functions) for name, query in queries.items()}
        # A view's dependencies include those of its inputs, so sorting by their count is a topological sort.
        names = sorted(queries, key=lambda name: len(dependencies[name].relations))
        for name in names:
            session.verify_inputs(queries[name])
            if external_inputs := dependencies[name].external_inputs:
                # If the input does not exist, DuckDB's error is the more useful one.
                session.read_query(queries[name])
                raise EpiduckError(
                    f"{name} depends on {external_inputs[0]}, whose changes the store cannot detect. Ingest that "
                    f"input, or copy the rows: CREATE TABLE copy AS FROM {name}."
                )
        if not names:
            return []
        called = {function for name in names for function in dependencies[name].functions}
        with begin_transaction(
            root, "materialize", {"views": names} | functions.build_options(called), base=manifest
        ) as transaction:
            session.synchronizer.locate = transaction.locate_file
            for name in names:
                inputs = dependencies[name].names
                entry = Entry(name, RESULT, reads=inputs, fingerprint=compute_fingerprint(inputs, manifest, functions))
                session.install_builtins(name)
                transaction.put_entry(
                    entry := save_rows(transaction, session.connection, entry, quote_identifier(name))
                )
                manifest = replace(manifest, entries=manifest.entries | {entry.key: entry})
                session.synchronizer.synchronize(manifest)
    return names


def drop_results(root: Path, manifest: Manifest, names: Sequence[str]) -> None:
    with begin_transaction(root, "forget results", {"views": list(names)}, base=manifest) as transaction:
        for name in names:
            if not transaction.get_entry(make_entry_key(name, RESULT)):
                raise EpiduckError(
                    f"{name} has no stored result. The stored results are: "
                    f"{format_list(list_result_names(manifest), 20)}."
                )
            transaction.drop_entry(make_entry_key(name, RESULT))


def _resolve_view_name(manifest: Manifest, name: str) -> str:
    entry = manifest.get_relation(name)
    if entry and entry.kind == VIEW:
        return entry.name
    if not entry and is_built_in_view(name.lower()):
        return name.lower()
    raise EpiduckError(f"{name} is not a view. Create one first: CREATE VIEW {name} AS …")
