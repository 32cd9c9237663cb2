"""Validation of job files."""

import pytest


@pytest.mark.parametrize(
    ("old", "new", "expected_message"),
    [
        ("materialize", "materialise", "Did you mean `materialize`"),
        ('["means"]', '["meens"]', "meens"),
        ('kind = "samples"', 'kind = "sample"', "[[ingest]] 2: unknown kind 'sample'"),
        ('"sheets"', '"shets"', "shets, which is not a directory"),
        ("settle_seconds = 0", 'settle_seconds = "soon"', "must be a number"),
        ("SELECT sample_id,", "SELECT SELECT", "syntax error"),
        ("means.parquet", "means.xlsx", "no format has this extension"),
        ("out/means.parquet", "drop/means.parquet", "would be ingested"),
        ("[[export]]", "[export]", "double brackets"),
        ('folder = "drop"', 'folder = "drop"\nsites = "some"', "heterozygous"),
        ('store = "study"', "store = study", "line 2"),
    ],
)
def test_an_invalid_job_file_is_rejected_before_any_step_runs(workspace, old, new, expected_message):
    workspace.write_betas("a.tsv", s1=0.25)
    workspace.edit_job(old, new)
    assert expected_message in workspace.run_job(exit_code=2).errors[0]
    assert not (workspace.directory / "study").exists()
