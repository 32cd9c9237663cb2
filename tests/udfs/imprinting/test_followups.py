"""The views that explain changes of imprinting, on one cohort with a different planted effect per gene."""

import duckdb
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from support.imprinting_data import load_counts, make_count_table, simulate_haplotypes, simulate_reads

import epiduck

# Gene k holds the SNP at position 10,000 k. Genes 1 to 8 are imprinted, and 5 to 8 are left alone.
N_GENES, N_IMPRINTED, N_CONTROLS, N = 60, 8, 100, 300
REACTIVATED, SILENCED, BY_GAIN, BY_AGE = "G01", "G02", "G03", "G04"
IDS = np.array([f"N{index:03}" for index in range(N_CONTROLS)] + [f"T{index:03}" for index in range(N - N_CONTROLS)])
GENES = np.array([f"G{k:02}" for k in range(1, N_GENES + 1)])
POS = 10_000 * np.arange(1, N_GENES + 1)


def make_long_frame(key, names, value, matrix):
    return pd.DataFrame({key: np.repeat(names, N), "sample_id": np.tile(IDS, len(names)), value: matrix.ravel()})


@pytest.fixture(scope="module")
def study():
    rng = np.random.default_rng(3)
    tumour, age, immune = np.arange(N) >= N_CONTROLS, rng.integers(30, 80, N), rng.uniform(0, 0.5, N)
    subtype = np.where(tumour, rng.choice(["A", "B", "C"], N), None)
    change = rng.choice([-1, 0, 0, 1], (N_GENES, N)) * tumour
    # In gene 5 gains go with subtype A, whose expression is higher for its own reasons.
    change[4] = (rng.random(N) < np.where(subtype == "A", 0.8, 0.15)) * tumour
    active, silenced = np.ones((N_GENES, N)), np.ones((N_GENES, N))
    silenced[:N_IMPRINTED] = 0.02
    lost = tumour & (rng.random(N) < 0.5)
    silenced[0, lost], active[1, tumour], silenced[2, change[2] > 0] = 0.9, 0.08, 0.9
    silenced[3, tumour] = ((age - 30) / 100 + immune)[tumour]
    level = (active + silenced) * rng.lognormal(0, 0.15, active.shape)
    level[4, subtype == "A"] *= 2
    haplotypes = simulate_haplotypes(rng, N_GENES, N, (0.4, 0.6))
    library = rng.lognormal(0, 0.2, N) * np.where(tumour, 2, 1)
    ref, alt = simulate_reads(rng, haplotypes, 1 - silenced / active, 100 * level * library)

    db = epiduck.register(duckdb.connect())
    load_counts(
        db,
        make_count_table(ref[:, ~tumour], alt[:, ~tumour]),
        make_count_table(ref[:, tumour], alt[:, tumour], prefix="T"),
    )
    death, follow_up_time = rng.exponential(np.where(lost, 1, 8)), rng.uniform(2, 10, N)
    sheet = {"sample_id": IDS, "subject_id": IDS, "tissue": np.where(tumour, "Tumor", "normal"), "subtype": subtype}
    counts = rng.poisson(1000 * level * library)
    intervals = {"chrom": "chr1", "start_pos": POS - 500, "end_pos": POS + 500, "build": "GRCh38"}
    cells = rng.choice([0.05, 0.95], (40, 2))
    beta = np.where(np.arange(N_GENES)[:, None] < 6, 0.5, 0.1) + rng.normal(0, 0.02, (N_GENES, N))
    beta[0, lost] -= 0.3
    beta[1] += 0.02 * np.log(counts[30] / library / 2000) / 0.15
    beta[5, subtype == "B"] += 0.03
    beta[5, subtype == "C"] -= 0.03
    probes, markers = np.char.add("cg", GENES), [f"marker{index}" for index in range(40)]
    exons = [
        f"chr1:{pos + offset}-{pos + offset + 99}:+" for pos, offset in zip(POS[[1, 1, 20]], (0, 200, 0), strict=True)
    ]
    tables = {
        "samples": pd.DataFrame(
            sheet | {"age": age, "survival_time": np.minimum(death, follow_up_time), "died": death < follow_up_time}
        ),
        "expression": make_long_frame("gene", np.char.add("ENSG", GENES) + ".2", "value", counts).assign(
            scale="counts"
        ),
        "exon_expression": make_long_frame("gene", exons, "value", counts[[1, 30, 20]]).assign(scale="counts"),
        "genes": pd.DataFrame({"gene": GENES, "gene_id": np.char.add("ENSG", GENES), "feature": "gene"} | intervals),
        "segments": make_long_frame("start_pos", POS - 600, "seg_mean", 0.4 * change).eval(
            "end_pos = start_pos + 1200"
        ),
        "probes": pd.DataFrame({"probe_id": probes, "chrom": "chr1", "pos": POS - 1000, "build": "GRCh38"}),
        "methylation": make_long_frame(
            "probe_id", [*probes, *markers], "beta", np.vstack([beta, cells @ [immune, 1 - immune]])
        ),
        "cell_reference": pd.DataFrame({"probe_id": markers, "IC": cells[:, 0], "Epi": cells[:, 1]}),
        "genotypes": make_long_frame("pos", POS, "dosage", haplotypes.sum(axis=0)).assign(
            chrom="chr1", ref="A", alt="G"
        ),
    }
    for name, table in tables.items():
        db.register("_given", table)
        db.execute(f"CREATE OR REPLACE TABLE {name} AS FROM _given")
    db.execute("""
        UPDATE allele_counts SET pos = 10000 * pos; ALTER TABLE allele_counts ADD build VARCHAR DEFAULT 'GRCh38';
        ALTER TABLE segments ADD chrom VARCHAR DEFAULT 'chr1'; ALTER TABLE genotypes ADD build VARCHAR;
        UPDATE genotypes SET ref = 'G', alt = 'A', dosage = 2 - dosage WHERE pos = 10000;
        INSERT INTO genes VALUES ('G01', NULL, 'exon', 'chr1', 9990, 10010, 'GRCh38'),
            ('G07-AS', NULL, 'gene', 'chr1', 69900, 70100, 'GRCh38');
        DELETE FROM genes WHERE gene = 'G08';
        CREATE TABLE regions AS SELECT 'DMR' AS track, 'chr1' AS chrom, 8900 AS start_pos, 9600 AS end_pos,
            'ICR' AS name, 'GRCh38' AS build""")
    yield db
    db.close()


