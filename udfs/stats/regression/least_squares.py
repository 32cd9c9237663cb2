"""Generalised least squares for every row of a block, on its non-missing samples, under several covariances at once."""

import math
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from epiduck.common.arrays import Floats, Ints
from epiduck.udfs.core.jit import kernel
from epiduck.udfs.stats.moments import compute_dot_product

# A term is dropped as aliased when the preceding terms leave less than this fraction of it unexplained.
_ALIAS_TOLERANCE = 1e-10


@dataclass(frozen=True)
class ModelBasis:
    """An orthonormal basis of a model matrix, as rows. The last `tested_count` rows span the tested columns."""

    terms: Floats
    tested_count: int
    # The norm of the last tested column's residual, which converts a coefficient of the basis to one of the model.
    tested_norm: float
    # Whether the untested columns span a constant.
    has_intercept: bool

    @classmethod
    def from_columns(cls, adjusted: Floats, tested: Floats) -> Self:
        """Both arguments are samples by columns. A column that follows from earlier ones is dropped."""
        untested, _ = _extend_basis(np.empty((0, len(tested))), adjusted)
        terms, norm = _extend_basis(untested, tested)
        has_intercept = len(_extend_basis(untested, np.ones((len(tested), 1)))[0]) == len(untested)
        return cls(terms, len(terms) - len(untested), norm, has_intercept)

    @property
    def residual_df(self) -> int:
        return int(self.terms.shape[1]) - len(self.terms)

    @property
    def tested_leverage(self) -> Floats:
        return np.asarray(np.sum(self.terms[len(self.terms) - self.tested_count :] ** 2, axis=0))

    @property
    def leverage(self) -> Floats:
        return np.asarray(np.sum(self.terms**2, axis=0))

    def compute_fitted_values(self, values: Floats, variances: Floats | float = 1.0) -> Floats:
        """The weighted least squares fit of each row. It is approximate if a value is missing."""
        projection = self._build_projection(variances)
        fitted = values @ projection.T @ self.terms
        if len(incomplete := np.flatnonzero(np.isnan(fitted[:, 0]))):
            observed = values[incomplete]
            is_missing = np.isnan(observed)
            imputed = np.nansum(observed, axis=1, keepdims=True) / np.maximum((~is_missing).sum(axis=1)[:, None], 1)
            for _ in range(4):
                imputed = np.where(is_missing, imputed, observed) @ projection.T @ self.terms
            fitted[incomplete] = imputed
        return np.asarray(fitted)

    def compute_residuals(self, values: Floats, variances: Floats) -> tuple[Floats, Floats]:
        """The residuals from `compute_fitted_values`, and each sample's residual degrees of freedom."""
        leverage = np.sum(self._build_projection(variances) * self.terms, axis=0)
        return values - self.compute_fitted_values(values, variances), 1 - leverage

    def _build_projection(self, variances: Floats | float) -> Floats:
        weighted = self.terms / variances
        return np.linalg.solve(weighted @ self.terms.T, weighted)


def _extend_basis(terms: Floats, columns: Floats) -> tuple[Floats, float]:
    last_norm = 0.0
    for column in columns.T:
        residual = column - terms @ column @ terms
        residual -= terms @ residual @ terms
        if (norm := float(np.linalg.norm(residual))) > 1e-9 * np.linalg.norm(column):
            terms, last_norm = np.vstack([terms, residual / norm]), norm
    return terms, last_norm


class CorrelatedBlock(NamedTuple):
    """Clusters of equal size: their samples (clusters × size) and random effect's covariance (clusters × size²)."""

    samples: Ints
    covariance: Floats


class CandidateFits(NamedTuple):
    """The first axis is the feature, and the second, except in `df` and `tested_rank`, the candidate covariance."""

    # The Cholesky factor of the tested terms' information, and their scores in its basis.
    factor: Floats
    scores: Floats
    squares: Floats
    # The log determinants in the restricted likelihood.
    log_determinant: Floats
    df: Floats
    tested_rank: Floats

    def take_candidates(self, selection: slice) -> CandidateFits:
        factor, scores, squares, log_determinant = (array[:, selection] for array in self[:4])
        return CandidateFits(factor, scores, squares, log_determinant, self.df, self.tested_rank)


