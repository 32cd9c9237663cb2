"""A parsed batch of VCF records.

An *allele* is one ALT of a record, and a *cell* one sample's column of a record. Nothing relies on the header's
definitions, which real files often lack.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from epiduck.common.arrays import Bools, Floats, Ints, flatten_lists, make_contiguous, to_floats
from epiduck.ingest.tabular import cells
from epiduck.ingest.tabular.cells import INTEGER, NUMBER, TEXT, CellError
lazy from epiduck.ingest.formats import vcf_kernels

FIXED = ("chrom", "pos", "id", "ref", "alt", "qual", "filter", "info", "format")
# These denote an upstream deletion or an unspecified allele. Neither is a variant here.
_PLACEHOLDERS = pa.array(["*", "<*>", "<NON_REF>", "<X>", "."])


class NumberLists:
    """Lists of numbers: row i is `values[starts[i]:starts[i + 1]]`. A dot is NaN, and `values` ends in a NaN."""

    def __init__(self, starts: Ints, values: Floats) -> None:
        self._starts, self._values, self.lengths = starts, values, np.diff(starts)

    @classmethod
    def from_text(
        cls, text: pa.Array, label: str, kind: pa.DataType = INTEGER, records: Ints | None = None
    ) -> NumberLists:
        """Parse comma-separated `text`. `records` maps rows to record indices; by default they are equal."""
        starts, items = flatten_lists(pc.split_pattern(text, ","))
        try:
            items = pa.chunked_array([pc.if_else(pc.equal(items, "."), None, pc.ascii_rtrim(items, "%"))])
            return cls(starts, np.append(to_floats(cells.convert_cells(items, kind)), np.nan))
        except CellError as error:
            row = int(starts.searchsorted(error.args[0], "right")) - 1
            raise CellError(row if records is None else int(records[row]), f"{label}: {error.args[1]}") from None

    def get_element(self, index: Ints | int) -> Floats:
        """One number of each row; NaN where the list is too short."""
        return self._values.take(np.where(index < self.lengths, self._starts[:-1] + index, -1))

    def find_value(self, values: Ints) -> Ints:
        """The index of each row's entry of `values` in its list, or -1."""
        row = np.repeat(np.arange(len(self.lengths)), self.lengths)
        matches, indices = np.flatnonzero(self._values[:-1] == values[row]), np.full(len(values), -1)
        indices[row[matches]] = matches - self._starts[row[matches]]
        return indices

    def sum_rows(self) -> Floats:
        running = np.zeros(len(self._values) + 1)
        np.cumsum(np.fmax(self._values, 0), out=running[1:])
        return np.diff(running.take(self._starts))


