"""Removing a sample's shift in background β, from its own values at stable anchor probes."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from epiduck.common.arrays import Bools, Floats, Ints
from epiduck.genomics.matching import load_features
from epiduck.genomics.matrix import CellReader, Matrix
from epiduck.udfs.core.jit import kernel
from epiduck.udfs.models.anchors import SD_PER_MAD, compute_column_medians, parse_anchors

N_CANDIDATES, _MAX_ANCHORS = 3000, 800
# Background moves β most near 0 and 1, so the levels are narrow there.
_LEVEL_EDGES = (0.03, 0.06, 0.1, 0.2, 0.5, 0.8, 0.9, 0.95)
_MIN_LEVEL_ANCHORS, _MIN_ANCHORS_FOR_LEVELS, _MIN_ANCHORS = 8, 200, 20
_GRID = np.linspace(0, 1, 201)
# A larger shift or spread is no batch effect, but another platform or a failed array.
_MAX_OFFSET, _MAX_SPREAD = 0.15, 3.0
# Where a model's own probes stand in for anchors, a larger deviation is taken to be a defect.
_MAX_OWN_PROBE_DEVIATION = 0.08
_OUTLIER_Z = 3.3
# An anchor's SD on the logit scale is at most this many times the median probe's.
_MAX_RELATIVE_SD = 1.25


@dataclass(frozen=True)
class Calibration:
    """One row or value per sample, each computed from that sample alone."""

    # The amount to subtract from β, at each point of _GRID.
    offsets: Floats
    # The sample's noise relative to that of the training samples: 1 unless it is clearly larger.
    spread: Floats
    # The fraction of anchors that remain outliers, or 0 if training samples have as many.
    outlier_fraction: Floats
    n_anchors: Ints

    @classmethod
    def create_identity(cls, n_samples: int) -> Self:
        zeros = np.zeros(n_samples)
        return cls(np.zeros((n_samples, len(_GRID))), zeros + 1, zeros, zeros.astype(np.int64))

    @property
    def has_anchors(self) -> Bools:
        return self.n_anchors >= _MIN_ANCHORS

    @property
    def is_out_of_range(self) -> Bools:
        return np.asarray((np.abs(self.offsets).max(axis=1) > _MAX_OFFSET) | (self.spread > _MAX_SPREAD))

    def fill_from(self, fallback: Calibration) -> Calibration:
        """This calibration, with that of `fallback` for the samples that have too few anchors."""
        pairs = zip(vars(self).values(), vars(fallback).values(), strict=True)
        return Calibration(*(np.where(self.has_anchors, own.T, other.T).T for own, other in pairs))

    def correct_betas(self, beta: Floats) -> Floats:
        corrected = np.array(beta, order="C")
        if self.offsets.any():
            _subtract_offsets(corrected, np.ascontiguousarray(self.offsets))
        return corrected

    def correct_matrix(self, source: Matrix) -> Matrix:
        """`source`, whose samples are this calibration's, with β corrected as it is read."""
        if not self.offsets.any():
            return source
        offsets = np.zeros((source.columns.max() + 1, len(_GRID)))
        offsets[source.columns] = self.offsets
        return replace(source, cells=_CalibratedCells(source.cells, offsets))


@dataclass(frozen=True)
class _CalibratedCells:
    cells: CellReader
    offsets_by_column: Floats

    def has_value(self, value: str) -> bool:
        return value == "beta"

    def is_stored(self, value: str) -> bool:
        return False

    def read_blocks(self, values: Sequence[str], rows: Ints, columns: Ints) -> list[Floats]:
        blocks = [np.ascontiguousarray(block) for block in self.cells.read_blocks(values, rows, columns)]
        for block in blocks:
            _subtract_offsets(block, self.offsets_by_column[columns])
        return blocks


@kernel
def _subtract_offsets(beta: Floats, offsets: Floats) -> None:
    n_steps = offsets.shape[1] - 1
    for i in range(beta.shape[0]):
        for j in range(beta.shape[1]):
            if 0 <= beta[i, j] <= 1:
                position = beta[i, j] * n_steps
                step = min(int(position), n_steps - 1)
                beta[i, j] -= offsets[j, step] + (position - step) * (offsets[j, step + 1] - offsets[j, step])


def select_first_probes(source: Matrix) -> Ints:
    """The rows of the first N_CANDIDATES probes by id: an arbitrary part of an array that is usually contiguous."""
    return np.sort(np.asarray(pc.bottom_k_unstable(source.features["probe_id"], N_CANDIDATES), np.int64))


