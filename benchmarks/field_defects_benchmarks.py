"""Field defects and cell types. Peers marked as quoted were timed separately, on similar hardware."""

import numpy as np
import pyarrow as pa
from harness import benchmark

from epiduck.common.parallel import split_range
from epiduck.genomics.assays import ASSAYS
from epiduck.store.format.transactions import begin_transaction
from epiduck.store.write.assay_writer import write_assay
from epiduck.store.write.sources import WideSource

COMPARISON = "'tissue', 'adjacent', 'normal'"
PAPER_CELLS = 485_000 * 92


def make_probe_table(rows):
    return pa.table({"probe_id": [f"cg{i:08}" for i in range(rows.start, rows.stop)]})


def write_methylation(store, table, n_probes, samples, simulate_beta):
    """Store β with 0.5% missing, a block of probes at a time."""
    rng = np.random.default_rng(0)

    def generate_blocks():
        for rows in split_range(n_probes, 16_384):
            beta = simulate_beta(rng, rows).clip(0, 1).round(5)
            beta[rng.random(beta.shape, np.float32) < 0.005] = np.nan
            yield make_probe_table(rows), {"beta": beta}

    with begin_transaction(store.root, "ingest") as transaction:
        write_assay(
            transaction,
            table,
            ASSAYS["methylation"],
            [WideSource(name=table, samples=samples, blocks=generate_blocks())],
            False,
        )


def ingest_breast_cohort(store, n_probes, n_normal, n_adjacent, n_tumours):
    """Heavy-tailed noise, as on real arrays, and defects at one probe in a hundred."""
    tissue = ["normal"] * n_normal + ["adjacent"] * n_adjacent + ["tumour"] * n_tumours
    subjects = [f"subject{i}" for i in (*range(n_normal + n_adjacent), *range(n_normal, n_normal + n_tumours))]
    samples = [f"s{i:04}" for i in range(len(tissue))]

    def simulate_beta(rng, rows):
        level = rng.choice([-2.5, 2.0], (rows.stop - rows.start, 1))
        beta = 1 / (1 + np.exp(-level - 0.2 * rng.standard_t(5, (len(level), len(tissue)))))
        defects = -0.15 * np.sign(level[::100]) * (rng.random((len(level[::100]), n_adjacent)) < 0.2)
        beta[::100, n_normal:] += np.hstack([defects, 2.5 * defects[:, :n_tumours]])
        return beta

    write_methylation(store, "methylation", n_probes, samples, simulate_beta)
    store.ingest("samples", pa.table({"sample_id": samples, "subject_id": subjects, "tissue": tissue}))


@benchmark
def time_risk(run):
    n_probes, n_normal, n_adjacent = run.select_by_size((2_000, 30, 24), (485_000, 50, 42), (935_000, 260, 217))
    scale = n_probes * (n_normal + n_adjacent) / PAPER_CELLS
    shape = f"{n_probes:,} × {n_normal + n_adjacent}"
    with run.open_store() as store:
        ingest_breast_cohort(store, n_probes, n_normal, n_adjacent, 0)
        store.sql(f"CREATE TABLE model AS FROM fit_field_defects({COMPARISON})")
    timing = run.time_query(f"ievora, {shape}", f"FROM ievora({COMPARISON})")
    if run.size != "tiny":
        timing.compare_with("matrixTests from memory, quoted", 5.8 * scale)
        timing.compare_with("the original iEVORA, quoted", 83 * scale)
    run.time_query(f"field_defects, {shape}", "FROM field_defects")
    run.time_query(f"field_defect_counts (100 shuffles), {shape}", "FROM field_defect_counts")
    run.time_query(
        f"ievora_shuffled, 10 shuffles, {shape}", f"FROM ievora_shuffled({COMPARISON}, n_permutations := 10)"
    )
    run.time_query(f"field_defect_cv, nested, {shape}", f"FROM field_defect_cv({COMPARISON})")
    run.time_query(f"fit_field_defects, {shape}", f"FROM fit_field_defects({COMPARISON})")
    run.time_query(f"field_defect_model, {shape}", "FROM field_defect_model")
    run.time_query(f"score_field_defects, {shape}", "FROM score_field_defects('model')")
    run.time_query(f"field_defect_z_scores, {shape}", "FROM field_defect_z_scores('model')")
    run.time_query(f"field_defect_fractions, {shape}", "FROM field_defect_fractions")


