"""CBS and the penalised segmenter."""

import itertools
import shutil
import subprocess
import threading
import time

import duckdb
import numpy as np
import pytest
from scipy.stats import norm
from support.copy_number_data import create_log_ratios

from epiduck.udfs.copy_number.arc_search import find_max_arc
from epiduck.udfs.copy_number.noise import estimate_marker_sd, smooth_outliers
from epiduck.udfs.copy_number.significance import compute_long_arc_p

CONUMEE = "alpha := 0.001, permutations := 50000, min_width := 5, undo_sd := 2.2"
SEGMENTERS = ["segment_cbs", "segment_penalised"]


def query_segment_ends(db, call):
    return [end for (end,) in db.sql(f"SELECT end_pos FROM {call} ORDER BY sample_id, chrom, end_pos").fetchall()]


@pytest.mark.parametrize("seed", [1, 2, 3])
@pytest.mark.parametrize(("settings", "arguments"), [("default", "alpha := 0.01"), ("conumee", CONUMEE)])
@pytest.mark.parametrize(("name", "data"), [("coriell", "coriell"), ("simulated", "simulated_bins")])
def test_segments_match_dnacopy(db, shared, name, data, settings, arguments, seed):
    directory = shared / "reference/copy_number"
    db.execute(f"CREATE TABLE log_ratios AS FROM read_csv('{directory / data}.tsv.gz', nullstr = 'NA')")
    reference = db.sql(f"FROM '{directory / name}_segments_{settings}.tsv'").fetchall()
    actual = db.sql(f"FROM segment_cbs({arguments}, seed := {seed})").fetchall()
    breakpoints = {(sample, chrom, end) for sample, chrom, _, end, *_ in actual}
    support = {(sample, chrom, end): share for sample, chrom, _, end, _, _, share in reference}
    assert {end for end, share in support.items() if share == 1} <= breakpoints <= set(support)
    means = {row[:5]: row[5] for row in actual}
    unstable = {end[:2] for end, share in support.items() if share < 1}
    for row in reference:
        if row[:2] not in unstable:
            assert means[row[:5]] == pytest.approx(row[5], abs=1e-4)


def test_noise_matches_dnacopy(db, shared):
    path = shared / "reference/copy_number/simulated_bins.tsv.gz"
    actual = [
        estimate_marker_sd(
            db.sql(f"SELECT log2_ratio FROM '{path}' WHERE sample_id = '{sample}'").fetchnumpy()["log2_ratio"]
        )
        for sample in ("S1", "S3", "S6")
    ]
    assert actual == pytest.approx([0.067041, 0.076191, 0.076296], abs=1e-6)


def test_the_pruned_search_finds_the_strongest_of_all_arcs():
    rng = np.random.default_rng(0)
    for _ in range(300):
        n, width = int(rng.integers(10, 300)), int(rng.integers(2, 6))
        x = rng.standard_t(3, n) + rng.normal() * np.sin(np.arange(n) / rng.uniform(2, 80))
        sums = np.cumsum(x - x.mean())
        i, j = np.triu_indices(n, width)
        i, j = i[j - i <= n - width], j[j - i <= n - width]
        strengths = n * (sums[j] - sums[i]) ** 2 / ((j - i) * (n - j + i))
        best = np.argmax(strengths)
        assert find_max_arc(sums, n, width, 0.0) == (pytest.approx(strengths[best]), i[best] + 1, j[best] + 1)


@pytest.mark.parametrize(("t", "n"), [(3.5, 201), (4.2, 1000), (5.5, 100_000)])
def test_the_tail_of_long_arcs_follows_its_definition(t, n):
    gap = np.geomspace(0.5, 26 / n, 401)
    middle = np.sqrt(gap[1:] * gap[:-1])
    x = t / np.sqrt(n * middle * (1 - middle))
    j = np.arange(1, 1 + min(int(60 / x.min() ** 2), 50_000))
    nu = np.array([2 / value**2 * np.exp(-2 * (norm.cdf(-value * np.sqrt(j) / 2) / j).sum()) for value in x])
    integral = (nu**2 / (middle * (1 - middle)) ** 2 * -np.diff(gap)).sum()
    assert compute_long_arc_p(t, n) == pytest.approx(t**3 * norm.pdf(t) / 2 * integral, rel=0.005)


