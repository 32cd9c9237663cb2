"""The elastic-net classifier of methylation or copy number, in SQL."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
lazy from scipy.special import logit

from epiduck.common.arrays import Columns, Floats, Ints, decode_notes, to_floats
from epiduck.common.messages import EpiduckError
from epiduck.genomics.design import Comparison, select_comparison
from epiduck.genomics.matching import load_features
from epiduck.genomics.matrix import Matrix
from epiduck.genomics.sheets import get_column, require_same_build
from epiduck.udfs.core import Count, Probability, Range, matrix, rows, table_function
from epiduck.udfs.models.anchors import (
    MIN_MARGIN_SDS,
    WITHIN_BATCH_ERROR_NOTE,
    BatchEffects,
    LinearAnchors,
    select_anchor_rows,
)
from epiduck.udfs.models.classifier_validation import FOLD_NOTES, TOO_FEW_FEATURES_NOTE, assign_nested_folds
lazy from epiduck.udfs.models.elastic_net import LogisticScorer, NestedElasticNet, fit_nested_elastic_net

_VALUE_COLUMN_BY_ASSAY = {"methylation": "beta", "log_ratios": "log2_ratio"}


@table_function(
    "copy number",
    "sample_id VARCHAR, is_case BOOLEAN, score DOUBLE, predicted BOOLEAN, fold BIGINT, alpha DOUBLE, "
    "penalty_share DOUBLE, n_features BIGINT, note VARCHAR",
)
def elastic_net_cv(
    factor: str,
    case_level: str,
    control_level: str,
    *,
    sheet: pa.Table = rows("samples"),
    methylation: Matrix | None = matrix("methylation", None),
    log_ratios: Matrix | None = matrix("log_ratios", None),
    alphas: Sequence[float] | None = None,
    max_features: Count = 1000,
    folds: Annotated[int, Range(3)] = 5,
    min_present: Probability = 0.7,
    seed: int = 1,
) -> Columns:
    """Out-of-fold probabilities from elastic-net logistic regression, tuned by nested folds. One row per sample.

    Name either `methylation` or `log_ratios`. Screening, scaling and the choice of alpha and penalty all use the
    training folds alone. The groups have equal total weight, so a fold whose best model is empty scores 0.5.

    Arguments:
        methylation: the β values to classify by
        log_ratios: the probe or bin log ratios to classify by
        alphas: the candidate L1 fractions of the penalty; NULL is 0.1 to 0.9 in steps of 0.05
        max_features: each fit starts from this many features, those that best separate its training samples
        folds: the number of folds
        min_present: the minimum fraction of the model's features that a sample must have

    Paper: Gao et al. 2018

    Example:
        SELECT auc(score, is_case)
        FROM elastic_net_cv('tissue', 'tumour', 'normal', log_ratios := 'log_ratios', alphas := [0.5]);
    """
    assay_name, source = _select_source(methylation=methylation, log_ratios=log_ratios)
    groups = select_comparison(sheet, source, factor, case_level, control_level)
    fold = assign_nested_folds(groups, folds, seed)
    nested = _fit_nested(assay_name, source, groups, fold, alphas, max_features)
    scores = np.array(
        [
            fold_model.linear.score_samples(nested.values[fold_model.rows], min_present)[0]
            for fold_model in nested.models
        ]
    )
    score = scores[fold, np.arange(len(fold))]
    n_features = np.array([np.count_nonzero(fold_model.linear.weights) for fold_model in nested.models])[fold]
    return {
        "sample_id": groups.samples,
        "is_case": groups.is_case,
        "score": score,
        "predicted": pa.array(score > 0.5, mask=np.isnan(score) | (n_features == 0)),
        "fold": fold + 1,
        "alpha": np.array([fold_model.alpha for fold_model in nested.models])[fold],
        "penalty_share": np.array([fold_model.penalty_share for fold_model in nested.models])[fold],
        "n_features": n_features,
        "note": decode_notes(np.isnan(score) + 2 * (n_features == 0), FOLD_NOTES),
    }


@table_function(
    "copy number",
    "feature VARCHAR, weight DOUBLE, centre DOUBLE, intercept DOUBLE, assay VARCHAR, build VARCHAR, "
    "sd DOUBLE, anchors VARCHAR",
)
def fit_elastic_net(
    factor: str,
    case_level: str,
    control_level: str,
    *,
    sheet: pa.Table = rows("samples"),
    methylation: Matrix | None = matrix("methylation", None),
    log_ratios: Matrix | None = matrix("log_ratios", None),
    alphas: Sequence[float] | None = None,
    max_features: Count = 1000,
    folds: Annotated[int, Range(3)] = 5,
    seed: int = 1,
) -> Columns:
    """The average of the models that `elastic_net_cv` fits for its folds. One row per feature with a weight.

    The log odds of a case are `intercept` + Σ `weight` × (value - `centre`). A feature is a probe's id, or
    chromosome:position:marker. `anchors`, in the first row, has the features by which a new sample's batch effect is
    measured.

    Arguments:
        methylation: the β values to classify by
        log_ratios: the probe or bin log ratios to classify by
        alphas: the candidate L1 fractions of the penalty; NULL is 0.1 to 0.9 in steps of 0.05
        max_features: each fit starts from this many features, those that best separate its training samples
        folds: the number of folds

    Paper: Gao et al. 2018

    Example:
        FROM fit_elastic_net('tissue', 'tumour', 'normal', log_ratios := 'log_ratios', alphas := [0.5])
        ORDER BY abs(weight) DESC LIMIT 5;
    """
    assay_name, source = _select_source(methylation=methylation, log_ratios=log_ratios)
    groups = select_comparison(sheet, source, factor, case_level, control_level)
    nested = _fit_nested(assay_name, source, groups, assign_nested_folds(groups, folds, seed), alphas, max_features)
    model = nested.average_models()
    used = np.flatnonzero(model.weights)
    if not len(used):
        raise EpiduckError(f"No fold selected a feature of {source.name} that predicts {factor}, so there is no model.")
    names, training = (
        _format_feature_names(nested.features.take(used)),
        groups.select_samples(source).restore_features(),
    )
    candidates = _format_feature_names(training.features).sort()
    candidates = candidates.take(select_anchor_rows(~np.asarray(pc.is_in(candidates, names)))).to_pylist()
    anchors = LinearAnchors.from_training(candidates, _load_named_features(assay_name, training, candidates))
    return {
        "feature": names,
        "weight": model.weights[used],
        "centre": model.centres[used],
        "intercept": model.intercept,
        "assay": assay_name,
        "build": source.attributes.get("build"),
        "sd": np.nanstd(nested.values[used], axis=1),
        "anchors": [anchors and anchors.to_json(), *[None] * (len(used) - 1)],
    }


@table_function(
    "copy number",
    "sample_id VARCHAR, score DOUBLE, predicted BOOLEAN, n_present BIGINT, n_features BIGINT, note VARCHAR",
)
def score_elastic_net(
    model: pa.Table = rows(),
    *,
    methylation: Matrix | None = matrix("methylation", None),
    log_ratios: Matrix | None = matrix("log_ratios", None),
    min_present: Probability = 0.7,
) -> Columns:
    """The probability of being a case under an elastic-net model. One row per sample, independent of the other samples.

    The sample's batch effect is measured at the model's anchors and removed. A call that the remaining error could
    reverse is withheld.

    Arguments:
        model: a result of `fit_elastic_net`
        methylation: the β values to score, for a model of methylation
        log_ratios: the log ratios to score, for a model of copy number
        min_present: the score is NULL if the sample has a smaller fraction of the model's features

    Paper: Gao et al. 2018

    Example:
        WITH model AS (FROM fit_elastic_net('tissue', 'tumour', 'normal', log_ratios := 'log_ratios', alphas := [0.5]))
        FROM score_elastic_net('model', log_ratios := 'log_ratios') ORDER BY sample_id LIMIT 5;
    """
    assay_name, source = _select_source(methylation=methylation, log_ratios=log_ratios)
    order = pc.sort_indices(get_column(model, "feature", "The model"))
    names, weights, centres, intercept, assay, build = (
        get_column(model, name, "The model").take(order)
        for name in ("feature", "weight", "centre", "intercept", "assay", "build")
    )
    if not len(model):
        raise EpiduckError("The model has no rows. Create one with fit_elastic_net().")
    if assay[0].as_py() != assay_name:
        raise EpiduckError(f"The model was fitted to {assay[0]}. Pass the data to score as {assay[0]} := '…'.")
    if assay_name == "log_ratios":
        require_same_build(model=build[0].as_py(), log_ratios=source.attributes.get("build"))
    values, effects = _load_named_features(assay_name, source, names), BatchEffects.create_identity(len(source.samples))
    min_log_odds = effects.error_sd
    if anchors := LinearAnchors.from_model(model):
        effects = anchors.estimate_effects(
            _load_named_features(assay_name, source.restore_features(), anchors.features)
        )
        effect_by_feature = to_floats(weights) * to_floats(get_column(model, "sd", "The model").take(order))
        min_log_odds = MIN_MARGIN_SDS * effects.error_sd * np.linalg.norm(effect_by_feature)
    score, present = LogisticScorer(to_floats(weights), to_floats(centres), to_floats(intercept)[0]).score_samples(
        effects.correct_values(values), min_present
    )
    reason = np.where(np.isnan(score), 1, 2 * (effects.is_out_of_range | (np.abs(logit(score)) < min_log_odds)))
    return {
        "sample_id": source.samples,
        "score": score,
        "predicted": pa.array(score > 0.5, mask=reason > 0),
        "n_present": present,
        "n_features": len(names),
        "note": decode_notes(reason, (None, TOO_FEW_FEATURES_NOTE, WITHIN_BATCH_ERROR_NOTE)),
    }


def _load_named_features(assay_name: str, source: Matrix, names: pa.Array | Sequence[str]) -> Floats:
    named_source = replace(source, features=pa.table({"name": _format_feature_names(source.features)}))
    return load_features(named_source, names, _VALUE_COLUMN_BY_ASSAY[assay_name])


def _select_source(**sources: Matrix | None) -> tuple[str, Matrix]:
    named_sources = [(assay_name, source) for assay_name, source in sources.items() if source is not None]
    if len(named_sources) != 1:
        raise EpiduckError("Pass exactly one of methylation := 'methylation' and log_ratios := 'log_ratios'.")
    return named_sources[0]


def _fit_nested(
    assay_name: str, source: Matrix, groups: Comparison, fold: Ints, alphas: Sequence[float] | None, max_features: int
) -> NestedElasticNet:
    # Descending order selects the sparsest model in a tie.
    alpha_grid = sorted({step / 20 for step in range(2, 19)} if alphas is None else set(alphas) - {None}, reverse=True)
    if not alpha_grid or not all(0 < alpha <= 1 for alpha in alpha_grid):
        raise EpiduckError("alphas must list at least one number above 0 and at most 1.")
    return fit_nested_elastic_net(
        groups.select_samples(source),
        _VALUE_COLUMN_BY_ASSAY[assay_name],
        groups.is_case,
        fold,
        alpha_grid,
        max_features,
    )


def _format_feature_names(features: pa.Table) -> pa.Array:
    return pc.binary_join_element_wise(*(key.cast(pa.string()) for key in features.columns), ":")