@dataclass(frozen=True)
class BetaAnchors:
    """Probes whose β hardly varies among the training samples, with its centre and SD."""

    probes: list[str]
    centre: Floats
    sd: Floats
    # The upper limit of the training samples' fractions of outliers.
    max_outlier_fraction: float = 0.0

    @classmethod
    def from_training(cls, source: Matrix) -> Self:
        """The more stable half of the candidates at each level of β. No label is used, so folds can share them."""
        source = source.restore_features()
        source = source.take_features(select_first_probes(source))
        order = np.asarray(pc.sort_indices(source.features["probe_id"]))
        beta = source.load("beta")[order]
        is_usable = (np.isnan(beta).mean(axis=1) <= 0.1) & (np.fmax.reduce(beta, axis=1) > np.fmin.reduce(beta, axis=1))
        order, beta = order[is_usable], beta[is_usable]
        centre, sd = compute_column_medians(beta.T), np.nanstd(beta, axis=1)
        level, stability = np.digitize(centre, _LEVEL_EDGES), np.zeros(len(sd))
        for members in (level == index for index in np.unique(level)):
            stability[members] = np.argsort(np.argsort(sd[members], kind="stable")) / members.sum()
        # A level may consist of markers of cell mix, all of which vary, and so have no anchors.
        logit_sd = sd / np.maximum(centre * (1 - centre), 0.02)
        is_stable = (stability < 0.5) & (logit_sd <= _MAX_RELATIVE_SD * compute_column_medians(logit_sd[:, None]))
        # Thinning by id, not by SD, avoids anchors whose SD is low by chance.
        chosen = np.flatnonzero(is_stable)[:_MAX_ANCHORS]
        if len(chosen) < _MIN_ANCHORS:
            return cls([], np.empty(0), np.empty(0))
        probes, beta = source.features["probe_id"].take(order[chosen]).to_pylist(), beta[chosen]
        beta = cls(probes, centre[chosen], np.zeros(len(chosen)))._fit_offsets(beta).correct_betas(beta)
        centre, sd = compute_column_medians(beta.T), np.nanstd(beta, axis=1, ddof=1).clip(1e-4)
        for side in (centre < 0.5, centre >= 0.5):
            # The typical training sample defines a spread of 1, whatever the shape of the noise.
            spreads = SD_PER_MAD * compute_column_medians(np.abs(beta - centre[:, None])[side] / sd[side, None])
            sd[side] *= np.nan_to_num(compute_column_medians(spreads[:, None])[0])
        sd = sd.clip(1e-4).round(5)
        fractions = (np.abs(beta - centre[:, None]) > _OUTLIER_Z * sd[:, None]).mean(axis=0)
        margin = 4 * np.sqrt(max(np.median(fractions), 0.01) / len(beta))
        return cls(probes, centre.round(5), sd, round(float(np.median(fractions) + margin), 5))

    @classmethod
    def from_json(cls, text: str) -> Self:
        probes, centre, sd, limit = parse_anchors(text, "max_outlier_fraction")
        return cls(probes, centre, sd, float(limit))

    def to_json(self) -> str | None:
        fields: dict[str, object] = {"features": self.probes, "centre": self.centre.tolist(), "sd": self.sd.tolist()}
        fields["max_outlier_fraction"] = self.max_outlier_fraction
        return json.dumps(fields, separators=(",", ":")) if self.probes else None

    def calibrate_samples(self, source: Matrix) -> Calibration:
        if not self.probes:
            return Calibration.create_identity(len(source.samples))
        beta = self._load_betas(source)
        calibration = self._fit_offsets(beta)
        abs_z = np.abs(calibration.correct_betas(beta) - self.centre[:, None]) / self.sd[:, None]
        spread = np.ones(len(source.samples))
        for side in (abs_z[self.centre < 0.5], abs_z[self.centre >= 0.5]):
            estimate, n = SD_PER_MAD * compute_column_medians(side), (~np.isnan(side)).sum(axis=0)
            is_larger = (n >= _MIN_ANCHORS) & (estimate > 1.1 + 4 / np.sqrt(np.maximum(n, 1)))
            spread = np.where(is_larger, np.maximum(spread, estimate), spread)
        outlier_fraction = (abs_z > _OUTLIER_Z * spread).sum(axis=0) / np.maximum(calibration.n_anchors, 1)
        return replace(
            calibration,
            spread=spread,
            outlier_fraction=np.where(outlier_fraction > self.max_outlier_fraction, outlier_fraction, 0),
        )

    def calibrate_without_defects(self, source: Matrix) -> Calibration:
        """For a model's own probes in place of anchors: most of them are no defect in any one sample."""
        beta = self._load_betas(source)
        beta[np.abs(beta - self.centre[:, None]) > _MAX_OWN_PROBE_DEVIATION] = np.nan
        return self._fit_offsets(beta)

    def _load_betas(self, source: Matrix) -> Floats:
        return load_features(source.restore_features(), pa.array(self.probes), "beta")

    def _fit_offsets(self, beta: Floats) -> Calibration:
        """Interpolate the median deviation at each level of β. Offsets within sampling error stay 0."""
        level = np.digitize(self.centre, _LEVEL_EDGES if len(beta) >= _MIN_ANCHORS_FOR_LEVELS else [0.5])
        knots, medians, squared_z = np.full((3, level.max() + 1, beta.shape[1]), np.nan)
        for index in np.unique(level):
            members = level == index
            deviation = beta[members] - self.centre[members, None]
            n, median = (~np.isnan(deviation)).sum(axis=0), compute_column_medians(deviation)
            sd = np.maximum(
                SD_PER_MAD * compute_column_medians(np.abs(deviation - median)), np.median(self.sd[members])
            )
            medians[index] = np.where(n >= _MIN_LEVEL_ANCHORS, median, np.nan)
            knots[index] = np.median(self.centre[members]) + medians[index]
            # A median has π/2 times the variance of a mean.
            squared_z[index] = (medians[index] / np.maximum(sd, 1e-4)) ** 2 * n / (np.pi / 2)
        n_levels = (~np.isnan(medians)).sum(axis=0)
        calibration = replace(Calibration.create_identity(beta.shape[1]), n_anchors=(~np.isnan(beta)).sum(axis=0))
        # This is near the 99.99% point of χ².
        for sample in np.flatnonzero(np.nan_to_num(squared_z).sum(axis=0) > 14 + 2.2 * n_levels):
            is_known = ~np.isnan(medians[:, sample])
            x, y = knots[is_known, sample], medians[is_known, sample]
            if x.max() < 0.5 or x.min() > 0.5:
                x, y = np.append(x, float(x.max() < 0.5)), np.append(y, 0)
            calibration.offsets[sample] = np.interp(_GRID, np.sort(x), y[np.argsort(x)])
        return calibration
