"""Log2 ratios of a sample's total intensities to those that normal samples predict.

One pass over the array fits every sample to the normals. After it, any block of probes gives its own ratios.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from epiduck.common.arrays import Bools, Floats, Ints
from epiduck.common.messages import EpiduckError, format_list, notify
from epiduck.common.parallel import parallel_map, split_range
from epiduck.genomics.chromosomes import encode_chromosomes, parse_sex_chromosome
from epiduck.genomics.design import select_cohort
from epiduck.genomics.matching import match_features
from epiduck.genomics.matrix import Matrix
from epiduck.genomics.sheets import get_column, get_sample_sexes
from epiduck.udfs.intervals.index import Intervals

AUTOSOME, X, Y, OTHER_CONTIG = range(4)
_CHANNELS = ("methylated", "unmethylated")
# The number of probes used to estimate an array's mean intensity and to detect a failed array.
_QC_PROBE_COUNT = 20_000
# A multiple of 8, and large enough that a block is larger than its partial sums.
_BLOCK_ROWS = 2048


@dataclass(frozen=True)
class UsableProbes:
    """The usable probes of an array, and their positions."""

    source: Matrix
    chrom_class: Ints
    names: list[str]
    chrom: Ints
    pos: Ints
    build: str | None

    @classmethod
    def from_manifest(cls, source: Matrix, probes: pa.Table, sex_chromosomes: bool) -> UsableProbes:
        positions, ids = Intervals.from_table(probes, "probes"), source.features["probe_id"]
        row = np.full(len(ids), -1)
        annotated, manifest_rows = match_features(ids, get_column(probes, "probe_id", "probes"))
        row[annotated] = manifest_rows
        names, codes = encode_chromosomes(positions.chrom)
        chrom, pos = np.append(codes, -1)[row], np.append(positions.starts, 0)[row]
        chrom_class = np.array([*map(_classify_chromosome, names), OTHER_CONTIG])[chrom]
        # Illumina's SNP and non-CpG probes are excluded. An array with no cg… probe ids is assumed to have none.
        is_cpg = np.asarray(pc.starts_with(ids, "cg").fill_null(False))
        usable = (chrom_class <= (Y if sex_chromosomes else AUTOSOME)) & (is_cpg | ~is_cpg.any()) & (pos > 0)
        if not (chrom_class[usable] == AUTOSOME).any():
            raise EpiduckError(
                f"No probe of {source.name} has a position on an autosome in probes. "
                "Ingest the array's manifest as probes, or name a table with probes := '…'."
            )
        return cls(
            source.take_features(usable), chrom_class[usable], names, chrom[usable], pos[usable], positions.build
        )

    @property
    def storage_dtype(self) -> type[np.floating[Any]]:
        """Full-size arrays use single precision in memory, as in a store."""
        return np.float32 if len(self.chrom_class) > _QC_PROBE_COUNT else np.float64


def _classify_chromosome(chrom: str) -> int:
    if sex := parse_sex_chromosome(chrom):
        return X if sex == "X" else Y
    return AUTOSOME if chrom.removeprefix("chr").isdecimal() else OTHER_CONTIG


def _sum_channels(methylated: Floats, unmethylated: Floats) -> tuple[Floats, Bools]:
    """The total intensities with 0 for missing, and which are missing."""
    totals = np.fmax(np.add(methylated, unmethylated, out=methylated), 0, out=methylated)
    return totals, totals == 0


@dataclass(frozen=True)
class NormalPanel:
    # The normals' indices among the samples of the intensities, ascending.
    sample_indices: Ints
    sexes: NDArray[np.str_]
    mean_intensity: Floats

    @classmethod
    def from_sheet(cls, usable_probes: UsableProbes, sheet: pa.Table, factor: str, level: str) -> NormalPanel:
        normal_source = select_cohort(sheet, usable_probes.source, factor, level).select_samples(usable_probes.source)
        autosomal = np.flatnonzero(usable_probes.chrom_class == AUTOSOME)
        # The first probes by id do not depend on row order, and are mostly contiguous in a store.
        qc_probes = np.asarray(
            pc.bottom_k_unstable(normal_source.features["probe_id"].take(autosomal), _QC_PROBE_COUNT)
        )

        def sum_block(_: slice, *channels: Floats) -> Floats:
            totals, missing = _sum_channels(*channels)
            return np.array([totals.sum(axis=0), (~missing).sum(axis=0)])

        signal, n = np.sum(list(normal_source.take_features(autosomal[qc_probes]).map(sum_block, *_CHANNELS)), axis=0)
        # A mostly missing array would be imputed from the others, and so adds no information.
        passes_qc, samples = 2 * n > len(qc_probes), np.array(normal_source.samples)
        if not passes_qc.any():
            raise EpiduckError(f"Every sample with {factor} = {level!r} lacks most of its intensities.")
        if not passes_qc.all():
            notify(
                f"These normals lack most of their intensities and are excluded: {format_list(samples[~passes_qc])}."
            )
        if passes_qc.sum() == 1:
            notify(f"{samples[passes_qc][0]} is the only normal, so it has no reference and gets no ratios.")
        sample_indices = np.flatnonzero(np.isin(usable_probes.source.samples, samples[passes_qc]))
        return cls(
            sample_indices, get_sample_sexes(sheet, samples[passes_qc].tolist()), signal[passes_qc] / n[passes_qc]
        )

    def build_design(self, totals: Floats, chrom_class: Ints) -> Floats:
        """Probes × terms: 1, then the normals' `totals` imputed if missing; 0 where half or more lack a probe."""
        design = np.empty((len(totals), len(self.sample_indices) + 1))
        design[:, 0], design[:, 1:] = 1, totals
        has_missing, unusable = (totals == 0).any(axis=1), np.zeros(len(totals), bool)
        for probes, is_reference in (
            (chrom_class == AUTOSOME, np.ones(len(self.sample_indices), bool)),
            (chrom_class == X, self.sexes == "female"),
            (chrom_class != AUTOSOME, self.sexes == "male"),
        ):
            rows, peers = np.flatnonzero(probes & has_missing), np.flatnonzero(is_reference)
            if len(rows) and len(peers):
                peer_totals, mean_intensity = totals[rows].take(peers, axis=1), self.mean_intensity[peers]
                row, peer = np.nonzero(peer_totals == 0)
                relative_intensity = peer_totals.sum(axis=1) / np.maximum((peer_totals > 0) @ mean_intensity, 1e-300)
                design[rows[row], peers[peer] + 1] = relative_intensity[row] * mean_intensity[peer]
                unusable[rows] |= 2 * np.bincount(row, minlength=len(rows)) >= len(peers)
        design[unusable] = 0
        return design


