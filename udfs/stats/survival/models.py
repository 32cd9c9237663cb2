"""Whole survival analyses of subjects: a Cox model with all of its terms, and Kaplan–Meier curves by group."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from epiduck.common.arrays import Bools, Floats, Ints
from epiduck.common.messages import EpiduckError
from epiduck.common.parallel import check_cancelled
from epiduck.genomics.context import record_decision
from epiduck.genomics.covariates import read_categories
from epiduck.udfs.stats.distributions import compute_chi2_p, compute_critical_z, compute_normal_p
from epiduck.udfs.stats.survival.life_tables import build_curve_columns, compute_quadratic_forms, find_median_times
from epiduck.udfs.stats.survival.risk_sets import RiskSets
from epiduck.udfs.stats.survival.subjects import FollowUp
lazy from epiduck.genomics.formulas import ModelFormula

MAX_GROUP_COUNT = 1000


@dataclass(frozen=True)
class CoxLikelihood:
    """The partial likelihood of the columns `x` at `coefficients`."""

    risk_sets: RiskSets
    x: Floats
    coefficients: Floats
    risks: Floats
    # For each event, the total risk and the mean of `x` in its risk set.
    totals: Floats
    means: Floats
    log_likelihood: float

    @classmethod
    def evaluate(cls, risk_sets: RiskSets, x: Floats, coefficients: Floats) -> CoxLikelihood:
        predictor = x @ coefficients
        predictor -= predictor.max()
        risks = np.exp(predictor)[:, None]
        sums = risk_sets.sum_for_events(np.hstack([risks, risks * x]))
        with np.errstate(all="ignore"):
            log_likelihood = float(np.sum(predictor[risk_sets.event_rows] - np.log(sums[:, 0])))
            return cls(risk_sets, x, coefficients, risks, sums[:, :1], sums[:, 1:] / sums[:, :1], log_likelihood)

    @property
    def schoenfeld_residuals(self) -> Floats:
        return self.x[self.risk_sets.event_rows] - self.means

    def compute_information(self, weights: Floats | float = 1.0) -> Floats:
        """Return the information, with each event's contribution multiplied by its row of `weights`."""
        expected = self.risks * self.risk_sets.sum_for_subjects(weights / self.totals)
        return self.x.T @ (expected * self.x) - self.means.T @ (weights * self.means)

    def sum_score_residuals(self, clusters: Ints) -> Floats:
        """Return each cluster's contribution to the score."""
        sets = self.risk_sets
        exposure = sets.sum_for_subjects(np.hstack([1 / self.totals, self.means / self.totals]))
        residuals = self.risks * (exposure[:, 1:] - self.x * exposure[:, :1])
        tie_means = sets.sum_by_step(
            sets.event_steps, self.means / np.bincount(sets.event_steps)[sets.event_steps, None]
        )
        residuals[sets.event_rows] += self.x[sets.event_rows] - tie_means[sets.event_steps]
        return np.column_stack([np.bincount(clusters, column) for column in residuals.T])


def _maximise_likelihood(risk_sets: RiskSets, x: Floats) -> tuple[CoxLikelihood, Bools]:
    """Return the fit by Newton's method, and which coefficients are infinite. The columns have unit variance."""
    fit, step = CoxLikelihood.evaluate(risk_sets, x, np.zeros(x.shape[1])), np.zeros(x.shape[1])
    for _ in range(100 if x.shape[1] else 0):
        check_cancelled()
        score = fit.schoenfeld_residuals.sum(axis=0)
        step = np.linalg.lstsq(fit.compute_information(), score, rcond=1e-15)[0]
        for scale in 0.5 ** np.arange(30):
            candidate = CoxLikelihood.evaluate(risk_sets, x, fit.coefficients + scale * step)
            if fit.log_likelihood - 1e-10 <= candidate.log_likelihood < np.inf:
                fit = candidate
                break
        if score @ step < 1e-9:
            break
    # An infinite coefficient keeps moving after the likelihood has converged.
    return fit, np.abs(step) * np.ptp(x, axis=0) > 0.01


