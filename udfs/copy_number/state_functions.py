"""Copy-number states of segments, genes and positions, in SQL."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from epiduck.common.arrays import Columns, Floats, Ints, decode_notes, find_distinct_rows, to_arrow
from epiduck.common.messages import EpiduckError, format_list, notify
from epiduck.genomics.chromosomes import encode_chromosomes, normalise_chromosomes, parse_sex_chromosome
from epiduck.genomics.matrix import Matrix
from epiduck.genomics.sheets import (
    align_labels,
    get_column,
    get_labels,
    get_sample_sexes,
    has_column,
    require_same_build,
)
from epiduck.genomics.tissues import classify_tumour
from epiduck.udfs.copy_number.calls import (
    CALL_COLUMNS,
    CALLER_COLUMNS,
    SEGMENT_COLUMNS,
    UNCALLED_COLUMNS,
    SegmentCalls,
    make_state_columns,
)
from epiduck.udfs.copy_number.loci import LOCUS_COLUMNS, Loci
from epiduck.udfs.copy_number.noise import estimate_central_spread
from epiduck.udfs.copy_number.segment_functions import SEGMENT_SCHEMA
from epiduck.udfs.copy_number.thresholds import FIXED_THRESHOLDS, PAPER_SIGMAS
from epiduck.udfs.core import Integers, Probability, matrix, rows, scalar, table_function
from epiduck.udfs.core.streaming import STREAM_COLUMNS, open_stream, read_stream
from epiduck.udfs.intervals.index import IntervalIndex, Intervals

_STATE_SCHEMA = "state VARCHAR, state_code TINYINT"
_THRESHOLD_COLUMNS = ("deletion_below", "loss_below", "gain_above", "amplification_above")
_NOTES = (
    None,
    "no seg_mean",
    "Y, and X unless it is amplified, are called only with sex_chromosomes := true",
    "Y is called only in samples that the sheet gives as male",
)


@table_function(
    "copy number",
    f"{SEGMENT_SCHEMA}, {_STATE_SCHEMA}, {' DOUBLE, '.join(_THRESHOLD_COLUMNS)} DOUBLE, "
    "central_share DOUBLE, note VARCHAR, baseline DOUBLE, noise_sd DOUBLE, rule VARCHAR",
)
def segment_states(
    *,
    source: pa.Table = rows("segments", columns=UNCALLED_COLUMNS),
    bins: Matrix | None = matrix("log_ratios", None),
    sheet: pa.Table = rows("samples"),
    thresholds: Sequence[float] | None = None,
    sigmas: Sequence[float] | None = None,
    central_share: Probability | None = None,
    sex_chromosomes: bool = False,
    method: Literal["noise", "fixed", "paper"] = "noise",
    log_ratios: Matrix | None = matrix("log_ratios", optional=True),
) -> Columns:
    """Deletion, loss, neutral, gain or amplification, with `state_code` from -2 to 2. One row per segment.

    A caller's own `caller_state` or `total_cn` decides where there is one. Otherwise `seg_mean` is compared with the
    sample's `baseline`, its commonest level. Gain and loss start at a distance that follows the sample's noise, by
    one rule for all tissues, or at 0.2 if the noise is unknown. `rule` says which applied. Later steps call segments
    in the same way; to use other arguments there, save the result and name it as their `source`.

    Arguments:
        bins: the log ratios that were segmented, such as a result of `copy_number_bins`
        thresholds: fixed log2 ratios from the baseline, below which lie deletion and loss, and above which gain and
            amplification. They apply to every sample without `bins`
        sigmas: the same four thresholds in SDs of the central bins, as in the paper; NULL is [-7, -2.5, 2, 6]
        central_share: the fraction of bins that is central. Giving it or `sigmas` selects the paper's formula
        sex_chromosomes: call X, and Y in males; valid only if the ratios were taken against the sample's own sex
        method: 'fixed' applies `thresholds`, by default [-1.3, -0.2, 0.2, 1], to `seg_mean` as it is. 'paper' takes
            `sigmas` of the central 50% of bins where the sheet's tissue is tumour, and of 90% elsewhere
        log_ratios: the markers that are used in place of `bins` if that is NULL

    Paper: Gao et al. 2018

    Example:
        SELECT state, count(*) FROM segment_states() GROUP BY state ORDER BY state;
    """
    for name, values in (("thresholds", thresholds), ("sigmas", sigmas)):
        if values is not None and (len(values) != 4 or not values[0] <= values[1] <= values[2] <= values[3]):
            raise EpiduckError(f"{name} must be four ascending numbers: for deletion, loss, gain and amplification.")
    uses_central_bins = method != "fixed" and (method == "paper" or sigmas is not None or central_share is not None)
    uses_noise = method == "noise" and not uses_central_bins and (thresholds is None or bins is not None)
    markers = bins or log_ratios
    calls = SegmentCalls.from_table(source, markers if uses_noise else None)
    if markers is not None and (bins is not None or uses_central_bins):
        require_same_build(segments=calls.intervals.build, bins=markers.attributes.get("build"))
    if not uses_noise:
        calls = calls.discard_noise()
    if method != "noise" or uses_central_bins or thresholds is not None:
        # An explicit rule overrides the caller, wherever there is a mean to apply it to.
        has_mean = ~np.isnan(calls.means)
        calls = calls.replace_numbers(
            **{name: np.where(has_mean, np.nan, calls.get_numbers(name)) for name in CALLER_COLUMNS}
        )
    baselines = calls.baselines * (method != "fixed")
    noise_sd, shares = calls.noise_sd[calls.sample], np.full(len(baselines), np.nan)
    limits = baselines[:, None] + np.array(thresholds or FIXED_THRESHOLDS)
    limits = np.where(np.isnan(noise_sd)[:, None], limits, calls.compute_thresholds())
    if uses_central_bins:
        labels = align_labels(sheet, get_labels(sheet, "tissue"), calls.samples)
        shares = np.array([0.5 if method == "paper" and classify_tumour(label) else 0.9 for label in labels])
        shares = shares if central_share is None else np.full(len(shares), central_share)
        centre, sd = _estimate_central_spreads(markers, calls.samples, shares)
        if not (sd > 0).all():
            notify(
                f"Samples without varying bins get fixed thresholds: {format_list(np.array(calls.samples)[~(sd > 0)])}."
            )
        centre, sd, shares = centre[calls.sample], sd[calls.sample], np.where(sd > 0, shares, np.nan)[calls.sample]
        baselines = np.where(sd > 0, centre, baselines)
        limits[sd > 0] = (centre[:, None] + sd[:, None] * np.array(sigmas or PAPER_SIGMAS))[sd > 0]
    codes = calls.call_states(limits, get_sample_sexes(sheet, calls.samples) == "male" if sex_chromosomes else None)
    is_excluded = calls.is_on_sex_chromosome("Y") if sex_chromosomes else calls.is_on_sex_chromosome("X", "Y")
    evidence = [*(calls.get_numbers(name) for name in CALLER_COLUMNS), shares, noise_sd, baselines]
    rule = np.argmax(~np.isnan(evidence), axis=0)
    is_by_caller = rule < len(CALLER_COLUMNS)
    limits[is_by_caller] = noise_sd[is_by_caller] = np.nan
    return {
        **{name: calls.table[name] if name in calls.table.column_names else None for name in SEGMENT_COLUMNS},
        **make_state_columns(codes),
        **dict(zip(_THRESHOLD_COLUMNS, limits.T, strict=True)),
        "central_share": shares,
        "note": decode_notes(np.isnan(codes) * np.where(is_excluded, 2 + sex_chromosomes, 1), _NOTES),
        "baseline": baselines,
        "noise_sd": noise_sd,
        "rule": decode_notes(rule, (*CALLER_COLUMNS, "paper", "noise", "fixed")),
    }


def _estimate_central_spreads(bins: Matrix | None, samples: list[str], fractions: Floats) -> Floats:
    """Rows of medians and of SDs, with NaN for a sample without bins."""
    spreads = np.full((2, len(samples)), np.nan)
    if bins is None:
        return spreads
    names, chrom = encode_chromosomes(bins.features["chrom"])
    autosomal = np.array([*(parse_sex_chromosome(name) is None for name in names), False])[chrom]
    index_by_sample = {sample: index for index, sample in enumerate(samples)}
    for batch in bins.take_features(autosomal).take_samples(np.isin(bins.samples, samples)).split_sample_batches():
        for sample, values in zip(batch.samples, batch.load("log2_ratio").T, strict=True):
            spreads[:, index_by_sample[sample]] = estimate_central_spread(values, fractions[index_by_sample[sample]])
    return spreads


@table_function("copy number", f"gene VARCHAR, chrom VARCHAR, start_pos BIGINT, end_pos BIGINT, {STREAM_COLUMNS}")
def _gene_state_plan(
    source: pa.Table = rows(columns=CALL_COLUMNS),
    genes: pa.Table = rows(columns=LOCUS_COLUMNS[1:]),
    log_ratios: Matrix | None = matrix("log_ratios", optional=True),
) -> Columns:
    """The genes whose states `gene_states` reads."""
    get_column(genes, "gene", "The table of genes")
    calls, loci = SegmentCalls.from_table(source, log_ratios), Loci.from_table(genes, "genes")
    require_same_build(segments=calls.intervals.build, genes=loci.intervals.build)
    means, codes = to_arrow(calls.means), make_state_columns(calls.codes)["state_code"]

    def compute_lists(gene_indices: Ints) -> Columns:
        _, *parts = zip(*calls.map_overlapping_segments(loci.take_features(gene_indices)), strict=True)
        segment, spans_breakpoint = (np.hstack(blocks).ravel() for blocks in parts)
        chosen, offsets = pa.array(segment, mask=segment < 0), np.arange(len(gene_indices) + 1) * len(calls.samples)
        cells = {
            "means": means.take(chosen),
            "codes": codes.take(chosen),
            "broken": pa.array(spans_breakpoint, mask=segment < 0),
        }
        return {name: pa.LargeListArray.from_arrays(offsets, values) for name, values in cells.items()}

    return {
        **loci.describe_features(np.arange(len(loci.names)), "gene"),
        **open_stream(compute_lists, len(loci.names), calls.samples),
    }


@scalar("copy number", "STRUCT(means DOUBLE[], codes TINYINT[], broken BOOLEAN[])")
def _gene_states(token: Integers, feature: Integers) -> Columns:
    """A planned gene's states, as lists over the samples."""
    return read_stream(token, feature)


