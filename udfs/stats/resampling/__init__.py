"""Cross-validation folds and permutation tests that keep subjects together."""
