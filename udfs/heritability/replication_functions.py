"""SQL functions that test marks in matched cases and controls, and against nearby genotypes."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from epiduck.common.arrays import Columns, Floats, to_floats
from epiduck.common.messages import EpiduckError
from epiduck.common.parallel import split_range
from epiduck.genomics.design import select_cohort, select_comparison
from epiduck.genomics.matrix import Matrix
from epiduck.genomics.sheets import get_column, require_same_build
from epiduck.udfs.core import matrix, rows, table_function
from epiduck.udfs.heritability.functions import TOPIC, Distance, Frequency
from epiduck.udfs.heritability.inputs import (
    SamplesByPerson,
    append_absent_probes,
    get_subject_ids,
    lookup_probe_rows,
    resolve_sheet,
    select_probes,
)
from epiduck.udfs.stats.adjustment import adjust_p_values
lazy from epiduck.udfs.heritability.replication import (
    MatchedSets,
    assign_subtypes,
    compute_unrelated_carrier_probabilities,
    fit_by_peak,
    fit_by_subtype,
)
lazy from epiduck.udfs.intervals.index import IntervalIndex, Intervals
lazy from epiduck.udfs.stats.regression.fitting import LINEAR, RegressionDesign, RegressionFits

_PARAMETERS = ("mu0_mendel", "sd0_mendel", "mu1_mendel", "sd1_mendel")
_ODDS = "odds_ratio DOUBLE, ci_low DOUBLE, ci_high DOUBLE, p_value DOUBLE"
_BY_PEAK = (
    "probe_id VARCHAR, peak BIGINT, is_reference BOOLEAN, beta_low DOUBLE, beta_high DOUBLE, n_cases BIGINT, "
    f"n_controls BIGINT, {_ODDS}, p_overall DOUBLE, note VARCHAR"
)
_BY_SUBTYPE = f"probe_id VARCHAR, subtype VARCHAR, n_cases BIGINT, {_ODDS}, p_heterogeneity DOUBLE, note VARCHAR"


@table_function(
    TOPIC, f"probe_id VARCHAR, n BIGINT, n_cases BIGINT, {_ODDS}, p_wald DOUBLE, q_value DOUBLE, note VARCHAR"
)
def mark_replication(
    factor: str,
    case_level: str,
    control_level: str,
    matched_by: str,
    *,
    marks: pa.Table | None = rows(None, columns=["probe_id"]),
    probe_ids: Sequence[str] | None = None,
    covariates: Sequence[str] = (),
    sheet: pa.Table = rows("samples"),
    source: Matrix = matrix("methylation"),
) -> Columns:
    """The odds ratio per sd of the M-value in matched sets, by conditional logistic regression. One row per probe.

    The sd is that of cases and controls together. `p_value` is the likelihood ratio test, and limits are 95% Wald.

    Arguments:
        matched_by: the column of the sheet that names each sample's pair or set
        marks: a relation whose probe_ids are tested, such as heritable_risk_marks; by default all probes are
        probe_ids: the same, as a list
        covariates: columns of the sheet, such as smoking or cell fractions

    Paper: Joo et al. 2018

    Example:
        FROM mark_replication('status', 'case', 'control', 'pair', sheet := 'pairs', source := 'pair_methylation')
        ORDER BY p_value LIMIT 5;
    """
    groups = select_comparison(sheet, source, factor, case_level, control_level, covariates)
    sets = MatchedSets.from_comparison(groups, matched_by, covariates)
    selected, absent = select_probes(groups.select_samples(source), probe_ids, marks)
    fits = RegressionFits.from_parts(
        list(selected.map(lambda _, block: sets.fit_per_sd(block), "m_value", label="Fitting"))
    ).to_columns()
    result = {**fits, **selected.keys, "n_cases": fits["events"], "q_value": adjust_p_values(fits["p_value"])}
    return append_absent_probes(result, absent, source)  # type: ignore[no-any-return]


@table_function(
    TOPIC,
    f"probe_id VARCHAR, n BIGINT, n_cases BIGINT, carrier_share DOUBLE, {_ODDS}, p_wald DOUBLE, q_value DOUBLE, "
    "note VARCHAR",
)
def replicate_carriers(
    factor: str,
    case_level: str,
    control_level: str,
    matched_by: str,
    fits: pa.Table = rows(columns=["probe_id", *_PARAMETERS]),
    *,
    marks: pa.Table | None = rows(None, columns=["probe_id"]),
    probe_ids: Sequence[str] | None = None,
    covariates: Sequence[str] = (),
    method: Literal["default", "paper"] = "default",
    allele_frequency: Frequency = 0.01,
    sheet: pa.Table = rows("samples"),
    source: Matrix = matrix("methylation"),
) -> Columns:
    """The odds ratio of carriers against non-carriers of each mark, in matched sets. One row per probe.

    This is `mark_replication()` with each person's carrier probability in place of the M-value. The two groups are
    those fitted in the families. A shift of the platform, the spread and the carrier rate are estimated in this
    cohort, without using case status. `carrier_share` is the mean probability.

    Arguments:
        matched_by: the column of the sheet that names each sample's pair or set
        fits: a saved heritable_marks()
        marks: a relation whose probe_ids are tested, such as heritable_risk_marks; by default those of `fits` are
        probe_ids: the same, as a list
        covariates: columns of the sheet, such as smoking or cell fractions
        method: 'paper' uses the families' parameters unchanged, and the prior of a founder
        allele_frequency: as in heritable_marks()

    Paper: Joo et al. 2018

    Example:
        WITH fitted AS (FROM heritable_marks(probe_ids := ['cg00000008']))
        FROM replicate_carriers(
            'status', 'case', 'control', 'pair', 'fitted', sheet := 'pairs', source := 'pair_methylation'
        );
    """
    groups = select_comparison(sheet, source, factor, case_level, control_level, covariates)
    sets = MatchedSets.from_comparison(groups, matched_by, covariates)
    requested = fits if marks is None and probe_ids is None else marks
    selected, absent = select_probes(groups.select_samples(source), probe_ids, requested)
    fitted = lookup_probe_rows(selected.keys["probe_id"].combine_chunks(), fits, "fits")
    parameters = np.column_stack([to_floats(get_column(fitted, name, "fits")) for name in _PARAMETERS])
    if (parameters[:, 1::2] <= 0).any():
        raise EpiduckError("fits has an sd0_mendel or sd1_mendel that is not positive.")
    prior, carrier_share = 2 * allele_frequency / (1 + allele_frequency), np.full(len(parameters), np.nan)

    def fit_block(block_rows: slice, block: Floats) -> RegressionFits:
        block = sets.mask_excluded(block)
        for index, probe_parameters in enumerate(parameters[block_rows]):
            block[index] = compute_unrelated_carrier_probabilities(
                block[index], probe_parameters, prior, method != "paper"
            )
        carrier_share[block_rows] = np.ma.masked_invalid(block).mean(axis=1).filled(np.nan)
        # Rounding makes the probabilities constant where nobody is a carrier, so that no odds ratio is estimated.
        return sets.design.fit_features(block.round(4))

    result = RegressionFits.from_parts(list(selected.map(fit_block, "m_value", label="Fitting"))).to_columns()
    result |= {
        **selected.keys,
        "n_cases": result["events"],
        "carrier_share": carrier_share,
        "q_value": adjust_p_values(result["p_value"]),
        "note": pc.if_else(np.isnan(parameters).any(axis=1), "no parameters in fits", result["note"]),
    }
    return append_absent_probes(result, absent, source)  # type: ignore[no-any-return]


@table_function(TOPIC, _BY_PEAK)
def mark_replication_by_peak(
    factor: str,
    case_level: str,
    control_level: str,
    matched_by: str,
    *,
    marks: pa.Table | None = rows(None, columns=["probe_id"]),
    probe_ids: Sequence[str] | None = None,
    cuts: Sequence[float] | None = None,
    covariates: Sequence[str] = (),
    sheet: pa.Table = rows("samples"),
    source: Matrix = matrix("methylation"),
) -> Columns:
    """The odds ratio of each peak of a mark's distribution against its largest peak. One row per probe and peak.

    Up to three peaks are found without using case status, and numbered from the least methylated.
    `p_overall` is the likelihood ratio test of all peaks together.

    Arguments:
        matched_by: the column of the sheet that names each sample's pair or set
        marks: a relation whose probe_ids are tested, such as heritable_risk_marks; by default all probes are
        probe_ids: the same, as a list
        cuts: β values that separate the peaks, instead of the estimated ones
        covariates: columns of the sheet, such as smoking or cell fractions

    Paper: Joo et al. 2018

    Example:
        FROM mark_replication_by_peak(
            'status', 'case', 'control', 'pair', probe_ids := ['cg00000008'],
            sheet := 'pairs', source := 'pair_methylation'
        );
    """
    if not all(0 < cut < 1 for cut in cuts or ()):
        raise EpiduckError("cuts are β values, so each must lie between 0 and 1.")
    groups = select_comparison(sheet, source, factor, case_level, control_level, covariates)
    sets = MatchedSets.from_comparison(groups, matched_by, covariates)
    selected, absent = select_probes(groups.select_samples(source), probe_ids, marks)
    return _collect_probe_rows(
        selected, absent, _BY_PEAK, lambda m, beta: fit_by_peak(sets, sets.mask_excluded(m[None])[0], beta, cuts)
    )


@table_function(TOPIC, _BY_SUBTYPE)
def mark_heterogeneity(
    factor: str,
    case_level: str,
    control_level: str,
    matched_by: str,
    subtype: str,
    *,
    marks: pa.Table | None = rows(None, columns=["probe_id"]),
    probe_ids: Sequence[str] | None = None,
    covariates: Sequence[str] = (),
    sheet: pa.Table = rows("samples"),
    source: Matrix = matrix("methylation"),
) -> Columns:
    """The odds ratio per sd for each subtype of case, and whether they differ. One row per probe and subtype.

    Controls take the subtype of their set's case. Sets whose case has none are excluded. `p_heterogeneity` is
    the likelihood ratio test against one odds ratio for all.

    Arguments:
        matched_by: the column of the sheet that names each sample's pair or set
        subtype: the column of the sheet that classifies the cases, such as ER status
        marks: a relation whose probe_ids are tested, such as heritable_risk_marks; by default all probes are
        probe_ids: the same, as a list
        covariates: columns of the sheet, such as smoking or cell fractions

    Paper: Joo et al. 2018

    Example:
        FROM mark_heterogeneity(
            'status', 'case', 'control', 'pair', 'er_status', sheet := 'pairs', source := 'pair_methylation'
        ) ORDER BY p_heterogeneity, subtype LIMIT 4;
    """
    groups = select_comparison(sheet, source, factor, case_level, control_level, covariates)
    sets = MatchedSets.from_comparison(groups, matched_by, covariates)
    subtypes = assign_subtypes(sets, get_column(groups.sheet, subtype), subtype)
    selected, absent = select_probes(groups.select_samples(source), probe_ids, marks)
    return _collect_probe_rows(
        selected, absent, _BY_SUBTYPE, lambda m, _: fit_by_subtype(sets, sets.mask_excluded(m[None])[0], *subtypes)
    )


def _collect_probe_rows(
    source: Matrix, absent: list[str], columns: str, function: Callable[[Floats, Floats], list[dict[str, Any]]]
) -> Columns:
    """Apply a function to each probe's M and β values, and concatenate the rows that it returns."""
    blocks = source.map(
        lambda _, m, beta: list(map(function, m, beta, strict=True)), "m_value", "beta", label="Fitting", block_rows=64
    )
    rows_by_probe = zip(
        source.keys["probe_id"].to_pylist(), (result for block in blocks for result in block), strict=True
    )
    result = [{**row, "probe_id": probe} for probe, probe_rows in rows_by_probe for row in probe_rows]
    names = [declared.split()[0] for declared in columns.split(", ")]
    return append_absent_probes({name: [row.get(name) for row in result] for name in names}, absent, source)  # type: ignore[no-any-return]


