"""The fold checks and result notes that cross-validated case-control classifiers share."""

import numpy as np

from epiduck.common.arrays import Ints
from epiduck.common.messages import EpiduckError
from epiduck.genomics.design import Comparison
from epiduck.udfs.stats.resampling.folds import assign_stratified_folds

TOO_FEW_FEATURES_NOTE = "too few of the model's features are present"
# Indexed by (the score is missing) + 2 × (the fold's model has no feature).
FOLD_NOTES = (None, TOO_FEW_FEATURES_NOTE, "the fold selected no feature")


def assign_checked_folds(groups: Comparison, n_folds: int, seed: int) -> Ints:
    """Each sample's stratified fold. Raises unless the cases and the controls each have at least 3 subjects."""
    n_cases, n_controls = _count_distinct_by_group(groups, groups.units)
    if min(n_cases, n_controls) < 3:
        raise EpiduckError(
            "Cross-validation needs at least 3 subjects in each group; "
            f"case_level has {n_cases} and control_level has {n_controls}."
        )
    return assign_stratified_folds(groups.is_case, groups.units, n_folds, seed)


def assign_nested_folds(groups: Comparison, n_folds: int, seed: int) -> Ints:
    """As `assign_checked_folds`, and raises unless both groups remain when any two folds are held out."""
    fold = assign_checked_folds(groups, n_folds, seed)
    n_case_folds, n_control_folds = _count_distinct_by_group(groups, fold)
    if min(n_case_folds, n_control_folds) < 3:
        raise EpiduckError(
            "Nested cross-validation needs at least 3 subjects in each group, in different folds; "
            f"case_level is in {n_case_folds} folds and control_level in {n_control_folds}."
        )
    return fold


def _count_distinct_by_group(groups: Comparison, values: Ints) -> tuple[int, int]:
    return len(np.unique(values[groups.is_case])), len(np.unique(values[~groups.is_case]))
