"""Methylation from arrays and from sequencing."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from epiduck.common.messages import EpiduckError, format_list
from epiduck.genomics.assays import ASSAYS
from epiduck.ingest.formats import cytosines, geo
from epiduck.ingest.inputs import Input
from epiduck.ingest.protocol import IngestRequest, ReaderOutput
from epiduck.ingest.scales import apply_methylation_scale
from epiduck.ingest.tabular.cells import INTEGER, TEXT, is_number
from epiduck.ingest.tabular.containers import open_table
from epiduck.ingest.tabular.delimited import TextTable
from epiduck.ingest.tabular.layouts import ColumnLayout, find_layout, parse_aliases, read_layout
from epiduck.ingest.tabular.matrices import (
    MatrixColumns,
    find_sample_columns,
    is_matrix_header,
    read_matrix,
    select_key_column,
    select_stacked_columns,
    unpivot_single_sample,
)
from epiduck.ingest.tabular.tables import Table
from epiduck.store.format.manifest import make_entry_key
from epiduck.store.format.parts import Values
from epiduck.store.write.sources import WideSource

# Illumina's offset, which stabilises β when both signals are low.
BETA_OFFSET = 100
_PROBE = re.compile(r"(cg|rs)\d{4,}|ch\.\w+\.\d+[FR]")
# Column name suffixes for samples with several columns, as in GenomeStudio's reports and GEO's supplements.
_SUFFIXES = {
    "detection_p": r"detection[ ._]*p(?:[ ._-]*val(?:ue)?s?)?(?:\.\d+)?|p[ ._-]?val(?:ue)?|det_?p",
    "unmethylated": r"un[ _-]?meth(?:ylated)?(?:[ ._]*(?:signal|intensity))?|signal[ ._]?a",
    "methylated": r"meth(?:ylated)?(?:[ ._]*(?:signal|intensity))?|signal[ ._]?b",
    "beta": r"(?:avg[ ._])?beta(?:[ ._]?values?)?",
    "unused": r"intensity|(?:avg_nbeads|bead_stderr)_[ab]",
}
_SUFFIX = re.compile(rf"(?i)(?P<sample>.*?)(?:^|[ ._:-]+)(?:{'|'.join(f'(?P<{k}>{v})' for k, v in _SUFFIXES.items())})")
_FLOAT32 = pa.float32()


def read_methylation(inputs: list[Input], request: IngestRequest) -> Iterator[ReaderOutput]:
    tables = [open_table(input_file, request.options, _is_known_header) for input_file in inputs]
    for table in tables:
        yield from geo.read_embedded_sheet(table)
        _name_columns(table)
        beta, m_value = table.find_column("beta"), table.find_column("m_value")
        if beta is not None and m_value is not None and table.find_empty_columns([beta]):
            table.names[beta] = ""
    layouts = [_find_methylation_layout(table.names, table.replaced_names) for table in tables]
    # One scale applies to all files, since a file of low percentages looks like fractions.
    bedgraphs = (table for table, layout in zip(tables, layouts, strict=True) if cytosines.is_bedgraph(layout))
    bedgraph_scale = "percent" if any(map(cytosines.has_percentages, bedgraphs)) else "beta"
    input_by_scale: dict[str, str] = {}
    for table, layout in zip(tables, layouts, strict=True):
        if layout is None:
            yield from _read_methylation_matrix(table, request, input_by_scale)
        elif layout in cytosines.LAYOUTS:
            yield from _read_sequencing_table(table, layout, request, bedgraph_scale)
        else:
            scale = "m" if "m_value" in layout.required else None if "beta=value" in layout.required else "beta"
            source = apply_methylation_scale(read_layout(table, layout), request.options, scale, input_by_scale)
            yield ReaderOutput("methylation", source)


def _read_sequencing_table(
    table: Table, layout: ColumnLayout, request: IngestRequest, bedgraph_scale: str
) -> Iterator[ReaderOutput]:
    """Each context other than CG has a table of its own, by default methylation_chg or methylation_chh."""
    context = None if request.options.context in (None, "cg") else str(request.options.context).upper()
    name = request.table or (f"methylation_{context.lower()}" if context else "methylation")
    entry = request.change.get_entry(make_entry_key(name))
    for part in entry.parts if entry and entry.kind == "methylation" else ():
        if (stored_context := part.attributes.get("context")) != context:
            raise EpiduckError(
                f"{name} holds {stored_context or 'CG'} context, and cannot mix it with {context or 'CG'}. "
                "Ingest into a separate table with --table."
            )
    # Counts and percentages are already converted to β, so --scale does not apply to them.
    options = request.options if re.search("beta|fraction", layout.required) else replace(request.options, scale=None)
    for source in cytosines.read_cytosines(table, layout):
        if context:
            source.attributes["context"] = context
        scale = bedgraph_scale if cytosines.is_bedgraph(layout) else "beta"
        yield ReaderOutput("methylation", apply_methylation_scale(source, options, scale), name)


def _is_known_header(names: list[str]) -> bool:
    return is_matrix_header(names) or _find_methylation_layout(names) is not None


def _find_methylation_layout(names: list[str], replaced_names: Sequence[str] = ()) -> ColumnLayout | None:
    return find_layout("methylation", names) or next(
        (layout for layout in cytosines.LAYOUTS if layout.matches_header(names, replaced_names)), None
    )


def _read_methylation_matrix(
    table: Table, request: IngestRequest, input_by_scale: dict[str, str]
) -> Iterator[ReaderOutput]:
    if sum(bool(_PROBE.match(name)) for name in table.names) > 1:
        raise EpiduckError(f"{table.name} has probes in its header. Transpose it, so that each probe has a row.")
    keys = _select_site_columns(table) or select_key_column(table, "probe_id")
    stacked = select_stacked_columns(table, keys, "beta", "beta_value beta avg_beta")
    columns = stacked[0] if stacked else _select_columns_by_suffix(table, MatrixColumns(keys))
    table.bounded = set(columns.values.get("detection_p", {}).values())
    signals = {name: columns.values.pop(name) for name in ASSAYS["intensities"].values if name in columns.values}
    if "beta" in columns.values:
        source = apply_methylation_scale(_read_probe_matrix(table, columns), request.options, None, input_by_scale)
    elif len(signals) == 2:
        source = _read_probe_matrix(table, MatrixColumns(keys, signals | columns.values))
        source = replace(source, blocks=((probes, _compute_beta(values)) for probes, values in source.blocks))
    else:
        raise EpiduckError(f"{table.name} has neither β values nor both signals, methylated and unmethylated.")
    yield ReaderOutput("methylation", unpivot_single_sample(source))
    if len(signals) == 2:
        name = request.table and f"{request.table}_intensities"
        yield ReaderOutput("intensities", _read_probe_matrix(table, MatrixColumns(keys, signals)), name)


def _select_site_columns(table: Table) -> dict[str, tuple[int, pa.DataType]]:
    """The key columns of a matrix that has positions instead of probe ids, or none."""
    probe, chrom, pos, start, end = map(
        table.find_column, parse_aliases("probe_id chrom pos start_pos end_pos").values()
    )
    if chrom != 0 or probe is not None or table.options.id_column:
        return {}
    if any(re.search(r"(?i)count|cover|depth|percent|reads|ratio|freq", name) for name in table.names):
        raise EpiduckError(
            f"{table.name} has columns of sequencing results that are not recognised: {format_list(table.names, 20)}. "
            "Name them with --column, as pos (from 1), and n_methylated and depth, or beta."
        )
    if pos is None and start is not None and end is not None:
        return {"chrom": (chrom, TEXT), "cov_start": (start, INTEGER), "cov_end": (end, INTEGER)}
    return {} if pos is None else {"chrom": (chrom, TEXT), "pos": (pos, INTEGER)}


def _read_probe_matrix(table: Table, columns: MatrixColumns) -> WideSource:
    source = read_matrix(table, columns, _FLOAT32)
    if "probe_id" in columns.keys:
        return source
    blocks = ((pa.table({"probe_id": cytosines.build_site_ids(sites)}), values) for sites, values in source.blocks)
    return replace(source, blocks=blocks)


def _select_columns_by_suffix(table: Table, columns: MatrixColumns) -> MatrixColumns:
    names = find_sample_columns(table, [column_index for column_index, _ in columns.keys.values()])
    suffix_matches = {column_index: match for column_index, name in names.items() if (match := _SUFFIX.fullmatch(name))}
    unsuffixed = {name for column_index, name in names.items() if column_index not in suffix_matches}
    samples_by_role = {
        role: {match["sample"] for match in suffix_matches.values() if match[role]} for role in _SUFFIXES
    }
    if any(re.search("(?i)avg.beta|signal", match[0]) for match in suffix_matches.values()):
        # GenomeStudio may add any of the manifest's columns, and none of them has a suffix.
        unsuffixed &= samples_by_role["methylated"]
        names = {
            column_index: name
            for column_index, name in names.items()
            if column_index in suffix_matches or name in unsuffixed
        }
    sample = ""
    for column_index, name in names.items():
        role = str(suffix_matches[column_index].lastgroup) if column_index in suffix_matches else None
        # A suffix that other samples lack is part of a name, as in "control_methylated".
        if role is None or (role != "detection_p" and unsuffixed and not unsuffixed <= samples_by_role[role]):
            role, sample = "beta", name
        else:
            # A column without a sample id belongs to the preceding sample.
            sample = suffix_matches[column_index]["sample"] or sample or table.input_file.sample or name
        if role != "unused":
            columns.add(table, role, sample, column_index)
    return columns


def _compute_beta(values: Values) -> Values:
    methylated, unmethylated = (np.maximum(values[name], 0) for name in ("methylated", "unmethylated"))
    others = {name: block for name, block in values.items() if name == "detection_p"}
    return {"beta": methylated / (methylated + unmethylated + BETA_OFFSET), **others}


def _name_columns(table: Table) -> None:
    """Name the columns of the layouts that have no header."""
    if not isinstance(table, TextTable):
        return
    row = " ".join(table.names).split()
    if _PROBE.match(table.names[0]) and (len(row) < 2 or is_number(row[1]) or row[1] in ("NA", "NaN")):
        if len(row) > 2:
            raise EpiduckError(f"{table.name} has no header. Add one that names the samples.")
        return table.treat_header_as_row(["probe_id", "beta"])
    if not _is_known_header(table.names):
        cytosines.name_headerless_columns(table)
