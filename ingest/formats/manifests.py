"""Array manifests: Illumina's CSV with its sections, sesame's tables, and plain tables of probes or controls."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from epiduck.common.messages import EpiduckError, notify
from epiduck.genomics.builds import detect_build, normalise_build
from epiduck.ingest.inputs import Input
from epiduck.ingest.options import Options
from epiduck.ingest.tabular.cells import INTEGER, TEXT, find_first, fold_name
from epiduck.ingest.tabular.containers import open_table
from epiduck.ingest.tabular.delimited import TextTable
from epiduck.ingest.tabular.header import is_blank, split_line
from epiduck.ingest.tabular.layouts import ColumnLayout, make_layout_error, parse_aliases, select_other_columns
from epiduck.ingest.tabular.tables import Table

_PROBES = ColumnLayout("probes", "probe_id=ilmn_id")
_CONTROLS = ColumnLayout("table", "address type=control_type")
_COORDINATES = ColumnLayout("probes", "CpG_chrm CpG_beg")
# sesame's table of the probes that report a genotype, whose position is the variant's.
_VARIANTS = ColumnLayout("probes", "chrm beg rs REF ALT")
_TEXTS = parse_aliases(
    "probe_id=ilmn_id chrom=CpG_chrm|chrm build=genome_build gene genes colour=color_channel|color|channel|col "
    "snp_distance sequence_a=AlleleA_ProbeSeq|ProbeSeq_A|ProbeSeqA sequence_b=AlleleB_ProbeSeq|ProbeSeq_B|ProbeSeqB"
)
_NUMBERS = parse_aliases("pos=map_info|CpG_beg|beg address_a=AddressA_ID|AddressA address_b=AddressB_ID|AddressB n_cpg")
# Columns that are used to derive others, and also stored unchanged.
_CONSULTED = {
    "_genes": "UCSC_RefGene_Name genesUniq Symbol gene_symbol",
    "_design": "Infinium_Design_Type designType type",
    "_snps_within_10": "Probe_SNPs_10",
    "_snps_within_50": "Probe_SNPs",
}
DESIGN_COLUMNS = ("probe_id", "address_a", "address_b", "colour")
_CPG_COLUMNS = ("n_cpg", "sequence_a", "sequence_b")
_CONTROLS_HEADING = re.compile(rb'(?i)\[Controls\]"?[^\r\n]*')
_CONTROL_ID = r"(?i)^ctl_?\d*_?(NORM_[ACGT]|[a-z]*).*"
_UNPLACED = pa.array(["0", "chr0", "*", "MULTI"])
CONTROL_SCHEMA = pa.schema({"address": INTEGER, "type": TEXT, "name": TEXT})


@dataclass(frozen=True)
class ProbeManifest:
    """The content of one manifest file: probes, controls or both."""

    probes: pa.Table | None
    controls: pa.Table | None
    describe_row: Callable[[int], str]


class _SectionedTable(TextTable):
    """A table that ends where Illumina's [Controls] section starts."""

    controls = b""

    def _iter_chunks(self) -> Iterator[bytes]:
        chunks = super()._iter_chunks()
        for chunk in chunks:
            if b"[" in chunk and (heading := _CONTROLS_HEADING.search(chunk)):
                yield chunk[: heading.start()].removesuffix(b'"')
                self.controls = b"".join([chunk[heading.end() :], *chunks])
                return
            yield chunk


class _UnfilteredTable(TextTable):
    """A table that joins another by line number, so rows that are entirely NA must be kept."""

    def _compute_row_mask(self, *_: Any, **__: Any) -> None:
        return None


def _is_header(names: list[str]) -> bool:
    return any(layout.matches_header(names) for layout in (_PROBES, _CONTROLS, _COORDINATES))


def _name_id_column(table: Table) -> None:
    """Rename to probe_id the column of --id-column, or in minfi's annotation Name or the row names."""
    if table.options.id_column and table.find_column(fold_name(table.options.id_column)) is not None:
        return table.rename_columns({"probe_id": table.options.id_column})
    # In Illumina's own manifest, Name does not distinguish replicate probes.
    if _PROBES.matches_header(table.names) or table.find_column("AddressA_ID") is not None:
        return
    for index in (table.find_column("Name"), table.find_column("ID"), 0):
        if index is not None and any(re.match(r"cg\d{4}", "".join(row[index:][:1])) for row in table.first_rows):
            table.names[index] = "probe_id"
            return