@pytest.mark.parametrize(("markers", "degrees_of_freedom"), [(60, 100), (60, 3), (500, 100), (500, 3)])
def test_cbs_splits_noise_at_most_as_often_as_alpha(db, markers, degrees_of_freedom):
    create_log_ratios(db, np.random.default_rng(markers).standard_t(degrees_of_freedom, (markers, 800)))
    [(split,)] = db.sql(
        "SELECT count(DISTINCT sample_id) FROM segment_cbs(alpha := 0.05, permutations := 2000) WHERE start_pos > 1"
    ).fetchall()
    assert 15 <= split <= 55


@pytest.mark.parametrize("segmenter", SEGMENTERS)
def test_planted_changes_are_found_and_noise_is_not_split(db, segmenter):
    x = np.random.default_rng(1).normal(0, 0.1, 3000)
    x[200:206] += 0.9
    x[700:1000] -= 0.8
    x[1400:1700] += 0.8
    x[[3, 1500]] = np.nan, np.inf
    create_log_ratios(db, x, 1000)
    actual = db.sql(f"SELECT chrom, end_pos, n_markers, round(seg_mean, 1) FROM {segmenter}()").fetchall()
    assert actual == [
        *[("chr1", 200, 199, 0), ("chr1", 206, 6, 0.9), ("chr1", 700, 494, 0), ("chr1", 1000, 300, -0.8)],
        *[("chr2", 400, 400, 0), ("chr2", 700, 299, 0.8), ("chr2", 1000, 300, 0), ("chr3", 1000, 1000, 0)],
    ]


@pytest.mark.parametrize("segmenter", SEGMENTERS)
def test_degenerate_profiles(db, segmenter):
    for values, expected in [([0.3], [1]), ([0, 5, 0], [3]), ([0.1] * 500, [500]), ([0.1] * 30 + [0.7] * 30, [30, 60])]:
        create_log_ratios(db, values)
        assert query_segment_ends(db, f"{segmenter}()") == expected
    create_log_ratios(db, [[np.nan, 0.1], [np.nan, 0.2]])
    assert db.sql(f"SELECT sample_id, n_markers FROM {segmenter}()").fetchall() == [("s001", 2)]
    create_log_ratios(db, [np.nan, np.nan])
    assert query_segment_ends(db, f"{segmenter}()") == []


def test_markers_at_one_position_keep_their_order(db):
    x = np.random.default_rng(2).normal(0, 0.05, 80) + np.repeat([0, 1], [33, 47])
    create_log_ratios(db, x)
    db.execute("UPDATE log_ratios SET pos = (pos - 1) // 10")
    assert db.sql("SELECT start_pos, end_pos, n_markers FROM segment_cbs()").fetchall() == [(0, 3, 33), (3, 7, 47)]


def test_segments_are_independent_of_batch_and_row_order(db):
    rng = np.random.default_rng(3)
    create_log_ratios(db, rng.normal(size=(2400, 6)) + 0.5 * np.sin(np.arange(2400) / 25)[:, None], 600)
    together = db.sql("FROM segment_cbs() WHERE sample_id = 's004'").fetchall()
    alone = db.sql("""
        WITH one AS (FROM log_ratios WHERE sample_id = 's004' ORDER BY hash(pos)) FROM segment_cbs(source := 'one')
    """).fetchall()
    assert len(together) > 10
    assert alone == together


