"""Expression from arrays and from sequencing."""

import re
from collections.abc import Iterator
from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc

from epiduck.common.arrays import make_contiguous
from epiduck.common.messages import EpiduckError, format_list, notify
from epiduck.ingest.formats import agilent, geo
from epiduck.ingest.inputs import Input
from epiduck.ingest.protocol import IngestRequest, ReaderOutput
from epiduck.ingest.scales import apply_expression_scale, make_discrete_calls_error
from epiduck.ingest.tabular.cells import INTEGER, NUMBER, TEXT, fold_name, is_number
from epiduck.ingest.tabular.containers import open_table
from epiduck.ingest.tabular.delimited import TextTable
from epiduck.ingest.tabular.layouts import (
    ColumnLayout,
    find_layout,
    get_sample_id,
    make_layout_error,
    parse_aliases,
    read_layout,
    read_plain,
)
from epiduck.ingest.tabular.matrices import (
    MatrixColumns,
    is_annotation,
    is_matrix_header,
    read_matrix,
    select_key_column,
    select_plain_columns,
    select_stacked_columns,
    unpivot_single_sample,
)
from epiduck.ingest.tabular.repeated_genes import rename_repeated_genes
from epiduck.ingest.tabular.rules import RowRule
from epiduck.ingest.tabular.tables import Table
from epiduck.store.format.parts import Values
from epiduck.store.write.sources import Source, WideSource

# Value column names and their scales, in order of preference. --value overrides the choice.
_VALUES = {
    **dict.fromkeys(("unstranded", "raw_count", "raw_counts", "read_count", "expected_count"), "counts"),
    **dict.fromkeys(("NumReads", "est_counts", "stranded_first", "stranded_second"), "counts"),
    **dict.fromkeys(("normalized_count", "TPM", "tpm_unstranded", "FPKM", "fpkm_unstranded", "RPKM"), "linear"),
    **dict.fromkeys(("fpkm_uq_unstranded", "scaled_estimate", "reads_per_million_miRNA_mapped"), "linear"),
}
_SCALES = {fold_name(name): scale for name, scale in _VALUES.items()}
# The totals that htseq-count and STAR list among the genes.
_SUMMARY = (
    r"^(__.*|(?i:(grand )?total)|N_(unmapped|multimapping|noFeature|ambiguous)"
    r"|no_feature|ambiguous|too_low_aQual|not_aligned|alignment_not_unique)$"
)
_RULES = [RowRule("totals", lambda batch: pc.match_substring_regex(batch["gene"], _SUMMARY))]
_DATE = r"^(\d\d?-(Mar|Sep|Dec|Oct)|(Mar|Sep|Dec|Oct)-\d\d|\d{4}-\d\d-\d\d)$"
_DISCRETE_CALLS = re.compile(r"(?i)(^|/)(all_thresholded\.by_genes|data_cna)\.[^/]*$")
# A quantifier's gene counts or main table, and the other output in its directory that is not read with it.
_MAIN_OUTPUTS = {
    r"quant\.sf(\.gz)?": r".*",
    r"abundance\.tsv(\.gz)?": r".*",
    r".*ReadsPerGene\.out\.tab(\.gz)?": r".*\.out\..*",
    r".*\.genes\.results(\.gz)?": r".*\.(isoforms\.results(\.gz)?|bam|stat/.*)",
}
_STAR = ["gene_id", "unstranded", "stranded_first", "stranded_second"]


def read_expression(inputs: list[Input], request: IngestRequest) -> Iterator[ReaderOutput]:
    for input_file in _select_quantifications(inputs):
        table = open_table(input_file, request.options, _is_known_header)
        if not request.options.scale and _DISCRETE_CALLS.search(input_file.name):
            raise make_discrete_calls_error(input_file.name)
        yield from geo.read_embedded_sheet(table)
        _name_columns(table)
        source: Source
        if agilent.is_agilent_header(table.names):
            source = agilent.read_agilent_expression(table)
        elif layout := find_layout("expression", table.names):
            source = _read_value_column(table, layout)
        elif (
            table.find_column("sample_id") is not None
            and (column_index := table.find_column(_get_value_aliases(table))) is not None
        ):
            scale = (
                {"scale": _SCALES[fold_name(table.names[column_index])]}
                if fold_name(table.names[column_index]) in _SCALES
                else {}
            )
            columns = f"gene=gene_id|gene_symbol|symbol value={fold_name(table.names[column_index])}"
            layout = ColumnLayout("expression", columns, attributes=scale, rules=_RULES)
            if not layout.matches_header(table.names):
                raise make_layout_error(table, "expression")
            source = read_layout(table, layout)
        else:
            source = unpivot_single_sample(_read_expression_matrix(table))
        yield ReaderOutput("expression", apply_expression_scale(source, request.options))


