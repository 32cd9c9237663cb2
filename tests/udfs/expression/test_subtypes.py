import duckdb
import numpy as np
import pandas as pd
import pytest
from support.expression import create_matrix, create_table, label_matrix, read_reference

from epiduck.udfs.expression.receptors import find_mode_boundary

SUBTYPES = ["Basal", "Her2", "LumA", "LumB", "Normal"]


@pytest.fixture
def nki(db, shared):
    create_table(db, "centroids", read_reference(shared, "pam50_centroids"))
    create_table(db, "samples", read_reference(shared, "nki_samples"))
    create_matrix(db, read_reference(shared, "nki_pam50_genes", index_col=0))
    db.execute("CREATE VIEW positive AS FROM samples WHERE er = 1; CREATE VIEW negative AS FROM samples WHERE er = 0")
    return db


def query_subtypes(db, options=""):
    return db.sql(f"FROM pam50('centroids'{options})").df().set_index("sample_id")


def simulate_cohort(db, proportions, seed=0, signal=1.0):
    """Tumours whose genes each have their own level, as in RNA-seq."""
    centroid_rng, rng = np.random.default_rng(9), np.random.default_rng(seed)
    centroids = label_matrix(centroid_rng.normal(size=(50, 4))).set_axis(SUBTYPES[:4], axis=1)
    centroids = centroids.sub(centroids.mean(axis=1), axis=0)
    truth = rng.choice(4, 120, p=proportions)
    values = label_matrix(
        signal * centroids.to_numpy()[:, truth] + centroid_rng.normal(8, 2, (50, 1)) + rng.normal(0, 0.5, (50, 120))
    )
    values.loc["ESR1"] = rng.normal(6, 0.7, 120) + 4 * (truth >= 2)
    create_table(db, "centroids", centroids.reset_index(names="gene"))
    create_matrix(db, values)
    return values, np.array(SUBTYPES)[truth]


@pytest.mark.parametrize("cohort", ["nki_all", "nki_er_pos", "nki_er_neg", "vantveer"])
def test_pam50_matches_genefu(nki, shared, cohort):
    sheet = {"nki_er_pos": "positive", "nki_er_neg": "negative"}.get(cohort, "samples")
    if cohort == "vantveer":
        create_table(nki, "samples", read_reference(shared, "vantveer_samples"))
        create_matrix(nki, read_reference(shared, "vantveer_pam50_genes", index_col=0))
    for scaling, expected in read_reference(shared, "pam50_expected").query("cohort == @cohort").groupby("scaling"):
        actual = query_subtypes(nki, f", scaling := '{scaling}', sheet := '{sheet}'").loc[expected.sample_id]
        assert list(actual.subtype) == list(expected.subtype)
        np.testing.assert_allclose(actual[SUBTYPES], expected[SUBTYPES], atol=1e-8, rtol=0)


def test_an_er_positive_cohort_gains_no_basals(nki, caplog):
    assert (query_subtypes(nki, ", sheet := 'positive', scaling := 'robust'").subtype == "Basal").sum() == 27
    assert "miscalls subtypes" in caplog.text
    actual = query_subtypes(nki, ", sheet := 'positive'")
    assert (actual.subtype == "Basal").sum() <= 3 and actual.note.str.startswith("not centred").all()
    nki.execute("CREATE TABLE frozen AS FROM fit_centring('centroids')")
    frozen = query_subtypes(nki, ", sheet := 'positive', centring := 'frozen'")
    assert not (frozen.subtype == "Basal").any()
    assert frozen.subtype.equals(query_subtypes(nki).subtype[frozen.index])


def test_er_status_is_inferred_from_esr1_if_not_recorded(nki):
    known = query_subtypes(nki)
    nki.execute(
        "CREATE VIEW bare AS SELECT sample_id FROM samples; CREATE VIEW skewed AS SELECT sample_id FROM positive"
    )
    assert (query_subtypes(nki, ", sheet := 'bare'").subtype == known.subtype).mean() > 0.97
    assert set(query_subtypes(nki, ", sheet := 'skewed'").scaling) == {"none"}


