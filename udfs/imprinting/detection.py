"""Detecting imprinted SNPs: filter, estimate genotypes, pool the error rate and inbreeding, fit, and call."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from epiduck.common.arrays import Bools, Floats, Ints, decode_notes, find_distinct_rows
from epiduck.common.messages import notify
from epiduck.udfs.imprinting import exclusions, mixture
from epiduck.udfs.imprinting.beta_binomial import fit_beta_binomial
from epiduck.udfs.imprinting.design import SiteDesign, SiteDesignEvidence
from epiduck.udfs.imprinting.snps import BiallelicCounts, SnpSet
from epiduck.udfs.stats.adjustment import adjust_p_values
from epiduck.udfs.stats.distributions import compute_chi2_p

NOT_A_SNP = "not a single-base substitution"

_COARSE = np.array([0, 10, 20, 30, 40, 50, 60, 70, 80, 88, 94, 98, 100])
# A chromosome's median inbreeding above this comes from imprinted SNPs, not from ancestry.
_PLAUSIBLE_INBREEDING = 0.2
_MIN_POOLED_SNPS = 10
_PANEL_ERROR_RATES = (0.002, 0.001, 0.0005, 0.0002, 0.004, 0.008, 0.016)
_PANEL_SNPS = 200
# An estimated error rate of 0 would give any erroneous read a likelihood of 0.
_MIN_ERROR_RATE = 1e-6
_ASYMMETRY_P = 0.001
_MAX_ESTIMATE_DIFFERENCE = 0.1


@dataclass(frozen=True)
class DetectionSettings:
    """The arguments of `imprinting()`, which documents them."""

    design: SiteDesign
    is_paper: bool
    min_samples: int
    min_coverage: float
    min_minor_reads: float
    min_maf: float
    max_error_rate: float
    min_symmetry_p: float | None
    min_fit: float | None
    min_i: float
    min_median_imprinting: float
    fdr: float
    error_rate: float | None
    inbreeding: float | None


@dataclass(frozen=True)
class _SnpSummary:
    """Per-SNP statistics from the first pass over the counts."""

    n_samples: Floats
    n_third_allele: Floats
    median_coverage: Floats
    minor_reads: Floats
    # Samples with more reference reads than alternative ones, plus half the ties.
    n_ref_higher: Floats
    # The share of samples in which each allele has over a tenth of the reads.
    two_alleles: Floats
    ref_freq: Floats
    het_share: Floats
    error_rate: Floats

    @property
    def inbreeding(self) -> Floats:
        with np.errstate(divide="ignore", invalid="ignore"):
            return 1 - self.het_share / (2 * self.ref_freq * (1 - self.ref_freq))

    def compute_symmetry_p(self, expected: Floats | float) -> Floats:
        n = self.n_samples
        with np.errstate(divide="ignore", invalid="ignore"):
            return compute_chi2_p((self.n_ref_higher - n * expected) ** 2 / (n * expected * (1 - expected)), 1)


def detect_imprinting(snps: SnpSet, subjects: Ints, settings: DetectionSettings) -> dict[str, Any]:
    """Return the columns of `imprinting()`."""
    design, build = settings.design, snps.source.attributes["build"]
    columns = snps.apply(lambda _, counts: _summarise_counts(counts, settings), subjects, "Genotyping SNPs").T
    summary = _SnpSummary(*columns)
    symmetry_p = summary.compute_symmetry_p(0.5 if design.heterozygous else summary.ref_freq)
    region = exclusions.classify_excluded_regions(snps.keys, build)
    failures = {
        NOT_A_SNP: ~snps.is_snp,
        **{reason: region == code for code, reason in enumerate(exclusions.REASONS) if reason},
        f"fewer than {settings.min_samples} samples": summary.n_samples < settings.min_samples,
        f"median coverage below {settings.min_coverage:g}": summary.median_coverage < settings.min_coverage,
    }
    covered = _get_passing_mask(failures)
    chrom, listed = find_distinct_rows(snps.keys.select(["chrom"]))[1], summary.n_samples / len(np.unique(subjects))
    is_asymmetric = summary.compute_symmetry_p(0.5) < _ASYMMETRY_P
    measures = listed, summary.two_alleles, summary.median_coverage, summary.inbreeding, summary.error_rate
    evidence = SiteDesignEvidence(chrom[covered], is_asymmetric[covered], *(values[covered] for values in measures))
    design.check_evidence(snps.source.name, evidence)

    failures["too few reads of the minor allele"] = summary.minor_reads <= settings.min_minor_reads
    fitted = _get_passing_mask(failures)
    if not design.heterozygous:
        # Among heterozygotes alone the EM cannot estimate a frequency, and treats the silenced allele as errors.
        failures["minor allele too rare"] = np.minimum(summary.ref_freq, 1 - summary.ref_freq) <= settings.min_maf
        failures["error rate too high"] = summary.error_rate > settings.max_error_rate
    error_rate, inbreeding = _pool_parameters(snps, chrom, subjects, summary, _get_passing_mask(failures), settings)

    fitted_indices = np.flatnonzero(fitted)
    weights = design.compute_genotype_weights(summary.ref_freq[fitted_indices], inbreeding[fitted_indices])
    fits = np.full((len(snps), 8), np.nan)
    fits[fitted_indices] = _fit_snps(snps.take(fitted_indices), subjects, weights, error_rate[fitted_indices], settings)
    i_hat, lrt, gof, median_imprinting, i_overdispersed, overdispersion, lrt_strong, gof_overdispersed = fits.T

    # Among heterozygotes the test has its nominal level at imprinted SNPs, so 0.05 would lose one in twenty.
    default_p = _ASYMMETRY_P if design.heterozygous else 0.05
    min_p = default_p if settings.min_symmetry_p is None else settings.min_symmetry_p
    failures["one allele is favoured (symmetry test)"] = symmetry_p <= min_p if min_p else np.zeros_like(fitted)
    p_paper, is_binomial_poor = _compute_boundary_p(lrt), _is_poor_fit(gof, i_hat, median_imprinting, settings)
    if settings.is_paper:
        p_value, i_tested, is_poor_fit = p_paper, i_hat, is_binomial_poor
    else:
        # A SNP without a beta-binomial fit is clearly biallelic, whatever its fit.
        is_candidate = ~np.isnan(lrt_strong)
        p_value, i_tested = _compute_boundary_p(np.nan_to_num(lrt_strong)), i_overdispersed
        is_poor_fit = is_binomial_poor & (is_candidate | (settings.min_fit is not None))
        is_poor_fit &= ~is_candidate | _is_poor_fit(gof_overdispersed, i_tested, median_imprinting, settings)
    failures["poor fit"] = is_poor_fit
    p_value = np.where(_get_passing_mask(failures), p_value, np.nan)
    q_value = adjust_p_values(p_value)
    strong = (i_tested >= settings.min_i) & (median_imprinting >= settings.min_median_imprinting)
    imprinted = (q_value <= settings.fdr) & strong
    # Overdispersion biases the binomial estimate, and a few deep, biallelic samples can move it to near 0.
    is_biased = is_binomial_poor | (np.abs(i_hat - i_tested) > _MAX_ESTIMATE_DIFFERENCE)
    i_hat = np.where(imprinted & is_biased, i_tested, i_hat)
    estimated = {"ref_freq": summary.ref_freq, "error_rate": summary.error_rate, "inbreeding": summary.inbreeding}
    return {
        **snps.columns,
        **{name: np.where(fitted & (not design.heterozygous), values, np.nan) for name, values in estimated.items()},
        "n_samples": summary.n_samples.astype(np.int64),
        "i_hat": i_hat,
        "lrt": lrt,
        "p_value": p_value,
        "q_value": q_value,
        "median_imprinting": median_imprinting,
        "imprinted": imprinted,
        "note": decode_notes(np.argmax([*failures.values(), np.ones(len(snps), bool)], axis=0), [*failures, None]),
        "p_paper": p_paper,
        "gof": gof,
        "overdispersion": overdispersion.round(3),
        "gof_beta_binomial": gof_overdispersed,
        "symmetry_p": np.where(fitted, symmetry_p, np.nan),
        "median_coverage": summary.median_coverage,
        "n_third_allele": summary.n_third_allele.astype(np.int64),
        "pooled_error_rate": np.where(fitted, error_rate, np.nan),
        "pooled_inbreeding": np.where(fitted & (not design.heterozygous), inbreeding, np.nan),
        "build": build,
    }


def _get_passing_mask(failures: dict[str, Bools]) -> Bools:
    return np.asarray(~np.any(list(failures.values()), axis=0))


def _is_poor_fit(gof: Floats, i_hat: Floats, median_imprinting: Floats, settings: DetectionSettings) -> Bools:
    if settings.min_fit is not None or not settings.design.heterozygous:
        return gof <= (0.8 if settings.min_fit is None else settings.min_fit)
    # The paper's threshold assumes homozygotes, which fit best. Heterozygotes need only exceed a uniform fit,
    # or be clearly monoallelic: at high depth, slight overdispersion of the silenced allele fails a binomial fit.
    return (gof <= 0) & (np.minimum(i_hat, median_imprinting) < 0.8)


def _compute_boundary_p(lrt: Floats) -> Floats:
    """Return the p-value at a parameter boundary: an equal mixture of χ² on 1 df and a point mass at 0."""
    return np.where(lrt == 0, 1, compute_chi2_p(lrt, 1) / 2)


def _take_at_ranks(values: Floats, *ranks: Ints) -> list[Floats]:
    """Return each row's value at each of `ranks`, where rank 1 is the largest."""
    ascending = np.sort(values, axis=1)
    return [ascending[np.arange(len(values)), -np.maximum(rank, 1)] for rank in ranks]


