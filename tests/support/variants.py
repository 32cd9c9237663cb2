"""The demo's variant study as plain DuckDB tables."""

import numpy as np
import pyarrow as pa

from epiduck.demo import cohort, variants_study


def load_study(db):
    """Create the tables variants, truth, regions, genes, samples and expression."""
    db.register("planted", variants_study.simulate_calls())
    db.register("blocks", variants_study.simulate_conservation_blocks())
    db.register("sheet", cohort.simulate_samples())
    db.register("whole", cohort.build_genes())
    db.execute(f"""
        CREATE TABLE samples AS FROM sheet;
        CREATE TABLE truth AS SELECT sample_id, chrom, pos, somatic AS truly FROM planted;
        CREATE TABLE variants AS
        SELECT sample_id, chrom, pos, ref, alt, ref_count, alt_count, 'GRCh38' AS build,
            if(patient < {variants_study.N_MATCHED}, somatic, NULL) AS somatic
        FROM planted;
        CREATE TABLE regions AS
        SELECT DISTINCT 'dbSNP151' AS track, chrom, pos AS start_pos, pos AS end_pos, NULL::DOUBLE AS score,
            'GRCh38' AS build
        FROM planted WHERE dbsnp
        UNION ALL SELECT 'phyloP', chrom, start, start + 249, score, 'GRCh38' FROM blocks
        UNION ALL SELECT 'H3K4me3', chrom, start, start + 249, NULL, 'GRCh38' FROM blocks WHERE hash(start) % 5 = 0;
        CREATE TABLE genes AS
        SELECT *, gene AS gene_id, gene AS transcript_id, 'GRCh38' AS build FROM (
            SELECT *, 'gene' AS feature FROM whole
            UNION ALL BY NAME
            SELECT * EXCLUDE (first) REPLACE (first AS start_pos, first + 1999 AS end_pos), 'exon' AS feature
            FROM (SELECT *, start_pos + unnest([0, 30000, 58000]) AS first FROM whole));
        CREATE TABLE expression AS
        SELECT gene, sample_id, 10.0 AS value FROM whole, samples WHERE biotype = 'lincRNA' AND tissue = 'tumour'""")


def simulate_recurrent_noise(seed, n_sites=1200, n_samples=40):
    """Sites that recur across samples, each with one label that no feature predicts."""
    rng = np.random.default_rng(seed)
    site, sample = np.nonzero(rng.random((n_sites, n_samples)) < rng.uniform(0.05, 0.5, (n_sites, 1)))
    site_columns = {"somatic": rng.random(n_sites) < 0.5, "dbsnp": rng.random(n_sites) < 0.5}
    site_columns |= {"conservation": rng.normal(size=n_sites), "alt": rng.choice(list("CGT"), n_sites)}
    columns = {name: values[site] for name, values in site_columns.items()}
    n_rows = len(site)
    position_columns = {"chrom": ["chr1"] * n_rows, "pos": 100 * (site + 1), "ref": ["A"] * n_rows}
    return pa.table(
        {"sample_id": [f"S{index}" for index in sample], **position_columns, **columns, "vaf": rng.random(n_rows)}
    )


def simulate_cohort_calls(rng, prefix, n_samples, first_pos, n_somatic=40, n_edited=0, imbalance=0.0):
    """Calls with their `truth`, at 2,000 polymorphisms from `first_pos` on, private variants and editing sites.

    `imbalance` is the beta-binomial correlation of a heterozygote's reads, as allele-specific expression causes.
    """
    site_rng = np.random.default_rng(first_pos)
    dosage = rng.binomial(2, site_rng.beta(0.3, 3, (2000, 1)), (2000, n_samples))
    site, sample = np.nonzero(dosage)
    in_dbsnp = site_rng.random(2000) < 0.9
    groups = [("germline", sample, site, np.where(dosage[site, sample] == 2, 0.99, 0.5), in_dbsnp[site])]
    for truth, count, dbsnp_share, offset in (("germline", 8, 0.3, 10**4), ("somatic", n_somatic, 0.02, 10**5)):
        sample = np.repeat(np.arange(n_samples), count)
        somatic_vaf = rng.uniform(0.35, 0.85, n_samples)[sample] / rng.choice([2, 4], len(sample))
        vaf = somatic_vaf if truth == "somatic" else np.full(len(sample), 0.5)
        groups.append((truth, sample, offset + np.arange(len(sample)), vaf, rng.random(len(sample)) < dbsnp_share))
    site, sample = np.nonzero(rng.random((n_edited, n_samples)) < rng.beta(0.5, 15, (n_edited, 1)))
    groups.append(("edit", sample, 10**6 + site, rng.beta(2, 7, len(site)), np.zeros(len(site), bool)))
    substitutions = np.array([list(pair) for pair in ["AG", "TC", "CT", "GA", "CT", "GA", "AC", "CA", "GT", "TG"]])
    tables = []
    for truth, sample, site, vaf, dbsnp in groups:
        if imbalance:
            vaf = np.where(vaf > 0.9, vaf, rng.beta(vaf * (1 / imbalance - 1), (1 - vaf) * (1 / imbalance - 1)))
        depth = 20 + rng.poisson(50, len(site))
        # Private variants of different cohorts never coincide.
        pos = first_pos + 100 * site + (site >= 2000) * (ord(prefix) - 64)
        ref, alt = substitutions[site % (2 if truth == "edit" else 10)].T
        columns = {"sample_id": [f"{prefix}{index}" for index in sample], "chrom": ["chr1"] * len(site), "pos": pos}
        columns |= {"ref": ref, "alt": alt, "vaf": np.maximum(rng.binomial(depth, vaf), 3) / depth, "dbsnp": dbsnp}
        tables += [pa.table(columns | {"truth": [truth] * len(site)})] if len(site) else []
    return pa.concat_tables(tables)
