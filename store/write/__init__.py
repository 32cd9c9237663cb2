"""Staging inputs and writing them to tables."""
