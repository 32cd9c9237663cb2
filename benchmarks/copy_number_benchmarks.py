"""Copy number. The peers, DNAcopy and glmnet, are timed on data that is already in R's memory."""

import numpy as np
import pyarrow as pa
import pyarrow.csv
from harness import benchmark

from epiduck.genomics.assays import ASSAYS
from epiduck.store.format.transactions import begin_transaction
from epiduck.store.write.assay_writer import write_assay
from epiduck.store.write.sources import WideSource

CHROMOSOME_MB = [249, 243, 198, 191, 181, 171, 159, 146, 141, 136, 135, 134, 115, 107, 103, 90, 81, 78, 59, 63, 48, 51]
GROUPS = "'tissue', 'adjacent', 'normal'"
CONUMEE_ARGUMENTS = "alpha := 0.001, permutations := 50000, min_width := 5, undo_sd := 2.2"
# ruptures' seconds per sample, by the number of markers.
RUPTURES_SECONDS = {15_000: 0.03, 100_000: 0.7}
# The fits that elastic_net_cv() makes: every alpha without each pair of folds, and one without each fold.
NESTED_GLMNET = """
squares <- x^2
for (out in c(combn(0:4, 2, simplify = FALSE), 0:4)) {
  train <- !fold %in% out
  members <- cbind(train & y == 0, train & y == 1)
  means <- x %*% sweep(members, 2, colSums(members), "/")
  spread <- (squares %*% train - means^2 %*% colSums(members)) / sum(train)
  top <- t(x[order(-(means[, 2] - means[, 1])^2 / spread)[1:1000], ])
  for (alpha in if (length(out) == 2) seq(0.1, 0.9, 0.05) else 0.5)
    predict(glmnet(top[train, ], y[train], "binomial", alpha = alpha, nlambda = 20), top[!train, ])
}
"""


def to_chromosome_positions(genome_pos):
    starts = np.cumsum([0, *CHROMOSOME_MB]) * 10**6
    chrom = np.searchsorted(starts, genome_pos, "right") - 1
    names = pa.array([f"chr{number + 1}" for number in range(22)])
    return {"chrom": names.take(chrom), "pos": genome_pos - starts[chrom] + 1}


