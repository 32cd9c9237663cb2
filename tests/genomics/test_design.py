"""The study design's rules, through SQL: tissues, units, covariates, failed detection, probe versions and features."""

import duckdb
import numpy as np
import pyarrow as pa
import pytest

from epiduck.common.messages import collect_notices
from epiduck.genomics.design import Cohort, select_comparison, select_design

COMPARISON = "'status', 'case', 'control'"
WELCH = f"differential_methylation({COMPARISON}, test := 'welch'{{}})"


def simulate_betas(rng, n_probes, n_samples, shift=0):
    logits = rng.choice([-2.5, 2.5], (n_probes, 1)) + rng.normal(0, 0.25, (n_probes, n_samples)) + shift
    return 1 / (1 + np.exp(-logits))


def name_samples(count):
    return [f"s{index:03}" for index in range(count)]


def name_probes(count):
    return [f"cg{index:08}" for index in range(count)]


def build_long_table(betas, samples=None, probes=None, **values):
    samples, probes = samples or name_samples(betas.shape[1]), probes or name_probes(len(betas))
    columns = {"probe_id": np.repeat(probes, len(samples)), "sample_id": np.tile(samples, len(probes))}
    return pa.table(columns | {name: block.ravel() for name, block in {"beta": betas, **values}.items()})


def build_sheet(is_case, **columns):
    return pa.table(
        {"sample_id": name_samples(len(is_case)), "status": np.where(is_case, "case", "control"), **columns}
    )


def create_tables(connection, **tables):
    for name, table in tables.items():
        connection.from_arrow(table).create(name)


def fetch_p_values(connection, call, prefix=""):
    return dict(connection.sql(f"{prefix} SELECT probe_id, p_value FROM {call}").fetchall())


def count_hits(connection, call, condition="q_value < 0.05"):
    return connection.sql(f"SELECT count(*) FROM {call} WHERE {condition}").fetchall()[0][0]


@pytest.mark.parametrize(
    ("cases", "controls", "expected"),
    [
        ("TTTNNN", "TTTNNN", "TTTTTT"),
        ("TTMNNNN", "TTBBBB", "TTMTT"),
        ("TTT", "NNN", "TTTNNN"),
        ("TTTAAA", "NNN", "TTTNNN"),
        ("TTTNNN", "NNN", "NNNNNN"),
        ("TTTTN", "NNNN", "TTTTNNNN"),
        ("BBBNN", "BBBNN", "BBBBBB"),
        ("TT-NN", "TT-NN", "TT-TT-"),
    ],
)
def test_a_comparison_uses_one_tissue(cases, controls, expected):
    label_by_code = {"T": "Primary Tumor", "M": "metastasis", "N": "normal", "A": "adjacent", "B": "blood", "-": None}
    codes = list(cases + controls)
    sheet = build_sheet(np.arange(len(codes)) < len(cases), code=codes, tissue=[label_by_code[code] for code in codes])
    groups = select_comparison(sheet, name_samples(len(codes)), "status", "case", "control")
    assert "".join(groups.sheet["code"].to_pylist()) == expected


def test_tissues_are_kept_if_the_model_distinguishes_them():
    tissue = ["tumour", "normal"] * 6
    sheet = build_sheet(
        np.arange(12) < 6, tissue=tissue, kind=[t[0] for t in tissue], age=np.arange(12) + 0.5, plate=[1, 2] * 6
    )
    sizes = [
        len(select_design(sheet, name_samples(12), ["status"], covariates).samples)
        for covariates in (["tissue"], ["kind"], ["age"], ["plate"], [])
    ]
    assert sizes == [12, 12, 6, 6, 6]


def test_a_patient_level_factor_compares_tumours(store):
    subjects = [f"TCGA-AA-{index:04}" for index in range(8)]
    store.ingest("samples", {"bcr_patient_barcode": subjects, "her2": ["pos"] * 4 + ["neg"] * 4})
    values = {
        f"{subject}-{code}A-11R-A002-07": np.arange(5) + index % 4 / 10 + 4 * (code == "01" and index < 4)
        for index, subject in enumerate(subjects)
        for code in ("01", "11")
    }
    store.ingest("expression", {"gene": list("ABCDE"), **values}, scale="log")
    with collect_notices() as notices:
        rows = store.sql("SELECT difference, n_cases FROM differential_expression('her2', 'pos', 'neg')").fetchall()
    assert rows == [(pytest.approx(4), 4)] * 5
    assert len(notices) == 1 and "8 samples are used (tumour)" in notices[0]


def test_a_clean_study_has_no_notice(db):
    sheet = build_sheet(np.arange(12) < 6, sex=["m", "f"] * 6, tissue=["blood"] * 12)
    create_tables(db, samples=sheet, methylation=build_long_table(simulate_betas(np.random.default_rng(0), 20, 12)))
    with collect_notices() as notices:
        assert len(fetch_p_values(db, WELCH.format(""))) == 20
    assert notices == []


