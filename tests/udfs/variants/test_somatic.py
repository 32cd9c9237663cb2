import duckdb
import numpy as np
import pyarrow as pa
import pytest
from support.variants import load_study, simulate_recurrent_noise

from epiduck.udfs.models import boosted_trees
from epiduck.udfs.models.boosted_trees import Forest, extract_nodes, train_booster
from epiduck.udfs.models.roc import compute_auc

KEYS = "sample_id, chrom, pos"


def query_auc(db, query):
    actual = db.sql(f"SELECT probability, somatic FROM {query}").to_arrow_table()
    return compute_auc(actual["probability"].to_numpy(), np.asarray(actual["somatic"], bool))


@pytest.fixture
def study(db):
    load_study(db)
    return db


@pytest.mark.parametrize("cohort", ["BRCA", "COAD", "KIRC", "PAAD", "UCEC"])
@pytest.mark.slow
def test_reaches_the_reference_aucs(db, shared, cohort):
    directory = shared / "reference/variants"
    db.execute(f"CREATE TABLE ready AS FROM '{directory}/labelled_variants.tsv.gz' WHERE cohort = '{cohort}'")
    expected = db.sql(f"""
        SELECT model, string_split(features, '+'), auc FROM '{directory}/classifier_expected.tsv'
        WHERE cohort = '{cohort}'""").fetchall()
    assert len(expected) >= 4
    for model, features, reference_auc in expected:
        algorithm, tolerance = ("logistic", 0.001) if model == "logistic" else ("boosted_trees", 0.01)
        call = f"somatic_cv(source := 'ready', features := {features}, algorithm := '{algorithm}')"
        assert query_auc(db, call) >= reference_auc - tolerance, (model, features)


@pytest.mark.parametrize("columns", ["*", "somatic, dbsnp, vaf, conservation"])
def test_noise_scores_one_half_though_sites_recur(db, columns):
    db.register("noise", simulate_recurrent_noise(1))
    db.execute(f"CREATE TABLE variants AS SELECT {columns} FROM noise; CREATE TABLE cv AS FROM somatic_cv()")
    assert db.sql("SELECT count(*) FROM cv").fetchall() == db.sql("SELECT count(*) FROM noise").fetchall()
    assert query_auc(db, "cv") == pytest.approx(0.5, abs=0.05)
    assert db.sql("FROM cv WHERE abs(probability - 0.5) > 0.47").fetchall() == []
    assert db.sql("SELECT conservation FROM cv GROUP BY ALL HAVING count(DISTINCT fold) > 1").fetchall() == []


def test_missingness_does_not_leak_the_label(db):
    db.register("noise", simulate_recurrent_noise(2))
    db.execute("CREATE TABLE variants AS SELECT * REPLACE (if(somatic AND pos % 300 > 0, NULL, vaf) AS vaf) FROM noise")
    assert query_auc(db, "somatic_cv()") == pytest.approx(0.5, abs=0.06)


@pytest.mark.parametrize("fraction", [0.3, 0.02])
def test_probabilities_are_calibrated_at_the_expected_share(db, fraction):
    db.execute("""
        CREATE MACRO drawn(n, share, salt) AS TABLE
        SELECT range AS variant_id, hash(range, salt) % 10000 < 10000 * share AS somatic,
            (hash(hash(range, salt + 1)) % 1000 + hash(hash(range, salt + 2)) % 1000) / 4000
                + if(somatic, 0, 0.3) AS vaf,
            hash(hash(range, salt + 3)) % 100 < if(somatic, 5, 90) AS dbsnp
        FROM range(n);
        CREATE TABLE balanced AS FROM drawn(30000, 0.5, 1);
        CREATE TABLE model AS FROM fit_somatic(source := 'balanced')""")
    db.execute(f"""
        CREATE TABLE fresh AS FROM drawn(100000, {fraction}, 10);
        CREATE TABLE scored AS FROM score_somatic('model', source := 'fresh', expected_share := {fraction})""")
    bins = db.sql("SELECT avg(probability), avg(somatic::INT) FROM scored GROUP BY floor(probability * 3)").fetchall()
    assert len(bins) == 3
    assert [reported for reported, _ in bins] == pytest.approx([observed for _, observed in bins], abs=0.05)
    observed = dict(db.sql("SELECT status, avg(somatic::INT) FROM scored GROUP BY status").fetchall())
    assert observed["somatic"] > 0.97 and observed["germline"] < 0.03