def read_manifest(input_file: Input, options: Options, design_only: bool = False) -> ProbeManifest:
    """With `design_only`, read only the columns that IDAT processing needs under `options`."""
    table = open_table(input_file, options, _is_header)
    _name_id_column(table)
    by_line = not _PROBES.matches_header(table.names) and _COORDINATES.matches_header(table.names)
    if isinstance(table, TextTable):
        names, header = table.names, table._header
        table_type = _UnfilteredTable if by_line else _SectionedTable
        table = table_type(input_file, options, lambda cells: cells == header, table._text)
        table.names = names
    if not _PROBES.matches_header(table.names) and _CONTROLS.matches_header(table.names):
        column_indices = {
            "address": (table.find_column("address"), INTEGER),
            "type": (table.find_column("type control_type"), TEXT),
        }
        selection: dict[str, Any] = column_indices | (
            {"name": (column_index, TEXT)} if (column_index := table.find_column("name")) is not None else {}
        )
        return ProbeManifest(None, table.read_all(selection), table.describe_row)
    selection, consulted = _select_columns(table)
    if by_line and design_only:
        return ProbeManifest(None, None, table.describe_row)
    if "probe_id" not in selection and not by_line:
        raise make_layout_error(table, "probes")
    others = {}
    if design_only:
        needed = {*DESIGN_COLUMNS, "_design", *(_CPG_COLUMNS if options.normalisation == "swan" else ())}
        selection, consulted = (
            {name: group[name] for name in group if name in needed} for group in (selection, consulted)
        )
    else:
        # Sequence columns are dropped: they are larger than all the others combined.
        sequences = {
            column_index
            for column_index, name in enumerate(table.names)
            if re.search("(seq|sequence)[ab]?$", fold_name(name))
        }
        others = select_other_columns(
            table, {column_index for column_index, _ in selection.values()} | sequences, [*selection, *consulted]
        )
    raw_columns = table.read_all(selection | consulted | others)
    columns = {name: raw_columns[name] for name in selection | consulted}
    if by_line:
        columns["probe_id"] = _read_ordering_ids(input_file, options, len(raw_columns))
    standard_columns = _build_annotation(table, columns) | _build_design(table, columns)
    probes = pa.table(
        standard_columns | {name: raw_columns[name] for name in others if name.lower() not in standard_columns}
    )
    return _split_controls(table, probes)


def _select_columns(table: Table) -> tuple[dict[str, Any], dict[str, Any]]:
    texts, numbers = dict(_TEXTS), dict(_NUMBERS)
    # On a genotyping array Name is the locus. On EPICv2 it lacks the suffix that distinguishes replicate probes.
    if table.find_column("SNP") is not None and table.find_column("IlmnID") is not None:
        texts["probe_id"] = "Name IlmnID"
    if table.find_column("M") is not None and table.find_column("U") is not None:
        numbers |= {"address_a": "U", "address_b": "M"}
    # As it is a list in EPIC's manifest, snp_distance is read as text.
    kinds = ((texts, TEXT), (numbers, INTEGER))
    selection = {
        canonical_name: (table.find_column(names), kind)
        for columns, kind in kinds
        for canonical_name, names in columns.items()
    }
    consulted = {canonical_name: (table.find_column(names), TEXT) for canonical_name, names in _CONSULTED.items()}
    present, present_consulted = (
        {canonical_name: column for canonical_name, column in group.items() if column[0] is not None}
        for group in (selection, consulted)
    )
    return present, present_consulted


def _read_ordering_ids(input_file: Input, options: Options, n_rows: int) -> pa.ChunkedArray:
    """The ids for sesame's coordinates, from the array's ordering file in the same directory."""
    array = input_file.path.name.partition(".")[0] if input_file.path else "ARRAY"
    siblings = sorted(input_file.path.parent.iterdir()) if input_file.path else []
    if not (path := next((sibling for sibling in siblings if sibling.name.startswith(f"{array}.ordering.")), None)):
        raise EpiduckError(
            f"{input_file.name} has positions but no probe ids. Those are in sesame's {array}.ordering.tsv.gz, "
            "which joins it by line number. Put that file in the same directory."
        )
    table = open_table(Input(str(path), path), options, _PROBES.matches_header)
    if (column_index := table.find_column(_TEXTS["probe_id"])) is None:
        raise make_layout_error(table, "probes")
    ids = table.read_all({"probe_id": (column_index, TEXT)})["probe_id"]
    if len(ids) != n_rows:
        raise EpiduckError(
            f"{input_file.name} has {n_rows:,} rows and {path} has {len(ids):,}, but they join by line number. "
            "Download both from the same release."
        )
    return ids


