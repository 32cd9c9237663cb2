"""Site-by-sample matrices: genotypes and allele counts from VCF, and genotypes from tables."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from epiduck.common.arrays import Ints
from epiduck.common.messages import EpiduckError, notify
from epiduck.ingest.formats.vcf import VcfFile
from epiduck.ingest.formats.vcf_records import VcfRecords
from epiduck.ingest.formats.vcf_samples import resolve_sample_names
from epiduck.ingest.inputs import Input
from epiduck.ingest.protocol import IngestRequest, ReaderOutput
from epiduck.ingest.tabular.cells import INTEGER, NUMBER, TEXT, find_first, fold_name, set_column
from epiduck.ingest.tabular.containers import open_table
from epiduck.ingest.tabular.layouts import ColumnLayout, find_layout, make_layout_error, parse_aliases, read_layout
from epiduck.ingest.tabular.matrices import MatrixColumns, find_feature_column, find_sample_columns, read_matrix
from epiduck.ingest.tabular.tables import Table
from epiduck.store.format.parts import Values
from epiduck.store.write.sources import WideSource

_SITE = "chrom pos ref alt"
_SITE_NAME = r"^(?P<chrom>.+?)[:_-](?P<pos>\d{1,12})[:_-](?P<ref>[A-Za-z]+)[:_/>-](?P<alt>[A-Za-z]+)(?:_b\d+)?$"


def read_vcf_matrix(inputs: list[Input], request: IngestRequest) -> Iterator[ReaderOutput]:
    for input_file in inputs:
        source = WideSource(name=input_file.name, blocks=())
        vcf = VcfFile(input_file, request)
        if not vcf.samples:
            raise EpiduckError(f"{input_file.name} has no samples. Ingest a sites-only VCF as regions.")
        source.samples, source.describe_row, source.attributes["build"] = (
            resolve_sample_names(vcf),
            vcf.describe_row,
            vcf.build,
        )
        if request.kind == "genotypes":
            source.blocks = _read_vcf_blocks(vcf, _read_dosages, "GT or DS")
        else:
            only_heterozygous = request.options.sites == "heterozygous"
            source.blocks = _read_vcf_blocks(
                vcf, lambda records, only=only_heterozygous: _read_allele_depths(records, only), "AD"
            )
        yield ReaderOutput(request.kind, source)


def _read_vcf_blocks(vcf: VcfFile, read: Callable[..., Values], key: str) -> Iterator[tuple[pa.Table, Values]]:
    def read_block(records: VcfRecords) -> tuple[tuple[pa.Table, Values], Ints]:
        return (_add_ends_to_alleles(records), read(records)), records.record

    has_values, all_variant = False, key == "AD" and len(vcf.samples) == 1 and not vcf.options.sites
    for alleles, values in vcf.map_batches(read_block):
        has_values = has_values or bool(np.isfinite(next(iter(values.values()))).any())
        all_variant = all_variant and np.mean(values["alt_count"] == 0) < 0.02 if len(alleles) else all_variant
        if len(alleles):
            yield alleles, values
    if not vcf.first_line:
        return
    if not has_values:
        raise EpiduckError(f"{vcf.name} has no record with an ALT allele and {key}.")
    if all_variant:
        notify(
            f"{vcf.name} seems to list only the sites where its sample differs from the reference. "
            "For imprinting, ingest it with --sites heterozygous, which keeps its heterozygous calls."
        )


def _add_ends_to_alleles(records: VcfRecords) -> pa.Table:
    """An assay's key has no end, so two structural variants at one start differ by an `alt` such as <DEL>:2000."""
    ends = pa.array(records.compute_symbolic_ends(), from_pandas=True)
    if ends.null_count == len(ends):
        return records.alleles
    qualified = pc.binary_join_element_wise(records.alleles["alt"], ends.cast(INTEGER).cast(TEXT), ":")
    return set_column(records.alleles, "alt", pc.coalesce(qualified, records.alleles["alt"]))


def _read_dosages(records: VcfRecords) -> Values:
    dosage = records.dosage
    if records.find_format_indices("DS") is not None and np.isnan(dosage).any():
        cells = records.select_all_cells()
        if imputed := cells.read_numbers("DS", NUMBER):
            dosage = np.where(np.isnan(dosage), imputed.get_element(cells.number - 1).reshape(dosage.shape), dosage)
    return {"dosage": dosage}


def _read_allele_depths(records: VcfRecords, only_heterozygous: bool) -> Values:
    ref, alt, _ = (values.reshape(-1, records.n_samples) for values in records.select_all_cells().count_reads())
    missing = np.isnan(ref + alt)
    if only_heterozygous:
        # 1/2 is heterozygous too, but not between the reference and either allele.
        alt_copies = np.zeros((records.size, records.n_samples))
        np.add.at(alt_copies, records.record, records.dosage)
        missing |= records.find_carriers()[1] & ~((records.dosage == 1) & (alt_copies[records.record] == 1))
    return {"ref_count": np.where(missing, np.nan, ref), "alt_count": np.where(missing, np.nan, alt)}


def read_genotypes(inputs: list[Input], request: IngestRequest) -> Iterator[ReaderOutput]:
    sites = ColumnLayout("genotypes", _SITE)
    for input_file in inputs:
        table = open_table(input_file, request.options, sites.matches_header)
        if layout := find_layout("genotypes", table.names):
            yield ReaderOutput("genotypes", read_layout(table, layout))
        else:
            yield ReaderOutput("genotypes", _read_genotype_matrix(table, sites.matches_header(table.names)))


def _read_genotype_matrix(table: Table, has_site_columns: bool) -> WideSource:
    """Dosages by sample, after chrom, pos, ref and alt, or after one column of names such as chr1:123:A:G."""
    if "sampleid" in map(fold_name, table.names):
        raise make_layout_error(table, "genotypes")
    keys = {} if has_site_columns else {"site": (find_feature_column(table), TEXT)}
    if has_site_columns:
        column_indices = {
            canonical_name: table.find_column(names) or 0 for canonical_name, names in parse_aliases(_SITE).items()
        }
        keys = {
            canonical_name: (column_index, INTEGER if canonical_name == "pos" else TEXT)
            for canonical_name, column_index in column_indices.items()
        }
    ignored_columns = [
        column_index
        for column_index, name in enumerate(table.names)
        if fold_name(name) in ("id", "rsid", "snp", "variantid", "qual")
    ]
    if has_site_columns and fold_name(table.names[0]) not in ("", "index", "unnamed0"):
        # Sample columns may also precede the site columns.
        ignored_columns.append(-1)
    columns = MatrixColumns(keys)
    for column_index, sample in find_sample_columns(
        table, [column_index for column_index, _ in keys.values()] + ignored_columns
    ).items():
        columns.add(table, "dosage", sample, column_index)
    source = read_matrix(table, columns, NUMBER)

    def parse_sites(blocks: Iterable[tuple[pa.Table, Values]]) -> Iterator[tuple[pa.Table, Values]]:
        row_offset = 0
        for names, values in blocks:
            parts = pc.extract_regex(names["site"], _SITE_NAME)
            if (row := find_first(parts.is_null())) is not None:
                raise EpiduckError(
                    f"{table.name}, {table.describe_row(row_offset + row)}: {names['site'][row]} is not a site such as "
                    "chr1:123:A:G. Use that format, or provide the columns chrom, pos, ref and alt."
                )
            row_offset += len(names)
            sites = pa.Table.from_struct_array(parts)
            yield set_column(sites, "pos", sites["pos"].cast(INTEGER)), values

    return source if has_site_columns else replace(source, blocks=parse_sites(source.blocks))
