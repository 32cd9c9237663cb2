"""The field-defect risk score: cross-validated, fitted, and applied."""

import json
from functools import reduce
from typing import Annotated, Literal

import numpy as np
import pyarrow as pa

from epiduck.common.arrays import Columns, Floats, decode_notes
from epiduck.common.messages import EpiduckError, notify
from epiduck.genomics.design import select_cohort, select_comparison
from epiduck.genomics.matrix import Matrix
from epiduck.udfs.core import Count, Probability, Range, matrix, rows, table_function
from epiduck.udfs.models.classifier_validation import assign_checked_folds
lazy from epiduck.udfs.field_defects.adjustment import AdjustedComparison
lazy from epiduck.udfs.field_defects.model import N_HASHED_PROBES, FieldDefectModel, ProbeDeviations, hash_samples
lazy from epiduck.udfs.field_defects.risk import (
    MAX_TUNED_PROBES,
    P_THRESHOLDS,
    DefectSelections,
    NormalRange,
    RiskScoreGrid,
    RiskScores,
    make_n_top_grid,
    sum_defect_statistics,
)
lazy from epiduck.udfs.models.adaptive_index import cross_validate_index, list_training_masks, tune_index

type FoldCount = Annotated[int, Range(3, 20)]
type PValueThreshold = Annotated[float, Range(0, 1, low_included=False)]

_TOO_FEW_PROBES_NOTE = "too few of the model's probes are present"
_SCORE_NOTES = (
    None,
    _TOO_FEW_PROBES_NOTE,
    "used to fit the model; field_defect_cv() gives a fair score",
    "the model lacks its row of rank 1, which says which samples fitted it",
    "no call: the sample cannot be calibrated against the model, as one from another platform cannot",
    "no call: the sample has so many outliers at stable probes that its batch could account for the score",
)
# A model with this many probes can calibrate a sample without anchors, so failing to is a property of the sample.
_MIN_PROBES_TO_CALIBRATE = 50
_PAPER_METHOD_NOTICE = (
    "method := 'paper' scores normals against themselves, which gives an AUC near 0.95 on pure noise."
)


@table_function(
    "field defects",
    "sample_id VARCHAR, is_case BOOLEAN, score DOUBLE, predicted BOOLEAN, fold BIGINT, n_defects BIGINT, "
    "n_present BIGINT, n_features BIGINT, p_threshold DOUBLE, note VARCHAR",
)
def field_defect_cv(
    factor: str,
    case_level: str,
    control_level: str,
    *,
    sheet: pa.Table = rows("samples"),
    source: Matrix = matrix("methylation"),
    method: Literal["nested", "paper"] = "nested",
    n_folds: FoldCount = 5,
    n_top: Count | None = None,
    p_threshold: PValueThreshold | None = None,
    max_q_variance: Probability = 0.001,
    max_p_t: Probability = 0.05,
    min_present: Probability = 0.7,
    seed: int = 0,
    adjust: bool = True,
    fractions: pa.Table | None = rows(None, columns=("sample_id", "cell_type", "fraction")),
) -> Columns:
    """Out-of-fold risk scores, whose AUC measures how well field defects separate the groups. One row per sample.

    The score is the fraction of the top hypervariable probes of `ievora()` at which β lies outside the controls'
    normal range. Equal fractions are ordered by the mean -log10 p, which moves a score by at most 1e-6. The probes,
    the controls' mean and standard deviation, and the tuning all come from the other folds. A fold for which
    they select no probe scores 0, with a note.

    Arguments:
        method: 'paper' takes the normal range from the held-out controls and tunes on the reported scores.
            That gives an AUC of about 0.96 on pure noise. It adjusts nothing
        n_folds: the number of folds; a subject's samples share one
        n_top: how many probes to use. NULL tunes it, in steps of 50 up to 5,000
        p_threshold: the two-sided p-value of a z-score below which a probe is a defect. NULL tunes it
        max_q_variance: as in `ievora()`
        max_p_t: as in `ievora()`
        min_present: a sample with a smaller fraction of the probes gets no score
        adjust: remove each sample's shift in background, and skip the probes that cell composition explains
        fractions: as in `find_field_defects()`

    Paper: Gao et al. 2018

    Example:
        SELECT auc(score, is_case) FROM field_defect_cv('tissue', 'adjacent', 'normal');
    """
    groups = select_comparison(sheet, source, factor, case_level, control_level)
    comparison = AdjustedComparison.from_comparison(groups, source, fractions, adjust and method == "nested")
    fold, nested, max_probes = (
        assign_checked_folds(groups, n_folds, seed),
        method == "nested",
        n_top or MAX_TUNED_PROBES,
    )
    training_masks = list_training_masks(fold, nested)
    selections = DefectSelections.from_training_sets(comparison, training_masks, max_q_variance, max_p_t, max_probes)
    if not nested:
        notify(_PAPER_METHOD_NOTICE)
    # The paper stops at the fewest probes that any fold selects.
    grid = np.array([n_top]) if n_top else make_n_top_grid((max if nested else min)(selections.sizes) or max_probes)
    thresholds = (p_threshold,) if p_threshold else P_THRESHOLDS
    score_grid = RiskScoreGrid.from_selections(
        selections, comparison, training_masks, grid, thresholds, min_present, as_published=not nested
    )
    score, setting, cutoff = cross_validate_index(score_grid.get_score_matrix, groups.is_case, fold, nested)
    n_defects, n_present, n_features, threshold = np.empty((4, len(fold)))
    for fold_index in np.unique(fold):
        is_held_out = fold == fold_index
        scores, chosen = score_grid.get_held_out_scores(~is_held_out), setting[is_held_out][0]
        n_defects[is_held_out], n_present[is_held_out] = scores.n_defects[chosen], scores.n_present[chosen]
        n_features[is_held_out], threshold[is_held_out] = score_grid.get_setting(chosen, ~is_held_out)
    reason = np.where(n_features == 0, 2, np.isnan(score))
    return {
        "sample_id": groups.samples,
        "is_case": groups.is_case,
        "score": score,
        "predicted": pa.array(score > cutoff, mask=np.isnan(score + cutoff)),
        "fold": fold + 1,
        "n_defects": n_defects,
        "n_present": n_present,
        "n_features": n_features,
        "p_threshold": threshold,
        "note": decode_notes(reason, (None, _TOO_FEW_PROBES_NOTE, "the other folds select no probe")),
    }


