"""Results with a row for each feature and sample, which are too large to return to DuckDB at once.

A table function prepares the work and lists the features, with a token. A macro then passes those to a scalar
function, a few at a time, and unnests the lists over the samples that it returns.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from epiduck.common.arrays import Columns, Ints, to_arrow
from epiduck.udfs.core.connections import get_active_state

STREAM_COLUMNS = "token BIGINT, feature BIGINT, samples VARCHAR[]"


def open_stream(compute: Callable[[Ints], Columns], n_features: int, samples: list[str]) -> Columns:
    """The columns PLANNED. `compute` maps ascending feature indices to lists over the samples."""
    token = get_active_state().add_entry(compute)
    return {"token": token, "feature": np.arange(n_features), "samples": put_in_first_row(samples, n_features)}


def read_stream(token: pa.Array, feature: pa.Array) -> Columns:
    requested, inverse = np.unique(np.asarray(feature), return_inverse=True)
    compute = get_active_state().get_entry(token[0].as_py())
    lists = {name: to_arrow(values) for name, values in compute(requested).items()}
    return (
        lists if np.array_equal(requested, feature) else {name: column.take(inverse) for name, column in lists.items()}
    )


def put_in_first_row(values: Sequence[Any], n_rows: int) -> pa.Array:
    """A column with `values` in its first row and NULL below, for a macro to unnest beside each row's lists."""
    first = pa.array([values], from_pandas=True)
    return first.take(pa.array(np.zeros(n_rows, np.int64), mask=np.arange(n_rows) > 0))
