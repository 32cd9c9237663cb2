"""Users' functions from files and packages, in the commands, the REPL, stored results and exports."""

import json
import os
import sys

import pyarrow.parquet as pq
import pytest

import epiduck
from epiduck.common.messages import EpiduckError

SOURCE = '''
import pyarrow.compute as pc
import epiduck

@epiduck.scalar_function(returns="BIGINT")
def add_offset(x):
    """Add the lab's offset."""
    return pc.add(x, 1)
'''


@pytest.fixture
def lab_file(tmp_path):
    (path := tmp_path / "lab.py").write_text(SOURCE)
    return path


def test_a_stored_result_and_an_export_follow_the_code(store, lab_file, tmp_path):
    store.load_functions(lab_file)
    store.sql("CREATE VIEW v AS SELECT add_offset(1) AS x; CREATE VIEW other AS SELECT 1")
    store.materialize("v", "other")
    store.export("v", tmp_path / "v.parquet")
    [recorded] = json.loads(pq.read_metadata(tmp_path / "v.parquet").metadata[b"epiduck"])["functions"]
    assert (recorded["name"], recorded["file"]) == ("add_offset", "lab.py")
    assert store.manifest.options["functions"] == [recorded]
    with epiduck.connect(store.root, functions=[lab_file]) as reopened:
        assert reopened.materialize() == []
    lab_file.write_text(SOURCE.replace("x, 1", "x, 2"))
    store.load_functions(lab_file)
    assert store.sql("FROM v").fetchall() == [(3,)] and store.materialize() == ["v"]
    assert not any(b"pc.add" in path.read_bytes() for path in store.root.rglob("*") if path.is_file())


def test_a_view_names_its_missing_function_and_the_rest_works(store, lab_file, command):
    command(
        "sql", store.root, "CREATE VIEW v AS SELECT add_offset(1); CREATE VIEW w AS SELECT 7", "--functions", lab_file
    )
    command("materialize", store.root, "v", "w", "--functions", lab_file)
    for arguments in (["sql", store.root, "FROM v"], ["materialize", store.root, "v"]):
        message = command(*arguments, code=1).stderr
        assert "add_offset" in message and "--functions" in message
    assert store.sql("FROM w").fetchall() == [(7,)] and store.materialize() == [] and store.check() == []


def test_the_repl_loads_a_file_again_and_describes_its_functions(store, lab_file, command, tmp_path):
    edited = SOURCE.replace("x, 1", "x, 40").replace("'", "''")
    script = f""".mode csv
        .load {lab_file}
        SELECT add_offset(1);
        COPY (SELECT '{edited}') TO '{lab_file}' (FORMAT csv, HEADER false, QUOTE '');
        .load {lab_file}
        SELECT add_offset(1);
        .help add_offset
        .functions your"""
    output = command("repl", store.root, input=script).stdout
    assert "\n2\n" in output and "\n41\n" in output and output.count("Add the lab's offset.") == 2


def test_a_package_provides_functions_through_an_entry_point(store, lab_file, command, tmp_path):
    (metadata := tmp_path / "lab-1.0.dist-info").mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: lab\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text("[epiduck.functions]\nlab = lab\nbroken = no_such_module\n")
    environment = os.environ | {"PYTHONPATH": f"{tmp_path}{os.pathsep}{os.environ.get('PYTHONPATH', '')}"}
    process = command("sql", store.root, "SELECT add_offset(4) AS x", "--format=csv", env=environment)
    assert process.stdout.split() == ["x", "5"] and "no_such_module" in process.stderr


def test_a_failed_load_keeps_the_loaded_functions(store, lab_file, tmp_path):
    store.load_functions(lab_file)
    (copy := tmp_path / "copy.py").write_text(SOURCE)
    with pytest.raises(EpiduckError, match=r"declared twice, in lab\.py and in copy\.py"):
        store.load_functions(copy)
    lab_file.write_text(SOURCE + "\n1 / 0\n")
    with pytest.raises(EpiduckError, match=r"(?s)lab\.py.*line 10.*ZeroDivisionError"):
        store.load_functions(lab_file)
    assert store.sql("SELECT add_offset(1)").fetchall() == [(2,)]


@pytest.mark.parametrize("statement", ["import lab_constants as constants", "from lab_constants import constants"])
def test_an_edit_of_an_imported_module_is_loaded_and_hashed(store, lab_file, statement, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    lab_file.write_text(statement + SOURCE.replace("x, 1", "x, constants.offset"))
    for offset in (1, 2):
        lab_file.with_name("lab_constants.py").write_text(f"offset = {offset}\nclass constants: offset = {offset}\n")
        store.load_functions(lab_file)
        if offset == 1:
            store.sql("CREATE VIEW v AS SELECT add_offset(1)")
        assert store.materialize("v") == ["v"] and store.sql("FROM v").fetchall() == [(1 + offset,)]
    del sys.modules["lab_constants"]
