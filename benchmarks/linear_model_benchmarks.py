"""The linear model of every feature, beside limma: with a subject effect, and on RNA-seq counts."""

import numpy as np
import pandas as pd
from harness import benchmark

N_SAMPLES = 200
# duplicateCorrelation fits each feature separately, so it is timed on a few and scaled.
CORRELATION_PEER_ROWS = 100


def ingest_study(run, kind, values, sheet, scale):
    sheet = pd.DataFrame({"sample_id": [f"s{index:03}" for index in range(N_SAMPLES)], **sheet})
    wide = pd.DataFrame(values, [f"f{index:08}" for index in range(len(values))], sheet.sample_id)
    with run.open_store() as store:
        store.ingest("samples", sheet)
        store.ingest(kind, wide.rename_axis("probe_id" if kind == "methylation" else "gene").reset_index(), scale=scale)
    sheet.to_csv(run.directory / "sheet.csv")


def export_matrix(run, values):
    """Return the R code that reads `values` as `y`, and the model matrix of arm and age as `design`."""
    values.T.astype(float).tofile(run.directory / "y.bin")
    matrix = f"matrix(readBin('y.bin', 'double', {values.size}), {len(values)})"
    return f"y <- {matrix}; s <- read.csv('sheet.csv'); design <- model.matrix(~ arm + age, s)"


@benchmark
def time_subject_effect(run):
    """50 subjects with 4 visits. epiduck reads incomplete data from disk; limma has complete data in memory."""
    size, rng = run.select_by_size(500, 100_000, 485_000), np.random.default_rng(0)
    subject = np.arange(N_SAMPLES) // 4
    values = rng.normal(0, 0.3, (size, N_SAMPLES // 4))[:, subject] + rng.normal(0, 0.2, (size, N_SAMPLES))
    setup = export_matrix(run, values[:CORRELATION_PEER_ROWS])
    values[rng.random(values.shape) < 0.005] = np.nan
    sheet = {"subject_id": subject.astype(str), "arm": np.where(subject % 2, "a", "b")}
    ingest_study(run, "methylation", values, sheet | {"age": rng.uniform(30, 80, N_SAMPLES)}, "m")
    peer = "rho <- duplicateCorrelation(y, design, block = s$subject_id)$consensus"
    peer += "; lmFit(y, design, block = s$subject_id, correlation = rho)"
    seconds = run.measure_r(setup, peer, ["limma", "statmod"])
    timing = run.time_query(f"subject effect, {size:,} × {N_SAMPLES}", "FROM fit_linear_model('~ arm + age')")
    name = f"duplicateCorrelation and lmFit, scaled from {CORRELATION_PEER_ROWS} probes"
    timing.compare_with(name, seconds and seconds * size / CORRELATION_PEER_ROWS)
    run.time_query("the same with method := 'limma'", "FROM fit_linear_model('~ arm + age', method := 'limma')")


@benchmark
def time_read_counts(run):
    size, rng = run.select_by_size(500, 20_000, 200_000), np.random.default_rng(0)
    means = rng.lognormal(4, 2, (size, 1)) * rng.uniform(0.5, 2, N_SAMPLES)
    counts = rng.poisson(means * rng.gamma(10, 0.1, means.shape))
    sheet = {"arm": np.resize(["a", "b"], N_SAMPLES), "age": rng.uniform(30, 80, N_SAMPLES)}
    ingest_study(run, "expression", counts, sheet, "counts")
    peer = "y <- calcNormFactors(DGEList(y[filterByExpr(y, group = s$arm), ])); eBayes(lmFit(voom(y, design), design))"
    seconds = run.measure_r(export_matrix(run, counts), peer, ["edgeR"])
    query = "FROM differential_expression('arm', 'a', 'b', covariates := ['age'])"
    timing = run.time_query(f"RNA-seq counts, {size:,} × {N_SAMPLES}", query)
    timing.compare_with("filterByExpr, TMM, voom, lmFit and eBayes in memory", seconds)
