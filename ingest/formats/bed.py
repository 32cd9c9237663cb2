"""BED-like formats (0-based, half-open), and how they are distinguished from plain interval tables."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from epiduck.common.messages import EpiduckError
from epiduck.genomics.builds import detect_build
from epiduck.ingest.inputs import Input
from epiduck.ingest.options import Options
from epiduck.ingest.tabular.cells import INTEGER, TEXT, find_first, fold_name
from epiduck.ingest.tabular.containers import open_table
from epiduck.ingest.tabular.delimited import TextTable
from epiduck.ingest.tabular.header import split_line
from epiduck.ingest.tabular.layouts import ColumnLayout, find_layout, make_layout_error, read_layout
from epiduck.ingest.tabular.rules import RowRule
from epiduck.ingest.tabular.tables import ColumnSelection, Table
from epiduck.store.write.sources import LongSource

_BED_SUFFIX = re.compile(r"(?i)\.(bed\d*|bedgraph|bdg|bg|(narrow|broad)peak)(\.txt)?(\.b?gz|\.bz2|\.zst)?$")
_INTERVAL_LAYOUT = ColumnLayout("regions", "chrom start_pos=chromStart end_pos=chromEnd")
_OPTIONAL = {
    "regions": "track name score=dataValue|value|signalValue strand",
    "genes": "gene=gene_name|symbol|name|gene_id gene_id feature strand biotype transcript_id",
}


def _is_record(cells: list[str]) -> bool:
    return len(cells) >= 3 and all(re.fullmatch(r"-?\d[\d,.\s]*([eE]\+?\d+)?", cell) for cell in cells[1:3])


@dataclass(frozen=True)
class BedFile:
    """A headerless BED file. The first three columns are chrom, start and end."""

    table: TextTable

    @property
    def width(self) -> int:
        columns = len(self.table.names)
        return max(
            column_index + 1 for row in self.table.first_rows for column_index, cell in enumerate(row[:columns]) if cell
        )

    @property
    def build(self) -> str | None:
        return detect_build(" ".join(re.findall(r"\bdb=(\S+)", "\n".join(self.table.preamble))))

    def has_format(self, kind: str) -> bool:
        """Whether the file suffix or the track line's type matches the regular expression `kind`."""
        return bool(
            re.search(
                rf"(?im)\.({kind})(\.\w+)?$|\btype=({kind})\b", "\n".join([self.table.name, *self.table.preamble])
            )
        )

    def read_batches(self, others: ColumnSelection) -> Iterator[pa.Table]:
        selection = {"chrom": (0, TEXT), "start_pos": (1, INTEGER), "end_pos": (2, INTEGER)}
        selection |= {
            name: (column_index, kind)
            for name, (column_index, kind) in others.items()
            if column_index < len(self.table.names)
        }

        def match_browser_line(batch: pa.Table) -> pa.Array:
            if find_first(pc.match_substring_regex(batch["chrom"], r"^track\b")) is not None:
                raise EpiduckError(
                    f"{self.table.name} contains more than one track. Save each track in a separate file."
                )
            return pc.match_substring_regex(batch["chrom"], r"^browser\b")

        row_offset = 0
        for batch in self.table.read_batches(selection, [RowRule("browser line", match_browser_line)]):
            if (row := find_first(pc.less(batch["start_pos"], 0))) is not None:
                raise EpiduckError(
                    f"{self.table.name}, {self.table.describe_row(row_offset + row)}: the start is negative."
                )
            row_offset += len(batch)
            yield batch.set_column(1, "start_pos", pc.add(batch["start_pos"], 1))


def open_intervals(input_file: Input, kind: str, options: Options) -> BedFile | LongSource:
    """A headerless file is BED. So is one with a BED suffix, a header starting with #, or a chromStart column."""
    table = open_table(input_file, options, lambda cells: _is_record(cells) or _INTERVAL_LAYOUT.matches_header(cells))
    if isinstance(table, TextTable) and any(
        _INTERVAL_LAYOUT.matches_header(split_line(line, table.separator)) for line in table.preamble[-1:]
    ):
        table = open_table(input_file, options, _INTERVAL_LAYOUT.matches_header)
    if isinstance(table, TextTable) and _is_record(table.names):
        _reject_unknown_header(table)
        table.treat_header_as_row(["chrom"])
        return BedFile(table)
    if not _INTERVAL_LAYOUT.matches_header(table.names) or (
        kind == "genes" and table.find_column("gene gene_name symbol name gene_id") is None
    ):
        raise make_layout_error(table, kind)
    if _is_zero_based(table):
        return read_layout(table, ColumnLayout(kind, _INTERVAL_LAYOUT.required, _OPTIONAL[kind], zero_based=True))
    return read_layout(
        table, find_layout(kind, table.names) or ColumnLayout(kind, _INTERVAL_LAYOUT.required, _OPTIONAL[kind])
    )


def _reject_unknown_header(table: TextTable) -> None:
    """A full row in the preamble is a corrupt interval, or a header whose coordinate convention is unknown."""
    for number, line in enumerate(table.preamble, 1):
        non_empty_cells = [cell for cell in split_line(line, table.separator) if cell]
        if len(non_empty_cells) >= 3 and not re.match(r"#|track\b|browser\b", line):
            raise EpiduckError(
                f"{table.name}, line {number} is neither an interval nor a known header: {line[:60]!r}. "
                "A header must name chrom, start_pos and end_pos; BED files have no header."
            )


def _is_zero_based(table: Table) -> bool:
    names = set(map(fold_name, table.names))
    commented = bool(re.search(rb"(?im)^#\s*chr(om)?\W+start", table.input_file.head))
    return "startpos" not in names and ("chromstart" in names or commented or bool(_BED_SUFFIX.search(table.name)))
