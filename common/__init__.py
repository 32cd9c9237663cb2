"""Errors, settings, threads, SQL quoting and Arrow arrays."""
