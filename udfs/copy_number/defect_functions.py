"""Copy-number differences between groups, field defects and the risk score, in SQL."""

from functools import partial
from typing import Annotated, Literal

import numpy as np
import pyarrow as pa

from epiduck.common.arrays import Columns, Ints, decode_notes, to_floats
from epiduck.common.messages import EpiduckError
from epiduck.common.parallel import parallel_map, split_range
from epiduck.genomics.matrix import Matrix
from epiduck.genomics.sheets import get_column, has_column
from epiduck.udfs.copy_number.alterations import (
    MIN_ALTERED_GRID,
    Alterations,
    compute_altered_fraction,
    is_altered,
    is_called,
    is_gained,
    is_lost,
)
from epiduck.udfs.copy_number.calls import CALL_COLUMNS, SegmentCalls
from epiduck.udfs.copy_number.loci import LOCUS_COLUMNS, Loci
from epiduck.udfs.core import Count, Probability, Range, matrix, rows, table_function
from epiduck.udfs.intervals.index import Intervals
from epiduck.udfs.models.classifier_validation import FOLD_NOTES, TOO_FEW_FEATURES_NOTE, assign_nested_folds
from epiduck.udfs.stats.resampling.folds import permute_labels
lazy from epiduck.udfs.copy_number.frequencies import compare_frequencies
lazy from epiduck.udfs.models.adaptive_index import cross_validate_index, tune_index

_FEATURE_COLUMNS = "feature VARCHAR, chrom VARCHAR, start_pos BIGINT, end_pos BIGINT"
_GROUP_COLUMNS = "n_cases BIGINT, n_controls BIGINT, altered_cases BIGINT, altered_controls BIGINT"


@table_function(
    "copy number",
    f"{_FEATURE_COLUMNS}, direction VARCHAR, {_GROUP_COLUMNS}, statistic DOUBLE, p_value DOUBLE, q_value DOUBLE, "
    "n_as_significant BIGINT, n_expected DOUBLE, note VARCHAR",
)
def differential_copy_number(
    factor: str,
    case_level: str,
    control_level: str,
    *,
    sheet: pa.Table = rows("samples"),
    source: pa.Table = rows("segments", columns=CALL_COLUMNS),
    features: pa.Table = rows("genes", columns=LOCUS_COLUMNS),
    permutations: Count = 1000,
    seed: int = 1,
    log_ratios: Matrix | None = matrix("log_ratios", optional=True),
) -> Columns:
    """Whether cases and controls differ in how often a feature is gained, or lost. One row per feature and direction.

    The test is R's `prop.test`, with continuity correction. `n_as_significant` counts the features of that
    direction with a p-value as small, and `n_expected` is their mean number under shuffled labels. `q_value` is
    the minimum ratio of the two at this p-value or any larger.

    Arguments:
        source: segments, which are called as `segment_states` does by default, or a saved result of it
        log_ratios: the markers that give the noise of samples whose segments have no `noise_sd`
        features: genes, probes (with a probe_id) or bins (any other intervals)
        permutations: the number of label permutations

    Paper: Gao et al. 2018

    Example:
        FROM differential_copy_number('tissue', 'tumour', 'normal') ORDER BY p_value, feature LIMIT 5;
    """
    alterations = Alterations.from_segments(
        source, log_ratios, features, sheet, factor, case_level, control_level, independent=True
    )
    shuffled = permute_labels(alterations.groups.is_case, alterations.groups.units, permutations, seed)
    gain, loss = (compare_frequencies(alterations, predicate, shuffled) for predicate in (is_gained, is_lost))
    feature, direction = np.divmod(np.arange(2 * len(alterations.pattern)), 2)
    result = {name: np.stack([gain[name], loss[name]])[direction, alterations.pattern[feature]] for name in gain}
    reasons = (None, "a group has no sample with a call", "altered in no sample", "altered in every sample")
    return {
        **alterations.loci.describe_features(feature),
        **result,
        "direction": pa.array(["gain", "loss"]).take(direction),
        "note": decode_notes(result["reason"], reasons),
    }