def _select_quantifications(inputs: list[Input]) -> list[Input]:
    """Exclude the files of an expanded directory that accompany a quantifier's main output."""
    expanded = {item: item.path for item in inputs if item.from_directory and item.path}
    excluded: set[Input] = set()
    for main, other in _MAIN_OUTPUTS.items():
        directories = {path.parent for path in expanded.values() if re.fullmatch(main, path.name)}
        for item, path in expanded.items() if directories else ():
            relative_paths = (path.relative_to(parent).as_posix() for parent in path.parents if parent in directories)
            if not re.fullmatch(main, path.name) and any(re.fullmatch(other, name) for name in relative_paths):
                excluded.add(item)
    if excluded:
        names = format_list((item.name for item in inputs if item in excluded), 3)
        notify(f"Skipped the quantifier's other output: {names}.")
    return [item for item in inputs if item not in excluded]


def read_spots(inputs: list[Input], request: IngestRequest) -> Iterator[ReaderOutput]:
    for input_file in inputs:
        table = open_table(input_file, request.options, agilent.is_agilent_header)
        is_agilent = agilent.is_agilent_header(table.names)
        yield ReaderOutput(
            "spots",
            agilent.read_agilent_spots(table) if is_agilent else read_plain(input_file, "spots", request.options),
        )


def _is_known_header(names: list[str]) -> bool:
    is_gct = [fold_name(name) for name in names[:2]] == ["name", "description"] or (names[0] == "id" and len(names) > 1)
    # htseq-count's header names only the samples.
    is_htseq = not any(names[:2]) and any(names) and all(names[names.index(next(filter(None, names))) :])
    return (
        (is_htseq and not any(map(is_number, names)))
        or is_gct
        or agilent.is_agilent_header(names)
        or is_matrix_header(names)
        or bool(find_layout("expression", names))
    )


def _get_value_aliases(table: Table) -> str:
    return fold_name(table.options.value or "") or " ".join(_VALUES)


def _name_columns(table: Table) -> None:
    """Name the columns of htseq-count's and STAR's files, which have no header."""
    first_cell, others = table.names[0], [name for name in table.names[1:] if name]
    # htseq-count can put attributes, such as a gene's name, between its id and its count.
    has_attributes = (
        len(others) > 1
        and bool(first_cell)
        and others[-1].isdigit()
        and not any(map(is_annotation, table.names))
        and all(len(row) > 1 and not is_number(row[1]) for row in table.first_rows)
    )
    if isinstance(table, TextTable) and (has_attributes or re.match(r"ENS[A-Z]*\d", first_cell)):
        counts = [is_number(name) or others == [name] for name in table.names[1:]]
        if sum(counts) == 1:
            return table.treat_header_as_row(["gene", *("value" * is_count for is_count in counts)])
    if (
        not isinstance(table, TextTable)
        or not first_cell
        or is_annotation(first_cell)
        or not all(map(is_number, others))
    ):
        return
    if first_cell == "N_unmapped" and len(others) == 3:
        table.treat_header_as_row(_STAR)
    elif len(others) == 1:
        table.treat_header_as_row(["gene", "value"])
    elif others and (first_cell.startswith("ENS") or len(set(others)) < len(others) or "." in "".join(others)):
        raise EpiduckError(f"{table.name} has no header. Add one that names the samples.")


def _read_value_column(table: Table, layout: ColumnLayout) -> Source:
    """Read a long table. If it has no column of samples, it is a matrix of one sample, whose genes may repeat."""
    gene, value, *others = map(table.find_column, parse_aliases(f"{layout.required} sample_id scale").values())
    if gene is None or value is None or others != [None, None]:
        return read_layout(table, replace(layout, rules=_RULES))
    columns = MatrixColumns({"gene": (gene, TEXT)}, {"value": {get_sample_id(table.input_file): value}})
    source = read_matrix(table, columns, NUMBER, _RULES)
    source.attributes.update(layout.attributes)
    return unpivot_single_sample(rename_repeated_genes(source, table.names))


