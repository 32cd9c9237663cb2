"""Jobs on a store with withdrawn and readmitted samples."""

import pytest
from support.job_workspace import get_file_names

import epiduck


def test_a_withdrawn_sample_is_not_reingested(workspace):
    workspace.write_betas("PATIENT7.tsv", PATIENT7=0.25)
    workspace.write_betas("b.tsv", s2=0.5)
    workspace.run_job()
    with epiduck.connect(workspace.directory / "study") as store:
        store.withdraw("PATIENT7")
        store.vacuum()
    assert not [path for path in store.root.rglob("*.json*") if "PATIENT7" in path.read_text()]
    workspace.write_betas("PATIENT7.tsv", PATIENT7=0.75)
    workspace.run_job()
    assert workspace.read_means() == {"s2": 0.5}


def test_a_file_named_for_a_withdrawn_sample_can_be_corrected_and_is_redacted(workspace):
    workspace.write_betas("gone7_s2.tsv", gone7=0.25, s2=0.5)
    workspace.run_job()
    with epiduck.connect(workspace.directory / "study") as store:
        store.withdraw("gone7")
        workspace.write_betas("gone7_s2.tsv", gone7=0.25, s2=0.75)
        workspace.run_job()
        store.vacuum()
    assert workspace.read_means() == {"s2": 0.75}
    assert not [path for path in store.root.rglob("*.json*") if "gone7" in path.read_text()]


@pytest.mark.parametrize("run_between", [False, True])
def test_a_readmitted_sample_is_reingested(workspace, run_between):
    workspace.write_betas("s1.tsv", s1=0.25)
    workspace.write_betas("b.tsv", s2=0.5, s3=0.75)
    workspace.write_betas("c.tsv", s4=1)
    (workspace.directory / "sheets/sheet.csv").write_text("sample_id,tissue\ns1,tumour\ns2,normal\ns3,normal\n")
    workspace.run_job()
    original_means = workspace.read_means()
    with epiduck.connect(workspace.directory / "study") as store:
        store.withdraw("s1", "s2", "s3")
        assert not run_between or workspace.run_job().ingested == []
        store.readmit("s1", "s2")
    assert get_file_names(workspace.run_job(dry_run=True).ingested) == ["b.tsv", "s1.tsv", "sheet.csv"]
    workspace.run_job()
    assert workspace.read_means() == {name: original_means[name] for name in ("s1", "s2", "s4")}
    sample_rows = workspace.fetch_rows("SELECT sample_id, tissue FROM samples ORDER BY 1")
    assert sample_rows == [("s1", "tumour"), ("s2", "normal"), ("s4", None)]
    assert workspace.run_job().ingested == []


def test_readmission_with_replace_keeps_the_newest_file(workspace):
    workspace.edit_job('folder = "drop"', 'folder = "drop"\nreplace = true')
    workspace.write_betas("z.tsv", s1=0.25, s2=0.25)
    workspace.run_job()
    workspace.write_betas("a.tsv", s2=0.5)
    workspace.run_job()
    with epiduck.connect(workspace.directory / "study") as store:
        store.withdraw("s1")
        store.readmit("s1")
    workspace.run_job()
    assert workspace.read_means() == {"s1": 0.25, "s2": 0.5}
