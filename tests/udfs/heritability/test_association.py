"""Marks against disease in families, in matched pairs, and against genotypes."""

import duckdb
import numpy as np
import pandas as pd
import pytest
from pytest import approx
from scipy import stats
from support.heritability_data import create_tables, make_long_table, query_frame
from support.heritability_levels import DISEASES, NullStudy

from epiduck.demo.families import simulate_paper_design


@pytest.mark.slow
def test_p_value_holds_its_level_where_the_papers_test_does_not(db):
    study = NullStudy(db, 0)
    actual = np.array([[study.simulate_p_values(disease) for _ in range(6)] for disease in DISEASES])
    score_p, paper = actual[:, :, 0], actual[:, :, 1]
    assert 0.03 < (score_p < 0.05).mean() < 0.055
    assert (score_p < 0.05).mean(axis=(1, 2, 3)).max() < 0.065
    assert (score_p < 1e-3).mean() < 1.2e-3 < (paper < 1e-3).mean() / 3
    assert (score_p < 5e-5).sum() <= 4


@pytest.fixture
def families(db):
    """Probe 0 raises risk, and probe 1 only makes people heavier, which raises it."""
    rng = np.random.default_rng(1)
    families, typed = simulate_paper_design(rng)
    carriers = families.simulate_carriers(30, 0.8, rng)
    weight = 3.0 * carriers[1] + rng.normal(size=len(families))
    affected, age = families.simulate_disease(2.5 * carriers[0] + 0.8 * weight - 1, rng)
    m = 3 * carriers[:, typed] + rng.normal(0, 0.4, (30, len(typed)))
    create_tables(
        db,
        pedigree=families.to_table(affected=affected, age=age, weight=weight),
        methylation=make_long_table(m, families.ids[typed]),
    )


def test_a_planted_risk_mark_is_found_and_a_covariate_explains_another(db, families):
    assert set(query_frame(db, "FROM heritable_risk_marks").probe_id) == {"cg0000", "cg0001"}
    adjusted = query_frame(db, "FROM mark_association(covariates := ['weight'])", "probe_id")
    assert list(adjusted.index[adjusted.p_bonferroni < 0.05]) == ["cg0000"] and adjusted.statistic.iloc[0] > 4


def test_top_heritable_marks_has_the_values_of_the_fit_and_the_association_test(db, families):
    db.execute("""CREATE TABLE probes AS
        SELECT DISTINCT probe_id, if(probe_id = 'cg0007', 'chrX', 'chr1') AS chrom, 50 AS snp_distance
        FROM methylation""")
    top = query_frame(db, "FROM top_heritable_marks").set_index("probe_id")
    fits = query_frame(db, "FROM heritable_marks(mask := false)", "probe_id").drop("cg0007")
    expected_delta_l = (fits.ll_mendel - fits.ll_mix).sort_values(ascending=False)
    assert list(top.index) == list(expected_delta_l.index)
    assert list(top["rank"]) == list(range(1, 30))
    assert top.delta_l.to_numpy() == approx(expected_delta_l.to_numpy())
    assert top.p_bonferroni.to_numpy() == approx(np.minimum(29 * top.p_value.to_numpy(), 1), rel=1e-12, abs=0)
    association = query_frame(db, "FROM mark_association()", "probe_id").loc[top.index]
    for name in ("statistic", "p_value", "p_lrt"):
        assert top[name].to_numpy() == approx(association[name].to_numpy(), rel=1e-12, abs=0)
    assert set(top.statistic.nlargest(2).index) == {"cg0000", "cg0001"}
    assert top.note.isna().all()


