"""Anchors: features outside a frozen model, by which a new sample's batch effect is measured from that sample alone."""

import json
from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa

from epiduck.common.arrays import Bools, Floats, Ints
from epiduck.common.messages import EpiduckError
from epiduck.genomics.context import record_decision
from epiduck.genomics.sheets import get_column, has_column

SD_PER_MAD = 1.4826
MAX_ANCHORS, _MIN_ANCHORS = 600, 30
# A sample whose values have another gain than this is from another platform.
_GAIN_RANGE = (0.5, 2.0)
# An effect is removed if it is this many SDs of the training samples' own.
_MIN_EFFECT_SDS = 4.0
# A call must be this many SDs of the batch's possible effect from the boundary.
MIN_MARGIN_SDS = 2.0
WITHIN_BATCH_ERROR_NOTE = "no call: the sample's batch effect is large enough to change it"


def compute_column_medians(values: Floats) -> Floats:
    """The median of each column's values that are not NaN, or NaN if it has none."""
    ordered = np.sort(np.vstack([values, np.full(values.shape[1], np.nan)]), axis=0)
    n, columns = (~np.isnan(ordered)).sum(axis=0), np.arange(values.shape[1])
    return np.asarray((ordered[np.maximum(n - 1, 0) // 2, columns] + ordered[n // 2, columns]) / 2)


def get_anchor_text(model: pa.Table) -> str | None:
    """The model's `anchors`, which one of its rows holds. Older models have none."""
    texts = get_column(model, "anchors").drop_null().to_pylist() if has_column(model, "anchors") else []
    return next((str(text) for text in texts if text), None)


def parse_anchors(text: str, limit_name: str) -> tuple[list[str], Floats, Floats, Floats]:
    """The features of a model's `anchors`, then their centre, their SD and the field `limit_name`."""
    try:
        fields = json.loads(text)
        centre, sd, limits = (np.array(fields[name], float) for name in ("centre", "sd", limit_name))
        return list(fields["features"]), centre, sd, limits
    except ValueError, KeyError, TypeError:
        raise EpiduckError("The model's column anchors is truncated or is not JSON. Save the model again.") from None


def select_anchor_rows(is_candidate: Bools, max_count: int = MAX_ANCHORS) -> Ints:
    """At most `max_count` of the candidates, evenly spaced."""
    rows = np.flatnonzero(is_candidate)
    return rows[np.linspace(0, len(rows) - 1, min(len(rows), max_count)).astype(np.int64)]


@dataclass(frozen=True)
class BatchEffects:
    """For each sample, value = offset + gain × the value in training, with extra error in each feature."""

    offset: Floats
    gain: Floats
    # The SD of that error, in SDs of the training samples.
    error_sd: Floats
    # The anchors' median SD in training, which converts `error_sd` to the scale of the values.
    typical_sd: float = 0.0

    @classmethod
    def create_identity(cls, n_samples: int) -> Self:
        return cls(np.zeros(n_samples), np.ones(n_samples), np.zeros(n_samples))

    @property
    def is_out_of_range(self) -> Bools:
        return (self.gain < _GAIN_RANGE[0]) | (self.gain > _GAIN_RANGE[1])

    def correct_values(self, values: Floats) -> Floats:
        return (values - self.offset) / np.where(self.is_out_of_range, 1, self.gain)


@dataclass(frozen=True)
class LinearAnchors:
    """Features with their training means and SDs, and the range of the training samples' own effects."""

    features: list[str]
    centre: Floats
    sd: Floats
    # The training samples' SDs of level and of gain; then the median and the upper limit of their spread.
    limits: Floats

    @classmethod
    def from_training(cls, features: list[str], values: Floats) -> Self | None:
        """From features × training samples. None if too few features are complete and vary."""
        values = np.where(np.isinf(values), np.nan, values)
        is_usable = (np.isfinite(values).mean(axis=1) >= 0.9) & (np.fmax.reduce(values, 1) > np.fmin.reduce(values, 1))
        if is_usable.sum() < _MIN_ANCHORS:
            return None
        features, values = np.array(features)[is_usable].tolist(), values[is_usable]
        centre, sd = np.nanmean(values, axis=1).round(5), np.nanstd(values, axis=1, ddof=1).clip(1e-4).round(5)
        level, gain, spread, _ = cls(features, centre, sd, np.empty(0))._fit_lines(values)
        # A new sample lies further from the estimated means than those that they were estimated from.
        n = values.shape[1]
        spread = spread * np.sqrt((n + 1) / max(n - 3, 1))
        limits = [np.nanstd(level), np.nanstd(gain), np.nanmedian(spread), np.nanmedian(spread) + 3 * np.nanstd(spread)]
        return cls(features, centre, sd, np.round(limits, 6))

    @classmethod
    def from_model(cls, model: pa.Table) -> Self | None:
        text = get_anchor_text(model)
        return None if text is None else cls(*parse_anchors(text, "limits"))

    def to_json(self) -> str:
        return json.dumps({name: list(values) for name, values in vars(self).items()}, separators=(",", ":"))

    def _fit_lines(self, values: Floats) -> tuple[Floats, Floats, Floats, Floats]:
        """Per sample, a robust line of value on centre: its level, its gain, the spread about it, and its pivot."""
        fits = np.full((4, values.shape[1]), np.nan)
        for sample, column in enumerate(values.T):
            is_present = np.isfinite(column)
            if is_present.sum() < _MIN_ANCHORS:
                continue
            x, sd = self.centre[is_present], self.sd[is_present]
            deviation, weights = column[is_present] - x, sd**-2.0
            for _ in range(4):
                pivot, level = weights @ x / weights.sum(), weights @ deviation / weights.sum()
                # The added term leaves the gain at 1 where the centres hardly differ, as with log ratios.
                slope = weights * (x - pivot) @ deviation / (weights @ (x - pivot) ** 2 + len(x) / 10)
                abs_z = np.abs(deviation - level - slope * (x - pivot)) / sd
                limit = max(3 * SD_PER_MAD * float(np.median(abs_z)), 1e-9)
                weights = sd**-2.0 * limit / np.maximum(abs_z, limit)
            fits[:, sample] = level, 1 + slope, np.sqrt(np.mean(np.minimum(abs_z, 2 * limit) ** 2)), pivot
        return fits[0], fits[1], fits[2], fits[3]

    def estimate_effects(self, values: Floats) -> BatchEffects:
        """From anchors × samples. An effect that the training samples show among themselves is left as it is."""
        level, gain, spread, pivot = self._fit_lines(values)
        if n_unanchored := int(np.isnan(level).sum()):
            record_decision(f"{n_unanchored:,} samples lack the model's anchors, so they are scored as they are.")
        level_sd, gain_sd, typical_spread, max_spread = self.limits
        has_gain = np.abs(gain - 1) > _MIN_EFFECT_SDS * gain_sd
        gain = np.where(has_gain, gain, 1)
        offset = np.where(has_gain | (np.abs(level) > _MIN_EFFECT_SDS * level_sd), level - (gain - 1) * pivot, 0)
        spread = spread / np.clip(gain, *_GAIN_RANGE)
        error_sd = np.sqrt(np.where(spread > max_spread, spread**2 - typical_spread**2, 0))
        return BatchEffects(offset, gain, error_sd, float(np.median(self.sd)))