class VcfRecords:
    """A batch. `record`, `number` (from 1) and the columns of `alleles` have one row for each real ALT allele."""

    def __init__(self, batch: pa.Table) -> None:
        self.fixed = dict(zip(FIXED, map(make_contiguous, batch.columns), strict=False))
        self.size, self._columns = len(batch), batch.columns[len(FIXED) :]
        self.n_samples = len(self._columns)
        offsets, alts = flatten_lists(pc.split_pattern(self.fixed["alt"], ","))
        self.n_alts = np.diff(offsets)
        real = np.flatnonzero(~np.asarray(pc.is_in(alts, _PLACEHOLDERS), bool))
        self.record = np.repeat(np.arange(self.size), self.n_alts)[real]
        self.number, self.untrimmed_alts = real - offsets[self.record] + 1, alts.take(real)

    @cached_property
    def alleles(self) -> pa.Table:
        """Each allele's site, with the bases that REF and ALT share trimmed, as in a biallelic record."""
        ref, alt = pc.ascii_upper(self.fixed["ref"].take(self.record)), pc.ascii_upper(self.untrimmed_alts)
        pos = self.fixed["pos"].to_numpy()[self.record]
        padded = pc.and_(pc.greater(pc.binary_length(ref), 1), pc.match_substring_regex(alt, "^[A-Z]{2,}$"))
        if pc.any(padded).as_py():
            shifts, refs, alts = zip(
                *map(_trim_alleles, *(x.filter(padded).to_pylist() for x in (ref, alt)), strict=True), strict=True
            )
            pos[np.asarray(padded, bool)] += shifts
            ref, alt = (pc.replace_with_mask(x, padded, pa.array(new)) for x, new in ((ref, refs), (alt, alts)))
        return pa.table({"chrom": self.fixed["chrom"].take(self.record), "pos": pos, "ref": ref, "alt": alt})

    @cached_property
    def _all_info(self) -> bytes:
        return bytes(self.fixed["info"].buffers()[2] or b"")

    def get_info(self, key: str) -> pa.Array:
        """An INFO value for each record: '' for a flag, NULL if absent."""
        if key.encode() not in self._all_info:
            return pa.nulls(self.size, TEXT)
        return pc.struct_field(pc.extract_regex(self.fixed["info"], rf"(?:^|;){key}(?:=(?P<v>[^;]*)|;|$)"), "v")

    def compute_symbolic_ends(self) -> Floats:
        """The last position of each allele such as <DEL>, from END or SVLEN. NaN for other alleles."""
        alts = self.untrimmed_alts
        if not pc.any(pc.starts_with(alts, "<")).as_py():
            return np.full(len(alts), np.nan)
        end, length = (
            NumberLists.from_text(self.get_info(key).take(self.record), key, records=self.record)
            for key in ("END", "SVLEN")
        )
        is_insertion, is_interval = (
            np.asarray(pc.match_substring_regex(alts, pattern)) for pattern in ("^<INS", "^<(DEL|DUP|INV|CN|INS|LOH)")
        )
        computed = (
            self.fixed["pos"].to_numpy()[self.record] + np.abs(length.get_element(self.number - 1)) * ~is_insertion
        )
        # END is that of the longest allele.
        is_computed = np.isnan(end.get_element(0)) | ((self.n_alts[self.record] > 1) & np.isfinite(computed))
        return np.where(is_interval, np.where(is_computed, computed, end.get_element(0)), np.nan)

    @cached_property
    def text(self) -> tuple[NDArray[np.uint8], NDArray[np.int32]]:
        """The bytes of the cells, one sample after another, and where each cell starts."""
        # A dot that was trimmed to NULL may have left its bytes behind.
        joined = pa.concat_arrays([make_contiguous(column) for column in self._columns]).fill_null("")
        _, offsets, text = joined.buffers()
        return np.frombuffer(text or b"", np.uint8).copy(), np.frombuffer(offsets, np.int32, len(joined) + 1).copy()

    @cached_property
    def _formats(self) -> tuple[list[list[str]], NDArray[np.int32]]:
        coded = self.fixed["format"].fill_null("").dictionary_encode()
        return [format_text.split(":") for format_text in coded.dictionary.to_pylist()], coded.indices.to_numpy()

    def find_format_indices(self, key: str) -> Ints | None:
        """The index of `key` in each record's FORMAT, or -1; None if no record has it."""
        if not self.n_samples or not any(key in keys for keys in self._formats[0]):
            return None
        formats, format_index = self._formats
        return np.array([keys.index(key) if key in keys else -1 for keys in formats]).take(format_index)

    def select_all_cells(self) -> VcfCells:
        alleles, samples = np.arange(len(self.record)), np.arange(self.n_samples)
        return VcfCells(self, np.repeat(alleles, len(samples)), np.tile(samples, len(alleles)))

    @cached_property
    def _genotypes(self) -> Floats:
        """As `dosage`, with -1 for an allele in a GT that is partly missing."""
        dosages = np.full((len(self.record), self.n_samples), np.nan)
        if (field_indices := self.find_format_indices("GT")) is None:
            return dosages
        error_code, allele, sample = vcf_kernels.read_genotypes(
            *self.text, field_indices, self.record, self.number, self.n_alts, dosages
        )
        if not error_code:
            return dosages
        row = int(self.record[allele])
        if error_code == vcf_kernels.UNLISTED_ALLELE:
            raise CellError(row, "GT names an allele that ALT does not list")
        genotype = self._columns[sample][row].as_py().split(":")[field_indices[row]]
        raise CellError(row, f"GT: {genotype[:60]!r} is not a genotype")

    @cached_property
    def dosage(self) -> Floats:
        """Alleles by samples: twice the allele's fraction of GT. NaN where any of GT is missing."""
        return np.where(self._genotypes < 0, np.nan, self._genotypes)

    def find_carriers(self) -> tuple[Bools, Bools]:
        """Alleles by samples: whether GT contains the allele, and whether the record has a GT field."""
        carries = np.abs(self._genotypes) > 0
        field_indices = self.find_format_indices("GT")
        has_key = np.zeros(self.size, bool) if field_indices is None else field_indices >= 0
        return carries, np.broadcast_to(has_key[self.record, None], carries.shape)


