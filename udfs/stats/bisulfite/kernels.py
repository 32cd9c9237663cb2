"""The fit of each site under every candidate covariance of the samples.

A fraction of n reads has the variance μ(1 − μ)(1 + (n − 1)φ)/n. One SIMD lane holds each candidate dispersion φ.
"""

import math
from typing import NamedTuple

import numpy as np

from epiduck.common.arrays import Floats, Ints
from epiduck.udfs.core.jit import kernel
from epiduck.udfs.core.simd import broadcast_scalar, load_row, select_if_greater, store_row

DISPERSIONS = np.r_[1e-4, 5e-4, 1.5e-3, np.geomspace(0.003, 0.7, 13)]
LANE_COUNT = len(DISPERSIONS)
# Each candidate's variance has a scaled inverse chi-square factor, which fills the gaps between DISPERSIONS. It has
# these degrees of freedom, and more where there are too few samples to resolve the gaps.
_MIN_SCALE_DF = 60.0
_ALIAS_TOLERANCE = 1e-9
# The columns of a site's summary.
MINOR_FRACTION, TERM_DF, RESIDUAL_DF, SAMPLE_COUNT = range(4)


class CandidateModels(NamedTuple):
    """Covariance structures, each of which is crossed with DISPERSIONS. The samples of a subject are adjacent."""

    basis: Floats  # samples × orthonormal columns, with the tested ones last
    covariate_count: int
    subject_starts: Ints
    groups: Ints  # by sample, numbered from 0
    working_dispersions: Floats  # by group; they weight the logistic fits, from which each candidate takes one step
    multipliers: Floats  # structures × groups: the factor on the dispersion
    correlations: Floats  # for each structure, the share of the dispersion that a subject's samples have in common


