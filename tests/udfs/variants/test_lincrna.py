import duckdb
import numpy as np
import pyarrow as pa
import pysam
import pytest
from scipy.stats import chisquare, fisher_exact
from support.variants import load_study

from epiduck.demo.variants_study import HOTSPOT_GENE


@pytest.fixture
def study(db):
    load_study(db)
    return db


@pytest.fixture
def annotated_db(db):
    """A forward gene of three exons, a reverse gene with none listed, and a coding gene under a lncRNA."""
    db.execute("""
        CREATE TABLE genes AS SELECT *, gene AS gene_id, 't' AS transcript_id, 'chr1' AS chrom, NULL AS build
        FROM (VALUES
            ('F', 'gene', 101, 400, '+', 'lincRNA'), ('F', 'exon', 101, 120, '+', 'lincRNA'),
            ('F', 'exon', 191, 210, '+', 'lincRNA'), ('F', 'exon', 381, 400, '+', 'lincRNA'),
            ('R', 'gene', 501, 600, '-', 'lncRNA'), ('A', 'gene', 701, 800, '-', 'lncRNA'),
            ('C', 'gene', 790, 900, '+', 'protein_coding')
        ) t(gene, feature, start_pos, end_pos, strand, biotype)""")
    return db


def create_variants(db, rows, extra_columns=""):
    values = ", ".join(map(str, rows)).replace("None", "NULL")
    columns = f"sample_id, pos, ref, alt{extra_columns}"
    db.execute(f"CREATE TABLE variants AS SELECT 'chr1' AS chrom, * FROM (VALUES {values}) t({columns})")


def test_lincrnas_are_intergenic(annotated_db):
    assert annotated_db.sql("SELECT gene, count(*) FROM lincrna_exons GROUP BY ALL ORDER BY ALL").fetchall() == [
        ("F", 3),
        ("R", 1),
    ]


def test_context_of_a_site(annotated_db, tmp_path):
    fasta = tmp_path / "genome.fa"
    fasta.write_text(">1\n" + "acgt" * 250 + "\n")
    create_variants(
        annotated_db, [("a", 197, "A", "G"), ("a", 590, "C", "T"), ("b", 150, "C", "T"), ("b", 1000, "T", "C")]
    )
    annotated_db.execute("""
        CREATE TABLE segments AS SELECT 'a' AS sample_id, 'chr1' AS chrom, *
        FROM (VALUES (1, 150, -1.0), (151, 595, 0.5)) t(start_pos, end_pos, seg_mean);
        CREATE TABLE regions AS SELECT 'chr1' AS chrom, NULL AS build, * FROM (VALUES
            ('H3K4me3', 91, 97, 3.0), ('H3K27ac', 190, 200, NULL), ('phyloP', 197, 197, 2.5), ('other', 1, 999, 1)
        ) t(track, start_pos, end_pos, score)""")
    query = f"""
        SELECT gene, in_exon, conservation, cnv_pos, cnv_promoter, marks, promoter_marks, bases,
            junction_distance_bp, tss_distance_bp, tes_distance_bp
        FROM site_context(fasta := '{fasta}', promoter_bp := 10) ORDER BY sample_id, pos"""
    with pytest.raises(duckdb.Error, match="samtools faidx"):
        annotated_db.sql(query).fetchall()
    pysam.faidx(str(fasta))
    assert annotated_db.sql(query).fetchall() == [
        ("F", True, 2.5, 0.5, -1.0, {"H3K27ac": 1}, {"H3K4me3": 1}, "GTACG", 6, 96, 203),
        ("R", True, None, 0.5, None, {}, {}, "TACGT", None, 10, 89),
        ("F", False, None, None, None, {}, {"H3K4me3": 1}, "TACGT", 30, 49, 250),
        (None, False, None, None, None, {}, None, None, None, None, None),
    ]
    annotated_db.execute("UPDATE variants SET pos = pos + 1")
    with pytest.raises(duckdb.Error, match="does not match the reference alleles"):
        annotated_db.sql(query).fetchall()


