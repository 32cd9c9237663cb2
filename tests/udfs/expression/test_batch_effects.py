"""Frozen models and subtypes under batch shifts, failed probes and ascertained cohorts."""

import numpy as np
import pandas as pd
import pytest
from support.expression import create_matrix, create_table, label_matrix

COMPARISON = "'germline', 'BRCA1', 'sporadic'"
IS_CASE = np.arange(60) < 20
LEVELS = np.random.default_rng(0).uniform(4, 12, (500, 1))
SUBTYPES = np.array(["Basal", "Her2", "LumA", "LumB"])
CENTROIDS = np.random.default_rng(1).normal(0, 0.6, (50, 4))


def simulate_carriers(seed, prefix):
    values = LEVELS + np.random.default_rng(seed).normal(0, 0.5, (len(LEVELS), len(IS_CASE)))
    values[:30, IS_CASE] += 0.5
    return label_matrix(values, prefix)


def query_calls(db, values, call):
    create_matrix(db, values, name="batch")
    return db.sql(f"FROM {call} ORDER BY sample_id").df()


@pytest.fixture
def carrier_db(db):
    training = simulate_carriers(2, "S")
    create_matrix(db, training)
    create_table(
        db, "samples", pd.DataFrame({"sample_id": training.columns, "germline": np.where(IS_CASE, "BRCA1", "sporadic")})
    )
    return db


def test_a_signature_removes_a_shift_and_withholds_calls_that_scatter_could_reverse(carrier_db):
    carrier_db.execute(f"CREATE TABLE model AS FROM fit_signature({COMPARISON}, n_genes := 20)")
    call, values = "score_signature('model', source := 'batch'{})", simulate_carriers(3, "V")
    expected = query_calls(carrier_db, values, call.format(""))
    assert expected.predicted.notna().mean() > 0.95
    for shifted in (values + 0.3, 0.8 * values + 2):
        assert (
            query_calls(carrier_db, shifted, call.format(", centring := 'uncalibrated'")).predicted[~IS_CASE].mean()
            > 0.3
        )
        actual = query_calls(carrier_db, shifted, call.format(""))
        assert abs((actual.decision - expected.decision).mean()) < 0.05
        assert (actual.predicted == expected.predicted).mean() >= 0.95
    rng, calls = np.random.default_rng(4), {"frozen": [], "uncalibrated": []}
    for _ in range(12):
        scattered = values + rng.normal(0, 0.75, LEVELS.shape)
        for centring, results in calls.items():
            results.append(query_calls(carrier_db, scattered, call.format(f", centring := '{centring}'")).predicted)
    correct = {
        name: (pd.concat(results).dropna() == pd.Series(IS_CASE)[pd.concat(results).dropna().index])
        for name, results in calls.items()
    }
    assert correct["frozen"].mean() > 0.98 > correct["uncalibrated"].mean()
    assert len(correct["frozen"]) > 0.2 * len(correct["uncalibrated"])
    carrier_db.execute("ALTER TABLE model DROP anchors")
    np.testing.assert_allclose(query_calls(carrier_db, values, call.format("")).decision, expected.decision, atol=0.2)


def test_an_elastic_net_removes_a_shift_in_background(carrier_db):
    as_beta = "SELECT gene AS probe_id, sample_id, (value - 2) / 20 + {} AS beta FROM {}"
    create_matrix(carrier_db, simulate_carriers(5, "V"), name="batch")
    carrier_db.execute(f"""
        CREATE TABLE training AS {as_beta.format(0, "expression")};
        CREATE TABLE shifted AS {as_beta.format(0.025, "batch")};
        CREATE TABLE model AS
        FROM fit_elastic_net({COMPARISON}, methylation := 'training', alphas := [0.3], max_features := 30);
        CREATE TABLE old_model AS SELECT * EXCLUDE (anchors, sd) FROM model""")
    new, old = (
        carrier_db.sql(f"FROM score_elastic_net('{model}', methylation := 'shifted')").df().predicted
        for model in ("model", "old_model")
    )
    assert (new == IS_CASE).fillna(False).mean() > 0.9
    assert old[~IS_CASE].mean() > 0.5


def test_saved_receptor_cutoffs_follow_a_shift(carrier_db):
    def add_esr1(values):
        values.loc["ESR1"] = values.iloc[-1] - LEVELS[-1] + 6 + 4 * ~IS_CASE
        return values

    create_matrix(carrier_db, add_esr1(simulate_carriers(2, "S")))
    carrier_db.execute("CREATE TABLE cutoffs AS FROM fit_receptor_cutoffs()")
    actual = query_calls(
        carrier_db, add_esr1(simulate_carriers(6, "S")) + 2, "receptor_status(cutoffs := 'cutoffs', source := 'batch')"
    )
    assert actual.er_positive.tolist() == (~IS_CASE).tolist()


def load_tumours(db, seed, proportions=(0.25,) * 4, **columns):
    rng = np.random.default_rng(seed)
    truth = rng.choice(4, 160, p=proportions)
    values = label_matrix(LEVELS[:50] + CENTROIDS[:, truth] + rng.normal(0, 0.5, (50, len(truth))))
    create_table(db, "centroids", label_matrix(CENTROIDS).set_axis(SUBTYPES, axis=1).reset_index(names="gene"))
    create_table(db, "samples", pd.DataFrame({"sample_id": values.columns, "er": (truth >= 2).astype(int), **columns}))
    create_matrix(db, values)
    return values, SUBTYPES[truth]


def test_two_platforms_in_one_cohort_are_centred_separately(db):
    is_second = np.arange(160) >= 110
    values, truth = load_tumours(db, 7, platform=np.where(is_second, "RNA-seq", "array"))
    values += np.random.default_rng(8).normal(0, 3, (50, 1)) * is_second
    assert (query_calls(db, values, "pam50('centroids', source := 'batch')").subtype == truth).mean() > 0.98
    db.execute("ALTER TABLE samples RENAME platform TO technology")
    assert (query_calls(db, values, "pam50('centroids', source := 'batch')").subtype == truth).mean() < 0.95
    named = query_calls(db, values, "pam50('centroids', source := 'batch', batch := 'technology')")
    assert (named.subtype == truth).mean() > 0.98


def test_a_frozen_centring_gives_the_right_call_or_none_on_a_shifted_platform(db):
    load_tumours(db, 9)
    db.execute("CREATE TABLE frozen AS FROM fit_centring('centroids')")
    values, truth = load_tumours(db, 10)
    call, rng = "pam50('centroids', centring := 'frozen', source := 'batch')", np.random.default_rng(11)
    failed = values.mask(rng.random(values.shape) < 0.15, 0)
    for changed in (values, 0.6 * values + 3.2, failed):
        assert (query_calls(db, changed, call).subtype == truth).mean() > 0.97
    calls = np.array(
        [query_calls(db, values + rng.normal(0, 1.5, (50, 1)), call).subtype.fillna("") for _ in range(10)]
    )
    assert (calls == truth).sum() > 0.98 * (calls != "").sum() > 0.2 * calls.size


def test_subtypes_hold_in_an_ascertained_cohort_with_failed_probes(db):
    values, truth = load_tumours(db, 12, (0.7, 0.1, 0.1, 0.1))
    values.iloc[:5] = 0.0
    actual = query_calls(
        db,
        values.mask(np.random.default_rng(13).random(values.shape) < 0.03, 0),
        "pam50('centroids', source := 'batch')",
    )
    assert (actual.subtype == truth).mean() > 0.95
    assert set(actual.n_genes) == {45}
