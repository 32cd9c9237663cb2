"""The beta-binomial test of sequenced methylation, on null data, on planted effects and against DSS."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pytest import approx
from scipy.special import expit, logit

COMPARISON = "differential_methylation('arm', 'b', 'a')"


def draw_site_logits(rng, site_count):
    is_low = rng.random((site_count, 1)) < 0.5
    return np.where(is_low, rng.normal(-3, 0.8, is_low.shape), rng.normal(2.2, 0.9, is_low.shape))


def draw_fractions(rng, means, dispersion):
    return rng.beta(means * (1 / dispersion - 1), (1 - means) * (1 / dispersion - 1))


def register_counts(db, methylated, depth, **sheet):
    sites, samples = np.nonzero(depth)
    ids = np.array([f"s{index:03}" for index in range(depth.shape[1])])
    cells = {"site": sites, "sample_id": ids[samples], "methylated": methylated[depth > 0], "depth": depth[depth > 0]}
    db.register("samples", pa.table({"sample_id": ids, **sheet}))
    db.register("counts", pa.table(cells))
    db.execute("""CREATE OR REPLACE TEMP VIEW methylation AS
        SELECT printf('c%06d', site) AS probe_id, sample_id, methylated / depth AS beta, depth FROM counts""")


def run_simulation(db, rng, fractions, mean_depth, call=COMPARISON, **sheet):
    depth = rng.poisson(mean_depth, fractions.shape)
    register_counts(db, rng.binomial(depth, fractions), depth, **sheet)
    return db.sql(f"FROM {call} ORDER BY probe_id").df()


def assert_holds_level(result, min_level=0.03):
    assert min_level < (result.p_value.dropna() < 0.05).mean() < 0.05 + 3.5 * np.sqrt(0.05 / len(result))
    assert (result.q_value < 0.05).sum() <= 1


@pytest.mark.parametrize("seed", [1, 2])
def test_unequal_depth_is_not_an_effect(db, seed):
    rng = np.random.default_rng(seed)
    fractions = expit(draw_site_logits(rng, 8000) + rng.normal(0, 0.25, (8000, 24)))
    assert_holds_level(run_simulation(db, rng, fractions, np.repeat([10, 30], 12), arm=["a"] * 12 + ["b"] * 12))


def test_small_changes_at_low_methylation_are_found(db):
    rng = np.random.default_rng(3)
    logits = draw_site_logits(rng, 8000) + np.zeros(24)
    logits[:400] = logit(np.repeat([0.03, 0.12], 12))
    result = run_simulation(db, rng, expit(rng.normal(logits, 0.25)), 30, arm=["a"] * 12 + ["b"] * 12)
    assert (result.q_value[:400] < 0.05).sum() >= 330
    assert (result.q_value[400:] < 0.05).sum() <= 32
    assert result.difference[:400].median() == approx((logit(0.12) - logit(0.03)) / np.log(2), rel=0.05)


def test_a_small_variable_group_holds_the_level(db):
    rng, is_case = np.random.default_rng(4), np.arange(60) >= 50
    fractions = draw_fractions(rng, expit(draw_site_logits(rng, 3000)), np.where(is_case, 0.2, 0.02))
    assert_holds_level(run_simulation(db, rng, fractions, 30, arm=np.where(is_case, "b", "a")), 0.02)


def test_a_confounding_batch_is_adjusted_for(db):
    rng, batch, arm = np.random.default_rng(5), np.arange(24) // 8, list("aaaaaabbaaaabbbbaabbbbbb")
    logits = draw_site_logits(rng, 3000) + rng.normal(0, 0.7, (3000, 3))[:, batch]
    call = "differential_methylation('arm', 'b', 'a', covariates := ['batch'])"
    assert_holds_level(
        run_simulation(db, rng, draw_fractions(rng, expit(logits), 0.02), 30, call, arm=arm, batch=batch)
    )


def test_a_term_of_several_levels_holds_the_level_and_finds_effects(db):
    rng, level = np.random.default_rng(6), np.arange(32) % 4
    logits = draw_site_logits(rng, 3000) + np.zeros(32)
    logits[:100] = 1.5 * (level == 2)
    fractions, stages = draw_fractions(rng, expit(logits), 0.02), np.array(list("abcd"))[level]
    result = run_simulation(db, rng, fractions, 10 + 10 * level, "fit_linear_model('~ stage')", stage=stages)
    assert (result.q_value[:100] < 0.05).sum() >= 95
    assert 0.03 < (result.p_value[100:] < 0.05).mean() < 0.065


def test_repeated_visits_hold_the_level(db):
    rng, subjects = np.random.default_rng(7), np.repeat(np.arange(15), 4)
    logits = draw_site_logits(rng, 3000) + rng.normal(0, 0.5, (3000, 15))[:, subjects]
    sheet = {"subject_id": subjects.astype(str), "age": rng.normal(50, 9, 15)[subjects]}
    assert_holds_level(
        run_simulation(db, rng, expit(rng.normal(logits, 0.2)), 40, "fit_linear_model('~ age')", **sheet)
    )


def test_pairs_add_power(db):
    rng, subjects, arm = np.random.default_rng(8), np.tile(np.arange(12), 2), ["a"] * 12 + ["b"] * 12
    logits = rng.normal(0, 1, (1000, 12))[:, subjects] + rng.normal(0, 0.1, (1000, 24))
    logits[:100, 12:] += 0.7
    paired, unpaired = (
        run_simulation(db, rng, expit(logits), 60, arm=arm, subject_id=ids.astype(str)).q_value < 0.05
        for ids in (subjects, np.arange(24))
    )
    assert paired[:100].sum() >= 80 and paired[100:].sum() <= 12 and unpaired.sum() <= 10


def test_results_are_symmetric_and_independent_of_row_order(db):
    rng, arm = np.random.default_rng(9), list("aaabbbb")
    depth = rng.poisson(4, (300, 7))
    methylated = rng.binomial(depth, expit(draw_site_logits(rng, 300)))
    depth[0, :3], methylated[1] = 0, 0
    register_counts(db, methylated, depth, arm=arm)
    expected = db.sql(f"FROM {COMPARISON} ORDER BY probe_id").df()
    assert list(expected.p_value.isna()[:2]) == [True, True]
    assert list(expected.note.isna()) == list(expected.p_value.notna())
    flipped = db.sql("""
        WITH flipped AS (SELECT * REPLACE (1 - beta AS beta) FROM methylation ORDER BY hash(probe_id, sample_id))
        FROM differential_methylation('arm', 'b', 'a', source := 'flipped') ORDER BY probe_id""").df()
    assert list(flipped.statistic) == approx(list(-expected.statistic), abs=2e-3, nan_ok=True)


def test_real_counts_agree_with_dss(db, shared):
    directory = shared / "reference/methylation_workflow"
    db.register("counts", pd.read_csv(directory / "bisulfite_counts.tsv.gz", sep="\t"))
    db.execute("""
        CREATE OR REPLACE TEMP VIEW samples AS SELECT DISTINCT sample_id, sample_id[:5] AS arm FROM counts;
        CREATE OR REPLACE TEMP VIEW methylation AS
        SELECT pos::VARCHAR AS probe_id, sample_id, methylated / depth AS beta, depth FROM counts WHERE depth > 0""")
    actual = db.sql("SELECT probe_id::INT AS pos, * FROM differential_methylation('arm', 'cond1', 'cond2')").df()
    both = pd.read_csv(directory / "dss_sites.tsv.gz", sep="\t").merge(actual, on="pos", suffixes=("_dss", ""))
    both = both.dropna(subset="statistic")
    # DSS uses a Wald test with plug-in dispersions, so only the ranking is comparable.
    assert both.statistic.corr((both.mu1 - both.mu2) / both.se, method="spearman") > 0.9
    # With one replicate of each condition in each arm, there is no effect to find.
    mixed = db.sql("""
        WITH mixed AS (SELECT sample_id, if(sample_id[-1] = '1', 'a', 'b') AS arm FROM samples)
        FROM differential_methylation('arm', 'b', 'a', sheet := 'mixed')""").df()
    assert_holds_level(mixed, 0.02)
