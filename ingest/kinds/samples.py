"""Sample sheets and clinical tables."""

from collections.abc import Iterator

from epiduck.ingest.formats import gdc, geo
from epiduck.ingest.formats.sheets import is_sheet_header, read_sheet
from epiduck.ingest.inputs import Input
from epiduck.ingest.protocol import IngestRequest, ReaderOutput
from epiduck.ingest.tabular.containers import open_table
from epiduck.ingest.tabular.layouts import read_verbatim


def read_sheets(inputs: list[Input], request: IngestRequest) -> Iterator[ReaderOutput]:
    for input_file in inputs:
        table = open_table(input_file, request.options, is_sheet_header)
        if geo.is_series_matrix(input_file):
            yield from geo.parse_series_sheet(input_file, request.options, table.preamble)
        elif gdc.SHEET.matches_header(table.names):
            yield gdc.build_sample_sheet(input_file, gdc.read_file_list(table))
        elif gdc.MANIFEST.matches_header(table.names):
            yield ReaderOutput("table", read_verbatim(table), request.table or "gdc_manifest")
        else:
            # Under --table, a table of subjects takes the name as a sheet would.
            yield from (ReaderOutput(output.kind, output.source, request.table) for output in read_sheet(table))
