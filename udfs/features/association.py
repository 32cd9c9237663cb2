"""Tests of variance, of several groups and of correlation at every feature of a matrix of any assay."""

from typing import Any

import numpy as np
import pyarrow as pa

from epiduck.common.arrays import Floats
from epiduck.common.messages import EpiduckError, format_list
from epiduck.genomics.covariates import read_categories, read_numbers
from epiduck.genomics.design import select_comparison, select_design
from epiduck.udfs.features.feature_values import FeatureStatistics, FeatureValues
from epiduck.udfs.features.scaled_matrix import ScaledMatrix
from epiduck.udfs.stats import moments, result_notes
from epiduck.udfs.stats.adjustment import Adjustment
from epiduck.udfs.stats.hypothesis import correlation
from epiduck.udfs.stats.hypothesis.group_tests import build_group_columns, compute_test_moments
from epiduck.udfs.stats.moments import Moments
lazy from epiduck.udfs.features.linear_models import ModelTerm, choose_method, fit_term


def compare_variances(
    data: ScaledMatrix,
    sheet: pa.Table,
    factor: str,
    case_level: str,
    control_level: str,
    test: str,
    adjustment: Adjustment,
) -> dict[str, Any]:
    """Return the feature keys and the columns `VARIANCE_COLUMNS`."""
    groups = select_comparison(sheet, data.matrix, factor, case_level, control_level)
    groups = groups.select_independent(groups.is_case)
    groups = groups.take(np.argsort(groups.is_case, kind="stable"))

    def test_block(_: slice, block: Floats, weights: Floats | None) -> FeatureStatistics:
        variance = moments.compute_group_moments(block, groups.is_case).variance
        return {"variance": variance, **_compute_block_moments(test, block, groups.is_case)._asdict()}

    values = FeatureValues.from_cohort(data, groups, int(np.bincount(groups.is_case).min()))
    fitted = values.map(test_block)
    variance, test_moments = fitted.pop("variance"), Moments(**fitted)
    with np.errstate(all="ignore"):
        ratio = np.log2(variance[:, 1] / variance[:, 0])
    columns = build_group_columns(test, test_moments) | {
        "n_cases": test_moments.n[:, 1],
        "n_controls": test_moments.n[:, 0],
        "log2_var_ratio": np.where(np.isinf(ratio), np.nan, ratio),
    }
    return values.build_result(columns, adjustment)


def compare_levels(
    data: ScaledMatrix, sheet: pa.Table, factor: str, test: str, method: str | None, adjustment: Adjustment
) -> dict[str, Any]:
    """Return the feature keys and the columns `GROUP_COLUMNS`."""
    _require_linear_test(method, test, "anova")
    cohort = select_design(sheet, data.matrix, [factor])
    variable = read_categories(cohort.sheet, factor)
    if not 1 < len(variable.levels) < len(variable.codes):
        raise EpiduckError(
            f"{factor} does not divide the samples into groups. Its values are: {format_list(variable.levels)}."
        )
    if test == "anova":
        term = ModelTerm.from_covariates(cohort, variable.build_indicators()[:, 1:])
        columns = fit_term(data, term, choose_method(data, method), adjustment)
        statistic = columns["statistic"] ** (2 if len(variable.levels) == 2 else 1)
        return columns | {"statistic": statistic, "df": columns["term_df"]}
    cohort = cohort.select_independent(variable.codes)
    levels = read_categories(cohort.sheet, factor).codes
    cohort, levels = cohort.take(np.argsort(levels, kind="stable")), np.sort(levels)
    values = FeatureValues.from_cohort(data, cohort, int(np.bincount(levels).min()))
    fitted = values.map(lambda _, block, weights: _compute_block_moments(test, block, levels)._asdict())
    return values.build_result(build_group_columns(test, Moments(**fitted)), adjustment)


def correlate_features(
    data: ScaledMatrix, sheet: pa.Table, variable: str, test: str, method: str | None, adjustment: Adjustment
) -> dict[str, Any]:
    """Return the feature keys and the columns `CORRELATION_COLUMNS`."""
    _require_linear_test(method, test, "pearson")
    cohort = select_design(sheet, data.matrix, [variable])
    cohort = cohort if test == "pearson" else cohort.select_independent()
    trait = read_numbers(cohort.sheet, variable)
    term = ModelTerm.from_covariates(cohort, trait)

    def correlate_block(block: Floats) -> FeatureStatistics:
        correlate = correlation.compute_pearson if test == "pearson" else correlation.compute_spearman
        return correlate(block.reshape(-1), trait, np.arange(len(block) + 1) * block.shape[1])._asdict()

    if test == "pearson":
        return fit_term(data, term, choose_method(data, method), adjustment, correlate_block)
    values = FeatureValues.from_cohort(data, cohort, term.min_group_size)
    fitted = values.map(lambda _, block, weights: correlate_block(block))
    note = result_notes.build_pair_notes(fitted["p_value"], fitted["n"], 3)
    df = np.where(np.isnan(fitted["p_value"]), np.nan, fitted["n"] - 2)
    return values.build_result({**fitted, "df": df, "note": note}, adjustment)


def _require_linear_test(method: str | None, test: str, linear_test: str) -> None:
    if method and test != linear_test:
        raise EpiduckError(f"test := '{test}' takes no method. Use test := '{linear_test}'.")


def _compute_block_moments(test: str, block: Floats, levels: Any) -> Moments:
    as_runs = moments.sort_into_runs if test == "brown_forsythe" else moments.as_grouped_runs
    return compute_test_moments(test, as_runs(block, levels))
