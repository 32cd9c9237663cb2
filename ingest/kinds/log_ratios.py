"""Per-marker log ratios, and the validation that they share with segments."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa

from epiduck.common.arrays import Floats, count_occurrences, make_contiguous, to_floats
from epiduck.common.messages import EpiduckError, format_list
from epiduck.genomics.chromosomes import normalise_chromosomes
from epiduck.ingest.inputs import Input
from epiduck.ingest.options import Options, validate_choice
from epiduck.ingest.protocol import IngestRequest, ReaderOutput
from epiduck.ingest.tabular.cells import INTEGER, NUMBER, TEXT, set_column
from epiduck.ingest.tabular.containers import open_table
from epiduck.ingest.tabular.layouts import ColumnLayout, parse_aliases, read_layout, select_layout
from epiduck.ingest.tabular.matrices import MatrixColumns, read_matrix, select_plain_columns
from epiduck.ingest.tabular.tables import Table
from epiduck.store.format.parts import Values
from epiduck.store.write.numbering import FeatureEncoder
from epiduck.store.write.sources import LongSource, Source, WideSource

LAYOUTS = [
    # CNVkit's bins.
    ColumnLayout("log_ratios", "chrom pos=start log2_ratio=log2", marker_columns="gene end", zero_based=True),
    ColumnLayout(
        "log_ratios", "chrom pos=start log2_ratio=log2|log_ratio|log2_copy_ratio|logR|LRR|log_r_ratio", "marker"
    ),
]
# CNVkit writes about -20 for a bin with no reads, and itself treats any value below this as one.
MIN_LOG2_RATIO = -15
# Log ratios lie on both sides of 0. This many values with almost none below 0, and such a mean, are something else.
_MIN_CHECKED_VALUES, _MIN_NEGATIVE_FRACTION, _MAX_POSITIVE_MEAN = 50, 0.001, 0.3
_SAMPLE_LOG_RATIO = re.compile(r"(?i)(.+)[._ ](log.?r(.?ratio)?|lrr)")
_OTHER_QUANTITY = re.compile(r"(?i)(counts?|coverage|depth|reads|baf|allele.?freq\w*|ratio|copy.?number|\bgc|weight)$")


def read_log_ratios(inputs: list[Input], request: IngestRequest) -> Iterator[ReaderOutput]:
    def is_header(names: list[str]) -> bool:
        return any(layout.matches_header(names) for layout in LAYOUTS)

    for input_file in inputs:
        if re.search(r"(?i)\.cnn(\.gz)?$", input_file.name):
            raise EpiduckError(f"{input_file.name} has CNVkit's raw coverage, not log ratios. Ingest the .cnr file.")
        table = open_table(input_file, request.options, is_header)
        chrom, pos = map(table.find_column, parse_aliases("chrom=chrs pos=start").values())
        source: Source
        if is_header(table.names) or chrom is None or pos is None:
            source = read_layout(table, select_layout(table, LAYOUTS))
            source = replace(source, batches=map(_MarkerNumberer(), source.batches))
        else:
            source = _add_marker_numbers(read_matrix(table, _select_sample_columns(table, chrom, pos), NUMBER))
        yield ReaderOutput("log_ratios", validate_log_ratios(source, "log2_ratio", request.options))


def _select_sample_columns(table: Table, chrom: int, pos: int) -> MatrixColumns:
    """The columns named like `S1.Log R Ratio`, as by GenomeStudio and ichorCNA, or else all that are not keys."""
    columns = MatrixColumns({"chrom": (chrom, TEXT), "pos": (pos, INTEGER)})
    for column_index, name in enumerate(table.names):
        if match := _SAMPLE_LOG_RATIO.fullmatch(name):
            columns.add(table, "log2_ratio", match[1], column_index)
    if columns.values:
        return columns
    if quantities := [name for name in table.names if _OTHER_QUANTITY.search(name) and "log" not in name.lower()]:
        raise EpiduckError(
            f"{table.name}: the column {quantities[0]} is not a sample's log ratios. Its columns are: "
            f"{format_list(table.names, 40)}. If one has log ratios, name it with --column log2_ratio=HEADER."
        )
    return select_plain_columns(table, columns.keys, "log2_ratio")


def validate_log_ratios[S: Source](source: S, column: str, options: Options) -> S:
    """Convert `column` to log2, with no-coverage values missing. Without --scale, refuse other quantities."""
    if options.scale is None and "log10" in source.name.lower().rpartition("/")[2]:
        raise EpiduckError(
            f"{source.name}: the name suggests log10 ratios, which cannot be verified from the values. "
            "Pass --scale log10 to convert them, or --scale log2 if they are log2 already."
        )
    factor = np.log2(10) if validate_choice("scale", options.scale or "log2", ("log2", "log10")) == "log10" else 1.0
    # The count of values, the count of negative ones, and their sum.
    totals = np.zeros(3)

    def convert_values(values: Floats) -> Floats:
        values = values * factor
        is_valid = (values >= MIN_LOG2_RATIO) & (values < np.inf)
        values[~is_valid] = np.nan
        totals[:] += np.count_nonzero(is_valid), np.count_nonzero(values < 0), values.sum(where=is_valid)
        return values

    def check_totals() -> None:
        count, negative_count, total = totals
        is_one_sided = negative_count < _MIN_NEGATIVE_FRACTION * count and total > _MAX_POSITIVE_MEAN * count
        if options.scale is None and count >= _MIN_CHECKED_VALUES and is_one_sided:
            raise EpiduckError(
                f"{source.name}: {column} has mean {total / count:.3g} and {negative_count:.0f} negative values in "
                f"{count:,.0f}, as allele fractions, coverage or linear ratios do. If it is log2, pass --scale log2."
            )

    def iter_blocks(blocks: Iterable[tuple[pa.Table, Values]]) -> Iterator[tuple[pa.Table, Values]]:
        for keys, values in blocks:
            yield keys, {column: convert_values(values[column])}
        check_totals()

    def iter_batches(batches: Iterable[pa.Table]) -> Iterator[pa.Table]:
        for batch in batches:
            if column in batch.column_names:
                batch = set_column(batch, column, pa.array(convert_values(to_floats(batch[column])), from_pandas=True))
            yield batch
        check_totals()

    if isinstance(source, WideSource):
        source.blocks = iter_blocks(source.blocks)
    elif isinstance(source, LongSource):
        source.batches = iter_batches(source.batches)
    return source


def _add_marker_numbers(source: WideSource) -> WideSource:
    number = _MarkerNumberer()
    return replace(source, blocks=((number(keys), values) for keys, values in source.blocks))


class _MarkerNumberer:
    """Numbers each sample's markers at one position from 1, in input order."""

    def __init__(self) -> None:
        self._positions = FeatureEncoder(pa.schema({"chrom": TEXT, "pos": INTEGER}).empty_table())
        self._seen: dict[str, np.ndarray] = {}

    def __call__(self, batch: pa.Table) -> pa.Table:
        if "marker" in batch.column_names:
            return batch
        # Rows without a position get a placeholder key here; the checks reject them later.
        keys = {"chrom": normalise_chromosomes(batch["chrom"].fill_null("")), "pos": batch["pos"].fill_null(0)}
        position, marker = self._positions.encode_keys(pa.table(keys)), np.empty(len(batch), np.int64)
        names = batch["sample_id"].fill_null("") if "sample_id" in batch.column_names else pa.repeat("", len(batch))
        samples = make_contiguous(names).dictionary_encode()
        sample_index = samples.indices.to_numpy()
        groups = np.split(np.argsort(sample_index, kind="stable"), np.cumsum(np.bincount(sample_index))[:-1])
        for sample, rows in zip(samples.dictionary.to_pylist(), groups, strict=True):
            seen, position_index = self._seen.get(sample, np.zeros(0, np.int32)), position[rows]
            seen = self._seen[sample] = np.pad(seen, (0, len(self._positions) - len(seen)))
            marker[rows] = seen[position_index] + count_occurrences(position_index, rows)
            seen[position_index] = marker[rows]
        return batch.append_column("marker", pa.array(marker))
