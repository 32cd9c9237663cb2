"""SQL bindings for per-gene regression and survival analysis."""

from collections.abc import Sequence

import pyarrow as pa

from epiduck.common.arrays import Columns
from epiduck.genomics.matrix import Matrix
from epiduck.udfs.core import matrix, rows, table_function
from epiduck.udfs.features.log_transform import scale_expression
from epiduck.udfs.stats.result_schemas import (
    MIN_COUNT,
    REGRESSION_COLUMNS,
    SURVIVAL_COLUMNS,
    CoxPermutationCount,
    LinearMethod,
    MinCount,
    RegressionModel,
)
lazy from epiduck.udfs.features.regression import fit_survival_models, regress_features

TOPIC = "regression"


@table_function(TOPIC, f"gene VARCHAR, {REGRESSION_COLUMNS}")
def expression_regression(
    variable: str,
    level: str | None = None,
    *,
    model: RegressionModel = "linear",
    covariates: Sequence[str] = (),
    matched_by: str | None = None,
    method: LinearMethod | None = None,
    min_count: MinCount = MIN_COUNT,
    sheet: pa.Table = rows("samples"),
    source: Matrix = matrix("expression"),
) -> Columns:
    """A regression between each gene's log expression and a column of the sheet. One row per gene.

    As methylation_regression(). Counts become TMM-normalised logCPM, and linear values log2(value + 1).

    Arguments:
        variable: a numeric or boolean column of the sheet, or any column if `level` is given
        level: samples with this value are compared with all that have another
        model: 'linear', with the gene as outcome, or 'logistic', with the gene as predictor
        covariates: columns of the sheet to adjust for
        matched_by: the column that names matched sets, which makes a logistic model conditional
        method: for the linear test, 'mixed', 'limma' or 'ols', as in fit_linear_model()
        min_count: for counts, the reads that a gene needs in about as many samples as the smallest group has

    Example:
        FROM expression_regression('subtype', 'Basal', covariates := ['age']) ORDER BY p_value LIMIT 5;
    """
    data = scale_expression(source, min_count)
    return regress_features(data, sheet, variable, level, model, covariates, matched_by, method)


@table_function(TOPIC, f"gene VARCHAR, {SURVIVAL_COLUMNS}")
def expression_survival(
    time: str,
    event: str,
    *,
    covariates: Sequence[str] = (),
    strata: str | None = None,
    permutations: CoxPermutationCount = 0,
    seed: int = 1,
    min_count: MinCount = MIN_COUNT,
    sheet: pa.Table = rows("samples"),
    source: Matrix = matrix("expression"),
) -> Columns:
    """Cox regression on each gene's log expression, as cox_regression() with Efron's ties. One row per gene.

    As methylation_survival(). Counts become TMM-normalised logCPM, and linear values log2(value + 1).

    Arguments:
        time: the column of the sheet with the time of the event, or of the end of follow-up
        event: the column that is true where the event was observed
        covariates: columns of the sheet to adjust for
        strata: a column whose values each have their own baseline hazard
        permutations: the maximum number of permutations for `p_permutation`
        min_count: for counts, the reads that a gene needs in about a quarter of the samples

    Example:
        FROM expression_survival('survival_time', 'died', strata := 'subtype') ORDER BY p_value LIMIT 5;
    """
    data = scale_expression(source, min_count)
    return fit_survival_models(data, sheet, time, event, covariates, strata, permutations, seed)
