"""Survival analyses of subjects, against R's survival and on the clinical tables that cohorts have."""

import shutil
import subprocess

import numpy as np
import pandas as pd
import pytest
from pytest import approx


def simulate_subjects(seed=1, n=150):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame({"subject_id": [f"p{index:04}" for index in range(n)], "age": rng.normal(60, 10, n)})
    frame = frame.assign(stage=rng.choice(list("abc"), n), arm=rng.choice(["x", "y"], n), ward=rng.integers(0, 25, n))
    frame["start"] = rng.integers(0, 6, n)
    frame["t"] = frame.start + np.ceil(rng.exponential(12 / np.where(frame.stage == "c", 2, 1)))
    return frame.assign(died=(rng.random(n) < 0.7).astype(int), site=rng.choice(["u", "v", "w"], n))


def query_frame(db, query, frame):
    db.register("samples", frame)
    return db.sql(query).df()


R_SCRIPT = """
library(survival); d <- read.csv("data.csv"); show <- function(...) cat(sprintf("%.15g", c(...)), "\\n")
for (ties in c("efron", "breslow")) {
    fit <- coxph(Surv(start, t, died) ~ stage + log(age) * arm + strata(site), d, ties = ties, eps = 1e-11)
    without_stage <- update(fit, . ~ . - stage)
    show(coef(fit), sqrt(diag(fit$var)), cox.zph(fit)$table[, 3], 2 * (fit$loglik[2] - without_stage$loglik[2]))
}
show(sqrt(diag(coxph(Surv(start, t, died) ~ stage + age, d, cluster = ward, eps = 1e-11)$var)))
curve <- survfit(Surv(start, t, died) ~ stage, d)
show(curve$n.risk, curve$surv, curve$lower)
show(survdiff(Surv(t, died) ~ stage + strata(site), d)$chisq, summary(survfit(Surv(t, died) ~ stage, d))$table[, 7])
"""


@pytest.mark.reference
@pytest.mark.skipif(not shutil.which("Rscript"), reason="needs R")
def test_models_and_curves_agree_with_r(db, tmp_path):
    frame = simulate_subjects()
    frame.to_csv(tmp_path / "data.csv")
    (tmp_path / "peer.R").write_text(R_SCRIPT)
    output = subprocess.run(["Rscript", "peer.R"], cwd=tmp_path, check=True, capture_output=True, text=True).stdout
    *models, robust, curves, log_rank = (
        np.array(line.replace("NA", "nan").split(), float) for line in output.splitlines()
    )
    model = "FROM fit_survival_model('t', 'died', '{}', entry := 'start', ties := '{}')"
    for ties, expected in zip(("efron", "breslow"), models, strict=True):
        fit = query_frame(db, model.format("~ stage + log(age) * arm + strata(site)", ties), frame)
        assert list(fit.term) == ["stage=b", "stage=c", "log(age)", "arm=y", "log(age):arm=y"]
        actual = [*fit.estimate, *fit.std_error, *fit.p_proportional[1:], fit.p_proportional_global[0]]
        assert [*actual, -2 * np.log(fit.p_term[0])] == approx(expected, rel=1e-6)
    fit = query_frame(db, model.format("~ stage + age + cluster(ward)", "efron"), frame)
    assert list(fit.std_error) == approx(robust, rel=1e-6)
    fit = query_frame(db, "FROM estimate_survival('t', 'died', 'stage', entry := 'start')", frame)
    assert [*fit.n_at_risk, *fit.survival, *fit.ci_low] == approx(curves, nan_ok=True)
    fit = query_frame(db, "FROM estimate_survival('t', 'died', 'stage', strata := ['site'])", frame)
    assert [fit.statistic[0], *fit.groupby("group")["median"].first()] == approx(log_rank)


@pytest.mark.parametrize("ties", ["efron", "breslow"])
def test_the_leukaemia_model_matches_the_reference(db, shared, ties):
    directory = shared / "reference/tumour_genome/laml"
    expected = pd.read_csv(directory / "cox.tsv.gz", sep="\t").query("ties == @ties")
    terms, overall = expected.iloc[:-1], expected.iloc[-1]
    query = f"FROM fit_survival_model('days', 'event', '~ {' + '.join(terms.term)}', ties := '{ties}')"
    fit = query_frame(db, query, pd.read_csv(directory / "cox_input.tsv.gz", sep="\t"))
    assert (list(fit.term), fit.n_subjects[0], fit.n_events[0]) == (list(terms.term), 181, 116)
    for name in ("hazard_ratio", "ci_low", "ci_high", "p_value"):
        assert list(fit[name]) == approx(list(terms[name]), rel=1e-6)
    assert [*fit.p_proportional, fit.p_proportional_global[0]] == approx(list(expected.zph_p), rel=1e-6)
    assert fit.log_likelihood[0] == approx(overall.log_likelihood)


def test_tcga_acc_counts_patients_and_not_aliquots(store, shared):
    directory = shared / "reference/tumour_genome/miniacc"
    store.ingest("samples", directory / "clinical.tsv.gz")
    store.ingest("samples", {"sample_id": pd.read_csv(directory / "sample_map.tsv.gz", sep="\t").barcode.unique()})
    query = (
        "SELECT DISTINCT \"group\", n_subjects, statistic FROM estimate_survival('survival_time', 'died', 'C1A.C1B')"
    )
    fit = store.sql(query).df()
    assert (fit.n_subjects.sum(), fit.statistic[0]) == (78, approx(19.977, abs=1e-3))
    assert store.sql("SELECT count(*), sum(died::INT) FROM subjects").fetchall() == [(92, 34)]