@kernel
def fit_sites(beta: Floats, depth: Floats, models: CandidateModels) -> tuple[Floats, Floats, Floats, Floats]:
    """Return each site's summary, and each candidate's restricted log likelihood, chi-square and last coefficient.

    A site that cannot be tested has a TERM_DF of 0. `beta` is overwritten with the fitted means, and `depth` with 0
    where a sample was not used.
    """
    basis, covariate_count = models.basis, models.covariate_count
    sample_count, size = basis.shape
    shape = (len(beta), len(models.correlations) * LANE_COUNT)
    summary = np.zeros((len(beta), 4))
    log_likelihood, chi_square, estimate = np.zeros(shape), np.zeros(shape), np.zeros(shape)
    weights, predictor, change = np.empty(sample_count), np.empty(sample_count), np.empty(sample_count)
    null_mean, full_mean = np.empty(sample_count), np.empty(sample_count)
    rows, normal_equations = np.empty((sample_count, size + 1)), np.empty((size + 1, size + 1))
    workspace, solution = np.empty(((size + 1) * (size + 2), LANE_COUNT)), np.empty((4, LANE_COUNT))
    group_sums = np.empty((len(models.working_dispersions), 3))
    for i in range(len(beta)):
        y, n = beta[i], depth[i]
        total_weight = mean = 0.0
        for j in range(sample_count):
            if not (n[j] >= 1 and 0 <= y[j] <= 1):
                y[j] = n[j] = 0.0
            weights[j] = n[j] / (1 + (n[j] - 1) * models.working_dispersions[models.groups[j]])
            total_weight += weights[j]
            mean += weights[j] * y[j]
            summary[i, SAMPLE_COUNT] += n[j] > 0
        mean /= total_weight
        summary[i, MINOR_FRACTION] = minor_fraction = min(mean, 1 - mean)
        if not minor_fraction > 1e-9:
            continue
        # Shrinkage by a quarter of a read keeps the fit finite where a group has no methylated read. Unlike a
        # pseudocount for each sample, it does not depend on the sample's depth.
        retained = 1 - 0.25 / (1 + minor_fraction * total_weight)
        for j in range(sample_count):
            y[j] = mean + retained * (y[j] - mean)
        predictor[:] = math.log(mean / (1 - mean))
        null_mean[:] = mean
        null_rank = _fit_logistic(y, weights, basis, covariate_count, predictor, null_mean, change, normal_equations)[0]
        # A batch with no methylated read is fitted exactly. Its samples would count as evidence of a low dispersion.
        excluded_count = 0
        for j in range(sample_count):
            is_at_bound = min(y[j] / mean, (1 - y[j]) / (1 - mean)) < 1 - retained + 1e-9
            if n[j] > 0 and is_at_bound and abs(y[j] - null_mean[j]) < 0.02 * y[j] * (1 - y[j]):
                n[j] = weights[j] = 0.0
                excluded_count += 1
        if excluded_count:
            null_rank = _fit_logistic(
                y, weights, basis, covariate_count, predictor, null_mean, change, normal_equations
            )[0]
        for j in range(sample_count):
            full_mean[j] = null_mean[j]
        rank, score, first_step, coefficient = _fit_logistic(
            y, weights, basis, size, predictor, full_mean, change, normal_equations
        )
        deviance = total_ratio = 0.0
        group_sums[:] = 0.0
        residual_df = summary[i, SAMPLE_COUNT] - excluded_count - rank
        for j in range(sample_count):
            null, full = null_mean[j], full_mean[j]
            if n[j] == 0:
                continue
            deviance += 2 * weights[j] * (full * math.log(full / null) + (1 - full) * math.log((1 - full) / (1 - null)))
            variance_ratio = full * (1 - full) / (null * (1 - null))
            total_ratio += variance_ratio
            group_sums[models.groups[j], 0] += 1
            group_sums[models.groups[j], 1] += variance_ratio
            group_sums[models.groups[j], 2] += 1 / n[j]
            spread = math.sqrt(null * (1 - null))
            for a in range(size):
                rows[j, a] = spread * basis[j, a]
            rows[j, size], y[j] = (y[j] - null) / spread, full
        summary[i, TERM_DF], summary[i, RESIDUAL_DF] = rank - null_rank, residual_df
        # The score statistic is too large in the tail at low counts, so it is rescaled to the likelihood ratio.
        statistic_scale = deviance / score if score > 1e-3 else 1.0
        # The residuals are standardised under the null hypothesis, so a group whose own mean is near 0 or 1 has small
        # ones at any dispersion. Each group's weight in the likelihood follows its fitted variance.
        mean_ratio = total_ratio / (residual_df + rank)
        residual_scale = 1 / (mean_ratio * retained**2)
        scale_df = _MIN_SCALE_DF * (1 + 25 / (1 + residual_df))
        total_df = scale_df + residual_df
        for structure in range(len(models.correlations)):
            _solve_candidates(rows, n, models, structure, workspace, solution)
            for lane in range(LANE_COUNT):
                index = structure * LANE_COUNT + lane
                squares = scale_df + residual_scale * solution[1, lane]
                total = solution[0, lane] + total_df * math.log(squares)
                for group in range(len(group_sums)):
                    count, ratio_sum, inverse_depth_sum = group_sums[group]
                    if count:
                        dispersion = DISPERSIONS[lane] * models.multipliers[structure, group]
                        variance = dispersion + (1 - dispersion) * inverse_depth_sum / count
                        total += (ratio_sum / mean_ratio - count) * math.log(variance)
                log_likelihood[i, index] = -0.5 * total
                # The chi-square with the tail probability of the F ratio.
                chi_square[i, index] = (total_df + (rank - null_rank) / 2 - 1) * math.log1p(
                    statistic_scale * solution[2, lane] / squares
                )
                estimate[i, index] = coefficient + solution[3, lane] - first_step
    return summary, log_likelihood, chi_square, estimate