@table_function(
    TOPIC,
    "probe_id VARCHAR, chrom VARCHAR, pos BIGINT, ref VARCHAR, alt VARCHAR, distance_bp BIGINT, n BIGINT, "
    "estimate DOUBLE, std_error DOUBLE, r_squared DOUBLE, p_value DOUBLE, q_value DOUBLE, note VARCHAR",
)
def genotype_methylation(
    *,
    marks: pa.Table | None = rows(None, columns=["probe_id"]),
    probe_ids: Sequence[str] | None = None,
    window_bp: Distance = 1000,
    covariates: Sequence[str] = (),
    sheet: pa.Table = rows("samples"),
    source: Matrix = matrix("methylation"),
    genotypes: Matrix = matrix("genotypes"),
    probes: pa.Table = rows("probes", columns=["probe_id", "chrom", "pos", "build"]),
) -> Columns:
    """The change in β per allele of each variant near a probe, by linear regression. One row per probe and variant.

    Dosages are rounded to allele counts. Samples are joined by subject, and one subject of each family is used.
    A probe that was requested by name and has no variant nearby keeps one row.

    Arguments:
        marks: a relation whose probe_ids are tested, such as heritable_risk_marks; by default all probes are
        probe_ids: the same, as a list
        window_bp: the maximum distance between probe and variant
        covariates: columns of the sheet
        genotypes: a relation with the columns of genotypes
        probes: the annotation, with probe_id, chrom and pos

    Paper: Joo et al. 2018

    Example:
        FROM genotype_methylation(sheet := 'pairs', source := 'pair_methylation', genotypes := 'pair_genotypes')
        ORDER BY p_value LIMIT 5;
    """
    if not len(probes):
        raise EpiduckError("There is no probes table to give probe positions. Ingest probes first.")
    measured, genotyped = _select_common_subjects(resolve_sheet(sheet, source, genotypes), source, genotypes)
    selected, absent = select_probes(measured.cohort.select_samples(source), probe_ids, marks)
    ids = selected.keys["probe_id"].combine_chunks()
    positions = Intervals.from_table(lookup_probe_rows(ids, probes, "probes"), "probes")
    require_same_build(probes=positions.build, **{genotypes.name: genotypes.attributes.get("build")})
    windows = Intervals(positions.chrom, np.maximum(positions.starts - window_bp, 1), positions.ends + window_bp)
    sites = Intervals.from_table(genotypes.features)
    probe, variant = IntervalIndex(sites).find_overlaps(windows)
    genotypes, terms = (
        genotyped.cohort.select_samples(genotypes),
        measured.cohort.build_covariates(covariates)[1][measured.starts],
    )
    people, parts = len(terms), []
    for run in split_range(len(probe), max(2**20 // people, 1)) or [slice(0)]:
        beta = measured.average_replicates(_load_rows(selected, probe[run], "beta")).ravel()
        alleles = np.rint(genotyped.average_replicates(_load_rows(genotypes, variant[run], "dosage"))).ravel()
        count = len(probe[run])
        design = RegressionDesign.from_arrays(
            LINEAR, alleles, np.tile(terms, (count, 1)), group=np.repeat(np.arange(count), people)
        )
        parts.append(design.fit_groups(beta, count))
    fits = RegressionFits.from_parts(parts).to_columns()
    result = {
        **fits,
        **{name: values.take(variant) for name, values in genotypes.keys.items()},
        "probe_id": ids.take(probe),
    }
    result |= {
        "distance_bp": np.abs(sites.starts[variant] - positions.starts[probe]),
        "q_value": adjust_p_values(fits["p_value"]),
    }
    table = append_absent_probes(result, absent, source)
    unmatched_ids = ids.take(
        np.setdiff1d(np.arange(len(ids)), probe) if marks is not None or probe_ids else np.empty(0, int)
    )
    reason = f"no position, or no variant within {window_bp:,} bp"
    extra = pa.table({"probe_id": unmatched_ids, "note": pa.repeat(reason, len(unmatched_ids))})
    return pa.concat_tables([table, extra], promote_options="permissive")  # type: ignore[no-any-return]


def _load_rows(source: Matrix, indices: np.ndarray, value: str) -> Floats:
    distinct, inverse = np.unique(indices, return_inverse=True)
    return source.take_features(distinct).load(value)[inverse]


def _select_common_subjects(sheet: pa.Table, *sources: Matrix) -> list[SamplesByPerson]:
    """Return each source's samples of the subjects common to all `sources`."""
    samples = get_column(sheet, "sample_id").cast(pa.string()).to_pylist()
    cohorts = [
        select_cohort(sheet.filter(np.isin(samples, source.samples)), source).select_tissue()
        for source in sources
        if np.isin(samples, source.samples).any()
    ]
    common = (
        sorted(set.intersection(*(set(get_subject_ids(cohort.sheet)) for cohort in cohorts)))
        if len(cohorts) == len(sources)
        else []
    )
    if not common:
        raise EpiduckError(f"No subject of the sheet is in both {' and '.join(source.name for source in sources)}.")
    first = cohorts[0].take(np.isin(get_subject_ids(cohorts[0].sheet), common))
    if first.kinship is not None:
        common = sorted(set(get_subject_ids(first.select_independent().sheet)))
    cohorts = [cohort.take(np.isin(get_subject_ids(cohort.sheet), common)) for cohort in cohorts]
    return [
        SamplesByPerson.from_cohort(cohort, np.searchsorted(common, get_subject_ids(cohort.sheet)))
        for cohort in cohorts
    ]