def _summarise_counts(counts: BiallelicCounts, settings: DetectionSettings) -> Floats:
    ref, alt, depth = counts.ref, counts.alt, counts.depth
    n = np.count_nonzero(depth, axis=1)
    coverage = np.mean(_take_at_ranks(depth, (n + 1) // 2, n // 2 + 1), axis=0)
    ref_reads, alt_reads = ref.sum(axis=1), alt.sum(axis=1)
    minor_reads = np.minimum(ref_reads, alt_reads) / np.maximum(ref_reads + alt_reads, 1)
    n_ref_higher = (n + np.count_nonzero(ref > alt, axis=1) - np.count_nonzero(ref < alt, axis=1)) / 2
    two_alleles = np.count_nonzero(10 * np.minimum(ref, alt) > depth, axis=1) / np.maximum(n, 1)
    is_eligible = (
        (n >= settings.min_samples) & (coverage >= settings.min_coverage) & (minor_reads > settings.min_minor_reads)
    )
    genotypes = mixture.run_genotype_em(ref, alt, np.flatnonzero(is_eligible))
    return np.column_stack([n, counts.n_third_allele, coverage, minor_reads, n_ref_higher, two_alleles, genotypes])


def _fit_binomial(counts: BiallelicCounts, weights: Floats, error_rate: Floats) -> Floats:
    return mixture.fit_imprinting(counts.ref, counts.alt, weights, error_rate, _COARSE)


def _fit_snps(snps: SnpSet, subjects: Ints, weights: Floats, error_rate: Floats, settings: DetectionSettings) -> Floats:
    """Return the binomial fit, the median imprinting and, for SNPs that may be imprinted, the beta-binomial fit."""

    def fit_block(rows: Ints, counts: BiallelicCounts) -> Floats:
        fits = _fit_binomial(counts, weights[rows], error_rate[rows])
        middle = np.rint(np.count_nonzero(counts.depth, axis=1) * weights[rows, 2] / 2).astype(np.int64)
        median_imprinting = np.where(middle > 0, 1 - 2 * _take_at_ranks(counts.ratio, middle)[0], 0)
        is_candidate = (fits[:, 0] > settings.min_i) | (median_imprinting >= settings.min_median_imprinting)
        overdispersed = np.full((len(fits), 4), np.nan)
        if not settings.is_paper:
            overdispersed[is_candidate] = fit_beta_binomial(
                counts.take(is_candidate), weights[rows][is_candidate], error_rate[rows][is_candidate], settings.min_i
            )
        return np.column_stack([fits, median_imprinting, overdispersed])

    return snps.apply(fit_block, subjects, "Fitting imprinting")


def _pool_parameters(
    snps: SnpSet, chrom: Ints, subjects: Ints, summary: _SnpSummary, usable: Bools, settings: DetectionSettings
) -> tuple[Floats, Floats]:
    """Return the pooled error rate and inbreeding coefficient for each SNP's likelihood.

    The authors' medians by chromosome are valid if most of its SNPs are biallelic. Otherwise the biallelic SNPs of
    all chromosomes are used, or with too few of those, an inbreeding of 0 and the best-fitting error rate.
    """
    per_snp = np.column_stack([summary.error_rate, summary.inbreeding])
    pooled = np.full(per_snp.shape, np.nan)
    if not settings.design.heterozygous:
        biallelic = usable & (per_snp[:, 1] < 0.5)
        if biallelic.sum() >= _MIN_POOLED_SNPS:
            pooled[:] = np.median(per_snp[biallelic], axis=0)
        for chrom_index in np.flatnonzero(np.bincount(chrom[usable]) >= _MIN_POOLED_SNPS):
            medians = np.median(per_snp[usable & (chrom == chrom_index)], axis=0)
            if medians[1] <= _PLAUSIBLE_INBREEDING:
                pooled[chrom == chrom_index] = medians
        if settings.inbreeding is None and usable.any() and np.median(per_snp[usable, 1]) > _PLAUSIBLE_INBREEDING:
            notify(
                "Many SNPs lack heterozygotes, as on a panel of imprinted genes, so they were excluded when the "
                "error rate and inbreeding were pooled. Known values can be given as error_rate and inbreeding."
            )
    inbreeding = (
        np.nan_to_num(pooled[:, 1]) if settings.inbreeding is None else np.full(len(per_snp), settings.inbreeding)
    )
    error_rate = pooled[:, 0] if settings.error_rate is None else np.full(len(per_snp), settings.error_rate)
    if np.isnan(error_rate).any():
        error_rate[np.isnan(error_rate)] = _estimate_panel_error_rate(
            snps, subjects, summary, usable, inbreeding, settings
        )
    return np.maximum(error_rate, _MIN_ERROR_RATE), inbreeding


def _estimate_panel_error_rate(
    snps: SnpSet, subjects: Ints, summary: _SnpSummary, usable: Bools, inbreeding: Floats, settings: DetectionSettings
) -> float:
    # Without homozygotes, errors cannot be distinguished from incomplete silencing.
    if settings.design.heterozygous or not usable.any():
        return mixture.START_ERROR_RATE
    indices = np.flatnonzero(usable)
    by_position = indices[np.argsort(find_distinct_rows(snps.keys.take(indices))[1])]
    indices = np.sort(by_position[:: -(-len(indices) // _PANEL_SNPS)])
    panel, weights = (
        snps.take(indices),
        settings.design.compute_genotype_weights(summary.ref_freq[indices], inbreeding[indices]),
    )

    def fit_block(rows: slice, counts: BiallelicCounts) -> Floats:
        fits = [_fit_binomial(counts, weights[rows], np.full(len(counts.ref), rate)) for rate in _PANEL_ERROR_RATES]
        return np.array(fits)[:, :, -1]

    fits = np.hstack(list(panel.map(fit_block, subjects, "Fitting the error rate")))
    return float(np.median(np.take(_PANEL_ERROR_RATES, np.argmax(fits, axis=0))))
