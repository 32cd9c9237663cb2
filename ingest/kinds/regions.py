"""Tracks: BED, bedGraph, peak files, bigWig, bigBed, a VCF of sites, and plain tables."""

import re
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from epiduck.common.arrays import Ints
from epiduck.genomics.chromosomes import normalise_chromosomes
from epiduck.ingest.formats.bed import BedFile, open_intervals
from epiduck.ingest.formats.bigwig import is_bigwig_or_bigbed, read_bigwig_or_bigbed
from epiduck.ingest.formats.vcf import VcfFile, is_vcf
from epiduck.ingest.formats.vcf_records import NumberLists, VcfRecords
from epiduck.ingest.inputs import Input, gather_inputs
from epiduck.ingest.options import Options
from epiduck.ingest.protocol import IngestRequest, ReaderOutput
from epiduck.ingest.tabular.cells import INTEGER, NUMBER, TEXT
from epiduck.ingest.tabular.rules import RowRule, filter_source
from epiduck.store.write.sources import LongSource
from epiduck.udfs.intervals.index import IntervalIndex, Intervals


def read_regions(inputs: list[Input], request: IngestRequest) -> Iterator[ReaderOutput]:
    within = None
    if request.options.within:
        targets = _open_track(gather_inputs(request.options.within)[0], replace(request, options=Options()), None)
        within = IntervalIndex(_to_intervals(pa.concat_tables(targets.batches)))
    for input_file in inputs:
        source = _open_track(input_file, request, within)
        if within:
            rule = RowRule("outside --within", lambda batch: within.count_overlaps(_to_intervals(batch)) == 0)
            source = filter_source(source, [rule])
        yield ReaderOutput("regions", source)


def _open_track(input_file: Input, request: IngestRequest, within: IntervalIndex | None) -> LongSource:
    track = re.sub(r"(?i)\.(bed\d+|bdg|bg|bb|bigbed|(narrow|broad)peak)$", "", input_file.sample or "regions")
    if is_bigwig_or_bigbed(input_file):
        source = read_bigwig_or_bigbed(input_file, within)
    elif is_vcf(input_file):
        vcf = VcfFile(input_file, request)
        source = LongSource(
            name=input_file.name,
            batches=vcf.map_batches(_convert_vcf_records, with_samples=False),
            describe_row=vcf.describe_row,
        )
        source.attributes["build"] = vcf.build
        track = (
            "dbsnp" if vcf.get_meta_values("dbSNP_BUILD_ID") or vcf.get_meta_values("source") == ["dbSNP"] else track
        )
    elif isinstance(opened := open_intervals(input_file, "regions", request.options), BedFile):
        source = LongSource(
            name=input_file.name, batches=_read_bed_regions(opened), describe_row=opened.table.describe_row
        )
        source.attributes["build"] = opened.build
    else:
        return opened
    name = pa.scalar(request.options.track or track)
    source.batches = (batch.append_column("track", pa.repeat(name, len(batch))) for batch in source.batches)
    return source


def _read_bed_regions(bed: BedFile) -> Iterator[pa.Table]:
    if bed.has_format("bedgraph|bdg|bg"):
        return bed.read_batches({"score": (3, NUMBER)})
    columns: dict[str, tuple[int, pa.DataType]] = {"name": (3, TEXT)}
    # Many tools add custom columns after the fourth. A bedGraph is often named .bed.
    numeric = [
        column_index
        for column_index, kind in bed.table.infer_types(range(3, min(bed.width, 7))).items()
        if kind in (INTEGER, NUMBER)
    ]
    for column_index in {6 if bed.has_format("narrowpeak|broadpeak") else 3 if bed.width == 4 else 4} & set(numeric):
        columns["score"] = (column_index, NUMBER)
    if all(row[5:6] in ([], [""], ["."], ["+"], ["-"]) for row in bed.table.first_rows):
        columns["strand"] = (5, TEXT)
    return bed.read_batches(columns)


def _convert_vcf_records(records: VcfRecords) -> tuple[pa.Table, Ints]:
    """A record's interval covers its REF allele, or extends to the end that END or SVLEN gives."""
    fixed, rows = records.fixed, np.arange(records.size)
    last = fixed["pos"].to_numpy() + pc.binary_length(fixed["ref"]).to_numpy() - 1.0
    end = NumberLists.from_text(records.get_info("END"), "END").get_element(0)
    if np.isfinite(end).any():
        # Delly's END is on the other chromosome of a translocation.
        end[np.asarray(pc.match_substring_regex(fixed["alt"].fill_null(""), r"[\[\]]|<(TRA|BND)"))] = np.nan
    np.fmax.at(last, records.record, records.compute_symbolic_ends())
    last = np.fmax(last, end).astype(np.int64)
    return pa.table({"chrom": fixed["chrom"], "start_pos": fixed["pos"], "end_pos": last, "name": fixed["id"]}), rows


def _to_intervals(batch: pa.Table) -> Intervals:
    return Intervals.from_arrow(normalise_chromosomes(batch["chrom"]), batch["start_pos"], batch["end_pos"])
