"""The sample metadata in the preamble of a GEO series matrix."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator

from epiduck.common.messages import EpiduckError
from epiduck.ingest.formats.sheets import read_sheet
from epiduck.ingest.inputs import Input
from epiduck.ingest.options import Options
from epiduck.ingest.protocol import ReaderOutput
from epiduck.ingest.tabular.containers import make_text_table
from epiduck.ingest.tabular.header import split_line
from epiduck.ingest.tabular.tables import Table

# Rows that describe the submission rather than the sample.
_SUBMISSION_FIELDS = re.compile(
    "contact|protocol|processing|status|date|row_count|taxid|supplementary|relation|channel_count"
)


def is_series_matrix(input_file: Input) -> bool:
    return re.search(rb'(?im)^(\xef\xbb\xbf)?"?!(series|sample)_(title|geo_accession)', input_file.head) is not None


def read_embedded_sheet(table: Table) -> Iterator[ReaderOutput]:
    """The sample sheet, if the table is a series matrix."""
    if is_series_matrix(table.input_file):
        if not table.first_rows or table.first_rows[0][0].startswith("!"):
            raise EpiduckError(
                f"{table.name} has no table of values, as is usual for large series. "
                "Ingest it as samples, and take the values from the series' supplementary files."
            )
        yield from parse_series_sheet(table.input_file, table.options, table.preamble)


def parse_series_sheet(input_file: Input, options: Options, lines: Iterable[str]) -> Iterator[ReaderOutput]:
    columns: dict[str, dict[int, str]] = defaultdict(dict)
    for line in lines:
        if not (label := re.match(r'(?i)"?!sample_(\w+)[^\t,;|]*(.)', line)) or _SUBMISSION_FIELDS.search(
            label[1].lower()
        ):
            continue
        for sample_index, cell in enumerate(split_line(line, label[2])[1:]):
            name = label[1].lower()
            # Each cell has its own key, because samples may list their characteristics in different orders.
            if name.startswith("characteristics") and ":" in cell:
                key, _, cell = cell.partition(":")
                name = re.sub(r"\W+", "_", key.strip().lower()).strip("_") + "_ch2" * name.endswith("_ch2")
            name = {"sample_id": "alias", "geo_accession": "sample_id"}.get(name, name.removesuffix("_ch1"))
            if cell := cell.strip():
                columns[name][sample_index] = (
                    f"{columns[name][sample_index]}; {cell}" if sample_index in columns[name] else cell
                )
    if "sample_id" in columns:
        rows = [
            list(columns),
            *([cells.get(sample_index, "") for cells in columns.values()] for sample_index in columns["sample_id"]),
        ]
        yield from read_sheet(make_text_table(input_file, options, rows))