@dataclass(frozen=True)
class VcfCells:
    """Some of a batch's cells, each with the allele that it is read for."""

    records: VcfRecords
    allele: Ints
    sample: Ints

    @cached_property
    def record(self) -> Ints:
        return self.records.record.take(self.allele)

    @cached_property
    def number(self) -> Ints:
        return self.records.number.take(self.allele)

    def read_numbers(self, key: str, kind: pa.DataType = INTEGER) -> NumberLists | None:
        """A FORMAT value of each cell, or None if no record has the key. Trailing fields may be omitted."""
        if (field_indices := self.records.find_format_indices(key)) is None:
            return None
        text, offsets = self.records.text
        spans = np.empty((len(self.record), 2), np.int32)
        cell = self.sample * self.records.size + self.record
        vcf_kernels.find_values(text, offsets, cell, field_indices.take(self.record), spans)
        starts = np.zeros(len(spans) + 1, np.int64)
        values = np.empty((int((spans[:, 1] - spans[:, 0]).sum()) + len(spans)) // 2 + 1)
        if vcf_kernels.read_counts(text, spans, starts, values):
            values[starts[-1]] = np.nan
            return NumberLists(starts, values[: starts[-1] + 1])
        return NumberLists.from_text(cells.extract_spans(text, spans).cast(TEXT), key, kind, self.record)

    def read_first_numbers(self, *keys: str) -> Floats | None:
        """The first number of each of `keys`, as keys by cells, or None unless the batch has all of them."""
        if any(self.records.find_format_indices(key) is None for key in keys):
            return None
        return np.array([numbers.get_element(0) for key in keys if (numbers := self.read_numbers(key))])

    def count_reads(self) -> tuple[Floats, Floats, Floats]:
        """Reads of the reference, of the allele, and of all alleles, from whichever keys the caller wrote."""
        sources = self._read_counts()
        ref, alt, depth = next(sources, None) or np.full((3, len(self.allele)), np.nan)
        while (unknown := np.isnan(alt)).any() and (other := next(sources, None)):
            ref, alt, depth = np.where(unknown, other, (ref, alt, depth))
        if unknown.any() and self.records.find_format_indices("RD") is None and (depths := self.read_numbers("AD")):
            is_invalid = np.isfinite(depths.get_element(0)) & (depths.lengths != self.records.n_alts[self.record] + 1)
            if (row := cells.find_first(is_invalid & unknown)) is not None:
                raise CellError(int(self.record[row]), "AD does not have one count for REF and one for each ALT")
        return ref, alt, depth

    def _read_counts(self) -> Iterator[tuple[Floats, Floats, Floats]]:
        n_alts = self.records.n_alts.take(self.record)
        # VarScan and freebayes report reference reads in a separate field.
        for ref_key, alt_key in (("RD", "AD"), ("RO", "AO")):
            if (refs := self.read_numbers(ref_key)) and (alts := self.read_numbers(alt_key)):
                ref = refs.get_element(0)
                yield (
                    ref,
                    np.where(alts.lengths == n_alts, alts.get_element(self.number - 1), np.nan),
                    ref + alts.sum_rows(),
                )
        if depths := self.read_numbers("AD"):
            ref, alt = (
                np.where(depths.lengths == n_alts + 1, depths.get_element(index), np.nan) for index in (0, self.number)
            )
            depth = depths.sum_rows()
            if (lacks_ref := np.isnan(ref) & np.isfinite(alt)).any():
                total = self.read_first_numbers("DP")
                depth = np.where(lacks_ref, np.nan if total is None else total[0], depth)
            yield ref, alt, depth
        # VCF 4.5 counts only the ALT alleles that LAA lists for the sample.
        if (depths := self.read_numbers("LAD")) and (local_alleles := self.read_numbers("LAA")):
            ref, index = depths.get_element(0), local_alleles.find_value(self.number)
            yield ref, np.where(index < 0, 0 * ref, depths.get_element(index + 1)), depths.sum_rows()
        # Strelka counts each base, or each side of an indel, in two tiers. CaVEMan counts each base on each strand.
        for patterns in (["{}U"], ["F{}Z", "R{}Z"]):
            keys = [pattern.format(base) for pattern in patterns for base in "ACGT"]
            if (by_key := self.read_first_numbers(*keys)) is not None:
                yield self._select_base_counts(by_key.reshape(len(patterns), 4, len(n_alts)).sum(axis=0))
        # Then Delly's junction reads, and the read pairs of Delly and Sniffles.
        for pair in (("TAR", "TIR"), ("RR", "RV"), ("DR", "DV")):
            if (by_key := self.read_first_numbers(*pair)) is not None:
                ref, alt = np.where(("RR" in pair) & (by_key.sum(axis=0) == 0), np.nan, by_key)
                yield ref, alt, ref + alt
        # Platypus gives the depth and the allele's reads.
        if (totals := self.read_numbers("NR")) and (alts := self.read_numbers("NV")):
            depth = totals.get_element(self.number - 1)
            yield np.fmax(depth - alts.sum_rows(), 0 * depth), alts.get_element(self.number - 1), depth
        # Manta's split reads, or else its spanning pairs. A fragment may be both, so they are not added.
        for key in ("SR", "PR"):
            if self.records.find_format_indices("PR") is not None and (depths := self.read_numbers(key)):
                alt = np.where((depths.lengths == 2) & (n_alts == 1), depths.get_element(1), np.nan)
                alt = np.where((key == "SR") & (alt == 0), np.nan, alt)
                yield depths.get_element(0) + 0 * alt, alt, depths.sum_rows()
        if (strands := self.count_strand_reads()) is not None:
            yield strands[:2].sum(axis=0), strands[2:].sum(axis=0), strands.sum(axis=0)
        # SomaticSniper's counts of each base separate the alleles that its DP4 pools.
        if depths := self.read_numbers("BCOUNT"):
            yield self._select_base_counts(np.array([depths.get_element(index) for index in range(4)]))

    def _select_base_counts(self, counts: Floats) -> tuple[Floats, Floats, Floats]:
        """The reads of REF, of the allele and of all bases, from the rows A, C, G and T of `counts`."""
        alleles, columns = self.records.alleles.take(self.allele), np.arange(len(self.allele))
        bases = (pc.index_in(alleles[side], pa.array(list("ACGT"))).fill_null(4) for side in ("ref", "alt"))
        ref, alt = (np.vstack([counts, np.full(len(columns), np.nan)])[base.to_numpy(), columns] for base in bases)
        return ref, alt, counts.sum(axis=0)

    def count_strand_reads(self) -> Floats | None:
        """Four rows: the reference's forward and reverse reads, then the allele's."""
        if (forward := self.read_numbers("ADF")) and (reverse := self.read_numbers("ADR")):
            if (ref_forward := self.read_numbers("RDF")) and (ref_reverse := self.read_numbers("RDR")):
                return np.array([numbers.get_element(0) for numbers in (ref_forward, ref_reverse, forward, reverse)])
            return np.array(
                [numbers.get_element(index) for index in (0, self.number) for numbers in (forward, reverse)]
            )
        records, strand_counts = self.records, self.read_numbers("DP4") or self.read_numbers("SB", NUMBER)
        if not strand_counts and records.n_samples <= 1:
            strand_counts = NumberLists.from_text(records.get_info("DP4").take(self.record), "DP4", records=self.record)
        if not strand_counts:
            return None
        # These fields pool all ALT alleles.
        usable = (strand_counts.lengths == 4) & (np.bincount(records.record, minlength=records.size)[self.record] == 1)
        return np.where(usable, [strand_counts.get_element(index) for index in range(4)], np.nan)


def _count_common_prefix(one: str, other: str) -> int:
    return sum(takewhile(bool, map(str.__eq__, one, other, strict=False)))


def _trim_alleles(ref: str, alt: str) -> tuple[int, str, str]:
    end = _count_common_prefix(ref[:0:-1], alt[:0:-1])
    ref, alt = ref[: len(ref) - end], alt[: len(alt) - end]
    start = _count_common_prefix(ref[:-1], alt[:-1])
    return start, ref[start:], alt[start:]
