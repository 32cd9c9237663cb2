"""Long-format tables. Formats that differ only in their column names are rows of `LAYOUTS`."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import pyarrow as pa
import pyarrow.compute as pc

from epiduck.common.messages import EpiduckError, format_list
from epiduck.genomics.assays import ASSAYS
from epiduck.genomics.builds import detect_build, detect_build_from_contigs
from epiduck.ingest.inputs import Input
from epiduck.ingest.options import Options
from epiduck.ingest.tabular.cells import TEXT, fold_name
from epiduck.ingest.tabular.containers import open_table
from epiduck.ingest.tabular.rules import RowRule
from epiduck.ingest.tabular.tables import Table
from epiduck.store.format.schemas import COLUMN_TYPES, DEFAULT_TABLES
from epiduck.store.write.sources import LongSource

# Identifier columns, which stay text even if every value looks numeric.
_IDENTIFIER = re.compile(
    r"(?i:(^|[\W_])id|barcode|^(gene|probe|chrom|chr|sample|slide|chip|sentrix.*))$|[a-z]I[Dd]$|^$"
)

# Columns that the store adds to rows while it writes them.
_RESERVED_COLUMNS = ("_input", "_row", "_new", "_order", "_side", "file_row_number")

# Alternative column names for all layouts, in order of preference.
ALIASES = {
    "sample_id": "sample sample_name sample_identifier gdc_aliquot gdc_aliquot_id aliquot",
    "chrom": "chromosome chr contig seqnames",
    "pos": "position maploc",
    "start_pos": "start loc.start start_position startpos",
    "end_pos": "end loc.end end_position stop",
    "ref": "ref_allele ref_nucleotide reference_allele",
    "alt": "alt_allele alt_nucleotide",
    "probe_id": "probe id_ref target_id ilmn_id composite_element_ref cpg cpg_id",
}


@dataclass(frozen=True)
class ColumnLayout:
    """Columns are declared as `canonical=alias|alias`. Each also matches its canonical name and its `ALIASES`."""

    kind: str
    required: str
    optional: str = ""
    # Columns that identify this layout.
    marker_columns: str = ""
    # Whether `start_pos`, or else `pos`, is 0-based.
    zero_based: bool = False
    attributes: Mapping[str, str] = field(default_factory=dict)
    # Types of columns outside the kind's schema. The default is text.
    types: Mapping[str, pa.DataType] = field(default_factory=dict)
    # Rules that exclude rows before their cells are converted.
    rules: Sequence[RowRule] = ()
    # A final transformation of each batch. It must preserve row order.
    postprocess: Callable[[pa.Table], pa.Table] | None = None

    def matches_header(self, names: Sequence[str], replaced_names: Sequence[str] = ()) -> bool:
        """A marker column may also be among `replaced_names`, the headers that --column has renamed."""
        folded = set(map(fold_name, names))
        return all(
            folded.intersection(map(fold_name, aliases.split())) for aliases in parse_aliases(self.required).values()
        ) and folded.union(map(fold_name, replaced_names)).issuperset(map(fold_name, self.marker_columns.split()))


def parse_aliases(columns: str) -> dict[str, str]:
    pairs = (column.partition("=") for column in columns.split())
    return {
        canonical_name: f"{canonical_name} {source_names.replace('|', ' ')} {ALIASES.get(canonical_name, '')}"
        for canonical_name, _, source_names in pairs
    }


_SITE, _INTERVAL = "chrom pos ref alt", "chrom start_pos end_pos"
_BASES = "a_count=A c_count=C g_count=G t_count=T"
_HETEROZYGOUS = {"sites": "heterozygous"}

LAYOUTS = [
    # ASEReadCounter, and phASER, which writes the same names.
    ColumnLayout(
        "allele_counts",
        f"{_SITE} ref_count alt_count",
        "sample_id=ID",
        marker_columns="refAllele variantID totalCount",
        attributes=_HETEROZYGOUS,
    ),
    ColumnLayout(
        "allele_counts",
        f"{_SITE} ref_count alt_count",
        marker_columns="contig position refAllele",
        attributes=_HETEROZYGOUS,
    ),
    ColumnLayout("allele_counts", f"{_SITE} ref_count alt_count", _BASES),
    ColumnLayout("genotypes", f"{_SITE} dosage"),
    ColumnLayout("variants", _SITE, "ref_count alt_count vaf somatic"),
    ColumnLayout("methylation", "probe_id beta=beta_value|avg_beta", "depth=coverage detection_p=detection_pval"),
    ColumnLayout("methylation", "probe_id m_value", "depth=coverage detection_p=detection_pval"),
    ColumnLayout("methylation", "probe_id sample_id beta=value|methylation"),
    ColumnLayout("intensities", "probe_id methylated unmethylated"),
    ColumnLayout("expression", "gene=gene_id|gene_symbol|symbol|probe_id value=expression"),
    ColumnLayout("expression", "gene=gene_id|gene_symbol|symbol value=count|counts", attributes={"scale": "counts"}),
    ColumnLayout(
        "spots", "spot red=R green=G red_background=Rb green_background=Gb", "sample_id=array probe_id gene is_control"
    ),
    ColumnLayout("probes", "probe_id", "chrom pos gene snp_distance"),
    ColumnLayout("genes", f"gene=gene_name|symbol {_INTERVAL}", "gene_id feature strand biotype transcript_id"),
    ColumnLayout("regions", _INTERVAL, "track name score strand"),
]


def find_layout(kind: str, names: Sequence[str]) -> ColumnLayout | None:
    return next((layout for layout in LAYOUTS if layout.kind == kind and layout.matches_header(names)), None)


def open_layout(input_file: Input, kind: str, options: Options) -> tuple[Table, ColumnLayout]:
    table = open_table(input_file, options, lambda names: find_layout(kind, names) is not None)
    if not (layout := find_layout(kind, table.names)):
        raise make_layout_error(table, kind)
    return table, layout


def read_plain(input_file: Input, kind: str, options: Options) -> LongSource:
    """Read an input that matches one of the `LAYOUTS` of `kind`."""
    return read_layout(*open_layout(input_file, kind, options))


def read_verbatim(table: Table) -> LongSource:
    table.names[0] = table.names[0] or "row_name"
    return LongSource(
        name=table.name,
        batches=table.read_batches(select_other_columns(table, set(), ())),
        describe_row=table.describe_row,
    )


def select_layout(table: Table, layouts: Sequence[ColumnLayout]) -> ColumnLayout:
    """The first of `layouts` that matches `table`. The error lists the columns that it lacks for the last one."""
    if layout := next((item for item in layouts if item.matches_header(table.names, table.replaced_names)), None):
        return layout
    raise make_layout_error(table, layouts[-1])


def make_layout_error(table: Table, expected: str | ColumnLayout) -> EpiduckError:
    """The error for a header that does not match `expected`: a layout, or the last of a kind's `LAYOUTS`."""
    plain = [layout for layout in LAYOUTS if layout.kind == expected][-1] if isinstance(expected, str) else expected
    kind = plain.kind
    absent = [
        canonical_name
        for canonical_name, names in parse_aliases(plain.required).items()
        if table.find_column(names) is None
    ]
    return EpiduckError(
        f"{table.name} has no column {format_list(absent)}, which {kind.replace('_', '-')} requires. "
        f"Its columns are: {format_list(table.names, 40)}. "
        f"Check the kind, or name the column with --column {(absent or ['NAME'])[0]}=HEADER."
    )