@table_function(
    "field defects",
    "probe_id VARCHAR, rank BIGINT, mean DOUBLE, sd DOUBLE, n_normal BIGINT, p_threshold DOUBLE, cutoff DOUBLE, "
    "factor VARCHAR, control_level VARCHAR, normal_hashes VARCHAR, case_hashes VARCHAR, hashed_probes VARCHAR, "
    "anchors VARCHAR",
)
def fit_field_defects(
    factor: str,
    case_level: str,
    control_level: str,
    *,
    sheet: pa.Table = rows("samples"),
    source: Matrix = matrix("methylation"),
    n_folds: FoldCount = 5,
    n_top: Count | None = None,
    p_threshold: PValueThreshold | None = None,
    max_q_variance: Probability = 0.001,
    max_p_t: Probability = 0.05,
    seed: int = 0,
    adjust: bool = True,
    fractions: pa.Table | None = rows(None, columns=("sample_id", "cell_type", "fraction")),
) -> Columns:
    """A risk score with its normal range frozen, for `score_field_defects()`. One row per probe of the model.

    `mean` and `sd` are the controls' β. The number of probes, `p_threshold`, and the `cutoff` above which a
    score is called a case are chosen by cross-validation; `field_defect_cv()` estimates its performance. The
    first row holds hashes by which the training samples are recognised, and the stable probes (`anchors`) against
    which each new sample is calibrated.

    Arguments:
        n_folds: the number of folds; a subject's samples share one
        n_top: how many probes to use, at most. NULL tunes it, in steps of 50 up to 5,000
        p_threshold: the two-sided p-value of a z-score below which a probe is a defect. NULL tunes it
        max_q_variance: as in `ievora()`
        max_p_t: as in `ievora()`
        adjust: remove each sample's shift in background, and skip the probes that cell composition explains
        fractions: as in `find_field_defects()`

    Paper: Gao et al. 2018

    Example:
        SELECT probe_id, mean, sd FROM fit_field_defects('tissue', 'adjacent', 'normal') ORDER BY rank LIMIT 5;
    """
    groups = select_comparison(sheet, source, factor, case_level, control_level)
    comparison = AdjustedComparison.from_comparison(groups, source, fractions, adjust)
    fold, all_samples = assign_checked_folds(groups, n_folds, seed), np.ones(len(groups.samples), bool)
    training_masks = [all_samples, *list_training_masks(fold, nested=False)]
    selections = DefectSelections.from_training_sets(
        comparison, training_masks, max_q_variance, max_p_t, n_top or MAX_TUNED_PROBES
    )
    if not len(selections.get_rows(all_samples)):
        raise EpiduckError(
            f"iEVORA selects no probe that is more variable in {case_level!r} than in {control_level!r}, so there is "
            "no risk score to fit. Inspect ievora(), or raise max_q_variance or max_p_t."
        )
    grid = np.array([n_top]) if n_top else make_n_top_grid(max(selections.sizes))
    thresholds = (p_threshold,) if p_threshold else P_THRESHOLDS
    score_grid = RiskScoreGrid.from_selections(
        selections, comparison, training_masks[1:], grid, thresholds, min_present=0
    )
    tuning = tune_index(score_grid.get_score_matrix, groups.is_case, fold)
    n_features, threshold = score_grid.get_setting(tuning.setting, all_samples)
    chosen = selections.get_rows(all_samples)[:n_features]
    names, reference = selections.source.features["probe_id"].take(chosen), score_grid.reference.take_probes(chosen)
    hashed = names[:N_HASHED_PROBES].to_pylist()
    hashes = np.array(hash_samples(groups.select_samples(source), hashed))
    null_padding = [None] * (n_features - 1)
    return {
        "probe_id": names,
        "rank": np.arange(1, n_features + 1),
        "mean": reference.mean,
        "sd": reference.sd,
        "n_normal": reference.n,
        "p_threshold": threshold,
        "cutoff": tuning.cutoff,
        "factor": factor,
        "control_level": control_level,
        "normal_hashes": [" ".join(sorted(hashes[~groups.is_case])), *null_padding],
        "case_hashes": [" ".join(sorted(hashes[groups.is_case])), *null_padding],
        "hashed_probes": [json.dumps(hashed), *null_padding],
        "anchors": [comparison.anchors and comparison.anchors.to_json(), *null_padding],
    }


