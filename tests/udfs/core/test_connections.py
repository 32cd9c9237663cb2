"""What a connection owns: its statement's entries, its cancellation, its cursors and its transaction."""

import gc
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import duckdb
import numpy as np
import pytest

import epiduck
from epiduck.common import parallel
from epiduck.common.messages import EpiduckError
from epiduck.store.errors import is_interrupt
from epiduck.udfs.core import connections
from epiduck.udfs.core.declare import create_udf

AUC_QUERY = "SELECT auc(range, range > 4).auc AS auc FROM range(10)"
GENE_STATES_SETUP = """
    CREATE TABLE calls AS SELECT 's' AS sample_id, 'chrUn' || range AS chrom, 1 AS start_pos, 1000 AS end_pos,
        10 AS n_markers, (range % 3 - 1)::DOUBLE / 2 AS seg_mean FROM range(1, 61);
    CREATE TABLE loci AS SELECT 'g' || range AS gene, 'chrUn' || range AS chrom, 10 AS start_pos, 20 + range AS end_pos
    FROM range(1, 61)"""
GENE_STATES_QUERY = "FROM gene_states('calls', genes := 'loci')"


@pytest.fixture
def study(store):
    rng = np.random.default_rng(0)
    samples = [f"s{index}" for index in range(8)]
    probes = [f"cg{index}" for index in range(60)]
    store.ingest("methylation", {"probe_id": probes, **{sample: rng.random(60) for sample in samples}})
    store.ingest("samples", {"sample_id": samples, "g": ["a", "b"] * 4})
    return store


def build_union(cte_template, call_template, call_count):
    ctes = ", ".join(f"part{index} AS ({cte_template.format(index)})" for index in range(1, call_count + 1))
    calls = " UNION ALL ".join(call_template.format(f"part{index}") for index in range(1, call_count + 1))
    return f"WITH {ctes} {calls}"


def test_a_statement_can_call_a_function_on_many_ctes(study):
    call = "SELECT probe_id, statistic FROM differential_methylation('g', 'a', 'b', test := 'welch', source := '{}')"
    expected = dict(study.sql(call.format("methylation")).fetchall())
    actual = dict(study.sql(build_union("FROM methylation WHERE probe_id = 'cg{}'", call, 40)).fetchall())
    assert actual == pytest.approx({f"cg{index}": expected[f"cg{index}"] for index in range(1, 41)}, rel=1e-4)


def test_a_statement_can_stream_many_results(db):
    db.execute(GENE_STATES_SETUP)
    call = "SELECT gene, state_code FROM gene_states('calls', genes := '{}')"
    actual = dict(db.sql(build_union("FROM loci WHERE chrom = 'chrUn{}'", call, 40)).fetchall())
    assert actual == {f"g{index}": index % 3 - 1 for index in range(1, 41)}


def test_a_statement_can_retain_many_relations(db):
    db.execute(GENE_STATES_SETUP + "; CREATE TABLE sites AS SELECT chrom, 500 AS pos FROM loci")
    call = "SELECT distance_bp FROM interval_nearest('sites', '{}') WHERE distance_bp IS NOT NULL"
    distances = db.sql(build_union("FROM loci WHERE chrom = 'chrUn{}'", call, 45)).fetchnumpy()["distance_bp"]
    assert np.diff(np.sort(distances)).tolist() == [1] * 44


@pytest.mark.parametrize("ending", ["next function", "next statement", "close", "dropped cursor"])
def test_entries_are_freed_after_their_statement(store, ending):
    store.sql(GENE_STATES_SETUP)
    connection = store.connection.cursor() if ending == "dropped cursor" else store.connection
    assert len(connection.sql(GENE_STATES_QUERY).fetchall()) == 60
    [entry] = map(weakref.ref, connections.get_state(connection)._entries.values())
    if ending == "next function":
        connection.sql(GENE_STATES_QUERY).fetchall()
    elif ending == "next statement":
        store.sql("SELECT 1")
    elif ending == "close":
        store.close()
    del connection
    gc.collect()
    assert entry() is None


def test_a_result_that_is_still_being_read_keeps_its_entries(store):
    store.sql(GENE_STATES_SETUP.replace("range(1, 61)", "range(1, 300001)").replace("'chrUn' || range", "'chr1'"))
    store.sql("DELETE FROM calls; INSERT INTO calls VALUES ('s', 'chr1', 1, 1000000, 10, 0.5)")
    reader = store.sql(GENE_STATES_QUERY).to_arrow_reader(1000)
    row_count = len(reader.read_next_batch())
    store.sql("SELECT 1")
    assert row_count + len(reader.read_all()) == 300_000


def test_cursors_of_a_store_have_its_tables_and_functions(study):
    query = "SELECT probe_id, p_value FROM differential_methylation('g', 'a', 'b') ORDER BY 1"
    expected = study.sql(query).fetchall()
    cursors = [study.connection.cursor(), study.connection.duplicate(), study.connection.cursor().cursor()]
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda cursor: cursor.sql(query).fetchall(), cursors)) == [expected] * 3


