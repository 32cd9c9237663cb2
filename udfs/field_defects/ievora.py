"""iEVORA: Bartlett's test picks probes that differ in variance, and Welch's t ranks them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from epiduck.common.arrays import Bools, Floats, Ints
from epiduck.common.parallel import split_range
from epiduck.genomics.matrix import Matrix
from epiduck.udfs.core.jit import kernel
from epiduck.udfs.core.seeds import derive_seeds
from epiduck.udfs.stats.adjustment import adjust_p_values
from epiduck.udfs.stats.moments import Moments, compute_group_moments, run_bartlett_test, run_welch_test

# Permuted labels may reach a count at this many times its p-value, which pays for trying every length of the list.
_P_MARGIN = 5
# The part of the array that is permuted has at least this many probes, and this many selected ones on average.
MIN_PERMUTED_PROBES, MIN_PERMUTED_SELECTED = 30_000, 200
STATISTICS = (
    "n_control",
    "n_case",
    "mean_control",
    "mean_case",
    "var_control",
    "var_case",
    "t",
    "p_t",
    "bartlett",
    "p_variance",
    "log2_var_ratio",
)


def compute_statistics(beta: Floats, is_case: Bools) -> Floats:
    """STATISTICS × probes."""
    moments = compute_group_moments(beta, is_case)
    mean_test, variance_test, variance = run_welch_test(moments), run_bartlett_test(moments), moments.variance.T
    with np.errstate(divide="ignore", invalid="ignore"):
        ratio = np.where(np.isnan(variance_test.statistic), np.nan, np.log2(variance[1] / variance[0]))
    tests = [mean_test.statistic, mean_test.p_value, variance_test.statistic, variance_test.p_value, ratio]
    return np.stack([*moments.n.T, *moments.mean.T, *variance, *tests])


class VariableProbes(NamedTuple):
    """The probes that pass Bartlett's test under one labelling."""

    probes: NDArray[np.int32]
    p_t: Floats
    hypervariable: Bools


@dataclass(frozen=True)
class VarianceScreen:
    """Many labellings of the samples, tested in one pass. Both masks are labellings × samples."""

    is_control: Bools
    is_case: Bools
    fdr: float

    def select_probes(self, source: Matrix, label: str) -> list[VariableProbes]:
        members = np.concatenate([self.is_control, self.is_case]).T.astype(np.float64, order="C")
        # No q-value is below its p-value, so a statistic under this cannot pass.
        critical = NormalDist().inv_cdf(max(self.fdr / 2, 1e-300)) ** 2 * (1 - 1e-9)
        blocks = source.map(
            lambda block_rows, beta: self._find_candidates(block_rows, beta, members, critical), "beta", label=label
        )
        n_tested, block_candidates = zip(*blocks, strict=True)
        passed = []
        for labelling, tested in enumerate(np.sum(n_tested, axis=0)):
            p_variance, *columns = (
                np.concatenate(parts)
                for parts in zip(*(candidates[labelling] for candidates in block_candidates), strict=True)
            )
            # The probes that were screened out still count as tests.
            is_significant = adjust_p_values(p_variance) * tested < self.fdr * len(p_variance)
            passed.append(VariableProbes(*(column[is_significant] for column in columns)))
        return passed

    def _find_candidates(
        self, block_rows: slice, beta: Floats, members: Floats, critical: float
    ) -> tuple[Ints, list[tuple[NDArray[Any], ...]]]:
        n_labellings = len(self.is_case)
        n_tested, candidates = np.zeros(n_labellings, np.int64), np.empty((len(beta) * n_labellings, 8))
        candidates = candidates[: _screen_variances(beta, members, critical, n_tested, candidates)]
        candidates = np.asfortranarray(candidates[np.argsort(candidates[:, 0].astype(np.uint16), kind="stable")])
        moments = Moments(candidates[:, 2:4], candidates[:, 4:6], candidates[:, 6:8])
        variance = moments.variance
        probes = (candidates[:, 1] + block_rows.start).astype(np.int32)
        columns = (
            run_bartlett_test(moments).p_value,
            probes,
            run_welch_test(moments).p_value,
            variance[:, 1] > variance[:, 0],
        )
        cuts = np.searchsorted(candidates[:, 0], np.arange(1, n_labellings))
        return n_tested, list(zip(*(np.split(column, cuts) for column in columns), strict=True))


