"""Tables, views and macros that SQL statements create persist across sessions."""

import duckdb
import pyarrow as pa
import pytest

import epiduck
from epiduck.common.messages import EpiduckError
from epiduck.store.format.schemas import ROW_KINDS
from epiduck.store.format.transactions import begin_transaction
from epiduck.store.write.row_writer import write_rows
from epiduck.store.write.sources import LongSource


def query_new_session(store, query):
    with epiduck.connect(store.root) as other:
        return other.sql(query).fetchall()


def test_tables_views_and_macros_persist_unless_temp(store):
    store.sql(
        """CREATE TABLE t (id INTEGER PRIMARY KEY, label VARCHAR DEFAULT 'x', twice AS (id * 2));
        INSERT INTO t (id) VALUES (1), (2), (3); UPDATE t SET label = 'y;' WHERE id = 2; DELETE FROM t WHERE id = 3;
        CREATE MACRO z(x, step := 10) AS x + step; CREATE MACRO a(x) AS z(x);
        CREATE MACRO rows_of(n) AS TABLE FROM t WHERE id <= n;
        /* CREATE VIEW decoy AS */ CREATE VIEW "my ""view" (n, l) AS SELECT a(id), label FROM rows_of(5) -- why
        ; CREATE TEMP TABLE passing AS SELECT 1; CREATE TEMP VIEW brief AS SELECT 1"""
    )
    assert query_new_session(store, 'SELECT n, l FROM "my ""view" ORDER BY n') == [(11, "x"), (12, "y;")]
    assert query_new_session(store, "INSERT INTO t (id) VALUES (7) RETURNING label") == [("x",)]
    assert store.sql("SELECT sum(twice) FROM t").fetchall() == [(20,)]
    with pytest.raises(duckdb.ConstraintException):
        store.sql("INSERT INTO t (id) VALUES (7)")
    assert store.sql("SELECT count(*) FROM t, passing, brief").fetchall() == [(3,)]
    for name in ("passing", "brief"):
        with pytest.raises(duckdb.CatalogException):
            query_new_session(store, f"FROM {name}")


def test_drops_renames_and_alters_persist(store):
    store.sql("CREATE TABLE t AS SELECT 1 AS x; CREATE VIEW v AS FROM t; CREATE MACRO m() AS TABLE SELECT 1")
    store.sql("ALTER TABLE t ADD COLUMN y INTEGER DEFAULT 5; ALTER VIEW v RENAME TO w; DROP MACRO TABLE m")
    assert query_new_session(store, "FROM w") == [(1, 5)]
    store.sql("ALTER TABLE t RENAME TO u")
    assert sorted(store.manifest.entries) == ["relation:u", "relation:w"]
    store.sql("CREATE OR REPLACE TABLE t AS SELECT 2; CREATE TABLE IF NOT EXISTS t AS SELECT 3; TRUNCATE u")
    assert query_new_session(store, "FROM w") == [(2,)]
    assert query_new_session(store, "FROM u") == []
    store.sql("DROP TABLE t; DROP TABLE u; DROP VIEW w")
    assert not store.manifest.entries


def test_values_round_trip_exactly(store):
    values = """SELECT 170141183460469231731687303715884105727::HUGEINT AS a, INTERVAL 1 MICROSECOND AS b,
        [{n: 9007199254740993::HUGEINT}] AS c, 'x'::ENUM('x', 'y') AS d, 0.1::DOUBLE AS e, MAP {'k': 1.5} AS f,
        NULL AS g, [1, 2]::INTEGER[2] AS h"""
    store.sql(f"CREATE TABLE t AS {values}")
    assert query_new_session(store, "FROM t") == store.sql(values).fetchall()


def test_a_transaction_is_one_commit_or_none(store):
    store.sql("CREATE TABLE t AS SELECT 1 AS x")
    store.sql("BEGIN; INSERT INTO t VALUES (2); CREATE VIEW v AS FROM t; ROLLBACK")
    assert store.sql("FROM t").fetchall() == [(1,)]
    store.sql("BEGIN; INSERT INTO t VALUES (3); CREATE VIEW v AS FROM t; CREATE MACRO m() AS 4")
    assert query_new_session(store, "FROM t") == [(1,)]
    store.sql("COMMIT")
    assert query_new_session(store, "SELECT sum(x) + m() FROM v") == [(8,)]
    assert store.manifest.commit == 2


def test_a_conflicting_transaction_is_rejected(store):
    store.sql("CREATE TABLE t AS SELECT 1 AS x; BEGIN; INSERT INTO t VALUES (2)")
    query_new_session(store, "INSERT INTO t VALUES (3) RETURNING x")
    with pytest.raises(EpiduckError, match="Another process changed t"):
        store.sql("COMMIT")
    assert store.sql("FROM t").fetchall() == [(1,), (3,)]


@pytest.mark.parametrize(
    "statement",
    [
        "DELETE FROM samples",
        "update Samples set subject_id = 'x'",
        "INSERT INTO samples VALUES ('a', 'b')",
        "DROP TABLE samples",
        "DROP VIEW ingested.samples",
        "CREATE OR REPLACE TABLE samples AS SELECT 1",
        'CREATE VIEW "samples" AS SELECT 1',
        "ALTER TABLE samples ADD COLUMN x INTEGER",
        "TRUNCATE samples",
        "COPY samples FROM 'x.csv'",
    ],
)
def test_a_write_to_an_ingested_table_is_rejected_with_an_alternative(store, statement):
    with begin_transaction(store.root, "ingest") as transaction:
        sheet = LongSource(name="sheet", batches=[pa.table({"sample_id": ["s"]})])
        write_rows(transaction, "samples", ROW_KINDS["samples"], [sheet], False)
    with pytest.raises(EpiduckError, match="--replace"):
        store.sql(statement)
    assert store.sql("SELECT 'DELETE FROM samples', * FROM samples").fetchall() == [("DELETE FROM samples", "s", "s")]


