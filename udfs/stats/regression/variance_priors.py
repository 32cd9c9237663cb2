"""Empirical Bayes for one variance parameter of each feature, such as the ratio of two groups' variances.

The restricted likelihood is computed at a few nodes and interpolated to a fine grid. The distribution of the parameter
over features is estimated on that grid, and each feature's test is averaged over its posterior. Features that share
one value get the power of a consensus estimate, and features that differ get their own estimate and its uncertainty.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from epiduck.common.arrays import Floats
from epiduck.udfs.stats.regression.least_squares import CandidateFits

_POINTS_PER_INTERVAL = 6
_EM_ITERATIONS = 40


class Posterior(NamedTuple):
    """Posterior means for each feature."""

    estimate: Floats
    log_variance: Floats
    log_squares: Floats
    # The posterior variance of `log_variance`, which costs degrees of freedom.
    uncertainty: Floats
    parameter: Floats


@dataclass(frozen=True)
class ParameterGrid:
    """Equally spaced nodes, a finer grid of points, and the matrix (nodes × points) that interpolates between them."""

    nodes: Floats
    points: Floats
    interpolation: Floats

    @classmethod
    def from_range(cls, low: float, high: float, node_count: int) -> Self:
        nodes = np.linspace(low, high, node_count)
        points = np.linspace(low, high, (node_count - 1) * _POINTS_PER_INTERVAL + 1)

        def build_spline_basis(x: Floats) -> Floats:
            return np.vstack([x ** np.arange(4)[:, None], np.maximum(x - nodes[2:-2, None], 0) ** 3])

        return cls(nodes, points, np.linalg.solve(build_spline_basis(nodes), build_spline_basis(points)))

    def compute_log_likelihoods(self, fits: CandidateFits) -> Floats:
        """The restricted log likelihood at each point, with the feature's scale integrated out."""
        return -0.5 * (fits.df[:, None] * np.log(fits.squares) + fits.log_determinant) @ self.interpolation

    def estimate_prior(self, fits: CandidateFits) -> tuple[Floats, float]:
        """Return the probability of each point, and the log likelihood of the features under it."""
        log_likelihoods = self.compute_log_likelihoods(fits)
        log_likelihoods = log_likelihoods[np.isfinite(log_likelihoods).all(axis=1)]
        feature_count, uniform = len(log_likelihoods), np.full(len(self.points), 1 / len(self.points))
        if not feature_count:
            return uniform, 0.0
        peaks = log_likelihoods.max(axis=1, keepdims=True)
        likelihoods = np.exp(np.maximum(log_likelihoods - peaks, -200))
        # EM converges slowly when features are uninformative, so it starts from the best normal distribution.
        means, std_devs = (x.ravel() for x in np.meshgrid(self.points[::2], [0.1, 0.3, 0.6, 1, 2]))
        normals = np.exp(-0.5 * ((means[:, None] - self.points) / std_devs[:, None]) ** 2)
        normals = 0.999 * normals / normals.sum(axis=1, keepdims=True) + 0.001 * uniform
        # The penalty decides where the likelihood is flat, as it is for the variance of a group of one.
        prior = normals[np.argmax(np.log(likelihoods @ normals.T).sum(axis=0) - np.abs(means) - 2 * std_devs)]
        for _ in range(_EM_ITERATIONS):
            prior = prior * (1 / (likelihoods @ prior) @ likelihoods) / feature_count
        # A prior from few features is overfitted, and no value is impossible.
        uniform_weight = min(1 / (1 + (feature_count / 10) ** 2) + 0.5 / feature_count, 1)
        prior += uniform_weight * (uniform - prior)
        return prior, float(np.log(likelihoods @ prior).sum() + peaks.sum())

    def compute_weights(self, fits: CandidateFits, prior: Floats) -> Floats:
        """The posterior probability of each point."""
        weights = self.compute_log_likelihoods(fits) + np.log(prior)
        weights -= weights.max(axis=1, keepdims=True)
        # Single precision is several times faster, and its error is far below that of the interpolation.
        weights[:] = np.exp(np.maximum(weights, -60, dtype=np.float32))
        weights /= weights.sum(axis=1, keepdims=True)
        return weights

    def summarise_posterior(
        self, weights: Floats, estimates: Floats, log_variances: Floats, log_squares: Floats
    ) -> Posterior:
        """Average the quantities given at the nodes over the posterior `weights` of the points."""
        node_weights = weights @ self.interpolation.T

        def compute_moments(node_values: Floats) -> tuple[Floats, Floats]:
            mean = np.einsum("ij,ij->i", node_weights, node_values)
            deviations = (node_values - mean[:, None]) @ self.interpolation
            return mean, np.einsum("ij,ij,ij->i", weights, deviations, deviations)

        estimate, estimate_variance = compute_moments(estimates)
        log_variance, uncertainty = compute_moments(np.log(np.exp(log_variances) + estimate_variance[:, None]))
        mean_log_squares = np.einsum("ij,ij->i", node_weights, log_squares)
        return Posterior(estimate, log_variance, mean_log_squares, uncertainty, weights @ self.points)
