"""Interval operations against brute force, and their handling of builds and malformed input."""

import duckdb
import numpy as np
import pyarrow as pa
import pytest

from epiduck.common.messages import EpiduckError
from epiduck.udfs.intervals.index import IntervalIndex, Intervals

FUNCTIONS = ["interval_overlaps", "interval_nearest", "interval_coverage"]


def generate_intervals(rng, size, max_length, chroms=("chr1", "chr2", "chrX")):
    start = rng.integers(0, 3000, size)
    columns = {
        "id": np.arange(size),
        "sample_id": pa.array(rng.choice(["a", "b"], size), pa.string()),
        "chrom": pa.array(rng.choice(chroms, size), pa.string(), mask=rng.random(size) < 0.02),
    }
    if not max_length:
        return pa.table(columns | {"pos": pa.array(start, mask=rng.random(size) < 0.02)})
    end = start + (max_length * rng.random(size) ** 8).astype(int)
    return pa.table(columns | {"start_pos": start, "end_pos": pa.array(end, mask=rng.random(size) < 0.02)})


def list_spans(table):
    return [
        (row["chrom"], row["sample_id"], row.get("pos", row.get("start_pos")), row.get("pos", row.get("end_pos")))
        for row in table.to_pylist()
    ]


def compute_distances(source, targets, per):
    """For each row of the source, its distance to every comparable target, by brute force."""
    valid_targets = [(j, *target) for j, target in enumerate(list_spans(targets)) if None not in target]
    return [
        None
        if None in (chrom, start, end)
        else {
            j: max(s - end, start - e, 0)
            for j, c, target_sample, s, e in valid_targets
            if c == chrom and (not per or target_sample == sample)
        }
        for chrom, sample, start, end in list_spans(source)
    ]


@pytest.mark.parametrize("per", [None, "sample_id"])
@pytest.mark.parametrize(
    ("n_source", "source_length", "n_targets", "target_length"),
    [(2500, 0, 60, 900), (300, 2000, 200, 0), (300, 40, 200, 500), (400, 0, 400, 0), (20, 9, 0, 9), (0, 0, 5, 9)],
)
def test_agrees_with_comparing_every_pair(db, n_source, source_length, n_targets, target_length, per):
    rng = np.random.default_rng(n_source + n_targets)
    a = generate_intervals(rng, n_source, source_length)
    b = generate_intervals(rng, n_targets, target_length, ("chr1", "chr2", "chr9"))
    db.register("a", a)
    db.register("b", b)
    distances = compute_distances(a, b, per)
    pairs = [(i, j) for i, row in enumerate(distances) for j, gap in (row or {}).items() if gap == 0]
    min_distances = [min(row.values()) if row else None for row in distances]
    covered = [
        None
        if row is None
        else len({x for j in row if not row[j] for x in range(max(start, bs[j][2]), min(end, bs[j][3]) + 1)})
        for bs in [list_spans(b)]
        for row, (_, _, start, end) in zip(distances, list_spans(a), strict=True)
    ]
    counts = [None if row is None else sum(gap == 0 for gap in row.values()) for row in distances]

    def fetch_rows(columns, function):
        call = f"{function}('a', 'b', per := {repr(per) if per else 'NULL'})"
        return db.sql(f"SELECT {columns} FROM {call} ORDER BY ALL").fetchall()

    assert fetch_rows("id, id_1", "interval_overlaps") == pairs
    nearest = fetch_rows("id, id_1, distance_bp", "interval_nearest")
    assert [distance for *_, distance in nearest] == min_distances
    assert all(j is None if distance is None else distances[i][j] == distance for i, j, distance in nearest)
    expected = list(zip(range(n_source), counts, covered, strict=True))
    assert fetch_rows("id, n_overlaps, covered_bp", "interval_coverage") == expected
    if not per:
        index, queries = IntervalIndex(Intervals.from_table(b)), Intervals.from_table(a)
        assert sorted(zip(*index.find_overlaps(queries), strict=True)) == pairs
        assert index.find_nearest(queries)[1].tolist() == [-1 if gap is None else gap for gap in min_distances]
        assert index.count_covered_bp(queries).tolist() == [bases or 0 for bases in covered]


def test_keeps_both_sides_columns_and_includes_both_ends(db):
    actual = db.sql("""
        WITH sites AS (SELECT 1 AS CHROM, unnest([9, 10, 20, 21]) AS Pos, 'x' AS "odd name"),
             spans AS (SELECT 'chr1' AS chrom, 10 AS start_pos, 20 AS end_pos, 'G' AS gene)
        FROM interval_overlaps('sites', 'spans') ORDER BY pos""")
    assert actual.columns == ["CHROM", "Pos", "odd name", "chrom_1", "start_pos", "end_pos", "gene", "overlap_bp"]
    assert [row[1] for row in actual.fetchall()] == [10, 20]


