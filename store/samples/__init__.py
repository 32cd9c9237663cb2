"""Sample identity, the `samples` view, and redaction of withdrawn samples."""
