"""SQL bindings for per-gene group tests, correlations, principal components and clustering of log expression."""

import pyarrow as pa

from epiduck.common.arrays import Columns
from epiduck.genomics.matrix import Matrix
from epiduck.udfs.core import Count, matrix, rows, table_function
from epiduck.udfs.features.log_transform import scale_expression
from epiduck.udfs.stats import result_schemas
from epiduck.udfs.stats.adjustment import Adjustment
lazy from epiduck.udfs.features.association import compare_levels, correlate_features
lazy from epiduck.udfs.features.structure import cluster_samples, compute_principal_components

TOPIC = "statistics"


@table_function(TOPIC, f"gene VARCHAR, {result_schemas.GROUP_COLUMNS}")
def expression_by_group(
    factor: str,
    *,
    test: result_schemas.GroupTest = "anova",
    method: result_schemas.LinearMethod | None = None,
    min_count: result_schemas.MinCount = result_schemas.MIN_COUNT,
    adjustment: Adjustment = "bh",
    sheet: pa.Table = rows("samples"),
    source: Matrix = matrix("expression"),
) -> Columns:
    """Which genes differ among all the levels of a column of the sheet. One row per gene.

    Counts become logCPM and linear values log2(value + 1). The default is the moderated F test of fit_linear_model(),
    and `df` is its numerator's. The other tests use one sample of each subject or family in a group.

    Arguments:
        test: 'anova' or 'kruskal' for location; 'brown_forsythe' or 'bartlett' for dispersion
        method: for the linear test, 'mixed', 'limma' or 'ols', as in fit_linear_model()
        min_count: for counts, the reads that a gene needs in about as many samples as the smallest group has
        adjustment: the adjustment for q_value: 'bh', 'by', 'holm', 'bonferroni' or 'storey'

    Example:
        FROM expression_by_group('subtype') ORDER BY p_value LIMIT 5;
    """
    return compare_levels(scale_expression(source, min_count), sheet, factor, test, method, adjustment)


@table_function(TOPIC, f"gene VARCHAR, {result_schemas.CORRELATION_COLUMNS}")
def expression_correlation(
    variable: str,
    *,
    test: result_schemas.CorrelationTest = "pearson",
    method: result_schemas.LinearMethod | None = None,
    min_count: result_schemas.MinCount = result_schemas.MIN_COUNT,
    adjustment: Adjustment = "bh",
    sheet: pa.Table = rows("samples"),
    source: Matrix = matrix("expression"),
) -> Columns:
    """Each gene's correlation with a numeric column of the sheet. One row per gene.

    Counts become logCPM and linear values log2(value + 1). Pearson's `correlation` is over all samples, and its test
    is that of the slope in fit_linear_model(). Spearman's uses one sample of each subject or family.

    Arguments:
        variable: the column, such as 'age'
        test: 'pearson' or 'spearman'
        method: for the linear test, 'mixed', 'limma' or 'ols', as in fit_linear_model()
        min_count: for counts, the reads that a gene needs in about as many samples as the smallest group has
        adjustment: the adjustment for q_value: 'bh', 'by', 'holm', 'bonferroni' or 'storey'

    Example:
        WITH healthy AS (FROM samples WHERE tissue = 'normal')
        FROM expression_correlation('age', test := 'spearman', sheet := 'healthy') ORDER BY p_value LIMIT 5;
    """
    return correlate_features(scale_expression(source, min_count), sheet, variable, test, method, adjustment)


@table_function(TOPIC, result_schemas.COMPONENT_COLUMNS)
def expression_pca(
    *,
    top: Count = 1000,
    standardise: bool = False,
    sheet: pa.Table = rows("samples"),
    source: Matrix = matrix("expression"),
) -> Columns:
    """The first ten principal components of the most variable genes, as R's prcomp. One row per sample.

    Counts become logCPM and linear values log2(value + 1). `variance_explained` lists each component's fraction of
    the chosen genes' variance. A missing value is set to its gene's mean.

    Arguments:
        top: the number of most variable genes to use
        standardise: whether each gene is scaled to a variance of 1

    Example:
        SELECT subtype, avg(pc1), avg(pc2) FROM expression_pca() JOIN samples USING (sample_id) GROUP BY subtype;
    """
    return compute_principal_components(scale_expression(source), sheet, top, standardise)


@table_function(TOPIC, result_schemas.CLUSTER_COLUMNS)
def expression_clusters(
    k: Count = 2,
    *,
    top: Count = 1000,
    linkage: result_schemas.Linkage = "ward",
    distance: result_schemas.Distance = "euclidean",
    standardise: bool = False,
    sheet: pa.Table = rows("samples"),
    source: Matrix = matrix("expression"),
) -> Columns:
    """Hierarchical clusters of samples on the most variable genes, as R's hclust and cutree. One row per sample.

    Counts become logCPM and linear values log2(value + 1). `leaf_order` is the sample's position in the
    dendrogram, and `height` is where it joins the next one. A missing value is set to its gene's mean.
    Larsen et al. 2013 use `top := 500, linkage := 'complete', standardise := true`.

    Arguments:
        k: the number of clusters to cut the tree into
        top: the number of most variable genes to use
        linkage: 'ward' (R's ward.D2), 'average', 'complete' or 'single'
        distance: 'euclidean', or 'correlation' for 1 - Pearson's r
        standardise: whether each gene is scaled to a mean of 0 and a variance of 1

    Example:
        WITH tumours AS (FROM samples WHERE tissue = 'tumour')
        SELECT cluster, subtype, count(*)
        FROM expression_clusters(4, sheet := 'tumours') JOIN tumours USING (sample_id) GROUP BY ALL ORDER BY ALL;
    """
    return cluster_samples(scale_expression(source), sheet, top, k, linkage, distance, standardise)
