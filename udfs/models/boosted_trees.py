"""Boosted trees: trained by LightGBM, stored as table rows, and scored from those rows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit
lazy import lightgbm

from epiduck.common.arrays import Bools, Floats, Ints
from epiduck.common.parallel import check_cancelled
from epiduck.udfs.core.jit import kernel

# At this depth a tree's leaves fit the bits of a 16-bit word.
MAX_DEPTH = 4
_MAX_LEAVES = 2**MAX_DEPTH
_EARLY_STOPPING_ROUNDS = 15
# From this row count on, well-classified rows are subsampled.
_MIN_ROWS_TO_SUBSAMPLE = 50_000
# A pilot model, or a logistic substitute for trees, needs only this many rows in total and in the minority class.
_PILOT_ROWS, _PILOT_MINORITY_ROWS = 10_000, 500
_PILOT_TREES = 25
# Rows with a pilot residual below this are subsampled, which adds about this fraction to a leaf's variance.
_EASY_RESIDUAL = 0.05
# The minimum sampling probability guards against a pilot model that is confidently wrong.
_MIN_SAMPLING_PROBABILITY = 1 / 32


class TreeNode(NamedTuple):
    """Node n has the children 2n, for values up to its threshold, and 2n + 1. A leaf has no feature."""

    tree: int
    node: int
    feature: int | None
    # A threshold, or a leaf's log odds.
    value: float


def train_booster(x: Floats, y: Bools, held_out: Bools, max_trees: int, weight: Floats | None = None) -> Any:
    """Train a booster on the rows not in `held_out`, with early stopping on the held-out loss."""
    settings = {
        "objective": "binary",
        "learning_rate": 0.15,
        "max_depth": MAX_DEPTH,
        "num_leaves": _MAX_LEAVES,
        "lambda_l2": 1.0,
        # A single thread and a fixed summation order make the trees reproducible.
        "num_threads": 1,
        "force_col_wise": True,
        "deterministic": True,
        "verbosity": -1,
    }

    def build_dataset(rows: Bools, reference: Any = None) -> Any:
        return lightgbm.Dataset(
            x[rows], y[rows].astype(np.float32), reference, None if weight is None else weight[rows]
        )

    training = build_dataset(~held_out)
    callbacks = [
        lightgbm.early_stopping(_EARLY_STOPPING_ROUNDS, verbose=False, min_delta=1e-4),
        lambda _: check_cancelled(),
    ]
    return lightgbm.train(settings, training, max_trees, [build_dataset(held_out, training)], callbacks=callbacks)


def subsample_evenly(y: Bools) -> Ints:
    """Return evenly spaced row indices, enough for an approximate model."""
    n_minority = int(min(y.sum(), (~y).sum()))
    return np.arange(0, len(y), max(min(len(y) // _PILOT_ROWS, n_minority // _PILOT_MINORITY_ROWS), 1))


def subsample_easy_rows(x: Floats, y: Bools) -> tuple[Ints, Floats]:
    """Return the training row indices and their inverse-probability weights (Fithian and Hastie 2014).

    Rows that a pilot model classifies well contribute little to the trees, so they are subsampled.
    """
    if len(y) < _MIN_ROWS_TO_SUBSAMPLE:
        return np.arange(len(y)), np.ones(len(y))
    # The pilot model uses trees, because a logistic one is confidently wrong where a trend reverses.
    pilot_rows = subsample_evenly(y)
    pilot = train_booster(x[pilot_rows], y[pilot_rows], np.arange(len(pilot_rows)) % 5 == 0, _PILOT_TREES)
    pilot_probability = expit(Forest.from_nodes(extract_nodes(pilot), x.shape[1]).predict(x))
    sampling_probability = np.clip(abs(y - pilot_probability) / _EASY_RESIDUAL, _MIN_SAMPLING_PROBABILITY, 1)
    sampled_rows = np.flatnonzero(np.random.default_rng(0).random(len(sampling_probability)) < sampling_probability)
    return sampled_rows, 1 / sampling_probability[sampled_rows]


def extract_nodes(booster: Any) -> list[TreeNode]:
    def traverse_tree(tree: int, number: int, node: dict[str, Any]) -> Iterator[TreeNode]:
        if "leaf_value" in node:
            yield TreeNode(tree, number, None, node["leaf_value"])
        else:
            yield TreeNode(tree, number, node["split_feature"], node["threshold"])
            yield from traverse_tree(tree, 2 * number, node["left_child"])
            yield from traverse_tree(tree, 2 * number + 1, node["right_child"])

    trees = booster.dump_model()["tree_info"]
    return [node for number, tree in enumerate(trees) for node in traverse_tree(number, 1, tree["tree_structure"])]


@dataclass(frozen=True)
class Forest:
    """Trees in a bit-vector layout for branch-free scoring (Lucchese et al. 2015).

    A value above a node's threshold eliminates the leaves of its left subtree, and a row's exit leaf is the leftmost
    one that no feature eliminates. `masks` holds the remaining leaves, by threshold interval and tree.
    """

    thresholds: Floats
    offsets: Ints
    masks: NDArray[np.uint16]
    leaves: Floats

    @classmethod
    def from_nodes(cls, nodes: Sequence[TreeNode], n_features: int) -> Forest:
        # Each feature's thresholds end with infinity, so there is one threshold per interval.
        thresholds = [sorted({n.value for n in nodes if n.feature == f} | {np.inf}) for f in range(n_features)]
        offsets = np.cumsum([0, *map(len, thresholds)])
        interval_above = [
            {threshold: offsets[f] + i + 1 for i, threshold in enumerate(thresholds[f])} for f in range(n_features)
        ]
        n_trees = max((n.tree for n in nodes), default=-1) + 1
        masks = np.full((offsets[-1], n_trees), 2**_MAX_LEAVES - 1, np.uint16)
        leaves = np.zeros((n_trees, _MAX_LEAVES))
        for tree, node, feature, value in nodes:
            width = _MAX_LEAVES >> (node.bit_length() - 1)
            first_leaf = node * width - _MAX_LEAVES
            if feature is None:
                leaves[tree, first_leaf] = value
            else:
                masks[interval_above[feature][value], tree] &= (
                    2**_MAX_LEAVES - 1 - ((2 ** (width // 2) - 1) << first_leaf)
                )
        for feature_masks in np.split(masks, offsets[1:-1]):
            np.bitwise_and.accumulate(feature_masks, out=feature_masks)
        return cls(np.concatenate(thresholds), offsets, masks, leaves)

    def predict(self, x: Floats) -> Floats:
        """Return the sum of each row's exit leaves. `x` must have no missing values."""
        total = np.zeros(len(x))
        self.add_predictions(total, np.ascontiguousarray(x), np.arange(len(x)), np.arange(x.shape[1]))
        return total

    def add_predictions(self, total: Floats, x: Floats, rows: Ints, columns: Ints) -> None:
        """Add the predictions for `rows` of `x` to `total`. `columns` maps features to columns of `x`."""
        _add_leaves(total, x, rows, columns, self.thresholds, self.offsets, self.masks, self.leaves, _LOWEST_BIT)


_WORDS = np.arange(2**_MAX_LEAVES)
_LOWEST_BIT = (np.frexp(_WORDS & -_WORDS)[1] - 1).clip(0).astype(np.uint8)


@kernel
def _add_leaves(
    total: Floats,
    x: Floats,
    rows: Ints,
    columns: Ints,
    thresholds: Floats,
    offsets: Ints,
    masks: NDArray[np.uint16],
    leaves: Floats,
    lowest_set_bit: NDArray[np.uint8],
) -> None:
    n_trees = len(leaves)
    remaining = np.empty(n_trees, np.uint16)
    for row in rows:
        for tree in range(n_trees):
            remaining[tree] = 0xFFFF
        for feature in range(len(columns)):
            value = x[row, columns[feature]]
            low, size = offsets[feature], offsets[feature + 1] - offsets[feature]
            while size > 1:
                half = size // 2
                low += half * (thresholds[low + half - 1] < value)
                size -= half
            mask = masks[low]
            for tree in range(n_trees):
                remaining[tree] &= mask[tree]
        leaf_sum = 0.0
        for tree in range(n_trees):
            leaf_sum += leaves[tree, lowest_set_bit[remaining[tree]]]
        total[row] += leaf_sum
