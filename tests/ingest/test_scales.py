"""Scales that are easily confused."""

import numpy as np
import pandas as pd
import pytest
from support.ingest_files import (
    fetch_sorted_rows,
    write_table,
)

from epiduck.common.messages import EpiduckError

rng = np.random.default_rng(1)
DEPTHS, LENGTHS = np.array([0.4, 0.7, 1, 1.3, 2, 2.5]), rng.lognormal(0.7, 0.6, (5_000, 1))
MEANS = rng.lognormal(3.5, 2.5, LENGTHS.shape)
COUNTS = rng.poisson(MEANS * rng.gamma(8, 1 / 8, (len(MEANS), len(DEPTHS))) * DEPTHS)
SHARED = np.where(rng.random(LENGTHS.shape) < 0.75, COUNTS * rng.uniform(0.7, 1.3, COUNTS.shape), COUNTS)
SIGNALS = 2 ** (rng.normal(7, 2, LENGTHS.shape) + rng.normal(0, 0.3, COUNTS.shape))

MATRICES = {
    "Salmon's counts": (SHARED.round(3), "counts"),
    "RSEM's counts": (SHARED.round(2), "counts"),
    "the expressed genes of Salmon's": (SHARED[SHARED.min(axis=1) > 5], None),
    "counts scaled by length": (COUNTS * rng.uniform(0.8, 1.2, COUNTS.shape), None),
    "the highly expressed of those": ((COUNTS * rng.uniform(0.8, 1.2, COUNTS.shape))[COUNTS.min(axis=1) > 40], None),
    "counts over size factors": (COUNTS / (DEPTHS * 1.0137), None),
    "TPM": ((COUNTS / LENGTHS / (COUNTS / LENGTHS).sum(axis=0) * 1e6).round(2), "linear"),
    "FPKM": ((COUNTS / LENGTHS / DEPTHS / 20).round(1), "linear"),
    "an array's signals": (SIGNALS.round(1), "linear"),
    "their logs": (np.log2(SIGNALS), "log"),
}


@pytest.mark.parametrize("name", MATRICES)
def test_fractions_are_recognised_or_rejected(store, name):
    values, scale = MATRICES[name]
    matrix = pd.DataFrame(values, [f"G{index}" for index in range(len(values))], list("abcdef"))
    if not scale:
        with pytest.raises(EpiduckError, match=r"--scale counts if .* --scale linear if"):
            store.ingest("expression", matrix)
    store.ingest("expression", matrix, scale=None if scale else "counts")
    assert fetch_sorted_rows(store, "SELECT DISTINCT scale FROM expression") == [(scale or "counts",)]


def test_percentages_beside_counts_are_divided_once(store, tmp_path):
    store.ingest("methylation", write_table(tmp_path, "a.cov", "chr1 10 10 75 3 1\nchr1 20 20 0 0 2"), scale="percent")
    assert fetch_sorted_rows(store, "SELECT probe_id, beta FROM methylation") == [("chr1:10", 0.75), ("chr1:20", 0)]