def _find_estimable_columns(risk_sets: RiskSets, x: Floats) -> Bools:
    """Select the columns that vary within the risk sets, given the columns before them."""
    information = CoxLikelihood.evaluate(risk_sets, x, np.zeros(x.shape[1])).compute_information()
    is_estimable = np.zeros(len(information), bool)
    for index in range(len(information)):
        if (pivot := information[index, index]) > 1e-9 * len(risk_sets.event_rows):
            is_estimable[index] = True
            information -= np.outer(information[index], information[index]) / pivot
    return is_estimable


def _test_proportional_hazards(fit: CoxLikelihood, follow_up: FollowUp, column_sets: Sequence[Ints]) -> Floats:
    """Return the p-value of each set of columns' interaction with 1 − S(t), by the score test of R's cox.zph()."""
    pooled = RiskSets.from_outcomes(follow_up.entries, follow_up.times, follow_up.events)
    transformed = 1 - np.r_[1, pooled.estimate_curve()[2]][pooled.last_step[fit.risk_sets.event_rows], None]
    transformed -= transformed.mean()
    score, cross = (transformed * fit.schoenfeld_residuals).sum(axis=0), fit.compute_information(transformed)
    explained = cross @ np.linalg.lstsq(fit.compute_information(), cross, rcond=1e-15)[0]
    covariance = fit.compute_information(transformed**2) - explained
    return np.array([_compute_joint_p(score, covariance, columns) for columns in column_sets])


def _compute_joint_p(values: Floats, covariance: Floats, columns: Ints) -> float:
    return float(compute_chi2_p(*compute_quadratic_forms(values[columns], covariance[np.ix_(columns, columns)])))


def _encode_combinations(sheet: pa.Table, names: Sequence[str]) -> Ints:
    codes = np.column_stack([np.zeros(len(sheet), np.int64), *(read_categories(sheet, name).codes for name in names)])
    return np.unique(codes, axis=0, return_inverse=True)[1]


def fit_cox_model(follow_up: FollowUp, formula: ModelFormula, efron: bool) -> dict[str, Any]:
    """Return the columns of `fit_survival_model`."""
    if not follow_up.events.any():
        raise EpiduckError(f"None of the {len(follow_up.times):,} subjects has an event, so no model can be fitted.")
    model = formula.build_matrix(follow_up.sheet, tested=formula.terms)
    columns = np.concatenate(list(model.columns_by_term.values()))
    term_codes = np.repeat(np.arange(len(formula.terms)), [len(indices) for indices in model.columns_by_term.values()])
    scales = model.values[:, columns].std(axis=0)
    x = (model.values[:, columns] - model.values[:, columns].mean(axis=0)) / np.where(scales > 0, scales, 1)
    strata = _encode_combinations(follow_up.sheet, formula.specials.get("strata", []))
    risk_sets = RiskSets.from_outcomes(follow_up.entries, follow_up.times, follow_up.events, strata, efron)
    is_estimable = _find_estimable_columns(risk_sets, x)
    if not is_estimable.any():
        raise EpiduckError("No term of the formula varies among the subjects at risk within a stratum.")
    x, scales, term_codes = x[:, is_estimable], scales[is_estimable], term_codes[is_estimable]
    fit, is_infinite = _maximise_likelihood(risk_sets, x)
    covariance = np.linalg.pinv(fit.compute_information(), 1e-15)
    column_sets = [np.flatnonzero(term_codes == code) for code in np.unique(term_codes)]
    term_indices = np.unique(term_codes, return_inverse=True)[1]

    clusters = follow_up.families
    if "cluster" in formula.specials:
        clusters = _encode_combinations(follow_up.sheet, formula.specials["cluster"])
    elif clusters is not None:
        record_decision(f"Standard errors are robust to dependence within {len(set(clusters)):,} families.")
    if clusters is None:
        reduced = [_maximise_likelihood(risk_sets, np.delete(x, indices, axis=1))[0] for indices in column_sets]
        ratios = [2 * (fit.log_likelihood - other.log_likelihood) for other in reduced]
        p_term = compute_chi2_p(ratios, np.bincount(term_indices))
    else:
        if len(set(clusters)) <= x.shape[1]:
            raise EpiduckError(f"{len(set(clusters)):,} families or clusters are too few for robust standard errors.")
        influence = fit.sum_score_residuals(clusters) @ covariance
        covariance = influence.T @ influence
        finite_coefficients = np.where(is_infinite, np.nan, fit.coefficients)
        p_term = np.array([_compute_joint_p(finite_coefficients, covariance, indices) for indices in column_sets])

    def expand(values: Floats) -> Floats:
        expanded = np.full(len(columns), np.nan)
        expanded[is_estimable] = values
        return expanded

    estimate = expand(np.where(is_infinite, np.nan, fit.coefficients / scales))
    std_error = expand(np.where(is_infinite, np.nan, np.sqrt(np.abs(np.diag(covariance))) / scales))
    *p_proportional, p_global = _test_proportional_hazards(fit, follow_up, [*column_sets, np.arange(x.shape[1])])
    margin = compute_critical_z(0.95) * std_error
    infinite_note = "separation: the estimate is infinite, so only p_term is given"
    notes = np.where(is_estimable, infinite_note, "constant among the subjects at risk, given the strata and terms")
    with np.errstate(over="ignore"):
        hazard_ratio, ci_low, ci_high = np.exp([estimate, estimate - margin, estimate + margin])
    return {
        "term": [model.names[index] for index in columns],
        "estimate": estimate,
        "std_error": std_error,
        "hazard_ratio": hazard_ratio,
        "ci_low": ci_low,
        "ci_high": ci_high,
        "p_value": compute_normal_p(estimate / std_error),
        "p_term": expand(p_term[term_indices]),
        "p_proportional": expand(np.array(p_proportional)[term_indices]),
        "p_proportional_global": np.full(len(columns), p_global),
        "log_likelihood": np.full(len(columns), fit.log_likelihood),
        "n_subjects": np.full(len(columns), len(x)),
        "n_events": np.full(len(columns), len(risk_sets.event_rows)),
        "note": pa.array(notes, mask=~np.isnan(estimate)),
    }


