"""Classifying exceptions, and formatting them as short messages without DuckDB's wrapping."""

import re

import duckdb

from epiduck.common.messages import EpiduckError

# Exceptions that user input can cause. Any other exception is reported as a bug.
USER_ERRORS = (EpiduckError, duckdb.Error, OSError)
_UDF_EXCEPTION = re.compile(r"Python exception occurred while executing the UDF: (\w+):? ?(.*?)(?:\n\nAt:.*)?$", re.S)


def is_interrupt(error: BaseException) -> bool:
    """Return whether `error` results from Ctrl-C, whose exception type depends on the code that it interrupts."""
    udf_match = _UDF_EXCEPTION.search(str(error))
    name = udf_match[1] if udf_match else type(error).__name__
    return name in ("KeyboardInterrupt", "Cancelled", "InterruptException") or str(error) == "Query interrupted"


def is_resource_exhausted(error: BaseException) -> bool:
    """Return whether `error` reports exhausted disk space or memory, as opposed to invalid input."""
    disk_full = re.search("No space left|Disk quota|File too large", str(error))
    return bool(disk_full) or isinstance(error, MemoryError | duckdb.OutOfMemoryException)


def format_error(error: BaseException) -> str:
    if udf_match := _UDF_EXCEPTION.search(str(error)):
        return udf_match[2] if udf_match[1] == "EpiduckError" else _format_internal_error(udf_match[1], udf_match[2])
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror}."
    if isinstance(error, UnicodeDecodeError):
        line_number = error.object[: error.start].count(b"\n") + 1
        return f"Line {line_number} of the input is not UTF-8 text. Save it as UTF-8."
    if recursive_macro := re.search(r'recursively expand table macro "(\w+)"', str(error)):
        return (
            f"{recursive_macro[1]}() was given a view that itself calls it. "
            "Pass a CTE instead: WITH selected AS (FROM my_view) …"
        )
    if missing_table := re.search(r"Table with name (centroids) does not exist", str(error)):
        return (
            f"The table {missing_table[1]} is required, and epiduck cannot bundle it. `epiduck reference` lists public "
            f"ones to download, or ingest your own: epiduck ingest STORE table FILE --table {missing_table[1]}"
        )
    if isinstance(error, USER_ERRORS):
        message = re.sub(r"^[\w ]+ Error: ", "", str(error)).strip()
        return f"{message}\n{get_function_hint(message)}".strip()
    return _format_internal_error(type(error).__name__, str(error))


def get_function_hint(message: str) -> str:
    """Return how to load the function that DuckDB's `message` reports as missing, unless it already says so."""
    missing = re.search(r'Function with name "?(\w+)"? does not exist', message)
    if not missing or "--functions" in message:
        return ""
    return (
        f"If {missing[1]} is your own Python function, load its file with --functions FILE, .load FILE, "
        "a job's `functions`, or connect(functions=[…])."
    )


def _format_internal_error(type_name: str, message: str) -> str:
    if type_name == "MemoryError":
        return "Out of memory. Choose fewer features or samples, or lower EPIDUCK_THREADS."
    return (
        f"{type_name}: {message}\nThis is probably a bug in epiduck. Please report it with the command that caused it."
    )
