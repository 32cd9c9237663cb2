"""P-values and critical values of the standard distributions. Arguments broadcast, and NaN gives NaN."""

from statistics import NormalDist

import numpy as np
from numpy.typing import ArrayLike
lazy from scipy.special import chdtrc, erfc, fdtrc, ndtr, stdtr, stdtrit

from epiduck.common.arrays import Floats


def compute_normal_p(z: ArrayLike) -> Floats:
    """Return the two-sided P(|Z| > |z|)."""
    return np.asarray(2 * ndtr(-np.abs(z)))


def compute_t_p(t: ArrayLike, df: ArrayLike) -> Floats:
    """Return the two-sided P(|T| > |t|)."""
    return np.asarray(2 * stdtr(df, -np.abs(t)))


def compute_chi2_p(x: ArrayLike, df: ArrayLike) -> Floats:
    """Return P(X > x). It is 1 where rounding has made `x` negative, and NaN unless `df` is positive."""
    x, df = np.broadcast_arrays(np.maximum(x, 0.0), df)
    # chdtrc is many times slower than erfc at 1 degree of freedom.
    p = np.where(df == 1, erfc(np.sqrt(x / 2)), np.nan)
    return np.asarray(chdtrc(df, x, out=p, where=(df > 0) & (df != 1)))


def compute_f_p(f: ArrayLike, df1: ArrayLike, df2: ArrayLike) -> Floats:
    """Return P(F > f)."""
    return np.asarray(fdtrc(df1, df2, f))


def compute_critical_z(confidence: float) -> float:
    """Return the half-width, in standard errors, of a two-sided normal interval."""
    return NormalDist().inv_cdf(0.5 + confidence / 2) if confidence < 1 else np.inf


def compute_critical_t(confidence: float, df: Floats) -> Floats:
    """Return the half-width, in standard errors, of a two-sided t interval for each `df`."""
    # The quantile is slow, and most features share their degrees of freedom.
    distinct_df, df_index = np.unique(df, return_inverse=True)
    return np.asarray(stdtrit(distinct_df, 0.5 + confidence / 2)[df_index])


def apply_alternative(two_sided: Floats, statistic: Floats, alternative: str) -> Floats:
    """Convert the `two_sided` p-value of a statistic that is symmetric about 0 to that for `alternative`."""
    if alternative == "two_sided":
        return two_sided
    return np.where((statistic > 0) == (alternative == "greater"), two_sided / 2, 1 - two_sided / 2)
