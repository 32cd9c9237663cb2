"""How a job ingests invalid, incomplete, corrected and renamed files."""

import os

import pytest
from support.idat_data import simulate_design, simulate_scan, write_manifest, write_pair
from support.job_workspace import get_file_names

import epiduck
from epiduck.jobs import ingestion


def test_an_invalid_file_is_rejected_until_it_is_corrected(workspace):
    for number in range(4):
        workspace.write_betas(f"{number}.tsv", **{f"s{number}": "0.5x" if number == 2 else 0.5})
    for _ in range(2):
        [rejection] = workspace.run_job(exit_code=3).set_aside
        assert "2.tsv, line 2" in rejection["cause"] and "0.5x" in rejection["cause"]
    assert sorted(workspace.read_means()) == ["s0", "s1", "s3"]
    workspace.write_betas("2.tsv", s2=0.25)
    assert workspace.run_job().set_aside == []
    assert workspace.read_means()["s2"] == 0.25


def test_a_corrected_file_replaces_only_its_previous_version(workspace):
    workspace.write_betas("a.tsv", s1=0.25, typo=0.5)
    workspace.write_betas("b.tsv", s3=0.75)
    first = workspace.run_job().commit
    workspace.write_betas("a.tsv", s1=0.125, s2=0.5)
    workspace.run_job()
    assert workspace.read_means() == {"s1": 0.125, "s2": 0.5, "s3": 0.75}
    with epiduck.connect(workspace.directory / "study", commit=first) as earlier:
        assert earlier.sql("SELECT mean FROM means WHERE sample_id = 's1'").fetchall() == [(0.25,)]
    workspace.write_betas("a.tsv", s1=0.125, s3=0.5)
    workspace.write_betas("c.tsv", s2=0.0)
    assert get_file_names(rejection["file"] for rejection in workspace.run_job(exit_code=3).set_aside) == [
        "a.tsv",
        "c.tsv",
    ]
    assert workspace.read_means() == {"s1": 0.125, "s2": 0.5, "s3": 0.75}


def test_a_sample_split_over_files_keeps_the_parts_that_were_not_corrected(workspace):
    for name, probe in (("one.tsv", "cg1"), ("two.tsv", "cg2")):
        (workspace.directory / "drop" / name).write_text(f"probe_id\ts1\n{probe}\t0.5\n")
    workspace.run_job()
    (workspace.directory / "drop/two.tsv").write_text("probe_id\ts1\ncg2\t0.25\n")
    workspace.run_job()
    assert workspace.read_means() == {"s1": 0.375}


def test_a_partially_written_file_is_deferred(workspace, monkeypatch):
    workspace.write_betas("a.tsv", s1=0.25)
    workspace.run_job()
    workspace.edit_job("settle_seconds = 0", "settle_seconds = 60")
    workspace.write_betas("b.tsv", s2=0.5)
    os.utime(workspace.directory / "drop/b.tsv", (0, 0))
    assert get_file_names(workspace.run_job().waiting) == ["b.tsv"]
    workspace.edit_job("settle_seconds = 60", "settle_seconds = 0")
    original_ingest = ingestion.ingest_into

    def ingest_then_append(*arguments, **options):
        outcomes = original_ingest(*arguments, **options)
        with (workspace.directory / "drop/b.tsv").open("a") as file:
            file.write("cg3\t0.125\n")
        return outcomes

    with monkeypatch.context() as patch:
        patch.setattr(ingestion, "ingest_into", ingest_then_append)
        assert get_file_names(workspace.run_job().waiting) == ["b.tsv"]
    assert workspace.read_means() == {"s1": 0.25}
    workspace.run_job()
    assert workspace.read_means() == {"s1": 0.25, "s2": 0.375}


def test_samples_swapped_between_two_files_are_corrected_together(workspace):
    workspace.write_betas("a.tsv", s1=0.25)
    workspace.write_betas("b.tsv", s2=0.5)
    workspace.run_job()
    workspace.write_betas("a.tsv", s2=0.25)
    workspace.write_betas("b.tsv", s1=0.5)
    workspace.run_job()
    assert workspace.read_means() == {"s1": 0.5, "s2": 0.25}


def test_a_sample_is_retained_while_any_file_contains_it(workspace):
    workspace.write_betas("a.tsv", s1=0.25, s2=0.5)
    workspace.run_job()
    workspace.write_betas("b.tsv", s2=0.5)
    workspace.run_job()
    workspace.write_betas("a.tsv", s1=0.25)
    workspace.run_job()
    assert workspace.read_means() == {"s1": 0.25, "s2": 0.5}


