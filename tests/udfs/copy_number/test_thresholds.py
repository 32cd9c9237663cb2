"""The default rule for states: centring, thresholds from noise, callers' own states, and X."""

import numpy as np
import pytest
from support.copy_number_data import (
    COMPARISON,
    IS_CASE,
    TISSUES,
    create_log_ratios,
    create_sheet,
    create_table,
    query_auc,
)

N_CHROMOSOMES, CHROMOSOME_MARKERS = 6, 150
MB = 1_000_000


def segment_cohort(db, log2_ratios, tissues):
    """Create log ratios, their segments, and a gene at every fifth marker."""
    create_log_ratios(db, log2_ratios, CHROMOSOME_MARKERS)
    create_sheet(db, tissues)
    db.execute("""
        CREATE OR REPLACE TABLE segmented AS FROM segment_cbs();
        CREATE OR REPLACE TABLE segments AS SELECT * EXCLUDE (noise_sd) FROM segmented;
        CREATE OR REPLACE TABLE genes AS
        SELECT DISTINCT chrom || ':' || pos AS gene, chrom, pos AS start_pos, pos AS end_pos
        FROM log_ratios WHERE pos % 5 = 0""")


def simulate_subclonal_changes(seed, noise_sd):
    """Each of four regions gains or loses one copy in 20% of the cells of 60% of the cases."""
    rng = np.random.default_rng(seed)
    values = rng.normal(0, noise_sd, (N_CHROMOSOMES * CHROMOSOME_MARKERS, len(IS_CASE)))
    for chrom, copies in enumerate([2.2, 1.8, 2.2, 1.8]):
        start = chrom * CHROMOSOME_MARKERS + 40
        values[start : start + 60] += np.log2(copies / 2) * (IS_CASE & (rng.random(len(IS_CASE)) < 0.6))
    return values


def create_segments(db, rows, columns="seg_mean"):
    db.execute(f"CREATE TABLE segments AS FROM (VALUES {rows}) t(sample_id, chrom, start_pos, end_pos, {columns})")


def query_states(db, arguments=""):
    return [state for (state,) in db.sql(f"SELECT state FROM segment_states({arguments})").fetchall()]


@pytest.mark.parametrize("noise_sd", [0.04, 0.1])
def test_changes_in_a_fifth_of_cells_are_found_wherever_the_noise_is_known(db, noise_sd):
    segment_cohort(db, simulate_subclonal_changes(1, noise_sd), TISSUES)
    assert db.sql("SELECT avg(noise_sd) FROM segmented").fetchall()[0][0] == pytest.approx(noise_sd, rel=0.03)
    call = f"copy_number_risk_cv({COMPARISON}{{}})"
    assert query_auc(db, call.format("")) >= 0.97
    assert query_auc(db, call.format(", source := 'segmented', log_ratios := NULL")) >= 0.97
    assert query_auc(db, call.format(", log_ratios := NULL")) < 0.6


@pytest.mark.parametrize("has_control_markers", [True, False])
def test_the_tissue_label_does_not_pick_the_threshold(db, has_control_markers):
    rng = np.random.default_rng(2)
    # Every sample has waves, which thresholds of under one SD call.
    phase = np.arange(N_CHROMOSOMES * CHROMOSOME_MARKERS)[:, None] / 15 + rng.uniform(0, 7, len(IS_CASE))
    values = rng.normal(0, 0.08, phase.shape) + 0.06 * np.sin(phase)
    segment_cohort(db, values, np.where(IS_CASE, "tumour", "normal"))

    def query_excess(source):
        query = (
            f"FROM copy_number_defect_counts('tissue', 'tumour', 'normal', source := '{source}', permutations := 200)"
        )
        return db.sql(query).df().p_value[0]

    db.execute("CREATE TABLE published AS FROM segment_states(bins := 'log_ratios', method := 'paper')")
    db.execute("CREATE TABLE called AS FROM segment_states(bins := 'log_ratios')")
    if not has_control_markers:
        db.execute("DELETE FROM log_ratios WHERE sample_id IN (SELECT sample_id FROM samples WHERE tissue = 'normal')")
    assert query_excess("published") < 0.01
    assert min(query_excess("called"), query_excess("segments")) > 0.05
    before = db.sql("FROM segment_states()").fetchall()
    create_sheet(db, ["normal"] * len(IS_CASE))
    assert db.sql("FROM segment_states()").fetchall() == before


