"""Genotype calls from methylation, allele counts or dosages, and pairwise similarity of samples."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import combinations_with_replacement

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from epiduck.common.arrays import Bools, Floats, Ints
from epiduck.common.parallel import parallel_map, split_range
from epiduck.genomics.chromosomes import match_chromosomes
from epiduck.genomics.matching import get_base_ids
from epiduck.genomics.matrix import Matrix
from epiduck.genomics.sheets import require_same_build

# Copies of one allele, or NO_CALL.
GenotypeCalls = NDArray[np.int8]
NO_CALL = -1
# Males are hemizygous or haploid on these, which would inflate their similarity.


@dataclass(frozen=True)
class Fingerprints:
    """Calls at the same SNPs, for one or more assays: SNPs by samples."""

    assays: list[str]
    samples: list[str]
    calls: GenotypeCalls


def call_genotypes(allele_fraction: Floats, max_homozygous: float, min_heterozygous: float) -> GenotypeCalls:
    """Call genotypes: homozygous up to a minor fraction of `max_homozygous`, heterozygous from `min_heterozygous`."""
    minor_fraction = np.minimum(allele_fraction, 1 - allele_fraction)
    # Byte arithmetic is several times faster than masked assignment.
    is_homozygous, is_heterozygous, is_major = (
        mask.view(np.int8)
        for mask in (minor_fraction <= max_homozygous, minor_fraction >= min_heterozygous, allele_fraction > 0.5)
    )
    return np.asarray(is_homozygous * (2 * is_major + 1) + 2 * is_heterozygous + NO_CALL)


def call_snp_probes(methylation: Matrix) -> Fingerprints:
    """Call genotypes at Illumina's rs probes, whose β is near 0, 0.5 or 1. EPICv2 ids match older arrays' ids."""
    snps = methylation.take_features(np.asarray(pc.match_substring_regex(methylation.features["probe_id"], r"^rs\d")))
    names = get_base_ids(snps.features["probe_id"]).dictionary_encode()
    beta, shape = snps.load("beta"), (len(names.dictionary), len(snps.samples))
    sums, counts = np.zeros(shape), np.zeros(shape)
    np.add.at(sums, names.indices.to_numpy(), np.nan_to_num(beta))
    np.add.at(counts, names.indices.to_numpy(), ~np.isnan(beta))
    mean = sums / np.where(counts > 0, counts, np.nan)
    return Fingerprints([methylation.name] * len(snps.samples), snps.samples, call_genotypes(mean, 0.25, 0.35))


def call_sites(allele_counts: Matrix | None, genotypes: Matrix | None, min_depth: int, max_snps: int) -> Fingerprints:
    """Call both assays at each one's `max_snps` most often called SNPs, so that RNA can be matched with DNA."""

    def call_from_counts(rows: slice, ref: Floats, alt: Floats) -> GenotypeCalls:
        depth = ref + alt
        return call_genotypes(alt / np.where(depth >= min_depth, depth, np.nan), 0.1, 0.2)

    def call_from_dosages(rows: slice, dosage: Floats) -> GenotypeCalls:
        return call_genotypes(dosage / 2, 0.1, 0.4)

    readers: list[tuple[Matrix | None, Callable[..., GenotypeCalls], Sequence[str]]] = [
        (allele_counts, call_from_counts, ("ref_count", "alt_count")),
        (genotypes, call_from_dosages, ("dosage",)),
    ]
    sources = [(_select_autosomal(source), call, values) for source, call, values in readers if source]
    require_same_build(**{source.name: source.attributes.get("build") for source, _, _ in sources})
    selections = [_select_by_call_rate(source, call, values, max_snps) for source, call, values in sources]
    selected_sites = pa.concat_tables([features for features, _ in selections])
    sites = _build_site_keys(selected_sites).unique()
    parts = []
    for (source, call, values), (features, source_calls) in zip(sources, selections, strict=True):
        calls = np.full((len(sites), len(source.samples)), NO_CALL, np.int8)
        is_called = np.zeros(len(sites), bool)
        site_indices = np.asarray(pc.index_in(_build_site_keys(features), sites))
        calls[site_indices], is_called[site_indices] = source_calls, True
        if not is_called.all():
            candidates = source.take_features(
                np.asarray(pc.is_in(source.features["pos"], selected_sites["pos"].unique()))
            )
            site = np.asarray(pc.index_in(_build_site_keys(candidates.features), sites).fill_null(-1))
            needs_call = (site >= 0) & ~is_called[site]
            calls[site[needs_call]] = candidates.take_features(needs_call).apply(
                call, *values, label="Calling genotypes"
            )
        parts.append(calls)
    assays = [source.name for source, _, _ in sources for _ in source.samples]
    return Fingerprints(assays, [sample for source, _, _ in sources for sample in source.samples], np.hstack(parts))


