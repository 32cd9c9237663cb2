"""Linear, logistic, conditional logistic and Cox regression on arrays: one tested term beside covariates."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from epiduck.common.arrays import Floats, Ints, decode_notes
from epiduck.udfs.stats.distributions import (
    compute_chi2_p,
    compute_critical_t,
    compute_critical_z,
    compute_normal_p,
    compute_t_p,
)
from epiduck.udfs.stats.regression import newton
from epiduck.udfs.stats.regression.newton import BRESLOW, CONDITIONAL, EFRON, LINEAR, LOGISTIC

# The model codes are re-exported for callers.
__all__ = ["BRESLOW", "CONDITIONAL", "EFRON", "LINEAR", "LOGISTIC"]

_SORT_BATCH_ROWS = 512
_REASONS = (
    None,
    "no complete rows",
    "no events",
    "the outcome is constant",
    "the tested term is constant, or follows from the covariates and strata",
    "no residual degrees of freedom",
    "the fit is exact",
    "the fit did not converge",
    "separation: the estimate is infinite, so only the likelihood ratio test is given",
    "separation: a covariate's estimate is infinite",
)


@dataclass(frozen=True)
class RegressionDesign:
    """The complete rows of a model, sorted by group, stratum and descending time. `rows` holds input indices."""

    model: int
    rows: Ints
    covariates: Floats
    responses: Floats
    group: Ints

    @classmethod
    def from_arrays(
        cls,
        model: int,
        outcome: Floats,
        covariates: Floats | None = None,
        time: Floats | None = None,
        stratum: Floats | None = None,
        group: Ints | None = None,
        tiebreak: Floats | None = None,
    ) -> RegressionDesign:
        """`covariates` is rows by terms, and `group` ascends. A linear model takes its tested term as `outcome`."""
        zeros = np.zeros(len(outcome))
        terms = np.empty((0, len(outcome))) if covariates is None else covariates.T
        responses = np.array([outcome, zeros if time is None else time, zeros if stratum is None else stratum], float)
        group = zeros.astype(np.int64) if group is None else group
        # Sorting by every column makes the sums, and so their rounding, independent of the input order.
        keys = [*terms, responses[newton.OUTCOME], -responses[newton.TIME], responses[newton.STRATUM], group]
        keys = keys if tiebreak is None else [tiebreak, *keys]
        # Sorting a few groups at a time keeps them in the CPU cache.
        edges = [*np.unique(np.searchsorted(group, group[::_SORT_BATCH_ROWS])), len(group)]
        parts = [start + np.lexsort([key[start:end] for key in keys]) for start, end in pairwise(edges)]
        order = np.concatenate([np.empty(0, np.int64), *parts])
        rows = order[(np.isfinite(responses).all(axis=0) & np.isfinite(terms).all(axis=0))[order]]
        return cls(model, rows, terms.take(rows, axis=1).astype(float), responses.take(rows, axis=1), group[rows])

    def take_rows(self, selection: Any) -> RegressionDesign:
        indices = np.arange(len(self.rows))[selection]
        covariates, responses = self.covariates.take(indices, axis=1), self.responses.take(indices, axis=1)
        return RegressionDesign(self.model, self.rows[indices], covariates, responses, self.group[indices])

    def fit_groups(self, varying: Floats, groups: int = 1, ridge: float = 0.0) -> RegressionFits:
        """One fit per group, with `varying` as the tested term, or as a linear model's outcome."""
        offsets = np.searchsorted(self.group, np.arange(groups + 1))
        return self._fit_ranges(offsets[:-1], offsets[1:], varying[self.rows].astype(float), 0, ridge)

    def fit_features(self, block: Floats) -> RegressionFits:
        """One fit per row of a block of features by samples, each on the samples where it has a value."""
        starts = np.zeros(len(block), np.int64)
        return self._fit_ranges(
            starts, starts + len(self.rows), block.take(self.rows, axis=1).ravel(), len(self.rows), 0.0
        )

    def _fit_ranges(self, starts: Ints, ends: Ints, varying: Floats, stride: int, ridge: float) -> RegressionFits:
        summary = np.full((len(starts), 5), np.nan)
        terms = np.full((len(starts), 3, len(self.covariates) + 1 + (self.model <= LOGISTIC)), np.nan)
        shared = self.covariates, self.responses, float(ridge)
        newton.fit_many(self.model, starts, ends, varying, stride, *shared, summary, terms)
        return RegressionFits(self.model, summary, terms)


