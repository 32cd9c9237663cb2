"""The table of readers. To add a format, write a reader function and list it in `_READERS`.

A format that differs from a plain table only in its column names needs a `ColumnLayout` instead.
"""

from collections.abc import Callable
from dataclasses import dataclass

from epiduck.ingest.inputs import Input
from epiduck.ingest.protocol import ReaderFunction
lazy from epiduck.ingest.formats.vcf import is_vcf
lazy from epiduck.ingest.kinds.allele_counts import is_snp_pileup, read_allele_counts, read_snp_pileups
lazy from epiduck.ingest.kinds.expression import read_expression, read_spots
lazy from epiduck.ingest.kinds.gene_copy_number import read_gene_copy_number
lazy from epiduck.ingest.kinds.genes import read_genes
lazy from epiduck.ingest.kinds.genotypes import read_genotypes, read_vcf_matrix
lazy from epiduck.ingest.kinds.idat import is_idat_input, read_idats
lazy from epiduck.ingest.kinds.log_ratios import read_log_ratios
lazy from epiduck.ingest.kinds.methylation import read_methylation
lazy from epiduck.ingest.kinds.pedigree import read_pedigrees
lazy from epiduck.ingest.kinds.pileups import is_alignment_file, is_pileup, read_alignments, read_pileups
lazy from epiduck.ingest.kinds.plain import read_any_table, read_rows
lazy from epiduck.ingest.kinds.probes import read_probes
lazy from epiduck.ingest.kinds.regions import read_regions
lazy from epiduck.ingest.kinds.samples import read_sheets
lazy from epiduck.ingest.kinds.segments import read_segments
lazy from epiduck.ingest.kinds.variants import read_variants


@dataclass(frozen=True)
class Reader:
    """`read` is called once, with all the inputs that `accepts` matches. Without `accepts`, it takes any input."""

    read: ReaderFunction
    accepts: Callable[[Input], bool] | None = None


# Each entry is a function, so that an ingest imports only the modules of its own kind.
_READERS: dict[str, Callable[[], list[Reader]]] = {
    "allele_counts": lambda: [
        Reader(read_pileups, is_pileup),
        Reader(read_alignments, is_alignment_file),
        Reader(read_vcf_matrix, is_vcf),
        Reader(read_snp_pileups, is_snp_pileup),
        Reader(read_allele_counts),
    ],
    "expression": lambda: [Reader(read_expression)],
    "gene_copy_number": lambda: [Reader(read_gene_copy_number)],
    "genes": lambda: [Reader(read_genes)],
    "genotypes": lambda: [Reader(read_vcf_matrix, is_vcf), Reader(read_genotypes)],
    "idat": lambda: [Reader(read_idats, is_idat_input)],
    "intensities": lambda: [Reader(read_rows)],
    "log_ratios": lambda: [Reader(read_log_ratios)],
    "methylation": lambda: [Reader(read_methylation)],
    "pedigree": lambda: [Reader(read_pedigrees)],
    "probes": lambda: [Reader(read_probes)],
    "regions": lambda: [Reader(read_regions)],
    "samples": lambda: [Reader(read_sheets)],
    "segments": lambda: [Reader(read_segments)],
    "spots": lambda: [Reader(read_spots)],
    "subjects": lambda: [Reader(read_sheets)],
    "table": lambda: [Reader(read_any_table)],
    "variants": lambda: [Reader(read_variants)],
}


def get_readers(kind: str) -> list[Reader]:
    """The readers of `kind`, in the order that they are tried on each input."""
    return _READERS[kind]()
