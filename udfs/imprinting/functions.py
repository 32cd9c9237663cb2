"""SQL functions that detect imprinting."""

from typing import Annotated, Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from epiduck.common.arrays import Columns, to_arrow
from epiduck.common.messages import notify
from epiduck.genomics.design import select_cohort
from epiduck.genomics.matrix import Matrix
from epiduck.genomics.sheets import get_column, has_column, normalise_level
from epiduck.udfs.core import Count, Probability, Range, matrix, rows, table_function
from epiduck.udfs.imprinting.design import SiteDesign
from epiduck.udfs.stats.adjustment import adjust_p_values
lazy from epiduck.udfs.imprinting.detection import NOT_A_SNP, DetectionSettings, detect_imprinting
lazy from epiduck.udfs.imprinting.snps import SnpSet

type Method = Literal["default", "paper"]
type Sites = Literal["all", "heterozygous"]
type Rate = Annotated[float, Range(0, 0.49)]

SITE = "chrom VARCHAR, pos BIGINT, ref VARCHAR, alt VARCHAR"
GENOTYPING_ERROR = 0.02
_MIN_SAMPLES = 30


@table_function(
    "imprinting",
    f"""{SITE}, n_samples BIGINT, ref_freq DOUBLE, error_rate DOUBLE, i_hat DOUBLE, lrt DOUBLE, p_value DOUBLE,
    q_value DOUBLE, median_imprinting DOUBLE, imprinted BOOLEAN, note VARCHAR, p_paper DOUBLE, gof DOUBLE,
    symmetry_p DOUBLE, inbreeding DOUBLE, median_coverage DOUBLE, n_third_allele BIGINT, pooled_error_rate DOUBLE,
    pooled_inbreeding DOUBLE, overdispersion DOUBLE, gof_beta_binomial DOUBLE, build VARCHAR""",
)
def imprinting(
    factor: str,
    level: str,
    *,
    sheet: pa.Table = rows("samples"),
    source: Matrix = matrix("allele_counts"),
    method: Method = "default",
    sites: Sites | None = None,
    min_samples: Count = _MIN_SAMPLES,
    min_coverage: Annotated[float, Range(0)] = 4,
    min_minor_reads: Rate = 0.1,
    min_maf: Rate = 0.15,
    max_error_rate: Probability = 0.035,
    min_symmetry_p: Probability | None = None,
    min_fit: float | None = None,
    min_i: Annotated[float, Range(0, 0.99)] = 0.6,
    min_median_imprinting: Annotated[float, Range(-1, 1)] = 0.8,
    fdr: Probability = 0.05,
    error_rate: Rate | None = None,
    inbreeding: Annotated[float, Range(-1, 0.99)] | None = None,
    genotyping_error: Rate = GENOTYPING_ERROR,
) -> Columns:
    """Find imprinted SNPs in RNA allele counts, without genotypes. One row per SNP.

    Heterozygotes express one allele at an imprinted SNP, so fewer are seen than Hardy–Weinberg expects. `i_hat`
    is the degree of imprinting, from 0 to 1. `p_value` tests i > `min_i` in a beta-binomial mixture, which is fitted
    to every SNP that is not clearly biallelic (`overdispersion`, `gof_beta_binomial`). `lrt`, `p_paper` and `gof` are
    the paper's binomial test of i > 0 and fit, which fail on overdispersed counts. A SNP that fails a filter,
    or lies on a sex chromosome, chrM or in the HLA region, has a `note` and no `p_value`.

    All rows of a position make one SNP: its reference allele against the most frequent other. Samples that carry a
    third allele are excluded (`n_third_allele`), and only a subject's deepest sample is used.

    Arguments:
        method: 'paper' uses the binomial mixture alone, and puts `p_paper` in `p_value`
        sites: whether samples are listed at 'all' sites or only where 'heterozygous'; NULL for what ingest recorded
        min_samples: the minimum number of samples with reads
        min_coverage: the minimum median depth
        min_minor_reads: the minor allele must have more than this share of all reads
        min_maf: its estimated frequency must be above this
        max_error_rate: the maximum error rate estimated at the SNP itself
        min_symmetry_p: the symmetry test's p must be above this; NULL for 0.05, or 0.001 at heterozygous sites
        min_fit: either mixture's fit must be above this; NULL for 0.8 (the paper has 1.2), or 0 at heterozygous sites
        min_i: the minimum `i_hat` of a call, and the bound that `p_value` tests
        min_median_imprinting: the minimum `median_imprinting` of a call
        fdr: the maximum `q_value` of a call
        error_rate: the sequencing error rate, instead of the pooled estimate
        inbreeding: the inbreeding coefficient, instead of the pooled estimate
        genotyping_error: the share of homozygotes among sites listed as heterozygous

    Paper: Goovaerts et al. 2018

    Example:
        SELECT chrom, pos, i_hat, q_value FROM imprinting('tissue', 'normal') WHERE imprinted ORDER BY q_value LIMIT 5;
    """
    settings = DetectionSettings(
        SiteDesign.from_source(source, sites, genotyping_error),
        method == "paper",
        min_samples,
        min_coverage,
        min_minor_reads,
        min_maf,
        max_error_rate,
        min_symmetry_p,
        min_fit,
        min_i,
        min_median_imprinting,
        fdr,
        error_rate,
        inbreeding,
    )
    cohort = select_cohort(sheet, source, factor, level).select_tissue()
    if len(cohort.samples) < min_samples:
        notify(f"Only {len(cohort.samples)} samples have {factor} = {level!r}, and min_samples is {min_samples}.")
    return detect_imprinting(SnpSet.from_matrix(cohort.select_samples(source)), cohort.subjects, settings)


