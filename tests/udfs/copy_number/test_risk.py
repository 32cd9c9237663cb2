"""Differential copy number, field defects and the risk score, and the cross-validation that the elastic net shares."""

import duckdb
import numpy as np
import pytest
from scipy.stats import chi2_contingency
from support.copy_number_data import (
    COMPARISON,
    ELASTIC_NET_ARGUMENTS,
    IS_CASE,
    TISSUES,
    create_log_ratios,
    create_segmented_genes,
    create_sheet,
    create_table,
    make_long_columns,
    query_auc,
)

from epiduck.udfs.stats.resampling.folds import permute_labels


def simulate_background(seed, genes=60):
    rng = np.random.default_rng(seed)
    return rng.choice([0, 0.5, -0.5, np.nan], (genes, len(IS_CASE)), p=[0.95, 0.02, 0.02, 0.01])


@pytest.fixture
def planted(db):
    means = simulate_background(0)
    means[:8] = 0
    means[:4, :14], means[4:6, 10:24], means[6, 40:43] = 0.5, -0.5, 0.5
    means[8, :], means[8, :3] = np.nan, 0.5
    create_segmented_genes(db, means)
    create_sheet(db, TISSUES)
    return db


def test_differential_copy_number_is_prop_test_with_a_permutation_fdr(planted):
    actual = planted.sql(f"FROM differential_copy_number({COMPARISON})").df()
    assert len(actual) == 120
    assert (actual.p_value.isna() == actual.note.notna()).all()
    for row in actual.dropna(subset="p_value").itertuples():
        table = [[row.altered_cases, row.n_cases], [row.altered_controls, row.n_controls]]
        assert row.p_value == pytest.approx(chi2_contingency([[x, n - x] for x, n in table]).pvalue)
        assert row.n_as_significant == (actual.p_value[actual.direction == row.direction] <= row.p_value + 1e-12).sum()
    significant = actual[actual.q_value < 0.05]
    assert list(significant.feature + significant.direction) == [
        f"G00{i}{'gain' if i < 4 else 'loss'}" for i in range(6)
    ]
    assert actual.q_value.min() > 0


def test_expected_counts_are_those_of_the_shuffled_labels(planted):
    call = f"differential_copy_number({COMPARISON}, permutations := 5) WHERE direction = 'gain' AND p_value IS NOT NULL"
    actual = planted.sql(f"FROM {call}").df()
    shuffled = []
    for labels in permute_labels(IS_CASE, np.arange(len(IS_CASE)), 5, 1):
        create_sheet(planted, np.where(labels, "adjacent", "normal"))
        shuffled += list(planted.sql(f"FROM {call}").df().p_value)
    assert list(actual.n_expected) == [(np.array(shuffled) <= p + 1e-12).sum() / 5 for p in actual.p_value]


@pytest.mark.slow
def test_noise_gives_no_difference_and_no_excess_of_defects(db):
    create_sheet(db, TISSUES)
    differences = excesses = 0
    for seed in range(15):
        create_segmented_genes(db, np.repeat(simulate_background(seed, 30), 4, axis=0))
        differences += bool(db.sql(f"FROM differential_copy_number({COMPARISON}) WHERE q_value < 0.05").fetchall())
        excesses += bool(db.sql(f"FROM copy_number_defect_counts({COMPARISON}) WHERE p_value < 0.05").fetchall())
    assert differences <= 2
    assert excesses <= 2


def test_defects_and_their_reverse(planted):
    actual = planted.sql(f"FROM copy_number_defects({COMPARISON})").df()
    assert list(actual.pattern[:9].fillna("")) == ["defect"] * 6 + ["reverse", "", ""]
    assert (actual.gained_cases[0], actual.lost_cases[4], actual.altered_controls[6]) == (14, 14, 3)
    assert actual.note[8] == "half or more of a group has no call"
    [(defects, reverse, *_)] = planted.sql(f"FROM copy_number_defect_counts({COMPARISON})").fetchall()
    assert (defects, reverse) == ((actual.pattern == "defect").sum(), (actual.pattern == "reverse").sum())
    assert planted.sql("SELECT count(*) FROM copy_number_field_defects").fetchall() == [(defects,)]


def test_progression_pairs_each_defect_with_its_own_tumour(db):
    adjacent = np.array([[0.3, 0.3, 0], [0, -0.3, -0.3]])
    tumour = np.array([[0.8, 0.35, 0.9], [0, -0.7, 0]])
    create_segmented_genes(db, np.hstack([np.zeros((2, 2)), adjacent, tumour]))
    create_sheet(db, ["normal"] * 2 + ["adjacent"] * 3 + ["Tumor"] * 3, subject_id=list("xyabcabc"))
    actual = db.sql("SELECT subject_id, direction, change FROM copy_number_progression ORDER BY ALL").fetchall()
    assert actual == [
        ("a", "gain", "progressed"),
        ("b", "gain", "kept"),
        ("b", "loss", "progressed"),
        ("c", "loss", "reversed"),
    ]
    assert db.sql("SELECT n_subjects, n_progressed, n_reversed FROM copy_number_progression_test").fetchall() == [
        (3, 2, 1)
    ]
    shares = db.sql("SELECT defect_fraction FROM copy_number_defect_fractions ORDER BY sample_id").fetchnumpy()
    assert list(shares["defect_fraction"]) == [0, 0, 0.5, 1, 0.5, 0.5, 1, 0.5]


