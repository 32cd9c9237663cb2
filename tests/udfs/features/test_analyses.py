"""Tests at every feature of a matrix, and principal components and clusters."""

import duckdb
import numpy as np
import pandas as pd
import pytest
from scipy.cluster import hierarchy
from scipy.stats import zscore
from support.r_scripts import run_r_script

from epiduck.udfs.stats.regression.moderated import moderate_variances

GROUPS = "'tissue', 'tumour', 'normal'"
N_PLANTED = 40


def simulate_study(db, n_probes=400, n=48, subject=None, effect=1.5, missing=0.03):
    """M-values with a subject effect. Odd samples are tumours, and the first probes are raised in them."""
    rng = np.random.default_rng(0)
    subject = np.arange(n) if subject is None else np.array(subject)
    tumour = np.arange(n) % 2 == 1
    sheet = {"sample_id": [f"s{i:02}" for i in range(n)], "subject_id": subject.astype(str)}
    sheet |= {"tissue": np.where(tumour, "tumour", "normal"), "age": rng.uniform(30, 80, n)[subject]}
    sheet |= {"chip": rng.choice(list("abc"), n)}
    m = rng.normal(size=(n_probes, n))[:, subject] + rng.normal(0, 0.5, (n_probes, n))
    m *= rng.uniform(0.4, 1, (n_probes, 1))
    m[:N_PLANTED, tumour] += effect
    m[rng.random(m.shape) < missing] = np.nan
    wide = pd.DataFrame(m, pd.Index([f"cg{i:04}" for i in range(n_probes)], name="probe_id"), sheet["sample_id"])
    db.register("samples", pd.DataFrame(sheet))
    db.register("methylation", wide.reset_index().melt("probe_id", var_name="sample_id", value_name="m_value"))
    return pd.DataFrame(sheet), wide


def run_query(db, call):
    return db.sql(f"FROM {call} ORDER BY 1").df()


@pytest.mark.parametrize(
    ("table_function", "aggregate"),
    [
        *(
            (f"differential_methylation({GROUPS}, test := '{test}')", f"{test}_test(m_value, tissue = 'tumour')")
            for test in ("welch", "student", "rank_sum")
        ),
        (f"differential_variance({GROUPS})", "brown_forsythe_test(m_value, tissue)"),
        *(
            (f"methylation_by_group('chip', test := '{test}')", f"{test}_test(m_value, chip)")
            for test in ("kruskal", "bartlett", "brown_forsythe")
        ),
        ("methylation_by_group('chip', method := 'ols')", "anova_test(m_value, chip)"),
        ("methylation_correlation('age', method := 'ols')", "pearson_test(m_value, age)"),
        ("methylation_correlation('age', test := 'spearman')", "spearman_test(m_value, age)"),
    ],
)
def test_table_functions_match_aggregates(db, table_function, aggregate):
    simulate_study(db, 100)
    rows = "methylation NATURAL JOIN samples" + ("" if "tissue" in aggregate else " WHERE tissue = 'tumour'")
    expected = run_query(db, f"(SELECT probe_id, unnest({aggregate}) FROM {rows} GROUP BY 1)")
    actual = run_query(db, table_function)
    np.testing.assert_allclose(actual[["statistic", "p_value"]], expected[["statistic", "p_value"]], 1e-9, 1e-12)


