"""Reducing a position's rows to two counts per sample, with the third-allele filter of Goovaerts et al. 2018."""

import math

import numpy as np

from epiduck.common.arrays import Floats, Ints
from epiduck.udfs.core.jit import kernel

# Count slots: A, C, G, T, then an alternative and a reference allele that are not named by a base.
N_BASES, UNNAMED_ALT, UNNAMED_REF, N_SLOTS = 4, 4, 5, 6


@kernel
def gather_reads(counts: Floats, offsets: Ints, rows: Ints, slots: Ints) -> Floats:
    """Return read counts by SNP, sample and slot.

    `counts` is values by features by samples: ref_count, alt_count, then A, C, G and T if they are known.
    SNP i is made of the features rows[offsets[i]:offsets[i + 1]], whose two alleles are in `slots`. The rows of
    a split VCF record each repeat the reference's reads, so a slot takes the largest count and not the sum.
    """
    reads = np.zeros((len(offsets) - 1, counts.shape[2], N_SLOTS))
    for snp in range(len(reads)):
        for index in range(offsets[snp], offsets[snp + 1]):
            row, ref, alt = rows[index], slots[index, 0], slots[index, 1]
            for sample in range(counts.shape[2]):
                ref_count, alt_count = counts[0, row, sample], counts[1, row, sample]
                if math.isnan(ref_count) or (math.isnan(alt_count) and alt != UNNAMED_ALT):
                    continue
                by_base = len(counts) > 2 and ref != UNNAMED_REF and not math.isnan(counts[2 + ref, row, sample])
                if by_base:
                    for base in range(N_BASES):
                        if base != ref and base != alt and counts[2 + base, row, sample] > reads[snp, sample, base]:
                            reads[snp, sample, base] = counts[2 + base, row, sample]
                reads[snp, sample, ref] = max(reads[snp, sample, ref], ref_count)
                if alt_count > reads[snp, sample, alt] and not (by_base and alt == UNNAMED_ALT):
                    reads[snp, sample, alt] = alt_count
    return reads


@kernel
def sum_allele_fractions(reads: Floats) -> Floats:
    """Return each slot's fraction of a sample's reads, summed over samples."""
    shares = np.zeros((len(reads), N_SLOTS))
    for snp in range(len(reads)):
        for sample in range(reads.shape[1]):
            depth = 0.0
            for slot in range(N_SLOTS):
                depth += reads[snp, sample, slot]
            weight = 1 / max(depth, 1.0)
            for slot in range(N_SLOTS):
                shares[snp, slot] += reads[snp, sample, slot] * weight
    return shares


@kernel
def extract_biallelic_counts(reads: Floats, shares: Floats, alleles: Ints, units: Ints) -> tuple[Floats, Floats, Ints]:
    """Return the counts of each SNP's two `alleles`, and the number of samples zeroed for a third allele.

    Of the samples that share a unit, which is numbered below the count of samples, only the deepest is kept.
    `units` has a row per SNP, or one row for all.
    """
    n_snps, n_samples = reads.shape[0], reads.shape[1]
    ref, alt = np.zeros((n_snps, n_samples)), np.zeros((n_snps, n_samples))
    removed = np.zeros(n_snps, np.int64)
    deepest = np.zeros(n_samples, np.int64)
    for snp in range(n_snps):
        one, two, unit_by_sample = alleles[snp, 0], alleles[snp, 1], units[snp % len(units)]
        for unit in range(n_samples):
            deepest[unit] = -1
        for sample in range(n_samples):
            r, v = reads[snp, sample, one], reads[snp, sample, two]
            depth, third_count, third = 0.0, 0.0, 0
            for slot in range(N_SLOTS):
                count = reads[snp, sample, slot]
                depth += count
                if slot != one and slot != two and count > third_count:
                    third_count, third = count, slot
            if third_count > min(r, v):
                prior_odds = 2 * shares[snp, third] / shares[snp, one if r >= v else two]
                if third_count > max(r, v) or _is_heterozygous(max(r, v), third_count, depth, prior_odds):
                    removed[snp] += 1
                    continue
            previous_sample = deepest[unit_by_sample[sample]]
            if previous_sample >= 0:
                if r + v <= ref[snp, previous_sample] + alt[snp, previous_sample]:
                    continue
                ref[snp, previous_sample] = alt[snp, previous_sample] = 0
            deepest[unit_by_sample[sample]] = sample
            ref[snp, sample], alt[snp, sample] = r, v
    return ref, alt, removed


@kernel(no_cpython_wrapper=True)
def _is_heterozygous(first: float, second: float, depth: float, prior_odds: float) -> bool:
    """Test by equation 6 whether the two most frequent bases are both alleles, or only the first."""
    errors = depth - first - second
    heterozygous = (first + second) * math.log((first + second) / (2 * depth))
    if errors > 0:
        heterozygous += errors * math.log(errors / (2 * depth))
    homozygous = first * math.log(first / depth) + (depth - first) * math.log((depth - first) / (3 * depth))
    return heterozygous + math.log(prior_odds) >= homozygous
