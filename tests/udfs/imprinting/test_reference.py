"""Imprinting against MAGE 0.1.0, and against its statistics recomputed in log space."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

KNOWN_LOCI = [76, 77, 172, 173, 184, 185, 186]


def load_reference(db, shared, name):
    directory = shared / "reference" / "imprinting"
    counts = pd.read_csv(directory / f"{name}_counts.tsv.gz", sep="\t")
    db.register("allele_counts", counts.rename(columns={base: f"{base.lower()}_count" for base in "ACGT"}))
    db.register("samples", pd.read_csv(directory / f"{name}_samples.tsv", sep="\t"))
    peer, exact = (pd.read_csv(directory / f"{name}_{kind}.tsv", sep="\t") for kind in ("peer", "logspace"))
    return peer.merge(exact, on=["chrom", "pos"], how="left", suffixes=("_peer", ""))


def drop_removed_samples(db, expected):
    removed = expected.assign(sample_id=expected.removed_samples.astype("string").str.split("[,;]"))
    db.register(
        "removed", removed.explode("sample_id")[["chrom", "pos", "sample_id"]].dropna().astype({"sample_id": str})
    )
    db.execute("""CREATE TABLE kept AS SELECT sample_id, chrom, pos, ref, alt, ref_count, alt_count FROM allele_counts a
        ANTI JOIN (SELECT chrom::VARCHAR AS chrom, pos, sample_id::VARCHAR AS sample_id FROM removed)
        USING (chrom, pos, sample_id)""")


@pytest.mark.parametrize("name", ["real", "sim"])
def test_statistics_match_given_the_peers_removed_samples(db, shared, name):
    expected = load_reference(db, shared, name)
    drop_removed_samples(db, expected)
    actual = db.sql("FROM imprinting('group', 'control', source := 'kept')").df()
    both = expected.merge(actual, on=["chrom", "pos"], suffixes=("_expected", ""))
    assert_array_equal(both.stage == "prior_filter", both.i_hat.isna())
    both = both[both.stage != "prior_filter"]
    assert len(both) > 180
    assert_array_equal(both.i_hat, both.i_hat_expected)
    assert_array_equal(both.imprinted, both.called == 1)
    for column in ("n_samples", "median_coverage", "ref_freq", "error_rate", "inbreeding", "gof", "median_imprinting"):
        assert_allclose(both[column], both[f"{column}_expected"], rtol=0, atol=1e-6, err_msg=column)
    assert_allclose(both.pooled_error_rate, both.chrom_error_rate, rtol=0, atol=1e-9)
    assert_allclose(both.pooled_inbreeding, both.chrom_inbreeding, rtol=0, atol=1e-9)
    assert_allclose(both.symmetry_p, both.symmetry_p_1df, rtol=0, atol=1e-6)
    assert (abs(both.lrt - both.lrt_expected) <= 1e-6 * np.maximum(1, both.lrt_expected)).all()
    assert_allclose(both.p_paper, both.p, rtol=1e-4, atol=1e-300)


@pytest.mark.parametrize("name", ["real", "sim"])
def test_the_papers_permutation_test_matches(db, shared, name):
    expected = load_reference(db, shared, name)
    drop_removed_samples(db, expected)
    actual = db.sql(
        """FROM differential_imprinting('group', 'tumour', 'control', source := 'kept', method := 'paper')"""
    ).df()
    both = expected.merge(actual, on=["chrom", "pos"])
    assert len(both) == len(actual) == (expected.called == 1).sum()
    assert_array_equal(both.k_controls, both.di_k_control)
    assert_array_equal(both.k_cases, both.di_k_tumour)
    assert_allclose(both.ratio_diff, both.di_ratio_diff, rtol=0, atol=1e-6)
    p = both.di_perm_p
    assert (abs(both.p_value - p) <= 4 * np.sqrt(p * (1 - p) / 10_000) + 2 / 10_000).all()


def test_defaults_call_the_known_loci_in_real_counts(db, shared):
    load_reference(db, shared, "real")
    actual = db.sql("FROM imprinting('group', 'control') ORDER BY pos").df()
    assert len(actual) == 200
    assert actual.pos[actual.imprinted].tolist() == KNOWN_LOCI
    assert (actual.p_value.isna() == actual.note.notna()).all()


def test_real_imprinted_loci_are_called_on_their_own(db, shared):
    load_reference(db, shared, "real")
    called = db.sql(f"""
        WITH panel AS (FROM allele_counts WHERE pos IN {KNOWN_LOCI})
        SELECT pos FROM imprinting('group', 'control', source := 'panel') WHERE imprinted ORDER BY pos""")
    assert called.df().pos.tolist() == KNOWN_LOCI


def test_real_counts_at_heterozygous_looking_sites_are_refused_as_all_sites(db, shared):
    load_reference(db, shared, "real")
    db.execute(
        "CREATE TABLE hets AS FROM allele_counts WHERE least(ref_count, alt_count) > (ref_count + alt_count) / 6"
    )
    with pytest.raises(Exception, match="--sites heterozygous"):
        db.sql("FROM imprinting('group', 'control', source := 'hets')").fetchall()
    with pytest.raises(Exception, match="--sites all"):
        db.sql("FROM imprinting('group', 'control', sites := 'heterozygous')").fetchall()


def test_loss_frequency_tracks_the_planted_share(db, shared):
    load_reference(db, shared, "sim")
    truth = pd.read_csv(shared / "reference" / "imprinting" / "sim_truth.tsv", sep="\t")
    both = db.sql("FROM differential_imprinting('group', 'tumour', 'control', permutations := 999)").df().merge(truth)
    lost = both.locus_class == "loi"
    assert both.changed[lost].mean() > 0.85
    assert both.changed[~lost].mean() < 0.1
    assert abs(both.loi_frequency - both.n_het_tumour_loi / both.n_het_tumour).mean() < 0.03


def test_from_the_command_line_to_parquet(shared, tmp_path):
    directory, store, result = shared / "reference" / "imprinting", tmp_path / "store", tmp_path / "called.parquet"
    for arguments in (
        ("ingest", store, "allele-counts", directory / "real_counts.tsv.gz"),
        ("ingest", store, "samples", directory / "real_samples.tsv"),
        ("export", store, "FROM imprinting('group', 'control') WHERE imprinted", result),
    ):
        subprocess.run([sys.executable, "-m", "epiduck", *arguments], check=True)
    assert sorted(pd.read_parquet(result).pos) == KNOWN_LOCI
