"""Checks that a fold assignment leaves enough of both classes to train and test on."""

import numpy as np

from epiduck.common.arrays import Bools, Ints


def get_min_training_class_size(is_case: Bools, fold: Ints, n_held_out_folds: int) -> int:
    """The minimum number of samples of either class that remain when any `depth` folds are held out."""
    return min(int(np.sort(np.bincount(fold[in_class]))[:-n_held_out_folds].sum()) for in_class in (is_case, ~is_case))


def get_two_class_test_masks(is_case: Bools, fold: Ints, n_folds: int) -> list[Bools]:
    """Return the test mask of each of the first `n_folds` folds whose test and training sets both have both classes."""
    masks = [fold == index for index in range(n_folds)]
    return [mask for mask in masks if len(np.unique(is_case[mask])) == len(np.unique(is_case[~mask])) == 2]
