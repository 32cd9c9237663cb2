"""The significance tests of CBS (Venkatraman and Olshen 2007).

A permutation test here only decides whether its p-value is below a significance level. It runs in rounds, with its
state in `counts` (permutations done, permutations as extreme), so that the caller can stop between them.
"""

import math

import numpy as np
from numpy.typing import NDArray

from epiduck.common.arrays import Floats, Ints
from epiduck.udfs.core.jit import kernel
from epiduck.udfs.core.seeds import Seeds, draw_bits

type Int16s = NDArray[np.int16]
type Int32s = NDArray[np.int32]

NOT_SIGNIFICANT, SIGNIFICANT, UNDECIDED = 0, 1, 2
# A segment up to the first length is tested by permutation alone. In a longer one only short arcs are permuted.
MAX_SHORT_SEGMENT, MAX_SHORT_ARC = 200, 25
_STRIDES = (1, 5, 7, 11, 13, 17, 19, 23, 29, 31, 37, 41, 43, 47, 53, 59)
# The markers that one round shuffles: about a tenth of a second.
MARKERS_PER_ROUND = 20_000_000
# A test stops once the likelihood ratio of the observed rate to the significance level exceeds e^4.6 = 100.
_STOP_LOG_RATIO = 4.6
# A permutation that ties with the data must count in spite of rounding.
_TIE_FACTOR = 0.99999
_LOW_BITS = np.uint64(0xFFFFFFFF)


@kernel
def compute_long_arc_p(t: float, n: int) -> float:
    """Siegmund's approximation to the probability that an arc longer than SHORT_ARC reaches the statistic t."""
    if t > 12:
        return 0.0
    # On the logit scale the integrand is smooth enough for a few midpoints.
    steps = 32
    step = math.log(n / (MAX_SHORT_ARC + 1) - 1) / steps
    total = 0.0
    for index in range(steps):
        spread = 2 + 2 * math.cosh((index + 0.5) * step)
        x = t * math.sqrt(spread / n)
        # The series of log ν(x) in ζ(1/2 - r), which converges far faster than ν's definition.
        log_nu = x * (-0.58259716 + x * x * (0.00345561 - x * x * 1.58861e-5))
        total += math.exp(2 * log_nu) * spread * step
    return total * t * t * t * math.exp(-t * t / 2) / math.sqrt(8 * math.pi)


@kernel(no_cpython_wrapper=True)
def find_min_significant_t(n: int, alpha: float) -> float:
    """A statistic below which long arcs alone have a p-value above alpha, so that the search can skip weaker arcs."""
    low, high = 2.0, 7.0
    if compute_long_arc_p(low, n) <= alpha:
        return 0.1
    for _ in range(7):
        middle = (low + high) / 2
        if compute_long_arc_p(middle, n) > alpha:
            low = middle
        else:
            high = middle
    return low


@kernel(no_cpython_wrapper=True)
def compute_chernoff_bound(x: Floats, min_length: int, max_length: int, strength: float, sd: float) -> float:
    """An upper bound on the probability that shuffling the centred x gives an arc of these lengths and this strength.

    It is Chernoff's, from the markers' own moment generating function, so it holds for outliers too. By
    Hoeffding's theorem a bound for drawing with replacement holds for shuffling.
    """
    n, rates = len(x), 12
    # The best rate for k Gaussian markers is z / (sd √k). These run from below that of the longest arc upwards.
    base = 0.5 * math.sqrt(strength / max_length) / (sd * sd)
    moments = np.empty((2, rates))
    for index in range(rates):
        moments[0, index], moments[1, index] = 0.0, 0.0
    for value in x:
        up = math.exp(base * value)
        down = 1 / up
        for index in range(0, rates, 2):
            up_twice, down_twice = up * up, down * down
            moments[0, index] += up
            moments[1, index] += down
            moments[0, index + 1] += up_twice * up
            moments[1, index + 1] += down_twice * down
            up, down = up_twice, down_twice
    total = 0.0
    for side in range(2):
        for index in range(rates):
            moments[side, index] = math.log(moments[side, index] / n)
        for k in range(min_length, max_length + 1):
            threshold = base * math.sqrt(_TIE_FACTOR * strength * k * (n - k) / n)
            exponent = 0.0
            for index in range(rates):
                candidate = k * moments[side, index] - threshold * ((1 + 2 * (index & 1)) << (index >> 1))
                exponent = candidate if candidate < exponent else exponent
            total += n * math.exp(exponent)
    return total


