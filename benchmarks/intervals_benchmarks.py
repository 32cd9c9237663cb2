"""Interval joins, compared with polars-bio and bioframe.

polars-bio requires an older pyarrow, so PEER_PYTHON may name the interpreter of another environment with the peers.
"""

import os
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from harness import benchmark

CHROMS = pa.array([f"chr{number + 1}" for number in range(22)])
OPERATIONS = {"interval_overlaps": "overlap", "interval_nearest": "nearest", "interval_coverage": "coverage"}

# Like the store, each peer reads Parquet and returns all columns of both sides. Reading is timed separately.
PEER_SCRIPT = """
import importlib.util, sys, time
peer, operation = sys.argv[1:]
names = "b" if operation == "merge" else "ab"
if not importlib.util.find_spec(peer):
    sys.exit(3)
if peer == "polars_bio":
    import polars, polars_bio
    wall_start, read_start = time.perf_counter(), time.process_time()
    tables = [polars.read_parquet(f"{name}.parquet") for name in names]
    run = lambda: getattr(polars_bio, operation)(*tables, output_type="polars.DataFrame")
else:
    import bioframe, pandas, pyarrow.dataset
    wall_start, read_start = time.perf_counter(), time.process_time()
    tables = [pandas.read_parquet(f"{name}.parquet").eval("start = start - 1") for name in names]
    options = {"how": "inner"} if operation == "overlap" else {}
    run = lambda: getattr(bioframe, operation.replace("nearest", "closest"))(*tables, **options)
start = time.process_time()
rows = len(run())
print(start - read_start, time.process_time() - start, time.perf_counter() - wall_start, rows)
"""


def measure_peer(run, name, operation):
    """CPU seconds of reading and of the operation, wall seconds of both, and its rows; None if it is not installed."""
    command = [os.environ.get("PEER_PYTHON", sys.executable), "-c", PEER_SCRIPT, name, operation]
    process = subprocess.run(command, cwd=run.directory, capture_output=True, text=True)
    if process.returncode == 3:
        return None
    process.check_returncode()
    *seconds, rows = process.stdout.split()[-4:]
    return *map(float, seconds), int(rows)


def simulate_positions(rng, size, is_sorted):
    chrom, pos = rng.integers(0, len(CHROMS), size), rng.integers(1, 130_000_000, size)
    order = np.lexsort((pos, chrom)) if is_sorted else slice(None)
    return CHROMS.take(chrom[order]), pos[order]


def compare_with_peers(run, is_sorted):
    rng, n_sites = np.random.default_rng(1), run.select_by_size(10_000, 10_000_000, 100_000_000)
    chrom, pos = simulate_positions(rng, n_sites, is_sorted)
    interval_chrom, start = simulate_positions(rng, n_sites // 10, is_sorted)
    end = start + (rng.lognormal(7, 1, len(start)) / run.select_by_size(1, 1, 10)).astype(int)
    store = run.open_store()
    store.ingest("table", {"chrom": chrom, "pos": pos}, table="sites")
    store.ingest("table", {"chrom": interval_chrom, "start_pos": start, "end_pos": end}, table="spans")
    for name, (names, *ends) in {"a": (chrom, pos, pos), "b": (interval_chrom, start, end)}.items():
        table = pa.table([names, *(positions.astype(np.int32) for positions in ends)], ["chrom", "start", "end"])
        pq.write_table(table, run.directory / f"{name}.parquet")
    shape = f"{n_sites:,} sites and {len(start):,} intervals, {'sorted' if is_sorted else 'shuffled'}"
    for function, operation in OPERATIONS.items():
        query = f"FROM {function}('sites', 'spans')"
        timing = run.time_query(f"{function}, {shape}", query)
        # bioframe is compared on overlap only. At `tenfold`, it and polars-bio's nearest run out of memory.
        fits_in_memory = run.size != "tenfold"
        enabled_peers = {
            "polars_bio": fits_in_memory or operation != "nearest",
            "bioframe": fits_in_memory and operation == "overlap",
        }
        for name in filter(enabled_peers.get, enabled_peers):
            if measurement := measure_peer(run, name, operation):
                read_seconds, cpu, wall, rows = measurement
                timing.compare_with(name.replace("_", "-"), read_seconds + cpu)
                timing.add_note(
                    f"{wall / timing.wall:.1f}× by wall time, and {read_seconds:.2g} s of its time is reading"
                )
                assert [(rows,)] == store.sql(f"SELECT count(*) {query}").fetchall()


@benchmark
def time_sorted_sites(run):
    compare_with_peers(run, is_sorted=True)
    timing = run.time_query("interval_merge of those intervals", "FROM interval_merge('spans')")
    for name in ("polars_bio", "bioframe"):
        if measurement := measure_peer(run, name, "merge"):
            timing.compare_with(name.replace("_", "-"), sum(measurement[:2]))


@benchmark
def time_shuffled_sites(run):
    compare_with_peers(run, is_sorted=False)
