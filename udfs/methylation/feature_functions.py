"""SQL bindings for per-probe tests, principal components and clustering of methylation."""

from collections.abc import Sequence

import pyarrow as pa

from epiduck.common.arrays import Columns
from epiduck.genomics.design import select_comparison
from epiduck.genomics.matrix import Matrix
from epiduck.udfs.core import Count, matrix, rows, table_function
from epiduck.udfs.features.methylation_scales import Scale, scale_methylation
from epiduck.udfs.stats import result_schemas
from epiduck.udfs.stats.adjustment import Adjustment
lazy from epiduck.udfs.features.association import compare_levels, compare_variances, correlate_features
lazy from epiduck.udfs.features.differential import compare_groups
lazy from epiduck.udfs.features.structure import cluster_samples, compute_principal_components

TOPIC = "statistics"


@table_function(TOPIC, f"probe_id VARCHAR, delta_beta DOUBLE, scale VARCHAR, {result_schemas.DIFFERENTIAL_COLUMNS}")
def differential_methylation(
    factor: str,
    case_level: str,
    control_level: str,
    *,
    test: result_schemas.DifferentialTest | None = None,
    covariates: Sequence[str] = (),
    paired: bool | None = None,
    method: result_schemas.LinearMethod | None = None,
    scale: Scale | None = None,
    adjustment: Adjustment = "bh",
    n_permutations: result_schemas.PermutationCount = 10_000,
    seed: int = 1,
    sheet: pa.Table = rows("samples"),
    source: Matrix = matrix("methylation"),
) -> Columns:
    """Which probes differ in mean between cases and controls. One row per probe.

    The default is the model of fit_linear_model(): a moderated t test of M-values, or a beta-binomial test where the
    source has read depths. `difference` is case minus control on the tested scale, adjusted for covariates;
    `delta_beta` is the unadjusted difference in mean β. Each probe is tested on its non-missing samples. The other
    tests use one sample of each subject or family in a group.

    Arguments:
        test: 'moderated_t', 'beta_binomial', 'welch', 'student', 'rank_sum', 'paired_t', 'signed_rank' or 'permutation'
        covariates: columns of the sheet to adjust the model for, as in ['age', 'chip']
        paired: true keeps only the subjects in both groups, and compares each with itself; false ignores the pairing
        method: for the linear test, 'mixed', 'limma', 'ols' or 'beta_binomial', as in fit_linear_model()
        scale: 'beta' or 'm'; by default M for the model, and the scale that was ingested for other tests
        adjustment: the adjustment for q_value: 'bh', 'by', 'holm', 'bonferroni' or 'storey'
        n_permutations: the maximum number of permutations for test := 'permutation'

    Paper: Smyth 2004

    Example:
        FROM differential_methylation('tissue', 'tumour', 'normal', covariates := ['age']) ORDER BY p_value LIMIT 5;
    """
    groups = select_comparison(sheet, source, factor, case_level, control_level, covariates)
    data = scale_methylation(source, scale or ("m" if test in (None, "moderated_t", "beta_binomial") else None))
    return compare_groups(data, groups, test, method, paired, adjustment, n_permutations, seed)


@table_function(TOPIC, f"probe_id VARCHAR, {result_schemas.VARIANCE_COLUMNS}")
def differential_variance(
    factor: str,
    case_level: str,
    control_level: str,
    *,
    test: result_schemas.VarianceTest = "brown_forsythe",
    scale: Scale | None = None,
    adjustment: Adjustment = "bh",
    sheet: pa.Table = rows("samples"),
    source: Matrix = matrix("methylation"),
) -> Columns:
    """Which probes differ in variance between cases and controls. One row per probe.

    `log2_var_ratio` is positive where cases vary more. One sample of each subject or family in a group is used.

    Arguments:
        test: 'brown_forsythe', or 'bartlett', which is sensitive to a few outliers but is anticonservative on β
        scale: 'beta' or 'm'; by default the scale that was ingested
        adjustment: the adjustment for q_value: 'bh', 'by', 'holm', 'bonferroni' or 'storey'

    Paper: Brown and Forsythe 1974

    Example:
        FROM differential_variance('tissue', 'tumour', 'normal') ORDER BY p_value LIMIT 5;
    """
    return compare_variances(
        scale_methylation(source, scale), sheet, factor, case_level, control_level, test, adjustment
    )


