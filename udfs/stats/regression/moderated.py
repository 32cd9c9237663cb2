"""limma's moderation of the features' variances (Smyth 2004)."""

import numpy as np
from scipy.special import digamma, polygamma

from epiduck.common.arrays import Floats


def moderate_variances(squares: Floats, df: Floats, trend: Floats | None = None) -> tuple[Floats, Floats]:
    """Posterior variances and their degrees of freedom. The prior may follow `trend`, each feature's mean."""
    usable = np.flatnonzero((df > 0) & np.isfinite(squares))
    if len(usable) < 2:
        return squares / np.where(df > 0, df, np.nan), df
    variance = squares[usable] / df[usable]
    variance = np.maximum(variance, 1e-5 * (np.median(variance) or 1))
    half_dfs, df_index = np.unique(df[usable] / 2, return_inverse=True)
    logs = np.log(variance) + (np.log(half_dfs) - digamma(half_dfs))[df_index]
    # Sums run in sorted order, so that the order of the features cannot affect rounding.
    order = np.argsort(logs)
    logs, usable = logs[order], usable[order]
    basis = np.ones((len(df), 1)) if trend is None else _build_spline_basis(trend, trend[usable])
    weights, _, rank, _ = np.linalg.lstsq(basis[usable], logs)
    expected = basis @ weights
    log_variance_mse = np.sum((logs - expected[usable]) ** 2) / max(len(logs) - rank, 1)
    excess = log_variance_mse - polygamma(1, half_dfs) @ np.bincount(df_index) / len(logs)
    pooled_df = df[usable].sum()
    if excess <= 0:
        shared = np.full(len(df), variance[order].mean()) if trend is None else np.exp(expected)
        return shared, np.full(len(df), pooled_df)
    half_prior_df = _invert_trigamma(excess)
    prior_squares = 2 * np.exp(expected + digamma(half_prior_df))
    return (squares + prior_squares) / (df + 2 * half_prior_df), np.minimum(df + 2 * half_prior_df, pooled_df)


def _build_spline_basis(x: Floats, fitted: Floats) -> Floats:
    """A basis with up to four knots at quantiles of the `fitted` values, as limma's trend has."""
    size = min(1 + sum(len(fitted) >= min_count for min_count in (3, 6, 30)), len(np.unique(fitted)))
    knots = np.unique(np.quantile(fitted, np.linspace(0, 1, size)))
    cubes = np.maximum(x[:, None] - knots, 0) ** 3
    spline_terms = (cubes[:, :-1] - cubes[:, -1:]) / (knots[-1] - knots[:-1])
    return np.column_stack([np.ones(len(x)), x, spline_terms[:, :-1] - spline_terms[:, -1:]])[:, : len(knots)]


def _invert_trigamma(value: float) -> float:
    # Newton's method on the reciprocal, which is nearly linear.
    x = 0.5 + 1 / value
    for _ in range(100):
        trigamma = polygamma(1, x)
        step = float(trigamma * (1 - trigamma / value) / polygamma(2, x))
        x += step
        if abs(step) < 1e-12 * x:
            break
    return x
