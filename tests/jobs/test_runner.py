"""Incremental runs, dry runs, locking and crash recovery."""

import json
import os
import shutil
import sys

import pytest
from support.job_workspace import get_file_names

from epiduck.jobs.state import make_state_key
from epiduck.store.format import locks
from epiduck.store.maintenance import restore_commit


def test_a_run_skips_unchanged_inputs_and_steps(workspace, command):
    workspace.write_betas("a.tsv", s1=0.25, s2=0.5)
    first = json.loads(command("run", workspace.job_path).stdout)
    assert (get_file_names(first["ingested"]), first["refreshed"]) == (["a.tsv"], ["sql", "means"])
    assert workspace.read_means() == {"s1": 0.25, "s2": 0.5}
    os.utime(workspace.directory / "drop/a.tsv")
    idle = workspace.run_job()
    assert (idle.ingested, idle.refreshed, idle.exported, idle.commit) == ([], [], [], first["commit"])
    (workspace.directory / "sheets/sheet.csv").write_text("sample_id,tissue\ns1,tumour\n")
    assert workspace.run_job().exported == []
    workspace.write_betas("b.tsv", s3=0.75)
    assert get_file_names(workspace.run_job().ingested) == ["b.tsv"]
    assert workspace.read_means() == {"s1": 0.25, "s2": 0.5, "s3": 0.75}
    assert workspace.fetch_rows("SELECT job, status, len(ingested) FROM job_runs") == [
        ("nightly", "ok", n) for n in (1, 0, 1, 1)
    ]
    assert len((workspace.directory / "log/runs.jsonl").read_text().splitlines()) == 4


def test_a_dry_run_changes_nothing(workspace):
    workspace.write_betas("a.tsv", s1=0.25)
    before = sorted(workspace.directory.rglob("*"))
    record = workspace.run_job(dry_run=True)
    assert (get_file_names(record.ingested), record.refreshed, get_file_names(record.exported)) == (
        ["a.tsv"],
        ["sql", "means"],
        ["means.parquet"],
    )
    assert sorted(workspace.directory.rglob("*")) == before


def test_a_new_sample_sheet_refreshes_dependent_results(workspace):
    workspace.edit_job("FROM methylation", "FROM methylation JOIN samples USING (sample_id) WHERE tissue = 'tumour'")
    workspace.write_betas("a.tsv", s1=0.25, s2=0.5)
    assert "tissue" in workspace.run_job(exit_code=4).errors[0]
    (workspace.directory / "sheets/one.csv").write_text("sample_id,tissue\ns1,tumour\n")
    workspace.run_job()
    assert workspace.read_means() == {"s1": 0.25}
    (workspace.directory / "sheets/two.csv").write_text("sample_id,tissue\ns2,tumour\n")
    workspace.run_job()
    assert workspace.read_means() == {"s1": 0.25, "s2": 0.5}


def test_a_concurrent_run_exits_as_busy(workspace):
    workspace.write_betas("a.tsv", s1=0.25)
    workspace.run_job()
    with locks.hold_lock(workspace.directory / "study", f"job-{make_state_key('nightly')}"):
        assert workspace.run_job(exit_code=5).status == "busy"


def test_sql_is_not_run_twice_after_a_crash(workspace, monkeypatch):
    workspace.edit_job(
        "sql = [", 'sql = ["CREATE TABLE IF NOT EXISTS n (n INT); INSERT INTO n SELECT count(*) FROM methylation", '
    )
    workspace.write_betas("a.tsv", s1=0.25)
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr("epiduck.jobs.scoring.ScoringRunner._mark_complete", lambda *_: sys.exit())
        workspace.run_job()
    workspace.run_job()
    assert workspace.fetch_rows("FROM n") == [(2,)]


@pytest.mark.parametrize("damage", ["empty files", "no directory"])
def test_a_run_survives_damaged_job_records(workspace, damage):
    workspace.write_betas("a.tsv", s1=0.25)
    workspace.run_job()
    for path in (directory := workspace.directory / "study/jobs").iterdir():
        path.write_text('{"job": "nigh' if path.suffix == ".jsonl" else "")
    if damage == "no directory":
        shutil.rmtree(directory)
    workspace.write_betas("b.tsv", s2=0.5)
    workspace.run_job()
    assert workspace.read_means() == {"s1": 0.25, "s2": 0.5}
    assert workspace.fetch_rows("SELECT status FROM job_runs") == [("ok",)]


def test_an_export_of_unmatched_samples_follows_an_arriving_sample(workspace):
    workspace.edit_job('query = "means"', 'query = "SELECT id, 1 FROM unmatched_samples"')
    workspace.write_betas("a.tsv", s1=0.25)
    workspace.run_job()
    workspace.write_betas("b.tsv", s2=0.5)
    workspace.run_job()
    assert workspace.read_means().keys() == {"s1", "s2"}


def test_files_that_a_restore_undid_are_ingested_again(workspace):
    workspace.write_betas("a.tsv", s1=0.25)
    commit = workspace.run_job().commit
    workspace.write_betas("b.tsv", s2=0.5)
    workspace.run_job()
    restore_commit(workspace.directory / "study", commit)
    assert get_file_names(workspace.run_job().ingested) == ["b.tsv"]
    assert workspace.read_means() == {"s1": 0.25, "s2": 0.5}
    assert workspace.run_job().ingested == []


def test_a_run_survives_a_truncated_old_manifest(workspace):
    workspace.write_betas("a.tsv", s1=0.25)
    workspace.run_job()
    (workspace.directory / "study/commits/00000001.json").write_text("{")
    workspace.write_betas("b.tsv", s2=0.5)
    workspace.run_job()
    assert workspace.read_means() == {"s1": 0.25, "s2": 0.5}
