"""Simulated allele counts with known truth, for the imprinting tests and benchmarks."""

import numpy as np
import pyarrow as pa


def simulate_haplotypes(rng, n_snps, n_samples, alt_freq=(0.25, 0.6)):
    """Whether each of a sample's two chromosomes has the alternative allele."""
    return rng.random((2, n_snps, n_samples)) < rng.uniform(*alt_freq, (n_snps, 1))


def simulate_reads(rng, haplotypes, i=0.0, coverage=50, rho=0.0, error=0.002):
    """Reference and alternative counts. The second chromosome is silenced to degree i; rho overdisperses."""
    shape = haplotypes.shape[1:]
    silenced = np.broadcast_to((1 - np.asarray(i)) / (2 - np.asarray(i)), shape)
    if rho:
        silenced = rng.beta(silenced * (1 / rho - 1), (1 - silenced) * (1 / rho - 1))
    share = haplotypes[0] * (1 - silenced) + haplotypes[1] * silenced
    depth = rng.poisson(coverage * rng.gamma(5, 0.2, shape))
    alt = rng.binomial(depth, error + share * (1 - 2 * error))
    return depth - alt, alt


def make_count_table(ref, alt, prefix="N", chrom="chr1", listed=True, first=1):
    """The long table, with SNPs at positions `first`, `first` + 1, … and no row where there is no read."""
    snp, sample = np.nonzero((ref + alt > 0) & listed)
    columns = {
        "sample_id": pa.array([f"{prefix}{index:03}" for index in range(ref.shape[1])]).take(sample),
        "chrom": pa.repeat(chrom, len(snp)),
        "pos": snp + first,
        "ref": pa.repeat("A", len(snp)),
        "alt": pa.repeat("G", len(snp)),
    }
    return pa.table(columns | {"ref_count": ref[snp, sample], "alt_count": alt[snp, sample]})


def load_counts(db, *tables):
    """Make `allele_counts` and `samples`. N… is normal, A… adjacent and T… a tumour; A001 and T001 are one subject."""
    db.register("_given", pa.concat_tables(tables))
    db.execute("""
        CREATE OR REPLACE TABLE allele_counts AS FROM _given;
        CREATE OR REPLACE TABLE samples AS
        SELECT DISTINCT sample_id, replace(sample_id, 'A', 'T') AS subject_id,
            CASE sample_id[1] WHEN 'N' THEN 'normal' WHEN 'A' THEN 'adjacent' ELSE 'tumour' END AS tissue
        FROM allele_counts""")


def create_known_snps(db, i):
    """Make `known`, which stands for a saved `imprinting()` that called every SNP, at the controls' frequencies."""
    db.execute(f"""
        CREATE OR REPLACE TABLE known AS
        SELECT chrom, pos, ref, alt, avg(ref_count / (ref_count + alt_count)) AS ref_freq, {i} AS i_hat
        FROM allele_counts WHERE sample_id NOT LIKE 'T%' GROUP BY ALL""")