@table_function(TOPIC, f"probe_id VARCHAR, {result_schemas.GROUP_COLUMNS}")
def methylation_by_group(
    factor: str,
    *,
    test: result_schemas.GroupTest = "anova",
    method: result_schemas.LinearMethod | None = None,
    scale: Scale | None = None,
    adjustment: Adjustment = "bh",
    sheet: pa.Table = rows("samples"),
    source: Matrix = matrix("methylation"),
) -> Columns:
    """Which probes differ among all the levels of a column of the sheet. One row per probe.

    The default is the moderated F test of fit_linear_model(), and `df` is its numerator's. The other tests use one
    sample of each subject or family in a group.

    Arguments:
        test: 'anova' or 'kruskal' for location; 'brown_forsythe' or 'bartlett' for dispersion
        method: for the linear test, 'mixed', 'limma', 'ols' or 'beta_binomial', as in fit_linear_model()
        scale: 'beta' or 'm'; by default M for 'anova', and the scale that was ingested for other tests
        adjustment: the adjustment for q_value: 'bh', 'by', 'holm', 'bonferroni' or 'storey'

    Example:
        FROM methylation_by_group('subtype') ORDER BY p_value LIMIT 5;
    """
    data = scale_methylation(source, scale or ("m" if test == "anova" else None))
    return compare_levels(data, sheet, factor, test, method, adjustment)


@table_function(TOPIC, f"probe_id VARCHAR, {result_schemas.CORRELATION_COLUMNS}")
def methylation_correlation(
    variable: str,
    *,
    test: result_schemas.CorrelationTest = "pearson",
    method: result_schemas.LinearMethod | None = None,
    scale: Scale | None = None,
    adjustment: Adjustment = "bh",
    sheet: pa.Table = rows("samples"),
    source: Matrix = matrix("methylation"),
) -> Columns:
    """Each probe's correlation with a numeric column of the sheet. One row per probe.

    Pearson's `correlation` is over all samples, and its test is that of the slope in fit_linear_model(). Spearman's
    uses one sample of each subject or family.

    Arguments:
        variable: the column, such as 'age'
        test: 'pearson' or 'spearman'
        method: for the linear test, 'mixed', 'limma', 'ols' or 'beta_binomial', as in fit_linear_model()
        scale: 'beta' or 'm'; by default M for 'pearson', and the scale that was ingested for 'spearman'
        adjustment: the adjustment for q_value: 'bh', 'by', 'holm', 'bonferroni' or 'storey'

    Example:
        WITH healthy AS (FROM samples WHERE tissue = 'normal')
        FROM methylation_correlation('age', sheet := 'healthy') ORDER BY p_value LIMIT 5;
    """
    data = scale_methylation(source, scale or ("m" if test == "pearson" else None))
    return correlate_features(data, sheet, variable, test, method, adjustment)


@table_function(TOPIC, result_schemas.COMPONENT_COLUMNS)
def methylation_pca(
    *,
    top: Count = 1000,
    standardise: bool = False,
    scale: Scale | None = None,
    sheet: pa.Table = rows("samples"),
    source: Matrix = matrix("methylation"),
) -> Columns:
    """The first ten principal components of the most variable probes, as R's prcomp. One row per sample.

    `variance_explained` lists each component's fraction of the chosen probes' variance. A missing value is set to its
    probe's mean.

    Arguments:
        top: the number of most variable probes to use
        standardise: whether each probe is scaled to a variance of 1
        scale: 'beta' or 'm'; by default the scale that was ingested

    Example:
        SELECT tissue, avg(pc1), avg(pc2) FROM methylation_pca() JOIN samples USING (sample_id) GROUP BY tissue;
    """
    return compute_principal_components(scale_methylation(source, scale), sheet, top, standardise)


@table_function(TOPIC, result_schemas.CLUSTER_COLUMNS)
def methylation_clusters(
    k: Count = 2,
    *,
    top: Count = 1000,
    linkage: result_schemas.Linkage = "ward",
    distance: result_schemas.Distance = "euclidean",
    standardise: bool = False,
    scale: Scale | None = None,
    sheet: pa.Table = rows("samples"),
    source: Matrix = matrix("methylation"),
) -> Columns:
    """Hierarchical clusters of samples on the most variable probes, as R's hclust and cutree. One row per sample.

    `leaf_order` is the sample's position in the dendrogram, and `height` is where it joins the next one. A missing
    value is set to its probe's mean.

    Arguments:
        k: the number of clusters to cut the tree into
        top: the number of most variable probes to use
        linkage: 'ward' (R's ward.D2), 'average', 'complete' or 'single'
        distance: 'euclidean', or 'correlation' for 1 - Pearson's r
        standardise: whether each probe is scaled to a mean of 0 and a variance of 1
        scale: 'beta' or 'm'; by default the scale that was ingested

    Example:
        SELECT cluster, tissue, count(*) FROM methylation_clusters(3) JOIN samples USING (sample_id) GROUP BY ALL;
    """
    return cluster_samples(scale_methylation(source, scale), sheet, top, k, linkage, distance, standardise)
