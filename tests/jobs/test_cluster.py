"""A Dask cluster of separate processes gives exactly the results of one process."""

import json
import os
import shutil
import signal
import subprocess
import sys
from functools import partial

import pyarrow.parquet as pq
import pytest
from support.doc_examples import PROJECT_ROOT, parse_code_blocks

from epiduck.common import parallel
from epiduck.common.messages import EpiduckError
from epiduck.jobs.cluster import on_cluster
from epiduck.jobs.runner import run_job

distributed = pytest.importorskip("distributed")

QUERIES = {
    "imprinting": "FROM imprinting('tissue', 'normal') ORDER BY ALL",
    "marks": "FROM heritable_marks() ORDER BY ALL",
    "breakpoints": "FROM segment_cbs() ORDER BY ALL",
}


@pytest.fixture(scope="module")
def cluster():
    options = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with (
        distributed.LocalCluster(processes=True, **options) as local_cluster,
        distributed.Client(local_cluster) as client,
    ):
        yield client


@pytest.fixture
def study(demo_store):
    """The demo, with enough SNPs to make several slices."""
    demo_store.ingest(
        "allele-counts",
        demo_store.sql(
            """SELECT sample_id, chrom, pos + range AS pos, ref, alt, ref_count + range % 3 AS ref_count,
                alt_count, build
            FROM allele_counts SEMI JOIN (FROM samples WHERE tissue = 'normal') USING (sample_id),
                range(0, 20000, 500)"""
        ).to_arrow_table(),
        replace=True,
    )
    return demo_store


def count_executed_tasks(client):
    return sum(client.run(lambda dask_worker: dask_worker.state.executed_count).values())


@pytest.mark.slow
@pytest.mark.parametrize("name", QUERIES)
def test_results_are_equal_even_if_a_worker_is_killed(study, cluster, name):
    expected = study.sql(QUERIES[name]).to_arrow_table()
    cluster.wait_for_workers(2)
    worker_pids_to_kill = list(cluster.run(os.getpid).values())[:1]

    def kill_worker(label, done, total):
        if total > 2 and done == 0 and worker_pids_to_kill:
            os.kill(worker_pids_to_kill.pop(), signal.SIGKILL)

    with on_cluster(cluster.scheduler.address):
        initial_task_count = count_executed_tasks(cluster)
        assert study.sql(QUERIES[name]).to_arrow_table().equals(expected)
        assert count_executed_tasks(cluster) > initial_task_count + 2
        parallel.listeners.append(kill_worker)
        try:
            assert study.sql(QUERIES[name]).to_arrow_table().equals(expected)
        finally:
            parallel.listeners.remove(kill_worker)
    assert not worker_pids_to_kill


@pytest.mark.slow
def test_a_job_on_a_cluster_commits_its_results_once(study, cluster, tmp_path):
    expected = study.sql(QUERIES["breakpoints"]).to_arrow_table()
    study.sql(";".join(f"CREATE VIEW {name}_view AS {query}" for name, query in QUERIES.items()))
    (tmp_path / "job.toml").write_text(
        f"""store = "{study.root}"
        scheduler = "{cluster.scheduler.address}"
        materialize = {[f"{name}_view" for name in QUERIES]}
        [[export]]
        query = "breakpoints_view"
        path = "out.parquet"
        """
    )
    record = run_job(tmp_path / "job.toml")
    assert (record.status, record.commit) == ("ok", study.manifest.commit + 1)
    assert pq.read_table(tmp_path / "out.parquet").to_pylist() == expected.to_pylist()


def test_an_invalid_address_is_reported():
    with (
        pytest.raises(EpiduckError, match="Cannot connect to a Dask scheduler at nonsense://"),
        on_cluster("nonsense://x"),
    ):
        pass


@pytest.mark.slow
def test_the_tutorial_on_users_functions_runs_as_printed_and_on_a_cluster(demo_path, cluster, command, tmp_path):
    shutil.copytree(demo_path, tmp_path / "demo")
    notebook, lab, shell, job = (block.code for block in parse_code_blocks(PROJECT_ROOT / "docs/own-functions.md"))
    run = partial(subprocess.run, cwd=tmp_path, check=True, stdout=subprocess.PIPE, text=True)

    def run_nightly_job(text):
        (tmp_path / "job.toml").write_text(text)
        record = json.loads(command("run", tmp_path / "job.toml").stdout)
        return record["refreshed"], pq.read_table(tmp_path / "spreads.parquet").sort_by("gene")["spread"].to_numpy()

    assert "[5 rows x" in run([sys.executable, "-c", notebook]).stdout
    (tmp_path / "lab.py").write_text(lab)
    assert "spread" in run(["sh", "-ec", f'epiduck() {{ "{sys.executable}" -m epiduck "$@"; }}\n{shell}']).stdout
    refreshed, spreads = run_nightly_job(job)
    assert refreshed == [] and spreads.min() > 0

    # The edit adds a numba kernel, and enough features for several blocks.
    kernel = "\nimport numba\n@numba.njit\ndef triple(x):\n    return 3 * x\n"
    (tmp_path / "lab.py").write_text(lab.replace("factor * (", "triple(factor) * (") + kernel)
    refreshed, tripled = run_nightly_job(job)
    assert refreshed == ["spreads"] and tripled == pytest.approx(3 * spreads)
    command("sql", tmp_path / "demo", """CREATE OR REPLACE VIEW spreads AS
        WITH copies AS (SELECT * REPLACE (gene || '_' || range AS gene) FROM expression, range(12))
        FROM compute_spread(source := 'copies', factor := 2)""", "--functions", tmp_path / "lab.py")  # fmt: skip
    cluster.wait_for_workers(2)
    initial_task_count = count_executed_tasks(cluster)
    _, copied = run_nightly_job(f'scheduler = "{cluster.scheduler.address}"\n{job}')
    assert sorted(copied) == sorted([*tripled] * 12) and count_executed_tasks(cluster) > initial_task_count + 2
