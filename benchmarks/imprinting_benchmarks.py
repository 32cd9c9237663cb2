"""Imprinting. The peers' figures are quoted: MAGE 0.1.0 takes 0.42 s to test a SNP in 113 samples."""

import numpy as np
import pyarrow as pa
from harness import benchmark

MAGE_SECONDS_PER_SNP = 0.42
N_CONTROLS, N_TUMOURS = 113, 506
PLAIN_R = """
difference <- function(case) mean(sort(ratio[case], TRUE)[1:243]) - mean(sort(ratio[!case], TRUE)[1:55])
ratio <- c(runif(300), rep(0, 319)); case <- seq_along(ratio) > 113
"""


def simulate_allele_counts(rng, first_snp, n_snps, sample_ids, i, subjects=None):
    """Overdispersed counts of uneven depth, with no row where a sample has no read."""
    shape = n_snps, len(sample_ids)
    haplotypes = rng.random((2, *shape)) < rng.uniform(0.2, 0.6, (n_snps, 1))
    haplotypes = haplotypes if subjects is None else haplotypes[..., subjects]
    silenced = (1 - i) / (2 - i) * rng.uniform(0.85, 1.15, shape)
    alt_fraction = haplotypes[0] * (1 - silenced) + haplotypes[1] * silenced
    depth = rng.poisson(rng.lognormal(3.6, 0.8, (n_snps, 1)) * rng.gamma(3, 1 / 3, shape)) * (rng.random(shape) > 0.02)
    alt = rng.binomial(depth, 0.002 + 0.996 * alt_fraction)
    snp, sample = np.nonzero(depth)
    snp_index = first_snp + snp
    columns = {
        "sample_id": pa.array(sample_ids).take(sample),
        "chrom": pa.array([f"chr{name}" for name in range(1, 23)]).take(snp_index % 22),
        "pos": 1 + 1000 * (snp_index // 22),
        "ref": pa.repeat("A", len(snp)),
        "alt": pa.repeat("G", len(snp)),
    }
    return pa.table(columns | {"ref_count": (depth - alt)[snp, sample], "alt_count": alt[snp, sample]})


@benchmark
def time_detection(run):
    import pyarrow.parquet as pq

    rng, n_snps = np.random.default_rng(1), run.select_by_size(500, 200_000, 2_000_000)
    ids, path, block_size = (
        [f"N{index:03}" for index in range(N_CONTROLS)],
        run.directory / "counts.parquet",
        min(n_snps, 20_000),
    )
    blocks = (
        simulate_allele_counts(rng, start, block_size, ids, 0.98 * (rng.random((block_size, 1)) < 0.005))
        for start in range(0, n_snps, block_size)
    )
    with pq.ParquetWriter(path, simulate_allele_counts(rng, 0, 1, ids, 0).schema) as writer:
        for block in blocks:
            writer.write_table(block)
    with run.open_store() as store:
        store.ingest("samples", pa.table({"sample_id": ids, "tissue": ["normal"] * len(ids)}))
        store.ingest("allele-counts", [path])
    shape = f"{n_snps:,} SNPs × {N_CONTROLS}"
    timing = run.time_query(f"imprinting(), {shape}", "FROM imprinting('tissue', 'normal')")
    timing.add_note(f"{timing.cpu / n_snps * 1e6:,.0f} µs per SNP")
    timing.compare_with("MAGE, quoted", MAGE_SECONDS_PER_SNP * n_snps)
    if run.size != "tenfold":
        run.time_query(
            f"replicate_imprinting() with imprinted_snps, {shape}", "FROM replicate_imprinting('tissue', 'normal')"
        )


@benchmark
def time_rare_sites(run):
    """Each sample lists 200 common sites and 400 of its own, so the cells grow in proportion to the samples."""
    for n_samples in run.select_by_size((40,), (200, 2_000), (20_000,)):
        rng, ids = np.random.default_rng(4), [f"N{index:05}" for index in range(n_samples)]
        private = simulate_allele_counts(rng, 200, 400 * n_samples, ids[:1], 0)
        private = private.set_column(0, "sample_id", pa.array(ids).take(rng.integers(n_samples, size=len(private))))
        counts = pa.concat_tables([simulate_allele_counts(rng, 0, 200, ids, 0), private])
        with run.open_store(f"rare{n_samples}") as store:
            store.ingest("samples", pa.table({"sample_id": ids, "tissue": ["normal"] * n_samples}))
            store.ingest("allele-counts", counts)
        name = f"imprinting(), {n_samples:,} samples with rare sites"
        timing = run.time_query(name, "FROM imprinting('tissue', 'normal')", f"rare{n_samples}")
        timing.add_note(f"{timing.cpu / len(counts) * 1e9:,.0f} ns per stored cell")


def ingest_cohort(run, n_snps, paired):
    """A store of imprinted SNPs, at each of which a fifth of the tumours are biallelic."""
    rng, n = np.random.default_rng(2), N_CONTROLS + N_TUMOURS
    tumour, subjects = np.arange(n) >= N_CONTROLS, np.arange(n) % N_TUMOURS if paired else np.arange(n)
    sheet = {
        "sample_id": [f"S{index:03}" for index in range(n)],
        "subject_id": [f"P{index:03}" for index in subjects],
        "tissue": np.where(tumour, "tumour", "adjacent" if paired else "normal"),
        "subtype": pa.array(rng.choice(["Basal", "Her2", "LumA", "LumB"], n, p=[0.2, 0.1, 0.45, 0.25]), mask=~tumour),
        "age": pa.array(rng.integers(30, 85, n), mask=rng.random(n) < 0.03),
        "survival_time": rng.exponential(5, n),
        "died": rng.random(n) < 0.3,
    }
    i = np.where(tumour & (rng.random((n_snps, n)) < 0.2), 0.2, 0.97)
    with run.open_store() as store:
        store.ingest("samples", pa.table(sheet))
        store.ingest("allele-counts", simulate_allele_counts(rng, 0, n_snps, sheet["sample_id"], i, subjects))
        store.sql("CREATE TABLE called AS FROM imprinted_snps")
        return sheet["sample_id"], store.sql("SELECT count(*) FROM called").fetchall()[0][0]


@benchmark
def time_permutations(run):
    _, n_called = ingest_cohort(run, run.select_by_size(10, 125, 1_250), paired=False)
    r_seconds = run.measure_r(PLAIN_R, "replicate(10000, difference(sample(case)))")
    for method in ("default", "paper"):
        timing = run.time_query(
            f"differential_imprinting(), {method}, {n_called:,} SNPs × 10,000 permutations of 113 against 506",
            f"FROM differential_imprinting('tissue', 'tumour', 'normal', imprinted := 'called', method := '{method}')",
        )
        timing.add_note(f"{timing.cpu / n_called * 1e3:,.2f} ms per SNP")
        timing.compare_with("plain R, quoted", 1.35 * n_called)
        timing.compare_with("plain R, one SNP timed here", r_seconds and r_seconds * n_called)


@benchmark
def time_views(run):
    _, n_called = ingest_cohort(run, run.select_by_size(10, 125, 1_250), paired=True)
    functions = "imprinting_controls()", "loss_of_imprinting('tissue', 'tumour', 'adjacent')"
    for view in ("imprinted_snps", "imprinting_changes", "imprinting_changes_by_subtype", "loi_calls", *functions):
        run.time_query(f"{view}, {n_called:,} SNPs × 619, 113 in pairs", f"FROM {view}")


FOLLOW_UPS = """library_sizes snp_depths() median_methylation('tissue','tumour') imprinted_snp_genes imprinted_genes
    imprinted_expression imprinted_expression_changes imprinted_expression_by_subtype imprinted_exon_changes
    imprinted_exons_by_subtype silenced_allele_expression('tissue','tumour','adjacent') imprinting_mechanisms
    imprinted_expression_by_copy_number loi_copy_number loi_copy_number_tests imprinting_survival imprinting_age
    imprinting_lymphocytes imprinting_concordance imprinted_probes hemimethylation_enrichment imprinted_gene_dmrs
    imprinted_methylation_expression imprinted_probes_by_subtype imprinted_exon_methylation
    biallelic_expression_changes"""


@benchmark
def time_follow_ups(run):
    n_snps, n_genes, n_probes = run.select_by_size((22, 220, 660), (125, 20_000, 20_000), (1_250, 20_000, 200_000))
    ids, n_called = ingest_cohort(run, n_snps, paired=True)
    rng = np.random.default_rng(3)

    def make_positions(count):
        """Features on the grid of the SNPs."""
        return [f"chr{1 + index % 22}" for index in range(count)], 1 + 1000 * (np.arange(count) // 22)

    def make_matrix(key, names, values):
        values = np.where(rng.random(values.shape) < (0.01 if key == "probe_id" else 0), np.nan, values)
        return pa.table(
            {key: names} | {sample: pa.array(values[:, index], from_pandas=True) for index, sample in enumerate(ids)}
        )

    genes, probes = [f"G{index}" for index in range(n_genes)], [f"cg{index:08}" for index in range(n_probes)]
    chrom, start = make_positions(n_genes)
    gene_intervals = pa.table({"chrom": chrom, "start_pos": start, "end_pos": start + 500})
    exons = [
        f"{chrom[index]}:{start[index] + step}-{start[index] + step + 40}"
        for index in range(n_snps)
        for step in (0, 99, 200)
    ]
    segment_ends = {"start_pos": [1] * 22 * len(ids), "end_pos": [10**8] * 22 * len(ids)}
    segments = {"sample_id": np.repeat(ids, 22), "chrom": chrom[:22] * len(ids), **segment_ends}
    markers = {"probe_id": probes[:300]} | {name: rng.random(300) for name in ("epithelial", "fat", "immune")}
    with run.open_store() as store:
        store.ingest("genes", gene_intervals.append_column("gene", pa.array(genes)))
        store.ingest("regions", gene_intervals[:50].append_column("track", pa.repeat("dmr", 50)))
        store.ingest("probes", pa.table([probes, *make_positions(n_probes)], ["probe_id", "chrom", "pos"]))
        store.ingest("expression", make_matrix("gene", genes, rng.negative_binomial(3, 0.02, (n_genes, len(ids)))))
        store.ingest(
            "expression", make_matrix("gene", exons, rng.poisson(80, (len(exons), len(ids)))), table="exon_expression"
        )
        store.ingest("methylation", make_matrix("probe_id", probes, rng.random((n_probes, len(ids))).round(3)))
        store.ingest("segments", pa.table(segments | {"seg_mean": rng.normal(0, 0.2, 22 * len(ids))}))
        store.ingest("table", pa.table(markers), table="cell_reference")
        genotype_query = (
            "SELECT sample_id, chrom, pos, ref, alt, (hash(pos, sample_id) % 3)::INT AS dosage FROM allele_counts"
        )
        store.ingest("genotypes", store.sql(genotype_query).to_arrow_table())
    for relation in FOLLOW_UPS.split():
        run.time_query(
            f"{relation}, {n_called:,} SNPs, {n_genes:,} genes, {n_probes:,} probes × 619", f"FROM {relation}"
        )