@table_function("copy number", f"sample_id VARCHAR, chrom VARCHAR, pos BIGINT, seg_mean DOUBLE, {_STATE_SCHEMA}")
def position_states(
    sites: pa.Table = rows(columns=("sample_id", "chrom", "pos", "build")),
    *,
    source: pa.Table = rows("segments", columns=CALL_COLUMNS),
    log_ratios: Matrix | None = matrix("log_ratios", optional=True),
) -> Columns:
    """The copy-number state at positions. One row per sample and distinct position, NULL outside all segments.

    Arguments:
        sites: a table with chrom and pos; with a sample_id each row is looked up in that sample, otherwise in all
        source: segments, which are called as `segment_states` does by default, or a saved result of it
        log_ratios: the markers that give the noise of samples whose segments have no `noise_sd`

    Example:
        WITH site AS (SELECT 'chr17' AS chrom, 20000000 AS pos)
        SELECT state, count(*) FROM position_states('site') GROUP BY state ORDER BY state;
    """
    has_sample_id = has_column(sites, "sample_id")
    calls, build = (
        SegmentCalls.from_table(source, log_ratios, allow_empty=has_sample_id),
        Intervals.from_table(sites, "sites").build,
    )
    column_types = {"sample_id": pa.string()} if has_sample_id else {}
    column_types |= {"chrom": pa.string(), "pos": pa.int64()}
    distinct_sites, _ = find_distinct_rows(
        pa.table({name: get_column(sites, name).cast(column_type) for name, column_type in column_types.items()})
    )
    if not has_sample_id:
        sample, site = np.divmod(np.arange(len(calls.samples) * len(distinct_sites)), max(len(distinct_sites), 1))
        distinct_sites = distinct_sites.take(site).append_column("sample_id", pa.array(calls.samples).take(sample))

    def make_sample_chrom_keys(table: pa.Table) -> pa.Array:
        return pc.binary_join_element_wise(
            table["sample_id"].cast(pa.string()), normalise_chromosomes(table["chrom"]), "\t"
        )

    spans = calls.table["start_pos"], calls.table["end_pos"]
    index = IntervalIndex(
        Intervals.from_arrow(make_sample_chrom_keys(calls.table), *spans, calls.intervals.build, "segments")
    )
    site, segment = index.find_overlaps(
        Intervals.from_arrow(
            make_sample_chrom_keys(distinct_sites), distinct_sites["pos"], distinct_sites["pos"], build, "sites"
        )
    )
    chosen = calls.select_most_extreme(segment, site, np.ones_like(site), len(distinct_sites))
    return {**{name: distinct_sites[name] for name in distinct_sites.column_names}, **calls.get_state_columns(chosen)}


