"""Simulated and reference methylation as plain tables, for the tests of field defects and cell types."""

import numpy as np
import pandas as pd
import pyarrow as pa

COMPARISON = "'tissue', 'adjacent', 'normal'"


def read_tsv(path, **options):
    return pd.read_csv(path, sep="\t", **options)


def create_table(db, name, table):
    db.register("_given", table)
    db.execute(f"CREATE OR REPLACE TABLE {name} AS FROM _given")


def create_beta_table(db, name, frame, shuffle=None):
    """A long table from probes × samples, with its rows in random order if `shuffle` is a seed."""
    probe, sample = np.indices(frame.shape).reshape(2, -1)
    long = pa.table(
        {
            "probe_id": pa.array(frame.index, pa.string()).take(probe),
            "sample_id": pa.array(frame.columns, pa.string()).take(sample),
            "beta": pa.array(frame.to_numpy().ravel(), from_pandas=True),
        }
    )
    create_table(
        db, name, long if shuffle is None else long.take(np.random.default_rng(shuffle).permutation(len(long)))
    )


def simulate_cohort(seed, n_probes=1000, n_defects=0, n_normal=50, n_adjacent=42, heavy_tails=True, prefix="s"):
    """β and a sheet. The first `n_defects` probes are raised in a random quarter of the adjacent samples."""
    rng, n = np.random.default_rng(seed), n_normal + n_adjacent
    level = np.random.default_rng(0).choice([-2.5, 2.0], (n_probes, 1))
    level[:n_defects] = -2.5
    noise = rng.standard_t(3, (n_probes, n)) if heavy_tails else rng.normal(size=(n_probes, n))
    beta = 1 / (1 + np.exp(-level - 0.15 * noise))
    shape = (n_defects, n_adjacent)
    beta[:n_defects, n_normal:] += (rng.random(shape) < 0.25) * rng.uniform(0.1, 0.3, shape)
    beta[rng.random(beta.shape) < 0.005] = np.nan
    ids = [f"{prefix}{i:03}" for i in range(n)]
    sheet = pd.DataFrame(
        {"sample_id": ids, "subject_id": ids, "tissue": ["normal"] * n_normal + ["adjacent"] * n_adjacent}
    )
    return pd.DataFrame(beta, [f"cg{i:08}" for i in range(n_probes)], ids), sheet


def load_cohort(db, beta, sheet):
    create_beta_table(db, "methylation", beta)
    create_table(db, "samples", sheet)
    return beta, sheet


def load_hnscc(db, shared):
    directory = shared / "reference" / "field_defects"
    sheet = read_tsv(directory / "hnscc_samples.tsv")
    sheet["tissue"] = sheet["group"].map({"case": "adjacent", "control": "normal"})
    return load_cohort(db, read_tsv(directory / "hnscc_beta.tsv.gz", index_col=0), sheet)
