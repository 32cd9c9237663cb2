"""Classifiers, their cross-validation and their evaluation."""
