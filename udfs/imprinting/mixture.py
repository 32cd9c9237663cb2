"""The two mixtures of Goovaerts et al. 2018: genotypes by EM, and the likelihood of the degree of imprinting i."""

import math

import numpy as np

from epiduck.common.arrays import Floats, Ints
from epiduck.udfs.core.jit import kernel

START_ERROR_RATE = 0.002
# The likelihood of i is evaluated in steps of 1 / GRID.
GRID = 100
_TOLERANCE, _MAX_ROUNDS = 1e-8, 100
_TINY = 1e-300
# A term this far below another in log space is lost in rounding when they are added.
_NEGLIGIBLE = -37.0
_TAYLOR = tuple(1 / math.factorial(power) for power in range(10, -1, -1))
# Sums over samples may be reassociated, which allows vectorisation.
_REASSOCIATION_FLAGS = {"reassoc", "contract", "nsz"}
# The product of this many factors of at most 3 cannot overflow.
_FACTORS = 512


@kernel(fastmath=_REASSOCIATION_FLAGS)
def run_genotype_em(ref: Floats, alt: Floats, snp_indices: Ints) -> Floats:
    """Estimate the reference allele frequency, heterozygosity and error rate at `snp_indices`; NaN elsewhere."""
    fits = np.full((len(ref), 3), np.nan)
    for snp in snp_indices:
        w_ref = w_het = w_alt = 1 / 3
        error = START_ERROR_RATE
        for _ in range(_MAX_ROUNDS):
            log_ref, log_het, log_alt = math.log(w_ref + _TINY), math.log(w_het + _TINY), math.log(w_alt + _TINY)
            log_error, log_correct = math.log(error + _TINY), math.log1p(-error)
            n_ref = n_het = n_alt = error_reads = reads = 0.0
            for sample in range(ref.shape[1]):
                r, v = ref[snp, sample], alt[snp, sample]
                a = log_ref + r * log_correct + v * log_error
                b = log_het - (r + v) * math.log(2)
                c = log_alt + v * log_correct + r * log_error
                top = max(a, b, c)
                a, b, c = _compute_exp(a - top), _compute_exp(b - top), _compute_exp(c - top)
                scale = 1 / (a + b + c) if r + v > 0 else 0.0
                n_ref, n_het, n_alt = n_ref + a * scale, n_het + b * scale, n_alt + c * scale
                error_reads += (a * v + c * r) * scale
                reads += (a + c) * (r + v) * scale
            n = n_ref + n_het + n_alt
            updated = error_reads / reads if reads > 0 else error
            max_change = max(
                abs(n_ref / n - w_ref), abs(n_het / n - w_het), abs(n_alt / n - w_alt), abs(updated - error)
            )
            w_ref, w_het, w_alt, error = n_ref / n, n_het / n, n_alt / n, updated
            if max_change <= _TOLERANCE:
                break
        fits[snp, 0], fits[snp, 1], fits[snp, 2] = w_ref + w_het / 2, w_het, error
    return fits


@kernel
def fit_imprinting(ref: Floats, alt: Floats, weights: Floats, error_rate: Floats, coarse: Ints) -> Floats:
    """For each SNP: î, the likelihood ratio against i = 0, and the goodness of fit.

    `weights` holds the shares of the two homozygotes and of heterozygotes. The search refines every local maximum
    among the `coarse` points, which include 0 and 100.
    """
    fits = np.empty((len(ref), 3))
    samples = np.empty((3, ref.shape[1]))
    logliks = np.empty(GRID + 1)
    for snp in range(len(ref)):
        error = error_rate[snp]
        log_error, log_correct = math.log(error), math.log1p(-error)
        log_ref, log_alt = math.log(weights[snp, 0] + _TINY), math.log(weights[snp, 1] + _TINY)
        log_half = math.log(weights[snp, 2] / 2 + _TINY)
        n, constant = int(np.int64(0)), 0.0
        for sample in range(ref.shape[1]):
            r, v = ref[snp, sample], alt[snp, sample]
            if r + v > 0:
                a, c = log_ref + r * log_correct + v * log_error, log_alt + v * log_correct + r * log_error
                samples[0, n], samples[1, n] = max(r, v), min(r, v)
                samples[2, n] = max(a, c) + math.log1p(_compute_exp(-abs(a - c))) - log_half
                # The binomial coefficient times the depth plus 1, which the goodness of fit requires.
                constant += log_half + math.lgamma(r + v + 2) - math.lgamma(r + 1) - math.lgamma(v + 1)
                n += 1
        for i in range(GRID + 1):
            logliks[i] = -np.inf
        for i in coarse:
            logliks[i] = _compute_log_likelihood(samples, n, i, error)
        for index in range(len(coarse)):
            i, before, after = coarse[index], coarse[max(index - 1, 0)], coarse[min(index + 1, len(coarse) - 1)]
            if logliks[i] >= logliks[before] and logliks[i] >= logliks[after]:
                _refine_maximum(logliks, samples, n, error, i, before, after)
        best = 0
        for i in range(GRID + 1):
            if logliks[i] > logliks[best]:
                best = i
        fits[snp, 0], fits[snp, 1] = best / GRID, 2 * (logliks[best] - logliks[0])
        fits[snp, 2] = (logliks[best] + constant) / n
    return fits


@kernel(no_cpython_wrapper=True, forceinline=True)
def _refine_maximum(logliks: Floats, samples: Floats, n: int, error: float, best: int, low: int, high: int) -> None:
    """Narrow the bracket (`low`, `high`) around `best` until both its neighbours have a lower likelihood."""
    while best - low > 1 or high - best > 1:
        i = (best + low + 1) // 2 if best - low > high - best else (best + high) // 2
        logliks[i] = _compute_log_likelihood(samples, n, i, error)
        if logliks[i] > logliks[best] or (logliks[i] == logliks[best] and i < best):
            low, high = (low, best) if i < best else (best, high)
            best = i
        elif i < best:
            low = i
        else:
            high = i


# Inlined, as is its caller: the process that compiles would otherwise call a copy that orders its sums differently.
@kernel(no_cpython_wrapper=True, forceinline=True, fastmath=_REASSOCIATION_FLAGS)
def _compute_log_likelihood(samples: Floats, n: int, i: int, error: float) -> float:
    """Return log L(i) up to a constant. The rows of `samples` are major count, minor count, homozygous log term."""
    silenced = (GRID - i) / (2 * GRID - i)
    share = silenced * (1 - error) + (1 - silenced) * error
    log_minor, log_major = math.log(share), math.log1p(-share)
    total = 0.0
    for start in range(0, n, _FACTORS):
        product = 1.0
        # An unsigned index needs no negative-index check.
        for sample in range(np.uint64(start), np.uint64(min(start + _FACTORS, n))):
            major, minor, homozygous = samples[0, sample], samples[1, sample], samples[2, sample]
            usual, reverse = major * log_major + minor * log_minor, major * log_minor + minor * log_major
            top = max(homozygous, usual)
            total += top
            product *= 1 + _compute_exp(-abs(homozygous - usual)) + _compute_exp(reverse - top)
        total += math.log(product)
    return total


@kernel(no_cpython_wrapper=True, forceinline=True, fastmath={"contract"})
def _compute_exp(x: float) -> float:
    """Return exp(x) for x ≤ 0, to 13 digits, as the 256th power of a series. The C library's exp does not vectorise."""
    small, power = max(x, _NEGLIGIBLE) / 256, 0.0
    for coefficient in _TAYLOR:
        power = power * small + coefficient
    for _ in range(8):
        power *= power
    return power if x > _NEGLIGIBLE else 0.0