def _select_autosomal(source: Matrix) -> Matrix:
    return source.take_features(~match_chromosomes(source.features["chrom"], "X|Y|M"))


def _select_by_call_rate(
    source: Matrix, call: Callable[..., GenotypeCalls], values: Sequence[str], max_snps: int
) -> tuple[pa.Table, GenotypeCalls]:
    """Select sites by call rate alone, since selecting by concordance or heterozygosity would bias kinship."""
    # Ties are broken by a hash of the position, which spreads the selection over the genome.
    position_hash = np.asarray(source.features["pos"]) * 48_271 % 1_000_003

    def score_block(rows: slice, *blocks: Floats) -> tuple[Ints, Ints, GenotypeCalls]:
        calls = call(rows, *blocks)
        coverage = (calls != NO_CALL).sum(axis=1) * (calls > 0).any(axis=1)
        return np.arange(rows.start, rows.stop), coverage * 1_000_003 + position_hash[rows], calls

    def keep_top_sites(parts: list[tuple[Ints, Ints, GenotypeCalls]]) -> tuple[Ints, Ints, GenotypeCalls]:
        rows, score, calls = (np.concatenate(arrays) for arrays in zip(*parts, strict=True))
        selection = score >= np.partition(score, -max_snps)[-max_snps] if len(score) > max_snps else slice(None)
        return rows[selection], score[selection], calls[selection]

    top_blocks: list[tuple[Ints, Ints, GenotypeCalls]] = []
    for block in source.map(score_block, *values, label="Calling genotypes"):
        top_blocks.append(block)
        if sum(len(rows) for rows, _, _ in top_blocks) > 3 * max_snps:
            top_blocks = [keep_top_sites(top_blocks)]
    rows, _, calls = keep_top_sites(top_blocks)
    return source.features.take(rows), calls


def _build_site_keys(sites: pa.Table) -> pa.ChunkedArray:
    parts = [sites[key].cast(pa.string()).fill_null("") for key in ("chrom", "pos", "ref", "alt")]
    return pc.binary_join_element_wise(*parts, ":")


def compare_samples(
    calls: GenotypeCalls, select_pairs: Callable[[slice, slice, Floats], Bools]
) -> dict[str, NDArray[np.generic]]:
    """Count genotypes over shared SNPs, for each pair selected by `select_pairs(batch, other_batch, kinship)`.

    `kinship` is KING's robust estimator (Manichaikul et al. 2010) between the two batches of samples.
    """
    sample_indices = np.arange(calls.shape[1])

    def encode_calls(snps: slice, samples: slice) -> list[NDArray[np.float32]]:
        block = calls[snps, samples]
        # With homozygotes coded ±1, one product gives concordant minus opposite homozygotes.
        return [
            indicator.astype(np.float32)
            for indicator in (block != NO_CALL, block == 1, (block - 1) * (block != NO_CALL))
        ]

    def compare_batches(batches: tuple[slice, slice]) -> dict[str, NDArray[np.generic]]:
        batch, other_batch = batches
        counts = np.zeros((5, len(sample_indices[batch]), len(sample_indices[other_batch])))
        for snps in split_range(len(calls), 2048):
            left = encode_calls(snps, batch)
            right = left if batch == other_batch else encode_calls(snps, other_batch)
            for total, (a, b) in zip(counts, ((0, 0), (1, 1), (2, 2), (1, 0), (0, 1)), strict=True):
                total += left[a].T @ right[b]
        n_shared, both_het, concordant_minus_opposite, het_first, het_second = counts
        both_homozygous = n_shared - het_first - het_second + both_het
        opposite = (both_homozygous - concordant_minus_opposite) / 2
        with np.errstate(all="ignore"):
            kinship = (both_het - 2 * opposite) / (het_first + het_second)
            first, second = pair_indices = np.nonzero(
                select_pairs(batch, other_batch, kinship) & (sample_indices[batch, None] < sample_indices[other_batch])
            )
            min_heterozygous = np.minimum(het_first, het_second)[pair_indices]
            return {
                "first": first + batch.start,
                "second": second + other_batch.start,
                "n_snps": n_shared[pair_indices],
                "n_heterozygous": min_heterozygous,
                "n_opposite": opposite[pair_indices],
                "concordance": (both_het + both_homozygous - opposite)[pair_indices] / n_shared[pair_indices],
                "kinship": np.where(min_heterozygous > 0, kinship[pair_indices], np.nan),
                "match": (both_het - 2 * opposite)[pair_indices]
                / np.where(min_heterozygous > 0, min_heterozygous, np.nan),
            }

    batches = split_range(len(sample_indices), min(-(-len(sample_indices) // 2), 384))
    parts = list(parallel_map(compare_batches, list(combinations_with_replacement(batches, 2)), "Comparing samples"))
    columns = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    order = np.lexsort((columns["second"], columns["first"]))
    return {name: values[order] for name, values in columns.items()}