def test_cursors_of_a_registered_connection_have_the_functions(tmp_path):
    with epiduck.register(duckdb.connect(tmp_path / "user.db")) as connection:
        connection.cursor().execute(f"CREATE TABLE t AS {AUC_QUERY}")
        assert connection.sql("FROM user.main.t").fetchall() == [(1.0,)]
        with epiduck.register(duckdb.connect(tmp_path / "user.db")) as second_connection:
            assert second_connection.cursor().sql(AUC_QUERY).fetchall() == [(1.0,)]
        assert connection.sql(AUC_QUERY).fetchall() == [(1.0,)]
    assert type(duckdb.connect().cursor()) is duckdb.DuckDBPyConnection


def test_an_interrupt_cancels_only_its_own_connection():
    db = epiduck.register(duckdb.connect())
    started, release = threading.Barrier(3), threading.Event()

    def wait_for_release(values):
        started.wait(30)
        while not release.wait(0.01):
            parallel.check_cancelled()
        return values

    create_udf(db, "wait_for_release", wait_for_release, "INTEGER", True)
    db.execute("SET threads = 4")
    query = f"SELECT wait_for_release({connections.CONNECTION_KEY}, {connections.QUERY_ID}, 7)"
    cursors = [db.cursor(), db.cursor()]
    with ThreadPoolExecutor(2) as pool:
        cancelled, other = (pool.submit(cursor.sql(query).fetchall) for cursor in cursors)
        started.wait(30)
        cursors[0].interrupt()
        error = cancelled.exception(30)
        release.set()
        assert is_interrupt(error) and other.result(30) == [(7,)]
    assert cursors[0].sql(AUC_QUERY).fetchall() == [(1.0,)]


def test_ctrl_c_stops_a_function_although_the_sigint_handler_is_unchanged(tmp_path):
    program = """
import os, signal, sys, time
import duckdb, epiduck
from epiduck.common import parallel
from epiduck.udfs.core import connections, declare

store = epiduck.connect(sys.argv[1])
epiduck.register(duckdb.connect())
assert signal.getsignal(signal.SIGINT) is signal.default_int_handler

def run_forever(values):
    os.kill(os.getpid(), signal.SIGINT)
    while True:
        time.sleep(0.01)
        parallel.check_cancelled()

declare.create_udf(store.connection, "run_forever", run_forever, "BIGINT", True)
arguments = f"{connections.CONNECTION_KEY}, {connections.QUERY_ID}, (SELECT sum(range) FROM range(1000000))"
for _ in range(3):
    try:
        store.sql(f"SELECT run_forever({arguments})").fetchall()
    except (Exception, KeyboardInterrupt):
        print("stopped")
"""
    process = subprocess.run([sys.executable, "-c", program, tmp_path], capture_output=True, text=True, timeout=120)
    assert process.stdout.split() == ["stopped"] * 3, process.stderr


@pytest.mark.parametrize("interface", ["sql", "repl"])
def test_a_transaction_can_call_functions_from_the_commands(study, command, interface):
    statements = f"""BEGIN; CREATE TABLE a AS SELECT 1; CREATE TABLE b AS {AUC_QUERY};
        CREATE VIEW v AS FROM differential_methylation('g', 'a', 'b'); COMMIT;"""
    command(interface, study.root, input=statements)
    assert study.sql("SELECT any_value(auc), count(*) FROM b, v").fetchall() == [(1.0, 60)]


@pytest.mark.parametrize("interface", ["sql", "repl"])
def test_a_command_that_leaves_a_transaction_open_fails(store, command, interface):
    assert "left open" in command(interface, store.root, input="BEGIN; CREATE TABLE t AS SELECT 1;", code=1).stderr
    assert "no_such" in command(interface, store.root, input="BEGIN; FROM no_such;", code=1).stderr
    assert not store.refresh()


def test_closing_with_an_open_transaction_is_an_error(tmp_path):
    with pytest.raises(EpiduckError, match="left open"), epiduck.connect(tmp_path) as store:
        store.sql("BEGIN; CREATE TABLE t AS SELECT 1")


@pytest.mark.parametrize(
    "statement", ["INSERT INTO t VALUES ('x')", "INSERT INTO no_such VALUES (1)", "SELECT error('x')"]
)
def test_a_commit_after_a_failed_statement_is_an_error(store, statement):
    store.sql("CREATE TABLE t AS SELECT 1 AS x; BEGIN; INSERT INTO t VALUES (2)")
    with pytest.raises(duckdb.Error):
        store.sql(statement).fetchall()
    with pytest.raises(EpiduckError, match="nothing since its BEGIN was saved"):
        store.sql("COMMIT")
    store.sql("INSERT INTO t VALUES (3)")
    assert store.sql("FROM t").fetchall() == [(1,), (3,)]
