"""Exports, read back by other programs."""

import csv
import gzip
import json

import duckdb
import pandas as pd
import polars as pl
import pyarrow.parquet as pq
import pytest

from epiduck.common.messages import EpiduckError


@pytest.fixture
def study(store, tmp_path):
    (tmp_path / "betas.tsv").write_text("probe_id\t007\ts2\ncg1\t0.8\t0.25\ncg2\tNA\t0.5\n")
    store.ingest("methylation", tmp_path / "betas.tsv")
    return store


ROWS = [("cg1", "007", pytest.approx(0.8)), ("cg1", "s2", 0.25), ("cg2", "s2", 0.5)]
QUERY = "SELECT probe_id, sample_id, beta FROM methylation"


@pytest.mark.parametrize("partition_by", [(), ["probe_id"], ["sample_id"]])
def test_parquet_reads_back_in_pandas_polars_and_duckdb(study, tmp_path, partition_by):
    path = tmp_path / "out.parquet"
    for _ in range(2):
        assert study.export(QUERY, path, partition_by=partition_by) == 3
    pattern = f"{path}/**/*.parquet" if partition_by else str(path)
    columns = ["probe_id", "sample_id", "beta"]
    assert sorted(pd.read_parquet(path)[columns].itertuples(index=False, name=None)) == ROWS
    assert sorted(pl.read_parquet(pattern).select(columns).rows()) == ROWS
    assert sorted(duckdb.sql(f"SELECT probe_id, sample_id, beta FROM '{pattern}'").fetchall()) == ROWS


def test_parquet_carries_its_provenance(study, tmp_path):
    study.sql("CREATE VIEW total AS SELECT sum(9007199254740993) AS n FROM methylation WHERE beta > 0.6")
    study.export("total", tmp_path / "total.parquet")
    assert pq.read_table(tmp_path / "total.parquet").to_pylist() == [{"n": 9007199254740993}]
    provenance = json.loads(pq.read_metadata(tmp_path / "total.parquet").metadata[b"epiduck"])
    assert [(origin["table"], len(origin["sha256"])) for origin in provenance["inputs"]] == [("methylation", 64)]
    assert provenance["commit"] == 2 and "beta > 0.6" in provenance["definitions"]["total"]


@pytest.mark.parametrize("source", ["methylation", QUERY])
def test_a_matrix_has_one_column_per_sample(study, tmp_path, source):
    study.export(source, tmp_path / "wide.tsv.gz", wide=True)
    assert (
        gzip.decompress((tmp_path / "wide.tsv.gz").read_bytes()) == b"probe_id\t007\ts2\ncg1\t0.8\t0.25\ncg2\t\t0.5\n"
    )
    study.ingest("methylation", tmp_path / "wide.tsv.gz")
    assert study.manifest.commit == 1


def test_a_matrix_refuses_two_values_for_a_cell(study, tmp_path):
    with pytest.raises(EpiduckError, match="several for 1, s2"):
        study.export("SELECT 1 AS one, sample_id, beta FROM methylation", tmp_path / "wide.csv", wide=True)


def test_spreadsheet_formulas_are_escaped(store, tmp_path):
    formulas, safe = ["=1+1", "+A1", "-2+3", "@SUM(A1)", " =A1", "\t=A1"], ["-", "+", "-0.5", "a=b", "HER2+", "x,\ny"]
    store.export(
        f'SELECT unnest(${json.dumps(formulas + safe).join(["$", "$$"])}::JSON::VARCHAR[]) AS "=x", -1 AS n',
        tmp_path / "t.csv",
    )
    with (tmp_path / "t.csv").open(newline="") as file:
        assert list(csv.reader(file)) == [
            ["'=x", "n"],
            *(["'" + x, "-1"] for x in formulas),
            *([x, "-1"] for x in safe),
        ]


def test_seg_bed_and_ped_read_back(store, tmp_path):
    segments = {
        "sample_id": ["s"],
        "chrom": ["chr1"],
        "start_pos": [1],
        "end_pos": [9],
        "n_markers": [3],
        "seg_mean": [-0.5],
    }
    people = {"family_id": ["f"] * 2, "individual_id": ["m", "c"], "father_id": ["0", "0"], "mother_id": ["0", "m"]}
    store.ingest("segments", segments)
    store.ingest("pedigree", {**people, "sex": ["female", "male"], "affected": [True, False]})
    for table, extension, text in (
        ("segments", "seg", "ID\tchrom\tloc.start\tloc.end\tnum.mark\tseg.mean\ns\tchr1\t1\t9\t3\t-0.5\n"),
        ("segments", "bed", "chr1\t0\t9\ts\t0\t.\n"),
        ("pedigree", "ped", "f\tm\t0\t0\t2\t2\nf\tc\t0\tm\t1\t1\n"),
    ):
        store.export(table, path := tmp_path / f"out.{extension}")
        assert path.read_text() == text
        if extension != "bed":
            assert store.ingest(table, path)[0].rows_stored == 0


def test_a_failed_export_leaves_the_old_file(study, tmp_path):
    (output_directory := tmp_path / "out").mkdir()
    (output_directory / "x.csv").write_text("old")
    with pytest.raises(duckdb.Error):
        study.export("SELECT if(range < 500000, 1, error('late')) FROM range(600000)", output_directory / "x.csv")
    assert [(path.name, path.read_text()) for path in output_directory.iterdir()] == [("x.csv", "old")]
    with pytest.raises(EpiduckError, match="not an earlier export"):
        study.export(QUERY, output_directory, partition_by=["probe_id"])
    with pytest.raises(EpiduckError, match="inside the store"):
        study.export(QUERY, study.root / "data" / "x.parquet")


@pytest.mark.parametrize(
    ("query", "options", "cause"),
    [
        ("SELECT 'g' AS gene, unnest(['a', 'A']) AS sample_id, 1 AS v", {"wide": True}, "differ only in letter case"),
        ("SELECT 'a' AS sample_id, 1 AS v", {"wide": True}, "requires a row key column"),
        ("SELECT 1 AS v", {"partition_by": "w"}, "no column w"),
    ],
)
def test_an_invalid_layout_is_rejected(store, tmp_path, query, options, cause):
    with pytest.raises(EpiduckError, match=cause):
        store.export(query, tmp_path / "out.parquet", **options)
