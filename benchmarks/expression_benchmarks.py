"""Normalisation, subtypes and the nested SVM."""

import numpy as np
import pandas as pd
from harness import benchmark, measure_cpu_seconds
from threadpoolctl import threadpool_limits

N_GENES = 22_171
SUBTYPES = np.array(["Basal", "Her2", "LumA", "LumB"])
# CPU seconds at 22,171 genes, by number of samples.
QUOTED_SKLEARN_SECONDS = {64: 530, 161: 3300}
COMPARISON = "'germline', 'BRCA1', 'sporadic'"


def ingest_matrix(store, values, scale):
    ids = [f"S{i:05}" for i in range(values.shape[1])]
    genes = ["ESR1", "PGR", "ERBB2", *(f"G{i:05}" for i in range(3, len(values)))]
    store.ingest("expression", pd.DataFrame(values, genes, ids).copy().reset_index(names="gene"), scale=scale)
    return genes, ids


def ingest_tumours(run, n_genes, n_cases, n_controls, name="store"):
    """Log ratios with subtypes, a weak signature, and missing values in a twentieth of the genes."""
    rng, n = np.random.default_rng(0), n_cases + n_controls
    is_case = np.arange(n) < n_cases
    subtype_index = np.where(
        is_case, rng.choice(4, n, p=[0.6, 0.05, 0.05, 0.3]), rng.choice(4, n, p=[0.1, 0.1, 0.42, 0.38])
    )
    values, centroids = rng.normal(size=(n_genes, n)), rng.normal(size=(300, 4))
    values[3:303] += centroids[:, subtype_index]
    values[:3] += 5 * np.array([subtype_index >= 2, subtype_index == 2, subtype_index == 1])
    values[303:403, is_case] += 0.5
    values[19::20][rng.random(values[19::20].shape) < 0.03] = np.nan
    with run.open_store(name) as store:
        genes, ids = ingest_matrix(store, values, "log")
        sheet = {"germline": np.where(is_case, "BRCA1", "sporadic"), "subtype": SUBTYPES[subtype_index]}
        store.ingest("samples", pd.DataFrame({"sample_id": ids, "age": rng.integers(30, 80, n), **sheet}))
        store.ingest(
            "table", pd.DataFrame(centroids[:50], columns=SUBTYPES).assign(gene=genes[3:53]), table="centroids"
        )
    return values, is_case


def measure_sklearn_loops(values, is_case, inner_folds=12):
    """CPU seconds of scikit-learn in plain loops, extrapolated from some of the n² ranked fits."""
    from sklearn.preprocessing import StandardScaler
    from sklearn.svm import SVC

    x, n = np.nan_to_num(values.T).copy(), len(is_case)

    def fit_sampled_folds():
        for test_index in np.linspace(0, n - 2, inner_folds).astype(int):
            train = ~np.isin(np.arange(n), [test_index, n - 1])
            cases, controls = x[train & is_case], x[train & ~is_case]
            variance = cases.var(axis=0, ddof=1) / len(cases) + controls.var(axis=0, ddof=1) / len(controls)
            order = np.argsort(-abs(cases.mean(axis=0) - controls.mean(axis=0)) / np.sqrt(variance))
            for size in range(10, 201, 10):
                top = x[:, order[:size]]
                scaler = StandardScaler().fit(top[train])
                model = SVC(kernel="linear").fit(scaler.transform(top[train]), is_case[train])
                model.decision_function(scaler.transform(top[[test_index]]))

    with threadpool_limits(1):
        return measure_cpu_seconds(fit_sampled_folds) * n * n / inner_folds


@benchmark
def time_nested_svm(run):
    n_genes = run.select_by_size(500, N_GENES, N_GENES)
    # Leave-one-out grows with the fourth power of the cohort, so `tenfold` uses 10-fold cross-validation.
    folds = run.select_by_size("", "", ", folds := 10")
    for n_cases, n_controls in run.select_by_size([(8, 12)], [(16, 48), (33, 128)], [(330, 1280)]):
        name = f"svm{n_cases}"
        values, is_case = ingest_tumours(run, n_genes, n_cases, n_controls, name)
        shape = f"{n_genes:,} × {len(is_case):,}{folds}"
        timing = run.time_query(f"svm_loocv, {shape}", f"FROM svm_loocv({COMPARISON}{folds})", name)
        if not folds:
            timing.compare_with("scikit-learn in plain loops, extrapolated", measure_sklearn_loops(values, is_case))
        timing.compare_with(
            "a quoted run of scikit-learn loops on another machine", QUOTED_SKLEARN_SECONDS.get(len(is_case))
        )
        if len(is_case) != 161:
            run.time_query(
                f"svm_loocv, paper's method, {shape}", f"FROM svm_loocv({COMPARISON}{folds}, method := 'paper')", name
            )


