"""Hypothesis tests and summaries: at every probe of a stored matrix, as aggregates, and on small tables."""

import numpy as np
import pyarrow as pa
from harness import benchmark, measure_cpu_seconds
from scipy import stats
from scipy.cluster import hierarchy

from epiduck.genomics.assays import ASSAYS
from epiduck.store.format.schemas import ROW_KINDS
from epiduck.store.format.transactions import begin_transaction
from epiduck.store.write.assay_writer import write_assay
from epiduck.store.write.row_writer import write_rows
from epiduck.store.write.sources import LongSource, WideSource

N_SAMPLES, N_PAIRS = 200, 80
# Peers hold the matrix in memory and take time linear in its size, so they are timed on one block.
PEER_ROWS = 20_000
COMPARISON = "'tissue', 'tumour', 'normal'"


def make_sample_sheet():
    """120 tumours and 80 normals in mixed order, all independent; `patient` pairs each normal with a tumour."""
    rng = np.random.default_rng(0)
    number = rng.permutation(N_SAMPLES)
    return {
        "sample_id": [f"s{i:03}" for i in range(N_SAMPLES)],
        "tissue": np.where(number < N_PAIRS, "normal", "tumour"),
        "patient": np.where(number < 2 * N_PAIRS, number % N_PAIRS, number).astype(str),
        "subtype": rng.choice(list("ABCD"), N_SAMPLES, p=[0.4, 0.3, 0.2, 0.1]),
        "age": rng.uniform(30, 80, N_SAMPLES),
    }


def simulate_betas(start, size, missing=0.005):
    rng = np.random.default_rng(start)
    beta = 1 / (1 + np.exp(rng.normal(0, 2, (size, 1)) + rng.normal(0, 0.5, (size, N_SAMPLES))))
    beta[rng.random(beta.shape) < missing] = np.nan
    return beta


def create_store(run, kind, size):
    sheet = make_sample_sheet()
    key, value = ("probe_id", "beta") if kind == "methylation" else ("gene", "value")

    def generate_blocks():
        for start in range(0, size, PEER_ROWS):
            names = [f"f{i:08}" for i in range(start, min(start + PEER_ROWS, size))]
            yield pa.table({key: names}), {value: simulate_betas(start, len(names))}

    attributes = {"scale": "log"} if kind == "expression" else {}
    with run.open_store() as store, begin_transaction(store.root, "ingest") as transaction:
        write_rows(
            transaction, "samples", ROW_KINDS["samples"], [LongSource(name="sheet", batches=[pa.table(sheet)])], False
        )
        source = WideSource(name=kind, samples=sheet["sample_id"], blocks=generate_blocks(), attributes=attributes)
        write_assay(transaction, kind, ASSAYS[kind], [source], False)
    return sheet


def compute_correlations(x, y):
    return stats.pearsonr(x, y, axis=1)


