"""Gains and losses in tumours, attenuated in some adjacent tissue, as intensities, log ratios and segments."""

from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from epiduck.demo import cohort
from epiduck.demo.study import Finding, IngestSpec, QueryRunner, Study, write_matrix, write_tsv

# Copy number is planted in steps of this many probes, which is also the spacing of the log ratios' markers.
PROBES_PER_MARKER = 5
N_MARKERS = cohort.N_PROBES // PROBES_PER_MARKER
_MARKERS_PER_CHROMOSOME = N_MARKERS // len(cohort.CHROMOSOMES)
_MARKER_BP = 200_000


def get_marker_slice(chrom: str, start_mb: int, end_mb: int) -> slice:
    first = list(cohort.CHROMOSOMES).index(chrom) * _MARKERS_PER_CHROMOSOME
    return slice(first + start_mb * 1_000_000 // _MARKER_BP, first + end_mb * 1_000_000 // _MARKER_BP)


FIELD_GAIN, FIELD_LOSS = get_marker_slice("chr1", 24, 34), get_marker_slice("chr2", 6, 14)
AMPLICON, DELETION = get_marker_slice("chr17", 18, 22), get_marker_slice("chr3", 10, 13)


@cache
def simulate_log2_ratios() -> np.ndarray:
    """Markers × samples. Two fifths of the patients have the field gain, and a fifth the field loss."""
    rng = np.random.default_rng(60)
    sheet = cohort.simulate_samples()
    tissue = np.asarray(sheet["tissue"])
    tumour, adjacent = tissue == "tumour", tissue == "adjacent"
    subject = np.unique(np.asarray(sheet["subject_id"]), return_inverse=True)[1]
    levels = np.zeros((N_MARKERS, len(sheet)))
    for marker_slice, frequency, log2_shift in ((FIELD_GAIN, 0.4, 0.3), (FIELD_LOSS, 0.2, -0.33)):
        levels[marker_slice] = (
            (rng.random(subject.max() + 1) < frequency)[subject] * log2_shift * (adjacent + 1.9 * tumour)
        )
    levels[AMPLICON, np.asarray(sheet["subtype"].fill_null("")) == "Her2"] = 1.6
    levels[DELETION, tumour & (rng.random(len(sheet)) < 0.12)] = -1.8
    # Any sample may have a private alteration on chr7 or chr11, and tumours have several.
    for sample in np.repeat(np.arange(len(sheet)), np.where(tumour, 3, rng.random(len(sheet)) < 0.08)):
        start = int(rng.integers(2, 26))
        marker_slice = get_marker_slice(str(rng.choice(["chr7", "chr11"])), start, start + int(rng.integers(4, 13)))
        levels[marker_slice, sample] = rng.choice([0.45, -0.55])
    return levels


def _simulate_intensities(ids: pa.ChunkedArray, rng: np.random.Generator) -> pa.Table:
    shape = (cohort.N_PROBES, len(ids))
    log2_total = 13 + rng.normal(0, 0.6, (shape[0], 1)) + rng.normal(0, 0.2, shape[1]) + rng.normal(0, 0.15, shape)
    total = np.exp2(log2_total + np.repeat(simulate_log2_ratios(), PROBES_PER_MARKER, axis=0))
    methylated = total * rng.beta(0.7, 0.7, (shape[0], 1))
    probe, sample = np.divmod(np.arange(total.size), len(ids))
    channels = {"methylated": methylated, "unmethylated": total - methylated}
    keys = {"probe_id": cohort.build_probes()["probe_id"].take(probe), "sample_id": ids.take(sample)}
    return pa.table(keys | {name: values.ravel().astype(np.int32) for name, values in channels.items()})


def _build_segments(ids: pa.ChunkedArray, chrom: pa.ChunkedArray, rng: np.random.Generator) -> dict[str, Any]:
    levels = simulate_log2_ratios().T.ravel()
    first = np.flatnonzero((np.diff(levels, prepend=0) != 0) | (np.arange(len(levels)) % _MARKERS_PER_CHROMOSOME == 0))
    n_markers = np.diff(first, append=len(levels))
    start = first % _MARKERS_PER_CHROMOSOME * _MARKER_BP
    return {
        "ID": ids.take(first // N_MARKERS),
        "chrom": chrom.take(first % N_MARKERS),
        "loc.start": start + 1,
        "loc.end": start + n_markers * _MARKER_BP,
        "num.mark": n_markers,
        "seg.mean": (levels[first] + rng.normal(0, 0.015, len(first))).round(4),
    }


def write_inputs(directory: Path) -> list[IngestSpec]:
    rng = np.random.default_rng(61)
    ids = cohort.simulate_samples()["sample_id"]
    markers = cohort.build_probes().take(np.arange(N_MARKERS) * PROBES_PER_MARKER + PROBES_PER_MARKER // 2)
    ratios = simulate_log2_ratios() + rng.normal(0, 0.08, simulate_log2_ratios().shape)
    ratios = np.where(rng.random(ratios.shape) < 0.005, np.nan, ratios.round(3))
    keys = {"chrom": markers["chrom"], "pos": markers["pos"]}
    pq.write_table(_simulate_intensities(ids, rng), directory / "intensities.parquet")
    build = {"build": cohort.BUILD}
    return [
        IngestSpec("intensities", [directory / "intensities.parquet"]),
        IngestSpec("log-ratios", [write_matrix(directory / "log_ratios.tsv", keys, ids.to_pylist(), ratios)], build),
        IngestSpec(
            "segments", [write_tsv(directory / "segments.seg", _build_segments(ids, markers["chrom"], rng))], build
        ),
    ]


def compute_findings(run_query: QueryRunner) -> list[Finding]:
    [(planted_count, detected_count, extra_count)] = run_query(f"""
        WITH planted AS (FROM segments WHERE start_pos > 1),
             found AS (FROM segment_cbs() QUALIFY start_pos > min(start_pos) OVER (PARTITION BY sample_id, chrom)),
             near AS (
                 FROM planted SEMI JOIN found ON found.sample_id = planted.sample_id AND found.chrom = planted.chrom
                     AND abs(found.start_pos - planted.start_pos) < 2 * {_MARKER_BP})
        SELECT (SELECT count(*) FROM planted), count(*), (SELECT count(*) FROM found) - count(*) FROM near""")
    [(amplified_count, her2_count, false_positive_count)] = run_query("""
        WITH bins AS (FROM copy_number_bins()), cut AS (FROM segment_cbs(source := 'bins')),
             called AS (FROM segment_states(source := 'cut', bins := 'bins')),
             site AS (SELECT 'chr17' AS chrom, 20000000 AS pos)
        SELECT count(*) FILTER (state_code = 2 AND subtype = 'Her2'), count(*) FILTER (subtype = 'Her2'),
               count(*) FILTER (state_code = 2 AND subtype IS DISTINCT FROM 'Her2')
        FROM position_states('site', source := 'called') JOIN samples USING (sample_id)""")
    auc_by_data_type: dict[str, float] = dict(run_query("SELECT data_type, auc FROM methylation_vs_copy_number"))
    return [
        Finding(
            "Breakpoints by CBS",
            f"{detected_count:,} of {planted_count:,} planted, to within a marker, and {extra_count} others",
        ),
        Finding(
            "An amplicon, from array intensities",
            f"in {amplified_count} of the {her2_count} tumours with it, and {false_positive_count} others",
        ),
        Finding(
            "Adjacent against normal tissue",
            f"AUC {auc_by_data_type['copy number']:.2f} by copy number, which half of the patients have changed, "
            f"and {auc_by_data_type['methylation']:.2f} by methylation",
        ),
    ]


STUDY = Study("Copy number", write_inputs, compute_findings, exports=("copy_number_field_defects",))
