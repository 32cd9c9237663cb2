"""Missing values per sample and assay."""

from functools import partial, reduce

import numpy as np

from epiduck.common.arrays import Columns, Floats, Ints
from epiduck.genomics.masks import MAX_DETECTION_P
from epiduck.genomics.matrix import Matrix
from epiduck.udfs.core import matrix, table_function


@table_function(
    "quality",
    "assay VARCHAR, sample_id VARCHAR, n_features BIGINT, n_missing BIGINT, missing_fraction DOUBLE, n_failed BIGINT",
)
def qc_missing_values(
    *,
    methylation: Matrix | None = matrix("methylation", optional=True),
    expression: Matrix | None = matrix("expression", optional=True),
    log_ratios: Matrix | None = matrix("log_ratios", optional=True),
    allele_counts: Matrix | None = matrix("allele_counts", optional=True),
    genotypes: Matrix | None = matrix("genotypes", optional=True),
) -> Columns:
    """The number of missing features in each sample. One row per assay and sample.

    A feature counts if any sample has it or failed at it. A site with no reads is missing. So is a value with a
    detection p above 0.01, which `n_failed` counts.

    Arguments:
        methylation: the β values, or NULL to exclude them
        expression: the expression values, or NULL
        log_ratios: the copy-number markers, or NULL
        allele_counts: the read counts, or NULL
        genotypes: the dosages, or NULL

    Example:
        FROM qc_missing_values(genotypes := NULL) ORDER BY missing_fraction DESC LIMIT 5;
    """

    def count_cells(names: list[str], row_slice: slice, *blocks: Floats) -> Ints:
        present = blocks[0] + blocks[1] > 0 if "alt_count" in names else blocks[0] == blocks[0]
        failed = blocks[1] > MAX_DETECTION_P if "detection_p" in names else np.zeros_like(present)
        feature_count = (present | failed).any(axis=1).sum()
        return np.array([np.full(present.shape[1], feature_count), present.sum(axis=0), failed.sum(axis=0)])

    assays = [
        (methylation, ["beta" if methylation and methylation.is_stored("beta") else "m_value"]),
        (expression, ["value"]),
        (log_ratios, ["log2_ratio"]),
        (allele_counts, ["ref_count", "alt_count"]),
        (genotypes, ["dosage"]),
    ]
    results: list[tuple[str, str, int, int, float, int]] = []
    for source, values in assays:
        if source:
            values += ["detection_p"] * (source is methylation and source.has_value("detection_p"))
            counts = reduce(np.add, source.map(partial(count_cells, values), *values, label=f"Counting {source.name}"))
            results += [
                (source.name, sample, total, total - present, (total - present) / total if total else 1.0, failed)
                for sample, (total, present, failed) in zip(source.samples, counts.T.tolist(), strict=True)
            ]
    names = ("assay", "sample_id", "n_features", "n_missing", "missing_fraction", "n_failed")
    return {name: [row[index] for row in results] for index, name in enumerate(names)}
