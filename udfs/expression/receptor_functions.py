"""ER, PR and HER2 status and their expression cut-offs."""

import numpy as np
import pyarrow as pa

from epiduck.common.arrays import Columns, Floats, to_floats
from epiduck.common.messages import EpiduckError
from epiduck.genomics.design import Cohort
from epiduck.genomics.matrix import Matrix
from epiduck.genomics.scales import get_expression_scale, require_scale
from epiduck.genomics.sheets import find_tumours, get_column
from epiduck.udfs.core import matrix, rows, table_function
from epiduck.udfs.expression import receptors
from epiduck.udfs.expression.anchors import estimate_gene_effects, fit_gene_anchors
from epiduck.udfs.expression.symbols import load_genes
from epiduck.udfs.features.log_transform import create_log_transform
from epiduck.udfs.models.anchors import MIN_MARGIN_SDS


@table_function(
    "expression",
    "receptor VARCHAR, gene VARCHAR, cutoff DOUBLE, basis VARCHAR, auc DOUBLE, scale VARCHAR, note VARCHAR, "
    "anchors VARCHAR",
)
def fit_receptor_cutoffs(*, sheet: pa.Table = rows("samples"), source: Matrix = matrix("expression")) -> Columns:
    """Cut-offs of ESR1, PGR and ERBB2 for ER, PR and HER2 status, on the log scale. One row per receptor.

    Where the sheet's column `er`, `pr` or `her2` records 5 positive and 5 negative tumours, the cut-off maximises
    sensitivity plus specificity against it, and `auc` measures the agreement. Otherwise it lies between the two modes
    of the gene's expression. The cut-off is NULL if the expression is not clearly bimodal. `anchors`, in the first
    row, has the genes by which a later sample's batch effect is measured.

    Paper: Larsen et al. 2013

    Example:
        FROM fit_receptor_cutoffs();
    """
    cohort, values, scale = _load_receptor_genes(sheet, source)
    anchors = fit_gene_anchors(cohort.select_samples(source), scale, receptors.GENES.values())
    return {**_fit_cutoffs(cohort, values, scale), "anchors": [anchors, *[None] * (len(values) - 1)]}


def _load_receptor_genes(sheet: pa.Table, source: Matrix) -> tuple[Cohort, Floats, str]:
    cohort, scale = receptors.select_assayed_cohort(sheet, source), get_expression_scale(source)
    selected_assay, names = cohort.select_samples(source), [[gene] for gene in receptors.GENES.values()]
    return (
        cohort,
        load_genes(selected_assay, names, create_log_transform(selected_assay, scale, per_sample=True)),
        scale,
    )


def _fit_cutoffs(cohort: Cohort, values: Floats, scale: str) -> Columns:
    is_tumour = find_tumours(cohort.sheet)
    cutoffs = [
        receptors.fit_cutoff(gene_values[is_tumour], receptors.parse_recorded_status(cohort, receptor)[is_tumour])
        for receptor, gene_values in zip(receptors.GENES, values, strict=True)
    ]
    return {
        "receptor": list(receptors.GENES),
        "gene": list(receptors.GENES.values()),
        "cutoff": [cutoff.value for cutoff in cutoffs],
        "scale": scale,
    } | {name: [getattr(cutoff, name) for cutoff in cutoffs] for name in ("basis", "auc", "note")}


@table_function(
    "expression",
    "sample_id VARCHAR, er_positive BOOLEAN, pr_positive BOOLEAN, her2_positive BOOLEAN, triple_negative BOOLEAN, "
    "esr1 DOUBLE, pgr DOUBLE, erbb2 DOUBLE, note VARCHAR",
)
def receptor_status(
    *, cutoffs: pa.Table | None = rows(None), sheet: pa.Table = rows("samples"), source: Matrix = matrix("expression")
) -> Columns:
    """ER, PR and HER2 status from the expression of ESR1, PGR and ERBB2. One row per sample.

    A status is NULL where the sample lacks the gene or the receptor has no cut-off. With saved cut-offs, the
    sample's batch effect is first removed, and a status that the remaining error could reverse is NULL too.

    Arguments:
        cutoffs: a saved result of fit_receptor_cutoffs(), or your own table of `receptor` and `cutoff`. Without it
            they are fitted on these samples

    Paper: Larsen et al. 2013

    Example:
        SELECT er, er_positive, count(*) FROM receptor_status() JOIN samples USING (sample_id)
        WHERE tissue = 'tumour' GROUP BY ALL ORDER BY ALL;
    """
    cohort, values, scale = _load_receptor_genes(sheet, source)
    corrected, min_margin = values, np.zeros(values.shape[1])
    if cutoffs is None:
        fitted = _fit_cutoffs(cohort, values, scale)
        thresholds, reasons = np.array(fitted["cutoff"]), fitted["note"]
    else:
        require_scale(cutoffs, "The table of cut-offs", source.name, scale)
        names, cutoff_values = (get_column(cutoffs, name, "The table of cut-offs") for name in ("receptor", "cutoff"))
        cutoff_by_receptor = dict(
            zip((str(name).lower() for name in names.to_pylist()), to_floats(cutoff_values), strict=True)
        )
        if len(cutoff_by_receptor) < len(names) or cutoff_by_receptor.keys() - receptors.GENES.keys():
            raise EpiduckError("cutoffs must have at most one row per receptor, with receptor in er, pr and her2.")
        thresholds = np.array([cutoff_by_receptor.get(receptor, np.nan) for receptor in receptors.GENES])
        reasons = ["no cut-off" if np.isnan(threshold) else None for threshold in thresholds]
        effects = estimate_gene_effects(cutoffs, cohort.select_samples(source), scale)
        corrected = effects.correct_values(values)
        min_margin = np.where(effects.is_out_of_range, np.inf, MIN_MARGIN_SDS * effects.error_sd * effects.typical_sd)
    margin = corrected - thresholds[:, None]
    unknown = ~(np.abs(margin) >= min_margin)
    positive = (margin >= 0) & ~unknown
    receptor_notes = [
        [f"{name.upper()}: {reason or 'not measured'}", f"{name.upper()}: within the batch effect of the cut-off"]
        for name, reason in zip(receptors.GENES, reasons, strict=True)
    ]
    result = {
        "sample_id": cohort.samples,
        "triple_negative": pa.array(~positive.any(axis=0), mask=unknown.any(axis=0) & ~positive.any(axis=0)),
        "note": [
            "; ".join(receptor_notes[index][int(is_measured[index])] for index in np.flatnonzero(is_unknown)) or None
            for is_unknown, is_measured in zip(unknown.T, ~np.isnan(margin).T, strict=True)
        ],
    }
    for index, (receptor, gene) in enumerate(receptors.GENES.items()):
        result |= {f"{receptor}_positive": pa.array(positive[index], mask=unknown[index]), gene.lower(): values[index]}
    return result
