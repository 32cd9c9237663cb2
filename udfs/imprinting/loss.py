"""Loss of imprinting per sample, as a mixture component beside homozygotes and imprinted heterozygotes."""

import numpy as np

from epiduck.common.arrays import Bools, Floats
from epiduck.udfs.imprinting.beta_binomial import (
    compute_homozygous_log_density,
    compute_log_density,
    compute_minor_share,
)
from epiduck.udfs.imprinting.snps import BiallelicCounts

# A heterozygote that has lost imprinting has one of these degrees i, with equal probability.
_DEGREES_AFTER_LOSS = (0.0, 0.3, 0.6)
# The overdispersion that joins those degrees into one continuous distribution.
_OVERDISPERSION_AFTER_LOSS = 0.01
_BISECTIONS = 30


def compute_loss_probabilities(
    counts: BiallelicCounts,
    weights: Floats,
    i_hat: Floats,
    overdispersion: Floats,
    error_rate: Floats,
    groups: list[Bools],
) -> tuple[Floats, Floats]:
    """Each sample's probability of being a biallelic heterozygote, and their share of each group's heterozygotes.

    The share is the maximum-likelihood one, and is the prior for the samples of its group. `error_rate` is SNPs by
    groups.
    """
    ref = counts.ref
    heterozygotes = [
        (i_hat[:, None], overdispersion[:, None]),
        *((np.array(i), np.array(_OVERDISPERSION_AFTER_LOSS)) for i in _DEGREES_AFTER_LOSS),
    ]
    probability, shares = np.full(ref.shape, np.nan), np.empty((len(ref), len(groups)))
    for group_index, group in enumerate(groups):
        rate, alleles = error_rate[:, group_index, None], (counts.alt[:, group], ref[:, group])
        orientations = alleles, alleles[::-1]
        log_terms = [compute_homozygous_log_density(*pair, rate) for pair in orientations]
        for i, spread in heterozygotes:
            log_terms += [compute_log_density(*pair, compute_minor_share(i, rate), spread) for pair in orientations]
        # The lower bound avoids 0 / 0 for a sample that fits no component.
        terms = np.exp(np.maximum(log_terms - np.max(log_terms, axis=0), -300))
        retained, lost = weights[:, 2:] * terms[2:4].mean(axis=0), weights[:, 2:] * terms[4:].mean(axis=0)
        none_lost, gain = weights[:, :1] * terms[0] + weights[:, 1:2] * terms[1] + retained, lost - retained
        low, high = np.zeros((len(ref), 1)), np.ones((len(ref), 1))
        # The log-likelihood is concave in the share, so bisection on the sign of its slope finds the maximum.
        for _ in range(_BISECTIONS):
            middle = (low + high) / 2
            rising = (gain / (none_lost + middle * gain)).sum(axis=1, keepdims=True) > 0
            low, high = np.where(rising, middle, low), np.where(rising, high, middle)
        probability[:, group] = low * lost / (none_lost + low * gain)
        shares[:, group_index] = np.where(counts.depth[:, group].any(axis=1), low[:, 0].round(6), np.nan)
    return np.minimum(probability, 1), shares
