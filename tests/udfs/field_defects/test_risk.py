"""The risk score: its cross-validation, its frozen model, and defects in matched tumours."""

import duckdb
import numpy as np
import pandas as pd
import pytest
from scipy import stats
from support.field_defect_data import (
    COMPARISON,
    create_beta_table,
    create_table,
    load_cohort,
    load_hnscc,
    simulate_cohort,
)

from epiduck.genomics import matrix
from epiduck.udfs.field_defects import risk
from epiduck.udfs.models.roc import compute_auc


def query_by_sample(db, call):
    return db.sql(f"FROM {call} ORDER BY sample_id").df().set_index("sample_id")


def run_cross_validation(db, options=""):
    return query_by_sample(db, f"field_defect_cv({COMPARISON}{options})")


def compute_score_auc(actual):
    return compute_auc(actual.score.to_numpy(), actual.is_case.to_numpy())


def fit_model(db, options=""):
    db.execute(f"CREATE OR REPLACE TABLE model AS FROM fit_field_defects({COMPARISON}{options})")
    return db.sql("FROM model ORDER BY rank").df().set_index("probe_id")


def compute_expected_z(beta, normals):
    return beta.sub(normals.mean(axis=1), axis=0).div(normals.std(axis=1), axis=0)


@pytest.mark.parametrize("method", ["nested", "paper"])
def test_scores_equal_a_plain_computation_from_ievora_on_each_training_set(db, method):
    beta, sheet = load_cohort(db, *simulate_cohort(1, 400, n_defects=60))
    actual = run_cross_validation(db, f", n_top := 25, p_threshold := 0.005, method := '{method}'")
    for fold, tested in actual.groupby("fold"):
        create_table(db, "training", sheet[~sheet.sample_id.isin(tested.index)])
        chosen = f"FROM ievora({COMPARISON}, sheet := 'training') WHERE rank > 0 AND log2_var_ratio > 0 ORDER BY rank"
        top = beta.loc[db.sql(chosen).df().probe_id[:25]]
        normals = actual.index[~actual.is_case & ((actual.fold == fold) == (method == "paper"))]
        z = compute_expected_z(top[tested.index], top[normals])
        p = 2 * stats.norm.sf(z.abs())
        share = (p < 0.005).sum(axis=0) / z.count()
        np.testing.assert_allclose(tested.score, share, atol=1e-6)
        assert tested.n_present.tolist() == z.count().tolist()
        evidence = np.nanmean(-stats.norm.logsf(z.abs()), axis=0)
        assert np.argsort(tested.score.to_numpy()).tolist() == np.lexsort((evidence, share)).tolist()


def test_planted_defects_give_a_high_auc(db):
    load_cohort(db, *simulate_cohort(2, n_defects=40))
    actual = run_cross_validation(db)
    assert compute_score_auc(actual) > 0.98
    assert (actual.predicted == actual.is_case).mean() > 0.9


@pytest.mark.slow
def test_auc_averages_a_half_on_noise_where_the_papers_protocol_gives_over_nine_tenths(db):
    _, sheet = load_cohort(db, *simulate_cohort(3, 2500))
    nested, published, n_features = [], [], []
    for seed in range(16):
        create_table(db, "samples", sheet.assign(tissue=np.random.default_rng(seed).permutation(sheet.tissue)))
        actual = run_cross_validation(db, ", max_p_t := 1")
        nested.append(compute_score_auc(actual))
        n_features.append(actual.n_features.min())
        if seed < 3:
            published.append(compute_score_auc(run_cross_validation(db, ", max_p_t := 1, method := 'paper'")))
    assert min(n_features) > 10
    assert np.mean(nested) == pytest.approx(0.5, abs=0.04)
    assert np.mean(published) > 0.9


@pytest.mark.slow
def test_auc_averages_a_half_on_real_betas_with_shuffled_labels(db, shared):
    _, sheet = load_hnscc(db, shared)
    areas = []
    for seed in range(20):
        create_table(db, "samples", sheet.assign(tissue=np.random.default_rng(seed).permutation(sheet.tissue)))
        areas.append(compute_score_auc(run_cross_validation(db)))
    assert np.mean(areas) == pytest.approx(0.5, abs=0.03)


def test_replicates_of_a_subject_share_a_fold(db):
    beta, sheet = simulate_cohort(4, 300, n_normal=20, n_adjacent=20)
    replicates = sheet.assign(sample_id=sheet.sample_id + "b")
    load_cohort(db, pd.concat([beta, beta.add_suffix("b")], axis=1), pd.concat([sheet, replicates]))
    fold = run_cross_validation(db).fold
    assert fold[sheet.sample_id].tolist() == fold[replicates.sample_id].tolist()