def test_a_mixed_cohort_is_centred_without_esr1_and_a_skewed_one_is_not(nki):
    recorded = query_subtypes(nki).subtype
    nki.execute("""
        CREATE VIEW levels AS SELECT * REPLACE (value + length(gene) AS value) FROM expression WHERE gene <> 'ESR1';
        CREATE VIEW ids AS SELECT sample_id FROM samples; CREATE VIEW positive_ids AS SELECT sample_id FROM positive;
    """)
    actual = query_subtypes(nki, ", source := 'levels', sheet := 'ids'").subtype
    assert actual.notna().all() and ((actual == "Basal") == (recorded == "Basal")).mean() > 0.95
    assert query_subtypes(nki, ", source := 'levels', sheet := 'positive_ids'").subtype.isna().all()


@pytest.mark.parametrize(("n_positive", "n_negative"), [(0, 15), (0, 30), (20, 0), (45, 15)])
@pytest.mark.parametrize("dropped_gene", ["", "ESR1"])
def test_only_mixed_subsets_are_centred_where_the_sheet_lacks_er(nki, n_positive, n_negative, dropped_gene):
    nki.execute(f"DELETE FROM expression WHERE gene = '{dropped_gene}'")
    subset_sql = """CREATE OR REPLACE TABLE drawn AS SELECT sample_id FROM samples
        QUALIFY row_number() OVER (PARTITION BY er ORDER BY md5(sample_id || {})) <= if(er = 1, {}, {})"""
    centred = []
    for draw in range(30):
        nki.execute(subset_sql.format(draw, n_positive, n_negative))
        centred.append(query_subtypes(nki, ", sheet := 'drawn'").scaling.iloc[0] == "balanced")
    assert sum(centred) >= 27 if n_positive and n_negative else not any(centred)


@pytest.mark.parametrize("pair", [["LumA", "Normal"], ["LumA", "LumB"], ["Basal", "Her2"]])
def test_two_subtypes_of_one_er_status_are_not_a_mixed_cohort(db, shared, pair):
    centroids, rng = read_reference(shared, "pam50_centroids"), np.random.default_rng(0)
    values = centroids[pair * 30].to_numpy() + rng.uniform(5, 12, (50, 1)) + rng.normal(0, 0.15, (50, 60))
    create_table(db, "centroids", centroids)
    create_matrix(db, label_matrix(values).set_axis(centroids.gene))
    assert query_subtypes(db).subtype.isna().all()


def test_self_centred_cohort_is_not_treated_as_log_ratios(nki):
    centred = "SELECT * REPLACE (value - median(value) OVER (PARTITION BY gene) AS value)"
    nki.execute(f"CREATE VIEW centred AS {centred} FROM expression SEMI JOIN positive USING (sample_id)")
    assert query_subtypes(nki, ", source := 'centred'").subtype.isna().all()


def test_old_and_new_symbols_and_entrez_ids_match(nki, shared):
    before, values = query_subtypes(nki), read_reference(shared, "nki_pam50_genes", index_col=0)
    table = read_reference(shared, "pam50_centroids")
    create_matrix(nki, values.rename(dict(zip(table.gene, table.entrez.astype(str), strict=True))))
    pd.testing.assert_frame_equal(query_subtypes(nki), before)
    create_table(nki, "centroids", table[["gene", *SUBTYPES]])
    create_matrix(nki, values.rename({"KNTC2": "NDC80", "ORC6L": "Orc6"}))
    pd.testing.assert_frame_equal(query_subtypes(nki), before)
    assert before.n_genes.max() == 29


@pytest.mark.parametrize("proportions", [(0.25, 0.25, 0.25, 0.25), (0.06, 0.06, 0.44, 0.44)])
def test_planted_subtypes_are_found_in_even_and_skewed_cohorts(db, proportions):
    _, truth = simulate_cohort(db, proportions)
    assert list(db.sql("FROM subtypes ORDER BY sample_id").df().subtype) == list(truth)


