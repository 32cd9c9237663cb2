"""Comparing cases with controls at the SNPs that are imprinted in controls."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from epiduck.common.arrays import Bools, Floats, Ints, to_floats
from epiduck.genomics.design import Comparison
from epiduck.genomics.matrix import Matrix
from epiduck.genomics.sheets import get_column, has_column
from epiduck.udfs.core.seeds import derive_seeds
from epiduck.udfs.imprinting.beta_binomial import OVERDISPERSIONS, compute_minor_share
from epiduck.udfs.imprinting.design import SiteDesign
from epiduck.udfs.imprinting.error_rates import add_errors, estimate_error_rates
from epiduck.udfs.imprinting.loss import compute_loss_probabilities
from epiduck.udfs.imprinting.mixture import START_ERROR_RATE
from epiduck.udfs.imprinting.permutation import (
    compute_top_difference,
    compute_top_difference_p,
    count_expected_heterozygotes,
    match_depths,
)
from epiduck.udfs.imprinting.snps import BiallelicCounts, SnpSet
from epiduck.udfs.stats.adjustment import adjust_p_values

# Maps one SNP's minor counts, major counts and sample mask to the values to compare. Given a random generator, it
# first thins the reads to match the groups' depths.
type Measure = Callable[[Floats, Floats, Bools, np.random.Generator | None], Floats]

_PERMUTED_SNPS, _EM_SNPS = 8, 32
_PRIOR_READS = 2
_MIN_ERROR_RATE = 1e-4


@dataclass(frozen=True)
class ImprintedSnps:
    """Imprinted SNPs in the samples of a comparison, with the mixture that was fitted to the controls."""

    snps: SnpSet
    groups: Comparison
    weights: Floats
    i_hat: Floats
    overdispersion: Floats
    error_rate: Floats

    @classmethod
    def from_calls(cls, called: pa.Table, source: Matrix, groups: Comparison, design: SiteDesign) -> ImprintedSnps:
        ref_freq, i_hat = (to_floats(get_column(called, name, "imprinted")) for name in ("ref_freq", "i_hat"))
        overdispersion, error_rate = (
            np.fmax(to_floats(get_column(called, name)), minimum)
            if has_column(called, name)
            else np.full(len(called), default)
            for name, minimum, default in (
                ("overdispersion", OVERDISPERSIONS[0], OVERDISPERSIONS[0]),
                ("pooled_error_rate", _MIN_ERROR_RATE, START_ERROR_RATE),
            )
        )
        return cls(
            SnpSet.from_result(groups.select_samples(source), called),
            groups,
            design.compute_genotype_weights(ref_freq, 0),
            i_hat,
            overdispersion,
            error_rate,
        )

    def get_heterozygosity(self, design: SiteDesign) -> Floats:
        return np.ones(len(self.snps)) if design.heterozygous else self.weights[:, 2]

    @property
    def units_by_group(self) -> Ints:
        """A number for each sample's independent unit within its group."""
        return np.unique(2 * self.groups.units + self.groups.is_case, return_inverse=True)[1]

    @cached_property
    def group_error_rates(self) -> Floats:
        """Each SNP's error rate in cases and in controls."""

        def estimate_block(rows: slice, counts: BiallelicCounts) -> Floats:
            starts = compute_minor_share(self.i_hat[rows], 0), self.error_rate[rows]
            return estimate_error_rates(counts, self.groups.is_case, self.weights[rows], *starts)

        return np.concatenate(list(self.snps.map(estimate_block, self.units_by_group, "Error rates", _EM_SNPS)))

    def estimate_losses(self, rows: slice, counts: BiallelicCounts, error_rates: Floats) -> tuple[Floats, Floats]:
        is_case, pooled = self.groups.is_case, self.error_rate[rows, None]
        excess = np.fmax(-np.diff(error_rates[rows]), 0)
        parameters = self.weights[rows], self.i_hat[rows], self.overdispersion[rows], pooled + excess * [1, 0]
        return compute_loss_probabilities(counts, *parameters, [is_case, ~is_case])

    def keys(self) -> dict[str, Any]:
        return {**self.snps.columns, "build": self.snps.source.attributes["build"]}