@table_function(
    "copy number",
    f"{_FEATURE_COLUMNS}, {_GROUP_COLUMNS}, gained_cases BIGINT, lost_cases BIGINT, pattern VARCHAR, note VARCHAR",
)
def copy_number_defects(
    factor: str,
    case_level: str,
    control_level: str,
    *,
    sheet: pa.Table = rows("samples"),
    source: pa.Table = rows("segments", columns=CALL_COLUMNS),
    features: pa.Table = rows("genes", columns=LOCUS_COLUMNS),
    log_ratios: Matrix | None = matrix("log_ratios", optional=True),
) -> Columns:
    """Features that are altered in some case and in no control. One row per feature.

    `pattern` is 'defect' for those, 'reverse' for features altered in some control and in no case, and otherwise
    NULL. A feature needs a call in over half of each group.

    Arguments:
        source: segments, which are called as `segment_states` does by default, or a saved result of it
        log_ratios: the markers that give the noise of samples whose segments have no `noise_sd`
        features: genes, probes (with a probe_id) or bins (any other intervals)

    Paper: Gao et al. 2018

    Example:
        SELECT pattern, count(*) FROM copy_number_defects('tissue', 'adjacent', 'normal') GROUP BY pattern;
    """
    alterations = Alterations.from_segments(
        source, log_ratios, features, sheet, factor, case_level, control_level, independent=True
    )
    cases = alterations.groups.is_case
    count_specs = {
        "n_cases": (is_called, cases),
        "n_controls": (is_called, ~cases),
        "altered_cases": (is_altered, cases),
        "altered_controls": (is_altered, ~cases),
        "gained_cases": (is_gained, cases),
        "lost_cases": (is_lost, cases),
    }
    defects, reverse = alterations.count_defects(cases, ~cases)
    return {
        **alterations.loci.describe_features(np.arange(len(alterations.pattern))),
        **{
            name: alterations.count_samples(predicate, sample_mask)[alterations.pattern]
            for name, (predicate, sample_mask) in count_specs.items()
        },
        "pattern": decode_notes(((defects > 0) + 2 * (reverse > 0))[alterations.pattern], (None, "defect", "reverse")),
        "note": decode_notes(
            alterations.has_enough_calls(cases, ~cases)[alterations.pattern],
            ("half or more of a group has no call", None),
        ),
    }


@table_function("copy number", "n_defects BIGINT, n_reverse BIGINT, expected_excess DOUBLE, p_value DOUBLE")
def copy_number_defect_counts(
    factor: str,
    case_level: str,
    control_level: str,
    *,
    sheet: pa.Table = rows("samples"),
    source: pa.Table = rows("segments", columns=CALL_COLUMNS),
    features: pa.Table = rows("genes", columns=LOCUS_COLUMNS),
    permutations: Count = 1000,
    seed: int = 1,
    log_ratios: Matrix | None = matrix("log_ratios", optional=True),
) -> Columns:
    """Whether more features show the defect pattern of `copy_number_defects` than its reverse. One row.

    One segment alters many genes, so the one-sided `p_value` of the excess comes from shuffled labels.
    `expected_excess` is the mean of `n_defects - n_reverse` under them, which unequal groups move from 0.

    Arguments:
        source: segments, which are called as `segment_states` does by default, or a saved result of it
        log_ratios: the markers that give the noise of samples whose segments have no `noise_sd`
        features: genes, probes (with a probe_id) or bins (any other intervals)
        permutations: the number of label permutations

    Paper: Gao et al. 2018

    Example:
        FROM copy_number_defect_counts('tissue', 'adjacent', 'normal');
    """
    alterations = Alterations.from_segments(
        source, log_ratios, features, sheet, factor, case_level, control_level, independent=True
    )
    is_case = alterations.groups.is_case
    labels = np.vstack([is_case, permute_labels(is_case, alterations.groups.units, permutations, seed)]).T

    def count_batch(batch: slice) -> Ints:
        cases = labels[:, batch]
        return np.array(
            [alterations.weight @ (counts > 0) for counts in alterations.count_defects(cases, ~cases)], np.int64
        )

    defects, reverse = np.hstack(list(parallel_map(count_batch, split_range(permutations + 1, 32), "Shuffling labels")))
    excess = defects - reverse
    return {
        "n_defects": defects[0],
        "n_reverse": reverse[0],
        "expected_excess": excess[1:].mean(),
        "p_value": np.mean(excess >= excess[0]),
    }