@dataclass(frozen=True)
class LeastSquares:
    """The parts of a fit that features share. Samples are in `order`, in which every covariance is block diagonal."""

    basis: ModelBasis
    order: Ints
    terms: Floats
    # The inverse covariances in compressed sparse rows, with one row of `precisions` per candidate.
    offsets: Ints
    rows: Ints
    columns: Ints
    precisions: Floats
    weighted_terms: Floats
    products: Floats
    factors: Floats
    log_determinants: Floats

    @classmethod
    def from_covariances(
        cls, basis: ModelBasis, blocks: list[CorrelatedBlock], ratios: Floats, variances: Floats
    ) -> Self:
        """Candidate k is I + `ratios[k]` × the covariance in `blocks`, with sample i scaled to `variances[k, i]`."""
        order = np.concatenate([block.samples.ravel() for block in blocks])
        sizes = np.concatenate([np.full(block.samples.size, block.samples.shape[1]) for block in blocks])
        offsets, position = np.append(0, np.cumsum(sizes)), np.argsort(order)
        rows = np.repeat(np.arange(len(order)), sizes)
        columns = position[np.concatenate([np.tile(samples, samples.shape[1]).ravel() for samples, _ in blocks])]
        precisions, weighted_terms, log_determinants = [], [], np.log(variances).sum(axis=1)
        for samples, covariance in blocks:
            eigenvalues, vectors = np.linalg.eigh(covariance)
            spectrum = 1 + ratios[:, None, None] * np.maximum(eigenvalues, 0)
            scaled = vectors / np.sqrt(spectrum[:, :, None, :] * variances[:, samples, None])
            precision = scaled @ scaled.swapaxes(2, 3)
            precisions.append(precision.reshape(len(ratios), -1))
            weighted_terms.append((precision @ basis.terms.T[samples]).reshape(len(ratios), samples.size, -1))
            log_determinants += np.log(spectrum).sum(axis=(1, 2))
        terms, weighted = basis.terms.take(order, axis=1), np.concatenate(weighted_terms, axis=1)
        # The last row and column are for a feature's values.
        products, factors = np.zeros((2, len(ratios), len(terms) + 1, len(terms) + 1))
        products[:, :-1, :-1] = terms @ weighted
        factors[:, :-1, :-1] = np.linalg.cholesky(products[:, :-1, :-1])
        sparse = offsets, rows, columns, np.concatenate(precisions, axis=1)
        return cls(basis, order, terms, *sparse, weighted.swapaxes(1, 2).copy(), products, factors, log_determinants)

    @classmethod
    def from_basis(cls, basis: ModelBasis) -> Self:
        """Ordinary least squares."""
        sample_count = basis.terms.shape[1]
        return cls.from_covariances(
            basis, build_independent_blocks(sample_count), np.zeros(1), np.ones((1, sample_count))
        )

    def fit_block(self, values: Floats, weights: Floats | None = None) -> CandidateFits:
        """`values` is features by samples, with NaN for missing. `weights` are the values' inverse variances."""
        shape, tested_count = (len(values), len(self.precisions)), self.basis.tested_count
        fits = CandidateFits(
            np.zeros((*shape, tested_count, tested_count)),
            np.zeros((*shape, tested_count)),
            np.empty(shape),
            np.tile(self.log_determinants, (len(values), 1)),
            np.empty(len(values)),
            np.empty(len(values)),
        )
        _fit_rows(
            np.ascontiguousarray(values),
            np.empty((0, 0)) if weights is None else np.ascontiguousarray(weights),
            self.basis.has_intercept,
            self.order,
            self.terms,
            self.offsets,
            self.rows.view(np.uint64),
            self.columns.view(np.uint64),
            self.precisions,
            self.weighted_terms,
            self.products,
            self.factors,
            *fits,
        )
        return fits


def build_independent_blocks(sample_count: int) -> list[CorrelatedBlock]:
    return [CorrelatedBlock(np.arange(sample_count)[:, None], np.zeros((sample_count, 1, 1)))]