@pytest.mark.slow
def test_subsampling_easy_rows_preserves_accuracy(db, monkeypatch):
    rng, n = np.random.default_rng(4), 80_000
    frequency, dbsnp, vaf = rng.beta(0.5, 2, n), rng.random(n) < 0.8, rng.random(n)
    # Hotspots are common and somatic, against the trend.
    truth = 1 / (1 + np.exp(np.where((frequency > 0.7) & ~dbsnp, -1, 5 * dbsnp + 20 * frequency + 4 * vaf - 4)))
    columns = {"frequency": frequency, "dbsnp": dbsnp, "vaf": vaf, "somatic": rng.random(n) < truth}
    db.register("variants", pa.table(columns | {"variant_id": np.arange(n)}))
    query = "SELECT -avg(ln(if(somatic, probability, 1 - probability))), avg(probability) FROM somatic_cv()"
    [(loss, fraction)] = db.sql(query).fetchall()
    monkeypatch.setattr(boosted_trees, "_MIN_ROWS_TO_SUBSAMPLE", n)
    [(full_loss, _)] = db.sql(query).fetchall()
    assert loss != full_loss and loss == pytest.approx(full_loss, rel=0.01)
    assert fraction == pytest.approx(columns["somatic"].mean(), rel=0.02)


def test_calls_planted_variants_of_unmatched_tumours(study):
    query = f"SELECT status, avg(truly::INT), count(*) FROM somatic_calls JOIN truth USING ({KEYS})"
    actual = {status: rest for status, *rest in study.sql(f"{query} WHERE somatic IS NULL GROUP BY ALL").fetchall()}
    assert actual["somatic"][0] > 0.97 and actual["somatic"][1] > 900 and actual["germline"][0] < 0.03
    assert study.sql("FROM somatic_calls WHERE somatic <> (status = 'somatic')").fetchall() == []


def test_a_sample_scores_the_same_alone_and_from_an_exported_model(study, tmp_path):
    study.execute(f"""
        CREATE TABLE matched AS FROM variants WHERE somatic IS NOT NULL;
        CREATE TABLE model AS FROM fit_somatic(source := 'matched');
        CREATE TABLE one AS FROM variants WHERE sample_id = 'P090-T';
        COPY (FROM model ORDER BY random()) TO '{tmp_path}/model.csv';
        CREATE TABLE reread AS FROM read_csv('{tmp_path}/model.csv', sample_size = -1)""")
    query = "SELECT chrom, pos, frequency, probability FROM score_somatic({}) WHERE sample_id = 'P090-T' ORDER BY ALL"
    in_batch = study.sql(query.format("'model'")).fetchall()
    assert len(in_batch) > 50
    assert study.sql(query.format("'reread', source := 'one'")).fetchall() == in_batch


def test_frequencies_can_come_from_the_scored_cohort(study):
    study.execute("""
        CREATE TABLE model AS FROM fit_somatic();
        CREATE TABLE elsewhere AS
        SELECT * REPLACE (pos + 5000 AS pos) FROM variants JOIN (SELECT sample_id, chrom, pos, dbsnp FROM planted)
        USING (sample_id, chrom, pos) WHERE somatic IS NOT NULL""")
    by_model, by_source = (
        f"score_somatic('model', source := 'elsewhere', frequencies := '{x}')" for x in ("model", "source")
    )
    assert query_auc(study, by_source) > max(query_auc(study, by_model), 0.98)
    assert study.sql(f"SELECT count(*) > 1000 FROM {by_model} WHERE note LIKE 'common here%'").fetchall() == [(True,)]


def test_results_do_not_depend_on_row_order_or_threads(study):
    study.execute("CREATE TABLE shuffled AS FROM variants ORDER BY hash(pos, sample_id)")
    query = f"SELECT {KEYS}, fold, probability FROM somatic_cv({{}}) ORDER BY ALL"
    first = study.sql(query.format("")).fetchall()
    study.execute("SET threads = 1")
    assert study.sql(query.format("source := 'shuffled'")).fetchall() == first
    assert study.sql(query.format("seed := 2")).fetchall() != first


def test_missing_feature_is_excluded_and_reported(study, caplog):
    study.execute("CREATE TABLE whole_model AS FROM fit_somatic(); DELETE FROM regions WHERE track = 'phyloP'")
    study.execute("CREATE TABLE model AS FROM fit_somatic()")
    assert "conservation (no labelled variant has it)" in caplog.text
    gain = {feature: rest for feature, *rest in study.sql("FROM somatic_gain('model')").fetchall()}
    assert gain.pop("conservation") == [None, "left out: no labelled variant has it"]
    assert sum(fraction for fraction, _ in gain.values()) == pytest.approx(1) and gain["frequency"][0] > 0.5
    reported = study.sql("SELECT DISTINCT note, n_present, n_features FROM score_somatic('whole_model')").fetchall()
    assert reported == [("scored without conservation", 4, 5)]
    assert query_auc(study, "score_somatic('whole_model') WHERE somatic IS NOT NULL") > 0.98
    study.execute("CREATE TABLE bare AS SELECT 0.2 AS vaf")
    bare = study.sql("SELECT probability, status, note FROM score_somatic('model', source := 'bare')").fetchall()
    assert bare == [(None, "uncertain", "not scored: too few of the features")]


