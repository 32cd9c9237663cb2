"""Bins of neighbouring probes, by conumee's rules, and their medians."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from epiduck.common.arrays import Floats, Ints
from epiduck.common.parallel import check_cancelled, parallel_map, split_range
from epiduck.udfs.intervals.index import IntervalIndex, Intervals


@dataclass(frozen=True)
class Bins:
    chrom: Ints
    starts: Ints
    ends: Ints
    # A bin's probes are a contiguous range of the sorted input probes.
    first_probe: Ints
    n_probes: Ints

    def compute_medians(self, ratios: NDArray[np.floating[Any]]) -> Floats:
        """From probes × samples to bins × samples, over the probes that are not missing."""
        # Bins of one size sort together as a block, with missing values last.
        bins_by_size = [np.flatnonzero(self.n_probes == size) for size in np.unique(self.n_probes)]
        max_batch_bins = max(2**14 // ratios.shape[1], 1)
        batches = [
            same_size_bins[batch]
            for same_size_bins in bins_by_size
            for batch in split_range(len(same_size_bins), max_batch_bins)
        ]

        def compute_batch(bins: Ints) -> Any:
            size = self.n_probes[bins[0]]
            block = ratios[self.first_probe[bins, None] + np.arange(size)].transpose(0, 2, 1).reshape(-1, size)
            block = np.ascontiguousarray(block)
            block.sort()
            n_present, rows = np.full(len(block), size), np.arange(len(block))
            has_missing = np.isnan(block[:, -1])
            n_present[has_missing] -= np.isnan(block[has_missing]).sum(axis=1)
            middle_sums = np.add(block[rows, (n_present - 1) // 2], block[rows, n_present // 2], dtype=np.float64)
            return middle_sums.reshape(len(bins), -1) / 2

        bin_medians = np.empty((len(self.chrom), ratios.shape[1]))
        for bins, medians in zip(batches, parallel_map(compute_batch, batches, "Binning"), strict=True):
            bin_medians[bins] = medians
        return bin_medians


def make_bins(
    names: Sequence[str],
    chrom: Ints,
    pos: Ints,
    excluded: Sequence[Intervals],
    size: int,
    min_probes: int,
    max_size: int,
) -> Bins:
    """Bins for probes sorted by `chrom`, which indexes `names`, and position. None overlaps an `excluded` interval."""
    indexes = [IntervalIndex(intervals) for intervals in excluded]
    chromosome_bins = []
    for code in np.unique(chrom):
        check_cancelled()
        first, last = np.searchsorted(chrom, [code, code + 1])
        starts, ends = _make_tiles(names[code], int(pos[last - 1]), indexes, size)
        chromosome_pos = pos[first:last]
        counts = np.searchsorted(chromosome_pos, ends, "right") - np.searchsorted(chromosome_pos, starts)
        merged = np.array(
            _merge_sparse_bins(starts.tolist(), ends.tolist(), counts.tolist(), min_probes), np.int64
        ).reshape(-1, 3)
        starts, ends, counts = merged[merged[:, 1] - merged[:, 0] < max_size].T
        chromosome_bins.append(
            [np.full(len(starts), code), starts, ends, first + np.searchsorted(chromosome_pos, starts), counts]
        )
    return Bins(*np.hstack(chromosome_bins))


def _make_tiles(name: str, last_probe: int, excluded: Sequence[IntervalIndex], size: int) -> tuple[Ints, Ints]:
    """The chromosome's tiles outside `excluded`, up to its last probe or excluded interval."""
    edges = [np.array([last_probe + 1])]
    for index in excluded:
        on_chromosome = np.asarray(index.targets.chrom.to_numpy(zero_copy_only=False) == name)
        edges += [index.targets.starts[on_chromosome], index.targets.ends[on_chromosome] + 1]
    stop = max(int(positions.max(initial=0)) for positions in edges)
    boundaries = np.unique(np.concatenate([np.arange(1, stop, size), [stop], *edges[1:]]))
    tiles = Intervals(pa.repeat(name, len(boundaries) - 1), boundaries[:-1], boundaries[1:] - 1)
    is_included = np.ones(len(tiles.starts), bool)
    for index in excluded:
        is_included &= index.count_overlaps(tiles) == 0
    return tiles.starts[is_included], tiles.ends[is_included]


def _merge_sparse_bins(
    starts: list[int], ends: list[int], counts: list[int], min_probes: int
) -> list[tuple[int, int, int]]:
    """While a bin is below `min_probes`, merge the first sparsest into its sparser adjacent bin, or drop it."""
    n = len(starts)
    # -1 means that there is no adjacent bin on that side.
    left = [index - 1 if index and ends[index - 1] + 1 == starts[index] else -1 for index in range(n)]
    right = [index + 1 if index + 1 < n and left[index + 1] == index else -1 for index in range(n)]
    sparse = sorted((count, index) for index, count in enumerate(counts) if count < min_probes)
    while sparse:
        count, index = heapq.heappop(sparse)
        if count != counts[index]:
            continue
        counts[index] = -1
        left_index, right_index = left[index], right[index]
        if left_index < 0 and right_index < 0:
            continue
        if right_index < 0 or (left_index >= 0 and counts[left_index] <= counts[right_index]):
            target, ends[left_index] = left_index, ends[index]
        else:
            target, starts[right_index] = right_index, starts[index]
        if left_index >= 0:
            right[left_index] = right_index
        if right_index >= 0:
            left[right_index] = left_index
        counts[target] += count
        if count and counts[target] < min_probes:
            heapq.heappush(sparse, (counts[target], target))
    return [merged_bin for merged_bin in zip(starts, ends, counts, strict=True) if merged_bin[2] >= 0]