def test_results_do_not_depend_on_row_order(db):
    beta, sheet = load_cohort(db, *simulate_cohort(5, 300, n_defects=70))
    scores, model = run_cross_validation(db), fit_model(db)
    create_beta_table(db, "methylation", beta, shuffle=1)
    create_table(db, "samples", sheet[::-1])
    pd.testing.assert_frame_equal(run_cross_validation(db), scores, check_exact=True)
    pd.testing.assert_frame_equal(fit_model(db), model, check_exact=True)


def test_with_nothing_selected_scores_are_zero_and_there_is_no_model(db):
    _, sheet = load_cohort(db, *simulate_cohort(6, 100, heavy_tails=False))
    actual = run_cross_validation(db)
    assert set(zip(actual.score, actual.note, strict=True)) == {(0, "the other folds select no probe")}
    with pytest.raises(duckdb.Error, match="selects no probe"):
        fit_model(db)
    create_table(db, "samples", sheet[48:])
    with pytest.raises(duckdb.Error, match="at least 3 subjects"):
        run_cross_validation(db)


def test_a_new_sample_scores_the_same_alone_as_in_a_batch(db):
    beta, _ = load_cohort(db, *simulate_cohort(7, 300, n_defects=60))
    model = fit_model(db)
    # The new cohort reuses the training ids.
    new, sheet = simulate_cohort(8, 300, n_defects=60, n_normal=18, n_adjacent=30)
    create_beta_table(db, "batch", new)
    batch = query_by_sample(db, "score_field_defects('model', source := 'batch')")
    z = compute_expected_z(new.loc[model.index], beta.loc[model.index].iloc[:, :50])
    np.testing.assert_allclose(
        batch.defect_fraction, (z.abs() > stats.norm.isf(model.p_threshold.iloc[0] / 2)).sum() / z.count()
    )
    assert (batch.predicted.to_numpy() == (sheet.tissue == "adjacent")).mean() > 0.9
    assert not batch.in_training.any()
    for sample in ("s003", "s040"):
        create_beta_table(db, "alone", new[[sample]].dropna())
        alone = query_by_sample(db, "score_field_defects('model', source := 'alone')")
        assert alone.drop(columns="note").equals(batch.loc[[sample]].drop(columns="note"))


def test_a_validation_set_of_noise_has_a_high_auc_only_against_its_own_normals(db):
    load_cohort(db, *simulate_cohort(9, 3000))
    fit_model(db, ", max_p_t := 1, n_top := 469, p_threshold := 0.001")
    beta, sheet = simulate_cohort(10, 3000, n_normal=10, n_adjacent=70, prefix="v")
    load_cohort(db, beta, sheet)
    is_case = (sheet.tissue == "adjacent").to_numpy()
    assert 0.25 < compute_auc(query_by_sample(db, "score_field_defects('model')").score.to_numpy(), is_case) < 0.75
    assert (
        compute_auc(query_by_sample(db, "score_field_defects('model', method := 'paper')").score.to_numpy(), is_case)
        > 0.95
    )


def test_no_call_below_min_present_and_epicv2_names_match(db):
    beta, _ = load_cohort(db, *simulate_cohort(11, 200, n_defects=60))
    model = fit_model(db, ", n_top := 40")
    new = beta.iloc[:, 60:63].fillna(0.1).set_axis(["whole", "most", "few"], axis=1)
    new.loc[model.index[:10], "most"] = new.loc[model.index[:20], "few"] = np.nan
    create_beta_table(db, "plain", new)
    create_beta_table(db, "epicv2", new.rename(index=lambda probe: f"{probe}_BC11"))
    actual = query_by_sample(db, "score_field_defects('model', source := 'epicv2')")
    assert actual.equals(query_by_sample(db, "score_field_defects('model', source := 'plain')"))
    assert actual.n_present.to_dict() == {"few": 20, "most": 30, "whole": 40}
    assert set(actual.n_features) == {40}
    assert actual[["score", "predicted", "defect_fraction"]].isna().sum(axis=1).tolist() == [3, 0, 0]
    assert "too few" in actual.note["few"]


