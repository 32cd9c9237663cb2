"""A user's NumPy function, beside the same NumPy in memory and as a plain DuckDB Arrow UDF."""

import numpy as np
import pyarrow as pa
import spread_function
from harness import benchmark, measure_cpu_seconds
from spread_function import compute_range, compute_spread

import epiduck


@benchmark
def time_feature_function(run):
    n_probes, n_samples = run.select_by_size((2_000, 20), (485_000, 200), (4_850_000, 200))
    rng = np.random.default_rng(0)
    columns = {f"s{index:03}": rng.random(n_probes, np.float32) for index in range(n_samples)}
    columns = {name: pa.array(values, mask=values < 0.005) for name, values in columns.items()}
    with run.open_store() as store:
        store.ingest("methylation", pa.table({"probe_id": [f"cg{index:08}" for index in range(n_probes)], **columns}))
        del columns
    query = "FROM compute_spread()"
    paths = run.directory / "store", query, run.directory / "spread.parquet"
    run.time_command(
        "a user's feature function, as a command", "export", *paths, "--functions", spread_function.__file__
    )
    if run.dry_run:
        return

    def compute_list_spread(lists):
        lists = lists.combine_chunks()
        offsets, flat = np.asarray(lists.offsets), np.asarray(lists.flatten(), float)
        block = np.full((len(lists), n_samples), np.nan)
        block[np.arange(n_samples) < np.diff(offsets)[:, None]] = flat
        return pa.array(compute_range(block))

    with epiduck.connect(run.directory / "store", functions=[compute_spread]) as store:
        store.sql(query).to_arrow_table()
        with run.time_block("a user's feature function") as timing:
            store.sql(query).to_arrow_table()
        scan = measure_cpu_seconds(lambda: store.sql("SELECT sum(beta) FROM methylation").fetchall())
        with run.time_block("read_matrix") as read_timing:
            matrix = store.read_matrix("methylation").to_numpy()
        read_timing.compare_with("a SQL scan", scan)
        timing.compare_with(
            "NumPy in memory plus a SQL scan", scan + measure_cpu_seconds(lambda: compute_range(matrix))
        )
        store.connection.create_function("list_spread", compute_list_spread, ["FLOAT[]"], "DOUBLE", type="arrow")
        plain_query = "SELECT probe_id, list_spread(list(beta)) FROM methylation GROUP BY probe_id"
        timing.compare_with("a plain Arrow UDF", measure_cpu_seconds(store.sql(plain_query).to_arrow_table))
