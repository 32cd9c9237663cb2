"""Feature ranking by Welch's t, with held-out samples excluded."""

import numpy as np

from epiduck.common.arrays import Bools, Floats, Ints
from epiduck.udfs.core.jit import kernel

# Features per block, chosen so that the class sums stay in the L1 cache.
_BLOCK_SIZE = 256
# Holding out one more sample rarely reduces the t² of the last selected feature below this fraction.
_THRESHOLD_FACTOR = 0.85


class WelchRanking:
    """Per-class counts, sums and sums of squares, from which held-out samples are subtracted.

    `values` is samples by features, with NaN for missing. Standardise it to mean 0 and variance 1, which leaves t
    unchanged and keeps the subtraction accurate.
    """

    def __init__(self, values: Floats, is_case: Bools) -> None:
        self.values, self.is_case = values, is_case
        sums, extremes = [], []
        for class_values in (values[~is_case], values[is_case]):
            present = ~np.isnan(class_values)
            extremes += [np.fmin.reduce(class_values, initial=np.inf), np.fmax.reduce(class_values, initial=-np.inf)]
            class_values[~present] = 0
            sums += [present.sum(axis=0), class_values.sum(axis=0), np.einsum("ij,ij->j", class_values, class_values)]
        self._sums, self._extremes = np.array(sums), np.array(extremes)

    def compute_t_squared(self, held_out: Bools) -> Floats:
        """Return Welch's t² per feature, or 0 where a class has fewer than two values."""
        scores = np.empty(self.values.shape[1])
        _compute_t_squared(
            self.values, self.is_case, held_out.nonzero()[0], self._sums, np.empty((6, _BLOCK_SIZE)), scores
        )
        return scores

    def select_top(self, held_out: Bools, count: int) -> Ints:
        """Return the indices of the top `count` features by descending t². Ties go to the lower index."""
        scores = self.compute_t_squared(held_out)
        # Maxima over strided groups of features give a lower bound on the cutoff, at less cost than a partition.
        group_size = len(scores) // (8 * count)
        bound = scores[: group_size * 8 * count].reshape(group_size, -1).max(axis=0) if group_size else scores
        selected: Ints = (scores >= np.sort(bound)[-count]).nonzero()[0]
        return selected[np.argsort(-scores[selected], kind="stable")[:count]]

    def select_top_batch(self, held_out: Bools, extra_folds: Bools, count: int) -> Ints:
        """As `select_top`, with each row of `extra_folds` also held out. Faster for single-sample folds.

        Only features whose upper bound reaches a threshold are scored. If `count` of them exceed it, no other feature
        can be selected.
        """
        rankings = np.full((len(extra_folds), count), -1)
        single_sample_folds = np.flatnonzero(np.count_nonzero(extra_folds & ~held_out, axis=1) <= 1)
        if len(single_sample_folds) > 4 and self.values.shape[1] > 10 * count:
            threshold = _THRESHOLD_FACTOR * np.partition(self.compute_t_squared(held_out), -count)[-count]
            upper_bounds = np.empty(self.values.shape[1])
            _compute_upper_bounds(self._compute_training_sums(held_out), self._extremes, upper_bounds)
            candidates = np.flatnonzero(~(upper_bounds < 0.999 * threshold))
            samples = np.flatnonzero(held_out | extra_folds[single_sample_folds].any(axis=0))
            values = np.array([self.values[index].take(candidates) for index in samples])
            sums = self._sums.take(candidates, axis=1)
            scores, training_sums = np.empty((len(single_sample_folds), len(candidates))), np.empty((6, _BLOCK_SIZE))
            is_case = self.is_case[samples]
            for excluded, row in zip((held_out | extra_folds[single_sample_folds])[:, samples], scores, strict=True):
                _compute_t_squared(values, is_case, excluded.nonzero()[0], sums, training_sums, row)
            cutoff = np.partition(scores, -count)[:, -count]
            selected = scores >= cutoff[:, None]
            is_resolved = (cutoff > threshold) & (np.count_nonzero(selected, axis=1) == count)
            top_indices = np.flatnonzero(selected & is_resolved[:, None]).reshape(-1, count)
            ranked = np.take_along_axis(top_indices, np.argsort(-scores.take(top_indices), kind="stable"), axis=1)
            rankings[single_sample_folds[is_resolved]] = candidates[ranked % len(candidates)]
        for index in np.flatnonzero(rankings[:, 0] < 0):
            rankings[index] = self.select_top(held_out | extra_folds[index], count)
        return rankings

    def _compute_training_sums(self, held_out: Bools) -> Floats:
        sums = self._sums.copy()
        for sample_values, is_case in zip(self.values[held_out], self.is_case[held_out], strict=True):
            present = sample_values == sample_values
            sample_values[~present] = 0
            for row, term in enumerate((present, sample_values, sample_values * sample_values), 3 * is_case):
                sums[row] -= term
        return sums


