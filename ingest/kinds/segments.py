"""Copy-number segments: log ratios, allele-specific copy numbers, and a caller's own states."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from epiduck.common.arrays import make_contiguous, to_floats
from epiduck.common.messages import EpiduckError
from epiduck.genomics.chromosomes import normalise_chromosomes
from epiduck.ingest.inputs import Input
from epiduck.ingest.kinds.log_ratios import validate_log_ratios
from epiduck.ingest.protocol import IngestRequest, ReaderOutput
from epiduck.ingest.tabular.cells import INTEGER, NUMBER, TEXT, find_first, fold_name, is_number, set_column
from epiduck.ingest.tabular.containers import open_table
from epiduck.ingest.tabular.delimited import TextTable
from epiduck.ingest.tabular.layouts import ColumnLayout, read_layout, select_layout
from epiduck.ingest.tabular.tables import Table
from epiduck.store.write.sources import LongSource

_INTERVAL = """chrom start_pos=Start_Position.bp|Start.bp|chromosome_start
    end_pos=End_Position.bp|End.bp|chromosome_end"""
_MEAN = (
    "seg_mean=segment_mean|seg.CN|mean_log2_copy_ratio|log2_copy_ratio_posterior_50|mean|log2|log2_ratio|cnlr.median"
    "|Median_logR|seg.median.logR|LogR|log_ratio|seg.median"
)
_TOTAL = "total_cn=tcn.em|copy_number|total_copy_number|CNt|modal_total_cn|modal_cn|Tumour_TCN|tcn|tot_cn|cn"
# Some callers list the alleles in either order, so the two are sorted after they are read.
_MAJOR = (
    "major_cn=nMajor|nMaj1_A|Major_Copy_Number|majorAlleleCopyNumber|majorAllelePloidy|Modal_HSCN_2|modal.a2|A_cn|cn1"
)
_MINOR = (
    "minor_cn=nMinor|nMin1_A|Minor_Copy_Number|minorAlleleCopyNumber|minorAllelePloidy|Modal_HSCN_1|modal.a1|B_cn|cn2"
    "|lcn.em|lcn|Tumour_BCN"
)
_MARKERS = (
    "n_markers=num.mark|num_probes|nbrOfLoci|probes|num_points_copy_ratio|markers|num_markers|n_probes|Length.snp"
)
_SAMPLE = "sample_id=ID|Tumor_Sample_Barcode"
_COPY_NUMBERS = ("total_cn", "major_cn", "minor_cn")
_STATE_LABELS = {
    -2: "homd deep_deletion homozygous_deletion",
    -1: "- loss hetd del deletion",
    0: "0 neutral neut normal",
    1: "+ gain dup",
    2: "amp hlamp amplification",
}
_STATES = {label: state for state, labels in _STATE_LABELS.items() for label in labels.split()}
_CALLER_SUFFIX = re.compile(r"(?i)[._](purple\.cnv(\.somatic)?|subclones|copynumber|segments|segtab|segs|cncf)$")


def _define_layout(
    required: str, optional: str = "", marker_columns: str = "", zero_based: bool = False
) -> ColumnLayout:
    optional = f"{_SAMPLE} {_MARKERS} {_MEAN} {_TOTAL} {_MAJOR} {_MINOR} caller_state {optional} {required}"
    types = {"cn": NUMBER, "depth.ratio": NUMBER}
    return ColumnLayout("segments", f"{_INTERVAL} {required}", optional, marker_columns, zero_based, types=types)


LAYOUTS = [
    # CNVkit.
    _define_layout("seg_mean=log2", "cn", marker_columns="gene chromosome log2", zero_based=True),
    # Sequenza.
    _define_layout("total_cn=CNt major_cn=A minor_cn=B", "n_markers=N.ratio depth.ratio"),
    # ichorCNA's .seg.
    _define_layout("seg_mean=median", "n_markers=bins", marker_columns="event bins"),
    _define_layout(_TOTAL),
    _define_layout(f"{_MAJOR} {_MINOR}"),
    _define_layout(_MEAN),
]


def read_segments(inputs: list[Input], request: IngestRequest) -> Iterator[ReaderOutput]:
    overlaps = _OverlapChecker()
    for input_file in inputs:
        table = open_table(input_file, request.options, _is_header)
        if re.search(r"(?i)\.af\.igv\.seg", input_file.name):
            raise EpiduckError(
                f"{input_file.name} has GATK's minor allele fractions, not log ratios. "
                "Ingest the sample's .cr.seg, .called.seg or .modelFinal.seg instead."
            )
        if not _is_header(table.names) and re.search(r"(?i)\.(seg|cbs)(\.|$)", input_file.name):
            _name_columns_by_position(table)
        _prefer_corrected_copy_numbers(table)
        layout = select_layout(table, LAYOUTS)
        if layout is not LAYOUTS[-1] and input_file.sample and not input_file.has_explicit_sample:
            input_file.sample = _CALLER_SUFFIX.sub("", input_file.sample)
        has_states = (index := table.find_column("call")) is not None and all(
            row[index].lower() in _STATES for row in table.first_rows if row[index:] and row[index]
        )
        source = read_layout(table, replace(layout, postprocess=partial(_derive_columns, has_states=has_states)))
        source.batches = overlaps.check_batches(source, source.batches)
        yield ReaderOutput("segments", validate_log_ratios(source, "seg_mean", request.options))


def _is_header(names: list[str]) -> bool:
    return any(layout.matches_header(names) for layout in LAYOUTS)


def _name_columns_by_position(table: Table) -> None:
    """IGV identifies the columns of a .seg file by position. The last is a log ratio unless its name says otherwise."""
    names = table.names
    if len(names) < 5:
        return
    if isinstance(table, TextTable) and is_number(names[2]):
        table.treat_header_as_row(["", "", "", "", "n_markers"][: len(names) - 1])
        table.names[-1] = "seg_mean"
    if all(len(row) > 3 and is_number(row[2]) and is_number(row[3]) for row in table.first_rows):
        for index, name in enumerate(("sample_id", "chrom", "start_pos", "end_pos")):
            if table.find_column(name) is None:
                table.names[index] = name
        if not _is_header(table.names) and re.search(
            r"log(?!10)|lrr|^(seg.*)?(mean|median|value)$", fold_name(table.names[-1])
        ):
            table.names[-1] = "seg_mean"


def _prefer_corrected_copy_numbers(table: Table) -> None:
    """TITAN and ichorCNA cap their states, and give the uncapped copy numbers in further columns."""
    corrected = {"total_cn": "Corrected_Copy_Number", "major_cn": "Corrected_MajorCN", "minor_cn": "Corrected_MinorCN"}
    header_by_column = {name: header for name, header in corrected.items() if table.find_column(header) is not None}
    is_consistent = "major_cn" in header_by_column or table.find_column("major_cn") is None
    if header_by_column and is_consistent and not table.input_file.header_by_column.keys() & corrected.keys():
        table.rename_columns(header_by_column)


def _derive_columns(batch: pa.Table, has_states: bool) -> pa.Table:
    name_by_key = {fold_name(name): name for name in batch.column_names}

    def get_numbers(name: str) -> np.ndarray:
        column = batch[name_by_key[key]] if (key := fold_name(name)) in name_by_key else None
        return np.full(len(batch), np.nan) if column is None or column.type == TEXT else to_floats(column)

    if "depth.ratio" in batch.column_names and "seg_mean" not in batch.column_names:
        ratio = get_numbers("depth.ratio")
        batch = set_column(batch, "seg_mean", pa.array(np.log2(np.where(ratio > 0, ratio, np.nan)), from_pandas=True))
    if has_states and "caller_state" not in batch.column_names:
        label_index = pc.index_in(pc.utf8_lower(batch[name_by_key["call"]].cast(TEXT)), pa.array(_STATES))
        batch = set_column(
            batch, "caller_state", pa.array(_STATES.values(), INTEGER).take(make_contiguous(label_index))
        )
    if set(_COPY_NUMBERS).isdisjoint(batch.column_names):
        return batch
    total, major, minor = map(get_numbers, _COPY_NUMBERS)
    if "bafcount" in name_by_key:
        # PURPLE's estimates are not constrained, and fall slightly below 0 in a homozygous deletion.
        total, major, minor = np.maximum([total, major, minor], 0)
    # Battenberg lists two states for a subclonal segment, in no order of frequency.
    is_second = get_numbers("frac2_A") > get_numbers("frac1_A")
    major, minor = np.where(is_second, [get_numbers("nMaj2_A"), get_numbers("nMin2_A")], [major, minor])
    total = np.where(np.isnan(total), major + minor, total)
    major, minor = np.where(np.isnan(major), total - minor, major), np.where(np.isnan(minor), total - major, minor)
    for name, values in zip(_COPY_NUMBERS, (total, np.maximum(major, minor), np.minimum(major, minor)), strict=True):
        batch = set_column(batch, name, pa.array(values, from_pandas=True))
    return batch


class _OverlapChecker:
    """Refuses segments of one sample that share more than a boundary position, within or across inputs."""

    def __init__(self) -> None:
        self._sources: list[LongSource] = []
        self._keys: list[pa.Table] = []
        self._source_indices: dict[str, list[int]] = defaultdict(list)

    def check_batches(self, source: LongSource, batches: Iterable[pa.Table]) -> Iterator[pa.Table]:
        key_batches = []
        for batch in batches:
            key_batches.append(batch.select(["sample_id", "chrom", "start_pos", "end_pos"]))
            yield batch
        if not key_batches:
            return
        keys, source_index = pa.concat_tables(key_batches), len(self._sources)
        keys = keys.append_column("source", pa.repeat(source_index, len(keys)))
        keys = keys.append_column("row", pa.array(np.arange(len(keys))))
        self._sources.append(source)
        self._keys.append(keys.drop_null() if any(column.null_count for column in keys.columns) else keys)
        related = set[int]()
        for sample in pc.unique(self._keys[-1]["sample_id"]).to_pylist():
            self._source_indices[sample].append(source_index)
            related.update(self._source_indices[sample])
        if related:
            self._reject_overlap(pa.concat_tables(self._keys[index] for index in sorted(related)))

    def _reject_overlap(self, keys: pa.Table) -> None:
        sample, chrom = (make_contiguous(keys[name]).dictionary_encode() for name in ("sample_id", "chrom"))
        chrom_codes = normalise_chromosomes(chrom.dictionary).dictionary_encode().indices.to_numpy()
        group = sample.indices.to_numpy().astype(np.int64) * len(chrom_codes) + chrom_codes[chrom.indices.to_numpy()]
        # Positions are below 2^32, so each sample's chromosome gets its own range of one axis.
        start, end = ((group << 32) + keys[name].to_numpy() for name in ("start_pos", "end_pos"))
        order = np.argsort(start)
        start, end = start[order], end[order]
        furthest_end = np.maximum.accumulate(end)[:-1]
        # The writer handles repeated intervals.
        is_repeat = (start[1:] == start[:-1]) & (end[1:] == end[:-1])
        if (index := find_first((np.minimum(furthest_end, end[1:]) > start[1:]) & ~is_repeat)) is not None:
            first, second = keys.take(np.sort(order[[end[: index + 1].argmax(), index + 1]])).to_pylist()
            locations = [
                f"{self._sources[row['source']].name}, {self._sources[row['source']].describe_row(row['row'])}"
                for row in (first, second)
            ]
            raise EpiduckError(
                f"{locations[1]}: {second['chrom']}:{second['start_pos']}-{second['end_pos']} of {second['sample_id']} "
                f"overlaps the segment in {locations[0]}. A sample has one segmentation; ingest another with --table."
            )
