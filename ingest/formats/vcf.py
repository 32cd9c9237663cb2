"""Files of VCF 4.x and BCF: their header, and their records a batch at a time."""

import io
import re
import unicodedata
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
lazy import pysam

from epiduck.common.arrays import Ints
from epiduck.common.messages import EpiduckError
from epiduck.genomics.builds import detect_build, detect_build_from_contigs
from epiduck.ingest.formats.vcf_records import FIXED, VcfRecords
from epiduck.ingest.inputs import Input, make_read_error
from epiduck.ingest.protocol import IngestRequest
from epiduck.ingest.tabular.cells import INTEGER, TEXT, CellError
from epiduck.ingest.tabular.delimited import TextTable
from epiduck.ingest.tabular.header import MAX_LINE_BYTES, is_blank, make_line_length_error
from epiduck.ingest.tabular.rules import RowRule

_BGZF_END = bytes.fromhex("1f8b08040000000000ff0600424302001b0003000000000000000000")
_HEADER = re.compile(rb"(?im)^\W{0,4}(##fileformat=VCF|#CHROM\W+POS\W+ID\W+REF\W+ALT)|\ABCF\x02")


def _match_malformed_alleles(batch: pa.Table) -> pa.ChunkedArray:
    alt = r"([A-Za-z]+|\*|[^,]*[<.\[\]][^,]*)"
    alleles = pc.binary_join_element_wise(batch["ref"], batch["alt"].fill_null("."), " ")
    return pc.invert(pc.match_substring_regex(alleles, rf"^[A-Za-z]+ {alt}(,{alt})*$"))


def _require_column(name: str) -> RowRule:
    return RowRule(f"{name} is missing", lambda batch: batch[name].is_null(), rejects=True)


_SITE_RULES = [*map(_require_column, ("chrom", "pos", "ref"))]
_CALL_RULES = [*_SITE_RULES, RowRule("ref or alt is not an allele", _match_malformed_alleles, rejects=True)]


def is_vcf(input_file: Input) -> bool:
    return bool(_HEADER.search(input_file.head.removeprefix(b"\xef\xbb\xbf")))


