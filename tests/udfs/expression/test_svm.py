import duckdb
import numpy as np
import pandas as pd
import pytest
from scipy.stats import fisher_exact, ttest_ind
from sklearn.svm import SVC
from support.expression import create_matrix, create_table, label_matrix, read_reference

from epiduck.udfs.models.feature_ranking import WelchRanking
from epiduck.udfs.models.nested_svm import NestedSvm, StandardisedMatrix, SvmTuningResult
from epiduck.udfs.models.svm import SvmSolver

TASKS = ("hedenfalk_brca1_rest", "hedenfalk_brca2_rest", "vantveer_brca1", "vantveer_brca1_erneg")
METHODS = {"fixed": "paper", "rerank": "rerank"}
COUNT_COLUMNS = ["n_genes", "true_positives", "true_negatives"]
COMPARISON = "('germline', 'BRCA1', 'sporadic'"


def simulate_cohort(db, seed, cases=10, controls=14, genes=300, effect=0.0, subjects=None):
    """Noise, with the first 20 genes raised in the cases."""
    values = label_matrix(np.random.default_rng(seed).normal(size=(genes, cases + controls)))
    values.iloc[:20, :cases] += effect
    sheet = {"sample_id": values.columns, "subject_id": values.columns if subjects is None else subjects}
    create_table(db, "samples", pd.DataFrame(sheet | {"germline": ["BRCA1"] * cases + ["sporadic"] * controls}))
    create_matrix(db, values)
    return values


def query_loocv(db, options=""):
    return db.sql(f"FROM svm_loocv{COMPARISON}{options})").df().set_index("sample_id")


def compute_balanced_accuracy(calls):
    return (calls.predicted[calls.is_case].mean() + 1 - calls.predicted[~calls.is_case].mean()) / 2


def test_solver_closes_the_duality_gap_on_degenerate_data():
    rng = np.random.default_rng(0)
    for trial in range(400):
        n, cost = rng.integers(4, 40), rng.choice([0.01, 1, 100])
        y = np.r_[1.0, -1, rng.choice([1, -1, 0], n - 2, p=[0.3, 0.6, 0.1])]
        repeated = rng.normal(size=(12, n))[:, rng.integers(0, n, n)] + 1e-5 * (trial % 4) * rng.normal(size=(12, n))
        z = rng.integers(0, 3, (12, n)) if trial % 2 else repeated
        solver = SvmSolver(12, n, cost)
        decisions = solver.fit(np.array(z, float, order="C"), np.arange(12)[None], y[None], np.array([1, 2, 5, 12]))[
            0, -1
        ]
        w, loss = solver.weights, np.maximum(0, 1 - y * decisions)[y != 0].sum()
        np.testing.assert_allclose(decisions, w @ solver.z[:, :n] + solver.intercept, atol=1e-6)
        assert abs(w @ w + cost * loss - y @ solver.beta) < 1e-6 * cost


def compute_inner_counts(values, is_case, rerank):
    fold, sizes = np.arange(len(is_case)), np.arange(10, 201, 10)
    classifier = NestedSvm(StandardisedMatrix.from_values(values), is_case, fold, sizes, 1.0)
    solver, counts = classifier.create_solver(), []
    for outer in fold:
        genes, inner_folds = None if rerank else classifier.ranking.select_top(fold == outer, 200), fold[fold != outer]
        decisions = [
            classifier.fit(solver, (fold == outer) | (fold == inner), genes)[:, inner] for inner in inner_folds
        ]
        tuning = SvmTuningResult(np.transpose(decisions), is_case[inner_folds])
        counts += zip(sizes, tuning.true_positives, tuning.true_negatives, strict=True)
    return counts


