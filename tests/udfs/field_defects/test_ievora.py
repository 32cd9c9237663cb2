"""iEVORA, and its counts under shuffled labels."""

import numpy as np
import pandas as pd
import pytest
from support.field_defect_data import (
    COMPARISON,
    create_beta_table,
    create_table,
    load_cohort,
    load_hnscc,
    read_tsv,
    simulate_cohort,
)

from epiduck.udfs.field_defects import ievora
from epiduck.udfs.stats.resampling.folds import permute_labels


def run_ievora(db, options=""):
    return db.sql(f"FROM ievora({COMPARISON}{options}) ORDER BY probe_id").df().set_index("probe_id")


def run_ievora_shuffled(db, options=""):
    return db.sql(f"FROM ievora_shuffled({COMPARISON}{options})").df().set_index("step")


def count_selected(actual):
    selected = actual["rank"].notna()
    return [(actual.q_variance < 0.001).sum(), selected.sum(), (selected & (actual.log2_var_ratio > 0)).sum()]


@pytest.mark.parametrize(("adjustment", "tolerance"), [("bh", 1e-8), ("storey", 1e-3)])
def test_matches_the_original_program_and_matrixtests(db, shared, adjustment, tolerance):
    load_hnscc(db, shared)
    actual = run_ievora(db, f", adjustment := '{adjustment}'")
    expected = read_tsv(shared / "reference/field_defects/hnscc_ievora.tsv.gz", index_col=0).loc[actual.index]
    assert len(actual) == 1000
    names = {"mean_control": "mean_0", "mean_case": "mean_1", "var_control": "var_0", "var_case": "var_1"}
    names |= {"p_variance": "p_bartlett"} | {name: name for name in ("t", "p_t", "bartlett", "log2_var_ratio")}
    for column, reference_column in names.items():
        np.testing.assert_allclose(actual[column], expected[reference_column], rtol=1e-8, err_msg=column)
    np.testing.assert_allclose(actual.q_variance, expected[f"q_{adjustment}"], rtol=tolerance)
    np.testing.assert_array_equal(actual["rank"].astype(float), expected[f"rank_{adjustment}"])


def test_real_betas_pass_bartlett_under_shuffled_labels(db, shared):
    load_hnscc(db, shared)
    actual = run_ievora_shuffled(db, ", n_permutations := 200")
    assert actual.observed[["variable", "selected"]].tolist() == [64, 4]
    # The reference's 51 and 4.3 are also means of 200 shuffles, whose counts have standard deviations of 22 and 7.
    assert actual.expected["variable"] == pytest.approx(51, abs=3 * 22 / 10)
    assert actual.expected["selected"] == pytest.approx(4.3, abs=3 * 7 / 10)
    assert actual.p_value["selected"] > 0.1


def test_shuffled_counts_are_those_of_ievora_on_each_shuffle(db):
    beta, sheet = simulate_cohort(1, 600, n_defects=40)
    beta.iloc[50], beta.iloc[51, 1:], beta.iloc[52, :50] = 0.3, np.nan, 0.1
    load_cohort(db, beta, sheet)
    actual = run_ievora_shuffled(db, ", n_permutations := 5, seed := 3")
    assert actual.observed.tolist() == count_selected(run_ievora(db))
    permuted_counts = []
    for is_case in permute_labels(sheet.tissue.to_numpy() == "adjacent", np.arange(len(sheet)), 5, 3):
        create_table(db, "samples", sheet.assign(tissue=np.where(is_case, "adjacent", "normal")))
        permuted_counts.append(count_selected(run_ievora(db)))
    assert actual.expected.tolist() == np.mean(permuted_counts, axis=0).tolist()
    assert actual.expected.min() > 0


def test_planted_defects_are_found_and_outnumber_chance(db):
    beta, _ = load_cohort(db, *simulate_cohort(2, n_defects=60, heavy_tails=False))
    actual = set(db.sql("FROM field_defects").df().probe_id)
    assert len(actual) >= 55
    assert actual <= set(beta.index[:60])
    [(observed, expected, p_value)] = db.sql(
        "SELECT observed, expected, p_value FROM field_defect_counts WHERE step = 'hypervariable'"
    ).fetchall()
    assert (observed, p_value) == (len(actual), 1 / 101)
    assert expected < 5


def test_noise_selects_nothing(db):
    load_cohort(db, *simulate_cohort(3, 3000, heavy_tails=False))
    assert run_ievora(db)["rank"].isna().all()
    assert run_ievora_shuffled(db, ", n_permutations := 10").estimated_fdr[["selected", "hypervariable"]].isna().all()


def test_untestable_probes_keep_their_rows(db):
    beta, sheet = simulate_cohort(4, 5, n_defects=1, heavy_tails=False)
    beta.iloc[1, :50], beta.iloc[2], beta.iloc[3, 51:], beta.iloc[4] = 0.1, 0.7, np.nan, np.nan
    load_cohort(db, beta, sheet)
    actual = run_ievora(db)
    assert actual.note.fillna("").tolist() == [
        "",
        *["constant in a group"] * 2,
        *["fewer than 2 values in a group"] * 2,
    ]
    assert actual["rank"].iloc[0] == 1
    assert actual[["p_variance", "q_variance", "log2_var_ratio", "rank"]].iloc[1:].isna().all(axis=None)


def test_ranks_depend_on_neither_row_order_nor_a_filter(db):
    beta, sheet = simulate_cohort(5, 200, n_defects=20)
    beta.iloc[100:120] = beta.iloc[:20].to_numpy()
    load_cohort(db, beta, sheet)
    first = run_ievora(db)
    assert (first["rank"].iloc[100:120].to_numpy() == first["rank"].iloc[:20].to_numpy() + 1).sum() >= 18
    create_beta_table(db, "methylation", beta, shuffle=1)
    create_table(db, "samples", sheet[::-1])
    pd.testing.assert_frame_equal(run_ievora(db), first, check_exact=True)
    one = db.sql(f"SELECT q_variance FROM ievora({COMPARISON}) WHERE probe_id = 'cg00000003'").fetchall()
    assert one == [(first.q_variance.iloc[3],)]


def test_permuting_part_of_the_array_estimates_the_same_false_discovery_rate(db, monkeypatch):
    beta, _ = load_cohort(db, *simulate_cohort(6, 3000, n_defects=200))
    query = f"FROM find_field_defects({COMPARISON}) ORDER BY rank"
    expected = db.sql(query).df()
    monkeypatch.setattr(ievora, "MIN_PERMUTED_PROBES", 1000)
    monkeypatch.setattr(ievora, "MIN_PERMUTED_SELECTED", 50)
    actual = db.sql(query).df()
    assert 0 < abs(actual.q_value - expected.q_value).max() < 0.01
    assert actual.is_defect.equals(expected.is_defect)
    assert actual.probe_id[actual.is_defect].isin(beta.index[:200]).sum() >= 180
