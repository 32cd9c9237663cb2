"""Somatic classification, variant features and filters, and the lincRNA analyses."""

import numpy as np
import pyarrow as pa
import pysam
from harness import benchmark, measure_cpu_seconds

GENOME_BP, N_CHROMS = 130_000_000, 22
CHROMS = pa.array([f"chr{number + 1}" for number in range(N_CHROMS)])
BASES = pa.array(list("ACGT"))
# A larger study is simulated and ingested in batches of this many calls, which fit in memory.
CALLS_PER_BATCH = 20_000_000
FEATURES = "frequency, dbsnp::DOUBLE, vaf, conservation, transversion::DOUBLE"


def simulate_study(n_calls, n_labelled, batch_index):
    """Tables of a study: 20,000 calls a sample at most, 5% of them somatic, and a tenth of the sites with no score."""
    rng = np.random.default_rng(batch_index + 1)
    n_samples = max(n_calls // 20_000, 40)
    n_common, n_private, n_genes = n_calls // 20, n_calls // 14, min(max(n_calls // 200, 44), 22_000)
    gene_start = np.arange(n_genes) // N_CHROMS * (GENOME_BP * N_CHROMS // n_genes) + 1
    gene, base = np.divmod(rng.choice(n_genes * 8_000, n_common + n_private, replace=False), 8_000)
    pos = gene_start[gene] + base // 2_000 * 10_000 + base % 2_000
    chrom, ref = gene % N_CHROMS, pos % 4
    alt = (ref + rng.choice([2, 1, 3], len(gene), p=[0.6, 0.2, 0.2])) % 4
    somatic = (np.arange(len(gene)) >= n_common) & (rng.random(len(gene)) < 0.7)
    carriers = np.ones(len(gene), np.int64)
    weight = rng.beta(0.3, 3, n_common)
    carriers[:n_common] = np.clip(np.ceil(weight * (n_calls - n_private) / weight.sum()), 1, n_samples)
    site = np.repeat(np.arange(len(gene)), carriers)
    sample = (rng.integers(0, n_samples, len(gene))[site] + np.arange(len(site))) % n_samples
    order = np.lexsort((pos[site], chrom[site], sample))[-n_calls:]
    site, sample = site[order], sample[order]
    names = pa.array([f"S{batch_index * n_samples + number:05}" for number in range(n_samples)])
    alt_count = rng.binomial(60, np.where(somatic[site], rng.uniform(0.08, 0.48, len(site)), 0.5))
    variants = {"sample_id": names.take(sample), "chrom": CHROMS.take(chrom[site]), "pos": pos[site]}
    variants |= {"ref": BASES.take(ref[site]), "alt": BASES.take(alt[site])}
    variants |= {"ref_count": pa.array(60 - alt_count, mask=rng.random(len(site)) < 0.01), "alt_count": alt_count}
    variants["somatic"] = pa.array(somatic[site], mask=np.arange(len(site)) >= n_labelled)

    def make_track(name, mask, length=1):
        intervals = {"chrom": CHROMS.take(chrom[mask]), "start_pos": pos[mask], "end_pos": pos[mask] + length - 1}
        score = rng.normal(-0.3 * somatic[mask]).round(2)
        return pa.table({"track": pa.repeat(name, len(score)), **intervals, "score": score})

    regions = [
        make_track("dbsnp", rng.random(len(gene)) < np.where(somatic, 0.03, 0.9)),
        make_track("phylop", rng.random(len(gene)) < 0.9),
        make_track("H3K4me3", rng.random(len(gene)) < 0.01, 400),
    ]
    exon = np.repeat(np.arange(n_genes), 4)
    symbols = pa.array([f"G{number}" for number in range(n_genes)])
    start = gene_start[exon] + np.tile(np.arange(4), n_genes) * 10_000
    genes = {"gene": symbols.take(exon), "feature": pa.repeat("exon", len(exon)), "chrom": CHROMS.take(exon % N_CHROMS)}
    genes |= {"start_pos": start, "end_pos": start + 1_999, "strand": np.where(exon % 2, "+", "-")}
    genes["biotype"] = np.where(exon % 5, "protein_coding", "lincRNA")
    segment_sample, segment_index = np.divmod(np.arange(n_samples * N_CHROMS * 4), N_CHROMS * 4)
    segments = {
        "sample_id": names.take(segment_sample),
        "chrom": CHROMS.take(segment_index // 4),
        "start_pos": segment_index % 4 * 2**25 + 1,
    }
    segments |= {"end_pos": (segment_index % 4 + 1) * 2**25, "seg_mean": rng.normal(0, 0.3, len(segment_sample))}
    sheet = {"sample_id": names, "cancer": np.where(np.arange(n_samples) % 3, "A", "B")}
    tables = {"samples": sheet, "variants": variants, "genes": genes, "segments": segments}
    return {"regions": pa.concat_tables(regions)} | {kind: pa.table(columns) for kind, columns in tables.items()}


def create_store(run, n_calls, n_labelled):
    store, batch_count, regions = run.open_store(), -(-n_calls // CALLS_PER_BATCH), []
    for batch_index in range(batch_count):
        tables = simulate_study(n_calls // batch_count, n_labelled // batch_count, batch_index)
        regions.append(tables.pop("regions"))
        genes = tables.pop("genes")
        for kind, table in tables.items():
            store.ingest(kind, table)
    store.ingest("genes", genes)
    store.ingest("regions", pa.concat_tables(regions))
    return store


@benchmark
def time_somatic(run):
    import lightgbm
    from sklearn.ensemble import HistGradientBoostingClassifier
    from sklearn.model_selection import GroupKFold, cross_val_predict
    from threadpoolctl import threadpool_limits

    from epiduck.udfs.variants.somatic import SomaticModel

    n_calls, n_labelled = (
        run.select_by_size(20_000, 20_000_000, 200_000_000),
        run.select_by_size(10_000, 200_000, 2_000_000),
    )
    store = create_store(run, n_calls, n_labelled)
    store.sql("CREATE TABLE model AS FROM fit_somatic()")
    store.sql("CREATE TABLE ready AS FROM somatic_features() WHERE somatic IS NOT NULL")
    features = store.sql(f"SELECT {FEATURES}, somatic, pos FROM ready").to_arrow_table().drop_null()
    x, y = np.column_stack(features.columns[:5]), np.asarray(features["somatic"])

    run.time_query(f"fit_somatic, {n_labelled:,} ready rows", "SELECT count(*) FROM fit_somatic(source := 'ready')")
    timing = run.time_query(
        f"somatic_cv, {n_labelled:,} ready rows", "SELECT avg(probability) FROM somatic_cv(source := 'ready')"
    )
    peer = HistGradientBoostingClassifier(max_depth=4, early_stopping=False)
    folds = {"groups": features["pos"].to_numpy(), "cv": GroupKFold(5), "method": "predict_proba"}
    # OpenMP's idle threads spin, which would count against the peer.
    with threadpool_limits(1):
        timing.compare_with(
            "scikit-learn's boosted trees", measure_cpu_seconds(lambda: cross_val_predict(peer, x, y, **folds))
        )

    # LightGBM predicts with as many trees of the same depth, on a million rows.
    model = SomaticModel.from_rows(store.sql("FROM model WHERE part NOT IN ('carriers', 'subject')").to_arrow_table())
    n_trees = max(node.tree for node in model.classifiers[model.used].nodes) + 1
    settings = {"objective": "binary", "max_depth": 4, "num_leaves": 16, "verbosity": -1, "num_threads": 1}
    booster = lightgbm.train(settings, lightgbm.Dataset(x, y), n_trees)
    rows = np.resize(x, (min(n_calls, 1_000_000), 5))
    lightgbm_seconds = measure_cpu_seconds(lambda: booster.predict(rows, num_threads=1))
    model.score(x[:9], None)
    with run.time_block(f"scoring alone, {len(rows):,} rows by {n_trees} trees") as timing:
        for start in range(0, len(rows), 2048):
            model.score(rows[start : start + 2048], None)
    timing.compare_with("LightGBM's predict", lightgbm_seconds)

    score_query = (
        "SELECT status, count(*), avg(probability) FROM score_somatic('model', source := '{}') GROUP BY status"
    )
    store.sql(f"CREATE VIEW quarter AS FROM variants WHERE sample_id < 'S{max(n_calls // 20_000, 40) // 4:05}'")
    run.time_query(f"score_somatic with annotation, about {n_calls // 4:,} calls", score_query.format("quarter"))
    timing = run.time_query(f"score_somatic with annotation, {n_calls:,} calls", score_query.format("variants"))
    timing.compare_with("LightGBM's predict alone, scaled", lightgbm_seconds * n_calls / len(rows))


CALLS = """somatic_features() somatic_calls somatic_gain('model') gene_exons lincrna_exons site_context()
    variant_features flag_variants() variant_flags match_exome('rna','variants') exome_concordance('rna','variants')
    mutation_density() mutation_density(factor:='cancer') lincrna_mutation_density mutation_importances('models')"""


@benchmark
def time_lincrna(run):
    n_calls = run.select_by_size(20_000, 500_000, 5_000_000)
    store = create_store(run, n_calls, n_calls // 5)
    [(n_calls,)] = store.sql("SELECT count(*) FROM variants").fetchall()
    store.sql("CREATE TABLE rna AS FROM variants WHERE hash(pos) % 5 > 0")
    likelihood = "mutation_likelihood('cancer', source := 'variants', expression := NULL)"
    store.sql(f"CREATE TABLE model AS FROM fit_somatic(); CREATE TABLE models AS FROM {likelihood}")
    for call in (*CALLS.split(), "background_sites(source := 'variants', expression := NULL)", likelihood):
        run.time_query(f"{call.partition('(')[0]}, {n_calls:,} calls", f"FROM {call}")
    (fasta := run.directory / "genome.fa").write_text(">chr1\n" + ("ACGT" * 15 + "\n") * (GENOME_BP // 60 + 1))
    pysam.faidx(str(fasta))
    bases = f"SELECT reference_bases('{fasta}', 'chr1', pos, pos + 4) FROM variants"
    run.time_query(f"reference_bases, {n_calls:,} calls", bases)
