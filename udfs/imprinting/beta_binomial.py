"""The imprinting mixture with beta-binomial components, whose fit does not deteriorate with read depth."""

import numpy as np
from scipy.special import betaln, gammaln

from epiduck.common.arrays import Floats
from epiduck.udfs.imprinting.snps import BiallelicCounts

# The intra-sample correlation of a heterozygote's reads. The first is binomial in effect. Above the last, a
# biallelic SNP could not be distinguished from an imprinted one.
OVERDISPERSIONS = np.array([1e-6, 0.003, 0.015, 0.05, 0.15])
# The degrees of imprinting, in percent, at which the likelihood is evaluated.
_DEGREES = (*range(0, 60, 10), *range(60, 80, 5), *range(80, 90, 2), *range(90, 101))
# The fraction of samples with a uniform allele fraction. It bounds the influence of one deep, aberrant sample.
_OUTLIER_FRACTION = 0.005


def compute_minor_share(i: Floats | float, error_rate: Floats | float) -> Floats:
    """Return the expected fraction of a heterozygote's reads that show the allele silenced to degree `i`."""
    return np.asarray(error_rate + (1 - i) / (2 - i) * (1 - 2 * error_rate))


def compute_log_density(minor: Floats, major: Floats, share: Floats, overdispersion: Floats | float) -> Floats:
    """Return the beta-binomial log probability of the counts, without the binomial coefficient."""
    size = 1 / overdispersion - 1
    a, b = share * size, (1 - share) * size
    return np.asarray(gammaln(minor + a) + gammaln(major + b) - gammaln(minor + major + size) - betaln(a, b))


def compute_homozygous_log_density(errors: Floats, correct: Floats, error_rate: Floats) -> Floats:
    """As `compute_log_density`, for error rates that vary between samples with an sd about equal to their mean."""
    return compute_log_density(errors, correct, error_rate, error_rate)


def fit_beta_binomial(counts: BiallelicCounts, weights: Floats, error_rate: Floats, min_i: float) -> Floats:
    """For each SNP: î, the overdispersion, the likelihood ratio against i ≤ `min_i`, and the goodness of fit.

    `weights` holds the shares of the two homozygotes and of heterozygotes.
    """
    degrees = np.union1d(_DEGREES, [round(100 * min_i)]) / 100
    degree, overdispersion = (axis.ravel() for axis in np.meshgrid(degrees, OVERDISPERSIONS, indexing="ij"))
    fits = np.empty((len(weights), 4))
    # One significant digit is well within the rate's variation between samples, and lets chromosomes share a table.
    error_rate = np.array([float(f"{rate:.0e}") for rate in error_rate])
    for rate in np.unique(error_rate):
        snps = np.flatnonzero(error_rate == rate)
        ref, alt = counts.ref[snps], counts.alt[snps]
        # The densities are tabulated once for each distinct pair of counts, which a complex number represents.
        pairs, pair_index = np.unique(np.minimum(ref, alt) + 1j * np.maximum(ref, alt), return_inverse=True)
        homozygous, heterozygous = _tabulate_densities(pairs.real, pairs.imag, rate, degree, overdispersion)
        for row, snp in enumerate(snps):
            has_reads = ref[row] + alt[row] > 0
            indices, alt_is_major = pair_index[row, has_reads], (alt[row] > ref[row])[has_reads].astype(np.int64)
            fixed = weights[snp, alt_is_major] * homozygous[0, indices]
            fixed += weights[snp, 1 - alt_is_major] * homozygous[1, indices] + _OUTLIER_FRACTION
            logliks = np.log(fixed[:, None] + weights[snp, 2] * heterozygous[indices]).sum(axis=0)
            best = np.argmax(logliks)
            lrt = 2 * (logliks[best] - logliks[degree <= round(100 * min_i) / 100].max())
            fits[snp] = degree[best], overdispersion[best], lrt, logliks[best] / len(indices)
    return fits


def _tabulate_densities(
    minor: Floats, major: Floats, error_rate: float, degree: Floats, overdispersion: Floats
) -> tuple[Floats, Floats]:
    """Return probabilities times depth plus 1: of either homozygote by pair, and of heterozygotes by pair and grid."""
    log_scale = -betaln(minor + 1, major + 1)
    rate, share = np.asarray(error_rate), compute_minor_share(degree, error_rate)
    orientations = (minor, major), (major, minor)
    homozygous = [np.exp(compute_homozygous_log_density(*pair, rate) + log_scale) for pair in orientations]
    # The density factorises into terms of one count each, so the gamma function is needed only at distinct counts.
    size = 1 / overdispersion - 1
    a, b = share * size, (1 - share) * size
    distinct, (minor_index, major_index, depth_index) = np.unique([minor, major, minor + major], return_inverse=True)
    silenced, active = (gammaln(distinct[:, None] + shape) - gammaln(shape) for shape in (a, b))
    sizes, size_index = np.unique(size, return_inverse=True)
    offset = log_scale[:, None] - (gammaln(distinct[:, None] + sizes) - gammaln(sizes))[depth_index][:, size_index]
    heterozygous = sum(
        np.exp(np.maximum(silenced[first] + active[second] + offset, -100))
        for first, second in ((minor_index, major_index), (major_index, minor_index))
    )
    return (1 - _OUTLIER_FRACTION) * np.array(homozygous), (1 - _OUTLIER_FRACTION) / 2 * np.asarray(heterozygous)
