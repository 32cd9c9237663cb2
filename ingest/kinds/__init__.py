"""The reader functions of each ingest kind."""
