"""Conversion of a regression aggregate's list arguments to a design."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from epiduck.common.arrays import Floats, Ints, flatten_lists, to_floats
from epiduck.common.messages import EpiduckError
lazy from epiduck.udfs.stats.regression.fitting import RegressionDesign


def encode_levels(labels: pa.Array) -> Floats:
    """Return each label's index among the sorted distinct labels, or NaN for NULL."""
    levels = labels.unique().drop_null()
    return to_floats(pc.index_in(labels, levels.take(pc.sort_indices(levels))))


def validate_indicator(values: Floats, name: str) -> Floats:
    """Return `values` if they are 0, 1 or NaN. A 1/2 coding would otherwise make every row an event."""
    invalid_values = values[(values != 0) & (values != 1) & ~np.isnan(values)]
    if len(invalid_values):
        raise EpiduckError(f"{name} has the value {invalid_values[0]:g}. It must be boolean or 0/1, as in status = 2.")
    return values


class GroupedRows:
    """Unpacks list arrays that have one list per group, all as long as those of the first."""

    def __init__(self, first: pa.Array) -> None:
        self.offsets = flatten_lists(first)[0]
        self.count = len(first)
        self.is_null = np.asarray(first.is_null())
        self.group: Ints = np.repeat(np.arange(self.count), np.diff(self.offsets))

    def flatten_argument(self, lists: pa.Array, name: str) -> pa.Array:
        """Flatten `lists`, expanding a NULL list to missing values."""
        offsets, elements = flatten_lists(lists)
        lengths, expected_lengths, null = np.diff(offsets), np.diff(self.offsets), np.asarray(lists.is_null())
        if np.array_equal(lengths, expected_lengths):
            return elements
        for group_index in np.flatnonzero((lengths != expected_lengths) & ~null & ~self.is_null)[:1]:
            raise EpiduckError(
                f"{name} has {lengths[group_index]} elements where the first list has {expected_lengths[group_index]}."
            )
        indices = np.arange(len(self.group)) + (offsets - self.offsets)[self.group]
        return elements.take(pa.array(indices, mask=null[self.group]))

    def read_numbers(self, lists: pa.Array, name: str) -> Floats:
        return to_floats(self.flatten_argument(lists, name))

    def read_events(self, lists: pa.Array, name: str) -> Floats:
        return validate_indicator(self.read_numbers(lists, name), name)

    def read_labels(self, lists: pa.Array, name: str) -> Floats | None:
        """Return label codes, or None for the default [], which an aggregate receives as the text '[]'."""
        elements = lists.flatten()
        if not lists.null_count and pc.all(pc.equal(elements, "[]"), skip_nulls=False, min_count=0).as_py():
            return None
        return encode_levels(self.flatten_argument(lists, name))

    def read_covariates(self, lists: pa.Array) -> Floats | None:
        """Rows by terms, or None if omitted."""
        if not lists.null_count and not len(lists.flatten()):
            return None
        vectors = self.flatten_argument(lists, "covariates")
        widths = vectors.value_lengths().unique().drop_null().to_pylist() or [1]
        if len(widths) > 1:
            raise EpiduckError(
                f"covariates has rows of {min(widths)} and of {max(widths)} values. All must have one length."
            )
        table = np.full((len(vectors), widths[0]), np.nan)
        present = np.asarray(vectors.is_valid())
        table[present] = to_floats(vectors.flatten()).reshape(present.sum(), widths[0])
        return table

    def build_design(
        self,
        model: int,
        outcome: Floats,
        varying: Floats,
        covariates: pa.Array,
        time: Floats | None = None,
        stratum: Floats | None = None,
    ) -> RegressionDesign:
        return RegressionDesign.from_arrays(
            model, outcome, self.read_covariates(covariates), time, stratum, self.group, varying
        )