@benchmark
def time_every_probe(run):
    """The peers get complete data in memory, which is their fastest case; epiduck reads incomplete data from disk."""
    size = run.select_by_size(2_000, 485_000, 4_850_000)
    sheet = create_store(run, "methylation", size)
    x = simulate_betas(0, min(size, PEER_ROWS), missing=0)
    scale = size / len(x)
    case, control = x[:, sheet["tissue"] == "tumour"], x[:, sheet["tissue"] == "normal"]
    subtypes = [x[:, sheet["subtype"] == level] for level in "ABCD"]
    age, paired_cases = sheet["age"], case[:, :N_PAIRS]
    scan = run.time_query(f"bare scan, {size:,} × {N_SAMPLES}", "SELECT avg(beta) FROM methylation")
    with run.open_store() as store, run.time_block("reading the blocks alone") as read_timing:
        from epiduck.store.format.matrices import open_stored_matrix

        matrix = open_stored_matrix(store.manifest.get_relation("methylation"), (store.root / "data").joinpath)
        list(matrix.map(lambda rows, block: None, "beta"))
    paired = "WITH pairs AS (SELECT sample_id, patient AS subject_id, tissue FROM samples) "

    def build_query(name):
        pairs = name in ("paired_t", "signed_rank")
        call = f"differential_methylation({COMPARISON}, test := '{name}', sheet := '{'pairs' if pairs else 'samples'}')"
        return f"{paired * pairs}FROM {call}"

    for name, query, peer in (
        ("Welch t", build_query("welch"), lambda: stats.ttest_ind(case, control, axis=1, equal_var=False)),
        ("Student t", build_query("student"), lambda: stats.ttest_ind(case, control, axis=1)),
        ("paired t", build_query("paired_t"), lambda: stats.ttest_rel(paired_cases, control, axis=1)),
        (
            "Pearson",
            "FROM methylation_correlation('age', method := 'ols', scale := 'beta')",
            lambda: compute_correlations(x, age),
        ),
        ("rank sum", build_query("rank_sum"), lambda: stats.mannwhitneyu(case, control, axis=1)),
        ("signed rank", build_query("signed_rank"), lambda: stats.wilcoxon(paired_cases, control, axis=1)),
        (
            "Kruskal–Wallis",
            "FROM methylation_by_group('subtype', test := 'kruskal')",
            lambda: stats.kruskal(*subtypes, axis=1),
        ),
        (
            "Spearman",
            "FROM methylation_correlation('age', test := 'spearman')",
            lambda: compute_correlations(stats.rankdata(x, axis=1), stats.rankdata(age)),
        ),
        (
            "ANOVA",
            "FROM methylation_by_group('subtype', method := 'ols', scale := 'beta')",
            lambda: stats.f_oneway(*subtypes, axis=1),
        ),
        (
            "Bartlett",
            f"FROM differential_variance({COMPARISON}, test := 'bartlett')",
            lambda: stats.bartlett(case, control, axis=1),
        ),
        ("Brown–Forsythe", f"FROM differential_variance({COMPARISON})", lambda: stats.levene(case, control, axis=1)),
    ):
        timing = run.time_query(name, query)
        timing.compare_with("SciPy in memory, scaled from one block", measure_cpu_seconds(peer) * scale)
        timing.add_note(
            f"{timing.cpu / scan.cpu:.2f}× the scan, {timing.cpu / read_timing.cpu:.2f}× reading the blocks"
        )

    np.log2(x / (1 - x)).T.tofile(run.directory / "m.bin")
    setup = f"m <- matrix(readBin('m.bin', 'double', {x.size}), {len(x)}); d <- cbind(1, 1:200 > 80, runif(200))"
    limma = run.measure_r(setup, "eBayes(lmFit(m, d))", ["limma"])
    timing = run.time_query(
        "moderated t with age", f"FROM differential_methylation({COMPARISON}, covariates := ['age'])"
    )
    timing.compare_with("limma in memory, scaled from one block", limma and limma * scale)
    run.time_query("permutation test, up to 10,000", build_query("permutation"))

    def select_variable_probes():
        return x[np.argsort(x.var(axis=1))[-1000:]].T

    selection_seconds, selected = measure_cpu_seconds(select_variable_probes) * scale, select_variable_probes()
    for name, query, peer in (
        ("PCA", "FROM methylation_pca()", lambda: np.linalg.svd(selected - selected.mean(axis=0), full_matrices=False)),
        ("clusters", "FROM methylation_clusters(4)", lambda: hierarchy.linkage(selected, "ward")),
    ):
        run.time_query(name, query).add_note(
            f"NumPy and SciPy take {selection_seconds + measure_cpu_seconds(peer):.2f} s once it is in memory"
        )


