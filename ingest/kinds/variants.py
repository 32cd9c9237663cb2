"""Variant calls from VCF, MAF and plain tables."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from epiduck.common.arrays import Floats, make_contiguous, to_floats
from epiduck.common.messages import EpiduckError
from epiduck.ingest.formats.annotations import convert_annovar_fields
from epiduck.ingest.formats.vcf import VcfFile, is_vcf
from epiduck.ingest.formats.vcf_calls import SCHEMA, VcfCallConverter
from epiduck.ingest.inputs import Input
from epiduck.ingest.options import validate_choice
from epiduck.ingest.protocol import IngestRequest, ReaderOutput
from epiduck.ingest.tabular.cells import (
    BOOLEAN,
    INTEGER,
    NUMBER,
    TEXT,
    CellError,
    convert_cells,
    find_first,
    fold_name,
    set_column,
)
from epiduck.ingest.tabular.containers import open_table
from epiduck.ingest.tabular.layouts import ColumnLayout, parse_aliases, read_layout, select_layout
from epiduck.ingest.tabular.rules import RowRule
from epiduck.ingest.tabular.tables import Table
from epiduck.store.format.manifest import make_entry_key
from epiduck.store.write.sources import LongSource

_SITE = "chrom pos ref alt"
_READS = "ref_count=t_ref_count|ref_reads|ref_depth alt_count=t_alt_count|alt_reads|alt_depth"
_MAF_VAF = "t_vaf tumor_vaf i_TumorVAF_WU i_TumorVAF tumor_f i_tumor_f vaf"
_MAF = ColumnLayout(
    "variants",
    "chrom pos=start_position|start ref=reference_allele alt=tumor_seq_allele2",
    f"sample_id=tumor_sample_barcode build=ncbi_build {_READS} vaf={_MAF_VAF.replace(' ', '|')} "
    "allele_1=tumor_seq_allele1 depth=t_depth dbsnp_rs mutation_status filter",
    marker_columns="tumor_seq_allele2",
    types={"depth": INTEGER, "somatic": TEXT},
)
_PLAIN = ColumnLayout("variants", _SITE, f"{_READS} vaf somatic end_pos", types={"somatic": TEXT})


class _AnnovarLayout(ColumnLayout):
    """Other tables with a start and an end may count from 0, so only ANNOVAR's own columns identify this one."""

    def matches_header(self, names: Sequence[str], replaced_names: Sequence[str] = ()) -> bool:
        return any(name.lower().startswith("func.") for name in names) and super().matches_header(names, replaced_names)


_ANNOVAR = _AnnovarLayout(
    "variants",
    "chrom pos=start ref alt",
    f"sample_id=tumor_sample_barcode {_PLAIN.optional}",
    "end",
    types={"somatic": TEXT},
)
LAYOUTS = [_MAF, _ANNOVAR, _PLAIN]
# Stated percentages are stored too, which tells a later ingest that small values are ambiguous.
_PERCENT_COLUMN = "vaf_percent"
_IS_PERCENT_BY_HEADER = {"itumorvafwu": True, "tumorf": False, "itumorf": False}


def read_variants(inputs: list[Input], request: IngestRequest) -> Iterator[ReaderOutput]:
    tables = {
        input_file: open_table(
            input_file, request.options, lambda names: any(item.matches_header(names) for item in LAYOUTS)
        )
        for input_file in inputs
        if not is_vcf(input_file)
    }
    percent_tables = _find_percent_tables(list(tables.values()), request)
    for input_file in inputs:
        source = LongSource(name=input_file.name, batches=())
        table = tables.get(input_file)
        batches = (
            _read_table(table, table in percent_tables, source) if table else _read_vcf(input_file, request, source)
        )
        source.batches = _apply_label(batches, request.options.label)
        yield ReaderOutput("variants", source)


def _read_vcf(input_file: Input, request: IngestRequest, source: LongSource) -> Iterator[pa.Table]:
    """Open the input lazily and yield its batches. An input with no calls yields one empty batch."""
    vcf = VcfFile(input_file, request)
    calls = VcfCallConverter(vcf)
    source.describe_row, source.attributes["build"] = vcf.describe_row, vcf.build
    yield from vcf.map_batches(calls)
    yield calls.schema.empty_table()
    source.samples = calls.list_sequenced_samples()


