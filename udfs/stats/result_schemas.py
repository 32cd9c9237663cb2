"""Option types and result schemas that several bindings share. Imported at start-up: avoid slow imports."""

from typing import Annotated, Literal

import pyarrow as pa

from epiduck.udfs.core import Range

type Alternative = Literal["two_sided", "less", "greater"]
type Confidence = Annotated[float, Range(0, 1, low_included=False)]
type PermutationCount = Annotated[int, Range(1, 1_000_000)]
type CoxPermutationCount = Annotated[int, Range(0, 10**7)]
# A column of booleans. It is passed as DOUBLE because a cast to BOOLEAN would turn a 1/2 coding into all true.
type Indicators = Annotated[pa.Array, "DOUBLE"]

type DifferentialTest = Literal[
    "moderated_t", "beta_binomial", "welch", "student", "paired_t", "rank_sum", "signed_rank", "permutation"
]
type LinearMethod = Literal["mixed", "limma", "ols", "beta_binomial"]
type VarianceTest = Literal["brown_forsythe", "bartlett"]
type GroupTest = Literal["kruskal", "anova", "brown_forsythe", "bartlett"]
type CorrelationTest = Literal["pearson", "spearman"]
type RegressionModel = Literal["linear", "logistic"]
type Linkage = Literal["ward", "average", "complete", "single"]
type Distance = Literal["euclidean", "correlation"]
type MinCount = Annotated[float, Range(0)]

MIN_COUNT = 10
_TEST_COLUMNS = "statistic DOUBLE, df DOUBLE, p_value DOUBLE, q_value DOUBLE"
# The result columns after the feature key.
DIFFERENTIAL_COLUMNS = (
    f"difference DOUBLE, {_TEST_COLUMNS}, case_mean DOUBLE, control_mean DOUBLE, n_cases INTEGER, n_controls INTEGER, "
    "note VARCHAR"
)
VARIANCE_COLUMNS = (
    f"log2_var_ratio DOUBLE, {_TEST_COLUMNS}, n_cases INTEGER, n_controls INTEGER, note VARCHAR, scale VARCHAR"
)
GROUP_COLUMNS = f"{_TEST_COLUMNS}, n INTEGER, note VARCHAR, scale VARCHAR"
CORRELATION_COLUMNS = f"correlation DOUBLE, {GROUP_COLUMNS}"
LINEAR_MODEL_COLUMNS = (
    f"term VARCHAR, estimate DOUBLE, std_error DOUBLE, {_TEST_COLUMNS}, term_df DOUBLE, n INTEGER, "
    "coefficient VARCHAR, scale VARCHAR, note VARCHAR"
)
N_COMPONENTS = 10
_COMPONENTS = ", ".join(f"pc{i + 1} DOUBLE" for i in range(N_COMPONENTS))
COMPONENT_COLUMNS = f"sample_id VARCHAR, {_COMPONENTS}, variance_explained DOUBLE[], note VARCHAR"
CLUSTER_COLUMNS = "sample_id VARCHAR, cluster INTEGER, leaf_order INTEGER, height DOUBLE, note VARCHAR"

ESTIMATE = "estimate DOUBLE, std_error DOUBLE"
LIKELIHOOD_TEST = "ci_low DOUBLE, ci_high DOUBLE, lrt DOUBLE, p_value DOUBLE, p_wald DOUBLE"
LOGLIKS = "loglik_zero DOUBLE, loglik_reduced DOUBLE, loglik DOUBLE"
TERMS = "coefficients DOUBLE[], std_errors DOUBLE[]"
HAZARD = f"n BIGINT, events BIGINT, {ESTIMATE}, hazard_ratio DOUBLE, {LIKELIHOOD_TEST}, p_permutation DOUBLE"
REGRESSION_COLUMNS = (
    f"n BIGINT, {ESTIMATE}, statistic DOUBLE, p_value DOUBLE, q_value DOUBLE, note VARCHAR, scale VARCHAR"
)
SURVIVAL_COLUMNS = f"{HAZARD}, q_value DOUBLE, note VARCHAR, scale VARCHAR"
