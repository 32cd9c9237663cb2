"""The beta-binomial test of sequenced methylation, compared with DSS on the same counts."""

import numpy as np
import pyarrow as pa
from harness import benchmark
from scipy.special import expit

N_SAMPLES = 12
# DSS is timed on at most this many sites, and its time is extrapolated.
R_SITE_COUNT = 100_000
R_SETUP = """
x <- as.matrix(read.table("methylated.txt")); n <- as.matrix(read.table("depth.txt"))
ids <- colnames(x) <- colnames(n) <- paste0("s", 1:12)
counts <- BSseq(chr = rep("chr1", nrow(x)), pos = 200 * seq_len(nrow(x)), M = x, Cov = n, sampleNames = ids)
"""


@benchmark
def time_count_test(run):
    rng, site_count = np.random.default_rng(1), run.select_by_size(500, 100_000, 1_000_000)
    logits = rng.normal(rng.choice([-3, 2.2], (site_count, 1)), 0.9)
    depth = rng.poisson(20, (site_count, N_SAMPLES)) + 1
    methylated = rng.binomial(depth, expit(rng.normal(logits, 0.4, depth.shape)))
    ids, sites = [f"s{index:02}" for index in range(N_SAMPLES)], [f"chr1:{200 * i + 200}" for i in range(site_count)]
    cells = {"probe_id": np.repeat(sites, N_SAMPLES), "sample_id": np.tile(ids, site_count)}
    with run.open_store() as store:
        store.ingest("samples", pa.table({"sample_id": ids, "arm": list("aaaaaabbbbbb")}))
        store.ingest("methylation", pa.table(cells | {"beta": (methylated / depth).ravel(), "depth": depth.ravel()}))
    np.savetxt(run.directory / "methylated.txt", methylated[:R_SITE_COUNT], "%d")
    np.savetxt(run.directory / "depth.txt", depth[:R_SITE_COUNT], "%d")
    timing = run.time_query(f"{site_count:,} sites, 6 against 6", "FROM differential_methylation('arm', 'b', 'a')")
    seconds = run.measure_r(R_SETUP, "DMLtest(counts, ids[1:6], ids[7:12], ncores = 1)", ["DSS"])
    timing.compare_with("DSS's DMLtest", seconds and seconds * max(site_count / R_SITE_COUNT, 1))