def _build_annotation(table: Table, columns: dict[str, Any]) -> dict[str, Any]:
    annotation: dict[str, Any] = {
        name: columns[name] for name in ("probe_id", "chrom", "pos", "gene") if name in columns
    }
    if (
        "pos" in annotation
        and table.find_column("pos map_info") is None
        and table.find_column("CpG_beg beg") is not None
    ):
        annotation["pos"] = pc.add(annotation["pos"], 1)
    if "build" in columns:
        annotation["build"] = columns["build"]
    elif build := detect_build(" ".join(table.preamble)):
        annotation["build"] = pa.repeat(build, len(annotation["probe_id"]))
    if "chrom" in annotation and "pos" in annotation:
        unplaced = pc.or_(pc.is_in(annotation["chrom"], value_set=_UNPLACED), annotation["chrom"].is_null())
        if "build" in annotation and table.find_column("IlmnID") is not None:
            annotation["build"], unplaced = _unify_build(table, annotation["build"], unplaced)
        annotation |= {name: pc.if_else(unplaced, None, annotation[name]) for name in ("chrom", "pos")}
        if _VARIANTS.matches_header(table.names):
            annotation["snp_pos"] = annotation["pos"]
    if gene_lists := next((name for name in ("genes", "gene", "_genes") if name in columns), None):
        first_genes, annotation["genes"] = _split_gene_lists(columns[gene_lists])
        annotation["gene"] = columns["gene"] if gene_lists == "genes" and "gene" in columns else first_genes
    if "snp_distance" in columns:
        annotation["snp_distance"] = _parse_min_distances(table, columns["snp_distance"])
    elif "_snps_within_10" in columns:
        # The 450K manifest gives only a SNP's distance band, so the band's upper bound is used.
        outer_band = pc.if_else(columns.get("_snps_within_50", columns["_snps_within_10"]).is_valid(), 50, None)
        annotation["snp_distance"] = pc.if_else(columns["_snps_within_10"].is_valid(), 10, outer_band)
    return annotation


def _split_gene_lists(lists: pa.ChunkedArray) -> tuple[pa.Array, pa.Array]:
    """The first gene of each cell, and its distinct genes joined by semicolons. Illumina lists one per transcript."""
    coded = lists.combine_chunks().dictionary_encode()
    genes = [[*dict.fromkeys(filter(None, map(str.strip, cell.split(";"))))] for cell in coded.dictionary.to_pylist()]
    first, joined = (pa.array([";".join(names[:stop]) or None for names in genes], TEXT) for stop in (1, None))
    return first.take(coded.indices), joined.take(coded.indices)


def _unify_build(table: Table, builds: Any, unplaced: Any) -> tuple[Any, Any]:
    """Illumina leaves a probe that does not map to the manifest's build on an older one."""
    counts = pc.value_counts(builds.filter(pc.invert(unplaced)).drop_null()).to_pylist()
    if not counts:
        return pa.nulls(len(builds), TEXT), unplaced
    main = normalise_build(max(counts, key=lambda entry: entry["counts"])["values"])
    others = [entry for entry in counts if normalise_build(entry["values"]) != main]
    if others:
        notify(
            f"{table.name}: {sum(entry['counts'] for entry in others):,} probes are not on {main}, so their position "
            "is "
            "NULL."
        )
    on_other_build = pc.is_in(builds, value_set=pa.array([entry["values"] for entry in others], TEXT))
    return pa.repeat(main, len(builds)), pc.or_(unplaced, on_other_build)


def _parse_min_distances(table: Table, lists: pa.ChunkedArray) -> pa.Array:
    """The minimum of each cell's distances, such as 2 for '14;2;50'."""
    coded = lists.combine_chunks().dictionary_encode()
    minima = []
    for code, cell in enumerate(coded.dictionary.to_pylist()):
        try:
            minima.append(
                min(
                    (abs(int(float(distance))) for distance in cell.split(";") if distance not in ("", "NA")),
                    default=None,
                )
            )
        except ValueError, OverflowError:
            location = table.describe_row(find_first(pc.equal(coded.indices, code)) or 0)
            raise EpiduckError(f"{table.name}, {location}: the SNP distance {cell[:60]!r} is not a number.") from None
    return pa.array(minima, INTEGER).take(coded.indices)


