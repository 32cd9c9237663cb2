"""Conversion of a pileup's base counts to ref and alt counts per site."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
lazy import pysam

from epiduck.common.arrays import Ints
from epiduck.common.messages import EpiduckError, notify
from epiduck.common.parallel import check_cancelled
from epiduck.genomics.builds import detect_build, normalise_build
from epiduck.genomics.chromosomes import normalise_chromosome, normalise_chromosomes
from epiduck.ingest.formats.common_alleles import BASES, COUNTS, UNKNOWN, find_commonest_base
from epiduck.ingest.formats.vcf import VcfFile, is_vcf
from epiduck.ingest.formats.vcf_records import VcfRecords
from epiduck.ingest.inputs import Input, gather_inputs, make_read_error
from epiduck.ingest.protocol import IngestRequest
from epiduck.ingest.tabular.cells import INTEGER, TEXT, extract_spans, fold_name
from epiduck.ingest.tabular.containers import open_table
from epiduck.ingest.tabular.delimited import check_expansion
from epiduck.ingest.tabular.header import MAX_LINE_BYTES, make_line_length_error
from epiduck.store.write.accounting import RowLedger
from epiduck.store.write.sources import LongSource
lazy from epiduck.ingest.formats import pileup_kernels

CHUNK_BYTES, MAX_COLUMNS_PER_SAMPLE = 2**23, 12
_BASE_NUMBERS = np.array([BASES.find(chr(byte).upper()) % len(BASES) for byte in range(128)] + [UNKNOWN] * 128)
_SNP_COLUMNS = {
    "chrom": "chrom chr chromosome contig",
    "pos": "pos position",
    "ref": "ref ref_allele reference",
    "alt": "alt alt_allele alternative",
}


# On the wrong build, the commonest base is neither allele at about half the sites.
_MIN_CHECKED_SITES, _MAX_DISCORDANT_FRACTION = 20, 0.25


@dataclass(frozen=True)
class SnpList:
    # chrom, pos, ref and alt, with bases encoded as indices into ACGT.
    sites: pa.Table
    build: str | None
    contig_lengths: dict[str, int]


def read_snps(path: Path, request: IngestRequest) -> SnpList:
    """The single-base substitutions of a VCF or a table."""
    [input_file] = gather_inputs(path)
    build, contig_lengths = None, {}

    def get_alleles(records: VcfRecords) -> tuple[pa.Table, Ints]:
        return records.alleles, records.record

    if is_vcf(input_file):
        vcf = VcfFile(input_file, request)
        batches = list(vcf.map_batches(get_alleles, with_samples=False))
        build, contig_lengths = vcf.build, vcf.contig_lengths
    else:
        table = open_table(input_file, request.options, lambda cells: "ref" in map(fold_name, cells))
        column_indices = {
            name: column_index
            for name, aliases in _SNP_COLUMNS.items()
            if (column_index := table.find_column(aliases)) is not None
        }
        if len(column_indices) < len(_SNP_COLUMNS):
            raise EpiduckError(f"{path}: --snps takes a VCF, or a table with the columns chrom, pos, ref and alt.")
        if (build_index := table.find_column("build")) is not None and table.first_rows:
            build = normalise_build(table.first_rows[0][build_index])
        batches = [
            table.read_all(
                {
                    name: (column_index, INTEGER if name == "pos" else TEXT)
                    for name, column_index in column_indices.items()
                }
            )
        ]
    if not batches:
        raise EpiduckError(f"{path} lists no SNP.")
    listed = pa.concat_tables(batches)
    bases = {side: pc.index_in(pc.utf8_upper(listed[side]), pa.array(list("ACGT"))) for side in ("ref", "alt")}
    snps = pa.table(
        {"chrom": normalise_chromosomes(listed["chrom"].fill_null("")), "pos": listed["pos"], **bases}
    ).drop_null()
    if len(snps) < len(listed):
        notify(f"{path}: {len(listed) - len(snps):,} of {len(listed):,} sites are not SNPs and were skipped.")
    if not len(snps):
        raise EpiduckError(f"{path} lists no SNP.")
    sites = snps.group_by(snps.column_names, use_threads=False).aggregate([])
    return SnpList(sites, build or detect_build(path.name), contig_lengths)


class Pileup:
    """Each sample's counts at `snps`. If that is None, at every position, with the commonest other base as alt."""

    def __init__(self, input_file: Input, request: IngestRequest, snps: SnpList | None) -> None:
        self.input_file, self.options, self.snps = input_file, request.options, snps
        self._lines: list[Ints] = []

    def detect_shape(self) -> tuple[int, int]:
        """(sample count, columns per sample). samtools options can add columns to the usual three."""
        chunk = next(self._iter_chunks(), b"\n")[:MAX_LINE_BYTES]
        first = re.search(rb"[^\s].*", chunk)
        columns = first[0].count(b"\t") - 2 if first else 0
        strides = [stride for stride in range(3, MAX_COLUMNS_PER_SAMPLE + 1) if columns > 0 and not columns % stride]
        errors = []
        for stride in strides:
            try:
                self._count_chunk(
                    chunk[: chunk.rfind(b"\n", 0, len(first[0]) + 2**16) + 1] if first else chunk,
                    columns // stride,
                    stride,
                    0,
                )
                return columns // stride, stride
            except EpiduckError as error:
                errors.append(error)
        raise (
            errors[0]
            if errors
            else EpiduckError(f"{self.input_file.name}, line 1: a pileup has three columns for each sample.")
        )

    def make_source(self, samples: Sequence[str], stride: int) -> LongSource:
        def describe_row(row: int) -> str:
            return f"line {np.concatenate(self._lines)[row // len(samples)] + 1}"

        batches = self.read_batches(samples, stride)
        attributes = {"sites": "all", "build": self.snps.build if self.snps else None}
        return LongSource(name=self.input_file.name, batches=batches, describe_row=describe_row, attributes=attributes)

    def read_batches(self, samples: Sequence[str], stride: int) -> Iterator[pa.Table]:
        preceding_lines, self._lines, self.input_file.ledger = 0, [], RowLedger()
        for chunk in self._iter_chunks():
            check_cancelled()
            sites, counts = self._count_chunk(chunk, len(samples), stride, preceding_lines)
            preceding_lines += chunk.count(b"\n")
            if len(sites):
                yield self._build_rows(chunk, sites, counts, samples)

    def _iter_chunks(self) -> Iterator[bytes]:
        try:
            raw_file, byte_count = pa.OSFile(str(self.input_file.path)), 0
            with self.input_file.open(raw_file) as stream:
                rest = stream.read(3).removeprefix(b"\xef\xbb\xbf")
                while block := stream.read(CHUNK_BYTES):
                    byte_count += len(block)
                    check_expansion(self.input_file.name, block, byte_count / raw_file.tell())
                    if b"\r" in block:
                        block = block.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
                    complete_lines, _, rest = (rest + block).rpartition(b"\n")
                    if len(rest) >= MAX_LINE_BYTES:
                        raise make_line_length_error(self.input_file.name, "a line")
                    if complete_lines:
                        yield _strip_line_ends(complete_lines + b"\n")
                if rest:
                    yield _strip_line_ends(rest + b"\n")
        except OSError as error:
            raise make_read_error(self.input_file.name, error) from None

    def _count_chunk(
        self, chunk: bytes, sample_count: int, stride: int, preceding_lines: int
    ) -> tuple[Ints, np.ndarray]:
        # No line is shorter than its tabs, which bounds the allocation for a corrupt file.
        max_rows = min(chunk.count(b"\n"), len(chunk) // (2 + stride * sample_count) + 1)
        sites, counts = (
            np.empty((max_rows, 5), np.int64),
            np.zeros((max_rows, sample_count, pileup_kernels.OTHER + 1), np.int32),
        )
        rows, error_code, line = pileup_kernels.count_bases(np.frombuffer(chunk, np.uint8), stride, sites, counts)
        if error_code:
            raise EpiduckError(
                f"{self.input_file.name}, line {preceding_lines + line + 1}: "
                f"{pileup_kernels.ERROR_MESSAGES[error_code]}. "
                "The file may be corrupt or truncated."
            )
        sites[:, 0] += preceding_lines
        return sites[:rows], counts[:rows]

    def _build_rows(self, chunk: bytes, sites: Ints, counts: np.ndarray, samples: Sequence[str]) -> pa.Table:
        lines, _, _, pos, letters = sites.T
        coded = extract_spans(np.frombuffer(chunk, np.uint8), sites[:, 1:3]).dictionary_encode()
        contigs = [name.decode(errors="replace") for name in coded.dictionary.to_pylist()]
        chrom, ref = normalise_chromosomes(pa.array(contigs).take(coded.indices)), _BASE_NUMBERS[letters]
        rows = np.arange(len(pos))
        # A dot is a read of the pileup's own reference base. At an N it falls in a slot that is never read.
        counts[rows, :, ref] += counts[:, :, UNKNOWN]
        counts[:, :, UNKNOWN] = 0
        if self.snps is not None:
            joined = pa.table({"chrom": chrom, "pos": pos, "row": rows}).join(
                self.snps.sites, ["chrom", "pos"], join_type="inner"
            )
            rows, listed, alt = (joined.sort_by("row")[name].to_numpy() for name in ("row", "ref", "alt"))
            for index in np.flatnonzero((ref[rows] != listed) & (ref[rows] != alt) & (ref[rows] != UNKNOWN))[:1]:
                row = rows[index]
                raise EpiduckError(
                    f"{self.input_file.name}, {chrom[row]}:{pos[row]}: the reference base {BASES[ref[row]]} is "
                    "neither allele of that SNP in --snps. Check that both use the same build and strand."
                )
            self._check_read_bases(counts[rows, :, :UNKNOWN].sum(axis=1), listed, alt)
            unlisted_count = len(pos) - len(np.unique(rows))
            self.input_file.ledger.skip_rows("not a site of --snps", unlisted_count * len(samples))
            ref = listed
        else:
            totals = counts[:, :, :UNKNOWN].sum(axis=1)
            ref = self._resolve_reference(ref, contigs, coded.indices.to_numpy(), pos, totals)
            alt = find_commonest_base(totals, excluded=ref)
        self._lines.append(lines[rows])
        site_index, base_letters = np.repeat(np.arange(len(rows)), len(samples)), pa.array(list(BASES))
        return pa.table(
            {
                "sample_id": pa.array(samples).take(np.tile(np.arange(len(samples)), len(rows))),
                "chrom": chrom.take(rows[site_index]),
                "pos": pos[rows[site_index]],
                "ref": base_letters.take(ref[site_index]),
                "alt": base_letters.take(alt[site_index]),
                "ref_count": counts[rows, :, ref].ravel().astype(np.int64),
                "alt_count": counts[rows, :, alt].ravel().astype(np.int64),
                **{name: counts[rows, :, index].ravel().astype(np.int64) for index, name in enumerate(COUNTS)},
            }
        )

    def _check_read_bases(self, totals: Ints, ref: Ints, alt: Ints) -> None:
        """Refuse SNPs whose alleles the reads contradict, which needs no reference genome or declared build."""
        commonest = find_commonest_base(totals)
        is_covered = commonest != UNKNOWN
        discordant_count = np.count_nonzero(is_covered & (commonest != ref) & (commonest != alt))
        if is_covered.sum() >= _MIN_CHECKED_SITES and discordant_count > _MAX_DISCORDANT_FRACTION * is_covered.sum():
            raise EpiduckError(
                f"{self.input_file.name}: at {discordant_count:,} of {is_covered.sum():,} sites, most reads show "
                "neither allele of the SNP in --snps. Check that both use the same build and strand."
            )

    def _resolve_reference(self, ref: Ints, contigs: list[str], contig: Ints, pos: Ints, totals: Ints) -> Ints:
        if self.options.ref_allele == "commonest":
            return find_commonest_base(totals)
        if (ref != UNKNOWN).any() or (self._lines and not self.options.reference):
            return ref
        if not self.options.reference:
            raise EpiduckError(
                f"{self.input_file.name}: every reference base is N, as when samtools mpileup is run without -f. "
                "Pass the "
                "alleles with --snps FILE, the genome with --reference FASTA, or use --ref-allele commonest."
            )
        with pysam.FastaFile(str(self.options.reference)) as genome:
            normalised = {normalise_chromosome(name): name for name in genome.references}
            for code, name in enumerate(contigs):
                rows = np.flatnonzero(contig == code)
                first, last = int(pos[rows].min()), int(pos[rows].max())
                bases = (
                    genome.fetch(normalised[normalise_chromosome(name)], first - 1, last)
                    if normalise_chromosome(name) in normalised
                    else ""
                )
                if len(bases) <= last - first:
                    raise EpiduckError(
                        f"{self.options.reference} has no position {name}:{last}. "
                        "Check that --reference matches the pileup."
                    )
                ref[rows] = _BASE_NUMBERS[np.frombuffer(bases.encode(), np.uint8)[pos[rows] - first]]
        return ref


def _strip_line_ends(lines: bytes) -> bytes:
    """Lines without padding at their ends. Old samtools leaves the two columns after a depth of 0 empty."""
    text = np.frombuffer(lines, np.uint8)
    if not np.isin(text[np.flatnonzero(text == ord("\n")) - 1], list(b" \t")).any():
        return lines
    return b"\n".join(line.rstrip(b" \t") for line in lines.replace(b"\t0\t\t\n", b"\t0\t*\t*\n").split(b"\n"))
