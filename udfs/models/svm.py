"""An exact linear support vector machine, refitted as features are added.

The dual is: minimise ½ βᵀKβ − yᵀβ with Σβ = 0 and each yβ between 0 and the cost. An active-set method solves it. It
maintains the inverse of the free samples' Gram matrix, bordered by the constraint, with a rank-one update when a sample
enters or leaves or a feature is added. Each model size is warm-started from the previous solution.
"""

import numpy as np

from epiduck.common.arrays import Floats, Ints
from epiduck.udfs.core.jit import kernel

# The maximum margin violation at an optimum.
TOLERANCE = 1e-8
# Rows are padded to a multiple of this, so that short loops need no scalar remainder.
LANES = 8

# These kernels allocate nothing, and reference counting would cost more than their arithmetic.
inline_kernel = kernel(_nrt=False, no_cpython_wrapper=True, forceinline=True, fastmath={"contract"})

# Rows of the scratch arrays. Entry 0 of the bordered system is the intercept's, so free samples start at 1.
GRADIENT, APPLIED_BETA, DIRECTION, FACTOR, COLUMN, LOADING, SCORE = range(7)
FREE, CHANGED, SEQUENCE, FEATURES_IN_ROW, IS_FREE = range(5)


class SvmSolver:
    """Workspace for fits on one set of samples. `z`, `beta` and `intercept` hold the most recent fit."""

    def __init__(self, n_features: int, n_samples: int, cost: float) -> None:
        system_size = min(n_samples, n_features + 1) + 2
        scratch_width = max(n_samples + 2, n_features)
        self.cost = float(cost)
        self.z = _allocate_aligned(n_features, n_samples)
        self.beta = np.zeros(n_samples)
        self.intercept = np.nan
        self._gram, self._inverse = _allocate_aligned(n_samples, n_samples), _allocate_aligned(system_size, system_size)
        self._scratch = _allocate_aligned(7, scratch_width)
        self._index_arrays = np.tile(np.arange(scratch_width), (5, 1))

    def fit(self, by_feature: Floats, features: Ints, y: Floats, sizes: Ints) -> Floats:
        """Fit once per row of `features` and of `y`, which is 1, −1, or 0 for a held-out sample.

        Returns decision values on the first `sizes` features, as fits by sizes by samples.
        """
        decisions = np.empty((len(y), len(sizes), y.shape[1]))
        workspace = self.z, self._gram, self._inverse, self.beta, self._scratch, self._index_arrays
        self.intercept = _fit_batch(by_feature, features, y, sizes, self.cost, *workspace, decisions)
        return decisions

    @property
    def weights(self) -> Floats:
        """The feature weights of the most recent fit, valid if it used all features."""
        return self.z[:, : len(self.beta)] @ self.beta