@dataclass(frozen=True)
class ImprintingPermutationTest:
    design: SiteDesign
    # Whether the groups' depths and error rates are matched before permuting.
    match_groups: bool
    count: int
    min_samples: int
    seed: int

    def test_snps(self, imprinted: ImprintedSnps, measure: Measure) -> dict[str, Any]:
        """Return, per SNP, the case-control difference among likely heterozygotes and its p-value."""
        is_case, subjects, share = (
            imprinted.groups.is_case,
            imprinted.groups.units,
            imprinted.get_heterozygosity(self.design),
        )
        seeds = derive_seeds(imprinted.snps.keys.select(["chrom", "pos"]), self.seed)

        error_rates = imprinted.group_error_rates
        excess = np.clip(np.nan_to_num(error_rates[:, 0] - error_rates[:, 1]), 0, self.design.max_error_difference)

        def test_block(rows: slice, counts: BiallelicCounts) -> Floats:
            results = np.full((len(counts.ref), 7), np.nan)
            for row, snp in enumerate(range(rows.start, rows.stop)):
                has_reads = counts.ref[row] + counts.alt[row] > 0
                ref, alt = counts.ref[row, has_reads], counts.alt[row, has_reads]
                sizes = int(np.sum(has_reads & is_case)), int(np.sum(has_reads & ~is_case))
                results[row, :2] = sizes
                if min(sizes) < self.min_samples or not share[snp] > 0:
                    continue
                rng = np.random.default_rng(seeds[snp])
                values = tested = measure(np.minimum(ref, alt), np.maximum(ref, alt), has_reads, None)
                if self.match_groups:
                    matched = add_errors(ref, alt, excess[snp] * ~is_case[has_reads], rng)
                    tested = measure(np.minimum(*matched), np.maximum(*matched), has_reads, rng)
                results[row, 2:] = (
                    *(count_expected_heterozygotes(size, share[snp]) for size in sizes),
                    *(
                        compute_top_difference(measured, is_case[has_reads], share[snp])
                        for measured in (values, tested)
                    ),
                    compute_top_difference_p(
                        tested, is_case[has_reads], subjects[has_reads], share[snp], self.count, rng
                    ),
                )
            return results

        results = np.concatenate(
            list(imprinted.snps.map(test_block, imprinted.units_by_group, "Permuting", _PERMUTED_SNPS))
        )
        names = ("n_cases", "n_controls", "k_cases", "k_controls", "difference", "tested_difference", "p_value")
        too_few = f"fewer than {self.min_samples} cases or controls with reads"
        reason = np.where(results[:, :2].min(axis=1) < self.min_samples, too_few, "no allele frequency in controls")
        note = pa.array(reason, pa.string(), mask=~np.isnan(results[:, -1]))
        return {
            **imprinted.keys(),
            **dict(zip(names, results.T, strict=True)),
            "case_error_rate": error_rates[:, 0],
            "control_error_rate": error_rates[:, 1],
            "q_value": adjust_p_values(results[:, -1]),
            "note": note,
        }


def make_allelic_ratio_measure(is_case: Bools) -> Measure:
    def measure_ratio(minor: Floats, major: Floats, has_reads: Bools, rng: np.random.Generator | None) -> Floats:
        if rng is None:
            return minor / major
        depth = match_depths(minor + major, is_case[has_reads])
        thinned = rng.hypergeometric(*(reads.astype(np.int64) for reads in (minor, major, depth)))
        return np.asarray(np.minimum(thinned, depth - thinned) / np.maximum(thinned, depth - thinned))

    return measure_ratio


def make_silenced_log_cpm_measure(is_case: Bools, library_size: Floats) -> Measure:
    def compute_log_cpm(reads: Floats, size: Floats) -> Floats:
        # The prior grows with the library, as edgeR's does, so that 0 reads give the same value in every sample.
        return np.asarray(np.log2(1e6 * (reads / size + _PRIOR_READS / size.mean())))

    def measure_log_cpm(minor: Floats, major: Floats, has_reads: Bools, rng: np.random.Generator | None) -> Floats:
        size = library_size[has_reads]
        if rng is None:
            return compute_log_cpm(minor, size)
        lowered = match_depths(size, is_case[has_reads])
        thinned_minor = np.minimum(*(rng.binomial(reads.astype(np.int64), lowered / size) for reads in (minor, major)))
        return compute_log_cpm(thinned_minor, lowered)

    return measure_log_cpm


def summarise_loss_by_snp(imprinted: ImprintedSnps, min_probability: float) -> dict[str, Floats]:
    error_rates = imprinted.group_error_rates

    def summarise_block(rows: slice, counts: BiallelicCounts) -> Floats:
        probability, shares = imprinted.estimate_losses(rows, counts, error_rates)
        called = (probability >= min_probability) & (counts.depth > 0) & imprinted.groups.is_case
        return np.column_stack([called.sum(axis=1), shares])

    results = np.concatenate(
        list(imprinted.snps.map(summarise_block, np.arange(len(imprinted.groups.samples)), "Calling samples"))
    )
    return dict(zip(("n_loi", "loi_frequency", "control_loi_frequency"), results.T, strict=True))


def call_loss_by_sample(imprinted: ImprintedSnps, design: SiteDesign, min_probability: float) -> pa.Table:
    is_case, share = imprinted.groups.is_case, np.nan_to_num(imprinted.get_heterozygosity(design))
    sample_ids, error_rates = pa.array(imprinted.groups.samples), imprinted.group_error_rates

    def call_block(rows: slice, counts: BiallelicCounts) -> pa.Table:
        (probability, shares), ratio, has_reads = (
            imprinted.estimate_losses(rows, counts, error_rates),
            counts.ratio,
            counts.depth > 0,
        )
        likely = np.ones(ratio.shape, bool)
        for group in (is_case, ~is_case) if not design.heterozygous else ():
            top_counts = np.array(
                list(map(count_expected_heterozygotes, has_reads[:, group].sum(axis=1), share[rows], strict=True)),
                np.int64,
            )
            min_ratio = np.sort(ratio[:, group], axis=1)[np.arange(len(ratio)), -np.maximum(top_counts, 1)]
            likely[:, group] = (ratio[:, group] >= min_ratio[:, None]) & (ratio[:, group] > 0)
        snp, sample = np.nonzero(has_reads)
        columns = {
            **{name: values.take(rows.start + snp) for name, values in imprinted.snps.columns.items()},
            "sample_id": sample_ids.take(sample),
            "is_case": is_case[sample],
            "ref_count": counts.ref[has_reads],
            "alt_count": counts.alt[has_reads],
            "allelic_ratio": ratio[has_reads],
            "likely_heterozygous": likely[has_reads],
            "probability": probability[has_reads],
            "loi": probability[has_reads] >= min_probability,
            "loi_frequency": shares[snp, 1 - is_case[sample]],
            "build": pa.repeat(pa.scalar(imprinted.snps.source.attributes["build"], pa.string()), len(snp)),
        }
        return pa.table(columns)

    return pa.concat_tables(imprinted.snps.map(call_block, np.arange(len(is_case)), "Calling samples"))
