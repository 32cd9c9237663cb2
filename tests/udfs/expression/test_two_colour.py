import duckdb
import numpy as np
import pandas as pd
import pytest
from support.expression import create_table, read_reference

COLUMN_NAMES = {"array": "sample_id", "R": "red", "G": "green", "Rb": "red_background", "Gb": "green_background"}


@pytest.fixture
def swirl(db, shared):
    raw = read_reference(shared, "swirl_raw").rename(columns=COLUMN_NAMES)
    create_table(db, "spots", raw)
    return raw, read_reference(shared, "swirl_expected")


def query_normalised(db, options=""):
    return db.sql(f"FROM normalise_two_colour('spots'{options})").df()


def simulate_spots(seed, effect):
    """Three arrays with a curved dye bias, on which every twentieth spot changes by `effect`."""
    rng, spot = np.random.default_rng(seed), np.tile(np.arange(2000), 3)
    level, change = np.log2(rng.exponential(3000, 2000))[spot], effect * (spot % 20 == 0) * np.where(spot % 40, 1, -1)
    red = level + change / 2 + 0.03 * (level - 10) ** 2 + rng.normal(0, 0.05, len(spot))
    channels = {"red": 2**red, "green": 2 ** (level - change / 2)}
    spots = pd.DataFrame({name: x + rng.normal(100, 5, len(spot)) for name, x in channels.items()})
    names = {"sample_id": np.repeat(["a", "b", "c"], 2000), "spot": spot}
    return spots.assign(**names, red_background=100.0, green_background=100.0), change


def test_full_pipeline_matches_limma(db, swirl):
    actual, expected = query_normalised(db), swirl[1]
    np.testing.assert_allclose(actual[["m", "a"]], expected[["M_quantile", "A_quantile"]], atol=1e-5, rtol=0)
    actual_corrected = actual[["red_corrected", "green_corrected"]]
    expected_corrected = expected[["R_normexp", "G_normexp"]]
    np.testing.assert_allclose(actual_corrected, expected_corrected, atol=1e-3, rtol=0)
    np.testing.assert_allclose(
        query_normalised(db, ", between_arrays := 'none'").m, expected.M_loess, atol=1e-5, rtol=0
    )


def test_normexp_parameters_match_limma(db, swirl, shared):
    actual = db.sql("SELECT mu, ln(sigma), ln(alpha) FROM normexp_parameters()").df()
    expected = read_reference(shared, "swirl_normexp_parameters")[["mu", "log_sigma", "log_alpha"]]
    np.testing.assert_allclose(actual, expected, atol=1e-6, rtol=0)


@pytest.mark.parametrize("effect", [0, 2])
def test_normalisation_removes_dye_bias_and_preserves_effects(db, effect):
    spots, change = simulate_spots(0, effect)
    create_table(db, "spots", spots)
    assert np.quantile(abs(query_normalised(db).m - change), 0.9) < 0.2
    assert np.median(abs(query_normalised(db).m - change)[::20]) < 0.15


def test_result_is_independent_of_row_order_with_missing_spots(db):
    spots, _ = simulate_spots(1, 2)
    spots.loc[5, "red"] = np.nan
    create_table(db, "spots", spots.drop(range(2500, 2600)))
    before = query_normalised(db)
    assert list(before.index[before.m.isna()]) == [5]
    create_table(db, "spots", spots.drop(range(2500, 2600)).sample(frac=1, random_state=0))
    pd.testing.assert_frame_equal(query_normalised(db), before, check_exact=True)


def test_genes_take_the_median_of_their_brightest_probe(db):
    spots, _ = simulate_spots(2, 2)
    gene = (spots.spot // 6).astype(str).where(spots.spot >= 12)
    spots = spots.assign(probe_id=(spots.spot // 3).astype(str), gene=gene, is_control=spots.spot >= 1800)
    create_table(db, "spots", spots)
    non_control = spots.join(query_normalised(db)[["m", "a"]]).query("not is_control").eval("log_red = a + m / 2")
    probes = non_control.groupby(["gene", "probe_id", "sample_id"])[["m", "log_red"]].median()
    brightest = probes.log_red.groupby(["gene", "probe_id"]).mean().groupby("gene").idxmax()
    expected = probes.m[probes.index.droplevel("sample_id").isin(brightest)]
    db.execute("CREATE TABLE saved AS FROM normalise_two_colour()")
    for options in ("", "normalised := 'saved'"):
        actual = db.sql(f"FROM two_colour_expression({options})").df().set_index(["gene", "probe_id", "sample_id"])
        pd.testing.assert_series_equal(actual.value.sort_index(), expected, check_names=False)
    db.execute("ALTER TABLE spots DROP is_control")
    assert db.sql("SELECT count(DISTINCT gene) FROM two_colour_expression()").fetchall() == [(332,)]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("SELECT * EXCLUDE red_background FROM spots", "no column red_background"),
        ("FROM spots UNION ALL FROM spots", "spot 0 of a twice"),
        ("FROM spots WHERE false", "must be non-empty"),
        ("SELECT * REPLACE (if(sample_id = 'b', 0, red) AS red) FROM spots", "Array b has under 10 spots"),
    ],
)
def test_invalid_spots_raise(db, change, message):
    create_table(db, "spots", simulate_spots(3, 0)[0])
    with pytest.raises(duckdb.Error, match=message):
        db.sql(f"WITH bad AS ({change}) FROM normalise_two_colour('bad')").fetchall()
