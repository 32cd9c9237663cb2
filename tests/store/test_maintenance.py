"""Stored results, check, vacuum and withdrawal."""

import json

import duckdb
import pytest

import epiduck
from epiduck.common.messages import EpiduckError
from epiduck.store.catalog import results


def make_betas(**samples):
    return {"probe_id": ["cg1", "cg2"], **{name: [value, value] for name, value in samples.items()}}


def is_served_from_storage(store, view):
    store.refresh()
    return view in store.synchronizer.fresh


def test_a_stored_result_is_never_stale(store):
    store.ingest("methylation", make_betas(s1=0.25))
    store.sql(
        """CREATE MACRO scaled(x) AS 2 * x; CREATE TABLE shift AS SELECT 0 AS amount;
        CREATE VIEW inner_view AS SELECT scaled(sum(beta)) + (FROM shift) AS total FROM query_table('methylation');
        CREATE VIEW total AS FROM inner_view"""
    )
    for change, expected in (
        (lambda: None, 1),
        (lambda: store.ingest("methylation", make_betas(s2=0.5)), 3),
        (lambda: store.sql("CREATE OR REPLACE MACRO scaled(x) AS 4 * x"), 6),
        (lambda: store.sql("UPDATE shift SET amount = 1"), 7),
        (lambda: store.sql("CREATE OR REPLACE VIEW total AS SELECT -total FROM inner_view"), -7),
    ):
        change()
        assert not is_served_from_storage(store, "total")
        assert store.sql("FROM total").fetchall() == [(expected,)]
        assert store.materialize("total") == ["total"]
        assert is_served_from_storage(store, "total")
        assert store.sql("FROM total").fetchall() == [(expected,)]
    store.ingest("samples", {"sample_id": ["s1"], "age": [40]})
    assert store.materialize() == []
    store.sql("CREATE TEMP TABLE shift AS SELECT 100")
    assert not is_served_from_storage(store, "total")
    store.sql("DROP TABLE temp.shift; DROP VIEW total")
    assert results.list_result_names(store.manifest) == []


@pytest.mark.slow
def test_a_built_in_view_can_be_stored(demo_store):
    live = demo_store.sql("FROM imprinted_snps ORDER BY ALL").fetchall()
    demo_store.materialize("imprinted_snps")
    with epiduck.connect(demo_store.root) as reopened:
        assert "_udf" not in str(reopened.sql("EXPLAIN FROM imprinted_snps").fetchall())
        assert reopened.sql("FROM imprinted_snps ORDER BY ALL").fetchall() == live
        reopened.ingest("samples", {"sample_id": ["D001-N"], "tissue": ["tumour"]}, replace=True)
        assert reopened.sql("FROM imprinted_snps ORDER BY ALL").fetchall() != live


def test_a_view_with_an_external_input_is_not_materialized(store, tmp_path):
    (tmp_path / "x.csv").write_text("x\n1\n")
    for query in (f"FROM '{tmp_path}/x.csv'", "SELECT random()"):
        store.sql(f"CREATE OR REPLACE VIEW v AS {query}")
        with pytest.raises(EpiduckError, match="cannot detect"):
            store.materialize("v")


def test_check_names_a_damaged_or_missing_file(store):
    store.ingest("methylation", make_betas(s1=0.25))
    assert store.check() == []
    changed, missing = sorted((store.root / "data").iterdir())
    changed.write_bytes(changed.read_bytes()[:-9] + b"x" + changed.read_bytes()[-8:])
    missing.unlink()
    assert sorted(problem.split(".parquet ")[1] for problem in store.check()) == [
        "does not match its checksum.",
        "is missing.",
    ]


def test_vacuum_retains_leased_and_recent_commits(store):
    store.ingest("methylation", make_betas(s1=0.25))
    with epiduck.connect(store.root) as reader:
        pending = reader.sql("SELECT sum(beta) FROM methylation")
        store.ingest("methylation", make_betas(s1=0.5), replace=True)
        assert store.vacuum(grace_hours=0).retained_commits == [1]
        assert pending.fetchall() == [(0.5,)]
    assert store.vacuum().files == 0
    assert store.vacuum(grace_hours=0).files == 1
    assert store.check() == []
    assert store.sql("SELECT commit, action FROM history").fetchall() == [(1, "ingest"), (2, "ingest")]
    with pytest.raises(EpiduckError, match="vacuumed"):
        epiduck.connect(store.root, commit=1)


def test_a_withdrawn_sample_is_in_no_file_after_vacuum(store, tmp_path):
    withdrawn, subject = "SAMPLE-GONE", "SUBJECT-GONE"
    (tmp_path / f"{withdrawn}.tsv").write_text(
        "chrom\tpos\tref\talt\tref_count\talt_count\nchr1\t987654321\tA\tC\t5\t6\n"
    )
    store.ingest("allele-counts", tmp_path / f"{withdrawn}.tsv")
    store.ingest("methylation", make_betas(retained=0.25, **{withdrawn: 0.8125}))
    store.ingest("samples", {"sample_id": [withdrawn, "retained"], "subject_id": [subject, "child"], "age": [61, 30]})
    store.ingest(
        "pedigree",
        {"individual_id": [subject, "child"], "father_id": ["0", subject], "mother_id": ["0", "0"], "age": [61, 30]},
    )
    store.ingest(
        "segments",
        {
            "sample_id": [withdrawn, "retained"],
            "chrom": ["1"] * 2,
            "start_pos": [1, 1],
            "end_pos": [9, 9],
            "seg_mean": [1.0, 0.0],
        },
    )
    store.ingest("table", {"gene": ["g"], withdrawn: [1], "retained": [2]}, table="wide")
    store.sql("CREATE TABLE mine AS FROM methylation; CREATE VIEW v AS FROM methylation")
    store.sql("CREATE TABLE relatives AS FROM pedigree")
    store.materialize("v")
    store.withdraw(withdrawn)
    store.vacuum()
    assert store.check() == []
    for path in (path for path in store.root.rglob("*") if path.is_file()):
        text = str(duckdb.sql(f"FROM '{path}'").fetchall()) if path.suffix == ".parquet" else ""
        text += path.read_bytes().decode("latin-1")
        assert not any(trace in text for trace in (withdrawn, subject, "987654321", "0.8125")), path
    for table in ("methylation", "samples", "segments", "mine", "v"):
        assert store.sql(f"SELECT DISTINCT sample_id FROM {table}").fetchall() == [("retained",)]
    assert store.sql("FROM allele_counts").fetchall() == []
    [(father, _, age), (_, father_id, _)] = store.sql("SELECT individual_id, father_id, age FROM pedigree").fetchall()
    assert (father_id, age) == (father, None)
    assert store.ingest("methylation", make_betas(**{withdrawn: 0.5}))[0].withdrawn == [withdrawn]
    store.readmit(withdrawn)
    assert store.ingest("allele-counts", tmp_path / f"{withdrawn}.tsv")[0].added == [withdrawn]
    with pytest.raises(EpiduckError, match="no sample nobody"):
        store.withdraw("nobody")


def test_a_newer_format_is_rejected(store, command):
    store.sql("CREATE TABLE t AS SELECT 1")
    (store.root / "commits/00000002.json").write_text(json.dumps({"format": 2, "version": "9.0", "new": []}))
    assert "format 2, written by epiduck 9.0" in command("sql", store.root, "SELECT 1", code=1).stderr


def test_a_non_empty_directory_is_not_opened_as_a_store(tmp_path):
    (tmp_path / "thesis.docx").touch()
    with pytest.raises(EpiduckError, match="not a store"):
        epiduck.connect(tmp_path)