@pytest.mark.parametrize(("test", "unpaired"), [("paired_t", "welch"), ("signed_rank", "rank_sum")])
def test_pairs_are_matched_by_subject(db, test, unpaired, caplog):
    simulate_study(db, 100, subject=[*np.arange(40) // 2, *range(20, 28)])
    db.execute("""
        CREATE VIEW pairs AS
        PIVOT (FROM methylation NATURAL JOIN samples) ON tissue IN ('tumour', 'normal') USING first(m_value)
        GROUP BY probe_id, subject_id""")
    expected = run_query(db, f"(SELECT probe_id, unnest({test}_test(tumour, normal)) FROM pairs GROUP BY 1)")
    actual = run_query(db, f"differential_methylation({GROUPS}, test := '{test}')")
    np.testing.assert_allclose(actual.p_value, expected.p_value, 1e-9)
    assert (actual.n_cases == expected.n).all() and "8 of 28 subjects without a pair" in caplog.text
    assert run_query(db, f"differential_methylation({GROUPS}, test := '{unpaired}', paired := true)").equals(actual)


@pytest.mark.parametrize("test", ["moderated_t", "welch", "rank_sum", "permutation"])
def test_planted_probes_are_found_and_noise_is_not(db, test):
    simulate_study(db, 2000)
    actual = run_query(db, f"differential_methylation({GROUPS}, test := '{test}')")
    planted, null = actual[:N_PLANTED], actual[N_PLANTED:]
    assert (planted.q_value < 0.05).mean() > 0.9 and (planted.delta_beta > 0).all()
    assert 0.035 < (null.p_value < 0.05).mean() < 0.065 and (null.q_value < 0.05).sum() <= 6


def test_replicates_of_a_subject_do_not_count_twice(db, caplog):
    simulate_study(db, 1500, subject=np.arange(48) // 6 * 2 + np.arange(48) % 2, effect=0)
    for call in (
        f"differential_methylation({GROUPS})",
        "methylation_by_group('tissue')",
        "methylation_correlation('age')",
    ):
        assert 0.02 < (run_query(db, call).p_value < 0.05).mean() < 0.07
    assert "random effect for the subject" in caplog.text
    assert (run_query(db, f"differential_methylation({GROUPS}, test := 'rank_sum')").n_cases <= 8).all()
    db.execute("CREATE VIEW anonymous AS SELECT sample_id, tissue FROM samples")
    assert (run_query(db, f"differential_methylation({GROUPS}, sheet := 'anonymous')").p_value < 0.05).mean() > 0.15


def test_pairs_are_used_by_default_and_no_sample_is_dropped(db, caplog):
    simulate_study(db, subject=np.arange(48) // 2, effect=0.5)
    default, unpaired = (run_query(db, f"differential_methylation({GROUPS}{x})") for x in ("", ", paired := false"))
    assert "a paired test is used" in caplog.text
    assert (default.q_value[:N_PLANTED] < 0.05).sum() > 25 > (unpaired.q_value[:N_PLANTED] < 0.05).sum()
    simulate_study(db, subject=[*np.arange(10) // 2, *range(5, 43)], missing=0)
    assert (run_query(db, f"differential_methylation({GROUPS})").n_cases == 24).all()
    assert "random effect for the subject" in caplog.text


@pytest.mark.reference
def test_pairs_covariates_and_trend_match_limma(db, tmp_path):
    sheet, wide = simulate_study(db, 200, subject=np.arange(48) // 2, missing=0.08)
    sheet.to_csv(tmp_path / "sheet.csv")
    wide.to_csv(tmp_path / "m.csv")
    expected = run_r_script(
        tmp_path,
        """s <- read.csv('sheet.csv'); m <- as.matrix(read.csv('m.csv', row.names = 1))
        fit <- function(f, ...) limma::eBayes(limma::lmFit(m, model.matrix(f, s)), ...)
        pairs <- fit(~ tissue + factor(subject_id) + chip); plain <- fit(~ tissue + age + chip)
        trend <- fit(~ tissue, trend = TRUE)
        write.csv(data.frame(pairs = pairs$p.value[, 2], plain = plain$p.value[, 2], sigma = trend$sigma,
            df = trend$df.residual, mean = trend$Amean, posterior = trend$s2.post), 'out.csv')""",
    )
    call = f"differential_methylation({GROUPS}, covariates := ['age', 'chip']"
    np.testing.assert_allclose(run_query(db, f"{call})").p_value, expected.pairs, 1e-6)
    np.testing.assert_allclose(run_query(db, f"{call}, method := 'limma')").p_value, expected.plain, 1e-6)
    df = expected.df.to_numpy(float)
    posterior, _ = moderate_variances(expected.sigma.values**2 * df, df, expected["mean"].values)
    np.testing.assert_allclose(posterior, expected.posterior, 1e-6)


def test_a_store_agrees_on_either_scale(db, store):
    sheet, wide = simulate_study(db, 60)
    expected = run_query(db, f"differential_methylation({GROUPS})")
    store.ingest("samples", sheet)
    store.ingest("methylation", wide.reset_index(), table="as_m", scale="m")
    store.ingest("methylation", (1 / (1 + 2**-wide)).reset_index(), table="as_beta")
    for table, scale in (("as_m", "m"), ("as_beta", "beta")):
        actual = run_query(store, f"differential_methylation({GROUPS}, source := '{table}')")
        np.testing.assert_allclose(actual[["p_value", "delta_beta"]], expected[["p_value", "delta_beta"]], 1e-4, 1e-7)
        assert set(
            run_query(store, f"differential_methylation({GROUPS}, test := 'welch', source := '{table}')").scale
        ) == {scale}


@pytest.mark.parametrize("test", ["moderated_t", "welch", "rank_sum", "paired_t", "signed_rank", "permutation"])
def test_untestable_probes_keep_their_rows(db, test):
    simulate_study(db, 50, subject=np.arange(48) // 2)
    db.execute("""
        CREATE VIEW holed AS
        SELECT probe_id, sample_id, CASE
            WHEN probe_id = 'cg0000' OR (probe_id = 'cg0001' AND tissue = 'tumour') THEN NULL
            WHEN probe_id = 'cg0002' THEN 0.1
            WHEN probe_id = 'cg0003' AND sample_id < 's03' THEN 'inf'::DOUBLE
            ELSE m_value END AS m_value
        FROM methylation NATURAL JOIN samples""")
    actual = run_query(db, f"differential_methylation({GROUPS}, test := '{test}', source := 'holed')")
    assert len(actual) == 50 and actual.p_value[:2].isna().all() and actual.p_value[4:].notna().all()
    assert not actual.p_value[2] < 1
    assert (actual.note.isna() == actual.p_value.notna()).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            f"differential_methylation({GROUPS}, covariates := ['tissue'])",
            "covariates .tissue. are collinear with factor",
        ),
        (f"differential_methylation({GROUPS}, covariates := ['weight'])", "no column 'weight'"),
        (f"differential_methylation({GROUPS}, covariates := ['age'], test := 'welch')", "takes no covariates"),
        (f"differential_methylation({GROUPS}, paired := true)", "No subject is in both groups"),
        (f"differential_methylation({GROUPS}, source := 'mislabelled')", "name the column m_value"),
        ("methylation_correlation('tissue')", "must hold numbers"),
        ("methylation_by_group('sample_id')", "does not divide the samples"),
        ("methylation_clusters(49)", "only 48 samples"),
    ],
)
def test_invalid_arguments_raise_specific_errors(db, call, message):
    simulate_study(db, 50)
    db.execute("CREATE VIEW mislabelled AS SELECT probe_id, sample_id, m_value AS beta FROM methylation")
    with pytest.raises(duckdb.Error, match=message):
        run_query(db, call)


def test_planted_variance_difference_is_detected(db):
    simulate_study(db, 500, n=96, effect=0)
    db.execute("""
        CREATE VIEW spread AS SELECT probe_id, sample_id, m_value * if(probe_id < 'cg0020' AND tissue = 'tumour', 3, 1)
        AS m_value FROM methylation NATURAL JOIN samples""")
    actual = run_query(db, f"differential_variance({GROUPS}, source := 'spread')")
    assert (actual.q_value[:20] < 0.05).all() and (actual.q_value[20:] < 0.05).sum() <= 3
    assert actual.log2_var_ratio[:20].mean() == pytest.approx(np.log2(9), abs=0.4)


@pytest.mark.parametrize(("top", "standardise"), [(100, False), (100, True), (6, False)])
def test_principal_components_are_those_of_the_most_variable_probes(db, top, standardise):
    _, wide = simulate_study(db, missing=0)
    x = wide.loc[wide.var(axis=1).nlargest(top).index].T
    u, d, _ = np.linalg.svd((x - x.mean()) / (x.std() if standardise else 1), full_matrices=False)
    actual = run_query(db, f"methylation_pca(top := {top}, standardise := {standardise})")
    size = min(top, 10)
    np.testing.assert_allclose(abs(actual.iloc[:, 1 : size + 1]), abs(u * d)[:, :size], 1e-7, 1e-9)
    np.testing.assert_allclose(actual.variance_explained[0], (d**2 / sum(d**2))[:size])
    assert actual.iloc[:, size + 1 : 11].isna().all(axis=None)


@pytest.mark.parametrize(("linkage", "distance"), [("ward", "euclidean"), ("average", "correlation")])
def test_clusters_are_those_of_the_most_variable_probes(db, linkage, distance):
    _, wide = simulate_study(db, missing=0)
    tree = hierarchy.linkage(wide.loc[wide.var(axis=1).nlargest(80).index].T, linkage, distance)
    actual = run_query(db, f"methylation_clusters(5, top := 80, linkage := '{linkage}', distance := '{distance}')")
    assert list(actual.cluster - 1) == list(pd.factorize(hierarchy.fcluster(tree, 5, "maxclust"))[0])
    np.testing.assert_allclose(np.sort(actual.height.dropna()), tree[:, 2])
    assert list(np.argsort(actual.leaf_order)) == list(hierarchy.leaves_list(tree))


def test_clusters_of_standardised_probes(db):
    _, wide = simulate_study(db, missing=0)
    tree = hierarchy.linkage(zscore(wide.loc[wide.var(axis=1).nlargest(80).index], axis=1, ddof=1).T, "complete")
    actual = run_query(db, "methylation_clusters(5, top := 80, linkage := 'complete', standardise := true)")
    assert list(actual.cluster - 1) == list(pd.factorize(hierarchy.fcluster(tree, 5, "maxclust"))[0])


def test_structure_with_missing_values_separates_tissues_and_excludes_a_failed_sample(db):
    sheet, _ = simulate_study(db, effect=3)
    db.execute("CREATE VIEW failed AS FROM methylation WHERE sample_id <> 's00' OR probe_id = 'cg0399'")
    clusters, components = (
        run_query(db, f"methylation_{x}(source := 'failed', top := 60)") for x in ("clusters", "pca")
    )
    tumour = sheet.tissue[1:] == "tumour"
    assert ((clusters.cluster[1:] == 1) == tumour).all() and ((components.pc1[1:] > 0) == tumour).all()
    assert clusters.cluster.isna()[0] and "missing" in components.note[0]


def test_counts_are_screened_as_log_cpm(db):
    simulate_study(db, 200, missing=0)
    db.execute("""
        CREATE TABLE expression AS
        SELECT probe_id AS gene, sample_id, round(2 ** (m_value + 6) * (1 + hash(sample_id) % 5)) AS value,
            'counts' AS scale
        FROM methylation;
        CREATE VIEW pooled AS SELECT sample_id, age FROM samples;
        CREATE TABLE logs AS SELECT gene AS probe_id, sample_id, value AS m_value FROM log_cpm()""")
    for call, column in (
        ("by_group('tissue', test := 'kruskal', ", "p_value"),
        ("correlation('age', sheet := 'pooled', method := 'ols', ", "p_value"),
        ("pca(", "pc1"),
        ("clusters(", "height"),
    ):
        actual = run_query(db, f"expression_{call}source := 'expression')")
        np.testing.assert_allclose(actual[column], run_query(db, f"methylation_{call}source := 'logs')")[column], 1e-7)