@kernel
def _fit_logistic(
    y: Floats,
    weights: Floats,
    basis: Floats,
    size: int,
    predictor: Floats,
    mean: Floats,
    change: Floats,
    system: Floats,
) -> tuple[int, float, float, float]:
    """Update `predictor` and `mean` to the fit on the first `size` columns of `basis`, by Newton's method.

    Returns the rank, the score statistic at the start, and the last coefficient's first step and total change.
    """
    rank, score, first_step, coefficient = 0, 0.0, 0.0, 0.0
    for iteration in range(60):
        system[:] = 0.0
        for j in range(len(y)):
            information, residual = weights[j] * mean[j] * (1 - mean[j]), weights[j] * (y[j] - mean[j])
            for a in range(size):
                system[size, a] += residual * basis[j, a]
                for b in range(a + 1):
                    system[a, b] += information * basis[j, a] * basis[j, b]
        rank, decrement = 0, 0.0
        for a in range(size):
            pivot = system[a, a]
            for b in range(a):
                pivot -= system[a, b] ** 2
            is_estimable = pivot > _ALIAS_TOLERANCE * system[a, a] + 1e-20
            rank += is_estimable
            system[a, a] = math.sqrt(pivot) if is_estimable else math.inf
            for c in range(a + 1, size + 1):
                for b in range(a):
                    system[c, a] -= system[c, b] * system[a, b]
                system[c, a] /= system[a, a]
            decrement += system[size, a] ** 2
        for a in range(size - 1, -1, -1):
            for c in range(a + 1, size):
                system[size, a] -= system[c, a] * system[size, c]
            system[size, a] /= system[a, a]
        if iteration == 0:
            score, first_step = decrement, system[size, size - 1]
        if decrement < 1e-10:
            break
        max_change = 0.0
        for j in range(len(y)):
            change[j] = 0.0
            for a in range(size if weights[j] else 0):
                change[j] += basis[j, a] * system[size, a]
            max_change = max(max_change, abs(change[j]))
        step = min(1.0, 2 / max_change)
        coefficient += step * system[size, size - 1]
        for j in range(len(y)):
            predictor[j] += step * change[j]
            mean[j] = 1 / (1 + math.exp(-min(max(predictor[j], -25.0), 25.0)))
        if decrement < 1e-5:
            break
    return rank, score, first_step, coefficient


