"""SQL bindings for multiple-testing adjustment."""

from itertools import pairwise

import numpy as np
import pyarrow as pa

from epiduck.common.arrays import Floats, flatten_lists, to_floats
from epiduck.common.messages import EpiduckError
from epiduck.udfs.core import Numbers, Probability, aggregate
from epiduck.udfs.stats import adjustment

TOPIC = "statistics"


@aggregate(TOPIC, "DOUBLE[]")
def p_adjust(p_value: Numbers, method: adjustment.Adjustment = "bh") -> pa.Array:
    """A list of p-values, adjusted and in the same order, as R's p.adjust. For a query's rows, use adjust_p.

    Arguments:
        p_value: the p-values; NULL stays NULL and does not count as a test
        method: 'bh', 'by', 'holm', 'bonferroni' or 'storey'

    Example:
        SELECT p_adjust([0.001, 0.02, NULL, 0.04], method := 'holm');
    """
    adjusted = np.concatenate([adjustment.adjust_p_values(p, method) for p in _split_families(p_value)])
    return pa.LargeListArray.from_arrays(flatten_lists(p_value)[0], pa.array(adjusted, from_pandas=True))


@aggregate(TOPIC, "DOUBLE")
def storey_pi0(p_value: Numbers, cutoff: Probability | None = None) -> Floats:
    """The proportion of tests whose null hypothesis is true, as qvalue's pi0est. It is 1 if no p-value is large.

    Arguments:
        p_value: the p-values; NULL is excluded
        cutoff: Storey's λ; by default, estimates at 0.05 to 0.95 are smoothed

    Paper: Storey and Tibshirani 2003

    Example:
        SELECT storey_pi0(p_value) FROM differential_methylation('tissue', 'tumour', 'normal');
    """
    if cutoff == 1:
        raise EpiduckError("cutoff is 1, but must be below 1.")
    return np.array([adjustment.estimate_pi0(p, cutoff) for p in _split_families(p_value)])


def _split_families(lists: pa.Array) -> list[Floats]:
    offsets, elements = flatten_lists(lists)
    p = to_floats(elements)
    for invalid_value in p[(p < 0) | (p > 1)][:1]:
        raise EpiduckError(f"A p-value is {invalid_value:g}, but must be from 0 to 1. Check the p_value argument.")
    return [p[start:stop] for start, stop in pairwise(offsets)]
