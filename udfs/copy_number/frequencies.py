"""Comparing how often two groups have a feature altered, with a false discovery rate from shuffled labels."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from epiduck.common.arrays import Bools, Floats, Ints
from epiduck.common.parallel import parallel_map, split_range
from epiduck.udfs.copy_number.alterations import Alterations, StatePredicate, count_by_mask, is_called
from epiduck.udfs.stats.distributions import compute_chi2_p
from epiduck.udfs.stats.hypothesis.contingency import compute_yates_statistic

# A permutation that reproduces the observed counts must count as a tie despite rounding error.
_TIE_FACTOR = 1 - 1e-9


def compare_frequencies(
    alterations: Alterations, direction: StatePredicate, permuted: Bools
) -> dict[str, NDArray[Any]]:
    """Counts, tests and q-values for each pattern, of being altered in one direction."""
    groups = np.column_stack([alterations.groups.is_case, ~alterations.groups.is_case])
    (x1, x0), (n1, n0) = (alterations.count_samples(predicate, groups).T for predicate in (direction, is_called))
    constant = np.select([x1 + x0 == 0, x1 + x0 == n1 + n0], [2, 3])
    reason = np.where((n1 == 0) | (n0 == 0), 1, constant)
    tested = reason == 0
    statistic = np.full(len(reason), np.nan)
    statistic[tested] = compute_yates_statistic(x1[tested], n1[tested], x0[tested], n0[tested])

    levels, level = np.unique(statistic[tested], return_inverse=True)

    def count_at_least(statistics: Floats, weight: Floats) -> Floats:
        """The number of features whose statistic is at least each of `levels`."""
        passed = np.searchsorted(levels * _TIE_FACTOR, np.nan_to_num(statistics, nan=-1), "right")
        return np.cumsum(np.bincount(passed, weight, len(levels) + 1)[:0:-1], dtype=np.float64)[::-1]

    observed = count_at_least(statistic[tested], alterations.weight[tested])
    varies = np.flatnonzero(constant == 0)

    def count_null_at_least(patterns: Ints) -> Floats:
        hits, calls = (
            np.float64(count_by_mask(predicate(alterations.states[patterns]), permuted.T))
            for predicate in (direction, is_called)
        )
        statistics = compute_yates_statistic(
            hits, calls, (x1 + x0)[patterns, None] - hits, (n1 + n0)[patterns, None] - calls
        )
        return count_at_least(statistics.ravel(), np.repeat(alterations.weight[patterns], len(permuted)))

    batches = [varies[batch] for batch in split_range(len(varies), max(2**17 // len(permuted), 1))]
    null_counts = sum(parallel_map(count_null_at_least, batches, "Shuffling labels"), np.zeros(len(levels)))
    # The true labels count as one more permutation, so that no q-value is 0.
    rate = np.minimum((null_counts + observed) / (len(permuted) + 1) / observed, 1)

    def expand_to_patterns(by_level: Floats) -> Floats:
        values = np.full(len(reason), np.nan)
        values[tested] = by_level[level]
        return values

    return {
        "n_cases": n1,
        "n_controls": n0,
        "altered_cases": x1,
        "altered_controls": x0,
        "statistic": statistic,
        "p_value": compute_chi2_p(statistic, np.ones(len(statistic))),
        "q_value": expand_to_patterns(np.minimum.accumulate(rate)),
        "n_as_significant": expand_to_patterns(observed),
        "n_expected": expand_to_patterns(null_counts / len(permuted)),
        "reason": reason,
    }
