"""Differential imprinting and per-sample calls, on planted truth and on noise."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pandas.testing import assert_frame_equal
from support.imprinting_data import (
    create_known_snps,
    load_counts,
    make_count_table,
    simulate_haplotypes,
    simulate_reads,
)


@pytest.fixture
def rng():
    return np.random.default_rng(11)


def compare_groups(db, options="", controls="normal", permutations=199):
    arguments = f"'tissue', 'tumour', '{controls}', imprinted := 'known', permutations := {permutations} {options}"
    return db.sql(f"FROM differential_imprinting({arguments}) ORDER BY pos, subgroup").df()


def is_within_nominal_level(p_values):
    """Whether the share below 0.05 is within three standard errors of it, or less."""
    return np.mean(p_values <= 0.05) <= 0.05 + 3 * np.sqrt(0.05 * 0.95 / len(p_values))


@pytest.mark.parametrize(("i", "control_depth", "case_depth"), [(1, 20, 200), (1, 50, 150), (0.9, 100, 15)])
def test_default_test_holds_its_level_when_depths_differ(db, rng, i, control_depth, case_depth):
    haplotypes = simulate_haplotypes(rng, 500, 619)
    controls, cases = (
        simulate_reads(rng, haplotypes[..., :113], i, control_depth),
        simulate_reads(rng, haplotypes[..., 113:], i, case_depth),
    )
    load_counts(db, make_count_table(*controls), make_count_table(*cases, prefix="T"))
    create_known_snps(db, i)
    assert is_within_nominal_level(compare_groups(db).p_value)
    if case_depth > control_depth:
        assert not is_within_nominal_level(compare_groups(db, ", method := 'paper'").p_value)


@pytest.mark.parametrize(
    ("i", "coverage", "rho", "case_error", "sites"),
    [
        (0.97, 60, 0, 0.006, "all"),
        (1, 60, 0, 0.006, "all"),
        (0.99, 15, 0, 0.02, "all"),
        (0.98, 2000, 0.01, 0.006, "all"),
        (0.98, 100, 0, 0.006, "heterozygous"),
    ],
)
def test_a_higher_error_rate_in_tumours_is_not_loss_of_imprinting(db, rng, i, coverage, rho, case_error, sites):
    """The first 150 SNPs are null. At the last 20, a fifth of the tumours are biallelic."""
    haplotypes = simulate_haplotypes(rng, 170, 400, (0.3, 0.6))
    is_tumour, listed = np.arange(400) >= 113, (haplotypes[0] != haplotypes[1]) | (sites == "all")
    is_lost = is_tumour & (np.arange(170)[:, None] >= 150) & (rng.random((170, 400)) < 0.2)
    error = np.where(is_tumour, case_error, 0.002)
    ref, alt = simulate_reads(rng, haplotypes, np.where(is_lost, 0, i), coverage, rho, error)
    groups = {"N": ~is_tumour, "T": is_tumour}
    load_counts(db, *(make_count_table(ref[:, g], alt[:, g], name, listed=listed[:, g]) for name, g in groups.items()))
    create_known_snps(db, i)
    result, paper = (compare_groups(db, f", sites := '{sites}'{x}") for x in ("", ", method := 'paper'"))
    assert is_within_nominal_level(result.p_value[:150]) and not is_within_nominal_level(paper.p_value[:150])
    assert result.changed[:150].sum() <= 3 and (result.p_value[150:] <= 0.05).mean() >= 0.9
    assert (result.case_error_rate - result.control_error_rate).median() == pytest.approx(case_error - 0.002, rel=0.3)


def test_a_partial_loss_in_every_tumour_is_not_attributed_to_errors(db, rng):
    haplotypes = simulate_haplotypes(rng, 40, 400, (0.3, 0.6))
    controls, cases = simulate_reads(rng, haplotypes[..., :113], 0.98), simulate_reads(rng, haplotypes[..., 113:], 0.93)
    load_counts(db, make_count_table(*controls), make_count_table(*cases, prefix="T"))
    assert db.sql("SELECT avg(changed::INT) FROM imprinting_changes").fetchall()[0][0] >= 0.95


def test_overdispersed_deep_samples_are_not_called_biallelic(db, rng):
    ref, alt = simulate_reads(rng, simulate_haplotypes(rng, 30, 300, (0.3, 0.6)), 0.97, 3000, 0.03)
    load_counts(db, make_count_table(ref[:, :100], alt[:, :100]), make_count_table(ref[:, 100:], alt[:, 100:], "T"))
    [(n_calls, n_lost)] = db.sql("SELECT count(*), count_if(loi) FROM loi_calls").fetchall()
    assert n_calls == 9000 and n_lost <= 5


@pytest.mark.parametrize("n_tumours", [60, 200])
def test_paired_samples_hold_the_level(db, rng, n_tumours):
    haplotypes = simulate_haplotypes(rng, 600, n_tumours)
    # Each subject has a degree of imprinting that both their samples share.
    i = 1 - rng.beta(1, 12, haplotypes.shape[1:])
    adjacent = simulate_reads(rng, haplotypes[..., :60], i[:, :60])
    load_counts(
        db, make_count_table(*adjacent, prefix="A"), make_count_table(*simulate_reads(rng, haplotypes, i), prefix="T")
    )
    create_known_snps(db, 0.93)
    p_values = compare_groups(db, controls="adjacent").p_value
    assert is_within_nominal_level(p_values)
    assert np.mean(p_values <= 0.05) > 0.02


def test_unpaired_tumours_add_power_to_a_paired_design(db, rng):
    haplotypes = simulate_haplotypes(rng, 30, 300)
    lost = (rng.random((30, 300)) < 0.3) & (np.arange(300) >= 60)
    tumours = simulate_reads(rng, haplotypes, np.where(lost, 0, 0.98))
    load_counts(
        db,
        make_count_table(*simulate_reads(rng, haplotypes[..., :60], 0.98), prefix="A"),
        make_count_table(*tumours, prefix="T"),
    )
    changes = db.sql("FROM imprinting_changes").df()
    assert len(changes) >= 28
    assert changes.changed.mean() > 0.9


@pytest.mark.parametrize("controls", ["normal", "adjacent"])
def test_p_value_agrees_with_every_relabelling(db, rng, controls):
    minor = rng.integers(0, 12, 12) + np.repeat([2, 0], 6)
    major = np.full((1, 6), 20)
    load_counts(
        db,
        make_count_table(major, minor[None, :6], prefix="T"),
        make_count_table(major, minor[None, 6:], prefix=controls[0].upper()),
    )
    db.execute("CREATE TABLE known AS SELECT 'chr1' chrom, 1 pos, 'A' AS ref, 'G' alt, 0.5 ref_freq, 0.9 i_hat")

    def compute_difference(cases):
        return np.sort(minor[list(cases)])[-3:].sum() - np.sort(np.delete(minor, cases))[-3:].sum()

    within_pairs = itertools.product(*[(index, index + 6) for index in range(6)])
    relabellings = within_pairs if controls == "adjacent" else itertools.combinations(range(12), 6)
    exact = np.mean([compute_difference(cases) >= compute_difference(range(6)) for cases in relabellings])
    result = compare_groups(db, ", min_samples := 6, method := 'paper'", controls, 200_000)
    assert result.p_value[0] == pytest.approx(exact, abs=4 * np.sqrt(exact * (1 - exact) / 200_000))


@pytest.fixture
def lost(db, rng):
    """Of 8 imprinted SNPs, 1 and 2 are lost in half of all tumours and 3 in subtype A. Returns a biallelic mask."""
    haplotypes = simulate_haplotypes(rng, 30, 300, (0.3, 0.6))
    i = np.tile(np.where(np.arange(30) < 8, 0.98, 0.0)[:, None], 300)
    i[:2, 100:][rng.random((2, 200)) < 0.5] = 0.1
    i[2, 100:160] = 0.1
    ref, alt = simulate_reads(rng, haplotypes, i)
    load_counts(
        db, make_count_table(ref[:, :100], alt[:, :100]), make_count_table(ref[:, 100:], alt[:, 100:], prefix="T")
    )
    db.execute("""ALTER TABLE samples ADD subtype VARCHAR;
        UPDATE samples SET subtype = CASE WHEN sample_id < 'T060' THEN 'A' WHEN sample_id < 'T190' THEN 'B'
            WHEN sample_id < 'T195' THEN 'rare' END WHERE tissue = 'tumour';
        CREATE TABLE known AS FROM imprinting('tissue', 'normal')""")
    return ((i < 0.5) & (haplotypes[0] != haplotypes[1]))[:8, 100:]


def test_planted_losses_are_found_overall_and_by_subtype(db, lost):
    changes = db.sql("FROM imprinting_changes ORDER BY pos").df()
    assert changes.pos.tolist() == list(range(1, 9))
    assert changes.pos[changes.q_value < 0.01].tolist() == [1, 2, 3]
    assert_allclose(changes.loi_frequency, [0.5, 0.5, 0.3, 0, 0, 0, 0, 0], atol=0.12)
    by_subtype = db.sql("FROM imprinting_changes_by_subtype ORDER BY pos, subtype").df()
    strong = by_subtype[by_subtype.q_value < 0.01]
    assert list(zip(strong.pos, strong.subtype, strict=True)) == [(1, "A"), (1, "B"), (2, "A"), (2, "B"), (3, "A")]
    assert_array_equal(by_subtype.note.notna(), by_subtype.subtype == "rare")


def test_samples_that_lost_imprinting_are_called(db, lost):
    calls = db.sql("FROM loi_calls").df()
    tumours = calls[calls.is_case]
    truth = lost[tumours.pos - 1, tumours.sample_id.str[1:].astype(int)]
    assert tumours.loi[truth].mean() > 0.95
    assert tumours.loi[~truth].sum() + calls.loi[~calls.is_case].sum() <= 1
    assert tumours.likely_heterozygous[truth].all()
    counted = db.sql("SELECT n_loi FROM imprinting_changes ORDER BY pos").df().n_loi
    assert_array_equal(counted, tumours.groupby("pos").loi.sum())


def test_complete_loss_is_found_where_controls_have_no_minor_read(db, rng):
    haplotypes = simulate_haplotypes(rng, 3, 120)
    controls, cases = (
        simulate_reads(rng, haplotypes[..., :60], 1, error=0),
        simulate_reads(rng, haplotypes[..., 60:], 0, error=0),
    )
    load_counts(db, make_count_table(*controls), make_count_table(*cases, prefix="T"))
    assert db.sql("SELECT p_value < 0.001 FROM imprinting_changes").fetchall() == [(True,)] * 3


def test_heterozygous_sites_are_all_compared(db, rng):
    haplotypes = simulate_haplotypes(rng, 6, 240, (0.4, 0.6))
    listed = haplotypes[0] != haplotypes[1]
    ref, alt = simulate_reads(rng, haplotypes, np.where((np.arange(6)[:, None] < 2) & (np.arange(240) >= 180), 0, 0.97))
    halves = {"N": slice(0, 120), "T": slice(120, 240)}
    load_counts(
        db,
        *(
            make_count_table(ref[:, index], alt[:, index], prefix, listed=listed[:, index])
            for prefix, index in halves.items()
        ),
    )
    db.execute("ALTER TABLE allele_counts ADD sites VARCHAR DEFAULT 'heterozygous'")
    changes = db.sql("FROM differential_imprinting('tissue', 'tumour', 'normal') ORDER BY pos").df()
    assert (changes.q_value < 0.01).tolist() == [True] * 2 + [False] * 4
    assert_array_equal(changes.k_cases, changes.n_cases)
    assert_allclose(changes.loi_frequency[:2], 0.5, atol=0.15)


def test_result_depends_on_the_seed_and_not_on_rows_other_snps_or_repeated_samples(db, lost):
    expected = compare_groups(db)
    assert not expected.p_value.equals(compare_groups(db, ", seed := 2").p_value)
    db.execute("""
        INSERT INTO samples SELECT * REPLACE (sample_id || 'b' AS sample_id) FROM samples;
        CREATE OR REPLACE TABLE allele_counts AS FROM (
            FROM allele_counts UNION ALL SELECT * REPLACE (sample_id || 'b' AS sample_id) FROM allele_counts
        ) ORDER BY hash(sample_id, pos);
        UPDATE allele_counts SET alt = 'N' WHERE alt_count = 0; DELETE FROM known WHERE pos = 1""")
    columns = ["pos", "ratio_diff", "p_value", "n_cases"]
    assert_frame_equal(compare_groups(db)[columns], expected[columns][1:].reset_index(drop=True))


def test_no_imprinted_snp_gives_no_rows(db, rng):
    load_counts(
        db, *(make_count_table(*simulate_reads(rng, simulate_haplotypes(rng, 20, 50)), prefix) for prefix in "NT")
    )
    for relation in ("imprinted_snps", "imprinting_changes", "loi_calls", "replicate_imprinting('tissue', 'tumour')"):
        assert db.sql(f"FROM {relation}").fetchall() == []


def test_a_saved_snp_that_the_counts_lack_keeps_its_row(db, lost):
    db.execute("DELETE FROM allele_counts WHERE pos = 1")
    first = compare_groups(db).iloc[0]
    assert (first.pos, first.n_cases, first.note) == (1, 0, "fewer than 10 cases or controls with reads")
    assert np.isnan(first.p_value) and np.isnan(first.loi_frequency)
