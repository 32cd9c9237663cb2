"""The store and the front ends: start-up, small batches, other sources, exports, jobs, and the demo."""

import os
import statistics
import sys
import time

import numpy as np
import pexpect
import pyarrow as pa
from harness import benchmark, measure_cpu_seconds

T_TEST = "FROM differential_methylation('tissue', 'tumour', 'normal', test := 'welch'{})"


def simulate_batch(probe_count, start, count):
    """A batch with missing values, whose sample ids do not sort in ingest order."""
    rng = np.random.default_rng(start)
    values = rng.random((count, probe_count), np.float32)
    values[rng.random(values.shape, np.float32) < 0.002] = np.nan
    columns = {make_sample_id(start + index): pa.array(values[index], from_pandas=True) for index in range(count)}
    return pa.table({"probe_id": np.char.add("cg", np.char.zfill(np.arange(probe_count).astype(str), 8)), **columns})


def make_sample_id(sample):
    return f"S{sample * 7919 % 10007:05}"


def create_store(run, probe_count, sample_count, store_name="store", batch_size=500):
    with run.open_store(store_name) as store:
        for start in range(0, sample_count, batch_size):
            store.ingest("methylation", simulate_batch(probe_count, start, min(batch_size, sample_count - start)))
        tissue = ["tumour" if index % 5 < 3 else "normal" for index in range(sample_count)]
        store.ingest(
            "samples", {"sample_id": [make_sample_id(index) for index in range(sample_count)], "tissue": tissue}
        )
    return run.directory / store_name


@benchmark
def time_start_up(run):
    path = create_store(run, *run.select_by_size((2_000, 12), (485_000, 92), (93_500, 2_000)))
    for label, query in (
        ("a count", "SELECT count(*) FROM samples"),
        ("one probe", "FROM methylation WHERE probe_id = 'cg00001000'"),
    ):
        timings = [run.time_command(f"`epiduck sql`: {label}, median of 5", "sql", path, query) for _ in range(5)]
        run.timings[-5:] = [sorted(timings, key=lambda timing: timing.wall)[2]]
    run.time_command(
        "`epiduck sql`: a t test of two lists",
        "sql",
        path,
        "SELECT welch_test([1, 2, 4, 9], [true, true, false, false])",
    )

    def measure_prompt():
        start_time, environment = (
            time.perf_counter(),
            os.environ | {"XDG_STATE_HOME": str(run.directory), "TERM": "xterm"},
        )
        with pexpect.spawn(sys.executable, ["-m", "epiduck", "repl", str(path)], env=environment) as child:
            child.expect("epiduck>")
            prompt_time = time.perf_counter()
            child.send("SELECT * FROM methylation;\r")
            child.expect(r"The first \d+ of")
            return prompt_time - start_time, time.perf_counter() - prompt_time

    latencies = [measure_prompt() for _ in range(5)]
    for label, seconds in zip(
        ("the prompt appears", "`SELECT * FROM methylation` answers"), zip(*latencies, strict=True), strict=True
    ):
        run.record_wall_time(f"REPL: {label}, median of 5", statistics.median(seconds))


@benchmark
def time_small_batches(run):
    probe_count, sample_count, batch_count = run.select_by_size(
        (2_000, 40, 10), (100_000, 1_000, 100), (485_000, 1_000, 100)
    )
    with run.open_store("alone") as store:
        store.ingest("methylation", simulate_batch(100, 0, 1), table="warm")
        batch = simulate_batch(probe_count, 0, 8)
        with run.time_block(f"8 samples of {probe_count:,} probes into an empty store") as first_ingest:
            store.ingest("methylation", batch)
    create_store(run, probe_count, sample_count, "dropped", sample_count)
    with run.open_store("dropped") as store:
        batch_seconds = []
        for start in range(sample_count, sample_count + 8 * batch_count, 8):
            batch = simulate_batch(probe_count, start, 8)
            batch_seconds.append(measure_cpu_seconds(lambda batch=batch: store.ingest("methylation", batch)))
    first_ingest.add_note(
        f"added to {sample_count:,} samples, over {batch_count} drops: "
        f"median {statistics.median(batch_seconds):.2f} s, "
        f"mean {statistics.mean(batch_seconds):.2f} s, most {max(batch_seconds):.2f} s of CPU"
    )
    total = sample_count + 8 * batch_count
    create_store(run, probe_count, total, "whole", total)
    t_test_query = f"""WITH s AS (
        SELECT sample_id, if(hash(sample_id) % 5 < 3, 'tumour', 'normal') AS tissue FROM samples)
        {T_TEST.format(", sheet := 's'")}"""
    for label, query in (("t test", t_test_query), ("SQL scan", "SELECT avg(beta) FROM methylation")):
        single_load = run.time_query(f"{label}, {probe_count:,} × {total:,} loaded at once", query, "whole")
        incremental = run.time_query(f"{label}, the same after {batch_count} drops", query, "dropped")
        incremental.add_note(f"{incremental.cpu / single_load.cpu:.2f}× the CPU time")


