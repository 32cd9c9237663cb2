"""Opening, listing, checking or vacuuming someone else's store runs none of its text, and stays inside it."""

import contextlib
import shutil

import duckdb
import pytest
from support.store_files import edit_manifest, make_betas

import epiduck
from epiduck import cli
from epiduck.api import Store
from epiduck.common.messages import EpiduckError
from epiduck.store.catalog.dependencies import compute_fingerprint
from epiduck.store.catalog.user_functions import UserFunctions
from epiduck.store.format.manifest import Manifest

COPY = "COPY (SELECT 1) TO 'marker.csv'"


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    with Store(tmp_path_factory.mktemp("template")) as store:
        store.ingest("methylation", make_betas("s1"))
        store.sql("BEGIN; CREATE TABLE t AS SELECT 1 AS x; CREATE VIEW v AS FROM t; CREATE MACRO m() AS 1; COMMIT")
        return store.root


@pytest.fixture
def root(template, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return shutil.copytree(template, tmp_path / "store")


def run_maintenance_commands(root):
    for command in ("check", "history", "vacuum"):
        with contextlib.suppress(EpiduckError):
            cli.app([command, str(root)], standalone_mode=False)


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("v", {"sql": f"AS SELECT 1; {COPY}"}),
        ("v", {"sql": "AS SELECT 1 /*"}),
        ("m", {"sql": f"() AS 1\u2003; {COPY}"}),
        ("t", {"sql": f"CREATE TABLE t(x INTEGER); {COPY};"}),
        ("t", {"sql": "CREATE TABLE t(x) AS FROM 'outside.csv';"}),
        ("t", {"sql": "CREATE TABLE other(x INTEGER);"}),
        ("t", {"types": {"x": f"INTEGER; {COPY}; SELECT 1"}}),
        ("t", {"types": {"x": "INTEGER FROM 'outside.csv' UNION SELECT 1"}}),
        ("t", {"parts": []}),
        ("t", {"kind": "script"}),
        ("t", {"name": ["t"]}),
        ("methylation", {"features": "../../x.parquet"}),
    ],
)
def test_an_invalid_entry_is_rejected_when_it_is_read(root, name, fields):
    edit_manifest(root, lambda manifest, entries: entries[name].update(fields))
    run_maintenance_commands(root)
    with pytest.raises(EpiduckError, match="is corrupt"):
        Store(root)
    assert [path.name for path in root.parent.iterdir()] == ["store"]


@pytest.mark.parametrize("file_name", ["../../x.parquet", "/x.parquet", "*.parquet"])
def test_a_part_outside_the_data_directory_is_rejected(root, file_name):
    def rename_part(manifest, entries):
        [part] = entries["t"]["parts"]
        manifest["files"][file_name], part["file"] = manifest["files"][part["file"]], file_name

    edit_manifest(root, rename_part)
    with pytest.raises(EpiduckError, match="not the name of a file in data/"):
        Store(root)


@pytest.mark.parametrize("fields", [{"commit": f"2; {COPY}"}, {"commit": 1}, {"time": "now"}, {"withdrawn": [1]}])
def test_an_invalid_manifest_field_is_rejected(root, fields):
    edit_manifest(root, lambda manifest, _: manifest.update(fields))
    with pytest.raises(EpiduckError, match="is corrupt"):
        Store(root)


def test_the_names_of_columns_and_results_are_not_run(root):
    def add_result(manifest, entries):
        result = {"kind": "result", "name": f"x AS SELECT 1; {COPY}; CREATE VIEW y", "sql": ""}
        manifest["entries"].append(
            entries["t"] | result | {"fingerprint": compute_fingerprint([], Manifest(), UserFunctions())}
        )

    edit_manifest(root, add_result)
    Store(root).close()
    edit_manifest(root, lambda _, entries: entries["methylation"]["parts"][0].update(columns=[f"beta); {COPY}; --"]))
    with pytest.raises(EpiduckError, match="is corrupt"):
        Store(root)
    assert not (root.parent / "marker.csv").exists()


def test_a_saved_macro_opens_no_file_until_it_is_called(root, caplog):
    """The file does not exist, so binding either macro would fail, with a notice."""

    def add_macros(manifest, entries):
        entries["m"]["sql"] = "() AS (FROM read_csv('outside.csv'))"
        manifest["entries"].append(entries["m"] | {"name": "date_trunc", "sql": "(a, b) AS (FROM 'outside.csv')"})

    edit_manifest(root, add_macros)
    run_maintenance_commands(root)
    with epiduck.connect(root) as store:
        assert ("v",) in store.sql("SHOW TABLES").fetchall()
        assert not caplog.text
        with pytest.raises(duckdb.CatalogException):
            store.sql("SELECT m()")
        assert "outside.csv" in caplog.text
        (root.parent / "outside.csv").write_text("x\n7\n")
        assert store.sql("SELECT m()").fetchall() == [(7,)]


def test_a_relation_can_call_a_saved_macro(root):
    with epiduck.connect(root) as store:
        assert store.sql("FROM t").select("x + m()").fetchall() == [(2,)]


@pytest.mark.parametrize("link", ["staging", "data", "jobs", "leases", "locks", "staging/1-a", "data/x.parquet"])
def test_a_symbolic_link_is_not_followed(root, link):
    (outside := root.parent / "outside").mkdir()
    (outside / "1-marker").write_text("marker")
    shutil.rmtree(root / link, ignore_errors=True)
    (root / link).symlink_to(outside)
    run_maintenance_commands(root)
    with pytest.raises(EpiduckError, match="symbolic link"):
        Store(root)
    assert [(path.name, path.read_text()) for path in outside.iterdir()] == [("1-marker", "marker")]
