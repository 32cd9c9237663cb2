"""Mutation likelihood in lincRNAs: classifying mutated against background sites by their genomic context."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
lazy from sklearn.neural_network import MLPClassifier

from epiduck.common.arrays import Bools, Floats, Ints, to_floats
from epiduck.common.messages import format_list
from epiduck.udfs.models.boosted_trees import Forest, extract_nodes, train_booster
from epiduck.udfs.models.fold_checks import get_two_class_test_masks
from epiduck.udfs.models.roc import compute_auc
from epiduck.udfs.stats.regression.fitting import fit_logistic
from epiduck.udfs.stats.resampling.folds import assign_stratified_folds

MIN_MUTATIONS = 20
_MAX_TREES, _HIDDEN_UNITS = 1000, 32
# A function that scores feature rows, and each column's gain for a tree model.
FittedScorer = tuple[Callable[[Floats], Floats], Floats | None]


def extract_features(sites: pa.Table) -> dict[str, Floats]:
    """Return each feature's columns, with NaN for missing. A base is one-hot encoded in four columns."""
    vectors = {name: to_floats(sites[name]) for name in ("conservation", "cnv_pos", "cnv_promoter")}
    vectors |= {
        f"{end}_distance": np.log1p(to_floats(sites[f"{end}_distance_bp"])) for end in ("junction", "tss", "tes")
    }
    for column, suffix in (("marks", "pos"), ("promoter_marks", "promoter")):
        marks = sites[column].combine_chunks()
        for track in sorted(marks.keys.unique().to_pylist()):
            vectors[f"{track}_{suffix}"] = np.nan_to_num(to_floats(pc.map_lookup(marks, track, "first")))
    columns = {name: values[:, None] for name, values in vectors.items()}
    width = pc.max(pc.utf8_length(sites["bases"])).as_py() or 0
    for offset in range(width):
        base = pc.utf8_slice_codeunits(sites["bases"], offset, offset + 1)
        columns[f"base_{offset - width // 2:+}".replace("_+0", "")] = np.column_stack(
            [to_floats(pc.equal(base, letter)) for letter in "ACGT"]
        )
    return columns if width else columns | {"bases": np.full((len(sites), 1), np.nan)}


def _fit_logistic(x: Floats, y: Bools, genes: Ints, seed: int) -> FittedScorer:
    # Sites within a lincRNA are correlated, so the penalty scales with the number of sites.
    weights = fit_logistic(x, y, ridge=0.01 * len(y))[1:]
    return lambda rows: rows @ weights, None