def _allocate_aligned(n_rows: int, n_columns: int) -> Floats:
    """Allocate a zero matrix whose rows are aligned to cache lines."""
    width = -(-n_columns // LANES) * LANES
    buffer = np.zeros(n_rows * width + LANES)
    start = -buffer.ctypes.data // 8 % LANES
    return buffer[start : start + n_rows * width].reshape(n_rows, width)


@inline_kernel
def _add_rows(target: Floats, row: int, source: Floats, indices: Ints, factor: Floats, count: int, width: int) -> None:
    """target[row] += Σ factor[k] × source[indices[k]]."""
    n_unrolled, width = count - count % 5, (width + LANES - 1) // LANES * LANES
    for k in range(0, n_unrolled, 5):
        a, b, c, d, e = indices[k], indices[k + 1], indices[k + 2], indices[k + 3], indices[k + 4]
        fa, fb, fc, fd, fe = factor[k], factor[k + 1], factor[k + 2], factor[k + 3], factor[k + 4]
        for j in range(width):
            partial_sum = fa * source[a, j] + fb * source[b, j] + fc * source[c, j]
            target[row, j] += partial_sum + fd * source[d, j] + fe * source[e, j]
    for k in range(n_unrolled, count):
        a, fa = indices[k], factor[k]
        for j in range(width):
            target[row, j] += fa * source[a, j]


@inline_kernel
def _update_rank_one(inverse: Floats, vector: Floats, scale: float, size: int) -> None:
    """inverse += scale × vector vectorᵀ, where the vector is 0 past `size`."""
    width = (size + LANES - 1) // LANES * LANES
    for i in range(size):
        factor = scale * vector[i]
        for j in range(width):
            inverse[i, j] += factor * vector[j]


@inline_kernel
def _compute_direction(inverse: Floats, scratch: Floats, index_arrays: Ints, size: int) -> float:
    """Set the direction to −inverse × factor, and return factor · direction."""
    width = (size + LANES) // LANES * LANES
    for j in range(width):
        scratch[DIRECTION, j] = 0.0
    _add_rows(scratch, int(np.int64(DIRECTION)), inverse, index_arrays[SEQUENCE], scratch[FACTOR], size, size)
    product = 0.0
    for j in range(size):
        scratch[DIRECTION, j] = -scratch[DIRECTION, j]
        product += scratch[DIRECTION, j] * scratch[FACTOR, j]
    return product


@inline_kernel
def _find_argmax(scores: Floats, count: int) -> int:
    """Return the index of the first maximum of non-negative `scores`, compared as integers for speed."""
    bits, max_bits = scores.view(np.int64), 0
    for i in range(count):
        max_bits = max(max_bits, bits[i])
    index = 0
    while index < count - 1 and bits[index] != max_bits:
        index += 1
    return index


@inline_kernel
def _reset_free_set(gram: Floats, inverse: Floats, index_arrays: Ints, sample: int) -> int:
    """Make `sample` the only free sample. The bordered matrix of an empty free set is singular."""
    inverse[0, 0], inverse[0, 1], inverse[1, 0], inverse[1, 1] = -gram[sample, sample], 1.0, 1.0, 0.0
    index_arrays[FREE, 1], index_arrays[IS_FREE, sample] = sample, 1
    return 2


@inline_kernel
def _extend_gram_row(
    z: Floats, gram: Floats, scratch: Floats, index_arrays: Ints, sample: int, n_features: int
) -> None:
    """Extend the Gram row of `sample` to `n_features` features. Only support vectors need their row."""
    n_included = index_arrays[FEATURES_IN_ROW, sample]
    for j in range(0 if n_included else gram.shape[1]):
        gram[sample, j] = 0.0
    for feature in range(n_included, n_features):
        scratch[LOADING, feature] = z[feature, sample]
    _add_rows(
        gram,
        sample,
        z,
        index_arrays[SEQUENCE][n_included:],
        scratch[LOADING][n_included:],
        n_features - n_included,
        gram.shape[1],
    )
    index_arrays[FEATURES_IN_ROW, sample] = n_features


@inline_kernel
def _remove_free_sample(inverse: Floats, scratch: Floats, free: Ints, index: int, size: int) -> float:
    """Remove entry `index` from the system and the direction. Return the increase in the direction's curvature."""
    direction, column, last = scratch[DIRECTION], scratch[COLUMN], size - 1
    pivot = inverse[index, index]
    ratio = direction[index] / pivot
    for j in range((size + LANES - 1) // LANES * LANES):
        column[j] = inverse[index, j]
        direction[j] -= ratio * column[j]
    _update_rank_one(inverse, column, -1 / pivot, size)
    for j in range(size):
        inverse[index, j] = inverse[last, j]
    for j in range(size):
        inverse[j, index] = inverse[j, last]
    for j in range(size):
        inverse[j, last] = inverse[last, j] = 0.0
    free[index], direction[index] = free[last], direction[last]
    direction[last] = 0.0
    return float(ratio * ratio * pivot)


@inline_kernel
def _update_gradient(gram: Floats, beta: Floats, scratch: Floats, index_arrays: Ints) -> None:
    """Update the gradient for the coefficients that changed since the last update."""
    n_changed = 0
    for i in range(len(beta)):
        index_arrays[CHANGED, n_changed], scratch[FACTOR, n_changed] = i, beta[i] - scratch[APPLIED_BETA, i]
        n_changed += beta[i] != scratch[APPLIED_BETA, i]
        scratch[APPLIED_BETA, i] = beta[i]
    _add_rows(scratch, int(np.int64(GRADIENT)), gram, index_arrays[CHANGED], scratch[FACTOR], n_changed, gram.shape[1])


@inline_kernel
def _solve_dual(
    z: Floats,
    n_features: int,
    y: Floats,
    cost: float,
    gram: Floats,
    inverse: Floats,
    beta: Floats,
    scratch: Floats,
    index_arrays: Ints,
    size: int,
) -> int:
    """Optimise `beta`. Return the size of the bordered system, or 0 if rounding error invalidated its inverse."""
    n, free, is_free = len(y), index_arrays[FREE], index_arrays[IS_FREE]
    gradient, direction, factor, scores = scratch[GRADIENT], scratch[DIRECTION], scratch[FACTOR], scratch[SCORE]
    for i in range(gram.shape[1]):
        gradient[i], scratch[APPLIED_BETA, i] = -y[i] if i < n else 0.0, 0.0
        if i < n and (beta[i] != 0) | (is_free[i] != 0):
            _extend_gram_row(z, gram, scratch, index_arrays, i, n_features)
    refinements = 0
    for _ in range(100 * n + 1000):
        _update_gradient(gram, beta, scratch, index_arrays)
        reference_gradient, residual = gradient[free[1]], 0.0
        for k in range(1, size):
            factor[k] = gradient[free[k]] - reference_gradient
            residual += abs(factor[k])
        entering, sign, violation, curvature = -1, 1.0, TOLERANCE, 1.0
        if not residual <= TOLERANCE:
            # A Newton step puts the free samples back on their margins.
            refinements += 1
            if refinements > 8:
                return 0
            factor[0], violation = 0.0, 1.0
            for i in range(n):
                factor[0] += beta[i]
            _compute_direction(inverse, scratch, index_arrays, size)
        else:
            refinements = 0
            for i in range(n):
                slack = y[i] * (gradient[i] - reference_gradient) * (-1.0 if beta[i] == 0 else 1.0)
                scores[i] = slack if (slack > 0) & (is_free[i] == 0) else 0.0
            entering = _find_argmax(scores, n)
            violation = scores[entering]
            if violation <= TOLERANCE:
                return size
            sign = y[entering] if beta[entering] == 0 else -y[entering]
            _extend_gram_row(z, gram, scratch, index_arrays, entering, n_features)
            factor[0] = 1.0
            for k in range(1, size):
                factor[k] = gram[entering, free[k]]
            curvature = gram[entering, entering] + _compute_direction(inverse, scratch, index_arrays, size)

        max_step = cost if entering >= 0 else np.inf
        while True:
            optimal_step = violation / curvature if curvature > 1e-11 else np.inf
            scores[0] = 0.0
            for k in range(1, size):
                sample = np.uint64(free[k])
                alpha, rate = y[sample] * beta[sample], y[sample] * sign * direction[k]
                bound_distance = cost - alpha if rate > 0 else alpha
                scores[k] = abs(rate) / (bound_distance if bound_distance > 0 else 0.0) if abs(rate) > 1e-11 else 0.0
            blocking = _find_argmax(scores, size)
            step = 1 / scores[blocking]
            if not step < min(optimal_step, max_step):
                step, blocking = min(optimal_step, max_step), 0
            for k in range(1, size):
                beta[free[k]] += step * sign * direction[k]
            if entering >= 0:
                beta[entering] += step * sign
            if not blocking:
                if entering >= 0 and optimal_step >= max_step:
                    beta[entering] = cost * y[entering] if sign == y[entering] else 0.0
                elif entering >= 0:
                    direction[size], free[size], is_free[entering] = 1.0, entering, 1
                    size += 1
                    if size == len(inverse):
                        return 0
                    _update_rank_one(inverse, direction, 1 / curvature, size)
                break
            leaving = free[blocking]
            beta[leaving] = cost * y[leaving] if y[leaving] * sign * direction[blocking] > 0 else 0.0
            violation, max_step = violation - step * curvature, max_step - step
            is_free[leaving] = 0
            if size == 2:
                size = _reset_free_set(gram, inverse, index_arrays, entering if entering >= 0 else leaving)
                break
            curvature_increase = _remove_free_sample(inverse, scratch, free, blocking, size)
            curvature += curvature_increase if entering >= 0 else 0.0
            size -= 1
    return 0


@inline_kernel
def _compute_intercept(y: Floats, cost: float, beta: Floats, gradient: Floats) -> float:
    """Return the midpoint of the optimal intercept interval, a single point if a sample lies on its margin."""
    low, high = -np.inf, np.inf
    for i in range(len(y)):
        can_grow, can_shrink = y[i] * beta[i] < cost * (1 - 1e-9), y[i] * beta[i] > cost * 1e-9
        low = max(low, -gradient[i] if ((y[i] > 0) & can_grow) | ((y[i] < 0) & can_shrink) else -np.inf)
        high = min(high, -gradient[i] if ((y[i] < 0) & can_grow) | ((y[i] > 0) & can_shrink) else np.inf)
    return (low + high) / 2


@kernel(_nrt=False, no_cpython_wrapper=True, fastmath={"reassoc", "contract"})
def _standardise_features(by_feature: Floats, features: Ints, y: Floats, z: Floats) -> None:
    """Fill `z` with `features`, standardised on the training samples (y != 0). Missing values become the mean."""
    for index in range(len(features)):
        x = by_feature[features[index]]
        n = total = sum_of_squares = 0.0
        for i in range(len(y)):
            used = (y[i] != 0) & (x[i] == x[i])
            value = x[i] if used else 0.0
            n += 1.0 if used else 0.0
            total += value
            sum_of_squares += value * value
        mean = total / n
        variance = (sum_of_squares - total * mean) / (n - 1)
        scale = variance**-0.5 if n > 1 and variance > 1e-10 else np.nan
        for i in range(len(y)):
            value = (x[i] - mean) * scale
            z[index, i] = value if value == value else 0.0


@kernel(_nrt=False)
def _fit_batch(
    by_feature: Floats,
    features: Ints,
    y: Floats,
    sizes: Ints,
    cost: float,
    z: Floats,
    gram: Floats,
    inverse: Floats,
    beta: Floats,
    scratch: Floats,
    index_arrays: Ints,
    decisions: Floats,
) -> float:
    """Fit once per row of `y`. Return the last intercept, or NaN if a fit failed."""
    intercept = np.nan
    for index in range(len(y)):
        _standardise_features(by_feature, features[index][: sizes[-1]], y[index], z)
        intercept = _fit_path(z, y[index], sizes, cost, gram, inverse, beta, scratch, index_arrays, decisions[index])
        if np.isnan(intercept):
            break
    return intercept


@kernel(_nrt=False, no_cpython_wrapper=True)
def _fit_path(
    z: Floats,
    y: Floats,
    sizes: Ints,
    cost: float,
    gram: Floats,
    inverse: Floats,
    beta: Floats,
    scratch: Floats,
    index_arrays: Ints,
    decisions: Floats,
) -> float:
    """Fit each model size in turn into `decisions`. Return the last intercept, or NaN if a fit failed."""
    n, free = len(y), index_arrays[FREE]
    size, n_included, first_training_sample, intercept = int(np.int64(0)), int(np.int64(0)), int(np.int64(0)), np.nan
    for i in range(n):
        index_arrays[FEATURES_IN_ROW, i] = 0
    while y[first_training_sample] == 0:
        first_training_sample += 1
    for index in range(len(sizes)):
        for feature in range(n_included, sizes[index] if size else n_included):
            scratch[FACTOR, 0] = 0.0
            for k in range(1, size):
                scratch[FACTOR, k] = z[feature, free[k]]
            product = _compute_direction(inverse, scratch, index_arrays, size)
            _update_rank_one(inverse, scratch[DIRECTION], -1 / (1 - product), size)
        n_included = sizes[index]
        for _ in range(2):
            if not size:
                for i in range(n):
                    beta[i], index_arrays[IS_FREE, i] = 0.0, 0
                for i in range(inverse.shape[0]):
                    for j in range(inverse.shape[1]):
                        inverse[i, j] = 0.0
                _extend_gram_row(z, gram, scratch, index_arrays, first_training_sample, n_included)
                size = _reset_free_set(gram, inverse, index_arrays, first_training_sample)
            size = _solve_dual(z, n_included, y, cost, gram, inverse, beta, scratch, index_arrays, size)
            if size:
                break
        if not size:
            return np.nan
        intercept = _compute_intercept(y, cost, beta, scratch[GRADIENT])
        for i in range(n):
            decisions[index, i] = scratch[GRADIENT, i] + y[i] + intercept
    return intercept
