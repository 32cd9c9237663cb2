"""Kinds that need no format-specific handling: intensities and arbitrary tables."""

import re
from collections.abc import Iterator

from epiduck.common.messages import EpiduckError
from epiduck.ingest.inputs import Input
from epiduck.ingest.protocol import IngestRequest, ReaderOutput
from epiduck.ingest.tabular.containers import open_table
from epiduck.ingest.tabular.layouts import read_plain, read_verbatim


def read_rows(inputs: list[Input], request: IngestRequest) -> Iterator[ReaderOutput]:
    for input_file in inputs:
        yield ReaderOutput(request.kind, read_plain(input_file, request.kind, request.options))


def read_any_table(inputs: list[Input], request: IngestRequest) -> Iterator[ReaderOutput]:
    if not request.table:
        raise EpiduckError("The kind table requires a table name. Pass one with --table.")
    for input_file in inputs:
        yield ReaderOutput("table", read_verbatim(open_table(input_file, request.options, _is_commented_header)))


def _is_commented_header(names: list[str]) -> bool:
    """Whether `names` is a header whose first name has a # prefix, as in #chrom."""
    return len(names) > 1 and all(names) and re.fullmatch(r"#[^\W\d]\S*", names[0]) is not None