def test_frequency_counts_subjects_and_samples_with_no_variant(db):
    db.execute("""
        CREATE TABLE samples AS FROM (VALUES ('a1', 'A'), ('a2', 'A'), ('b', 'B'), ('c', 'C'), ('d', 'D'), ('x', 'X'))
            t(sample_id, subject_id);
        CREATE TABLE table_samples AS SELECT 'variants' AS table_name, sample_id FROM samples WHERE sample_id < 'x';
        CREATE TABLE variants AS SELECT 'chr1' AS chrom, 5 AS pos, 'A' AS ref, *
        FROM (VALUES ('a1', 'G'), ('a2', 'G'), ('b', 'G'), ('b', 'G'), ('c', 'T'), ('c', 'AT')) t(sample_id, alt);
        CREATE VIEW some_calls AS FROM variants;
        CREATE VIEW some_samples AS FROM samples WHERE sample_id IN ('b', 'd')""")
    query = "SELECT DISTINCT alt, frequency, transversion, dbsnp FROM somatic_features({}) ORDER BY ALL"
    expected = [("AT", 0.25, None, None), ("G", 0.5, False, None), ("T", 0.25, True, None)]
    assert db.sql(query.format("")).fetchall() == expected
    assert db.sql(query.format("source := 'some_calls', sequenced := 'variants'")).fetchall() == expected
    assert db.sql(query.format("sheet := 'some_samples'")).fetchall() == [("G", 0.5, False, None)]


@pytest.mark.parametrize(
    ("change", "query", "message"),
    [
        ("UPDATE variants SET somatic = NULL", "FROM somatic_cv()", "No variant has a known"),
        ("DELETE FROM variants", "FROM somatic_calls", "No variant has a known"),
        ("UPDATE variants SET somatic = true", "FROM fit_somatic()", "and 0 germline"),
        ("ALTER TABLE variants ADD vaf DOUBLE DEFAULT 45", "FROM somatic_cv()", "Divide a percentage"),
        ("UPDATE regions SET build = 'GRCh37'", "FROM somatic_features()", "builds differ"),
        ("UPDATE regions SET track = 'conservation' WHERE track ^@ 'H'", "FROM somatic_features()", "than one track"),
        ("", "FROM somatic_cv(features := ['depth'])", "Choose from: frequency"),
        ("", "FROM score_somatic('model', expected_share := 0)", "expected_share"),
        ("", "FROM score_somatic('model', somatic_above := 97)", "must be probabilities"),
        (
            "DELETE FROM model WHERE part = 'somatic_share'",
            "FROM score_somatic('model')",
            "exactly one complete result",
        ),
        ("DELETE FROM regions; UPDATE variants SET build = 'GRCh37'", "FROM score_somatic('model')", "builds differ"),
    ],
)
def test_invalid_input_raises(study, change, query, message):
    if "model" in query:
        study.execute("CREATE TABLE model AS FROM fit_somatic(algorithm := 'logistic')")
    if change:
        study.execute(change)
    with pytest.raises(duckdb.Error, match=message):
        study.sql(query).to_arrow_table()


def test_calls_keep_known_labels_when_there_is_nothing_to_train_on(study):
    study.execute("DELETE FROM variants WHERE NOT somatic")
    actual = study.sql("SELECT DISTINCT somatic, status, probability FROM somatic_calls ORDER BY ALL").fetchall()
    assert actual == [(True, "somatic", None), (None, "uncertain", None)]


@pytest.mark.reference
def test_forest_matches_lightgbm():
    rng = np.random.default_rng(3)
    x = np.column_stack([rng.normal(size=4000), rng.integers(0, 2, 4000), rng.random(4000).round(2), np.zeros(4000)])
    booster = train_booster(
        x, rng.random(4000) < 1 / (1 + np.exp(x[:, 0] * x[:, 2] - x[:, 1])), np.arange(4000) % 5 == 0, 60
    )
    nodes = extract_nodes(booster)
    for row, node in enumerate(nodes):
        if node.feature is not None:
            x[row, node.feature] = node.value
    assert Forest.from_nodes(nodes, 4).predict(x) == pytest.approx(booster.predict(x, raw_score=True), abs=1e-12)
