"""A fitted risk score, read back from its table and applied to samples."""

import hashlib
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa

from epiduck.common.arrays import Bools, Floats, Ints, to_floats
from epiduck.common.messages import EpiduckError, format_list
from epiduck.common.parallel import parallel_map, split_range
from epiduck.genomics.matching import load_features, match_features
from epiduck.genomics.matrix import Matrix
from epiduck.genomics.sheets import get_column, has_column
from epiduck.udfs.field_defects.calibration import N_CANDIDATES, BetaAnchors, Calibration
from epiduck.udfs.field_defects.risk import NormalRange, compute_z_threshold
from epiduck.udfs.models.anchors import get_anchor_text

N_HASHED_PROBES = 16
_BLOCK_PROBES = 256


def hash_samples(source: Matrix, probes: Sequence[str]) -> list[str]:
    """A hash of each sample's id and its β at `probes`, by which a model identifies its training samples.

    The β distinguishes the samples of another cohort that reuses the ids.
    """
    # A store uses single precision, so the hash is the same from a store and from a file.
    top = np.nan_to_num(load_features(source.restore_features(), probes, "beta").T, nan=-1).astype("<f4")
    named = zip(source.samples, top, strict=True)
    return [hashlib.sha256(sample.encode() + values.tobytes()).hexdigest()[:10] for sample, values in named]


@dataclass(frozen=True)
class ProbeDeviations:
    """Some rows of a model, and those probes × samples."""

    rows: Ints
    beta: Floats
    z: Floats
    is_defect: Bools


@dataclass(frozen=True)
class FieldDefectModel:
    """A result of `fit_field_defects`, with its rows sorted by rank."""

    table: pa.Table
    reference: NormalRange
    p_threshold: float

    @classmethod
    def from_table(cls, table: pa.Table) -> Self:
        def read_finite_column(name: str) -> Floats:
            values = to_floats(get_column(table, name, "The model"))
            if not np.isfinite(values).all():
                raise EpiduckError(f"The model has no {name} for some probes. Use a table from fit_field_defects().")
            return values

        if not len(table):
            raise EpiduckError("The model has no rows. Use a table from fit_field_defects().")
        table = table.take(np.argsort(read_finite_column("rank"), kind="stable"))
        thresholds = np.unique(read_finite_column("p_threshold"))
        if len(get_column(table, "probe_id", "The model").unique()) < len(table):
            raise EpiduckError("The model lists a probe more than once. Keep one fit in each table.")
        if len(thresholds) > 1 or not 0 < thresholds[0] <= 1:
            raise EpiduckError(f"The model needs one p_threshold between 0 and 1, and has {format_list(thresholds)}.")
        return cls(
            table,
            NormalRange(read_finite_column("n_normal"), read_finite_column("mean"), read_finite_column("sd")),
            float(thresholds[0]),
        )

    @property
    def probes(self) -> pa.Array:
        return get_column(self.table, "probe_id").cast(pa.string())

    def get_constant(self, name: str) -> str | float | None:
        """A value that is the same in every row, or is only in the first."""
        return get_column(self.table, name)[0].as_py() if has_column(self.table, name) else None

    def find_training_samples(self, source: Matrix) -> tuple[Bools, Bools]:
        """Which samples were the model's normals, and which its cases."""
        hashed_probes = self.get_constant("hashed_probes")
        hashes = hash_samples(
            source, json.loads(str(hashed_probes)) if hashed_probes else self.probes[:N_HASHED_PROBES].to_pylist()
        )
        normal, case = (
            np.isin(hashes, str(self.get_constant(f"{name}_hashes")).split()) for name in ("normal", "case")
        )
        return normal, case

    @property
    def has_training_hashes(self) -> bool:
        """False for a subset of a model that lacks the row with its hashes."""
        return not has_column(self.table, "case_hashes") or self.get_constant("case_hashes") is not None

    def calibrate_samples(self, source: Matrix, adjust: bool = True) -> Calibration:
        """By the model's anchors, or by its own probes for an older model and for a sample that lacks the anchors."""
        calibration = Calibration.create_identity(len(source.samples))
        if adjust and (text := get_anchor_text(self.table)):
            calibration = BetaAnchors.from_json(text).calibrate_samples(source)
        if not adjust or calibration.has_anchors.all():
            return calibration
        top = slice(N_CANDIDATES)
        own_probes = BetaAnchors(self.probes[top].to_pylist(), self.reference.mean[top], self.reference.sd[top])
        fallback = own_probes.calibrate_without_defects(source)
        # The training samples defined the normal range as they are.
        fallback.offsets[np.logical_or(*self.find_training_samples(source))] = 0
        return calibration.fill_from(fallback)

    def map_blocks[R](
        self, function: Callable[[ProbeDeviations], R], source: Matrix, calibration: Calibration
    ) -> Iterator[R]:
        """Apply `function` to each block of probes. A training normal is compared with the other normals."""
        is_training_normal = self.find_training_samples(source)[0]
        probes = self.probes
        model_rows, source_rows = match_features(probes, source.features["probe_id"])
        # Sorting by source row makes each block's reads contiguous.
        source_row_by_probe = np.full(len(probes), -1)
        source_row_by_probe[model_rows] = source_rows
        order, limit = np.argsort(source_row_by_probe), compute_z_threshold(self.p_threshold)

        def process_block(block: slice) -> R:
            rows = order[block]
            beta = load_features(
                source.take_features(source_rows[np.isin(model_rows, rows)]), probes.take(rows), "beta"
            )
            z = self.reference.take_probes(rows).compute_z_scores(calibration.correct_betas(beta), is_training_normal)
            z /= calibration.spread
            return function(ProbeDeviations(rows, beta, z, np.abs(z) > limit))

        return parallel_map(process_block, split_range(len(order), _BLOCK_PROBES), "Comparing with the normals")