@table_function(
    "copy number",
    "sample_id VARCHAR, is_case BOOLEAN, score DOUBLE, predicted BOOLEAN, fold BIGINT, min_altered BIGINT, "
    "n_features BIGINT, note VARCHAR",
)
def copy_number_risk_cv(
    factor: str,
    case_level: str,
    control_level: str,
    *,
    sheet: pa.Table = rows("samples"),
    source: pa.Table = rows("segments", columns=CALL_COLUMNS),
    features: pa.Table = rows("genes", columns=LOCUS_COLUMNS),
    folds: Annotated[int, Range(3)] = 5,
    min_altered: Count | None = None,
    min_present: Probability = 0.7,
    method: Literal["nested", "paper"] = "nested",
    seed: int = 1,
    log_ratios: Matrix | None = matrix("log_ratios", optional=True),
) -> Columns:
    """The copy-number risk score, out of fold. One row per sample.

    The training folds select the features that no control has altered and at least `min_altered` cases have. A
    sample's score is the fraction of them that are altered in it, and 0 if its fold selected none.

    Arguments:
        source: segments, which are called as `segment_states` does by default, or a saved result of it
        log_ratios: the markers that give the noise of samples whose segments have no `noise_sd`
        features: genes, probes (with a probe_id) or bins (any other intervals)
        folds: the number of folds
        min_altered: NULL tunes it from 1 to 10
        min_present: the minimum fraction of the selected features that must be called in a sample
        method: 'nested' tunes inside the training folds; 'paper' tunes on the reported scores, which biases the AUC up

    Paper: Gao et al. 2018

    Example:
        SELECT auc(score, is_case) FROM copy_number_risk_cv('tissue', 'adjacent', 'normal');
    """
    alterations = Alterations.from_segments(source, log_ratios, features, sheet, factor, case_level, control_level)
    is_case = alterations.groups.is_case
    fold, grid = assign_nested_folds(alterations.groups, folds, seed), _make_min_altered_grid(min_altered)
    scorer = partial(alterations.compute_scores, min_altered=grid, min_present=min_present)
    score, setting, cutoff = cross_validate_index(scorer, is_case, fold, nested=method == "nested")
    n_features = np.empty(len(fold), np.int64)
    for fold_index in np.unique(fold):
        is_held_out = fold == fold_index
        defects, _ = alterations.count_defects(~is_held_out & is_case, ~is_held_out & ~is_case)
        n_features[is_held_out] = alterations.weight[defects >= grid[setting[is_held_out][0]]].sum()
    return {
        "sample_id": alterations.groups.samples,
        "is_case": is_case,
        "score": score,
        "predicted": pa.array(score > cutoff, mask=np.isnan(score + cutoff)),
        "fold": fold + 1,
        "min_altered": grid[setting],
        "n_features": n_features,
        "note": decode_notes(np.isnan(score) + 2 * (n_features == 0), FOLD_NOTES),
    }


