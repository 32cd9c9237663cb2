"""Intrinsic subtypes by nearest centroid, and frozen centring."""

import re
from typing import Literal

import numpy as np
import pyarrow as pa

from epiduck.common.arrays import Columns, to_floats
from epiduck.common.messages import EpiduckError, notify
from epiduck.genomics.matrix import Matrix
from epiduck.genomics.scales import require_scale
from epiduck.genomics.sheets import get_column, has_column
from epiduck.udfs.core import Probability, matrix, rows, table_function
from epiduck.udfs.features.log_transform import OUT_OF_DISTRIBUTION_NOTE, is_out_of_distribution
from epiduck.udfs.models.anchors import MIN_MARGIN_SDS, WITHIN_BATCH_ERROR_NOTE
lazy from epiduck.udfs.expression.subtype_batches import compute_margin_sd
lazy from epiduck.udfs.expression.subtypes import UNBALANCED_NOTE, Centring, Centroids, IntrinsicGeneData

Scaling = Literal["balanced", "none", "median", "scale", "robust"]
# The standard subtypes, with a pattern for each one's column name in a centroid table.
SUBTYPE_PATTERNS = {
    "Basal": "basal",
    "Her2": "her2|erbb2",
    "LumA": "lum(inal)?.?a",
    "LumB": "lum(inal)?.?b",
    "Normal": "normal",
}
MIN_GENES = 4


@table_function(
    "expression",
    "sample_id VARCHAR, subtype VARCHAR, n_genes INTEGER, n_model_genes INTEGER, "
    + "".join(f'"{name}" DOUBLE, ' for name in SUBTYPE_PATTERNS)
    + "correlations MAP(VARCHAR, DOUBLE), margin DOUBLE, scaling VARCHAR, note VARCHAR",
)
def pam50(
    centroids: pa.Table = rows(),
    *,
    scaling: Scaling = "balanced",
    centring: pa.Table | None = rows(None),
    min_present: Probability = 0.5,
    sheet: pa.Table = rows("samples"),
    source: Matrix = matrix("expression"),
    batch: str | None = None,
) -> Columns:
    """The subtype whose centroid has the largest Spearman correlation with each sample. One row per sample.

    By default each gene is centred on its median over the tumours, with ER-positive and ER-negative ones weighted
    equally. ER status comes from the sheet's column `er`, or else from a clear split into basal and luminal tumours,
    which follows ESR1 if that has two modes. A cohort with under 5 tumours of either status cannot be centred: log
    ratios to a pool of tumours are then used as they are, and other values get no call. `scaling` and `note` report the
    centring applied. With `centring`, a sample's call does not depend on the other samples.

    Batches that shift the genes are centred separately. Where a shift remains, as under a frozen centring, a call that
    it could reverse is withheld.

    `correlations` has an entry per centroid, and the five standard subtypes also have columns. `margin` is the highest
    correlation minus the second highest; ties go to the earlier column. Renamed genes, such as KNTC2, match by either
    symbol.

    Arguments:
        centroids: a table with one or more columns of gene ids and a column for each subtype
        scaling: 'balanced', or one of genefu's over the whole cohort, which miscall a skewed cohort:
            'median', 'scale' (z-scores), 'robust' (the 2.5% and 97.5% quantiles become −1 and 1), or 'none'
        centring: a saved result of fit_centring(), used in place of `scaling`
        min_present: the minimum fraction of the centroids' genes that a sample needs for a call, and at least 4 genes
        batch: the sheet's column of batches, for 'balanced'; NULL checks those named like a batch, platform or study

    Paper: Parker et al. 2009; Larsen et al. 2013

    Example:
        SELECT subtype, count(*) AS n_samples FROM pam50('centroids') GROUP BY subtype ORDER BY subtype;
    """
    model = Centroids.from_table(centroids)
    data = IntrinsicGeneData.from_assay(model, sheet, source)
    applied_centring = (
        data.fit_centring(scaling)
        if centring is None
        else _load_frozen_centring(centring, model, source.name, data.scale)
    )
    values, shift_sd = data.values, np.zeros(len(data.esr1))
    if applied_centring and centring is not None:
        values, shift_sd = data.apply_frozen(applied_centring)
    elif applied_centring and scaling == "balanced":
        values, shift_sd = data.apply_by_batch(applied_centring, batch)
    elif applied_centring:
        values = applied_centring.apply(values)
    n_genes, min_genes = (~np.isnan(values)).sum(axis=0), max(int(np.ceil(min_present * len(values))), MIN_GENES)
    correlations = model.compute_correlations(values)
    reason = np.where(np.isnan(correlations).all(axis=1), "the genes all have one value", "").astype(object)
    if applied_centring and centring is not None:
        reason[
            is_out_of_distribution(
                (data.values - applied_centring.centre[:, None])
                / np.where(applied_centring.sd, applied_centring.sd, np.nan)[:, None]
            )
        ] = OUT_OF_DISTRIBUTION_NOTE
    reason[n_genes < min_genes] = f"fewer than {min_genes} genes"
    if applied_centring is None:
        reason[:] = UNBALANCED_NOTE
    if applied_centring is None or applied_centring.note:
        notify(
            f"Subtypes are {applied_centring.note}."
            if applied_centring
            else f"No subtypes were called: {UNBALANCED_NOTE}."
        )
    correlations[reason != ""] = np.nan
    sortable_correlations = np.nan_to_num(correlations, nan=-np.inf)
    with np.errstate(invalid="ignore"):
        margin = np.diff(np.sort(sortable_correlations)[:, -2:]).ravel()
    is_uncertain = np.zeros(len(margin), bool)
    if shift_sd.any():
        margin_sd = compute_margin_sd(model.values, values, np.argsort(sortable_correlations), shift_sd)
        is_uncertain = margin < MIN_MARGIN_SDS * margin_sd
    subtype_columns = {
        name: next(
            (correlations[:, index] for index, entry in enumerate(model.subtypes) if re.match(pattern, entry, re.I)),
            None,
        )
        for name, pattern in SUBTYPE_PATTERNS.items()
    }
    correlation_maps = [
        None if sample_reason else list(zip(model.subtypes, entry, strict=True))
        for sample_reason, entry in zip(reason, correlations, strict=True)
    ]
    reason[is_uncertain] = WITHIN_BATCH_ERROR_NOTE
    return subtype_columns | {
        "sample_id": data.cohort.samples,
        "subtype": pa.array(np.array(model.subtypes)[sortable_correlations.argmax(axis=1)], mask=reason != ""),
        "n_genes": n_genes,
        "n_model_genes": len(values),
        "correlations": pa.array(correlation_maps, pa.map_(pa.string(), pa.float64()), from_pandas=True),
        "margin": margin,
        "scaling": applied_centring and applied_centring.scaling,
        "note": [sample_reason or (applied_centring and applied_centring.note) for sample_reason in reason],
    }


