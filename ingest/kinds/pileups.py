"""Allele counts from samtools' pileups, and directly from BAM and CRAM files."""

import os
import re
import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
lazy import pysam

from epiduck.common.messages import EpiduckError, format_list, notify
from epiduck.common.parallel import parallel_map
from epiduck.genomics.builds import detect_build_from_contigs
from epiduck.genomics.chromosomes import normalise_chromosome
from epiduck.ingest.formats.common_alleles import CommonAlleles, read_stored_sites
from epiduck.ingest.formats.pileup import Pileup, SnpList, read_snps
from epiduck.ingest.inputs import Input, make_read_error
from epiduck.ingest.protocol import IngestRequest, ReaderOutput
from epiduck.ingest.tabular.layouts import get_sample_id
from epiduck.store.write.sources import LongSource

_PILEUP_LINE = re.compile(rb"(?:\xef\xbb\xbf)?\s*[^\s#]\S*\t\d+\t[A-Za-z*]\t\d+\t[^\s\d]\S*(?:\t|\Z)")

# pysam's samtools redirects the process's standard streams, so each file runs in a subprocess.
# The index first selects the reads that overlap a SNP, so that mpileup skips all others.
_SAMTOOLS = """import sys, pysam
alignments, sites, reads, pileup, reference, *qualities = sys.argv[1:]
genome = ["-T", reference] if reference else []
try:
    pysam.view("-M", "-L", sites, "-1", "-o", reads, *genome, alignments, catch_stdout=False)
    bases = ["-f", reference] if reference else []
    pysam.mpileup("-B", "-d", "0", "-l", sites, *bases, *qualities, "-o", pileup, reads, catch_stdout=False)
except pysam.SamtoolsError as error:
    sys.exit(error.value.partition("stderr=")[2])"""


def is_pileup(input_file: Input) -> bool:
    return bool(_PILEUP_LINE.match(input_file.head))


def is_alignment_file(input_file: Input) -> bool:
    return input_file.head.startswith((b"BAM\x01", b"CRAM"))


def name_numbered_samples(input_file: Input, count: int) -> list[str]:
    """The ids of a file whose samples have only an order: those of --sample, or the file's name and a number."""
    name = get_sample_id(input_file)
    samples = [item.strip() for item in name.split(",")] if input_file.has_explicit_sample else [name]
    if count > 1 and not input_file.has_explicit_sample:
        samples = [f"{name}_{number}" for number in range(1, count + 1)]
        notify(
            f"{input_file.name} has no sample ids, so {format_list(samples, 3)} are used. Set them with --sample A,B."
        )
    if len(set(samples)) != count:
        raise EpiduckError(
            f"{input_file.name} has {count} samples. Pass {count} distinct comma-separated ids to --sample."
        )
    return samples


def read_pileups(inputs: list[Input], request: IngestRequest) -> Iterator[ReaderOutput]:
    snps = read_snps(request.options.snps, request) if request.options.snps else None
    opened = []
    for input_file in inputs:
        pileup = Pileup(input_file, request, snps)
        count, stride = pileup.detect_shape()
        samples = name_numbered_samples(input_file, count)
        opened.append((pileup, samples, stride))
    sources = [pileup.make_source(samples, stride) for pileup, samples, stride in opened]
    if not snps and (len(inputs) > 1 or read_stored_sites(request)):
        alleles = CommonAlleles(
            (batch for item, names, step in opened for batch in item.read_batches(names, step)), request
        )
        for source in sources:
            source.batches = map(alleles, source.batches)
    return (ReaderOutput("allele_counts", source) for source in sources)


def read_alignments(inputs: list[Input], request: IngestRequest) -> Iterator[ReaderOutput]:
    if not request.options.snps:
        raise EpiduckError(
            f"{inputs[0].name} contains alignments. Specify the sites to count with --snps FILE (a VCF or a table)."
        )
    snps = read_snps(request.options.snps, request)
    headers = [_read_alignment_header(input_file, request, snps) for input_file in inputs]
    tasks = [(input_file, contigs) for input_file, (_, _, contigs) in zip(inputs, headers, strict=True)]
    pileup_paths = parallel_map(partial(_run_mpileup, request, snps), tasks, "Counting alleles")

    def iter_batches(input_file: Input, sample: str) -> Iterator[pa.Table]:
        # The store reads its sources in order, so the next pileup is this file's.
        path = next(pileup_paths)
        yield from Pileup(Input(input_file.name, path), request, snps).read_batches([sample], 3)
        path.unlink()

    for input_file, (sample, build, _) in zip(inputs, headers, strict=True):
        attributes = {"sites": "all", "build": build}
        yield ReaderOutput(
            "allele_counts",
            LongSource(name=input_file.name, batches=iter_batches(input_file, sample), attributes=attributes),
        )


