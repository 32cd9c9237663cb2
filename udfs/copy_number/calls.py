"""Segments with their copy-number states, and the states of genes, bins and probes that they overlap."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from epiduck.common.arrays import (
    Bools,
    Columns,
    Floats,
    Ints,
    find_distinct_rows,
    to_floats,
)
from epiduck.common.messages import EpiduckError
from epiduck.common.parallel import parallel_map, split_range
from epiduck.genomics.chromosomes import encode_chromosomes, parse_sex_chromosome
from epiduck.genomics.matrix import Matrix
from epiduck.genomics.sheets import get_column, has_column, require_same_build
from epiduck.udfs.copy_number.loci import Loci, take_intervals
from epiduck.udfs.copy_number.profiles import estimate_sample_noise
from epiduck.udfs.copy_number.thresholds import (
    FIXED_THRESHOLDS,
    MIN_BASELINE_BP,
    classify_copies,
    classify_means,
    compute_noise_thresholds,
    compute_weighted_median,
    estimate_wave_sd,
    find_baseline,
)
from epiduck.udfs.intervals.index import Intervals

STATES = ("deletion", "loss", "neutral", "gain", "amplification")
# The sentinel for a missing state in an int8 matrix.
UNCALLED = 3
# The same for a segment of X that is not amplified, and whose state is otherwise unknown.
_UNAMPLIFIED = 4
# The assumed level of X where too little of it is segmented. A reference of the other sex raises it by at most 1.
_UNKNOWN_X_LEVEL = 0.5

SEGMENT_COLUMNS = ("sample_id", "chrom", "start_pos", "end_pos", "n_markers", "seg_mean", "build")
# The columns in which a caller gives its own result.
CALLER_COLUMNS = ("caller_state", "total_cn")
UNCALLED_COLUMNS = (*SEGMENT_COLUMNS, *CALLER_COLUMNS, "noise_sd")
CALL_COLUMNS = (*UNCALLED_COLUMNS, "state_code", "central_share")


def make_state_columns(codes: Floats) -> Columns:
    state_code = pa.array(np.nan_to_num(codes).astype(np.int8), mask=np.isnan(codes))
    return {"state": pa.array(STATES).take(pc.add(state_code, 2)), "state_code": state_code}


@dataclass(frozen=True)
class SegmentCalls:
    """Segments sorted by sample and position."""

    table: pa.Table
    samples: list[str]
    # Each segment's index into `samples`.
    sample: Ints
    intervals: Intervals
    means: Floats

    @classmethod
    def from_table(
        cls, segments: pa.Table, log_ratios: Matrix | None = None, allow_empty: bool = False
    ) -> SegmentCalls:
        """`log_ratios` gives the noise of the samples that have neither `noise_sd` nor `state_code`."""
        if not len(segments) and not allow_empty:
            raise EpiduckError("There are no segments. Ingest segments, or name a result of segment_cbs() as source.")
        if not has_column(segments, "seg_mean") and any(has_column(segments, name) for name in CALLER_COLUMNS):
            segments = segments.append_column("seg_mean", pa.nulls(len(segments), pa.float64()))
        for name in ("sample_id", "chrom", "start_pos", "end_pos", "seg_mean"):
            get_column(segments, name, "The table of segments")
        segments = segments.rename_columns([name.lower() for name in segments.column_names])
        if segments["sample_id"].null_count:
            raise EpiduckError("The table of segments has rows where sample_id is NULL.")
        ids, sample = find_distinct_rows(pa.table({"sample_id": segments["sample_id"].cast(pa.string())}))
        keys = [to_floats(segments[name]) for name in ("seg_mean", "end_pos", "start_pos")]
        order = np.lexsort((*keys, encode_chromosomes(segments["chrom"])[1], sample))
        table, means = segments.take(order), keys[0][order]
        calls = cls(table, ids["sample_id"].to_pylist(), sample[order], Intervals.from_table(table, "segments"), means)
        if log_ratios is None:
            return calls
        noise_sd = calls.noise_sd.copy()
        is_unknown = np.isnan(noise_sd) & ~calls.has_values("state_code")
        noise_sd[is_unknown] = estimate_sample_noise(log_ratios, np.array(calls.samples)[is_unknown].tolist())
        return calls.replace_numbers(noise_sd=noise_sd[calls.sample])

    def get_numbers(self, name: str) -> Floats:
        """An optional column of the segments, as NaN if it is absent."""
        return to_floats(self.table[name]) if name in self.table.column_names else np.full(len(self.means), np.nan)

    def replace_numbers(self, **columns: Floats) -> SegmentCalls:
        table = self.table.select([name for name in self.table.column_names if name not in columns])
        for name, values in columns.items():
            table = table.append_column(name, pa.array(values, from_pandas=True))
        return replace(self, table=table)

    def has_values(self, *names: str) -> Bools:
        """Which samples have a value in any of these columns."""
        is_present = np.any([~np.isnan(self.get_numbers(name)) for name in names], axis=0)
        return np.bincount(self.sample, is_present, len(self.samples)) > 0

    def _get_sample_values(self, name: str) -> Floats:
        values = np.full(len(self.samples), np.nan)
        np.fmax.at(values, self.sample, self.get_numbers(name))
        return values

    def _split_by_sample(self, is_selected: Bools) -> list[Ints]:
        """The indices of each sample's selected segments."""
        indices = np.flatnonzero(is_selected)
        bounds = np.searchsorted(self.sample[indices], np.arange(len(self.samples) + 1))
        return [indices[start:stop] for start, stop in pairwise(bounds)]

    def select_samples(self, samples: list[str]) -> SegmentCalls:
        return SegmentCalls.from_table(self.table.filter(np.isin(self.samples, samples)[self.sample]))

    def is_on_sex_chromosome(self, *kinds: str) -> Bools:
        """Which segments are on 'X', on 'Y', or on either."""
        names, chrom = self._chromosomes
        return np.array([*(parse_sex_chromosome(name) in kinds for name in names), False])[chrom]

    @cached_property
    def _chromosomes(self) -> tuple[list[str], Ints]:
        return encode_chromosomes(self.intervals.chrom)

    @cached_property
    def length_bp(self) -> Floats:
        return (self.intervals.ends - self.intervals.starts + 1).astype(np.float64)

    @cached_property
    def noise_sd(self) -> Floats:
        """Each sample's marker SD, or NaN."""
        return self._get_sample_values("noise_sd")

    @cached_property
    def central_shares(self) -> Floats:
        """For each sample, the fraction of its bins that set the paper's thresholds: 0 under another rule."""
        return np.nan_to_num(self._get_sample_values("central_share"))

    @property
    def has_sample_thresholds(self) -> Bools:
        """Which samples are called by thresholds from their own noise."""
        return (self.central_shares > 0) | (~np.isnan(self.noise_sd) & ~self.has_values(*CALLER_COLUMNS))

    def _find_baselines(self, values: Floats, default: float) -> Floats:
        length_bp, n_markers, chrom = self.length_bp, self.get_numbers("n_markers"), self._chromosomes[1]
        autosomal = self._split_by_sample(np.isfinite(values) & ~self.is_on_sex_chromosome("X", "Y"))
        return np.array(
            [find_baseline(values[rows], length_bp[rows], n_markers[rows], chrom[rows], default) for rows in autosomal]
        )

    @cached_property
    def baselines(self) -> Floats:
        """The neutral log2 ratio of each segment's sample."""
        levels = self._find_baselines(self.means, 0)
        # No failure of centring moves a whole genome by over a factor of two.
        return np.where(np.abs(levels) <= 1, levels, 0)[self.sample]

    def compute_thresholds(self) -> Floats:
        """Segments × 4 log2 ratios: from the sample's noise where that is known, and otherwise fixed."""
        centred, noise_sd = self.means - self.baselines, self.noise_sd[self.sample]
        autosomal = self._split_by_sample(~np.isnan(noise_sd) & ~self.is_on_sex_chromosome("X", "Y"))
        wave_sd = np.array([estimate_wave_sd(centred[rows], self.length_bp[rows]) for rows in autosomal])
        limits = compute_noise_thresholds(noise_sd, wave_sd[self.sample], self.get_numbers("n_markers"))
        return self.baselines[:, None] + limits

    def call_states(self, thresholds: Floats, is_male: Bools | None = None) -> Floats:
        """Each segment's state: the caller's, or else that of its copy number, or else that of its mean.

        Without `is_male`, which has a value per sample, X gets a state only where it is amplified, and Y none.
        """
        is_x, is_y = self.is_on_sex_chromosome("X"), self.is_on_sex_chromosome("Y")
        is_hemizygous = np.zeros(len(is_x), bool) if is_male is None else (is_x | is_y) & is_male[self.sample]
        by_mean = classify_means(self.means, thresholds)
        if is_male is None:
            by_mean[is_x] = np.where(self.means > self._find_x_levels() + FIXED_THRESHOLDS[3], 2, np.nan)[is_x]
        codes, total_cn = by_mean, self.get_numbers("total_cn")
        if not np.isnan(total_cn).all():
            ploidy = np.maximum(self._find_baselines(np.rint(total_cn), 2), 2)[self.sample]
            by_copies = classify_copies(total_cn, ploidy / (1 + is_hemizygous))
            codes = np.where(np.isnan(total_cn), by_mean, by_copies)
        # A caller with three states, such as GATK, leaves the size of a change to the other columns.
        caller_states = self._read_codes("caller_state")
        codes = np.where(np.isnan(caller_states) | (codes == 2 * caller_states), codes, caller_states)
        return np.where((is_y & ~is_hemizygous) | (is_x & (codes != 2) & (is_male is None)), np.nan, codes)

    def _find_x_levels(self) -> Floats:
        """The median log2 ratio of X in each segment's sample, which absorbs a reference of the other sex."""
        centred, levels = self.means - self.baselines, np.full(len(self.samples), _UNKNOWN_X_LEVEL)
        for sample, rows in enumerate(self._split_by_sample(self.is_on_sex_chromosome("X") & np.isfinite(centred))):
            if self.length_bp[rows].sum() >= MIN_BASELINE_BP:
                levels[sample] = np.clip(compute_weighted_median(centred[rows], self.length_bp[rows]), -1, 1)
        return np.asarray(levels[self.sample] + self.baselines)

    def _read_codes(self, name: str) -> Floats:
        codes = self.get_numbers(name)
        if not np.isin(codes[~np.isnan(codes)], range(-2, 3)).all():
            raise EpiduckError(f"The segments' {name} must be an integer from -2 to 2, or NULL.")
        return codes

    @cached_property
    def codes(self) -> Floats:
        """Each segment's input state_code; for a sample that has none, its state by the default rule."""
        input_codes, is_called = self._read_codes("state_code"), self.has_values("state_code")[self.sample]
        if is_called.all():
            return input_codes
        return np.where(is_called, input_codes, self.call_states(self.compute_thresholds()))

    def apply_common_rule(self) -> SegmentCalls:
        """These segments with one rule for all samples, so that a difference in rule cannot mimic one in biology."""
        calls, is_uncalled = self, ~self.has_values("state_code")
        if not self.has_values(*CALLER_COLUMNS)[is_uncalled].all() and self.has_values("seg_mean").all():
            calls = self.replace_numbers(**dict.fromkeys(CALLER_COLUMNS, np.full(len(self.means), np.nan)))
        return calls.fill_noise(self.median_noise_sd)

    @property
    def median_noise_sd(self) -> float:
        known = self.noise_sd[~np.isnan(self.noise_sd)]
        return float(np.median(known)) if len(known) else np.nan

    def fill_noise(self, noise_sd: float) -> SegmentCalls:
        """Assume `noise_sd` for the samples that have neither their own nor a `state_code`."""
        is_unknown = np.isnan(self.noise_sd) & ~self.has_values("state_code")
        return self.replace_numbers(noise_sd=np.where(is_unknown, noise_sd, self.noise_sd)[self.sample])

    def discard_noise(self) -> SegmentCalls:
        """These segments under the fixed thresholds, in place of those from `noise_sd`."""
        codes = np.where(np.isnan(self.noise_sd)[self.sample], self.get_numbers("state_code"), np.nan)
        return self.replace_numbers(state_code=codes, noise_sd=np.full(len(codes), np.nan))

    def get_state_columns(self, segment: Ints) -> Columns:
        """The mean and state of each of these segments, where -1 is none."""
        return {
            "seg_mean": np.append(self.means, np.nan)[segment],
            **make_state_columns(np.append(self.codes, np.nan)[segment]),
        }

    def select_most_extreme(self, segment: Ints, group: Ints, overlap_bp: Ints, n_groups: int) -> Ints:
        """From (segment, group) pairs, each group's segment by most extreme state, then longest overlap; or -1."""
        extremity = np.nan_to_num(np.abs(self.codes[segment]) + 1).astype(np.int64)
        priority = extremity << 40 | overlap_bp
        best, chosen = np.zeros(n_groups, np.int64), np.full(n_groups, -1)
        np.maximum.at(best, group, priority)
        is_best = priority == best[group]
        np.maximum.at(chosen, group[is_best], segment[is_best])
        return chosen

    def map_overlapping_segments(self, loci: Loci) -> Iterator[tuple[slice, Ints, Bools]]:
        """Per batch of samples, features × samples: the selected segment or -1, and whether several overlap."""
        segment_intervals, locus_intervals = self.intervals, loci.intervals

        def match_batch(batch: slice) -> tuple[slice, Ints, Bools]:
            first, last = np.searchsorted(self.sample, [batch.start, batch.stop])
            segment, locus = loci.index.find_overlaps(take_intervals(segment_intervals, np.arange(first, last)))
            segment += first
            bases = np.minimum(segment_intervals.ends[segment], locus_intervals.ends[locus]) - np.maximum(
                segment_intervals.starts[segment], locus_intervals.starts[locus]
            )
            sample, width = self.sample[segment] - batch.start, batch.stop - batch.start
            cell, locus_cell = loci.feature_index[locus] * width + sample, locus * width + sample
            spans_breakpoint = np.zeros(len(loci.names) * width, bool)
            spans_breakpoint[cell[np.bincount(locus_cell)[locus_cell] > 1]] = True
            chosen = self.select_most_extreme(segment, cell, bases + 1, len(spans_breakpoint))
            return batch, chosen.reshape(-1, width), spans_breakpoint.reshape(-1, width)

        return parallel_map(
            match_batch, split_range(len(self.samples), max(2**16 // len(loci.feature_index), 1)), "Calling states"
        )

    def compute_state_patterns(self, loci: Loci, per_sample: bool = False) -> tuple[NDArray[np.int8], Ints]:
        """Patterns × samples with UNCALLED for missing, and each feature's pattern. No two patterns are the same.

        On X, a segment without a state counts as unaltered at the features that any sample has amplified, so that
        they have a frequency. With `per_sample`, as a frozen model needs, it does at every feature.
        """
        _, representatives, representative_index = np.unique(
            self._group_by_breakpoints(loci), return_index=True, return_inverse=True
        )
        is_measured = ~np.isnan(np.fmax(self.means, self.get_numbers("total_cn")))
        missing_codes = np.where(self.is_on_sex_chromosome("X") & is_measured, _UNAMPLIFIED, UNCALLED)
        codes = np.append(np.where(np.isnan(self.codes), missing_codes, self.codes), UNCALLED).astype(np.int8)
        states = np.empty((len(representatives), len(self.samples)), np.int8)
        for batch, segment, _ in self.map_overlapping_segments(loci.take_features(representatives)):
            states[:, batch] = codes[segment]
        on_x = np.flatnonzero((states == _UNAMPLIFIED).any(axis=1))
        replacement = np.where((states[on_x] == 2).any(axis=1, keepdims=True) | per_sample, 0, UNCALLED)
        states[on_x] = np.where(states[on_x] == _UNAMPLIFIED, replacement, states[on_x])
        distinct, pattern = np.unique(states.view(f"V{states.shape[1]}").ravel(), return_inverse=True)
        return distinct.view(np.int8).reshape(-1, states.shape[1]), pattern[representative_index]

    def _group_by_breakpoints(self, loci: Loci) -> Ints:
        """A group id for each feature, shared by those that lie between the same two breakpoints of the cohort."""
        segments, locus_intervals, names = self.intervals, loci.intervals, self.intervals.chrom.unique()
        require_same_build(segments=segments.build, **{locus_intervals.name: locus_intervals.build})
        segment_offsets, locus_offsets = (
            pc.index_in(x.chrom, names).fill_null(-1).to_numpy() * np.int64(2**40) for x in (segments, locus_intervals)
        )
        breakpoints = np.sort(np.concatenate([segment_offsets + segments.starts, segment_offsets + segments.ends + 1]))
        first, last = (
            np.searchsorted(breakpoints, locus_offsets + x, "right")
            for x in (locus_intervals.starts, locus_intervals.ends)
        )
        is_unsplit = (first == last) & (np.bincount(loci.feature_index)[loci.feature_index] == 1)
        group_ids = -1 - np.arange(len(loci.names))
        group_ids[loci.feature_index[is_unsplit]] = first[is_unsplit]
        return group_ids
