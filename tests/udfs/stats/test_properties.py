"""The statistics on noise, against SciPy, in any row order, and on input that cannot be tested."""

import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from scipy import stats

from epiduck.udfs.stats import distributions
from epiduck.udfs.stats.hypothesis import ranks
from epiduck.udfs.stats.resampling import folds, permutation

TWO_GROUPS = [f"{name}(x, is_case)" for name in ("welch_test", "student_test", "rank_sum_test")]
PAIRS = [f"{name}(x, y)" for name in ("paired_t_test", "signed_rank_test", "pearson_test", "spearman_test")]
GROUPS = [f"{name}(x, label)" for name in ("kruskal_test", "anova_test", "bartlett_test", "brown_forsythe_test")]
COUNTS = ["fisher_test(x > 0, is_case)", "chi_square_test(x > 0, label)"]
TESTS = [*TWO_GROUPS, *PAIRS, *GROUPS, *COUNTS]
OTHERS = ["auc(x, is_case)", "roc_curve(x, is_case)", "dunn_test(x, label)", "balanced_accuracy(x > 0, is_case)"]


def simulate_noise(n_features, n, seed=0):
    rng = np.random.default_rng(seed)
    size = n_features * n
    return pa.table(
        {
            "feature": np.repeat(np.arange(n_features), n),
            "x": pa.array(rng.normal(size=size), mask=rng.random(size) < 0.05),
            "y": rng.normal(size=size),
            "is_case": pa.array(rng.random(size) < 0.35, mask=rng.random(size) < 0.02),
            "label": rng.choice(list("abc"), size, p=[0.5, 0.3, 0.2]),
        }
    )


def test_every_test_holds_its_level_and_finds_a_planted_effect(db):
    db.register("noise", simulate_noise(3000, 120))
    rejection_rates = ", ".join(f"avg((p[{i + 1}] < 0.05)::INT)" for i in range(len(TESTS)))
    tested = ", ".join(f"{call}.p_value" for call in TESTS)
    [actual] = db.sql(f"SELECT {rejection_rates} FROM (SELECT [{tested}] AS p FROM noise GROUP BY feature)").fetchall()
    for call, rejection_rate in zip(TESTS, actual, strict=True):
        assert 0.025 < rejection_rate < 0.063, call
    planted = "SELECT * REPLACE (y + x * if(label = 'a', 0.2, 2) + 2 * is_case::INT + 3 * (label = 'b')::INT AS x)"
    [(p,)] = db.sql(f"SELECT [{tested}] FROM ({planted} FROM noise WHERE feature < 5)").fetchall()
    assert max(p) < 1e-4


@pytest.mark.parametrize("value", ["x", "round(x)"])
def test_dunn_holds_its_level_for_each_pair_and_over_all_pairs(db, value):
    db.register("noise", simulate_noise(3000, 60))
    pairs = f"SELECT feature, unnest(dunn_test({value}, label), recursive := true) FROM noise GROUP BY feature"
    actual = db.sql(pairs).df()
    by_pair = (actual.p_value < 0.05).groupby([actual.group1, actual.group2]).mean()
    assert len(by_pair) == 3 and by_pair.between(0.037, 0.063).all()
    assert 0.025 < (actual.groupby("feature").q_value.min() < 0.05).mean() < 0.06


def test_results_do_not_depend_on_row_order_or_threads(db):
    table = simulate_noise(2500, 14)
    query = f"SELECT {', '.join(TESTS + OTHERS)} FROM given GROUP BY feature ORDER BY feature"
    db.register("given", table)
    first = db.sql(query).to_arrow_table()
    db.register("given", table.take(np.random.default_rng(1).permutation(len(table))))
    db.execute("SET threads = 1")
    assert db.sql(query).to_arrow_table().equals(first)