def test_a_renamed_file_can_be_corrected(workspace):
    workspace.write_betas("a.tsv", s1=0.25)
    workspace.run_job()
    (workspace.directory / "drop/a.tsv").rename(workspace.directory / "drop/b.tsv")
    workspace.run_job()
    workspace.write_betas("b.tsv", s1=0.5)
    workspace.run_job()
    assert workspace.read_means() == {"s1": 0.5}


def test_a_corrected_sheet_preserves_values_from_other_sheets(workspace):
    sheets = workspace.directory / "sheets"
    (sheets / "a.csv").write_text("sample_id,tissue,age\ns1,normal,30\ns2,tumour,40\n")
    workspace.run_job()
    (sheets / "b.csv").write_text("sample_id,er\ns1,pos\ns2,neg\n")
    workspace.run_job()
    (sheets / "a.csv").write_text("sample_id,tissue\ns1,tumour\n")
    workspace.run_job()
    assert workspace.fetch_rows("FROM samples ORDER BY 1") == [("s1", "s1", "tumour", "pos"), ("s2", "s2", None, "neg")]


def test_a_plain_table_is_rebuilt_from_all_of_its_files(workspace):
    workspace.edit_job('kind = "samples"', 'kind = "table"\ntable = "lots"')
    for name, row in [("a", "a,1"), ("b", "b,1"), ("a", "a,2")]:
        (workspace.directory / f"sheets/{name}.csv").write_text(f"lot,n\n{row}\n")
        workspace.run_job()
    assert workspace.fetch_rows("FROM lots ORDER BY 1") == [("a", 2), ("b", 1)]


def test_a_sample_sheet_can_be_added_after_its_arrays(workspace):
    probes, controls = simulate_design(1500)
    write_manifest(workspace.directory / "manifest.csv", probes, controls)
    workspace.edit_job('kind = "methylation"', 'kind = "idat"\nmanifest = "manifest.csv"')
    write_pair(workspace.directory / "drop", "200000000001_R01C01", simulate_scan(probes, controls, 0)[0])
    workspace.run_job()
    for tissue in ("normal", "tumour"):
        sheet = f"Sample_Name,tissue,Sentrix_ID,Sentrix_Position\nA,{tissue},200000000001,R01C01\n"
        (workspace.directory / "drop/SampleSheet.csv").write_text(sheet)
        workspace.run_job()
        assert workspace.fetch_rows("SELECT DISTINCT tissue FROM means JOIN samples USING (sample_id)") == [(tissue,)]


def test_arrays_are_reingested_when_a_sheet_swaps_their_ids(workspace):
    probes, controls = simulate_design(1500)
    write_manifest(workspace.directory / "manifest.csv", probes, controls)
    workspace.edit_job('kind = "methylation"', 'kind = "idat"\nmanifest = "manifest.csv"')
    for row in (1, 2):
        write_pair(workspace.directory / "drop", f"200000000001_R0{row}C01", simulate_scan(probes, controls, row)[0])
    means = []
    for first, second in ("AB", "BA", "BC"):
        sheet = f"Sample_Name,Sentrix_ID,Sentrix_Position\n{first},200000000001,R01C01\n{second},200000000001,R02C01\n"
        (workspace.directory / "drop/SampleSheet.csv").write_text(sheet)
        workspace.run_job()
        assert workspace.read_means().keys() == {first, second}
        means.append([workspace.read_means()[first], workspace.read_means()[second]])
    assert means[1] == pytest.approx(means[0])
    assert means[2] == pytest.approx(means[0])
    assert not workspace.run_job().ingested


def test_a_later_run_can_add_another_file_of_a_stored_sample(workspace):
    drop = workspace.directory / "drop"
    (drop / "first.tsv").write_text("probe_id\ts1\ts2\ncg1\t0.25\t0.5\n")
    workspace.run_job()
    (drop / "second.tsv").write_text("probe_id\ts1\ncg2\t0.75\n")
    (drop / "other.tsv").write_text("probe_id\ts2\ncg1\t0.125\n")
    record = workspace.run_job(exit_code=3)
    assert (get_file_names(record.ingested), get_file_names(rejection["file"] for rejection in record.set_aside)) == (
        ["second.tsv"],
        ["other.tsv"],
    )
    assert workspace.read_means() == {"s1": 0.5, "s2": 0.5}
    (drop / "other.tsv").unlink()
    (drop / "first.tsv").unlink()
    (drop / "third.tsv").write_text("probe_id\ts1\ncg3\t1\n")
    assert "already holds" in workspace.run_job(exit_code=3).set_aside[0]["cause"]
    assert workspace.read_means() == {"s1": 0.5, "s2": 0.5}
