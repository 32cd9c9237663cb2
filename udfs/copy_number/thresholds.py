"""A sample's neutral level, and the thresholds that separate its copy-number states."""

import numpy as np

from epiduck.common.arrays import Floats, Ints

# The log2 ratios from the neutral level that separate the states, for a sample whose noise is unknown.
FIXED_THRESHOLDS = (-1.3, -0.2, 0.2, 1.0)
# The paper's thresholds, in SDs of the central bins.
PAPER_SIGMAS = (-7.0, -2.5, 2.0, 6.0)
# Segment means within this distance of each other are one level.
_LEVEL_RADIUS = 0.05
# A level on less of the genome may be an alteration in a partial profile, so it is no baseline.
MIN_BASELINE_BP, _MIN_BASELINE_MARKERS = 100_000_000, 500
# A gain starts at this many marker SDs: the paper's 2 SDs of the central 90%, for Gaussian noise.
_MARKER_SDS = 1.6
# One copy in 20% of cells is ±0.14, which many markers resolve however noisy each is.
_NOISE_THRESHOLD_RANGE = (0.05, 0.1)
_MIN_STANDARD_ERRORS, _WAVE_SDS = 4, 3
_SD_PER_MAD = 1.4826


def classify_means(means: Floats, thresholds: Floats) -> Floats:
    """From -2 to 2, given four ascending thresholds for all means or for each. Comparisons are strict."""
    below, above = means[:, None] < thresholds[..., :2], means[:, None] > thresholds[..., 2:]
    return np.where(np.isnan(means), np.nan, above.sum(axis=1) - below.sum(axis=1))


def classify_copies(total_cn: Floats, neutral_cn: Floats) -> Floats:
    """From -2 to 2, by the nearest whole copy number. An amplification has over twice `neutral_cn`."""
    limits = np.column_stack([np.full(len(neutral_cn), 0.5), neutral_cn - 0.5, neutral_cn + 0.5, 2 * neutral_cn + 0.5])
    return classify_means(total_cn, limits)


def compute_weighted_median(values: Floats, weights: Floats) -> float:
    order = np.argsort(values, kind="stable")
    cumulative = np.cumsum(weights[order])
    return float(values[order[np.searchsorted(cumulative, cumulative[-1] / 2)]])


def find_baseline(values: Floats, length_bp: Floats, n_markers: Floats, chrom: Ints, default: float) -> float:
    """The commonest level of one sample's autosomal segments, by length. Ties go to the level nearest `default`.

    It is `default` unless that level spans two chromosomes, and 100 Mb or 500 markers.
    """
    if len(values) < 2:
        return default
    order = np.argsort(values, kind="stable")
    ordered, cumulative = values[order], np.append(0, np.cumsum(length_bp[order]))
    first, stop = np.searchsorted(ordered, [ordered - _LEVEL_RADIUS, ordered + _LEVEL_RADIUS])
    best = np.lexsort((np.abs(ordered - default), cumulative[first] - cumulative[stop]))[0]
    members = order[first[best] : stop[best]]
    is_extensive = length_bp[members].sum() >= MIN_BASELINE_BP or np.nansum(n_markers[members]) >= _MIN_BASELINE_MARKERS
    if not is_extensive or chrom[members].min() == chrom[members].max():
        return default
    return compute_weighted_median(values[members], length_bp[members])


def estimate_wave_sd(centred_means: Floats, length_bp: Floats) -> float:
    """The robust SD of one sample's near-neutral segment means: noise that averaging markers does not remove."""
    is_near = np.abs(centred_means) <= FIXED_THRESHOLDS[2]
    if not is_near.any():
        return 0.0
    return _SD_PER_MAD * compute_weighted_median(np.abs(centred_means[is_near]), length_bp[is_near])


def compute_noise_thresholds(noise_sd: Floats, wave_sd: Floats, n_markers: Floats) -> Floats:
    """Segments × 4 thresholds around 0, which are the fixed ones where `noise_sd` is NaN.

    Deletion and amplification describe how many copies there are, so they do not shrink with the noise.
    """
    deletion, _, gain, amplification = FIXED_THRESHOLDS
    limit = np.maximum(np.clip(_MARKER_SDS * noise_sd, *_NOISE_THRESHOLD_RANGE), np.minimum(_WAVE_SDS * wave_sd, gain))
    limit = np.fmax(limit, _MIN_STANDARD_ERRORS * noise_sd / np.sqrt(np.maximum(n_markers, 1)))
    limit = np.where(np.isnan(noise_sd), gain, limit)
    return np.column_stack([np.minimum(-limit, deletion), -limit, limit, np.maximum(limit, amplification)])
