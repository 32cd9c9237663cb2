"""SQL bindings for the survival analyses that count subjects."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

import pyarrow as pa

from epiduck.common.arrays import Columns
from epiduck.udfs.core import rows, table_function
lazy from epiduck.genomics.formulas import ModelFormula
lazy from epiduck.udfs.stats.survival.models import estimate_group_curves, fit_cox_model
lazy from epiduck.udfs.stats.survival.subjects import select_follow_up


@table_function(
    "survival",
    "term VARCHAR, hazard_ratio DOUBLE, ci_low DOUBLE, ci_high DOUBLE, p_value DOUBLE, p_proportional DOUBLE, "
    "n_subjects INTEGER, n_events INTEGER, estimate DOUBLE, std_error DOUBLE, p_term DOUBLE, "
    "p_proportional_global DOUBLE, log_likelihood DOUBLE, note VARCHAR",
)
def fit_survival_model(
    time: str,
    event: str,
    formula: str,
    *,
    entry: str | None = None,
    ties: Literal["efron", "breslow"] = "efron",
    sheet: pa.Table = rows("clinical_rows"),
) -> Columns:
    """A Cox model of subjects, as R's coxph() and cox.zph(). One row per coefficient.

    A subject counts once, however many samples it has. `p_value` and the 95% limits are Wald's. A term with several
    levels has a row for each level but the first, and these rows share `p_term`, the likelihood ratio test of the whole
    term, and `p_proportional`, its test of proportional hazards. If the formula has cluster() or the pedigree relates
    subjects, the errors are robust and `p_term` is a Wald test.

    Arguments:
        time: the column with the time of the event, or of the end of follow-up
        event: the column that says whether the event was observed, such as 0/1, Dead/Alive or 1:DECEASED
        formula: the right side of an R formula, which may have strata() and cluster()
        entry: the column with the time after which a subject is at risk, for delayed entry
        ties: how events at the same time are handled
        sheet: rows of subjects or of samples

    Example:
        FROM fit_survival_model('survival_time', 'died', '~ subtype + age + strata(germline)');
    """
    # The baseline hazard takes the role of the intercept, so factors are coded as if there were one.
    model = replace(ModelFormula.parse(formula, specials=("strata", "cluster")), has_intercept=True)
    model.find_term(None)
    return fit_cox_model(select_follow_up(sheet, time, event, entry, model.variables), model, ties == "efron")


@table_function(
    "survival",
    '"group" VARCHAR, "time" DOUBLE, n_at_risk INTEGER, n_events INTEGER, n_censored INTEGER, survival DOUBLE, '
    "std_error DOUBLE, ci_low DOUBLE, ci_high DOUBLE, median DOUBLE, n_subjects INTEGER, statistic DOUBLE, df INTEGER, "
    "p_value DOUBLE",
)
def estimate_survival(
    time: str,
    event: str,
    by: str | None = None,
    *,
    entry: str | None = None,
    strata: Sequence[str] = (),
    sheet: pa.Table = rows("clinical_rows"),
) -> Columns:
    """Kaplan–Meier curves and the log-rank test, as R's survfit() and survdiff(). One row per group and time.

    A subject counts once, however many samples it has. `median` and `n_subjects` are the group's. `statistic`, `df`
    and `p_value` compare all groups, with a robust variance if the pedigree relates subjects.

    Arguments:
        time: the column with the time of the event, or of the end of follow-up
        event: the column that says whether the event was observed, such as 0/1, Dead/Alive or 1:DECEASED
        by: the column of groups, or NULL for one curve
        entry: the column with the time after which a subject is at risk, for delayed entry
        strata: the columns within whose values the test compares the groups
        sheet: rows of subjects or of samples

    Example:
        SELECT DISTINCT "group", n_subjects, median, p_value
        FROM estimate_survival('survival_time', 'died', 'subtype') ORDER BY ALL;
    """
    follow_up = select_follow_up(sheet, time, event, entry, [*strata, by] if by else strata)
    return estimate_group_curves(follow_up, by, strata)
