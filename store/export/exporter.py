"""Exporting a table, view or query to a file atomically."""

import json
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path

import duckdb

from epiduck.common.messages import EpiduckError, format_list
from epiduck.common.quoting import quote_identifier, quote_literal
from epiduck.genomics.assays import ASSAYS
from epiduck.store.catalog.dependencies import find_dependencies
from epiduck.store.catalog.session import Session
from epiduck.store.export import wide_layout
from epiduck.store.export.text_files import TEXT_FORMATS, copy_rows, write_text
from epiduck.store.format import files
from epiduck.store.format.manifest import MACRO, VIEW
from epiduck.version import VERSION

EXPORT_FORMATS = ("parquet", "json", "vcf", *TEXT_FORMATS)


def infer_export_format(path: Path, partition_by: Sequence[str] = ()) -> str:
    extension = path.name.lower().removesuffix(".gz").rpartition(".")
    name = extension[2] if extension[1] else "parquet"
    if name not in EXPORT_FORMATS or (name == "parquet" and path.suffix == ".gz"):
        raise EpiduckError(f"{path}: no format has this extension. Choose from: {format_list(EXPORT_FORMATS, 20)}.")
    if partition_by and name != "parquet":
        raise EpiduckError(f"{path}: only Parquet can be partitioned.")
    return name


def export_relation(
    session: Session, name_or_query: str, path: Path, partition_by: Sequence[str] = (), wide: bool | str = False
) -> int:
    """Write the format of `path`'s extension, and return the row count. `wide` may name the value column."""
    file_format = infer_export_format(path, partition_by)
    _validate_target(session.root, path, bool(partition_by))
    query = session.to_query(name_or_query)
    session.verify_inputs(query)
    rows = session.select_rows(query)
    if wide:
        rows = _pivot_wide(
            session, name_or_query, rows, wide_layout.choose_value_column(rows.columns, None if wide is True else wide)
        )
    if missing_columns := [name for name in partition_by if name.lower() not in map(str.lower, rows.columns)]:
        raise EpiduckError(
            f"There is no column {missing_columns[0]} to partition by. The result has: {format_list(rows.columns, 20)}."
        )
    path.parent.mkdir(parents=True, exist_ok=True)
    files.remove_abandoned_files(path)
    with files.replace_atomically(path) as temporary_path:
        if file_format != "parquet":
            return write_text(rows, temporary_path, file_format)
        provenance = quote_literal(_build_provenance(session, query))
        options = f"FORMAT parquet, COMPRESSION zstd, KV_METADATA {{epiduck: {provenance}}}"
        # sum() returns HUGEINT, which Parquet lacks and would round to DOUBLE.
        columns = [
            f"#{position}::BIGINT" if str(column_type) == "HUGEINT" else f"#{position}"
            for position, column_type in enumerate(rows.types, 1)
        ]
        # Readers infer a partition key's type from the directory name and would read 007 as 7, so partition by a copy.
        partition_columns = [f"by_{name}" for name in partition_by]
        if partition_columns:
            options += f", PARTITION_BY ({', '.join(map(quote_identifier, partition_columns))}), OVERWRITE_OR_IGNORE"
            temporary_path.mkdir()
            (temporary_path / "_epiduck").touch()
        return copy_rows(
            rows,
            [*columns, *map(quote_identifier, partition_by)],
            [*rows.columns, *partition_columns],
            temporary_path,
            options,
        )


def _validate_target(root: Path, path: Path, partitioned: bool) -> None:
    if root.resolve() in (path.resolve(), *path.resolve().parents):
        raise EpiduckError(f"{path} is inside the store. Export to a path outside it.")
    is_replaceable_directory = path.is_dir() and ((path / "_epiduck").exists() or not any(path.iterdir()))
    if path.exists() and not (is_replaceable_directory if partitioned else path.is_file()):
        raise EpiduckError(f"{path} exists and is not an earlier export of this kind, so it was not overwritten.")


def _pivot_wide(session: Session, name: str, rows: duckdb.DuckDBPyRelation, value: str) -> duckdb.DuckDBPyRelation:
    entry = session.manifest.get_relation(name)
    if (
        entry
        and entry.kind in ASSAYS
        and value in ASSAYS[entry.kind].values
        and name.lower() not in session.synchronizer.list_temporary_relations()
    ):
        return session.connection.from_arrow(
            wide_layout.stream_stored_matrix(session.open_matrix(name, ASSAYS[entry.kind]), value, entry.kind)
        )
    return wide_layout.pivot_samples(session.connection, rows, value)


def _build_provenance(session: Session, query: str) -> str:
    dependencies = find_dependencies(query, session.manifest, session.functions)
    entries = dependencies.list_entries(session.manifest)
    return json.dumps(
        {
            "version": VERSION,
            "time": datetime.now(UTC).isoformat(timespec="seconds"),
            "commit": session.manifest.commit,
            "query": query,
            "definitions": {entry.name: entry.sql for entry in entries if entry.kind in (VIEW, MACRO)},
            "functions": session.functions.describe_sources(dependencies.functions),
            "tables": {entry.name: entry.files for entry in entries if entry.files},
            "inputs": [
                {"table": entry.name, "name": origin.name, "sha256": origin.sha256, "commit": origin.commit}
                for entry in entries
                for origin in entry.origins
            ],
        }
    )