@benchmark
def time_every_gene(run):
    size = run.select_by_size(500, 20_000, 200_000)
    sheet = create_store(run, "expression", size)
    for call in ("by_group('subtype')", "correlation('age')", "pca()", "clusters(4)"):
        run.time_query(f"expression_{call}, {size:,} × {N_SAMPLES}", f"FROM expression_{call}")
    grouped_clause = "FROM expression JOIN samples USING (sample_id) GROUP BY gene"
    run.time_query(
        "grouping the long table alone", f"SELECT len(list(value)), len(list(tissue = 'tumour')) {grouped_clause}"
    )
    # R loops over genes, so it is timed on at most 200.
    r_gene_count = min(size, 200)
    simulate_betas(0, r_gene_count).T.tofile(run.directory / "x.bin")
    setup = f"m <- matrix(readBin('x.bin', 'double', {r_gene_count * len(sheet['age'])}), {r_gene_count})"
    setup += "; case <- 1:200 > 80; g <- factor(1:200 %% 4); age <- runif(200)"
    is_case = "value, tissue = 'tumour'"
    for call, peer in (
        (f"welch_test({is_case})", "t.test(x[case], x[!case])"),
        (f"student_test({is_case})", "t.test(x[case], x[!case], var.equal = TRUE)"),
        (f"rank_sum_test({is_case})", "wilcox.test(x[case], x[!case])"),
        ("paired_t_test(value, age / 100)", "t.test(x, age, paired = TRUE)"),
        ("signed_rank_test(value, age / 100)", "wilcox.test(x, age, paired = TRUE)"),
        ("pearson_test(value, age)", "cor.test(x, age)"),
        ("spearman_test(value, age)", "cor.test(x, age, method = 'spearman', exact = FALSE)"),
        ("kruskal_test(value, subtype)", "kruskal.test(x, g)"),
        ("anova_test(value, subtype)", "oneway.test(x ~ g, var.equal = TRUE)"),
        ("bartlett_test(value, subtype)", "bartlett.test(x, g)"),
        ("brown_forsythe_test(value, subtype)", None),
        ("dunn_test(value, subtype)", None),
        ("fisher_test(value > 0.5, tissue = 'tumour')", "fisher.test(factor(x > 0.5, c(TRUE, FALSE)), case)"),
        ("chi_square_test(value > 0.5, subtype)", None),
        (f"auc({is_case})", None),
        (f"len(roc_curve({is_case}))", None),
        ("balanced_accuracy(value > 0.5, tissue = 'tumour')", None),
    ):
        timing = run.time_query(f"{call} by gene", f"SELECT {call} {grouped_clause}")
        if peer and (r_seconds := run.measure_r(setup, f"apply(m, 1, function(x) {peer})")):
            timing.compare_with(f"R in memory, scaled from {r_gene_count} genes", r_seconds * size / r_gene_count)
    subset_clause = f"FROM expression JOIN samples USING (sample_id) WHERE gene < 'f{size // 20:08}' GROUP BY gene"
    run.time_query(
        f"permutation_test, {size // 20:,} genes", f"SELECT permutation_test({is_case}, patient) {subset_clause}"
    )


@benchmark
def time_tables_and_labels(run):
    size = run.select_by_size(2_000, 485_000, 4_850_000)
    create_store(run, "methylation", 10)
    tests = f"WITH t AS (SELECT i, hash(i) / 2 ** 64 AS p_value FROM range({size}) r(i)) "
    run.time_query(f"adjust_p, {size:,} rows", f"{tests}FROM adjust_p('t')")
    run.time_query("storey_pi0", f"{tests}SELECT storey_pi0(p_value) FROM t")
    run.time_query("p_adjust", f"{tests}SELECT p_adjust(p_value) FROM t")
    cells = f"FROM (SELECT hash(i) % 100 AS a, hash(-i) % 60 AS c FROM range({size // 10}) r(i))"
    for call, peer in (
        ("fisher_2x2(a, 120 - a, c, 80 - c)", "fisher.test(matrix(c(a, 120 - a, 30, 50), 2))"),
        ("prop_test(a, 120, c, 80)", "prop.test(c(a, 30), c(120, 80))"),
    ):
        r_seconds = run.measure_r("", f"for (a in 0:99) {peer}")
        timing = run.time_query(f"{call}, {size // 10:,} tables", f"SELECT {call} {cells}")
        timing.compare_with("R, scaled from 100 tables", r_seconds and r_seconds * size / 1000)
    sample_count = run.select_by_size(50, 1_000, 10_000)
    sheet = (
        f"WITH s AS (SELECT i AS sample_id, i // 2 AS subject_id, hash(i) % 3 AS arm FROM range({sample_count}) r(i)) "
    )
    run.time_query(f"stratified_folds, {sample_count:,} samples", f"{sheet}FROM stratified_folds('arm', sheet := 's')")
    run.time_query("permuted_labels, 100 times", f"{sheet}FROM permuted_labels('arm', sheet := 's')")