def select_significant(frame, *columns):
    """Return `columns` of the rows with q_value below 0.005."""
    return sorted(frame[frame.q_value < 0.005][list(columns)].itertuples(index=False, name=None))


def test_snps_map_to_overlapping_genes_or_to_none(study):
    mapped = study.sql("SELECT pos // 10000, gene, in_exon, n_genes FROM imprinted_snp_genes").fetchall()
    assert mapped[:2] == [(1, "G01", True, 1), (2, "G02", False, 1)]
    assert mapped[6:] == [(7, "G07", False, 2), (7, "G07-AS", False, 2), (8, None, False, 0)]
    assert study.sql("FROM imprinted_genes").df().gene.tolist() == [*GENES[:7], "G07-AS"]


def test_expression_changes_agree_with_a_rank_sum_test_that_counts_absent_samples_as_zero(study):
    study.execute("BEGIN; DELETE FROM allele_counts WHERE pos = 20000 AND sample_id LIKE 'T00%'")
    changes = study.sql("FROM imprinted_expression_changes").df().set_index("feature")
    cpm = study.sql("""
        SELECT sample_id, coalesce(ref_count + alt_count, 0) / library_size AS cpm
        FROM library_sizes LEFT JOIN (FROM allele_counts WHERE pos = 20000) USING (sample_id) ORDER BY sample_id""")
    cpm = cpm.df().cpm
    study.execute("ROLLBACK")
    expected = stats.mannwhitneyu(cpm[N_CONTROLS:], cpm[:N_CONTROLS]).pvalue
    assert_allclose(changes.p_value[["chr1:20000", SILENCED]], expected, rtol=1e-6)
    assert changes.log2_fold_change[SILENCED] < -3 and changes.log2_fold_change[REACTIVATED] > 0.2
    assert (changes.q_value[["G06", "G07", "chr1:80000"]] > 0.05).all()


def test_expression_by_subtype(study):
    changes = study.sql("FROM imprinted_expression_by_subtype WHERE kind = 'gene' AND gene >= 'G05'").df()
    assert select_significant(changes, "gene", "subtype") == [("G05", "A")]
    assert changes.z[0] > 0 and changes.log2_fold_change[0] == pytest.approx(1, abs=0.3)
    assert changes.p_kruskal[0] < 1e-6