@kernel(no_cpython_wrapper=True)
def _decide_significance(n_permutations_run: int, n_extreme: int, level: float, permutations: int) -> int:
    if n_extreme > level * permutations:
        return NOT_SIGNIFICANT
    if n_permutations_run == permutations:
        return SIGNIFICANT
    # The logarithms would cost as much as a short permutation.
    if n_permutations_run > 32 and n_permutations_run % 16:
        return UNDECIDED
    rate = n_extreme / n_permutations_run
    log_ratio = n_extreme * math.log(rate / level) if n_extreme else 0.0
    log_ratio += (
        (n_permutations_run - n_extreme) * math.log((1 - rate) / (1 - level)) if n_extreme < n_permutations_run else 0.0
    )
    if log_ratio > _STOP_LOG_RATIO:
        return NOT_SIGNIFICANT if rate > level else SIGNIFICANT
    return UNDECIDED


@kernel(no_cpython_wrapper=True)
def _has_arc(values: Int32s, stride: int, min_length: int, threshold: Int32s, sums: Int32s) -> bool:
    """Whether some k consecutive markers, read circularly with step `stride`, sum to `threshold[k]` or more."""
    n, total, low, high, index = len(values), 0, 0, 0, 0
    for i in range(n):
        total += values[np.uint64(index)]
        sums[i] = np.int32(total)
        low, high = min(low, total), max(high, total)
        index = index + stride if index + stride < n else index + stride - n
    for i in range(len(sums) - n):
        sums[n + i] = np.int32(sums[i] + total)
    for k in range(min_length, len(threshold)):
        # The threshold increases with k, and no arc's sum exceeds the range of the sums.
        if threshold[k] > high - low + abs(total):
            break
        max_size = np.int32(0)
        for i in range(len(sums) - len(threshold)):
            size = np.int32(abs(np.int32(sums[np.uint64(i + k)] - sums[i])))
            max_size = size if size > max_size else max_size
        if max_size >= threshold[k]:
            return True
    return False