def test_the_risk_score_finds_planted_defects_by_gene_bin_and_probe(planted):
    planted.execute("""
        CREATE TABLE bins AS SELECT chrom, start_pos, end_pos FROM genes, range(2);
        CREATE TABLE probes AS SELECT 'cg' || start_pos AS probe_id, 'G' AS gene, chrom, start_pos + 5 AS pos
        FROM genes""")
    areas = [
        query_auc(planted, f"copy_number_risk_cv({COMPARISON}, features := '{name}')")
        for name in ("genes", "bins", "probes")
    ]
    assert areas[0] > 0.8
    assert areas == [areas[0]] * 3


def test_a_fold_is_scored_by_the_model_of_the_other_folds(planted):
    planted.execute(f"""
        CREATE TABLE scores AS FROM copy_number_risk_cv({COMPARISON}, min_altered := 2);
        CREATE TABLE training AS FROM samples ANTI JOIN (FROM scores WHERE fold = 1) USING (sample_id);
        CREATE TABLE model AS FROM fit_copy_number_risk({COMPARISON}, sheet := 'training', min_altered := 2)""")
    pairs = planted.sql("""
        SELECT (scores.score, scores.n_features), (again.score, again.n_features)
        FROM scores JOIN score_copy_number_risk('model') AS again USING (sample_id) WHERE fold = 1""").fetchall()
    assert len(pairs) > 10
    assert all(first == second for first, second in pairs)


@pytest.mark.slow
def test_shuffled_labels_give_an_auc_of_a_half(db):
    rng = np.random.default_rng(1)
    create_segmented_genes(db, simulate_background(1, 200))
    values = rng.normal(size=(300, len(IS_CASE)))
    create_log_ratios(db, values)
    create_table(
        db,
        "methylation",
        make_long_columns({"probe_id": [f"cg{i}" for i in range(300)]}, 0.5 + values[::-1] / 10, "beta"),
    )
    calls = [f"copy_number_risk_cv({COMPARISON})", f"elastic_net_cv({ELASTIC_NET_ARGUMENTS})"]
    calls.append(f"elastic_net_cv({COMPARISON}, methylation := 'methylation', alphas := [0.5], max_features := 30)")
    areas = []
    for _ in range(20):
        create_sheet(db, rng.permutation(TISSUES))
        areas.append([query_auc(db, call) for call in calls])
    assert np.mean(areas, axis=0) == pytest.approx(0.5, abs=0.04)


def test_a_subjects_samples_share_a_fold(planted):
    planted.execute("UPDATE samples SET subject_id = (sample_id[2:]::INT // 2)::VARCHAR")
    create_log_ratios(planted, np.random.default_rng(2).normal(size=(20, len(IS_CASE))))
    for call in (f"copy_number_risk_cv({COMPARISON})", f"elastic_net_cv({ELASTIC_NET_ARGUMENTS})"):
        pairs = planted.sql(f"SELECT DISTINCT subject_id, fold FROM {call} JOIN samples USING (sample_id)").fetchall()
        assert len(pairs) == 36


def test_a_risk_score_is_the_same_alone_and_needs_enough_features(planted):
    planted.execute(f"CREATE TABLE model AS FROM fit_copy_number_risk({COMPARISON}, min_altered := 10)")
    together = planted.sql("FROM score_copy_number_risk('model') WHERE sample_id = 's001'").fetchall()
    assert together == [("s001", 4 / 6, True, 6, 6, None)]
    planted.execute("DELETE FROM segments WHERE sample_id <> 's001'")
    assert planted.sql("FROM score_copy_number_risk('model')").fetchall() == together
    planted.execute("DELETE FROM segments WHERE start_pos < 2000")
    [(_, score, predicted, present, _, note)] = planted.sql("FROM score_copy_number_risk('model')").fetchall()
    assert (score, predicted, present, note) == (None, None, 4, "too few of the model's features are present")


def test_without_defects_there_are_no_rows_and_no_model(db):
    create_segmented_genes(db, np.zeros((3, len(IS_CASE))))
    create_sheet(db, TISSUES)
    assert db.sql(f"SELECT DISTINCT score, note FROM copy_number_risk_cv({COMPARISON})").fetchall() == [
        (0, "the fold selected no feature")
    ]
    assert db.sql(f"SELECT DISTINCT q_value, note FROM differential_copy_number({COMPARISON})").fetchall() == [
        (None, "altered in no sample")
    ]
    assert db.sql("FROM copy_number_progression").fetchall() == []
    with pytest.raises(duckdb.Error, match="so there is no model"):
        db.sql(f"FROM fit_copy_number_risk({COMPARISON})").fetchall()
    db.execute("DELETE FROM samples WHERE sample_id < 's030'")
    with pytest.raises(duckdb.Error, match="at least 3 subjects in each group"):
        db.sql(f"FROM copy_number_risk_cv({COMPARISON})").fetchall()
