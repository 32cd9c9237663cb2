import shutil
import subprocess

import duckdb
import numpy as np
import pandas as pd
import pytest
from support.expression import create_matrix, create_table, label_matrix, query_matrix, read_reference

from epiduck.common.messages import EpiduckError
from epiduck.genomics import matrix


@pytest.fixture
def marioni(db, shared):
    create_matrix(db, read_reference(shared, "marioni_counts", index_col=0), "counts")
    return db


def simulate_counts(seed, n_genes=2000, n_samples=8, mean=50):
    rng = np.random.default_rng(seed)
    level = rng.lognormal(np.log(mean), 1.2, (n_genes, 1)) * rng.uniform(0.5, 2, n_samples)
    return label_matrix(rng.negative_binomial(20, 20 / (20 + level)).astype(float))


def query_factors(db, arguments=""):
    return db.sql(f"FROM tmm_factors({arguments})").df().set_index("sample_id")


def test_tmm_matches_edger(marioni, shared):
    expected = read_reference(shared, "marioni_tmm", index_col=0)
    actual = query_factors(marioni).loc[expected.index]
    np.testing.assert_allclose(actual.tmm_factor, expected.tmm_factor, atol=1e-8, rtol=0)
    assert (actual.lib_size == expected.lib_size).all()
    assert (actual.is_reference == expected.is_reference).all()


def test_log_cpm_matches_edger(marioni, shared):
    expected = read_reference(shared, "marioni_logcpm", index_col=0)
    actual = query_matrix(marioni, "FROM log_cpm()").loc[expected.index, expected.columns]
    np.testing.assert_allclose(actual, expected, atol=1e-5, rtol=0)


@pytest.mark.reference
@pytest.mark.skipif(not shutil.which("Rscript"), reason="needs R")
def test_tmm_matches_edger_on_tied_and_sparse_counts(db, tmp_path):
    cases = [simulate_counts(seed, 600, 7, mean) for seed, mean in enumerate([0.05, 0.5, 3, 200])]
    for index, case in enumerate(cases):
        case.to_csv(tmp_path / f"{index}.csv")
    script = """if (!suppressMessages(require(edgeR))) quit(status = 3)
        for (i in 0:3) cat(sprintf('%.15g', calcNormFactors(as.matrix(read.csv(paste0(i, '.csv'))[-1]))), '')"""
    process = subprocess.run(["Rscript", "-e", script], cwd=tmp_path, capture_output=True, text=True)
    if process.returncode == 3:
        pytest.skip("needs edgeR")
    for case, expected in zip(cases, np.array(process.stdout.split(), float).reshape(4, 7), strict=True):
        create_matrix(db, case, "counts")
        np.testing.assert_allclose(query_factors(db).tmm_factor, expected, atol=1e-10, rtol=0)


def test_tmm_corrects_composition_bias_and_is_one_on_null_data(db):
    null_counts = simulate_counts(1)
    create_matrix(db, null_counts, "counts")
    np.testing.assert_allclose(query_factors(db).tmm_factor, 1, atol=0.04)
    skewed = null_counts.copy()
    skewed.iloc[:100, 0] *= 20
    create_matrix(db, skewed, "counts")
    actual = query_matrix(db, "FROM cpm()").iloc[100:].sum()
    assert actual.iloc[0] / actual.iloc[1:].mean() == pytest.approx(1, abs=0.05)


def test_tmm_ignores_row_order_and_batching(db, monkeypatch):
    create_matrix(db, simulate_counts(2).mask(np.random.default_rng(0).random((2000, 8)) < 0.02), "counts")
    expected = query_factors(db)
    db.execute("CREATE VIEW shuffled AS FROM expression ORDER BY hash(gene, sample_id)")
    monkeypatch.setattr(matrix, "BATCH_CELLS", 6000)
    pd.testing.assert_frame_equal(query_factors(db, "source := 'shuffled'"), expected, check_exact=True)


def test_empty_library_has_null_factor_and_does_not_affect_others(db):
    create_matrix(db, simulate_counts(3), "counts")
    before = query_factors(db)
    create_matrix(db, simulate_counts(3).assign(empty=0.0), "counts")
    after = query_factors(db)
    assert after.note["empty"] == "no reads"
    np.testing.assert_allclose(after.tmm_factor, [*before.tmm_factor, np.nan])
    assert db.sql("SELECT count(value) FROM log_cpm() WHERE sample_id = 'empty'").fetchall()[0] == (0,)


def test_cpm_accepts_saved_factors_and_a_cte(db):
    create_matrix(db, simulate_counts(4, 50), "counts")
    create_table(db, "saved", query_factors(db).reset_index().assign(tmm_factor=1.0))
    np.testing.assert_allclose(query_matrix(db, "FROM cpm(factors := 'saved')").sum(), 1e6)
    query = (
        """WITH "it's" AS (FROM expression WHERE sample_id = 'S000') SELECT sum(value) FROM cpm(source := 'it''s')"""
    )
    assert db.sql(query).fetchall()[0][0] == pytest.approx(1e6)


