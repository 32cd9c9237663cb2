"""Parsing of text, Parquet, workbook and in-memory tables."""