def _read_table(table: Table, is_percent: bool, source: LongSource) -> Iterator[pa.Table]:
    input_file, layout = table.input_file, select_layout(table, LAYOUTS)
    finish = _finish_maf if layout is _MAF else _finish_plain
    # VEP's column SOMATIC is about other variants at the position.
    if layout is _MAF and "somatic" in table.names:
        layout = replace(layout, optional=f"{layout.optional} somatic")
    sequenced = _parse_sequenced_samples(table)

    def match_siteless(batch: pa.Table) -> pa.Array:
        """A row with a sample id and no site only records that the sample was sequenced."""
        lacks_site = np.all([batch[name].is_null() for name in _SITE.split()], axis=0) & (
            "sample_id" in batch.column_names
        )
        if lacks_site.any():
            sequenced.update(convert_cells(batch["sample_id"].filter(lacks_site), TEXT).drop_null().to_pylist())
        return pa.array(lacks_site)

    table_source = read_layout(table, replace(layout, rules=[RowRule("sample without variants", match_siteless)]))
    source.describe_row, source.attributes["build"], row_offset = (
        table_source.describe_row,
        table_source.attributes["build"],
        0,
    )
    for batch in table_source.batches:
        try:
            yield finish(_add_vaf(batch, is_percent))
        except CellError as error:
            raise EpiduckError(
                f"{input_file.name}, {table_source.describe_row(row_offset + error.args[0])}: {error.args[1]}."
            ) from None
        row_offset += len(batch)
    if not row_offset:
        # The GDC names the tumour of an empty MAF only by its aliquot.
        aliquots = re.findall(r"(?m)^#tumor\.aliquot (\S+)", "\n".join(table.preamble))
        sequenced.update([str(input_file.sample)] if input_file.has_explicit_sample else aliquots)
        yield SCHEMA.empty_table().select(range(9))
    source.samples = sorted(sequenced)


def _parse_sequenced_samples(table: Table) -> set[str]:
    """The samples that cBioPortal lists above a MAF."""
    lines = (re.match(r"#sequenced_samples:(.*)", line) for line in table.preamble)
    return {sample for line in lines if line for sample in line[1].split()}


def _find_percent_tables(tables: list[Table], request: IngestRequest) -> set[Table]:
    """The tables whose allele fractions are percentages. One whose own values do not tell follows the others."""
    if scale := request.options.scale:
        return set(tables) if validate_choice("scale", scale, ("percent", "fraction")) == "percent" else set()
    evidence: dict[str, dict[Table, bool | None]] = defaultdict(dict)
    for table in tables:
        index = table.find_column(f"vaf {_MAF_VAF}") if select_layout(table, LAYOUTS) is _MAF else None
        if index is not None and (stated := _read_stated_fractions(table, index)).size:
            header = fold_name(table.names[index])
            evidence[header][table] = _IS_PERCENT_BY_HEADER.get(header, _detect_percent(*stated))
    entry = request.change.get_entry(make_entry_key(request.table or "variants"))
    has_stored_percent = entry is not None and any(_PERCENT_COLUMN in part.columns for part in entry.parts)
    percent_tables = set[Table]()
    for header, is_percent_by_table in evidence.items():
        decisions = set(is_percent_by_table.values()) - {None}
        undecided = [table for table, is_percent in is_percent_by_table.items() if is_percent is None]
        if undecided and (len(decisions) > 1 or (has_stored_percent and not decisions)):
            raise EpiduckError(
                f"{undecided[0].name}: no value of {header} exceeds 1, but other files of this table gave percentages. "
                "Pass --scale percent or --scale fraction."
            )
        percent_tables.update(table for table, is_percent in is_percent_by_table.items() if is_percent)
        percent_tables.update(undecided if decisions == {True} else ())
    return percent_tables


def _read_stated_fractions(table: Table, vaf_index: int) -> Floats:
    """Three rows: each positive stated fraction, its ref_count and its alt_count."""
    indices = {"vaf": vaf_index, **{name: table.find_column(names) for name, names in parse_aliases(_READS).items()}}
    selection = {name: (index, NUMBER) for name, index in indices.items() if index is not None}
    blocks = [[_get_numbers(batch, name) for name in indices] for batch in table.read_batches(selection)]
    numbers: Floats = np.concatenate([np.empty((3, 0)), *blocks], axis=1)
    return numbers[:, numbers[0] > 0]


def _detect_percent(vaf: Floats, ref: Floats, alt: Floats) -> bool | None:
    """Whether `vaf` has percentages, by the read counts or its own values. None if these do not tell."""
    if (is_counted := (alt > 0) & (ref >= 0)).any():
        return bool(np.median((vaf * (ref + alt))[is_counted] / alt[is_counted]) > 10)
    return True if np.sum(vaf > 1) > np.sum(vaf <= 1) else None


