"""Field defects under batch shifts, failed probes, repeated biopsies, unbalanced sex and differences in cell mix."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, logit
from support.field_defect_data import COMPARISON, create_beta_table, create_table, load_cohort, load_hnscc

N_NORMAL, N_ADJACENT, N_PROBES, N_DEFECTS = 50, 42, 1500, 120
IS_CASE = np.arange(N_NORMAL + N_ADJACENT) >= N_NORMAL
LEVELS = np.random.default_rng(0).normal(np.resize([-2.8, -2.8, 2.0], N_PROBES), 0.5)[:, None]
DEFECTS = np.flatnonzero(LEVELS < -2)[::5][:N_DEFECTS]
BATCH_EFFECTS = {
    "background": lambda beta, rng: beta + 0.02 * (1 - beta),
    "low values only": lambda beta, rng: beta + 0.03 * (LEVELS < 0),
    "compression": lambda beta, rng: 0.03 + 0.93 * beta,
    "logit": lambda beta, rng: expit(logit(beta) - 0.5),
    "by probe": lambda beta, rng: beta + rng.uniform(0.01, 0.04, LEVELS.shape) * (1 - beta),
}


def simulate_betas(rng, means=None, has_defects=False):
    beta = expit((LEVELS if means is None else logit(means)) + rng.normal(0, 0.25, (N_PROBES, len(IS_CASE))))
    shape = (len(DEFECTS), len(IS_CASE))
    beta[DEFECTS] += has_defects * IS_CASE * (rng.random(shape) < 0.25) * rng.uniform(0.1, 0.3, shape)
    return beta.clip(0, 0.999)


def label_betas(beta, prefix="s"):
    return pd.DataFrame(
        beta, [f"cg{index:08}" for index in range(N_PROBES)], [f"{prefix}{index:03}" for index in range(len(IS_CASE))]
    )


def load_betas(db, beta, **columns):
    frame = label_betas(beta)
    sheet = pd.DataFrame({"sample_id": frame.columns, "tissue": np.where(IS_CASE, "adjacent", "normal"), **columns})
    load_cohort(db, frame, sheet)


def query_defects(db):
    return {int(probe[2:]) for (probe,) in db.sql("SELECT probe_id FROM field_defects").fetchall()}


def count_published_defects(db, options=""):
    return len(db.sql(f"FROM find_field_defects({COMPARISON}, method := 'paper'{options})").fetchall())


def query_auc(db, options=""):
    return db.sql(f"SELECT auc(score, is_case).auc FROM field_defect_cv({COMPARISON}{options})").fetchall()[0][0]


def score_batch(db, frame, model="model", options=""):
    create_beta_table(db, "batch", frame)
    return db.sql(f"FROM score_field_defects('{model}', source := 'batch'{options}) ORDER BY sample_id").df()


@pytest.fixture
def model_db(db):
    load_betas(db, simulate_betas(np.random.default_rng(1), has_defects=True))
    db.execute(f"""
        CREATE TABLE model AS FROM fit_field_defects({COMPARISON});
        CREATE TABLE old_model AS SELECT * EXCLUDE (anchors) FROM model""")
    return db


def test_a_frozen_model_calls_a_shifted_batch_as_it_does_an_unshifted_one(model_db):
    rng = np.random.default_rng(2)
    for name, apply_effect in BATCH_EFFECTS.items():
        frame = label_betas(apply_effect(simulate_betas(rng, has_defects=True), rng), "v")
        for model in ("old_model", "model"):
            actual = score_batch(model_db, frame, model)
            assert actual.predicted.notna().all(), (name, model)
            if model == "model" or name != "by probe":
                assert (actual.predicted == IS_CASE).mean() >= 0.97, (name, model)
    assert score_batch(model_db, frame, options=", adjust := false").predicted[~IS_CASE].mean() > 0.9
    assert actual["shift"].median() == pytest.approx(0.025, abs=0.005)
    alone = score_batch(model_db, frame[["v060"]])
    pd.testing.assert_frame_equal(alone, actual.iloc[[60]].reset_index(drop=True), check_exact=True)


def test_a_panel_of_the_models_probes_is_calibrated_by_them(model_db):
    frame = label_betas(simulate_betas(np.random.default_rng(3), has_defects=True) + 0.02, "v").iloc[DEFECTS]
    assert (score_batch(model_db, frame).predicted == IS_CASE).mean() >= 0.97


def test_the_call_is_withheld_where_a_batch_cannot_be_removed(model_db):
    rng = np.random.default_rng(4)
    beta = simulate_betas(rng)
    other_platform = score_batch(model_db, label_betas(0.25 + 0.5 * beta, "v"))
    assert other_platform.predicted.isna().all() and other_platform.note.str.contains("cannot be calibrated").all()
    some_probes_shifted = score_batch(
        model_db, label_betas(beta + 0.12 * (rng.random(LEVELS.shape) < 0.15) * (1 - beta))
    )
    assert some_probes_shifted.predicted.fillna(False).mean() <= 0.03


def test_a_shifted_batch_among_the_cases_gives_no_defects(db):
    beta = simulate_betas(np.random.default_rng(5))
    beta[:, -15:] += 0.06 * (1 - beta[:, -15:])
    load_betas(db, beta)
    assert count_published_defects(db) > 100
    assert (query_defects(db), query_auc(db)) == (set(), pytest.approx(0.5, abs=0.12))


def test_failed_detection_gives_no_defects(db):
    rng = np.random.default_rng(6)
    beta = simulate_betas(rng)
    is_failed = rng.random(beta.shape) < np.where(IS_CASE, 0.2, 0.02) * (np.arange(N_PROBES)[:, None] % 20 == 0)
    load_betas(db, np.where(is_failed, 0.5, beta))
    assert count_published_defects(db) > 10
    db.execute(
        "CREATE OR REPLACE TABLE methylation AS SELECT *, if(beta = 0.5, 0.3, 0) AS detection_p FROM methylation"
    )
    assert (query_defects(db), query_auc(db)) == (set(), 0.5)


def test_men_among_the_cases_give_no_defects(db):
    beta, is_male = simulate_betas(np.random.default_rng(7)), np.arange(len(IS_CASE)) >= len(IS_CASE) - 7
    is_on_x = np.arange(N_PROBES) % 15 == 0
    beta[np.ix_(is_on_x, is_male)] += 0.4
    load_betas(db, beta, sex=np.where(is_male, "male", "female"))
    create_table(
        db, "probes", pd.DataFrame({"probe_id": label_betas(beta).index, "chrom": np.where(is_on_x, "chrX", "chr1")})
    )
    assert (count_published_defects(db), query_defects(db)) == (0, set())
    db.execute("UPDATE probes SET chrom = 'chr1'; UPDATE samples SET sex = 'female'")
    assert count_published_defects(db) > 50


def test_three_biopsies_of_each_woman_give_no_defects(db):
    rng = np.random.default_rng(8)
    subject = np.where(IS_CASE, 100 + (np.arange(len(IS_CASE)) - N_NORMAL) // 3, np.arange(len(IS_CASE)) // 3)
    beta = simulate_betas(rng, expit(LEVELS + rng.normal(0, 0.6, (N_PROBES, 200))[:, subject]))
    load_betas(db, beta)
    assert count_published_defects(db) > 5
    load_betas(db, beta, subject_id=subject.astype(str))
    assert query_defects(db) == set()


@pytest.mark.slow
def test_real_blood_with_random_labels_gives_no_defects(db, shared):
    _, sheet = load_hnscc(db, shared)
    n_selected = []
    for seed in range(20):
        create_table(db, "samples", sheet.assign(tissue=np.random.default_rng(seed).permutation(sheet.tissue)))
        actual = db.sql(f"FROM find_field_defects({COMPARISON})").df()
        n_selected.append(len(actual))
        assert not actual.is_defect.any()
    assert np.count_nonzero(n_selected) >= 5


@pytest.mark.parametrize(("has_reference", "control_sd"), [(True, 0.0), (True, 0.03), (False, 0.03)])
def test_cell_mix_gives_no_defects_and_hides_none(db, has_reference, control_sd):
    rng = np.random.default_rng(9)
    markers = np.setdiff1d(np.arange(N_PROBES), DEFECTS)[::5]
    profiles = np.repeat(expit(LEVELS), 2, axis=1)
    profiles[markers, 1] = expit(rng.normal(-LEVELS[markers, 0], 0.5))
    immune = np.where(IS_CASE, rng.uniform(0.05, 0.5, len(IS_CASE)), rng.normal(0.1, control_sd, len(IS_CASE)))
    means = profiles @ np.stack([1 - immune, immune])
    load_betas(db, simulate_betas(rng, means))
    options = ""
    if has_reference:
        reference = pd.DataFrame(profiles, columns=["epithelial", "immune"]).assign(probe_id=label_betas(means).index)
        create_table(db, "cell_reference", reference.iloc[markers[::3]])
        db.execute("CREATE TABLE fractions AS FROM cell_fractions('cell_reference')")
        options = ", fractions := 'fractions'"
    assert count_published_defects(db) > 200
    assert query_defects(db) == set()
    assert query_auc(db, options) < 0.65
    load_betas(db, simulate_betas(rng, means, has_defects=True))
    actual = query_defects(db)
    assert len(actual & set(DEFECTS)) >= 0.85 * N_DEFECTS
    assert len(actual - set(DEFECTS)) <= 0.05 * len(actual)
