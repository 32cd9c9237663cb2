"""Errors and notices for users."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

log = logging.getLogger("epiduck")


class EpiduckError(Exception):
    """An error that the user can correct. The message names the file, row or argument, and what to try."""


def notify(message: str) -> None:
    """Log a notice that accompanies a result, such as a list of excluded samples."""
    log.warning(message)


def format_list(items: Iterable[object], max_count: int = 8) -> str:
    """Join the first `max_count` items for a message, with a count of the rest."""
    names = [str(item) for item in items]
    more = f" and {len(names) - max_count:,} more" if len(names) > max_count else ""
    return ", ".join(names[:max_count]) + more if names else "none"


@contextmanager
def collect_notices() -> Iterator[list[str]]:
    """Collect the block's notices instead of displaying them."""
    notices: list[str] = []

    def collect_record(record: logging.LogRecord) -> bool:
        notices.append(record.getMessage())
        return False

    # The innermost block comes first, since a filter that rejects a record hides it from later filters.
    log.filters.insert(0, collect_record)
    try:
        yield notices
    finally:
        log.removeFilter(collect_record)
