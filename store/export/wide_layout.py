"""Pivoting a long result to a matrix with one column per sample."""

from collections.abc import Iterable, Sequence

import duckdb
import pyarrow as pa

from epiduck.common.messages import EpiduckError, format_list
from epiduck.common.quoting import quote_identifier
from epiduck.genomics.assays import ASSAYS
from epiduck.genomics.matrix import Matrix

Relation = duckdb.DuckDBPyRelation


def choose_value_column(columns: Sequence[str], requested: str | None) -> str:
    """Return the matrix's value column: `requested`, otherwise an assay's first value, otherwise the last column."""
    default_values = [next(iter(assay.values)) for assay in ASSAYS.values()]
    value = requested or next((name for name in default_values if name in columns), columns[-1])
    if value not in columns or "sample_id" not in columns:
        raise EpiduckError(
            f"A wide export requires the columns sample_id and {value}. The result has: {format_list(columns, 20)}."
        )
    return value


def _reject_case_collisions(samples: Iterable[str]) -> None:
    """Raise if two sample ids differ only in letter case, since DuckDB would rename one of their columns."""
    seen: dict[str, str] = {}
    for name in samples:
        if (other := seen.setdefault(name.lower(), name)) != name:
            raise EpiduckError(
                f"Sample ids {other} and {name} differ only in letter case, so they cannot both be column names. "
                "Rename one in a query, or export long rows."
            )


def stream_stored_matrix(matrix: Matrix, value: str, kind: str) -> pa.RecordBatchReader:
    """Stream a stored assay in blocks, with one column per sample."""
    assay = ASSAYS[kind]
    _reject_case_collisions(matrix.samples)
    types = {"FLOAT": pa.float32(), "DOUBLE": pa.float64()}
    keys = matrix.features.drop_columns([assay.counter] if assay.counter else [])
    schema = pa.schema(
        [*keys.schema, *(pa.field(name, types.get(assay.values[value], pa.int64())) for name in matrix.samples)]
    )
    blocks = matrix.map(lambda rows, block: (rows, block.T.copy()), value, label="Exporting", block_rows=4096)
    batches = (
        batch
        for rows, columns in blocks
        for batch in pa.table(
            [*keys[rows].columns, *(pa.array(column, from_pandas=True) for column in columns)], schema.names
        )
        .cast(schema, safe=False)
        .to_batches()
    )
    return pa.RecordBatchReader.from_batches(schema, batches)


def pivot_samples(db: duckdb.DuckDBPyConnection, rows: Relation, value: str) -> Relation:
    """Pivot `rows` on sample_id. The row keys are an assay's keys if present, otherwise all other columns."""
    others = [name for name in rows.columns if name not in ("sample_id", value)]
    by_assay = ([*assay.keys] for assay in ASSAYS.values() if value in assay.values and assay.keys.keys() <= {*others})
    keys = ", ".join(map(quote_identifier, next(by_assay, others)))
    if not keys:
        raise EpiduckError(f"A wide export requires a row key column in addition to sample_id and {value}.")
    cells = (
        f"SELECT {keys}, sample_id, count(*) AS _n, any_value({quote_identifier(value)}) AS _value FROM _rows "
        "GROUP BY ALL"
    )
    queried = rows.query("_rows", cells)
    assert queried is not None
    grouped = queried.materialize()
    for *key, _, _ in grouped.filter("_n > 1").limit(1).fetchall():
        raise EpiduckError(
            f"A wide export requires one {value} per cell, but the result has several for "
            f"{format_list(filter(None, key))}."
        )
    _reject_case_collisions(str(name) for (name,) in grouped.project("sample_id").distinct().fetchall())
    return db.sql(f"PIVOT grouped ON sample_id USING any_value(_value) GROUP BY {keys} ORDER BY {keys}").materialize()
