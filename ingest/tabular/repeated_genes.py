"""Distinct names for the rows of a matrix that share a gene symbol."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa

from epiduck.common.arrays import Floats
from epiduck.common.messages import EpiduckError, format_list, notify
from epiduck.ingest.tabular.rules import RowRule, filter_source
from epiduck.store.format.parts import Values
from epiduck.store.write.accounting import DUPLICATE
from epiduck.store.write.numbering import StringEncoder
from epiduck.store.write.sources import WideSource

_DUPLICATE_COLUMN = "_is_duplicate"


def _project_rows(block: Floats, weights: Floats) -> Floats:
    """A hash of each row's values. Unlike BLAS, einsum sums every row in the same order."""
    hashes: Floats = np.einsum("ij,j->i", block, weights)
    if len(rows := np.flatnonzero(np.isnan(hashes))):
        hashes[rows] = np.einsum("ij,j->i", np.nan_to_num(block[rows], nan=-np.pi), weights)
    return hashes


def rename_repeated_genes(source: WideSource, header: list[str]) -> WideSource:
    """Name a gene's nth row GENE#n, and skip it if it repeats the values of an earlier one.

    Rows of zeros are not duplicates: each copy of a multi-copy gene is often 0, and must align across files.
    """

    def iter_blocks() -> Iterator[tuple[pa.Table, Values]]:
        encoder, first_hashes = StringEncoder(), np.empty(0)
        weights = np.random.default_rng(0).uniform(1, 2, len(source.samples))
        later_hashes: set[tuple[int, float]] = set()
        repeat_counts: Counter[int] = Counter()
        renamed: dict[str, None] = {}
        for keys, values in source.blocks:
            numbers = encoder.encode_strings(keys["gene"])
            is_first = np.diff(np.maximum.accumulate(np.append(len(first_hashes) - 1, numbers))) > 0
            block = values["value"]
            hashes = _project_rows(block, weights)
            first_hashes = np.append(first_hashes, hashes[is_first])
            is_duplicate = np.zeros(len(keys), bool)
            if len(rows := np.flatnonzero(~is_first & np.asarray(keys["gene"].is_valid()))):
                genes = keys["gene"].to_pylist()
                for row in rows:
                    number, row_hash = int(numbers[row]), float(hashes[row])
                    is_seen = row_hash == first_hashes[number] or (number, row_hash) in later_hashes
                    is_duplicate[row] = is_seen and block[row].any()
                    later_hashes.add((number, row_hash))
                    repeat_counts[number] += 1
                    genes[row] = f"{genes[row]}#{repeat_counts[number] + 1}"
                    if not is_duplicate[row]:
                        renamed[genes[row]] = None
                keys = pa.table({"gene": pa.array(genes, pa.string())})
            yield keys.append_column(_DUPLICATE_COLUMN, pa.array(is_duplicate)), values
        repeated_count = len({name.rpartition("#")[0] for name in renamed})
        if len(header) > 2 and repeated_count > max(0.9 * len(first_hashes), 1):
            raise EpiduckError(
                f"{source.name} repeats nearly every gene, as a table with a row for each sample does. Its columns "
                f"are: {format_list(header, 20)}. Name them with --column sample_id=HEADER and --column value=HEADER."
            )
        if renamed and (clashes := renamed.keys() & encoder.known.to_pylist()):
            raise EpiduckError(f"{source.name} repeats a gene, and also has a gene {min(clashes)}. Rename one of them.")
        if renamed:
            notify(f"{source.name}: {len(renamed):,} rows repeat a gene, and were named {format_list(renamed, 3)}.")

    rule = RowRule(DUPLICATE, lambda keys: keys[_DUPLICATE_COLUMN])
    filtered = filter_source(replace(source, blocks=iter_blocks()), [rule])
    return replace(
        filtered, blocks=((keys.select(["gene"]), values) for keys, values in filtered.blocks), distinct=True
    )