def read_layout(table: Table, layout: ColumnLayout) -> LongSource:
    """The rows of `table` under canonical column names. Non-assay kinds also keep the columns outside `layout`."""
    kind, columns = layout.kind, DEFAULT_TABLES[layout.kind]
    implied = " ".join(name for name in ("sample_id", "build", "scale", "sites") if name in columns)
    selection: dict[str, tuple[int, pa.DataType | None]] = {}
    for canonical_name, names in (
        parse_aliases(implied) | parse_aliases(f"{layout.required} {layout.optional}")
    ).items():
        if (column_index := table.find_column(names)) is not None:
            selection[canonical_name] = (
                column_index,
                layout.types.get(canonical_name) or COLUMN_TYPES[columns.get(canonical_name, "VARCHAR")],
            )
    if kind in ASSAYS:
        reject_unknown_columns(table, [*parse_aliases(f"{layout.required} {layout.optional} {implied}")])
        # An export has all its assay's columns, including empty ones.
        optional_values = {
            selection[name][0]: name
            for name in parse_aliases(layout.optional)
            if name in selection and name in ASSAYS[kind].values
        }
        for column_index in table.find_empty_columns(optional_values):
            del selection[optional_values[column_index]]
    else:
        selection |= select_other_columns(
            table, {column_index for column_index, _ in selection.values()}, [*columns, *selection]
        )
    sample, build = parse_sam_header(table.preamble)
    constants: dict[str, str] = {}
    seen_samples: set[str | None] = set()
    if "sample_id" in columns and ("sample_id" not in selection or table.input_file.has_explicit_sample):
        constants["sample_id"] = get_sample_id(table.input_file, sample)
    if kind == "regions" and "track" not in selection:
        constants["track"] = table.options.track or table.input_file.sample or "regions"
    if kind == "genes" and "feature" not in selection:
        constants["feature"] = "gene"

    def finish_batch(batch: pa.Table) -> pa.Table:
        if layout.zero_based:
            name = "start_pos" if "start_pos" in selection else "pos"
            batch = batch.set_column(batch.column_names.index(name), name, pc.add(batch[name], 1))
        if "sample_id" in selection and table.input_file.has_explicit_sample:
            seen_samples.update(pc.unique(batch["sample_id"]).to_pylist())
            if len(seen_samples) > 1:
                raise EpiduckError(
                    f"{table.name} contains several samples, so the single sample id {table.input_file.sample} cannot "
                    "be "
                    "applied."
                )
            batch = batch.drop_columns("sample_id")
        for name, value in constants.items():
            batch = batch.append_column(name, pa.repeat(pa.scalar(value, TEXT), len(batch)))
        return layout.postprocess(batch) if layout.postprocess else batch

    def iter_batches() -> Iterator[pa.Table]:
        yield from table.map_batches(finish_batch, selection, layout.rules)

    attributes: dict[str, str | None] = {"build": build, **layout.attributes}
    if kind == "allele_counts" and re.search(r"(?i)[._]hets[._]", table.name):
        attributes |= _HETEROZYGOUS
    return LongSource(name=table.name, batches=iter_batches(), describe_row=table.describe_row, attributes=attributes)


