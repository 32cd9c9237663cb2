"""Regression on every feature: the same as the aggregates, and as R where it is installed."""

import re
import shutil
import subprocess

import duckdb
import numpy as np
import pandas as pd
import pytest
from pytest import approx
from support.heritability_data import create_tables, make_long_table, query_frame


@pytest.fixture
def cohort(db):
    """Probe 0 acts on every outcome, probe 1 is constant, and the others are noise."""
    rng, n = np.random.default_rng(1), 160
    m = rng.normal(size=(400, n))
    death, censoring_time = rng.exponential(np.exp(-m[0])), rng.exponential(2, n)
    sheet = {"sample_id": [f"S{index:03}" for index in range(n)], "age": 50 + 8 * m[0] + rng.normal(0, 8, n)}
    sheet |= {
        "t": np.ceil(10 * np.minimum(death, censoring_time)),
        "died": death < censoring_time,
        "sick": 1.5 * m[0] + rng.logistic(size=n) > 0,
    }
    sheet |= {"site": rng.choice(["a", "b", "c"], n), "z": rng.normal(size=n), "ward": np.arange(n) // 4}
    m[1], m[rng.random(m.shape) < 0.004] = 2.0, np.nan
    create_tables(db, samples=pd.DataFrame(sheet), methylation=make_long_table(m, sheet["sample_id"]))
    db.execute(
        "CREATE VIEW expression AS SELECT probe_id gene, sample_id, m_value AS value, 'log' scale FROM methylation"
    )
    db.execute("CREATE VIEW joined AS FROM methylation JOIN samples USING (sample_id)")


@pytest.mark.parametrize(
    ("screen", "aggregate"),
    [
        (
            "regression('age', covariates := ['site'], method := 'ols')",
            "linear_regression(m_value, age, covariates := [site = 'b', site = 'c'])",
        ),
        (
            "regression('sick', 'true', model := 'logistic', covariates := ['z'])",
            "logistic_regression(sick, m_value, [z])",
        ),
        (
            "regression('sick', model := 'logistic', matched_by := 'ward')",
            "conditional_logistic_regression(sick, m_value, ward)",
        ),
        ("survival('t', 'died', covariates := ['z'], strata := 'site')", "cox_regression(t, died, m_value, [z], site)"),
    ],
)
def test_screens_equal_aggregates_and_find_only_the_planted_feature(db, cohort, screen, aggregate):
    expected = query_frame(db, f"SELECT probe_id, unnest({aggregate}) FROM joined GROUP BY probe_id", "probe_id")
    for assay, key, scale in (("methylation", "probe_id", ", scale := 'm'"), ("expression", "gene", "")):
        actual = query_frame(db, f"FROM {assay}_{screen[:-1]}{scale})", key)
        for name in ("n", "estimate", "std_error", "p_value"):
            assert actual[name].to_numpy(float) == approx(expected[name].to_numpy(float), rel=1e-6, nan_ok=True)
        assert list(actual.index[actual.q_value < 1e-4]) == ["cg0000"] and re.search(
            "constant|not vary", actual.note["cg0001"]
        )


def test_permutation_p_depends_on_feature_key_not_row_index(db, cohort):
    call = "methylation_survival('t', 'died', covariates := ['z'], permutations := 499{})"
    actual = query_frame(db, f"FROM {call.format('')}", "probe_id")
    assert actual.p_permutation["cg0000"] == 0.002 and actual[["p_value", "p_permutation"]].corr().iloc[0, 1] > 0.9
    db.execute("CREATE VIEW later AS FROM methylation WHERE probe_id >= 'cg0200'")
    subset = query_frame(db, "FROM " + call.format(", source := 'later'"), "probe_id")
    assert list(subset.p_permutation) == list(actual.p_permutation[200:])


def test_text_outcomes_are_refused(db, cohort):
    with pytest.raises(duckdb.Error, match="must hold numbers, but has: a, b, c"):
        query_frame(db, "FROM methylation_regression('site')")


def test_survival_uses_one_sample_of_each_subject(db, cohort):
    db.execute("CREATE TABLE firsts AS FROM samples QUALIFY sample_id = min(sample_id) OVER (PARTITION BY ward)")
    db.execute("ALTER TABLE samples RENAME ward TO subject_id")
    actual, expected = (
        query_frame(db, f"FROM methylation_survival('t', 'died', sheet := '{sheet}')", "probe_id")
        for sheet in ("samples", "firsts")
    )
    assert actual.equals(expected) and actual.n.max() == 40


R_SCRIPT = """
library(survival); d <- read.csv("data.csv"); d$died <- as.logical(d$died); d$sick <- as.logical(d$sick)
linear <- coef(summary(lm(age ~ m_value + z, d)))[2, ]
logit <- glm(sick ~ m_value + z, binomial, d, control = list(epsilon = 1e-14))
curve <- survfit(Surv(t, died) ~ 1, d)
robust <- coxph(Surv(t, died) ~ m_value + z + strata(site), d, cluster = ward, eps = 1e-11)
cat(sprintf("%.15g", c(linear, coef(summary(logit))[2, c(1, 2, 4)], drop1(logit, test = "LRT")[2, 5],
    summary(curve)$table[7:9], curve$lower[5], curve$upper[5], summary(curve)$std.err[5],
    survdiff(Surv(t, died) ~ site + strata(sick), d)$chisq, sqrt(diag(robust$var)))))
"""


@pytest.mark.reference
@pytest.mark.skipif(not shutil.which("Rscript"), reason="needs R")
def test_lm_glm_survfit_and_survdiff_agree_with_r(db, cohort, tmp_path):
    db.execute("CREATE TABLE data AS FROM joined WHERE probe_id = 'cg0000' AND m_value IS NOT NULL")
    query_frame(db, "FROM data").to_csv(tmp_path / "data.csv")
    (tmp_path / "peer.R").write_text(R_SCRIPT)
    stdout = subprocess.run(["Rscript", "peer.R"], cwd=tmp_path, check=True, capture_output=True, text=True).stdout
    [(linear, logit, curve, ranks, cox)] = db.sql("""
        SELECT linear_regression(age, m_value, [z]), logistic_regression(sick, m_value, [z]), kaplan_meier(t, died),
               log_rank_test(t, died, site, strata := sick), cox_regression(t, died, m_value, [z], site, ward)
        FROM data""").fetchall()
    actual = [
        *(linear[name] for name in ("estimate", "std_error", "t", "p_value")),
        *(logit[name] for name in ("estimate", "std_error", "p_wald", "p_value")),
        *(curve[name] for name in ("median", "median_low", "median_high")),
        *(curve["curve"][4][name] for name in ("ci_low", "ci_high", "std_error")),
        ranks["statistic"],
        *cox["robust_std_errors"],
    ]
    assert actual == approx([float(text) for text in stdout.split()], rel=1e-5, abs=0)
