"""Sex predicted from each assay."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from epiduck.common.arrays import Columns, Floats, decode_notes
from epiduck.genomics.chromosomes import match_chromosomes
from epiduck.genomics.matching import match_features
from epiduck.genomics.matrix import Matrix
from epiduck.genomics.sex_scores import (
    MIN_X_PROBES,
    PREDICTED_SEXES,
    call_sexes,
    compute_fraction_in_range,
    score_x_inactivation,
    score_y_expression,
)
from epiduck.genomics.sheets import get_column
from epiduck.udfs.core import matrix, rows, table_function

TOPIC = "quality"
MIN_Y_PROBES = 5
# Enough probes to estimate a fraction or a median to two digits.
MAX_PROBES = 20_000
# X without the pseudoautosomal regions, valid for both GRCh37 and GRCh38.
_X_NON_PAR_RANGE = 2_790_000, 154_900_000


@table_function(TOPIC, "sample_id VARCHAR, evidence VARCHAR, score DOUBLE, predicted_sex VARCHAR, note VARCHAR")
def qc_predicted_sex(
    *,
    probes: pa.Table = rows("probes", columns=["probe_id", "chrom"]),
    intensities: Matrix | None = matrix("intensities", optional=True),
    methylation: Matrix | None = matrix("methylation", optional=True),
    genotypes: Matrix | None = matrix("genotypes", optional=True),
    expression: Matrix | None = matrix("expression", optional=True),
) -> Columns:
    """The sex predicted from each assay. One row per sample and kind of evidence.

    Each sample is classified independently by fixed thresholds, so a single-sex cohort is not split. Between the
    thresholds the prediction is NULL. The scores are:

    - 'intensities': log2 of the median signal on Y over that on X; female under -2.25, male over -1.5
    - 'methylation': the fraction of X probes with β from 0.25 to 0.75, minus that of autosomal probes; male
      under 0.08, female over 0.16
    - 'genotypes': heterozygosity on X over that on the autosomes; male under 0.2, female over 0.4
    - 'expression': log2 of six Y genes' sum over XIST, on counts or linear values; female under -3, male over 3

    Arguments:
        probes: the array's manifest, which gives each probe's chromosome
        intensities: the array's signals, or NULL to exclude them
        methylation: the β values, or NULL
        genotypes: the dosages, or NULL
        expression: the expression values, or NULL

    Example:
        SELECT evidence, predicted_sex, count(*) FROM qc_predicted_sex() GROUP BY ALL ORDER BY ALL;
    """
    parts = []
    if intensities:
        parts.append(_predict_sex(intensities, "intensities", _score_y_signal(intensities, probes)))
    if methylation:
        parts.append(
            _predict_sex(
                methylation, "methylation", score_x_inactivation(*_select_probes(methylation, probes, "X", r"\d+"))
            )
        )
    if genotypes:
        parts.append(_predict_sex(genotypes, "genotypes", _score_x_heterozygosity(genotypes)))
    if expression:
        parts.append(_predict_sex(expression, "expression", score_y_expression(expression)))
    names = ("sample_id", "evidence", "score", "predicted_sex", "note")
    return {name: pa.concat_tables(parts)[name] if parts else [] for name in names}


_MISSING_SCORE_NOTES = {
    "intensities": "too few values on X and Y; is the manifest ingested as probes?",
    "methylation": "too few values on X and the autosomes; is the manifest ingested as probes?",
    "genotypes": "too few genotypes on X and the autosomes",
    "expression": "needs counts or linear values, with XIST or Y genes expressed",
}


def _predict_sex(source: Matrix, evidence: str, score: Floats) -> pa.Table:
    call = call_sexes(score, evidence)
    columns = {
        "sample_id": pa.array(source.samples, pa.string()),
        "evidence": pa.repeat(evidence, len(score)),
        "score": score,
        "predicted_sex": decode_notes(call, PREDICTED_SEXES),
        "note": decode_notes(
            (call == 0) * (1 + np.isnan(score)), [None, "between the sexes", _MISSING_SCORE_NOTES[evidence]]
        ),
    }
    return pa.table(columns)


def _select_probes(source: Matrix, probes: pa.Table, *patterns: str) -> list[Matrix]:
    """For each pattern, select the probes on matching chromosomes: at most MAX_PROBES, first by name."""
    ids = source.features["probe_id"]
    annotated, row = match_features(ids, get_column(probes, "probe_id", "probes"))
    chrom = get_column(probes, "chrom", "probes")
    selections = []
    for pattern in patterns:
        probe_indices = annotated[match_chromosomes(chrom, pattern)[row]]
        selections.append(
            source.take_features(probe_indices[np.asarray(pc.bottom_k_unstable(ids.take(probe_indices), MAX_PROBES))])
        )
    return selections


def _score_y_signal(source: Matrix, probes: pa.Table) -> Floats:
    def compute_median(selection: Matrix, min_probes: int) -> Floats:
        signal = selection.apply(lambda row_slice, m, u: m + u, "methylated", "unmethylated")
        positive_signals = (sample_signal[sample_signal > 0] for sample_signal in signal.T)
        return np.array(
            [
                np.median(sample_signal) if len(sample_signal) >= min_probes else np.nan
                for sample_signal in positive_signals
            ]
        )

    x, y = _select_probes(source, probes, "X", "Y")
    return np.log2(compute_median(y, MIN_Y_PROBES) / compute_median(x, MIN_X_PROBES))


def _score_x_heterozygosity(source: Matrix) -> Floats:
    chrom, pos = source.features["chrom"], np.asarray(source.features["pos"])
    masks = (
        match_chromosomes(chrom, "X") & (pos > _X_NON_PAR_RANGE[0]) & (pos < _X_NON_PAR_RANGE[1]),
        match_chromosomes(chrom, r"\d+"),
    )
    (x, n), (autosomes, _) = (
        compute_fraction_in_range(source.take_features(mask), "dosage", 0.5, 1.5) for mask in masks
    )
    # With few or rare variants, a female may also have no heterozygous site on X.
    return x / np.where(autosomes * n >= 15, autosomes, np.nan)
