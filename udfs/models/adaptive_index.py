"""Tuning and cross-validating an adaptive index: a risk score that counts how many chosen features are altered.

A method supplies a `Scorer`. Given a mask of training samples, it selects features and returns every
sample's score under each setting of its grid, such as the number of features and a threshold.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import combinations

import numpy as np

from epiduck.common.arrays import Bools, Floats, Ints
from epiduck.common.parallel import check_cancelled
from epiduck.udfs.models.roc import compute_auc, compute_roc_curve

# Maps a training mask to scores, settings × samples. Only the columns of held-out samples are read.
# NaN is a missing score. Ties in AUC go to the first setting, so list settings in order of preference.
type Scorer = Callable[[Bools], Floats]

# The weight of the tie-breaking term in a score: less than one feature in a million.
TIE_BREAK_WEIGHT = 1e-6


@dataclass(frozen=True)
class IndexTuning:
    """The best setting and its out-of-fold scores. Their AUC is optimistic, because they selected the setting."""

    setting: int
    auc: float
    scores: Floats
    # Scores above this are classified as cases.
    cutoff: float


def list_training_masks(fold: Ints, nested: bool) -> list[Bools]:
    """Return every mask that a Scorer will receive, so that one pass over the data can select features for all."""
    held_out_sets = [
        held_out_folds for size in range(1, 2 + nested) for held_out_folds in combinations(np.unique(fold), size)
    ]
    return [~np.isin(fold, held_out_folds) for held_out_folds in held_out_sets]


def tune_index(score: Scorer, is_case: Bools, fold: Ints, sample_mask: Bools | None = None) -> IndexTuning:
    """Select the setting whose out-of-fold scores have the highest AUC, using only the samples in `sample_mask`."""
    sample_mask = np.ones(len(fold), bool) if sample_mask is None else sample_mask
    pooled: Floats = np.empty((0, 0))
    for held_out_fold in np.unique(fold[sample_mask]):
        check_cancelled()
        scores = score(sample_mask & (fold != held_out_fold))
        if not pooled.size:
            pooled = np.full(scores.shape, np.nan)
        pooled[:, fold == held_out_fold] = scores[:, fold == held_out_fold]
    areas = np.array([compute_auc(row, is_case) for row in pooled])
    best = int(np.argmax(np.nan_to_num(areas, nan=-1)))
    return IndexTuning(best, float(areas[best]), pooled[best], _select_cutoff(pooled[best], is_case))


def cross_validate_index(score: Scorer, is_case: Bools, fold: Ints, nested: bool = True) -> tuple[Floats, Ints, Floats]:
    """Return each sample's out-of-fold score, with the setting and the cutoff that its fold used.

    If `nested`, a fold's setting is tuned on the other folds only. They are also the inner folds, so five folds need
    15 feature selections instead of 30. Otherwise one setting is tuned on the scores that are reported.
    """
    score_cache: dict[bytes, Floats] = {}

    def get_cached_scores(training: Bools) -> Floats:
        key = training.tobytes()
        if key not in score_cache:
            score_cache[key] = score(training)
        return score_cache[key]

    scores, settings, cutoffs = np.empty(len(fold)), np.empty(len(fold), np.int64), np.empty(len(fold))
    for held_out_fold in np.unique(fold):
        is_held_out = fold == held_out_fold
        tuning = tune_index(get_cached_scores, is_case, fold, ~is_held_out if nested else None)
        scores[is_held_out] = get_cached_scores(~is_held_out)[tuning.setting, is_held_out]
        settings[is_held_out], cutoffs[is_held_out] = tuning.setting, tuning.cutoff
    return scores, settings, cutoffs


def sum_top_features(values: Floats | Bools, n_top: Ints) -> Floats:
    """Sum ranked features × samples over the first `n_top` features (at most all), with a row per `n_top`."""
    sums = np.zeros((len(values) + 1, values.shape[1]))
    np.cumsum(values, axis=0, out=sums[1:])
    return sums[np.minimum(n_top, len(values))]


def break_ties(fraction: Floats, evidence: Floats) -> Floats:
    """Order equal fractions by `evidence` ≥ 0. A result depends on its sample only and stays in [0, 1]."""
    return fraction * (1 - TIE_BREAK_WEIGHT) + TIE_BREAK_WEIGHT * (1 - 1 / (1 + evidence))


def _select_cutoff(scores: Floats, is_case: Bools) -> float:
    """Return the midpoint of the adjacent scores that maximise balanced accuracy; the highest such pair on ties."""
    thresholds, sensitivity, specificity = compute_roc_curve(scores, is_case)
    gain = np.round(sensitivity + specificity, 12)
    if np.isnan(gain).any():
        return np.nan
    best = int(np.argmax(gain))
    return float(thresholds[max(best, 1) : best + 2].mean())
