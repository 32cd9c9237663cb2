"""Writing samples to an assay table. Each sample is in one part, so a batch rewrites no other batch."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from epiduck.common.arrays import Bools, Ints
from epiduck.common.messages import EpiduckError, format_list
from epiduck.common.parallel import parallel_map, split_range
from epiduck.genomics.assays import ASSAYS, Assay
from epiduck.store.format import parts
from epiduck.store.format.manifest import Entry, Part
from epiduck.store.format.matrices import CellConflictError, StoredCells, open_stored_cells
from epiduck.store.format.parts import PartReader
from epiduck.store.format.tombstones import is_withdrawn_sample
from epiduck.store.format.transactions import Transaction
from epiduck.store.write.accounting import ALREADY_STORED, DUPLICATE, WITHDRAWN
from epiduck.store.write.assay_staging import AssayStager, StagedPart, get_part_layout
from epiduck.store.write.entries import reject_differences, reject_mixed_attributes, resolve_entry, update_origins
from epiduck.store.write.numbering import FeatureEncoder
from epiduck.store.write.sources import Source, WriteSummary

MERGE_CELLS = 2**21
# COMPACTION_FAN_IN parts of similar width are merged into one, until a part has COMPACTED_WIDTH samples.
COMPACTION_FAN_IN = 8
COMPACTED_WIDTH = 256


def write_assay(
    transaction: Transaction, name: str, assay: Assay, sources: Iterable[Source], overwrite: bool
) -> WriteSummary:
    entry = resolve_entry(transaction, name, assay.name)
    stored_features = (
        parts.read_table(transaction.locate_file(entry.features))
        if entry.features
        else parts.get_key_schema(assay).empty_table()
    )
    summary = WriteSummary(entry.name)
    staging = AssayStager(transaction, assay, FeatureEncoder(stored_features), summary)
    for source in sources:
        staging.add_source(source)
    groups: dict[tuple[Any, ...], list[StagedPart]] = defaultdict(list)
    for staged_part in staging.finish_parts():
        groups[get_part_layout(staged_part.part)].append(staged_part)
    incoming_samples = [
        sample for group in groups.values() for sample in _open_staged_cells(transaction, assay, group).samples
    ]
    _reject_split_samples(incoming_samples, staging)
    withdrawn = transaction.tombstones
    summary.withdrawn = [sample for sample in incoming_samples if is_withdrawn_sample(sample, withdrawn)]
    stored_samples = set(entry.samples)
    try:
        differing = [
            sample
            for group in groups.values()
            for sample in _find_differing_samples(transaction, entry, _open_staged_cells(transaction, assay, group))
        ]
        reject_differences(entry, differing, staging.origins, overwrite)
        summary.replaced = differing
        summary.unchanged = sorted(stored_samples.intersection(incoming_samples).difference(differing))
        summary.added = sorted(set(incoming_samples) - stored_samples - set(summary.withdrawn))
        selected_samples = {*summary.added, *summary.replaced}
        new_parts = [
            _finalize_part(transaction, assay, group, selected_samples, staging, summary) for group in groups.values()
        ]
    except CellConflictError as conflict:
        feature, sample = conflict.args
        inputs = format_list(origin.name for origin in staging.origins if sample in origin.samples)
        key = staging.describe_feature(feature)
        raise EpiduckError(
            f"{inputs}: duplicate rows give sample {sample} two values at {key}; remove one row."
        ) from None
    for reason, samples in ((ALREADY_STORED, summary.unchanged), (WITHDRAWN, summary.withdrawn)):
        summary.rows_skipped[reason] = sum(staging.cell_counts[sample] for sample in samples)
    summary.rows_skipped[DUPLICATE] += sum(staging.cell_counts[name] for name in selected_samples) - summary.rows_stored
    if selected_samples:
        features = staging.features.table
        all_parts = [*_exclude_samples(entry.parts, selected_samples), *(part for part in new_parts if part)]
        reject_mixed_attributes(entry, all_parts)
        if len(features) > len(stored_features):
            entry = replace(entry, features=parts.write_table(transaction.allocate_file(), features))
        entry = replace(entry, parts=_compact_parts(transaction, assay, all_parts, features))
        transaction.put_entry(update_origins(entry, staging.origins, selected_samples))
    return summary


def remove_samples(transaction: Transaction, entry: Entry, samples: Collection[str]) -> Entry:
    """Return `entry` without the values of `samples`, and without the features that only they had."""
    assay = ASSAYS[entry.kind]
    assert entry.features
    features = parts.read_table(transaction.locate_file(entry.features))
    staged_parts = []
    for part in _exclude_samples(entry.parts, samples):
        reader = PartReader.open(part, transaction.locate_file)
        has_all_samples = None not in part.samples
        staged_parts.append(
            StagedPart(part, reader.index)
            if has_all_samples
            else _merge_parts(transaction, StoredCells(assay, [reader]), features)
        )
    used_features = np.unique(
        np.concatenate([np.empty(0, np.int64), *(staged_part.index for staged_part in staged_parts)])
    )
    renumbered = [
        _write_feature_index(
            transaction, StagedPart(staged_part.part, np.searchsorted(used_features, staged_part.index))
        )
        for staged_part in staged_parts
    ]
    return replace(
        entry, parts=renumbered, features=parts.write_table(transaction.allocate_file(), features.take(used_features))
    )


def _open_staged_cells(transaction: Transaction, assay: Assay, staged_parts: Sequence[StagedPart]) -> StoredCells:
    return StoredCells(
        assay,
        [
            PartReader(staged_part.part, transaction.locate_file(staged_part.part.file), staged_part.index)
            for staged_part in staged_parts
        ],
    )


def _exclude_samples(stored_parts: Sequence[Part], samples: Collection[str]) -> list[Part]:
    masked = (
        replace(part, samples=[None if sample in samples else sample for sample in part.samples])
        for part in stored_parts
    )
    return [part for part in masked if any(sample is not None for sample in part.samples)]


def _reject_split_samples(incoming_samples: list[str], staging: AssayStager) -> None:
    if len(set(incoming_samples)) < len(incoming_samples):
        sample = next(sample for index, sample in enumerate(incoming_samples) if sample in incoming_samples[:index])
        inputs = format_list(origin.name for origin in staging.origins if sample in origin.samples)
        raise EpiduckError(
            f"{inputs} each contain sample {sample}, but differ in columns, scale or build; ingest only one."
        )


def _split_features(features: Ints, width: int) -> list[Ints]:
    return [features[feature_range] for feature_range in split_range(len(features), max(MERGE_CELLS // width, 1))]


def _find_differing_samples(transaction: Transaction, entry: Entry, new: StoredCells) -> list[str]:
    """Return the stored samples whose values or layout differ in the input."""
    old = open_stored_cells(entry, transaction.locate_file)
    common_samples = sorted(set(old.samples) & set(new.samples))
    if not common_samples:
        return []
    incoming_part = new.readers[0].part
    same_layout_samples = {
        sample
        for part in entry.parts
        if get_part_layout(part) == get_part_layout(incoming_part)
        for sample in part.samples
    }
    sides = [
        (cells, np.array([*map({sample: index for index, sample in enumerate(cells.samples)}.get, common_samples)]))
        for cells in (old, new)
    ]

    def compare_block(rows: Ints) -> Bools:
        before, after = (np.array(cells.read_blocks(incoming_part.columns, rows, columns)) for cells, columns in sides)
        return np.asarray(((before != after) & ~(np.isnan(before) & np.isnan(after))).any(axis=(0, 1)))

    feature_ranges = _split_features(np.union1d(old.list_features(), new.list_features()), len(common_samples))
    is_different = np.any(list(parallel_map(compare_block, feature_ranges, "Comparing with stored samples")), axis=0)
    return [
        sample
        for sample, differs in zip(common_samples, is_different, strict=True)
        if differs or sample not in same_layout_samples
    ]


def _finalize_part(
    transaction: Transaction,
    assay: Assay,
    staged_parts: list[StagedPart],
    selected_samples: set[str],
    staging: AssayStager,
    summary: WriteSummary,
) -> Part | None:
    """Return one part with the selected samples of `staged_parts`, or None if they have none of them."""
    samples = {sample for staged_part in staged_parts for sample in staged_part.part.samples if sample is not None}
    if not samples & selected_samples:
        return None
    staged_part = staged_parts[0]
    if len(staged_parts) > 1 or not staged_part.is_final or samples - selected_samples or assay.sparse:
        selected_parts = [
            StagedPart(part, candidate.index)
            for candidate in staged_parts
            for part in _exclude_samples([candidate.part], samples - selected_samples)
        ]
        staged_part = _merge_parts(
            transaction, _open_staged_cells(transaction, assay, selected_parts), staging.features.table
        )
    summary.rows_stored += staged_part.part.cells
    return _write_feature_index(transaction, staged_part)


def _merge_parts(transaction: Transaction, cells: StoredCells, features: pa.Table) -> StagedPart:
    """Merge parts that have the same layout into one staged part."""
    assay, template, width = cells.assay, cells.readers[0].part, len(cells.samples)

    def build_block(rows: Ints) -> tuple[Ints, int, pa.Table]:
        values = dict(zip(template.columns, cells.read_blocks(template.columns, rows, np.arange(width)), strict=True))
        present = ~np.isnan(values[template.columns[0]])
        if not assay.sparse:
            return rows, int(present.sum()), parts.build_dense_rows(assay, features.take(rows), values)
        lengths, cell_indices = present.sum(axis=1), np.flatnonzero(present)
        rows, cell_values = (
            rows[lengths > 0],
            {name: block_values.ravel()[cell_indices] for name, block_values in values.items()},
        )
        return (
            rows,
            len(cell_indices),
            parts.build_sparse_rows(
                assay, features.take(rows), lengths[lengths > 0], cell_indices % width, cell_values
            ),
        )

    written: list[tuple[Ints, int]] = []

    def iter_tables() -> Iterator[pa.Table]:
        feature_ranges = _split_features(cells.list_features(), width * len(template.columns))
        for rows, cell_count, table in parallel_map(build_block, feature_ranges or [np.empty(0, np.int64)], "Writing"):
            written.append((rows, cell_count))
            yield table

    path = transaction.allocate_file()
    parts.write_part(path, assay, iter_tables())
    index = np.concatenate([rows for rows, _ in written])
    part = Part(path.name, len(index), list(cells.samples), template.columns, template.attributes, assay.sparse)
    return StagedPart(replace(part, cells=sum(cell_count for _, cell_count in written)), index, is_final=True)


def _write_feature_index(transaction: Transaction, staged_part: StagedPart) -> Part:
    if not len(staged_part.index) or staged_part.index[-1] == len(staged_part.index) - 1:
        return replace(staged_part.part, index=None)
    return replace(
        staged_part.part, index=parts.write_table(transaction.allocate_file(), pa.table({"feature": staged_part.index}))
    )


def _compact_parts(transaction: Transaction, assay: Assay, stored_parts: list[Part], features: pa.Table) -> list[Part]:
    """Merge parts by size tier, which bounds both the part count and the number of rewrites of each sample."""
    tiers: dict[tuple[Any, ...], list[Part]] = defaultdict(list)
    for part in stored_parts:
        if (width := sum(sample is not None for sample in part.samples)) < COMPACTED_WIDTH:
            tiers[int(math.log(width + 0.5, COMPACTION_FAN_IN)), get_part_layout(part)].append(part)
    for tier in tiers.values():
        if len(tier) >= COMPACTION_FAN_IN:
            cells = StoredCells(assay, [PartReader.open(part, transaction.locate_file) for part in tier])
            merged = _write_feature_index(transaction, _merge_parts(transaction, cells, features))
            return _compact_parts(
                transaction, assay, [*(part for part in stored_parts if part not in tier), merged], features
            )
    return stored_parts
