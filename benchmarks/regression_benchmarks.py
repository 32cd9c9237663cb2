"""Regression and survival analysis of many features, compared with an R loop over a subset of the same features."""

import numpy as np
import pandas as pd
import pyarrow as pa
from harness import benchmark

N_SAMPLES = 200
# R is timed on this many features, and its time is extrapolated.
R_FEATURE_COUNT = 500
R_SETUP = 'd <- read.csv("sheet.csv"); d$died <- d$died == 1; m <- as.matrix(read.table("m.txt"))'
COX = "coxph(Surv(t, died) ~ x + age, d)"
# Each model: its per-feature function, its aggregate, and R's call.
MODELS = {
    "Cox": ("survival('t', 'died', covariates := ['age'])", "cox_regression(t, died, m_value, [age])", COX),
    "linear": (
        "regression('t', covariates := ['age'])",
        "linear_regression(m_value, t, [age])",
        "summary(lm(x ~ t + age, d))",
    ),
    "logistic": (
        "regression('died', model := 'logistic', covariates := ['age'])",
        "logistic_regression(died, m_value, [age])",
        "glm(died ~ x + age, binomial, d)",
    ),
    "conditional logistic": (
        "regression('died', model := 'logistic', matched_by := 'ward', covariates := ['age'])",
        "conditional_logistic_regression(died, m_value, ward, [age])",
        "clogit(died ~ x + age + strata(ward), d)",
    ),
    "Kaplan–Meier": (None, "kaplan_meier(t, died AND m_value > 0).median", "survfit(Surv(t, died & x > 0) ~ 1, d)"),
    "log-rank": (None, "log_rank_test(t, died, m_value > 0)", "survdiff(Surv(t, died) ~ I(x > 0), d)"),
}


@benchmark
def time_many_fits(run):
    rng, feature_count = np.random.default_rng(1), run.select_by_size(100, 10_000, 100_000)
    ids = [f"S{index:03}" for index in range(N_SAMPLES)]
    sheet = {
        "sample_id": ids,
        "t": np.ceil(rng.exponential(60, N_SAMPLES)),
        "died": (rng.random(N_SAMPLES) < 0.4).astype(int),
    }
    sheet |= {"age": rng.integers(30, 85, N_SAMPLES), "ward": rng.integers(0, N_SAMPLES // 4, N_SAMPLES)}
    m_values = np.where(
        rng.random((feature_count, N_SAMPLES)) < 0.01, np.nan, rng.normal(0, 2, (feature_count, N_SAMPLES))
    )
    names, cells = [f"cg{index:08}" for index in range(feature_count)], dict(zip(ids, m_values.T, strict=True))
    with run.open_store() as store:
        store.ingest("samples", pa.table(sheet))
        store.ingest("methylation", pa.table({"probe_id": names, **cells}), scale="m")
        store.ingest("expression", pa.table({"gene": names, **cells}), scale="log")
    pd.DataFrame(sheet).to_csv(run.directory / "sheet.csv")
    np.savetxt(run.directory / "m.txt", m_values[:R_FEATURE_COUNT])

    def measure_r(call):
        seconds = run.measure_r(R_SETUP, f"for (i in seq_len(nrow(m))) {{ x <- m[i, ]; {call} }}", ["survival"])
        return seconds and seconds * feature_count / len(m_values[:R_FEATURE_COUNT])

    for model, (table_function, aggregate, call) in MODELS.items():
        peer_seconds, label = measure_r(call), f"{feature_count:,} {model} fits × {N_SAMPLES}"
        grouped = f"SELECT {aggregate} FROM methylation JOIN samples USING (sample_id) GROUP BY probe_id"
        run.time_query(f"{label}, as an aggregate", grouped).compare_with("R", peer_seconds)
        for assay in ("methylation", "expression") if table_function else ():
            timing = run.time_query(
                f"{label}, {assay}_{table_function.partition('(')[0]}()", f"FROM {assay}_{table_function}"
            )
            timing.compare_with("R", peer_seconds)
        if call == COX:
            coxph_fit_call = (
                "k <- !is.na(x); coxph.fit(cbind(x, d$age)[k, ], cbind(d$t, d$died)[k, ], NULL, NULL, NULL, "
            )
            timing.compare_with(
                "R's bare coxph.fit", measure_r(coxph_fit_call + "coxph.control(), NULL, 'efron', NULL, resid = FALSE)")
            )
    permutation_query = "FROM methylation_survival('t', 'died', covariates := ['age'], permutations := 9999)"
    run.time_query(f"{feature_count:,} Cox fits × {N_SAMPLES} with up to 9,999 permutations", permutation_query)