@kernel
def _solve_candidates(
    rows: Floats, depth: Floats, models: CandidateModels, structure: int, workspace: Floats, solution: Floats
) -> None:
    """Regress the last column of `rows` on the others by generalised least squares, at each of DISPERSIONS.

    The rows of `solution` become the log determinant of the restricted likelihood, the residual sum of squares,
    the tested columns' sum of squares, and the last coefficient.
    """
    width, starts, correlation = rows.shape[1], models.subject_starts, models.correlations[structure]
    sums = width * width
    zero, one = broadcast_scalar(rows, 0.0), broadcast_scalar(rows, 1.0)
    for lane in range(LANE_COUNT):
        solution[0, lane], solution[1, lane] = 0.0, DISPERSIONS[lane]
    dispersions, determinant, factor_count = load_row(solution, 1), one, 0
    for index in range(sums + width):
        store_row(workspace, index, zero)
    for subject in range(len(starts) - 1):
        subject_weight = zero
        for j in range(starts[subject], starts[subject + 1]):
            if depth[j] == 0:
                continue
            multiplier = models.multipliers[structure, models.groups[j]]
            slope = broadcast_scalar(rows, multiplier * (1 - 1 / depth[j] - correlation))
            variance = broadcast_scalar(rows, 1 / depth[j]) + slope * dispersions
            weight, loading = one / variance, broadcast_scalar(rows, math.sqrt(multiplier))
            subject_weight = subject_weight + weight * loading * loading
            for a in range(width):
                weighted = weight * broadcast_scalar(rows, rows[j, a])
                store_row(workspace, sums + a, load_row(workspace, sums + a) + weighted * loading)
                for b in range(a + 1):
                    product = weighted * broadcast_scalar(rows, rows[j, b])
                    store_row(workspace, a * width + b, load_row(workspace, a * width + b) + product)
            determinant, factor_count = determinant * variance, factor_count + 1
            # The product is moved into the logarithm before it can underflow.
            if factor_count % 32 == 0:
                store_row(solution, 1, determinant)
                _add_logarithms(solution)
                determinant = one
        if correlation > 0:
            # The Sherman–Morrison update for the subject's effect.
            shared = broadcast_scalar(rows, correlation) * dispersions
            inflation = one + shared * subject_weight
            determinant, shrinkage = determinant * inflation, shared / inflation
            for a in range(width - 1, -1, -1):
                weighted = shrinkage * load_row(workspace, sums + a)
                for b in range(a + 1):
                    product = weighted * load_row(workspace, sums + b)
                    store_row(workspace, a * width + b, load_row(workspace, a * width + b) - product)
                store_row(workspace, sums + a, zero)
    for a in range(width):
        store_row(workspace, sums + a, load_row(workspace, a * width + a))
    explained = coefficient = zero
    for a in range(width - 1):
        pivot = load_row(workspace, a * width + a)
        threshold = load_row(workspace, sums + a) * broadcast_scalar(rows, _ALIAS_TOLERANCE)
        threshold = threshold + broadcast_scalar(rows, 1e-20)
        inverse = select_if_greater(pivot, threshold, one / pivot, zero)
        determinant = determinant * select_if_greater(pivot, threshold, pivot, one)
        if a % 16 == 15:
            store_row(solution, 1, determinant)
            _add_logarithms(solution)
            determinant = one
        for c in range(a + 1, width):
            coefficient = load_row(workspace, c * width + a) * inverse
            for b in range(a + 1, c + 1):
                product = coefficient * load_row(workspace, b * width + a)
                store_row(workspace, c * width + b, load_row(workspace, c * width + b) - product)
        if a >= models.covariate_count:
            explained = explained + coefficient * load_row(workspace, (width - 1) * width + a)
    store_row(solution, 1, determinant)
    _add_logarithms(solution)
    store_row(solution, 1, load_row(workspace, sums - 1))
    store_row(solution, 2, explained)
    store_row(solution, 3, coefficient)


@kernel
def _add_logarithms(solution: Floats) -> None:
    for lane in range(LANE_COUNT):
        solution[0, lane] += math.log(solution[1, lane])


@kernel
def average_candidates(
    log_posterior: Floats, chi_square: Floats, estimate: Floats, df: Floats, dispersions: Floats
) -> Floats:
    """Return each site's posterior mean p-value, chi-square, estimate and dispersion, as four columns."""
    averages = np.zeros((len(df), 4))
    for i in range(len(df)):
        largest, total = -math.inf, 0.0
        for index in range(len(dispersions)):
            largest = max(largest, log_posterior[i, index])
        for index in range(len(dispersions)):
            weight = math.exp(log_posterior[i, index] - largest)
            total += weight
            if weight > 1e-9 * averages[i, 0]:
                averages[i, 0] += weight * _compute_chi_square_tail(chi_square[i, index], int(df[i]))
            averages[i, 1] += weight * chi_square[i, index]
            averages[i, 2] += weight * estimate[i, index]
            averages[i, 3] += weight * dispersions[index]
        for column in range(4):
            averages[i, column] /= total if df[i] > 0 else math.nan
    return averages


@kernel
def _compute_chi_square_tail(x: float, df: int) -> float:
    root = math.sqrt(x / 2)
    tail = math.erfc(root) if df % 2 else 0.0
    if df > 1:
        term = math.exp(-x / 2) * (2 * root / math.sqrt(math.pi) if df % 2 else 1.0)
        for order in range(2 + df % 2, df + 1, 2):
            tail += term
            term *= x / order
    return tail
