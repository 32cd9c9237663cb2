"""Fits and carrier probabilities: complex pedigrees, planted marks, masks, saved results and invalid input."""

import duckdb
import numpy as np
import pandas as pd
import pytest
from pytest import approx
from scipy import optimize, stats
from support.heritability_data import create_tables, enumerate_likelihood, make_long_table, parse_pedigree, query_frame
from threadpoolctl import threadpool_limits

from epiduck.demo.families import Families, simulate_mixed_probes, simulate_paper_design

PARAMETERS = (-1.0, 0.8, 0.7, 1.1)
FAMILIES = {
    "singleton": "a",
    "several mates": "a b c d:a+b e:a+c f:a+c",
    "marriage loop": "a b c d e:a+b f:a+b g:c+d h:c+d i:e+g j:f+h",
    "cousins marry": "a b x y c:a+b d:a+b e:c+x f:y+d g:e+f z h:g+z",
    "sibs mate twice over": "a b c:a+b d:a+b e:c+d f:c+d g:e+f",
    "parent and child mate": "a b c:a+b d:a+c e:a+d x f:x+e g:x+e",
}


def evaluate_at_parameters(db, table, values):
    marks = dict(zip(("mu0_mendel", "sd0_mendel", "mu1_mendel", "sd1_mendel"), PARAMETERS, strict=True))
    create_tables(db, pedigree=table, methylation=make_long_table([list(values.values())], values))
    create_tables(db, marks=pd.DataFrame([{"probe_id": "cg0000", **marks}]))
    carriers = query_frame(db, "FROM carrier_probabilities(marks := 'marks')", "individual_id").probability
    return query_frame(db, f"FROM mendelian_loglik{PARAMETERS}").loglik.sum(), carriers.to_dict()


@pytest.mark.parametrize("name", FAMILIES)
def test_likelihood_and_carriers_equal_enumeration(db, name):
    table, rng = parse_pedigree(FAMILIES[name]), np.random.default_rng(1)
    values = {person: rng.normal(0.5) for index, person in enumerate(table.individual_id) if index % 3 != 1}
    loglik, carriers = evaluate_at_parameters(db, table.sample(frac=1, random_state=1), values)
    expected = enumerate_likelihood(table, values, PARAMETERS)
    assert loglik == approx(expected[0], abs=1e-10)
    assert carriers == approx(expected[1], abs=1e-10)


def test_unknown_and_unlisted_parents_are_founders(db):
    values = {"a": 1.0, "c": 0.5, "d": 1.5, "e": -1.0, "f": 0.9}
    loglik, carriers = evaluate_at_parameters(db, parse_pedigree("a c:+a d:+a e:ghost+d f:ghost+d"), values)
    expected = enumerate_likelihood(parse_pedigree("a x y ghost c:x+a d:y+a e:ghost+d f:ghost+d"), values, PARAMETERS)
    assert loglik == approx(expected[0])
    assert carriers == approx({person: expected[1][person] for person in values})


def test_identical_twins_are_one_genome_measured_twice(db):
    twins = parse_pedigree("a b x y s:a+b=t u:a+b=t c:s+x d:u+y")
    loglik, carriers = evaluate_at_parameters(db, twins, {"s": 1.0, "c": 0.4, "d": 1.2})
    assert loglik == approx(
        enumerate_likelihood(parse_pedigree("a b x y s:a+b c:s+x d:s+y"), {"s": 1, "c": 0.4, "d": 1.2}, PARAMETERS)[0]
    )
    assert carriers["s"] == carriers["u"]
    both = evaluate_at_parameters(db, twins, {"s": 1.0, "u": -1.0, "c": 0.4, "d": 1.2})[0]
    assert both - loglik == approx(
        np.log(stats.norm.pdf(-1, [-1, 0.7], [0.8, 1.1]) @ [1 - carriers["u"], carriers["u"]])
    )
    kinship = query_frame(db, "FROM kinship()", ["individual_id", "relative_id"]).kinship
    assert [kinship["s", "u"], kinship["c", "d"], kinship["c", "u"], kinship["x", "y"]] == [0.5, 0.125, 0.25, 0]