@pytest.mark.parametrize(
    ("call", "peer"),
    [
        ("anova_test(x, label)", lambda t: stats.f_oneway(*(x for _, x in t.groupby("label").x))),
        ("bartlett_test(x, label)", lambda t: stats.bartlett(*(x for _, x in t.groupby("label").x))),
        ("brown_forsythe_test(x, label)", lambda t: stats.levene(*(x for _, x in t.groupby("label").x))),
        ("chi_square_test(x > 0, label)", lambda t: stats.chi2_contingency(pd.crosstab(t.x > 0, t.label))),
        ("paired_t_test(x, y, alternative := 'less')", lambda t: stats.ttest_rel(t.x, t.y, alternative="less")),
        ("paired_t_test(x, y)", lambda t: stats.ttest_rel(t.x, t.y)),
        ("pearson_test(x, y)", lambda t: stats.pearsonr(t.x, t.y)),
        ("welch_test(x, y > 0)", lambda t: stats.ttest_ind(t.x[t.y > 0], t.x[t.y < 0], equal_var=False)),
        ("signed_rank_test(x, y, alternative := 'greater')", lambda t: stats.wilcoxon(t.x, t.y, alternative="greater")),
    ],
)
def test_agreement_with_scipy(db, call, peer):
    table = simulate_noise(4, 40)
    db.register("noise", table)
    actual = db.sql(f"SELECT unnest({call}) FROM noise GROUP BY feature ORDER BY feature").df()
    for feature, rows in table.to_pandas().dropna(subset="x").groupby("feature"):
        expected = peer(rows)
        assert actual.p_value[feature] == pytest.approx(expected.pvalue, rel=1e-9)
        if "ci_low" in actual and "less" not in call:
            assert (actual.ci_low[feature], actual.ci_high[feature]) == pytest.approx(expected.confidence_interval())


@pytest.mark.parametrize("call", [*TESTS, "permutation_test(x, is_case)"])
def test_what_cannot_be_tested_is_null_with_a_reason(db, call):
    db.execute("""
        CREATE TABLE odd AS
        SELECT 'constant' AS feature, 0.1::DOUBLE AS x, 0.1::DOUBLE AS y, i % 2 = 0 AS is_case, (i % 3)::TEXT AS label
        FROM range(12) r(i)
        UNION ALL VALUES ('missing', NULL, 1, true, 'a'), ('missing', 'NaN'::DOUBLE, 2, false, 'b'),
            ('one', 1, 1, true, 'a')""")
    actual = db.sql(f"SELECT unnest({call}) FROM odd GROUP BY feature").df()
    empty_result = db.sql(f"SELECT unnest({call}) FROM odd WHERE false").df()
    for result in (actual, empty_result):
        # Fisher's test of a table with an empty margin is 1, as in R.
        assert (result.p_value.isna() | ((result.p_value == 1) & call.startswith("fisher"))).all()
        assert (result.note.notna() == result.p_value.isna()).all()


def test_rounding_error_is_not_variation(db):
    [(actual,)] = db.sql("SELECT welch_test([0.3, 0.1::DOUBLE + 0.2, 0.3, 0.3], [1, 1, 0, 0])").fetchall()
    assert (actual["p_value"], actual["note"]) == (None, "values do not vary")


def test_no_rows_give_empty_or_null_summaries(db):
    db.register("noise", simulate_noise(1, 5))
    [(area, curve, pairs, accuracy)] = db.sql(f"SELECT {', '.join(OTHERS)} FROM noise WHERE false").fetchall()
    assert (area["auc"], area["note"], pairs, accuracy) == (None, "needs both cases and controls", [], None)
    assert curve == [{"threshold": np.inf, "sensitivity": None, "specificity": None}]
    assert db.sql("WITH t AS (SELECT 0.5 AS p_value WHERE false) FROM adjust_p('t')").fetchall() == []


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("rank_sum_test([1, 2, 3], [4, 5, 6])", "is_case has the value 4"),
        ("auc([1, 2, 3], [1, 2, 2])", "is_case has the value 2"),
        ("balanced_accuracy([0.2, 0.9], [true, false])", "predicted has the value 0.2"),
        ("pearson_test([1, 2, 3], [1, 2])", "x has 3 elements and y has 2"),
        ("fisher_2x2(1, -2, 3, 4)", "b is -2"),
        ("fisher_2x2(1, 2, 3.5, 4)", "c is 3.5"),
        ("prop_test(12, 10, 3, 10)", "12 hits of 10"),
        ("p_adjust([0.1, 2.5])", "A p-value is 2.5"),
        ("p_adjust([0.1], method := 'sidak')", "Choose from"),
    ],
)
def test_invalid_input_raises_specific_errors(db, call, message):
    with pytest.raises(duckdb.Error, match=message):
        db.sql(f"SELECT {call}").fetchall()


