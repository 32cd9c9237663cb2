"""Tuning and cross-validation of an adaptive index."""

import numpy as np

from epiduck.udfs.models.adaptive_index import cross_validate_index, list_training_masks, tune_index


def test_tuning_sees_only_the_other_folds():
    is_case, fold = np.arange(24) % 2 == 0, np.arange(24) // 6
    requested_masks = set()

    def score_settings(training):
        requested_masks.add(training.tobytes())
        # The second setting is better everywhere but in fold 0, where the first is far better.
        return np.array([np.where(fold == 0, is_case * 9.0 - 4, 0), np.where(fold == 1, 0.1 * is_case, 0)])

    assert cross_validate_index(score_settings, is_case, fold)[1].tolist() == [1] * 6 + [0] * 18
    assert requested_masks == {mask.tobytes() for mask in list_training_masks(fold, nested=True)}
    assert not cross_validate_index(score_settings, is_case, fold, nested=False)[1].any()
    assert tune_index(lambda _: np.array([is_case * 2.0 + 1]), is_case, fold).cutoff == 2