def test_top_heritable_marks_keeps_the_1000_highest_delta_l(db):
    rng = np.random.default_rng(3)
    families, typed = simulate_paper_design(rng)
    affected, age = families.simulate_disease(np.zeros(len(families)), rng)
    m = 3 * families.simulate_carriers(1010, 0.5, rng)[:, typed] + rng.normal(0, 0.4, (1010, len(typed)))
    create_tables(
        db, pedigree=families.to_table(affected=affected, age=age), methylation=make_long_table(m, families.ids[typed])
    )
    expected = query_frame(db, "FROM heritable_marks()", "probe_id").delta_l.nlargest(1000)
    assert list(query_frame(db, "FROM top_heritable_marks").probe_id) == list(expected.index)


def test_p_lrt_is_cox_regression_with_sex_as_a_stratum(db, families):
    actual = query_frame(db, "FROM mark_association(covariates := ['weight'])", "probe_id")
    cox = """SELECT probe_id,
        cox_regression(age, affected, probability, covariates := [weight], strata := sex).p_value AS p
        FROM carrier_probabilities() JOIN pedigree USING (family_id, individual_id) GROUP BY probe_id"""
    assert actual.p_lrt.to_numpy() == approx(query_frame(db, cox, "probe_id").p.to_numpy(), rel=1e-8, abs=0)


def test_covariates_may_come_from_the_sheet_and_faults_are_named(db, families):
    db.execute("CREATE TABLE samples AS SELECT individual_id AS sample_id, weight AS mass FROM pedigree")
    calls = "covariates := ['mass']", "covariates := ['weight'], people := 'typed'"
    pd.testing.assert_frame_equal(*(query_frame(db, f"FROM mark_association({call})") for call in calls))
    with pytest.raises(duckdb.Error, match="no column 'height'"):
        query_frame(db, "FROM mark_association(covariates := ['height'])")
    db.execute("UPDATE pedigree SET age = NULL")
    with pytest.raises(duckdb.Error, match="No affected person has an age"):
        query_frame(db, "FROM mark_association()")


PAIRS = "'status', 'case', 'control', 'pair'"


