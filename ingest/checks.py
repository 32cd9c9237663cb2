"""Validation of every reader's rows, and normalisation of chromosome and build names."""

import re
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from epiduck.common.arrays import make_contiguous, to_floats
from epiduck.common.messages import EpiduckError
from epiduck.genomics.assays import ASSAYS
from epiduck.genomics.builds import detect_build, normalise_build
from epiduck.genomics.chromosomes import normalise_chromosomes
from epiduck.ingest.options import Options
from epiduck.ingest.tabular.cells import find_first
from epiduck.ingest.tabular.rules import FEATURE_COLUMNS, RowRule, filter_source
from epiduck.store.format.parts import Values
from epiduck.store.format.schemas import DEFAULT_TABLES, ROW_KINDS
from epiduck.store.write.sources import LongSource, Source, WideSource

_MAX_FLOAT32 = float(np.finfo(np.float32).max)
_FRACTION, _COUNT, _FINITE = (
    (0, 1, "between 0 and 1"),
    (0, 2**31 - 1, "a count"),
    (-_MAX_FLOAT32, _MAX_FLOAT32, "finite"),
)
RANGES: dict[str, tuple[float, float, str]] = {
    "beta": (0, 1, "between 0 and 1. If the file contains M-values or percentages, pass --scale m or --scale percent"),
    **dict.fromkeys(("vaf", "detection_p"), _FRACTION),
    **dict.fromkeys(("ref_count", "alt_count", "a_count", "c_count", "g_count", "t_count"), _COUNT),
    **dict.fromkeys(("depth", "n_markers"), _COUNT),
    **dict.fromkeys(("pos", "start_pos", "end_pos"), (0, 2**32 - 1, "a position")),
    **dict.fromkeys(("m_value", "value", "log2_ratio", "seg_mean", "methylated", "unmethylated"), _FINITE),
    **dict.fromkeys(("total_cn", "major_cn", "minor_cn"), (0, _MAX_FLOAT32, "a copy number")),
    "caller_state": (-2, 2, "a state from -2 to 2"),
    "age": (0, _MAX_FLOAT32, "an age"),
    "dosage": (0, 2, "between 0 and 2"),
}
_INTERVAL = ("chrom", "start_pos", "end_pos")
_REQUIRED = {
    **{name: (*assay.keys, "sample_id") for name, assay in ASSAYS.items()},
    **{name: tuple({*kind.key} - {*kind.nullable_keys}) for name, kind in ROW_KINDS.items()},
    "genes": _INTERVAL,
    "regions": _INTERVAL,
}
# Bases, IUPAC codes, a MAF's -, and VCF's *, symbolic alleles and breakends.
_ALLELE = r"^([ACGTUNRYKMSWBDHVI*-]|[ACGTN][ACGTNRYKMSW]+|[ACGTN]*<.+>.*|.*[\[\]].*|\.[ACGTN]+|[ACGTN]+\.)$"
# β this far outside 0 to 1 is an artefact of normalisation, and is clipped.
BETA_TOLERANCE = 0.01
ROUNDED_ID = r"^\d([.,]\d+)?[Ee]\+\d\d"
ROUNDED_ID_MESSAGE = (
    "looks like a number that a spreadsheet has rounded. Format the column as text, and enter the ids again"
)
_SUMMARY = r"(?i)^((grand )?total|sum|average)$"
_INVALID_ID_MESSAGES = {ROUNDED_ID: ROUNDED_ID_MESSAGE, _SUMMARY: "is a summary row or column, not data. Remove it"}


def check_source(kind: str, source: Source, options: Options) -> Source:
    """Wrap `source` so that its rows are validated as they are read."""
    if kind == "table":
        return source
    source = filter_source(source, _build_rejection_rules(kind))
    check = _SourceChecker(kind, source, options)
    if isinstance(source, WideSource):
        source.blocks = check.check_blocks(source.blocks)
    elif isinstance(source, LongSource):
        source.batches = check.check_batches(source.batches)
    return source


def _build_rejection_rules(kind: str) -> list[RowRule]:
    """The rules for rows that cannot be placed. A row without a sample or person id is an error instead."""
    names = [name for name in FEATURE_COLUMNS if name in _REQUIRED[kind]]
    rules = [RowRule(f"{name} is missing", partial(_match_missing, name), rejects=True) for name in names]
    if "start_pos" in names:
        # BED allows empty intervals, for which end_pos = start_pos - 1.
        match_reversed = partial(_match_reversed_interval, int(kind == "regions"))
        rules.append(RowRule("the end is before the start", match_reversed, rejects=True))
    if "ref" in names:
        pattern = _ALLELE + "|^[012]$" * (kind == "genotypes")
        rules += [
            RowRule(f"{name} is not an allele", partial(_match_malformed_allele, name, pattern), rejects=True)
            for name in ("ref", "alt")
        ]
    return rules


def _match_missing(name: str, batch: pa.Table) -> pa.ChunkedArray | None:
    return batch[name].is_null() if name in batch.column_names and batch[name].null_count else None


