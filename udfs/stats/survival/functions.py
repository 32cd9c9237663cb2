"""SQL bindings for Cox regression, Kaplan–Meier curves and the log-rank test, as aggregates or on lists."""

from typing import Literal

import numpy as np
import pyarrow as pa

from epiduck.common.arrays import Columns, Floats, Ints, decode_notes, to_struct
from epiduck.common.messages import EpiduckError
from epiduck.common.parallel import check_cancelled
from epiduck.genomics.outcomes import parse_events, validate_times
from epiduck.udfs.core import Labels, Numbers, Vectors, aggregate
from epiduck.udfs.stats.regression.grouped_rows import GroupedRows
from epiduck.udfs.stats.result_schemas import HAZARD, LOGLIKS, TERMS, CoxPermutationCount
lazy from epiduck.udfs.stats import distributions, list_arguments
lazy from epiduck.udfs.stats.regression.fitting import BRESLOW, EFRON, RegressionDesign
lazy from epiduck.udfs.stats.survival import cox, life_tables

TOPIC = "survival"
_CURVE_FIELDS = {"time": "DOUBLE"} | dict.fromkeys(("n_at_risk", "n_events", "n_censored"), "BIGINT")
_CURVE_FIELDS |= dict.fromkeys(("survival", "std_error", "ci_low", "ci_high"), "DOUBLE")
_CURVE = ", ".join(f'"{name}" {kind}' for name, kind in _CURVE_FIELDS.items())
_MAX_ARMS = 1000


@aggregate(
    TOPIC,
    f"STRUCT({HAZARD}, {LOGLIKS}, {TERMS}, robust_std_errors DOUBLE[], robust_score DOUBLE, p_robust DOUBLE, "
    "note VARCHAR)",
)
def cox_regression(
    time: Numbers,
    event: Labels,
    x: Numbers,
    covariates: Vectors = (),
    strata: Labels = (),
    cluster: Labels = (),
    ties: Literal["efron", "breslow"] = "efron",
    permutations: CoxPermutationCount = 0,
    seed: int = 1,
) -> Columns:
    """The hazard ratio per unit of x, with 95% Wald limits, as R's coxph(Surv(time, event) ~ x + covariates).

    `p_value` is the likelihood ratio test of x. It is still given where the estimate is infinite and so NULL.
    Rows with a missing value are excluded. `coefficients` and `std_errors` hold x and then the covariates.

    Arguments:
        time: the time of the event, or of the end of follow-up
        event: whether the event was observed: a boolean, 0/1, or text such as Dead and Alive, or 1:DECEASED
        x: the tested term
        covariates: each row's other terms, as in [age, (grade = 3)::INT]
        strata: rows with the same value share a baseline hazard
        cluster: rows with the same value are dependent; fills `robust_std_errors`, `robust_score` and `p_robust`
        ties: how events at the same time are handled
        permutations: the maximum number of permutations of x within strata for `p_permutation`, a sequential score test

    Example:
        SELECT unnest(cox_regression(survival_time, died, subtype = 'Basal', covariates := [age])) FROM subjects;
    """
    groups = GroupedRows(time)
    tested, clusters = groups.read_numbers(x, "x"), groups.read_labels(cluster, "cluster")
    if clusters is not None:
        if permutations:
            raise EpiduckError("permutations would separate the rows of a cluster. Use p_robust, or omit cluster.")
        tested[np.isnan(clusters)] = np.nan
    times, events = _read_outcomes(groups, time, event)
    model = EFRON if ties == "efron" else BRESLOW
    design = groups.build_design(model, events, tested, covariates, times, groups.read_labels(strata, "strata"))
    design = design.take_rows(np.isfinite(tested[design.rows]))
    fits = design.fit_groups(tested, groups.count)
    columns = fits.to_columns()
    p_permutation, score = np.full((2, groups.count), np.nan)
    errors = np.full_like(columns["std_errors"], np.nan)
    if permutations or clusters is not None:
        offsets = np.searchsorted(design.group, np.arange(groups.count + 1))
        for group_index in np.flatnonzero(np.isfinite(columns["p_value"])):
            check_cancelled()
            group_design = design.take_rows(slice(offsets[group_index], offsets[group_index + 1]))
            if clusters is None:
                state, residuals = np.array([seed % 2**64], np.uint64), cox.compute_martingale_residuals(group_design)
                p_permutation[group_index] = cox.compute_score_permutation_p(
                    group_design, tested[group_design.rows], residuals, permutations, state
                )
            elif (members := np.unique(clusters[group_design.rows], return_inverse=True)[1]).any():
                sandwich, score[group_index] = cox.compute_robust_statistics(
                    group_design, tested[group_design.rows], members, fits.terms[group_index, 0]
                )
                errors[group_index] = np.where(
                    np.isnan(columns["std_errors"][group_index]), np.nan, np.roll(sandwich, 1)
                )
    robust = {"robust_std_errors": errors, "robust_score": score, "p_robust": distributions.compute_chi2_p(score, 1)}
    return {**columns, **robust, "p_permutation": p_permutation}


