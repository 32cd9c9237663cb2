"""Detection and validation of the scale of expression values: counts, linear or log."""

import operator
from dataclasses import astuple, dataclass
from typing import Self

import numpy as np
import pyarrow as pa

from epiduck.common.arrays import Floats
from epiduck.common.messages import EpiduckError, format_list, notify
from epiduck.genomics.matrix import Matrix
from epiduck.genomics.sheets import get_column, has_column

SCALES = ("counts", "linear", "log")
# An upper bound on the logarithm of any intensity or count.
MAX_LOG_VALUE = 40
# The minimum number of values from which the shape of the distribution is used.
_MIN_VALUE_COUNT = 200


def get_expression_scale(source: Matrix) -> str:
    """Return the `scale` attribute of `source`, or infer the scale from the values if it has none."""
    if declared_scale := source.attributes.get("scale"):
        if declared_scale.lower() not in SCALES:
            raise EpiduckError(
                f"The scale of {source.name} is {declared_scale!r}. It must be one of: {format_list(SCALES)}."
            )
        # A query that takes logs of counts keeps scale = 'counts'. One sample usually rules that out cheaply.
        if declared_scale.lower() == "counts" and all(
            map(_has_small_fractions, (source.take_samples(slice(1)), source))
        ):
            raise EpiduckError(
                f"The scale of {source.name} is counts, but its values are fractions under {MAX_LOG_VALUE}, "
                "as logs are. "
                "Set its scale to 'log' or 'linear'."
            )
        return declared_scale.lower()
    scale = _collect_evidence(source).infer_scale(source.name, "Add a scale column with 'log' or 'linear'.")
    notify(f"{source.name} has no scale column; the scale {scale} was inferred from its values.")
    return scale


@dataclass
class ScaleEvidence:
    """Counts of the kinds of value that distinguish the scales."""

    values: int = 0
    negative: int = 0
    positive: int = 0
    fractional: int = 0
    below_one: int = 0
    large: int = 0

    @classmethod
    def from_values(cls, x: Floats) -> Self:
        masks = x == x, x < 0, x > 0, x > np.floor(x), x < 1, x > MAX_LOG_VALUE
        return cls(*(int(np.count_nonzero(mask)) for mask in masks))

    def __add__(self, other: Self) -> Self:
        return type(self)(*map(operator.add, astuple(self), astuple(other), strict=True))

    def infer_scale(self, name: str, advice: str) -> str:
        if self.negative:
            return "linear" if self.large else "log"
        # RSEM's expected counts are fractions only at genes that share reads.
        if not self.fractional or (
            self.large and self.values >= _MIN_VALUE_COUNT and 2 * self.fractional < self.positive
        ):
            return "counts"
        if (
            not self.large
            and self.positive == self.values >= _MIN_VALUE_COUNT
            and 0.3 < self.below_one / self.values < 0.7
        ):
            raise EpiduckError(f"{name} has positive values around 1, which may be ratios or logs. {advice}")
        return "linear" if self.large else "log"


def _collect_evidence(source: Matrix) -> ScaleEvidence:
    return sum(source.map(lambda _, values: ScaleEvidence.from_values(values), "value"), ScaleEvidence())


def _has_small_fractions(source: Matrix) -> bool:
    evidence = _collect_evidence(source)
    return bool(evidence.fractional and not evidence.large)


def require_counts(source: Matrix) -> None:
    if (scale := get_expression_scale(source)) != "counts":
        raise EpiduckError(
            f"TMM and CPM need read counts, but the scale of {source.name} is {scale}. "
            "If these are counts, ingest them with --scale counts."
        )


def require_scale(
    model: pa.Table, title: str, name: str, scale: str, advice: str = "Fit it on data of this kind"
) -> None:
    """Raise an error unless `scale` is the scale on which the frozen `model` was fitted."""
    fitted = set(get_column(model, "scale").drop_null().to_pylist()) if has_column(model, "scale") else set()
    if fitted - {scale}:
        raise EpiduckError(f"{title} is for the scale {format_list(fitted)}, but that of {name} is {scale}. {advice}.")
