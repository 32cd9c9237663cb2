"""The user's function that the benchmark loads."""

import numpy as np

import epiduck


def compute_range(values):
    return np.nanmax(values, axis=1) - np.nanmin(values, axis=1)


@epiduck.feature_function(columns="spread DOUBLE")
def compute_spread(values):
    return compute_range(values)