def test_site_copy_number_matches_naive_join(annotated_db):
    rng = np.random.default_rng(5)
    edges = [2**22 * multiple + step for multiple in range(1, 9) for step in (-1, 0, 1)]
    create_variants(annotated_db, [(sample, pos, "A", "G") for sample in "ab" for pos in edges])
    ends = np.sort(rng.choice(edges, (8, 2)), axis=1)
    segments = {"sample_id": rng.choice(["a", "b"], 8), "chrom": ["chr1"] * 8, "seg_mean": rng.normal(size=8)}
    annotated_db.from_arrow(pa.table(segments | {"start_pos": ends[:, 0], "end_pos": ends[:, 1]})).create("segments")
    naive_query = """
        SELECT v.sample_id, pos, (min(seg_mean) + max(seg_mean)) / 2
        FROM variants v LEFT JOIN segments s ON v.sample_id = s.sample_id AND pos BETWEEN start_pos AND end_pos
        GROUP BY ALL ORDER BY ALL"""
    actual = annotated_db.sql("SELECT sample_id, pos, cnv_pos FROM site_context() ORDER BY ALL").fetchall()
    assert actual == annotated_db.sql(naive_query).fetchall()


def test_flags_clusters_within_one_sample(annotated_db):
    clustered = [("a", 10, "C", "T"), ("a", 20, "C", "T"), ("a", 45, "C", "T")]
    unclustered = [
        ("b", 10, "C", "T"),
        ("b", 20, "C", "T"),
        ("b", 20, "C", "A"),
        ("b", 30, "C", "CT"),
        ("b", 46, "C", "T"),
    ]
    create_variants(annotated_db, [*clustered, ("a", 70, "C", "T"), *unclustered])
    actual = annotated_db.sql(
        "SELECT sample_id, pos, ref, alt FROM variant_flags WHERE in_cluster AND NOT passes ORDER BY ALL"
    )
    assert actual.fetchall() == clustered


def test_flags_strand_bias(annotated_db):
    rows = [(40, 40, 30, 0, None), (20, 25, 10, 9, None), (9, 9, 9, 9, 45.0), (None, None, None, None, None)]
    columns = ", ref_forward, ref_reverse, alt_forward, alt_reverse, fisher_strand"
    create_variants(annotated_db, [("a", 100 * i, "C", "T", *row) for i, row in enumerate(rows)], columns)
    phred = [pytest.approx(-10 * np.log10(fisher_exact([row[:2], row[2:4]]).pvalue)) for row in rows[:2]]
    actual = annotated_db.sql("SELECT fisher_strand, strand_bias, passes FROM variant_flags ORDER BY pos").fetchall()
    assert actual == [(phred[0], True, False), (phred[1], False, True), (45, True, False), (None, None, True)]


def test_flags_editing_on_the_transcribed_strand(annotated_db):
    changes = [(110, "AG"), (200, "TC"), (510, "TC"), (590, "AG"), (5000, "TC"), (390, "AG"), (250, "TC"), (300, "CT")]
    create_variants(annotated_db, [("a", pos, *change) for pos, change in changes])
    annotated_db.execute("""
        CREATE TABLE regions AS SELECT track, 'chr1' AS chrom, pos AS start_pos, pos AS end_pos, NULL AS build
        FROM (VALUES ('dbsnp', 390), ('REDIportal', 250)) t(track, pos)""")
    assert annotated_db.sql("SELECT list(pos ORDER BY pos) FROM variant_flags WHERE rna_editing").fetchall() == [
        ([110, 250, 510, 5000],)
    ]


def test_concordance_counts_only_sites_within_exome_targets(db):
    create_variants(db, [("dna", 10, "C", "T", True), ("dna", 20, "C", "T", False)], ", somatic")
    db.execute("""
        CREATE TABLE samples AS FROM (VALUES ('dna', 'P'), ('rna', 'P'), ('lone', 'Q')) t(sample_id, subject_id);
        CREATE TABLE rna AS SELECT 'chr1' AS chrom, 'C' AS ref, 'T' AS alt, *
        FROM (VALUES ('lone', 10), ('rna', 10), ('rna', 20), ('rna', 30), ('rna', 500)) t(sample_id, pos);
        CREATE TABLE baits AS SELECT 'chr1' AS chrom, 1 AS start_pos, 100 AS end_pos""")
    matched = db.sql("SELECT in_exome, somatic FROM match_exome('rna', 'variants', 'baits') ORDER BY sample_id, pos")
    assert matched.fetchall() == [(None, None), (True, True), (True, False), (False, None), (None, None)]
    assert db.sql("FROM exome_concordance('rna', 'variants', 'baits') ORDER BY ALL").fetchall() == [
        ("lone", 0, 0, None, "the subject has no exome"),
        ("rna", 3, 2, 2 / 3, None),
    ]
    db.execute("DELETE FROM samples")
    with pytest.raises(duckdb.Error, match="No subject is in both"):
        db.sql("FROM exome_concordance('rna', 'variants')").fetchall()