@kernel
def _fit_rows(
    values: Floats,
    weights: Floats,
    centre: bool,
    order: Ints,
    terms: Floats,
    offsets: Ints,
    rows: Ints,
    columns: Ints,
    precisions: Floats,
    weighted_terms: Floats,
    complete_products: Floats,
    complete_factors: Floats,
    tested_factor: Floats,
    scores: Floats,
    squares: Floats,
    log_determinant: Floats,
    df: Floats,
    tested_rank: Floats,
) -> None:
    size, width = terms.shape
    candidate_count, first_tested = len(precisions), size - scores.shape[2]
    is_weighted, is_diagonal = len(weights) > 0, len(rows) == width
    # The rows of `data` are the terms and then the feature's values, each times the root of the weights.
    data, entry_products, roots = np.empty((size + 1, width)), np.empty(len(rows)), np.empty(width)
    products, factors = complete_products.copy(), complete_factors.copy()
    missing, removed, scratch = np.empty(width, np.int64), np.empty((size + 1, width)), np.empty((size + 1, size + 1))
    max_cluster_size = 1
    for j in range(width):
        max_cluster_size = max(max_cluster_size, offsets[j + 1] - offsets[j])
        for a in range(size):
            data[a, j] = terms[a, j]
    cluster_factor = np.empty((max_cluster_size, max_cluster_size))
    for i in range(len(values)):
        # Subtracting one of the values avoids cancellation at a large offset.
        origin, missing_count = math.nan if centre else 0.0, 0
        for j in range(width):
            value = values[i, np.uint64(order[j])]
            if value == value:
                origin = origin if origin == origin else value
                data[size, j] = value - origin
            else:
                data[size, j], missing[missing_count] = 0.0, j
                missing_count += 1
        if is_weighted:
            for j in range(width):
                roots[j] = math.sqrt(weights[i, np.uint64(order[j])])
                data[size, j] *= roots[j]
            for a in range(size):
                for j in range(width):
                    data[a, j] = terms[a, j] * roots[j]
        for a in range(0 if is_weighted else size, size + 1):
            for b in range(a + 1):
                if b < a and not is_weighted:
                    for k in range(candidate_count):
                        products[k, a, b] = compute_dot_product(weighted_terms[k, b], data[a])
                    continue
                if is_diagonal:
                    for j in range(width):
                        entry_products[j] = data[a, j] * data[b, j]
                else:
                    for j in range(len(rows)):
                        entry_products[j] = data[a, rows[j]] * data[b, columns[j]]
                for k in range(candidate_count):
                    products[k, a, b] = compute_dot_product(precisions[k], entry_products)
        for k in range(candidate_count):
            # Omitting a sample equals fitting an indicator for it. Each column of `removed` is one indicator's
            # products with `data`, after Cholesky's method has made the indicators of a cluster orthonormal.
            determinant, first_missing = 1.0, 0
            for m in range(missing_count):
                start, end = offsets[missing[m]], offsets[missing[m] + 1]
                first_sample = np.int64(columns[start])
                if missing[first_missing] < first_sample:
                    first_missing = m
                for a in range(size + 1):
                    total = 0.0
                    for j in range(start, end):
                        total += precisions[k, j] * data[a, columns[j]]
                    removed[a, m] = total
                row = m - first_missing
                for b in range(row + 1):
                    total = precisions[k, start + missing[first_missing + b] - first_sample]
                    for j in range(b):
                        total -= cluster_factor[row, j] * cluster_factor[b, j]
                    if b < row:
                        cluster_factor[row, b] = total / cluster_factor[b, b]
                        for a in range(size + 1):
                            removed[a, m] -= cluster_factor[row, b] * removed[a, first_missing + b]
                    else:
                        cluster_factor[row, row] = math.sqrt(total)
                        determinant *= total
                for a in range(size + 1):
                    removed[a, m] /= cluster_factor[row, row]
                if not 1e-100 < determinant < 1e100:
                    log_determinant[i, k] += math.log(determinant)
                    determinant = 1.0
            # A complete row without weights reuses the factor of the terms, and needs only the last row.
            is_shared = not (is_weighted or missing_count)
            factor = factors[k] if is_shared else scratch
            for a in range(size if is_shared else 0, size + 1):
                for b in range(a + 1):
                    total = products[k, a, b]
                    if missing_count > 8:
                        total -= compute_dot_product(removed[a, :missing_count], removed[b, :missing_count])
                    else:
                        for m in range(missing_count):
                            total -= removed[a, m] * removed[b, m]
                    for j in range(b):
                        total -= factor[a, j] * factor[b, j]
                    if b < a:
                        factor[a, b] = total / factor[b, b]
                    elif a == size:
                        squares[i, k] = total
                    else:
                        factor[a, a] = math.sqrt(total) if total > _ALIAS_TOLERANCE * products[k, a, a] else math.inf
            rank = rank_of_tested = 0
            for a in range(size):
                is_estimable = factor[a, a] < math.inf
                rank += is_estimable
                if is_estimable:
                    determinant *= factor[a, a] ** 2
                if not 1e-100 < determinant < 1e100:
                    log_determinant[i, k] += math.log(determinant)
                    determinant = 1.0
                if a >= first_tested:
                    row = a - first_tested
                    rank_of_tested += is_estimable
                    scores[i, k, row], tested_factor[i, k, row, row] = factor[size, a], 1.0
                    for b in range(row + 1 if is_estimable else 0):
                        tested_factor[i, k, row, b] = factor[a, first_tested + b]
            if candidate_count > 1:
                log_determinant[i, k] += math.log(determinant)
            if k == 0:
                df[i], tested_rank[i] = width - missing_count - rank, rank_of_tested
            if squares[i, k] < 0 or df[i] == 0:
                squares[i, k] = 0.0
