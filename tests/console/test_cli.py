"""The command line, as scripts use it."""

import json
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pyarrow.parquet as pq
import pytest
import rdata

import epiduck


@pytest.fixture
def path(store):
    store.ingest("methylation", {"probe_id": ["cg1", "cg2"], "s1": [0.8, 0.25]})
    return store.root


def test_formats(command, path):
    query = "SELECT 0.1::DOUBLE + 0.2 AS x, NULL AS nothing, 'a,b' AS t, beta, 1e-300 AS p FROM methylation LIMIT 1"
    assert (
        command("sql", path, query, "--format", "csv").stdout
        == 'x,nothing,t,beta,p\n0.30000000000000004,,"a,b",0.8,1e-300\n'
    )
    assert (
        command("sql", path, "--format", "tsv", input=query).stdout.splitlines()[1]
        == "0.30000000000000004\t\ta,b\t0.8\t1e-300"
    )
    row = {"x": 0.1 + 0.2, "nothing": None, "t": "a,b", "beta": 0.8, "p": 1e-300}
    assert json.loads(command("sql", path, query, "--format", "json").stdout) == [row]
    assert command("sql", path, query).stdout.splitlines()[2].split() == ["0.3", "NULL", "a,b", "0.8", "1e-300"]


def test_an_empty_result_keeps_its_header(command, path):
    assert command("sql", path, "SELECT beta FROM methylation WHERE false", "--format", "csv").stdout == "beta\n"
    assert json.loads(command("sql", path, "FROM methylation WHERE false", "--format", "json").stdout) == []


def test_a_file_of_statements_prints_the_last_result(command, path, tmp_path):
    (tmp_path / "q.sql").write_text(
        "SELECT 1; CREATE VIEW v AS SELECT 2 AS n;\nFROM v; -- done\n", encoding="utf-8-sig"
    )
    assert command("sql", path, "-f", tmp_path / "q.sql", "--format", "csv").stdout == "n\n2\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["sql", "STORE", "FROM methylatoin"], 'Did you mean "methylation"'),
        (["sql", "STORE", "FROM imprintng('a', 'b')"], 'Did you mean "imprinting"'),
        (["sql", "STORE", "FROM ievora('tissue', 'a', 'b')"], "Error: The sheet has no column 'tissue'. Its columns"),
        (["sql", "STORE", "FROM subtypes"], "--table centroids"),
        (["sql", "STORE", "-f", "absent.sql"], "absent.sql: No such file"),
        (["sql", "absent", "SELECT 1"], "There is no store at absent"),
        (["export", "STORE", "methylation", "x.xlsx"], "Choose from: parquet"),
    ],
)
def test_an_error_is_a_few_plain_lines(command, path, tmp_path, arguments, message):
    completed = command(*(path if argument == "STORE" else argument for argument in arguments), code=1, cwd=tmp_path)
    assert message in completed.stderr and not completed.stdout
    assert "UDF" not in completed.stderr and len(completed.stderr.splitlines()) <= 6


def test_a_closed_pipe_is_not_an_error(path):
    line = f"{sys.executable} -m epiduck sql {path} 'FROM range(1000000)' --format csv | head -1"
    completed = subprocess.run(line, shell=True, capture_output=True, text=True)
    assert (completed.stdout, completed.stderr) == ("range\n", "")


def test_the_repl_in_a_pipe_prints_data_alone_and_stops_at_an_error(command, path):
    script = ".mode csv\nSELECT ';' AS a,\n  2 AS b;\nSELECT b + 1 AS c FROM _; FROM absent;\nSELECT 'unreached';"
    completed = command("repl", path, input=script, code=1)
    assert completed.stdout == "a,b\n;,2\nc\n3\n" and completed.stderr.startswith("Error: Table with name absent")
    arguments = [sys.executable, Path(epiduck.__file__).with_name("repl.py"), path]
    assert (
        "500" in subprocess.run(arguments, input="FROM range(501)", capture_output=True, text=True, check=True).stdout
    )


def test_history_check_and_vacuum(command, path):
    [commit] = json.loads(command("history", path, "--format", "json").stdout)
    assert (commit["commit"], commit["action"], commit["options"]["kind"]) == (1, "ingest", "methylation")
    assert "is intact" in command("check", path).stderr
    assert "Removed 0 files" in command("vacuum", path).stderr


def test_start_up_loads_nothing_heavy(path):
    script = """import sys, epiduck.cli, epiduck.console.prompt
epiduck.connect(sys.argv[1]).sql('SELECT count(*) FROM methylation').fetchall()
print(*sys.modules)"""
    loaded = subprocess.run([sys.executable, "-c", script, path], capture_output=True, text=True, check=True).stdout
    assert not {"numba", "scipy", "pandas", "sklearn", "matplotlib", "lightgbm", "pysam"} & set(loaded.split())


def test_imprinting_in_real_counts_from_the_command_line(command, shared, tmp_path):
    store, real = tmp_path / "store", shared / "reference/imprinting"
    command("ingest", store, "allele-counts", real / "real_counts.tsv.gz")
    command("ingest", store, "samples", real / "real_samples.tsv")
    command("export", store, "FROM imprinting('group', 'control') WHERE imprinted", tmp_path / "called.parquet")
    called = set(pq.read_table(tmp_path / "called.parquet")["pos"].to_pylist())
    assert called - {171} == {76, 77, 172, 173, 184, 185, 186}


def test_an_r_matrix_loads_in_a_command_that_started_without_pandas(command, store, tmp_path):
    rdata.write_rds(
        tmp_path / "betas.rds", pd.DataFrame({"s1": [0.5, None]}, index=pd.Index(["cg1", "cg2"], dtype=object))
    )
    command("ingest", store.root, "methylation", tmp_path / "betas.rds")
    assert store.sql("SELECT probe_id, sample_id, beta FROM methylation").fetchall() == [("cg1", "s1", 0.5)]