@pytest.mark.parametrize(
    "query", ["FROM tmm_factors()", "FROM cpm()", "SELECT count(*) FROM log_cpm()", "FROM cpm(factors := 'saved')"]
)
@pytest.mark.parametrize("scale", ["log", "linear", None])
def test_only_counts_are_normalised(db, query, scale):
    create_matrix(db, np.log2(simulate_counts(5, 50) + 1), scale or ("log" if "saved" in query else None))
    db.execute("CREATE TABLE saved AS SELECT 'S000' AS sample_id, 1e6 AS lib_size, 1 AS tmm_factor")
    with pytest.raises(duckdb.Error, match="need read counts"):
        db.sql(query).fetchall()


def test_negative_counts_raise(db):
    values = simulate_counts(6, 50)
    values.iloc[3, 2] = -1
    create_matrix(db, values, "counts")
    with pytest.raises(duckdb.Error, match="negative or infinite counts in sample S002"):
        query_factors(db)


def create_two_groups(db, values):
    create_table(
        db, "samples", pd.DataFrame({"sample_id": values.columns, "arm": np.resize(["a", "b"], values.shape[1])})
    )
    create_matrix(db, values, "counts")


def query_differential_expression(db, options=""):
    return db.sql(f"FROM differential_expression('arm', 'a', 'b'{options})").df().set_index("gene").sort_index()


@pytest.mark.reference
@pytest.mark.skipif(not shutil.which("Rscript"), reason="needs R")
def test_differential_expression_matches_limma_trend(db, tmp_path):
    values = simulate_counts(7, 1000)
    values.to_csv(tmp_path / "counts.csv")
    script = """if (!suppressMessages(require(edgeR))) quit(status = 3)
        y <- cpm(calcNormFactors(DGEList(read.csv('counts.csv', row.names = 1))), log = TRUE)
        fit <- eBayes(lmFit(y, cbind(1, rep(1:0, 4))), trend = TRUE)
        write.csv(topTable(fit, 2, Inf, sort.by = 'none'), 'fit.csv')"""
    if subprocess.run(["Rscript", "-e", script], cwd=tmp_path).returncode == 3:
        pytest.skip("needs edgeR")
    create_two_groups(db, values)
    actual = query_differential_expression(db, ", trend := true, min_count := 0")
    expected = pd.read_csv(tmp_path / "fit.csv")
    actual_columns = actual[["difference", "statistic", "p_value", "q_value"]]
    np.testing.assert_allclose(actual_columns, expected[["logFC", "t", "P.Value", "adj.P.Val"]], rtol=1e-6, atol=1e-9)


@pytest.mark.parametrize("test", ["moderated_t", "welch", "rank_sum"])
def test_differential_expression_detects_effects_and_controls_false_discoveries(db, test):
    values = simulate_counts(8, 1000, 24, mean=200)
    values.iloc[-1] = 0
    create_two_groups(db, values)
    noise = query_differential_expression(db, f", test := '{test}'")
    assert not (noise.q_value < 0.05).any()
    notes = noise.note.dropna()
    assert notes.pop("G00999") == "not expressed in these samples" and set(notes) == {"too few reads"}
    assert values.loc[notes.index].mean(axis=1).max() < 15
    values.iloc[:40, ::2] *= 4
    create_two_groups(db, values)
    actual = query_differential_expression(db, f", test := '{test}'")
    assert (actual.q_value[:40] < 0.05).all() and (actual.q_value[40:] < 0.05).sum() <= 6
    assert actual.difference[:40].mean() == pytest.approx(2, abs=0.15)


def test_log_expression_transforms_each_scale(db):
    values = simulate_counts(9, 100)
    create_matrix(db, values, "counts")
    np.testing.assert_allclose(query_matrix(db, "FROM log_expression()"), query_matrix(db, "FROM log_cpm()"))
    for scale, expected in [("linear", np.log2(values + 1)), ("log", values)]:
        create_matrix(db, values, scale)
        np.testing.assert_allclose(query_matrix(db, "FROM log_expression()"), expected)


@pytest.mark.parametrize("call", ["tmm_factors(", "differential_expression('tissue', 'a', 'b', "])
def test_log_values_labelled_as_counts_raise(db, call):
    counts = label_matrix(np.random.default_rng(0).poisson(100, (50, 6)))
    create_table(db, "samples", pd.DataFrame({"sample_id": counts.columns, "tissue": list("aaabbb")}))
    create_matrix(db, counts, "counts")
    derived = "WITH own AS (SELECT * REPLACE ({} AS value) FROM expression) FROM {}source := 'own')"
    assert db.sql(derived.format("value + 0.5", call)).fetchall()
    with pytest.raises(duckdb.Error, match="as logs are"):
        db.sql(derived.format("log2(value + 1)", call)).fetchall()


def test_scale_inference_accepts_estimated_counts_and_rejects_ratios(store):
    rng, genes = np.random.default_rng(0), [f"g{index}" for index in range(300)]
    estimated = rng.poisson(2000, 300) + np.where(rng.random(300) < 0.2, 0.37, 0)
    store.ingest("expression", {"gene": genes, "s1": estimated})
    assert store.sql("SELECT DISTINCT scale FROM expression").fetchall() == [("counts",)]
    with pytest.raises(EpiduckError, match=r"ratios or logs\. Give --scale"):
        store.ingest("expression", {"gene": genes, "s1": rng.lognormal(0, 0.5, 300)}, table="ratios")
