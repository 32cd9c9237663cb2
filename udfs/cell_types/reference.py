"""A cell-type reference: reading its table, and estimating fractions with it."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa

from epiduck.common.arrays import Floats, Ints, find_distinct_rows, to_floats
from epiduck.common.messages import EpiduckError, format_list, notify
from epiduck.common.parallel import parallel_map, split_range
from epiduck.genomics.matching import load_features, match_features
from epiduck.genomics.matrix import Matrix
from epiduck.genomics.sheets import get_column, has_column
from epiduck.udfs.cell_types import deconvolution

FRACTION_NOTES = (None, "too few of the reference's probes are present", "its probes do not tell the cell types apart")
_LAYOUT_HINT = (
    "Give it a column of probe ids and one of β for each cell type, or the columns probe_id, cell_type and beta."
)


@dataclass(frozen=True)
class CellReference:
    """Probes are sorted by id, so that the table's row order cannot affect rounding."""

    probes: pa.Array
    cell_types: list[str]
    beta: Floats

    @classmethod
    def from_table(cls, table: pa.Table) -> Self:
        if not len(table):
            raise EpiduckError(
                "The reference has no rows, and epiduck cannot bundle one. `epiduck reference` lists public ones to "
                "download, or ingest your own: epiduck ingest STORE table FILE --table cell_reference"
            )
        is_long = has_column(table, "cell_type")
        id_column = next((name for name in table.column_names if name.lower() == "probe_id"), table.column_names[0])
        ids = table[id_column]
        if not pa.types.is_string(ids.type) or ids.null_count:
            raise EpiduckError(f"The reference's column {id_column} does not name a probe in every row. {_LAYOUT_HINT}")
        probes, row = find_distinct_rows(pa.table({"probe_id": ids}))
        if is_long:
            names, type_index = np.unique(
                [str(name) for name in get_column(table, "cell_type").to_pylist()], return_inverse=True
            )
            cell_types, cell = names.tolist(), row * len(names) + type_index
            beta = np.full((len(probes), len(names)), np.nan)
            beta[row, type_index] = _read_beta_column(table, "beta")
        else:
            cell_types, cell = [name for name in table.column_names if name != id_column], row
            beta = np.empty((len(probes), len(cell_types)))
            for index, name in enumerate(cell_types):
                beta[row, index] = _read_beta_column(table, name)
        for index in np.flatnonzero(np.bincount(cell)[cell] > 1)[:1]:
            raise EpiduckError(f"The reference lists {ids[int(index)]} more than once. Keep one row of each.")
        if len(cell_types) < 2:
            raise EpiduckError(
                f"The reference needs at least two cell types, and has {format_list(cell_types)}. {_LAYOUT_HINT}"
            )
        complete = ~np.isnan(beta).any(axis=1)
        if not complete.all():
            notify(f"{(~complete).sum():,} of the reference's probes lack a value for a cell type, and are excluded.")
        if not complete.any() or np.linalg.matrix_rank(beta[complete], rtol=1e-6) < len(cell_types):
            raise EpiduckError(
                f"The reference's {complete.sum():,} probes cannot distinguish {format_list(cell_types, 20)}. "
                "Remove a cell type that is collinear with others, or add probes."
            )
        return cls(probes["probe_id"].filter(complete).combine_chunks(), cell_types, beta[complete])

    def load_betas(self, source: Matrix) -> Floats:
        """Samples × the reference's probes."""
        betas = np.ascontiguousarray(load_features(source, self.probes, "beta").T)
        if np.isnan(betas).all() and not len(match_features(self.probes, source.features["probe_id"])[0]):
            raise EpiduckError(
                f"No probe of the reference is in {source.name}. The reference has {format_list(self.probes[:3])}; "
                f"{source.name} has {format_list(source.features['probe_id'][:3])}. Use a reference for this array."
            )
        return betas

    def estimate_fractions(
        self, betas: Floats, method: str, min_present: float, max_iterations: int = 50
    ) -> tuple[Floats, Ints]:
        """Samples × cell types, and each sample's index into FRACTION_NOTES."""

        def estimate_batch(batch: slice) -> Floats:
            if method == "rpc":
                return deconvolution.estimate_robust_fractions(self.beta, betas[batch], max_iterations)
            return deconvolution.estimate_projected_fractions(
                self.beta, betas[batch], sum_to_one=method == "cp_equality"
            )

        fractions = np.concatenate(
            list(parallel_map(estimate_batch, split_range(len(betas), 256), "Estimating cell fractions"))
        )
        too_few = (~np.isnan(betas)).sum(axis=1) < min_present * len(self.beta)
        fractions[too_few] = np.nan
        return fractions, np.where(too_few, 1, 2 * np.isnan(fractions[:, 0]))


def _read_beta_column(table: pa.Table, name: str) -> Floats:
    try:
        values = to_floats(get_column(table, name, "The reference"))
    except pa.ArrowInvalid, pa.ArrowNotImplementedError:
        raise EpiduckError(f"The reference's column {name} is not numeric. {_LAYOUT_HINT}") from None
    for value in values[(values < 0) | (values > 1)][:1]:
        raise EpiduckError(
            f"The reference's column {name} contains {value:g}, but β must be from 0 to 1. {_LAYOUT_HINT}"
        )
    return values
