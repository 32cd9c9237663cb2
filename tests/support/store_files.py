"""Inspecting and damaging the files of a store."""

import json

import pyarrow.parquet as pq

from epiduck.store.format.manifest import get_manifest_path, list_commits


def make_betas(*sample_ids, **betas):
    values = dict.fromkeys(sample_ids, 0.5) | betas
    return {"probe_id": ["cg1", "cg2"], **{name: [value, value] for name, value in values.items()}}


def list_sample_ids(store, table):
    return [name for (name,) in store.sql(f"SELECT DISTINCT sample_id FROM {table} ORDER BY 1").fetchall()]


def find_traces(root, traces):
    """Return the `traces` that occur in the bytes of a file under `root`, or in the decoded rows of a Parquet file."""
    paths = [path for path in root.rglob("*") if path.is_file()]
    texts = [path.read_bytes().decode("latin-1") for path in paths]
    texts += [str(pq.ParquetFile(path).read().to_pydict()) for path in paths if path.suffix == ".parquet"]
    return {(trace, index) for trace in traces for index, text in enumerate(texts) if trace.lower() in text.lower()}


def get_part_path(store, table, index=0):
    return store.root / "data" / store.manifest.get_relation(table).parts[index].file


def replace_bytes(path, old, new):
    assert old in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(old, new, 1))


def edit_manifest(root, edit):
    """Call `edit` on the JSON of the newest manifest, with its entries by name, and save the result."""
    path = get_manifest_path(root, list_commits(root)[-1])
    fields = json.loads(path.read_text())
    edit(fields, {entry["name"]: entry for entry in fields["entries"]})
    path.write_text(json.dumps(fields))
