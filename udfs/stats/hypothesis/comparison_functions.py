"""SQL bindings for two-sample, paired and correlation tests, as aggregates or on lists."""

from typing import Any, Literal

import numpy as np

from epiduck.common.arrays import Columns, Floats
from epiduck.udfs.core import Numbers, aggregate
from epiduck.udfs.stats.result_schemas import Alternative, Confidence, Indicators
lazy from epiduck.udfs.stats import distributions, list_arguments, moments, result_notes
lazy from epiduck.udfs.stats.distributions import apply_alternative, compute_critical_t
lazy from epiduck.udfs.stats.hypothesis import correlation, ranks
lazy from epiduck.udfs.stats.moments import run_student_test, run_welch_test

TOPIC = "statistics"
_T = "statistic DOUBLE, df DOUBLE, p_value DOUBLE, difference DOUBLE, ci_low DOUBLE, ci_high DOUBLE"
_RANKS = "statistic DOUBLE, z DOUBLE, p_value DOUBLE, exact BOOLEAN"
_SIZES = "n_cases BIGINT, n_controls BIGINT, note VARCHAR"
_CORRELATION = "correlation DOUBLE, statistic DOUBLE, p_value DOUBLE"


@aggregate(TOPIC, f"STRUCT({_T}, {_SIZES})")
def welch_test(
    value: Numbers, is_case: Indicators, alternative: Alternative = "two_sided", confidence: Confidence = 0.95
) -> Columns:
    """The case mean minus the control mean, with unequal variances, as R's t.test(cases, controls).

    Each group needs two values, and one group must vary. The interval is two-sided for every `alternative`.

    Arguments:
        value: each sample's value; NULL is excluded
        is_case: true for cases and false for controls; NULL is excluded
        alternative: 'two_sided', or whether cases are 'less' or 'greater'
        confidence: the coverage of the interval

    Example:
        SELECT unnest(welch_test(age, tissue = 'tumour')) FROM subjects;
    """
    return _compare_two_means(run_welch_test, value, is_case, alternative, confidence)


@aggregate(TOPIC, f"STRUCT({_T}, {_SIZES})")
def student_test(
    value: Numbers, is_case: Indicators, alternative: Alternative = "two_sided", confidence: Confidence = 0.95
) -> Columns:
    """The case mean minus the control mean, with pooled variance, as R's t.test(cases, controls, var.equal = TRUE).

    Arguments:
        value: each sample's value; NULL is excluded
        is_case: true for cases and false for controls; NULL is excluded
        alternative: 'two_sided', or whether cases are 'less' or 'greater'
        confidence: the coverage of the two-sided interval

    Example:
        SELECT unnest(student_test([5.1, 4.9, 6.2, 3.8, 4.1], [true, true, true, false, false]));
    """
    return _compare_two_means(run_student_test, value, is_case, alternative, confidence)


@aggregate(TOPIC, f"STRUCT({_T}, n BIGINT, note VARCHAR)")
def paired_t_test(
    x: Numbers, y: Numbers, alternative: Alternative = "two_sided", confidence: Confidence = 0.95
) -> Columns:
    """The mean of x minus y over complete pairs, as R's t.test(x, y, paired = TRUE).

    With a constant for y, this is the one-sample test.

    Arguments:
        x: the first value of each pair
        y: the second value of each pair
        alternative: 'two_sided', or whether x is 'less' or 'greater'
        confidence: the coverage of the two-sided interval

    Example:
        SELECT unnest(paired_t_test(age, 55)) FROM subjects WHERE tissue = 'normal';
    """
    difference_moments = moments.compute_run_moments(list_arguments.compute_differences(x, y))
    test, n = moments.run_one_sample_test(difference_moments), difference_moments.n[:, 0]
    causes = {result_notes.NO_PAIRS: n < 2, result_notes.INFINITE: ~np.isfinite(difference_moments.squares[:, 0])}
    note = result_notes.explain_missing_p(test.p_value, causes, "differences do not vary")
    return {**_build_t_columns(test, difference_moments.mean[:, 0], alternative, confidence), "n": n, "note": note}


@aggregate(TOPIC, f"STRUCT({_RANKS}, {_SIZES})")
def rank_sum_test(
    value: Numbers,
    is_case: Indicators,
    alternative: Alternative = "two_sided",
    exact: bool = True,
    correct: bool = True,
) -> Columns:
    """The Wilcoxon–Mann–Whitney test of cases against controls, as R's wilcox.test(cases, controls).

    `statistic` is W, the number of pairs in which the case is larger, with a tie counted as 0.5.

    Arguments:
        value: each sample's value; NULL is excluded
        is_case: true for cases and false for controls; NULL is excluded
        alternative: 'two_sided', or whether cases are 'less' or 'greater'
        exact: whether p is exact when both groups have under 50 values and none is tied
        correct: whether the normal approximation has a continuity correction

    Example:
        SELECT gene, rank_sum_test(value, tissue = 'tumour').p_value AS p_value
        FROM expression JOIN samples USING (sample_id) GROUP BY gene ORDER BY p_value LIMIT 5;
    """
    group_ranks = ranks.compute_rank_moments(list_arguments.split_by_case(value, is_case))
    test = ranks.run_rank_sum_test(group_ranks, alternative, exact, correct)
    note = result_notes.build_two_group_notes(test.p_value, group_ranks, min_count=1)
    return {**test._asdict(), "n_cases": group_ranks.n[:, 1], "n_controls": group_ranks.n[:, 0], "note": note}