@aggregate(
    TOPIC,
    f"STRUCT(n BIGINT, events BIGINT, median DOUBLE, median_low DOUBLE, median_high DOUBLE, curve STRUCT({_CURVE})[])",
)
def kaplan_meier(time: Numbers, event: Labels) -> Columns:
    """The survival curve and its median, with 95% limits on the log scale, as R's survfit().

    `curve` has one entry per distinct time. A median or limit that the curve never reaches is NULL.

    Arguments:
        time: the time of the event, or of the end of follow-up
        event: whether the event was observed: a boolean, 0/1, or text such as Dead and Alive, or 1:DECEASED

    Example:
        SELECT subtype, unnest(kaplan_meier(survival_time, died).curve, recursive := true)
        FROM subjects GROUP BY subtype ORDER BY ALL;
    """
    groups = GroupedRows(time)
    design, offsets, sizes = _build_survival_design(groups, *_read_outcomes(groups, time, event))
    starts, curves = life_tables.estimate_survival_curves(design, offsets)
    medians = {"median": "survival", "median_low": "ci_low", "median_high": "ci_high"}
    return {
        **sizes,
        **{
            name: life_tables.find_median_times(starts, curves["time"], curves[curve_name])
            for name, curve_name in medians.items()
        },
        "curve": pa.LargeListArray.from_arrays(starts, to_struct(curves, list(_CURVE_FIELDS))),
    }


@aggregate(TOPIC, "STRUCT(n BIGINT, events BIGINT, statistic DOUBLE, df BIGINT, p_value DOUBLE, note VARCHAR)")
def log_rank_test(time: Numbers, event: Labels, arm: Labels, strata: Labels = ()) -> Columns:
    """Whether survival differs between two or more groups, as R's survdiff().

    Arguments:
        time: the time of the event, or of the end of follow-up
        event: whether the event was observed: a boolean, 0/1, or text such as Dead and Alive, or 1:DECEASED
        arm: the groups to compare, at most 1,000
        strata: arms are compared among rows with the same value

    Example:
        SELECT unnest(log_rank_test(survival_time, died, subtype)) FROM subjects;
    """
    groups = GroupedRows(time)
    times, events = _read_outcomes(groups, time, event)
    arms = np.zeros(len(times)) if (labels := groups.read_labels(arm, "arm")) is None else labels
    times[np.isnan(arms)] = np.nan
    design, offsets, sizes = _build_survival_design(groups, times, events, groups.read_labels(strata, "strata"))
    arm_codes = list_arguments.reindex_within_rows(offsets, arms[design.rows].astype(np.int64))[0]
    n_arms = np.zeros(groups.count, np.int64)
    np.maximum.at(n_arms, design.group, arm_codes + 1)
    if n_arms.max() > _MAX_ARMS:
        raise EpiduckError(f"arm has {n_arms.max():,} values. The maximum is {_MAX_ARMS:,}; use cox_regression().")
    statistic, df = life_tables.compute_log_rank(design, offsets, arm_codes, n_arms)
    note = decode_notes(df == 0, [None, "no event while two arms were at risk"])
    return {
        **sizes,
        "statistic": statistic,
        "df": df,
        "p_value": distributions.compute_chi2_p(statistic, df),
        "note": note,
    }


def _read_outcomes(groups: GroupedRows, time: pa.Array, event: pa.Array) -> tuple[Floats, Floats]:
    events = parse_events(groups.flatten_argument(event, "event"), "event")
    return validate_times(groups.read_numbers(time, "time"), events, "time", groups.group), events


def _build_survival_design(
    groups: GroupedRows, times: Floats, events: Floats, strata: Floats | None = None
) -> tuple[RegressionDesign, Ints, Columns]:
    """Return the design of the complete rows, each group's offset in it, and each group's `n` and `events`."""
    design = RegressionDesign.from_arrays(EFRON, events, None, times, strata, groups.group)
    offsets = np.searchsorted(design.group, np.arange(groups.count + 1))
    return (
        design,
        offsets,
        {"n": np.diff(offsets), "events": np.bincount(design.group, events[design.rows], groups.count)},
    )
