"""Search kernels on a single axis that concatenates all chromosomes, so that one sorted array indexes them all."""

from typing import NamedTuple

import numpy as np

from epiduck.common.arrays import Ints
from epiduck.udfs.core.jit import kernel

# Position 0 of the nth chromosome is at n * STRIDE. Unknown chromosomes map to the range around 0.
STRIDE = 2**40
MAX_POSITION = STRIDE // 4 - 1
# A distance below this implies that both positions are on the same chromosome.
HALF_STRIDE = STRIDE // 2


class PositionIndex(NamedTuple):
    """Ascending positions, indexed by about one bucket per position on each chromosome to shorten binary searches."""

    positions: Ints
    # Per chromosome: minimum position, log2 of the bucket width, index of the last bucket, and bucket offset.
    buckets: Ints
    bucket_offsets: Ints


def build_position_index(positions: Ints, n_chromosomes: int) -> PositionIndex:
    chromosome_offsets = positions.searchsorted(np.arange(n_chromosomes + 2) * STRIDE - HALF_STRIDE)
    counts, padded = np.diff(chromosome_offsets), np.append(positions, 0)
    min_positions = padded[chromosome_offsets[:-1]]
    spans = np.where(counts > 0, padded[chromosome_offsets[1:] - 1] - min_positions, 0)
    bits = np.frexp(spans // (counts + 1))[1].astype(np.int64)
    last = spans >> bits
    buckets = np.column_stack([min_positions, bits, last, np.cumsum(last + 1) - last - 1])
    position_index = PositionIndex(positions, buckets, np.zeros((last + 1).sum() + 1, np.int64))
    _count_buckets(position_index)
    return position_index


@kernel
def map_to_axis(known: Ints, chrom: Ints, starts: Ints, ends: Ints) -> tuple[Ints, Ints]:
    """Map `starts` and `ends` to the axis. `known` holds the ascending codes of the indexed chromosomes."""
    axis_starts, axis_ends = np.empty(len(chrom), np.int64), np.empty(len(chrom), np.int64)
    origin = 0
    for i in range(len(chrom)):
        if i == 0 or chrom[i] != chrom[i - 1]:
            index, size = 0, len(known)
            while size > 1:
                half = size >> 1
                index += half * (known[np.uint64(index + half)] <= chrom[i])
                size -= half
            origin = (index + 1) * STRIDE if size and known[np.uint64(index)] == chrom[i] else 0
        axis_starts[i] = origin + min(max(starts[i], -MAX_POSITION), MAX_POSITION)
        axis_ends[i] = origin + min(max(ends[i], -MAX_POSITION), MAX_POSITION)
    return axis_starts, axis_ends


@kernel
def count_positions_up_to(position_index: PositionIndex, positions: Ints) -> Ints:
    """Count the indexed positions that are ≤ each of `positions`."""
    low, high = np.empty(len(positions), np.int64), np.empty(len(positions), np.int64)
    for i in range(len(positions)):
        bucket = _get_bucket(position_index.buckets, positions[i])
        low[i], high[i] = position_index.bucket_offsets[bucket], position_index.bucket_offsets[bucket + np.uint64(1)]
    pending, pending_count = np.empty(len(positions), np.uint64), 0
    for i in range(len(positions)):
        pending[np.uint64(pending_count)] = i
        pending_count += low[i] < high[i]
    # Each pass halves every unfinished search. The loop is branchless, so its memory reads overlap.
    while pending_count:
        search_count, pending_count = pending_count, 0
        for index in range(search_count):
            j = pending[index]
            middle = (low[j] + high[j]) >> 1
            before = position_index.positions[np.uint64(middle)] <= positions[j]
            low[j], high[j] = low[j] + before * (middle + 1 - low[j]), middle + before * (high[j] - middle)
        for index in range(search_count):
            j = pending[np.uint64(pending_count)] = pending[index]
            pending_count += low[j] < high[j]
    return low


@kernel
def find_nearest_targets(start_index: PositionIndex, neighbours: Ints, starts: Ints, ends: Ints) -> tuple[Ints, Ints]:
    """Return the row of each query's nearest target and the distance to it, or -1 for both.

    `neighbours[k]` holds the maximum end of the first k targets and its row, then the next start and its row.
    """
    row, distance = count_positions_up_to(start_index, ends), np.empty(len(ends), np.int64)
    for i in range(len(ends)):
        index = np.uint64(row[i])
        left, right = max(starts[i] - neighbours[index, 0], 0), neighbours[index, 2] - ends[i]
        row[i], distance[i] = neighbours[index, np.uint64(1 + 2 * (right < left))], min(left, right)
        if distance[i] >= HALF_STRIDE:
            row[i] = distance[i] = -1
    return row, distance


@kernel
def count_overlapping_targets(start_index: PositionIndex, end_index: PositionIndex, starts: Ints, ends: Ints) -> Ints:
    counts, ended_counts = count_positions_up_to(start_index, ends), count_positions_up_to(end_index, starts)
    for i in range(len(counts)):
        counts[i] -= ended_counts[i]
    return counts


@kernel
def count_covered_bases(start_index: PositionIndex, blocks: Ints, starts: Ints, ends: Ints) -> Ints:
    """Count each query's covered bases. `blocks[k]` holds the end and total length of the first k merged targets."""
    start_counts, covered_bp = count_positions_up_to(start_index, starts), count_positions_up_to(start_index, ends)
    for i in range(len(ends)):
        first, last = np.uint64(start_counts[i]), np.uint64(covered_bp[i])
        before = blocks[first, 1] - max(blocks[first, 0] - starts[i] + 1, 0)
        covered_bp[i] = blocks[last, 1] - max(blocks[last, 0] - ends[i], 0) - before
    return covered_bp


@kernel(inline="always")
def _get_bucket(buckets: Ints, position: int) -> np.uint64:
    chromosome = np.uint64((position + HALF_STRIDE) // STRIDE)
    return np.uint64(
        buckets[chromosome, 3]
        + min(max(position - buckets[chromosome, 0], 0) >> buckets[chromosome, 1], buckets[chromosome, 2])
    )


@kernel
def _count_buckets(position_index: PositionIndex) -> None:
    for position in position_index.positions:
        position_index.bucket_offsets[_get_bucket(position_index.buckets, position) + np.uint64(1)] += 1
    for index in range(1, len(position_index.bucket_offsets)):
        position_index.bucket_offsets[index] += position_index.bucket_offsets[index - 1]
