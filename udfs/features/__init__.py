"""Per-feature analyses of a matrix of any assay."""
