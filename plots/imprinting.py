"""Histograms of allele fractions with the fitted mixture."""

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from scipy.special import bdtr

from epiduck.plots import style

BINS = 25


def draw_allele_fractions(data: style.FigureData) -> Figure:
    frame = data.select_finite_rows("ref_count", "alt_count")
    snps = frame[frame.ref_count + frame.alt_count > 0].groupby(["chrom", "pos"])
    figure, panels = style.create_panels(len(snps), 3, 1.7, sharex=True)
    edges = np.linspace(0, 1, BINS + 1)
    for axes, ((chrom, pos), snp) in zip(panels, snps, strict=True):
        depth = (snp.ref_count + snp.alt_count).to_numpy(int)
        observed = np.bincount(np.minimum(snp.alt_count.to_numpy(int) * BINS // depth, BINS - 1), minlength=BINS)
        axes.stairs(observed, edges, fill=True, color=style.GREY, gid="Observed")
        fit = snp.iloc[0]
        if pd.notna(fit.i_hat):
            axes.stairs(
                _compute_expected_counts(depth, fit),
                edges,
                color=style.RED,
                linewidth=1,
                baseline=None,
                gid="Fitted mixture",
            )
        axes.set_title(f"{chrom}:{pos:,.0f}" + f"   î = {fit.i_hat:.2f}" * bool(pd.notna(fit.i_hat)))
    style.add_legend(panels[0], loc="upper center")
    figure.supxlabel("Fraction of reads with the alternative allele", fontsize="medium")
    figure.supylabel("Samples", fontsize="medium")
    return figure


def _compute_expected_counts(depth: np.ndarray, fit: pd.Series) -> np.ndarray:
    """Return each bin's expected sample count given `depth`: equation 7 of Goovaerts et al. 2018."""
    p, error, inbreeding = fit.ref_freq, fit.pooled_error_rate, np.nan_to_num(fit.get("pooled_inbreeding", 0))
    silenced = (1 - fit.i_hat) / (2 - fit.i_hat)
    minor_rate = silenced * (1 - error) + (1 - silenced) * error
    half = p * (1 - p) * (1 - inbreeding)
    weights = [0, 0, 0.5, 0.5] if str(fit.get("sites")) == "heterozygous" else [p - half, 1 - p - half, half, half]
    # The most alternative reads that fall in or below each bin.
    max_alt_counts = -(-depth[:, None] * np.arange(1, BINS + 1) // BINS) - 1
    max_alt_counts[:, -1] = depth
    cumulative = sum(
        w * bdtr(max_alt_counts, depth[:, None], rate)
        for w, rate in zip(weights, (error, 1 - error, minor_rate, 1 - minor_rate), strict=True)
    )
    return np.asarray(np.diff(np.sum(cumulative, axis=0), prepend=0))
