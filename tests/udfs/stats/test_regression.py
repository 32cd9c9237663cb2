"""Regression and survival aggregates against R, on planted effects, on noise, and on degenerate input."""

import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pytest import approx
from scipy import stats
from sklearn.linear_model import LogisticRegression

from epiduck.udfs.stats.regression.fitting import fit_logistic


def fetch_scalar(db, call, source=""):
    return db.sql(f"SELECT {call} {source}").fetchall()[0][0]


def iter_reference_cases(db, shared, name):
    directory = shared / "reference" / "heritability"
    for _, rows in pd.read_csv(directory / name, sep="\t").groupby("case_id"):
        case = rows.iloc[0]
        db.register("data", pd.read_csv(directory / f"{case.data}.tsv.gz", sep="\t"))
        yield case, rows, f"covariates := [{case.adjust if pd.notna(case.adjust) else ''}]"


def assert_matches(fit, case, rows):
    assert (fit["n"], fit["events"], fit["note"]) == (case.n, case.events, None)
    assert fit["coefficients"] == approx(list(rows.coef), rel=1e-6)
    assert fit["std_errors"] == approx(list(rows.se), rel=1e-6)
    logliks = [fit["loglik_zero"], fit["loglik_reduced"], fit["loglik"], fit["lrt"]]
    assert logliks == approx([case.loglik_zero, case.loglik_reduced, case.loglik_full, case.lrt], abs=1e-6)
    assert fit["p_value"] == approx(case.lrt_p, rel=1e-5, abs=0)


def test_cox_matches_r(db, shared):
    for case, rows, covariates in iter_reference_cases(db, shared, "coxph_expected.tsv"):
        options = "".join(f", {name} := {case[name]}" for name in ("strata", "cluster") if pd.notna(case[name]))
        call = f"cox_regression({case.time}, {case.event}, {case.tested}, {covariates}, ties := '{case.ties}'{options})"
        fit = fetch_scalar(db, call, "FROM data")
        assert_matches(fit, case, rows)
        if pd.notna(case.cluster):
            assert fit["robust_std_errors"] == approx(list(rows.robust_se), rel=1e-6)
        if pd.notna(case.robust_score_chisq):
            assert fit["robust_score"] == approx(case.robust_score_chisq, rel=1e-6)


def test_conditional_logistic_matches_r(db, shared):
    for case, rows, covariates in iter_reference_cases(db, shared, "clogit_expected.tsv"):
        call = f'conditional_logistic_regression("case", {case.tested}, {case.strata}, {covariates})'
        assert_matches(fetch_scalar(db, call, "FROM data"), case, rows)


@pytest.mark.parametrize("ridge", [0.0, 3.0])
def test_logistic_fit_takes_a_ridge_and_fractional_targets(ridge):
    rng = np.random.default_rng(1)
    x, y = rng.normal(size=(80, 3)) * [1, 5, 0.2] + 2, rng.uniform(size=80)
    peer = LogisticRegression(alpha=ridge, tol=1e-12, solver="newton-cholesky")
    peer.fit(np.vstack([x, x]), np.repeat([1, 0], 80), np.concatenate([y, 1 - y]))
    assert fit_logistic(x, y, ridge) == approx([*peer.intercept_, *peer.coef_[0]], rel=1e-6)


def test_linear_regression_survives_a_large_offset(db):
    rng = np.random.default_rng(2)
    x = rng.normal(size=30) + 1e7
    y = 2 * x + rng.normal(size=30)
    fit, peer = (
        fetch_scalar(db, f"linear_regression({y.tolist()}::DOUBLE[], {x.tolist()}::DOUBLE[])"),
        stats.linregress(x, y),
    )
    actual = [fit[name] for name in ("estimate", "std_error", "intercept", "p_value", "r_squared")]
    assert actual == approx([peer.slope, peer.stderr, peer.intercept, peer.pvalue, peer.rvalue**2], rel=1e-6, abs=0)


