"""SQL bindings for the evaluation of classifiers: ROC curves, balanced accuracy and cross-validation folds."""

from typing import Annotated

import numpy as np
import pyarrow as pa

from epiduck.common.arrays import Columns, Floats, decode_notes
from epiduck.common.messages import EpiduckError
from epiduck.genomics.design import select_labelled_samples
from epiduck.udfs.core import Numbers, Range, aggregate, rows, table_function
from epiduck.udfs.stats.resampling import folds
from epiduck.udfs.stats.result_schemas import Confidence, Indicators
lazy from epiduck.udfs.models import roc
lazy from epiduck.udfs.stats import list_arguments

TOPIC = "statistics"
_SIZES = "n_cases BIGINT, n_controls BIGINT"


@aggregate(TOPIC, f"STRUCT(auc DOUBLE, ci_low DOUBLE, ci_high DOUBLE, variance DOUBLE, {_SIZES}, note VARCHAR)")
def auc(score: Numbers, is_case: Indicators, confidence: Confidence = 0.95) -> Columns:
    """The probability that a case scores above a control, with DeLong's interval, as pROC's ci.auc.

    A tie counts as 0.5. A higher score always indicates a case, so an inverted score has an AUC below 0.5.

    Arguments:
        score: each sample's score; NULL is excluded
        is_case: true for cases and false for controls; NULL is excluded
        confidence: the coverage of the interval

    Paper: DeLong et al. 1988

    Example:
        SELECT unnest(auc(age, died)) FROM subjects;
    """
    estimate = roc.estimate_delong_interval(list_arguments.split_by_case(score, is_case, "score"), confidence)
    reasons = [None, "the interval needs two cases and two controls", "needs both cases and controls"]
    return {
        **estimate._asdict(),
        "note": decode_notes(np.isnan([estimate.auc, estimate.variance]).sum(axis=0), reasons),
    }


@aggregate(TOPIC, "STRUCT(threshold DOUBLE, sensitivity DOUBLE, specificity DOUBLE)[]")
def roc_curve(score: Numbers, is_case: Indicators) -> pa.Array:
    """Sensitivity and specificity of the rule score ≥ `threshold`. A list, by descending threshold from infinity.

    Arguments:
        score: each sample's score; NULL is excluded
        is_case: true for cases and false for controls; NULL is excluded

    Example:
        SELECT unnest(roc_curve(age, died), recursive := true) FROM subjects;
    """
    offsets, (threshold, sensitivity, specificity) = roc.compute_roc_curves(
        list_arguments.split_by_case(score, is_case, "score")
    )
    return list_arguments.build_struct_lists(
        offsets, threshold=threshold, sensitivity=sensitivity, specificity=specificity
    )


@aggregate(TOPIC, "DOUBLE")
def balanced_accuracy(predicted: Indicators, is_case: Indicators) -> Floats:
    """The mean of sensitivity and specificity. NULL without both cases and controls.

    Arguments:
        predicted: true where a sample is classified as a case; NULL is excluded
        is_case: true for cases and false for controls; NULL is excluded

    Example:
        SELECT balanced_accuracy(subtype = 'Basal', germline = 'BRCA1') FROM subjects;
    """
    list_arguments.encode_indicators("predicted", predicted.flatten())
    return roc.compute_aucs(list_arguments.split_by_case(predicted, is_case, "predicted"))


@table_function(TOPIC, "sample_id VARCHAR, fold INTEGER")
def stratified_folds(
    factor: str, *, n_folds: Annotated[int, Range(2)] = 5, seed: int = 1, sheet: pa.Table = rows("samples")
) -> Columns:
    """Folds for cross-validation, numbered from 1. One row per sample that has a value of `factor`.

    A subject's samples share a fold, and each level is spread as evenly as that allows.

    Arguments:
        n_folds: the number of folds, up to the number of subjects

    Example:
        SELECT fold, tissue, count(*) FROM stratified_folds('tissue') JOIN samples USING (sample_id) GROUP BY ALL;
    """
    cohort, labels = select_labelled_samples(sheet, factor)
    units = cohort.units
    if n_folds > units.max() + 1:
        raise EpiduckError(f"n_folds is {n_folds}, but there are only {units.max() + 1} subjects.")
    return {"sample_id": cohort.samples, "fold": folds.assign_stratified_folds(labels, units, n_folds, seed) + 1}