@benchmark
def time_streaming(run):
    probe_count, sample_count = run.select_by_size((2_000, 20), (485_000, 92), (935_000, 2_000))
    create_store(run, probe_count, sample_count, batch_size=250)
    size = f"{probe_count:,} × {sample_count:,}"
    run.time_query(f"t test, {size} from the store", T_TEST.format(""))
    run.time_query(f"iEVORA, {size} from the store", "FROM ievora('tissue', 'tumour', 'normal')")
    cte_probe_count = min(probe_count, 450_000_000 // sample_count)
    cte = f"WITH m AS (FROM methylation WHERE probe_id < 'cg{cte_probe_count:08}') "
    run.time_query(f"t test, {cte_probe_count:,} × {sample_count:,} from a CTE", cte + T_TEST.format(", source := 'm'"))


@benchmark
def time_exports(run):
    probe_count, sample_count = run.select_by_size((2_000, 12), (485_000, 24), (485_000, 240))
    path = create_store(run, probe_count, sample_count)
    size = f"{probe_count:,} × {sample_count}"
    run.time_command(f"export {size}, long Parquet", "export", path, "methylation", run.directory / "long.parquet")
    run.time_command(f"export {size}, long CSV", "export", path, "methylation", run.directory / "long.csv")
    wide = run.time_command(
        f"export {size}, TSV matrix", "export", path, "methylation", run.directory / "wide.tsv", "--wide"
    )
    row_count = min(probe_count, 20_000)
    r_seconds = run.measure_r(
        f"x <- matrix(signif(runif({row_count * sample_count}), 7), {row_count})",
        "write.table(x, 'r.tsv', sep = '\\t')",
    )
    wide.compare_with(
        f"R's write.table, scaled from {row_count:,} rows", r_seconds and r_seconds * probe_count / row_count
    )
    run.time_command(f"check {size}", "check", path)


@benchmark
def time_jobs(run):
    (input_directory := run.directory / "drop").mkdir()
    file_count = run.select_by_size(3, 300, 3_000)
    for index in range(file_count):
        (input_directory / f"{index}.tsv").write_text(
            f"probe_id\ts{index}\n" + "".join(f"cg{row}\t0.{row + index}\n" for row in range(500))
        )
    (job := run.directory / "job.toml").write_text(
        """store = "store"
        settle_seconds = 0
        sql = ["CREATE OR REPLACE VIEW means AS SELECT sample_id, avg(beta) AS mean FROM methylation GROUP BY ALL"]
        materialize = ["means"]
        ingest = [{kind = "methylation", folder = "drop"}]
        export = [{query = "means", path = "means.parquet"}]"""
    )
    run.time_command(f"a job's first run, {file_count:,} files", "run", job)
    run.time_command("a run with nothing new", "run", job)


@benchmark
def time_demo(run):
    if run.size != "paper":
        return
    cache = os.environ.get("EPIDUCK_CACHE")
    os.environ["EPIDUCK_CACHE"] = str(run.directory / "cache")
    try:
        run.time_command("the demo, compiling its kernels", "demo", run.directory / "first")
        run.time_command("the demo, once compiled", "demo", run.directory / "second")
        run.time_command(
            "the report of the demo's store", "report", run.directory / "second", run.directory / "report.html"
        )
    finally:
        os.environ.pop("EPIDUCK_CACHE") if cache is None else os.environ.update(EPIDUCK_CACHE=cache)
