"""Survival curves, the log-rank test and Cox model inference."""