@dataclass(frozen=True)
class RegressionFits:
    """The output arrays of `fit_many`."""

    model: int
    summary: Floats
    terms: Floats

    @classmethod
    def from_parts(cls, parts: list[RegressionFits]) -> RegressionFits:
        summaries, terms = zip(*((part.summary, part.terms) for part in parts), strict=True)
        return cls(parts[0].model, np.concatenate(summaries), np.concatenate(terms))

    def to_columns(self) -> dict[str, Any]:
        """Every column that a binding may return. `coefficients` has the tested term, then the covariates."""
        n, events, zero, reduced, full = self.summary.T
        status = self.terms[:, 2]
        linear, has_intercept = self.model == LINEAR, self.model <= LOGISTIC
        df = n - (status != newton.ALIASED).sum(axis=1)
        is_constant = (full == 0) & (self.terms[:, 0, 1:] == 0).all(axis=1) if linear else (events == 0) | (events == n)
        conditions = [
            n == 0,
            (events == 0) & (not linear),
            is_constant & (self.model <= CONDITIONAL),
            status[:, -1] == newton.ALIASED,
            (df == 0) & linear,
            (-2 * full < 1e-26 * n) & linear,
            (status == newton.UNCONVERGED).any(axis=1),
            status[:, -1] == newton.INFINITE,
            (status == newton.INFINITE).any(axis=1),
        ]
        code = np.select(conditions, list(range(1, len(_REASONS))), 0)
        testable = ~np.any(conditions[:7], axis=0)
        estimates = np.where(status == newton.ESTIMATED, self.terms[:, 0], np.nan)
        if not linear:
            estimates[np.any(conditions[:3], axis=0)] = np.nan
        if has_intercept:
            estimates[conditions[-1], 0] = np.nan
        with np.errstate(all="ignore"):
            errors = self.terms[:, 1] * (np.sqrt(-2 * full / df)[:, None] if linear else 1)
            errors[np.isnan(estimates) | ~testable[:, None]] = np.nan
            estimate, error = estimates[:, -1], errors[:, -1]
            order = np.roll(np.arange(int(has_intercept), estimates.shape[1]), 1)
            columns = {
                "n": n.astype(np.int64),
                "estimate": estimate,
                "std_error": error,
                "intercept": estimates[:, 0],
                "coefficients": estimates[:, order],
                "std_errors": errors[:, order],
                "note": decode_notes(code, _REASONS),
            }
            if linear:
                margin, t = compute_critical_t(0.95, df) * error, estimate / error
                return columns | {
                    "ci_low": estimate - margin,
                    "ci_high": estimate + margin,
                    "t": t,
                    "df": np.where(testable, df, np.nan),
                    "p_value": compute_t_p(t, df),
                    "r_squared": np.where(conditions[2], np.nan, 1 + 2 * full / n),
                }
            lrt = np.where(testable, np.maximum(2 * (full - reduced), 0), np.nan)
            margin = compute_critical_z(0.95) * error
            return columns | {
                "events": events,
                "odds_ratio" if self.model <= CONDITIONAL else "hazard_ratio": np.exp(estimate),
                "ci_low": np.exp(estimate - margin),
                "ci_high": np.exp(estimate + margin),
                "lrt": lrt,
                "p_value": compute_chi2_p(lrt, 1),
                "p_wald": compute_normal_p(estimate / error),
                "loglik_zero": zero,
                "loglik_reduced": reduced,
                "loglik": full,
            }


def fit_logistic(x: ArrayLike, y: ArrayLike, ridge: float = 0.0) -> Floats:
    """The intercept, then a coefficient for each column of `x`, from the complete rows.

    `y` lies in [0, 1] and may be fractional, as Platt's targets are. `ridge` subtracts ridge/2 · Σ coefficient²,
    except for the intercept. A constant or aliased column gets 0. Separated classes with no ridge get large
    coefficients that still predict them.
    """
    outcome = np.asarray(y, float)
    terms = np.asarray(x, float)
    terms = terms[:, None] if terms.ndim == 1 else terms
    design = RegressionDesign.from_arrays(LOGISTIC, outcome, terms[:, :-1], tiebreak=terms[:, -1])
    return design.fit_groups(terms[:, -1], ridge=ridge).terms[0, 0].copy()  # type: ignore[no-any-return]
