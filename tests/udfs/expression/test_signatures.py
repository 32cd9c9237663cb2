import duckdb
import numpy as np
import pandas as pd
import pytest
from sklearn.svm import SVC
from support.expression import create_matrix, create_table, label_matrix

COMPARISON = "('germline', 'BRCA1', 'sporadic'"
IS_CASE = np.arange(60) < 20


def simulate_tumours(seed, prefix, effect=1.2):
    values = label_matrix(np.random.default_rng(seed).normal(size=(400, 60)) + np.linspace(4, 10, 400)[:, None], prefix)
    values.iloc[::10, IS_CASE] += effect * np.resize([1, -1], (40, 1))
    return values


@pytest.fixture
def signature_db(db):
    ids = [*simulate_tumours(0, "S").columns, *simulate_tumours(0, "V").columns]
    create_table(
        db, "samples", pd.DataFrame({"sample_id": ids, "germline": np.where(np.tile(IS_CASE, 2), "BRCA1", "sporadic")})
    )
    create_matrix(db, simulate_tumours(0, "S"))
    db.execute(f"CREATE TABLE signature AS FROM fit_signature{COMPARISON}, n_genes := 30)")
    return db


def query_scores(db, values, options="", scale="log"):
    create_matrix(db, values, scale, "batch")
    return db.sql(f"FROM score_signature('signature', source := 'batch'{options})").df().set_index("sample_id")


@pytest.mark.reference
def test_signature_matches_sklearn_svm_on_its_genes(signature_db):
    genes = [gene for (gene,) in signature_db.sql("SELECT gene FROM signature").fetchall()]
    assert sum(int(gene[1:]) % 10 == 0 for gene in genes) >= 29
    training, validation = simulate_tumours(0, "S").loc[genes].T, simulate_tumours(1, "V").loc[genes].T
    svm = SVC(kernel="linear", tol=1e-8).fit((training - training.mean()) / training.std(), IS_CASE)
    actual = query_scores(signature_db, simulate_tumours(1, "V"))
    np.testing.assert_allclose(
        actual.decision, svm.decision_function((validation - training.mean()) / training.std()), atol=1e-5
    )
    assert (actual.predicted == IS_CASE).mean() > 0.95
    assert not actual.in_training.any()
    assert query_scores(signature_db, simulate_tumours(0, "S")).in_training.all()


@pytest.mark.parametrize("scale", ["log", "counts"])
def test_a_sample_scores_the_same_alone_as_in_a_batch(signature_db, scale):
    training, validation = (
        np.round(2**x) if scale == "counts" else x for x in (simulate_tumours(0, "S"), simulate_tumours(1, "V"))
    )
    create_matrix(signature_db, training, scale)
    signature_db.execute(f"CREATE OR REPLACE TABLE signature AS FROM fit_signature{COMPARISON})")
    alone = query_scores(signature_db, validation[["V007"]], scale=scale)
    in_batch = query_scores(signature_db, validation, scale=scale)
    pd.testing.assert_frame_equal(alone, in_batch.loc[["V007"]], check_exact=True)
    assert (in_batch.predicted == IS_CASE).mean() > 0.9


def test_absent_genes_are_counted_and_do_not_shrink_the_score(signature_db):
    genes = [gene for (gene,) in signature_db.sql("SELECT gene FROM signature ORDER BY rank").fetchall()]
    validation = simulate_tumours(1, "V")
    complete, partial = query_scores(signature_db, validation), query_scores(signature_db, validation.drop(genes[::3]))
    assert set(zip(partial.n_genes, partial.n_model_genes, strict=True)) == {(20, 30)}
    assert partial.decision[IS_CASE].mean() == pytest.approx(complete.decision[IS_CASE].mean(), abs=0.2)
    too_few_genes = query_scores(signature_db, validation.drop(genes[:16]))
    assert too_few_genes.predicted.isna().all() and set(too_few_genes.note) == {"fewer than 15 genes"}


def test_another_platform_gets_no_frozen_call(signature_db):
    other = 0.3 * (simulate_tumours(1, "V") - 7)
    frozen = query_scores(signature_db, other)
    assert frozen.probability.isna().all() and frozen.note.str.contains("another platform").all()
    assert (query_scores(signature_db, other, ", centring := 'cohort'").predicted == IS_CASE).mean() > 0.95
    with pytest.raises(duckdb.Error, match="is for the scale log, but that of batch is counts"):
        query_scores(signature_db, np.round(2**other), scale="counts")


def test_ensembl_versions_and_a_round_trip_through_csv(signature_db, tmp_path):
    validation = simulate_tumours(1, "V")
    before = query_scores(signature_db, validation)
    signature_db.execute(
        f"COPY (SELECT * REPLACE ('ENS' || gene AS gene) FROM signature ORDER BY t) TO '{tmp_path}/m.csv'"
    )
    signature_db.execute(f"CREATE OR REPLACE TABLE signature AS FROM '{tmp_path}/m.csv'")
    pd.testing.assert_frame_equal(query_scores(signature_db, validation.rename(lambda gene: f"ENS{gene}.12")), before)


def test_validation_on_another_platform_with_missing_genes(signature_db):
    create_matrix(signature_db, 0.3 * simulate_tumours(1, "V").iloc[:300] - 2, name="other")
    actual = signature_db.sql("FROM validate_signature('signature', source := 'other')").df()
    assert (actual.predicted == actual.is_case).mean() > 0.9
    assert 15 < actual.n_genes.max() < actual.n_model_genes.min()
    with pytest.raises(duckdb.Error, match="of the signature's 30 genes"):
        signature_db.sql("FROM validate_signature('signature', source := 'other', min_present := 0.95)").fetchall()


def test_signature_fitted_to_noise_is_not_reported_as_accurate(signature_db):
    rng = np.random.default_rng(2)
    noise = label_matrix(rng.normal(size=(5000, 40)))
    create_matrix(signature_db, noise)
    signature_db.execute(f"CREATE OR REPLACE TABLE signature AS FROM fit_signature{COMPARISON}, method := 'paper')")
    sizes = signature_db.sql(f"FROM signature_sizes{COMPARISON}, method := 'paper')").df()
    assert sizes.selection_score.max() == 1 and sizes.note.str.startswith("not an accuracy").all()
    assert not any("accuracy" in name for name in [*sizes.columns, *signature_db.sql("FROM signature").columns])
    create_matrix(signature_db, noise + 0.5 * rng.normal(size=noise.shape), name="again")
    with pytest.raises(duckdb.Error, match="cannot validate it"):
        signature_db.sql("FROM validate_signature('signature', source := 'again')").fetchall()
    remeasured = signature_db.sql("FROM validate_signature('signature', source := 'again', method := 'paper')").df()
    assert remeasured.note.str.startswith("not an accuracy").all()
    create_matrix(signature_db, label_matrix(rng.normal(size=(5000, 60)), "V"), name="fresh")
    independent_query = (
        "SELECT balanced_accuracy(predicted, is_case) FROM validate_signature('signature', source := 'fresh')"
    )
    assert signature_db.sql(independent_query).fetchall()[0][0] == pytest.approx(0.5, abs=0.2)
