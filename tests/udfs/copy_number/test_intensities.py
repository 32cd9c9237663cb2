"""Log ratios and bins from array intensities."""

import duckdb
import numpy as np
import pyarrow as pa
import pytest
from support.copy_number_data import create_sheet, create_table, make_long_columns, make_sample_ids

from epiduck.udfs.copy_number import intensity_functions


@pytest.fixture
def conumee(db, shared):
    directory = shared / "reference/copy_number"
    db.execute(f"""
        CREATE TABLE probes AS FROM '{directory}/conumee_probes.tsv.gz';
        CREATE TABLE expected_bins AS FROM '{directory}/conumee_bins.tsv';
        CREATE TABLE gaps AS SELECT chrom, start AS start_pos, "end" AS end_pos FROM '{directory}/hg19_gaps.tsv';
        CREATE TABLE intensities AS SELECT probe_id, sample_id, total / 4 AS methylated, total * 0.75 AS unmethylated
        FROM (UNPIVOT probes ON COLUMNS('normal|query') INTO NAME sample_id VALUE total);
        CREATE TABLE samples AS SELECT DISTINCT sample_id, if(sample_id = 'query', 'tumour', 'normal') AS tissue
        FROM intensities""")
    return db


def create_arrays(db, totals, chrom=None):
    ids = [f"cg{index:05}" for index in range(len(totals))]
    chrom = ["chr1"] * len(ids) if chrom is None else chrom
    create_table(db, "probes", {"probe_id": ids, "chrom": chrom, "pos": np.arange(len(ids)) * 5000 + 1})
    halves = make_long_columns({"probe_id": ids}, totals / 2, "methylated")
    create_table(db, "intensities", halves | {"unmethylated": halves["methylated"]})


def simulate_intensities(probes, samples, seed=0):
    rng = np.random.default_rng(seed)
    return np.exp2(
        13 + rng.normal(0, 0.5, (probes, 1)) + rng.normal(0, 0.2, samples) + rng.normal(0, 0.1, (probes, samples))
    )


def query_ratios(db, sample, arguments=""):
    query = f"SELECT log2_ratio FROM probe_log_ratios({arguments}) WHERE sample_id = '{sample}' ORDER BY probe_id"
    return db.sql(query).fetchnumpy()["log2_ratio"]


def test_ratios_match_conumee(conumee):
    expected = conumee.sql("SELECT log2_ratio FROM probes ORDER BY probe_id").fetchnumpy()["log2_ratio"]
    assert query_ratios(conumee, "query") == pytest.approx(expected, abs=1e-5)


def test_bins_and_shift_match_conumee(conumee):
    actual = conumee.sql("""
        SELECT chrom, start_pos, end_pos, n_probes, pos, log2_ratio + shift, shift
        FROM copy_number_bins(gaps := 'gaps') WHERE sample_id = 'query' ORDER BY chrom, start_pos""").fetchall()
    expected = conumee.sql("FROM expected_bins ORDER BY chrom, start").fetchall()
    assert [row[:5] for row in actual] == [row[:5] for row in expected]
    assert [row[5] for row in actual] == pytest.approx([row[5] for row in expected], abs=1e-5)
    assert actual[0][6] == pytest.approx(-0.005955, abs=1e-4)


def test_a_normal_is_left_out_of_its_own_reference_and_missing_probes_out_of_the_fit(db):
    totals = simulate_intensities(400, 5)
    totals[::7, 4] = np.nan
    totals[1, 4] = 0
    create_arrays(db, totals)
    create_sheet(db, ["normal"] * 4 + ["tumour"])
    for query, normals in ((0, [1, 2, 3]), (4, [0, 1, 2, 3])):
        present = totals[totals[:, query] > 0]
        design = np.column_stack([np.ones(len(present)), present[:, normals]])
        fitted = design @ np.linalg.lstsq(design, present[:, query])[0]
        assert query_ratios(db, f"s00{query}") == pytest.approx(np.log2(present[:, query] / fitted), abs=1e-8)
        by_mean = np.log2(present[:, query] / present[:, normals].mean(axis=1))
        assert query_ratios(db, f"s00{query}", "method := 'paper'") == pytest.approx(by_mean)


def test_missing_values_in_the_normals_cause_no_false_change(db):
    totals = simulate_intensities(1000, 7)
    totals[:, 0] *= 3
    totals[100:300, 0] = np.nan
    totals[500:540, :3] = np.nan
    totals[4:, 5] = np.nan
    create_arrays(db, totals)
    create_sheet(db, ["normal"] * 6 + ["tumour"])
    actual = query_ratios(db, "s006")
    assert len(actual) == 960
    assert abs(actual[100:300].mean()) < 0.03
    assert db.sql("SELECT count(*) FROM copy_number_bins() WHERE sample_id = 's005'").fetchall() == [(0,)]


def test_bins_avoid_excluded_regions_and_follow_their_limits(db):
    create_arrays(db, simulate_intensities(200, 3))
    create_sheet(db, ["normal"] * 3)
    create_table(db, "variable", {"chrom": ["chr1"], "start_pos": [220_001], "end_pos": [900_000]})
    query = "SELECT DISTINCT start_pos, end_pos, n_probes FROM copy_number_bins({}) ORDER BY start_pos"
    assert db.sql(query.format("exclude := 'variable'")).fetchall() == [
        (1, 100_000, 20),
        (100_001, 220_000, 24),
        (900_001, 995_001, 20),
    ]
    assert len(db.sql(query.format("exclude := 'variable', max_bin_bp := 100000")).fetchall()) == 2
    with pytest.raises(duckdb.Error, match="No bin has 500 probes"):
        db.sql(query.format("min_probes := 500")).fetchall()