def test_kinship_under_inbreeding(db):
    create_tables(db, pedigree=parse_pedigree(FAMILIES["cousins marry"]))
    kinship = query_frame(db, "FROM kinship()", ["individual_id", "relative_id"]).kinship
    assert [kinship["e", "f"], kinship["g", "g"], kinship["f", "e"]] == [1 / 16, 17 / 32, 1 / 16]


@pytest.fixture
def study(db):
    """Probes 0-19 are inherited, 20-59 bimodal in unrelated people, and 60-119 noise."""
    rng = np.random.default_rng(2)
    families, typed = simulate_paper_design(rng)
    shifted = np.zeros((120, len(typed)))
    shifted[:20] = families.simulate_carriers(20, 0.6, rng)[:, typed]
    shifted[20:60] = rng.random((40, len(typed))) < rng.uniform(0.02, 0.3, (40, 1))
    m = rng.uniform(-4, 4, (120, 1)) + rng.choice([-3, 3], (120, 1)) * shifted + rng.normal(0, 0.4, shifted.shape)
    m[rng.random(m.shape) < 0.02] = np.nan
    affected, age = families.simulate_disease(np.zeros(len(families)), rng)
    create_tables(
        db, pedigree=families.to_table(affected=affected, age=age), methylation=make_long_table(m, families.ids[typed])
    )
    return families, typed, shifted, m


def test_planted_marks_lead_and_their_carriers_are_found(db, study):
    shifted = study[2]
    marks = query_frame(db, "FROM heritable_marks()", "probe_id")
    assert marks.delta_l[:20].min() > 20 > marks.delta_l[20:].max()
    assert marks.delta_l[20:60].median() < 0 and marks.delta_l[60:].abs().max() < 5
    assert marks.note.str.contains("unmasked").all() and marks.masked.isna().all()
    carriers = query_frame(db, "FROM carrier_probabilities(top := 20) WHERE typed", ["probe_id", "individual_id"])
    assert np.abs(carriers.probability.to_numpy().reshape(20, -1) - shifted[:20]).mean() < 0.01


@threadpool_limits.wrap(1)
def test_the_mixture_reaches_the_maximum_that_a_general_optimiser_finds(db):
    rng = np.random.default_rng(3)
    families, typed = simulate_paper_design(rng)
    m = simulate_mixed_probes(families, typed, 10, rng)
    create_tables(db, pedigree=families.to_table(), methylation=make_long_table(m, families.ids[typed]))
    for x, fit in zip(m, query_frame(db, "FROM heritable_marks()", "probe_id").itertuples(), strict=True):

        def compute_loss(p, x=x):
            logs = np.log([[0.9901], [0.0099]]) - ((x - p[::2, None]) / p[1::2, None]) ** 2 / 2 - np.log(p[1::2, None])
            return len(x) * np.log(2 * np.pi) / 2 - np.logaddexp(*logs).sum()

        bounds = [(None, None), (min(0.1, x.std() / 4), None)] * 2
        starts = [(rng.choice(x), x.std(), centre, 0.3) for centre in np.linspace(x.min(), x.max(), 12)]
        assert fit.ll_mix > -min(optimize.minimize(compute_loss, start, bounds=bounds).fun for start in starts) - 0.01
        assert fit.ll_mix == approx(
            -compute_loss(np.array([fit.mu0_mix, fit.sd0_mix, fit.mu1_mix, fit.sd1_mix])), abs=1e-8
        )


