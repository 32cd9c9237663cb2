"""fit_linear_model: limma's and voom's answers, and the functions that share its engine."""

import duckdb
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from support.r_scripts import run_r_script


def register_matrix(db, name, values, key="probe_id", value="m_value", **constants):
    wide = pd.DataFrame(values)
    if not isinstance(values, pd.DataFrame):
        wide = wide.rename(index="f{:05}".format, columns="s{:03}".format)
    long = wide.rename_axis(key).reset_index().melt(key, var_name="sample_id", value_name=value)
    db.register(name, long.assign(**constants))
    return wide


def register_sheet(db, **columns):
    sheet = pd.DataFrame(columns)
    db.register("samples", sheet := sheet.assign(sample_id=sheet.index.map("s{:03}".format)))
    return sheet


def run_query(db, call):
    return db.sql(f"FROM {call} ORDER BY 1").df()


@pytest.mark.parametrize(
    ("study", "value", "case", "arguments"),
    [
        ("blood", "m", "age", "'~ age + sex'"),
        ("blood", "m", "bmi_class_F", "'~ age + sex + bmi_class', term := 'bmi_class'"),
        ("blood", "m", "slide_F", "'~ age + sex + slide', term := 'slide'"),
        ("blood", "m", "age_with_sva", "'~ age + sex + sv1 + sv2 + sv3 + sv4'"),
        ("placenta", "beta", "interaction", "'~ disease * sex + gestation_wk', term := 'disease:sex'"),
        ("cortex", "beta", None, "'~ stage + age + sex', term := 'stage'"),
    ],
)
@pytest.mark.parametrize("method", ["'limma'", "NULL"])
def test_real_studies_match_limma(db, shared, study, value, case, arguments, method):
    def read_table(name):
        return pd.read_csv(shared / "reference" / "methylation_workflow" / f"{name}.tsv.gz", sep="\t")

    sheet, expected = read_table(f"{study}_samples"), read_table(f"{study}_limma")
    db.register("samples", sheet.merge(read_table("blood_sva")) if study == "blood" else sheet)
    wide = read_table(f"{study}_{value}").set_index("probe_id")[sheet.sample_id]
    register_matrix(db, "methylation", wide, value={"m": "m_value"}.get(value, value))
    expected = expected[expected.case == case] if case else expected.rename(columns={"t": "statistic"})
    expected = expected.sort_values("probe_id")
    actual = run_query(db, f"fit_linear_model({arguments}, method := {method})")
    assert list(actual.probe_id) == list(expected.probe_id) and set(actual.scale) == {"m"}
    # The surrogate variables are stored rounded, which shows in an estimate near 0.
    absolute_tolerance = 1e-9 if case == "age_with_sva" else 1e-12
    for column in {"estimate", "statistic", "p_value", "q_value"} & set(expected):
        assert_allclose(actual[column], expected[column], 1e-6, absolute_tolerance)


def simulate_counts(rng, gene_count, depths):
    means = np.exp(rng.normal(3, 2.5, (gene_count, 1))) * depths
    return rng.poisson(means * rng.gamma(10, 0.1, means.shape))


@pytest.mark.reference
def test_counts_match_voom(db, tmp_path):
    rng = np.random.default_rng(0)
    sheet = register_sheet(db, arm=np.resize(["a", "b"], 24), age=rng.uniform(30, 80, 24))
    counts = simulate_counts(rng, 1500, rng.uniform(0.5, 2, 24))
    register_matrix(db, "expression", counts, "gene", "value", scale="counts").to_csv(tmp_path / "counts.csv")
    sheet.to_csv(tmp_path / "sheet.csv")
    expected = run_r_script(
        tmp_path,
        """library(edgeR); s <- read.csv('sheet.csv'); y <- DGEList(read.csv('counts.csv', row.names = 1))
        y <- calcNormFactors(y[filterByExpr(y, group = s$arm), , keep.lib.sizes = FALSE])
        design <- model.matrix(~ arm + age, s)
        write.csv(topTable(eBayes(lmFit(voom(y, design), design)), 2, Inf, sort.by = 'none'), 'out.csv')""",
    )
    actual = run_query(db, "fit_linear_model('~ arm + age', source := 'expression')")
    tested = actual[actual.note.isna()]
    assert list(tested.gene) == list(expected.iloc[:, 0]) and set(actual.coefficient) == {"arm=b"}
    assert set(actual.note.dropna()) == {"too few reads", "not expressed in these samples"}
    columns = ["estimate", "statistic", "p_value", "q_value"]
    assert_allclose(tested[columns], expected[["logFC", "t", "P.Value", "adj.P.Val"]], 1e-6, 1e-9)
    binding = run_query(db, "differential_expression('arm', 'b', 'a', covariates := ['age'])")
    assert_allclose(binding.p_value, actual.p_value, 1e-9)
    assert binding.note.equals(actual.note)
    db.execute("CREATE VIEW chosen AS SELECT DISTINCT gene FROM expression WHERE gene < 'f00100'")
    subset = run_query(db, "fit_linear_model('~ arm + age', source := 'expression', features := 'chosen')")
    assert_allclose(subset.estimate, actual.estimate[:100], 1e-9)


