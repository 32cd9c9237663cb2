"""A stored result or job step is refreshed when anything that it reads changes, and never freezes an outside input."""

import pytest

import epiduck
from epiduck.common.messages import EpiduckError
from epiduck.store.catalog.definitions import list_definitions
from epiduck.store.catalog.dependencies import ALL_OBJECTS, find_dependencies
from epiduck.store.catalog.user_functions import UserFunctions


@pytest.fixture(scope="module")
def manifest(tmp_path_factory):
    with epiduck.connect(tmp_path_factory.mktemp("dependencies")) as store:
        store.sql(
            """BEGIN; CREATE TABLE t AS SELECT 1 AS x; CREATE TABLE u AS FROM t; CREATE TABLE csv AS FROM t;
            CREATE TABLE "my table" AS FROM t; CREATE VIEW v (y) AS FROM t;
            CREATE MACRO suffix(name) AS name || ' table';
            CREATE MACRO rows_of(a, relation := 'u') AS TABLE SELECT a, (x) AS b FROM query_table(relation);
            CREATE MACRO roll(n) AS n, (n, m) AS random(); COMMIT"""
        )
        return store.manifest


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("FROM v", {"v", "t"}),
        ("SELECT 'u' AS samples, x AS v FROM memory.main.T", {"t"}),
        ("WITH u AS (FROM t) FROM u", {"t"}),
        ("WITH u AS (FROM u) FROM u", {"u"}),
        ("WITH RECURSIVE r AS (SELECT 1 AS n UNION FROM r) FROM r", set()),
        ("FROM rows_of(1)", {"u"}),
        ("FROM rows_of(1, relation := t)", {"t"}),
        ("FROM rows_of(1, suffix('my'))", {"my table"}),
        ("FROM query('FROM ' || lower('V'))", {"v", "t"}),
        ("FROM query_table(['t', 'u'])", {"t", "u"}),
        ("FROM histogram(t, x)", {"t"}),
        ("SELECT age(DATE '2020-01-01', DATE '2010-01-01'), year(DATE '2020-01-01'), 1 + 2, roll(1)", set()),
        ("SELECT x.abs(), rank() OVER (), if(x > 1, 1, 2), nullif(x, 1), unnest([y FOR y IN [x]]) FROM t", {"t"}),
        ("CREATE TABLE p AS PIVOT (FROM t) ON x, abs(x) USING count(*)", {"p", "t"}),
        (
            "CREATE TEMP VIEW w AS FROM t; CREATE TEMP MACRO m(r) AS TABLE FROM query_table(r); FROM w, m('u')",
            {"t", "u"},
        ),
        ("UPDATE t SET x = (FROM u); DELETE FROM csv; INSERT INTO t FROM v -- done", {"t", "u", "csv", "v"}),
    ],
)
def test_the_relations_of_a_query_are_found_exactly(manifest, text, expected):
    dependencies = find_dependencies(text, manifest, UserFunctions())
    assert (dependencies.relations, dependencies.external_inputs) == (expected, [])


def test_a_function_reads_the_relations_in_its_arguments_and_defaults(manifest):
    default = find_dependencies("FROM ievora('a', 'b', 'c')", manifest, UserFunctions())
    assert {"methylation", "samples", "pedigree", "probes"} <= default.relations and "ievora" in default.functions
    named = find_dependencies(
        "FROM ievora('a', 'b', 'c', source := 'u', sheet := 'v')", manifest, UserFunctions()
    ).relations
    assert {"t", "u", "v"} <= named and "methylation" not in named


def test_every_built_in_depends_on_the_store_alone(manifest):
    for definition in (candidate for candidate in list_definitions() if candidate.is_public):
        dependencies = find_dependencies(definition.example, manifest, UserFunctions())
        # An example may name a table that only the demo store has, or draw its own random input.
        unexpected = [name for name in dependencies.external_inputs if not name.isidentifier()]
        assert [name for name in unexpected if name.removesuffix(")") not in definition.example] == [], definition.name
        assert dependencies.external_inputs or ALL_OBJECTS not in dependencies.relations


@pytest.mark.parametrize(
    "query",
    [
        "FROM list.csv",
        "FROM '~/list.csv'",
        'WITH "list.csv" AS (FROM \'list.csv\') FROM "list.csv"',
        "FROM query_table('list' || '.csv')",
        "FROM adjust_p('list.csv', p := 'x')",
        "FROM read_text('list.csv')",
        "SELECT ago(INTERVAL 1 DAY)",
        "SELECT age(TIMESTAMP '2020-01-01')",
        "SELECT d.age() FROM (SELECT TIMESTAMP '2020-01-01' AS d)",
        "SELECT current_setting('threads')",
        "SELECT table_name FROM information_schema.tables",
        "SELECT table_name FROM duckdb_tables",
        "FROM (SHOW TABLES)",
        "FROM range(9) USING SAMPLE 2",
        "FROM job_runs",
    ],
)
def test_a_view_with_an_input_outside_the_store_is_not_stored(store, tmp_path, monkeypatch, query):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "list.csv").write_text("x\n1\n")
    store.sql(f"CREATE TABLE csv AS SELECT 1; CREATE VIEW inner_view AS {query}; CREATE VIEW v AS FROM inner_view")
    with pytest.raises(EpiduckError, match="cannot detect"):
        store.materialize("v")


def test_unmatched_samples_follow_an_arriving_sample(store):
    store.ingest("samples", {"sample_id": ["s1", "s2"]})
    store.sql("CREATE VIEW v AS SELECT id FROM unmatched_samples ORDER BY ALL")
    for sample, expected in (("s1", [("s2",)]), ("s3", [("s2",), ("s3",)])):
        store.materialize("v")
        store.ingest("methylation", {"probe_id": ["cg1"], sample: [0.5]})
        assert store.sql("FROM v").fetchall() == expected


def test_a_later_macro_that_shadows_a_function_invalidates_a_result(store):
    store.sql("CREATE VIEW v AS SELECT sqrt(4)")
    store.materialize("v")
    assert store.sql("CREATE MACRO sqrt(x) AS -x; FROM v").fetchall() == [(-4,)]
