"""Wide-format tables: a feature id column, then one or more columns per sample."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from epiduck.common.messages import EpiduckError, format_list
from epiduck.ingest.tabular.cells import TEXT, fold_name, is_number
from epiduck.ingest.tabular.delimited import TextTable
from epiduck.ingest.tabular.layouts import ALIASES, reject_unknown_columns
from epiduck.ingest.tabular.rules import RowRule
from epiduck.ingest.tabular.tables import Table
from epiduck.store.format.parts import Values
from epiduck.store.write.sources import LongSource, Source, WideSource

FEATURE_NAMES = f"probe_id {ALIASES['probe_id']} gene gene_id hugo_symbol gene_symbol hybridization_ref mirna_id"
# Columns that describe a feature. Some are numeric, but none is a sample.
_ANNOTATION = frozenset(
    map(
        fold_name,
        f"""{FEATURE_NAMES} chrom {ALIASES["chrom"]} pos position start end strand length width description name symbol
        gene_name gene_type biotype gene_biotype entrez entrez_id entrez_gene_id transcript_id transcript_id(s) mapinfo
        probe_id_a probe_id_b address_a_id address_b_id ucsc_refgene_name genomic_coordinate index build
        id feature genes clone marker snp bin effective_length eff_length""".split(),
    )
)
_ALIGNMENTS = re.compile(
    r"(?:(?:.*/)?(?P<directory>[^/]*)/)?(?P<stem>[^/]*?)(?:[._]?Aligned(?:\.\w+)?\.out|\.sorted)?\.(?:bam|sam|cram)"
)
type KeyColumns = Mapping[str, tuple[int, pa.DataType]]


@dataclass
class MatrixColumns:
    """The key columns of a matrix, and the column index for each value name and sample."""

    keys: KeyColumns
    values: dict[str, dict[str, int]] = field(default_factory=lambda: defaultdict(dict))

    def add(self, table: Table, value: str, sample: str, column_index: int) -> None:
        if self.values[value].setdefault(sample, column_index) != column_index:
            raise EpiduckError(f"{table.name} has more than one column for sample {sample}. Keep one.")


def is_matrix_header(names: Sequence[str]) -> bool:
    """Whether a line is the header of a matrix, by the usual names of its first column."""
    return sum(map(bool, names)) > 1 and any(
        fold_name(name) in map(fold_name, FEATURE_NAMES.split()) for name in names[:2]
    )


def is_annotation(name: str) -> bool:
    return fold_name(name) in _ANNOTATION


def find_feature_column(table: Table) -> int:
    if id_column := table.options.id_column:
        if (column_index := table.find_column(fold_name(id_column))) is None:
            raise EpiduckError(
                f"{table.name} has no column {id_column}. Its columns are: {format_list(table.names, 20)}."
            )
        return column_index
    for name in table.input_file.header_by_column:
        if fold_name(name) in ("probeid", "gene"):
            return table.names.index(name)
    # Row numbers, or the first samples' values, may come before the column that names the features.
    cells = [row[0] for row in table.first_rows if row[0]]
    if table.find_column(f"chrom {ALIASES['chrom']}") == 0:
        return table.find_column(FEATURE_NAMES) or 0
    if not is_annotation(table.names[0]) or fold_name(table.names[0]) == "index":
        if all(map(is_number, cells)) and (column_index := table.find_column(f"{FEATURE_NAMES} name")) is not None:
            return column_index
        if cells and all(map(is_number, cells)) and not all(cell.isdigit() for cell in cells):
            raise EpiduckError(
                f"{table.name}: the first column contains values, such as {cells[0]}. It must contain feature ids."
            )
    return 0


def find_sample_columns(table: Table, used_indices: Sequence[int]) -> dict[int, str]:
    """The columns that are neither keys nor annotation."""
    name_by_index = {
        column_index: name for column_index, name in enumerate(table.names) if column_index not in used_indices
    }
    # Row numbers and alternative feature ids may precede the keys.
    for column_index in range(min(used_indices)):
        if fold_name(name_by_index[column_index]) in ("", "unnamed0") or not any(
            is_number(row[column_index]) for row in table.first_rows if row[column_index:]
        ):
            del name_by_index[column_index]
    # htseq-count leaves the columns of additional attributes unnamed, as it does the ids'.
    for column_index in range(1, len(table.names)):
        cells = [row[column_index] for row in table.first_rows if row[column_index:]]
        if any(table.names[: column_index + 1]) or not cells or all(map(is_number, cells)):
            break
        name_by_index.pop(column_index, None)
    for column_index, name in name_by_index.items():
        if not name and any(row[column_index : column_index + 1] not in ([], [""]) for row in table.first_rows):
            raise EpiduckError(
                f"{table.name}: column {column_index + 1} has values but no name. Name its sample in the header."
            )
    if fraction := next((name for name in name_by_index.values() if re.fullmatch(r"-?0[.,]\d+", name)), None):
        raise EpiduckError(f"{table.name} has no header, only values such as {fraction}. Add one that names samples.")
    name_by_index = {
        column_index: name for column_index, name in name_by_index.items() if name and not is_annotation(name)
    }
    if not name_by_index:
        raise EpiduckError(
            f"{table.name} has no column of values. Its columns are: {format_list(table.names)}. Check its separator."
        )
    if "sampleid" in map(fold_name, table.names) or any(
        re.fullmatch("(sample|patient|subject)(name|id)?", fold_name(name))
        and not any(is_number(row[index]) for row in table.first_rows if row[index:])
        for index, name in name_by_index.items()
    ):
        raise EpiduckError(
            f"{table.name} has a column of sample ids, but lacks the other columns of a long-format table; "
            "its columns are: "
            f"{format_list(table.names)}. A matrix has one row for each feature, and one column for each sample. "
            "For a long table, name its columns with --column NAME=HEADER."
        )
    return name_by_index


def select_plain_columns(table: Table, keys: KeyColumns, value: str, skipped: int = 0) -> MatrixColumns:
    """One column for each sample, after the keys and `skipped` others."""
    columns, used_indices = MatrixColumns(keys), [column_index for column_index, _ in keys.values()]
    names = find_sample_columns(table, [*used_indices, *range(max(used_indices) + 1, max(used_indices) + 1 + skipped)])
    # featureCounts names each sample by the path of its alignments, and the file names may all be the same.
    paths = {column_index: match for column_index, name in names.items() if (match := _ALIGNMENTS.fullmatch(name))}
    stems = {match["stem"] for match in paths.values()}
    part = "stem" if len(stems) == len(paths) and "" not in stems else "directory"
    for column_index, name in names.items():
        columns.add(table, value, (column_index in paths and paths[column_index][part]) or name, column_index)
    return columns


def select_stacked_columns(
    table: Table, keys: KeyColumns, value: str, preferred: str
) -> tuple[MatrixColumns, str] | None:
    """The columns of a two-line header (samples, then quantities, as in Firehose), and the selected quantity."""
    second = table.first_rows[0] if isinstance(table, TextTable) and table.first_rows else []
    if not second or not (is_annotation(second[0]) and fold_name(second[0]) != "id") or any(map(is_number, second)):
        return None
    assert isinstance(table, TextTable)
    labels = [label for label in dict.fromkeys(table.pop_header_rows()[0][1:]) if label]
    candidates = [table.options.value] if table.options.value else preferred.split() + labels * (len(labels) == 1)
    if not (
        label := next(
            (
                second_label
                for name in candidates
                for second_label in labels
                if fold_name(second_label) == fold_name(name)
            ),
            None,
        )
    ):
        raise EpiduckError(f"{table.name} has the values {format_list(labels)}. Choose one with --value.")
    columns = MatrixColumns(keys)
    for column_index in (
        column_index for column_index, second_label in enumerate(second) if column_index and second_label == label
    ):
        columns.add(table, value, table.names[column_index], column_index)
    return columns, label


def select_key_column(table: Table, key: str) -> dict[str, tuple[int, pa.DataType]]:
    return {key: (find_feature_column(table), TEXT)}


def read_matrix(
    table: Table, columns: MatrixColumns, data_type: pa.DataType, rules: Sequence[RowRule] = ()
) -> WideSource:
    samples = list(next(iter(columns.values.values())))
    table.allows_ragged_rows = False
    reject_unknown_columns(table, [*columns.keys, *columns.values])
    selection: dict[str, tuple[int, pa.DataType | None]] = dict(columns.keys)
    for value, index_by_sample in columns.values.items():
        if mismatched := set(samples) ^ set(index_by_sample):
            raise EpiduckError(
                f"{table.name}: only some samples have a column of {value}. Check {format_list(sorted(mismatched))}."
            )
        selection |= {f"{value} {sample}": (index_by_sample[sample], data_type) for sample in samples}

    def to_block(batch: pa.Table) -> tuple[pa.Table, Values]:
        starts = range(len(columns.keys), len(selection), len(samples))
        cells = (_to_row_major(batch.select(range(start, start + len(samples)))) for start in starts)
        return batch.select(list(columns.keys)), dict(zip(columns.values, cells, strict=True))

    def iter_blocks() -> Iterator[tuple[pa.Table, Values]]:
        yield from table.map_batches(to_block, selection, rules)

    if table.input_file.has_explicit_sample and len(samples) > 1:
        raise EpiduckError(
            f"{table.name} contains several samples, so the single sample id {table.input_file.sample} cannot be "
            "applied."
        )
    sample_ids = [str(table.input_file.sample)] if table.input_file.has_explicit_sample else samples
    return WideSource(name=table.name, samples=sample_ids, blocks=iter_blocks(), describe_row=table.describe_row)


def unpivot_single_sample(source: WideSource) -> Source:
    """Convert a single-sample matrix to long format, which the store merges across files much faster."""
    if len(source.samples) > 1:
        return source

    def to_rows(keys: pa.Table, values: Values) -> pa.Table:
        for name, block in values.items():
            keys = keys.append_column(name, pa.array(block[:, 0], from_pandas=True))
        return keys.append_column("sample_id", pa.repeat(source.samples[0], len(keys)))

    batches = (to_rows(*block) for block in source.blocks)
    return LongSource(
        name=source.name,
        batches=batches,
        describe_row=source.describe_row,
        attributes=source.attributes,
        ledger=source.ledger,
    )


def _to_row_major(columns: pa.Table) -> NDArray[Any]:
    [batch] = columns.combine_chunks().to_batches()
    return np.asarray(batch.to_tensor(null_to_nan=True, row_major=True))
