"""The input that readers pass to the store, and the summary that a write returns."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

import pyarrow as pa

from epiduck.store.format.parts import Values
from epiduck.store.write.accounting import ALREADY_STORED, WITHDRAWN, RowLedger


@dataclass(kw_only=True)
class Source:
    """The rows of one input for one table.

    The fields are read after the rows, so a reader may set them while it streams. The reader has validated the keys:
    none is NULL, and positions are below 2^32.
    """

    name: str
    sha256: str | None = None
    # An assay's `build`, `scale`, `sites` or `normalisation`. In other tables `build` is a column.
    attributes: dict[str, str | None] = field(default_factory=dict)
    # Maps a zero-based row number to its location in the input, for error messages.
    describe_row: Callable[[int], str] = lambda row: f"row {row + 1}"
    # In a `WideSource`, the samples in column order. Otherwise the samples that the input covers but has no row for.
    samples: list[str] = field(default_factory=list)
    # The rows of the input that the source does not yield.
    ledger: RowLedger = field(default_factory=RowLedger)


@dataclass(kw_only=True)
class WideSource(Source):
    """An assay in blocks: feature keys, and for each value an array of shape (features, samples), NaN if missing."""

    blocks: Iterable[tuple[pa.Table, Values]]
    # Whether the reader has verified that the features are unique.
    distinct: bool = False


@dataclass(kw_only=True)
class LongSource(Source):
    """A table in row batches that share one schema, with only the columns that the input has."""

    batches: Iterable[pa.Table]


@dataclass
class WriteSummary:
    """The summary of a write to one table. For an assay, each cell counts as a row.

    `rows_read` equals the sum of the other row counts.
    """

    table: str
    rows_read: int = 0
    rows_missing: int = 0
    rows_stored: int = 0
    rows_rejected: int = 0
    # The number of β values that were clipped to 0 or 1. They are also in one of the other counts.
    values_clipped: int = 0
    # Counts by reason, such as "already stored".
    rows_skipped: Counter[str] = field(default_factory=Counter)
    # Sample ids, or the kind's other units, such as tracks.
    added: Sequence[str] = ()
    replaced: Sequence[str] = ()
    unchanged: Sequence[str] = ()
    withdrawn: Sequence[str] = ()

    def add_ledger(self, ledger: RowLedger, cells_per_row: int) -> None:
        """Count the rows that a reader did not pass to the writer."""
        self.rows_skipped.update({reason: count * cells_per_row for reason, count in ledger.skipped.items()})
        self.values_clipped += ledger.clipped_count
        self.rows_rejected += ledger.rejected_count * cells_per_row
        self.rows_read += (ledger.skipped.total() + ledger.rejected_count) * cells_per_row

    def __str__(self) -> str:
        text = f"{self.table}: {self.rows_read:,} rows read, {self.rows_stored:,} stored"
        if self.rows_missing:
            text += f", {self.rows_missing:,} with no value"
        if self.rows_rejected:
            text += f", {self.rows_rejected:,} rejected"
        for reason, count in (+self.rows_skipped).items():
            text += (
                f", {count:,} {reason}" if reason in (ALREADY_STORED, WITHDRAWN) else f", {count:,} skipped: {reason}"
            )
        if self.values_clipped:
            text += f"; {self.values_clipped:,} β values just outside 0 to 1 were clipped"
        counts = {name: len(getattr(self, name)) for name in ("added", "replaced", "unchanged", "withdrawn")}
        details = ", ".join(f"{count:,} {name}" for name, count in counts.items() if count)
        return f"{text} ({details})" if details else text
