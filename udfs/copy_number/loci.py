"""The positions of the genes, bins and probes whose copy-number states are read."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from epiduck.common.arrays import (
    Columns,
    Ints,
    find_run_starts,
    make_contiguous,
)
from epiduck.common.messages import EpiduckError
from epiduck.genomics.sheets import get_column, has_column
from epiduck.udfs.intervals.index import IntervalIndex, Intervals, expand_ranges

LOCUS_COLUMNS = ("probe_id", "gene", "feature", "chrom", "pos", "start_pos", "end_pos", "build")


def take_intervals(intervals: Intervals, indices: Ints) -> Intervals:
    return replace(
        intervals, chrom=intervals.chrom.take(indices), starts=intervals.starts[indices], ends=intervals.ends[indices]
    )


@dataclass(frozen=True)
class Loci:
    """Features sorted by name. One name may have several intervals, as some genes do."""

    names: pa.Array
    # Each interval's index into `names`, ascending.
    feature_index: Ints
    intervals: Intervals

    @classmethod
    def from_table(cls, table: pa.Table, name: str = "features") -> Loci:
        """Probes if there is a `probe_id`, genes if there is a `gene`, otherwise bins named by their coordinates."""
        if not len(table):
            raise EpiduckError(f"The table of {name} has no rows. Ingest genes, or name another table.")
        if has_column(table, "probe_id"):
            names = get_column(table, "probe_id")
        elif has_column(table, "gene"):
            table = _select_gene_rows(table)
            names = get_column(table, "gene")
        else:
            locus_intervals = Intervals.from_table(table, name)
            starts, ends = (pa.array(x).cast(pa.string()) for x in (locus_intervals.starts, locus_intervals.ends))
            names = pc.binary_join_element_wise(
                locus_intervals.chrom, pc.binary_join_element_wise(starts, ends, "-"), ":"
            )
        return cls.from_names(names, Intervals.from_table(table, name))

    @classmethod
    def from_names(cls, names: pa.Array, locus_intervals: Intervals) -> Loci:
        table = pa.table(
            {
                "name": names.cast(pa.string()),
                "chrom": locus_intervals.chrom,
                "s": locus_intervals.starts,
                "e": locus_intervals.ends,
            }
        )
        table = table.filter(names.is_valid()).sort_by([(name, "ascending") for name in table.column_names])
        if not len(table):
            raise EpiduckError(f"No row of {locus_intervals.name} has a name.")
        table = table.take(find_run_starts(table))
        firsts = find_run_starts(table.select(["name"]))
        owner = np.repeat(np.arange(len(firsts)), np.diff(firsts, append=len(table)))
        locus_intervals = Intervals.from_arrow(
            table["chrom"], table["s"], table["e"], locus_intervals.build, locus_intervals.name
        )
        return cls(make_contiguous(table["name"].take(firsts)), owner, locus_intervals)

    @cached_property
    def index(self) -> IntervalIndex:
        return IntervalIndex(self.intervals)

    def take_features(self, features: Ints) -> Loci:
        """These features, in this order."""
        first, last = np.searchsorted(self.feature_index, [features, features + 1])
        owner, locus = expand_ranges(first, last - first)
        return Loci(self.names.take(features), owner, take_intervals(self.intervals, locus))

    def get_position_columns(self, locus: Ints) -> Columns:
        intervals = self.intervals
        chrom = intervals.chrom.take(locus)
        is_unmapped = np.asarray(chrom.is_null())
        starts, ends = (pa.array(x[locus], mask=is_unmapped) for x in (intervals.starts, intervals.ends))
        return {"chrom": chrom, "start_pos": starts, "end_pos": ends}

    def describe_features(self, feature: Ints, key: str = "feature") -> Columns:
        """The name and first interval of each of these features."""
        first = np.searchsorted(self.feature_index, np.arange(len(self.names)))
        return {key: self.names.take(feature), **self.get_position_columns(first[feature])}


def _select_gene_rows(genes: pa.Table) -> pa.Table:
    """The rows of feature type 'gene', and for a gene without one, its transcripts and exons."""
    if not has_column(genes, "feature"):
        return genes
    is_gene_row = pc.equal(get_column(genes, "feature").cast(pa.string()), "gene").fill_null(True)
    names = get_column(genes, "gene")
    return genes.filter(pc.or_(is_gene_row, pc.invert(pc.is_in(names, names.filter(is_gene_row)))))