def test_noise_resembles_no_centroid(db):
    simulate_cohort(db, (0.25,) * 4, signal=0)
    assert query_subtypes(db).subtype.isna().all()
    assert abs(query_subtypes(db, ", scaling := 'median'")[SUBTYPES[:4]]).to_numpy().max() < 0.55


def test_a_cohort_that_cannot_be_balanced_gets_no_calls_until_given_a_reference(db):
    simulate_cohort(db, (0.25,) * 4)
    db.execute("CREATE TABLE frozen AS FROM fit_centring('centroids')")
    values, truth = simulate_cohort(db, (0, 0, 0.5, 0.5), seed=1)
    assert query_subtypes(db).subtype.isna().all() and query_subtypes(db).note.str.contains("fit_centring").all()
    with pytest.raises(duckdb.Error, match="cannot be a reference"):
        db.sql("FROM fit_centring('centroids')").fetchall()
    in_batch = query_subtypes(db, ", centring := 'frozen'")
    assert list(in_batch.subtype) == list(truth)
    create_matrix(db, values[["S005"]])
    pd.testing.assert_frame_equal(
        query_subtypes(db, ", centring := 'frozen'"), in_batch.loc[["S005"]], check_exact=True
    )
    create_matrix(db, values - 8)
    assert query_subtypes(db, ", centring := 'frozen'").note.str.contains("another platform").all()


def test_no_call_below_min_present(db):
    values, _ = simulate_cohort(db, (0.25,) * 4)
    values.iloc[25:, 0] = values.iloc[24:, 1] = np.nan
    create_matrix(db, values)
    actual = query_subtypes(db).iloc[:2]
    assert list(actual.n_genes) == [25, 24] and list(actual.subtype.isna()) == [False, True]
    assert actual.note.iloc[1] == "fewer than 25 genes"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("SELECT gene, Basal FROM centroids", "two or more subtypes"),
        ("FROM centroids UNION ALL FROM centroids", "more than one row"),
        ("SELECT * REPLACE (NULL::DOUBLE AS Her2) FROM centroids", "missing or non-finite value"),
        ("SELECT * REPLACE ('x' || gene AS gene) FROM centroids", "none of the centroids' genes"),
    ],
)
def test_invalid_centroids_raise(db, change, message):
    simulate_cohort(db, (0.25,) * 4)
    with pytest.raises(duckdb.Error, match=message):
        db.sql(f"WITH bad AS ({change}) FROM pam50('bad')").fetchall()


@pytest.mark.parametrize(("sheet", "basis"), [("samples", "recorded status"), ("bare", "two modes")])
def test_er_status_agrees_with_the_record(nki, sheet, basis):
    nki.execute("CREATE VIEW bare AS SELECT sample_id FROM samples")
    nki.execute(f"CREATE TABLE cutoffs AS FROM fit_receptor_cutoffs(sheet := '{sheet}')")
    assert nki.sql("SELECT basis FROM cutoffs").fetchall() == [(basis,), (None,), ("two modes",)]
    actual = nki.sql(f"FROM receptor_status(sheet := '{sheet}') JOIN samples USING (sample_id) ORDER BY sample_id").df()
    assert (actual.er_positive == (actual.er == 1)).mean() > 0.97
    assert actual.pr_positive.isna().all() and actual.note.str.startswith("PR: no recorded status").all()
    frozen = nki.sql("FROM receptor_status(cutoffs := 'cutoffs', sheet := 'negative')").df()
    assert list(frozen.er_positive) == list(actual.er_positive[actual.er == 0])


def test_unimodal_values_have_no_mode_boundary():
    rng = np.random.default_rng(0)
    assert sum(not np.isnan(find_mode_boundary(rng.normal(size=n))) for n in np.repeat([30, 100, 300], 40)) <= 3