def test_further_assays_do_not_change_a_log_rank_test(store, shared):
    directory = shared / "cases/design/aliquots"
    store.ingest("samples", directory / "clinical.tsv")
    for name in ("rna", "mirna", "rppa"):
        store.ingest("expression", directory / f"{name}.tsv", table=name, scale="log")
        [(test,)] = store.sql("SELECT log_rank_test(t, e, arm) FROM subjects").fetchall()
        assert (test["n"], test["p_value"]) == (12, approx(0.088, abs=5e-4))
        assert store.sql("SELECT min(p_value) FROM estimate_survival('t', 'e', 'arm')").fetchall() == [
            (approx(test["p_value"]),)
        ]


def test_repeated_and_shuffled_samples_give_the_subjects_model(db):
    frame = simulate_subjects(2)
    query = "FROM fit_survival_model('t', 'died', '~ stage + age')"
    expected = query_frame(db, query, frame)
    normals = frame.assign(tissue="normal", stage="none", t=None)
    samples = pd.concat([normals, frame.assign(tissue="Primary Tumor"), frame[:40].assign(tissue="Primary Tumor")])
    samples = samples.assign(sample_id=range(len(samples)), t=samples.t.astype(float))
    pd.testing.assert_frame_equal(query_frame(db, query, samples.sample(frac=1, random_state=1)), expected)


def test_delayed_entry_removes_the_bias_of_left_truncation(db):
    rng = np.random.default_rng(3)
    frame = pd.DataFrame({"x": rng.integers(0, 2, 12_000), "died": 1})
    frame = frame.assign(t=rng.exponential(1 / np.where(frame.x, 2, 1)), start=rng.uniform(0, 0.5 + 2 * frame.x))
    frame = frame[frame.t > frame.start]
    query = "SELECT hazard_ratio FROM fit_survival_model('t', 'died', '~ x'{})"
    assert query_frame(db, query.format(", entry := 'start'"), frame).hazard_ratio[0] == approx(2, rel=0.1)
    assert query_frame(db, query.format(""), frame).hazard_ratio[0] < 1.6


def test_relatives_get_robust_errors(db):
    frame = simulate_subjects(4, 60)
    siblings = pd.concat([frame.assign(subject_id=frame.subject_id + suffix) for suffix in "abc"], ignore_index=True)
    families = siblings.subject_id.str[:-1]
    children = pd.DataFrame({"family_id": families, "individual_id": siblings.subject_id, "father_id": families + "f"})
    queries = "FROM fit_survival_model('t', 'died', '~ stage')", "FROM estimate_survival('t', 'died', 'stage')"
    model, curves = (query_frame(db, query, frame) for query in queries)
    db.register("pedigree", children.assign(mother_id=families + "m"))
    # Copies of a subject add no information.
    assert list(query_frame(db, queries[0], siblings).std_error) == approx(list(model.std_error), rel=0.25)
    assert query_frame(db, queries[1], siblings).statistic[0] == approx(curves.statistic[0], rel=0.35)


def test_an_infinite_estimate_is_null_and_the_others_remain(db):
    frame = simulate_subjects(5)
    frame.loc[frame.stage == "b", "died"] = 0
    fit = query_frame(db, "FROM fit_survival_model('t', 'died', '~ stage + site + strata(site)')", frame)
    assert list(fit.note.fillna("").str[:8]) == ["separati", "", "constant", "constant"]
    assert list(fit.hazard_ratio.notna()) == [False, True, False, False]
    assert fit.p_term[0] < 1e-6


@pytest.mark.parametrize(
    "labels", [("Alive", "Dead"), ("0:LIVING", "1:DECEASED"), ("0:DiseaseFree", "1:Recurred/Progressed"), ("no", "YES")]
)
def test_events_are_read_from_text(db, labels):
    frame = simulate_subjects()
    frame["status"] = np.array(labels, object)[frame.died]
    frame.loc[0, ["status", "died"]] = "[Not Available]", None
    for query in (
        "FROM fit_survival_model('t', '{}', '~ arm')",
        "SELECT unnest(log_rank_test(t, {}, arm)) FROM samples",
    ):
        pd.testing.assert_frame_equal(*(query_frame(db, query.format(name), frame) for name in ("status", "died")))


@pytest.mark.parametrize(
    "query",
    [
        "FROM fit_survival_model('{}', 'dead', '~ x')",
        "FROM estimate_survival('{}', 'dead')",
        "SELECT kaplan_meier({}, dead) FROM samples",
        "SELECT log_rank_test({}, dead, x) FROM samples",
        "SELECT cox_regression({}, dead, x) FROM samples",
    ],
)
@pytest.mark.parametrize(("time", "message"), [("days_to_death", "every censored subject"), ("t", "negative.*-30")])
def test_biased_and_negative_times_are_refused(db, shared, query, time, message):
    frame = pd.read_csv(shared / "cases/design/surv.tsv", sep="\t").assign(x=[0, 1, 1] * 4)
    with pytest.raises(Exception, match=message):
        query_frame(db, query.format(time), frame)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda frame: frame.assign(died=frame.died + 1), "died has the value 2"),
        (lambda frame: frame.assign(died=0), "has an event"),
        (lambda frame: frame.assign(start=frame.t + 1), "start is after t"),
        (lambda frame: frame.assign(t=frame.t.where(frame.died == 0)), "every subject with an event"),
        (lambda frame: pd.concat([frame, frame[:1].assign(t=99)]), "t differs between the samples of p0000"),
        (lambda frame: frame.assign(arm=None), "No subject has a value"),
    ],
)
def test_unusable_input_is_refused(db, change, message):
    with pytest.raises(Exception, match=message):
        query_frame(db, "FROM fit_survival_model('t', 'died', '~ arm', entry := 'start')", change(simulate_subjects()))
