"""SQL bindings for linear, logistic and conditional logistic regression, as aggregates or on lists."""

from typing import Annotated

from epiduck.common.arrays import Columns
from epiduck.common.messages import EpiduckError
from epiduck.udfs.core import Labels, Numbers, Range, Vectors, aggregate
from epiduck.udfs.stats.regression.grouped_rows import GroupedRows
from epiduck.udfs.stats.result_schemas import ESTIMATE, LIKELIHOOD_TEST, LOGLIKS, TERMS
lazy from epiduck.udfs.stats.regression.fitting import CONDITIONAL, LINEAR, LOGISTIC

TOPIC = "regression"
T_TEST = "ci_low DOUBLE, ci_high DOUBLE, t DOUBLE, df DOUBLE, p_value DOUBLE"
_ODDS = f"n BIGINT, events DOUBLE, {ESTIMATE}, odds_ratio DOUBLE, {LIKELIHOOD_TEST}, {LOGLIKS}"


@aggregate(TOPIC, f"STRUCT(n BIGINT, {ESTIMATE}, {T_TEST}, r_squared DOUBLE, intercept DOUBLE, {TERMS}, note VARCHAR)")
def linear_regression(y: Numbers, x: Numbers, covariates: Vectors = ()) -> Columns:
    """The slope of y on x by least squares, with its t test and 95% limits, as R's lm(y ~ x + covariates).

    Rows with a missing value are excluded. `coefficients` and `std_errors` hold x and then the covariates.
    A quantity that cannot be estimated is NULL, with the reason in `note`.

    Arguments:
        y: the outcome
        x: the tested term
        covariates: each row's other terms, as in [age, (sex = 'male')::INT]

    Example:
        SELECT unnest(linear_regression(survival_time, age)) FROM subjects;
    """
    groups = GroupedRows(y)
    outcome = groups.read_numbers(y, "y")
    design = groups.build_design(LINEAR, groups.read_numbers(x, "x"), outcome, covariates)
    return design.fit_groups(outcome, groups.count).to_columns()


@aggregate(TOPIC, f"STRUCT({_ODDS}, intercept DOUBLE, {TERMS}, note VARCHAR)")
def logistic_regression(
    y: Numbers, x: Numbers, covariates: Vectors = (), ridge: Annotated[float, Range(0, 1e12)] = 0.0
) -> Columns:
    """The odds ratio of y per unit of x, with 95% Wald limits, as R's glm(y ~ x + covariates, binomial).

    `p_value` is the likelihood ratio test of x. It is still given under separation, where the estimate is
    infinite and so NULL. Rows with a missing value are excluded. `coefficients` and `std_errors` hold x and
    then the covariates.

    Arguments:
        y: true or false, or a proportion
        x: the tested term
        covariates: each row's other terms, as in [age, (sex = 'male')::INT]
        ridge: subtracts ridge/2 × the sum of squared coefficients from the log-likelihood; tests are then conservative

    Example:
        SELECT unnest(logistic_regression(subtype = 'Basal', germline = 'BRCA1', covariates := [age])) FROM subjects;
    """
    groups = GroupedRows(y)
    outcome, tested = groups.read_numbers(y, "y"), groups.read_numbers(x, "x")
    for invalid_value in outcome[(outcome < 0) | (outcome > 1)][:1]:
        raise EpiduckError(f"y has the value {invalid_value:g}. It must be boolean, or a number from 0 to 1.")
    return (
        groups.build_design(LOGISTIC, outcome, tested, covariates).fit_groups(tested, groups.count, ridge).to_columns()
    )


@aggregate(TOPIC, f"STRUCT({_ODDS}, {TERMS}, note VARCHAR)")
def conditional_logistic_regression(
    is_case: Numbers, x: Numbers, matched_set: Labels, covariates: Vectors = ()
) -> Columns:
    """The odds ratio per unit of x within matched sets, by the exact conditional likelihood, as R's clogit().

    A set may hold several cases. `p_value` is the likelihood ratio test of x, and the limits are 95% Wald.
    Rows with a missing value are excluded. `coefficients` and `std_errors` hold x and then the covariates.

    Arguments:
        is_case: true for cases and false for controls
        x: the tested term
        matched_set: the pair or set that the row belongs to
        covariates: each row's other terms, as in [bmi, smoker::INT]

    Example:
        SELECT unnest(conditional_logistic_regression(tissue = 'tumour', m_value, subject_id))
        FROM methylation JOIN samples USING (sample_id) WHERE probe_id = 'cg00000001';
    """
    groups = GroupedRows(is_case)
    outcome, tested = groups.read_events(is_case, "is_case"), groups.read_numbers(x, "x")
    design = groups.build_design(
        CONDITIONAL, outcome, tested, covariates, None, groups.read_labels(matched_set, "matched_set")
    )
    return design.fit_groups(tested, groups.count).to_columns()
