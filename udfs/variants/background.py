"""Sampling unmutated control positions from the exons that each sample expresses."""

import zlib
from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from epiduck.common.arrays import Bools, Ints
from epiduck.common.parallel import check_cancelled
from epiduck.genomics.matching import load_features
from epiduck.genomics.matrix import Matrix
from epiduck.genomics.sheets import has_column

STATUSES = ("somatic", "germline")
# A global coordinate is the chromosome index times this stride, plus the position.
_CHROMOSOME_STRIDE = 2**40


def find_expressed_exons(
    exons: pa.Table, expression: Matrix, min_expression: float
) -> tuple[Callable[[int], Bools], int]:
    """Return a function from a sample's column to its mask of expressed exons, and the number of measured genes."""
    keys = [name for name in ("gene", "gene_id") if has_column(exons, name)]
    encoded_keys = [exons[key].cast(pa.string()).fill_null("").combine_chunks().dictionary_encode() for key in keys]
    values = [load_features(expression, key.dictionary, "value") for key in encoded_keys]

    def get_expressed_mask(column: int) -> Bools:
        by_key = [
            (value[:, column] >= min_expression)[key.indices.to_numpy()]
            for key, value in zip(encoded_keys, values, strict=True)
        ]
        return np.asarray(np.any(by_key, axis=0))

    return get_expressed_mask, sum(int(np.isfinite(value).any(axis=1).sum()) for value in values)


def sample_background(
    calls: pa.Table, exons: pa.Table, get_expressed_mask: Callable[[str], Bools], seed: int
) -> pa.Table:
    """Return each sample's SNVs in its expressed exons, then equally many unmutated positions there, per status."""
    chroms = pa.array(sorted(exons["chrom"].unique().drop_null().to_pylist()), pa.string())

    def to_global_coordinates(table: pa.Table, position: str) -> Ints:
        code = pc.index_in(table["chrom"], chroms).to_numpy().astype(np.int64)
        return np.asarray(code * _CHROMOSOME_STRIDE + table[position].to_numpy(), np.int64)

    starts, ends = to_global_coordinates(exons, "start_pos"), to_global_coordinates(exons, "end_pos")
    start_order = np.argsort(starts)
    calls = calls.sort_by([(name, "ascending") for name in ("sample_id", "chrom", "pos", "status", "transversion")])
    positions = to_global_coordinates(calls, "pos")
    status = pc.index_in(calls["status"], pa.array(STATUSES)).fill_null(-1).to_numpy()
    samples = pc.run_end_encode(calls["sample_id"].combine_chunks())
    bounds = [0, *samples.run_ends.to_pylist()]
    mutation_rows, background_positions = [], []
    for sample, first_row, end_row in zip(samples.values.to_pylist(), bounds, bounds[1:], strict=False):
        check_cancelled()
        sample_exons = start_order[get_expressed_mask(sample)[start_order]]
        rng = np.random.default_rng([seed % 2**64, zlib.crc32(sample.encode())])
        in_exon, draw_positions = _build_position_sampler(
            starts[sample_exons], ends[sample_exons], positions[first_row:end_row]
        )
        rows = first_row + np.flatnonzero(in_exon & (status[first_row:end_row] >= 0))
        sampled_positions = draw_positions(rng, len(rows))
        # If there are too few unmutated positions, the mutations are subsampled to match.
        mutation_rows.append(np.sort(rng.permutation(rows)[: len(sampled_positions)]))
        background_positions.append(sampled_positions)
    mutations = calls.take(np.concatenate(mutation_rows)).select(
        ["sample_id", "chrom", "pos", "status", "transversion"]
    )
    chrom, pos = np.divmod(np.concatenate(background_positions), _CHROMOSOME_STRIDE)
    background = mutations.select(["sample_id", "status"]).append_column("chrom", chroms.take(chrom))
    sites = pa.concat_tables([mutations, background.append_column("pos", pa.array(pos))], promote_options="default")
    return sites.append_column("mutated", pa.array(np.arange(len(sites)) < len(mutations)))


def _build_position_sampler(
    starts: Ints, ends: Ints, mutated: Ints
) -> tuple[Bools, Callable[[np.random.Generator, int], Ints]]:
    """Return a mask of the mutations in the sorted exons, and a sampler of distinct unmutated exon positions."""
    max_end = np.maximum.accumulate(np.append(-1, ends))
    # Exon bases are numbered consecutively; each exon contributes those that no earlier exon covers.
    cumulative_length = np.append(0, np.cumsum(max_end[1:] - np.maximum(max_end[:-1], starts - 1)))
    n_started = starts.searchsorted(mutated, "right")
    in_exon = mutated <= max_end[n_started]
    mutated_offsets = np.unique((cumulative_length[n_started] - 1 - (max_end[n_started] - mutated))[in_exon])

    def draw_positions(rng: np.random.Generator, count: int) -> Ints:
        n_unmutated = int(cumulative_length[-1]) - len(mutated_offsets)
        offsets = rng.choice(n_unmutated, min(count, n_unmutated), replace=False)
        offsets += (mutated_offsets - np.arange(len(mutated_offsets))).searchsorted(offsets, "right")
        exon = cumulative_length.searchsorted(offsets, "right")
        return np.asarray(max_end[exon] - (cumulative_length[exon] - 1 - offsets), np.int64)

    return in_exon, draw_positions