def _fit_neural_network(x: Floats, y: Bools, genes: Ints, seed: int) -> FittedScorer:
    network = MLPClassifier(
        (_HIDDEN_UNITS,),
        alpha=0.1,
        batch_size=min(len(y), 256),
        learning_rate_init=0.01,
        shuffle=False,
        random_state=seed % 2**32,
    )
    # The number of epochs is fixed, since early stopping on held-out rows would reward memorising their lincRNA.
    # All epochs are passed in one call, because input validation takes as long as an epoch.
    rng = np.random.default_rng(seed % 2**64)
    order = np.concatenate([rng.permutation(len(y)) for _ in range(int(np.clip(100_000 // len(y), 3, 40)))])
    network.partial_fit(x.astype(np.float32)[order], y[order], classes=[False, True])
    return lambda rows: network.predict_proba(rows)[:, 1], None


def _fit_boosted_trees(x: Floats, y: Bools, genes: Ints, seed: int) -> FittedScorer:
    held_out = assign_stratified_folds(y, genes, 5, seed) == 0
    booster = train_booster(x, y, held_out if not held_out.all() else np.arange(len(y)) % 5 == 0, _MAX_TREES)
    return Forest.from_nodes(extract_nodes(booster), x.shape[1]).predict, booster.feature_importance("gain")


ALGORITHMS = {"logistic": _fit_logistic, "neural_network": _fit_neural_network, "boosted_trees": _fit_boosted_trees}


@dataclass(frozen=True)
class SiteDataset:
    """The sites of one cancer type and status, in a deterministic order."""

    features: Mapping[str, Floats]
    mutated: Bools
    genes: Ints
    # The grouping that folds must not split: lincRNAs, or single rows.
    fold_groups: Ints

    def evaluate(self, algorithm: str, n_folds: int, n_test_folds: int, seed: int) -> dict[str, Any]:
        """Compute the held-out AUC and feature importances over the first `n_test_folds` folds."""
        used = {name: x for name, x in self.features.items() if len(np.unique(x[np.isfinite(x)])) > 1}
        excluded = [name for name in self.features if name not in used]
        summary = {"n_mutated": int(self.mutated.sum()), "n_lincrnas": len(np.unique(self.genes))}
        if self.mutated.sum() < MIN_MUTATIONS:
            return summary | {"note": f"fewer than {MIN_MUTATIONS} mutations"}
        if len(np.unique(self.fold_groups)) < n_folds:
            return summary | {"note": "fewer lincRNAs than folds"}
        if not used:
            return summary | {"note": "no feature varies"}
        x = np.hstack(list(used.values()))
        feature_by_column = np.repeat(np.arange(len(used)), [values.shape[1] for values in used.values()])
        fold = assign_stratified_folds(self.mutated, self.fold_groups, n_folds, seed)
        test_masks = get_two_class_test_masks(self.mutated, fold, n_test_folds)
        if not test_masks:
            return summary | {"note": "no fold has both mutated and background sites"}
        aucs, auc_drops, gains = zip(
            *(self._evaluate_fold(algorithm, x, feature_by_column, test_mask, seed) for test_mask in test_masks),
            strict=True,
        )
        gain = np.sum(gains, axis=0)
        gain_fractions = (gain / gain.sum()).tolist() if gain.sum() > 0 else [None] * len(used)
        importances = zip(used, gain_fractions, np.mean(auc_drops, axis=0).tolist(), strict=True)
        return summary | {
            "auc": np.mean(aucs),
            "auc_sd": np.std(aucs, ddof=1) if len(aucs) > 1 else None,
            "importances": [
                {"feature": name, "gain": gain_fraction, "auc_drop": auc_drop}
                for name, gain_fraction, auc_drop in importances
            ],
            "note": f"left out, as missing or constant: {format_list(excluded)}" if excluded else None,
        }

    def _evaluate_fold(
        self, algorithm: str, x: Floats, feature_by_column: Ints, test_mask: Bools, seed: int
    ) -> tuple[float, Floats, Floats]:
        training = np.ma.masked_invalid(x[~test_mask])
        sd = training.std(axis=0).filled(0)
        x = np.nan_to_num((x - training.mean(axis=0).filled(0)) / np.where(sd > 0, sd, np.inf))
        predict, gain = ALGORITHMS[algorithm](x[~test_mask], self.mutated[~test_mask], self.genes[~test_mask], seed)
        x, mutated = x[test_mask], self.mutated[test_mask]
        shuffled = x[np.random.default_rng(seed % 2**64).permutation(len(x))]
        baseline_auc = compute_auc(predict(x), mutated)
        permuted_aucs = [
            compute_auc(predict(np.where(feature_by_column == feature, shuffled, x)), mutated)
            for feature in np.unique(feature_by_column)
        ]
        gain_by_feature = np.bincount(
            feature_by_column, np.zeros(len(feature_by_column)) if gain is None else gain
        ).astype(float)
        return baseline_auc, baseline_auc - np.array(permuted_aucs), gain_by_feature


def build_site_dataset(table: pa.Table, use_paper_method: bool, max_sites: int, seed: int) -> SiteDataset:
    """Build a data set from rows of site_context(), subsampled to at most `max_sites`."""
    keys = ("sample_id", "chrom", "pos", "mutated", "transversion")
    table = table.sort_by([(name, "ascending") for name in keys])
    rng = np.random.default_rng(seed % 2**64)
    table = table.take(np.sort(rng.permutation(len(table))[:max_sites]))
    features, mutated = extract_features(table), np.asarray(table["mutated"], bool)
    if use_paper_method:
        # Two of a base's three substitutions are transversions.
        features["transversion"] = np.where(mutated, to_floats(table["transversion"]), rng.random(len(table)) < 2 / 3)[
            :, None
        ]
    genes = table["gene"].fill_null("").combine_chunks().dictionary_encode().indices.to_numpy().astype(np.int64)
    return SiteDataset(features, mutated, genes, np.arange(len(table)) if use_paper_method else genes)
