"""Which features are altered in which samples of a comparison, and the risk score that counts them."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from epiduck.common.arrays import Bools, Floats, Ints
from epiduck.common.messages import notify
from epiduck.common.parallel import split_range
from epiduck.genomics.design import Comparison, select_comparison
from epiduck.genomics.matrix import Matrix
from epiduck.genomics.sheets import require_same_build
from epiduck.udfs.copy_number.calls import UNCALLED, SegmentCalls
from epiduck.udfs.copy_number.loci import Loci

type States = NDArray[np.int8]
type StatePredicate = Callable[[States], Bools]

# The paper tries these counts of altered cases.
MIN_ALTERED_GRID = np.arange(1, 11)


@dataclass(frozen=True)
class Alterations:
    """Copy-number states, stored once per distinct row (pattern): features in the same segments share one."""

    groups: Comparison
    loci: Loci
    # Patterns × samples.
    states: States
    # Each feature's pattern, and each pattern's number of features.
    pattern: Ints
    weight: Floats
    calls: SegmentCalls
    build: str | None

    @classmethod
    def from_segments(
        cls,
        source: pa.Table,
        log_ratios: Matrix | None,
        features: pa.Table,
        sheet: pa.Table,
        factor: str,
        case_level: str,
        control_level: str,
        independent: bool = False,
    ) -> Alterations:
        """With `independent`, for counts and tests, each subject or family has one sample in a group."""
        calls, loci = SegmentCalls.from_table(source, log_ratios), Loci.from_table(features)
        groups = select_comparison(sheet, calls.samples, factor, case_level, control_level)
        groups = groups.select_independent(groups.is_case) if independent else groups
        calls = calls.select_samples(groups.samples).apply_common_rule()
        rules = calls.central_shares + calls.has_sample_thresholds
        if not set(rules[groups.is_case]) & set(rules[~groups.is_case]):
            notify(
                "The state_code of cases and of controls came from different rules, which confounds the comparison. "
                "Call segment_states() with its default method, and with bins for both groups or for neither."
            )
        build = require_same_build(segments=calls.intervals.build, features=loci.intervals.build)
        states, pattern = calls.compute_state_patterns(loci)
        return cls(groups, loci, states, pattern, np.bincount(pattern).astype(np.float64), calls, build)

    def count_samples(self, predicate: StatePredicate, sample_masks: Bools) -> Ints:
        """Per pattern, the samples in `sample_masks` (one mask, or a column each) that satisfy `predicate`."""
        blocks = split_range(len(self.states), max(2**20 // self.states.shape[1], 1))
        return np.concatenate([count_by_mask(predicate(self.states[block]), sample_masks) for block in blocks]).astype(
            np.int64
        )

    def has_enough_calls(self, cases: Bools, controls: Bools) -> Bools:
        """Which patterns are called in over half of each group. Missing calls could hide an alteration."""
        group_masks = np.stack([cases, controls], axis=1)
        return np.asarray((2 * self.count_samples(is_called, group_masks) > group_masks.sum(axis=0)).all(axis=1))

    def count_defects(self, cases: Bools, controls: Bools) -> tuple[Ints, Ints]:
        """Per pattern, the number of altered cases, or 0 if any control is altered; then the reverse."""
        counts = self.count_samples(is_altered, np.stack([cases, controls], axis=1))
        counts *= self.has_enough_calls(cases, controls)[:, None] & (counts[:, ::-1] == 0)
        return counts[:, 0], counts[:, 1]

    def compute_scores(self, training: Bools, min_altered: Ints, min_present: float) -> Floats:
        """Settings × samples: the altered fraction of the defects found in `min_altered` or more training cases."""
        defects, _ = self.count_defects(training & self.groups.is_case, training & ~self.groups.is_case)
        used = np.flatnonzero(defects)
        selected_weights = (defects[used] >= min_altered[:, None]) * self.weight[used]
        return np.where(
            selected_weights.any(axis=1, keepdims=True),
            compute_altered_fraction(self.states[used], selected_weights, min_present)[0],
            0,
        )


def is_called(states: States) -> Bools:
    return np.not_equal(states, UNCALLED)


def is_gained(states: States) -> Bools:
    return (states > 0) & is_called(states)


def is_lost(states: States) -> Bools:
    return states < 0


def is_altered(states: States) -> Bools:
    return np.not_equal(states, 0) & is_called(states)


def count_by_mask(matches: Bools, sample_masks: Bools) -> NDArray[np.float32]:
    """Patterns × samples, summed over each mask. Single precision counts exactly up to 16 million."""
    sums = matches.astype(np.float32) @ sample_masks.reshape(len(sample_masks), -1).astype(np.float32)
    return sums.reshape(len(matches), *sample_masks.shape[1:])


def compute_altered_fraction(states: States, weights: Floats, min_present: float) -> tuple[Floats, Floats]:
    """Per row of pattern `weights` and per sample: the altered fraction of the called weight, and that weight."""
    altered_weight, present = np.zeros((2, len(weights), states.shape[1]))
    for block in split_range(len(states), 1024):
        altered_weight += weights[:, block] @ is_altered(states[block])
        present += weights[:, block] @ is_called(states[block])
    has_enough = (present > 0) & (present >= min_present * weights.sum(axis=1, keepdims=True))
    return altered_weight / np.where(has_enough, present, np.nan), present
