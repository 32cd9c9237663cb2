"""Normalisation and analyses of DNA methylation."""