@dataclass(frozen=True)
class RatioModel:
    """Every sample's fit. No sample is its own reference, and X and Y use only normals of its sex."""

    usable_probes: UsableProbes
    normals: NormalPanel
    is_male: Bools
    # Terms × samples: how the design combines into a sample's expected intensities, on autosomes and on X and Y.
    weights: Floats
    same_sex_weights: Floats

    @classmethod
    def fit_samples(
        cls, usable_probes: UsableProbes, sheet: pa.Table, factor: str, level: str, regress: bool
    ) -> RatioModel:
        normals, sexes = (
            NormalPanel.from_sheet(usable_probes, sheet, factor, level),
            get_sample_sexes(sheet, usable_probes.source.samples),
        )
        equations = _NormalEquations.from_intensities(usable_probes, normals) if regress else None
        has_sex_probes = bool((usable_probes.chrom_class != AUTOSOME).any())
        if has_sex_probes and (without_sex := np.array(usable_probes.source.samples)[sexes == ""].tolist()):
            notify(
                "The sheet gives no sex for these samples, so they get no ratios on X or Y: "
                f"{format_list(without_sex)}."
            )

        def fit_sample(sample: int) -> list[Floats]:
            others = normals.sample_indices != sample
            same_sex = others & (normals.sexes == sexes[sample]) & (sexes[sample] != "") & has_sex_probes
            compute_weights = (
                partial(_solve_least_squares, *equations.get_sample_equations(sample))
                if equations
                else _make_mean_weights
            )
            return [
                compute_weights(is_reference) if is_reference.any() else np.full(len(is_reference) + 1, np.nan)
                for is_reference in (others, same_sex)
            ]

        weights = np.array(list(parallel_map(fit_sample, range(len(sexes)), "Fitting to the normals")))
        return cls(usable_probes, normals, sexes == "male", weights[:, 0].T.copy(), weights[:, 1].T.copy())

    def compute_for_probes(self, probes: Ints) -> Floats:
        """These ascending probes × every sample."""
        source, chrom_class = self.usable_probes.source.take_features(probes), self.usable_probes.chrom_class[probes]
        compute_block = partial(self._compute_block, chrom_class, slice(None), slice(None), self.normals.sample_indices)
        # Several blocks run on the thread pool, which stops BLAS threads from competing with DuckDB's.
        return source.apply(compute_block, *_CHANNELS, block_rows=512)

    def compute_for_samples(self, samples: slice, output_rows: Ints) -> NDArray[np.floating[Any]]:
        """All probes × a slice of the samples, with probe i in row `output_rows[i]`."""
        input_samples = np.union1d(np.arange(samples.start, samples.stop), self.normals.sample_indices)
        sample_columns = slice(*np.searchsorted(input_samples, [samples.start, samples.stop]))
        compute_block = partial(
            self._compute_block,
            self.usable_probes.chrom_class,
            samples,
            sample_columns,
            np.searchsorted(input_samples, self.normals.sample_indices),
        )
        ratios = np.empty((len(output_rows), samples.stop - samples.start), self.usable_probes.storage_dtype)
        source = self.usable_probes.source.take_samples(input_samples)
        for block_rows, block in source.map(
            lambda block_rows, *channels: (block_rows, compute_block(block_rows, *channels)),
            *_CHANNELS,
            label="Log ratios",
        ):
            ratios[output_rows[block_rows]] = block
        return ratios

    def _compute_block(
        self,
        chrom_classes: Ints,
        samples: slice,
        sample_columns: slice,
        normals: Ints,
        block_rows: slice,
        *channels: Floats,
    ) -> Floats:
        """The ratios of `samples`, from a block that has them in `sample_columns`."""
        (totals, missing), chrom_class = _sum_channels(*channels), chrom_classes[block_rows]
        design = self.normals.build_design(totals.take(normals, axis=1), chrom_class)
        expected = design @ self.weights[:, samples]
        expected[chrom_class != AUTOSOME] = design[chrom_class != AUTOSOME] @ self.same_sex_weights[:, samples]
        expected[np.ix_(chrom_class == Y, ~self.is_male[samples])] = np.nan
        expected[design[:, 0] == 0] = np.nan
        np.copyto(expected, np.nan, where=missing[:, sample_columns])
        np.divide(totals[:, sample_columns], np.maximum(expected, 1, out=expected), out=expected)
        return np.log2(expected, out=expected)


