"""The somatic-versus-germline classifier: training, cross-validation, and serialisation as a table.

A model has one classifier per feature subset, and a variant is scored by the classifier for its non-missing features.
No value is imputed, and missingness that correlates with the label cannot leak it.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from scipy.special import expit

from epiduck.common.arrays import Bools, Floats, Ints, to_floats
from epiduck.common.messages import EpiduckError, format_list
from epiduck.common.parallel import parallel_map
from epiduck.udfs.core.jit import kernel
from epiduck.udfs.models.boosted_trees import (
    Forest,
    TreeNode,
    extract_nodes,
    subsample_easy_rows,
    subsample_evenly,
    train_booster,
)
from epiduck.udfs.stats.regression.fitting import fit_logistic

FEATURES = ("frequency", "dbsnp", "vaf", "conservation", "transversion")
# A feature subset is a bit mask, with one bit per feature.
_N_SUBSETS = 2 ** len(FEATURES)
# The minimum number of sites per class for any classifier, and for boosted trees.
MIN_SITES, _MIN_SITES_FOR_TREES = 3, 25
# Feature subsets in at least this fraction of the training rows get trees. Rarer subsets get a logistic model.
_MIN_FRACTION_FOR_TREES = 0.05
# Below this row count, each of five folds of sites is held out in turn and the boosters are averaged.
_MIN_ROWS_FOR_SINGLE_SPLIT = 3000
_FREQUENCY, _VAF = FEATURES.index("frequency"), FEATURES.index("vaf")


def get_feature_indices(subset: int) -> list[int]:
    return [index for index in range(len(FEATURES)) if subset >> index & 1]


def get_feature_names(subset: int) -> list[str]:
    return [FEATURES[index] for index in get_feature_indices(subset)]


def encode_subset(features: Iterable[str]) -> int:
    return sum(1 << FEATURES.index(name) for name in set(features))


@kernel
def find_present_features(x: Floats, used: int) -> Ints:
    """Return, for each row, the bit mask of its finite features among `used`."""
    present_subsets = np.zeros(len(x), np.int64)
    for row in range(len(x)):
        for index in range(x.shape[1]):
            present_subsets[row] |= (np.isfinite(x[row, index]) << index) & used
    return present_subsets


@kernel
def _compute_linear_predictor(x: Floats, present_subsets: Ints, weights: Floats) -> Floats:
    """Return each row's linear predictor under its subset's coefficients, the last of which is the intercept."""
    total = np.empty(len(x))
    for row in range(len(x)):
        subset = present_subsets[row]
        total[row] = weights[subset, -1]
        for index in range(x.shape[1]):
            total[row] += weights[subset, index] * x[row, index] if subset >> index & 1 else 0.0
    return total


def build_feature_matrix(features: pa.Array) -> Floats:
    """Convert one list of feature values per variant to a matrix, and validate the fractions."""
    x = to_floats(features.flatten()).reshape(-1, len(FEATURES))
    for name in ("frequency", "vaf"):
        values = x[:, FEATURES.index(name)]
        for invalid_value in values[abs(values - 0.5) > 0.5][:1]:
            raise EpiduckError(
                f"{name} is {invalid_value:g}, but must be a fraction from 0 to 1. Divide a percentage by 100."
            )
    return x


def compute_logit(probability: float) -> float:
    return float(np.log(probability / (1 - probability)))


@dataclass(frozen=True)
class LabelledVariants:
    """Training rows. `site` is a hash, so its order and its remainders are effectively random."""

    x: Floats
    somatic: Bools
    site: NDArray[np.uint64]

    def take(self, rows: Ints) -> LabelledVariants:
        return LabelledVariants(self.x.take(rows, axis=0), self.somatic[rows], self.site[rows])

    def get_canonical_order(self) -> Ints:
        """Return a permutation that is independent of the input row order."""
        return np.lexsort((*self.x.T, self.somatic, self.site))

    def count_sites(self, somatic: bool) -> int:
        """Count the distinct sites with label `somatic`. Rows must be sorted by site."""
        sites = self.site[self.somatic == somatic]
        return int(np.count_nonzero(sites[1:] != sites[:-1])) + bool(len(sites))

    @property
    def min_class_sites(self) -> int:
        return min(self.count_sites(True), self.count_sites(False))

    def compute_germline_vaf_sd(self) -> float | None:
        """Return the sd of germline VAFs about 0.5. It uses those below 0.5, which excludes homozygotes."""
        vaf = self.x[~self.somatic, _VAF]
        return float(np.sqrt(np.mean((0.5 - vaf[vaf < 0.5]) ** 2))) if (vaf < 0.5).sum() >= 20 else None

    def assign_folds(self, n_folds: int) -> Ints:
        """Assign whole sites to folds round-robin, stratified by label and row count."""
        _, site, row_count = np.unique(self.site, return_inverse=True, return_counts=True)
        fold = np.empty(len(row_count), np.int64)
        site_order = np.lexsort((row_count, np.bincount(site, self.somatic) > row_count / 2))
        fold[site_order] = np.arange(len(row_count)) % n_folds
        return fold[site]

    def find_unusable_features(self, requested: Sequence[str]) -> dict[str, str]:
        """Return the reason for excluding each unusable feature."""
        reasons = {}
        for index, name in enumerate(FEATURES):
            complete_rows = self.take(np.flatnonzero(np.isfinite(self.x[:, index])))
            if name not in requested:
                reasons[name] = "not asked for"
            elif not len(complete_rows.site):
                reasons[name] = "no labelled variant has it"
            elif complete_rows.min_class_sites < MIN_SITES:
                reasons[name] = "too few variants of one class have it"
            elif np.ptp(complete_rows.x[:, index]) == 0:
                reasons[name] = "it is the same in every labelled variant"
        return reasons


@dataclass(frozen=True)
class SubsetClassifier:
    """The log likelihood ratio of somatic to germline: an intercept, and coefficients or trees."""

    intercept: float
    coefficients: Floats
    nodes: Sequence[TreeNode] = ()
    gain: Sequence[float] = field(default=(), compare=False)


def _fit_logistic(data: LabelledVariants) -> SubsetClassifier:
    sd = data.x.std(axis=0)
    sd[sd == 0] = 1
    # A weak ridge penalty keeps the coefficients finite under complete separation.
    intercept, *coefficients = fit_logistic(data.x / sd, data.somatic, ridge=0.1)
    return SubsetClassifier(intercept - compute_logit(data.somatic.mean()), coefficients / sd)


def _fit_trees(data: LabelledVariants, max_trees: int) -> SubsetClassifier:
    """Fit boosted trees. Held-out sites determine early stopping and the Platt scaling of overconfident trees."""
    fold = data.assign_folds(5)
    n_splits = 5 if len(fold) < _MIN_ROWS_FOR_SINGLE_SPLIT else 1
    training_rows, weight = subsample_easy_rows(data.x, data.somatic)
    boosters = [
        train_booster(
            data.x[training_rows], data.somatic[training_rows], fold[training_rows] == fold_index, max_trees, weight
        )
        for fold_index in range(n_splits)
    ]
    nodes: list[TreeNode] = []
    margins, labels = [], []
    for fold_index, booster in enumerate(boosters):
        first_tree = nodes[-1].tree + 1 if nodes else 0
        prior_log_odds = compute_logit(
            np.average(data.somatic[training_rows], weights=weight * (fold[training_rows] != fold_index))
        )
        # LightGBM's first tree includes the prior log odds of the somatic class.
        booster_nodes = [
            n._replace(value=n.value - prior_log_odds) if n.tree == 0 and n.feature is None else n
            for n in extract_nodes(booster)
        ]
        margins.append(Forest.from_nodes(booster_nodes, data.x.shape[1]).predict(data.x[fold == fold_index]))
        labels.append(data.somatic[fold == fold_index])
        nodes += [node._replace(tree=node.tree + first_tree) for node in booster_nodes]
    margin, somatic = np.concatenate(margins), np.concatenate(labels)
    target = np.where(somatic, 1 - 1 / (somatic.sum() + 2), 1 / ((~somatic).sum() + 2))
    intercept, slope = fit_logistic(margin, target, ridge=1.0)
    zero_coefficients = np.zeros(data.x.shape[1])
    if not slope > 0:
        return SubsetClassifier(0.0, zero_coefficients)
    if slope > 1:
        # A slope above 1, driven by well-classified rows, would make the uncertain rows overconfident.
        intercept, slope = compute_logit(target.mean()), 1.0
    nodes = [n._replace(value=n.value * slope / n_splits) if n.feature is None else n for n in nodes]
    gain = np.sum([booster.feature_importance("gain") for booster in boosters], axis=0)
    return SubsetClassifier(
        intercept - compute_logit(target.mean()), zero_coefficients, nodes, gain / max(gain.sum(), 1e-300)
    )


@dataclass(frozen=True)
class SomaticModel:
    # The bit mask of features in use, the somatic fraction in training, and a classifier per feature subset.
    used: int
    somatic_fraction: float
    classifiers: Mapping[int, SubsetClassifier]

    @classmethod
    def fit(
        cls, data: LabelledVariants, used: int, max_trees: int, required_subsets: Iterable[int] | None = None
    ) -> SomaticModel:
        """Fit classifiers for `required_subsets`, or for all subsets. With `max_trees` = 0 they are logistic."""
        present_subsets = find_present_features(data.x, used)
        n_rows = np.bincount(present_subsets, minlength=_N_SUBSETS)

        def fit_subset(subset: int) -> SubsetClassifier | None:
            rows = np.flatnonzero(present_subsets & subset == subset)
            is_common = subset == used or n_rows[subset] >= _MIN_FRACTION_FOR_TREES * len(present_subsets)
            complete_rows = data.take(
                rows[subsample_evenly(data.somatic[rows])] if max_trees and not is_common else rows
            )
            complete_rows = replace(complete_rows, x=complete_rows.x.take(get_feature_indices(subset), axis=1))
            if complete_rows.min_class_sites < MIN_SITES:
                return None
            if max_trees and is_common and complete_rows.min_class_sites >= _MIN_SITES_FOR_TREES:
                return _fit_trees(complete_rows, max_trees)
            return _fit_logistic(complete_rows)

        subsets = [
            s for s in (range(used + 1) if required_subsets is None else required_subsets) if s and s & used == s
        ]
        fitted = zip(subsets, parallel_map(fit_subset, subsets, "Training"), strict=True)
        return cls(
            used, float(data.somatic.mean()), {subset: classifier for subset, classifier in fitted if classifier}
        )

    def score(self, x: Floats, somatic_fraction: float | None, with_frequency: bool = True) -> tuple[Floats, Ints]:
        """Return each row's somatic probability at prior `somatic_fraction`, and the feature subset used."""
        present_subsets = find_present_features(x, self.used if with_frequency else self.used & ~(1 << _FREQUENCY))
        log_likelihood_ratio = _compute_linear_predictor(x, present_subsets, self._weights)
        for subset, (forest, columns) in self._forests.items():
            forest.add_predictions(log_likelihood_ratio, x, (present_subsets == subset).nonzero()[0], columns)
        return expit(log_likelihood_ratio + compute_logit(somatic_fraction or self.somatic_fraction)), present_subsets

    @cached_property
    def _weights(self) -> Floats:
        weights = np.full((_N_SUBSETS, len(FEATURES) + 1), np.nan)
        for subset, classifier in self.classifiers.items():
            weights[subset, [*get_feature_indices(subset), -1]] = *classifier.coefficients, classifier.intercept
        return weights

    @cached_property
    def _forests(self) -> dict[int, tuple[Forest, Ints]]:
        nodes_by_subset = {
            subset: classifier.nodes for subset, classifier in self.classifiers.items() if classifier.nodes
        }
        return {
            s: (Forest.from_nodes(nodes, s.bit_count()), np.array(get_feature_indices(s)))
            for s, nodes in nodes_by_subset.items()
        }

    @cached_property
    def notes(self) -> pa.Array:
        """The `note` for each feature subset. The last entry is for variants with too few features."""

        def build_note(subset: int) -> str | None:
            missing_features = format_list(get_feature_names(self.used & ~subset))
            if not self.used:
                return "not scored: too few labelled variants to train a model"
            if subset not in self.classifiers:
                return f"not scored: lacks {missing_features}" if subset != self.used else "not scored: too few labels"
            return None if subset == self.used else f"scored without {missing_features}"

        return pa.array([*map(build_note, range(_N_SUBSETS)), "not scored: too few of the features"], pa.string())

    def to_rows(self) -> list[dict[str, Any]]:
        model_rows: list[dict[str, Any]] = [{"part": "somatic_share", "value": self.somatic_fraction}]
        for subset, classifier in self.classifiers.items():
            feature_names, subset_key = get_feature_names(subset), {"features": "+".join(get_feature_names(subset))}
            model_rows.append(subset_key | {"part": "intercept", "value": classifier.intercept})
            if not classifier.nodes:
                weights = zip(feature_names, classifier.coefficients, strict=True)
                model_rows += [
                    subset_key | {"part": "coefficient", "name": name, "value": value} for name, value in weights
                ]
            for tree, node, feature, value in classifier.nodes:
                part = {"part": "leaf"} if feature is None else {"part": "split", "name": feature_names[feature]}
                model_rows.append(subset_key | part | {"tree": tree, "node": node, "value": value})
        full_classifier = self.classifiers.get(self.used)
        gain = dict(zip(get_feature_names(self.used), full_classifier.gain if full_classifier else (), strict=False))
        return model_rows + [
            {"part": "feature", "name": name, "value": gain.get(name)} for name in get_feature_names(self.used)
        ]

    @classmethod
    def from_rows(cls, table: pa.Table) -> SomaticModel:
        parts: dict[tuple[str | None, str], list[dict[str, Any]]] = {}
        for row in table.to_pylist():
            part = "split" if row["part"] == "leaf" else row["part"]
            parts.setdefault((row["features"] or None, part), []).append(row)
        if len(parts.get((None, "somatic_share"), [])) != 1:
            raise EpiduckError("model must name a table with exactly one complete result of fit_somatic().")
        classifiers = {}
        for (features, part), model_rows in parts.items():
            if features and part == "intercept":
                feature_names = features.split("+")
                weights = {row["name"]: row["value"] for row in parts.get((features, "coefficient"), [])}
                nodes = [
                    TreeNode(
                        row["tree"],
                        row["node"],
                        feature_names.index(row["name"]) if row["name"] else None,
                        row["value"],
                    )
                    for row in parts.get((features, "split"), [])
                ]
                coefficients = np.array([weights.get(name, 0.0) for name in feature_names])
                classifiers[encode_subset(feature_names)] = SubsetClassifier(
                    model_rows[0]["value"], coefficients, nodes
                )
        used = encode_subset(row["name"] for row in parts.get((None, "feature"), []))
        return cls(used, parts[None, "somatic_share"][0]["value"], classifiers)