@benchmark
def time_subtypes_and_signatures(run):
    n_genes, n_cases, n_controls = run.select_by_size((500, 12, 28), (N_GENES, 33, 128), (N_GENES, 330, 1280))
    ingest_tumours(run, n_genes, n_cases, n_controls)
    shape, folds = f"{n_genes:,} × {n_cases + n_controls:,}", run.select_by_size("", "", ", folds := 10")
    with run.open_store() as store:
        store.sql(f"CREATE TABLE signature AS FROM fit_signature({COMPARISON}, n_genes := 100, folds := 5)")
        store.sql("CREATE TABLE gene_list AS SELECT gene FROM signature")
    for name, arguments in {
        "pam50": "('centroids')",
        "fit_centring": "('centroids')",
        "subtypes": "",
        "fit_receptor_cutoffs": "()",
        "receptor_status": "()",
        "subtype_by_germline": "",
        "brcaness_baseline": "",
        "signature_sizes": f"({COMPARISON}{folds})",
        "fit_signature": f"({COMPARISON}{folds})",
        "score_signature": "('signature')",
        "validate_signature": f"('gene_list', {COMPARISON}, folds := 10)",
    }.items():
        run.time_query(f"{name}, {shape}", f"FROM {name}{arguments}")


@benchmark
def time_brcaness(run):
    n_genes, n_cases, n_controls = run.select_by_size((500, 8, 12), (N_GENES, 20, 10), (N_GENES, 60, 35))
    ingest_tumours(run, n_genes, n_cases, n_controls)
    shape = f"{n_genes:,} × {n_cases + n_controls}"
    for view in ("brcaness", "brcaness_accuracy"):
        run.time_query(f"{view}, {shape}", f"FROM {view}")
    run.time_query(
        f"svm_permutation_test, 19 permutations, {shape}",
        f"FROM svm_permutation_test({COMPARISON}, permutations := 19)",
    )


@benchmark
def time_counts(run):
    n_genes, n = run.select_by_size((500, 12), (20_000, 500), (20_000, 5_000))
    rng = np.random.default_rng(1)
    values = rng.negative_binomial(5, 5 / (5 + rng.lognormal(4, 2, (n_genes, 1)) * rng.uniform(0.5, 2, n))).astype(
        float
    )
    values.T.tofile(run.directory / "counts.bin")
    with run.open_store() as store:
        _, ids = ingest_matrix(store, values, "counts")
        store.ingest("samples", pd.DataFrame({"sample_id": ids, "arm": np.where(np.arange(n) % 4, "a", "b")}))
    shape = f"{n_genes:,} × {n:,}"
    setup = f"y <- matrix(readBin('counts.bin', 'double', {values.size}), {n_genes}); arm <- seq({n}) %% 4 != 1"
    log_cpm = "cpm(y, lib.size = colSums(y) * calcNormFactors(y), log = TRUE)"
    limma = f"topTable(eBayes(lmFit({log_cpm}, cbind(1, arm)), trend = TRUE), 2, Inf)"
    for name, query, peer in [
        ("tmm_factors", "FROM tmm_factors()", "calcNormFactors(y)"),
        ("cpm", "SELECT avg(value) FROM cpm()", None),
        ("log_cpm", "SELECT avg(value) FROM log_cpm()", log_cpm),
        ("log_expression", "SELECT avg(value) FROM log_expression()", None),
        (
            "differential_expression",
            "FROM differential_expression('arm', 'a', 'b', trend := true, min_count := 0)",
            limma,
        ),
    ]:
        timing = run.time_query(f"{name}, {shape}", query)
        timing.compare_with(
            "edgeR and limma" if peer == limma else "edgeR", peer and run.measure_r(setup, peer, ["edgeR"])
        )


@benchmark
def time_two_colour(run):
    n_spots, n = run.select_by_size((1_000, 2), (62_976, 18), (62_976, 183))
    rng, spot = np.random.default_rng(2), np.tile(np.arange(n_spots), n)
    signal = rng.lognormal(5, 2, n_spots)[spot] * rng.lognormal(0, 0.3, (2, len(spot)))
    background = rng.normal(60, 3, signal.shape)
    channels = np.vstack([signal + background + rng.normal(0, 6, signal.shape), background]).round(1)
    channels[0, rng.random(len(spot)) < 0.001] = np.nan
    channels.tofile(run.directory / "spots.bin")
    spots = pd.DataFrame(channels.T, columns=["red", "green", "red_background", "green_background"])
    names = {"sample_id": np.repeat([f"S{i:03}" for i in range(n)], n_spots), "spot": spot}
    annotation = {"probe_id": (spot * 2 // 3).astype(str), "gene": (spot // 3).astype(str)}
    with run.open_store() as store:
        store.ingest("spots", spots.assign(**names, **annotation))
    setup = f"""x <- array(readBin('spots.bin', 'double', {channels.size}), c({n_spots}, {n}, 4)); x[is.na(x)] <- NA
        rg <- new('RGList', list(R = x[, , 1], G = x[, , 2], Rb = x[, , 3], Gb = x[, , 4]))"""
    corrected = "backgroundCorrect(rg, 'normexp', verbose = FALSE)"
    limma = f"normalizeBetweenArrays(normalizeWithinArrays({corrected}, method = 'loess'), 'quantile')"
    shape = f"{n_spots:,} spots × {n}"
    run.time_query(f"normexp_parameters, {shape}", "FROM normexp_parameters()")
    timing = run.time_query(f"normalise_two_colour, {shape}", "FROM normalise_two_colour()")
    timing.compare_with("limma", run.measure_r(setup, limma, ["limma"]))
    run.time_query(f"two_colour_expression, {shape}", "FROM two_colour_expression()")
