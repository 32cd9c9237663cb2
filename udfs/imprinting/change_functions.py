"""SQL functions that compare imprinting between cases and controls."""

from typing import Any

import numpy as np
import pyarrow as pa

from epiduck.common.arrays import Columns, to_floats, to_struct
from epiduck.common.messages import EpiduckError
from epiduck.genomics.design import Comparison, select_comparison
from epiduck.genomics.matrix import Matrix
from epiduck.genomics.sheets import get_column, normalise_level
from epiduck.udfs.core import Count, Probability, matrix, rows, table_function
from epiduck.udfs.imprinting.design import SiteDesign
from epiduck.udfs.imprinting.functions import (
    GENOTYPING_ERROR,
    SITE,
    Method,
    Sites,
    run_imprinting,
    select_imprinted_rows,
)
from epiduck.udfs.stats.adjustment import adjust_p_values
lazy from epiduck.udfs.imprinting import changes

_MIN_PROBABILITY = 0.9


@table_function(
    "imprinting",
    f"""{SITE}, subgroup VARCHAR, ratio_diff DOUBLE, p_value DOUBLE, q_value DOUBLE, changed BOOLEAN, note VARCHAR,
    tested_ratio_diff DOUBLE, n_cases BIGINT, n_controls BIGINT, k_cases BIGINT, k_controls BIGINT, n_loi BIGINT,
    loi_frequency DOUBLE, control_loi_frequency DOUBLE, case_error_rate DOUBLE, control_error_rate DOUBLE,
    build VARCHAR""",
)
def differential_imprinting(
    factor: str,
    case_level: str,
    control_level: str,
    *,
    imprinted: pa.Table | None = rows(None),
    within: str | None = None,
    sheet: pa.Table = rows("samples"),
    source: Matrix = matrix("allele_counts"),
    method: Method = "default",
    sites: Sites | None = None,
    permutations: Count = 10_000,
    min_samples: Count = 10,
    fdr: Probability = 0.1,
    seed: int = 1,
) -> Columns:
    """Test for more biallelic expression in cases. One row per SNP imprinted in controls, and per subgroup if asked.

    A sample's allelic ratio is its smaller count over its larger. `ratio_diff` is the mean of the `k_cases` highest
    ratios in cases less that of the `k_controls` highest in controls, where k is the number of heterozygotes that
    Hardy–Weinberg expects. Ratios depend on depth and on sequencing errors. So the one-sided permutation test first
    adds errors to the controls where `case_error_rate` is above `control_error_rate`, and thins reads until the
    groups' depths match (`tested_ratio_diff`). Labels are permuted between subjects or families, and within one that
    is in both groups. `n_loi` and the two frequencies summarise `loss_of_imprinting()`.

    Arguments:
        imprinted: a saved result of `imprinting()`; NULL to run it on the controls
        within: a column of the sheet, such as 'subtype', whose groups of cases are each compared with all controls
        method: 'paper' permutes the counts as they are, and finds false changes when cases have more reads or errors
        sites: as in `imprinting()`
        permutations: the number of permutations per SNP
        min_samples: the minimum number of cases, and of controls, with reads
        fdr: the maximum `q_value` of a SNP that is `changed`

    Paper: Goovaerts et al. 2018

    Example:
        SELECT chrom, pos, ratio_diff, q_value, loi_frequency
        FROM differential_imprinting('tissue', 'tumour', 'normal') WHERE changed;
    """
    groups = select_comparison(sheet, source, factor, case_level, control_level)
    subgroups = _split_subgroups(groups, within)
    design = SiteDesign.from_source(source, sites, GENOTYPING_ERROR)
    called = _resolve_imprinted_snps(
        imprinted, factor, control_level, sheet=sheet, source=source, sites=sites, method=method
    )
    permuted = changes.ImprintingPermutationTest(design, method != "paper", permutations, min_samples, seed)
    parts = []
    for name, members in subgroups:
        imprinted_snps = changes.ImprintedSnps.from_calls(called, source, members, design)
        result = permuted.test_snps(
            imprinted_snps, changes.make_allelic_ratio_measure(members.is_case)
        ) | changes.summarise_loss_by_snp(imprinted_snps, _MIN_PROBABILITY)
        result |= {
            "subgroup": name,
            "ratio_diff": result["difference"],
            "tested_ratio_diff": result["tested_difference"],
        }
        parts.append(pa.Table.from_struct_array(to_struct(result, list(result))))
    combined = pa.concat_tables(parts)
    q_value = adjust_p_values(to_floats(combined["p_value"]))
    return {
        **dict(zip(combined.column_names, combined.columns, strict=True)),
        "q_value": q_value,
        "changed": q_value <= fdr,
    }


