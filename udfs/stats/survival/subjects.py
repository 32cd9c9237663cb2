"""One row for each subject of a survival analysis, from a sheet of subjects or of samples."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from epiduck.common.arrays import Floats, Ints
from epiduck.common.messages import EpiduckError, format_list
from epiduck.genomics.context import record_decision
from epiduck.genomics.covariates import find_missing, read_categories, read_numbers
from epiduck.genomics.design import Cohort
from epiduck.genomics.outcomes import parse_events, read_outcomes
from epiduck.genomics.sheets import get_column, get_labels
from epiduck.genomics.tissues import is_primary_tumour


@dataclass(frozen=True)
class FollowUp:
    """The subjects that have every value. `entries` is -inf without delayed entry."""

    sheet: pa.Table
    entries: Floats
    times: Floats
    events: Floats
    # Each subject's family, or None if no two are related.
    families: Ints | None


def select_follow_up(sheet: pa.Table, time: str, event: str, entry: str | None, variables: Sequence[str]) -> FollowUp:
    names = [time, event, entry] if entry else [time, event]
    subjects = _merge_samples(sheet, names, variables)
    times, events = read_outcomes(subjects.sheet, time, event)
    entries = read_numbers(subjects.sheet, entry) if entry else np.full(len(times), -np.inf)
    is_followed = ~np.isnan(times) & ~np.isnan(events)
    is_complete = is_followed & ~np.isnan(entries)
    for name in variables:
        is_complete &= ~find_missing(subjects.sheet, name)
    if not is_complete.any():
        raise EpiduckError(f"No subject has a value in each of {format_list([*names, *variables])}.")
    ids = np.array(subjects.samples)
    if (is_late := is_complete & (entries > times)).any():
        raise EpiduckError(
            f"{entry} is after {time} for {format_list(ids[is_late], 4)}. Measure both from one origin, in one unit."
        )
    if not is_complete.all():
        record_decision(
            f"{(~is_complete).sum():,} of {len(ids):,} subjects lack a value and are excluded: "
            f"{format_list(ids[~is_complete], 4)}."
        )
    if (is_instant := is_complete & (entries == times)).any():
        record_decision(f"{is_instant.sum():,} subjects have {entry} = {time}, so they are never at risk.")
    is_used = is_complete & ~is_instant
    if not is_used.any():
        raise EpiduckError(f"No subject has {entry} before {time}.")
    subjects = subjects.take(is_used)
    families = subjects.units if len(set(subjects.units)) < len(subjects.samples) else None
    return FollowUp(subjects.sheet, entries[is_used], times[is_used], events[is_used], families)


def _merge_samples(sheet: pa.Table, outcomes: Sequence[str], variables: Sequence[str]) -> Cohort:
    """Give each subject the first value of each column: from its primary tumours if possible, in order of sample id."""
    if not len(sheet):
        raise EpiduckError("The sheet has no rows. Ingest a clinical table with the kind samples.")
    ids = [name or f"row {index + 1}" for index, name in enumerate(get_labels(sheet, "subject_id", "sample_id"))]
    subject_codes = Cohort(ids, sheet).subjects
    is_other = np.array([not is_primary_tumour(label) for label in get_labels(sheet, "tissue")])
    order = np.lexsort([np.array(get_labels(sheet, "sample_id"), str), is_other, subject_codes])
    first_rows = order[np.unique(subject_codes[order], return_index=True)[1]]
    columns = {"family_id": pa.array(get_labels(sheet, "family_id"), pa.string()).take(first_rows)}
    for name in dict.fromkeys(name.lower() for name in [*outcomes, *variables]):
        column, codes = get_column(sheet, name), read_categories(sheet, name).codes
        if name == outcomes[1].lower():
            codes = np.nan_to_num(parse_events(column, outcomes[1]), nan=-1).astype(np.int64)
        present = order[codes[order] >= 0]
        subjects, indices = np.unique(subject_codes[present], return_index=True)
        rows = first_rows.copy()
        rows[subjects] = present[indices]
        chosen = rows[subject_codes]
        differs = (codes >= 0) & (codes != codes[chosen]) & (is_other == is_other[chosen])
        if conflicts := sorted({ids[row] for row in np.flatnonzero(differs)}):
            description = f"{name} differs between the samples of {format_list(conflicts, 4)}"
            if name in map(str.lower, outcomes):
                raise EpiduckError(f"{description}. Correct it, or pass a sheet with one row per subject.")
            record_decision(f"{description}; the first sample's is used.")
        columns[name] = column.take(rows)
    return Cohort([ids[row] for row in first_rows], pa.table(columns))
