"""The SQL side of `Store.read_matrix`, which selects samples and features as every function does."""

import pyarrow as pa

from epiduck.common.arrays import Columns
from epiduck.genomics.design import select_cohort
from epiduck.genomics.matrix import Matrix
from epiduck.udfs.core import matrix, rows, table_function
from epiduck.udfs.core.connections import get_active_state


@table_function("samples", "token BIGINT")
def _open_matrix(source: Matrix = matrix(None, "methylation"), sheet: pa.Table = rows("samples")) -> Columns:
    """The token of the matrix of `source`, which Python takes from the connection before its next statement."""
    return {"token": get_active_state().add_entry(select_cohort(sheet, source).select_samples(source))}
