"""Why a feature could not be tested, for the `note` column."""

import numpy as np
import pyarrow as pa

from epiduck.common.arrays import Bools, Floats, decode_notes
from epiduck.udfs.stats.moments import Moments

CONSTANT = "values do not vary"
TOO_FEW = "too few values"
NO_PAIRS = "too few complete pairs"
INFINITE = "a value is infinite"


def explain_missing_p(p_value: Floats, causes: dict[str, Bools], default_note: str = CONSTANT) -> pa.Array:
    """Return NULL where `p_value` is defined, and otherwise the first of `causes` that applies."""
    codes = np.select([~np.isnan(p_value), *causes.values()], range(len(causes) + 1), len(causes) + 1)
    return decode_notes(codes, [None, *causes, default_note])


def build_two_group_notes(
    p_value: Floats, moments: Moments, default_note: str = CONSTANT, paired: bool = False, min_count: int = 2
) -> pa.Array:
    controls, cases = moments.n.T
    causes = {
        NO_PAIRS: paired & (cases < min_count),
        "no values in cases": cases == 0,
        "no values in controls": controls == 0,
        INFINITE: ~np.isfinite(moments.squares.sum(axis=1)),
        TOO_FEW: np.minimum(cases, controls) < min_count,
    }
    return explain_missing_p(p_value, causes, default_note)


def build_group_notes(p_value: Floats, moments: Moments) -> pa.Array:
    causes = {
        "fewer than two groups have values": (moments.n > 0).sum(axis=1) < 2,
        INFINITE: ~np.isfinite(moments.squares.sum(axis=1)),
        TOO_FEW: (moments.n == 1).any(axis=1) | (moments.n < 3).all(axis=1),
    }
    return explain_missing_p(p_value, causes, "values do not vary within a group")


def build_pair_notes(p_value: Floats, n: Floats, min_count: int = 2, default_note: str = CONSTANT) -> pa.Array:
    return explain_missing_p(p_value, {NO_PAIRS: n < min_count}, default_note)
