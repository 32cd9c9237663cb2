"""Writing rows as CSV, TSV, JSON and the genomics text formats."""

import re
from collections.abc import Sequence
from pathlib import Path

import duckdb

from epiduck.common.quoting import quote_identifier, quote_literal
from epiduck.store.export import projections
from epiduck.store.export.vcf_files import write_vcf

# Each text format's delimiter, whether it has a header, and its column projection.
TEXT_FORMATS = {
    "csv": (",", True, None),
    "tsv": ("\t", True, None),
    "txt": ("\t", True, None),
    "seg": ("\t", True, projections.project_seg),
    "maf": ("\t", True, projections.project_maf),
    "bed": ("\t", False, projections.project_bed),
    "ped": ("\t", False, projections.project_ped),
    "fam": ("\t", False, projections.project_ped),
}

# Text that a spreadsheet would evaluate. A bare sign, as in a strand, and a plain number are safe.
_FORMULA = r"\s*[=+@-].*|[\t\r].*"
_SAFE_TEXT = r"[+-]+|[+-]\d*\.?\d+([eE][+-]?\d+)?"


def write_text(rows: duckdb.DuckDBPyRelation, path: Path, file_format: str) -> int:
    if file_format == "vcf":
        return write_vcf(rows.materialize(), path)
    if file_format == "json":
        # JSON has no number for NaN or infinity, so these are written as strings.
        finite = "CASE WHEN isfinite(#{0}) THEN to_json(#{0}{1}) ELSE to_json(#{0}::VARCHAR) END"
        floats = {"DOUBLE": "", "FLOAT": "::VARCHAR::DOUBLE"}
        columns = [
            finite.format(position, floats[str(column_type)]) if str(column_type) in floats else f"#{position}"
            for position, column_type in enumerate(rows.types, 1)
        ]
        return copy_rows(rows, columns, rows.columns, path, "FORMAT json, ARRAY true")
    delimiter, header, projection = TEXT_FORMATS[file_format]
    if projection:
        rows = projection(rows.materialize())
    columns = [
        _escape_formula(f"#{position}::VARCHAR") if column_type.id in ("varchar", "enum") else f"#{position}"
        for position, column_type in enumerate(rows.types, 1)
    ]
    formula = re.compile(f"(?!(?:{_SAFE_TEXT})$)(?:{_FORMULA})", re.S)
    names = ["'" + name if formula.fullmatch(name) else name for name in rows.columns]
    return copy_rows(rows, columns, names, path, f"FORMAT csv, DELIMITER {quote_literal(delimiter)}, HEADER {header}")


def _escape_formula(value: str) -> str:
    """Return SQL that prefixes `value` with an apostrophe if a spreadsheet would evaluate it as a formula."""
    is_candidate = f"{value} < '0' OR left({value}, 1) IN ('=', '@')"
    is_formula = f"regexp_full_match({value}, '(?s){_FORMULA}') AND NOT regexp_full_match({value}, '{_SAFE_TEXT}')"
    return f"CASE WHEN {is_candidate} THEN if({is_formula}, '''' || {value}, {value}) ELSE {value} END"


def copy_rows(rows: duckdb.DuckDBPyRelation, columns: list[str], names: Sequence[str], path: Path, options: str) -> int:
    select_list = ", ".join(
        f"{column} AS {quote_identifier(name)}" for column, name in zip(columns, names, strict=True)
    )
    copied = rows.query(
        "_exported", f"COPY (SELECT {select_list} FROM _exported) TO {quote_literal(str(path))} ({options})"
    )
    assert copied is not None
    return int(copied.fetchall()[0][0])
