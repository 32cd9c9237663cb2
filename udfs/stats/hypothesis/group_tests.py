"""Dispatch of the tests of several groups by name."""

from typing import Any

from epiduck.udfs.stats import moments, result_notes
from epiduck.udfs.stats.hypothesis import ranks
from epiduck.udfs.stats.moments import GroupedRuns, Moments

_TEST_BY_NAME = {"kruskal": ranks.run_kruskal_test, "bartlett": moments.run_bartlett_test}


def compute_test_moments(test: str, runs: GroupedRuns) -> Moments:
    """Compute the moments that `test` needs. For 'brown_forsythe', `runs` must be sorted."""
    moments_by_test = {"kruskal": ranks.compute_rank_moments, "brown_forsythe": moments.compute_median_distance_moments}
    return moments_by_test.get(test, moments.compute_run_moments)(runs)


def build_group_columns(test: str, test_moments: Moments) -> dict[str, Any]:
    result = _TEST_BY_NAME.get(test, moments.run_anova)(test_moments)
    return {
        **result._asdict(),
        "n": test_moments.n.sum(axis=1),
        "note": result_notes.build_group_notes(result.p_value, test_moments),
    }