def test_density_is_over_merged_exon_bases_clipped_to_the_bin(annotated_db):
    annotated_db.execute("INSERT INTO genes SELECT * REPLACE ('u' AS transcript_id) FROM genes WHERE feature = 'exon'")
    snvs = [("a", 105), ("b", 105), ("a", 150), ("a", 200), ("a", 201), ("a", 950)]
    create_variants(annotated_db, [(*snv, "C", "T") for snv in snvs] + [("c", 110, "C", "-")])
    annotated_db.execute("CREATE TABLE mask AS SELECT 'chr1' AS chrom, 1 AS start_pos, 110 AS end_pos")
    query = """
        SELECT start_pos, n_snvs, n_samples, n_exonic, exon_bp, density, rate_per_mb, rank
        FROM mutation_density(bin_bp := 200{}) ORDER BY start_pos"""
    assert annotated_db.sql(query.format("")).fetchall() == [
        (1, 4, 2, 3, 30, 100, 100_000 / 3, 1),
        (201, 1, 1, 1, 30, 1000 / 30, pytest.approx(1e6 / 90), 2),
        (401, 0, 0, 0, 100, 0, 0, None),
        (801, 1, 1, 0, 0, None, None, None),
    ]
    assert annotated_db.sql(query.format(", mask := 'mask'")).fetchall()[0][:6] == (1, 2, 1, 1, 20, 50)


def test_density_by_cancer_type_equals_that_of_each_type_alone(study):
    study.execute("""
        CREATE TABLE known AS FROM variants WHERE somatic AND sample_id <> 'P001-T';
        CREATE TABLE basal AS FROM samples WHERE subtype = 'Basal';
        UPDATE samples SET subtype = NULL WHERE subtype = 'LumA'""")
    query = "FROM mutation_density('known', sequenced := 'variants', {}) ORDER BY chrom, start_pos"
    by_type, alone = (study.sql(query.format(x)).df() for x in ("factor := 'subtype'", "sheet := 'basal'"))
    types = study.sql("SELECT DISTINCT subtype FROM samples WHERE subtype IS NOT NULL ORDER BY ALL").df().subtype
    assert sorted(by_type.cancer_type[by_type["rank"] == 1]) == list(types) and len(types) >= 2
    basal = by_type[by_type.cancer_type == "Basal"].reset_index(drop=True)
    assert alone.n_exonic.sum() > 20 and alone.cancer_type.isna().all()
    assert basal.drop(columns="cancer_type").equals(alone.drop(columns="cancer_type"))
    with pytest.raises(duckdb.Error, match="no column 'histology'"):
        study.sql(query.format("factor := 'histology'")).fetchall()


def test_the_planted_hotspot_ranks_first(study):
    top = "WITH top AS (FROM lincrna_mutation_density WHERE rank = 1)"
    assert study.sql(f"{top} SELECT DISTINCT gene FROM interval_overlaps('top', 'lincrna_exons')").fetchall() == [
        (HOTSPOT_GENE,)
    ]


