"""Cell fractions, references built from purified cells, and the marker check."""

import shutil
import subprocess

import duckdb
import numpy as np
import pandas as pd
import pytest
from scipy import optimize, stats
from support.field_defect_data import create_beta_table, create_table, load_cohort, read_tsv

TYPES = ["B", "T", "fat"]
PROBES = [f"cg{i:08}" for i in range(300)]


def query_fractions(db, options=""):
    actual = db.sql(f"FROM cell_fractions('reference'{options})").df()
    return actual.pivot(index="sample_id", columns="cell_type", values="fraction")


def make_profiles():
    """Probes 0-19 mark the first type, 20-39 the second and 40-59 the third."""
    beta = np.repeat(np.random.default_rng(0).uniform(0.05, 0.2, (300, 1)), 3, axis=1)
    beta[np.arange(60), np.arange(60) // 20] += 0.7
    beta[::2] = 1 - beta[::2]
    return pd.DataFrame(beta, pd.Index(PROBES, name="probe_id"), TYPES)


def load_mixtures(db, seed, n=20, noise=0.01):
    rng = np.random.default_rng(seed)
    truth = pd.DataFrame(rng.dirichlet([0.7] * 3, n), [f"m{i:02}" for i in range(n)], TYPES)
    beta = (make_profiles() @ truth.T + rng.normal(0, noise, (300, n))).clip(0, 1)
    load_cohort(db, beta, pd.DataFrame({"sample_id": truth.index, "tissue": "normal"}))
    create_table(db, "reference", make_profiles()[:60].reset_index())
    return beta, truth


def load_purified(db, seed, markers=True):
    rng, labels = np.random.default_rng(seed), np.repeat(TYPES, [3, 4, 6])
    beta = make_profiles()[labels if markers else ["B"] * 13].set_axis([f"p{i:02}" for i in range(13)], axis=1)
    beta += rng.normal(size=beta.shape) * rng.uniform(0.005, 0.015, (300, 1))
    beta.iloc[5, 0] = np.nan
    return load_cohort(db, beta, pd.DataFrame({"sample_id": beta.columns, "cell_type": labels}))


@pytest.mark.parametrize(("method", "tolerance"), [("rpc", 1e-4), ("cp_inequality", 1e-6), ("cp_equality", 1e-6)])
@pytest.mark.parametrize(("tissue", "reference"), [("blood", "centDHSbloodDMC"), ("breast_mixture", "centEpiFibFatIC")])
def test_matches_epidish(db, shared, tissue, reference, method, tolerance):
    directory = shared / "reference/field_defects/cells"
    create_beta_table(db, "methylation", read_tsv(directory / f"{tissue}_beta.tsv.gz", index_col=0))
    create_table(db, "reference", read_tsv(directory / f"{reference}.tsv.gz"))
    actual = query_fractions(db, f", method := '{method}'")
    expected = read_tsv(directory / f"{tissue}_fractions.tsv", index_col=["method", "sample_id"])
    assert actual.shape == expected.loc[method].shape
    assert (actual - expected.loc[method]).abs().max(axis=None, skipna=False) < tolerance
    if (tissue, method) == ("blood", "cp_inequality"):
        assert (actual - expected.loc["cp_inequality_peer_bug"]).abs().max(axis=None) > 0.1


@pytest.mark.parametrize("method", ["rpc", "cp", "cp_equality"])
def test_known_mixtures_are_recovered_and_exact_ones_exactly(db, method):
    for noise, tolerance in ((0.01, 0.02), (0, 1e-9)):
        _, truth = load_mixtures(db, 1, noise=noise)
        np.testing.assert_allclose(query_fractions(db, f", method := '{method}'"), truth, atol=tolerance)
    create_beta_table(db, "methylation", make_profiles())
    np.testing.assert_allclose(query_fractions(db, f", method := '{method}'"), np.eye(3), atol=1e-9)


def test_rpc_resists_outlying_probes(db):
    beta, truth = load_mixtures(db, 2)
    beta.iloc[1:12:2] = 1.0
    create_beta_table(db, "methylation", beta)
    assert (query_fractions(db) - truth).abs().max(axis=None) < 0.02
    assert (query_fractions(db, ", method := 'cp'") - truth).abs().max(axis=None) > 0.1


@pytest.mark.parametrize(("method", "min_total"), [("cp", -np.inf), ("cp_equality", 1)])
def test_projection_agrees_with_a_general_optimiser(db, method, min_total):
    rng = np.random.default_rng(3)
    reference = rng.uniform(0, 1, (40, 1)) * 0.6 + rng.uniform(0, 0.4, (40, 9))
    beta = (reference @ rng.normal(0.1, 0.2, (9, 15))).clip(0, 1)
    beta[rng.random(beta.shape) < 0.1] = np.nan
    create_table(db, "reference", pd.DataFrame(reference, PROBES[:40], list("abcdefghi")).reset_index())
    create_beta_table(db, "methylation", pd.DataFrame(beta, PROBES[:40], [f"m{i:02}" for i in range(15)]))
    for y, actual in zip(beta.T, query_fractions(db, f", method := '{method}'").to_numpy(), strict=True):
        best = optimize.minimize(
            lambda x, y=y: np.nansum((reference @ x - y) ** 2),
            np.full(9, 1 / 9),
            bounds=[(0, 1)] * 9,
            constraints=optimize.LinearConstraint(np.ones(9), min_total, 1),
            tol=1e-14,
        )
        np.testing.assert_allclose(actual, best.x, atol=1e-5)


def test_a_sample_gets_the_same_fractions_alone_in_any_layout_and_on_epicv2(db):
    beta, _ = load_mixtures(db, 4)
    beta.iloc[::7, 3] = np.nan
    create_beta_table(db, "methylation", beta)
    batch = query_fractions(db)
    create_beta_table(db, "methylation", beta[["m03"]].dropna().rename(index=lambda probe: f"{probe}_TC21"), shuffle=1)
    create_table(
        db,
        "reference",
        make_profiles()[:60].reset_index().melt("probe_id", var_name="cell_type", value_name="beta")[::-1],
    )
    assert query_fractions(db).equals(batch.loc[["m03"]])


@pytest.mark.parametrize("method", ["rpc", "cp"])
def test_samples_that_cannot_be_fitted_keep_their_rows(db, method):
    beta, _ = load_mixtures(db, 5, n=4)
    reference = make_profiles()[:60].copy()
    reference.iloc[:35, 1] = reference.iloc[:35, 2]
    create_table(db, "reference", reference.reset_index())
    beta.iloc[25:, 1], beta.iloc[35:, 2], beta.iloc[:60, 3] = np.nan, np.nan, np.nan
    create_beta_table(db, "methylation", beta)
    actual = db.sql(f"FROM cell_fractions('reference', method := '{method}') WHERE cell_type = 'B'").df()
    assert actual.n_present.tolist() == [60, 25, 35, 0]
    assert actual.fraction.isna().tolist() == [False, True, True, True]
    assert [note[:7] for note in actual.note[1:]] == ["too few", "its pro", "too few"]


@pytest.mark.parametrize(
    ("reference", "message"),
    [
        ("FROM reference WHERE false", "no rows"),
        ("SELECT probe_id, B FROM reference", "at least two cell types"),
        ("SELECT *, (B + T) / 2 AS lymphocyte FROM reference", "cannot distinguish"),
        ("SELECT *, 1234 AS pos FROM reference", "column pos contains 1234"),
        ("SELECT *, 'TP53' AS gene FROM reference", "column gene is not numeric"),
        ("FROM reference UNION ALL FROM reference", "more than once"),
        ("SELECT * EXCLUDE (probe_id) FROM reference", "does not name a probe"),
        ("SELECT * REPLACE ('x' || probe_id AS probe_id) FROM reference", "No probe of the reference"),
    ],
)
def test_an_invalid_reference_is_rejected(db, reference, message):
    load_mixtures(db, 6, n=2)
    with pytest.raises(duckdb.Error, match=message):
        db.sql(f"WITH given AS ({reference}) FROM cell_fractions('given')").fetchall()


def test_a_built_reference_has_the_planted_markers_and_validates_on_other_samples(db):
    load_purified(db, 7)
    db.execute("CREATE TABLE reference AS FROM build_cell_reference('cell_type')")
    markers = db.sql("SELECT probe_id, cell_type FROM reference WHERE is_marker ORDER BY probe_id").fetchall()
    assert markers == list(zip(PROBES, np.repeat(TYPES, 20), strict=False))
    assert len(db.sql("FROM build_cell_reference('cell_type', n_markers := 5)").fetchall()) == 15 * 3
    _, sheet = load_purified(db, 8)
    actual = db.sql("FROM validate_cell_reference('reference')").df()
    assert (actual.correlation.min() > 0.999, actual.rmse.max() < 0.01, set(actual.n_mixtures)) == (True, True, {100})
    create_table(db, "samples", sheet.replace({"B": "T", "T": "B"}))
    assert db.sql("FROM validate_cell_reference('reference')").df().correlation.lt(0).tolist() == [True, True, False]


def test_noise_has_no_markers(db):
    load_purified(db, 9, markers=False)
    with pytest.raises(duckdb.Error, match="No probe marks B, fat, T"):
        db.sql("FROM build_cell_reference('cell_type', min_difference := 0, max_q := 0.01)").fetchall()


@pytest.mark.skipif(not shutil.which("Rscript"), reason="needs R")
@pytest.mark.reference
def test_marker_p_values_match_limma(db, tmp_path):
    beta, _ = load_purified(db, 10)
    beta.to_csv(tmp_path / "beta.csv")
    script = """
        if (!require(limma, quietly = TRUE)) quit(status = 3)
        fit <- lmFit(read.csv('beta.csv', row.names = 1), diag(3)[rep(1:3, c(3, 4, 6)), ])
        write.csv(eBayes(contrasts.fit(fit, diag(1.5, 3) - 0.5))$p.value, 'p.csv')"""
    if subprocess.run(["Rscript", "-e", script], cwd=tmp_path).returncode == 3:
        pytest.skip("needs limma")
    actual = db.sql("FROM build_cell_reference('cell_type')").df()
    actual = actual.pivot(index="probe_id", columns="cell_type", values="p_value")[TYPES]
    np.testing.assert_allclose(actual, pd.read_csv(tmp_path / "p.csv", index_col=0).loc[actual.index], rtol=1e-6)


def test_the_dhs_filter_uses_each_cell_types_own_track(db):
    load_purified(db, 11)
    create_table(db, "probes", pd.DataFrame({"probe_id": PROBES, "chrom": "chr1", "pos": np.arange(300) + 1}))
    regions = {"track": ["b", "T", "T"], "chrom": "chr1", "start_pos": [1, 16, 41], "end_pos": [4, 27, 43]}
    call = (
        "SELECT cell_type, count(*) FROM build_cell_reference('cell_type', dhs := 'dhs') WHERE is_marker GROUP BY ALL"
    )
    create_table(db, "dhs", pd.DataFrame(regions))
    assert dict(db.sql(call).fetchall()) == {"B": 4, "T": 7, "fat": 20}
    create_table(db, "dhs", pd.DataFrame(regions).assign(track="all"))
    assert dict(db.sql(call).fetchall()) == {"B": 9, "T": 7, "fat": 3}


def test_the_marker_check_tells_markers_from_other_probes(db):
    beta, _ = load_mixtures(db, 12, n=40)
    db.execute("CREATE TABLE fractions AS FROM cell_fractions('reference')")

    def check_markers(probes):
        create_table(db, "selected", pd.DataFrame({"probe_id": pd.Series(probes, dtype="string")}))
        return db.sql("FROM cell_marker_check('selected', 'fractions') WHERE cell_type = 'B'").df().iloc[0]

    markers, others = check_markers(PROBES[:20]), check_markers(PROBES[200:])
    assert (markers.n_selected_markers, markers.p_greater < 1e-10) == (20, True)
    assert (others.n_selected_markers <= 3, others.p_less < 0.01) == (True, True)
    size = np.abs(stats.pearsonr(beta, query_fractions(db)["B"].to_numpy()[None], axis=1).statistic)
    assert others.p_less == pytest.approx(stats.mannwhitneyu(size[200:], size[:200], alternative="less").pvalue)
    assert check_markers([]).note == "no selected probe can be tested"


@pytest.mark.skipif(not shutil.which("Rscript"), reason="needs R")
@pytest.mark.reference
def test_a_reference_saved_by_r_is_used_as_it_is(store, tmp_path):
    make_profiles()[:60].to_csv(tmp_path / "given.csv")
    script = (
        "cent.m <- as.matrix(read.csv('given.csv', row.names = 1)); save(cent.m, file = 'cent.m.rda', compress = 'xz')"
    )
    subprocess.run(["Rscript", "-e", f"{script}; write.csv(cent.m, 'cent.csv')"], cwd=tmp_path, check=True)
    store.ingest("methylation", make_profiles())
    for name in ("cent.m.rda", "cent.csv"):
        store.ingest("table", tmp_path / name, table="reference", replace=True)
        np.testing.assert_allclose(query_fractions(store), np.eye(3), atol=1e-6)
