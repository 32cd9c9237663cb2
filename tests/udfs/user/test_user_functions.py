"""Each kind of user's function, through SQL."""

from typing import Literal

import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from scipy import stats

import epiduck
from epiduck.common.messages import EpiduckError
from epiduck.store.errors import format_error

SAMPLES = [f"s{index:02}" for index in range(12)]
PROBES = [f"cg{index:05}" for index in range(9000)]
RNG = np.random.default_rng(0)
BETAS = pd.DataFrame(RNG.random((len(PROBES), 12)).astype("f4"), PROBES, SAMPLES).mask(RNG.random((9000, 12)) < 0.02)
SHEET = pd.DataFrame({"sample_id": SAMPLES[::-1], "age": np.arange(12.0) ** 2, "arm": ["a", "b"] * 6})


@epiduck.feature_function(columns="spread DOUBLE")
def compute_spread(values: np.ndarray, *, factor: float = 1.0) -> dict[str, np.ndarray]:
    """The range of each feature."""
    return {"spread": factor * (np.nanmax(values, axis=1) - np.nanmin(values, axis=1))}


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    with epiduck.connect(tmp_path_factory.mktemp("study"), functions=[compute_spread]) as store:
        store.ingest("methylation", BETAS.rename_axis("probe_id").reset_index())
        store.ingest("samples", SHEET)
        store.ingest("expression", {"gene": ["A", "B"], "s00": [1.5, 2.0], "s01": [4.0, 2.5]}, scale="log")
        yield store


def query_series(store, query, *functions):
    store.load_functions(*functions)
    frame = store.sql(query).df()
    return frame.set_index(frame.columns[0]).iloc[:, 0].sort_index()


def get_error(store, query, *functions):
    store.load_functions(*functions)
    with pytest.raises(duckdb.Error) as raised:
        store.sql(query).fetchall()
    return format_error(raised.value)


def test_a_feature_function_runs_on_any_assay_sheet_and_features(study):
    expected = BETAS.max(axis=1) - BETAS.min(axis=1)
    assert np.allclose(query_series(study, "FROM compute_spread()"), expected)
    assert study.sql("FROM compute_spread(source := 'expression', factor := 2) ORDER BY gene").fetchall() == [
        ("A", 5.0),
        ("B", 1.0),
    ]
    query = """WITH arm AS (FROM samples WHERE arm = 'a'), kept AS (SELECT 'cg00007' AS probe_id)
        FROM compute_spread(sheet := 'arm', features := 'kept')"""
    values = BETAS.loc["cg00007", SHEET.sample_id[SHEET.arm == "a"]]
    assert study.sql(query).fetchall() == [("cg00007", pytest.approx(values.max() - values.min()))]


def test_samples_and_features_are_aligned_with_the_block(study):
    @epiduck.feature_function(columns="r DOUBLE, name VARCHAR")
    def correlate_age(m_value, samples, features):
        return {"r": stats.pearsonr(m_value, samples["age"].to_numpy(), axis=1).statistic, "name": features.probe_id}

    actual = query_series(study, "FROM correlate_age() WHERE name = probe_id", correlate_age)
    m_values = np.log2(BETAS.astype(float) / (1 - BETAS.astype(float))).dropna()
    expected = m_values.corrwith(SHEET.set_index("sample_id").age, axis=1)
    assert len(actual) == len(PROBES) and np.allclose(actual.dropna(), expected, atol=1e-5)


def test_a_value_that_failed_detection_is_missing(store):
    rows = {"probe_id": ["cg1"] * 3, "sample_id": list("abc"), "beta": [0.25, 0.5, 1], "detection_p": [0, 0, 0.2]}
    store.ingest("methylation", rows)
    assert query_series(store, "FROM compute_spread()", compute_spread).tolist() == [0.25]


def test_a_sample_function_gets_one_sample_and_the_keys(study):
    @epiduck.sample_function(columns="total DOUBLE, age BIGINT")
    def sum_probes(values, features, samples, prefix: str):
        return {"total": np.nansum(values[features.probe_id.str.startswith(prefix)]), "age": samples.age.item()}

    study.load_functions(sum_probes)
    actual = study.sql("FROM sum_probes('cg0001') ORDER BY sample_id").df()
    assert np.allclose(actual.total, BETAS[10:20].sum()) and actual.age.tolist() == SHEET.age[::-1].tolist()


def test_scalar_functions_take_columns_of_any_type(study):
    @epiduck.scalar_function(returns="BOOLEAN")
    def is_high(beta):
        return pc.greater(beta, 0.8)

    @epiduck.scalar_function(returns="STRUCT(label VARCHAR, root DOUBLE)")
    def describe_row(name, number: np.ndarray, case: Literal["upper", "lower"] = "upper"):
        return {"label": pc.utf8_upper(name) if case == "upper" else name, "root": np.sqrt(number)}

    study.load_functions(is_high, describe_row)
    assert study.sql("SELECT count(*) FROM methylation WHERE is_high(beta)").fetchall() == [
        ((BETAS > 0.8).sum().sum(),)
    ]
    assert study.sql("SELECT is_high(0.9), is_high(NULL::DOUBLE), describe_row('x', 2.25)").fetchall() == [
        (True, None, {"label": "X", "root": 1.5})
    ]
    assert "Choose from: upper, lower" in get_error(study, """SELECT describe_row('x', 1, "case" := 'title')""")