def test_a_frozen_model_keeps_its_rule_and_ignores_a_shifted_baseline(db):
    values = simulate_subclonal_changes(3, 0.06)
    values[:100, :20] += 0.5
    segment_cohort(db, values, TISSUES)
    db.execute(f"""
        CREATE TABLE model AS FROM fit_copy_number_risk({COMPARISON});
        CREATE TABLE old_model AS
        SELECT * EXCLUDE (noise_sd) FROM fit_copy_number_risk({COMPARISON}, log_ratios := NULL);
        CREATE TABLE shifted AS SELECT * REPLACE (seg_mean + 0.25 AS seg_mean) FROM segments""")
    for model in ("model", "old_model"):
        query = f"SELECT predicted FROM score_copy_number_risk('{model}'{{}})"
        expected = db.sql(query.format("")).fetchall()
        assert set(expected) == {(True,), (False,)}
        assert db.sql(query.format(", source := 'shifted', log_ratios := NULL")).fetchall() == expected


def test_ingested_segments_are_centred_and_an_amplification_on_x_has_a_state(store, shared):
    store.ingest("segments", shared / "cases/design/offset_AR.seg")
    assert query_states(store) == ["neutral", "neutral", "gain", "neutral", "amplification"]
    assert query_states(store, "method := 'fixed'")[:3] == ["loss", "loss", "neutral"]
    assert store.sql("SELECT lost_fraction FROM genomic_instability()").fetchall() == [(0,), (0,)]


@pytest.mark.parametrize("x_level", [-1, 0, 1])
def test_only_amplifications_are_called_on_x_whatever_the_sex_of_the_reference(db, x_level):
    rows = [
        f"('s{index:03}', 'chrX', 1, {100 * MB}, {x_level}), "
        f"('s{index:03}', 'chrX', {101 * MB}, {102 * MB}, {x_level + (1.4 if index < 12 else 0.5)})"
        for index in range(40)
    ]
    create_segments(db, ", ".join(rows))
    create_sheet(db, ["adjacent"] * 20 + ["normal"] * 20)
    create_table(db, "genes", {"gene": ["AR"], "chrom": ["chrX"], "start_pos": [101 * MB], "end_pos": [102 * MB]})
    assert query_states(db) == [None, "amplification"] * 12 + [None, None] * 28
    frequencies = db.sql("SELECT n_samples, gained, lost FROM copy_number_frequencies WHERE tissue = 'adjacent'")
    assert frequencies.fetchall() == [(20, 0.6, None)]
    query = (
        f"SELECT altered_cases, n_cases, n_controls FROM differential_copy_number({COMPARISON}) WHERE q_value < 0.05"
    )
    assert db.sql(query).fetchall() == [(12, 20, 20)]


@pytest.mark.parametrize("ploidy", [2, 3, 4])
def test_copy_numbers_are_called_against_the_samples_ploidy(db, ploidy):
    copies = [ploidy, ploidy + 0.1, ploidy, 0, ploidy - 1, ploidy + 1, 2 * ploidy + 1]
    rows = (f"('a', 'chr{index + 1}', 1, {80 * MB}, {total_cn})" for index, total_cn in enumerate(copies))
    create_segments(db, ", ".join(rows), "total_cn")
    assert query_states(db) == ["neutral"] * 3 + ["deletion", "loss", "gain", "amplification"]
    assert db.sql("SELECT lost_fraction FROM genomic_instability()").fetchall() == [(2 / 7,)]


def test_a_callers_states_override_the_means_unless_a_rule_is_given(db):
    create_segments(
        db,
        "('a', 'chr1', 1, 9, 0.15, 1), ('a', 'chr2', 1, 9, 0.3, 0), ('a', 'chr3', 1, 9, 2.5, 1), "
        "('a', 'chr4', 1, 9, -0.5, NULL), ('a', 'chrX', 1, 9, -1, -1)",
        "seg_mean, caller_state",
    )
    assert query_states(db) == ["gain", "neutral", "amplification", "loss", None]
    assert query_states(db, "thresholds := [-1, -0.2, 0.2, 3]") == ["neutral", "gain", "gain", "loss", None]


def test_ascat_copy_numbers_are_called(store, shared):
    store.ingest("segments", shared / "cases/readers/ascat.seg.txt")
    assert query_states(store) == ["neutral", "loss"]


def test_a_patient_level_factor_compares_tumours_only(store, shared):
    directory = shared / "cases/design/normals"
    for kind, name in (("samples", "clinical.tsv"), ("segments", "cn.seg"), ("genes", "genes.tsv")):
        store.ingest(kind, directory / name)
    gains = store.sql("FROM differential_copy_number('her2', 'pos', 'neg') WHERE direction = 'gain'")
    assert gains.select("altered_cases, n_cases, altered_controls, n_controls").fetchall() == [(10, 10, 0, 10)]
