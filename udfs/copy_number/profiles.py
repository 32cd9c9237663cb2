"""A matrix of log ratios as one profile per sample, in the order of the genome, and its segments."""

from collections.abc import Callable
from functools import partial

import numpy as np
import pyarrow as pa

from epiduck.common.arrays import Columns, Floats, Ints
from epiduck.common.messages import format_list, notify
from epiduck.common.parallel import parallel_map
from epiduck.genomics.chromosomes import encode_chromosomes, parse_sex_chromosome
from epiduck.genomics.matrix import Matrix
from epiduck.udfs.copy_number.noise import estimate_marker_sd, smooth_outliers

# Maps a sample's values and chromosome start indices to segment start indices. Both end with the length.
Segmenter = Callable[[Floats, Ints], Ints]
# The fewest markers that give a sample's noise, and the most that are read only to estimate it.
_MIN_NOISE_MARKERS, _MAX_NOISE_MARKERS = 20, 2**16


def _load_profiles(source: Matrix, order: Ints) -> list[Floats]:
    """Each sample's log ratios, with the markers taken in `order`."""
    rows = np.empty(source.shape[::-1])
    for block_rows, block in source.map(
        lambda block_rows, block: (block_rows, block), "log2_ratio", label=f"Reading {source.name}"
    ):
        rows[:, block_rows] = block.T
    for row in rows:
        row[: len(order)] = row[order]
    return list(rows[:, : len(order)])


def _sort_markers(source: Matrix) -> tuple[list[str], Ints, Ints, Ints]:
    """The chromosomes' names, each marker's chromosome and position (-1 if unknown), and the markers' order."""
    names, chrom = encode_chromosomes(source.features["chrom"])
    pos = source.features["pos"].fill_null(-1).to_numpy()
    position_key = chrom << 40 | pos
    order = np.argsort(position_key, kind="stable")
    if (np.diff(position_key[order]) == 0).any():
        order = np.lexsort((source.features["marker"].to_numpy(), position_key))
    return names, chrom, pos, order


def _estimate_noise(profile: Floats) -> float:
    values = profile[np.isfinite(profile)]
    return estimate_marker_sd(values) if len(values) >= _MIN_NOISE_MARKERS else np.nan


def estimate_sample_noise(source: Matrix, samples: list[str]) -> Floats:
    """The marker SD of each of `samples`, from the first autosomal markers; NaN where `source` lacks the sample."""
    source = source.take_samples(np.isin(source.samples, samples))
    noise_by_sample: dict[str, float] = {}
    if source.samples:
        names, chrom, pos, order = _sort_markers(source)
        is_autosomal = np.array([*(parse_sex_chromosome(name) is None for name in names), False])[chrom] & (pos >= 0)
        order = order[is_autosomal[order]][:_MAX_NOISE_MARKERS]
        for batch in source.take_features(order).split_sample_batches():
            profiles = _load_profiles(batch, np.argsort(np.argsort(order)))
            noise_by_sample |= dict(zip(batch.samples, map(_estimate_noise, profiles), strict=True))
    return np.array([noise_by_sample.get(sample, np.nan) for sample in samples])


def segment_samples(source: Matrix, segmenter: Segmenter, smooth: bool) -> Columns:
    """The columns of `segments` and `noise_sd`, for every sample."""
    names, chrom, pos, order = _sort_markers(source)
    if n_unmapped := int(((chrom < 0) | (pos < 0)).sum()):
        notify(f"{n_unmapped:,} markers of {source.name} have no chromosome or position, and are excluded.")
        order = order[n_unmapped:]
    segment_one = partial(_segment_profile, segmenter, smooth, np.searchsorted(chrom[order], np.arange(len(names) + 1)))
    sample_segments: list[tuple[Ints, Ints, Ints, Floats, Floats]] = []
    for batch in source.split_sample_batches():
        sample_segments += parallel_map(segment_one, _load_profiles(batch, order), "Segmenting")
    counts = [len(means) for *_, means in sample_segments]
    if empty := [sample for sample, count in zip(source.samples, counts, strict=True) if not count]:
        notify(f"These samples have no log ratios, and so no segments: {format_list(empty)}.")
    first, last, n_markers, means, noise_sd = map(np.concatenate, zip(*sample_segments, strict=True))
    return {
        "sample_id": pa.array(source.samples).take(np.repeat(np.arange(len(counts)), counts)),
        "chrom": pa.array(names, pa.string()).take(chrom[order[first]]),
        "start_pos": pos[order[first]],
        "end_pos": pos[order[last]],
        "n_markers": n_markers,
        "seg_mean": means,
        "build": source.attributes.get("build"),
        "noise_sd": noise_sd,
    }


def _segment_profile(
    segmenter: Segmenter, smooth: bool, boundaries: Ints, profile: Floats
) -> tuple[Ints, Ints, Ints, Floats, Floats]:
    """Each segment's first and last marker, its number of values, their mean, and the sample's noise."""
    present = np.flatnonzero(np.isfinite(profile))
    x = profile[present]
    if not len(x):
        return present, present, present, x, x
    boundaries = np.unique(np.searchsorted(present, boundaries))
    noise_sd = _estimate_noise(x)
    x = smooth_outliers(x, boundaries) if smooth else x
    cuts = segmenter(x, boundaries)
    means = np.add.reduceat(x, cuts[:-1]) / np.diff(cuts)
    return present[cuts[:-1]], present[cuts[1:] - 1], np.diff(cuts), means, np.full(len(means), noise_sd)
