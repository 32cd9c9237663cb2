"""Principal components and hierarchical clusters of samples, on the most variable features of a matrix."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
lazy from scipy.cluster import hierarchy
lazy from scipy.linalg import eigh

from epiduck.common.arrays import Bools, Floats, decode_notes
from epiduck.common.messages import EpiduckError, notify
from epiduck.genomics.design import select_cohort
from epiduck.udfs.features.scaled_matrix import BlockTransform, ScaledMatrix
from epiduck.udfs.stats.moments import compute_group_moments
from epiduck.udfs.stats.result_schemas import N_COMPONENTS

# Minimum completeness of a feature (relative to the most complete one) and of a sample (over the selected features).
MIN_SAMPLE_FRACTION, MIN_FEATURE_FRACTION = 0.8, 0.5


@dataclass(frozen=True)
class SampleProfiles:
    """Selected features × usable samples, with missing values imputed by the feature's mean."""

    samples: list[str]
    usable: Bools
    values: Floats

    @property
    def centred(self) -> Floats:
        return np.asarray(self.values - self.values.mean(axis=1, keepdims=True))

    def to_columns(self, **results: NDArray[Any]) -> dict[str, Any]:
        """Expand per-sample results to all samples, with NaN and a note for the unusable ones."""
        indices = np.where(self.usable, np.cumsum(self.usable) - 1, -1)
        expanded = {name: np.append(values, np.nan)[indices] for name, values in results.items()}
        note = decode_notes(self.usable, ["most of the chosen features are missing", None])
        return {"sample_id": self.samples, **expanded, "note": note}


def load_most_variable(data: ScaledMatrix, sheet: pa.Table, top: int, standardise: bool = False) -> SampleProfiles:
    """Load the `top` features by variance over the sheet's samples. Ties are broken by feature key."""
    source, assay_transform = data.select_cohort(select_cohort(sheet, data.matrix))
    transform: BlockTransform = assay_transform or np.asarray

    def compute_variances(rows: slice, block: Floats) -> Floats:
        moments = compute_group_moments(transform(block), np.zeros(block.shape[1], np.int64))
        return np.column_stack([moments.variance, moments.n])

    variance, n = source.apply(compute_variances, data.value, label="Finding the most variable features").T
    varying = np.flatnonzero((n >= MIN_SAMPLE_FRACTION * n.max(initial=0)) & (variance > 0) & np.isfinite(variance))
    if not len(varying):
        raise EpiduckError(f"No feature of {source.name} varies among these samples.")
    candidates = varying[variance[varying] >= np.sort(variance[varying])[-top:][0]]
    table = source.features.take(candidates).append_column("_variance", pa.array(-variance[candidates]))
    sort_keys = [(name, "ascending") for name in ("_variance", *source.features.column_names)]
    selected = candidates[np.asarray(pc.sort_indices(table, sort_keys))[:top]]
    values = transform(source.take_features(selected).load(data.value))[np.argsort(np.argsort(selected))]
    usable = np.mean(~np.isnan(values), axis=0) >= MIN_FEATURE_FRACTION
    if usable.sum() < 2:
        raise EpiduckError(f"Fewer than two samples have values at the most variable features of {source.name}.")
    values = values[:, usable]
    missing = np.isnan(values)
    if missing.any():
        notify(f"{missing.sum():,} of {missing.size:,} values are missing, and were set to their feature's mean.")
        means = np.nan_to_num(compute_group_moments(values, np.zeros(values.shape[1], np.int64)).mean)
        values = np.where(missing, means, values)
    if standardise:
        std_dev = values.std(axis=1, ddof=1, keepdims=True)
        values = (values - values.mean(axis=1, keepdims=True)) / np.where(std_dev > 0, std_dev, 1)
    return SampleProfiles(source.samples, usable, values)


def compute_principal_components(data: ScaledMatrix, sheet: pa.Table, top: int, standardise: bool) -> dict[str, Any]:
    """Return the columns `COMPONENT_COLUMNS`. Each component's largest loading is positive."""
    profiles = load_most_variable(data, sheet, top, standardise)
    x = profiles.centred
    by_samples = x.shape[1] <= len(x)
    products = x.T @ x if by_samples else x @ x.T
    squares, vectors = eigh(products, subset_by_index=(max(len(products) - N_COMPONENTS, 0), len(products) - 1))
    nonzero = np.flatnonzero(squares > 1e-12 * squares[-1])[::-1]
    squares, vectors = squares[nonzero], vectors[:, nonzero]
    loadings = x @ vectors / np.sqrt(squares) if by_samples else vectors
    loadings *= np.sign(loadings[np.abs(loadings).argmax(axis=0), np.arange(len(nonzero))])
    scores = np.full((N_COMPONENTS, x.shape[1]), np.nan)
    scores[: len(nonzero)] = loadings.T @ x
    variance_fractions = np.tile(squares / np.trace(products), (len(profiles.samples), 1))
    return profiles.to_columns(**{f"pc{i + 1}": component for i, component in enumerate(scores)}) | {
        "variance_explained": variance_fractions
    }


def cluster_samples(
    data: ScaledMatrix, sheet: pa.Table, top: int, k: int, linkage: str, distance: str, standardise: bool
) -> dict[str, Any]:
    """Return the columns `CLUSTER_COLUMNS`. As in R's cutree, clusters are numbered by their first sample."""
    profiles = load_most_variable(data, sheet, top, standardise)
    n = profiles.values.shape[1]
    if k > n:
        raise EpiduckError(f"k is {k}, but there are only {n} samples.")
    tree = hierarchy.linkage(_compute_distances(profiles, distance), linkage)
    leaves = hierarchy.leaves_list(tree)
    position = np.argsort(leaves)
    # Each merge joins the last leaf of its left branch to the next leaf.
    last, merge = list(position), np.full(n, n - 1)
    for step, (left, right) in enumerate(tree[:, :2].astype(np.int64)):
        merge[last[left]] = step
        last.append(last[right])
    branch = np.append(0, np.cumsum(merge[:-1] >= n - k))[position]
    number = np.argsort(np.argsort(np.unique(branch, return_index=True)[1]))
    height = np.append(tree[:, 2], np.nan)[merge[position]]
    return profiles.to_columns(cluster=number[branch] + 1, leaf_order=position + 1, height=height)


def _compute_distances(profiles: SampleProfiles, distance: str) -> Floats:
    if distance == "correlation":
        with np.errstate(all="ignore"):
            square = np.asarray(1 - np.corrcoef(profiles.values.T))
        if np.isnan(square).any():
            raise EpiduckError("A sample is constant over the selected features. Use distance := 'euclidean'.")
    else:
        x = profiles.centred
        products = x.T @ x
        square = np.sqrt(np.maximum(np.add.outer(products.diagonal(), products.diagonal()) - 2 * products, 0))
    return np.asarray(square[np.triu_indices(len(square), 1)])
