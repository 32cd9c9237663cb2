"""The UDFs of `sql/intervals.sql`, whose macros validate the rows and encode the chromosomes."""

import numpy as np
import pyarrow as pa

from epiduck.common.arrays import Columns, make_contiguous
from epiduck.udfs.core import Integers, rows, scalar, table_function
from epiduck.udfs.intervals.index import IntervalIndex, Intervals, to_int64

_POSITION_COLUMNS = ("_key", "_start", "_end")


def _build_intervals(key: Integers, start: Integers, end: Integers) -> Intervals:
    """`key` is NULL wherever `start` or `end` is NULL."""
    return Intervals(key, to_int64(start), to_int64(end))


def _build_index(targets: pa.Table) -> IntervalIndex:
    ties = None
    if "_id" in targets.column_names:
        order = np.empty(len(targets), np.int64)
        order[targets["_id"].to_numpy()] = np.arange(len(targets))
        targets = targets.take(order)
        ties = targets["_tie"].to_numpy()
    return IntervalIndex(_build_intervals(*(make_contiguous(targets[name]) for name in _POSITION_COLUMNS)), ties)


@scalar("intervals", "STRUCT(id BIGINT, distance BIGINT)")
def _nearest_target(
    key: Integers,
    start_pos: Integers,
    end_pos: Integers,
    targets: IntervalIndex = rows(columns=(*_POSITION_COLUMNS, "_id", "_tie"), prepare=_build_index),
) -> Columns:
    """The zero-based `_id` of the nearest target, and the distance to it; -1 for both if there is none."""
    row, distance = targets.find_nearest(_build_intervals(key, start_pos, end_pos))
    return {"id": row, "distance": distance}


@scalar("intervals", "STRUCT(n_overlaps BIGINT, covered_bp BIGINT)")
def _target_coverage(
    key: Integers,
    start_pos: Integers,
    end_pos: Integers,
    targets: IntervalIndex = rows(columns=_POSITION_COLUMNS, prepare=_build_index),
) -> Columns:
    """The targets that overlap each interval, and the bases they cover."""
    queries = _build_intervals(key, start_pos, end_pos)
    count = targets.count_overlaps(queries)
    covered = np.minimum(count, 1) if start_pos.equals(end_pos) else targets.count_covered_bp(queries)
    return {"n_overlaps": count, "covered_bp": covered}


@table_function("intervals", "chrom VARCHAR, start_pos BIGINT, end_pos BIGINT, n_intervals BIGINT")
def _merged_blocks(max_gap_bp: int, source: pa.Table = rows(columns=("_chrom", "_start", "_end"))) -> Columns:
    """The blocks of rows that lie at most `max_gap_bp` apart."""
    intervals = Intervals.from_arrow(source["_chrom"], source["_start"], source["_end"])
    blocks, counts = IntervalIndex(intervals).merge_targets(max_gap_bp)
    return {"chrom": blocks.chrom, "start_pos": blocks.starts, "end_pos": blocks.ends, "n_intervals": counts}