@pytest.fixture
def pairs(db):
    """Probe 0 has three peaks and acts in ER-positive cases only. Probes 1-199 are trimodal or normal noise."""
    rng, n = np.random.default_rng(2), 866
    alleles = rng.binomial(2, 0.3, (200, n)) * (np.arange(200) < 100)[:, None]
    positive, immune = (rng.random(n // 2) < 0.6).repeat(2), rng.uniform(size=n)
    liability = (1.0 * alleles[0] * positive + immune + rng.gumbel(size=n)).reshape(-1, 2)
    is_case = (liability == liability.max(axis=1, keepdims=True)).ravel()
    ids = [f"S{index:03}" for index in range(n)]
    m = 2.5 * (alleles - 1) + rng.normal(0, 0.3, alleles.shape)
    m[rng.random(m.shape) < 0.01] = np.nan
    sheet = pd.DataFrame({"sample_id": ids, "status": np.where(is_case, "case", "control"), "pair": np.arange(n) // 2})
    sheet = sheet.assign(er=np.where(is_case, np.where(positive, "positive", "negative"), None), immune=immune)
    create_tables(db, samples=sheet.assign(other=1 - immune, alleles=alleles[0]), methylation=make_long_table(m, ids))
    return alleles, m, ids


def test_odds_ratio_per_sd(db, pairs):
    actual = query_frame(db, f"FROM mark_replication({PAIRS}, covariates := ['immune', 'other'])", "probe_id")
    direct = """SELECT unnest(conditional_logistic_regression(status = 'case', z, pair, covariates := [immune]))
        FROM (SELECT *, m_value / stddev(m_value) OVER () AS z FROM methylation WHERE probe_id = 'cg0000')
        JOIN samples USING (sample_id)"""
    names = ["odds_ratio", "ci_low", "ci_high", "p_value"]
    assert list(actual.iloc[0][names]) == approx(list(query_frame(db, direct).iloc[0][names]), rel=1e-7, abs=0)
    assert list(actual.index[actual.q_value < 0.01]) == ["cg0000"]
    assert query_frame(db, f"FROM mark_replication({PAIRS}, probe_ids := ['gone'])").note[0] == "not in methylation"


def create_fits(db, mu0, mu1):
    db.execute(f"""CREATE OR REPLACE TABLE fits AS SELECT DISTINCT probe_id, {mu0} AS mu0_mendel, 0.4 AS sd0_mendel,
        {mu1} AS mu1_mendel, 0.5 AS sd1_mendel FROM methylation WHERE probe_id < 'cg0100'""")


def test_the_papers_carrier_replication_is_conditional_logistic_regression_on_bayes_rule(db, pairs):
    create_fits(db, -2.5, -1)
    actual = query_frame(db, f"FROM replicate_carriers({PAIRS}, 'fits', method := 'paper')", "probe_id")
    direct = """SELECT unnest(conditional_logistic_regression(status = 'case', round(odds / (1 + odds), 4), pair))
        FROM (SELECT *, 0.02 / 0.99 * 0.8 * exp((((m_value + 2.5) / 0.4) ** 2 - ((m_value + 1) / 0.5) ** 2) / 2) AS odds
            FROM methylation WHERE probe_id = 'cg0000') JOIN samples USING (sample_id)"""
    names = ["odds_ratio", "ci_low", "ci_high", "p_value"]
    assert list(actual.iloc[0][names]) == approx(list(query_frame(db, direct).iloc[0][names]), rel=1e-7, abs=0)
    assert len(actual) == 100 and stats.kstest(actual.p_value[1:], "uniform").pvalue > 0.01
    notes = query_frame(db, f"FROM replicate_carriers({PAIRS}, 'fits', probe_ids := ['cg0150', 'gone'])").note
    assert list(notes) == ["no parameters in fits", "not in methylation"]


@pytest.mark.parametrize("shift", [0, 1.5, -2])
def test_carrier_replication_is_unchanged_by_a_shifted_platform(db, pairs, shift):
    alleles, _, ids = pairs
    carriers = (alleles[:100] > 0) & (np.arange(100) < 99)[:, None]
    m = shift - 2.5 + 2.5 * carriers + np.random.default_rng(5).normal(0, 0.35, carriers.shape)
    create_tables(db, methylation=make_long_table(m, ids))
    create_fits(db, -2.5, 0)
    actual = query_frame(db, f"FROM replicate_carriers({PAIRS}, 'fits')", "probe_id")
    direct = "SELECT unnest(conditional_logistic_regression(status = 'case', alleles > 0, pair)) FROM samples"
    assert actual.odds_ratio.iloc[0] == approx(query_frame(db, direct).odds_ratio[0], rel=0.02)
    assert actual.carrier_share.to_numpy()[:99] == approx(carriers.mean(axis=1)[:99], abs=0.01)
    assert list(actual.index[actual.q_value < 0.01]) == ["cg0000"]


def test_genotype_regression_uses_one_subject_of_each_family(db):
    rng = np.random.default_rng(6)
    families, typed = simulate_paper_design(rng)
    ids, sites = families.ids[typed], {"chrom": "chr1", "pos": 100}
    beta = pd.DataFrame({"probe_id": "cg0000", "sample_id": ids, "beta": rng.random(25)[families.family[typed]]})
    genotypes = pd.DataFrame({"sample_id": ids, **sites, "ref": "A", "alt": "G", "dosage": rng.integers(0, 3, 210)})
    probes, sheet = pd.DataFrame([{"probe_id": "cg0000", **sites}]), pd.DataFrame({"sample_id": ids})
    create_tables(db, pedigree=families.to_table(), methylation=beta, genotypes=genotypes, probes=probes, samples=sheet)
    assert 24 <= query_frame(db, "FROM genotype_methylation()").n[0] <= 45


def test_peaks_are_found_and_compared_with_the_largest(db, pairs):
    alleles, m, _ = pairs
    actual = query_frame(db, f"FROM mark_replication_by_peak({PAIRS})", ["probe_id", "peak"])
    assert list(actual.groupby("probe_id").size()) == [3] * 100 + [1] * 100
    planted_rows = actual.loc["cg0000"]
    assert list(planted_rows.n_cases + planted_rows.n_controls) == list(np.bincount(alleles[0][~np.isnan(m[0])]))
    assert (
        list(planted_rows.is_reference) == [True, False, False]
        and 1 == planted_rows.odds_ratio[1] < planted_rows.ci_low[2]
    )
    direct = """SELECT unnest(conditional_logistic_regression(status = 'case', alleles = 2, pair, [alleles = 1]))
        FROM methylation JOIN samples USING (sample_id) WHERE probe_id = 'cg0000' AND m_value IS NOT NULL"""
    fit = query_frame(db, direct).iloc[0]
    assert planted_rows.odds_ratio[3] == approx(fit.odds_ratio)
    assert planted_rows.p_overall[1] == approx(stats.chi2.sf(2 * (fit.loglik - fit.loglik_zero), 2), abs=0, rel=1e-6)
    assert stats.kstest(actual.xs(1, level="peak").p_overall[1:100], "uniform").pvalue > 0.01
    assert len(query_frame(db, f"FROM mark_replication_by_peak({PAIRS}, probe_ids := ['cg0000'], cuts := [0.3])")) == 2


def test_heterogeneity_by_subtype(db, pairs):
    actual = query_frame(db, f"FROM mark_heterogeneity({PAIRS}, 'er')", ["probe_id", "subtype"])
    planted_rows = actual.loc["cg0000"]
    assert (
        planted_rows.ci_low["negative"] < 1 < planted_rows.ci_low["positive"]
        and planted_rows.p_heterogeneity["positive"] < 0.01
    )
    assert stats.kstest(actual.xs("positive", level="subtype").p_heterogeneity[1:], "uniform").pvalue > 0.01
    with pytest.raises(duckdb.Error, match="No value of sample_id has both a case and a control"):
        query_frame(db, "FROM mark_heterogeneity('status', 'case', 'control', 'sample_id', 'er')")


def test_genotypes_near_a_probe_are_regressed_on_by_subject(db, pairs):
    alleles, m, ids = pairs
    dosage = np.abs(alleles[:3, :251] - 0.2)
    sites = {"chrom": "chr1", "pos": np.repeat([4_000, 5_900, 6_001], 251), "ref": "A", "alt": "G", "build": "GRCh38"}
    create_tables(
        db,
        genotypes=pd.DataFrame({"sample_id": [f"{s}-DNA" for s in ids[:251]] * 3, **sites, "dosage": dosage.ravel()}),
    )
    create_tables(db, probes=pd.DataFrame({"probe_id": ["cg0000", "cg0001"], "chrom": ["chr1", "chr2"], "pos": 5_000}))
    db.execute("""CREATE OR REPLACE TABLE samples AS
        SELECT sample_id || kind AS sample_id, sample_id AS subject_id FROM samples, (VALUES (''), ('-DNA')) t(kind)""")
    actual = query_frame(db, "FROM genotype_methylation(probe_ids := ['cg0000', 'cg0001']) ORDER BY probe_id, pos")
    known = ~np.isnan(m[0, :251])
    for row in range(2):
        peer = stats.linregress(alleles[row, :251][known], 1 / (1 + 2 ** -m[0, :251][known]))
        assert [actual.estimate[row], actual.p_value[row]] == approx([peer.slope, peer.pvalue], rel=1e-6, abs=0)
    assert list(actual.distance_bp[:2]) == [1000, 900] and "no variant within" in actual.note[2] and len(actual) == 3
    assert len(query_frame(db, "FROM genotype_methylation(window_bp := 5)")) == 0
    db.execute("ALTER TABLE probes ADD build VARCHAR DEFAULT 'GRCh37'")
    with pytest.raises(duckdb.Error, match="builds differ"):
        query_frame(db, "FROM genotype_methylation()")