@table_function(
    "field defects",
    "sample_id VARCHAR, score DOUBLE, predicted BOOLEAN, defect_fraction DOUBLE, n_defects BIGINT, "
    "n_present BIGINT, n_features BIGINT, in_training BOOLEAN, note VARCHAR, shift DOUBLE",
)
def score_field_defects(
    model: pa.Table = rows(),
    *,
    sheet: pa.Table | None = rows(None),
    source: Matrix = matrix("methylation"),
    method: Literal["frozen", "paper"] = "frozen",
    min_present: Probability = 0.7,
    labels: pa.Table = rows("samples"),
    adjust: bool = True,
) -> Columns:
    """Risk scores from a fitted model. One row per sample, whose score is the same alone as in any batch.

    `defect_fraction` is `n_defects` over the `n_present` of the model's `n_features` probes that the sample has;
    `score` is the same with ties broken. Samples `in_training` chose the probes, so their scores are optimistic.
    A training normal is compared with the other normals, never with itself.

    Each sample's shift in background and excess noise are first measured at the model's anchors and removed; `shift`
    is the largest change made to its β. Where that fails, `predicted` is NULL and `note` says why.

    Arguments:
        model: a table from `fit_field_defects()`
        sheet: scores only the samples that it lists. NULL scores all of `source`
        method: 'paper' takes the normal range from the controls among the scored samples, which inflates an AUC
        min_present: a sample with a smaller fraction of the model's probes gets no score and no call
        labels: where method 'paper' finds the controls, if there is no `sheet`
        adjust: false compares β as it is, with no calibration

    Paper: Gao et al. 2018

    Example:
        WITH model AS (FROM fit_field_defects('tissue', 'adjacent', 'normal'))
        FROM score_field_defects('model') WHERE NOT in_training ORDER BY sample_id LIMIT 5;
    """
    risk_model, source = (
        FieldDefectModel.from_table(model),
        source if sheet is None else select_cohort(sheet, source).select_samples(source),
    )
    (normal, case), cutoff, controls = risk_model.find_training_samples(source), risk_model.get_constant("cutoff"), None
    if method == "paper":
        notify(_PAPER_METHOD_NOTICE)
        factor, level = str(risk_model.get_constant("factor")), str(risk_model.get_constant("control_level"))
        chosen = select_cohort(labels if sheet is None else sheet, source, factor, level)
        controls, cutoff = np.isin(source.samples, chosen.samples), None

    adjust &= method == "frozen"
    calibration = risk_model.calibrate_samples(source, adjust)

    def sum_block(deviations: ProbeDeviations) -> Floats:
        z = (
            deviations.z
            if controls is None
            else NormalRange.from_betas(deviations.beta, controls).compute_z_scores(deviations.beta)
        )
        return sum_defect_statistics(z, np.array([len(z)]), (risk_model.p_threshold,))

    scores = RiskScores.from_sums(
        reduce(np.add, risk_model.map_blocks(sum_block, source, calibration)), np.array([len(model)]), min_present
    )
    [score], [n_defects], [n_present] = scores.score, scores.n_defects, scores.n_present
    unscored = np.isnan(score)
    reason = np.where(unscored, 1, 2 * (normal | case) if risk_model.has_training_hashes else 3)
    lacks_anchors = ~calibration.has_anchors & (n_present >= _MIN_PROBES_TO_CALIBRATE) & adjust
    is_case, outliers = score > float(cutoff or 0), calibration.outlier_fraction
    # The model's probes were chosen for a narrow normal range, so a batch makes more outliers there than at anchors.
    reason[is_case & (outliers > 0) & (score <= float(cutoff or 0) + 2 * outliers)] = 5
    reason[~unscored & (calibration.is_out_of_range | lacks_anchors)] = 4
    largest_offset = np.abs(calibration.offsets).argmax(axis=1)
    return {
        "sample_id": source.samples,
        "score": score,
        "predicted": None if cutoff is None else pa.array(is_case, mask=unscored | (reason > 3)),
        "defect_fraction": n_defects / np.where(unscored, np.nan, n_present),
        "n_defects": n_defects,
        "n_present": n_present,
        "n_features": len(model),
        "in_training": normal | case if risk_model.has_training_hashes else None,
        "note": decode_notes(reason, _SCORE_NOTES),
        "shift": calibration.offsets[np.arange(len(score)), largest_offset],
    }
