"""States of segments, genes and positions, and the instability index."""

import duckdb
import numpy as np
import pytest
from support.copy_number_data import (
    create_log_ratios,
    create_segmented_genes,
    create_sheet,
    create_table,
    make_sample_ids,
)


@pytest.fixture
def segmented_db(db):
    db.execute("""
        CREATE TABLE segments AS FROM (VALUES
            ('a', 'chr1', 1, 100, 0.2::DOUBLE), ('a', 'chr1', 101, 200, 0.5),
            ('a', 'chr1', 201, 300, -0.6),
            ('a', 'chr1', 401, 500, 1.5), ('a', 'chr2', 1, 100, -2), ('a', 'chr2', 101, 200, NULL),
            ('a', 'chrX', 1, 100, -1), ('a', 'chrY', 1, 100, -4), ('b', 'chr1', 1, 500, -0.2), ('b', 'chrY', 1, 100, -4)
        ) t(sample_id, chrom, start_pos, end_pos, seg_mean);
        CREATE TABLE samples AS FROM (VALUES ('a', 'female'), ('b', 'male')) t(sample_id, sex)""")
    return db


def test_the_fixed_rule_and_the_sex_chromosomes(segmented_db):
    def query_states(arguments=""):
        return [state for (state,) in segmented_db.sql(f"SELECT state FROM segment_states({arguments})").fetchall()]

    autosomes = ["neutral", "gain", "loss", "amplification", "deletion", None]
    assert query_states() == [*autosomes, None, None, "neutral", None]
    assert query_states("sex_chromosomes := true") == [*autosomes, "loss", None, "neutral", "deletion"]
    assert segmented_db.sql(
        "SELECT bool_and((state IS NULL) = (note IS NOT NULL)) FROM segment_states()"
    ).fetchall() == [(True,)]
    with pytest.raises(duckdb.Error, match="four ascending numbers"):
        query_states("thresholds := [-0.2, 0.2]")


def test_thresholds_come_from_each_samples_central_bins(db):
    bins = np.random.default_rng(0).normal(0.01, 0.1, (2000, 2))
    create_log_ratios(db, bins)
    create_sheet(db, ["adjacent", "Tumor", "normal"])
    create_segmented_genes(db, np.full((1, 3), 0.12))
    actual = db.sql("""
        SELECT deletion_below, loss_below, gain_above, amplification_above, state
        FROM segment_states(bins := 'log_ratios', method := 'paper')
    """).fetchall()
    for row, values, tail in zip(actual, np.sort(bins.T), (100, 500), strict=False):
        central = values[tail:-tail]
        assert row[:4] == pytest.approx(np.median(central) + central.std(ddof=1) * np.array([-7, -2.5, 2, 6]))
    assert actual[2][:4] == (-1.3, -0.2, 0.2, 1.0)
    assert [row[4] for row in actual] == ["neutral", "gain", "neutral"]
    saved = """
        WITH called AS (FROM segment_states(bins := 'log_ratios', method := 'paper'))
        SELECT state FROM gene_states(source := 'called')"""
    assert db.sql(saved).fetchall() == [("neutral",), ("gain",), ("neutral",)]


def test_a_gene_takes_the_most_extreme_state_and_then_the_longest_overlap(segmented_db):
    segmented_db.execute("""
        CREATE TABLE genes AS FROM (VALUES
            ('extreme', 'gene', 'chr1', 1, 101), ('extreme', 'exon', 'chr1', 1, 5),
            ('longest', 'gene', 'chr1', 190, 260), ('between', 'gene', 'chr1', 301, 400),
            ('exons', 'exon', 'chr1', 10, 20), ('exons', 'exon', 'chr1', 450, 460),
            ('on_x', 'gene', 'chrX', 1, 10), ('partly', 'gene', 'chr2', 99, 200)
        ) t(gene, feature, chrom, start_pos, end_pos)""")
    actual = segmented_db.sql("SELECT gene, seg_mean, state, spans_breakpoint FROM gene_states() WHERE sample_id = 'a'")
    assert actual.fetchall() == [
        ("between", None, None, None),
        ("exons", 1.5, "amplification", False),
        ("extreme", 0.5, "gain", True),
        ("longest", -0.6, "loss", True),
        ("on_x", -1, None, False),
        ("partly", -2, "deletion", True),
    ]


def test_positions_in_their_own_sample_or_in_all(segmented_db):
    create_table(
        segmented_db,
        "sites",
        {"sample_id": ["a", "a", "a", "a", "c"], "chrom": ["chr1"] * 5, "pos": [100, 101, 101, 350, 5]},
    )
    assert segmented_db.sql("SELECT sample_id, pos, state_code FROM position_states('sites')").fetchall() == [
        *[("a", 100, 0), ("a", 101, 1), ("a", 350, None), ("c", 5, None)]
    ]
    all_samples_query = (
        "WITH site AS (SELECT 'chr1' AS chrom, 350 AS pos) SELECT sample_id, state FROM position_states('site')"
    )
    assert segmented_db.sql(all_samples_query).fetchall() == [("a", None), ("b", "neutral")]


