"""Overlap, nearest and coverage on arrays. Positions are 1-based with both ends included."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from epiduck.common.arrays import Ints, make_contiguous
from epiduck.common.messages import EpiduckError
from epiduck.genomics.chromosomes import normalise_chromosomes
from epiduck.genomics.sheets import get_column, has_column, require_same_build
from epiduck.udfs.core.sources import get_single_value
lazy from epiduck.udfs.intervals.axis import (
    HALF_STRIDE,
    PositionIndex,
    build_position_index,
    count_covered_bases,
    count_overlapping_targets,
    count_positions_up_to,
    find_nearest_targets,
    map_to_axis,
)

_SENTINEL_POSITION = 2**62


@dataclass(frozen=True)
class Intervals:
    """Rows match only where `chrom` is equal, so it may also hold a sample's id. A NULL matches nothing.

    `chrom` holds strings or non-negative integers.
    """

    chrom: pa.Array
    starts: Ints
    ends: Ints
    build: str | None = None
    name: str = "intervals"

    @classmethod
    def from_table(cls, table: pa.Table, name: str = "intervals") -> Intervals:
        """From a table with `chrom`, and `pos` or `start_pos` and `end_pos`, whichever comes first."""
        first = next((c for c in map(str.lower, table.column_names) if c in ("pos", "start_pos")), "pos")
        chrom, starts, ends = (get_column(table, c, name) for c in ("chrom", first, first.replace("start", "end")))
        build = pa.table({"build": get_column(table, "build")}) if has_column(table, "build") else table
        return cls.from_arrow(normalise_chromosomes(chrom), starts, ends, get_single_value(name, build, "build"), name)

    @classmethod
    def from_arrow(
        cls, chrom: pa.Array, starts: pa.Array, ends: pa.Array, build: str | None = None, name: str = "intervals"
    ) -> Intervals:
        chrom = make_contiguous(chrom).cast(pa.string())
        first, last = (to_int64(array.cast(pa.int64())) for array in (starts, ends))
        if starts.null_count or ends.null_count or (last < first).any():
            is_missing = np.asarray(starts.is_null(), bool) | np.asarray(ends.is_null(), bool)
            for row in np.flatnonzero(~is_missing & (last < first - 1))[:1]:
                raise EpiduckError(f"{name} has an interval that ends before it starts: {first[row]} to {last[row]}.")
            # An empty interval, as BED allows, ends just before it starts.
            is_invalid = is_missing | (last < first)
            chrom = chrom.take(pa.array(np.arange(len(chrom)), mask=is_invalid))
            first, last = np.where(is_invalid, 0, first), np.where(is_invalid, 0, last)
        return cls(chrom, first, last, build, name)


def to_int64(values: pa.Array, missing: int = 0) -> Ints:
    return np.asarray((values.fill_null(missing) if values.null_count else values).to_numpy(), np.int64)


def expand_ranges(starts: Ints, counts: Ints) -> tuple[Ints, Ints]:
    """Expand ranges of `counts` consecutive integers from `starts` into each element's range index and value."""
    run = np.repeat(np.arange(len(counts)), counts)
    return run, np.arange(len(run)) + (starts - (np.cumsum(counts) - counts))[run]