def test_an_aggregate_skips_nulls_and_keeps_its_columns_aligned(study):
    @epiduck.aggregate_function(returns="DOUBLE")
    def weigh_mean(values, weights):
        return np.average(values, weights=weights)

    study.load_functions(weigh_mean)
    query = """SELECT weigh_mean(x, w), sum(x * w) / sum(w) FILTER (x NOTNULL) FROM (
        SELECT range % 3000 AS g, if(g = 5 OR range % 7 = 0, NULL, range / 3) AS x, 1 + range % 11 AS w
        FROM range(20000)
    ) GROUP BY g"""
    actual, expected = zip(*study.sql(query).fetchall(), strict=True)
    assert actual.count(None) == 1 and actual == pytest.approx(expected)


def test_a_table_function_gets_relations_as_tables(study):
    @epiduck.table_function(columns="arm VARCHAR, n BIGINT")
    def count_arms(people: pa.Table, others: pd.DataFrame = "samples", min_age: int = 0):
        assert isinstance(people, pa.Table) and len(others) == 12
        return people.to_pandas().query("age >= @min_age").groupby("arm").size().rename("n").reset_index()

    assert query_series(study, "FROM count_arms('samples', min_age := 1)", count_arms).to_dict() == {"a": 5, "b": 6}


def test_a_table_function_needs_no_parameter(study):
    @epiduck.table_function(columns="n BIGINT")
    def list_numbers():
        return {"n": [1, 2]}

    study.load_functions(list_numbers)
    assert study.sql("FROM list_numbers()").fetchall() == [(1,), (2,)]


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (lambda values: {"x": values[:3, 0]}, "length 3 for x, but the expected length is"),
        (lambda values: {"x": values.mean()}, "a single float64 for x"),
        (lambda values: {"y": values[:, 0]}, "returned the columns y, but declares x"),
        (lambda values: {"x": ["1"] * len(values)}, "wrong type for x"),
        (lambda values: {"x": values[:, 0]}, "wrong type for x"),
        (lambda values: {"x": values}, "wrong type for x"),
        (lambda values: None, "a single NoneType for x"),
    ],
)
def test_a_wrong_result_is_named(study, result, message):
    @epiduck.feature_function(columns="x BIGINT")
    def return_result(values):
        return result(values)

    assert message in get_error(study, "FROM return_result()", return_result)


def test_an_exception_shows_its_traceback_and_block_and_saves_nothing(study):
    @epiduck.feature_function(columns="x DOUBLE")
    def fail_late(values, features):
        if "cg08999" in set(features.probe_id):
            raise ValueError("no such weight")
        return values[:, 0]

    commit = study.manifest.commit
    message = get_error(study, "CREATE TABLE t AS FROM fail_late()", fail_late)
    assert 'raise ValueError("no such weight")' in message and "cg08999" in message and "adapters" not in message
    assert study.manifest.commit == commit


@pytest.mark.parametrize("name", ["ievora", "field_defects", "median", "read_csv"])
def test_a_built_in_name_is_refused(study, name):
    def shadow(x):
        return x

    shadow.__name__ = name
    with pytest.raises(EpiduckError, match=f"{name} is the name of a built-in"):
        study.load_functions(epiduck.scalar_function(returns="DOUBLE")(shadow))


def test_a_declaration_error_names_its_cause():
    def score(values, weights: dict):
        return values

    with pytest.raises(EpiduckError, match="weights: dict has no SQL type"):
        epiduck.feature_function(columns="x DOUBLE")(score)
    with pytest.raises(EpiduckError, match="invalid type"):
        epiduck.feature_function(columns="x DUBBLE")(score)


def test_a_stored_result_follows_the_values_that_a_notebook_function_reads(store):
    weights = {"scale": 2}

    @epiduck.scalar_function(returns="BIGINT")
    def scale_number(x):
        return pc.multiply(x, weights["scale"])

    store.load_functions(scale_number)
    store.sql("CREATE VIEW v AS SELECT scale_number(3)")
    assert store.materialize("v") == ["v"] and store.materialize("v") == []
    weights["scale"] = 5
    assert store.sql("FROM v").fetchall() == [(15,)] and store.materialize() == ["v"]


def test_read_matrix_selects_features_and_samples(study):
    frame = study.read_matrix("methylation")
    assert (frame.index.name, list(frame.columns)) == ("probe_id", SAMPLES)
    assert np.array_equal(frame.sort_index(), BETAS, equal_nan=True)
    subset = study.read_matrix("methylation", features=PROBES[:2], sheet=SHEET[:3].set_index("sample_id"))
    assert np.array_equal(subset.sort_index(), BETAS.iloc[:2, -3:], equal_nan=True)
    assert study.read_matrix("expression").loc["A"].tolist() == [1.5, 4.0]


def test_data_frames_stand_for_relations(study):
    source = study.read_matrix("methylation", features=PROBES[:50])
    frames = {"source": source, "sheet": SHEET[:6], "features": pa.table({"probe_id": PROBES[:5]})}
    relation = study.sql("FROM compute_spread(source := $source, sheet := $sheet, features := $features)", frames)
    expected = BETAS.iloc[:5, 6:]
    assert np.allclose(relation.order("probe_id").df().spread, expected.max(axis=1) - expected.min(axis=1))
    assert not study.synchronizer.list_temporary_relations()


def test_a_store_and_a_figure_display_in_a_notebook(study):
    study.sql('CREATE VIEW "<b>" AS SELECT 1')
    page = study._repr_html_()
    assert "methylation" in page and "&lt;b&gt;" in page and "<b>" not in page
    assert study.plot("histogram", "SELECT age FROM samples")._repr_png_().startswith(b"\x89PNG")