def reject_unknown_columns(table: Table, known: Sequence[str]) -> None:
    """Raise if --column names a column outside `known`, since an assay stores no other columns."""
    accepted = {fold_name(alias) for aliases in parse_aliases(" ".join(known)).values() for alias in aliases.split()}
    for name in table.input_file.header_by_column:
        if fold_name(name) not in accepted:
            raise EpiduckError(f"--column names {name}, but {table.name} is read as: {format_list(known, 20)}.")


def select_other_columns(
    table: Table, used_indices: set[int], reserved: Sequence[str]
) -> dict[str, tuple[int, pa.DataType | None]]:
    """The columns outside `used_indices`, under unique names that are not in `reserved`."""
    column_indices = [
        column_index
        for column_index, name in enumerate(table.names)
        if column_index not in used_indices and (name or table.unnamed_columns)
    ]
    kinds = table.infer_types(
        column_index
        for column_index in column_indices
        if not table.names[column_index] or not _IDENTIFIER.search(table.names[column_index])
    )
    used, others = {name.lower() for name in (*reserved, *_RESERVED_COLUMNS)}, {}
    for column_index in column_indices:
        kind = kinds.get(column_index, TEXT)
        if table.names[column_index] or kind != pa.null():
            name = base = table.names[column_index] or f"column_{column_index + 1}"
            copies = 1
            while name.lower() in used:
                copies += 1
                name = f"{base}_{copies}"
            used.add(name.lower())
            others[name] = (column_index, kind)
    return others


def get_sample_id(input_file: Input, embedded_id: str | None = None) -> str:
    """The id for an input without a sample column: the explicit one, else `embedded_id`, else the file stem."""
    if not (sample := input_file.sample if input_file.has_explicit_sample else embedded_id or input_file.sample):
        raise EpiduckError(f"{input_file.name} has no column sample_id. Add one, or name the sample with --sample.")
    return sample


def parse_sam_header(lines: Sequence[str]) -> tuple[str | None, str | None]:
    """The sample and the build in the @RG and @SQ lines that GATK writes above its tables."""
    text = "\n".join(line.replace('"', "") for line in lines if line.lstrip('"').startswith(("@RG", "@SQ")))
    sample, assembly = re.search(r"\bSM:([^\t\n]+)", text), re.search(r"\bAS:(\S+)", text)
    contigs = ((name, int(length)) for name, length in re.findall(r"SN:(\w+)\WLN:(\d+)", text))
    return sample[1].strip(",; ") if sample else None, detect_build_from_contigs(contigs) or (
        assembly and detect_build(assembly[1])
    )
