"""Discrete copy-number calls by gene, from -2 to 2, as GISTIC and cBioPortal write them."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from epiduck.common.arrays import make_contiguous, to_floats
from epiduck.common.messages import EpiduckError
from epiduck.ingest.inputs import Input
from epiduck.ingest.protocol import IngestRequest, ReaderOutput
from epiduck.ingest.tabular.cells import INTEGER, NUMBER, TEXT, find_first, fold_name
from epiduck.ingest.tabular.containers import open_table
from epiduck.ingest.tabular.layouts import ColumnLayout, get_sample_id, parse_aliases, select_layout
from epiduck.ingest.tabular.matrices import (
    MatrixColumns,
    find_feature_column,
    find_sample_columns,
    is_matrix_header,
    read_matrix,
)
from epiduck.ingest.tabular.tables import Table
from epiduck.store.write.sources import LongSource

_LONG = ColumnLayout("gene_copy_number", "gene=hugo_symbol|gene_symbol|symbol|entrez_gene_id state=value")
_GENE_ID = "entrez_gene_id locus_id gene_id"


def read_gene_copy_number(inputs: list[Input], request: IngestRequest) -> Iterator[ReaderOutput]:
    for input_file in inputs:
        table = open_table(
            input_file, request.options, lambda names: is_matrix_header(names) or _LONG.matches_header(names)
        )
        source = LongSource(name=input_file.name, batches=())
        source.batches = _read_calls(table, source)
        yield ReaderOutput("gene_copy_number", source)


def _read_calls(table: Table, source: LongSource) -> Iterator[pa.Table]:
    sample_index = table.find_column(parse_aliases("sample_id")["sample_id"])
    is_long = sample_index is not None or _LONG.matches_header(table.names)
    aliases = parse_aliases(select_layout(table, [_LONG]).required) if is_long else {}
    gene_index = (table.find_column(aliases["gene"]) or 0) if is_long else find_feature_column(table)
    id_index = table.find_column(_GENE_ID)
    keys = {"gene": (gene_index, TEXT), "gene_id": (gene_index if id_index is None else id_index, TEXT)}
    # As in expression, a symbol that stands for several genes gains their ids.
    genes = pa.concat_tables([pa.schema({"gene": TEXT, "gene_id": TEXT}).empty_table(), *table.read_batches(keys)])
    counts = genes.group_by("gene").aggregate([("gene_id", "count_distinct")])
    repeated = make_contiguous(counts["gene"].filter(pc.greater(counts["gene_id_count_distinct"], 1)))

    def name_genes(batch: pa.Table) -> pa.Array:
        qualified = pc.binary_join_element_wise(batch["gene"], batch["gene_id"], "|")
        names = pc.if_else(pc.is_in(batch["gene"], repeated), qualified, batch["gene"])
        return make_contiguous(pc.coalesce(names, batch["gene"], batch["gene_id"]))

    if is_long:
        selection = keys | {"state": (table.find_column(aliases["state"]) or 0, NUMBER)}
        selection |= {} if sample_index is None else {"sample_id": (sample_index, TEXT)}
        source.describe_row = table.describe_row
        blocks = (
            (
                pa.repeat(get_sample_id(table.input_file), len(batch)) if sample_index is None else batch["sample_id"],
                name_genes(batch),
                to_floats(batch["state"]),
            )
            for batch in table.read_batches(selection)
        )
        width = 1
    else:
        columns = MatrixColumns(keys)
        for index, sample in find_sample_columns(table, [index for index, _ in keys.values()]).items():
            if fold_name(sample) != "cytoband":
                columns.add(table, "state", sample, index)
        matrix = read_matrix(table, columns, NUMBER)
        width = len(matrix.samples)
        source.describe_row = lambda row: table.describe_row(row // width)
        blocks = (
            (
                pa.array(matrix.samples).take(np.tile(np.arange(width), len(batch))),
                name_genes(batch).take(np.repeat(np.arange(len(batch)), width)),
                values["state"].ravel(),
            )
            for batch, values in matrix.blocks
        )
    row_offset = 0
    for samples, names, values in blocks:
        # cBioPortal reads -1.5, a partial deletion, as -2.
        states = np.where(values == -1.5, -2, values)
        if (row := find_first(~np.isnan(states) & ~np.isin(states, range(-2, 3)))) is not None:
            raise EpiduckError(
                f"{table.name}, {source.describe_row(row_offset + row)}: {states[row]:g} is not a call from -2 to 2. "
                "Of GISTIC's files, ingest all_thresholded.by_genes.txt."
            )
        row_offset += len(states)
        yield pa.table({"sample_id": samples, "gene": names, "state": pa.array(states, from_pandas=True).cast(INTEGER)})
