"""Segmentation in SQL."""

from functools import partial
from typing import Annotated

from epiduck.common.arrays import Columns
from epiduck.genomics.matrix import Matrix
from epiduck.udfs.copy_number.profiles import segment_samples
from epiduck.udfs.core import Count, Positive, Range, matrix, table_function
lazy from epiduck.udfs.copy_number.cbs import find_cbs_breakpoints
lazy from epiduck.udfs.copy_number.penalised import find_penalised_breakpoints

SEGMENT_SCHEMA = (
    "sample_id VARCHAR, chrom VARCHAR, start_pos BIGINT, end_pos BIGINT, n_markers BIGINT, seg_mean DOUBLE, "
    "build VARCHAR"
)


@table_function("copy number", f"{SEGMENT_SCHEMA}, noise_sd DOUBLE")
def segment_cbs(
    *,
    source: Matrix = matrix("log_ratios"),
    alpha: Annotated[float, Range(0, 0.5, low_included=False)] = 0.01,
    permutations: Count = 10_000,
    min_width: Annotated[int, Range(2, 25)] = 2,
    undo_sd: Positive | None = None,
    smooth: bool = False,
    seed: int = 1,
) -> Columns:
    """Circular binary segmentation of log ratios. One row per segment.

    The defaults are those of DNAcopy's `segment`. conumee uses `alpha := 0.001, permutations := 50000,
    min_width := 5, undo_sd := 2.2`. A segment runs from its first marker to its last, and missing or infinite
    values are skipped. A sample's segments depend on its own values and the arguments alone. `noise_sd` is
    the SD of the sample's markers, from which later steps set its thresholds.

    Arguments:
        alpha: the significance level at which a split is accepted
        permutations: the maximum per test; a test stops early once its outcome is decided
        min_width: the minimum number of markers in a changed segment
        undo_sd: merge neighbours whose medians differ by fewer than this many SDs of the sample's noise
        smooth: first shrink single outliers, as DNAcopy's `smooth.CNA` does; means are then of the smoothed values

    Paper: Olshen et al. 2004; Venkatraman and Olshen 2007

    Example:
        FROM segment_cbs() WHERE abs(seg_mean) > 0.2 ORDER BY sample_id, chrom, start_pos LIMIT 5;
    """
    return segment_samples(
        source,
        partial(
            find_cbs_breakpoints,
            alpha=alpha,
            permutations=permutations,
            min_width=min_width,
            undo_sd=undo_sd,
            seed=seed,
        ),
        smooth,
    )


@table_function("copy number", f"{SEGMENT_SCHEMA}, noise_sd DOUBLE")
def segment_penalised(
    *, source: Matrix = matrix("log_ratios"), penalty: Positive = 2.0, min_width: Count = 2, smooth: bool = False
) -> Columns:
    """The least-squares segmentation of log ratios under a penalty per breakpoint. One row per segment.

    An alternative to `segment_cbs`, with the same columns. The optimum is exact and deterministic.

    Arguments:
        penalty: the cost of a breakpoint, in units of the sample's noise variance × log(its markers)
        min_width: the minimum number of markers in a segment
        smooth: first shrink single outliers, as DNAcopy's `smooth.CNA` does; means are then of the smoothed values

    Paper: Maidstone et al. 2017

    Example:
        FROM segment_penalised() WHERE abs(seg_mean) > 0.2 ORDER BY sample_id, chrom, start_pos LIMIT 5;
    """
    return segment_samples(source, partial(find_penalised_breakpoints, penalty=penalty, min_width=min_width), smooth)