def _get_numbers(batch: pa.Table, name: str) -> Floats:
    is_numeric = name in batch.column_names and batch[name].type != TEXT
    return to_floats(batch[name]) if is_numeric else np.full(len(batch), np.nan)


def _add_vaf(batch: pa.Table, is_percent: bool) -> pa.Table:
    """The allele fraction that the table states, or else that of its reads."""
    vaf, ref, alt, depth = (_get_numbers(batch, name) for name in ("vaf", "ref_count", "alt_count", "depth"))
    if is_percent:
        batch, vaf = set_column(batch, _PERCENT_COLUMN, pa.array(vaf, from_pandas=True)), vaf / 100
    elif (row := find_first((vaf > 1) & (vaf <= 100))) is not None:
        raise CellError(
            row, f"vaf is {vaf[row]:g}, which is not between 0 and 1. For percentages, pass --scale percent"
        )
    depth = np.fmax(ref + alt, depth if "allele_1" in batch.column_names else np.nan)
    counted = np.divide(alt, depth, out=np.full(len(batch), np.nan), where=(depth > 0) & (alt >= 0) & ~(ref < 0))
    return set_column(batch, "vaf", pa.array(np.where(np.isnan(vaf), counted, vaf), from_pandas=True))


def _parse_somatic_status(words: pa.ChunkedArray) -> pa.ChunkedArray:
    status_index = pc.index_in(pc.utf8_lower(words), pa.array(["somatic", "germline", "loh"]))
    return pa.chunked_array([pa.array([True, False, False])]).take(status_index)


def _finish_plain(batch: pa.Table) -> pa.Table:
    headers = (re.fullmatch(r"ExonicFunc(\.\w+)", name) for name in batch.column_names)
    if "Hugo_Symbol" not in batch.column_names and (header := next(filter(None, headers), None)):
        batch = _add_annovar_annotation(batch, header[1])
    if "somatic" not in batch.column_names:
        return batch
    normalised = _parse_somatic_status(batch["somatic"])
    try:
        flags = convert_cells(pc.if_else(normalised.is_valid(), None, batch["somatic"]), BOOLEAN)
    except CellError as error:
        raise CellError(error.args[0], f"column somatic: {error.args[1]}") from None
    return set_column(batch, "somatic", pc.coalesce(normalised, flags))


def _add_annovar_annotation(batch: pa.Table, suffix: str) -> pa.Table:
    def get_field(name: str) -> pa.Array:
        is_present = name + suffix in batch.column_names
        return make_contiguous(batch[name + suffix].cast(TEXT)) if is_present else pa.nulls(len(batch), TEXT)

    for name, column in convert_annovar_fields(batch, get_field).items():
        batch = batch if name in batch.column_names else batch.append_column(name, column)
    return batch


def _finish_maf(batch: pa.Table) -> pa.Table:
    """The alternative is whichever of the tumour's two alleles differs from the reference."""
    batch = _finish_plain(batch)
    names = batch.column_names
    if "allele_1" in names:
        differs = pc.not_equal(pc.ascii_upper(batch["alt"]), pc.ascii_upper(batch["ref"])).fill_null(False)
        batch = set_column(
            batch, "alt", pc.if_else(differs, batch["alt"], pc.coalesce(batch["allele_1"], batch["alt"]))
        )
    if "End_Position" in names and batch["End_Position"].type == INTEGER:
        is_symbolic = pc.starts_with(batch["alt"], "<")
        batch = set_column(batch, "end_pos", pc.if_else(is_symbolic, batch["End_Position"], None))
    if "mutation_status" in names and "somatic" not in names:
        batch = set_column(batch, "somatic", _parse_somatic_status(batch["mutation_status"]))
    if "dbsnp_rs" in names and "dbsnp" not in map(str.lower, names):
        batch = set_column(batch, "dbsnp", pc.match_substring_regex(batch["dbsnp_rs"], r"(?i)^(rs)?\d"))
    return batch


def _apply_label(batches: Iterable[pa.Table], label: str | None) -> Iterator[pa.Table]:
    """Fill missing `somatic` values from `label`, except for calls that failed the caller's filter."""
    for batch in batches:
        if label:
            option_labels = pa.repeat(label == "somatic", len(batch))
            if name := next((name for name in batch.column_names if name.lower() == "filter"), None):
                option_labels = pc.if_else(
                    pc.equal(batch[name].cast(TEXT), "PASS").fill_null(True), option_labels, None
                )
            file_labels = batch["somatic"] if "somatic" in batch.column_names else pa.nulls(len(batch), BOOLEAN)
            batch = set_column(batch, "somatic", pc.coalesce(file_labels, option_labels))
        yield batch