def _read_expression_matrix(table: Table) -> WideSource:
    declared, skipped = _read_gct_shape(table)
    keys = select_key_column(table, "gene")
    if stacked := select_stacked_columns(table, keys, "value", " ".join(_VALUES)):
        columns, label = stacked
    elif not declared and (column_index := table.find_column(_get_value_aliases(table))) is not None:
        columns, label = (
            MatrixColumns(keys, {"value": {get_sample_id(table.input_file): column_index}}),
            table.names[column_index],
        )
    elif table.options.value:
        raise EpiduckError(
            f"{table.name} has no column {table.options.value}. Its columns are: {format_list(table.names, 20)}."
        )
    else:
        columns, label = select_plain_columns(table, keys, "value", skipped), ""
    first_cell = table.first_rows[0][keys["gene"][0]] if table.first_rows else ""
    symbols = {} if table.options.id_column else _find_symbol_columns(table, keys["gene"], first_cell)
    kind = INTEGER if fold_name(label) in map(fold_name, _STAR) else NUMBER
    source = read_matrix(table, replace(columns, keys=keys | symbols), kind, _RULES)
    # Affymetrix signals are integers, but not counts.
    if scale := _SCALES.get(fold_name(label)) or ("log" if "log2" in label.lower() else None):
        source.attributes["scale"] = scale
    elif first_cell.endswith("_at"):
        source.attributes["from_arrays"] = "yes"
    if symbols:
        names, counts = _split_symbols(table.read_all(keys | symbols, _RULES))[0].value_counts().flatten()
        repeated = names.filter(pc.greater(counts, 1))
        source = replace(source, blocks=((_key_by_symbol(genes, repeated), values) for genes, values in source.blocks))
    return rename_repeated_genes(replace(source, blocks=_check_blocks(source, declared, table)), table.names)


def _read_gct_shape(table: Table) -> tuple[int | None, int]:
    """The row count that a GCT file declares, and the number of annotation columns after the first."""
    text = " ".join(table.preamble)
    if not isinstance(table, TextTable) or not (shape := re.search(r"#1[.,][23]((?:\W+\d+){2,4})\W*$", text)):
        return None, 0
    rows, samples, *annotation_counts = map(int, re.findall(r"\d+", shape[1]))
    if len(annotation_counts) == 2:
        table.pop_header_rows(annotation_counts[1])
    if (
        sample_count := sum(map(bool, table.names[1:])) - (annotation_counts[0] if annotation_counts else 1)
    ) != samples:
        raise EpiduckError(
            f"{table.name} declares {samples:,} samples but has {sample_count:,}. Correct the dimensions on line 2."
        )
    return table.options.rows or rows, annotation_counts[0] if annotation_counts else 1


def _find_symbol_columns(
    table: Table, gene: tuple[int, pa.DataType], first_cell: str
) -> dict[str, tuple[int, pa.DataType]]:
    """The columns of gene symbols and numeric ids, if the layout has both."""
    for mark, names in (("unstranded", ("gene_name", "gene_id")), ("hugo_symbol", ("hugo_symbol", "entrez_gene_id"))):
        symbol, number = map(table.find_column, names)
        if table.find_column(mark) is not None and symbol is not None and number is not None:
            return {"symbol": (symbol, TEXT), "number": (number, TEXT)}
    return {"symbol": gene, "number": gene} if re.fullmatch(r"[^|]+\|\d+", first_cell) else {}


def _split_symbols(genes: pa.Table) -> tuple[pa.Array, pa.Array]:
    """Each gene's symbol (? if missing) and numeric id."""
    symbols, numbers = (
        pc.split_pattern(make_contiguous(genes[name]).fill_null(""), "|", max_splits=1) for name in ("symbol", "number")
    )
    symbol, number = pc.list_element(symbols, 0), numbers.values.take(pc.subtract(numbers.offsets[1:], 1))
    symbol = pc.if_else(pc.equal(symbol, ""), "?", symbol)
    return pc.if_else(pc.ends_with(number, "_PAR_Y"), pc.binary_join_element_wise(symbol, "PAR_Y", "_"), symbol), number


def _key_by_symbol(genes: pa.Table, repeated: pa.Array) -> pa.Table:
    """Key genes by symbol, or by SYMBOL|NUMBER if the symbol is missing or in `repeated`."""
    symbol, number = _split_symbols(genes)
    is_ambiguous = pc.or_(pc.is_in(symbol, repeated), pc.equal(symbol, "?"))
    names = pc.if_else(is_ambiguous, pc.binary_join_element_wise(symbol, number, "|"), symbol)
    return pa.table({"gene": pc.if_else(pc.equal(names, "?|"), None, names)})


def _check_blocks(source: WideSource, declared: int | None, table: Table) -> Iterator[tuple[pa.Table, Values]]:
    row_offset = 0
    for genes, values in source.blocks:
        if dates := pc.filter(genes["gene"], pc.match_substring_regex(genes["gene"], _DATE)).to_pylist():
            notify(f"{table.name}: a spreadsheet has converted gene names to dates, such as {format_list(dates, 3)}.")
        yield genes, values
        row_offset += len(genes)
    if declared not in (None, row_offset):
        raise EpiduckError(
            f"{table.name} declares {declared:,} rows but has {row_offset:,}, so it may be truncated. "
            f"Download it again, or pass --rows {row_offset} if it is complete."
        )
