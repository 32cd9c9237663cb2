"""Folds and label permutations that keep a subject's samples together.

`labels` and `subjects` have one element per sample, of any sortable type. For a fixed sample order, such as
a Cohort's, the result depends only on the seed.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from epiduck.common.arrays import Ints


def assign_stratified_folds(labels: NDArray[Any], subjects: NDArray[Any], n_folds: int, seed: int) -> Ints:
    """Return each sample's zero-based fold, with labels balanced as far as keeping subjects together allows.

    No fold is empty: with fewer subjects than `n_folds`, each subject is a fold.
    """
    _, _, subject, counts = _tabulate_labels(labels, subjects)
    shuffled = np.random.default_rng(seed % 2**64).permutation(len(counts))
    # Subjects with the most samples are assigned first, so that single samples can correct the imbalance.
    order = shuffled[np.argsort(-counts[shuffled].sum(axis=1), kind="stable")]
    fold_counts = np.zeros((min(n_folds, len(counts)), counts.shape[1]), np.int64)
    fold = np.empty(len(counts), np.int64)
    for subject_index in order:
        fold[subject_index] = np.argmin(
            fold_counts @ counts[subject_index] * (len(subject) + 1) + fold_counts.sum(axis=1)
        )
        fold_counts[fold[subject_index]] += counts[subject_index]
    return fold[subject]


def assign_subject_folds(subjects: NDArray[Any]) -> Ints:
    """Return each sample's fold for leave-one-subject-out cross-validation."""
    return np.unique(subjects, return_inverse=True)[1].astype(np.int64)


def permute_labels(labels: NDArray[Any], subjects: NDArray[Any], count: int, seed: int) -> NDArray[Any]:
    """Return `count` rows of labels under the null hypothesis. A larger `count` only appends rows.

    Labels are permuted among the subjects that have one label, for all their samples together. The labels of a
    subject that has several, such as tumour and adjacent tissue, are permuted within it, which preserves pairing.
    """
    return LabelPermutations(labels, subjects, count, seed).get_rows(slice(0, count))


class LabelPermutations:
    """The rows of `permute_labels`, generated lazily because most permutation tests stop early."""

    def __init__(self, labels: NDArray[Any], subjects: NDArray[Any], count: int, seed: int) -> None:
        self.labels, self.count, self._seed = labels, count, seed
        levels, label, subject, counts = _tabulate_labels(labels, subjects)
        # A unit is a subject's samples of one label. Labels are permuted among the units of a pool.
        units, unit = np.unique(subject * len(levels) + label, return_inverse=True)
        unit_subject, unit_label = np.divmod(units, max(len(levels), 1))
        self._pool = np.where((counts > 0).sum(axis=1)[unit_subject] > 1, unit_subject + 1, 0)
        self._unit_index = np.argsort(np.argsort(self._pool, kind="stable"))[unit]
        self._unit_labels = levels[unit_label]
        self._drawn = np.empty((0, len(label)), levels.dtype)

    def get_rows(self, run: slice) -> NDArray[Any]:
        # Threads may race here, but all draw the same rows.
        drawn = self._drawn
        if len(drawn) < run.stop:
            stop = min(max(run.stop, 2 * len(drawn)), self.count)
            parts = (self._draw_rows(start, min(start + 4096, stop)) for start in range(len(drawn), stop, 4096))
            self._drawn = drawn = np.concatenate([drawn, *parts])
        return drawn[run]

    def _draw_rows(self, start: int, stop: int) -> NDArray[Any]:
        width = len(self._pool)
        stream = np.random.PCG64(self._seed % 2**64).advance(start * width)
        keys = self._pool + np.random.Generator(stream).random((stop - start, width))
        return np.asarray(self._unit_labels[np.argsort(keys, axis=1).take(self._unit_index, axis=1)], order="C")


def _tabulate_labels(labels: NDArray[Any], subjects: NDArray[Any]) -> tuple[NDArray[Any], Ints, Ints, Ints]:
    """Return the levels, each sample's level and subject codes, and the sample counts by subject and level."""
    levels, label = np.unique(labels, return_inverse=True)
    subject = assign_subject_folds(subjects)
    counts = np.zeros((subject.max(initial=-1) + 1, len(levels)), np.int64)
    np.add.at(counts, (subject, label), 1)
    return levels, label, subject, counts
