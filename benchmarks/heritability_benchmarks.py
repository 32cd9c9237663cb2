"""Heritable marks. heritEWAS 0.2.0 is quoted: 0.28 s to fit a probe of 210 people, 0.024 s for its carriers."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from harness import benchmark

from epiduck.demo.families import Families, simulate_mixed_probes, simulate_paper_design

PEER_FIT_SECONDS, PEER_CARRIER_SECONDS = 0.28, 0.024
PAIRS = "'status', 'case', 'control', 'pair'"


def make_probe_ids(start, count):
    return [f"cg{index:08}" for index in range(start, start + count)]


def create_family_store(run, families, typed, n_probes, name="store"):
    """70% of probes are non-normal, which takes the most EM iterations, and 1% of values are missing."""
    rng, path, block_size = np.random.default_rng(2), run.directory / "m.parquet", min(n_probes, 20_000)
    schema = pa.schema([("probe_id", pa.string()), *((person, pa.float32()) for person in families.ids[typed])])
    with pq.ParquetWriter(path, schema) as writer:
        for start in range(0, n_probes, block_size):
            m_values = simulate_mixed_probes(families, typed, block_size, rng).astype(np.float32)
            cells = [pa.array(values, mask=rng.random(block_size) < 0.01) for values in m_values.T]
            writer.write_table(pa.table([make_probe_ids(start, block_size), *cells], schema=schema))
    affected, age = families.simulate_disease(families.simulate_polygenic_scores(1, rng)[0], rng)
    probes = {"probe_id": make_probe_ids(0, n_probes), "chrom": rng.choice(["chr1", "chrX"], n_probes, p=[0.98, 0.02])}
    probes |= {"pos": np.arange(n_probes) + 1, "snp_distance": rng.integers(0, 50, n_probes)}
    with run.open_store(name) as store:
        store.ingest("pedigree", families.to_table(affected=affected, age=age))
        store.ingest("probes", pa.table(probes))
        store.ingest("methylation", [path], scale="m")
    path.unlink()


@benchmark
def time_genome_wide(run):
    n_probes = run.select_by_size(500, 480_000, 4_800_000)
    create_family_store(run, *simulate_paper_design(np.random.default_rng(1)), n_probes)
    timing = run.time_query(f"heritable_marks(), {n_probes:,} probes × 210 in 25 families", "FROM heritable_marks()")
    timing.add_note(f"{timing.cpu / n_probes * 1e6:,.0f} µs per probe")
    timing.compare_with("heritEWAS, quoted", PEER_FIT_SECONDS * n_probes)
    run.time_query(
        f"heritable_marks(), 3 of {n_probes:,} probes", f"FROM heritable_marks(probe_ids := {make_probe_ids(7, 3)})"
    )


@benchmark
def time_later_steps(run):
    n_probes, mark_count = run.select_by_size(500, 10_000, 100_000), run.select_by_size(50, 1_000, 10_000)
    create_family_store(run, *simulate_paper_design(np.random.default_rng(1)), n_probes)
    with run.open_store() as store:
        store.sql("CREATE TABLE fitted AS FROM heritable_marks()")
    timing = run.time_query(
        f"heritable_marks(method := 'paper'), {n_probes:,} probes", "FROM heritable_marks(method := 'paper')"
    )
    timing.compare_with("heritEWAS, quoted", PEER_FIT_SECONDS * n_probes)
    timing = run.time_query(
        f"carrier_probabilities(), {mark_count:,} marks", f"FROM carrier_probabilities({mark_count}, marks := 'fitted')"
    )
    timing.compare_with("heritEWAS, quoted", PEER_CARRIER_SECONDS * mark_count)
    run.time_query(
        f"mark_association(), {mark_count:,} marks", f"FROM mark_association({mark_count}, marks := 'fitted')"
    )
    for query in ("top_heritable_marks", "heritable_risk_marks", "snp_proximity_by_delta_l", "snp_proximity('fitted')"):
        run.time_query(f"{query}, {n_probes:,} probes", f"FROM {query}")
    run.time_query(f"mendelian_loglik(), {n_probes:,} probes", "FROM mendelian_loglik(-2, 0.5, 1, 0.7)")


@benchmark
def time_family_size(run):
    """heritEWAS takes 0.033 s a probe for one family with 16 typed, and refuses more than 20."""
    for size in run.select_by_size((10, 20), (25, 100, 400), (1_000, 4_000)):
        rng, name, n_probes = np.random.default_rng(size), f"family{size}", run.select_by_size(200, 4_000, 4_000)
        family = Families.simulate([2 * size], rng)
        create_family_store(run, family, family.choose_typed(size, rng), n_probes, name)
        timing = run.time_query(f"heritable_marks(), one family with {size:,} typed", "FROM heritable_marks()", name)
        timing.add_note(f"{timing.cpu / n_probes / size * 1e9:,.0f} ns per probe and person")
    if run.size != "tenfold":
        run.time_query(f"kinship(), one family of {len(family):,}", "FROM kinship()", name)


@benchmark
def time_replication(run):
    rng, n, n_probes = np.random.default_rng(3), 2 * run.select_by_size(40, 433, 4_330), 24
    ids, alleles = np.array([f"S{index:05}" for index in range(n)]), rng.binomial(2, 0.3, (n_probes, n))
    m_values = np.where(
        rng.random(alleles.shape) < 0.01, np.nan, 2.5 * (alleles - 1) + rng.normal(0, 0.4, alleles.shape)
    )
    sheet = {"sample_id": ids, "status": ["case", "control"] * (n // 2), "pair": np.arange(n) // 2}
    sheet |= {"er": rng.choice(["positive", "negative"], n, p=[0.75, 0.25]), "bmi": rng.normal(26, 4, n)}
    probes = {
        "probe_id": make_probe_ids(0, n_probes),
        "chrom": ["chr1"] * n_probes,
        "pos": 10_000 * np.arange(1, n_probes + 1),
    }
    site, sample = np.indices((8 * n_probes, n)).reshape(2, -1)
    genotypes = {"sample_id": ids[sample], "chrom": ["chr1"] * len(site), "pos": probes["pos"][site // 8] + site % 8}
    genotypes |= {"ref": ["A"] * len(site), "alt": ["G"] * len(site), "dosage": alleles[site // 8, sample]}
    with run.open_store() as store:
        store.ingest("samples", pa.table(sheet))
        store.ingest("probes", pa.table(probes))
        store.ingest("genotypes", pa.table(genotypes))
        store.ingest(
            "methylation",
            pa.table({"probe_id": probes["probe_id"], **dict(zip(ids, m_values.T, strict=True))}),
            scale="m",
        )
    np.savetxt(run.directory / "m.txt", np.vstack([sheet["bmi"], m_values]).T)
    peer_seconds = run.measure_r(
        'd <- read.table("m.txt"); case <- rep(1:0, nrow(d) / 2); pair <- (seq_along(case) + 1) %/% 2',
        "for (x in d[-1]) clogit(case ~ scale(x) + d[[1]] + strata(pair))",
        ["survival"],
    )
    shape = f"{n_probes} marks × {n // 2:,} pairs"
    timing = run.time_query(f"mark_replication(), {shape}", f"FROM mark_replication({PAIRS}, covariates := ['bmi'])")
    timing.compare_with("R's clogit", peer_seconds)
    run.time_query(
        f"mark_replication_by_peak(), {shape}", f"FROM mark_replication_by_peak({PAIRS}, covariates := ['bmi'])"
    )
    run.time_query(f"mark_heterogeneity(), {shape}", f"FROM mark_heterogeneity({PAIRS}, 'er', covariates := ['bmi'])")
    fits = "SELECT probe_id, -2.5 mu0_mendel, 0.4 sd0_mendel, 0 mu1_mendel, 0.8 sd1_mendel FROM probes"
    run.time_query(f"replicate_carriers(), {shape}", f"WITH fits AS ({fits}) FROM replicate_carriers({PAIRS}, 'fits')")
    run.time_query(f"genotype_methylation(), 8 variants for each of {shape}", "FROM genotype_methylation()")