@pytest.mark.parametrize("task", TASKS)
def test_real_tumours_get_the_reference_calls(store, shared, task):
    matrix = read_reference(shared, "hedenfalk_log2" if task.startswith("h") else "vantveer_log10")
    store.ingest("expression", matrix, scale="log")
    predictions, summary = read_reference(shared, "nested_predictions"), read_reference(shared, "nested_summary")
    inner, sizes = read_reference(shared, "nested_inner_counts"), read_reference(shared, "signature_loocv")
    carrier = "BRCA2" if "brca2" in task else "BRCA1"
    sheet = predictions.query("task == @task and ranking == 'fixed'")
    store.ingest("samples", sheet[["sample_id"]].assign(germline=np.where(sheet.group == carrier, "BRCA1", "sporadic")))
    for ranking, method in METHODS.items():
        row_filter = f"task == '{task}' and ranking == '{ranking}'"
        expected = predictions.query(row_filter).set_index("sample_id")
        actual = query_loocv(store, f", method := '{method}'").loc[expected.index]
        assert (actual.n_genes == expected.n_genes).all()
        assert (actual.predicted == (expected.predicted == carrier)).all()
        actual_scores = actual[["decision", "platt_probability", "probability", "inner_balanced_accuracy"]]
        expected_scores = expected[["decision", "probability", "adjusted_probability", "inner_balanced_accuracy"]]
        np.testing.assert_allclose(actual_scores, expected_scores, atol=1e-4, rtol=0)
        assert compute_balanced_accuracy(actual) == pytest.approx(summary.query(row_filter).balanced_accuracy.item())
        # An outer fold's inner counts are the scores of a signature on the other samples.
        sample, counts = next(iter(inner.query(row_filter).groupby("sample_id")))
        others = f"WITH others AS (FROM samples WHERE sample_id <> '{sample}')"
        size_scores = store.sql(
            f"{others} FROM signature_sizes{COMPARISON}, method := '{method}', sheet := 'others')"
        ).df()
        np.testing.assert_array_equal(size_scores[COUNT_COLUMNS], counts[COUNT_COLUMNS])
        all_counts = compute_inner_counts(
            matrix[expected.index].to_numpy(), actual.is_case.to_numpy(), method == "rerank"
        )
        np.testing.assert_array_equal(
            all_counts, inner.query(row_filter).set_index("sample_id").loc[expected.index, COUNT_COLUMNS]
        )
    actual = store.sql(f"FROM signature_sizes{COMPARISON}, method := 'paper')").df()
    expected = sizes.query("task == @task")
    assert list(actual.last_gene) == list(expected.gene_at_this_rank)
    np.testing.assert_allclose(actual.selection_score, expected.balanced_accuracy_by_sign, atol=1e-7)


@pytest.mark.reference
def test_missing_values_match_naive_implementation(db):
    values = simulate_cohort(db, 1, effect=0.7)
    values = values.mask(np.random.default_rng(1).random(values.shape) < 0.03)
    create_matrix(db, values)
    actual, x, y = query_loocv(db, ", max_genes := 40"), values.to_numpy().T, np.arange(24) < 10
    for held_out in (0, 9, 23):
        train = np.arange(24) != held_out
        t = ttest_ind(x[train & y], x[train & ~y], equal_var=False, nan_policy="omit").statistic
        top = x[:, np.argsort(-abs(t))[: actual.n_genes.iloc[held_out]]]
        z = np.nan_to_num((top - np.nanmean(top[train], axis=0)) / np.nanstd(top[train], axis=0, ddof=1))
        expected = SVC(kernel="linear", tol=1e-8).fit(z[train], y[train]).decision_function(z)[held_out]
        assert actual.decision.iloc[held_out] == pytest.approx(expected, abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["rerank", "paper"])
def test_noise_scores_a_half(db, method):
    scores = []
    for seed in range(30):
        simulate_cohort(db, seed, 20, 10, 500)
        scores.append(compute_balanced_accuracy(query_loocv(db, f", method := '{method}', max_genes := 50")))
    assert np.mean(scores) == pytest.approx(0.5, abs=0.07)


@pytest.mark.parametrize("options", ["", ", method := 'paper'", ", folds := 5"])
def test_a_planted_signature_is_found(db, options):
    simulate_cohort(db, 2, effect=2)
    assert compute_balanced_accuracy(query_loocv(db, options)) >= 0.95


@pytest.mark.slow
def test_replicates_of_a_subject_are_held_out_together(db):
    scores = []
    for seed in range(30):
        values = simulate_cohort(db, seed, 16, 16, subjects=np.repeat(np.arange(16), 2))
        values.iloc[:, 1::2] = values.iloc[:, ::2].to_numpy() + 0.1 * values.iloc[:, 1::2].to_numpy()
        create_matrix(db, values)
        scores.append(compute_balanced_accuracy(query_loocv(db, ", max_genes := 50")))
    # One cohort's score has a standard deviation of 0.22, so the tolerance is 3 standard errors.
    assert np.mean(scores) == pytest.approx(0.5, abs=0.12)
    db.execute("UPDATE samples SET subject_id = NULL")
    assert compute_balanced_accuracy(query_loocv(db, ", max_genes := 50")) > 0.9


