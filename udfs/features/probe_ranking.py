"""A ranking of probes that does not depend on the row order of the matrix."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from epiduck.common.arrays import Floats, Ints
from epiduck.genomics.matrix import Matrix


def sort_probes(source: Matrix, rows: Ints, sort_key: Floats) -> Ints:
    """The `rows` of `source` in ascending order of `sort_key`, with ties ordered by probe_id."""
    keys = pa.table({"key": sort_key, "probe_id": source.features["probe_id"].take(rows)})
    return np.asarray(rows[pc.sort_indices(keys, [("key", "ascending"), ("probe_id", "ascending")]).to_numpy()])