def estimate_group_curves(follow_up: FollowUp, by: str | None, strata: Sequence[str]) -> dict[str, Any]:
    """Return the columns of `estimate_survival`."""
    groups = read_categories(follow_up.sheet, by) if by else None
    labels, codes = (groups.levels, groups.codes) if groups else (["all"], np.zeros(len(follow_up.times), np.int64))
    if len(labels) > MAX_GROUP_COUNT:
        raise EpiduckError(
            f"{by} has {len(labels):,} values, and the maximum is {MAX_GROUP_COUNT:,}. Use fit_survival_model()."
        )
    parts = []
    for code in range(len(labels)):
        members = codes == code
        sets = RiskSets.from_outcomes(follow_up.entries[members], follow_up.times[members], follow_up.events[members])
        at_risk, events, survival, variance = sets.estimate_curve()
        parts.append([sets.step_times, at_risk, events, np.bincount(sets.last_step) - events, survival, variance])
    curves, lengths = build_curve_columns(*np.hstack(parts)), [len(part[0]) for part in parts]
    medians = find_median_times(np.r_[0, np.cumsum(lengths)], curves["time"], curves["survival"])
    statistic, df = _compute_log_rank(
        follow_up, np.eye(len(labels))[codes], _encode_combinations(follow_up.sheet, strata)
    )
    return curves | {
        "group": np.repeat(labels, lengths),
        "median": np.repeat(medians, lengths),
        "n_subjects": np.repeat(np.bincount(codes), lengths),
        "statistic": np.full(sum(lengths), statistic if df else np.nan),
        "df": np.full(sum(lengths), df),
        "p_value": np.full(sum(lengths), compute_chi2_p(statistic, df)),
    }


def _compute_log_rank(follow_up: FollowUp, indicators: Floats, strata: Ints) -> tuple[Floats, Ints]:
    """The score test of the groups. Its variance is hypergeometric, or robust if subjects are related."""
    sets = RiskSets.from_outcomes(follow_up.entries, follow_up.times, follow_up.events, strata)
    null = CoxLikelihood.evaluate(sets, indicators, np.zeros(indicators.shape[1]))
    if follow_up.families is None:
        tie_counts = np.bincount(sets.event_steps)[sets.event_steps, None]
        covariance = null.compute_information((null.totals - tie_counts) / np.maximum(null.totals - 1, 1))
    else:
        record_decision(f"The log-rank test is robust to dependence within {len(set(follow_up.families)):,} families.")
        scores = null.sum_score_residuals(follow_up.families)
        covariance = scores.T @ scores
    return compute_quadratic_forms(null.schoenfeld_residuals.sum(axis=0), covariance)
