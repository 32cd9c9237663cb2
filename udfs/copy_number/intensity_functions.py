"""From array intensities to log ratios and bins, for the macros `copy_number_bins` and `probe_log_ratios`."""

from typing import Annotated, Literal

import numpy as np
import pyarrow as pa

from epiduck.common.arrays import Columns
from epiduck.common.messages import EpiduckError
from epiduck.common.parallel import split_range
from epiduck.genomics.matrix import Matrix
from epiduck.genomics.sheets import require_same_build
from epiduck.udfs.copy_number.bins import make_bins
from epiduck.udfs.copy_number.noise import estimate_neutral_level
from epiduck.udfs.copy_number.ratios import AUTOSOME, RatioModel, UsableProbes
from epiduck.udfs.core import Count, Integers, Range, matrix, rows, scalar, table_function
from epiduck.udfs.core.streaming import STREAM_COLUMNS, open_stream, put_in_first_row, read_stream
from epiduck.udfs.intervals.index import Intervals

type RatioMethod = Literal["regression", "paper"]
_PROBE_COLUMNS = ("probe_id", "chrom", "pos", "build")
_INTERVAL_COLUMNS = ("chrom", "start_pos", "end_pos", "build")
# The maximum number of ratios in memory. A bin's probes are scattered, so each batch rereads the array.
_BATCH_CELLS = 2**27


@table_function(
    "copy number",
    "chrom VARCHAR, start_pos BIGINT, end_pos BIGINT, n_probes BIGINT, build VARCHAR, ratios DOUBLE[], "
    "shifts DOUBLE[], samples VARCHAR[]",
)
def _bin_lists(
    factor: str,
    level: str,
    method: RatioMethod,
    sex_chromosomes: bool,
    bin_bp: Annotated[int, Range(1000)],
    min_probes: Count,
    max_bin_bp: Count,
    sheet: pa.Table = rows(),
    probes: pa.Table = rows(columns=_PROBE_COLUMNS),
    gaps: pa.Table | None = rows(None, columns=_INTERVAL_COLUMNS),
    excluded: pa.Table | None = rows(None, columns=_INTERVAL_COLUMNS),
    source: Matrix = matrix("intensities"),
) -> Columns:
    """Each bin's ratios as a list over the samples. As long rows they would take ten times the memory."""
    usable_probes = UsableProbes.from_manifest(source, probes, sex_chromosomes)
    tables_by_argument = {"gaps": gaps, "exclude": excluded}
    excluded_intervals = [
        Intervals.from_table(table, name) for name, table in tables_by_argument.items() if table is not None
    ]
    require_same_build(
        probes=usable_probes.build, **{intervals.name: intervals.build for intervals in excluded_intervals}
    )
    order = np.argsort(usable_probes.chrom << 40 | usable_probes.pos)
    bins = make_bins(
        usable_probes.names,
        usable_probes.chrom[order],
        usable_probes.pos[order],
        excluded_intervals,
        bin_bp,
        min_probes,
        max_bin_bp,
    )
    autosomal = usable_probes.chrom_class[order[bins.first_probe]] == AUTOSOME
    if not autosomal.any():
        raise EpiduckError(f"No bin has {min_probes} probes within {max_bin_bp:,} bases. Lower min_probes.")
    ratios = RatioModel.fit_samples(usable_probes, sheet, factor, level, method == "regression")
    medians, output_rows = np.empty((len(bins.chrom), len(source.samples))), np.argsort(order)
    for batch in split_range(len(source.samples), max(_BATCH_CELLS // len(order), 1)):
        medians[:, batch] = bins.compute_medians(ratios.compute_for_samples(batch, output_rows))
    shifts = [estimate_neutral_level(sample_medians[autosomal]) for sample_medians in medians.T]
    medians -= shifts
    return {
        "chrom": pa.array(usable_probes.names).take(bins.chrom),
        "start_pos": bins.starts,
        "end_pos": bins.ends,
        "n_probes": bins.n_probes,
        "build": usable_probes.build,
        "ratios": medians,
        "shifts": put_in_first_row(shifts, len(medians)),
        "samples": put_in_first_row(source.samples, len(medians)),
    }


@table_function("copy number", f"probe_id VARCHAR, chrom VARCHAR, pos BIGINT, build VARCHAR, {STREAM_COLUMNS}")
def _probe_ratio_plan(
    factor: str,
    level: str,
    method: RatioMethod,
    sex_chromosomes: bool,
    sheet: pa.Table = rows(),
    probes: pa.Table = rows(columns=_PROBE_COLUMNS),
    source: Matrix = matrix("intensities"),
) -> Columns:
    """The usable probes, once every sample has been fitted to the normals."""
    usable_probes = UsableProbes.from_manifest(source, probes, sex_chromosomes)
    ratios = RatioModel.fit_samples(usable_probes, sheet, factor, level, method == "regression")
    return {
        **usable_probes.source.keys,
        "chrom": pa.array(usable_probes.names).take(usable_probes.chrom),
        "pos": usable_probes.pos,
        "build": usable_probes.build,
        **open_stream(
            lambda probes: {"ratios": ratios.compute_for_probes(probes)}, len(usable_probes.pos), source.samples
        ),
    }


@scalar("copy number", "DOUBLE[]")
def _probe_ratios(token: Integers, feature: Integers) -> pa.Array:
    """A planned probe's ratios, as a list over the samples."""
    return read_stream(token, feature)["ratios"]
