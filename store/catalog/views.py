"""The SQL views that expose a commit's ingested tables and history."""

import glob
import json
from collections.abc import Sequence
from pathlib import Path

from epiduck.common.quoting import quote_identifier, quote_literal
from epiduck.genomics.assays import ASSAYS, Assay
from epiduck.store.engine import read_parquet
from epiduck.store.format.manifest import Entry, Manifest, Part, get_manifest_path
from epiduck.store.format.parts import SAMPLE_INDEX_COLUMN
from epiduck.store.format.schemas import ROW_KINDS, TABLE_SAMPLES, build_empty_query, get_assay_columns
from epiduck.store.samples.registry import SampleRegistry, build_samples_query
from epiduck.udfs.core.sources import ASSAY_SCHEMA

ROW_SCHEMA = "ingested"


def build_ingested_views(root: Path, manifest: Manifest) -> dict[str, str]:
    """Return each view's query by its qualified name."""
    entries = [entry for entry in manifest.entries.values() if entry.is_ingested]
    store_views = (
        _build_store_views(root, manifest, entries) | SampleRegistry(entries, (root / "data").joinpath).build_views()
    )
    views = {f"{ROW_SCHEMA}.{quote_identifier(name)}": query for name, query in store_views.items()}
    for entry in (candidate for candidate in entries if candidate.name.lower() not in store_views):
        if entry.kind in ASSAYS and entry.parts:
            parts = (_build_assay_query(ASSAYS[entry.kind], part, root / "data" / part.file) for part in entry.parts)
            views[f"{ASSAY_SCHEMA}.{quote_identifier(entry.name)}"] = " UNION ALL ".join(parts)
        else:
            views[f"{ROW_SCHEMA}.{quote_identifier(entry.name)}"] = _build_table_query(root, entry)
    return views


def _build_string_list(values: Sequence[str | None]) -> str:
    # One JSON literal parses much faster than thousands of SQL literals.
    return f"{quote_literal(json.dumps(values))}::JSON::VARCHAR[]"


def _build_assay_query(assay: Assay, part: Part, path: Path) -> str:
    samples = _build_string_list(part.samples)
    sample = f"({samples})[unnest({SAMPLE_INDEX_COLUMN}) + 1]" if part.sparse else f"unnest({samples})"
    values = ", ".join(f"unnest({name}) AS {name}" for name in part.columns)
    cells = f"SELECT {', '.join(assay.keys)}, {sample} AS sample_id, {values} FROM {read_parquet([path])}"
    select_list = []
    for name, sql_type in get_assay_columns(assay).items():
        if name in part.columns[1:]:
            value = f"nullif({name}, 'nan')"
        elif name in (*assay.keys, "sample_id", part.columns[0]):
            value = name
        elif name in assay.derived and assay.derived[name].source in part.columns:
            value = assay.derived[name].sql
        else:
            value = quote_literal(part.attributes.get(name))
        select_list.append(f"({value})::{sql_type} AS {name}")
    sample_filter = " AND sample_id NOTNULL" * (None in part.samples)
    condition = f"NOT isnan(_cells.{part.columns[0]}){sample_filter}"
    return f"SELECT {', '.join(select_list)} FROM ({cells}) _cells WHERE {condition}"


def _build_table_query(root: Path, entry: Entry) -> str:
    columns = get_assay_columns(ASSAYS[entry.kind]) if entry.kind in ASSAYS else ROW_KINDS[entry.kind].columns
    rows = f"FROM {read_parquet(root / 'data' / part.file for part in entry.parts)}"
    if not entry.parts:
        rows = build_empty_query(columns or {"sample_id": "VARCHAR"})
    elif any(columns.keys() - {*part.columns} for part in entry.parts):
        # A part from an earlier release lacks the standard columns that were added since.
        rows = f"{build_empty_query(columns)} UNION ALL BY NAME {rows}"
    if entry.kind != "samples":
        return rows
    return build_samples_query(rows, entry.parts[0].columns if entry.parts else [])


def _build_store_views(root: Path, manifest: Manifest, entries: Sequence[Entry]) -> dict[str, str]:
    sample_queries = [
        f"SELECT {quote_literal(entry.name)}, unnest({_build_string_list(entry.samples)})"
        for entry in entries
        if entry.kind != "samples" and entry.samples
    ]
    views = {"table_samples": " UNION ALL ".join([build_empty_query(TABLE_SAMPLES), *sample_queries])}
    views["job_runs"] = _build_job_runs_query(root)
    if not manifest.commit:
        return views
    origin = "STRUCT(name VARCHAR, sha256 VARCHAR, commit BIGINT, samples VARCHAR[])"
    fields = {
        "commit": "BIGINT",
        "time": "VARCHAR",
        "version": "VARCHAR",
        "action": "VARCHAR",
        "options": "JSON",
        "changed": "VARCHAR[]",
        "inputs": "STRUCT(name VARCHAR, sha256 VARCHAR)[]",
        "entries": f"STRUCT(name VARCHAR, origins {origin}[])[]",
    }
    views["history"] = f"""SELECT "commit", time::TIMESTAMP AS time, version, action, changed, options, inputs
        FROM {_build_json_scan(root / "commits", "[0-9]*.json", fields)}
        WHERE "commit" <= {manifest.commit} ORDER BY "commit" """
    current = get_manifest_path(root, manifest.commit)
    views["provenance"] = f"""SELECT table_name, unnest(if(len(o.samples) > 0, o.samples, [NULL])) AS sample_id,
            o.name AS input, o.sha256, h."commit", h.time, h.version, h.options
        FROM (
            SELECT e.name AS table_name, unnest(e.origins) AS o
            FROM (SELECT unnest(entries) AS e FROM {_build_json_scan(current.parent, current.name, fields)})
        ) JOIN {ROW_SCHEMA}.history h ON h."commit" = o."commit" """
    return views


def _build_job_runs_query(root: Path) -> str:
    """Build the `job_runs` query. Runs are logged outside the commits, so a run without new input commits nothing."""
    fields = {
        "job": "VARCHAR",
        "started": "TIMESTAMP",
        "seconds": "DOUBLE",
        "status": "VARCHAR",
        "exit_code": "INTEGER",
        "commit": "BIGINT",
        "version": "VARCHAR",
        "ingested": "VARCHAR[]",
        "waiting": "VARCHAR[]",
        "set_aside": "STRUCT(file VARCHAR, cause VARCHAR)[]",
        "refreshed": "VARCHAR[]",
        "exported": "VARCHAR[]",
        "errors": "VARCHAR[]",
    }
    return f"FROM {_build_json_scan(root / 'jobs', 'runs*.jsonl', fields)} WHERE started NOTNULL ORDER BY started"


def _build_json_scan(directory: Path, pattern: str, fields: dict[str, str]) -> str:
    columns = ", ".join(f"{quote_literal(name)}: {quote_literal(sql_type)}" for name, sql_type in fields.items())
    options = "format = 'newline_delimited', maximum_object_size = 268435456, hive_partitioning = false"
    # A damaged record reads as NULLs, so that it does not hide the others.
    options += ", ignore_errors = true"
    return (
        f"read_json({quote_literal(glob.escape(str(directory)) + '/' + pattern)}, columns = {{{columns}}}, {options})"
    )
