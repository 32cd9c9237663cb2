"""The SQL binding of the linear model of any assay."""

import pyarrow as pa

from epiduck.common.arrays import Columns
from epiduck.common.messages import EpiduckError
from epiduck.genomics.matrix import Matrix
from epiduck.udfs.core import matrix, rows, table_function
from epiduck.udfs.features.log_transform import scale_expression
from epiduck.udfs.features.methylation_scales import Scale, scale_methylation
from epiduck.udfs.features.scaled_matrix import ScaledMatrix
from epiduck.udfs.stats.adjustment import Adjustment
from epiduck.udfs.stats.result_schemas import LINEAR_MODEL_COLUMNS, MIN_COUNT, LinearMethod, MinCount
lazy from epiduck.udfs.features.linear_models import fit_formula


@table_function("statistics", LINEAR_MODEL_COLUMNS, keyed=True)
def fit_linear_model(
    formula: str,
    term: str | None = None,
    *,
    method: LinearMethod | None = None,
    scale: Scale | None = None,
    min_count: MinCount = MIN_COUNT,
    adjustment: Adjustment = "bh",
    sheet: pa.Table = rows("samples"),
    source: Matrix = matrix(None, "methylation"),
) -> Columns:
    """A moderated linear model of each feature of an assay, with the test of one term. One row per feature.

    A term of one column gets a t test, and `coefficient` names what `estimate` measures. A term of several columns,
    such as a factor with three levels, gets an F test and no estimate. Repeated and related samples have a random
    effect, and the variance may differ with the term. On a balanced, independent design the result is limma's.
    Methylation is tested as M-values, or as read counts where it has depths. RNA-seq counts are weighted as voom does.

    Arguments:
        formula: columns of the sheet in R's syntax, as in '~ status * sex + log(age)'
        term: the term to test; by default the first
        method: 'mixed'; 'limma' for independent samples with equal variances; 'ols' for that without moderation; or
            'beta_binomial', the default for methylation with depths
        scale: for methylation, 'm' (the default) or 'beta'
        min_count: for RNA-seq counts, the reads that a gene needs in about as many samples as the smallest group has
        adjustment: the adjustment for q_value: 'bh', 'by', 'holm', 'bonferroni' or 'storey'
        source: methylation, expression, log ratios or genotypes

    Paper: Smyth 2004; Law et al. 2014

    Example:
        FROM fit_linear_model('~ tissue + age', term := 'age') ORDER BY p_value LIMIT 5;
    """
    assay = source.assay
    if scale and assay.name != "methylation":
        raise EpiduckError(f"scale applies only to methylation, but {source.name} holds {assay.name}.")
    if assay.name == "methylation":
        data = scale_methylation(source, scale or "m")
    elif assay.name == "expression":
        data = scale_expression(source, min_count)
    elif len(assay.values) == 1:
        (value,) = assay.values
        data = ScaledMatrix(source, value, value)
    else:
        raise EpiduckError(
            f"{source.name} holds {assay.name}, which has several values for each sample and feature. "
            "Pass a query that derives one, with the columns gene, sample_id, value and scale."
        )
    return fit_formula(data, sheet, formula, term, method, adjustment)