@table_function(
    "copy number",
    f"{_FEATURE_COLUMNS}, altered_cases BIGINT, min_altered BIGINT, cutoff DOUBLE, rule VARCHAR, build VARCHAR, "
    "noise_sd DOUBLE",
)
def fit_copy_number_risk(
    factor: str,
    case_level: str,
    control_level: str,
    *,
    sheet: pa.Table = rows("samples"),
    source: pa.Table = rows("segments", columns=CALL_COLUMNS),
    features: pa.Table = rows("genes", columns=LOCUS_COLUMNS),
    folds: Annotated[int, Range(3)] = 5,
    min_altered: Count | None = None,
    seed: int = 1,
    log_ratios: Matrix | None = matrix("log_ratios", optional=True),
) -> Columns:
    """The model of `copy_number_risk_cv`, fitted to all samples. One row per selected feature and interval.

    `cutoff` is the score that best separated cases from controls in cross-validation, and `rule` says whether the
    states came from fixed or from sample-specific thresholds. `noise_sd` is assumed for a new sample of unknown noise.

    Arguments:
        source: segments, which are called as `segment_states` does by default, or a saved result of it
        log_ratios: the markers that give the noise of samples whose segments have no `noise_sd`
        features: genes, probes (with a probe_id) or bins (any other intervals)
        folds: the number of folds that tune `min_altered` and the cutoff
        min_altered: the minimum number of cases with the feature altered; NULL tunes it from 1 to 10

    Paper: Gao et al. 2018

    Example:
        FROM fit_copy_number_risk('tissue', 'adjacent', 'normal') ORDER BY altered_cases DESC, feature LIMIT 5;
    """
    alterations = Alterations.from_segments(source, log_ratios, features, sheet, factor, case_level, control_level)
    is_case = alterations.groups.is_case
    defects = alterations.count_defects(is_case, ~is_case)[0][alterations.pattern]
    grid = _make_min_altered_grid(min_altered)
    if defects.max(initial=0) < grid[0]:
        raise EpiduckError(
            f"No feature is altered in {grid[0]} or more cases and in no control, so there is no model. "
            "See the counts with copy_number_defects()."
        )
    grid = grid[grid <= defects.max()]
    scorer = partial(alterations.compute_scores, min_altered=grid, min_present=0)
    tuning = tune_index(scorer, is_case, assign_nested_folds(alterations.groups, folds, seed))
    locus = np.flatnonzero(defects[alterations.loci.feature_index] >= grid[tuning.setting])
    feature = alterations.loci.feature_index[locus]
    return {
        "feature": alterations.loci.names.take(feature),
        **alterations.loci.get_position_columns(locus),
        "altered_cases": defects[feature],
        "min_altered": grid[tuning.setting],
        "cutoff": tuning.cutoff,
        "rule": "sample-specific" if alterations.calls.has_sample_thresholds.mean() > 0.5 else "fixed",
        "build": alterations.build,
        "noise_sd": alterations.calls.median_noise_sd,
    }


@table_function(
    "copy number",
    "sample_id VARCHAR, score DOUBLE, predicted BOOLEAN, n_present BIGINT, n_features BIGINT, note VARCHAR",
)
def score_copy_number_risk(
    model: pa.Table = rows(),
    *,
    source: pa.Table = rows("segments", columns=CALL_COLUMNS),
    min_present: Probability = 0.7,
    log_ratios: Matrix | None = matrix("log_ratios", optional=True),
) -> Columns:
    """The fraction of a model's features that are altered. One row per sample, independent of the other samples.

    Arguments:
        model: a result of `fit_copy_number_risk`
        source: segments, which are called as `segment_states` does by default, or a saved result of it
        log_ratios: the markers that give the noise of samples whose segments have no `noise_sd`
        min_present: the score is NULL if a smaller fraction of the model's features is called in the sample

    Paper: Gao et al. 2018

    Example:
        WITH model AS (FROM fit_copy_number_risk('tissue', 'adjacent', 'normal'))
        FROM score_copy_number_risk('model') ORDER BY score DESC, sample_id LIMIT 5;
    """
    names, cutoff, rule = (get_column(model, name, "The model") for name in ("feature", "cutoff", "rule"))
    if not len(model):
        raise EpiduckError("The model has no rows. Create one with fit_copy_number_risk().")
    calls, loci = (
        SegmentCalls.from_table(source, log_ratios),
        Loci.from_names(names, Intervals.from_table(model, "the model")),
    )
    if rule[0].as_py() == "fixed":
        calls = calls.discard_noise()
    elif has_column(model, "noise_sd"):
        calls = calls.fill_noise(to_floats(get_column(model, "noise_sd"))[0])
    states, pattern = calls.compute_state_patterns(loci, per_sample=True)
    [score], [present] = compute_altered_fraction(states, np.bincount(pattern)[None].astype(np.float64), min_present)
    has_other_rule = calls.has_sample_thresholds != (rule[0].as_py() == "sample-specific")
    reasons = (
        None,
        TOO_FEW_FEATURES_NOTE,
        f"the model was fitted to {rule[0]} thresholds, and this sample was not called by them",
    )
    return {
        "sample_id": calls.samples,
        "score": score,
        "predicted": pa.array(
            score > to_floats(cutoff)[0], mask=np.isnan(score + to_floats(cutoff)[0]) | has_other_rule
        ),
        "n_present": present,
        "n_features": len(pattern),
        "note": decode_notes(np.where(np.isnan(score), 1, 2 * has_other_rule), reasons),
    }


def _make_min_altered_grid(min_altered: int | None) -> Ints:
    return MIN_ALTERED_GRID if min_altered is None else np.array([min_altered])
