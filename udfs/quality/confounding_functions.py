"""Confounding between study groups and processing batches."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from epiduck.common.arrays import Columns, Floats, Ints
from epiduck.common.messages import notify
from epiduck.genomics.covariates import read_categories
from epiduck.genomics.sheets import get_column, get_labels
from epiduck.udfs.core import rows, table_function
lazy from epiduck.udfs.stats.resampling.permutation import compute_permutation_p

_BATCH_PATTERN = re.compile(
    r"(?i)chip|slide|sentrix|(?<!tem)plate(?!let)|batch|flow_?cell|^(array|lane|run|scan_date)$"
)
# Ids and file names label samples. They are not attributes that an analysis could confuse with a batch.
_ID_PATTERN = re.compile(r"(?i:(^|[\W_])(id|uuid|barcode|basename)|^(sample|subject|patient|family)_?id)$|[a-z]I[Dd]$")
_PATTERN_BY_ID_BATCH = {
    # An Illumina array id is the chip barcode followed by the position on the chip.
    "chip in sample_id": re.compile(r"(\d{10,12})_R\d\dC\d\d"),
    "plate in sample_id": re.compile(r"^TCGA(?:[-.][^-.]+){4}[-.](\w{4})[-.]\d\d"),
}
_COLUMNS = (
    "factor VARCHAR, batch VARCHAR, n_samples INTEGER, n_batches INTEGER, n_unmixed INTEGER, explained DOUBLE, "
    "p_value DOUBLE, note VARCHAR"
)
N_PERMUTATIONS = 9_999
# Above this many pairs, a tenth of the permutations is used. That still resolves the p-value that is flagged.
_MAX_PAIRS_AT_FULL_PRECISION = 100
# A numeric column with more values is tested by its ranks. A text column with more than the second is free text.
_MAX_NUMERIC_LEVELS, _MAX_TEXT_LEVELS = 6, 50
_MIN_VALUE_COUNT = 10


@table_function("quality", _COLUMNS)
def qc_batch_association(
    *,
    factors: Sequence[str] | None = None,
    batches: Sequence[str] | None = None,
    seed: int = 1,
    sheet: pa.Table = rows("samples"),
    assayed: pa.Table | None = rows("table_samples", columns=("sample_id",)),
) -> Columns:
    """How well a sample's chip, plate or batch predicts each of its attributes. One row per factor and batch column.

    `explained` is Goodman and Kruskal's tau corrected for chance: about 0 for a random layout, below 0 for a
    balanced one, and 1 when no batch mixes groups, so that no adjustment can separate the two effects. `n_unmixed`
    counts the samples in batches of one group. For a measurement such as age, `explained` is the adjusted share of
    the variance of its ranks. `p_value` is from permuting the samples among the batches.

    Arguments:
        factors: the columns to check; by default all except batches, ids, free text and nearly empty ones
        batches: the columns of batches; by default those with names such as chip, slide, sentrix, plate or batch,
            and the chip or plate in sample ids such as 200144450018_R04C01 and TCGA's aliquot barcodes
        assayed: the samples that have data. The others are ignored, unless no sample of the sheet has data

    Example:
        WITH laid_out AS (SELECT *, (row_number() OVER (ORDER BY tissue) - 1) // 8 AS chip FROM samples)
        FROM qc_batch_association(sheet := 'laid_out');
    """
    ids = np.array(get_labels(sheet, "sample_id"), str)
    has_data = np.isin(ids, np.array(get_labels(assayed, "sample_id") if assayed else [], str))
    order = np.array([row for row in np.argsort(ids) if has_data[row] or not has_data.any()], np.int64)
    sheet = sheet.take(order)
    batch_names = list(filter(_BATCH_PATTERN.search, sheet.column_names)) if batches is None else batches
    batch_codes = {name: read_categories(sheet, name).codes for name in batch_names}
    for name, pattern in _PATTERN_BY_ID_BATCH.items() if batches is None else ():
        if any(labels := [(match := pattern.search(sample)) and match[1] for sample in ids[order]]):
            batch_codes[name] = read_categories(pa.table({name: labels}), name).codes
    if factors is None:
        names = [name for name in sheet.column_names if name not in batch_codes and not _ID_PATTERN.search(name)]
        attributes = {name: _read_attribute(sheet, name) for name in (names if batch_codes else ())}
        attributes = {name: attribute for name, attribute in attributes.items() if _is_informative(*attribute)}
    else:
        attributes = {name: _read_attribute(sheet, name) for name in factors}
    if not (attributes and batch_codes):
        notify(
            f"Confounding was not checked: no {'factor' if batch_codes else 'batch'} column was recognised in the "
            "sheet. Specify the columns, as in qc_batch_association(factors := ['arm'], batches := ['day'])."
        )
    pairs = [(factor, batch) for factor in attributes for batch in batch_codes if factor != batch]
    n_permutations = N_PERMUTATIONS // (1 if len(pairs) <= _MAX_PAIRS_AT_FULL_PRECISION else 10)
    results = [
        (factor, batch, *_test_association(*attributes[factor], batch_codes[batch], n_permutations, seed))
        for factor, batch in pairs
    ]
    return {
        declaration.split()[0]: [row[index] for row in results] for index, declaration in enumerate(_COLUMNS.split(","))
    }


def _read_attribute(sheet: pa.Table, name: str) -> tuple[Ints, bool]:
    """Return each sample's index among the sorted values, or -1, and whether the column is a measurement."""
    column = get_column(sheet, name)
    if not (pa.types.is_primitive(column.type) or pa.types.is_decimal(column.type)):
        return read_categories(sheet, name).codes, False
    is_missing = np.asarray(column.is_null(nan_is_null=True))
    codes = np.where(is_missing, -1, pc.rank(column, tiebreaker="dense").to_numpy().astype(np.int64) - 1)
    return codes, bool(codes.max(initial=0) >= _MAX_NUMERIC_LEVELS)


def _is_informative(codes: Ints, is_measurement: bool) -> bool:
    value_count, level_count = int((codes >= 0).sum()), codes.max(initial=-1) + 1
    has_groups = 1 < level_count <= min(_MAX_TEXT_LEVELS, value_count / 2)
    return value_count >= min(_MIN_VALUE_COUNT, len(codes) / 2) and bool(is_measurement or has_groups)


def _test_association(
    levels: Ints, is_measurement: bool, batches: Ints, n_permutations: int, seed: int
) -> tuple[Any, ...]:
    is_complete = (levels >= 0) & (batches >= 0)
    level, batch = (np.unique(codes[is_complete], return_inverse=True)[1] for codes in (levels, batches))
    level_sizes, sizes = np.bincount(level), np.bincount(batch)
    n, n_levels, n_batches = len(level), len(level_sizes), len(sizes)
    if not (1 < n_levels < n + is_measurement and 1 < n_batches < n):
        return n, n_batches, None, None, None, "needs two groups and two batches, with more than one sample in some"
    centred_ranks = np.cumsum(level_sizes) - (level_sizes + n) / 2
    baseline = np.sum((level_sizes / n) ** 2)

    def compute_explained(labels: NDArray[Any]) -> Floats:
        """Return, for each row of `labels`, the share of the variance that lies between batches."""
        cells = np.arange(len(labels))[:, None] * n_batches + batch
        if is_measurement:
            sums = np.bincount(cells.ravel(), centred_ranks[labels].ravel()).reshape(-1, n_batches)
            return np.asarray(sums**2 @ (1 / sizes) / (level_sizes @ centred_ranks**2))
        counts = np.bincount((cells * n_levels + labels).ravel(), minlength=len(labels) * n_batches * n_levels)
        agreement = (counts.reshape(-1, n_batches, n_levels) ** 2).sum(axis=2) @ (1 / sizes) / n
        return np.asarray((agreement - baseline) / (1 - baseline))

    observed, expected = compute_explained(level[None]), (n_batches - 1) / (n - 1)
    rng = np.random.default_rng(seed % 2**64)

    def compute_permuted(_: Ints, run: slice) -> Floats:
        return compute_explained(rng.permuted(np.tile(level, (run.stop - run.start, 1)), axis=1))[None]

    p, _ = compute_permutation_p(observed, compute_permuted, n_permutations)
    levels_per_batch = np.bincount(np.unique(batch * n_levels + level) // n_levels)
    return n, n_batches, sizes[levels_per_batch == 1].sum(), (observed[0] - expected) / (1 - expected), p[0], None
