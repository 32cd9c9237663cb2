"""Detecting imprinting: planted truth, null data and input layouts."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pandas.testing import assert_frame_equal
from scipy.special import logsumexp
from scipy.stats import betabinom, binom, chi2
from support.imprinting_data import load_counts, make_count_table, simulate_haplotypes, simulate_reads

N_IMPRINTED = 10


@pytest.fixture
def rng():
    return np.random.default_rng(7)


def simulate_planted_counts(rng, n_snps=60, n_samples=100, **options):
    """Haplotypes and counts in which the first ten SNPs are imprinted."""
    haplotypes = simulate_haplotypes(rng, n_snps, n_samples)
    i = np.where(np.arange(n_snps) < N_IMPRINTED, 0.98, 0.0)[:, None]
    return haplotypes, *simulate_reads(rng, haplotypes, i, **options)


def run_detection(db, options=""):
    return db.sql(f"FROM imprinting('tissue', 'normal' {options}) ORDER BY chrom, pos, ref, alt").df()


def get_called_positions(result):
    return result.pos[result.imprinted].tolist()


def test_planted_snps_are_called_and_no_others(db, rng):
    load_counts(db, make_count_table(*simulate_planted_counts(rng)[1:]))
    result = run_detection(db)
    assert get_called_positions(result) == list(range(1, N_IMPRINTED + 1))
    assert_allclose(result.i_hat[:N_IMPRINTED], 0.98, atol=0.011)


def test_search_agrees_with_the_whole_grid(db, rng):
    n = 150
    i, coverage = rng.choice([0, 0.3, 0.55, 0.6, 0.65, 0.9, 1], (n, 1)), rng.choice([5, 30, 3000], (n, 1))
    # Two degrees in one SNP give the likelihood two peaks.
    ref, alt = simulate_reads(
        rng, simulate_haplotypes(rng, n, 40), np.where(rng.random((n, 40)) < 0.2, 0.1, i), coverage
    )
    load_counts(db, make_count_table(ref, alt))
    options = "error_rate := 0.003, inbreeding := 0, max_error_rate := 1, min_fit := -1e9, min_symmetry_p := 0"
    result = run_detection(db, f", min_maf := 0, method := 'paper', {options}").dropna(subset="p_value")
    assert len(result) > 130
    grid = np.arange(101)[:, None] / 100
    share = 0.003 + (1 - grid) / (2 - grid) * (1 - 2 * 0.003)
    for snp in result.itertuples():
        v, depth, p = alt[snp.pos - 1], (ref + alt)[snp.pos - 1], snp.ref_freq
        rates = np.broadcast_arrays(0.003, 0.997, share, 1 - share)
        weights = np.array([p * p, (1 - p) ** 2, p * (1 - p), p * (1 - p)])[:, None, None]
        likelihood = logsumexp(binom.logpmf(v, depth, rates), axis=0, b=weights).sum(axis=1)
        assert snp.i_hat == likelihood.argmax() / 100
        assert snp.lrt == pytest.approx(2 * (likelihood.max() - likelihood[0]), abs=1e-6)


def test_beta_binomial_fit_agrees_with_scipy(db, rng):
    ref, alt = simulate_reads(rng, simulate_haplotypes(rng, 12, 80), 0.94, rng.choice([15, 2000], (12, 1)), 0.03)
    load_counts(db, make_count_table(ref, alt))
    result = run_detection(db, ", error_rate := 0.003, inbreeding := 0, max_error_rate := 1")
    degrees = np.r_[0:60:10, 60:80:5, 80:90:2, 90:101] / 100
    share = (0.003 + (1 - degrees) / (2 - degrees) * (1 - 2 * 0.003))[:, None, None]
    size = 1 / np.array([1e-6, 0.003, 0.015, 0.05, 0.15])[:, None] - 1
    for snp in result.itertuples():
        v, depth, p = alt[snp.pos - 1], (ref + alt)[snp.pos - 1], snp.ref_freq
        components = [(p * p, 0.003, 1 / 0.003 - 1), ((1 - p) ** 2, 0.997, 1 / 0.003 - 1)]
        components += [(p * (1 - p), share, size), (p * (1 - p), 1 - share, size)]
        density = sum(w * betabinom.pmf(v, depth, mean * s, (1 - mean) * s) for w, mean, s in components)
        loglik = np.log(0.995 * density * (depth + 1) + 0.005).sum(axis=2)
        assert snp.gof_beta_binomial == pytest.approx(loglik.max() / snp.n_samples, abs=1e-6)
        lrt = 2 * (loglik.max() - loglik[degrees <= 0.6].max())
        assert snp.p_value == pytest.approx(chi2.sf(lrt, 1) / 2, rel=1e-4, abs=0)


@pytest.mark.parametrize(("coverage", "n_biallelic"), [(60, 0), (1000, 0), (3000, 0), (3000, 200), (50_000, 200)])
def test_deep_coverage_loses_no_overdispersed_imprinted_snp(db, rng, coverage, n_biallelic):
    i = np.repeat([0.97, 0], [100, n_biallelic])[:, None]
    haplotypes = simulate_haplotypes(rng, len(i), 113, (0.3, 0.6))
    load_counts(db, make_count_table(*simulate_reads(rng, haplotypes, i, coverage, 0.03)))
    result = run_detection(db)
    assert get_called_positions(result) == list(range(1, 101))
    assert result.note[:100].isna().all() and not (result.note == "poor fit").any()
    assert result.i_hat[:100].median() == pytest.approx(0.97, abs=0.02)
    assert 0.015 <= result.overdispersion[:100].median() <= 0.05
    if coverage >= 3000:
        assert run_detection(db, ", method := 'paper'").imprinted.sum() < 30


@pytest.mark.parametrize("coverage", [60, 3000])
def test_a_few_biallelic_controls_and_uneven_error_rates_do_not_hide_imprinting(db, rng, coverage):
    haplotypes = simulate_haplotypes(rng, 40, 113, (0.3, 0.6))
    i, error = np.where(np.arange(113) < 5, 0, 0.99), rng.gamma(1, 0.003, (40, 113))
    load_counts(db, make_count_table(*simulate_reads(rng, haplotypes, i, coverage, 0.01, error)))
    result = run_detection(db)
    assert result.imprinted.all() and result.i_hat.min() > 0.85


@pytest.mark.parametrize(("rho", "coverage"), [(0.02, 20), (0.02, 100), (0.05, 100), (0.1, 20), (0.2, 50)])
def test_default_p_holds_its_level_under_overdispersion_where_the_papers_does_not(db, rng, rho, coverage):
    load_counts(db, make_count_table(*simulate_reads(rng, simulate_haplotypes(rng, 400, 113), 0, coverage, rho)))
    result = run_detection(db)
    assert (result.p_value < 0.05).mean() <= 0.05
    assert (result.p_paper < 0.05).mean() > 0.4
    assert not result.imprinted.any()
    paper = run_detection(db, ", method := 'paper'").dropna(subset="p_value")
    assert_array_equal(paper.p_value, paper.p_paper)


@pytest.mark.parametrize(("coverage", "error", "i"), [(30, 0.002, 1), (2000, 0.01, 0.96), (2000, 0.0003, 0.98)])
def test_a_panel_of_imprinted_genes_is_called(db, rng, caplog, coverage, error, i):
    load_counts(
        db,
        make_count_table(*simulate_reads(rng, simulate_haplotypes(rng, 60, 100, (0.3, 0.6)), i, coverage, error=error)),
    )
    assert run_detection(db).imprinted.all()
    assert "panel of imprinted genes" in caplog.text


def test_a_chromosome_of_imprinted_snps_borrows_from_the_others(db, rng):
    cluster = make_count_table(*simulate_reads(rng, simulate_haplotypes(rng, 30, 100), 0.98), chrom="chr15")
    load_counts(db, cluster, make_count_table(*simulate_reads(rng, simulate_haplotypes(rng, 30, 100))))
    result = run_detection(db)
    assert_array_equal(result.imprinted, result.chrom == "chr15")


@pytest.mark.parametrize(
    ("chrom", "pos", "build", "note"),
    [
        ("chrX", 5, None, "sex chromosome"),
        ("Y", 5, None, "sex chromosome"),
        ("chrM", 5, None, "mitochondrial"),
        ("MT", 5, "GRCh37", "mitochondrial"),
        ("chr6", 28_490_000, "GRCh37", "HLA region"),
        ("chr6", 28_490_000, "GRCh38", None),
        ("chr6", 28_490_000, None, "HLA region"),
        ("chr6", 33_470_000, "GRCh37", None),
        ("chr6", 33_470_000, "GRCh38", "HLA region"),
        ("chr6", 33_470_000, None, "HLA region"),
        ("chr6_GL000251v2_alt", 5, "GRCh38", "HLA region"),
        ("chr6", 144_000_000, None, None),
        ("chr16", 30_000_000, None, None),
    ],
)
def test_regions_that_are_monoallelic_for_other_reasons_get_a_note(db, rng, chrom, pos, build, note):
    table = make_count_table(*simulate_reads(rng, simulate_haplotypes(rng, 1, 100), 1), chrom=chrom, first=pos)
    load_counts(db, table)
    db.execute("CREATE TABLE built AS SELECT *, ?::VARCHAR AS build FROM allele_counts", [build])
    result = db.sql("SELECT note, imprinted, p_value IS NULL FROM imprinting('tissue', 'normal', source := 'built')")
    assert result.fetchall() == [(note, note is None, note is not None)]


def test_heterozygous_sites_alone(db, rng):
    haplotypes, ref, alt = simulate_planted_counts(rng, 200, 150, rho=0.01)
    listed = (haplotypes[0] != haplotypes[1]) | (rng.random(ref.shape) < 0.01)
    # A regulatory variant that always lowers the alternative allele is not imprinting.
    ref[-1], alt[-1] = 50, rng.poisson(1, 150)
    load_counts(db, make_count_table(ref, alt, listed=listed))
    with pytest.raises(Exception, match="nearly every sample is heterozygous"):
        run_detection(db)
    db.execute("ALTER TABLE allele_counts ADD sites VARCHAR DEFAULT 'heterozygous'")
    assert get_called_positions(run_detection(db)) == list(range(1, N_IMPRINTED + 1))


@pytest.mark.parametrize(("rho", "coverage"), [(0.05, 8), (0.1, 20), (0.1, 200)])
def test_overdispersed_heterozygous_sites_are_recognised_and_hold_the_level(db, rng, rho, coverage):
    haplotypes = simulate_haplotypes(rng, 200, 113)
    load_counts(
        db, make_count_table(*simulate_reads(rng, haplotypes, 0, coverage, rho), listed=haplotypes[0] != haplotypes[1])
    )
    with pytest.raises(Exception, match="--sites heterozygous"):
        run_detection(db)
    result = run_detection(db, ", sites := 'heterozygous'")
    assert (result.p_value < 0.05).sum() <= 0.05 * result.p_value.count()
    assert not result.imprinted.any()


@pytest.mark.parametrize(("coverage", "rho"), [(10, 0), (400, 0.03)])
def test_a_panel_at_heterozygous_sites_is_called(db, rng, coverage, rho):
    haplotypes = simulate_haplotypes(rng, 100, 150)
    load_counts(
        db,
        make_count_table(*simulate_reads(rng, haplotypes, 0.96, coverage, rho), listed=haplotypes[0] != haplotypes[1]),
    )
    result = run_detection(db, ", sites := 'heterozygous'")
    # The symmetry test rejects one imprinted SNP in a thousand, by chance.
    assert_array_equal(result.imprinted, result.symmetry_p > 0.001)
    assert result.imprinted.mean() > 0.98


@pytest.mark.parametrize(("coverage", "i", "alt_freq"), [(20, 0.98, (0.15, 0.6)), (400, 1, (0.4, 0.6))])
@pytest.mark.parametrize(("design", "wrong"), [("all", "heterozygous"), ("heterozygous", "all")])
def test_a_panel_recorded_with_the_wrong_design_is_refused(db, rng, coverage, i, alt_freq, design, wrong):
    def simulate_locus(chrom):
        haplotypes = simulate_haplotypes(rng, 15, 150, alt_freq)
        listed = design == "all" or haplotypes[0] != haplotypes[1]
        return make_count_table(*simulate_reads(rng, haplotypes, i, coverage), chrom=chrom, listed=listed)

    load_counts(db, simulate_locus("chr11"), simulate_locus("chr15"))
    db.execute(f"ALTER TABLE allele_counts ADD sites VARCHAR DEFAULT '{design}'")
    assert run_detection(db).imprinted.mean() > 0.8
    db.execute(f"UPDATE allele_counts SET sites = '{wrong}'")
    with pytest.raises(Exception, match=f"--sites {design}"):
        run_detection(db)


def test_a_cohort_of_heterozygotes_is_called_at_one_locus_or_when_the_design_is_named(db, rng):
    first = rng.random((10, 60)) < 0.5
    locus_counts = simulate_reads(rng, np.array([first, ~first]), 0.98)
    load_counts(db, make_count_table(*locus_counts))
    db.execute("ALTER TABLE allele_counts ADD sites VARCHAR DEFAULT 'heterozygous'")
    assert run_detection(db).imprinted.all()
    db.execute("INSERT INTO allele_counts SELECT * REPLACE ('chr2' AS chrom) FROM allele_counts")
    assert run_detection(db, ", sites := 'heterozygous'").imprinted.all()


def test_all_sites_recorded_as_heterozygous_are_refused(db, rng):
    load_counts(db, make_count_table(*simulate_planted_counts(rng)[1:]))
    with pytest.raises(Exception, match="many homozygous samples"):
        run_detection(db, ", sites := 'heterozygous'")


def test_alleles_named_sample_by_sample_make_one_snp(db, rng):
    load_counts(db, make_count_table(*simulate_planted_counts(rng)[1:]))
    expected = run_detection(db)
    # Without an alternative read the allele is N, or whichever base a stray error gave.
    db.execute("""UPDATE allele_counts SET alt = 'N' WHERE alt_count = 0;
        UPDATE allele_counts SET alt = 'C', alt_count = 1 WHERE alt = 'N' AND ref_count > 20 AND ref_count % 9 = 0""")
    assert_frame_equal(run_detection(db), expected)


def test_split_records_and_indels(db, rng):
    load_counts(db, make_count_table(*simulate_planted_counts(rng)[1:]))
    expected = run_detection(db)
    db.execute("""INSERT INTO allele_counts
        SELECT sample_id, chrom, pos, ref, 'C', ref_count, 0 FROM allele_counts UNION ALL
        SELECT sample_id, chrom, pos, 'AT', 'A', ref_count, alt_count FROM allele_counts WHERE pos = 1""")
    result = run_detection(db)
    indel = result.ref == "AT"
    assert result.note[indel].tolist() == ["not a single-base substitution"]
    assert_frame_equal(result[~indel].reset_index(drop=True), expected)


@pytest.mark.parametrize(
    ("a", "c", "g", "removed"),
    [(30, 10, 0, 1), (3, 1, 0, 0), (300, 2, 0, 0), (30, 10, 20, 0), (5, 30, 0, 1), (0, 15, 15, 1), (20, 1, 1, 0)],
)
def test_third_allele_filter_weighs_depth(db, rng, a, c, g, removed):
    load_counts(db, make_count_table(*simulate_reads(rng, simulate_haplotypes(rng, 1, 60))))
    db.execute(f"""
        CREATE TABLE bases AS SELECT *, ref_count AS a_count, 0 AS c_count, alt_count AS g_count, 0 AS t_count
        FROM allele_counts;
        UPDATE bases SET ref_count = {a}, a_count = {a}, c_count = {c}, alt_count = {g}, g_count = {g}
        WHERE sample_id = 'N000'""")
    result = run_detection(db, ", source := 'bases'")
    assert (result.n_third_allele[0], result.n_samples[0]) == (removed, 60 - removed)


def test_row_order_empty_rows_and_repeated_samples_change_nothing(db, rng):
    load_counts(db, make_count_table(*simulate_planted_counts(rng, coverage=6)[1:]))
    expected = run_detection(db)
    db.execute("""
        INSERT INTO samples SELECT sample_id || 'b', subject_id, tissue FROM samples;
        CREATE OR REPLACE TABLE allele_counts AS FROM (
            FROM allele_counts UNION ALL
            SELECT sample_id || 'b', chrom, pos, ref, alt, CASE pos % 3 WHEN 0 THEN 0 WHEN 1 THEN ref_count END,
                CASE pos % 3 WHEN 0 THEN 0 WHEN 1 THEN alt_count END
            FROM allele_counts
        ) ORDER BY hash(sample_id, pos)""")
    assert_frame_equal(run_detection(db), expected)


def test_too_few_samples_keep_their_rows(db, rng, caplog):
    load_counts(db, make_count_table(*simulate_planted_counts(rng, n_samples=1)[1:]))
    result = run_detection(db)
    assert result.note.tolist() == ["fewer than 30 samples"] * 60
    assert result.i_hat.isna().all() and not result.imprinted.any()
    assert "min_samples" in caplog.text


def test_negative_counts_are_refused(db, rng):
    load_counts(db, make_count_table(*simulate_planted_counts(rng)[1:]))
    db.execute("UPDATE allele_counts SET alt_count = -1 WHERE pos = 7")
    with pytest.raises(Exception, match="negative count at chr1:7"):
        run_detection(db)


def test_replication(db, rng):
    i = np.where(np.arange(60) < 7, 0.95, 0.0)[:, None]
    load_counts(
        db,
        make_count_table(*simulate_planted_counts(rng)[1:]),
        make_count_table(*simulate_reads(rng, simulate_haplotypes(rng, 60, 80), i), prefix="A"),
    )
    db.execute("""CREATE TABLE second AS FROM allele_counts WHERE pos != 2 AND sample_id LIKE 'A%';
        UPDATE second SET alt = 'T' WHERE pos = 3; UPDATE second SET ref = 'G', alt = 'A' WHERE pos = 4""")
    result = db.sql("SELECT replicated, note FROM replicate_imprinting('tissue', 'adjacent', source := 'second')")
    untested = [(None, "not in second"), (None, "other alleles in second")]
    assert result.fetchall() == [(True, None), *untested, *[(True, None)] * 4, *[(False, None)] * 3]


def test_replication_refuses_another_build(db, rng):
    load_counts(db, make_count_table(*simulate_planted_counts(rng)[1:]))
    db.execute("""ALTER TABLE allele_counts ADD build VARCHAR DEFAULT 'GRCh38';
        CREATE TABLE second AS SELECT * REPLACE ('GRCh37' AS build) FROM allele_counts""")
    with pytest.raises(Exception, match="builds differ"):
        db.sql("FROM replicate_imprinting('tissue', 'normal', source := 'second')").fetchall()


def test_a_store_filled_in_batches_gives_what_a_table_does(db, store, rng, monkeypatch):
    monkeypatch.setattr("epiduck.udfs.imprinting.snps._BLOCK_CELLS", 1)
    load_counts(db, make_count_table(*simulate_planted_counts(rng, 150)[1:]))
    expected = run_detection(db)
    db.execute("UPDATE allele_counts SET alt = 'N' WHERE alt_count = 0")
    store.ingest("samples", db.sql("FROM samples").to_arrow_table())
    for batch in ("sample_id = 'N050'", "sample_id < 'N050'", "sample_id > 'N050'"):
        store.ingest("allele-counts", db.sql(f"FROM allele_counts WHERE {batch}").to_arrow_table())
    assert_frame_equal(run_detection(store), expected)


def test_rare_sites_in_a_store_give_what_a_table_does(db, store, rng, monkeypatch):
    monkeypatch.setattr("epiduck.udfs.imprinting.snps._BLOCK_CELLS", 1)
    _, ref, alt = simulate_planted_counts(rng, 600, 120)
    shares = np.concatenate([np.full(25, 0.9), np.full(5, 0.4), rng.uniform(0, 0.05, 570)])
    load_counts(db, make_count_table(ref, alt, listed=rng.random(ref.shape) < shares[:, None]))
    db.execute("""
        UPDATE allele_counts SET alt = if(pos % 2 = 0, 'N', 'C') WHERE alt_count = 0;
        UPDATE samples SET subject_id = 'shared' WHERE sample_id < 'N010';
        UPDATE samples SET tissue = 'tumour' WHERE sample_id >= 'N115'""")
    store.ingest("samples", db.sql("FROM samples").to_arrow_table())
    for batch in ("sample_id = 'N050'", "sample_id > 'N050'", "sample_id < 'N050'"):
        store.ingest("allele-counts", db.sql(f"FROM allele_counts WHERE {batch}").to_arrow_table())
    expected = run_detection(db)
    assert get_called_positions(expected) == list(range(1, N_IMPRINTED + 1))
    assert_frame_equal(run_detection(store), expected)