def test_a_missing_value_leaves_out_the_person(db, study):
    person = study[0].ids[study[1][5]]
    db.execute(f"CREATE VIEW without AS FROM methylation WHERE sample_id != '{person}'")
    db.execute(f"UPDATE methylation SET m_value = NULL WHERE sample_id = '{person}'")
    missing, absent = (
        query_frame(db, f"FROM heritable_marks(source := '{s}')", "probe_id") for s in ("methylation", "without")
    )
    assert missing.delta_l[:20].to_numpy() == approx(absent.delta_l[:20].to_numpy(), abs=1e-3)


def test_results_do_not_depend_on_row_order_or_on_other_probes(db, study):
    all_probes = query_frame(db, "FROM heritable_marks()", "probe_id")
    db.execute("CREATE VIEW people AS FROM pedigree ORDER BY hash(individual_id)")
    db.execute("CREATE VIEW cells AS FROM methylation ORDER BY hash(probe_id, sample_id)")
    call = "FROM heritable_marks(probe_ids := ['cg0077', 'cg0003', 'nowhere'], pedigree := 'people', source := 'cells')"
    subset = query_frame(db, call, "probe_id")
    assert list(subset.delta_l[:2]) == list(all_probes.delta_l[["cg0003", "cg0077"]])
    assert subset.note["nowhere"] == "not in cells"


def test_masks_keep_artefacts_out_of_the_top(db, study):
    probes = pd.DataFrame(
        {"probe_id": [f"cg{index:04}" for index in range(119)], "chrom": "chr1", "snp_distance": pd.NA}
    )
    probes.loc[0, "chrom"], probes.loc[[1, 2], "snp_distance"], probes.loc[3:12, "snp_distance"] = "chrX", [10, 11], 0
    create_tables(db, probes=probes.astype({"snp_distance": "Int64"}))
    marks = query_frame(db, "FROM heritable_marks()", "probe_id")
    assert list(marks.masked[:3]) == [True, True, False] and list(marks["rank"][:3].isna()) == [True, True, False]
    assert marks.delta_l.notna().all() and "not in the probes table" in marks.note.iloc[-1]
    top = set(query_frame(db, "FROM mark_association(top := 8)").probe_id)
    assert top == {f"cg{index:04}" for index in (2, *range(13, 20))}
    assert "cg0001" in set(query_frame(db, "FROM mark_association(top := 20, mask := false)").probe_id)
    bands = query_frame(db, "FROM snp_proximity_by_delta_l")
    assert (bands.n_probes.sum(), bands.n_near_snp.sum()) == (119, 11)
    assert bands.odds_ratio_per_10[0] > 1 and bands.p_value[0] < 1e-5
    limits = stats.binomtest(int(bands.n_near_snp.iloc[-1]), int(bands.n_probes.iloc[-1])).proportion_ci(
        method="wilson"
    )
    assert list(bands.iloc[-1][["ci_low", "ci_high"]]) == approx(list(limits), abs=1e-5)


def test_epicv2_probes_meet_a_manifest_and_saved_marks_that_lack_their_suffixes(db, study):
    db.execute("""
        CREATE TABLE probes AS
        SELECT DISTINCT probe_id, if(probe_id = 'cg0000', 'chrX', 'chr1') AS chrom, 50 AS snp_distance FROM methylation;
        CREATE TABLE fitted AS FROM heritable_marks()""")
    plain = query_frame(db, "FROM carrier_probabilities(top := 5, marks := 'fitted')")
    db.execute("UPDATE methylation SET probe_id = probe_id || '_TC21'")
    assert list(query_frame(db, "FROM heritable_marks() WHERE masked").probe_id) == ["cg0000_TC21"]
    actual = query_frame(db, "FROM carrier_probabilities(top := 5, marks := 'fitted')")
    assert list(actual.probe_id) == list(plain.probe_id + "_TC21")
    assert list(actual.probability) == approx(list(plain.probability))


