"""Allele counts grouped into biallelic SNPs, for any number of rows per position."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol, runtime_checkable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from epiduck.common.arrays import Bools, Floats, Ints, find_distinct_rows
from epiduck.common.messages import EpiduckError
from epiduck.common.parallel import parallel_map, split_range
from epiduck.genomics.matrix import Matrix
from epiduck.genomics.sheets import get_column, has_column, require_same_build
from epiduck.udfs.core.sources import get_single_value
from epiduck.udfs.imprinting import alleles
from epiduck.udfs.imprinting.alleles import N_BASES, N_SLOTS, UNNAMED_ALT, UNNAMED_REF

KEYS = {"chrom": pa.string(), "pos": pa.int64(), "ref": pa.string(), "alt": pa.string()}
_BASES = pa.array(list("ACGT"))
_NO_ALLELE = pa.array(["", ".", "N", "<*>", "<X>", "<NON_REF>"])
_BLOCK_CELLS = 2**17
# Below this fraction of stored cells, reading the cells is faster than reading dense blocks.
_MAX_SPARSE_DENSITY = 0.15

# Maps SNP indices, their reads (SNPs by columns by slots) and each column's sample to one result row per SNP.
type _ReadsFunction = Callable[[Ints, Floats, Ints], NDArray[Any]]


@runtime_checkable
class _SparseCellReader(Protocol):
    def count_cells(self) -> int: ...

    def read_cells(self, values: Sequence[str], rows: Ints, columns: Ints) -> tuple[Ints, Ints, Floats]: ...


@dataclass(frozen=True)
class BiallelicCounts:
    """Read counts, SNPs by samples. Absent or excluded samples have 0 reads."""

    ref: Floats
    alt: Floats
    n_third_allele: Ints

    @property
    def depth(self) -> Floats:
        return self.ref + self.alt

    @property
    def ratio(self) -> Floats:
        """The minor allele count divided by the major allele count."""
        return np.asarray(np.minimum(self.ref, self.alt) / np.maximum(np.maximum(self.ref, self.alt), 1))

    def take(self, is_selected: Bools) -> BiallelicCounts:
        return BiallelicCounts(self.ref[is_selected], self.alt[is_selected], self.n_third_allele[is_selected])


@dataclass(frozen=True)
class SnpSet:
    """SNP i consists of the source's features `members[starts[i]:ends[i]]`. Each indel is a separate entry."""

    source: Matrix
    keys: pa.Table
    is_snp: Bools
    alleles: Ints
    starts: Ints
    ends: Ints
    members: Ints
    slots: Ints

    def __len__(self) -> int:
        return len(self.starts)

    @property
    def columns(self) -> dict[str, pa.ChunkedArray]:
        return {key: self.keys[key] for key in KEYS}

    @classmethod
    def from_matrix(cls, source: Matrix) -> SnpSet:
        """Build one SNP per position: its reference allele against the most frequent other allele in `source`."""
        snps = cls._group_by_position(source)
        ambiguous = np.flatnonzero(snps.is_snp & ((snps.ends - snps.starts > 1) | (snps.alleles[:, 1] == UNNAMED_ALT)))
        if not len(ambiguous):
            return snps
        subset = snps.take(ambiguous)
        chosen = snps.alleles.copy()
        chosen[ambiguous] = subset._apply_to_reads(subset._choose_alleles, "Choosing alleles")
        keys = snps.columns
        for side, name in enumerate(("ref", "alt")):
            slot = chosen[:, side]
            changed = (slot != snps.alleles[:, side]) & (slot < N_BASES)
            keys[name] = pc.if_else(changed, _BASES.take(slot % N_BASES), keys[name])
        return replace(snps, keys=pa.table(keys), alleles=chosen)

    @classmethod
    def from_result(cls, source: Matrix, result: pa.Table) -> SnpSet:
        """Build the SNPs of a saved result, in its order and with its alleles. Those not in `source` have 0 reads."""
        require_same_build(**{source.name: source.attributes["build"], "imprinted": _get_build(result)})
        snps = cls._group_by_position(source)
        keys = get_site_keys(result)
        indices = snps.find_positions(keys)
        starts, ends = (np.append(bounds, 0)[indices] for bounds in (snps.starts, snps.ends))
        slots, is_snp = _assign_slots(keys)
        return replace(snps, keys=keys, is_snp=is_snp, alleles=slots, starts=starts, ends=ends)

    @classmethod
    def _group_by_position(cls, source: Matrix) -> SnpSet:
        features = source.features.select(list(KEYS))
        slots, is_snp = _assign_slots(features)
        indel_index = pa.array(np.where(is_snp, -1, np.arange(len(is_snp))))
        _, site = find_distinct_rows(features.select(["chrom", "pos"]).append_column("own", indel_index))
        members = np.argsort(site, kind="stable")
        ends = np.cumsum(np.bincount(site))
        starts = ends - np.bincount(site)
        # In the source's order, so that a block of SNPs is read from few row groups.
        order = np.argsort(members[starts])
        first = members[starts[order]]
        return cls(
            source, features.take(first), is_snp[first], slots[first], starts[order], ends[order], members, slots
        )

    def find_positions(self, keys: pa.Table) -> Ints:
        """Return the index of the SNP at each position in `keys`, or -1."""
        snp_rows = np.flatnonzero(self.is_snp)
        matches = pc.index_in(_format_positions(keys), _format_positions(self.keys.take(snp_rows)).combine_chunks())
        return np.asarray(np.append(snp_rows, -1)[matches.fill_null(-1).to_numpy()])

    def take(self, indices: Ints) -> SnpSet:
        arrays = {name: getattr(self, name)[indices] for name in ("is_snp", "alleles", "starts", "ends")}
        return replace(self, keys=self.keys.take(indices), **arrays)

    def map[R](
        self, function: Callable[[slice, BiallelicCounts], R], units: Ints, label: str, block_rows: int | None = None
    ) -> Iterator[R]:
        """Yield `function(rows, counts)` for each block of SNPs, using the deepest sample of each of `units`."""

        def process_block(block: slice) -> R:
            return function(block, self._reduce_to_two_alleles(block, self._read_counts(block), units[None]))

        return parallel_map(process_block, self._split_blocks(block_rows), label)

    def apply(self, function: Callable[[Ints, BiallelicCounts], Floats], units: Ints, label: str) -> Floats:
        """As `map`, for a `function` that returns a row per SNP and does not depend on which sample a column is.

        The cost is proportional to the number of stored cells.
        """

        def process_reads(snps: Ints, reads: Floats, samples: Ints) -> Floats:
            return function(snps, self._reduce_to_two_alleles(snps, reads, _renumber_rows(units[samples])))

        return self._apply_to_reads(process_reads, label)

    def _reduce_to_two_alleles(self, snps: slice | Ints, reads: Floats, units: Ints) -> BiallelicCounts:
        shares = alleles.sum_allele_fractions(reads)
        return BiallelicCounts(*alleles.extract_biallelic_counts(reads, shares, self.alleles[snps].copy(), units))

    def _apply_to_reads(self, function: _ReadsFunction, label: str) -> NDArray[Any]:
        cells, (n_features, n_samples) = self.source.cells, self.source.shape
        if len(self) and isinstance(cells, _SparseCellReader):
            mean_width = cells.count_cells() / n_features
            if 0 < mean_width < _MAX_SPARSE_DENSITY * n_samples:
                # The samples of a later batch add rare sites, so the first SNPs are wider than the mean.
                blocks = self._split_blocks(max(int(_BLOCK_CELLS / np.sqrt(mean_width * n_samples)), 64))
                return np.concatenate(
                    list(parallel_map(lambda x: self._apply_packed(function, cells, x), blocks, label))
                )

        def process_block(block: slice) -> NDArray[Any]:
            return function(np.arange(block.start, block.stop), self._read_counts(block), np.arange(n_samples)[None])

        return np.concatenate(list(parallel_map(process_block, self._split_blocks(), label)))

    def _apply_packed(self, function: _ReadsFunction, cells: _SparseCellReader, block: slice) -> NDArray[Any]:
        """Apply `function` to groups of SNPs with a similar number of samples, which fill the first columns."""
        source, (offsets, features) = self.source, self._get_feature_indices(block)
        order, n_samples = np.argsort(features), source.shape[1]
        row, sample, counts = cells.read_cells(self._list_values(), source.rows[features[order]], source.columns)
        member, lengths = order[row], np.diff(offsets)
        self._reject_negative_counts(counts, features[member])
        snp_by_member = np.repeat(np.arange(len(lengths)), lengths)
        snp = snp_by_member[member]
        pairs, pair = np.unique(snp * n_samples + sample, return_inverse=True)
        sizes = np.bincount(pairs // n_samples, minlength=len(lengths))
        column, widths = pair - (np.cumsum(sizes) - sizes)[snp], 2 ** np.frexp(np.maximum(sizes - 1, 0))[1]
        results = []
        for width in np.unique(widths):
            has_width = widths == width
            has_member, has_cell = has_width[snp_by_member], has_width[snp]
            packed = np.full((len(counts), has_member.sum(), width), np.nan)
            packed[:, (np.cumsum(has_member) - 1)[member[has_cell]], column[has_cell]] = counts[:, has_cell]
            samples = np.zeros((has_width.sum(), width), np.int64)
            samples[(np.cumsum(has_width) - 1)[snp[has_cell]], column[has_cell]] = sample[has_cell]
            bounds, slots = np.append(0, np.cumsum(lengths[has_width])), self.slots[features[has_member]]
            reads = alleles.gather_reads(packed, bounds, np.arange(len(slots)), slots)
            results.append(function(block.start + np.flatnonzero(has_width), reads, samples))
        return np.concatenate(results)[np.argsort(np.argsort(widths, kind="stable"))]

    def read_depths(self) -> Floats:
        """Return the read depth over all alleles, SNPs by samples."""
        return np.concatenate(
            list(parallel_map(lambda block: self._read_counts(block).sum(axis=2), self._split_blocks(), "Reading"))
        )

    def _split_blocks(self, size: int | None = None) -> list[slice]:
        return split_range(len(self), size or max(_BLOCK_CELLS // self.source.shape[1], 64)) or [slice(0, 0)]

    def _get_feature_indices(self, block: slice | Ints) -> tuple[Ints, Ints]:
        lengths = self.ends[block] - self.starts[block]
        offsets = np.append(0, np.cumsum(lengths))
        return offsets, self.members[np.arange(offsets[-1]) + np.repeat(self.starts[block] - offsets[:-1], lengths)]

    def _read_counts(self, block: slice) -> Floats:
        source, (offsets, features) = self.source, self._get_feature_indices(block)
        distinct, rows = np.unique(features, return_inverse=True)
        counts = np.stack(source.cells.read_blocks(self._list_values(), source.rows[distinct], source.columns))
        self._reject_negative_counts(counts, distinct)
        return alleles.gather_reads(counts, offsets, rows, self.slots[features])

    def _list_values(self) -> list[str]:
        values, by_base = ["ref_count", "alt_count"], [f"{base}_count" for base in "acgt"]
        for value in values:
            if not self.source.has_value(value):
                raise EpiduckError(f"{self.source.name} has no values in {value}.")
        return values + by_base * all(map(self.source.has_value, by_base))

    def _reject_negative_counts(self, counts: Floats, features: Ints) -> None:
        """`features` has the source's feature for each index of the second axis of `counts`."""
        if (counts < 0).any():
            site = self.source.features.slice(features[np.argwhere(counts < 0)[0, 1]], 1).to_pylist()[0]
            raise EpiduckError(f"{self.source.name} has a negative count at {site['chrom']}:{site['pos']}.")

    def _choose_alleles(self, block: Ints, reads: Floats, _: Ints) -> Ints:
        shares = alleles.sum_allele_fractions(reads)
        offsets, features = self._get_feature_indices(block)
        snp, snp_indices = np.repeat(np.arange(len(shares)), np.diff(offsets)), np.arange(len(shares))
        named = np.zeros((2, len(shares), N_SLOTS), bool)
        for side in range(2):
            named[side, snp, self.slots[features, side]] = True
        ref = np.argmax(np.where(named[0], shares, -1), axis=1)
        candidate = named[0] | named[1] | (shares > 0)
        candidate[snp_indices, ref] = False
        return np.column_stack([ref, np.argmax(np.where(candidate, shares, -1), axis=1)])


def _renumber_rows(units: Ints) -> Ints:
    """Number each row's distinct values from 0."""
    order = np.argsort(units, axis=1)
    ordered, numbers = np.take_along_axis(units, order, axis=1), np.empty_like(units)
    np.put_along_axis(numbers, order, np.cumsum(np.diff(ordered, axis=1, prepend=ordered[:, :1]) > 0, axis=1), axis=1)
    return numbers


def get_site_keys(table: pa.Table) -> pa.Table:
    return pa.table({key: get_column(table, key, "imprinted").cast(kind) for key, kind in KEYS.items()})


def _get_build(table: pa.Table) -> str | None:
    named = pa.table({"build": get_column(table, "build")}) if has_column(table, "build") else table
    return get_single_value("imprinted", named, "build")


def _format_positions(keys: pa.Table) -> pa.ChunkedArray:
    return pc.binary_join_element_wise(keys["chrom"], keys["pos"].cast(pa.string()), ":")


def _assign_slots(keys: pa.Table) -> tuple[Ints, Bools]:
    """Return the slots of each row's two alleles, and whether they differ only in their first base."""
    ref, alt = (pc.utf8_upper(keys[name].fill_null("")) for name in ("ref", "alt"))
    unnamed = np.asarray(pc.is_in(alt, _NO_ALLELE))
    # A VCF record that also holds a deletion pads its SNP, as in AT>GT.
    ref_tail, alt_tail = (pc.utf8_slice_codeunits(allele, 1) for allele in (ref, alt))
    is_snp = np.where(unnamed, pc.equal(ref_tail, ""), pc.equal(ref_tail, alt_tail))
    is_snp &= ~np.asarray(pc.or_(*(pc.is_in(allele, pa.array(["*", "-"])) for allele in (ref, alt))))
    slots = np.empty((len(keys), 2), np.int64)
    for side, (allele, default) in enumerate(((ref, UNNAMED_REF), (alt, UNNAMED_ALT))):
        slots[:, side] = pc.index_in(pc.utf8_slice_codeunits(allele, 0, 1), _BASES).fill_null(default)
    slots[slots[:, 0] == slots[:, 1], 1] = UNNAMED_ALT
    return slots, is_snp