def _build_design(table: Table, columns: dict[str, Any]) -> dict[str, Any]:
    """The columns needed to read IDAT files. A genotyping array's manifest has addresses too, but no colours."""
    if not {"address_a", "address_b", "colour"} <= columns.keys():
        return {name: columns[name] for name in ("address_a", "address_b", "colour", "n_cpg") if name in columns}
    has_address, is_type_i = columns["address_a"].is_valid(), columns["address_b"].is_valid()
    initial = pc.ascii_upper(pc.utf8_slice_codeunits(columns["colour"], 0, 1))
    colour = pa.array(["green", "red"]).take(pc.index_in(initial, value_set=pa.array(["G", "R"])))
    if (row := find_first(pc.and_(is_type_i, colour.is_null()))) is not None:
        raise EpiduckError(
            f"{table.name}, {table.describe_row(row)}: {columns['probe_id'][row]} has two addresses, "
            "so it is of type I, "
            "but its colour is neither Grn nor Red."
        )
    if "_design" in columns:
        lacks_address = pc.and_(pc.equal(columns["_design"], "I"), pc.xor(has_address, is_type_i))
        if (row := find_first(pc.and_not(lacks_address, pc.starts_with(columns["probe_id"], "ctl")))) is not None:
            probe = columns["probe_id"][row]
            raise EpiduckError(
                f"{table.name}, {table.describe_row(row)}: {probe} is of type I, but has only one address."
            )
    design = {
        "design": pc.if_else(has_address, pc.if_else(is_type_i, "I", "II"), None),
        "colour": pc.if_else(is_type_i, colour, None),
        "address_a": columns["address_a"],
        "address_b": columns["address_b"],
    }
    if "n_cpg" in columns:
        design["n_cpg"] = columns["n_cpg"]
    elif "sequence_a" in columns and "sequence_b" in columns:
        # CpGs under the probe's body: a type I sequence has CG at each and ends on its target; type II has R.
        normalised = pc.max_element_wise(pc.subtract(pc.count_substring(columns["sequence_b"], "CG"), 1), 0)
        design["n_cpg"] = pc.if_else(is_type_i, normalised, pc.count_substring(columns["sequence_a"], "R")).cast(
            INTEGER
        )
    return design


def _split_controls(table: Table, probes: pa.Table) -> ProbeManifest:
    if isinstance(table, _SectionedTable) and table.controls:
        return ProbeManifest(probes, _parse_controls_section(table), table.describe_row)
    # sesame lists controls among the probes. Their type, if given, is part of the id.
    is_control = pc.starts_with(probes["probe_id"], "ctl").fill_null(False)
    if not pc.any(is_control).as_py():
        return ProbeManifest(probes, None, table.describe_row)
    rows, controls = np.flatnonzero(~np.asarray(is_control)), None
    if "address_a" in probes.column_names:
        listed = probes.filter(is_control)
        kinds = pc.replace_substring_regex(listed["probe_id"], _CONTROL_ID, r"\1")
        controls = pa.table([listed["address_a"], kinds, listed["probe_id"]], schema=CONTROL_SCHEMA)
    else:
        table.input_file.ledger.skip_rows("control without an address", len(probes) - len(rows))
    return ProbeManifest(probes.take(rows), controls, lambda row: table.describe_row(int(rows[row])))


def _parse_controls_section(table: _SectionedTable) -> pa.Table | None:
    """The rows below [Controls], which have no header: address, type, a colour for plots, and name."""
    lines = table.controls.decode(errors="replace").splitlines()
    controls = []
    for line in (line for line in lines if not is_blank(line)):
        address, kind, _, name, *_ = [*split_line(line, table.separator), "", "", ""]
        # A genotyping array's control lists its address four times.
        if not re.fullmatch(r"\d{1,10}(:\d+)*", address) or not kind:
            raise EpiduckError(f"{table.name}: the control {line[:60]!r} does not start with an address and a type.")
        controls.append({"address": int(address.partition(":")[0]), "type": kind, "name": name or None})
    return pa.Table.from_pylist(controls, CONTROL_SCHEMA) if controls else None
