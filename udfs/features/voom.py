"""RNA-seq counts for a linear model: the filter of Chen et al. (2016), and the weights of Law et al. (2014)."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from epiduck.common.arrays import Bools, Floats
from epiduck.genomics.matrix import Matrix
from epiduck.udfs.core.jit import kernel
from epiduck.udfs.features.tmm import compute_library_statistics
from epiduck.udfs.stats.moments import compute_group_moments, ignore_float_errors
from epiduck.udfs.stats.regression.least_squares import LeastSquares, ModelBasis
from epiduck.udfs.stats.regression.lowess import fit_lowess_curve

# Beyond this many samples of the smallest group, only a fraction of them need to express a gene.
_LARGE_GROUP, _LARGE_GROUP_FRACTION = 10, 0.7
_TREND_SPAN = 0.5


@dataclass(frozen=True)
class CountFilter:
    """A gene needs `min_count` reads, at the median library size, in about as many samples as the smallest group."""

    cutoffs: Floats
    min_sample_count: float
    min_total: float

    @classmethod
    def from_counts(cls, source: Matrix, min_count: float, min_group_size: float) -> Self:
        sizes = np.sum(list(source.map(lambda _, counts: _sum_present(counts, axis=0), "value")), axis=0)
        median_size = np.median(sizes[sizes > 0]) if (sizes > 0).any() else 1
        excess = max(min_group_size - _LARGE_GROUP, 0) * (1 - _LARGE_GROUP_FRACTION)
        cutoffs = np.where(sizes > 0, min_count * sizes / median_size, np.inf)
        return cls(cutoffs, min_group_size - excess - 1e-9 if min_count else 0, 1.5 * min_count)

    def classify_genes(self, counts: Floats) -> tuple[Bools, Bools]:
        """Which genes have any reads, and which have enough."""
        totals = _sum_present(counts, axis=1)
        has_enough_samples = np.count_nonzero(counts >= self.cutoffs, axis=1) >= self.min_sample_count
        return totals != 0, has_enough_samples & (totals >= self.min_total) & (totals != 0)


@dataclass(frozen=True)
class VoomModel:
    basis: ModelBasis
    # log2 of each effective library size in millions; NaN for a library with no reads.
    log_sizes: Floats
    # The square root of the residual standard deviation, at knots of the log count.
    knots: Floats
    root_std_devs: Floats

    @classmethod
    @ignore_float_errors
    def from_counts(cls, source: Matrix, basis: ModelBasis) -> Self:
        """Estimate TMM factors and the mean-variance trend from the genes of `source`."""
        log_sizes = np.log2((compute_library_statistics(source).effective_size + 1) / 1e6)
        least_squares = LeastSquares.from_basis(basis)

        @ignore_float_errors
        def summarise_genes(_: slice, counts: Floats) -> Floats:
            values = _convert_to_log_cpm(counts, log_sizes)
            fits = least_squares.fit_block(values)
            means = compute_group_moments(values, np.zeros(len(log_sizes), np.int64)).mean[:, 0]
            return np.column_stack([means + np.nanmean(log_sizes), (fits.squares[:, 0] / fits.df) ** 0.25])

        points = source.apply(summarise_genes, "value", label="Fitting the mean-variance trend")
        points = points[np.isfinite(points).all(axis=1)]
        if len(points) < 2:
            return cls(basis, log_sizes, np.zeros(1), np.ones(1))
        x, y = points[np.lexsort(points.T[::-1])].T
        knots, root_std_devs = fit_lowess_curve(x, y, _TREND_SPAN)
        return cls(basis, log_sizes, knots, np.maximum(root_std_devs, 1e-3))

    def convert_counts(self, counts: Floats) -> tuple[Floats, Floats]:
        """Overwrite `counts` with logCPM, and return it with each value's inverse variance."""
        values = _convert_to_log_cpm(counts, self.log_sizes)
        weights = self.basis.compute_fitted_values(values)
        _convert_to_weights(weights, np.nan_to_num(self.log_sizes), self.knots, self.root_std_devs)
        return values, weights


def _sum_present(values: Floats, axis: int) -> Floats:
    totals: Floats = values.sum(axis=axis)
    return np.nansum(values, axis=axis) if np.isnan(totals).any() else totals


@kernel
def _convert_to_weights(fitted: Floats, log_sizes: Floats, knots: Floats, root_std_devs: Floats) -> None:
    """Overwrite fitted logCPM with weights. A table of evenly spaced cells finds each value's knot without a search."""
    cell_count, last = 1024, len(knots) - 1
    cells_per_unit = cell_count / (knots[last] - knots[0]) if last else 0.0
    first_knots, slopes, index = np.zeros(cell_count + 1, np.int64), np.zeros(len(knots)), 0
    for cell in range(cell_count + 1):
        while index < last and (knots[index + 1] - knots[0]) * cells_per_unit <= cell:
            index += 1
        first_knots[cell] = index
    for index in range(last):
        slopes[index] = (root_std_devs[index + 1] - root_std_devs[index]) / (knots[index + 1] - knots[index])
    for i in range(len(fitted)):
        for j in range(len(log_sizes)):
            x = fitted[i, j] + log_sizes[j]
            x = min(x, knots[last]) if x > knots[0] else knots[0]
            index = first_knots[int((x - knots[0]) * cells_per_unit)]
            while index < last and knots[index + 1] <= x:
                index += 1
            fitted[i, j] = (root_std_devs[index] + slopes[index] * (x - knots[index])) ** -4


def _convert_to_log_cpm(counts: Floats, log_sizes: Floats) -> Floats:
    counts += 0.5
    np.log2(counts, out=counts)
    counts -= log_sizes
    return counts
