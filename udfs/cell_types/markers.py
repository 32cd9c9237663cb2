"""Tests and filters that select the marker probes of a cell-type reference."""

import numpy as np
import pyarrow as pa

from epiduck.common.arrays import Bools, Floats, Ints
from epiduck.common.messages import EpiduckError, notify
from epiduck.genomics.matching import match_features
from epiduck.genomics.matrix import Matrix
from epiduck.genomics.sheets import get_column, has_column
lazy from epiduck.genomics.sheets import normalise_level
lazy from epiduck.udfs.intervals.index import IntervalIndex, Intervals
lazy from epiduck.udfs.stats.distributions import compute_t_p
lazy from epiduck.udfs.stats.moments import compute_group_moments
lazy from epiduck.udfs.stats.regression.moderated import moderate_variances


def compare_one_vs_rest(source: Matrix, cell_type: Ints) -> tuple[Floats, Floats, Floats]:
    """Probes × cell types: the mean β, its difference from the mean of the other types, and limma's p-value of that."""
    moments = source.apply(
        lambda _, beta: np.hstack(compute_group_moments(beta, cell_type)), "beta", label="Finding markers"
    )
    n, mean, squares = np.hsplit(moments, 3)
    variance, df = moderate_variances(squares.sum(axis=1), np.maximum(n - 1, 0).sum(axis=1))
    n_others = n.shape[1] - 1
    difference = mean - (mean.sum(axis=1, keepdims=True) - mean) / n_others
    with np.errstate(divide="ignore", invalid="ignore"):
        unscaled = 1 / n + ((1 / n).sum(axis=1, keepdims=True) - 1 / n) / n_others**2
        return mean, difference, compute_t_p(difference / np.sqrt(unscaled * variance[:, None]), df[:, None])


def is_in_open_chromatin(source: Matrix, probes: pa.Table, dhs: pa.Table, cell_types: list[str]) -> Bools:
    """Probes × cell types. A type takes the track of its name; if no track names a type, all take every region."""
    source_rows, annotated = match_features(source.features["probe_id"], get_column(probes, "probe_id", "probes"))
    if not len(source_rows):
        raise EpiduckError(f"The DHS filter needs the positions of {source.name}'s probes. Ingest probes first.")
    positions = Intervals.from_table(probes.take(annotated), "probes")

    def is_covered(regions: pa.Table) -> Bools:
        hits = IntervalIndex(Intervals.from_table(regions, "dhs")).count_overlaps(positions)
        return np.asarray(np.bincount(source_rows, hits, source.shape[0]) > 0)

    tracks = get_column(dhs, "track").dictionary_encode(null_encoding="encode") if has_column(dhs, "track") else None
    names = [] if tracks is None else [normalise_level(name) for name in tracks.dictionary.to_pylist()]
    if tracks is None or not set(names) & set(map(normalise_level, cell_types)):
        return np.repeat(is_covered(dhs)[:, None], len(cell_types), axis=1)
    allowed = np.ones((source.shape[0], len(cell_types)), bool)
    for type_index, name in enumerate(cell_types):
        is_type_track = np.array(names) == normalise_level(name)
        if is_type_track.any():
            allowed[:, type_index] = is_covered(dhs.filter(is_type_track[tracks.indices]))
        else:
            notify(f"No DHS track is named {name}, so its markers are not filtered.")
    return allowed
