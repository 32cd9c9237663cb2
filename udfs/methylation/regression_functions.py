"""SQL bindings for per-probe regression and survival analysis."""

from collections.abc import Sequence

import pyarrow as pa

from epiduck.common.arrays import Columns
from epiduck.genomics.matrix import Matrix
from epiduck.udfs.core import matrix, rows, table_function
from epiduck.udfs.features.methylation_scales import Scale, scale_methylation
from epiduck.udfs.stats.result_schemas import (
    REGRESSION_COLUMNS,
    SURVIVAL_COLUMNS,
    CoxPermutationCount,
    LinearMethod,
    RegressionModel,
)
lazy from epiduck.udfs.features.regression import fit_survival_models, regress_features

TOPIC = "regression"


@table_function(TOPIC, f"probe_id VARCHAR, {REGRESSION_COLUMNS}")
def methylation_regression(
    variable: str,
    level: str | None = None,
    *,
    model: RegressionModel = "linear",
    covariates: Sequence[str] = (),
    matched_by: str | None = None,
    method: LinearMethod | None = None,
    scale: Scale | None = None,
    sheet: pa.Table = rows("samples"),
    source: Matrix = matrix("methylation"),
) -> Columns:
    """A regression between each probe and a column of the sheet. One row per probe.

    The linear model is that of fit_linear_model(), and `estimate` is the probe's change per unit of the column. In a
    logistic one it is the log odds ratio per unit of the probe, with a likelihood ratio test, on one sample of each
    subject or family in a class. `statistic` is the estimate over its standard error.

    Arguments:
        variable: a numeric or boolean column of the sheet, or any column if `level` is given
        level: samples with this value are compared with all that have another
        model: 'linear' or 'logistic'
        covariates: columns of the sheet to adjust for
        matched_by: the column that names matched sets, which makes a logistic model conditional
        method: for the linear test, 'mixed', 'limma', 'ols' or 'beta_binomial', as in fit_linear_model()
        scale: 'beta' or 'm'; by default M for a linear model, and the scale that was ingested for a logistic one

    Example:
        WITH healthy AS (FROM samples WHERE tissue = 'normal')
        FROM methylation_regression('age', sheet := 'healthy') ORDER BY p_value LIMIT 5;
    """
    data = scale_methylation(source, scale or ("m" if model == "linear" else None))
    return regress_features(data, sheet, variable, level, model, covariates, matched_by, method)


@table_function(TOPIC, f"probe_id VARCHAR, {SURVIVAL_COLUMNS}")
def methylation_survival(
    time: str,
    event: str,
    *,
    covariates: Sequence[str] = (),
    strata: str | None = None,
    permutations: CoxPermutationCount = 0,
    seed: int = 1,
    scale: Scale | None = None,
    sheet: pa.Table = rows("samples"),
    source: Matrix = matrix("methylation"),
) -> Columns:
    """Cox regression on each probe, as cox_regression() with Efron's ties. One row per probe.

    The hazard ratio is per unit of the scale. One sample of each subject or family is used.

    Arguments:
        time: the column of the sheet with the time of the event, or of the end of follow-up
        event: the column that is true where the event was observed
        covariates: columns of the sheet to adjust for
        strata: a column whose values each have their own baseline hazard
        permutations: the maximum number of permutations for `p_permutation`
        scale: 'beta' or 'm'; by default the scale that was ingested

    Example:
        FROM methylation_survival('survival_time', 'died', covariates := ['age'], scale := 'm')
        ORDER BY p_value LIMIT 5;
    """
    return fit_survival_models(
        scale_methylation(source, scale), sheet, time, event, covariates, strata, permutations, seed
    )