def test_flanks_widen_the_targets(db):
    db.execute("CREATE TABLE a AS SELECT 'chr1' AS chrom, range AS pos FROM range(1, 100)")
    db.execute("CREATE TABLE b AS SELECT 'chr1' AS chrom, 3 AS pos")
    assert db.sql("SELECT min(pos), max(pos) FROM interval_overlaps('a', 'b', flank_bp := 5)").fetchall()[0] == (1, 8)


def test_ties_for_nearest_do_not_depend_on_row_order(db):
    db.execute("CREATE TABLE a AS SELECT 'chr1' AS chrom, 50 AS pos")
    db.execute("CREATE TABLE b AS SELECT 'chr1' AS chrom, [40, 60][range % 2 + 1] AS pos, range AS id FROM range(20)")
    actual = {
        db.sql(
            f"WITH c AS (FROM b ORDER BY id {direction}) SELECT pos_1, id FROM interval_nearest('a', 'c')"
        ).fetchall()[0]
        for direction in ("ASC", "DESC")
    }
    assert [pos for pos, _ in actual] == [40]


@pytest.mark.parametrize("function", FUNCTIONS)
@pytest.mark.parametrize("chrom", ["chr1", "chr2"])
def test_refuses_builds_that_differ(db, function, chrom):
    db.execute("CREATE TABLE a AS SELECT 'chr1' AS chrom, 5 AS pos, 'GRCh37' AS build")
    db.execute(f"CREATE TABLE b AS SELECT '{chrom}' AS chrom, 5 AS pos, 'GRCh38' AS build")
    with pytest.raises(duckdb.Error, match="a is on GRCh37 but b is on GRCh38"):
        db.sql(f"SELECT count(*) FROM {function}('a', 'b')").fetchall()
    db.execute("UPDATE b SET build = NULL, chrom = 'chr1'")
    assert db.sql(f"SELECT count(*) FROM {function}('a', 'b')").fetchall()[0] == (1,)
    with pytest.raises(EpiduckError, match="builds differ"):
        site = {"chrom": ["chr1"], "pos": [5]}
        first, second = (Intervals.from_table(pa.table(site | {"build": [build]})) for build in ("GRCh37", "GRCh38"))
        IntervalIndex(first).count_overlaps(second)


@pytest.mark.parametrize("function", FUNCTIONS)
def test_refuses_malformed_intervals(db, function):
    db.execute("CREATE TABLE a AS SELECT 'chr1' AS chrom, 5 AS pos")
    db.execute("CREATE TABLE b AS SELECT 'chr1' AS chrom, 9 AS start_pos, 2 AS end_pos")
    with pytest.raises(duckdb.Error, match="ends before it starts: chr1:9-2"):
        db.sql(f"FROM {function}('a', 'b')").fetchall()
    db.execute("ALTER TABLE b DROP end_pos")
    with pytest.raises(duckdb.Error, match="b has start_pos but no end_pos"):
        db.sql(f"FROM {function}('a', 'b')").fetchall()


def test_merge_joins_overlapping_and_adjacent_rows(db):
    db.execute("""
        CREATE TABLE a AS SELECT 'chr1' AS chrom, *
        FROM (VALUES (1, 50), (1, 5), (10, 20), (51, 60), (62, 70), (NULL, 3)) t(start_pos, end_pos)""")
    query = "SELECT start_pos, end_pos, n_intervals FROM interval_merge('a', max_gap_bp := {}) ORDER BY ALL"
    assert db.sql(query.format(0)).fetchall() == [(1, 60, 4), (62, 70, 1)]
    assert db.sql(query.format(1)).fetchall() == [(1, 70, 5)]


def test_merge_keeps_chromosomes_apart_and_takes_no_rows(db):
    db.execute("CREATE TABLE a AS SELECT unnest(['2', 'chr1', 'chr2', NULL]) AS chrom, unnest([9, 5, 70, 1]) AS pos")
    blocks = db.sql("FROM interval_merge('a', max_gap_bp := 1e15) ORDER BY ALL").fetchall()
    assert blocks == [("chr1", 5, 5, 1, None), ("chr2", 9, 70, 2, None)]
    assert db.sql("WITH b AS (FROM a WHERE pos < 0) FROM interval_merge('b')").fetchall() == []


@pytest.mark.parametrize("seed", range(5))
def test_searches_agree_with_numpy_on_clustered_and_far_positions(seed):
    rng = np.random.default_rng(seed)
    starts = np.concatenate([rng.integers(-50, 50, 300), rng.integers(0, 2**33, 40), np.full(60, 7)])
    ends = starts + rng.geometric(0.05, len(starts)) - 1
    positions = np.concatenate([starts, ends + 1, rng.integers(-(2**34), 2**34, 200)])
    index = IntervalIndex(Intervals(pa.repeat("chr1", len(starts)), starts, ends))
    queries = Intervals(pa.repeat("chr1", len(positions)), positions, positions)
    distances = np.maximum(np.maximum(starts - positions[:, None], positions[:, None] - ends), 0)
    assert (index.count_overlaps(queries) == (distances == 0).sum(axis=1)).all()
    assert (index.find_nearest(queries)[1] == distances.min(axis=1)).all()
    assert len(index.find_overlaps(queries)[0]) == (distances == 0).sum()
