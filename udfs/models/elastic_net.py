"""The nested elastic net: screening, fitting and tuning, each from training samples alone."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa
from scipy.special import expit

from epiduck.common.arrays import Bools, Floats, Ints, find_distinct_rows
from epiduck.common.parallel import parallel_map
from epiduck.genomics.matrix import Matrix
from epiduck.udfs.models.adaptive_index import list_training_masks
from epiduck.udfs.models.elastic_net_path import compute_balanced_weights, fit_penalty_path
from epiduck.udfs.stats.moments import compute_group_moments

# Penalties as fractions of the smallest penalty that selects no feature.
PENALTY_FRACTIONS = np.geomspace(1, 0.01, 20)


@dataclass(frozen=True)
class LogisticScorer:
    """Log odds as `intercept` + Σ weight × (value - centre), where a missing value adds nothing."""

    weights: Floats
    centres: Floats
    intercept: float

    def score_samples(self, values: Floats, min_present: float) -> tuple[Floats, Ints]:
        """For features × samples, each sample's probability and how many of the weighted features it has."""
        used = self.weights != 0
        # With a sample's terms contiguous, their sum is bitwise identical in any batch.
        terms = np.ascontiguousarray(((values[used] - self.centres[used, None]) * self.weights[used, None]).T)
        present = np.isfinite(terms)
        probability = expit(self.intercept + np.where(present, terms, 0).sum(axis=1))
        n_present = present.sum(axis=1)
        return np.where(n_present >= min_present * used.sum(), probability, np.nan), n_present


@dataclass(frozen=True)
class ElasticNetFoldModel:
    # The model's features, as rows of `NestedElasticNet.values`.
    rows: Ints
    linear: LogisticScorer
    alpha: float
    penalty_share: float


@dataclass(frozen=True)
class NestedElasticNet:
    """The features that pass screening in any training set, sorted by key, and the model fitted without each fold."""

    features: pa.Table
    values: Floats
    models: list[ElasticNetFoldModel]

    def average_models(self) -> LogisticScorer:
        """The model whose log odds are the mean of the folds'."""
        weights, centres = np.zeros(len(self.values)), np.nanmean(self.values, axis=1)
        intercept = 0.0
        for model in self.models:
            linear = model.linear
            weights[model.rows] += linear.weights
            intercept += linear.intercept + float(linear.weights @ (centres[model.rows] - linear.centres))
        return LogisticScorer(weights / len(self.models), centres, intercept / len(self.models))


def fit_nested_elastic_net(
    source: Matrix, value: str, is_case: Bools, fold: Ints, alphas: Sequence[float], max_features: int
) -> NestedElasticNet:
    """A fold's alpha and penalty minimise the deviance when each other fold is also held out."""
    training_masks = list_training_masks(fold, nested=True)
    # A training set's groups are unions of cells, where a cell is one group's samples in one fold.
    _, first, cell = np.unique(2 * fold + is_case, return_index=True, return_inverse=True)
    members = np.array(
        [[selection[first] & (is_case[first] == side) for selection in training_masks] for side in (False, True)]
    )
    screening_scores = source.apply(
        partial(_compute_screening_scores, cell, members.astype(np.float64)), value, label="Screening features"
    )
    screened = [_select_top_features(scores, source.features, max_features) for scores in screening_scores.T]
    source = source.take_features(screened_rows := np.unique(np.concatenate(screened)))
    features, rank = find_distinct_rows(source.features)
    values = source.load(value)[np.argsort(rank)]
    values[np.isinf(values)] = np.nan
    rows = [np.sort(rank[np.searchsorted(screened_rows, selection)]) for selection in screened]

    n_folds = fold.max() + 1
    inner_tasks = [(set_index, alpha) for set_index in range(n_folds, len(training_masks)) for alpha in alphas]
    scaled = {
        set_index: _standardise_features(values[rows[set_index]], training_masks[set_index])[0]
        for set_index in range(n_folds, len(training_masks))
    }
    inner_log_odds = parallel_map(
        lambda item: _predict_held_out_log_odds(scaled[item[0]], is_case, training_masks[item[0]], item[1]),
        inner_tasks,
        "Tuning",
    )
    # By outer fold, alpha, penalty and sample. The samples of the outer fold itself stay at 0.
    log_odds = np.zeros((n_folds, len(alphas), len(PENALTY_FRACTIONS), len(fold)))
    for (set_index, alpha), path_log_odds in zip(inner_tasks, inner_log_odds, strict=True):
        first, second = np.unique(fold[~training_masks[set_index]])
        for outer, inner_fold in ((first, second), (second, first)):
            log_odds[outer, alphas.index(alpha)][:, fold == inner_fold] = path_log_odds[
                :, fold[~training_masks[set_index]] == inner_fold
            ]

    def fit_outer_fold(outer: int) -> ElasticNetFoldModel:
        training = training_masks[outer]
        losses = np.logaddexp(0, np.where(is_case, -1, 1) * log_odds[outer])[..., training]
        deviance = (losses * compute_balanced_weights(is_case[training])).sum(axis=2)
        alpha_index, penalty_index = divmod(int(np.argmin(deviance)), len(PENALTY_FRACTIONS))
        x, centres, scales = _standardise_features(values[rows[outer]], training)
        fit = fit_penalty_path(
            x.compress(training, axis=1), is_case[training], alphas[alpha_index], PENALTY_FRACTIONS[: penalty_index + 1]
        )[-1]
        return ElasticNetFoldModel(
            rows[outer],
            LogisticScorer(fit[:-1] / scales, centres, fit[-1]),
            alphas[alpha_index],
            PENALTY_FRACTIONS[penalty_index],
        )

    return NestedElasticNet(features, values, list(parallel_map(fit_outer_fold, range(n_folds), "Fitting")))


