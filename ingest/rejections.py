"""The limit on an input's rejected rows, and the table `rejected_rows` that lists them."""

import re
from collections.abc import Sequence

import pyarrow as pa
import pyarrow.parquet as pq

from epiduck.common.messages import EpiduckError, format_list, notify
from epiduck.store.format.manifest import Entry, make_entry_key
from epiduck.store.format.schemas import COLUMN_TYPES, REJECTED_ROWS, REJECTED_ROWS_COLUMNS, ROW_KINDS
from epiduck.store.format.transactions import Transaction
from epiduck.store.write.accounting import MAX_REJECTED_ROWS
from epiduck.store.write.row_writer import write_entry_rows
from epiduck.store.write.sources import LongSource, Source

# An input may have this many rejected rows, or this fraction of its rows, whichever is greater.
TOLERATED_COUNT, TOLERATED_FRACTION = 10, 0.01
_SCHEMA = pa.schema({name: COLUMN_TYPES[sql_type] for name, sql_type in REJECTED_ROWS_COLUMNS.items()})


def check_rejected_count(source: Source) -> None:
    """Raise if `source` has too many rejected rows for them to be isolated errors."""
    count, accepted_count = source.ledger.rejected_count, source.ledger.accepted_count
    tolerated = max(TOLERATED_COUNT, TOLERATED_FRACTION * (count + accepted_count))
    if count > min(tolerated, accepted_count, MAX_REJECTED_ROWS):
        first = source.ledger.rejected[0]
        raise EpiduckError(
            f"{source.name}, {first.locate()}: {first.cause}. {count:,} of {count + accepted_count:,} rows cannot be "
            "placed, which is too many to skip. Check the columns, or correct those rows."
        )


def _get_only_sample(source: Source) -> str | None:
    samples = source.ledger.accepted_samples.union(source.samples)
    return samples.pop() if len(samples) == 1 else None


def record_rejected_rows(change: Transaction, sources: Sequence[tuple[str, Source]]) -> None:
    """Replace the rejected rows of each (table name, source)."""
    entry = change.get_entry(make_entry_key(REJECTED_ROWS)) or Entry(REJECTED_ROWS, "table")
    rows = [
        {
            "table_name": table_name,
            "sample_id": row.sample_id or _get_only_sample(source),
            "input": source.name,
            "line": int(number[0]) if (number := re.search(r"\d+", row.locate())) else None,
            "cause": row.cause,
            "content": row.content,
        }
        for table_name, source in sources
        for row in source.ledger.rejected
    ]
    if rows:
        first = rows[0]
        notify(
            f"{format_list(dict.fromkeys(row['input'] for row in rows), 2)}: {len(rows):,} rows cannot be placed and "
            f"were skipped, such as line {first['line']}: {first['cause']}. `FROM {REJECTED_ROWS}` lists them."
        )
    # A user's own table may have had this name before it was reserved.
    if entry.kind != "table" or any(part.columns != _SCHEMA.names for part in entry.parts):
        return
    reread = {(table_name, source.name) for table_name, source in sources}
    stored = [row for part in entry.parts for row in pq.read_table(change.locate_file(part.file)).to_pylist()]
    retained = [row for row in stored if (row["table_name"], row["input"]) not in reread]
    if not rows and len(retained) == len(stored):
        return
    if not rows and not retained:
        return change.drop_entry(entry.key)
    batch = pa.Table.from_pylist(retained + rows, _SCHEMA).sort_by([(name, "ascending") for name in ("input", "line")])
    write_entry_rows(change, entry, ROW_KINDS["table"], [LongSource(name=REJECTED_ROWS, batches=[batch])], True)