@benchmark
def time_progression(run):
    n_probes, n_normal, n_pairs = run.select_by_size((2_000, 30, 24), (485_000, 50, 42), (935_000, 260, 217))
    with run.open_store() as store:
        ingest_breast_cohort(store, n_probes, n_normal, n_pairs, n_pairs)
        store.sql("CREATE TABLE model AS FROM field_defect_model")
    shape = f"{n_probes:,} probes, {n_pairs} pairs"
    run.time_query(f"field_defect_progression, {shape}", "FROM field_defect_progression('model')")
    run.time_query(f"field_defect_progression_test, {shape}", "FROM field_defect_progression_test")


def simulate_cell_profiles(n_markers, n_types):
    rng = np.random.default_rng(1)
    beta = rng.uniform(0.03, 0.2, (n_markers, n_types))
    beta[np.arange(n_markers), np.arange(n_markers) % n_types] += 0.7
    return np.where(rng.random((n_markers, 1)) < 0.5, beta, 1 - beta)


@benchmark
def time_fractions(run):
    n_samples = run.select_by_size(10, 1_000, 10_000)
    samples = [f"s{i:05}" for i in range(n_samples)]
    # The shapes of EpiDISH's breast and blood references, with its milliseconds per sample.
    for n_markers, n_types, milliseconds in ((491, 4, 2.4), (326, 7, 2.9)):
        profiles, name = simulate_cell_profiles(n_markers, n_types), f"mixed{n_types}"

        def simulate_beta(rng, _, profiles=profiles):
            mixed = profiles @ rng.dirichlet(np.ones(profiles.shape[1]), n_samples).T
            return mixed + 0.03 * rng.standard_t(4, mixed.shape)

        with run.open_store() as store:
            write_methylation(store, name, n_markers, samples, simulate_beta)
            columns = {f"type{index}": beta for index, beta in enumerate(profiles.T)}
            reference = pa.table({"probe_id": make_probe_table(slice(0, n_markers))[0], **columns})
            store.ingest("table", reference, table=f"{name}_reference")
        for method, peer in (("rpc", milliseconds), ("cp", 0.15)):
            query = f"FROM cell_fractions('{name}_reference', source := '{name}', method := '{method}')"
            timing = run.time_query(f"cell_fractions, {method}, {n_markers} × {n_types}, {n_samples:,} samples", query)
            if run.size != "tiny":
                timing.compare_with("EpiDISH from memory, quoted", peer * n_samples / 1000)


@benchmark
def time_references(run):
    n_probes, samples_per_type = run.select_by_size((2_000, 3), (485_000, 6), (935_000, 31))
    cell_type = np.repeat(np.arange(9), samples_per_type)[1:]
    samples = [f"s{i:03}" for i in range(len(cell_type))]

    def simulate_beta(rng, rows):
        beta = np.repeat(rng.choice([0.1, 0.85], (rows.stop - rows.start, 1)), 9, axis=1)
        beta[::50] = simulate_cell_profiles(len(beta[::50]), 9)
        return beta[:, cell_type] + rng.normal(0, 0.03, (len(beta), len(samples)))

    with run.open_store() as store:
        write_methylation(store, "methylation", n_probes, samples, simulate_beta)
        names = [f"type{number}" for number in cell_type]
        store.ingest("samples", pa.table({"sample_id": samples, "cell_type": names, "tissue": ["normal"] * len(names)}))
        store.sql("CREATE TABLE reference AS FROM build_cell_reference('cell_type')")
        store.sql("CREATE TABLE fractions AS FROM cell_fractions('reference')")
    shape = f"{n_probes:,} × {len(samples)}, 9 cell types"
    timing = run.time_query(f"build_cell_reference, {shape}", "FROM build_cell_reference('cell_type')")
    if run.size != "tenfold":
        setup = f"design <- diag(9)[rep(1:9, each = {samples_per_type})[-1], ]\n"
        setup += f"x <- matrix(runif({n_probes} * nrow(design)), {n_probes})"
        fit = "eBayes(contrasts.fit(lmFit(x, design), diag(9 / 8, 9) - 1 / 8))"
        timing.compare_with("limma from memory, with no value missing", run.measure_r(setup, fit, ["limma"]))
    run.time_query(f"cell_fractions from whole arrays, {shape}", "FROM cell_fractions('reference')")
    run.time_query(f"validate_cell_reference, {shape}", "FROM validate_cell_reference('reference')")
    run.time_query(f"cell_marker_check, {shape}", "FROM cell_marker_check('reference', 'fractions')")
