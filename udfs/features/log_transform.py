"""Conversion of counts and linear expression values to the log scale that the methods assume."""

from collections.abc import Callable
from functools import partial

import numpy as np
import pyarrow.compute as pc

from epiduck.common.arrays import Bools, Floats
from epiduck.common.messages import EpiduckError
from epiduck.genomics.matrix import Matrix
from epiduck.genomics.scales import get_expression_scale
from epiduck.udfs.features.scaled_matrix import LOG2, LOG_CPM, ScaledMatrix
lazy from epiduck.udfs.features.tmm import compute_library_statistics

PRIOR_COUNT = 2.0
OUT_OF_DISTRIBUTION_NOTE = "far from every sample that the model was fitted on, as values from another platform are"

type Transform = Callable[[Floats], Floats]


def is_out_of_distribution(z: Floats) -> Bools:
    """Flag the samples in which most genes have |z| > 2.5 relative to a model's training data."""
    return np.asarray((abs(z) > 2.5).sum(axis=0) > (abs(z) <= 2.5).sum(axis=0))


def scale_expression(source: Matrix, min_count: float = 0, trend: bool | None = None) -> ScaledMatrix:
    """Return `source` on the log scale. Counts are normalised over the samples that an analysis selects."""
    scale = get_expression_scale(source)
    result_scale = {"counts": LOG_CPM, "linear": LOG2}.get(scale, scale)
    return ScaledMatrix(source, "value", result_scale, partial(create_log_transform, scale=scale), min_count, trend)


def create_log_transform(source: Matrix, scale: str, per_sample: bool = False) -> Transform:
    """Return the function that converts a block of `source`, with all its samples, to the log scale.

    Counts become TMM-normalised logCPM. TMM depends on the other samples, so with `per_sample` they become
    log2(CPM + 1), as a frozen model needs. Linear values become log2(value + 1).
    """
    if scale == "log":
        return _mask_infinite
    if scale == "linear":
        return partial(_compute_log_linear, source.name, 1.0)
    source = source.restore_features()
    if per_sample:
        size = np.sum(list(source.map(lambda rows, counts: np.nansum(counts, axis=0), "value")), axis=0)
        return partial(_compute_log_linear, source.name, 1e6 / np.where(size > 0, size, np.nan))
    return partial(_compute_log_cpm, compute_library_statistics(source).effective_size)


def _mask_infinite(values: Floats) -> Floats:
    values[np.isinf(values)] = np.nan
    return values


def _compute_log_linear(name: str, multiplier: float | Floats, values: Floats) -> Floats:
    if (values < 0).any():
        raise EpiduckError(f"{name} has negative values. If they are logs, ingest them with --scale log.")
    return _mask_infinite(np.log2(values * multiplier + 1))


def _compute_log_cpm(size: Floats, counts: Floats) -> Floats:
    # Scaling to the mean library size first makes all zero counts exactly equal, so that their ranks tie.
    average = np.nanmean(size)
    per_million: Floats = (counts * (average / size) + PRIOR_COUNT) * (1e6 / (average + 2 * PRIOR_COUNT))
    return np.log2(per_million, out=per_million)


def load_sorted_genes(source: Matrix, transform: Transform) -> tuple[list[str], Floats]:
    """Return the sorted gene names and their transformed values, genes × samples."""
    order = np.asarray(pc.sort_indices(source.features["gene"]))
    return source.features["gene"].take(order).to_pylist(), transform(source.load("value")[order])
