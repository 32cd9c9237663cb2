"""Exporting relations as Parquet and text files."""