def _load_frozen_centring(table: pa.Table, model: Centroids, source_name: str, scale: str) -> Centring:
    genes = get_column(table, "gene", "The centring").cast(pa.string()).to_pylist()
    row_by_gene = {gene: row_indices for row_indices, gene in enumerate(genes)}
    row_indices = [row_by_gene.get(gene) for gene in model.genes]
    if len(row_by_gene) < len(genes) or row_indices.count(None) == len(row_indices):
        raise EpiduckError("centring must have one row for each gene of these centroids. Save it from fit_centring().")
    require_scale(table, "The centring", source_name, scale)
    centre, divisor, sd = (
        to_floats(get_column(table, column_name, "The centring").take(row_indices))
        for column_name in ("centre", "divisor", "sd")
    )
    residual_sd, max_residual_sd = (
        to_floats(get_column(table, name))[0] if has_column(table, name) else np.nan
        for name in ("residual_sd", "max_residual_sd")
    )
    return Centring(centre, divisor, sd, "frozen", None, residual_sd, max_residual_sd)


@table_function(
    "expression",
    "gene VARCHAR, centre DOUBLE, divisor DOUBLE, sd DOUBLE, scaling VARCHAR, scale VARCHAR, "
    "residual_sd DOUBLE, max_residual_sd DOUBLE",
)
def fit_centring(
    centroids: pa.Table = rows(),
    *,
    scaling: Scaling = "balanced",
    sheet: pa.Table = rows("samples"),
    source: Matrix = matrix("expression"),
) -> Columns:
    """Freeze a mixed cohort's centring, for pam50() on later samples of the same platform. One row per gene.

    Arguments:
        centroids: as in pam50()
        scaling: as in pam50()

    Paper: Parker et al. 2009

    Example:
        WITH frozen AS (FROM fit_centring('centroids')), one AS (FROM expression WHERE sample_id = 'P001-T')
        SELECT sample_id, subtype, n_genes FROM pam50('centroids', centring := 'frozen', source := 'one');
    """
    model = Centroids.from_table(centroids)
    data = IntrinsicGeneData.from_assay(model, sheet, source)
    centring = data.fit_centring(scaling)
    if centring is None:
        raise EpiduckError(f"{source.name} cannot be a reference: {UNBALANCED_NOTE.partition(', or')[0]}.")
    if centring.note:
        notify(f"The reference is {centring.note}.")
    return vars(data.measure_residuals(centring)) | {"gene": model.genes, "scale": data.scale}