def test_a_test_too_long_for_one_round_is_resumed_and_can_be_cancelled(db):
    # Two adjacent outliers have p = 2 / (n - 1). With alpha equal to that, the test cannot stop early.
    x = np.random.default_rng(4).normal(0, 0.01, 20_001)
    x[5000:5002] = 5
    create_log_ratios(db, x)
    assert query_segment_ends(db, "segment_cbs(alpha := 0.00025, permutations := 50000)") == [5000, 5002, 20_001]
    finished = threading.Event()

    def cancel_until_done():
        while not finished.wait(0.2):
            db.interrupt()

    canceller = threading.Thread(target=cancel_until_done)
    canceller.start()
    start = time.process_time()
    try:
        with pytest.raises(duckdb.Error, match=r"Cancelled|[Ii]nterrupt"):
            db.sql("FROM segment_cbs(alpha := 0.0001, permutations := 100000000)").fetchall()
    finally:
        finished.set()
        canceller.join()
    assert time.process_time() - start < 1


def test_undo_merges_small_steps_within_a_chromosome_only(db):
    x = np.random.default_rng(5).normal(0, 0.1, 2400) + np.repeat([0, 0.12, 0.9, 0.9], [400, 400, 400, 1200])
    create_log_ratios(db, x, 1200)
    assert len(query_segment_ends(db, "segment_cbs()")) == 4
    assert query_segment_ends(db, "segment_cbs(undo_sd := 2.2)") == [800, 1200, 1200]


@pytest.mark.parametrize("width", [1, 2, 5])
def test_the_penalised_segments_are_the_optimum(db, width):
    rng = np.random.default_rng(width)
    values = rng.standard_t(4, (90, 12)) + np.repeat(rng.normal(0, 1.5, (9, 12)), 10, axis=0)
    create_log_ratios(db, values)
    expected = []
    for x in values.T:
        penalty = 0.7 * estimate_marker_sd(x) ** 2 * np.log(len(x))
        best = {0: (0, [])}
        for end in range(width, len(x) + 1):
            starts = itertools.takewhile(lambda start, end=end: start <= end - width, list(best))
            best[end] = min((best[s][0] + penalty + x[s:end].var() * (end - s), [*best[s][1], end]) for s in starts)
        expected += best[len(x)][1]
    assert query_segment_ends(db, f"segment_penalised(penalty := 0.7, min_width := {width})") == expected


def test_bad_arguments_are_named(db):
    with pytest.raises(duckdb.Error, match="log_ratios has no rows"):
        db.sql("FROM segment_cbs()").fetchall()
    create_log_ratios(db, [0.1, 0.2])
    with pytest.raises(duckdb.Error, match="alpha is 0, but must be above 0"):
        db.sql("FROM segment_cbs(alpha := 0)").fetchall()


@pytest.mark.parametrize("segmenter", SEGMENTERS)
def test_smoothing_shrinks_single_outliers_and_keeps_short_changes(db, segmenter):
    x = np.random.default_rng(6).normal(0, 0.1, 600)
    x[100], x[300:304] = 30, 1
    create_log_ratios(db, x)
    actual = db.sql(f"SELECT start_pos, end_pos FROM {segmenter}(smooth := true) WHERE abs(seg_mean) > 0.2")
    assert actual.fetchall() == [(301, 304)]


@pytest.mark.reference
def test_smoothing_matches_dnacopy(tmp_path):
    x = np.random.default_rng(7).standard_t(2, 900) + np.repeat([0, 5, -3], 300)
    np.savetxt(tmp_path / "x.txt", x)
    script = "cat(DNAcopy::smooth.CNA(DNAcopy::CNA(scan('x.txt'), rep(1:2, each = 450), 1:900))[[3]])"
    peer = shutil.which("Rscript") and subprocess.run(["Rscript", "-e", script], cwd=tmp_path, capture_output=True)
    if not peer or b"no package called" in peer.stderr:
        pytest.skip("needs R with DNAcopy")
    actual = smooth_outliers(x, np.array([0, 450, 900]))
    assert (actual != x).sum() > 3
    assert actual == pytest.approx(np.array(peer.stdout.split(), float), abs=1e-4)