def test_background_is_uniform_over_unmutated_expressed_exons(annotated_db):
    annotated_db.execute("""
        INSERT INTO genes SELECT * REPLACE ('u' AS transcript_id, start_pos + 5 AS start_pos) FROM genes
        WHERE feature = 'exon';
        CREATE TABLE variants AS
        SELECT 'S' || range AS sample_id, 'chr1' AS chrom, unnest([101, 195, 400, 550, 150]) AS pos, 'C' AS ref,
            'T' AS alt, unnest([true, false, NULL, true, true]) AS somatic
        FROM range(600);
        CREATE TABLE expression AS
        SELECT DISTINCT sample_id, unnest(['F', 'R']) AS gene, unnest([5, 0]) AS value FROM variants;
        CREATE TABLE drawn AS FROM background_sites(source := 'variants')""")
    mutations = annotated_db.sql(
        "SELECT pos, status, count(*) FROM drawn WHERE mutated GROUP BY ALL ORDER BY ALL"
    ).fetchall()
    assert mutations == [(101, "somatic", 600), (195, "germline", 600)]
    counts = dict(annotated_db.sql("SELECT pos, count(*) FROM drawn WHERE NOT mutated GROUP BY ALL").fetchall())
    assert set(counts) == {*range(101, 121), *range(191, 211), *range(381, 401)} - {101, 195, 400}
    assert sum(counts.values()) == 1200 and chisquare(list(counts.values())).pvalue > 0.001


def test_likelihood_finds_the_planted_feature(study):
    study.execute("""
        DELETE FROM variants WHERE NOT somatic;
        CREATE TABLE models AS FROM mutation_likelihood(source := 'variants', n_folds := 3)""")
    actual = study.sql("SELECT status, auc, note FROM models").fetchall()
    assert [auc > 0.7 for status, auc, _ in actual if status == "somatic"] == [True] * 3
    assert {row for row in actual if row[0] == "germline"} == {("germline", None, "fewer than 20 mutations")}
    best = "SELECT arg_max(feature, gain), arg_max(feature, auc_drop) FROM mutation_importances('models')"
    assert study.sql(best).fetchall() == [("conservation", "conservation")]


def test_likelihood_finds_nothing_in_noise_unless_split_by_row(study):
    # Recurrent sites at random positions, which trees can memorise but not predict.
    rng = np.random.default_rng(5)
    exons = study.sql("SELECT chrom, start_pos FROM lincrna_exons ORDER BY ALL").to_arrow_table()
    sites = exons.take(rng.integers(0, len(exons), 500)).append_column("within", pa.array(rng.integers(0, 2000, 500)))
    study.register("sites", sites)
    study.execute("""
        CREATE TABLE noise AS
        SELECT sample_id, chrom, start_pos + within AS pos, 'C' AS ref, 'T' AS alt, true AS somatic
        FROM sites, samples WHERE tissue = 'tumour' AND hash(hash(sample_id, start_pos + within)) % 10 = 0""")
    query = "SELECT auc FROM mutation_likelihood(source := 'noise', {}) WHERE status = 'somatic'"
    aucs = [auc for (auc,) in study.sql(query.format("n_folds := 3")).fetchall()]
    assert aucs == pytest.approx([0.5] * 3, abs=0.06)
    assert study.sql(query.format("method := 'paper', algorithms := ['boosted_trees']")).fetchall()[0][0] > 0.8


def test_likelihood_by_cancer_type_does_not_depend_on_row_order(study):
    study.execute("CREATE TABLE shuffled AS FROM variants ORDER BY hash(pos, sample_id)")
    query = "FROM mutation_likelihood('germline', source := '{}', algorithms := ['logistic']) ORDER BY ALL"
    first = study.sql(query.format("variants")).fetchall()
    assert [row[0] for row in first[::2]] == ["BRCA1", "BRCA2", "sporadic"]
    assert study.sql(query.format("shuffled")).fetchall() == first


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("UPDATE genes SET biotype = NULL", "no lincRNA exon"),
        ("UPDATE expression SET gene = 'x' || gene", "has none of the exons' genes"),
        ("UPDATE expression SET sample_id = 'x' || sample_id", "use the same sample ids"),
        ("UPDATE expression SET value = 0", "has an SNV in a lincRNA it expresses"),
        ("UPDATE genes SET build = 'GRCh37'", "builds differ"),
    ],
)
def test_likelihood_raises_on_invalid_input(study, change, message):
    study.execute(change)
    with pytest.raises(duckdb.Error, match=message):
        study.sql("FROM mutation_likelihood(source := 'variants')").fetchall()
