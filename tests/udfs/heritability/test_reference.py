"""Against heritEWAS 0.2.0, clipp and R's survival."""

import pandas as pd
import pytest
from pytest import approx
from support.heritability_data import create_tables, make_long_table, query_frame


@pytest.fixture
def read(shared):
    return lambda name, **options: pd.read_csv(shared / "reference" / "heritability" / name, sep="\t", **options)


@pytest.fixture
def example(db, read):
    m = read("example_m_values.tsv.gz", index_col=0)
    create_tables(db, pedigree=read("example_pedigree.tsv.gz"), methylation=make_long_table(m, m.columns, m.index))
    return db


def test_paper_method_matches_every_fit(example, read):
    expected = read("example_peer_fit.tsv.gz", index_col=0).sort_index()
    actual = query_frame(example, "FROM heritable_marks(method := 'paper')", "probe_id")
    for name in expected.columns:
        assert actual[name].to_numpy(float) == approx(expected[name].to_numpy(), abs=1e-5), name


def test_paper_method_matches_carrier_probabilities(example, read):
    expected = read("example_peer_carrier.tsv.gz", index_col=0).stack().sort_index()
    actual = query_frame(example, "FROM carrier_probabilities(20, method := 'paper')", ["probe_id", "individual_id"])
    assert list(actual.index) == list(expected.index)
    assert actual.probability.to_numpy() == approx(expected.to_numpy(), abs=6e-5)


def test_cox_step_matches_r(example, read):
    carriers = read("example_peer_carrier.tsv.gz").melt("probe_id", var_name="individual_id", value_name="probability")
    create_tables(example, rounded=carriers.assign(family_id=carriers.individual_id.str[:3]))
    example.execute("CREATE VIEW one_sex AS SELECT * REPLACE ('female' AS sex) FROM pedigree")
    for people in ("all", "typed"):
        expected = read("example_peer_cox.tsv.gz", index_col=0).query("subset == @people").sort_index()
        call = f"FROM mark_association(carriers := 'rounded', pedigree := 'one_sex', people := '{people}')"
        actual = query_frame(example, call, "probe_id")
        assert list(actual.n) == list(expected.n)
        assert actual.p_lrt.to_numpy() == approx(expected.lrt_p.to_numpy(), rel=1e-5)


def test_default_is_at_least_as_high_wherever_the_peer_has_no_spike(example, read):
    peer = read("example_peer_fit.tsv.gz", index_col=0).sort_index()
    actual = query_frame(example, "FROM heritable_marks()", "probe_id")
    for model in ("mendel", "mix"):
        smooth = peer[[f"sd0_{model}", f"sd1_{model}"]].min(axis=1) > 0.1
        gain = (actual[f"ll_{model}"] - peer[f"ll_{model}"])[smooth]
        # heritEWAS trims founders, which moves its Mendelian likelihood a little.
        assert len(gain) > 100 and gain.quantile(0.02) > (-0.2 if model == "mendel" else -1e-3)
        assert (actual[f"sd1_{model}"] >= (actual.sd_null / 4).clip(upper=0.1) - 1e-9).all()


def test_likelihoods_of_real_pedigrees_match(db, read):
    people = read("real_pedigree.tsv.gz", dtype=str)
    m = read("real_m_values.tsv.gz", index_col=0)
    create_tables(db, pedigree=people, methylation=make_long_table(m, m.columns, m.index))
    expected = read("real_loglik.tsv", dtype={"family_id": str}).set_index(["family_id", "probe_id"]).sort_index()
    actual = query_frame(db, "FROM mendelian_loglik(-2, 0.5, 1, 0.7)", ["family_id", "probe_id"])
    assert list(actual.index) == list(expected.index)
    assert actual.loglik.to_numpy() == approx(expected.ll_one_allele.to_numpy(), abs=1e-9)
    fits = query_frame(db, "FROM heritable_marks()", "probe_id")
    assert fits.ll_mendel["mendelian"] > expected.ll_one_allele[:, "mendelian"].sum()
