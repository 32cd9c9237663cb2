"""Trimmed mean of M-values (Robinson and Oshlack 2010)."""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow.compute as pc

from epiduck.common.arrays import Bools, Floats
from epiduck.common.messages import EpiduckError
from epiduck.common.parallel import parallel_map, split_range
from epiduck.genomics.matrix import Matrix
from epiduck.udfs.core.jit import kernel


@dataclass(frozen=True)
class LibraryStatistics:
    size: Floats
    # NaN for a library with no reads.
    factor: Floats
    is_reference: Bools

    @property
    def effective_size(self) -> Floats:
        return self.size * self.factor


def compute_library_statistics(source: Matrix, trim_m: float = 0.3, trim_a: float = 0.05) -> LibraryStatistics:
    """Compute each sample's total count and TMM factor. Missing counts are excluded, not treated as 0."""
    batches = source.split_sample_batches()
    cached_counts = _load_by_sample(source) if len(batches) == 1 else None
    if cached_counts is None:
        expressed = source.apply(lambda rows, counts: (counts > 0).any(axis=1), "value")[_get_gene_order(source)]
    else:
        expressed = (cached_counts > 0).any(axis=0)

    def map_samples(function: partial[Floats]) -> Floats:
        results: list[Floats] = []
        for batch in batches:
            counts = _load_by_sample(batch) if cached_counts is None else cached_counts
            results += parallel_map(
                function, [counts[sample_slice] for sample_slice in split_range(len(counts), 16)], "TMM"
            )
        return np.concatenate(results)

    size, min_count, quartile, root_sum = map_samples(partial(_summarise_samples, expressed)).T
    for invalid_index in np.flatnonzero((min_count < 0) | np.isinf(size))[:1]:
        raise EpiduckError(f"{source.name} has negative or infinite counts in sample {source.samples[invalid_index]}.")
    usable = np.flatnonzero(size > 0)
    if not len(usable):
        raise EpiduckError(f"Every count in {source.name} is 0.")
    relative_quartile = quartile[usable] / size[usable]
    # In sparse data most upper quartiles are 0, so the library with the largest sum of square roots is used.
    reference_index = usable[
        np.argmin(abs(relative_quartile - relative_quartile.mean()))
        if np.median(relative_quartile) > 0
        else np.argmax(root_sum[usable])
    ]
    reference = (
        _load_by_sample(source.take_samples(slice(reference_index, reference_index + 1)))[0]
        if cached_counts is None
        else cached_counts[reference_index]
    )
    log_factor = map_samples(partial(_compute_trimmed_means, reference, trim_m, trim_a))
    log_factor[size == 0] = np.nan
    return LibraryStatistics(
        size, np.exp2(log_factor - np.nanmean(log_factor)), np.arange(len(size)) == reference_index
    )


def _get_gene_order(source: Matrix) -> np.ndarray:
    return np.asarray(pc.sort_indices(source.features["gene"]))


def _load_by_sample(source: Matrix) -> Floats:
    """Load samples by genes, with genes sorted by name so that rounding is independent of row order."""
    counts = np.empty(source.shape[::-1])
    order = _get_gene_order(source)
    for rows, block in source.map(lambda rows, block: (rows, block), "value", label=f"Reading {source.name}"):
        counts[:, rows] = block.T
    for sample in counts:
        sample[:] = sample[order]
    return counts


def _summarise_samples(expressed: Bools, counts: Floats) -> Floats:
    summaries = np.zeros((len(counts), 4))
    for summary, sample in zip(summaries, counts, strict=True):
        present = np.sort(sample[expressed & ~np.isnan(sample)])
        summary[1] = np.fmin.reduce(sample)
        if len(present) and present[0] >= 0:
            lower_index, fraction = divmod(0.75 * (len(present) - 1), 1)
            quartile = np.interp(fraction, [0, 1], present.take([int(lower_index), int(lower_index) + 1], mode="clip"))
            summary[[0, 2, 3]] = np.nansum(sample), quartile, np.sqrt(present).sum()
    return summaries


def _compute_trimmed_means(reference: Floats, trim_m: float, trim_a: float, counts: Floats) -> Floats:
    means = np.zeros(len(counts))
    terms = np.empty((3, len(reference)))
    reference_size = np.nansum(reference)
    reference_logs = _compute_log_fractions(reference, reference_size)
    for index, sample in enumerate(counts):
        count = _compute_log_ratios(sample, np.nansum(sample), reference, reference_size, reference_logs, terms)
        m, a, weight = terms[:, :count]
        if len(m) and abs(m).max() >= 1e-6:
            weight *= _get_untrimmed_mask(m, trim_m) & _get_untrimmed_mask(a, trim_a)
            means[index] = (weight * m).sum() / weight.sum() if weight.any() else 0
    return means


def _get_untrimmed_mask(values: Floats, trim: float) -> Bools:
    """Return a mask of the values whose average rank remains after trimming `trim` from each tail."""
    sorted_values, n_trimmed = np.sort(values), int(len(values) * trim)
    low, high = sorted_values[n_trimmed], sorted_values[-1 - n_trimmed]
    tie_start = np.searchsorted(sorted_values, [low, high])
    tie_end = np.searchsorted(sorted_values, [low, high], "right")
    ranks = (tie_start + tie_end + 1) / 2
    is_kept: Bools = (values > low) & (values < high)
    for boundary, rank in zip((low, high), ranks, strict=True):
        if n_trimmed + 1 <= rank <= len(values) - n_trimmed:
            is_kept |= values == boundary
    return is_kept


@kernel
def _compute_log_fractions(counts: Floats, size: float) -> Floats:
    logs = np.empty(len(counts))
    for gene in range(len(counts)):
        logs[gene] = math.log2(counts[gene] / size)
    return logs


@kernel
def _compute_log_ratios(
    sample: Floats, size: float, reference: Floats, reference_size: float, reference_logs: Floats, terms: Floats
) -> int:
    """Fill `terms` with M, A and the weight of each gene with reads in both libraries, and return their count.

    Rounding determines which genes tie at the trim boundary, so this keeps the published form and the C library's log2.
    """
    n = 0
    for gene in range(len(sample)):
        y, r = sample[gene], reference[gene]
        if y > 0 and r > 0:
            terms[0, n] = math.log2((y / size) / (r / reference_size))
            terms[1, n] = (math.log2(y / size) + reference_logs[gene]) / 2
            terms[2, n] = 1 / ((size - y) / (size * y) + (reference_size - r) / (reference_size * r))
            n += 1
    return n