PEDIGREE = pa.table(
    {
        "family_id": ["F"] * 4 + ["G"] * 2,
        "individual_id": ["a", "b", "c", "wife", "d", "e"],
        "father_id": ["dad", "dad", "a", None, None, None],
        "mother_id": ["mum", "mum", "other", None, None, None],
    }
)


def test_units_follow_kinship():
    sheet = pa.table({"sample_id": name_samples(7), "subject_id": ["a", "a", "b", "c", "wife", "d", "e"]})
    cohort = Cohort(name_samples(7), sheet, pedigree=PEDIGREE)
    assert cohort.units.tolist() == [0, 0, 0, 0, 3, 1, 2]
    assert cohort.kinship[0].tolist() == [1, 1, 0.5, 0.5, 0, 0, 0]
    assert cohort.kinship[2, 3] == 0.25
    assert cohort.select_independent().samples == ["s000", "s004", "s005", "s006"]
    assert cohort.select_independent(np.arange(7) == 1).samples == ["s000", "s001", "s004", "s005", "s006"]
    assert len(cohort.select_independent(relatives=False).samples) == 6
    assert cohort.take(np.arange(3, 7)).kinship is None


def test_the_pedigree_reaches_a_function_that_declares_only_a_sheet(db):
    family, samples = np.arange(24) // 4, name_samples(24)
    parents = {name: [f"{name}{number}" for number in family] for name in ("father_id", "mother_id")}
    pedigree = pa.table({"family_id": family, "individual_id": samples, **parents})
    create_tables(db, samples=build_sheet(family < 3, family=family), pedigree=pedigree)
    query = """SELECT max(n) FROM (SELECT count(DISTINCT level) AS n FROM permuted_labels('status'{})
        JOIN samples USING (sample_id) GROUP BY permutation, family)"""
    assert [db.sql(query.format(option)).fetchall()[0][0] for option in ("", ", pedigree := NULL")] == [1, 2]