def test_adjust_p_replaces_q_and_ignores_a_later_filter(db):
    db.execute("""CREATE TABLE "it's" AS FROM (VALUES (0.04, 9), (NULL, 9), (0.01, 9), (0.5, 9)) t("P", q_value)""")
    query = "FROM adjust_p('it''s', 'bonferroni', p := 'p')"
    assert db.sql(f"SELECT q_value {query}").fetchall() == [(0.12,), (None,), (0.03,), (1,)]
    assert db.sql(f"SELECT q_value {query} WHERE p < 0.02").fetchall() == [(0.03,)]


def test_roc_curve_encloses_the_auc(db):
    db.register("noise", simulate_noise(1, 200))
    [(curve, area)] = db.sql(
        "SELECT roc_curve(round(x), y + x > 0), auc(round(x), y + x > 0).auc FROM noise"
    ).fetchall()
    curve = pd.DataFrame(curve)
    assert curve.iloc[[0, -1], 1:].values.tolist() == [[0, 1], [1, 0]]
    assert np.trapezoid(curve.sensitivity, 1 - curve.specificity) == pytest.approx(area)
    assert db.sql("SELECT balanced_accuracy([1, 1, 1, 0, 1], [1, 1, 1, 0, 0])").fetchall() == [(0.75,)]


def test_tail_probabilities_match_scipy_far_into_the_tail():
    rng = np.random.default_rng(0)
    t = rng.normal(size=5000) * rng.choice([0.01, 1, 5, 30], 5000)
    df, small_df = np.exp(rng.uniform(0, 12, 5000)), rng.integers(1, 50, 5000)
    for actual, expected in (
        (distributions.compute_t_p(t, df), 2 * stats.t.sf(abs(t), df)),
        (distributions.compute_chi2_p(t * t, small_df), stats.chi2.sf(t * t, small_df)),
        (distributions.compute_f_p(t * t, small_df, df), stats.f.sf(t * t, small_df, df)),
    ):
        np.testing.assert_allclose(actual, expected, rtol=1e-8, atol=1e-250)


def test_chi2_p_handles_negative_statistics_and_invalid_degrees_of_freedom():
    p = distributions.compute_chi2_p([-1e-17, -1e-17, np.inf, np.inf, 2, 2, np.nan], [1, 3, 1, 3, 0, np.nan, 1])
    np.testing.assert_array_equal(p, [1, 1, 0, 0, np.nan, np.nan, np.nan])


@pytest.mark.parametrize("width", [1, 2, 7, 256, 257, 5000])
def test_ranks_survive_ties_offsets_and_infinities(width):
    rng = np.random.default_rng(width)
    block = rng.normal(size=(6, width))
    block[1], block[2], block[3] = block[1].round(), 1e9 + block[2] * 1e-6, np.exp(200 * block[3].clip(-3, 3))
    block[4] = rng.choice([-np.inf, np.inf, 0.0, -0.0, 1, 1 + 1e-15], width)
    block[1:][rng.random((5, width)) < 0.1] = np.nan
    np.testing.assert_array_equal(ranks.compute_average_ranks(block), stats.rankdata(block, axis=1, nan_policy="omit"))


