"""Small inputs for the tests of copy number."""

import numpy as np
import pyarrow as pa

COMPARISON = "'tissue', 'adjacent', 'normal'"
IS_CASE = np.arange(72) < 32
TISSUES = np.where(IS_CASE, "adjacent", "normal")
ELASTIC_NET_ARGUMENTS = f"{COMPARISON}, log_ratios := 'log_ratios', alphas := [0.3, 0.9], max_features := 60"


def create_table(db, name, columns):
    db.register("_given", pa.table(columns))
    db.execute(f"CREATE OR REPLACE TABLE {name} AS FROM _given")
    db.unregister("_given")


def make_sample_ids(count):
    return [f"s{index:03}" for index in range(count)]


def make_long_columns(keys, values, value):
    """Features × samples as long columns."""
    feature, sample = np.divmod(np.arange(values.size), values.shape[1])
    columns = {key: pa.array(column).take(feature) for key, column in keys.items()}
    cells = pa.array(values.ravel(), from_pandas=True)
    return {"sample_id": pa.array(make_sample_ids(values.shape[1])).take(sample), **columns, value: cells}


def create_log_ratios(db, values, per_chromosome=None):
    """From markers × samples. A marker's position is its number on its chromosome, from 1."""
    values = np.asarray(values, float).reshape(len(values), -1)
    chrom, pos = np.divmod(np.arange(len(values)), per_chromosome or len(values))
    create_table(
        db,
        "log_ratios",
        make_long_columns({"chrom": [f"chr{c + 1}" for c in chrom], "pos": pos + 1}, values, "log2_ratio"),
    )


def create_sheet(db, tissues, **columns):
    ids = make_sample_ids(len(tissues))
    create_table(db, "samples", {"sample_id": ids, "subject_id": ids, "tissue": list(tissues), **columns})


def create_segmented_genes(db, means):
    """From genes × samples: a segment for each gene of each sample, and none where the mean is NaN."""
    start = np.arange(len(means)) * 1000 + 1
    positions = {"chrom": ["chr1"] * len(means), "start_pos": start, "end_pos": start + 999}
    create_table(db, "genes", {"gene": [f"G{index:03}" for index in range(len(means))], **positions})
    create_table(db, "segments", make_long_columns(positions, means, "seg_mean"))
    db.execute("DELETE FROM segments WHERE seg_mean IS NULL")


def query_auc(db, call):
    return db.sql(f"SELECT auc(score, is_case).auc FROM {call}").fetchall()[0][0]