@pytest.mark.parametrize(
    ("call", "reason", "tested"),
    [
        ("linear_regression([1, 2, 4], [5, 5, 5])", "constant", False),
        ("linear_regression([2, 2, 2], [1, 2, 3])", "outcome is constant", False),
        ("linear_regression([1, 2], [3, 5])", "degrees of freedom", False),
        ("linear_regression([0.2, 0.4, 0.6], [1, 2, 3])", "exact", False),
        ("linear_regression([1, 5, 2, 4], [1, 2, 3, 4], covariates := [[2], [4], [6], [8]])", "follows from", False),
        ("linear_regression([NULL, 1], [1, NULL])", "no complete rows", False),
        ("linear_regression([]::DOUBLE[], []::DOUBLE[])", "no complete rows", False),
        ("linear_regression(NULL::DOUBLE[], [1, 2])", "no complete rows", False),
        ("logistic_regression([0, 0, 1, 1], [1, 2, 3, 4])", "separation", True),
        ("logistic_regression([0, 0, 1, 1], [1, 2, 2.001, 4])", "separation", True),
        ("logistic_regression([0, 1, 0, 1, 1], [0, 0, 0, 1, 1])", "separation", True),
        ("logistic_regression([1, 1, 1], [1, 2, 3])", "outcome is constant", False),
        ("conditional_logistic_regression([1, 0, 1, 0], [2, 1, 5, 3], [1, 1, 2, 2])", "separation", True),
        ("conditional_logistic_regression([1, 0, 1, 0], [2, 2, 5, 5], [1, 1, 2, 2])", "constant", False),
        ("cox_regression([1, 2, 3, 4], [1, 1, 1, 1], [4, 3, 2.99, 1])", "separation", True),
        ("cox_regression([1, 2, 3], [0, 0, 0], [1, 3, 2])", "no events", False),
        ("cox_regression([1], [1], [1])", "constant", False),
        ("log_rank_test([1, 2], [1, 1], ['a', 'a'])", "two arms", False),
    ],
)
def test_degenerate_input_gives_the_reason(db, call, reason, tested):
    fit = fetch_scalar(db, call)
    assert reason in fit["note"]
    assert (fit["p_value"] is not None) == tested
    assert fit.get("std_error") is None


def test_separation_keeps_the_limit_of_the_likelihood_ratio(db):
    assert fetch_scalar(db, "logistic_regression([0, 0, 1, 1], [1, 2, 3, 4]).lrt") == approx(8 * np.log(2))
    assert fetch_scalar(db, "cox_regression([1, 2, 3, 4], [1, 1, 1, 1], [4, 3, 2.99, 1]).lrt") == approx(2 * np.log(24))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("cox_regression([1, 2], [1, 2], [1, 2])", "event has the value 2"),
        ("logistic_regression([1, 2], [1, 2])", "y has the value 2"),
        ("linear_regression([1, 2, 3], [1, 2])", "x has 2 elements"),
        ("linear_regression([1, 2], [1, 2], covariates := [[1], [1, 2]])", "one length"),
        ("cox_regression([1, 2], [1, 1], [1, 2], cluster := [1, 2], permutations := 9)", "cluster"),
    ],
)
def test_invalid_input_raises_specific_errors(db, call, message):
    with pytest.raises(duckdb.Error, match=message):
        fetch_scalar(db, call)


