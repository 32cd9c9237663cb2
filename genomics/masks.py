"""Which values and features of an assay count. Each rule wraps a Matrix, and changes nothing that is stored."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from epiduck.common.arrays import Bools, Floats, Ints, count_occurrences, make_contiguous
from epiduck.common.messages import EpiduckError, format_list
from epiduck.common.parallel import check_cancelled, split_range
from epiduck.common.spill import SpilledArray
from epiduck.genomics.chromosomes import normalise_chromosomes
from epiduck.genomics.context import record_decision
from epiduck.genomics.matching import find_listed_features, get_base_ids, may_contain
from epiduck.genomics.matrix import BLOCK_CELLS, CellReader, Matrix
from epiduck.genomics.sheets import get_column, has_column

MAX_DETECTION_P = 0.01
_NEARBY_ROWS = 1000


@dataclass(frozen=True)
class _WrappedCells:
    cells: CellReader

    def has_value(self, value: str) -> bool:
        return self.cells.has_value(value)

    def is_stored(self, value: str) -> bool:
        return self.cells.is_stored(value)


@dataclass(frozen=True)
class _DetectedCells(_WrappedCells):
    def read_blocks(self, values: Sequence[str], rows: Ints, columns: Ints) -> list[Floats]:
        *blocks, detection_p = self.cells.read_blocks([*values, "detection_p"], rows, columns)
        has_failed = detection_p > MAX_DETECTION_P
        for value, block in zip(values, blocks, strict=True):
            if value != "detection_p":
                np.putmask(block, has_failed, np.nan)
        return blocks


def mask_failed_detection(source: Matrix) -> Matrix:
    """Make each value with a detection p-value above `MAX_DETECTION_P` missing."""
    return replace(source, cells=_DetectedCells(source.cells)) if source.has_value("detection_p") else source


@dataclass(frozen=True)
class _MaskedCells(_WrappedCells):
    masked_rows: Ints
    masked_columns: Ints

    def read_blocks(self, values: Sequence[str], rows: Ints, columns: Ints) -> list[Floats]:
        blocks = self.cells.read_blocks(values, rows, columns)
        is_masked = self.masked_rows.take(np.searchsorted(self.masked_rows, rows), mode="clip") == rows
        cells = np.ix_(is_masked, np.isin(columns, self.masked_columns))
        for block in blocks:
            block[cells] = np.nan
        return blocks


def mask_cells(source: Matrix, rows: Ints, samples: Bools) -> Matrix:
    """Make the values of `rows`, which are ascending elements of `Matrix.rows`, missing in the selected samples."""
    return replace(source, cells=_MaskedCells(source.cells, rows, source.columns[samples])) if len(rows) else source


class _SpilledCells:
    """A copy of a matrix in a temporary file, made on first use, from which scattered rows are cheap to read."""

    def __init__(self, source: Matrix) -> None:
        self._source, self._lock = source, threading.Lock()
        self._arrays: dict[str, SpilledArray] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return _SpilledCells, (self._source,)

    def read_blocks(self, values: Sequence[str], rows: Ints, columns: Ints) -> list[Floats]:
        source, order = self._source, np.argsort(self._source.columns)
        cells = np.ix_(np.searchsorted(source.rows, rows), order[np.searchsorted(source.columns[order], columns)])
        return [self._get_array(value).map_values().reshape(source.shape)[cells] for value in values]

    def _get_array(self, value: str) -> SpilledArray:
        source = self._source
        with self._lock:
            if value not in self._arrays:
                array = SpilledArray(np.float64)
                for run in split_range(len(source.rows), 1 + BLOCK_CELLS // len(source.columns)):
                    check_cancelled()
                    array.append(source.cells.read_blocks([value], source.rows[run], source.columns)[0].ravel())
                self._arrays[value] = array
            return self._arrays[value]


@dataclass(frozen=True)
class _MergedCells(_WrappedCells):
    """The row `targets[i]` is the mean of itself and each row `aliases[i]`. `targets` is ascending."""

    targets: Ints
    aliases: Ints
    alias_cells: CellReader | _SpilledCells

    def read_blocks(self, values: Sequence[str], rows: Ints, columns: Ints) -> list[Floats]:
        blocks = self.cells.read_blocks(values, rows, columns)
        pairs = np.arange(*np.searchsorted(self.targets, [rows[0], rows[-1] + 1])) if len(rows) else rows
        pairs = pairs[np.isin(self.targets[pairs], rows)]
        if not len(pairs):
            return blocks
        pairs = pairs[np.argsort(self.aliases[pairs])]
        indices = np.searchsorted(rows, self.targets[pairs])
        replicate = count_occurrences(indices, pairs)
        alias_blocks = self.alias_cells.read_blocks(values, self.aliases[pairs], columns)
        for block, alias_block in zip(blocks, alias_blocks, strict=True):
            counts = (~np.isnan(block)).astype(np.int16)
            np.putmask(block, counts == 0, 0)
            for number in range(1, replicate.max() + 1):
                added, selected = alias_block[replicate == number], indices[replicate == number]
                is_present = ~np.isnan(added)
                counts[selected] += is_present
                block[selected] += np.where(is_present, added, 0)
            with np.errstate(invalid="ignore"):
                block /= counts
        return blocks


def merge_probe_versions(source: Matrix) -> Matrix:
    """Give an EPICv2 probe its older name where `source` has both. Replicates of that probe are averaged."""
    if "probe_id" not in source.features.column_names:
        return source
    names = make_contiguous(source.features["probe_id"])
    if not may_contain(names, b"_"):
        return source
    has_underscore = np.asarray(pc.match_substring(names, "_").fill_null(False))
    if has_underscore.all():
        return source
    plain, suffixed = np.flatnonzero(~has_underscore), np.flatnonzero(has_underscore)
    matches = np.asarray(pc.index_in(get_base_ids(names.take(suffixed)), value_set=names.take(plain)).fill_null(-1))
    targets, aliases = plain[matches[matches >= 0]], suffixed[matches >= 0]
    if not len(aliases):
        return source
    record_decision(f"{len(aliases):,} EPICv2 probes are matched to their older names.")
    order = np.argsort(targets, kind="stable")
    # If the versions list their probes in different orders, each block's aliases are spread over the whole file.
    is_scattered = (np.abs(np.diff(aliases[order])) > _NEARBY_ROWS).mean() > 0.01 if len(aliases) > 1 else False
    alias_cells = _SpilledCells(source.take_features(aliases)) if is_scattered else source.cells
    cells = _MergedCells(source.cells, source.rows[targets[order]], source.rows[aliases[order]], alias_cells)
    return replace(source.take_features(np.delete(np.arange(len(names)), aliases)), cells=cells)


def find_feature_keys(source: Matrix, features: pa.Table) -> list[str]:
    """The key columns of `source` that `features` has, or none if it lacks a name or position."""
    keys = source.features.column_names
    return [key for key in keys if has_column(features, key)] if all(has_column(features, k) for k in keys[:2]) else []


def select_features(source: Matrix, features: pa.Table) -> Matrix:
    """Keep the features whose keys `features` lists. `Matrix.restore_features` undoes it."""
    keys = find_feature_keys(source, features)
    requested = pa.table({key: get_column(features, key).cast(source.features[key].type) for key in keys})
    if "chrom" in keys:
        requested = requested.set_column(keys.index("chrom"), "chrom", normalise_chromosomes(requested["chrom"]))
        numbered = source.features.append_column("_index", pa.array(np.arange(source.shape[0])))
        indices = np.asarray(numbered.join(requested, keys, join_type="left semi", use_threads=False)["_index"])
    else:
        indices = np.flatnonzero(find_listed_features(requested.column(0), source.features.column(0)))
    if not len(indices) and len(features):
        raise EpiduckError(
            f"features lists no {keys[0]} of {source.name}. It has {format_list(requested.column(0)[:3].to_pylist())}; "
            f"{source.name} has {format_list(source.features.column(0)[:3].to_pylist())}."
        )
    return replace(source.take_features(indices), unfiltered=(source.features, source.rows))