@table_function(
    "copy number",
    "sample_id VARCHAR, gii DOUBLE, gained_fraction DOUBLE, lost_fraction DOUBLE, n_segments BIGINT, called_bp BIGINT",
)
def genomic_instability(
    *,
    source: pa.Table = rows("segments", columns=CALL_COLUMNS),
    log_ratios: Matrix | None = matrix("log_ratios", optional=True),
) -> Columns:
    """The genomic instability index: the fraction of called bases that is not neutral. One row per sample.

    Arguments:
        source: segments, which are called as `segment_states` does by default, or a saved result of it
        log_ratios: the markers that give the noise of samples whose segments have no `noise_sd`

    Paper: Gao et al. 2018

    Example:
        SELECT tissue, avg(gii) FROM genomic_instability() JOIN samples USING (sample_id) GROUP BY tissue;
    """
    calls = SegmentCalls.from_table(source, log_ratios)
    called, gained, lost = (
        np.bincount(calls.sample, calls.length_bp * mask)
        for mask in (~np.isnan(calls.codes), calls.codes > 0, calls.codes < 0)
    )
    denominator = np.where(called > 0, called, np.nan)
    return {
        "sample_id": calls.samples,
        "gii": (gained + lost) / denominator,
        "gained_fraction": gained / denominator,
        "lost_fraction": lost / denominator,
        "n_segments": np.bincount(calls.sample),
        "called_bp": called.astype(np.int64),
    }
