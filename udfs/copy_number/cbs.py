"""Circular binary segmentation of one sample's markers (Olshen et al. 2004)."""

import math

import numpy as np

from epiduck.common.arrays import Bools, Floats, Ints
from epiduck.common.parallel import check_cancelled
from epiduck.udfs.copy_number.arc_search import find_max_arc
from epiduck.udfs.copy_number.noise import estimate_marker_sd
from epiduck.udfs.copy_number.significance import (
    MARKERS_PER_ROUND,
    MAX_SHORT_ARC,
    MAX_SHORT_SEGMENT,
    NOT_SIGNIFICANT,
    SIGNIFICANT,
    UNDECIDED,
    compute_chernoff_bound,
    compute_long_arc_p,
    find_min_significant_t,
    run_arc_test,
    run_mean_test,
)
from epiduck.udfs.core.jit import kernel
from epiduck.udfs.core.seeds import Seeds

# The three tests applied to a candidate segment.
_ARC, _START, _END = 0, 1, 2


def find_cbs_breakpoints(
    x: Floats, boundaries: Ints, *, alpha: float, permutations: int, min_width: int, undo_sd: float | None, seed: int
) -> Ints:
    """The start index of each segment of x, then len(x). `boundaries` has the same form for chromosomes."""
    is_cut = np.zeros(len(x) + 1, bool)
    is_cut[boundaries] = True
    progress, state = np.zeros(4, np.int64), np.zeros(1, np.uint64)
    while _run_split_round(x, is_cut, progress, state, alpha, permutations, min_width, seed % 2**31):
        check_cancelled()
    cuts = np.flatnonzero(is_cut)
    return cuts if undo_sd is None else _undo_splits(x, cuts, set(boundaries.tolist()), undo_sd * estimate_marker_sd(x))


def _undo_splits(x: Floats, initial_cuts: Ints, boundaries: set[int], min_step: float) -> Ints:
    """Remove the cut between the closest medians, while they differ by less than `min_step`."""
    cuts = initial_cuts.tolist()
    medians = [np.median(part) for part in np.split(x, initial_cuts[1:-1])]

    def compute_step(index: int) -> float:
        return math.inf if cuts[index] in boundaries else float(abs(medians[index] - medians[index - 1]))

    steps = [compute_step(index) for index in range(len(cuts))]
    while (smallest_step := min(steps)) < min_step:
        check_cancelled()
        index = steps.index(smallest_step)
        del cuts[index], medians[index], steps[index]
        medians[index - 1] = np.median(x[cuts[index - 1] : cuts[index]])
        steps[index - 1], steps[index] = compute_step(index - 1), compute_step(index)
    return np.array(cuts)


@kernel
def _run_split_round(
    x: Floats, is_cut: Bools, progress: Ints, state: Seeds, alpha: float, permutations: int, min_width: int, seed: int
) -> bool:
    """Split segments from left to right for a fraction of a second, and return whether any remain.

    `progress` holds the current segment's start index, its test stage, and that test's permutation counts.
    """
    centred, sums, counts = np.empty(len(x)), np.empty(len(x)), progress[2:]
    cost = 0
    while progress[0] < len(x):
        if cost > MARKERS_PER_ROUND:
            return True
        low = progress[0]
        high = low + 1
        while not is_cut[high]:
            high += 1
        n, segment = high - low, x[low:high]
        cost += 20 * n
        mean, squares, total = 0.0, 0.0, 0.0
        # Measured from the first marker, a constant segment centres to exactly zero.
        for i in range(n):
            mean += segment[i] - segment[0]
        mean /= n
        for i in range(n):
            centred[i] = segment[i] - segment[0] - mean
            squares += centred[i] * centred[i]
            total += centred[i]
            sums[i] = total
        strength, start, end = 0.0, 0, 0
        if n >= 2 * min_width and squares > 0:
            min_t = find_min_significant_t(n, alpha) if n > MAX_SHORT_SEGMENT else 0.1
            strength, start, end = find_max_arc(sums, n, min_width, squares / (1 + (n - 2) / (min_t * min_t)))
        if not end:
            progress[0] = high
            continue

        keep_start, keep_end = False, False
        while True:
            stage = progress[1] & 3
            if not counts[0]:
                # The draws depend on nothing outside the segment.
                state[0] = np.uint64(seed << 32 | 4 * n + stage)
            previous_count = counts[0]
            if stage == _ARC:
                decision = _test_arc(
                    centred[:n], strength, squares, end - start, alpha, permutations, min_width, counts, state
                )
            elif stage == _START:
                decision = run_mean_test(segment[:end], start, alpha, permutations, counts, state)
            else:
                decision = run_mean_test(segment[start:], end - start, alpha, permutations, counts, state)
            if decision == UNDECIDED:
                return True
            cost += (counts[0] - previous_count) * (n + 200)
            counts[0], counts[1] = 0, 0
            if stage == _ARC and (decision == NOT_SIGNIFICANT or end == n):
                keep_start = decision == SIGNIFICANT
                break
            if stage == _END:
                keep_start, keep_end = progress[1] > 3, decision == SIGNIFICANT
                break
            # The decision on the start is stored in the next bit while the end is tested.
            progress[1] = stage + 1 + 4 * (stage == _START and decision == SIGNIFICANT)
        progress[1] = _ARC
        is_cut[low + start] |= keep_start
        is_cut[low + end] |= keep_end
        if not (keep_start or keep_end):
            progress[0] = high
    return False


@kernel(no_cpython_wrapper=True)
def _test_arc(
    centred: Floats,
    strength: float,
    squares: float,
    length: int,
    alpha: float,
    permutations: int,
    min_width: int,
    counts: Ints,
    state: Seeds,
) -> int:
    n = len(centred)
    t = math.sqrt(strength * (n - 2) / (squares - strength)) if squares > strength else math.inf
    if t >= 7 and min(length, n - length) >= 10:
        return SIGNIFICANT
    level, longest = alpha, n // 2
    if n > MAX_SHORT_SEGMENT:
        level, longest = alpha - compute_long_arc_p(t, n), MAX_SHORT_ARC
    if level <= 0:
        return NOT_SIGNIFICANT
    if compute_chernoff_bound(centred, min_width, longest, strength, math.sqrt(squares / n)) <= level:
        return SIGNIFICANT
    return run_arc_test(centred, min_width, longest, strength, level, permutations, counts, state)
