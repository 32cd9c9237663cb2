"""Log-likelihoods of the regression models, with their first two derivatives.

`x` is terms by rows, of which the first `p` and `n` are used. Each kernel adds to `score` and to the lower
triangle of `information`. Rows come sorted by stratum, then by descending time.
"""

import math

import numpy as np

from epiduck.common.arrays import Floats
from epiduck.udfs.core.jit import kernel

# Lets sums over rows be vectorised. Rows are in a fixed order, so results are still repeatable.
_REASSOCIATION_FLAGS = {"reassoc", "contract"}


@kernel(fastmath=_REASSOCIATION_FLAGS, no_cpython_wrapper=True)
def evaluate_glm_likelihood(
    binary: bool, n: int, p: int, x: Floats, y: Floats, eta: Floats, score: Floats, information: Floats
) -> float:
    """Logistic regression, or else least squares, whose value is minus half the residual sum of squares."""
    total, product = 0.0, 1.0
    weight = np.empty(n)
    for i in range(n):
        if binary:
            odds = math.exp(-abs(eta[i]))
            smaller = odds / (1 + odds)
            weight[i] = smaller * (1 - smaller)
            total += y[i] * eta[i] - max(eta[i], 0.0)
            product *= 1 + odds
            if product > 1e200:
                total, product = total - math.log(product), 1.0
            eta[i] = y[i] - 1 + smaller if eta[i] > 0 else y[i] - smaller
        else:
            weight[i] = 1.0
            eta[i] = y[i] - eta[i]
            total -= eta[i] * eta[i] / 2
    for j in range(p):
        summed = 0.0
        for i in range(n):
            summed += x[j, i] * eta[i]
        score[j] += summed
        for k in range(j + 1):
            summed = 0.0
            for i in range(n):
                summed += x[j, i] * x[k, i] * weight[i]
            information[j, k] += summed
    return total - math.log(product)


@kernel(fastmath=_REASSOCIATION_FLAGS)
def evaluate_cox_likelihood(
    efron: bool,
    n: int,
    p: int,
    x: Floats,
    y: Floats,
    time: Floats,
    stratum: Floats,
    eta: Floats,
    score: Floats,
    information: Floats,
) -> float:
    """Cox's partial likelihood. Leaves each row's expected number of events in `eta`.

    The information is Σ expected·x·x' minus the squares of the risk sets' means, so no matrix of sums
    is updated with the risk set.
    """
    sums, means, rows = np.empty((2, p)), np.empty((p, n)), np.empty((4, n))
    risk, hazard, tie_correction, rescale_factor = rows[0], rows[1], rows[2], rows[3]
    total, product, at_risk, reference_eta = 0.0, 1.0, 0.0, 0.0
    start = events = 0
    while start < n:
        end, tie_max_eta = start + 1, eta[start]
        while end < n and time[end] == time[start] and stratum[end] == stratum[start]:
            tie_max_eta = max(tie_max_eta, eta[end])
            end += 1
        # Risks are relative to a running maximum of eta, because exp(eta) overflows under separation.
        rescale_factor[start] = 1.0
        is_new_stratum = start == 0 or stratum[start] != stratum[start - 1]
        if is_new_stratum or tie_max_eta > reference_eta + 30:
            rescale_factor[start] = 0.0 if is_new_stratum else math.exp(reference_eta - tie_max_eta)
            reference_eta = tie_max_eta
            at_risk *= rescale_factor[start]
            for j in range(p):
                sums[0, j] = 0.0 if is_new_stratum else sums[0, j] * rescale_factor[start]
        tied, tied_risk = 0, 0.0
        for i in range(start, end):
            if i > start:
                rescale_factor[i] = 1.0
            hazard[i] = 0.0
            risk[i] = math.exp(eta[i] - reference_eta)
            at_risk += risk[i]
            for j in range(p):
                sums[0, j] += risk[i] * x[j, i]
            if y[i] > 0:
                for j in range(p):
                    sums[1, j] = (sums[1, j] if tied else 0.0) + risk[i] * x[j, i]
                tied, tied_risk, total = tied + 1, tied_risk + risk[i], total + eta[i] - reference_eta
        correction_sum = 0.0
        for event in range(tied):
            tie_fraction = event / tied if efron else 0.0
            inverse = 1 / (at_risk - tie_fraction * tied_risk)
            hazard[end - 1] += inverse
            correction_sum += tie_fraction * inverse
            for j in range(p):
                means[j, events] = (sums[0, j] - tie_fraction * sums[1, j]) * inverse
            events += 1
            product *= inverse
            if product < 1e-200:
                total, product = total + math.log(product), 1.0
        for i in range(start, end):
            tie_correction[i] = correction_sum * y[i]
        start = end
    cumulative = 0.0
    for i in range(n - 1, -1, -1):
        cumulative += hazard[i]
        eta[i] = risk[i] * (cumulative - tie_correction[i])
        cumulative *= rescale_factor[i]
    for j in range(p):
        summed = 0.0
        for i in range(n):
            summed += x[j, i] * (y[i] - eta[i])
        score[j] += summed
        for k in range(j + 1):
            summed = 0.0
            for i in range(n):
                summed += x[j, i] * x[k, i] * eta[i]
            for i in range(events):
                summed -= means[j, i] * means[k, i]
            information[j, k] += summed
    return total + math.log(product)


@kernel(no_cpython_wrapper=True)
def evaluate_conditional_likelihood(
    n: int, p: int, x: Floats, y: Floats, stratum: Floats, eta: Floats, score: Floats, information: Floats
) -> float:
    """The exact likelihood of which rows of each matched set are its cases, given how many are.

    Row by row, it keeps for each m the log of the summed odds of all m-subsets so far, and the mean and
    covariance of a subset's total x. Nothing can overflow in that form.
    """
    total, start = 0.0, 0
    log_sum, mean, covariance, deviation = np.empty(n + 1), np.empty((n + 1, p)), np.empty((n + 1, p * p)), np.empty(p)
    while start < n:
        end, cases = start, 0
        while end < n and stratum[end] == stratum[start]:
            cases += int(y[end])
            end += 1
        for m in range(cases + 1):
            log_sum[m] = -np.inf if m else 0.0
            for j in range(p):
                mean[m, j] = 0.0
                for k in range(p):
                    covariance[m, j * p + k] = 0.0
        for i in range(start, end):
            total += y[i] * eta[i]
            for m in range(min(cases, i - start + 1), max(cases - (end - i), 0), -1):
                log_sum_with_row = log_sum[m - 1] + eta[i]
                odds = math.exp(-abs(log_sum_with_row - log_sum[m]))
                probability = (1.0 if log_sum_with_row > log_sum[m] else odds) / (1 + odds)
                log_sum[m] = max(log_sum_with_row, log_sum[m]) + math.log1p(odds)
                for j in range(p):
                    deviation[j] = mean[m - 1, j] + x[j, i] - mean[m, j]
                    mean[m, j] += probability * deviation[j]
                    for k in range(j + 1):
                        flat_index = j * p + k
                        covariance[m, flat_index] += probability * (
                            covariance[m - 1, flat_index]
                            - covariance[m, flat_index]
                            + (1 - probability) * deviation[j] * deviation[k]
                        )
        total -= log_sum[cases]
        for j in range(p):
            for i in range(start, end):
                score[j] += y[i] * x[j, i]
            score[j] -= mean[cases, j]
            for k in range(j + 1):
                information[j, k] += covariance[cases, j * p + k]
        start = end
    return total
