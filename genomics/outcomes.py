"""Survival outcomes: the spellings of an event, and the checks on follow-up times."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from epiduck.common.arrays import Floats, Ints, make_contiguous
from epiduck.common.messages import EpiduckError
from epiduck.genomics.covariates import read_numbers
from epiduck.genomics.sheets import get_column

# cBioPortal puts the code first, as in 1:DECEASED and 0:DiseaseFree.
_EVENT_PATTERNS = (
    (1.0, r"1(\.0*)?( ?:.*)?|true|y(es)?|dead|deceased|died|death|event|recurr?ed(/progressed)?|progressed|relapsed?"),
    (0.0, r"0(\.0*)?( ?:.*)?|false|no?|alive|living|censored|no event|(disease|progression|recurrence|relapse) ?free"),
    (np.nan, r"|n/?a|nan|null|'?--|\.|\[.*\]|unknown|not (reported|available|applicable)"),
)


def parse_events(labels: pa.Array | pa.ChunkedArray, name: str) -> Floats:
    """Return 1 for an event, 0 for censoring and NaN for missing. `name` is the column's, for errors."""

    def parse_label(label: str) -> float:
        text = re.sub(r"(?<=\w)[-_ ]+", " ", label.strip().lower())
        for value, pattern in _EVENT_PATTERNS:
            if re.fullmatch(pattern, text):
                return value
        raise EpiduckError(
            f"{name} has the value {label}. It must be boolean, 0/1, Dead/Alive or coded as in 1:DECEASED. "
            "Otherwise derive it with a comparison, as in status = 2."
        )

    encoded = pc.dictionary_encode(make_contiguous(labels).cast(pa.string()))
    values = np.array([*map(parse_label, encoded.dictionary.to_pylist()), np.nan])
    return np.asarray(values[encoded.indices.fill_null(-1).to_numpy()])


def validate_times(times: Floats, events: Floats, name: str, group: Ints | None = None) -> Floats:
    """Return `times` with NaN for infinite values. Reject negative ones, and times that only one outcome has.

    Each `group` is checked separately. It may be small, so one missing time is not rejected there.
    """
    times = np.where(np.isinf(times), np.nan, times)
    if (is_negative := times < 0).any():
        raise EpiduckError(
            f"{name} has negative values, such as {times[is_negative].min():g}. Correct them, or set them to NULL."
        )
    if not (is_missing := np.isnan(times)).any():
        return times
    min_count, group = (1, np.zeros(len(times), np.int64)) if group is None else (2, group)
    counts = np.array([np.bincount(group, events == outcome) for outcome in (0, 1)])
    shares = np.array([np.bincount(group, (events == outcome) & ~is_missing) for outcome in (0, 1)]) / counts.clip(1)
    for outcome, index in np.argwhere((counts >= min_count) & (shares < 0.1 * shares[::-1]))[:1]:
        raise EpiduckError(
            f"{name} is missing for {'almost ' * bool(shares[outcome, index])}every "
            f"{'subject with an event' if outcome else 'censored subject'}, so the estimates would be biased. "
            "Use a time that all subjects have, such as coalesce(days_to_death, days_to_last_follow_up)."
        )
    return times


def read_outcomes(sheet: pa.Table, time: str, event: str) -> tuple[Floats, Floats]:
    """Return the checked times and events of the sheet's columns `time` and `event`, with NaN for missing."""
    events = parse_events(get_column(sheet, event), event)
    return validate_times(read_numbers(sheet, time), events, time), events
