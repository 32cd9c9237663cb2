"""Readers that convert input files to store tables."""