def simulate_outcomes(groups, n, effect, seed):
    rng = np.random.default_rng(seed)
    size = groups * n
    z = rng.normal(size=size)
    x = 0.6 * z + rng.normal(size=size)
    eta = effect * x + 0.5 * z
    death, censoring_time = rng.exponential(np.exp(-eta)), rng.exponential(2, size)
    utility = (eta + rng.gumbel(size=size)).reshape(-1, 2)
    columns = {"g": np.arange(size) // n, "pair": np.arange(size) // 2, "site": np.arange(size) % 3, "z": z}
    columns |= {"x": np.where(rng.uniform(size=size) < 0.03, np.nan, x), "y": eta + rng.normal(size=size)}
    columns |= {"sick": eta + rng.logistic(size=size) > 0, "chosen": (utility == utility.max(1)[:, None]).ravel()}
    return pd.DataFrame(
        columns | {"t": np.ceil(np.minimum(death, censoring_time) * 20), "died": death < censoring_time}
    )


MODELS = [
    "linear_regression(y, x, covariates := [z])",
    "logistic_regression(sick, x, covariates := [z])",
    "conditional_logistic_regression(chosen, x, pair, covariates := [z])",
    "cox_regression(t, died, x, covariates := [z], strata := site)",
]


@pytest.mark.parametrize("call", MODELS)
def test_planted_effect_is_found_in_any_row_order(db, call):
    data = simulate_outcomes(3, 3000, 0.5, 3)
    fits = []
    for rows in (data, data.sample(frac=1, random_state=1)):
        db.register("data", rows)
        fits.append([fit for (fit,) in db.sql(f"SELECT {call} FROM data GROUP BY g ORDER BY g").fetchall()])
    assert fits[0] == fits[1]
    assert all(abs(fit["estimate"] - 0.5) < 3.5 * fit["std_error"] < 0.25 for fit in fits[0])


@pytest.mark.parametrize(
    "p",
    [
        *(f"{call}.p_value" for call in MODELS),
        "cox_regression(t, died, x, covariates := [z], strata := site, permutations := 199).p_permutation",
        "log_rank_test(t, died, site).p_value",
    ],
)
def test_noise_holds_the_level(db, p):
    db.register("data", simulate_outcomes(2100, 120, 0.0, 4))
    actual = np.array(db.sql(f"SELECT {p} FROM data GROUP BY g").fetchall()).ravel()
    assert 0.035 < (actual <= 0.05).mean() < 0.07


def test_permutations_find_a_planted_effect(db):
    db.register("data", simulate_outcomes(1, 200, 1.0, 5))
    assert fetch_scalar(db, "cox_regression(t, died, x, permutations := 999).p_permutation", "FROM data") == 0.001


def test_kaplan_meier_and_log_rank_match_scipy(db):
    data = simulate_outcomes(1, 90, 1.0, 6)
    db.register("data", data)
    fit = fetch_scalar(db, "kaplan_meier(t, died)", "FROM data")
    peer = stats.ecdf(stats.CensoredData.right_censored(data.t, ~data.died)).sf
    assert [step["survival"] for step in fit["curve"]] == approx(peer.probabilities)
    arms = [stats.CensoredData.right_censored(rows.t, ~rows.died) for _, rows in data.groupby("sick")]
    assert fetch_scalar(db, "log_rank_test(t, died, sick).p_value", "FROM data") == approx(stats.logrank(*arms).pvalue)
    assert fetch_scalar(db, "kaplan_meier([1, 2, 3, 4], [1, 1, 1, 1]).median") == 2.5
    assert fetch_scalar(db, "kaplan_meier(t, died)", "FROM data WHERE false")["curve"] == []


@pytest.mark.parametrize(
    "call",
    ["kaplan_meier(t, died)", "log_rank_test(t, died, arm, ward)", "auc(t, died)", "roc_curve(t, died)"],
)
def test_a_group_gets_the_same_curve_and_test_among_others_as_alone(db, call):
    rng = np.random.default_rng(8)
    group = np.repeat(np.arange(40), rng.integers(1, 30, 40))
    columns = {"t": rng.integers(1, 9, len(group)), "died": rng.random(len(group)) < 0.6}
    columns |= {"arm": rng.integers(0, 1 + group % 5) + group, "ward": rng.integers(0, 2, len(group))}
    masked_columns = {
        name: pa.array(item, mask=(rng.random(len(group)) < 0.1) | (group == 7)) for name, item in columns.items()
    }
    db.from_arrow(pa.table({"g": group, **masked_columns})).create("followed")
    expected = [db.sql(f"SELECT {call} FROM followed WHERE g = {item}").fetchall()[0] for item in range(40)]
    assert db.sql(f"SELECT {call} FROM followed GROUP BY g ORDER BY g").fetchall() == expected