def test_unsupported_objects_are_rejected(store):
    for statement in ("CREATE SEQUENCE s", "CREATE SCHEMA s", "CREATE TABLE ingested.t (x INTEGER)"):
        with pytest.raises(EpiduckError):
            store.sql(statement)
    assert not store.manifest.commit


def test_an_earlier_commit_opens_for_reading(store):
    store.sql("CREATE TABLE t AS SELECT 1; INSERT INTO t VALUES (2)")
    with epiduck.connect(store.root, commit=1) as earlier:
        assert earlier.sql("FROM t").fetchall() == [(1,)]
        with pytest.raises(EpiduckError, match="reading only"):
            earlier.sql("DELETE FROM t")
        assert earlier.sql("FROM t").fetchall() == [(1,)]


def test_a_store_can_move_and_have_any_name(store, tmp_path):
    store.sql("CREATE TABLE t AS SELECT 1 AS x")
    store.close()
    with epiduck.connect(store.root.rename(tmp_path / "it's [1] a=b*")) as moved:
        assert moved.sql("SELECT t.*, action FROM t, history").fetchall() == [(1, "sql")]


def test_a_pivot_runs(store):
    assert store.sql("PIVOT (SELECT 'a' AS k, 1 AS x) ON k USING sum(x)").fetchall() == [(1,)]
    store.sql("CREATE TABLE t AS PIVOT (SELECT 'a' AS k, 1 AS x) ON k USING sum(x)")
    assert query_new_session(store, "SELECT a FROM t") == [(1,)]


def test_a_stored_result_follows_a_transaction_and_a_temp_macro(store):
    store.sql("CREATE TABLE t AS SELECT 1 AS i; CREATE MACRO m(x) AS x; CREATE VIEW v AS SELECT m(sum(i)) FROM t")
    store.materialize(["v"])
    store.sql("BEGIN; INSERT INTO t VALUES (2); CREATE TABLE copied AS FROM v; COMMIT")
    assert store.sql("FROM copied").fetchall() == [(3,)]
    store.materialize()
    store.sql("BEGIN; ROLLBACK")
    assert store.synchronizer.fresh == {"v"}
    store.sql("CREATE TEMP MACRO m(x) AS -x")
    assert not store.synchronizer.fresh


def test_an_attached_database_may_use_the_stores_names(store):
    store.ingest("samples", {"sample_id": ["a"]})
    store.sql("ATTACH ':memory:' AS other; CREATE TABLE other.samples AS FROM samples")
    assert store.sql("SELECT sample_id FROM other.samples").fetchall() == [("a",)]


def test_an_index_can_be_dropped(store):
    store.sql("CREATE TABLE t AS SELECT 1 AS i; CREATE UNIQUE INDEX once ON t (i); DROP INDEX once")
    assert store.sql("INSERT INTO t VALUES (1); FROM t").fetchall() == [(1,), (1,)]


@pytest.mark.parametrize("statement", ["CREATE TABLE t (a VARCHAR COLLATE NOCASE)", "SET search_path = 'main'"])
def test_collations_and_search_path_changes_are_rejected(store, statement):
    with pytest.raises(EpiduckError, match="cannot keep"):
        store.sql(statement)


def test_the_command_prints_only_results(store, command):
    completed = command("sql", store.root, "-- a comment\nBEGIN; CREATE TABLE t AS SELECT 1", code=1)
    assert not completed.stdout
    assert "left open" in completed.stderr
    assert "\\n" not in command("sql", store.root, "EXPLAIN SELECT 1").stdout


def test_a_drop_leaves_the_built_ins(store):
    store.sql("DROP TABLE IF EXISTS expression; CREATE VIEW segments AS SELECT 1; DROP VIEW segments")
    with pytest.raises(EpiduckError, match="built in"):
        store.sql("DROP VIEW segments")
    assert store.sql("SELECT count(*) FROM segments, expression").fetchall() == [(0,)]


def test_a_saved_view_cannot_read_the_last_result(store, command):
    completed = command("repl", store.root, input="SELECT 1;\nCREATE VIEW v AS FROM _;\n", code=1)
    assert "changes with each result" in completed.stderr


@pytest.mark.parametrize("clock", ["localtimestamp", "get_current_timestamp()"])
def test_a_view_of_the_clock_is_not_stored(store, clock):
    store.sql(f"CREATE VIEW v AS SELECT {clock}")
    with pytest.raises(EpiduckError, match="cannot detect"):
        store.materialize("v")


def test_a_prepared_write_is_saved_each_time_it_is_executed(store):
    store.sql("CREATE TABLE t (id INTEGER); PREPARE add AS INSERT INTO t VALUES ($1); PREPARE total AS FROM t")
    store.sql("EXECUTE add(1); EXECUTE add(2)")
    assert store.sql("EXECUTE total").fetchall() == query_new_session(store, "FROM t") == [(1,), (2,)]


def test_show_tables_lists_no_private_view(store):
    store.sql("CREATE TABLE _mine AS SELECT 1")
    names = [name for (name,) in store.sql("show tables;").fetchall()]
    assert [name for name in names if name.startswith("_")] == ["_mine"]
    assert {"samples", "imprinted_snps"} <= set(names)
