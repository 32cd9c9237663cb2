"""SQL bindings for permutation tests and permuted labels."""

import numpy as np
import pyarrow as pa

from epiduck.common.arrays import Columns, to_floats
from epiduck.genomics.design import select_labelled_samples
from epiduck.udfs.core import Count, Labels, Numbers, aggregate, rows, table_function
from epiduck.udfs.stats.resampling import folds
from epiduck.udfs.stats.result_schemas import Indicators, PermutationCount
lazy from epiduck.udfs.stats import list_arguments, result_notes
lazy from epiduck.udfs.stats.resampling import permutation

TOPIC = "statistics"


@aggregate(TOPIC, "STRUCT(statistic DOUBLE, p_value DOUBLE, n_permutations BIGINT, note VARCHAR)")
def permutation_test(
    value: Numbers,
    is_case: Indicators,
    subject_id: Labels = None,
    n_permutations: PermutationCount = 10_000,
    stop_after: Count = 20,
    seed: int = 1,
) -> Columns:
    """Whether cases and controls differ in mean: Welch's t, two-sided, against its values under shuffled labels.

    A subject's samples keep one label. A subject in both groups has its two labels swapped or not.

    Arguments:
        value: each sample's value; NULL is excluded
        is_case: true for cases and false for controls; NULL is excluded
        subject_id: each sample's subject; without it, samples are independent
        n_permutations: the maximum number of permutations, so p is at least 1 / (n_permutations + 1)
        stop_after: stop when this many permutations have equalled or exceeded the observed statistic

    Paper: Besag and Clifford 1991

    Example:
        SELECT unnest(permutation_test(beta, tissue = 'tumour', subject_id))
        FROM methylation JOIN samples USING (sample_id) WHERE probe_id = 'cg00000021' AND tissue <> 'normal';
    """
    subject_argument = {"subject_id": subject_id} if subject_id.null_count < len(subject_id) else {}
    offsets, (numbers, flags, *ids) = list_arguments.align_lists(value=value, is_case=is_case, **subject_argument)
    values, cases = to_floats(numbers), list_arguments.encode_indicators("is_case", flags)
    subjects = list_arguments.encode_labels(ids[0])[0] if ids else np.full(len(values), -1)
    results = np.empty((len(value), 3))
    for row in range(len(value)):
        indices = np.arange(offsets[row], offsets[row + 1])
        indices = indices[(cases[indices] >= 0) & ~np.isnan(values[indices])]
        indices = indices[np.lexsort((values[indices], cases[indices], subjects[indices]))]
        subject_codes = np.where(subjects[indices] < 0, -1 - np.arange(len(indices)), subjects[indices])
        permutations = folds.LabelPermutations(cases[indices] == 1, subject_codes, n_permutations, seed)
        results[row] = np.ravel(permutation.run_welch_permutation_test(values[indices][None], permutations, stop_after))
    note = result_notes.explain_missing_p(results[:, 1], {}, "too few values, or values do not vary")
    return {"statistic": results[:, 0], "p_value": results[:, 1], "n_permutations": results[:, 2], "note": note}


@table_function(TOPIC, "permutation INTEGER, sample_id VARCHAR, level VARCHAR")
def permuted_labels(
    factor: str, *, n_permutations: PermutationCount = 100, seed: int = 1, sheet: pa.Table = rows("samples")
) -> Columns:
    """A column of the sheet shuffled, to test any statistic or pipeline. One row per permutation and sample.

    Levels are permuted among the subjects that have one level, for all their samples together. The levels of a
    subject that has several are permuted within it. Relatives in the pedigree count as one subject.

    Arguments:
        n_permutations: the number of permutations, which are numbered from 1

    Example:
        SELECT permutation, avg(age) FILTER (level = 'Basal') AS mean_age
        FROM permuted_labels('subtype', n_permutations := 5) JOIN samples USING (sample_id) GROUP BY permutation;
    """
    cohort, labels = select_labelled_samples(sheet, factor)
    names, codes = np.unique(labels, return_inverse=True)
    shuffled = folds.permute_labels(codes, cohort.units, n_permutations, seed).ravel()
    permutation, sample = np.divmod(np.arange(len(shuffled)), len(labels))
    ids = pa.array(cohort.samples).take(sample)
    return {"permutation": permutation + 1, "sample_id": ids, "level": pa.array(names).take(shuffled)}
