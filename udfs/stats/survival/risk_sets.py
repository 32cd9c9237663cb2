"""Sums over the subjects at risk at each event, with strata, delayed entry and Efron's handling of ties."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from epiduck.common.arrays import Floats, Ints


@dataclass(frozen=True)
class RiskSets:
    """A step is a distinct stratum and exit time. A subject is at risk from `first_step` to `last_step`, inclusive."""

    step_times: Floats
    stratum_starts: Ints
    first_step: Ints
    last_step: Ints
    # The subjects with an event, by step, and the share of the tied events that is removed from each one's risk set.
    event_rows: Ints
    tie_fractions: Floats

    @classmethod
    def from_outcomes(
        cls, entries: Floats, times: Floats, events: Floats, strata: Ints | None = None, efron: bool = False
    ) -> RiskSets:
        distinct_times, ranks = np.unique(times, return_inverse=True)
        offsets = np.zeros(len(times), np.int64) if strata is None else strata * len(distinct_times)
        keys, last_step = np.unique(offsets + ranks, return_inverse=True)
        first_step = np.searchsorted(keys, offsets + np.searchsorted(distinct_times, entries, "right"))
        event_rows = np.flatnonzero(events)[np.argsort(last_step[events > 0], kind="stable")]
        steps = last_step[event_rows]
        fractions = (np.arange(len(steps)) - np.searchsorted(steps, steps)) / np.bincount(steps)[steps] * efron
        step_times, starts = distinct_times[keys % len(distinct_times)], np.searchsorted(keys, np.unique(offsets))
        return cls(step_times, starts, first_step, last_step, event_rows, fractions)

    @property
    def event_steps(self) -> Ints:
        return self.last_step[self.event_rows]

    def sum_by_step(self, steps: Ints, values: NDArray[Any]) -> Floats:
        sums = np.zeros((len(self.step_times), *values.shape[1:]))
        np.add.at(sums, steps, values)
        return sums

    def sum_at_risk(self, values: Floats) -> Floats:
        """Return, for each step, the sum of the rows of `values` over the subjects at risk."""
        is_delayed = ~np.isin(self.first_step, self.stratum_starts)
        changes = self.sum_by_step(self.last_step, values)
        changes -= self.sum_by_step(self.first_step[is_delayed] - 1, values[is_delayed])
        return np.concatenate([part[::-1].cumsum(axis=0)[::-1] for part in np.split(changes, self.stratum_starts[1:])])

    def sum_for_events(self, values: Floats) -> Floats:
        """Return, for each event, the sum of the rows of the matrix `values` over its risk set."""
        tied = self.sum_by_step(self.event_steps, values[self.event_rows])[self.event_steps]
        return np.asarray(self.sum_at_risk(values)[self.event_steps] - self.tie_fractions[:, None] * tied)

    def sum_for_subjects(self, values: Floats) -> Floats:
        """The transpose of `sum_for_events`: each subject's sum of the rows of the events whose risk set has it."""
        by_step = self.sum_by_step(self.event_steps, values)
        cumulative = np.concatenate([part.cumsum(axis=0) for part in np.split(by_step, self.stratum_starts[1:])])
        sums: Floats = cumulative[self.last_step] - (cumulative - by_step)[self.first_step]
        removed = self.sum_by_step(self.event_steps, self.tie_fractions[:, None] * values)
        sums[self.event_rows] -= removed[self.event_steps]
        return sums

    def estimate_curve(self) -> tuple[Floats, Floats, Floats, Floats]:
        """Return each step's number at risk, number of events, Kaplan–Meier estimate and variance of its logarithm."""
        at_risk = self.sum_at_risk(np.ones(len(self.last_step)))
        events = self.sum_by_step(self.event_steps, np.ones(len(self.event_rows)))
        with np.errstate(divide="ignore"):
            return at_risk, events, np.cumprod(1 - events / at_risk), np.cumsum(events / at_risk / (at_risk - events))
