"""The Gaussian, mixture and Mendelian fits of a block of probes."""

import math
from collections.abc import Collection, Sequence

import numpy as np

from epiduck.common.arrays import Floats, Ints
from epiduck.genomics.pedigrees import Pedigree, select_with_ancestors, trim_pedigree
from epiduck.udfs.heritability import circuit, em

PARAMETERS = ("mu0", "sd0", "mu1", "sd1")
COLUMNS = (
    *("code", "n", "ll_null", "mu_null", "sd_null"),
    *(f"{name}_{model}" for model in ("mendel", "mix") for name in ("ll", *PARAMETERS)),
)
MIN_VALUE_COUNT = 5
REASONS = (None, f"fewer than {MIN_VALUE_COUNT} people have a value", "constant", "every start collapsed to a spike")

# Quantile ranges that initialise group 1. Each is also used reflected.
_START_QUANTILE_RANGES = (
    *((0, 0), (0, 0.02), (0, 0.1), (0, 0.25), (0, 0.6)),
    *((0.025, 0.075), (0.05, 0.15), (0.15, 0.25), (0.35, 0.45), (0.2, 0.6)),
)
# Each round of the search: (number of updates, number of best fits retained).
_ROUNDS = ((3, 8), (4, 2))
_FINAL_STEPS = 60
_TOLERANCE = 3e-4


def fit_models(m_values: Floats, mendelian: circuit.Circuit, frequency: float, min_sd: float, paper: bool) -> Floats:
    """Fit the three models to each row of `m_values`. The result is probes by COLUMNS."""
    is_finite = np.isfinite(m_values)
    n = is_finite.sum(axis=1)
    with np.errstate(invalid="ignore"):
        mean = m_values.sum(axis=1, where=is_finite) / n
        centred = np.where(is_finite, m_values - mean[:, None], np.nan)
        sd = np.sqrt(np.square(centred).sum(axis=1, where=is_finite) / n)
    code = np.select([n < MIN_VALUE_COUNT, sd <= 1e-9 * np.abs(mean)], [1, 2], 0)
    results = np.full((len(n), len(COLUMNS)), np.nan)
    results[:, 0], results[:, 1] = code, n
    if not (usable := code == 0).any():
        return results
    n, mean, sd = n[usable], mean[usable], sd[usable]
    z = centred[usable] / sd[:, None]
    offset = -n * (np.log(sd) + math.log(2 * math.pi) / 2)
    columns = [offset - n / 2, mean, sd]
    weights = 0.0, frequency * (1 - frequency)
    if paper:
        limits = np.column_stack([n, 0 * sd, 0.001 / sd])
        ends = [
            em.run_em(mendelian, w, z, limits, _build_paper_starts(mean, sd, w > 0), 200, False)[0] for w in weights
        ]
    else:
        limits = np.column_stack([n, bound_min_sd(min_sd, sd) / sd, np.full(len(n), _TOLERANCE)])
        ends = _search_maxima(mendelian, weights, z.astype(np.float32), limits)
    for weight, end in zip(weights, ends, strict=True):
        loglik = em.run_em(mendelian, weight, z, limits, end, 1)[1]
        best = _select_best_fits(end, loglik, 1)[:, 0] * sd[:, None]
        best[:, ::2] += mean[:, None]
        columns += [np.where(np.isnan(best[:, 0]), np.nan, loglik.max(axis=1) + offset), *best.T]
    results[usable, 2:] = np.column_stack(columns)
    results[usable & np.isnan(results).any(axis=1), 0] = 3
    return results


def bound_min_sd(min_sd: float, sd: Floats) -> Floats:
    """Return the minimum sd of a group at probes whose overall sd is `sd`."""
    return np.asarray(np.clip(min_sd, 0.002 * sd, 0.25 * sd))


def _build_paper_starts(mean: Floats, sd: Floats, mixture: bool) -> Floats:
    one, low, high = np.ones(len(sd)), (-2 - mean) / sd, (2 - mean) / sd
    first = [0 * one, one, mixture * 0.01 / sd, (1 + mixture * 0.01) * one]
    return np.array([first, [low, 1 / sd, high, 1 / sd], [high, 1 / sd, low, 1 / sd]]).transpose(2, 0, 1)


def _select_best_fits(fits: Floats, loglik: Floats, count: int) -> Floats:
    order = np.argsort(-loglik, axis=1, kind="stable")[:, :count]
    probes = np.arange(len(fits))[:, None]
    return np.where(np.isfinite(loglik[probes, order, None]), fits[probes, order], np.nan)