def _compute_screening_scores(cell: Ints, members: Floats, rows: slice, block: Floats) -> Floats:
    """For each training set, a feature's squared standardised difference in group means; -1 if it is unusable.

    `members` is groups × training sets × cells, 1 or 0.
    """
    block[np.isinf(block)] = np.nan
    counts, means, squares = (np.nan_to_num(moment.T) for moment in compute_group_moments(block, cell))
    n, sums, squares = (members @ moment for moment in (counts, counts * means, squares + counts * means**2))
    with np.errstate(invalid="ignore", divide="ignore"):
        mean = sums / n
        squared_difference, total = (mean[1] - mean[0]) ** 2, n[0] + n[1]
        separation = squared_difference / (
            np.maximum(squares - sums * mean, 0).sum(axis=0) / total + squared_difference / 4
        )
    # The fit imputes missing values with the mean, so the score is scaled by the fraction present.
    present_fraction = total / (members.sum(axis=0) @ np.bincount(cell))[:, None]
    # A smaller difference is rounding error in a constant feature.
    return np.where(
        (present_fraction > 0.5) & (squared_difference > 1e-14 * mean[0] ** 2), separation * present_fraction, -1
    ).T


def _select_top_features(scores: Floats, keys: pa.Table, count: int) -> Ints:
    """The `count` usable features with the highest `scores`, with ties ordered by key."""
    count = min(count, len(scores))
    candidates = np.flatnonzero(scores >= max(np.partition(scores, -count)[-count], 0))
    return candidates[np.lexsort((find_distinct_rows(keys.take(candidates))[1], -scores[candidates]))[:count]]


def _standardise_features(values: Floats, training: Bools) -> tuple[Floats, Floats, Floats]:
    """All samples on the training samples' scale, with 0 for missing; then the centres and scales."""
    centres = np.nanmean(values[:, training], axis=1)
    centred = np.nan_to_num(values - centres[:, None])
    scales = np.sqrt((centred[:, training] ** 2).mean(axis=1))
    return centred / scales[:, None], centres, scales


def _predict_held_out_log_odds(x: Floats, is_case: Bools, training: Bools, alpha: float) -> Floats:
    """Penalties × held-out samples. Tuning needs no more than glmnet's tolerance."""
    path = fit_penalty_path(x.compress(training, axis=1), is_case[training], alpha, PENALTY_FRACTIONS, 1e-7)
    # For a product this small, einsum is faster than starting BLAS threads.
    return np.asarray(np.einsum("pf,sf->ps", path[:, :-1], x.T[~training]) + path[:, -1:])
