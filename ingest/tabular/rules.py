"""Rules that exclude rows from an input, and record each excluded row in a ledger."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from epiduck.common.arrays import Bools, Ints
from epiduck.store.format.parts import Values
from epiduck.store.write.accounting import MAX_REJECTED_ROWS, RejectedRow, RowLedger
from epiduck.store.write.sources import LongSource, Source, WideSource

# The columns that a rejected row retains. They identify the row, and hold no measurement.
FEATURE_COLUMNS = ("probe_id", "gene", "chrom", "pos", "start_pos", "end_pos", "ref", "alt")


@dataclass(frozen=True)
class RowRule:
    """`match` returns the Arrow or NumPy mask of a batch's rows to exclude. NULL means false, and None means no row."""

    reason: str
    match: Callable[[pa.Table], Any]
    # Whether the rows are malformed, and so are listed in `rejected_rows`. Otherwise they are only counted.
    rejects: bool = False


def apply_rules(
    batch: pa.Table, rules: Iterable[RowRule], ledger: RowLedger, describe_row: Callable[[int], str]
) -> Bools | None:
    """Record each row under the first rule that matches it. Return the mask of the others, or None if none matches."""
    retained: Bools | None = None
    for rule in rules:
        if (mask := rule.match(batch)) is None:
            continue
        matched = np.asarray(mask if isinstance(mask, np.ndarray) else mask.fill_null(False), bool)
        if not len(rows := np.flatnonzero(matched if retained is None else matched & retained)):
            continue
        retained = ~matched if retained is None else retained & ~matched
        if not rule.rejects:
            ledger.skip_rows(rule.reason, len(rows))
            continue
        listed = rows[: MAX_REJECTED_ROWS - len(ledger.rejected)]
        ledger.rejected_count += len(rows) - len(listed)
        names = [name for name in ("sample_id", *FEATURE_COLUMNS) if name in batch.column_names]
        for row, cells in zip(listed, batch.select(names).take(listed).to_pylist() or [{}] * len(listed), strict=True):
            sample_id = cells.pop("sample_id", None)
            content = json.dumps(cells, ensure_ascii=False, default=str)
            locate = partial(describe_row, int(row))
            ledger.reject_row(RejectedRow(locate, rule.reason, sample_id and str(sample_id), content))
    return retained


def filter_source[S: Source](source: S, rules: Sequence[RowRule]) -> S:
    """Return `source` without the rows that `rules` match. For a `WideSource`, the rules receive the keys."""
    excluded: list[Ints] = []
    row_offset = 0

    def select_rows(batch: pa.Table) -> Bools | None:
        nonlocal row_offset
        start, row_offset = row_offset, row_offset + len(batch)
        retained = apply_rules(batch, rules, source.ledger, lambda row: source.describe_row(start + row))
        if retained is not None:
            excluded.append(start + np.flatnonzero(~retained))
        return retained

    def describe_row(row: int) -> str:
        indices = np.concatenate([np.empty(0, np.int64), *excluded])
        return source.describe_row(row + int(np.searchsorted(indices - np.arange(len(indices)), row, "right")))

    def iter_blocks(original: WideSource) -> Iterator[tuple[pa.Table, Values]]:
        for keys, values in original.blocks:
            filtered.samples[:] = source.samples
            if (retained := select_rows(keys)) is None:
                yield keys, values
            elif retained.any():
                yield keys.filter(retained), {name: block[retained] for name, block in values.items()}
        copy_late_fields()

    def iter_batches(original: LongSource) -> Iterator[pa.Table]:
        for batch in original.batches:
            yield batch if (retained := select_rows(batch)) is None else batch.filter(retained)
        copy_late_fields()

    def copy_late_fields() -> None:
        """Copy the fields that a reader may assign while it streams."""
        filtered.samples[:], filtered.sha256 = source.samples, source.sha256
        filtered.attributes.update(source.attributes)

    if isinstance(source, WideSource):
        filtered: S = replace(source, blocks=iter_blocks(source), describe_row=describe_row)
    else:
        assert isinstance(source, LongSource)
        filtered = replace(source, batches=iter_batches(source), describe_row=describe_row)
    return filtered
