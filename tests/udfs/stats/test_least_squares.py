"""The kernel of generalised least squares against dense linear algebra."""

import numpy as np
import pytest
from scipy.linalg import block_diag

from epiduck.udfs.stats.regression.least_squares import CorrelatedBlock, LeastSquares, ModelBasis


@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_fits_equal_dense_fits_of_the_observed_samples(seed, is_weighted):
    rng, n = np.random.default_rng(seed), 40
    order = rng.permutation(n)
    roots = [rng.normal(size=(count, size, size)) for count, size in ((4, 1), (3, 2), (5, 6))]
    members = order[:4].reshape(4, 1), order[4:10].reshape(3, 2), order[10:].reshape(5, 6)
    blocks = [CorrelatedBlock(samples, root @ root.mT) for samples, root in zip(members, roots, strict=True)]
    covariance = np.empty((n, n))
    covariance[np.ix_(order, order)] = block_diag(*(matrix for block in blocks for matrix in block.covariance))
    basis = ModelBasis.from_columns(np.c_[np.ones(n), rng.normal(size=n)], rng.normal(size=(n, 2)))
    ratios, variances = np.array([0, 0.5, 20]), rng.lognormal(size=(3, n))
    values, weights = rng.normal(100, 1, (8, n)), rng.lognormal(0, is_weighted, (8, n))
    values[rng.random(values.shape) < np.linspace(0, 0.5, 8)[:, None]] = np.nan
    model = LeastSquares.from_covariances(basis, blocks, ratios, variances)
    fits = model.fit_block(values, weights if is_weighted else None)
    for row, is_present in enumerate(~np.isnan(values)):
        x, y, log_determinants = basis.terms.T[is_present], values[row, is_present], []
        for k, ratio in enumerate(ratios):
            scale = np.sqrt(variances[k] / weights[row])
            dense = ((np.eye(n) + ratio * covariance) * np.outer(scale, scale))[np.ix_(is_present, is_present)]
            information = x.T @ np.linalg.solve(dense, x)
            estimates = np.linalg.solve(information, x.T @ np.linalg.solve(dense, y))
            residuals, factor = y - x @ estimates, fits.factor[row, k]
            assert fits.squares[row, k] == pytest.approx(residuals @ np.linalg.solve(dense, residuals))
            assert np.linalg.solve(factor.T, fits.scores[row, k]) == pytest.approx(estimates[2:])
            assert np.linalg.inv(factor @ factor.T) == pytest.approx(np.linalg.inv(information)[2:, 2:])
            log_determinants.append(np.linalg.slogdet(dense)[1] + np.linalg.slogdet(information)[1])
        assert np.diff(fits.log_determinant[row]) == pytest.approx(np.diff(log_determinants))
        assert fits.df[row] == is_present.sum() - 4