@kernel(no_cpython_wrapper=True)
def _has_candidate_arc(unrolled: Int16s, starts: int, stride: int, threshold: Int16s) -> bool:
    """As `_has_arc` for short arcs, on coarse values that compare 16 at a time. It has no false negatives."""
    max_excess = np.int16(-1)
    for i in range(starts):
        total = np.int16(0)
        # The compiler unrolls two loops of five, though not one of 25, and can then vectorise the loop around them.
        for outer in range(MAX_SHORT_ARC // 5):
            for inner in range(5):
                k = 5 * outer + inner
                total = np.int16(total + unrolled[np.uint64(i + k * stride)])
                excess = np.int16(np.int16(abs(total)) - threshold[k + 1])
                max_excess = excess if excess > max_excess else max_excess
    return bool(max_excess >= 0)


@kernel(no_cpython_wrapper=True)
def run_arc_test(
    x: Floats,
    min_length: int,
    max_length: int,
    strength: float,
    level: float,
    permutations: int,
    counts: Ints,
    state: Seeds,
) -> int:
    """One round of the permutation test that an arc of `min_length` to `max_length` markers reaches `strength`.

    x is centred. A long segment is read several times per shuffle, with prime strides coprime to its length.
    Each reading is itself a uniform permutation, and no two have the same neighbours.
    """
    n = len(x)
    is_long = n > MAX_SHORT_SEGMENT
    largest = 0.0
    for value in x:
        largest = abs(value) if abs(value) > largest else largest
    # In integers many arcs are compared at once, and running sums may overflow without changing their differences.
    scale = 2.0**30 / (largest * max_length)
    values, threshold, coarse_threshold = (
        np.empty(n, np.int32),
        np.empty(max_length + 1, np.int32),
        np.empty(max_length + 1, np.int16),
    )
    for i in range(n):
        values[i] = np.int32(np.rint(x[i] * scale))
    for k in range(max_length + 1):
        exact = scale * math.sqrt(_TIE_FACTOR * strength * k * (n - k) / n)
        threshold[k] = np.int32(exact if k >= min_length and exact < 2.0**31 - 1 else 2.0**31 - 1)
        coarse_threshold[k] = max((threshold[k] >> 16) - (k + 1) // 2, 0)
    # Padding to a multiple of 64 repeats some arcs, and avoids a scalar remainder loop in each scan.
    starts = (n + 63) // 64 * 64
    sums, unrolled = (
        np.empty(starts + max_length + 1, np.int32),
        np.empty(starts + MAX_SHORT_ARC * _STRIDES[-1], np.int16),
    )
    for _ in range(MARKERS_PER_ROUND // (4 * n + 600) + 1):
        bits = np.uint64(0)
        for i in range(n):
            bits = bits >> np.uint64(32) if i & 1 else draw_bits(state)
            j = np.uint64(i) + ((bits & _LOW_BITS) * np.uint64(n - i) >> np.uint64(32))
            values[j], values[i] = values[i], values[j]
        if is_long:
            for first in range(0, len(unrolled), n):
                period = unrolled[first : first + n]
                for i in range(len(period)):
                    period[i] = np.int16((values[i] + 2**15) >> 16)
        for stride_index in range(len(_STRIDES) if is_long else 1):
            stride = _STRIDES[stride_index]
            if stride_index and n % stride == 0:
                continue
            if not is_long or _has_candidate_arc(unrolled, starts, stride, coarse_threshold):
                counts[1] += _has_arc(values, stride, min_length, threshold, sums)
            counts[0] += 1
            decision = _decide_significance(counts[0], counts[1], level, permutations)
            if decision != UNDECIDED:
                return decision
    return UNDECIDED


@kernel(no_cpython_wrapper=True)
def run_mean_test(x: Floats, cut: int, level: float, permutations: int, counts: Ints, state: Seeds) -> int:
    """One round of the two-sided permutation test that the markers before `cut` differ from those after."""
    n = len(x)
    n_smaller = min(cut, n - cut)
    if n_smaller < 2:
        return NOT_SIGNIFICANT
    mean = 0.0
    for value in x:
        mean += value / n
    values = np.empty(n)
    squares, observed = 0.0, 0.0
    for i in range(n):
        values[i] = x[i] - mean
        squares += values[i] * values[i]
        observed += values[i] if i < cut else 0.0
    between = n * observed * observed / (cut * (n - cut))
    if n_smaller >= 10 and between * (n - 2) > 25 * (squares - between):
        return SIGNIFICANT
    for _ in range(MARKERS_PER_ROUND // (n_smaller + 200) + 1):
        total, bits = 0.0, np.uint64(0)
        for i in range(n_smaller):
            bits = bits >> np.uint64(32) if i & 1 else draw_bits(state)
            j = np.uint64(i) + ((bits & _LOW_BITS) * np.uint64(n - i) >> np.uint64(32))
            values[j], values[i] = values[i], values[j]
            total += values[i]
        counts[0] += 1
        counts[1] += abs(total) >= _TIE_FACTOR * abs(observed)
        decision = _decide_significance(counts[0], counts[1], level, permutations)
        if decision != UNDECIDED:
            return decision
    return UNDECIDED