def screen_labellings(source: Matrix, is_case: Bools, fdr: float) -> Iterator[VariableProbes]:
    """The variable probes under each row of `is_case`."""
    # A pass keeps each of its labellings' variable probes, which in a large cohort can be half of the array.
    for batch in split_range(len(is_case), min(max(2**26 // max(source.shape[0], 1), 1), 128)):
        yield from VarianceScreen(~is_case[batch], is_case[batch], fdr).select_probes(source, "Shuffling labels")


def compare_with_permutations(
    source: Matrix, rows: Ints, p_t: Floats, is_case: Bools, fdr: float, seed: int
) -> tuple[Floats, Floats]:
    """For selected `rows` in ascending `p_t`: the q-value, and the p-value of the count of probes up to each.

    True defects are outliers under permuted labels too, so the q-value counts false selections among the other probes
    (Xie et al. 2005). The p-value counts all probes, so it holds where there is no defect. `is_case`
    has a row per permutation. A long list needs no exact counts, so those come from a random part of the array.
    """
    fraction = min(max(MIN_PERMUTED_PROBES / source.shape[0], MIN_PERMUTED_SELECTED / len(rows)), 1)
    is_permuted = (derive_seeds(source.features, seed) >> np.uint64(11)) * 2.0**-53 < fraction
    is_unselected = ~np.isin(np.flatnonzero(is_permuted), rows)
    observed = np.searchsorted(p_t, p_t, "right")
    n_false, n_as_large = np.zeros((2, len(rows)))
    for variable in screen_labellings(source.take_features(is_permuted), is_case, fdr):
        null_p_t, probes = variable.p_t[variable.hypervariable], variable.probes[variable.hypervariable]
        n_as_large += np.searchsorted(np.sort(null_p_t), _P_MARGIN * p_t, "right") >= fraction * observed
        n_false += np.searchsorted(np.sort(null_p_t[is_unselected[probes]]), p_t, "right")
    rate = n_false / len(is_case) * source.shape[0] / max(int(is_unselected.sum()), 1) / observed
    return np.minimum.accumulate(rate[::-1])[::-1].clip(max=1), (n_as_large + 1) / (len(is_case) + 1)


@kernel(fastmath={"contract"})
def _screen_variances(beta: Floats, members: Floats, critical: float, n_tested: Ints, candidates: Floats) -> int:
    """List the labelling, the probe and the moments wherever Bartlett's statistic may exceed `critical`.

    `members` is samples × groups, 1 or 0: the controls of every labelling, then the cases.
    """
    n_samples, n_groups = members.shape
    sizes, n, sums, squares = np.zeros(n_groups), np.zeros(n_groups), np.zeros(n_groups), np.zeros(n_groups)
    for j in range(n_samples):
        for g in range(n_groups):
            sizes[g] += members[j, g]
    count = 0
    for i in range(len(beta)):
        for g in range(n_groups):
            n[g], sums[g], squares[g] = sizes[g], 0.0, 0.0
        origin = math.nan
        for j in range(n_samples):
            origin = beta[i, j] if math.isnan(origin) else origin
            x = beta[i, j] - origin
            if math.isnan(x):
                for g in range(n_groups):
                    n[g] -= members[j, g]
            else:
                for g in range(n_groups):
                    sums[g] += x * members[j, g]
                    squares[g] += x * x * members[j, g]
        for g in range(n_groups):
            centred = squares[g] - sums[g] * sums[g] / n[g]
            # The remainder for a constant group is rounding error.
            squares[g] = centred if centred > 1e-13 * squares[g] else 0.0
        for control in range(n_groups // 2):
            case = control + n_groups // 2
            if squares[control] == 0 or squares[case] == 0:
                continue
            n_tested[control] += 1
            # The statistic is at most the sum of df (r - 1 - ln r), where r is a group's variance over the pooled
            # one, and r - 1 - ln r is at most (r - 1)² / (2 min(r, 1)). That bound needs no logarithm.
            per_pooled = (n[control] + n[case] - 2) / (squares[control] + squares[case])
            bound = 0.0
            for g in (control, case):
                r = squares[g] / (n[g] - 1) * per_pooled
                bound += (n[g] - 1) * (r - 1) * (r - 1) / (2 * r if r < 1 else 2.0)
            if bound > critical:
                candidates[count, 0], candidates[count, 1] = control, i
                candidates[count, 2], candidates[count, 3] = n[control], n[case]
                candidates[count, 4], candidates[count, 5] = sums[control] / n[control], sums[case] / n[case]
                candidates[count, 6], candidates[count, 7] = squares[control], squares[case]
                count += 1
    return count
