"""Anchor genes for the frozen models of expression."""

from collections.abc import Collection

import numpy as np
import pyarrow as pa

from epiduck.genomics.matrix import Matrix
from epiduck.udfs.expression.symbols import load_genes
from epiduck.udfs.features.log_transform import create_log_transform
from epiduck.udfs.models.anchors import MAX_ANCHORS, BatchEffects, LinearAnchors, select_anchor_rows


def fit_gene_anchors(source: Matrix, scale: str, excluded: Collection[str]) -> str | None:
    """A model's `anchors`, from the training samples' genes other than `excluded`."""
    source = source.restore_features()
    genes = np.unique(source.features["gene"].drop_null().to_pylist())
    genes = genes[select_anchor_rows(~np.isin(genes, list(excluded)), MAX_ANCHORS * (1 if scale == "log" else 2))]
    values = load_genes(source, genes[:, None].tolist(), create_log_transform(source, scale, per_sample=True))
    if scale != "log":
        # Values near 0 follow sequencing depth, not the batch.
        is_expressed = np.argsort(np.argsort(np.nansum(values, axis=1), kind="stable")) >= len(genes) // 2
        genes, values = genes[is_expressed], values[is_expressed]
    anchors = LinearAnchors.from_training(genes.tolist(), values)
    return None if anchors is None else anchors.to_json()


def estimate_gene_effects(model: pa.Table, source: Matrix, scale: str) -> BatchEffects:
    """Each sample's batch effect at the model's anchors; none for a model without them."""
    if (anchors := LinearAnchors.from_model(model)) is None:
        return BatchEffects.create_identity(len(source.samples))
    source, names = source.restore_features(), [[gene] for gene in anchors.features]
    return anchors.estimate_effects(load_genes(source, names, create_log_transform(source, scale, per_sample=True)))
