"""A directory with a job file, its input directories and its store."""

from pathlib import Path

import pyarrow.parquet as pq

import epiduck
from epiduck.jobs.runner import run_job

JOB_TOML = """
store = "study"
settle_seconds = 0
log = "log/runs.jsonl"
sql = ["CREATE OR REPLACE VIEW means AS SELECT sample_id, avg(beta) AS mean FROM methylation GROUP BY ALL"]
materialize = ["means"]

[[ingest]]
kind = "methylation"
folder = "drop"

[[ingest]]
kind = "samples"
folder = "sheets"

[[export]]
query = "means"
path = "out/means.parquet"
"""


class JobWorkspace:
    def __init__(self, directory):
        self.directory, self.job_path = directory, directory / "nightly.toml"
        (directory / "drop").mkdir()
        (directory / "sheets").mkdir()
        self.job_path.write_text(JOB_TOML)

    def write_betas(self, name, **betas):
        rows = [["probe_id", *betas], ["cg1", *betas.values()], ["cg2", *betas.values()]]
        (self.directory / "drop" / name).write_text("".join("\t".join(map(str, row)) + "\n" for row in rows))

    def edit_job(self, old, new):
        assert old in self.job_path.read_text()
        self.job_path.write_text(self.job_path.read_text().replace(old, new, 1))

    def run_job(self, exit_code=0, **options):
        record = run_job(self.job_path, **options)
        assert record.exit_code == exit_code, record
        return record

    def read_means(self):
        return dict(zip(*pq.read_table(self.directory / "out/means.parquet").to_pydict().values(), strict=True))

    def fetch_rows(self, query):
        with epiduck.connect(self.directory / "study") as store:
            return store.sql(query).fetchall()


def get_file_names(paths):
    return [Path(path).name for path in paths]
