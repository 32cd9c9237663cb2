"""Nested cross-validation of a linear SVM on the top-ranked features (Larsen et al. 2013)."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from epiduck.common.arrays import Bools, Floats, Ints
from epiduck.common.messages import EpiduckError
from epiduck.common.parallel import check_cancelled, parallel_map, split_range
from epiduck.udfs.models.feature_ranking import WelchRanking
from epiduck.udfs.models.svm import SvmSolver
lazy from epiduck.udfs.stats.regression.fitting import fit_logistic

# Approximate number of samples, summed over fits, in one solver call. Cancellation is checked between calls.
_BATCH_SAMPLES = 4096
MAX_FOLDS, MAX_SAMPLES = 500, 3000


@dataclass(frozen=True)
class StandardisedMatrix:
    """A matrix standardised per feature over all samples, in both layouts.

    No label is used, and each fit standardises its features again on its training samples.
    """

    by_feature: Floats
    by_sample: Floats
    mean: Floats
    sd: Floats

    @classmethod
    def from_values(cls, values: Floats) -> StandardisedMatrix:
        missing = np.isnan(values)
        scaled, n_present = np.ascontiguousarray(np.where(missing, 0.0, values)), values.shape[1] - missing.sum(axis=1)
        mean = scaled.sum(axis=1) / n_present
        scaled -= mean[:, None]
        scaled[missing] = 0
        sd = np.sqrt(np.einsum("ij,ij->i", scaled, scaled) / (n_present - 1))
        scaled /= sd[:, None]
        scaled[missing] = np.nan
        return cls(scaled, scaled.T.copy(), mean, sd)


@dataclass(frozen=True)
class SvmTuningResult:
    """Cross-validated decision values of one training set, as model sizes by samples."""

    decisions: Floats
    is_case: Bools

    @cached_property
    def true_positives(self) -> Ints:
        return np.asarray((self.decisions[:, self.is_case] > 0).sum(axis=1))

    @cached_property
    def true_negatives(self) -> Ints:
        return np.asarray((self.decisions[:, ~self.is_case] <= 0).sum(axis=1))

    @cached_property
    def accuracy(self) -> Floats:
        """Balanced accuracy per model size, as a single division of integers so that ties are exact."""
        n_case, n_control = int(self.is_case.sum()), int((~self.is_case).sum())
        return (self.true_positives * n_control + self.true_negatives * n_case) / (2 * n_case * n_control)

    @property
    def best_index(self) -> int:
        return int(np.argmax(self.accuracy))

    def fit_platt(self) -> Floats:
        """Fit the intercept and slope that map a decision value at the best size to log odds (Platt 1999)."""
        n_case, n_control = self.is_case.sum(), (~self.is_case).sum()
        targets = np.where(self.is_case, (n_case + 1) / (n_case + 2), 1 / (n_control + 2))
        return fit_logistic(self.decisions[self.best_index], targets)


@dataclass(frozen=True)
class SvmPredictions:
    n_features: Floats
    inner_balanced_accuracy: Floats
    decision: Floats
    log_odds: Floats
    # Adjusted to equal numbers of cases and controls in training.
    adjusted_log_odds: Floats


def validate_problem_size(fold: Ints) -> None:
    """Raise if the fold assignment `fold` has more than MAX_SAMPLES samples or MAX_FOLDS folds."""
    if len(fold) > MAX_SAMPLES:
        raise EpiduckError(
            f"The SVM supports at most {MAX_SAMPLES:,} samples; got {len(fold):,}. Pass a smaller sheet."
        )
    if fold.max(initial=0) >= MAX_FOLDS:
        raise EpiduckError(f"The SVM supports at most {MAX_FOLDS} folds; got {fold.max() + 1:,}. Pass folds := 10.")


class NestedSvm:
    """One labelling of the samples, with their fold assignment and the candidate model sizes."""

    def __init__(self, matrix: StandardisedMatrix, is_case: Bools, fold: Ints, sizes: Ints, cost: float) -> None:
        self.matrix, self.is_case, self.fold, self.sizes, self.cost = matrix, is_case, fold, sizes, cost
        self.ranking = WelchRanking(matrix.by_sample, is_case)
        self._labels = np.where(is_case, 1.0, -1.0)
        self._fold_masks = np.arange(fold.max() + 1)[:, None] == fold

    def create_solver(self) -> SvmSolver:
        return SvmSolver(int(self.sizes[-1]), len(self.fold), self.cost)

    def fit(
        self, solver: SvmSolver, held_out: Bools, features: Ints | None = None, sizes: Ints | None = None
    ) -> Floats:
        """Return decision values, sizes by samples. `features` defaults to the training samples' ranking."""
        sizes = self.sizes if sizes is None else sizes
        features = self.ranking.select_top(held_out, sizes[-1]) if features is None else features
        return np.asarray(self._fit_batch(solver, held_out[None], features[None], sizes)[0])

    def _fit_batch(self, solver: SvmSolver, held_out: Bools, features: Ints, sizes: Ints) -> Floats:
        """As `fit`, for each row of `held_out` and of `features`."""
        y, decisions = np.where(held_out, 0.0, self._labels), []
        for batch in split_range(len(y), max(_BATCH_SAMPLES // len(self.fold), 1)):
            check_cancelled()
            decisions.append(solver.fit(self.matrix.by_feature, features[batch], y[batch], sizes))
            if np.isnan(solver.intercept):
                raise EpiduckError(f"The SVM did not converge with cost := {self.cost:g}; reduce cost.")
        return np.concatenate(decisions)

    def tune_size(self, rerank: bool) -> SvmTuningResult:
        """Cross-validate every size on all samples."""
        features = None if rerank else self.ranking.select_top(np.zeros(len(self.fold), bool), self.sizes[-1])
        decisions = np.empty((len(self.sizes), len(self.fold)))
        fits = parallel_map(
            lambda held_out: self.fit(self.create_solver(), held_out, features),
            list(self._fold_masks),
            "Selecting features",
        )
        for held_out, fitted in zip(self._fold_masks, fits, strict=True):
            decisions[:, held_out] = fitted[:, held_out]
        return SvmTuningResult(decisions, self.is_case)

    def predict(self, rerank: bool) -> SvmPredictions:
        """Predict each sample with a model that was ranked, sized, fitted and calibrated without its fold."""
        folds = range(len(self._fold_masks))
        if rerank:
            # Holding out folds u and v gives v's inner decision for u, and u's for v.
            grid = np.empty((len(folds), len(self.sizes), len(self.fold)))
            fits = parallel_map(self._fit_with_later_folds, folds, "Nested SVM")
            for outer, (later_decisions, outer_decisions) in enumerate(fits):
                grid[outer][:, self.fold >= outer] = later_decisions
                grid[outer:, :, self._fold_masks[outer]] = outer_decisions
            decisions_by_fold = list(grid)
        else:
            decisions_by_fold = list(parallel_map(self._fit_with_fixed_ranking, folds, "Nested SVM"))
        results = np.empty((5, len(self.fold)))
        for held_out, decisions in zip(self._fold_masks, decisions_by_fold, strict=True):
            tuning = SvmTuningResult(decisions[:, ~held_out], self.is_case[~held_out])
            intercept, slope = tuning.fit_platt()
            decision = decisions[tuning.best_index, held_out]
            log_odds = intercept + slope * decision
            prior = np.log(tuning.is_case.sum() / (~tuning.is_case).sum())
            results[:2, held_out] = [[self.sizes[tuning.best_index]], [tuning.accuracy[tuning.best_index]]]
            results[2:, held_out] = decision, log_odds, log_odds - prior
        return SvmPredictions(*results)

    def _fit_with_later_folds(self, outer: int) -> tuple[Floats, Floats]:
        """Hold out `outer` with each fold >= `outer`. Return the decision values of that fold and of `outer`."""
        outer_mask = self._fold_masks[outer]
        inner_masks = self._fold_masks[outer:]
        later_samples = np.flatnonzero(self.fold >= outer)
        features = self.ranking.select_top_batch(outer_mask, inner_masks, self.sizes[-1])
        fits = self._fit_batch(self.create_solver(), outer_mask | inner_masks, features, self.sizes)
        return fits[self.fold[later_samples] - outer, :, later_samples].T, fits[:, :, outer_mask]

    def _fit_with_fixed_ranking(self, outer: int) -> Floats:
        """Decision values with `outer` and the sample's fold held out, on features ranked once without `outer`."""
        solver, outer_mask = self.create_solver(), self._fold_masks[outer]
        features = np.tile(self.ranking.select_top(outer_mask, self.sizes[-1]), (len(self._fold_masks), 1))
        # These inner scores are inflated and reach 1 at small sizes, where larger models cannot improve on them.
        for sizes in (self.sizes[:2], self.sizes[:7], self.sizes):
            fits = self._fit_batch(solver, outer_mask | self._fold_masks, features, sizes)
            decisions: Floats = fits[self.fold, :, np.arange(len(self.fold))].T
            tuning = SvmTuningResult(decisions[:, ~outer_mask], self.is_case[~outer_mask])
            if len(sizes) == len(self.sizes) or tuning.accuracy.max() == 1:
                break
        return decisions
