"""The site design (all samples or only heterozygotes listed at a SNP): its mixture weights and validation."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from epiduck.common.arrays import Bools, Floats, Ints
from epiduck.common.messages import EpiduckError
from epiduck.genomics.matrix import Matrix

# Fewer SNPs than this may all be paralogues or wrong calls, so they do not reject the design.
_MIN_SNP_COUNT = 5
# At this median depth, few samples lack a SNP because of low coverage.
_HIGH_COVERAGE = 10
_ALL_SITES_HINT = "If every sample was counted at every site, ingest it with --sites all, or pass sites := 'all'."
_HETEROZYGOUS_SITES_HINT = (
    "If each sample was counted only at its heterozygous sites, "
    "ingest it with --sites heterozygous, or pass sites := 'heterozygous'."
)


@dataclass(frozen=True)
class SiteDesignEvidence:
    """Statistics of the well-covered SNPs, used to validate the site design."""

    chrom: Ints
    # Whether most samples favour the same allele.
    is_asymmetric: Bools
    # The share of the subjects that have reads, and the share of those that clearly show both alleles.
    listed: Floats
    two_alleles: Floats
    median_coverage: Floats
    inbreeding: Floats
    error_rate: Floats

    @property
    def has_excess_heterozygotes(self) -> Bools:
        """Whether heterozygosity is well above 0.5, the maximum under Hardy–Weinberg equilibrium."""
        return self.two_alleles > 0.7


@dataclass(frozen=True)
class SiteDesign:
    heterozygous: bool
    genotyping_error: float
    # Whether the `sites` argument was passed.
    is_explicit: bool

    @classmethod
    def from_source(cls, source: Matrix, sites: str | None, genotyping_error: float) -> Self:
        design_name = sites or source.attributes["sites"] or "all"
        if design_name not in ("all", "heterozygous"):
            raise EpiduckError(f"{source.name} has sites = {design_name!r}. Choose from: all, heterozygous.")
        return cls(design_name == "heterozygous", genotyping_error, sites is not None)

    @property
    def max_error_difference(self) -> float:
        """The largest excess of minor reads in cases that is attributed to errors.

        Without homozygotes, any rise that all cases share is indistinguishable from errors, so the limit is lower.
        """
        return 0.01 if self.heterozygous else 0.035

    def compute_genotype_weights(self, ref_freq: Floats, inbreeding: Floats | float) -> Floats:
        """Return each SNP's fractions of reference homozygotes, alternative homozygotes and heterozygotes."""
        if self.heterozygous:
            error_rate = self.genotyping_error
            return np.tile([error_rate / 2, error_rate / 2, 1 - error_rate], (len(ref_freq), 1))
        p, q = ref_freq, 1 - ref_freq
        shares = [p * p + inbreeding * p * q, q * q + inbreeding * p * q, 2 * p * q * (1 - inbreeding)]
        return np.maximum(np.column_stack(shares), 0)

    def check_evidence(self, name: str, evidence: SiteDesignEvidence) -> None:
        """Raise EpiduckError if the well-covered SNPs contradict the design."""
        conflict = self._check_genotypes(evidence) or (
            None if self.is_explicit else self._check_listed_fraction(evidence)
        )
        if conflict:
            assumed = "heterozygous sites only" if self.heterozygous else "all sites"
            raise EpiduckError(f"{name} is assumed to list {assumed}, but {conflict}")

    def _check_genotypes(self, evidence: SiteDesignEvidence) -> str | None:
        if self.heterozygous:
            # The EM also finds homozygotes in the tails of overdispersed heterozygotes, but with many errors.
            in_equilibrium = (np.abs(evidence.inbreeding) < 0.3) & (evidence.error_rate < 0.02)
            count_text = _format_count_if_above(
                ~evidence.has_excess_heterozygotes & (evidence.is_asymmetric | in_equilibrium), 0.5
            )
            return count_text and f"{count_text} well-covered SNPs have many homozygous samples. {_ALL_SITES_HINT}"
        count_text = _format_count_if_above(
            evidence.has_excess_heterozygotes[evidence.has_excess_heterozygotes | (evidence.inbreeding < 0.5)], 0.5
        )
        return (
            count_text
            and f"at {count_text} biallelic SNPs nearly every sample is heterozygous. {_HETEROZYGOUS_SITES_HINT}"
        )

    def _check_listed_fraction(self, evidence: SiteDesignEvidence) -> str | None:
        """Check the fraction of samples listed. Imprinted heterozygotes resemble homozygotes, but are at most half.

        A cross of inbred strains, or a cohort with many failed samples, can fail this check. Passing `sites` skips it.
        """
        if self.heterozygous:
            is_fully_listed = (evidence.listed > 0.8) & ~evidence.has_excess_heterozygotes
            # At one locus, the cohort may well be those who are heterozygous there.
            count_text = (
                _format_count_if_above(is_fully_listed, 0.5)
                if len(np.unique(evidence.chrom[is_fully_listed])) > 1
                else None
            )
            return count_text and (
                f"nearly every sample is listed at {count_text} well-covered SNPs. {_ALL_SITES_HINT} "
                "If they all are heterozygous, pass sites := 'heterozygous'."
            )
        is_partly_listed = (
            (evidence.listed < 0.65)
            & (evidence.median_coverage >= _HIGH_COVERAGE)
            & ~evidence.is_asymmetric
            & ~(evidence.inbreeding < 0.5)
        )
        count_text = _format_count_if_above(is_partly_listed, 0.7)
        return count_text and (
            f"{count_text} well-covered SNPs lack a third of the samples or more, and have no predominant allele. "
            f"{_HETEROZYGOUS_SITES_HINT} If the absent samples had no reads, pass sites := 'all'."
        )


def _format_count_if_above(flags: Bools, share: float) -> str | None:
    """Format "k of n" if the fraction of true values is above the threshold; otherwise return None."""
    count = int(flags.sum())
    return f"{count:,} of {len(flags):,}" if count >= _MIN_SNP_COUNT and count > share * len(flags) else None