def test_result_is_independent_of_row_order_and_unusable_genes(db):
    values = simulate_cohort(db, 3, effect=0.5)
    before = query_loocv(db)
    values.loc["flat"], values.loc["rare"] = 0.1, np.where(np.arange(24) % 2, np.nan, 9.0 * (np.arange(24) < 10))
    create_matrix(db, values.sample(frac=1, random_state=0).iloc[:, ::-1])
    pd.testing.assert_frame_equal(query_loocv(db), before, check_exact=True)


def test_a_sample_with_few_genes_gets_no_call(db):
    values = simulate_cohort(db, 4, effect=1.5)
    values.iloc[30:, 5] = np.nan
    create_matrix(db, values)
    actual = query_loocv(db)
    assert actual.note["S005"] == "too few genes measured"
    assert list(actual.index[actual.predicted.isna()]) == ["S005"]


def test_small_groups_raise_and_small_strata_keep_their_rows(db):
    simulate_cohort(db, 5, cases=3)
    with pytest.raises(duckdb.Error, match="too few subjects: 3 cases and 14 controls"):
        query_loocv(db)
    simulate_cohort(db, 5, effect=2)
    db.execute("CREATE VIEW typed AS SELECT *, if(sample_id IN ('S000', 'S023'), 'Her2', 'Basal') AS kind FROM samples")
    actual = query_loocv(db, ", sheet := 'typed', within := 'kind'")
    assert actual.groupby("stratum").probability.count().to_dict() == {"Basal": 22, "Her2": 0}
    assert actual.note["S000"].startswith("too few subjects")
    tested = db.sql(
        f"FROM svm_permutation_test{COMPARISON}, sheet := 'typed', within := 'kind', permutations := 3)"
    ).df()
    assert list(tested.p_value.isna()) == [False, True]
    db.execute("CREATE VIEW partly AS SELECT * REPLACE (nullif(kind, 'Her2') AS kind) FROM typed")
    stratum_notes = query_loocv(db, ", sheet := 'partly', within := 'kind'").note.dropna()
    assert stratum_notes.to_dict() == {"S000": "no kind given", "S023": "no kind given"}


@pytest.mark.slow
def test_permutations_find_a_signal_and_stop_early_on_noise(db):
    test = f"FROM svm_permutation_test{COMPARISON}, max_genes := 20, folds := 4, permutations := 59, stop_after := 5)"
    simulate_cohort(db, 6, effect=1.5)
    actual, calls = db.sql(test).df().iloc[0], query_loocv(db, ", max_genes := 20, folds := 4")
    assert (actual.p_value, actual.n_permutations) == (1 / 60, 59)
    assert actual.balanced_accuracy == pytest.approx(compute_balanced_accuracy(calls))
    assert actual.p_fisher == pytest.approx(fisher_exact(pd.crosstab(calls.predicted, calls.is_case)).pvalue)
    null = []
    for seed in range(30):
        simulate_cohort(db, 100 + seed, genes=100)
        null.append(db.sql(test).df())
    null = pd.concat(null)
    assert (null.p_value <= 0.05).sum() <= 4
    assert 0.35 < null.p_value.mean() < 0.75
    assert null.n_permutations.median() < 20


def simulate_confounded_cohort(db, seed):
    """Expression depends only on subtype, and most carriers are basal."""
    values = simulate_cohort(db, seed, 20, 28)
    basal = np.r_[np.arange(20) < 16, np.arange(28) < 5]
    values.iloc[:60, basal] += 3
    values.loc["ESR1"] = values.iloc[-1] * 0.3 - 4 * basal
    create_matrix(db, values)
    create_table(
        db, "samples", db.sql("FROM samples").df().assign(subtype=np.where(basal, "Basal", "LumB"), age=40 + basal * 20)
    )


@pytest.mark.slow
def test_confounded_classifier_scores_a_half_within_subtypes(db):
    query = "SELECT avg(balanced_accuracy) FROM brcaness_accuracy WHERE scope = 'general' AND subtype <> 'all'"
    scores = []
    for seed in range(10):
        simulate_confounded_cohort(db, seed)
        scores.append(db.sql(query).fetchall()[0][0])
    # One cohort's score has a standard deviation of 0.065, so the tolerance is 3 standard errors.
    assert np.mean(scores) == pytest.approx(0.5, abs=0.06)


