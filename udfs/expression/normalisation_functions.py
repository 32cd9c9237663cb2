"""Normalisation of counts, and the log scale."""

from typing import Annotated

import numpy as np
import pyarrow as pa

from epiduck.common.arrays import Columns, decode_notes
from epiduck.genomics.matrix import Matrix
from epiduck.genomics.scales import get_expression_scale, require_counts
from epiduck.udfs.core import Range, matrix, rows, table_function
from epiduck.udfs.expression.symbols import load_genes
from epiduck.udfs.features.log_transform import PRIOR_COUNT, create_log_transform
lazy from epiduck.udfs.features.tmm import compute_library_statistics

Trim = Annotated[float, Range(0, 0.49)]


@table_function(
    "expression", "sample_id VARCHAR, lib_size DOUBLE, tmm_factor DOUBLE, is_reference BOOLEAN, note VARCHAR"
)
def tmm_factors(*, source: Matrix = matrix("expression"), trim_m: Trim = 0.3, trim_a: Trim = 0.05) -> Columns:
    """Library sizes and TMM normalisation factors of read counts, as edgeR's calcNormFactors. One row per sample.

    The factors have a geometric mean of 1. Missing counts are excluded, and a library with no reads gets NULL.

    Arguments:
        trim_m: the fraction of log ratios trimmed from each tail
        trim_a: the fraction of mean log abundances trimmed from each tail

    Paper: Robinson and Oshlack 2010

    Example:
        FROM tmm_factors() ORDER BY tmm_factor LIMIT 5;
    """
    require_counts(source)
    library_stats = compute_library_statistics(source.restore_features(), trim_m, trim_a)
    return {
        "sample_id": source.samples,
        "lib_size": library_stats.size,
        "tmm_factor": library_stats.factor,
        "is_reference": library_stats.is_reference,
        "note": decode_notes(np.isnan(library_stats.factor), [None, "no reads"]),
    }


@table_function("expression", "sample_id VARCHAR, is_log BOOLEAN, multiplier DOUBLE, addend DOUBLE")
def _log_terms(*, source: Matrix = matrix("expression")) -> Columns:
    """The per-sample multiplier and addend that log_expression() applies before taking the logarithm."""
    scale = get_expression_scale(source)
    terms = {"sample_id": source.samples, "is_log": scale == "log", "multiplier": 1.0, "addend": 1.0}
    if scale != "counts":
        return terms
    effective_size = compute_library_statistics(source).effective_size
    per_million = 1e6 / (np.nanmean(effective_size) + 2 * PRIOR_COUNT)
    return terms | {
        "multiplier": per_million * np.nanmean(effective_size) / effective_size,
        "addend": per_million * PRIOR_COUNT,
    }


@table_function("expression", "gene VARCHAR, sample_id VARCHAR, value DOUBLE")
def _gene_levels(
    wanted: pa.Table = rows(columns=["gene", "gene_id"]), *, source: Matrix = matrix("expression")
) -> Columns:
    """log_expression() of the requested genes, matched by symbol or id, whichever `source` uses."""
    ids_by_gene: dict[str, set[str]] = {}
    for gene, gene_id in zip(wanted["gene"].to_pylist(), wanted["gene_id"].to_pylist(), strict=True):
        ids_by_gene.setdefault(gene, set()).add(gene_id or gene)
    names = [[gene, *sorted(gene_ids)] for gene, gene_ids in ids_by_gene.items()]
    values = load_genes(source, names, create_log_transform(source, get_expression_scale(source)))
    gene, sample = np.nonzero(~np.isnan(values))
    return {
        "gene": pa.array(list(ids_by_gene), pa.string()).take(gene),
        "sample_id": pa.array(source.samples).take(sample),
        "value": values[gene, sample],
    }