@dataclass(frozen=True)
class _NormalEquations:
    """The normal equations over the autosomes, and the terms to subtract for each sample's missing probes."""

    products: Floats
    # Terms × samples.
    crossed: Floats
    # The design at the probes that any sample lacks, and each sample's bitmap of which of those it lacks.
    incomplete_design: NDArray[np.floating[Any]]
    missing_bits: NDArray[np.uint8]

    @classmethod
    def from_intensities(cls, usable_probes: UsableProbes, normals: NormalPanel) -> _NormalEquations:
        source, chrom_class, storage_dtype = (
            usable_probes.source,
            usable_probes.chrom_class,
            usable_probes.storage_dtype,
        )

        def accumulate_block(
            block_rows: slice, *channels: Floats
        ) -> tuple[Floats, Floats, NDArray[Any], NDArray[np.uint8]]:
            totals, missing = _sum_channels(*channels)
            design = normals.build_design(totals.take(normals.sample_indices, axis=1), chrom_class[block_rows])
            design[chrom_class[block_rows] != AUTOSOME] = 0
            has_missing = missing.any(axis=1) & (design[:, 0] > 0)
            bits = np.packbits(np.ascontiguousarray(missing[has_missing].T), axis=1)
            return design.T @ design, design.T @ totals, design[has_missing].astype(storage_dtype), bits

        terms, (n_probes, n_samples) = len(normals.sample_indices) + 1, source.shape
        products, crossed = np.zeros((terms, terms)), np.zeros((terms, n_samples))
        # A block's rows begin at a byte boundary of the bitmap. Only the rows that are filled take memory.
        incomplete_design, missing_bits, size = np.empty((n_probes + 8, terms), storage_dtype), [], 0
        blocks = source.map(accumulate_block, *_CHANNELS, label="Reading intensities", block_rows=_BLOCK_ROWS)
        for block_products, block_crossed, design, bits in blocks:
            products += block_products
            crossed += block_crossed
            incomplete_design[size : size + len(design)] = design
            missing_bits.append(bits)
            size += 8 * bits.shape[1]
        return cls(products, crossed, incomplete_design[:size], np.hstack(missing_bits))

    def get_sample_equations(self, sample: int) -> tuple[Floats, Floats]:
        products, absent = self.products.copy(), np.flatnonzero(np.unpackbits(self.missing_bits[sample]).view(bool))
        for block_rows in split_range(len(absent), 4096):
            design = self.incomplete_design[absent[block_rows]].astype(np.float64, copy=False)
            products -= design.T @ design
        return products, self.crossed[:, sample]


def _make_mean_weights(is_reference: Bools) -> Floats:
    return np.append(0, is_reference / is_reference.sum())


def _solve_least_squares(products: Floats, crossed: Floats, is_reference: Bools) -> Floats:
    """The weights of the intercept and the `is_reference` normals; NaN unless there are more probes than weights."""
    used = np.append(True, is_reference)
    if products[0, 0] < used.sum() + 0.5:
        return np.full(len(used), np.nan)
    # After scaling, the eigenvalue cut-off drops only collinear normals.
    scale = np.sqrt(np.maximum(np.diag(products)[used], 1))
    eigenvalues, eigenvectors = np.linalg.eigh(products[np.ix_(used, used)] / np.outer(scale, scale))
    is_retained = eigenvalues > 1e-12 * abs(eigenvalues[-1])
    weights = np.zeros(len(used))
    weights[used] = (
        eigenvectors[:, is_retained]
        @ (crossed[used] / scale @ eigenvectors[:, is_retained] / eigenvalues[is_retained])
        / scale
    )
    return weights