def test_views_detect_confounding_by_subtype(db):
    simulate_confounded_cohort(db, 7)
    scored = db.sql("FROM brcaness_accuracy").df().set_index(["scope", "subtype"]).balanced_accuracy
    within = scored["general"][["Basal", "LumB"]]
    assert within.max() < 0.55 and scored["general", "all"] > within.mean() + 0.15
    assert len(scored) == 5
    enriched = db.sql("FROM subtype_by_germline WHERE subtype = 'Basal'").df().iloc[0]
    assert (enriched.n_carriers, enriched.n_sporadic) == (16, 5)
    assert enriched.p_value == pytest.approx(fisher_exact([[16, 4], [5, 23]]).pvalue)
    baseline = db.sql("FROM brcaness_baseline WHERE subtype = 'all'").df().set_index("rule").balanced_accuracy
    assert baseline[["ER negative", "age at most 50"]].tolist() == pytest.approx([0.8107, 0.1893], abs=1e-4)
    assert np.isnan(baseline["HER2 negative"])


def test_brcaness_needs_only_germline(db):
    simulate_cohort(db, 8, effect=2)
    assert db.sql("SELECT DISTINCT carrier, scope, predicted = is_case FROM brcaness").fetchall() == [
        ("BRCA1", "general", True)
    ]


def test_brcaness_excludes_tumours_of_unknown_status(db):
    simulate_cohort(db, 8, effect=2)
    db.execute("UPDATE samples SET germline = 'not tested' WHERE sample_id > 'S018'")
    assert db.sql("SELECT carrier, count(*) FROM brcaness GROUP BY carrier").fetchall() == [("BRCA1", 19)]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("ALTER TABLE samples DROP germline", "Add a germline column"),
        ("UPDATE samples SET germline = 'wild type' WHERE germline = 'sporadic'", "values are: BRCA1, wild type"),
    ],
)
def test_brcaness_reports_missing_germline_values(db, change, message):
    simulate_cohort(db, 8)
    db.execute(change)
    with pytest.raises(duckdb.Error, match=message):
        db.sql("FROM brcaness").fetchall()


def test_baseline_excludes_non_numeric_age(db):
    simulate_cohort(db, 8)
    db.execute("CREATE OR REPLACE TABLE samples AS SELECT *, if(sample_id = 'S000', '>89', '40') AS age FROM samples")
    assert db.sql("SELECT n_carriers FROM brcaness_baseline WHERE rule = 'age at most 50'").fetchall() == [(9,)]


@pytest.mark.parametrize(("kind", "levels"), [("DOUBLE", "'1.0', '0.0'"), ("BOOLEAN", "1, 0"), ("INT", "true, false")])
def test_a_numeric_or_boolean_level_may_be_spelled_either_way(db, kind, levels):
    simulate_cohort(db, 8)
    db.execute(f"CREATE VIEW coded AS SELECT sample_id, (germline = 'BRCA1')::{kind} AS carrier FROM samples")
    assert db.sql(f"SELECT sum(is_case) FROM svm_loocv('carrier', {levels}, sheet := 'coded')").fetchall() == [(10,)]
    with pytest.raises(duckdb.Error, match="are one value of carrier"):
        db.sql("FROM svm_loocv('carrier', '1', '1.00', sheet := 'coded')").fetchall()


@pytest.mark.parametrize("n_cases", [4, 9])
def test_pruned_ranking_matches_full_ranking(n_cases):
    rng = np.random.default_rng(n_cases)
    values = rng.standard_t(3, (3000, 24)).round(1)
    values[::3][rng.random((1000, 24)) < 0.1] = np.nan
    values[1:300:3] = rng.random((100, 24)) < 0.5
    values[2:60:3] = values[2] + 3 * (np.arange(24) < n_cases)
    ranking = WelchRanking(StandardisedMatrix.from_values(values).by_sample, np.arange(24) < n_cases)
    folds = np.array([*np.eye(24, dtype=bool), np.arange(24) > 21])
    for held_out in folds:
        np.testing.assert_array_equal(
            ranking.select_top_batch(held_out, folds, 50), [ranking.select_top(held_out | other, 50) for other in folds]
        )
