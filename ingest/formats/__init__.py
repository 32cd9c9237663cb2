"""Parsers of specific file formats."""
