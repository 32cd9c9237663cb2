"""Scores that predict a sample's sex from its methylation or expression."""

import numpy as np

from epiduck.common.arrays import Floats, Ints
from epiduck.genomics.matching import load_features
from epiduck.genomics.matrix import Matrix

MIN_X_PROBES = 30
# By assay, the score beyond which a sample is female, and that beyond which it is male.
SEX_THRESHOLDS = {
    "intensities": (-2.25, -1.5),
    "methylation": (0.16, 0.08),
    "genotypes": (0.4, 0.2),
    "expression": (-3, 3),
}
PREDICTED_SEXES = (None, "female", "male")
# XIST, then Y genes that most tissues express.
_SEX_GENES = {
    "XIST": "ENSG00000229807",
    "RPS4Y1": "ENSG00000129824",
    "DDX3Y": "ENSG00000067048",
    "KDM5D": "ENSG00000012817",
    "EIF1AY": "ENSG00000198692",
    "UTY": "ENSG00000183878",
    "USP9Y": "ENSG00000114374",
}


def call_sexes(score: Floats, assay: str) -> Ints:
    """Each score's index into `PREDICTED_SEXES`."""
    female, male = SEX_THRESHOLDS[assay]
    scaled_score = (score - female) / (male - female)
    return np.asarray((scaled_score < 0) + 2 * (scaled_score > 1))


def compute_fraction_in_range(source: Matrix, value: str, low: float, high: float) -> tuple[Floats, Ints]:
    """Return the fraction of each sample's values between `low` and `high`, and its non-missing count."""

    def count_in_range(row_slice: slice, block: Floats) -> list[Ints]:
        return [((block > low) & (block < high)).sum(axis=0), (block == block).sum(axis=0)]

    n_in_range, n_present = np.sum(list(source.map(count_in_range, value)), axis=0)
    return n_in_range / np.where(n_present >= MIN_X_PROBES, n_present, np.nan), n_present


def score_x_inactivation(x: Matrix, autosomes: Matrix) -> Floats:
    """How much more often β is intermediate on X than on the autosomes, as it is with one inactive X."""
    x_fraction, autosome_fraction = (compute_fraction_in_range(part, "beta", 0.25, 0.75)[0] for part in (x, autosomes))
    return x_fraction - autosome_fraction


def score_y_expression(source: Matrix) -> Floats:
    if source.attributes.get("scale") not in ("counts", "linear"):
        return np.full(len(source.samples), np.nan)
    values = np.fmax(*(load_features(source, list(names), "value") for names in (_SEX_GENES, _SEX_GENES.values())))
    xist, y = values[0], np.where(np.isnan(values[1:]).all(axis=0), np.nan, np.nansum(values[1:], axis=0))
    return np.where(xist + y >= 10, np.log2((y + 1) / (xist + 1)), np.nan)