@table_function(
    "imprinting",
    f"""sample_id VARCHAR, {SITE}, is_case BOOLEAN, ref_count BIGINT, alt_count BIGINT, allelic_ratio DOUBLE,
    likely_heterozygous BOOLEAN, probability DOUBLE, loi BOOLEAN, loi_frequency DOUBLE, build VARCHAR""",
)
def loss_of_imprinting(
    factor: str,
    case_level: str,
    control_level: str,
    *,
    imprinted: pa.Table | None = rows(None),
    sheet: pa.Table = rows("samples"),
    source: Matrix = matrix("allele_counts"),
    sites: Sites | None = None,
    min_probability: Probability = _MIN_PROBABILITY,
) -> Columns:
    """Call the samples that express both alleles of an imprinted SNP. One row per SNP and case or control with reads.

    A sample is a homozygote, a heterozygote imprinted like the controls, or a heterozygote with i of 0.6 or less.
    `probability` is that of the last, so a homozygote is never called, whatever its imprinting. `loi_frequency` is
    the share of the group's heterozygotes that are biallelic, by maximum likelihood. `likely_heterozygous` marks
    the group's highest ratios, as many as Hardy–Weinberg expects heterozygotes, excluding ratios of 0.

    Arguments:
        imprinted: a saved result of `imprinting()`; NULL to run it on the controls
        sites: as in `imprinting()`
        min_probability: the minimum `probability` of a call

    Paper: Goovaerts et al. 2018

    Example:
        SELECT sample_id, count(*) AS n_snps FROM loss_of_imprinting('tissue', 'tumour', 'normal')
        WHERE loi GROUP BY sample_id ORDER BY n_snps DESC, sample_id LIMIT 5;
    """
    groups = select_comparison(sheet, source, factor, case_level, control_level)
    design = SiteDesign.from_source(source, sites, GENOTYPING_ERROR)
    called = _resolve_imprinted_snps(imprinted, factor, control_level, sheet=sheet, source=source, sites=sites)
    result = changes.call_loss_by_sample(
        changes.ImprintedSnps.from_calls(called, source, groups, design), design, min_probability
    )
    return dict(zip(result.column_names, result.columns, strict=True))


@table_function(
    "imprinting",
    f"""{SITE}, log2_fold_change DOUBLE, p_value DOUBLE, q_value DOUBLE, note VARCHAR, n_cases BIGINT,
    n_controls BIGINT, build VARCHAR""",
)
def silenced_allele_expression(
    factor: str,
    case_level: str,
    control_level: str,
    *,
    libraries: pa.Table = rows("library_sizes"),
    imprinted: pa.Table | None = rows(None),
    sheet: pa.Table = rows("samples"),
    source: Matrix = matrix("allele_counts"),
    method: Method = "default",
    sites: Sites | None = None,
    permutations: Count = 10_000,
    min_samples: Count = 10,
    seed: int = 1,
) -> Columns:
    """Test for more reads of the silenced allele in cases. One row per SNP imprinted in controls.

    The allelic ratio also rises when the active allele is silenced. This is the test of
    `differential_imprinting()` on the log2 CPM of the less expressed allele, which rises only on its reactivation.

    Arguments:
        libraries: each sample's `sample_id` and `library_size`; samples without one are excluded
        imprinted: a saved result of `imprinting()`; NULL to run it on the controls
        method: 'paper' does not match the groups' library sizes and error rates
        sites: as in `imprinting()`
        permutations: the number of permutations per SNP
        min_samples: the minimum number of cases, and of controls, with reads

    Paper: Goovaerts et al. 2018

    Example:
        FROM silenced_allele_expression('tissue', 'tumour', 'normal') ORDER BY p_value, chrom, pos LIMIT 5;
    """
    ids = get_column(libraries, "sample_id", "libraries").cast(pa.string()).to_pylist()
    sizes = to_floats(get_column(libraries, "library_size", "libraries"))
    if len(set(ids)) < len(ids):
        raise EpiduckError("libraries has more than one row for a sample_id; remove the duplicates.")
    size = {sample: value for sample, value in zip(ids, sizes, strict=True) if value > 0}
    groups = select_comparison(sheet, sorted(size.keys() & source.samples), factor, case_level, control_level)
    design = SiteDesign.from_source(source, sites, GENOTYPING_ERROR)
    called = _resolve_imprinted_snps(
        imprinted, factor, control_level, sheet=sheet, source=source, sites=sites, method=method
    )
    measure = changes.make_silenced_log_cpm_measure(
        groups.is_case, np.array([size[sample] for sample in groups.samples])
    )
    permuted = changes.ImprintingPermutationTest(design, method != "paper", permutations, min_samples, seed)
    result = permuted.test_snps(changes.ImprintedSnps.from_calls(called, source, groups, design), measure)
    return {**result, "log2_fold_change": result["difference"]}


def _resolve_imprinted_snps(saved: pa.Table | None, factor: str, level: str, **options: Any) -> pa.Table:
    return select_imprinted_rows(run_imprinting(factor, level, **options) if saved is None else saved)


def _split_subgroups(groups: Comparison, within: str | None) -> list[tuple[str | None, Comparison]]:
    if within is None:
        return [(None, groups)]
    values = get_column(groups.sheet, within).to_pylist()
    spellings = sorted({str(x) for x, case in zip(values, groups.is_case, strict=True) if case and x is not None})
    if not spellings:
        raise EpiduckError(f"No case has a value of {within}.")
    levels = np.array([None if value is None else normalise_level(str(value)) for value in values], object)
    names = {normalise_level(spelling): spelling for spelling in reversed(spellings)}
    return [(names[level], groups.take(~groups.is_case | (levels == level))) for level in sorted(names)]