def test_one_exon_changes_and_its_neighbour_does_not(study):
    exons = study.sql("FROM imprinted_exon_changes").df()
    assert len(exons) == 2
    assert select_significant(exons, "exon", "gene") == [("chr1:20000-20099:+", SILENCED)]
    by_subtype = study.sql("FROM imprinted_exons_by_subtype").df()
    assert select_significant(by_subtype, "exon", "subtype") == [("chr1:20000-20099:+", subtype) for subtype in "ABC"]


def test_true_loss_is_told_from_silencing_of_the_active_allele(study):
    mechanisms = study.sql("SELECT mechanism FROM imprinting_mechanisms ORDER BY pos").fetchall()
    lost, silenced = ("loss of imprinting",), ("active allele silenced",)
    assert mechanisms[:4] == [lost, silenced, lost, lost]
    assert not {lost, silenced} & {mechanisms[index] for index in (5, 6, 7)}


def test_silenced_allele_test_holds_its_level_when_libraries_differ(db):
    rng = np.random.default_rng(4)
    haplotypes = simulate_haplotypes(rng, 300, 200)
    controls, cases = (
        simulate_reads(rng, haplotypes[..., :80], 0.98, 25),
        simulate_reads(rng, haplotypes[..., 80:], 0.98, 200),
    )
    load_counts(db, make_count_table(*controls), make_count_table(*cases, prefix="T"))
    db.execute("CREATE TABLE sizes AS SELECT sample_id, if(tissue = 'normal', 1e6, 8e6) AS library_size FROM samples")
    call = "silenced_allele_expression('tissue', 'tumour', 'normal', libraries := 'sizes', permutations := 199"
    default, paper = (db.sql(f"FROM {call}{more})").df().p_value for more in ("", ", method := 'paper'"))
    assert np.mean(default <= 0.05) < 0.09 < np.mean(paper <= 0.05)


def test_copy_number_explains_expression_once_subtype_is_allowed_for(study):
    fits = study.sql("FROM imprinted_expression_by_copy_number").df()
    assert select_significant(fits, "gene", "state") == [(BY_GAIN, "gain")]
    fits = fits.set_index(["gene", "state"])
    assert fits.log2_fold_change[BY_GAIN, "gain"] == pytest.approx(0.9, abs=0.12)
    assert fits.note["G05", "loss"] == "no tumour has this state"
    assert fits.p_value["G05", "gain"] > 0.01
    assert fits.note["G07-AS", "gain"] == "no tumour has both expression and copy number"
    study.execute("""BEGIN;
        UPDATE segments SET seg_mean = if(sample_id IN (SELECT sample_id FROM samples WHERE subtype = 'A'), 0.4, 0)""")
    assert study.sql("FROM imprinted_expression_by_copy_number").df().p_value.isna().all()
    study.execute("ROLLBACK")


def test_loss_of_imprinting_against_copy_number(study):
    calls = study.sql("FROM loi_copy_number WHERE pos = 30000").df()
    assert set(calls.state[calls.loi]) == {"gain"}
    tests = study.sql("FROM loi_copy_number_tests").df()
    assert select_significant(tests, "pos") == [(30_000,)]
    assert tests.p_value[0] == pytest.approx(stats.chi2_contingency(pd.crosstab(calls.loi, calls.state)).pvalue)


def test_survival(study):
    fits = study.sql("FROM imprinting_survival").df()
    assert len(fits) == 2 * N_IMPRINTED
    assert select_significant(fits, "pos", "among") == [(10_000, "all"), (10_000, "likely heterozygous")]
    assert (fits.hazard_ratio[:2] > 2).all()


@pytest.mark.parametrize("view", ["imprinting_age", "imprinting_lymphocytes"])
def test_ratio_against_age_and_infiltration(study, view):
    tests = study.sql(f"FROM {view}").df()
    assert len(tests) == 2 * N_IMPRINTED
    assert select_significant(tests, "pos", "tissue") == [(40_000, "tumour")]
    assert tests.correlation[0] > 0.4


def test_concordance_with_dna(study):
    agreed = study.sql("FROM imprinting_concordance").df()
    assert (agreed.concordance == 1).all()
    assert (agreed.n_loi == agreed.n_loi_confirmed).all() and agreed.n_loi[1] > 30
    study.execute("BEGIN; UPDATE genotypes SET dosage = hash(sample_id) % 3")
    assert (study.sql("FROM imprinting_concordance").df().concordance < 0.75).all()
    study.execute("UPDATE genotypes SET build = 'GRCh37'")
    with pytest.raises(duckdb.Error, match="builds differ"):
        study.sql("FROM imprinting_concordance").fetchall()
    study.execute("ROLLBACK")