def _search_maxima(mendelian: circuit.Circuit, weights: Sequence[float], z: em.Values, limits: Floats) -> list[Floats]:
    """Search for each model's global maximum: a few updates from many starts, then more from the best."""
    starts, best_fits = _build_starts(z, limits[:, em.COUNT].astype(np.int64), limits[:, em.MIN_SD]), []
    for weight in weights:
        fits = starts
        for steps, retained_count in _ROUNDS:
            fits = _select_best_fits(*em.run_em(mendelian, weight, z, limits, fits, steps), retained_count)
        best_fits.append(fits)
    # Each model also starts from the other's best fit, so that Δl never depends on a maximum that only one found.
    pairs = [np.concatenate([model_fits, other[:, :1]], axis=1) for model_fits, other in (best_fits, best_fits[::-1])]
    return [
        _select_best_fits(*em.run_em(mendelian, w, z, limits, fits, _FINAL_STEPS), 1)
        for w, fits in zip(weights, pairs, strict=True)
    ]


def _build_starts(z: em.Values, n: Ints, min_sd: Floats) -> Floats:
    ordered = np.nan_to_num(np.sort(z, axis=1), copy=False).astype(np.float64)
    sums, squares = np.zeros((2, len(z), z.shape[1] + 1))
    np.cumsum(ordered, axis=1, out=sums[:, 1:])
    np.cumsum(ordered * ordered, axis=1, out=squares[:, 1:])
    count, probes, below = n[:, None], np.arange(len(z))[:, None], np.arange(1, z.shape[1])
    first, last = (np.rint(count * edge).astype(np.int64) for edge in np.transpose(_START_QUANTILE_RANGES))
    # One more range ends at the cut that maximises the between-group variance.
    cut = 1 + np.argmax(sums[:, 1:-1] ** 2 / np.maximum(below * (count - below), 1), axis=1)[:, None]
    last = np.maximum(last, first + 1)
    first, last = np.hstack([first, count - last, 0 * cut, cut]), np.hstack([last, count - first, cut, count])
    size, total, square = last - first, *(run[probes, last] - run[probes, first] for run in (sums, squares))
    starts = np.empty((len(z), first.shape[1] + 2, 4))
    for offset, (people, summed, squared) in ((0, (count - size, -total, count - square)), (2, (size, total, square))):
        starts[:, 2:, offset] = summed / people
        starts[:, 2:, offset + 1] = np.sqrt(np.maximum(squared / people - (summed / people) ** 2, min_sd[:, None] ** 2))
    # Group 1 as the two tails around a narrow group 0.
    lower, middle, upper = ordered[probes, (count * np.arange(1, 4) // 4).astype(np.int64)].T
    starts[:, :2] = [0, 0.4, 0, 1.5]
    starts[:, 0, 0], starts[:, 0, 1] = middle, np.maximum((upper - lower) / 1.35, min_sd)
    return starts


def compute_log_densities(m_values: Floats, parameters: Floats) -> tuple[Floats, Floats]:
    """Return each value's non-carrier log density and its log λ, 0 if missing. `parameters` is by probe."""
    means, sds = parameters.T[::2, :, None], parameters.T[1::2, :, None]
    logs = np.where(
        np.isfinite(m_values), -(((m_values - means) / sds) ** 2) / 2 - np.log(sds * math.sqrt(2 * math.pi)), 0
    )
    return logs[0], logs[1] - logs[0]


def impute_trimmed(pedigree: Pedigree, typed: Collection[int], probabilities: Floats) -> None:
    """Impute as heritEWAS does: a trimmed ancestor gets half their child's value, others their parents' mean."""
    for family in pedigree.families:
        retained = trim_pedigree(
            family.parents, {genome for person, genome in family.genome.items() if person in typed}
        )
        value = {genome: probabilities[:, person] for person, genome in family.genome.items() if genome in retained}
        # An unknown mate has no value, and no descendant but their one child to need it.
        for child, pair in reversed(list(select_with_ancestors(family.parents, retained).items())):
            value |= {parent: value[child] / 2 for parent in pair if parent not in retained}
        for genome, pair in family.parents.items():
            if genome not in value and genome not in retained:
                value[genome] = sum((value[parent] / 2 for parent in pair), np.zeros(len(probabilities)))
        for person, genome in family.genome.items():
            probabilities[:, person] = value[genome]
