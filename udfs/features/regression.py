"""A regression for every feature of a matrix, on columns of the sample sheet."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from epiduck.common.arrays import Floats
from epiduck.common.messages import EpiduckError
from epiduck.common.parallel import check_cancelled
from epiduck.genomics.covariates import read_categories, read_numbers
from epiduck.genomics.design import Cohort, select_design
from epiduck.genomics.outcomes import read_outcomes
from epiduck.genomics.sheets import match_level
from epiduck.udfs.core.seeds import derive_seeds
from epiduck.udfs.features.feature_values import FeatureStatistics, FeatureValues
from epiduck.udfs.features.scaled_matrix import ScaledMatrix
from epiduck.udfs.stats.regression.fitting import CONDITIONAL, EFRON, LOGISTIC, RegressionDesign, RegressionFits
from epiduck.udfs.stats.regression.grouped_rows import validate_indicator
from epiduck.udfs.stats.survival import cox
lazy from epiduck.udfs.features.linear_models import ModelTerm, choose_method, fit_term

# In a survival screen, a gene needs reads in about this fraction of the subjects.
_MIN_EXPRESSING_FRACTION = 0.25


def regress_features(
    data: ScaledMatrix,
    sheet: pa.Table,
    variable: str,
    level: str | None,
    model: str,
    covariates: Sequence[str],
    matched_by: str | None,
    method: str | None,
) -> dict[str, Any]:
    """Fit each feature as the outcome of a linear model, or as the tested term of a logistic model."""
    if model == "linear" and matched_by is not None:
        raise EpiduckError("matched_by needs model := 'logistic'. A linear model matches samples by subject_id.")
    if model == "logistic" and method:
        raise EpiduckError("method applies only to model := 'linear'.")
    cohort = select_design(sheet, data.matrix, [variable], [*covariates, *filter(None, [matched_by])])

    def read_trait(cohort: Cohort) -> Floats:
        if level is None:
            return read_numbers(cohort.sheet, variable)
        return match_level(cohort.sheet, variable, level).astype(np.float64)

    if model == "linear":
        term = ModelTerm.from_covariates(cohort, read_trait(cohort), covariates)
        return fit_term(data, term, choose_method(data, method))
    # Matched sets may be families, whose dependence the conditional likelihood removes.
    cohort = cohort.select_independent(validate_indicator(read_trait(cohort), variable), relatives=matched_by is None)
    trait, sets = read_trait(cohort), _read_strata(cohort, matched_by)
    terms = cohort.build_covariates(covariates)[1]
    design = RegressionDesign.from_arrays(LOGISTIC if sets is None else CONDITIONAL, trait, terms, stratum=sets)

    def fit_block(_: slice, block: Floats, weights: Floats | None) -> FeatureStatistics:
        fits = design.fit_features(block)
        return {"summary": fits.summary, "terms": fits.terms}

    values = FeatureValues.from_cohort(data, cohort, min(trait.sum(), len(trait) - trait.sum()))
    columns = RegressionFits(design.model, **values.map(fit_block)).to_columns()
    with np.errstate(all="ignore"):
        return values.build_result(columns | {"statistic": columns["estimate"] / columns["std_error"]})


def fit_survival_models(
    data: ScaledMatrix,
    sheet: pa.Table,
    time: str,
    event: str,
    covariates: Sequence[str],
    strata: str | None,
    permutations: int,
    seed: int,
) -> dict[str, Any]:
    """Return the feature keys and the columns `SURVIVAL_COLUMNS`, from one Cox model per feature."""
    # This checks the subjects that lack a time, before the design drops them.
    read_outcomes(sheet, time, event)
    adjusted = [*covariates, *filter(None, [strata])]
    cohort = select_design(sheet, data.matrix, [time, event], adjusted).select_independent()
    times, events = read_outcomes(cohort.sheet, time, event)
    terms = cohort.build_covariates(covariates)[1]
    design = RegressionDesign.from_arrays(EFRON, events, terms, times, _read_strata(cohort, strata))
    residuals = cox.compute_martingale_residuals(design)
    # A feature is tested against these residuals, so it is over them that the design checks the balance of the sexes.
    scores = np.zeros(len(times))
    scores[design.rows] = residuals
    cohort = replace(cohort, sheet=cohort.sheet.append_column("_score", pa.array(scores)), tested=("_score",))
    values = FeatureValues.from_cohort(data, cohort, _MIN_EXPRESSING_FRACTION * len(times))
    seeds = derive_seeds(values.source.features, seed) if permutations else np.empty(0, np.uint64)

    def fit_block(rows: slice, block: Floats, weights: Floats | None) -> FeatureStatistics:
        p_permutation = np.full(len(block), np.nan)
        fits = design.fit_features(block)
        for feature_index in np.flatnonzero(np.isfinite(fits.to_columns()["p_value"])) if permutations else ():
            check_cancelled()
            is_present = np.isfinite(block[feature_index, design.rows])
            feature_design = design if is_present.all() else design.take_rows(is_present)
            feature_residuals = (
                residuals if feature_design is design else cox.compute_martingale_residuals(feature_design)
            )
            p_permutation[feature_index] = cox.compute_score_permutation_p(
                feature_design,
                block[feature_index, feature_design.rows],
                feature_residuals,
                permutations,
                seeds[rows][[feature_index]],
            )
        return {"summary": fits.summary, "terms": fits.terms, "p_permutation": p_permutation}

    fitted = values.map(fit_block)
    return values.build_result(fitted | RegressionFits(EFRON, fitted["summary"], fitted["terms"]).to_columns())


def _read_strata(cohort: Cohort, name: str | None) -> Floats | None:
    return None if name is None else read_categories(cohort.sheet, name).codes.astype(np.float64)
