"""The DuckDB session, its views, and stored results."""