@table_function(
    "imprinting",
    f"""{SITE}, i_hat_discovery DOUBLE, n_samples BIGINT, i_hat DOUBLE, p_value DOUBLE, q_value DOUBLE,
    median_imprinting DOUBLE, replicated BOOLEAN, note VARCHAR, build VARCHAR""",
)
def replicate_imprinting(
    factor: str,
    level: str,
    *,
    imprinted: pa.Table = rows("imprinted_snps"),
    sheet: pa.Table = rows("samples"),
    source: Matrix = matrix("allele_counts"),
    method: Method = "default",
    sites: Sites | None = None,
    min_samples: Count = _MIN_SAMPLES,
    min_median_imprinting: Annotated[float, Range(-1, 1)] = 0.4,
    fdr: Probability = 0.05,
) -> Columns:
    """Test the imprinted SNPs of one cohort in another. One row per imprinted SNP.

    The filters are those of `imprinting()`, with the paper's lower threshold for median imprinting, and `q_value` is
    adjusted over these SNPs alone. `replicated` is NULL where the second cohort cannot test the SNP.

    Arguments:
        imprinted: a saved result of `imprinting()` in the first cohort
        method: as in `imprinting()`
        sites: as in `imprinting()`, for the second cohort
        min_samples: the minimum number of samples with reads
        min_median_imprinting: the minimum `median_imprinting` that replicates
        fdr: the maximum `q_value` that replicates

    Paper: Goovaerts et al. 2018

    Example:
        SELECT replicated, count(*) FROM replicate_imprinting('tissue', 'adjacent') GROUP BY replicated;
    """
    called = select_imprinted_rows(imprinted)
    discovery_snps = SnpSet.from_result(source, called)
    options = {"min_samples": min_samples, "min_median_imprinting": min_median_imprinting, "fdr": 1}
    second = run_imprinting(factor, level, sheet=sheet, source=source, method=method, sites=sites, **options)
    numbered = discovery_snps.keys.append_column("row", pa.array(np.arange(len(called))))
    second = second.filter(pc.not_equal(second["note"].fill_null(""), NOT_A_SNP))
    result = numbered.join(second, ["chrom", "pos"], right_suffix="_second").sort_by("row")

    def is_same_allele(first: str, other: str) -> Any:
        return np.asarray(pc.equal(*(pc.utf8_upper(result[name]) for name in (first, other))).fill_null(False))

    alleles_match = (is_same_allele("ref", "ref_second") & is_same_allele("alt", "alt_second")) | (
        is_same_allele("ref", "alt_second") & is_same_allele("alt", "ref_second")
    )
    p_value = np.where(alleles_match, result["p_value"].to_numpy(), np.nan)
    q_value = adjust_p_values(p_value)
    mismatch_notes = np.where(result["n_samples"].is_null(), f"not in {source.name}", f"other alleles in {source.name}")
    return {
        **discovery_snps.columns,
        **{name: pc.if_else(alleles_match, result[name], None) for name in ("n_samples", "i_hat", "median_imprinting")},
        "i_hat_discovery": get_column(called, "i_hat", "imprinted"),
        "p_value": p_value,
        "q_value": q_value,
        "replicated": pa.array(
            np.asarray(result["imprinted"].fill_null(False)) & (q_value <= fdr), mask=np.isnan(p_value)
        ),
        "note": pc.if_else(alleles_match, result["note"], pa.array(mismatch_notes, pa.string())),
        "build": source.attributes["build"],
    }


@table_function("imprinting", "tissue VARCHAR")
def imprinting_controls(*, sheet: pa.Table = rows("samples"), source: Matrix = matrix("allele_counts")) -> Columns:
    """The tissue that the imprinting views use as controls. One row.

    It is 'normal', unless fewer than 30 normal samples have allele counts and more 'adjacent' ones do, as in TCGA.

    Example:
        FROM imprinting_controls();
    """
    counted = set(source.samples)
    ids, tissues = get_column(sheet, "sample_id").cast(pa.string()).to_pylist(), get_column(sheet, "tissue").to_pylist()
    levels = [normalise_level(tissue) for sample, tissue in zip(ids, tissues, strict=True) if sample in counted]
    normal, adjacent = levels.count("normal"), levels.count("adjacent")
    return {"tissue": "adjacent" if normal < min(adjacent, _MIN_SAMPLES) else "normal"}


def run_imprinting(factor: str, level: str, **options: Any) -> pa.Table:
    """Run `imprinting()` and return its result as an Arrow table."""
    result = imprinting(factor, level, **options)
    build = pa.repeat(pa.scalar(result["build"], pa.string()), len(result["pos"]))
    return pa.table({name: build if name == "build" else to_arrow(values) for name, values in result.items()})


def select_imprinted_rows(result: pa.Table) -> pa.Table:
    """Return the rows of `result` where `imprinted` is true (all, without that column), sorted by position."""
    if has_column(result, "imprinted"):
        result = result.filter(get_column(result, "imprinted").cast(pa.bool_()))
    positions = pa.table({name: get_column(result, name, "imprinted") for name in ("chrom", "pos")})
    return result.take(pc.sort_indices(positions, [("chrom", "ascending"), ("pos", "ascending")]))
