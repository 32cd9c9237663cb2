"""Differential expression."""

from collections.abc import Sequence

import pyarrow as pa

from epiduck.common.arrays import Columns
from epiduck.genomics.design import select_comparison
from epiduck.genomics.matrix import Matrix
from epiduck.udfs.core import matrix, rows, table_function
from epiduck.udfs.features.log_transform import scale_expression
from epiduck.udfs.stats import result_schemas
from epiduck.udfs.stats.adjustment import Adjustment
lazy from epiduck.udfs.features.differential import compare_groups


@table_function("expression", f"gene VARCHAR, {result_schemas.DIFFERENTIAL_COLUMNS}, scale VARCHAR")
def differential_expression(
    factor: str,
    case_level: str,
    control_level: str,
    *,
    test: result_schemas.DifferentialTest = "moderated_t",
    covariates: Sequence[str] = (),
    paired: bool | None = None,
    method: result_schemas.LinearMethod | None = None,
    min_count: result_schemas.MinCount = result_schemas.MIN_COUNT,
    trend: bool | None = None,
    adjustment: Adjustment = "bh",
    n_permutations: result_schemas.PermutationCount = 10_000,
    seed: int = 1,
    sheet: pa.Table = rows("samples"),
    source: Matrix = matrix("expression"),
) -> Columns:
    """Test each gene for a difference in mean log expression between cases and controls. One row per gene.

    The default is the moderated t test of fit_linear_model(). Counts are filtered, and become TMM-normalised logCPM
    with voom's weights; linear values become log2(value + 1). `difference`, case minus control, is then the log2 fold
    change. The other tests use one sample of each subject or family in a group.

    Arguments:
        test: 'moderated_t', 'welch', 'student', 'rank_sum', 'paired_t', 'signed_rank' or 'permutation'
        covariates: columns of the sheet to adjust the moderated t for, as in ['age', 'batch']
        paired: true keeps only the subjects in both groups, and compares each with itself; false ignores the pairing
        method: for the linear test, 'mixed', 'limma' or 'ols', as in fit_linear_model()
        min_count: for counts, the reads that a gene needs in about as many samples as the smallest group has
        trend: whether the prior variance follows the mean (limma-trend), as it does by default for linear values;
            with either value, counts are tested without voom's weights
        adjustment: the multiple-testing adjustment for q_value: 'bh', 'by', 'holm', 'bonferroni' or 'storey'
        n_permutations: the maximum number of permutations for test := 'permutation'

    Paper: Smyth 2004; Law et al. 2014

    Example:
        FROM differential_expression('subtype', 'Basal', 'LumA') ORDER BY p_value LIMIT 5;
    """
    groups = select_comparison(sheet, source, factor, case_level, control_level, covariates)
    data = scale_expression(source, min_count, trend)
    return compare_groups(data, groups, test, method, paired, adjustment, n_permutations, seed)
