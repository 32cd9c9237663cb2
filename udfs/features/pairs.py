"""The subjects that have samples in both of two groups."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from epiduck.common.arrays import Bools, Floats, Ints
from epiduck.common.messages import EpiduckError
from epiduck.genomics.context import record_decision
from epiduck.genomics.design import Comparison
from epiduck.udfs.stats.moments import Moments, average_column_runs, compute_paired_differences


@dataclass(frozen=True)
class SamplePairs:
    # The samples in order of group and subject, and where each subject's replicates in a group start among them.
    order: Ints
    starts: Ints

    @classmethod
    def from_subjects(cls, subjects: Ints, is_case: Bools) -> Self:
        """Every subject must be in both groups."""
        order = np.lexsort((subjects, is_case))
        is_first = (np.diff(subjects[order], prepend=-1) != 0) | np.diff(is_case[order], prepend=True)
        return cls(order, np.append(np.flatnonzero(is_first), len(order)))

    def compute_differences(self, block: Floats) -> tuple[Floats, Moments]:
        """Case minus control for each subject, and the moments of controls and of cases in complete pairs."""
        columns = self.order
        if len(self.starts) <= len(self.order):
            block = average_column_runs(block.take(self.order, axis=1), self.starts)
            columns = np.arange(block.shape[1])
        controls, cases = np.split(columns, 2)
        return compute_paired_differences(block, cases, controls)

    def combine_weights(self, weights: Floats) -> Floats:
        """The inverse variance of each difference."""
        variances = np.add.reduceat(1 / weights[:, self.order], self.starts[:-1], axis=1) / np.diff(self.starts) ** 2
        controls, cases = np.split(variances, 2, axis=1)
        return np.asarray(1 / (controls + cases))


def select_paired_subjects(groups: Comparison) -> Comparison:
    subjects = groups.subjects
    paired = np.intersect1d(subjects[groups.is_case], subjects[~groups.is_case])
    if not len(paired):
        raise EpiduckError("No subject is in both groups. A paired test matches samples by the sheet's subject_id.")
    if len(paired) < (subject_count := len(set(subjects))):
        record_decision(
            f"The {subject_count - len(paired):,} of {subject_count:,} subjects without a pair are excluded."
        )
    return groups.take(np.isin(subjects, paired))
