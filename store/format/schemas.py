"""The schemas of the ingested row tables, and the columns of every default table."""

from collections.abc import Mapping
from dataclasses import dataclass

import pyarrow as pa

from epiduck.common.quoting import quote_identifier
from epiduck.genomics.assays import ASSAYS, Assay

# The Arrow type in which readers supply a column of each SQL type.
COLUMN_TYPES = {
    "VARCHAR": pa.string(),
    "BOOLEAN": pa.bool_(),
    **dict.fromkeys(("BIGINT", "INTEGER"), pa.int64()),
    **dict.fromkeys(("DOUBLE", "FLOAT"), pa.float64()),
}


@dataclass(frozen=True)
class RowKind:
    name: str
    # The standard columns and their SQL types. They precede any other columns of the input.
    columns: Mapping[str, str]
    # Rows that share these columns are compared, skipped or replaced as a unit. If empty, the unit is the table.
    unit: tuple[str, ...] = ()
    # Whether a later file may add columns to a stored row and fill its NULL cells.
    merges: bool = False
    # The unique key.
    key: tuple[str, ...] = ()
    nullable_keys: tuple[str, ...] = ()


def build_empty_query(columns: Mapping[str, str]) -> str:
    """Build a query that has `columns` and no rows."""
    return (
        f"SELECT {', '.join(f'NULL::{kind} AS {quote_identifier(name)}' for name, kind in columns.items())} WHERE false"
    )


def _parse_columns(text: str) -> dict[str, str]:
    """Parse "name TYPE, …". The default type is VARCHAR."""
    return {name: kind or "VARCHAR" for name, _, kind in (part.strip().partition(" ") for part in text.split(","))}


_INTERVAL = "chrom, start_pos BIGINT, end_pos BIGINT"

ROW_KINDS = {
    kind.name: kind
    for kind in (
        RowKind("samples", _parse_columns("sample_id, subject_id"), ("sample_id",), merges=True, key=("sample_id",)),
        RowKind("subjects", _parse_columns("subject_id"), ("subject_id",), merges=True, key=("subject_id",)),
        RowKind(
            "pedigree",
            _parse_columns(
                "family_id, individual_id, father_id, mother_id, sex, affected BOOLEAN, age DOUBLE, twin_id"
            ),
            ("family_id", "individual_id"),
            merges=True,
            key=("family_id", "individual_id"),
        ),
        RowKind(
            "segments",
            _parse_columns(
                f"sample_id, {_INTERVAL}, n_markers BIGINT, seg_mean DOUBLE, build, "
                "total_cn DOUBLE, major_cn DOUBLE, minor_cn DOUBLE, caller_state BIGINT"
            ),
            ("sample_id",),
            key=("sample_id", "chrom", "start_pos", "end_pos"),
        ),
        RowKind(
            "variants",
            _parse_columns(
                "sample_id, chrom, pos BIGINT, ref, alt, ref_count BIGINT, alt_count BIGINT, vaf DOUBLE, "
                "somatic BOOLEAN, build, end_pos BIGINT"
            ),
            ("sample_id",),
            key=("sample_id", "chrom", "pos", "ref", "alt", "end_pos"),
            nullable_keys=("end_pos",),
        ),
        RowKind(
            "gene_copy_number",
            _parse_columns("sample_id, gene, state BIGINT"),
            ("sample_id",),
            key=("sample_id", "gene"),
        ),
        RowKind(
            "probes",
            _parse_columns("probe_id, chrom, pos BIGINT, gene, snp_distance BIGINT, build, genes"),
            ("probe_id",),
            merges=True,
            key=("probe_id",),
        ),
        # `feature` is 'gene', 'transcript' or 'exon'.
        RowKind("genes", _parse_columns(f"gene, gene_id, feature, {_INTERVAL}, strand, biotype, transcript_id, build")),
        RowKind("regions", _parse_columns(f"track, {_INTERVAL}, name, score DOUBLE, strand, build"), ("track",)),
        RowKind(
            "spots",
            _parse_columns(
                "sample_id, spot BIGINT, probe_id, gene, red DOUBLE, green DOUBLE, red_background DOUBLE, "
                "green_background DOUBLE, is_control BOOLEAN"
            ),
            ("sample_id",),
            key=("sample_id", "spot"),
        ),
        RowKind("table", {}),
    )
}


def get_assay_columns(assay: Assay) -> dict[str, str]:
    """Return the columns of an assay's long table, in display order."""
    keys = {key: kind for key, kind in assay.keys.items() if key != assay.counter}
    sample = {"sample_id": "VARCHAR"}
    leading = {**sample, **keys} if "chrom" in keys else {**keys, **sample}
    return {**leading, **assay.values, **dict.fromkeys(assay.attributes, "VARCHAR"), **assay.keys}


DEFAULT_TABLES: dict[str, Mapping[str, str]] = {
    **{name: get_assay_columns(assay) for name, assay in ASSAYS.items()},
    **{name: kind.columns for name, kind in ROW_KINDS.items() if kind.columns},
}

# Stored as an entry of the kind `table`, so that withdrawal redacts it like any table with a sample_id column.
REJECTED_ROWS = "rejected_rows"
# Views that describe the store itself.
STORE_VIEWS = ("table_samples", "history", "provenance", "job_runs", "unmatched_samples", REJECTED_ROWS)
REJECTED_ROWS_COLUMNS = _parse_columns("table_name, sample_id, input, line BIGINT, cause, content")
TABLE_SAMPLES = _parse_columns("table_name, sample_id")

# The valid KIND arguments of `epiduck ingest`.
KINDS = (*(name.replace("_", "-") for name in [*ROW_KINDS, *ASSAYS]), "idat", "study")