@pytest.fixture
def cohort(db):
    """Unequal groups with unequal spread, repeated samples and missing values."""
    rng, subject = np.random.default_rng(1), np.r_[np.arange(20) // 2, 10:50]
    is_case, site = np.arange(60) % 5 == 0, rng.choice(list("abc"), 60)
    register_sheet(db, subject_id=subject, status=np.where(is_case, "y", "n"), dose=rng.lognormal(size=60), site=site)
    values = rng.normal(size=(2500, 50))[:, subject] + rng.normal(size=(2500, 60)) * (1 + is_case)
    values[rng.random(values.shape) < 0.02] = np.nan
    register_matrix(db, "methylation", values)
    return values


@pytest.mark.parametrize(
    ("call", "formula"),
    [
        ("differential_methylation('status', 'y', 'n', covariates := ['site'])", "status + site"),
        ("methylation_regression('status', 'y', covariates := ['site'])", "status + site"),
        ("methylation_by_group('site')", "site"),
        ("methylation_correlation('dose')", "dose"),
    ],
)
def test_documented_functions_share_the_engine(db, cohort, call, formula):
    actual, expected = run_query(db, call), run_query(db, f"fit_linear_model('~ {formula}')")
    assert_allclose(actual[["statistic", "p_value"]], expected[["statistic", "p_value"]], 1e-5)
    assert set(actual.scale) == {"m"} and list(expected.n) == list(np.isfinite(cohort).sum(axis=1))


def test_results_ignore_row_order_offset_and_units(db, cohort):
    expected = run_query(db, "fit_linear_model('~ status')")
    db.execute("""
        CREATE TABLE changed AS SELECT probe_id, sample_id, 1e4 + 3 * m_value AS m_value
        FROM methylation ORDER BY hash(probe_id), sample_id""")
    actual = run_query(db, "fit_linear_model('~ status', source := 'changed')")
    assert_allclose(actual.p_value, expected.p_value, 1e-5)
    assert_allclose(actual.estimate, 3 * expected.estimate, 1e-5, 1e-6)


@pytest.mark.parametrize("formula", ["status", "site", "dose"])
def test_untestable_features_keep_their_rows(db, cohort, formula):
    values = cohort[:200].copy()
    values[0], values[1, 1:], values[2, 7], values[3] = np.nan, np.nan, np.inf, 0.5
    register_matrix(db, "holed", values)
    actual = run_query(db, f"fit_linear_model('~ {formula}', source := 'holed')")
    assert actual.p_value[:3].isna().all() and actual.p_value[3] == 1 and actual.p_value[4:].notna().all()
    assert list(actual.note.dropna()) == ["too few values", "too few values", "a value is infinite"]
    for row_count in (1, 5):
        register_matrix(db, "holed", values[:row_count])
        assert run_query(db, f"fit_linear_model('~ {formula}', source := 'holed')").p_value.count() == 2 * (
            row_count > 1
        )


def test_complete_pairs_equal_a_fixed_subject_effect(db):
    rng = np.random.default_rng(2)
    register_sheet(db, subject_id=np.arange(20) // 2, visit=np.resize(["a", "b"], 20))
    register_matrix(db, "methylation", rng.normal(size=(300, 10)).repeat(2, axis=1) + rng.normal(size=(300, 20)))
    expected = run_query(db, "fit_linear_model('~ subject_id + visit', 'visit', method := 'limma')")
    for arguments in ("'~ visit'", "'~ subject_id + visit', 'visit'"):
        assert_allclose(run_query(db, f"fit_linear_model({arguments})").p_value, expected.p_value, 1e-8)


def test_unpaired_samples_add_power_to_pairs(db):
    rng, subject = np.random.default_rng(6), np.r_[np.arange(40) // 2, 20:40]
    is_tumour = (np.arange(60) % 2 == 1) | (subject >= 20)
    values = rng.normal(0, 0.3, (2000, 40))[:, subject] + rng.normal(0, 0.2, (2000, 60))
    values[:400, is_tumour] += 0.25
    register_sheet(db, subject_id=subject, tissue=np.where(is_tumour, "tumour", "normal"))
    hit_counts = []
    for sample_count in (40, 41, 59, 60):
        register_matrix(db, "methylation", values[:, :sample_count])
        actual = run_query(db, "differential_methylation('tissue', 'tumour', 'normal')")
        assert set(actual.n_cases + actual.n_controls) == {sample_count}
        hit_counts.append((actual.q_value[:400] < 0.05).sum())
    assert min(hit_counts) >= 0.98 * hit_counts[0] > 340 and hit_counts[-1] > hit_counts[0]


def test_duplicated_samples_add_no_evidence(db):
    rng = np.random.default_rng(3)
    register_sheet(db, subject_id=np.arange(60) // 3, arm=np.repeat(["a", "b"], 30))
    values = rng.normal(size=(4000, 20)) * rng.lognormal(0, 0.5, (4000, 1))
    register_matrix(db, "methylation", values.repeat(3, axis=1))
    actual = run_query(db, "fit_linear_model('~ arm')")
    assert 0.035 < (actual.p_value < 0.05).mean() < 0.065 and actual.df.median() < 25


def test_log_ratios_keep_their_keys(db):
    register_sheet(db, arm=np.resize(["a", "b"], 10))
    values = np.random.default_rng(4).normal(size=(50, 10))
    register_matrix(db, "methylation", values)
    db.execute("""
        CREATE VIEW ratios AS
        SELECT 'chr1' AS chrom, probe_id[2:]::BIGINT AS pos, sample_id, m_value AS log2_ratio FROM methylation""")
    actual = db.sql("FROM fit_linear_model('~ arm', source := 'ratios') ORDER BY pos").df()
    assert list(actual.columns[:3]) == ["chrom", "pos", "term"]
    assert_allclose(actual.p_value, run_query(db, "fit_linear_model('~ arm')").p_value)


def test_read_depths_select_the_beta_binomial_test(db):
    rng = np.random.default_rng(5)
    register_sheet(db, arm=np.resize(["a", "b"], 12))
    depth = rng.poisson(20, (300, 12)) + 1
    register_matrix(db, "methylation", rng.binomial(depth, 0.2) / depth, value="beta", depth=depth.ravel("F"))
    expected = run_query(db, "differential_methylation('arm', 'b', 'a', test := 'beta_binomial')")
    assert expected.df.isna().all() and expected.p_value.notna().all()
    for call in (
        "differential_methylation('arm', 'b', 'a')",
        "fit_linear_model('~ arm')",
        "methylation_by_group('arm')",
    ):
        assert_allclose(run_query(db, call).p_value, expected.p_value, 1e-6)
    assert run_query(db, "differential_methylation('arm', 'b', 'a', test := 'moderated_t')").df.notna().all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("fit_linear_model('~ status', term := 'age')", "not in the formula"),
        ("fit_linear_model('~ status + sample_id')", "collinear"),
        ("fit_linear_model('~ status', method := 'beta_binomial')", "needs methylation with a depth"),
        ("methylation_by_group('site', test := 'kruskal', method := 'limma')", "takes no method"),
    ],
)
def test_invalid_arguments_raise_specific_errors(db, cohort, call, message):
    with pytest.raises(duckdb.Error, match=message):
        run_query(db, call)