@pytest.mark.parametrize("method", ["maximum", "paper"])
def test_later_steps_take_saved_results_without_fitting(db, study, method, monkeypatch):
    direct = query_frame(db, f"FROM mark_association(top := 30, method := '{method}')")
    db.execute(f"CREATE TABLE fitted AS FROM heritable_marks(method := '{method}')")
    monkeypatch.delattr("epiduck.udfs.heritability.fitting.fit_models")
    db.execute("CREATE TABLE carried AS FROM carrier_probabilities(top := 30, marks := 'fitted')")
    for saved in ("marks := 'fitted'", "carriers := 'carried'"):
        pd.testing.assert_frame_equal(query_frame(db, f"FROM mark_association(top := 30, {saved})"), direct)
    assert query_frame(db, "WITH none AS (FROM fitted LIMIT 0) FROM mark_association(marks := 'none')").empty


def test_untestable_probes_keep_their_rows_and_spikes_do_not_score(db, study):
    families, typed, _, m = study
    odd = np.array(
        [np.full(len(typed), 0.3), np.where(np.arange(len(typed)) < 3, m[70], np.nan), m[70].round(1), m[70]]
    )
    odd[3, :2] = 19.9
    create_tables(db, methylation=make_long_table(odd, families.ids[typed]))
    marks = query_frame(db, "FROM heritable_marks(mask := false)", "probe_id")
    assert list(marks.note[:2]) == ["constant", "fewer than 5 people have a value"]
    assert marks.delta_l[:2].isna().all() and marks.delta_l[2:].abs().max() < 6
    assert len(query_frame(db, "FROM mark_association()")) == 2


def test_a_family_of_hundreds_does_not_overflow(db):
    rng = np.random.default_rng(4)
    family = Families.simulate([400], rng)
    carriers = family.simulate_carriers(30, 1.0, rng)
    carriers = carriers[carriers.sum(axis=1).argmax()]
    create_tables(
        db,
        pedigree=family.to_table(),
        methylation=make_long_table([12 * carriers + rng.normal(0, 0.15, len(family))], family.ids),
    )
    assert query_frame(db, "FROM heritable_marks()").delta_l[0] > 50
    actual = query_frame(db, "FROM carrier_probabilities()", "individual_id").probability
    assert actual.to_numpy() == approx(carriers.astype(float), abs=1e-6)


def test_ids_may_repeat_across_families_and_samples_may_be_strangers_or_replicates(db, study, caplog):
    expected = query_frame(db, "FROM heritable_marks()", "probe_id").delta_l
    db.execute("""
        CREATE TABLE numbers AS
        SELECT family_id, individual_id AS id, row_number() OVER (PARTITION BY family_id ORDER BY id) AS n
        FROM pedigree;
        CREATE TABLE renamed AS
        SELECT p.family_id, own.n AS individual_id, f.n AS father_id, m.n AS mother_id
        FROM pedigree p JOIN numbers own ON own.id = individual_id
        LEFT JOIN numbers f ON f.id = father_id LEFT JOIN numbers m ON m.id = mother_id;
        INSERT INTO methylation SELECT probe_id, sample_id || '-again', m_value FROM methylation;
        INSERT INTO methylation SELECT DISTINCT probe_id, 'stranger', 9 FROM methylation;
        CREATE TABLE samples AS
        SELECT id || copy AS sample_id, n AS subject_id, family_id FROM numbers, (VALUES (''), ('-again')) t(copy)
        UNION ALL VALUES ('stranger', 999, NULL)""")
    actual = query_frame(db, "FROM heritable_marks(pedigree := 'renamed')", "probe_id").delta_l
    assert actual[:20].to_numpy() == approx(expected[:20].to_numpy(), abs=1e-3)
    assert "1 samples are in no pedigree" in caplog.text and "Averaged the samples of 210 people" in caplog.text
    db.execute("ALTER TABLE samples DROP family_id")
    with pytest.raises(duckdb.Error, match="Give its family_id"):
        query_frame(db, "FROM heritable_marks(pedigree := 'renamed')")