@pytest.fixture
def sheet(db):
    """Ten subjects in both groups, ten with two tumours, and thirty with one sample."""
    subject = np.array([*range(20), *range(50)])
    tumour = (np.arange(70) < 20) | ((subject >= 10) & (subject < 25))
    frame = pd.DataFrame({"subject_id": subject.astype(str), "tissue": np.where(tumour, "tumour", "normal")})
    db.register("samples", frame.assign(sample_id=[f"s{i}" for i in range(70)]))


def test_folds_keep_subjects_together_and_levels_even(db, sheet):
    query = "FROM stratified_folds('tissue', seed := {}) JOIN samples USING (sample_id) ORDER BY sample_id"
    actual, other = (db.sql(query.format(seed)).df() for seed in (1, 2))
    assert (actual.groupby("subject_id").fold.nunique() == 1).all()
    assert pd.crosstab(actual.fold, actual.tissue).values.tolist() == [[7, 7]] * 5
    assert (actual.fold != other.fold).any()
    db.execute("CREATE TABLE reversed AS FROM samples ORDER BY sample_id DESC")
    assert db.sql(query.format("1, sheet := 'reversed'")).df().equals(actual)
    with pytest.raises(duckdb.Error, match="only 50 subjects"):
        db.sql("FROM stratified_folds('tissue', n_folds := 51)").fetchall()


def test_permutations_keep_subjects_whole_and_pairs_paired(db, sheet):
    actual = db.sql("FROM permuted_labels('tissue', n_permutations := 200) JOIN samples USING (sample_id)").df()
    by_subject = actual.groupby(["permutation", "subject_id"])
    assert (by_subject["level"].nunique() == by_subject.tissue.nunique()).all()
    moved = (actual.level != actual.tissue).groupby(actual.sample_id).mean()
    assert moved.between(0.2, 0.8).all()


def test_permutations_are_independent_of_batching():
    labels, subjects = np.arange(30) % 2 == 0, np.arange(30) // 3
    permutations = folds.LabelPermutations(labels, subjects, 100, 5)
    pieces = [permutations.get_rows(slice(start, start + 10)) for start in range(0, 100, 10)]
    np.testing.assert_array_equal(np.vstack(pieces), folds.permute_labels(labels, subjects, 150, 5)[:100])


def test_permutations_stop_early_and_never_give_zero():
    null = np.random.default_rng(0).random((2000, 999))
    observed = np.append(np.linspace(0, 1, 1998), [2, np.nan])
    p, done = permutation.compute_permutation_p(observed, lambda features, run: null[features, run], 999)
    assert (p[-2], done[-2], done[-1]) == (0.001, 999, 0)
    assert np.isnan(p[-1]) and done.mean() < 120
    assert np.mean(p[:-2] <= 0.05) == pytest.approx(0.05, abs=0.01)


def test_permutation_test_is_calibrated_on_replicates_only_with_subject_id(db):
    rng = np.random.default_rng(0)
    feature, subject = np.repeat(np.arange(300), 60), np.tile(np.arange(60) // 3, 300)
    x = rng.normal(size=(300, 20))[feature, subject] + rng.normal(0, 0.2, len(subject))
    db.register("t", pa.table({"feature": feature, "subject": subject, "x": x}))
    call = "permutation_test(x, subject < 8, {}n_permutations := 199).p_value <= 0.05"
    [(aware, naive)] = db.sql(f"""
        SELECT avg(a::INT), avg(b::INT)
        FROM (SELECT {call.format("subject, ")} AS a, {call.format("")} AS b FROM t GROUP BY feature)""").fetchall()
    assert 0.015 < aware < 0.09 and naive > 0.15
    [(actual,)] = db.sql(
        "SELECT permutation_test([1, 2, 3, 7, 8, 9], [0, 0, 0, 1, 1, 1], stop_after := 500)"
    ).fetchall()
    assert actual["p_value"] == pytest.approx(2 / 20, rel=0.15)
