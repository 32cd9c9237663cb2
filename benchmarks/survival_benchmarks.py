"""Survival analyses of subjects, and the sample views of a wide clinical table."""

import numpy as np
import pandas as pd
from harness import benchmark


@benchmark
def time_models(run):
    rng, n = np.random.default_rng(1), run.select_by_size(200, 10_000, 100_000)
    frame = pd.DataFrame({"subject_id": [f"p{index}" for index in range(n)], "t": np.ceil(rng.exponential(900, n))})
    frame = frame.assign(died=rng.integers(0, 2, n), stage=rng.choice(list("abcd"), n), age=rng.integers(30, 85, n))
    frame.to_csv(run.directory / "clinical.csv", index=False)
    with run.open_store() as store:
        store.ingest("samples", run.directory / "clinical.csv")
    for call, peer in (
        ("fit_survival_model('t', 'died', '~ stage + age')", "cox.zph(coxph(Surv(t, died) ~ stage + age, d))"),
        ("estimate_survival('t', 'died', 'stage')", "survfit(f <- Surv(t, died) ~ stage, d); survdiff(f, d)"),
    ):
        timing = run.time_query(f"{call.partition('(')[0]}, {n:,} subjects", f"FROM {call}")
        timing.compare_with("R", run.measure_r('d <- read.csv("clinical.csv")', peer, ["survival"]))


@benchmark
def time_wide_sheet(run):
    rng, n, column_count = np.random.default_rng(1), run.select_by_size(50, 1_100, 9_000), 750
    patients = [f"TCGA-AA-{index:04}" for index in range(n)]
    columns = {f"c{index}": rng.random(n) if index % 2 else rng.choice(list("abc"), n) for index in range(column_count)}
    aliquots = {f"{patient}-01A-11R-A{index % 20:03}-07": [1.5] for index, patient in enumerate(patients)}
    with run.open_store() as store:
        store.ingest("samples", pd.DataFrame({"sample_id": [f"{patient}-01" for patient in patients], **columns}))
        store.ingest("expression", pd.DataFrame({"gene": ["g"], **aliquots}), scale="log")
    for view in ("samples", "subjects", "clinical_rows"):
        run.time_query(f"{view}, {n:,} TCGA ids × {column_count} columns", f"SELECT count(*) FROM {view}")
