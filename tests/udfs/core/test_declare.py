"""The mechanism behind every function: relations as arguments, threads and cancellation."""

import os
import pickle
import re
import threading
import time
from pathlib import Path

import duckdb
import numpy as np
import pyarrow as pa
import pytest

import epiduck
from epiduck.common import parallel
from epiduck.common.spill import SpilledArray
from epiduck.store.errors import is_interrupt
from epiduck.udfs.core import declare, sources

QUERY = "SELECT probe_id, statistic FROM differential_methylation('g', 'a', 'b', test := 'welch'{}) ORDER BY 1"


@pytest.fixture
def study(store):
    rng = np.random.default_rng(0)
    samples = [f"s{index}" for index in range(8)]
    store.ingest(
        "methylation", {"probe_id": [f"cg{index}" for index in range(30)], **{s: rng.random(30) for s in samples}}
    )
    store.ingest("samples", {"sample_id": samples, "g": ["a", "b"] * 4})
    return store


def test_a_stored_assay_is_read_from_its_parts(study, monkeypatch):
    monkeypatch.delattr(sources, "RowCollector")
    assert len(study.sql(QUERY.format(", source := 'METHYLATION'")).fetchall()) == 30
    plan = str(study.sql("EXPLAIN " + QUERY.format("")).fetchall()).lower()
    assert "empty result" in plan.replace("_", " ") and "unnest(beta)" not in plan


@pytest.mark.parametrize(
    "query",
    [
        "WITH methylation AS (FROM methylation WHERE probe_id < 'cg2') " + QUERY.format(""),
        "CREATE TEMP VIEW methylation AS FROM assays.methylation WHERE probe_id < 'cg2';" + QUERY.format(""),
        """WITH "it's" AS (FROM methylation WHERE probe_id < 'cg2') """ + QUERY.format(", source := 'it''s'"),
        "CREATE TABLE t AS FROM methylation WHERE probe_id < 'cg2' ORDER BY beta;"
        + QUERY.format(", source := 'main.t'"),
    ],
)
def test_any_relation_can_be_the_source_and_can_hide_the_stored_table(study, query):
    expected = {probe: value for probe, value in study.sql(QUERY.format("")).fetchall() if probe < "cg2"}
    assert dict(study.sql(query).fetchall()) == pytest.approx(expected, rel=1e-5)


def test_a_source_name_is_never_run_as_sql(study):
    for name in ('methylation" WHERE 1) --', "x''); SELECT 1; --", "(FROM methylation)"):
        with pytest.raises(duckdb.Error, match=r"does not exist|[Uu]nterminated|quote"):
            study.sql(QUERY.format(f", source := '{name}'")).fetchall()


def test_a_filter_on_the_result_does_not_run_the_analysis_again(study, monkeypatch):
    opened = []
    monkeypatch.setattr(parallel, "run_interruptibly", lambda process_item: opened.append(1) or process_item())
    study.sql(
        "SELECT p_value, q_value FROM differential_methylation('g', 'a', 'b') WHERE p_value < 1 AND q_value > 0"
    ).fetchall()
    assert len(opened) == 1


def test_register_writes_nothing_to_a_users_database(tmp_path):
    with epiduck.register(epiduck.register(duckdb.connect(tmp_path / "own.db"))) as own:
        own.execute("CREATE TABLE t AS SELECT range AS x FROM range(10)")
    with epiduck.register(duckdb.connect(tmp_path / "own.db", read_only=True)) as own:
        assert own.sql("SELECT auc(x, x > 4).auc FROM t").fetchall() == [(1.0,)]
    with duckdb.connect(tmp_path / "own.db") as plain:
        assert plain.sql("FROM duckdb_functions() WHERE NOT internal").fetchall() == []


def test_every_declared_function_is_in_a_module_of_bindings():
    sources = {path: path.read_text() for path in Path(declare.__file__).parents[1].rglob("*.py")}
    declaring = [
        path for path, text in sources.items() if re.search(r"(?m)^@(table_function|aggregate|scalar)\(", text)
    ]
    assert declaring and all(path.name.endswith("functions.py") for path in declaring)


def test_slices_run_on_several_threads_and_come_back_in_order():
    def process_item(item):
        time.sleep(0.01)
        return item, threading.get_ident()

    items, threads = zip(*parallel.parallel_map(process_item, range(20)), strict=True)
    assert list(items) == list(range(20))
    assert len(set(threads)) >= min(parallel.settings.get_thread_count(), 2)


def test_cancelling_answers_while_a_slice_is_still_running():
    release, cancellation, started = threading.Event(), threading.Event(), []

    def process_item(item):
        started.append(item)
        cancellation.set()
        release.wait(30)

    with parallel.cancellation.set(cancellation), pytest.raises(parallel.Cancelled) as stopped:
        parallel.run_interruptibly(lambda: list(parallel.parallel_map(process_item, range(1000))))
    release.set()
    assert is_interrupt(stopped.value) and len(started) <= parallel.settings.get_thread_count()


def test_kernels_compile_once_and_say_so(command, store, tmp_path):
    query, environment = (
        "SELECT welch_test([1, 2, 4, 9], [1, 1, 0, 0]).df",
        os.environ | {"EPIDUCK_CACHE": str(tmp_path)},
    )
    first, second = (command("sql", store.root, query, env=environment) for _ in range(2))
    assert "Compiling" in first.stderr and not second.stderr and first.stdout == second.stdout
    assert list((tmp_path / "kernels").iterdir())


def test_threads_and_memory_keep_to_the_allocation(command, store):
    query = "SELECT current_setting('threads') AS t, current_setting('memory_limit') AS m"
    for variables, expected in (
        ({"SLURM_CPUS_PER_TASK": "1", "SLURM_MEM_PER_NODE": "1000"}, r"1,7\d\d\.\d MiB"),
        ({"SLURM_CPUS_PER_TASK": "1", "EPIDUCK_THREADS": "3", "EPIDUCK_MEMORY": "2GB"}, r"3,2\.0 GiB"),
    ):
        assert re.search(expected, command("sql", store.root, query, "--format=csv", env=os.environ | variables).stdout)


@pytest.mark.parametrize("order", ["probe_id", "sample_id DESC", "hash(probe_id, sample_id)"])
def test_a_long_query_gives_what_the_stored_table_gives_in_any_order(store, order):
    rng = np.random.default_rng(0)
    ids = [f"s{index}" for index in range(40)]
    values = {name: pa.array(rng.random(8000), mask=rng.random(8000) < 0.05) for name in ids}
    store.ingest("methylation", {"probe_id": [f"cg{index:05}" for index in range(8000)], **values})
    store.ingest("samples", {"sample_id": ids, "tissue": ["tumour", "normal"] * 20})
    call = "SELECT probe_id, statistic FROM differential_methylation('tissue', 'tumour', 'normal', test := 'welch'{})"
    # A column may be NULL in all of the first rows.
    late = f"SELECT * REPLACE (if(probe_id > 'cg07000', 9, NULL) AS depth) FROM methylation ORDER BY {order}"
    collected = dict(store.sql(f"WITH m AS ({late}) " + call.format(", source := 'm'")).fetchall())
    assert collected == pytest.approx(dict(store.sql(call.format("")).fetchall()), rel=1e-4, abs=1e-5)


def test_a_spilled_column_survives_pickling():
    column = SpilledArray(np.float32)
    column.pad_to_size(2)
    column.append(np.arange(3.0))
    assert np.array_equal(pickle.loads(pickle.dumps(column)).map_values(), [np.nan, np.nan, 0, 1, 2], equal_nan=True)
