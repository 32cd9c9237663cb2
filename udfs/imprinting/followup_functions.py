"""SQL functions for the imprinting follow-ups that read assay matrices, which is faster than the long tables."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from epiduck.common.arrays import Columns, Floats
from epiduck.genomics.design import select_cohort
from epiduck.genomics.matrix import Matrix
from epiduck.udfs.core import matrix, rows, table_function
from epiduck.udfs.imprinting.design import SiteDesign
from epiduck.udfs.imprinting.functions import GENOTYPING_ERROR, SITE, Sites, select_imprinted_rows
lazy from epiduck.udfs.imprinting.snps import SnpSet


@table_function("imprinting", f"sample_id VARCHAR, {SITE}, depth BIGINT, build VARCHAR")
def snp_depths(
    *,
    imprinted: pa.Table = rows("imprinted_snps"),
    source: Matrix = matrix("allele_counts"),
    sites: Sites | None = None,
) -> Columns:
    """Reads of any allele at imprinted SNPs. One row per SNP and sample.

    A sample that is not listed at a SNP has depth 0, unless only heterozygous sites are listed: it then has no row.

    Arguments:
        imprinted: a saved result of `imprinting()`, or any table with chrom, pos, ref and alt
        sites: as in `imprinting()`

    Example:
        SELECT chrom, pos, median(depth) FROM snp_depths() GROUP BY chrom, pos ORDER BY chrom, pos LIMIT 5;
    """
    snps = SnpSet.from_result(source, select_imprinted_rows(imprinted))
    depth = snps.read_depths()
    snp, sample = np.nonzero(depth >= int(SiteDesign.from_source(source, sites, GENOTYPING_ERROR).heterozygous))
    return {
        "sample_id": pa.array(source.samples).take(sample),
        **{name: values.take(snp) for name, values in snps.columns.items()},
        "depth": depth[snp, sample],
        "build": source.attributes["build"],
    }


@table_function("imprinting", "probe_id VARCHAR, sample_id VARCHAR, beta DOUBLE")
def _probe_levels(wanted: pa.Table = rows(columns=["probe_id"]), *, source: Matrix = matrix("methylation")) -> Columns:
    """The rows of `methylation` for a few probes."""
    source = source.take_features(np.asarray(pc.is_in(source.features["probe_id"], wanted["probe_id"].unique())))
    beta = source.load("beta")
    probe, sample = np.nonzero(~np.isnan(beta))
    return {
        "probe_id": source.features["probe_id"].take(probe),
        "sample_id": pa.array(source.samples).take(sample),
        "beta": beta[probe, sample],
    }


@table_function("methylation", "probe_id VARCHAR, median_beta DOUBLE, n_samples BIGINT")
def median_methylation(
    factor: str, level: str, *, sheet: pa.Table = rows("samples"), source: Matrix = matrix("methylation")
) -> Columns:
    """The median β of a group of samples. One row per probe, NULL where none of them has a value.

    Example:
        SELECT count(*) FROM median_methylation('tissue', 'normal') WHERE median_beta BETWEEN 1 / 3 AND 2 / 3;
    """

    def compute_medians(_: slice, beta: Floats) -> Floats:
        # Sorting puts NaN last, and is many times faster than nanmedian.
        beta.sort(axis=1)
        n, row = np.count_nonzero(beta == beta, axis=1), np.arange(len(beta))
        return np.column_stack([(beta[row, (n - 1) // 2] + beta[row, n // 2]) / 2, n])

    result = (
        select_cohort(sheet, source, factor, level)
        .select_tissue()
        .select_samples(source)
        .apply(compute_medians, "beta", label="Taking medians")
    )
    return {**source.keys, "median_beta": result[:, 0], "n_samples": result[:, 1]}