def _read_alignment_header(
    input_file: Input, request: IngestRequest, snps: SnpList
) -> tuple[str, str | None, dict[str, str]]:
    """The sample, the build, and the file's own name for each chromosome that has SNPs."""
    reference = request.options.reference
    if input_file.head.startswith(b"CRAM") and not reference:
        raise EpiduckError(
            f"{input_file.name} is CRAM, which requires its reference genome. Pass it with --reference FASTA."
        )
    try:
        with pysam.AlignmentFile(
            str(input_file.path), reference_filename=str(reference) if reference else None
        ) as file:
            indexed, lengths = file.has_index(), dict(zip(file.references, file.lengths, strict=True))
            samples = sorted({group["SM"] for group in file.header.to_dict().get("RG", []) if "SM" in group})
    except (OSError, ValueError) as error:
        raise make_read_error(input_file.name, error) from None
    if not indexed:
        raise EpiduckError(f"{input_file.name} has no index. Create one with: samtools index {input_file.name}")
    if len(samples) > 1 and not input_file.has_explicit_sample:
        raise EpiduckError(
            f"{input_file.name} contains reads of the samples {format_list(samples)}. "
            "Split it with samtools split, or pool them with --sample."
        )
    snp_chromosomes = set(snps.sites["chrom"].unique().to_pylist())
    contigs = {normalise_chromosome(name): name for name in lengths if normalise_chromosome(name) in snp_chromosomes}
    if not contigs:
        raise EpiduckError(
            f"{input_file.name} has none of the chromosomes of --snps ({format_list(sorted(snp_chromosomes), 3)})."
        )
    _check_same_genome(input_file.name, lengths, f"--snps {request.options.snps}", snps.contig_lengths, snps.build)
    if reference:
        try:
            with pysam.FastaFile(str(reference)) as genome:
                genome_lengths = dict(zip(genome.references, genome.lengths, strict=True))
        except (OSError, ValueError) as error:
            raise make_read_error(str(reference), error) from None
        _check_same_genome(input_file.name, lengths, f"--reference {reference}", genome_lengths)
        if absent := [name for name in contigs.values() if name not in genome_lengths]:
            raise EpiduckError(f"--reference {reference} lacks {input_file.name}'s contigs {format_list(absent, 3)}.")
    build = detect_build_from_contigs(lengths.items()) or snps.build
    return get_sample_id(input_file, samples[0] if samples else None), build, contigs


def _check_same_genome(
    name: str, lengths: dict[str, int], other_name: str, other_lengths: dict[str, int], other_build: str | None = None
) -> None:
    build = detect_build_from_contigs(lengths.items())
    other_build = other_build or detect_build_from_contigs(other_lengths.items())
    if build and other_build and build != other_build:
        raise EpiduckError(f"{name} is aligned to {build}, but {other_name} is on {other_build}. Use the same build.")
    length_by_chromosome = {normalise_chromosome(contig): length for contig, length in other_lengths.items()}
    for contig, length in lengths.items():
        chromosome = normalise_chromosome(contig)
        # hg19 and GRCh37 differ only in their mitochondrial sequence.
        if chromosome != "chrM" and (other_length := length_by_chromosome.get(chromosome, length)) != length:
            raise EpiduckError(
                f"{contig} has {length:,} bases in {name}, but {other_length:,} in {other_name}. Use the same build."
            )


def _run_mpileup(request: IngestRequest, snps: SnpList, task: tuple[Input, dict[str, str]]) -> Path:
    (input_file, contigs), options = task, request.options
    sites, reads, pileup = (
        request.change.allocate_file().with_suffix(suffix) for suffix in (".bed", ".bam", ".pileup")
    )
    contig_names = pa.array(contigs.values()).take(pc.index_in(snps.sites["chrom"], pa.array(contigs)))
    start, end = (column.cast(pa.string()) for column in (pc.subtract(snps.sites["pos"], 1), snps.sites["pos"]))
    sites.write_text(
        "\n".join(pc.binary_join_element_wise(contig_names, start, end, "\t").drop_null().to_pylist()) + "\n"
    )
    min_base_quality = 13 if options.min_base_quality is None else options.min_base_quality
    qualities = ["-Q", str(min_base_quality), "-q", str(options.min_mapping_quality or 0)]
    assert input_file.path
    arguments = [
        input_file.path.absolute(),
        sites,
        reads,
        pileup,
        options.reference.absolute() if options.reference else "",
    ]
    # An empty search path keeps htslib from fetching a CRAM's genome over the network.
    environment = os.environ | {"REF_PATH": os.devnull}
    command = [sys.executable, "-P", "-c", _SAMTOOLS, *map(str, arguments), *qualities]
    process = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    reads.unlink(missing_ok=True)
    if process.returncode:
        raise EpiduckError(f"{input_file.name} cannot be read: {' '.join(process.stderr.split())[:300]}")
    if not pileup.stat().st_size:
        raise EpiduckError(f"{input_file.name} has no read at any SNP of --snps. Check that both use the same build.")
    return pileup
