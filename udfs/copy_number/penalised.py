"""The exact least-squares segmentation under a penalty per cut, by functional pruning (Maidstone et al. 2017)."""

import math
from itertools import pairwise

import numpy as np

from epiduck.common.arrays import Bools, Floats, Ints
from epiduck.common.parallel import check_cancelled
from epiduck.udfs.copy_number.noise import estimate_marker_sd
from epiduck.udfs.core.jit import kernel


def find_penalised_breakpoints(x: Floats, boundaries: Ints, *, penalty: float, min_width: int) -> Ints:
    """The start index of each segment of x, then len(x). `boundaries` has the same form for chromosomes."""
    # The lower bound on the SD prevents rounding error from splitting noise-free data.
    cost = penalty * max(estimate_marker_sd(x), 1e-4) ** 2 * math.log(len(x))
    is_cut = np.zeros(len(x) + 1, bool)
    is_cut[boundaries] = True
    for low, high in pairwise(boundaries):
        check_cancelled()
        if high - low >= 2 * min_width:
            _mark_optimal_cuts(np.cumsum(np.append(0, x[low:high] - x[low])), cost, min_width, is_cut[low:high])
    return np.flatnonzero(is_cut)


@kernel
def _mark_optimal_cuts(sums: Floats, penalty: float, min_width: int, is_cut: Bools) -> None:
    """Mark the cuts that minimise the residual sum of squares plus `penalty` for each.

    The possible means of the last segment are partitioned into pieces, each with the cut that is optimal for
    it. A cut with no piece can never be optimal again, so it is pruned.
    """
    n = len(sums) - 1
    # Costs omit the markers' sum of squares, which every segmentation shares.
    cost, last_cut = np.empty(n + 1), np.empty(n + 1, np.int64)
    cost[0] = 0.0
    uppers, piece_cuts = np.empty((2, 2 * n + 2)), np.empty((2, 2 * n + 2), np.int64)
    uppers[0, 0], piece_cuts[0, 0] = np.inf, 0
    buffer, n_pieces = 0, 1
    for end in range(min_width, n + 1):
        cut = end - min_width
        if cut >= min_width:
            n_new_pieces, lower = 0, -np.inf
            for piece in range(n_pieces):
                piece_cut, upper = piece_cuts[buffer, piece], uppers[buffer, piece]
                mean = (sums[cut] - sums[piece_cut]) / (cut - piece_cut)
                squared_radius = (cost[cut] - cost[piece_cut]) / (cut - piece_cut) + mean * mean
                radius = math.sqrt(squared_radius) if squared_radius > 0 else 0.0
                left = mean - radius if mean - radius > lower else lower
                right = mean + radius if mean + radius < upper else upper
                if left < right:
                    # The new cut is optimal between the retained pieces.
                    if left > (uppers[1 - buffer, n_new_pieces - 1] if n_new_pieces else -np.inf):
                        uppers[1 - buffer, n_new_pieces], piece_cuts[1 - buffer, n_new_pieces] = left, cut
                        n_new_pieces += 1
                    uppers[1 - buffer, n_new_pieces], piece_cuts[1 - buffer, n_new_pieces] = right, piece_cut
                    n_new_pieces += 1
                lower = upper
            uppers[1 - buffer, n_new_pieces], piece_cuts[1 - buffer, n_new_pieces] = np.inf, cut
            buffer, n_pieces = 1 - buffer, n_new_pieces + 1
        cost[end] = np.inf
        for piece in range(n_pieces):
            piece_cut = piece_cuts[buffer, piece]
            segment_sum = sums[end] - sums[piece_cut]
            candidate_cost = cost[piece_cut] + penalty - segment_sum * segment_sum / (end - piece_cut)
            if candidate_cost < cost[end]:
                cost[end], last_cut[end] = candidate_cost, piece_cut
    while n:
        n = last_cut[n]
        is_cut[n] = True