def test_the_instability_index_is_the_altered_share_of_called_bases(segmented_db):
    assert segmented_db.sql("FROM genomic_instability()").fetchall() == [
        ("a", 0.8, 0.4, 0.4, 8, 500),
        ("b", 0, 0, 0, 2, 500),
    ]


def test_instability_correlated_with_purity_is_detected(db):
    purity = np.linspace(0.05, 0.95, 20)
    create_segmented_genes(db, 0.5 * (np.arange(20)[:, None] / 20 < purity))
    create_sheet(db, ["adjacent"] * 20)
    create_table(db, "cells", {"sample_id": db.sql("FROM samples").df().sample_id, "fraction": purity})
    db.execute("ALTER TABLE cells ADD COLUMN cell_type VARCHAR DEFAULT 'epithelial'")
    [(_, _, n, correlation, p_value, _)] = db.sql("FROM instability_by_fraction('cells')").fetchall()
    assert (n, correlation > 0.99, p_value < 1e-9) == (20, True, True)


def test_different_builds_and_missing_tables_are_rejected(segmented_db):
    with pytest.raises(duckdb.Error, match="genes has no rows"):
        segmented_db.sql("FROM gene_states()").fetchall()
    segmented_db.execute("""
        ALTER TABLE segments ADD COLUMN build VARCHAR DEFAULT 'GRCh37';
        CREATE TABLE genes AS SELECT 'G' AS gene, 'chr1' AS chrom, 1 AS start_pos, 9 AS end_pos, 'GRCh38' AS build""")
    with pytest.raises(duckdb.Error, match="Genome builds differ"):
        segmented_db.sql("FROM gene_states()").fetchall()
    segmented_db.execute("DELETE FROM segments")
    with pytest.raises(duckdb.Error, match="There are no segments"):
        segmented_db.sql("FROM genomic_instability()").fetchall()


def test_samples_that_came_without_states_get_the_fixed_rule_beside_those_that_have_them(segmented_db):
    segmented_db.execute("""
        CREATE TABLE mixed AS
        FROM segment_states(thresholds := [-1, -0.1, 0.1, 1]) WHERE sample_id = 'b'
        UNION ALL BY NAME FROM segments WHERE sample_id = 'a'""")
    actual = segmented_db.sql("SELECT sample_id, gii FROM genomic_instability(source := 'mixed')")
    assert actual.fetchall() == [("a", 0.8), ("b", 1)]


def test_features_between_the_same_breakpoints_count_as_they_do_one_by_one(db):
    rng, n = np.random.default_rng(1), 5000

    def draw_intervals(count, max_length):
        start = rng.integers(1, 3000, count)
        chrom = rng.choice(["chr1", "chr2", "chrX"], count)
        return {"chrom": chrom, "start_pos": start, "end_pos": start + rng.integers(0, max_length, count)}

    means = rng.choice([-1.5, -0.5, 0, 0.5], 400)
    create_table(
        db,
        "segments",
        {"sample_id": rng.choice(make_sample_ids(40), 400), "seg_mean": means, **draw_intervals(400, 1500)},
    )
    create_table(db, "genes", {"gene": [f"G{index}" for index in rng.integers(n, size=n)], **draw_intervals(n, 10)})
    create_sheet(db, ["adjacent", "normal"] * 20)
    counted = (
        "SELECT feature, n_cases, gained_cases, lost_cases FROM copy_number_defects('tissue', 'adjacent', 'normal')"
    )
    one_by_one = """
        SELECT gene, count(state), count(*) FILTER (state_code > 0), count(*) FILTER (state_code < 0)
        FROM gene_states() JOIN samples USING (sample_id) WHERE tissue = 'adjacent' GROUP BY gene ORDER BY gene"""
    assert db.sql(counted).fetchall() == db.sql(one_by_one).fetchall()


def test_frequencies_are_the_gained_and_lost_fractions_of_each_tissues_called_samples(db):
    # Five tumours, two normals, and one sample that is not in the sheet. NaN is a gene under no segment.
    means = np.array(
        [
            [0.5, 1.5, 0.3, -0.5, 0.0, 0.0, 0.0, 0.5],
            [-2.0, -0.3, 0.2, -0.2, np.nan, 0.5, np.nan, -0.5],
            [np.nan, np.nan, np.nan, np.nan, np.nan, -0.5, 0.0, 0.5],
        ]
    )
    create_segmented_genes(db, means)
    create_sheet(db, ["tumour"] * 5 + ["normal"] * 2)
    frequencies = db.sql("""
        SELECT tissue, gene, chrom, start_pos, end_pos, n_samples, gained, lost
        FROM copy_number_frequencies ORDER BY tissue, gene""")
    assert frequencies.fetchall() == [
        ("normal", "G000", "chr1", 1, 1000, 2, 0, 0),
        ("normal", "G001", "chr1", 1001, 2000, 1, 1, 0),
        ("normal", "G002", "chr1", 2001, 3000, 2, 0, 1 / 2),
        ("tumour", "G000", "chr1", 1, 1000, 5, 3 / 5, 1 / 5),
        ("tumour", "G001", "chr1", 1001, 2000, 4, 0, 2 / 4),
        ("tumour", "G002", "chr1", 2001, 3000, 0, None, None),
    ]