@pytest.mark.parametrize("column", ["sex", "Gender"])
def test_mixed_sexes_give_no_false_call_and_a_true_loss_of_x_is_found(db, column):
    sexes = ["F", "female", "F", "F", "M", "Male", "M", "F", "M", "F", None]
    chrom = np.repeat(["chr1", "chrX", "chrY"], [2000, 600, 200])
    male = np.array([sex in ("M", "Male", None) for sex in sexes])
    totals = simulate_intensities(len(chrom), len(sexes))
    totals[np.ix_(chrom == "chrX", male)] *= 0.6
    totals[np.ix_(chrom == "chrY", ~male)] *= 0.05
    totals[chrom == "chrX", 9] *= 0.6
    create_arrays(db, totals, chrom)
    create_sheet(db, ["normal"] * 7 + ["adjacent"] * 4, **{column: sexes})
    assert db.sql("SELECT DISTINCT chrom FROM copy_number_bins()").fetchall() == [("chr1",)]
    db.execute("""
        CREATE TABLE bins AS FROM copy_number_bins(sex_chromosomes := true);
        CREATE TABLE segments AS FROM segment_cbs(source := 'bins')""")
    covered = dict(db.sql("SELECT sample_id, list_sort(list(DISTINCT chrom)) FROM bins GROUP BY sample_id").fetchall())
    assert [covered[name] for name in ("s007", "s008", "s010")] == [
        ["chr1", "chrX"],
        ["chr1", "chrX", "chrY"],
        ["chr1"],
    ]
    changed = db.sql(
        "SELECT sample_id, chrom, state FROM segment_states(sex_chromosomes := true) WHERE state_code <> 0"
    )
    assert changed.fetchall() == [("s009", "chrX", "loss")]


def test_a_sample_gets_the_same_bins_whatever_else_is_present(db):
    totals = simulate_intensities(900, 20)
    totals[300:600, 15] *= 1.5
    create_arrays(db, totals)
    create_sheet(db, ["normal"] * 5 + ["tumour"] * 15)
    query = "SELECT log2_ratio FROM copy_number_bins() WHERE sample_id = 's015' ORDER BY pos"
    together = db.sql(query).fetchnumpy()["log2_ratio"]
    db.execute("CREATE OR REPLACE TABLE intensities AS FROM intensities WHERE sample_id < 's005' OR sample_id = 's015'")
    assert db.sql(query).fetchnumpy()["log2_ratio"] == pytest.approx(together, abs=1e-10)
    assert np.median(together[:14]) == pytest.approx(0, abs=0.05)
    assert np.median(together[16:29]) == pytest.approx(np.log2(1.5), abs=0.1)


def test_missing_inputs_are_named(db):
    create_arrays(db, simulate_intensities(50, 2))
    create_sheet(db, ["tumour", "tumour"])
    with pytest.raises(duckdb.Error, match="No sample has tissue = 'normal'"):
        db.sql("FROM copy_number_bins()").fetchall()
    db.execute("DELETE FROM probes")
    with pytest.raises(duckdb.Error, match="Ingest the array's manifest"):
        db.sql("FROM copy_number_bins()").fetchall()


def test_epicv2_probes_match_a_manifest_without_suffixes(db):
    create_arrays(db, simulate_intensities(300, 4))
    create_sheet(db, ["normal"] * 3 + ["tumour"])
    query = "FROM copy_number_bins() ORDER BY sample_id, pos"
    plain = db.sql(query).fetchall()
    db.execute("UPDATE intensities SET probe_id = probe_id || '_TC21' WHERE probe_id > 'cg00100'")
    assert db.sql(query).fetchall() == plain


def test_full_arrays_read_in_blocks_and_batches_match_lstsq(store, monkeypatch):
    rng, totals = np.random.default_rng(1), simulate_intensities(25_000, 7).round()
    totals[:, 4:][rng.random((len(totals), 3)) < [0.001, 0.05, 0.6]] = np.nan
    ids, order = np.array([f"cg{index:05}" for index in range(len(totals))]), rng.permutation(len(totals))
    halves = make_long_columns({"probe_id": ids[order]}, totals[order] / 2, "methylated")
    store.ingest("intensities", pa.table(halves | {"unmethylated": halves["methylated"]}).drop_null())
    store.ingest("probes", {"probe_id": ids, "chrom": ["chr1"] * len(ids), "pos": np.arange(len(ids)) * 2500 + 1})
    store.ingest("samples", {"sample_id": make_sample_ids(7), "tissue": ["normal"] * 4 + ["tumour"] * 3})
    monkeypatch.setattr(intensity_functions, "_BATCH_CELLS", 3 * len(ids))
    design = np.column_stack([np.ones(len(ids)), totals[:, :4]])
    for sample in (4, 5, 6):
        present = totals[:, sample] > 0
        expected = np.log2(totals[:, sample] / (design @ np.linalg.lstsq(design[present], totals[present, sample])[0]))
        assert query_ratios(store, f"s00{sample}") == pytest.approx(expected[present], abs=1e-5)
        bins = f"SELECT log2_ratio + shift AS x FROM copy_number_bins() WHERE sample_id = 's00{sample}' ORDER BY pos"
        medians = np.ma.median(np.ma.masked_invalid(expected.reshape(-1, 20)), axis=1).compressed()
        assert store.sql(bins).fetchnumpy()["x"] == pytest.approx(medians, abs=1e-5)