def test_a_training_normal_is_compared_with_the_other_normals(db):
    beta, _ = load_cohort(db, *simulate_cohort(12, 100, n_defects=30, n_normal=10))
    top = beta.loc[fit_model(db).index]
    z = db.sql("FROM field_defect_z_scores('model')").df().pivot(index="probe_id", columns="sample_id", values="z")
    for sample in top.columns[:12]:
        expected = compute_expected_z(top[[sample]], top.iloc[:, :10].drop(columns=sample, errors="ignore"))
        np.testing.assert_allclose(z.loc[top.index, sample], expected[sample], rtol=1e-8)
    assert query_by_sample(db, "score_field_defects('model')").in_training.all()


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("FROM model WHERE false", "no rows"),
        ("SELECT * EXCLUDE (sd) FROM model", "no column 'sd'"),
        ("FROM model UNION ALL FROM model", "more than once"),
        ("SELECT * REPLACE (NULL::DOUBLE AS mean) FROM model", "no mean"),
    ],
)
def test_an_invalid_model_is_rejected(db, model, message):
    load_cohort(db, *simulate_cohort(13, 50, n_defects=20))
    fit_model(db)
    with pytest.raises(duckdb.Error, match=message):
        db.sql(f"WITH damaged AS ({model}) FROM score_field_defects('damaged')").fetchall()


@pytest.mark.parametrize("inherited", [True, False])
def test_progression_is_found_only_where_tumours_inherit_the_defects(db, inherited):
    beta, sheet = simulate_cohort(14, 200, n_defects=80, heavy_tails=False)
    beta.iloc[:40] = 1 - beta.iloc[:40]
    adjacent, normal_mean = beta.iloc[:, 50:], beta.iloc[:, :50].mean(axis=1).to_numpy()[:, None]
    origin = adjacent if inherited else adjacent.set_axis(np.roll(adjacent.columns, 1), axis=1)[adjacent.columns]
    tumour = (normal_mean + 2.2 * (origin - normal_mean)).clip(0, 1).add_suffix("t")
    tumours = sheet[50:].assign(sample_id=tumour.columns, tissue="tumour")
    load_cohort(db, pd.concat([beta, tumour], axis=1), pd.concat([sheet, tumours]))
    pairs = db.sql("FROM field_defect_progression('field_defect_model')").df()
    assert (pairs.adjacent_id + "t").tolist() == pairs.tumour_id.tolist()
    [actual] = db.sql("FROM field_defect_progression_test").df().itertuples()
    assert actual.n_subjects == 42
    if inherited:
        assert (actual.n_reversed, actual.n_progressed > 0.9 * pairs.n_defects.sum()) == (0, True)
        assert max(actual.p_value, actual.p_own_tumour, actual.p_fisher) < 1e-6
        assert (actual.share_in_own_tumour, actual.share_in_other_tumours < 0.5) == (1, True)
    else:
        assert min(actual.p_value, actual.p_own_tumour, actual.p_fisher) > 0.05
    median = dict(db.sql("SELECT tissue, median(defect_fraction) FROM field_defect_fractions GROUP BY ALL").fetchall())
    assert (median["normal"], round(median["adjacent"], 1)) in ((0, 0.2), (0, 0.3))


def test_a_stored_cohort_gives_the_same_in_any_blocks_and_its_exported_model_scores_alike(store, tmp_path, monkeypatch):
    beta, sheet = simulate_cohort(15, 700, n_defects=60)
    store.ingest("methylation", beta.rename_axis("probe_id"))
    store.ingest("samples", sheet)
    expected = run_cross_validation(store)
    monkeypatch.setattr(matrix, "BLOCK_CELLS", 1)
    monkeypatch.setattr(risk, "BATCH_CELLS", 1000)
    pd.testing.assert_frame_equal(run_cross_validation(store), expected, check_exact=True)
    store.sql(f"CREATE TABLE model AS FROM fit_field_defects({COMPARISON})")
    store.export("model", tmp_path / "model.csv")
    store.ingest("table", tmp_path / "model.csv", table="copied")
    scores = query_by_sample(store, "score_field_defects('model')")
    monkeypatch.setattr("epiduck.udfs.field_defects.model._BLOCK_PROBES", 7)
    pd.testing.assert_frame_equal(query_by_sample(store, "score_field_defects('copied')"), scores, check_exact=True)
    assert scores.in_training.all()


def test_a_model_subset_never_reports_training_samples_as_new(db):
    load_cohort(db, *simulate_cohort(16, 100, n_defects=40))
    fit_model(db)
    query = "WITH part AS (FROM model WHERE {}) SELECT DISTINCT in_training FROM score_field_defects('part')"
    assert db.sql(query.format("rank <= 10")).fetchall() == [(True,)]
    assert db.sql(query.format("rank % 2 = 1")).fetchall() == [(True,)]
    assert db.sql(query.format("rank > 1")).fetchall() == [(None,)]