@kernel(_nrt=False)
def _compute_upper_bounds(sums: Floats, extremes: Floats, upper_bounds: Floats) -> None:
    """Write an upper bound on each feature's t² after removing any one sample from `sums`, or NaN if unbounded."""
    for j in range(len(upper_bounds)):
        n0, n1 = sums[0, j], sums[3, j]
        m0, m1 = sums[1, j] / n0, sums[4, j] / n1
        q0, q1 = sums[2, j] - m0 * sums[1, j], sums[5, j] - m1 * sums[4, j]
        d0, d1 = max(m0 - extremes[0, j], extremes[1, j] - m0), max(m1 - extremes[2, j], extremes[3, j] - m1)
        # The most extreme sample shifts a class's mean most, and reduces its sum of squares most.
        difference0, difference1 = abs(m1 - m0) + d0 / (n0 - 1), abs(m1 - m0) + d1 / (n1 - 1)
        e0, e1 = q0 / (n0 * (n0 - 1)), q1 / (n1 * (n1 - 1))
        min_variance0 = min(e0, (q0 - d0 * d0 * n0 / (n0 - 1)) / ((n0 - 1) * (n0 - 2))) + e1
        min_variance1 = min(e1, (q1 - d1 * d1 * n1 / (n1 - 1)) / ((n1 - 1) * (n1 - 2))) + e0
        bounded = (n0 > 2) & (n1 > 2) & (min_variance0 > 1e-9) & (min_variance1 > 1e-9)
        upper_bounds[j] = (
            max(difference0 * difference0 / min_variance0, difference1 * difference1 / min_variance1)
            if bounded
            else np.nan
        )


@kernel(_nrt=False)
def _compute_t_squared(
    values: Floats, is_case: Bools, held_out: Ints, sums: Floats, training_sums: Floats, scores: Floats
) -> None:
    for start in range(0, len(scores), _BLOCK_SIZE):
        size = min(_BLOCK_SIZE, len(scores) - start)
        for row in range(6):
            total_sums = sums[row][start:]
            for j in range(size):
                training_sums[row, j] = total_sums[j]
        for sample in held_out:
            row, sample_values = 3 * is_case[sample], values[sample][start:]
            for j in range(size):
                present = sample_values[j] == sample_values[j]
                x = sample_values[j] if present else 0.0
                training_sums[row, j] -= 1.0 if present else 0.0
                training_sums[row + 1, j] -= x
                training_sums[row + 2, j] -= x * x
        block_scores = scores[start:]
        for j in range(size):
            n0 = training_sums[0, j]
            s0 = training_sums[1, j]
            q0 = training_sums[2, j]
            n1 = training_sums[3, j]
            s1 = training_sums[4, j]
            q1 = training_sums[5, j]
            # Expanded to need one division. The 1e-13 term stops rounding error from ranking a constant feature.
            w0, w1, difference = n0 * n0 * (n0 - 1), n1 * n1 * (n1 - 1), s1 * n0 - s0 * n1
            error = (q1 * n1 - s1 * s1) * w0 + (q0 * n0 - s0 * s0) * w1 + 1e-13 * w0 * w1
            score = difference * difference * (n0 - 1) * (n1 - 1) / error
            block_scores[j] = score if (n0 > 1) & (n1 > 1) & (score > 0) else 0.0
