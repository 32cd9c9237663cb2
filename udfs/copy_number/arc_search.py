"""The search step of CBS: the arc of a circle of markers whose mean differs most from the rest.

An arc (i, j] of n centred markers with running sums S has strength n (S[j] - S[i])² / (k (n - k)), k = j - i.
"""

import numpy as np

from epiduck.common.arrays import Floats
from epiduck.udfs.core.jit import kernel

_LEAF_SIZE = 8


@kernel
def find_max_arc(sums: Floats, n: int, min_width: int, min_strength: float) -> tuple[float, int, int]:
    """The strength and ends of the strongest arc, or (min_strength, 0, 0) if none exceeds `min_strength`.

    `sums[m]` is the sum of the first m + 1 markers. The search is exact: it descends pairs of nodes in a tree of the
    sums' minima and maxima, and prunes a pair whose extremes cannot exceed the best arc so far.
    """
    n_leaves, span = 1, _LEAF_SIZE
    while span < n:
        n_leaves, span = 2 * n_leaves, 2 * span
    low, high = np.empty(2 * n_leaves), np.empty(2 * n_leaves)
    for leaf in range(n_leaves):
        leaf_min, leaf_max = np.inf, -np.inf
        for m in range(leaf * _LEAF_SIZE, min(leaf * _LEAF_SIZE + _LEAF_SIZE, n)):
            leaf_min = sums[m] if sums[m] < leaf_min else leaf_min
            leaf_max = sums[m] if sums[m] > leaf_max else leaf_max
        low[n_leaves + leaf], high[n_leaves + leaf] = leaf_min, leaf_max
    for node in range(n_leaves - 1, 0, -1):
        left, right = 2 * node, 2 * node + 1
        low[node] = low[left] if low[left] < low[right] else low[right]
        high[node] = high[left] if high[left] > high[right] else high[right]

    # Strengths are stored divided by n, so that comparing them needs no division.
    best, start, end = min_strength / n, 0, 0
    # The arc between the extreme sums is nearly optimal for a large change, so it prunes most pairs.
    min_index, max_index = 0, 0
    for m in range(n):
        min_index = m if sums[m] == low[1] else min_index
        max_index = m if sums[m] == high[1] else max_index
    k = abs(max_index - min_index)
    difference = high[1] - low[1]
    if min_width <= k <= n - min_width and difference * difference > best * (k * (n - k)):
        best, start, end = (
            difference * difference / (k * (n - k)),
            min(max_index, min_index) + 1,
            max(max_index, min_index) + 1,
        )

    # Each level of the tree leaves at most three pairs on the stack.
    stack = np.empty((200, 3), np.int64)
    stack[0, 0], stack[0, 1], stack[0, 2] = 1, 1, span
    depth = 1
    while depth:
        depth -= 1
        a, b, size = stack[depth, 0], stack[depth, 1], stack[depth, 2]
        shortest = max((b - a - 1) * size + 1, min_width)
        longest = min((b - a + 1) * size - 1, n - min_width)
        difference = high[b] - low[a] if high[b] - low[a] > high[a] - low[b] else high[a] - low[b]
        threshold = best * min(shortest * (n - shortest), longest * (n - longest))
        if shortest > longest or difference <= 0 or difference * difference <= threshold:
            continue
        if size > _LEAF_SIZE:
            for child in range(4):
                left, right = 2 * a + child // 2, 2 * b + child % 2
                if left <= right:
                    stack[depth, 0], stack[depth, 1], stack[depth, 2] = left, right, size // 2
                    depth += 1
            continue
        first, second = (a - n_leaves) * _LEAF_SIZE, (b - n_leaves) * _LEAF_SIZE
        for i in range(first, min(first + _LEAF_SIZE, n)):
            for j in range(max(second, i + min_width), min(min(second + _LEAF_SIZE, n), i + n - min_width + 1)):
                difference = sums[np.uint64(j)] - sums[np.uint64(i)]
                weight = (j - i) * (n - j + i)
                if difference * difference > best * weight:
                    best, start, end = difference * difference / weight, i + 1, j + 1
    return best * n, start, end
