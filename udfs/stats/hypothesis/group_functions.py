"""SQL bindings for tests of two or more groups, as aggregates or on lists."""

from itertools import pairwise

import numpy as np
import pyarrow as pa

from epiduck.common.arrays import Columns
from epiduck.udfs.core import Labels, Numbers, aggregate
from epiduck.udfs.stats.adjustment import Adjustment, adjust_p_values
lazy from epiduck.udfs.stats import distributions, list_arguments, result_notes
lazy from epiduck.udfs.stats.hypothesis import group_tests, ranks

TOPIC = "statistics"
_TEST = "STRUCT(statistic DOUBLE, df DOUBLE, p_value DOUBLE, n BIGINT, note VARCHAR)"


@aggregate(TOPIC, _TEST)
def kruskal_test(value: Numbers, label: Labels) -> Columns:
    """Whether some groups tend to larger values, as R's kruskal.test. `statistic` is H, corrected for ties.

    Arguments:
        value: each sample's value; NULL is excluded
        label: each sample's group; NULL is excluded

    Example:
        SELECT unnest(kruskal_test(survival_time, subtype)) FROM subjects;
    """
    return _run_group_test("kruskal", value, label)


@aggregate(TOPIC, _TEST)
def anova_test(value: Numbers, label: Labels) -> Columns:
    """Whether the groups' means differ, as R's oneway.test(var.equal = TRUE). `df` is the numerator's.

    Arguments:
        value: each sample's value; NULL is excluded
        label: each sample's group; NULL is excluded

    Example:
        SELECT unnest(anova_test(age, subtype)) FROM subjects;
    """
    return _run_group_test("anova", value, label)


@aggregate(TOPIC, _TEST)
def bartlett_test(value: Numbers, label: Labels) -> Columns:
    """Whether the groups' variances differ, as R's bartlett.test. NULL if a group is constant or has one value.

    It assumes normal values, and rejects far too often on heavy tails such as those of β. To test for a
    difference in dispersion, use brown_forsythe_test.

    Arguments:
        value: each sample's value; NULL is excluded
        label: each sample's group; NULL is excluded

    Example:
        SELECT unnest(bartlett_test(age, subtype)) FROM subjects;
    """
    return _run_group_test("bartlett", value, label)


@aggregate(TOPIC, _TEST)
def brown_forsythe_test(value: Numbers, label: Labels) -> Columns:
    """Whether the groups' dispersions differ: an F test of distances from group medians, as car's leveneTest.

    Arguments:
        value: each sample's value; NULL is excluded
        label: each sample's group; NULL is excluded

    Paper: Brown and Forsythe 1974

    Example:
        SELECT unnest(brown_forsythe_test(age, tissue = 'tumour')) FROM subjects;
    """
    return _run_group_test("brown_forsythe", value, label)


@aggregate(TOPIC, "STRUCT(group1 VARCHAR, group2 VARCHAR, z DOUBLE, p_value DOUBLE, q_value DOUBLE, note VARCHAR)[]")
def dunn_test(value: Numbers, label: Labels, adjustment: Adjustment = "holm") -> pa.Array:
    """Which groups differ after kruskal_test. A list with one element per pair of groups.

    z is positive when group1 has the larger mean rank. p is two-sided, twice what R's dunn.test prints by default.

    Arguments:
        value: each sample's value; NULL is excluded
        label: each sample's group; NULL is excluded
        adjustment: how q_value is adjusted over the pairs: 'holm', 'bonferroni', 'bh', 'by' or 'storey'

    Paper: Dunn 1964

    Example:
        SELECT unnest(dunn_test(survival_time, subtype), recursive := true) FROM subjects;
    """
    runs, label_indices, names = list_arguments.split_by_label(value, label)
    group_ranks = ranks.compute_rank_moments(runs)
    present = group_ranks.n > 0
    row, first, second = np.nonzero(np.triu(present[:, :, None] & present[:, None, :], 1))
    z = ranks.compute_dunn_z(group_ranks, row, first, second)
    p, offsets = distributions.compute_normal_p(z), np.searchsorted(row, np.arange(len(present) + 1))
    q = np.concatenate([adjust_p_values(p[start:stop], adjustment) for start, stop in pairwise(offsets)])
    pairs = {"group1": names.take(label_indices[row, first]), "group2": names.take(label_indices[row, second])}
    return list_arguments.build_struct_lists(
        offsets, **pairs, z=z, p_value=p, q_value=q, note=result_notes.explain_missing_p(p, {})
    )


def _run_group_test(test: str, value: Numbers, label: Labels) -> Columns:
    runs = list_arguments.split_by_label(value, label)[0]
    return group_tests.build_group_columns(test, group_tests.compute_test_moments(test, runs))