def estimate_somatic_fraction(log_likelihood_ratio: Floats, counts: Floats, upper_bound: float) -> float:
    """Return the maximum-likelihood somatic fraction of a histogram of scores, up to `upper_bound`."""
    fractions = expit(compute_logit(upper_bound) - np.arange(0, 10, 0.05))
    ratio = np.exp(np.clip(log_likelihood_ratio, -30, 30))
    # One pseudo-observation of each class keeps the estimate of a small sample away from 0.
    loglik = np.log1p(np.outer(fractions, ratio - 1)) @ counts + np.log(fractions * (1 - fractions))
    return float(fractions[np.argmax(loglik)])


def cross_validate(
    data: LabelledVariants, fold: Ints, used: int, max_trees: int, somatic_fraction: float | None
) -> tuple[Floats, pa.Array]:
    """Return each row's probability and note from a model trained without its fold."""

    def score_fold(fold_index: int) -> tuple[Floats, pa.Array]:
        x = data.x[fold == fold_index]
        required_subsets = np.flatnonzero(np.bincount(find_present_features(x, used))).tolist()
        model = SomaticModel.fit(data.take(np.flatnonzero(fold != fold_index)), used, max_trees, required_subsets)
        # All folds use one prior, because a training set's somatic fraction is anticorrelated with its test fold's.
        probability, present_subsets = model.score(x, somatic_fraction or float(data.somatic.mean()))
        return probability, model.notes.take(present_subsets)

    probabilities, notes = zip(*parallel_map(score_fold, np.unique(fold).tolist(), "Cross-validating"), strict=True)
    original_order = np.argsort(np.argsort(fold, kind="stable"))
    return np.concatenate(probabilities)[original_order], pa.concat_arrays(notes).take(original_order)
