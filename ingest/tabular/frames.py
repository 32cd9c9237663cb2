"""Conversion of pandas data frames to Arrow tables."""

from typing import Any

import pyarrow as pa


def from_pandas(frame: Any) -> pa.Table:
    """Convert `frame`, with its index as the leading columns unless it is an unnamed integer index."""
    columns = [frame.iloc[:, column_index] for column_index in range(frame.shape[1])]
    names = [str(name) for name in frame.columns]
    if any(frame.index.names) or frame.index.dtype.kind != "i":
        columns[:0] = [frame.index.get_level_values(level) for level in range(frame.index.nlevels)]
        names[:0] = [str(name or "") for name in frame.index.names]
    return pa.table(list(map(_convert_column, columns)), names)


def _convert_column(cells: Any) -> pa.Array:
    try:
        return pa.array(cells, from_pandas=True)
    except pa.ArrowInvalid, pa.ArrowTypeError:
        # A column read from a workbook may mix numbers and words.
        return pa.array(cells.astype("string"), from_pandas=True)
