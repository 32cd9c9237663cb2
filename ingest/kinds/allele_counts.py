"""Tables of allele counts."""

import re
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from epiduck.common.arrays import Bools, find_run_starts
from epiduck.common.messages import EpiduckError, format_list
from epiduck.ingest.formats.common_alleles import COUNTS, CommonAlleles
from epiduck.ingest.inputs import Input
from epiduck.ingest.kinds.pileups import name_numbered_samples
from epiduck.ingest.protocol import IngestRequest, ReaderOutput
from epiduck.ingest.tabular.cells import INTEGER, TEXT, fold_name, set_column
from epiduck.ingest.tabular.containers import open_table
from epiduck.ingest.tabular.layouts import ColumnLayout, open_layout, parse_aliases, read_layout, select_layout
from epiduck.ingest.tabular.matrices import MatrixColumns, read_matrix
from epiduck.ingest.tabular.rules import RowRule, filter_source

_SNP_PILEUP = ColumnLayout("allele_counts", "chrom pos ref alt File1R File1A")


def read_allele_counts(inputs: list[Input], request: IngestRequest) -> Iterator[ReaderOutput]:
    tables_and_layouts = [open_layout(input_file, "allele_counts", request.options) for input_file in inputs]
    sources = [read_layout(*pair) for pair in tables_and_layouts]
    unharmonised = [
        input_index
        for input_index, (table, _) in enumerate(tables_and_layouts)
        if table.find_column("alt_nucleotide") is not None
        and sources[input_index].attributes.get("sites") != "heterozygous"
    ]
    if unharmonised:
        batches = (
            batch for input_index in unharmonised for batch in read_layout(*tables_and_layouts[input_index]).batches
        )
        alleles = CommonAlleles(map(_add_base_counts, batches), request)
        for input_index in unharmonised:
            sources[input_index] = replace(
                sources[input_index], batches=map(alleles, map(_add_base_counts, sources[input_index].batches))
            )
    return (ReaderOutput("allele_counts", source) for source in sources)


def is_snp_pileup(input_file: Input) -> bool:
    return bool(re.search(rb"(?i)\bFile1R\b", input_file.head))


def read_snp_pileups(inputs: list[Input], request: IngestRequest) -> Iterator[ReaderOutput]:
    """FACETS's snp-pileup has, for each BAM file, the reads of REF (R) and ALT (A), errors (E) and deletions (D)."""
    for input_file in inputs:
        table = open_table(input_file, request.options, _SNP_PILEUP.matches_header)
        select_layout(table, [_SNP_PILEUP])
        count = sum(bool(re.fullmatch(r"file\d+r", fold_name(name))) for name in table.names)
        samples = name_numbered_samples(input_file, count)
        # The ids are resolved, so that `read_matrix` must not apply --sample again.
        input_file.has_explicit_sample = False
        aliases = parse_aliases("chrom pos ref alt")
        columns = MatrixColumns(
            {
                name: (table.find_column(names) or 0, INTEGER if name == "pos" else TEXT)
                for name, names in aliases.items()
            }
        )
        for number, sample in enumerate(samples, 1):
            for value, header in (("ref_count", f"File{number}R"), ("alt_count", f"File{number}A")):
                if (column_index := table.find_column(header)) is None:
                    raise EpiduckError(
                        f"{table.name} has no column {header}. Its columns are: {format_list(table.names, 40)}."
                    )
                columns.add(table, value, sample, column_index)
        source = read_matrix(table, columns, INTEGER)
        source.blocks = ((_fill_pseudo_snps(keys), values) for keys, values in source.blocks)
        yield ReaderOutput("allele_counts", filter_source(source, [_build_repeated_site_rule()]))


def _build_repeated_site_rule() -> RowRule:
    """snp-pileup writes a site again, with other counts, if its VCF has several records there. The first is used."""
    previous: list[pa.Table] = []

    def match_repeats(keys: pa.Table) -> Bools:
        rows = pa.concat_tables([*previous, keys])
        is_repeat = np.ones(len(rows), bool)
        is_repeat[find_run_starts(rows)] = False
        previous[:] = [rows.slice(len(rows) - 1)]
        return is_repeat[len(rows) - len(keys) :] & np.asarray(keys["pos"].is_valid())

    return RowRule("repeated site", match_repeats)


def _fill_pseudo_snps(keys: pa.Table) -> pa.Table:
    """Positions that --pseudo-snps adds for their depth have dots for alleles."""
    for side in ("ref", "alt"):
        keys = set_column(keys, side, keys[side].fill_null("N"))
    return keys


def _add_base_counts(batch: pa.Table) -> pa.Table:
    columns = dict(zip(batch.column_names, batch.columns, strict=True))
    bases = {side: pc.ascii_upper(batch[side]) for side in ("ref", "alt")}
    for base, name in zip("ACGT", COUNTS, strict=True):
        columns[name] = pc.add(*(pc.if_else(pc.equal(bases[side], base), batch[f"{side}_count"], 0) for side in bases))
    return pa.table(columns)
