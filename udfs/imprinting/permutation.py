"""The permutation test of Goovaerts et al. 2018: the mean of the highest values in cases against controls."""

import numpy as np
from numpy.typing import NDArray

from epiduck.common.arrays import Bools, Floats, Ints
from epiduck.common.parallel import check_cancelled, split_range
from epiduck.udfs.core.jit import kernel

# Permutations are generated in batches of this size, which allows vectorisation.
_LANES = 128
_CANCELLATION_INTERVAL = 2**17


def count_expected_heterozygotes(n: int, share: float) -> int:
    """Return the expected number of heterozygotes among `n` samples, rounded up."""
    return n - int(np.floor(n * (1 - share)))


def compute_top_difference(values: Floats, is_case: Bools, share: float) -> float:
    cases, controls = (np.sort(values[group])[::-1] for group in (is_case, ~is_case))
    return float(
        cases[: count_expected_heterozygotes(len(cases), share)].mean()
        - controls[: count_expected_heterozygotes(len(controls), share)].mean()
    )


def match_depths(depth: Floats, is_case: Bools) -> Floats:
    """Cap each sample's `depth` at the other group's depth at the same quantile."""
    target = depth.copy()
    for group in (is_case, ~is_case):
        indices, other = np.flatnonzero(group), np.sort(depth[~group])
        quantile = (np.arange(len(indices)) + 0.5) / len(indices)
        target[indices[np.argsort(depth[indices], kind="stable")]] = other[(quantile * len(other)).astype(np.int64)]
    return np.minimum(target, depth)


def compute_top_difference_p(
    values: Floats, is_case: Bools, subjects: Ints, share: float, permutations: int, rng: np.random.Generator
) -> float:
    """Return the one-sided p-value for higher `values` in cases. A subject has at most one sample per group.

    Labels are permuted between subjects, each of which contributes one sample. A subject in both groups
    contributes a random one, and the other joins the group with more unpaired samples. With no pairs this is the plain
    permutation test, and with only pairs the paired one. In between, swapping within pairs alone would waste the
    unpaired samples, which are most of the tumours in a design like TCGA's.
    """
    order = np.argsort(-values, kind="stable")
    # With the minimum shifted to 0, label assignment can stop at the first sample that has it.
    values, is_case, subjects = values[order] - values.min(), is_case[order], subjects[order]
    paired = np.bincount(subjects)[subjects] == 2
    pair = np.zeros(len(values), np.int64)
    pair[paired] = np.unique(subjects[paired], return_inverse=True)[1] + 1
    cases_drawn = np.sum(is_case) < np.sum(~is_case)
    n_drawn = int(np.sum(is_case == cases_drawn))
    tops = count_expected_heterozygotes(n_drawn, share), count_expected_heterozygotes(len(values) - n_drawn, share)
    side = (paired & is_case).astype(np.float64)
    observed, hits = compute_top_difference(values, is_case, share), 0
    for run in split_range(permutations, _CANCELLATION_INTERVAL):
        check_cancelled()
        states = rng.integers(1, 2**64, _LANES, np.uint64)
        permuted = _permute_labels(values, pair, side, int(pair.max()), n_drawn, *tops, run.stop - run.start, states)
        # Rounding must not break a tie with the observed value.
        hits += int(np.sum((permuted if cases_drawn else -permuted) >= observed - 1e-11))
    return (1 + hits) / (1 + permutations)


@kernel
def _permute_labels(
    values: Floats,
    pair: Ints,
    side: Floats,
    n_pairs: int,
    n_drawn: int,
    top_drawn: int,
    top_other: int,
    permutations: int,
    seeds: NDArray[np.uint64],
) -> Floats:
    """For each permutation, return the drawn group's top mean minus the other's. `values` are in descending order."""
    differences = np.empty(permutations)
    state = seeds.copy()
    # Row 0 is for the unpaired samples, which are always eligible.
    pair_bits = np.ones((n_pairs + 1, _LANES))
    for start in range(0, permutations, _LANES):
        for row in range(1, n_pairs + 1):
            for lane in range(_LANES):
                state[lane] = bits = _advance_xorshift(state[lane])
                pair_bits[row, lane] = np.int32(bits >> np.uint64(63))
        drawn, eligible_count = np.zeros(_LANES), np.zeros(_LANES)
        sum_drawn, sum_other = np.zeros(_LANES), np.zeros(_LANES)
        n_eligible = len(values) - n_pairs
        for index in range(len(values)):
            value, row, sample_side = values[index], pair[index], side[index]
            if value == 0 or (index % 16 == 0 and _is_batch_complete(drawn, index, top_drawn, top_other)):
                break
            for lane in range(_LANES):
                state[lane] = bits = _advance_xorshift(state[lane])
                uniform = np.int32(bits >> np.uint64(33)) * 2.0**-31
                is_eligible, drawn_count = abs(pair_bits[row, lane] - sample_side), drawn[lane]
                hit = is_eligible if uniform * (n_eligible - eligible_count[lane]) < n_drawn - drawn_count else 0.0
                sum_drawn[lane] += value * hit if drawn_count < top_drawn else 0.0
                sum_other[lane] += value * (1 - hit) if index - drawn_count < top_other else 0.0
                drawn[lane] = drawn_count + hit
                eligible_count[lane] += is_eligible
        for lane in range(min(_LANES, permutations - start)):
            differences[start + lane] = sum_drawn[lane] / top_drawn - sum_other[lane] / top_other
    return differences


@kernel(no_cpython_wrapper=True)
def _is_batch_complete(drawn: Floats, sample_count: int, top_drawn: int, top_other: int) -> bool:
    lane = 0
    while lane < len(drawn) and top_drawn <= drawn[lane] <= sample_count - top_other:
        lane += 1
    return lane == len(drawn)


@kernel(no_cpython_wrapper=True)
def _advance_xorshift(bits: np.uint64) -> np.uint64:
    """Advance Marsaglia's generator. Unlike SplitMix64 it has no 64-bit product, so it vectorises."""
    bits ^= bits << np.uint64(13)
    bits ^= bits >> np.uint64(7)
    return bits ^ (bits << np.uint64(17))