def _match_reversed_interval(tolerance: int, batch: pa.Table) -> pa.ChunkedArray:
    return pc.greater(batch["start_pos"], pc.add(batch["end_pos"], tolerance))


def _match_malformed_allele(name: str, pattern: str, batch: pa.Table) -> pa.ChunkedArray | None:
    """TRUE and FALSE do not match, since they show that the whole column was converted, which is an error."""
    if _get_single_bases(batch[name]) is not None:
        return None
    alleles = pc.unique(batch[name]).cast(pa.string())
    malformed = alleles.filter(pc.invert(pc.match_substring_regex(alleles, f"(?i){pattern}|^(true|false)$")))
    return pc.is_in(batch[name], malformed) if len(malformed) else None


def _get_single_bases(alleles: pa.ChunkedArray) -> bytes | None:
    """One byte for each row if every allele is one upper-case base, which needs no further validation. Else None."""
    if alleles.type != pa.string() or alleles.null_count or not len(alleles):
        return None
    array = make_contiguous(alleles)
    _, offset_buffer, text = array.buffers()
    offsets = np.frombuffer(offset_buffer, np.int32)[array.offset : array.offset + len(array) + 1]
    if offsets[-1] - offsets[0] != len(array) or (offsets[1:] == offsets[:-1]).any():
        return None
    bases: bytes = text[int(offsets[0]) : int(offsets[-1])].to_pybytes()
    return None if bases.translate(None, b"ACGTN") else bases