@pytest.mark.parametrize(
    ("people", "message"),
    [
        ("a:b+c b:a+d", "own ancestors"),
        ("a a", "more than one row for a"),
        ("a:b+b", "both father and mother"),
        ("a:b+c=t d:b+e=t", "share a twin_id"),
        ("x y", "No sample of methylation is in the pedigree"),
    ],
)
def test_faulty_pedigrees_are_named(db, people, message):
    create_tables(db, pedigree=parse_pedigree(people), methylation=make_long_table([[1.0]], ["a"]))
    with pytest.raises(duckdb.Error, match=message):
        query_frame(db, "FROM heritable_marks()")


def test_hopeless_inbreeding_is_refused(db):
    rng = np.random.default_rng(5)
    people = [
        f"g{g}-{i}:g{g - 1}-{rng.integers(15)}+g{g - 1}-{rng.integers(15, 30)}" for g in range(1, 12) for i in range(30)
    ]
    create_tables(
        db,
        pedigree=parse_pedigree(" ".join(people)),
        methylation=make_long_table([rng.normal(size=30)], [f"g11-{i}" for i in range(30)]),
    )
    with pytest.raises(duckdb.Error, match="too many interlocking inbreeding loops"):
        query_frame(db, "FROM heritable_marks()")


@pytest.mark.parametrize("method", ["maximum", "paper"])
@pytest.mark.parametrize("shape", ["singletons", "one family", "an untyped family", "half sibs and twins"])
def test_every_step_runs_on_unusual_studies(db, shape, method):
    rng, names = np.random.default_rng(6), [f"p{index}" for index in range(12)]
    table = {
        "singletons": pd.concat([parse_pedigree(name, name) for name in names]),
        "one family": parse_pedigree(" ".join(f"{name}:a+b" for name in names)),
        "an untyped family": pd.concat(
            [parse_pedigree(" ".join(f"{name}:a+b" for name in names)), parse_pedigree("x y z:x+y", "e")]
        ),
        "half sibs and twins": parse_pedigree(
            "p0:+m=t p1:+m=t " + " ".join(f"{n}:+p{i % 2}" for i, n in enumerate(names[2:]))
        ),
    }[shape]
    table = table.assign(affected=np.arange(len(table)) % 2 == 0, age=rng.integers(30, 80, len(table)))
    create_tables(
        db,
        pedigree=table,
        methylation=make_long_table(rng.normal(size=(4, 12)) / 3 + 3 * (rng.random((4, 12)) < 0.4), names),
    )
    carriers = query_frame(db, f"FROM carrier_probabilities(method := '{method}')")
    assert len(carriers) == 4 * len(table) and carriers.probability.between(0, 1).all()
    assert query_frame(db, f"FROM mark_association(method := '{method}')").p_value.between(0.002, 1).all()
    fit = query_frame(db, f"FROM heritable_marks(probe_ids := (SELECT list('cg0001')), method := '{method}')").iloc[0]
    arguments = f"{fit.mu0_mendel}, {fit.sd0_mendel}, {fit.mu1_mendel}, {fit.sd1_mendel}, method := '{method}'"
    assert query_frame(db, f"FROM mendelian_loglik({arguments}) WHERE probe_id = 'cg0001'").loglik.sum() == approx(
        fit.ll_mendel
    )
    assert query_frame(db, "FROM heritable_marks(probe_ids := [])").empty


def test_the_store_gives_what_plain_tables_give(db, store, study):
    store.ingest("pedigree", db.sql("FROM pedigree").to_arrow_table())
    store.ingest("methylation", db.sql("FROM methylation").to_arrow_table())
    plain, stored = (
        query_frame(connection, "FROM mark_association(top := 20)", "probe_id") for connection in (db, store)
    )
    for name in ("delta_l", "p_value", "p_lrt"):
        assert stored[name].to_numpy() == approx(plain[name].to_numpy(), rel=1e-3)
