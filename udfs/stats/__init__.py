"""Hypothesis tests, regression, survival analysis, resampling and multiple-testing adjustment."""
