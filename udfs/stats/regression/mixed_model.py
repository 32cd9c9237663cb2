"""A linear model whose errors may be correlated within subjects or families, unequal in variance, or heavy-tailed.

The correlation and each variance ratio is a parameter of every feature, with a prior that a subset of the features
gives. The parameters are varied one at a time around their typical values, and their effects on the test are added.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.special import fdtri

from epiduck.common.arrays import Floats
from epiduck.common.parallel import check_cancelled
from epiduck.udfs.stats.distributions import compute_f_p, compute_t_p
from epiduck.udfs.stats.moments import ignore_float_errors
from epiduck.udfs.stats.regression.least_squares import (
    CandidateFits,
    CorrelatedBlock,
    LeastSquares,
    ModelBasis,
    build_independent_blocks,
)
from epiduck.udfs.stats.regression.moderated import moderate_variances
from epiduck.udfs.stats.regression.unequal_variances import MAX_LEVEL_FACTOR, TAIL_LEVEL, VarianceStructure
from epiduck.udfs.stats.regression.variance_priors import ParameterGrid

# The log of the factor by which the random effect inflates the variance of a cluster's mean.
_CORRELATION_GRID = ParameterGrid.from_range(0, 8.1, 10)
# The log of a variance ratio, relative to that of the typical feature.
_RATIO_GRID = ParameterGrid.from_range(-4.4, 4.4, 9)
# The tails of the errors reach the test when the squares of the term's leverages sum to more than this.
_MIN_LEVERAGE_CONCENTRATION = 0.03
_PERMUTED_FIT_COUNT, _MAX_PERMUTATIONS = 60_000, 200


class TermFits(NamedTuple):
    """Each feature's fit before its variance is moderated. `estimate`² / `unscaled` is the term's sum of squares."""

    estimate: Floats
    unscaled: Floats
    squares: Floats
    df: Floats
    tested_rank: Floats
    # What the variance parameters add to the variance of log(`unscaled`), and the first one's posterior mean.
    uncertainty: Floats
    parameter: Floats


class VarianceParameter(NamedTuple):
    grid: ParameterGrid
    prior: Floats
    # The candidate covariances that are the nodes of `grid`.
    candidates: slice


@dataclass(frozen=True)
class MixedModel:
    least_squares: LeastSquares
    correlation: VarianceParameter | None = None
    variance_ratios: tuple[VarianceParameter, ...] = ()
    # For heavy-tailed errors: an addition to 1 / df, and a factor for the variance.
    tail_correction: tuple[float, float] | None = None

    @classmethod
    def from_basis(cls, basis: ModelBasis) -> MixedModel:
        """The model of independent errors with equal variances, which is limma's."""
        return cls(LeastSquares.from_basis(basis))

    @classmethod
    @ignore_float_errors
    def from_features(
        cls,
        basis: ModelBasis,
        values: Floats,
        weights: Floats | None,
        covariances: list[list[CorrelatedBlock]],
        structure: VarianceStructure | None,
    ) -> MixedModel:
        """Estimate the priors from `values`, a subset of the features.

        The likeliest of `covariances` is that of the random effect. The variances follow `structure` only if the test
        with equal variances would miss its level.
        """
        profile = np.ones(values.shape[1]) if structure is None else structure.estimate_profile(basis, values, weights)
        blocks, correlation, typical_ratio = build_independent_blocks(len(profile)), None, 0.0
        ratios, variances, best_likelihood = np.empty(0), np.empty((0, len(profile))), -np.inf
        for covariance in covariances:
            cluster_size = sum(block.covariance.sum() for block in covariance) / len(profile)
            nodes = np.expm1(_CORRELATION_GRID.nodes) / cluster_size
            variances = np.tile(profile, (len(nodes), 1))
            fits = LeastSquares.from_covariances(basis, covariance, nodes, variances).fit_block(values, weights)
            _bound_correlation(fits)
            prior, likelihood = _CORRELATION_GRID.estimate_prior(fits)
            if likelihood > best_likelihood:
                ratios, blocks, best_likelihood = nodes, covariance, likelihood
                correlation = VarianceParameter(_CORRELATION_GRID, prior, slice(0, len(nodes)))
                typical_ratio = np.expm1(_CORRELATION_GRID.points[np.cumsum(prior).searchsorted(0.5)]) / cluster_size
        if structure is None:
            if correlation is None:
                return cls.from_basis(basis)
            return cls(LeastSquares.from_covariances(basis, blocks, ratios, variances), correlation)
        parameters = []
        for direction in structure.directions:
            node_variances = profile * np.exp(np.outer(_RATIO_GRID.nodes, direction))
            node_ratios = np.full(len(node_variances), typical_ratio)
            fits = LeastSquares.from_covariances(basis, blocks, node_ratios, node_variances).fit_block(values, weights)
            candidates = slice(len(ratios), len(ratios) + len(node_ratios))
            parameters.append(VarianceParameter(_RATIO_GRID, _RATIO_GRID.estimate_prior(fits)[0], candidates))
            ratios, variances = np.append(ratios, node_ratios), np.vstack([variances, node_variances])
        if structure.holds_level(basis, profile, _RATIO_GRID.points, [parameter.prior for parameter in parameters]):
            model, profile = cls.from_features(basis, values, weights, covariances, None), np.ones(len(profile))
        else:
            model = cls(LeastSquares.from_covariances(basis, blocks, ratios, variances), correlation, tuple(parameters))
        leverages = np.concatenate([basis.tested_leverage[block.samples].sum(axis=1) for block in blocks])
        if np.sum((leverages / basis.tested_count) ** 2) < _MIN_LEVERAGE_CONCENTRATION or not len(values):
            return model
        # Clusters that span groups of different variance are not exchangeable.
        if structure.is_mildly_skewed or (correlation and structure.is_categorical):
            return model
        precision = np.ones_like(values) if weights is None else weights
        if model.variance_ratios and not correlation:
            # Permuting a feature's own variance ratio into other samples would make it look like heavy tails.
            log_ratios = model.fit_block(values, weights).parameter
            precision = precision * np.exp(-np.outer(log_ratios, structure.directions[0]))
        correction = model._estimate_tail_correction(values, weights, blocks, profile, precision)
        return replace(model, tail_correction=correction)

    @property
    def is_ordinary(self) -> bool:
        """Whether the fit is ordinary least squares, or with `weights` weighted least squares."""
        return self.correlation is None and not self.variance_ratios

    @ignore_float_errors
    def fit_block(self, values: Floats, weights: Floats | None = None) -> TermFits:
        fits = self.least_squares.fit_block(values, weights)
        scores, zeros = fits.scores[:, 0], np.zeros(len(values))
        if scores.shape[1] == 1:
            estimate, unscaled = scores[:, 0] / fits.factor[:, 0, 0, 0], fits.factor[:, 0, 0, 0] ** -2
        else:
            estimate, unscaled = np.linalg.norm(scores, axis=1), zeros + 1
        first = TermFits(estimate, unscaled, fits.squares[:, 0], fits.df, fits.tested_rank, zeros, zeros)
        if self.is_ordinary:
            return first
        averaged = self._average_candidates(fits)
        # A feature without residual variance says nothing about the parameters.
        is_averaged = np.isfinite(averaged.unscaled) & (averaged.squares > 0)
        return TermFits(*np.where(is_averaged, averaged, first))

    def _average_candidates(self, fits: CandidateFits) -> TermFits:
        parameters, uncertainty = list(self.variance_ratios), np.zeros(len(fits.df))
        centre = parameters[0].candidates.start + len(_RATIO_GRID.nodes) // 2 if parameters else 0
        if self.correlation:
            parameters.insert(0, self.correlation)
            uncertainty = _bound_correlation(fits.take_candidates(self.correlation.candidates))
        weights = [grid.compute_weights(fits.take_candidates(nodes), prior) for grid, prior, nodes in parameters]
        node_weights = np.hstack([w @ p.grid.interpolation.T for w, p in zip(weights, parameters, strict=True)])
        estimates, unscaled = _reduce_to_contrast(fits, node_weights)
        df = fits.df[:, None]
        log_variances = np.log(unscaled * fits.squares / df)
        # Scaling each covariance to the same determinant makes the feature's variance orthogonal to the parameters.
        log_squares = np.log(fits.squares) + (fits.log_determinant - fits.log_determinant[:, [centre]]) / df
        quantities = estimates, log_variances, log_squares
        posteriors = [
            grid.summarise_posterior(point_weights, *(quantity[:, nodes] for quantity in quantities))
            for (grid, _, nodes), point_weights in zip(parameters, weights, strict=True)
        ]
        estimate, log_variance, mean_log_squares = (
            sum(posterior[index] for posterior in posteriors) - (len(parameters) - 1) * quantity[:, centre]
            for index, quantity in enumerate(quantities)
        )
        return TermFits(
            estimate,
            np.exp(log_variance - mean_log_squares) * fits.df,
            np.exp(mean_log_squares),
            fits.df,
            fits.tested_rank,
            np.maximum(uncertainty, sum(posterior.uncertainty for posterior in posteriors)),
            posteriors[0].parameter,
        )

    @ignore_float_errors
    def compute_tests(self, fits: TermFits, trend: Floats | None = None, moderate: bool = True) -> dict[str, Floats]:
        """Return the result columns of each feature. With several tested columns the statistic is F."""
        if moderate:
            variance, df = self._compute_variances(fits, trend)
        else:
            variance, df = fits.unscaled * fits.squares / fits.df, fits.df
        estimate = np.where(fits.tested_rank > 0, fits.estimate, np.nan)
        t = estimate / np.sqrt(variance)
        t[np.isinf(t)] = np.nan
        basis, df = self.least_squares.basis, df + 0 * t
        if basis.tested_count == 1:
            estimate, std_error = estimate / basis.tested_norm, np.sqrt(variance) / basis.tested_norm + 0 * t
            statistic, p_value = t, compute_t_p(t, df)
        else:
            estimate = std_error = np.full(len(t), np.nan)
            statistic = t**2 / fits.tested_rank
            p_value = compute_f_p(statistic, np.maximum(fits.tested_rank, 1), df)
        columns = {"estimate": estimate, "std_error": std_error, "statistic": statistic, "p_value": p_value}
        return columns | {"df": df, "term_df": fits.tested_rank + 0 * t}

    def _compute_variances(self, fits: TermFits, trend: Floats | None = None) -> tuple[Floats, Floats]:
        """The moderated variance of each estimate, and its degrees of freedom."""
        if trend is None and not self.is_ordinary:
            # Rounding keeps the spline's knots apart when the features share one value of the parameter.
            trend = np.round(fits.parameter, 1)
        variance, df = moderate_variances(fits.squares, fits.df, trend)
        variance = variance * fits.unscaled
        if not self.is_ordinary:
            # This t distribution's log variance has the posterior's mean and variance: trigamma(df / 2) ≈ 2 / (df - 1).
            full_df, df = df, np.where(df > 1, 1 + 1 / (1 / (df - 1) + fits.uncertainty / 2), df)
            variance *= np.exp((1 + 1 / (3 * full_df)) / full_df - (1 + 1 / (3 * df)) / df)
        if self.tail_correction:
            return variance * self.tail_correction[1], 1 / (1 / df + self.tail_correction[0])
        return variance, df

    def _estimate_tail_correction(
        self, values: Floats, weights: Floats | None, blocks: list[CorrelatedBlock], profile: Floats, precision: Floats
    ) -> tuple[float, float] | None:
        """Permute the residuals of whole clusters. If their tests miss the level, match two of their quantiles."""
        basis, rng = self.least_squares.basis, np.random.default_rng(0)
        scale = np.sqrt(profile / precision)
        residuals, residual_df = basis.compute_residuals(values, profile)
        residuals /= scale * np.sqrt(np.where(residual_df > 1e-6, residual_df, np.nan))
        parts, permutation = [], np.arange(len(profile))
        for _ in range(min(_PERMUTED_FIT_COUNT // len(values), _MAX_PERMUTATIONS)):
            check_cancelled()
            for block in blocks:
                permutation[block.samples] = rng.permutation(block.samples)
            parts.append(self.fit_block(residuals.take(permutation, axis=1) * scale, weights))
        fits = TermFits(*np.concatenate(parts, axis=1))
        variance, df = self._compute_variances(fits)
        f, rank = fits.estimate**2 / variance / fits.tested_rank, basis.tested_count
        f, df = f[np.isfinite(f)], df[np.isfinite(f)]
        if len(f) * TAIL_LEVEL < 10:
            return None
        largest = np.argsort(f)[-len(f) // 20 :]
        if np.sum(compute_f_p(f[largest], rank, df[largest]) < TAIL_LEVEL) < MAX_LEVEL_FACTOR * TAIL_LEVEL * len(f):
            return None
        probabilities, inverse_df = 1 - np.array([0.05, TAIL_LEVEL]), np.mean(1 / df)
        additions = np.linspace(0, 0.4, 81)
        factors = np.quantile(f, probabilities) / fdtri(rank, 1 / (inverse_df + additions[:, None]), probabilities)
        best = np.abs(np.log(factors[:, 1] / factors[:, 0])).argmin()
        return float(additions[best]), float(factors[best].max())


def _reduce_to_contrast(fits: CandidateFits, node_weights: Floats) -> tuple[Floats, Floats]:
    """Each candidate's estimate and unscaled variance of the contrast whose t² is largest under the posterior."""
    factor, scores = fits.factor, fits.scores
    if scores.shape[2] == 1:
        return scores[:, :, 0] / factor[:, :, 0, 0], factor[:, :, 0, 0] ** -2
    directions = np.einsum("ikab,ikb->ika", factor, scores) / fits.squares[:, :, None]
    contrast = np.einsum("ik,ika->ia", node_weights, directions)
    solved = np.zeros_like(scores)
    for a in range(scores.shape[2]):
        solved[:, :, a] = (contrast[:, [a]] - np.einsum("ikb,ikb->ik", factor[:, :, a], solved)) / factor[:, :, a, a]
    return np.einsum("ika,ika->ik", solved, scores), np.einsum("ika,ika->ik", solved, solved)


def _bound_correlation(fits: CandidateFits) -> Floats:
    """Raise `squares` where a cluster's samples are so alike, as duplicates are, that the peak is beyond the grid.

    Return the uncertainty that leaves such a feature with the degrees of freedom between clusters.
    """
    step, squares = _CORRELATION_GRID.nodes[1], fits.squares
    between = (squares[:, -2] - squares[:, -1]) / np.expm1(step)
    between_df = (fits.log_determinant[:, -1] - fits.log_determinant[:, -2]) / step
    shortfall = np.exp(step) * between * (fits.df / between_df - 1) - (squares[:, -1] - between)
    is_bounded = (between_df > 0.5) & (shortfall > 0)
    squares[is_bounded] += shortfall[is_bounded, None]
    return np.where(is_bounded, 2 / between_df - 2 / fits.df, 0)