class IntervalIndex:
    """A sorted index of target intervals for repeated queries. Results identify a target by its row.

    Targets with equal coordinates are ordered by `ties`, or else by row.
    """

    def __init__(self, targets: Intervals, ties: Ints | None = None) -> None:
        self.targets, distinct = targets, targets.chrom.unique().drop_null().sort()
        has_names = pa.types.is_string(distinct.type)
        self._code_by_chromosome = (
            {name: number for number, name in enumerate(distinct.to_pylist())} if has_names else {}
        )
        self._chromosome_codes = np.arange(len(distinct)) if has_names else np.array(distinct, np.int64)
        starts, ends = self._map_to_axis(targets)
        rows = np.argsort(starts)
        self._starts = starts[rows]
        unknown_count = self._starts.searchsorted(HALF_STRIDE)
        rows, self._starts = rows[unknown_count:], self._starts[unknown_count:]
        # Sorting on several keys is slow, so it is applied only to targets that share a start.
        same = self._starts[1:] == self._starts[:-1]
        indices = np.flatnonzero(np.append(same, False) | np.append(False, same))
        tied = rows[indices]
        rows[indices] = tied[np.lexsort((tied if ties is None else ties[tied], ends[tied], starts[tied]))]
        self._rows, self._ends = rows, ends[rows]

    def find_overlaps(self, queries: Intervals) -> tuple[Ints, Ints]:
        """The rows of each query and target that share a base, ordered by query and then by target's position."""
        starts, ends = self._map_to_axis(queries)
        pairs = [(np.empty(0, np.int64), np.empty(0, np.int64))]
        for members, start_index, max_length in self._length_classes:
            low = count_positions_up_to(start_index, np.maximum(starts - max_length - 1, 0))
            query, indices = expand_ranges(low, count_positions_up_to(start_index, ends) - low)
            hit = self._ends[members[indices]] >= starts[query]
            pairs.append((query[hit], members[indices[hit]]))
        query, target = map(np.concatenate, zip(*pairs, strict=True))
        order = np.lexsort((target, query))
        return query[order], self._rows[target[order]]

    def find_nearest(self, queries: Intervals) -> tuple[Ints, Ints]:
        """Return each query's nearest target and distance: 0 if they overlap, 1 if adjacent; -1 for both if none.

        Ties go to the left target, and among overlapping targets to the one with the largest end.
        """
        return find_nearest_targets(self._start_index, self._neighbours, *self._map_to_axis(queries))

    def count_overlaps(self, queries: Intervals) -> Ints:
        """How many targets overlap each query."""
        return count_overlapping_targets(self._start_index, self._end_index, *self._map_to_axis(queries))

    def count_covered_bp(self, queries: Intervals) -> Ints:
        """How many bases of each query lie in at least one target."""
        return count_covered_bases(*self._coverage, *self._map_to_axis(queries))

    def get_merged_ranges(self, chrom: str) -> list[tuple[int, int]]:
        """Return the sorted, merged ranges of `chrom` that the targets cover."""
        blocks = self._merged_targets
        on_chromosome = np.asarray(pc.equal(blocks.chrom, chrom))
        return list(zip(blocks.starts[on_chromosome].tolist(), blocks.ends[on_chromosome].tolist(), strict=True))

    def merge_targets(self, max_gap: int = -1) -> tuple[Intervals, Ints]:
        """Merge targets at most `max_gap` bases apart. Return the blocks and their target counts."""
        first_targets, starts, ends = self._find_blocks(min(max_gap, HALF_STRIDE - 1))
        first = self._rows[first_targets]
        origin = starts - self.targets.starts[first]
        blocks = Intervals(self.targets.chrom.take(first), starts - origin, ends[1:] - origin)
        return blocks, np.diff(first_targets, append=len(self._rows))

    def _find_blocks(self, max_gap: int) -> tuple[Ints, Ints, Ints]:
        """Return each block's first target, the blocks' starts, and their ends after a leading sentinel."""
        first_targets = np.flatnonzero(self._starts - max_gap - 1 > self._running_max_end[:-1])
        return (
            first_targets,
            self._starts[first_targets],
            self._running_max_end[np.append(first_targets, len(self._starts))],
        )

    def _map_to_axis(self, intervals: Intervals) -> tuple[Ints, Ints]:
        if intervals.build:
            require_same_build(
                **{intervals.name: intervals.build, f"{self.targets.name} (the targets)": self.targets.build}
            )
        if pa.types.is_string(intervals.chrom.type):
            coded = intervals.chrom.dictionary_encode(null_encoding="encode")
            numbers = np.array(
                [self._code_by_chromosome.get(name, -1) for name in coded.dictionary.to_pylist()], np.int64
            )
            numbers = numbers[coded.indices.to_numpy()]
        else:
            numbers = to_int64(intervals.chrom, -1)
        arrays = [np.ascontiguousarray(array, np.int64).view() for array in (numbers, intervals.starts, intervals.ends)]
        # Arrow buffers are read-only, and numba would compile a second signature for writable arrays.
        for array in arrays:
            array.flags.writeable = False
        return map_to_axis(self._chromosome_codes, *arrays)

    def _index_positions(self, positions: Ints) -> PositionIndex:
        return build_position_index(positions, len(self._chromosome_codes))

    @cached_property
    def _length_classes(self) -> list[tuple[Ints, PositionIndex, int]]:
        """Targets grouped by length, so that a few long ones do not widen the search for short ones."""
        lengths = self._ends - self._starts
        length_class = np.frexp(lengths)[1] // 3
        classes = [np.flatnonzero(length_class == class_id) for class_id in np.unique(length_class)]
        return [
            (members, self._index_positions(self._starts[members]), int(lengths[members].max())) for members in classes
        ]

    @cached_property
    def _start_index(self) -> PositionIndex:
        return self._index_positions(self._starts)

    @cached_property
    def _end_index(self) -> PositionIndex:
        return self._index_positions(np.sort(self._ends + 1))

    @cached_property
    def _running_max_end(self) -> Ints:
        """Element k is the maximum end of the first k targets."""
        return np.maximum.accumulate(np.append(-_SENTINEL_POSITION, self._ends))

    @cached_property
    def _neighbours(self) -> Ints:
        max_ends = self._running_max_end
        max_end_index = np.maximum.accumulate((np.diff(max_ends, prepend=max_ends[0]) > 0) * np.arange(len(max_ends)))
        left, right = np.append(-1, self._rows)[max_end_index], np.append(self._rows, -1)
        return np.column_stack([max_ends, left, np.append(self._starts, _SENTINEL_POSITION), right])

    @cached_property
    def _merged_targets(self) -> Intervals:
        return self.merge_targets()[0]

    @cached_property
    def _coverage(self) -> tuple[PositionIndex, Ints]:
        _, starts, ends = self._find_blocks(-1)
        return self._index_positions(starts), np.column_stack([ends, np.append(0, np.cumsum(ends[1:] - starts + 1))])