@pytest.mark.parametrize(("name", "n_batches"), [("plate", 3), ("Sample_Plate", 9), ("wave", 3)])
def test_a_batch_coded_as_integers_is_categorical(db, name, n_batches):
    rng = np.random.default_rng(n_batches)
    batch = np.repeat(np.arange(n_batches), 72 // n_batches)
    is_case = rng.random(72) < np.where(batch % 3 == 1, 0.85, 0.25)
    betas = simulate_betas(rng, 300, 72, rng.normal(0, 0.6, (300, n_batches))[:, batch])
    create_tables(db, samples=build_sheet(is_case, **{name: batch + 1}), methylation=build_long_table(betas))
    assert count_hits(db, f"differential_methylation({COMPARISON})") > 30
    assert count_hits(db, f"differential_methylation({COMPARISON}, covariates := ['{name}'])") == 0


def test_a_measurement_with_units_is_refused(db):
    sheet = build_sheet(np.arange(20) < 10, age=[f"{40 + index // 2} years" for index in range(20)])
    create_tables(db, samples=sheet, methylation=build_long_table(simulate_betas(np.random.default_rng(0), 5, 20)))
    with pytest.raises(duckdb.Error, match="column age mixes numbers with text, as in '40 years'"):
        count_hits(db, f"differential_methylation({COMPARISON}, covariates := ['age'])")


@pytest.mark.parametrize("source", ["methylation", "copied"])
def test_values_that_failed_detection_are_missing_and_stay_stored(store, source):
    rng = np.random.default_rng(1)
    is_case = np.arange(92) < 42
    has_failed = rng.random((600, 92)) < np.where(is_case, 0.1, 0.01) * (np.arange(600) < 100)[:, None]
    betas = np.where(has_failed, rng.normal(0.5, 0.05, has_failed.shape), simulate_betas(rng, 600, 92))
    store.ingest("samples", build_sheet(is_case))
    store.ingest("methylation", build_long_table(betas, detection_p=np.where(has_failed, 0.3, 0.01)))
    store.sql("CREATE TEMP VIEW copied AS FROM methylation")
    store.sql("CREATE TEMP VIEW unmasked AS SELECT * EXCLUDE (detection_p) FROM methylation")
    assert count_hits(store, "methylation", "true") == betas.size
    assert count_hits(store, f"ievora({COMPARISON}, source := 'unmasked')", "rank NOTNULL") > 10
    assert count_hits(store, f"ievora({COMPARISON}, source := '{source}')", "rank NOTNULL") == 0
    call = WELCH.format(f", source := '{source}'")
    assert store.sql(f"SELECT sum(n_cases + n_controls) FROM {call}").fetchall()[0][0] == (~has_failed).sum()


@pytest.mark.parametrize("is_shuffled", [False, True])
def test_epic_v2_probes_match_their_older_names(store, is_shuffled):
    rng = np.random.default_rng(2)
    betas, samples, probes = simulate_betas(rng, 3000, 12).round(3), name_samples(12), name_probes(3000)
    betas[0, 6:] = 0.5
    store.ingest("samples", build_sheet(np.arange(12) % 2 == 0))
    store.ingest("methylation", build_long_table(betas), table="expected")
    store.ingest("methylation", build_long_table(betas[:, :6], samples[:6]))
    # The first probe has two replicates, and one probe is new.
    names = [*(f"{probe}_TC21" for probe in probes), f"{probes[0]}_TC22", "cg99999999_BC11"]
    values = np.vstack([betas[:, 6:], np.full((1, 6), 0.75), betas[-1:, 6:]])
    values[0] = 0.25
    order = rng.permutation(len(names)) if is_shuffled else np.arange(len(names))
    store.ingest("methylation", build_long_table(values[order], samples[6:], [names[index] for index in order]))
    actual, expected = (fetch_p_values(store, WELCH.format(option)) for option in ("", ", source := 'expected'"))
    assert actual.pop("cg99999999_BC11") is not None
    assert actual == pytest.approx(expected)


@pytest.mark.parametrize("n_male_cases", [1, 5, 30])
@pytest.mark.parametrize("known", ["sex and probes", "sex", "sex as 0 and 1", "probes"])
def test_sex_chromosomes_do_not_mimic_an_effect(db, known, n_male_cases):
    rng = np.random.default_rng(n_male_cases)
    is_case, is_male, on_x = np.arange(92) < 42, np.arange(92) < n_male_cases, np.arange(400) >= 300
    betas = simulate_betas(rng, 400, 92)
    betas[np.ix_(on_x, ~is_male)] = rng.normal(0.45, 0.03, (100, 92 - n_male_cases))
    # One probe on X has a true effect.
    betas[-1, is_case & ~is_male] += 0.15
    sex = {"sex": is_male * 1 if "0" in known else np.where(is_male, "M", "F")} if "sex" in known else {}
    create_tables(db, samples=build_sheet(is_case, **sex), methylation=build_long_table(betas))
    if "probes" in known:
        create_tables(db, probes=pa.table({"probe_id": name_probes(400), "chrom": np.where(on_x, "chrX", "chr1")}))
    assert count_hits(db, f"ievora({COMPARISON})", "q_variance < 0.001") == 0
    hits = db.sql(f"SELECT probe_id FROM {WELCH.format('')} WHERE q_value < 0.01").fetchall()
    assert hits == [(name_probes(400)[-1],)]


def test_sex_chromosomes_are_whole_if_sex_is_balanced_or_in_the_model(db):
    index = np.arange(40)
    sheet = build_sheet(index < 20, sex=np.where(index % 20 < 8, "M", "F"), smoker=index % 20 < 10)
    probes = pa.table({"probe_id": name_probes(3), "chrom": ["chr1", "chrX", "chrY"]})
    betas = simulate_betas(np.random.default_rng(0), 3, 40)
    create_tables(db, samples=sheet, probes=probes, methylation=build_long_table(betas))
    query = "SELECT list(n_cases + n_controls ORDER BY probe_id) FROM differential_methylation({})"
    sizes = [
        db.sql(query.format(arguments)).fetchall()[0][0]
        for arguments in (COMPARISON, "'sex', 'M', 'F'", "'smoker', 'true', 'false'")
    ]
    assert sizes == [[40, 40, 40], [40, 40, 40], [40, 24, 16]]


def test_features_keeps_the_listed_keys(store):
    store.ingest("samples", build_sheet(np.arange(8) < 4))
    store.ingest("methylation", build_long_table(simulate_betas(np.random.default_rng(0), 30, 8)))
    expected = {probe: p for probe, p in fetch_p_values(store, WELCH.format("")).items() if probe[-2:] in ("03", "17")}
    listed = "WITH listed(PROBE_ID) AS (VALUES ('cg00000003'), ('cg00000017_TC21'), ('cg00000003'), ('x'), (NULL))"
    assert fetch_p_values(store, WELCH.format(", features := 'listed'"), listed) == expected
    call = WELCH.format(", features := 'listed', source := 'copied'")
    assert fetch_p_values(store, call, listed + ", copied AS (FROM methylation)") == pytest.approx(expected, rel=1e-4)
    assert fetch_p_values(store, WELCH.format(", features := 'probes'")) == {}
    for query, message in [("SELECT 'a' AS gene", "key of methylation: probe_id"), ("SELECT 'a' AS probe_id", "no pr")]:
        with pytest.raises(duckdb.Error, match=message):
            fetch_p_values(store, WELCH.format(", features := 'listed'"), f"WITH listed AS ({query})")


def test_features_selects_by_position(store):
    positions = {"chrom": ["chr1"] * 3 + ["chr2"] * 3, "pos": [1, 2, 3] * 2}
    store.ingest("log-ratios", {"sample_id": ["s"] * 6, **positions, "log2_ratio": [0.1] * 6})
    query = """WITH listed AS (SELECT '2' AS chrom, unnest([1, 3]) AS pos)
        SELECT chrom, n_markers FROM segment_cbs(features := 'listed')"""
    assert store.sql(query).fetchall() == [("chr2", 2)]