def test_methylation_of_imprinted_genes(study):
    probes = study.sql("FROM imprinted_probes").df()
    assert probes.gene[probes.hemimethylated].tolist() == list(GENES[:6])
    assert probes.gene[probes.dmr == "ICR"].tolist() == [REACTIVATED]
    assert select_significant(probes, "gene") == [(REACTIVATED,)]
    median = study.sql("SELECT median(beta) FROM methylation WHERE probe_id = 'cgG01' AND sample_id LIKE 'N%'")
    assert probes.median_beta[0] == pytest.approx(median.fetchall()[0][0])
    dmrs = study.sql("SELECT gene, distance_bp FROM imprinted_gene_dmrs LIMIT 2").fetchall()
    assert dmrs == [(REACTIVATED, 0), (SILENCED, 9_900)]
    correlations = study.sql("FROM imprinted_methylation_expression").df()
    assert select_significant(correlations, "gene", "tissue") == [(REACTIVATED, "tumour")]
    assert correlations.correlation[0] < -0.5


def test_methylation_by_subtype(study):
    changes = study.sql("FROM imprinted_probes_by_subtype").df()
    planted = [(REACTIVATED, subtype) for subtype in "ABC"] + [("G06", "B"), ("G06", "C")]
    assert select_significant(changes, "gene", "subtype") == planted
    values = study.sql("FROM methylation JOIN samples USING (sample_id) WHERE probe_id = 'cgG06'").df()
    cases, controls = values.beta[values.subtype == "C"], values.beta[values.tissue == "normal"]
    row = changes.set_index(["gene", "subtype"]).loc["G06", "C"]
    expected = cases.mean() - controls.mean(), stats.mannwhitneyu(cases, controls).pvalue, len(cases)
    assert_allclose([row.delta_beta, row.p_value, row.n_cases], expected, rtol=1e-6)


def test_methylation_follows_one_exon_and_not_its_neighbour(study):
    correlations = study.sql("FROM imprinted_exon_methylation").df()
    assert len(correlations) == 4
    exon = "chr1:20200-20299:+"
    assert select_significant(correlations, "exon", "tissue") == [(exon, "control"), (exon, "tumour")]
    values = study.sql(f"""SELECT beta, value / library_size AS cpm
        FROM methylation JOIN exon_expression USING (sample_id) JOIN library_sizes USING (sample_id)
        WHERE probe_id = 'cgG02' AND gene = '{exon}' AND sample_id LIKE 'T%'""").df()
    assert correlations.correlation[0] == pytest.approx(stats.spearmanr(values.beta, values.cpm).statistic)


def test_biallelic_tumours_are_compared_with_monoallelic_heterozygotes(study):
    changes = study.sql("FROM biallelic_expression_changes").df()
    assert len(changes) == 2 * N_IMPRINTED
    changes = changes.set_index(["pos", "reference"]).sort_index()
    assert_allclose(changes.log2_fold_change[10_000], 0.9, atol=0.35)
    assert (changes.q_value[10_000] < 0.005).all() and changes.log2_fold_change[20_000, "control"] < -2
    assert (changes.n_biallelic[60_000] == 0).all() and changes.note[60_000].notna().all()
    calls = study.sql("""SELECT loi, probability, (ref_count + alt_count) / library_size AS level
        FROM loi_calls JOIN genotypes USING (sample_id, pos) JOIN library_sizes USING (sample_id)
        WHERE pos = 10000 AND dosage = 1 AND is_case""").df()
    expected = stats.mannwhitneyu(calls.level[calls.loi], calls.level[calls.probability <= 0.1], method="exact").pvalue
    assert changes.p_value[10_000, "tumour"] == pytest.approx(expected, rel=1e-6, abs=0)


def test_hemimethylation_enrichment(study):
    [(n_probes, n_half, p_value)] = study.sql(
        "SELECT n_probes, n_hemimethylated, p_value FROM hemimethylation_enrichment"
    ).fetchall()
    assert (n_probes, n_half) == (7, 6) and p_value < 1e-4
    study.execute("BEGIN; UPDATE methylation SET beta = hash(probe_id) % 100 / 100")
    assert study.sql("FROM hemimethylation_enrichment").df().p_value[0] > 0.05
    study.execute("ROLLBACK")
