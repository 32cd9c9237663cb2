"""The statistics against R's saved results, through SQL."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats


@pytest.fixture
def table(db, shared):
    """Reads a reference table, and makes it a relation of the same name."""

    def read_table(name, directory="statistics"):
        [path] = (shared / "reference" / directory).glob(f"{name}.tsv*")
        frame = pd.read_csv(path, sep="\t", na_values=["NA"], keep_default_na=False)
        db.register(name, frame)
        return frame

    return read_table


def assert_close(actual, expected, tolerance=1e-8, zero=1e-300):
    actual, expected = (
        np.array(pd.Series(values).astype("Float64").fillna(np.nan), float) for values in (actual, expected)
    )
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=zero)


def run_by_case(db, call, source, expected):
    actual = db.sql(f'SELECT "case", unnest({call}) FROM {source} GROUP BY 1').df()
    return actual.set_index("case").loc[expected["case"]]


@pytest.mark.parametrize(
    ("call", "columns"),
    [
        ("rank_sum_test({})", {"statistic": "W", "p_value": "p_default", "exact": "default_is_exact"}),
        ("rank_sum_test({}, exact := false)", {"p_value": "p_normal", "n_cases": "n_a", "n_controls": "n_b"}),
        ("rank_sum_test({}, exact := false, correct := false)", {"p_value": "p_normal_uncorrected"}),
        ("rank_sum_test({}, alternative := 'less')", {"p_value": "p_default_less"}),
        ("welch_test({})", {"statistic": "welch_t", "df": "welch_df", "p_value": "welch_p"}),
        ("student_test({})", {"statistic": "student_t", "p_value": "student_p"}),
    ],
)
@pytest.mark.parametrize("arguments", ["value, \"group\" = 'a'", "list(value), list(\"group\" = 'a')"])
def test_two_groups(db, table, call, columns, arguments):
    table("two_group_input")
    expected = table("two_group_expected")
    actual = run_by_case(db, call.format(arguments), "two_group_input", expected)
    offset = np.array(expected["case"] == "large_offset")
    for actual_column, expected_column in columns.items():
        assert_close(actual[actual_column][~offset], expected[expected_column][~offset])
        assert_close(actual[actual_column][offset], expected[expected_column][offset], 1e-6)
    assert (actual.note.isna() == actual.p_value.notna()).all()


@pytest.mark.parametrize(
    ("call", "columns"),
    [
        ("spearman_test(x, y, exact := false)", {"correlation": "spearman_rho", "p_value": "spearman_p_t", "n": "n"}),
        ("spearman_test(x, y, approximation := 'edgeworth')", {"p_value": "spearman_p_default"}),
        ("pearson_test(x, y)", {"correlation": "pearson_r", "p_value": "pearson_p"}),
        ("signed_rank_test(x, y)", {"statistic": "signed_rank_V", "p_value": "signed_rank_p_default"}),
        ("signed_rank_test(x, y, exact := false)", {"p_value": "signed_rank_p_normal"}),
        ("paired_t_test(x, y)", {"statistic": "paired_t", "p_value": "paired_t_p", "n": "n"}),
    ],
)
def test_pairs(db, table, call, columns):
    table("paired_input")
    expected = table("paired_expected")
    actual = run_by_case(db, call, "paired_input", expected)
    for actual_column, expected_column in columns.items():
        assert_close(actual[actual_column], expected[expected_column])
    assert (actual.note.isna() == actual.p_value.notna()).all()


def test_kruskal_wallis(db, table):
    table("k_group_input")
    expected = table("kruskal_expected")
    actual = run_by_case(db, 'kruskal_test(value, "group")', "k_group_input", expected)
    for actual_column, expected_column in {"statistic": "H", "df": "df", "p_value": "p"}.items():
        assert_close(actual[actual_column], expected[expected_column])


@pytest.mark.parametrize("adjustment", ["bonferroni", "holm", "bh"])
def test_dunn(db, table, adjustment):
    table("k_group_input")
    expected = table("dunn_expected")
    call = f"dunn_test(value, \"group\", adjustment := '{adjustment}')"
    actual = db.sql(f'SELECT "case", unnest({call}, recursive := true) FROM k_group_input GROUP BY 1').df()
    merged = expected.merge(actual, on=["case", "group1", "group2"], how="left", suffixes=("_r", ""))
    for actual_column, expected_column in {"z": "z_r", "p_value": "p", "q_value": f"p_{adjustment}"}.items():
        assert_close(merged[actual_column], merged[expected_column])


def test_two_by_two(db, table):
    expected = table("two_by_two")

    def run_query(call):
        return db.sql(f"SELECT unnest({call}) FROM two_by_two").df()

    fisher = run_query("fisher_2x2(a, b, c, d)")
    assert_close(fisher.p_value, expected.fisher_p)
    assert_close(fisher.odds_ratio, expected.odds_ratio, 1e-2)
    assert_close(fisher.ci_low, expected.or_low, 1e-2)
    # R finds the reciprocal of a large limit only to within 1.2e-4, which leaves two of its limits 1.5% out.
    coarse = expected["case"].isin(["larsen_lumb_brca2", "larsen_jonsson_brca1"])
    assert_close(fisher.ci_high[~coarse], expected.or_high[~coarse], 1e-2)
    assert_close(1 / fisher.ci_high[coarse], 1 / expected.or_high[coarse], 0, 1.2e-4)
    for row, upper_limit in zip(expected[coarse].itertuples(), fisher.ci_high[coarse], strict=True):
        first, hits = row.a + row.b, row.a + row.c
        assert stats.nchypergeom_fisher.cdf(row.a, first + row.c + row.d, first, hits, upper_limit) == pytest.approx(
            0.025
        )
    for side in ("less", "greater"):
        assert_close(
            run_query(f"fisher_2x2(a, b, c, d, alternative := '{side}')").p_value, expected[f"fisher_p_{side}"]
        )
    for correct, suffix in (("false", "_uncorrected"), ("true", "")):
        proportions = run_query(f"prop_test(a, a + b, c, c + d, correct := {correct})")
        assert_close(proportions.statistic, expected[f"prop_chisq{suffix}"], zero=1e-12)
        assert_close(proportions.p_value, expected[f"prop_p{suffix}"])
    assert_close(proportions.ci_low, expected.diff_low)
    assert_close(proportions.ci_high, expected.diff_high)


def test_two_by_two_from_rows(db, table):
    expected = table("two_by_two")
    db.execute("""
        CREATE VIEW people AS
        SELECT "case", i < a + b AS is_case, i < a OR i BETWEEN a + b AND a + b + c - 1 AS is_hit
        FROM (SELECT *, unnest(range(a + b + c + d)) AS i FROM two_by_two)""")
    fisher = run_by_case(db, "fisher_test(is_hit, is_case)", "people", expected)
    for actual_column, expected_column in {"p_value": "fisher_p", "a": "a", "b": "b", "c": "c", "d": "d"}.items():
        assert_close(fisher[actual_column], expected[expected_column])
    assert_close(run_by_case(db, "chi_square_test(is_hit, is_case)", "people", expected).p_value, expected.prop_p)


def test_closed_form_of_yates(table):
    from epiduck.udfs.stats.hypothesis.contingency import compute_yates_statistic

    t = table("two_by_two")
    assert_close(
        compute_yates_statistic(t.a.values, (t.a + t.b).values, t.c.values, (t.c + t.d).values),
        t.prop_chisq,
        zero=1e-12,
    )


@pytest.mark.parametrize("method", ["bh", "by", "holm", "bonferroni", "storey"])
def test_adjustments(db, table, method):
    expected = table("multiple_testing")
    actual = db.sql(f"FROM adjust_p('multiple_testing', '{method}', p := 'p', per := 'case')").df()
    assert list(actual.columns) == [*expected.columns, "q_value"]
    if method == "storey":
        assert_close(actual.q_value, expected.q_smoother.fillna(expected.bh), 1e-3)
    else:
        assert_close(actual.q_value, expected[method])


def test_storey_pi0(db, table, caplog):
    expected = table("multiple_testing").drop_duplicates("case")
    call = "{smoothed: storey_pi0(p), half: storey_pi0(p, cutoff := 0.5)}"
    actual = run_by_case(db, call, "multiple_testing", expected)
    assert_close(actual.smoothed, expected.pi0_smoother.fillna(1), 1e-3)
    assert_close(actual.half, expected.pi0_half)
    assert "using pi0 = 1" in caplog.text


@pytest.mark.parametrize(
    ("case", "values", "options"),
    [
        ("complete", "limma_complete", ""),
        ("complete_age", "limma_complete", ", covariates := ['age']"),
        ("missing", "(FROM limma_missing WHERE gene <> 'g300')", ""),
        ("missing_with_constant", "limma_missing", ""),
    ],
)
def test_moderated_t(db, table, case, values, options):
    for name in ("limma_complete", "limma_missing", "limma_samples"):
        table(name)
    expected = table("limma_expected").query("case == @case")
    actual = db.sql(f"""
        WITH long AS (
            SELECT gene AS probe_id, sample_id, m_value
            FROM {values} UNPIVOT (m_value FOR sample_id IN (COLUMNS(* EXCLUDE gene)))
        )
        FROM differential_methylation('group', '1', '0', sheet := 'limma_samples', source := 'long' {options})
        ORDER BY probe_id""").df()
    assert_close(actual.difference, expected.logFC, 1e-6, 1e-12)
    assert_close(actual.statistic, expected.t, 1e-6, 1e-12)
    assert_close(actual.df, expected.df_residual + expected.df_prior + 0 * expected.t, 1e-6)
    assert_close(actual.p_value, expected.p, 1e-6)
    assert_close(actual.q_value, expected.p_bh, 1e-6)
    assert (actual.note.isna() == actual.p_value.notna()).all()


def test_auc(db, table):
    table("auc_input", "field_defects")
    expected = table("auc_delong", "field_defects")
    actual = run_by_case(db, "auc(score, label)", "auc_input", expected)
    for column in ("auc", "variance", "ci_low", "ci_high"):
        assert_close(actual[column], expected[column])


def test_real_betas(db, table):
    table("hnscc_beta", "field_defects")
    table("hnscc_samples", "field_defects")
    expected = table("hnscc_ievora", "field_defects").sort_values("probe_id")
    db.execute("""
        CREATE TABLE samples AS FROM hnscc_samples;
        CREATE TABLE methylation AS FROM hnscc_beta UNPIVOT (beta FOR sample_id IN (COLUMNS(* EXCLUDE probe_id)))""")
    means = db.sql("FROM differential_methylation('group', 'case', 'control', test := 'welch') ORDER BY 1").df()
    assert_close(means.statistic, expected.t)
    assert_close(means.p_value, expected.p_t)
    assert_close(means.delta_beta, expected.mean_1 - expected.mean_0, zero=1e-11)
    spreads = db.sql("FROM differential_variance('group', 'case', 'control', test := 'bartlett') ORDER BY 1").df()
    for actual_column, expected_column in {
        "p_value": "p_bartlett",
        "q_value": "q_bh",
        "log2_var_ratio": "log2_var_ratio",
    }.items():
        assert_close(spreads[actual_column], expected[expected_column])