class _SourceChecker:
    def __init__(self, kind: str, source: Source, options: Options) -> None:
        self.kind, self.source, self.options = kind, source, options
        self.columns, self.row_offset = DEFAULT_TABLES[kind], 0

    def reject_row(self, row: int, reason: str) -> None:
        raise EpiduckError(f"{self.source.name}, {self.source.describe_row(self.row_offset + row)}: {reason}.")

    def check_blocks(self, blocks: Iterable[tuple[pa.Table, Values]]) -> Iterator[tuple[pa.Table, Values]]:
        source = self.source
        for keys, values in blocks:
            for name, block in values.items():
                low, high, rule = RANGES[name]
                if block.size and (np.fmin.reduce(block, None) < low or np.fmax.reduce(block, None) > high):
                    if name == "beta":
                        block = self.clip_beta(block)
                        values = {**values, name: block}
                    for row, column in np.argwhere((block < low) | (block > high))[:1]:
                        self.reject_row(
                            row, f"{name} of {source.samples[column]} is {block[row, column]:g}, which is not {rule}"
                        )
            yield self.check_rows(keys), values
            self.row_offset += len(keys)
        for pattern, reason in _INVALID_ID_MESSAGES.items():
            if invalid_id := next((sample for sample in source.samples if re.match(pattern, sample)), None):
                raise EpiduckError(f"{source.name}: the sample id {invalid_id} {reason}.")
        self.finish_source()

    def check_batches(self, batches: Iterable[pa.Table]) -> Iterator[pa.Table]:
        for batch in batches:
            batch = self.check_rows(batch)
            if self.kind in ASSAYS:
                self.collect_attributes(batch)
            elif "build" in self.columns:
                batch = self.fill_build(batch)
            yield batch
            self.row_offset += len(batch)
        self.finish_source()

    def check_rows(self, batch: pa.Table) -> pa.Table:
        self.source.ledger.accepted_count += len(batch)
        for column_index, name in enumerate(batch.column_names):
            if name not in self.columns:
                continue
            column = batch[name]
            if column.null_count and name in _REQUIRED[self.kind]:
                self.reject_row(
                    find_first(column.is_null()) or 0, f"{name} is missing. Supply a value or remove the row"
                )
            if name in RANGES:
                batch = batch.set_column(column_index, name, self.check_range(name, column))
            elif name == "chrom":
                batch = batch.set_column(column_index, name, normalise_chromosomes(column))
                if len(column) and re.match(_SUMMARY, str(column[-1])):
                    self.reject_row(len(column) - 1, f"{column[-1]} {_INVALID_ID_MESSAGES[_SUMMARY]}")
            elif name == "probe_id" and len(column) and re.match(_SUMMARY, label := str(column[-1]).partition(":")[0]):
                self.reject_row(len(column) - 1, f"{label} {_INVALID_ID_MESSAGES[_SUMMARY]}")
            elif name in ("ref", "alt") and _get_single_bases(column) is None:
                batch = batch.set_column(column_index, name, self.check_alleles(name, column))
            elif name in ("sample_id", "subject_id", "individual_id"):
                ids = pc.unique(column).cast(pa.string())
                if name == "sample_id":
                    self.source.ledger.accepted_samples.update(ids.to_pylist())
                for pattern, reason in _INVALID_ID_MESSAGES.items():
                    if (id_index := find_first(pc.match_substring_regex(ids, pattern))) is not None:
                        self.reject_row(
                            column.to_pylist().index(ids[id_index].as_py()), f"{name} {ids[id_index]} {reason}"
                        )
        if "ref" in _REQUIRED[self.kind] and len(batch):
            # A pileup made without a reference has N for both alleles.
            is_same = pc.equal(batch["ref"], batch["alt"])
            if (
                pc.any(is_same).as_py()
                and (row := find_first(pc.and_not(is_same, pc.equal(batch["ref"], "N")))) is not None
            ):
                self.reject_row(
                    row, f"alt equals ref, {batch['ref'][row]}. Check the allele columns, or remove the row"
                )
        if self.kind == "allele_counts" and {"ref_count", "alt_count"} <= {*batch.column_names}:
            row = find_first(pc.xor(batch["ref_count"].is_null(), batch["alt_count"].is_null()))
            if row is not None:
                absent = "alt_count" if batch["ref_count"][row].is_valid else "ref_count"
                self.reject_row(row, f"{absent} is missing, but the other count is not. Write 0 for no reads")
        return batch

    def check_alleles(self, name: str, column: pa.ChunkedArray) -> pa.ChunkedArray:
        alleles = pc.ascii_upper(column)
        if (row := find_first(pc.is_in(alleles, pa.array(["TRUE", "FALSE"])))) is not None:
            self.reject_row(
                row,
                f"{name} is {column[row]}, as when R reads the allele T as logical. Read it with colClasses as text",
            )
        return alleles

    def clip_beta(self, beta: NDArray[Any]) -> NDArray[Any]:
        """Clip and count the values within BETA_TOLERANCE of 0 to 1. Values further out are unchanged."""
        clipped = np.clip(beta, 0, 1)
        is_clipped = (clipped != beta) & (np.abs(clipped - beta) <= BETA_TOLERANCE + 1e-7)
        self.source.ledger.clipped_count += int(np.count_nonzero(is_clipped))
        return np.where(is_clipped, clipped, beta)

    def check_range(self, name: str, column: pa.ChunkedArray) -> pa.ChunkedArray:
        low, high, rule = RANGES[name]
        minimum, maximum = pc.min_max(column).as_py().values()
        if minimum is not None and (minimum < low or maximum > high):
            if name == "beta":
                column = pa.chunked_array([pa.array(self.clip_beta(to_floats(column)), from_pandas=True)])
            if (row := find_first(pc.or_(pc.less(column, low), pc.greater(column, high)))) is not None:
                fault = "negative" if minimum < 0 and "count" in rule else f"not {rule}"
                self.reject_row(row, f"{name} is {column[row]}, which is {fault}")
        if pa.types.is_floating(column.type) and self.kind not in ASSAYS:
            return pc.if_else(pc.is_nan(column), None, column)
        return column

    def collect_attributes(self, batch: pa.Table) -> None:
        """Read the build, scale and sites attributes from the columns of an exported assay."""
        for name in {*ASSAYS[self.kind].attributes} & {*batch.column_names}:
            for value in pc.unique(batch[name]).drop_null().to_pylist():
                normalised = normalise_build(value) if name == "build" else value.lower()
                if (expected := self.source.attributes.get(name) or normalised) != normalised:
                    self.reject_row(
                        batch[name].to_pylist().index(value),
                        f"{name} is {value}, not {expected}. A table allows only one {name}",
                    )
                self.source.attributes[name] = normalised

    def fill_build(self, batch: pa.Table) -> pa.Table:
        if "build" not in batch.column_names:
            build = self.resolve_build(self.source.attributes.get("build"))
            return (
                batch.append_column("build", pa.repeat(pa.scalar(build, pa.string()), len(batch))) if build else batch
            )
        coded = make_contiguous(batch["build"]).dictionary_encode(null_encoding="encode")
        builds = [
            self.resolve_build(build_alias or self.source.attributes.get("build"))
            for build_alias in coded.dictionary.to_pylist()
        ]
        normalised = pa.array(builds, pa.string()).take(coded.indices)
        return batch.set_column(batch.column_names.index("build"), "build", normalised)

    def resolve_build(self, declared: Any) -> str | None:
        """The `declared` build, else that of --build, else the one in the file name."""
        file_build, option_build = normalise_build(declared), normalise_build(self.options.build)
        if file_build and option_build and file_build != option_build:
            raise EpiduckError(f"{self.source.name} is on {file_build}, but --build is {option_build}. Omit --build.")
        if not file_build and not option_build and (inferred_build := detect_build(Path(self.source.name).name)):
            self.source.attributes["guess"] = (
                f"build {inferred_build} was inferred from the file name. Pass --build to override it"
            )
            return inferred_build
        return file_build or option_build

    def finish_source(self) -> None:
        attributes = self.source.attributes
        if "build" in self.columns and self.kind in ASSAYS:
            attributes["build"] = self.resolve_build(attributes.get("build"))
        if self.kind == "allele_counts":
            attributes["sites"] = self.options.sites or attributes.get("sites") or "all"
