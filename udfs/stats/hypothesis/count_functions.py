"""SQL bindings for Fisher's exact test, the chi-square test and the test of two proportions."""

import numpy as np
import pyarrow as pa

from epiduck.common.arrays import Columns, Floats, decode_notes, to_floats
from epiduck.common.messages import EpiduckError
from epiduck.udfs.core import Labels, Numbers, aggregate, scalar
from epiduck.udfs.stats.result_schemas import Alternative, Confidence, Indicators
lazy from epiduck.udfs.stats import list_arguments
lazy from epiduck.udfs.stats.hypothesis.contingency import (
    estimate_proportion_difference,
    run_chi_square_test,
    run_fisher_test,
)

TOPIC = "statistics"
_FISHER = "p_value DOUBLE, odds_ratio DOUBLE, ci_low DOUBLE, ci_high DOUBLE"
_CHI_SQUARE = "statistic DOUBLE, df DOUBLE, p_value DOUBLE"
MAX_COUNT = 1e10
MAX_CELLS = 2**26


@aggregate(TOPIC, f"STRUCT({_FISHER}, a BIGINT, b BIGINT, c BIGINT, d BIGINT, note VARCHAR)")
def fisher_test(
    is_hit: Indicators, is_case: Indicators, alternative: Alternative = "two_sided", confidence: Confidence = 0.95
) -> Columns:
    """Fisher's exact test of two boolean columns, as R's fisher.test.

    a and b count the cases that are and are not hits, and c and d the controls. Other fields are as in fisher_2x2.

    Arguments:
        is_hit: true or false for each sample; NULL is excluded
        is_case: true for cases and false for controls; NULL is excluded
        alternative: 'two_sided', or whether the odds ratio is 'less' or 'greater' than 1
        confidence: the coverage of the two-sided interval

    Example:
        SELECT unnest(fisher_test(subtype = 'Basal', germline = 'BRCA1')) FROM subjects;
    """
    offsets, (hits, cases) = list_arguments.align_lists(is_hit=is_hit, is_case=is_case)
    hit, case = list_arguments.encode_indicators("is_hit", hits), list_arguments.encode_indicators("is_case", cases)
    cell = (4 * list_arguments.get_row_indices(offsets) + 3 - 2 * case - hit)[(hit >= 0) & (case >= 0)]
    tables = np.bincount(cell, minlength=4 * len(is_hit)).reshape(-1, 4)
    return {**_build_fisher_columns(tables, alternative, confidence), **dict(zip("abcd", tables.T, strict=True))}


@scalar(TOPIC, f"STRUCT({_FISHER}, note VARCHAR)")
def fisher_2x2(
    a: Numbers,
    b: Numbers,
    c: Numbers,
    d: Numbers,
    alternative: Alternative = "two_sided",
    confidence: Confidence = 0.95,
) -> Columns:
    """Fisher's exact test of four counts, as R's fisher.test.

    `odds_ratio` is the conditional maximum-likelihood estimate, not ad/bc. A zero cell makes it 0 or infinite.

    Arguments:
        a: hits in the first group
        b: misses in the first group
        c: hits in the second group
        d: misses in the second group
        alternative: 'two_sided', or whether the odds ratio is 'less' or 'greater' than 1
        confidence: the coverage of the two-sided interval

    Example:
        SELECT unnest(fisher_2x2(23, 10, 19, 109));
    """
    return _build_fisher_columns(_stack_counts(a=a, b=b, c=c, d=d), alternative, confidence)


@aggregate(TOPIC, f"STRUCT({_CHI_SQUARE}, n BIGINT, note VARCHAR)")
def chi_square_test(x: Labels, y: Labels, correct: bool = True) -> Columns:
    """Pearson's test that two columns of labels are independent, as R's chisq.test(x, y).

    `note` warns, as R does, when an expected count is under 5.

    Arguments:
        x: each sample's first label; NULL is excluded
        y: each sample's second label
        correct: whether a 2 × 2 table has Yates's correction

    Example:
        SELECT unnest(chi_square_test(subtype, germline)) FROM subjects;
    """
    offsets, labels = list_arguments.align_lists(x=x, y=y)
    (first, _), (second, _) = (
        list_arguments.reindex_within_rows(offsets, list_arguments.encode_labels(array)[0]) for array in labels
    )
    shape = len(x), int(first.max(initial=0)) + 1, int(second.max(initial=0)) + 1
    if shape[0] * shape[1] * shape[2] > MAX_CELLS:
        raise EpiduckError(
            f"x has {shape[1]:,} labels and y has {shape[2]:,}: the contingency table is too large. Merge labels."
        )
    cell = ((list_arguments.get_row_indices(offsets) * shape[1] + first) * shape[2] + second)[
        (first >= 0) & (second >= 0)
    ]
    tables = np.bincount(cell, minlength=np.prod(shape)).reshape(shape)
    return {**_build_chi_square_columns(tables.astype(np.float64), correct), "n": tables.sum(axis=(1, 2))}


@scalar(TOPIC, f"STRUCT({_CHI_SQUARE}, difference DOUBLE, ci_low DOUBLE, ci_high DOUBLE, note VARCHAR)")
def prop_test(
    x1: Numbers, n1: Numbers, x2: Numbers, n2: Numbers, correct: bool = True, confidence: Confidence = 0.95
) -> Columns:
    """Whether x1 of n1 and x2 of n2 are the same proportion, as R's prop.test(c(x1, x2), c(n1, n2)).

    `difference` is the first proportion minus the second.

    Arguments:
        x1: hits in the first group
        n1: the size of the first group
        x2: hits in the second group
        n2: the size of the second group
        correct: whether to apply Yates's correction
        confidence: the coverage of the interval

    Example:
        SELECT unnest(prop_test(23, 33, 19, 128));
    """
    tables = _stack_counts(x1=x1, n1=n1, x2=x2, n2=n2).reshape(-1, 2, 2)
    for hits, size in tables[tables[:, :, 0] > tables[:, :, 1]][:1]:
        raise EpiduckError(f"prop_test received {hits:g} hits of {size:g}; x1 and x2 must not exceed n1 and n2.")
    tables[:, :, 1] -= tables[:, :, 0]
    return {**_build_chi_square_columns(tables, correct), **estimate_proportion_difference(tables, correct, confidence)}


def _stack_counts(**columns: pa.Array) -> Floats:
    counts = np.column_stack([to_floats(array) for array in columns.values()])
    for row, column_index in np.argwhere((counts < 0) | (counts > np.floor(counts)) | (counts > MAX_COUNT))[:1]:
        raise EpiduckError(
            f"{list(columns)[column_index]} is {counts[row, column_index]:g}, "
            f"but must be an integer from 0 to {MAX_COUNT:,.0f}."
        )
    return counts


def _build_fisher_columns(tables: np.ndarray, alternative: str, confidence: float) -> Columns:
    result = run_fisher_test(tables, alternative, confidence)
    return {**result, "note": decode_notes(np.isnan(result["p_value"]), [None, "counts are missing, or all 0"])}


def _build_chi_square_columns(tables: Floats, correct: bool) -> Columns:
    test, min_expected = run_chi_square_test(tables, correct)
    reasons = [None, "an expected count is under 5", "fewer than two rows or columns have counts"]
    return {**test._asdict(), "note": decode_notes((min_expected < 5) + 2 * np.isnan(min_expected), reasons)}