def make_even_positions(n):
    return to_chromosome_positions(np.arange(n) * (sum(CHROMOSOME_MB) * 10**6 // n))


def simulate_events(rng, marker_count, event_count, min_width=5):
    levels = np.zeros(marker_count)
    for width in np.exp(rng.uniform(np.log(min_width), np.log(marker_count / 30), event_count)).astype(int):
        start = rng.integers(marker_count - width)
        levels[start : start + width] += rng.choice([-1, 1]) * rng.uniform(0.1, 0.8)
    return levels


def simulate_profile(rng, n, kind):
    """Log ratios by `kind`: flat is noise, busy has 30 events, wavy has 40 on a wave that puts splits near alpha."""
    sd = 0.07 if n < 50_000 else 0.2
    x = rng.normal(0, sd, n) + simulate_events(rng, n, {"flat": 0, "busy": 30, "wavy": 40}[kind])
    x += (kind == "wavy") * 0.4 * sd * np.sin(np.arange(n) * 2 * np.pi / rng.uniform(100, 300))
    return np.where(rng.random(n) < 0.002, np.nan, x.round(4))


def write_blocks(store, kind, ids, blocks, table=None):
    with begin_transaction(store.root, "ingest") as transaction:
        write_assay(
            transaction, table or kind, ASSAYS[kind], [WideSource(name=kind, samples=list(ids), blocks=blocks)], False
        )


def make_sample_sheet(n_normal, n_adjacent, n_tumour):
    tissue = np.repeat(["normal", "adjacent", "tumour"], [n_normal, n_adjacent, n_tumour])
    subjects = [f"D{index}" for index in range(n_normal)] + [
        f"P{index}" for n in (n_adjacent, n_tumour) for index in range(n)
    ]
    ids = [f"S{index:04}" for index in range(len(tissue))]
    return ids, tissue, pa.table({"sample_id": ids, "subject_id": subjects, "tissue": tissue})


@benchmark
def time_segmentation(run):
    rng = np.random.default_rng(1)
    total_seconds = total_peer_seconds = 0
    for n, n_samples in run.select_by_size([(2000, 2)], [(15_000, 6), (100_000, 2)], [(15_000, 60), (1_000_000, 2)]):
        for kind in ("flat", "busy", "wavy"):
            name, keys, ids = f"{kind}_{n}", make_even_positions(n), [f"S{index:02}" for index in range(n_samples)]
            columns = {sample: pa.array(simulate_profile(rng, n, kind), from_pandas=True) for sample in ids}
            pyarrow.csv.write_csv(pa.table(keys | columns), run.directory / "ratios.csv")
            with run.open_store() as store:
                store.ingest("log-ratios", [run.directory / "ratios.csv"], table=name)
                actual = set(
                    store.sql(f"SELECT sample_id, chrom, end_pos FROM segment_cbs(source := '{name}')").fetchall()
                )
            shape = f"{kind}, {n:,} markers × {n_samples}"
            timing = run.time_query(f"segment_cbs(), {shape}", f"FROM segment_cbs(source := '{name}')")
            if kind == "busy":
                run.time_query(
                    f"segment_cbs() as conumee calls it, {shape}",
                    f"FROM segment_cbs(source := '{name}', {CONUMEE_ARGUMENTS})",
                )
                penalised = run.time_query(
                    f"segment_penalised(), {shape}", f"FROM segment_penalised(source := '{name}')"
                )
                penalised.compare_with(
                    "ruptures, quoted", RUPTURES_SECONDS[n] * n_samples if n in RUPTURES_SECONDS else None
                )
            if run.size == "tenfold":
                continue
            peer_seconds = run.measure_r(
                "d <- read.csv('ratios.csv'); set.seed(1)\n"
                "x <- CNA(as.matrix(d[-(1:2)]), d$chrom, d$pos, sampleid = names(d)[-(1:2)])\n"
                ".Last <- function() write.csv(s$output, 'peer.csv')",
                "s <- segment(x, verbose = 0)",
                ["DNAcopy"],
            )
            timing.compare_with("DNAcopy", peer_seconds)
            if peer_seconds is not None:
                peer_segments = pyarrow.csv.read_csv(run.directory / "peer.csv").to_pydict()
                expected, chromosome_end_count = (
                    set(zip(peer_segments["ID"], peer_segments["chrom"], peer_segments["loc.end"], strict=True)),
                    22 * n_samples,
                )
                timing.add_note(
                    f"{len(actual & expected) - chromosome_end_count} of its "
                    f"{len(expected) - chromosome_end_count} breakpoints under one seed, "
                    f"and {len(actual - expected)} others"
                )
                total_seconds, total_peer_seconds = total_seconds + timing.cpu, total_peer_seconds + peer_seconds
    if total_peer_seconds:
        timing.add_note(f"all profiles together: {total_peer_seconds / total_seconds:,.1f}× the speed of DNAcopy")


@benchmark
def time_intensities(run):
    rng = np.random.default_rng(2)
    n, sizes = run.select_by_size((5000, (6, 4, 2)), (485_000, (50, 42, 0)), (485_000, (50, 42, 828)))
    ids, _, samples = make_sample_sheet(*sizes)
    # Probes come in clusters, as they do around CpG islands.
    centres = rng.integers(10**5, sum(CHROMOSOME_MB) * 10**6 - 10**5, n // 10)
    names = pa.array([f"cg{index:08}" for index in range(n)])

    def generate_blocks():
        for start in range(0, n, 5000):
            shape = 5000, len(ids)
            total = np.exp2(13 + rng.normal(0, 0.6, (5000, 1)) + 0.15 * rng.standard_normal(shape, np.float32))
            total[rng.random(shape) < 0.002] = np.nan
            channels = {"methylated": (0.3 * total).round(), "unmethylated": (0.7 * total).round()}
            yield pa.table({"probe_id": names[start : start + 5000]}), channels

    with run.open_store() as store:
        store.ingest("samples", samples)
        store.ingest(
            "probes",
            pa.table(
                {"probe_id": names, **to_chromosome_positions(rng.choice(centres, n) + rng.integers(5000, size=n))}
            ),
        )
        write_blocks(store, "intensities", ids, generate_blocks())
    shape, bins_call = f"{n:,} probes × {len(ids)}", f"copy_number_bins(min_probes := {run.select_by_size(3, 15, 15)})"
    run.time_query(f"copy_number_bins(), {shape}", f"FROM {bins_call}")
    run.time_query(
        f"probe_log_ratios(), {shape}", "SELECT sample_id, avg(log2_ratio) FROM probe_log_ratios() GROUP BY ALL"
    )
    run.time_query(
        f"Intensities to bins, segments and states, {shape}",
        f"WITH bins AS MATERIALIZED (FROM {bins_call}), "
        f"cut AS (FROM segment_cbs(source := 'bins', {CONUMEE_ARGUMENTS})) "
        "FROM segment_states(source := 'cut', bins := 'bins')",
    )


def simulate_segments(rng, ids, tissue):
    n = 3000
    keys, tables = make_even_positions(n), []
    step, new_chromosome = keys["pos"][1] - 1, np.diff(keys["pos"], prepend=10**9) < 0
    for sample, kind in zip(ids, tissue, strict=True):
        levels = simulate_events(rng, n, {"normal": 1, "adjacent": 3, "tumour": 50}[kind], 1)
        start_indices = np.flatnonzero(new_chromosome | (np.diff(levels, prepend=0) != 0))
        start, length = keys["pos"][start_indices], np.diff(start_indices, append=n)
        columns = {
            "sample_id": [sample] * len(start_indices),
            "chrom": keys["chrom"].take(start_indices),
            "start_pos": start,
        }
        columns |= {
            "end_pos": start + length * step - 1,
            "seg_mean": levels[start_indices] + rng.normal(0, 0.02, len(start_indices)),
        }
        tables.append(pa.table(columns).filter(rng.random(len(start_indices)) > 0.01))
    return pa.concat_tables(tables)


def generate_methylation_blocks(rng, names, tissue):
    for start in range(0, len(names), 5000):
        beta = 0.1 + 0.02 * rng.random((5000, len(tissue)), np.float32)
        beta[:40] += 0.3 * (rng.random((40, len(tissue))) < 0.15) * (tissue != "normal")
        beta[rng.random(beta.shape) < 0.002] = np.nan
        yield pa.table({"probe_id": names[start : start + 5000]}), {"beta": beta}


@benchmark
def time_states_and_defects(run):
    rng = np.random.default_rng(3)
    n_genes, n_probes = run.select_by_size((500, 5000), (20_000, 485_000), (20_000, 485_000))
    ids, tissue, samples = make_sample_sheet(*run.select_by_size((12, 10, 10), (50, 42, 42), (500, 420, 420)))
    genes, names = make_even_positions(n_genes), pa.array([f"cg{index:08}" for index in range(n_probes)])
    start = genes.pop("pos")
    genes |= {"gene": [f"G{index}" for index in range(n_genes)], "start_pos": start, "end_pos": start + 50_000}
    with run.open_store() as store:
        store.ingest("samples", samples)
        store.ingest("genes", pa.table(genes | {"feature": ["gene"] * n_genes}))
        store.ingest("probes", pa.table({"probe_id": names, **make_even_positions(n_probes)}))
        store.ingest("segments", simulate_segments(rng, ids, tissue))
        cells = {"sample_id": ids, "cell_type": ["epithelial"] * len(ids), "fraction": rng.random(len(ids))}
        store.ingest("table", pa.table(cells), table="fractions")
        store.ingest("table", store.sql(f"FROM fit_copy_number_risk({GROUPS})").to_arrow_table(), table="model")
        write_blocks(store, "methylation", ids, generate_methylation_blocks(rng, names, tissue))
    by_gene = ["gene_states()", "score_copy_number_risk('model')", "copy_number_frequencies"]
    by_gene += [
        f"copy_number_{view}" for view in ("field_defects", "defect_fractions", "progression", "progression_test")
    ]
    for function in ("differential_copy_number", "copy_number_defects", "copy_number_defect_counts"):
        by_gene.append(f"{function}({GROUPS})")
    by_gene += [f"copy_number_risk_cv({GROUPS})", f"fit_copy_number_risk({GROUPS})"]
    by_probe = [
        f"copy_number_risk_cv({GROUPS}, features := 'probes')",
        "methylation_vs_copy_number",
        "defects_in_deletions",
    ]
    for calls, shape in (
        (["segment_states()", "genomic_instability()", "instability_by_fraction('fractions')"], "segments"),
        (by_gene, f"{n_genes:,} genes"),
        (by_probe, f"{n_probes:,} probes"),
    ):
        for call in calls:
            run.time_query(f"{call.replace(GROUPS, '…')}, {shape} × {len(ids)}", f"FROM {call}")
    run.time_query(
        f"position_states(), 2,000 sites × {len(ids)}",
        "WITH sites AS (SELECT chrom, pos FROM probes LIMIT 2000) FROM position_states('sites')",
    )


@benchmark
def time_elastic_net(run):
    rng = np.random.default_rng(4)
    n, sizes = run.select_by_size((1000, (25, 21, 0)), (485_000, (50, 42, 0)), (485_000, (500, 420, 0)))
    ids, tissue, samples = make_sample_sheet(*sizes)
    values = 0.2 * rng.standard_normal((n, len(ids)), np.float32)
    values[:200] += 0.3 * (rng.random(len(ids)) < 0.6) * (tissue == "adjacent")
    if run.size != "tenfold":
        values.T.tofile(run.directory / "x.bin")
    values[rng.integers(n, size=n // 5), rng.integers(len(ids), size=n // 5)] = np.nan
    arguments = f"{GROUPS}, log_ratios := 'log_ratios'"
    with run.open_store() as store:
        store.ingest("samples", samples)
        write_blocks(
            store,
            "log_ratios",
            ids,
            [(pa.table(make_even_positions(n) | {"marker": np.ones(n, int)}), {"log2_ratio": values})],
        )
        model = store.sql(f"FROM fit_elastic_net({arguments}, alphas := [0.5])").to_arrow_table()
        store.ingest("table", model, table="model")
    shape = f"{n:,} probes × {len(ids)}"
    timing = run.time_query(f"elastic_net_cv(), 17 alphas, {shape}", f"FROM elastic_net_cv({arguments})")
    if run.size != "tenfold":
        setup = (
            f"x <- matrix(readBin('x.bin', 'double', {values.size}, size = 4), {n})\n"
            f"y <- rep(0:1, c({sizes[0]}, {sizes[1]})); fold <- seq_along(y) %% 5"
        )
        peer_seconds = run.measure_r(setup, NESTED_GLMNET, ["glmnet"])
        timing.compare_with("glmnet from memory, with the same screening and grid and no value missing", peer_seconds)
    run.time_query(f"fit_elastic_net(), one alpha, {shape}", f"FROM fit_elastic_net({arguments}, alphas := [0.5])")
    run.time_query(f"score_elastic_net(), {shape}", "FROM score_elastic_net('model', log_ratios := 'log_ratios')")
