"""Nested cross-validation of the SVM, and its significance."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Annotated, Any, Literal

import numpy as np
import pyarrow as pa

from epiduck.common.arrays import Bools, Columns
from epiduck.common.parallel import parallel_map
from epiduck.genomics.matrix import Matrix
from epiduck.udfs.core import Count, Range, matrix, rows, table_function
lazy from epiduck.udfs.expression.classification_tasks import ClassificationTask, SvmSearchOptions, build_tasks
lazy from epiduck.udfs.models.fold_checks import get_min_training_class_size
lazy from epiduck.udfs.models.roc import compute_balanced_accuracy
lazy from epiduck.udfs.stats.hypothesis.contingency import run_fisher_test
lazy from epiduck.udfs.stats.resampling.folds import permute_labels
lazy from epiduck.udfs.stats.resampling.permutation import compute_sequential_p, is_as_extreme

Method = Literal["rerank", "paper"]
Cost = Annotated[float, Range(1e-6, 1000)]
Folds = Annotated[int, Range(3)]
CALL_COLUMNS = "probability DOUBLE, predicted BOOLEAN, decision DOUBLE, platt_probability DOUBLE"


@table_function(
    "expression",
    f"sample_id VARCHAR, is_case BOOLEAN, n_genes INTEGER, {CALL_COLUMNS}, inner_balanced_accuracy DOUBLE, "
    "case_level VARCHAR, stratum VARCHAR, note VARCHAR",
)
def svm_loocv(
    factor: str,
    case_level: str | None,
    control_level: str,
    *,
    within: str | None = None,
    method: Method = "rerank",
    sheet: pa.Table = rows("samples"),
    source: Matrix = matrix("expression"),
    step: Count = 10,
    max_genes: Count = 200,
    cost: Cost = 1.0,
    folds: Folds | None = None,
    seed: int = 0,
) -> Columns:
    """Classify each sample by a linear SVM trained without its subject: nested leave-one-out. One row per sample.

    Without the subject, genes are ranked by Welch's t, an inner leave-one-out selects the number of genes, and the SVM
    is fitted as by e1071. `probability` is Platt's, adjusted to equal group sizes, and `predicted` is whether it
    reaches 0.5. `inner_balanced_accuracy` is used to select `n_genes`, and is not an estimate of accuracy.

    Each group needs 4 subjects. Counts become logCPM and linear values log2(value + 1). Genes missing in over 20% of
    the samples are excluded; other missing values are imputed with the training mean.

    Arguments:
        case_level: the cases' value of the factor, or NULL to classify each other value against the controls
        within: a column of the sheet, such as subtype; each of its values (`stratum`) gets its own classifier
        method: 'rerank' ranks the genes again in every inner fold, and 'paper' once per outer fold
        step: the increment between candidate numbers of genes
        max_genes: the maximum number of genes
        cost: the SVM's penalty on margin violations
        folds: hold out this many groups of subjects in turn, which is much faster in a large cohort

    Paper: Larsen et al. 2013

    Example:
        WITH basal AS (FROM samples WHERE subtype = 'Basal')
        SELECT balanced_accuracy(predicted, is_case) FROM svm_loocv('germline', 'BRCA1', 'sporadic', sheet := 'basal');
    """
    search = SvmSearchOptions(method == "rerank", step, max_genes, cost, folds, seed)
    return _concatenate_parts(
        task.predict_samples() for task in build_tasks(sheet, source, factor, case_level, control_level, within, search)
    )


@table_function(
    "expression",
    "case_level VARCHAR, stratum VARCHAR, n_case INTEGER, n_control INTEGER, sensitivity DOUBLE, specificity DOUBLE, "
    "balanced_accuracy DOUBLE, p_value DOUBLE, n_permutations INTEGER, p_fisher DOUBLE, note VARCHAR",
)
def svm_permutation_test(
    factor: str,
    case_level: str | None,
    control_level: str,
    *,
    within: str | None = None,
    method: Method = "rerank",
    permutations: Count = 199,
    stop_after: Count = 10,
    sheet: pa.Table = rows("samples"),
    source: Matrix = matrix("expression"),
    step: Count = 10,
    max_genes: Count = 200,
    cost: Cost = 1.0,
    folds: Folds | None = None,
    seed: int = 0,
) -> Columns:
    """The balanced accuracy of svm_loocv(), with its permutation p-value. One row per classifier.

    Every permutation shuffles the subjects' labels and repeats the whole nested procedure. `p_fisher` is the
    paper's test of the table of calls. It assumes independent calls, so it is anti-conservative: use `p_value`.

    Arguments:
        case_level: as in svm_loocv()
        within: as in svm_loocv()
        method: as in svm_loocv()
        permutations: the maximum number of permutations; `p_value` is at least 1 / (permutations + 1)
        stop_after: stop once this many permutations reach the observed accuracy
        step: as in svm_loocv()
        max_genes: as in svm_loocv()
        cost: as in svm_loocv()
        folds: as in svm_loocv()

    Paper: Larsen et al. 2013; Besag and Clifford 1991

    Example:
        WITH basal AS (FROM samples WHERE subtype = 'Basal')
        FROM svm_permutation_test('germline', 'BRCA1', 'sporadic', sheet := 'basal', folds := 5, permutations := 39);
    """
    search = SvmSearchOptions(method == "rerank", step, max_genes, cost, folds, seed)
    all_tasks = build_tasks(sheet, source, factor, case_level, control_level, within, search)
    return _concatenate_parts(
        {name: [value] for name, value in _run_permutation_test(task, permutations, stop_after).items()}
        for task in all_tasks
    )


def _run_permutation_test(task: ClassificationTask, permutations: int, stop_after: int) -> Columns:
    def predict_labels(labels: Bools) -> Bools:
        return task.create_classifier(labels).predict(task.search.rerank).adjusted_log_odds >= 0

    def compute_accuracy(labels: Bools) -> float:
        is_trainable = get_min_training_class_size(labels, task.assign_folds(labels), 2) >= 2
        return compute_balanced_accuracy(predict_labels(labels), labels) if is_trainable else np.nan

    is_case = task.training.is_case
    row = {
        "case_level": task.case_level,
        "stratum": task.stratum,
        "n_case": int(is_case.sum()),
        "n_control": int((~is_case).sum()),
        "note": task.get_validation_error(),
    }
    if row["note"]:
        return row
    predicted = predict_labels(is_case)
    observed, n_exceedances, n_completed = compute_balanced_accuracy(predicted, is_case), 0, 0
    label_permutations = list(permute_labels(is_case, task.training.units, permutations, task.search.seed))
    for permuted_accuracy in parallel_map(compute_accuracy, label_permutations, "Permuting labels"):
        n_exceedances, n_completed = n_exceedances + is_as_extreme(permuted_accuracy, observed), n_completed + 1
        if n_exceedances == stop_after:
            break
    return row | {
        "sensitivity": predicted[is_case].mean(),
        "specificity": 1 - predicted[~is_case].mean(),
        "balanced_accuracy": observed,
        "p_value": compute_sequential_p(n_exceedances, n_completed, stop_after),
        "n_permutations": n_completed,
        "p_fisher": run_fisher_test(np.bincount(2 * predicted + is_case, minlength=4)[None].astype(float))["p_value"][
            0
        ],
    }


def _concatenate_parts(parts: Iterable[Columns]) -> Columns:
    """Concatenate the rows of `parts`. A column that is missing from a part is NULL in its rows."""
    all_parts = list(parts)
    columns: dict[str, list[Any]] = defaultdict(lambda: [None] * sum(len(part["note"]) for part in all_parts))
    for name in {name for part in all_parts for name in part}:
        columns[name] = [
            value for part in all_parts for value in np.asarray(part.get(name, [None] * len(part["note"]))).tolist()
        ]
    return columns
