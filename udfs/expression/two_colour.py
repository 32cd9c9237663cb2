"""Quantile normalisation of two-colour arrays."""

import numpy as np

from epiduck.common.arrays import Floats


def compute_quantiles(values: Floats, count: int) -> Floats:
    """Return `count` evenly spaced quantiles of the non-missing values."""
    sorted_values = np.sort(values[~np.isnan(values)])
    return np.interp(np.linspace(0, len(sorted_values) - 1, count), np.arange(len(sorted_values)), sorted_values)


def map_to_quantiles(values: Floats, target: Floats) -> Floats:
    """Map `values` to the distribution of `target`. Ties take the quantile of their average rank."""
    present, result = ~np.isnan(values), np.full(len(values), np.nan)
    _, inverse, tie_counts = np.unique(values[present], return_inverse=True, return_counts=True)
    target_index = (np.cumsum(tie_counts) - (tie_counts + 1) / 2) * (len(target) - 1) / (present.sum() - 1)
    result[present] = np.interp(target_index, np.arange(len(target)), target)[inverse]
    return result
