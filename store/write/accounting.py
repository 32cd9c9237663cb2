"""The record of an input's rows that a reader does not pass to the store."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

# An input with more rejected rows is an error, which bounds the memory of a ledger.
MAX_REJECTED_ROWS = 10_000
# The reasons for which a writer skips rows.
ALREADY_STORED, WITHDRAWN, DUPLICATE = "already stored", "withdrawn", "duplicate"


@dataclass(frozen=True)
class RejectedRow:
    """A row that cannot be placed. `content` must hold no value of a sample other than `sample_id`."""

    # Returns the location, such as "line 7". It is deferred because it may read the input again.
    locate: Callable[[], str]
    cause: str
    sample_id: str | None = None
    content: str | None = None


@dataclass
class RowLedger:
    """Rows that are skipped by a rule, counted by reason, and rows that are rejected as malformed."""

    skipped: Counter[str] = field(default_factory=Counter)
    rejected: list[RejectedRow] = field(default_factory=list)
    # It exceeds len(rejected) only where the count is so high that the ingest fails.
    rejected_count: int = 0
    # The number of values that were slightly out of range, and were stored as the nearest bound.
    clipped_count: int = 0
    # The number of rows that passed the checks, and their distinct sample ids.
    accepted_count: int = 0
    accepted_samples: set[str] = field(default_factory=set)

    def skip_rows(self, reason: str, count: int = 1) -> None:
        if count:
            self.skipped[reason] += int(count)

    def reject_row(self, row: RejectedRow) -> None:
        self.rejected_count += 1
        if len(self.rejected) < MAX_REJECTED_ROWS:
            self.rejected.append(row)

    def merge(self, other: RowLedger) -> None:
        self.skipped += other.skipped
        self.rejected += other.rejected[: MAX_REJECTED_ROWS - len(self.rejected)]
        self.rejected_count += other.rejected_count
