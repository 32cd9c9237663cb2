"""Data frames to and from a store's queries."""

import uuid
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import duckdb
import pyarrow as pa
lazy import pandas as pd

from epiduck.common.quoting import quote_literal
from epiduck.genomics.assays import ASSAYS, KEY_COLUMNS
from epiduck.genomics.matrix import Matrix
from epiduck.store.catalog.session import Session
from epiduck.udfs.core.connections import get_state

_INDEX_NAMES = {*KEY_COLUMNS, "sample_id"}


def is_frame(value: object) -> bool:
    return hasattr(value, "__arrow_c_stream__") or hasattr(value, "to_frame")


@contextmanager
def register_frames(connection: duckdb.DuckDBPyConnection, values: Mapping[Any, Any]) -> Iterator[dict[Any, Any]]:
    """Yield `values` with each data frame replaced by the name of a temporary view of it."""
    with ExitStack() as stack:
        names = {key: f"_frame_{uuid.uuid4().hex}" for key, value in values.items() if is_frame(value)}
        for key, name in names.items():
            connection.register(name, _convert_to_rows(values[key]))
            stack.callback(connection.unregister, name)
        yield {**values, **names}


def read_matrix(session: Session, name: Any, features: Any, sheet: Any, value: str | None) -> pd.DataFrame:
    if isinstance(features, list | tuple | set):
        features = pa.table(dict.fromkeys(("probe_id", "gene"), pa.array(list(features), pa.string())))
    with register_frames(session.connection, {"source": name, "features": features, "sheet": sheet}) as relations:
        arguments = ", ".join(f"{key} := {quote_literal(relation)}" for key, relation in relations.items())
        [(token,)] = session.sql(f"FROM _open_matrix({arguments})").fetchall()
        source: Matrix = get_state(session.connection).pop_entry(token)
    keys = source.features.to_pandas()
    index = pd.MultiIndex.from_frame(keys) if keys.shape[1] > 1 else pd.Index(keys.iloc[:, 0])
    values = source.load(value or next(iter(source.assay.values)))
    return pd.DataFrame(values, index, pd.Index(source.samples, name="sample_id"), copy=False)


def _convert_to_rows(frame: Any) -> Any:
    """A frame as SQL expects it: keys in columns rather than the index, and a matrix as long rows."""
    if isinstance(frame, pd.Series | pd.Index):
        frame = frame.to_frame(index=False) if isinstance(frame, pd.Index) else frame.to_frame()
    if not isinstance(frame, pd.DataFrame):
        return pa.table(frame)
    keys = [name for name in frame.index.names if name in _INDEX_NAMES and name not in frame.columns]
    if frame.columns.name == "sample_id" and (assay := next((a for a in ASSAYS.values() if [*a.keys] == keys), None)):
        return frame.melt(value_name=next(iter(assay.values)), ignore_index=False).dropna().reset_index()
    return frame.reset_index(keys) if keys else frame