class VcfFile:
    def __init__(self, input_file: Input, request: IngestRequest) -> None:
        self.name, self.options, self._original_input = input_file.name, request.options, input_file
        assert input_file.path
        _check_bgzf_eof(input_file.name, input_file.path)
        self.input_file = (
            _convert_bcf_to_text(input_file, request.change.allocate_file())
            if input_file.head.startswith(b"BCF")
            else input_file
        )
        self.meta, self.first_line, self._counts = "", "", list[NDArray[np.int32]]()
        try:
            with io.TextIOWrapper(io.BufferedReader(self.input_file.open()), "utf-8-sig", "replace") as file:
                self._read_header(iter(lambda: file.readline(MAX_LINE_BYTES), ""))
        except OSError as error:
            raise make_read_error(self.name, error) from None
        self._table: TextTable | None = None
        self.samples = [unicodedata.normalize("NFC", name) for name in self._header[len(FIXED) :]]
        if len(set(self.samples)) < len(self.samples) or "" in self.samples:
            raise EpiduckError(f"{self.name} has a duplicate or empty sample name. Correct its #CHROM line.")

    def _read_header(self, lines: Iterator[str]) -> None:
        meta, self._header = [], list[str]()
        for line in lines:
            if len(line) >= MAX_LINE_BYTES:
                raise make_line_length_error(self.name, "a line")
            if line.upper().startswith("#CHROM") and not self._header:
                self._header = [name.strip() for name in line.rstrip().split("\t" if "\t" in line else None)]
            elif not self._header:
                meta.append(line)
            elif not is_blank(line):
                self.first_line = line
                break
        self.meta = unicodedata.normalize("NFC", "".join(meta))
        if [name.lower().lstrip("#") for name in self._header[:8]] != [*FIXED[:8]]:
            raise EpiduckError(
                f"{self.name} has no header line #CHROM POS ID REF ALT QUAL FILTER INFO, with tabs between the names."
            )

    def get_meta_values(self, key: str) -> list[str]:
        """The values of the header's lines `##key=…`."""
        return [value.strip() for value in re.findall(rf"(?mi)^##{key}=(.*)$", self.meta)]

    def has_definition(self, kind: str, name: str) -> bool:
        return any(re.match(rf"<ID={name}[,>]", line) for line in self.get_meta_values(kind))

    @property
    def flags_somatic(self) -> bool:
        """Whether the caller marks its somatic calls, so that the absence of a mark has a meaning."""
        return any(self.has_definition(*key) for key in (("INFO", "SOMATIC"), ("INFO", "SS"), ("FORMAT", "SS")))

    @property
    def contig_lengths(self) -> dict[str, int]:
        matches = (re.search(r"ID=([^,>]+).*?\blength=(\d+)", line) for line in self.get_meta_values("contig"))
        return {match[1]: int(match[2]) for match in matches if match}

    @property
    def build(self) -> str | None:
        assembly_text = " ".join(
            self.get_meta_values("(?:reference|assembly)") + re.findall(r"\bassembly=([^,>\s]+)", self.meta)
        )
        return detect_build_from_contigs(self.contig_lengths.items()) or detect_build(assembly_text)

    def has_rs_numbers(self) -> bool:
        """Whether any of the first records has a dbSNP rs id."""
        try:
            with self.input_file.open() as stream:
                return bool(re.search(rb"\trs(?<=\d\trs)\d", stream.read(len(self.meta) + 2**22)))
        except OSError as error:
            raise make_read_error(self.name, error) from None

    def read_first_records(self) -> VcfRecords | None:
        return next(self.map_batches(lambda records: (records, np.arange(records.size))), None)

    def map_batches[R](
        self, function: Callable[[VcfRecords], tuple[R, Ints]], with_samples: bool = True
    ) -> Iterator[R]:
        """Yield each batch's result. `function` returns (result, the ascending record index of each result row)."""
        self._counts = []
        if not self.first_line:
            return
        table = self._table = TextTable(self.input_file, self.options, lambda names: names[0].upper() == "#CHROM")
        width = len(self._header) if with_samples else 8
        names = [*FIXED, *map(str, range(len(self.samples)))][:width]
        selection = {name: (index, INTEGER if name == "pos" else TEXT) for index, name in enumerate(names)}

        def try_batch(batch: pa.Table) -> tuple[R, NDArray[np.int32], int] | CellError:
            try:
                result, record_indices = function(records := VcfRecords(batch))
            except CellError as error:
                return error
            counts = np.bincount(record_indices, minlength=len(batch)).astype(np.int32)
            lacks_alt = np.bincount(records.record, minlength=len(batch)) == 0
            return result, counts, int(np.sum(lacks_alt & (counts == 0)))

        for outcome in table.map_batches(try_batch, selection, _CALL_RULES if with_samples else _SITE_RULES):
            if isinstance(outcome, CellError):
                record, reason = outcome.args
                raise EpiduckError(
                    f"{self.name}, {table.describe_row(sum(map(len, self._counts)) + record)}: {reason}."
                )
            result, counts, altless_count = outcome
            self._counts.append(counts)
            self.input_file.ledger.skip_rows("no ALT allele", altless_count)
            self.input_file.ledger.skip_rows("not called in a sample", int(np.sum(counts == 0)) - altless_count)
            yield result
        self._original_input.ledger = self.input_file.ledger

    def describe_row(self, row: int) -> str:
        assert self._table
        return self._table.describe_row(int(np.cumsum(np.concatenate(self._counts)).searchsorted(row, "right")))


def _check_bgzf_eof(name: str, path: Path) -> None:
    """A BGZF file truncated at a block boundary is still valid gzip, but lacks the empty end-of-file block."""
    with path.open("rb") as file:
        start = file.read(14)
        if start[:4] == _BGZF_END[:4] and start[12:] == b"BC":
            file.seek(-min(len(_BGZF_END), path.stat().st_size), io.SEEK_END)
            if file.read() != _BGZF_END:
                raise EpiduckError(f"{name} is truncated: the BGZF end-of-file block is missing.")


def _convert_bcf_to_text(input_file: Input, path: Path) -> Input:
    try:
        with pysam.VariantFile(str(input_file.path)) as binary, path.open("w", encoding="utf-8") as text:
            text.write(str(binary.header))
            text.writelines(map(str, binary))
    except (OSError, ValueError) as error:
        raise make_read_error(input_file.name, error) from None
    return Input(input_file.name, path, sample=input_file.sample, has_explicit_sample=input_file.has_explicit_sample)