@aggregate(TOPIC, f"STRUCT({_RANKS}, n BIGINT, note VARCHAR)")
def signed_rank_test(
    x: Numbers, y: Numbers, alternative: Alternative = "two_sided", exact: bool = True, correct: bool = True
) -> Columns:
    """Wilcoxon's test of x against y over complete pairs, as R's wilcox.test(x, y, paired = TRUE).

    `statistic` is V, the summed ranks of the positive differences. Differences of 0 are not ranked.

    Arguments:
        x: the first value of each pair
        y: the second value of each pair
        alternative: 'two_sided', or whether x is 'less' or 'greater'
        exact: whether p is exact for under 50 pairs without ties or zeros
        correct: whether the normal approximation has a continuity correction

    Example:
        SELECT unnest(signed_rank_test([1.8, 0.5, 1.6, 2.4, 1.7], [0.9, 0.6, 0.6, 2.0, 1.1]));
    """
    runs = list_arguments.compute_differences(x, y)
    test = ranks.run_signed_rank_test(runs.values, np.append(0, runs.bounds[:, 1]), alternative, exact, correct)
    n = np.diff(runs.bounds)[:, 0]
    return {
        **test._asdict(),
        "n": n,
        "note": result_notes.build_pair_notes(test.p_value, n, 1, "every difference is 0"),
    }


@aggregate(TOPIC, f"STRUCT({_CORRELATION}, ci_low DOUBLE, ci_high DOUBLE, n BIGINT, note VARCHAR)")
def pearson_test(
    x: Numbers, y: Numbers, alternative: Alternative = "two_sided", confidence: Confidence = 0.95
) -> Columns:
    """Pearson's correlation over complete pairs, with its t test and Fisher's interval, as R's cor.test(x, y).

    Arguments:
        x: the first value of each pair
        y: the second value of each pair
        alternative: 'two_sided', or whether the correlation is 'less' or 'greater' than 0
        confidence: the coverage of the two-sided interval

    Example:
        SELECT unnest(pearson_test(age, survival_time)) FROM subjects;
    """
    result = correlation.compute_pearson(*list_arguments.get_complete_pairs(x, y), alternative)
    with np.errstate(all="ignore"):
        z = np.arctanh(result.correlation)
        margin = distributions.compute_critical_z(confidence) / np.sqrt(np.where(result.n > 3, result.n - 3, np.nan))
        limits = {"ci_low": np.tanh(z - margin), "ci_high": np.tanh(z + margin)}
    note = result_notes.build_pair_notes(result.p_value, result.n, 3, "values do not vary, or one is infinite")
    return {**result._asdict(), **limits, "note": note}


@aggregate(TOPIC, f"STRUCT({_CORRELATION}, n BIGINT, note VARCHAR)")
def spearman_test(
    x: Numbers,
    y: Numbers,
    alternative: Alternative = "two_sided",
    exact: bool = True,
    approximation: Literal["t", "edgeworth"] = "t",
) -> Columns:
    """Spearman's correlation over complete pairs, as R's cor.test(x, y, method = 'spearman'). `statistic` is t.

    Arguments:
        x: the first value of each pair
        y: the second value of each pair
        alternative: 'two_sided', or whether the correlation is 'less' or 'greater' than 0
        exact: whether p is exact for up to 9 pairs without ties
        approximation: 't', or 'edgeworth' for R's default with 10 to 1,290 untied pairs, which rounds small p to 0

    Example:
        SELECT unnest(spearman_test(age, survival_time)) FROM subjects;
    """
    result = correlation.compute_spearman(
        *list_arguments.get_complete_pairs(x, y), alternative, exact, approximation == "edgeworth"
    )
    return {**result._asdict(), "note": result_notes.build_pair_notes(result.p_value, result.n, 3)}


def _compare_two_means(
    run_test: Any, value: Numbers, is_case: Indicators, alternative: str, confidence: float
) -> Columns:
    sample_moments = moments.compute_run_moments(list_arguments.split_by_case(value, is_case))
    test = run_test(sample_moments)
    return {
        **_build_t_columns(test, sample_moments.mean[:, 1] - sample_moments.mean[:, 0], alternative, confidence),
        "n_cases": sample_moments.n[:, 1],
        "n_controls": sample_moments.n[:, 0],
        "note": result_notes.build_two_group_notes(test.p_value, sample_moments),
    }


def _build_t_columns(test: Any, difference: Floats, alternative: str, confidence: float) -> Columns:
    margin = compute_critical_t(confidence, test.df) * test.std_error
    limits = {"difference": difference, "ci_low": difference - margin, "ci_high": difference + margin}
    return {**test._asdict(), **limits, "p_value": apply_alternative(test.p_value, test.statistic, alternative)}
