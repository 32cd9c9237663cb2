"""Overlap, nearest, coverage and merge operations on genomic intervals."""
