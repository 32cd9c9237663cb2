"""Sequencing error rates of cases and controls at imprinted SNPs."""

import numpy as np
from scipy.special import betaln

from epiduck.common.arrays import Bools, Floats
from epiduck.udfs.imprinting.snps import BiallelicCounts

_EM_ITERATIONS = 20
# The shape parameters of the minor allele fraction in heterozygotes that express both alleles.
_BIALLELIC_SHAPE = 4.0
_MIN_RATE, _MAX_RATE = 1e-5, 0.2


def estimate_error_rates(
    counts: BiallelicCounts, is_case: Bools, weights: Floats, silenced_share: Floats, error_rate: Floats
) -> Floats:
    """Return each SNP's error rate in cases and in controls, by EM from `silenced_share` and `error_rate`.

    Errors raise the minor allele fraction of every sample, and loss of imprinting only that of heterozygotes. The
    groups share one degree of imprinting, as under the null hypothesis: where the reads cannot distinguish the two
    causes, the difference is attributed to errors. Biallelic heterozygotes are a separate component in each group.
    """
    minor, depth = np.minimum(counts.ref, counts.alt), counts.depth
    major, membership = depth - minor, np.column_stack([is_case, ~is_case]).astype(float)
    group = (~is_case).astype(np.int64)
    homozygous_weight = np.where(counts.ref >= counts.alt, weights[:, :1], weights[:, 1:2]) + 1e-9
    heterozygous_weight = np.where(depth > 0, weights[:, 2:] / 2 / homozygous_weight, 0)
    shape = _BIALLELIC_SHAPE
    log_biallelic = np.log(2) + betaln(minor + shape, major + shape) - betaln(shape, shape)
    rates, lost = np.tile(error_rate[:, None], 2), np.full((len(depth), 2), 0.1)
    silenced = np.maximum(silenced_share, 0.001)[:, None]

    def compute_log_binomial(share: Floats) -> Floats:
        return np.asarray(minor * np.log(share)[:, group] + major * np.log1p(-share)[:, group])

    for _ in range(_EM_ITERATIONS):
        rates = np.clip(rates, _MIN_RATE, _MAX_RATE)
        terms = np.array([compute_log_binomial(rates), compute_log_binomial(rates + silenced), log_biallelic])
        terms = np.exp(np.maximum(terms - terms.max(axis=0), -100))
        terms[1] *= heterozygous_weight * (1 - lost)[:, group]
        terms[2] *= heterozygous_weight * lost[:, group]
        terms /= terms.sum(axis=0)
        sizes, minor_reads, reads = (
            terms[1:] @ membership,
            (terms[:2] * minor) @ membership,
            (terms[:2] * depth) @ membership,
        )
        leaked = minor_reads[1] * silenced / (rates + silenced)
        rates = (minor_reads.sum(axis=0) - leaked) / np.maximum(reads.sum(axis=0), 1)
        silenced = np.minimum(leaked.sum(axis=1) / np.maximum(reads[1].sum(axis=1), 1), _MAX_RATE)[:, None]
        lost = (sizes[1] + 0.1) / (sizes.sum(axis=0) + 1)
    return np.where(depth @ membership > 0, np.clip(rates, _MIN_RATE, _MAX_RATE), np.nan)


def add_errors(ref: Floats, alt: Floats, rate: Floats, rng: np.random.Generator) -> tuple[Floats, Floats]:
    """Return the counts after each read switches allele with its sample's probability `rate`."""
    moved = rng.binomial(ref.astype(np.int64), rate) - rng.binomial(alt.astype(np.int64), rate)
    return ref - moved, alt + moved
