"""The quality-control views, on a clean study and on planted faults."""

import numpy as np
import pandas as pd
import pytest

from epiduck.genomics import matrix

VIEWS = ["qc_missingness", "qc_sex", "qc_identity", "qc_pedigree", "qc_confounding", "qc_problems"]
# A family of five, then unrelated individuals. Even indices are female.
PEOPLE = ["mum", "dad", "ann", "bob", "cat", *(f"p{i:02}" for i in range(5, 24))]
# The last six people also gave a tumour.
SAMPLES = [*PEOPLE, *(f"{name}-t" for name in PEOPLE[-6:])]
SUBJECT_INDEX = np.array([*range(24), *range(18, 24)])
IS_FEMALE = SUBJECT_INDEX % 2 == 0


def simulate_genotypes(rng, n_snps, loh_fraction=0.2):
    """Dosages by sample. Tumours lose `loh_fraction` of their heterozygous sites."""
    alleles = rng.random((2, n_snps, len(PEOPLE))) < rng.uniform(0.3, 0.7, (n_snps, 1))
    for child in (2, 3, 4):
        for parent in (0, 1):
            alleles[parent, :, child] = alleles[rng.integers(0, 2, n_snps), np.arange(n_snps), parent]
    alleles = alleles[:, :, SUBJECT_INDEX]
    alleles[0] = np.where(
        (rng.random(alleles[0].shape) < loh_fraction) & (np.arange(len(SUBJECT_INDEX)) >= 24), alleles[1], alleles[0]
    )
    return alleles.sum(axis=0)


def build_long_table(keys, **matrices):
    columns = {name: np.repeat(values, len(SAMPLES)) for name, values in keys.items()}
    size = len(next(iter(keys.values())))
    return pd.DataFrame({**columns, "sample_id": SAMPLES * size, **{name: x.ravel() for name, x in matrices.items()}})


def build_sites(n, chrom="chr1"):
    return {"chrom": [chrom] * n, "pos": 3_000_000 + np.arange(n) * 100, "ref": ["A"] * n, "alt": ["G"] * n}


@pytest.fixture(scope="module")
def tables():
    rng = np.random.default_rng(0)
    ids = [*(f"cg{i:08}" for i in range(620)), *(f"rs{i}" for i in range(65))]
    chrom = np.array(["chr1"] * 400 + ["chrX"] * 200 + ["chrY"] * 20 + [None] * 65)
    beta = np.tile(rng.choice([0.05, 0.5, 0.9], (685, 1), p=[0.4, 0.15, 0.45]), len(SAMPLES))
    beta[(chrom == "chrX")[:, None] & (beta < 0.1) & IS_FEMALE] = 0.45
    beta[620:] = 0.05 + 0.45 * simulate_genotypes(rng, 65)
    beta = np.clip(beta + rng.normal(0, 0.04, beta.shape), 0, 1)
    signal = rng.lognormal(8, 0.4, beta.shape) * np.where((chrom == "chrY")[:, None] & IS_FEMALE, 0.05, 1)
    dosage, depth = simulate_genotypes(rng, 1500), rng.poisson(25, (1500, len(SAMPLES)))
    alt = rng.binomial(depth, 0.005 + 0.495 * dosage)
    on_x = np.where(IS_FEMALE, simulate_genotypes(rng, 100), 2 * rng.integers(0, 2, (100, len(SAMPLES))))
    counts = rng.poisson(np.where([IS_FEMALE, ~IS_FEMALE, ~IS_FEMALE], 400, 1))
    sex = np.where(IS_FEMALE, "female", "male")
    sheet = {
        "sample_id": SAMPLES,
        "subject_id": np.array(PEOPLE)[SUBJECT_INDEX],
        "sex": np.where(IS_FEMALE, "F", "Male "),
    }
    sheet |= {"tissue": ["normal"] * 24 + ["tumour"] * 6, "sentrix_id": [f"chip{i % 3}" for i in range(30)]}
    family = {"family_id": "f", "individual_id": PEOPLE[:5], "sex": sex[:5], "twin_id": pd.array([None] * 5, "string")}
    return {
        "samples": pd.DataFrame(sheet),
        "pedigree": pd.DataFrame(
            family | {"father_id": [None] * 2 + ["dad"] * 3, "mother_id": [None] * 2 + ["mum"] * 3}
        ),
        "probes": pd.DataFrame({"probe_id": ids, "chrom": chrom}).dropna(),
        "methylation": build_long_table({"probe_id": ids}, beta=beta),
        "intensities": build_long_table({"probe_id": ids}, methylated=signal * beta, unmethylated=signal * (1 - beta)),
        "allele_counts": build_long_table(build_sites(1500), ref_count=depth - alt, alt_count=alt),
        "genotypes": pd.concat(
            [
                build_long_table(build_sites(1500), dosage=dosage),
                build_long_table(build_sites(100, "chrX"), dosage=on_x),
            ]
        ),
        "expression": build_long_table({"gene": ["XIST", "RPS4Y1", "DDX3Y"]}, value=counts).assign(scale="counts"),
    }


@pytest.fixture
def load_tables(db, tables):
    """Return a function that creates the sheet, annotation and named assays, then runs `setup_sql`."""

    def create_tables(*assays, setup_sql="SELECT 1"):
        for name in ("samples", "pedigree", "probes", *assays):
            db.register("frame", tables[name])
            db.execute(f"CREATE OR REPLACE TABLE {name} AS FROM frame")
        db.execute(setup_sql)
        return lambda query: db.sql(query).fetchall()

    return create_tables


def build_swap_sql(table, one, other):
    return f"""
        UPDATE {table} SET sample_id = if(sample_id = '{one}', '{other}', '{one}')
        WHERE sample_id IN ('{one}', '{other}');"""


def test_a_clean_store_has_no_problems(store, tables):
    for name, table in tables.items():
        store.ingest(name.replace("_", "-"), table)
    assert store.sql("FROM qc_problems").fetchall() == []
    checked = "SELECT (SELECT count(mismatch) FROM qc_sex), (SELECT count(flagged) FROM qc_confounding)"
    assert store.sql(checked).fetchall() == [(30, 2)]
    assert store.sql("SELECT count(*) FROM qc_identity WHERE same_person").fetchall()[0][0] > 45


@pytest.mark.parametrize("view", VIEWS)
def test_an_empty_store_has_no_rows(store, view):
    assert store.sql(f"FROM {view}").fetchall() == []


def test_skipped_checks_are_reported(db, caplog):
    db.sql("FROM qc_problems").fetchall()
    assert "Identity was not checked" in caplog.text and "Confounding was not checked" in caplog.text


def test_missingness(load_tables):
    query = load_tables(
        "methylation",
        "allele_counts",
        setup_sql="""
        DELETE FROM methylation WHERE sample_id = 'ann' AND probe_id < 'cg00000050';
        UPDATE methylation SET beta = NULL WHERE sample_id = 'bob' AND probe_id < 'cg00000005';
        UPDATE allele_counts SET ref_count = 0, alt_count = 0 WHERE sample_id = 'cat' AND pos % 500 > 0""",
    )
    assert query("SELECT assay, sample_id, n_features, n_missing, flagged FROM qc_missingness WHERE n_missing > 0") == [
        ("allele_counts", "cat", 1500, 1200, True),
        ("methylation", "ann", 685, 50, True),
        ("methylation", "bob", 685, 5, False),
    ]


@pytest.mark.parametrize("assay", ["intensities", "methylation", "genotypes", "expression"])
def test_sex_from_each_assay(load_tables, assay):
    query = load_tables(assay, setup_sql=build_swap_sql(assay, "p06", "p07"))
    assert query("SELECT count(predicted_sex), min(evidence) FROM qc_sex") == [(30, assay)]
    assert query("SELECT sample_id, predicted_sex FROM qc_sex WHERE mismatch") == [("p06", "male"), ("p07", "female")]


def test_sex_in_a_cohort_of_women_and_without_a_manifest(load_tables):
    query = load_tables(
        "methylation",
        setup_sql="DELETE FROM methylation WHERE sample_id IN (SELECT sample_id FROM samples WHERE sex <> 'F')",
    )
    assert query("SELECT predicted_sex, count(*) FROM qc_sex GROUP BY ALL") == [("female", 15)]
    query = load_tables(setup_sql="DELETE FROM probes")
    assert query("SELECT DISTINCT predicted_sex, note LIKE '%manifest%' FROM qc_sex") == [(None, True)]


@pytest.mark.parametrize(
    ("change", "recorded"),
    [
        ("UPDATE samples SET sex = if(sex = 'F', 2, 1)", 30),
        ("ALTER TABLE samples RENAME sex TO Gender", 30),
        # A sex column that is coded 0/1 or absent is ignored, leaving the pedigree's five members.
        ("UPDATE samples SET sex = if(sex = 'F', 1, 0)", 5),
        ("ALTER TABLE samples DROP sex", 5),
    ],
)
def test_recorded_sex_accepts_common_codings(load_tables, change, recorded):
    query = load_tables("methylation", setup_sql=change)
    assert query("SELECT count(recorded_sex), count(note), bool_or(mismatch) FROM qc_sex") == [
        (recorded, 30 - recorded, False)
    ]


def test_assays_that_disagree_on_sex(load_tables):
    query = load_tables("intensities", "expression", setup_sql=build_swap_sql("expression", "p06", "p07"))
    assert query("SELECT item, problem FROM qc_problems") == [(x, "assays disagree on sex") for x in ("p06", "p07")]


@pytest.mark.parametrize("assay", ["methylation", "allele_counts", "genotypes"])
def test_swaps_and_duplicates(load_tables, assay):
    copy = f"""
        DELETE FROM {assay} WHERE sample_id = 'p08';
        INSERT INTO {assay} SELECT * REPLACE ('p08' AS sample_id) FROM {assay} WHERE sample_id = 'p06'"""
    query = load_tables(assay, setup_sql=build_swap_sql(assay, "p20-t", "p22-t") + copy)
    assert query("SELECT problem, sample_id, other_sample_id FROM qc_identity WHERE problem IS NOT NULL") == [
        ("duplicate", "p06", "p08"),
        ("duplicate", "p20", "p22-t"),
        ("duplicate", "p20-t", "p22"),
        ("mismatch", "p20", "p20-t"),
        ("mismatch", "p22", "p22-t"),
    ]


def test_rna_is_matched_with_dna(load_tables):
    query = load_tables("allele_counts", "genotypes", setup_sql=build_swap_sql("allele_counts", "ann", "p10"))
    assert query("SELECT sample_id, other_sample_id, other_assay FROM qc_identity WHERE problem = 'duplicate'") == [
        ("ann", "p10", "genotypes"),
        ("p10", "ann", "genotypes"),
    ]
    limited_query = "FROM qc_relatedness(max_snps := 200) WHERE same_person AND NOT same_subject"
    assert query(f"SELECT count(*), max(n_snps) <= 400 {limited_query}") == [(2, True)]


def test_kinship_and_counts_match_naive_calculation(load_tables, tables):
    query = load_tables("genotypes", setup_sql="DELETE FROM genotypes WHERE sample_id = 'ann' AND pos % 300 = 0")
    dosage = tables["genotypes"].query("chrom == 'chr1' and pos % 300 > 0").pivot(index="pos", columns="sample_id")
    a, b = dosage["dosage"].ann, dosage["dosage"].bob
    opposite = (abs(a - b) == 2).sum()
    kinship = (((a == 1) & (b == 1)).sum() - 2 * opposite) / ((a == 1).sum() + (b == 1).sum())
    pair = "FROM qc_relatedness() WHERE sample_id = 'ann' AND other_sample_id = 'bob'"
    [actual] = query(f"SELECT n_snps, n_opposite, concordance, kinship {pair}")
    assert actual == pytest.approx((1000, opposite, (a == b).mean(), kinship))
    assert kinship == pytest.approx(0.25, abs=0.04)


def test_few_snps_or_a_mixed_sample_are_not_flagged(load_tables):
    query = load_tables("genotypes", setup_sql="DELETE FROM genotypes WHERE pos >= 3001200")
    assert query("SELECT DISTINCT problem, note FROM qc_identity") == [(None, "too few heterozygous SNPs in common")]
    query = load_tables("genotypes", setup_sql="UPDATE genotypes SET dosage = 1 WHERE sample_id = 'p09'")
    assert query("FROM qc_identity WHERE problem IS NOT NULL") == []


def test_declared_twins_are_not_duplicates_but_must_match(load_tables):
    twins = "UPDATE pedigree SET twin_id = 't' WHERE individual_id IN ('ann', 'cat');"
    query = load_tables("genotypes", setup_sql=twins)
    assert query("SELECT problem FROM qc_pedigree") == [("genotypes are not those of identical twins",)]
    copy = """
        DELETE FROM genotypes WHERE sample_id = 'cat';
        INSERT INTO genotypes SELECT * REPLACE ('cat' AS sample_id) FROM genotypes WHERE sample_id = 'ann'"""
    assert load_tables("genotypes", setup_sql=twins + copy)("FROM qc_problems") == []


@pytest.mark.parametrize(
    ("change", "faults"),
    [
        ("UPDATE pedigree SET father_id = 'max' WHERE individual_id = 'ann'", [("ann", "father has no row")]),
        (
            "UPDATE pedigree SET father_id = 'bob' WHERE individual_id = 'dad'",
            [(x, "own ancestor") for x in ("bob", "dad")],
        ),
        (
            "UPDATE pedigree SET father_id = 'mum' WHERE individual_id = 'ann'",
            [("ann", "father is female"), ("mum", "both a father and a mother")],
        ),
        ("INSERT INTO pedigree FROM pedigree WHERE individual_id = 'bob'", [("bob", "listed more than once")]),
        ("UPDATE samples SET sex = 'm' WHERE sample_id = 'cat'", [("cat", "sex differs from the sheet")]),
        (
            "UPDATE pedigree SET twin_id = '1' WHERE individual_id IN ('ann', 'bob')",
            [("ann", "identical twins differ in sex or parents")],
        ),
    ],
)
def test_pedigree_structure_errors(load_tables, change, faults):
    assert load_tables(setup_sql=change)("SELECT individual_id, problem FROM qc_pedigree") == faults


@pytest.mark.parametrize("assay", ["methylation", "allele_counts"])
def test_a_wrong_father_is_excluded(load_tables, assay):
    query = load_tables(assay, setup_sql=build_swap_sql(assay, "dad", "p07"))
    assert query("SELECT individual_id, relative_id, problem FROM qc_pedigree") == [
        (child, "dad", "genotypes exclude the father") for child in ("ann", "bob", "cat")
    ]


def test_unrelated_sibling_is_flagged_when_ids_repeat_across_families(load_tables):
    setup_sql = """
        INSERT INTO pedigree SELECT * REPLACE ('g' AS family_id) FROM pedigree;
        ALTER TABLE samples ADD family_id VARCHAR DEFAULT 'f';
        UPDATE samples SET subject_id = 'mum', family_id = 'g' WHERE sample_id = 'p06';"""
    query = load_tables("genotypes", setup_sql=setup_sql + build_swap_sql("genotypes", "cat", "p08"))
    assert query("FROM qc_identity WHERE problem IS NOT NULL") == []
    assert query("SELECT family_id, individual_id, relative_id FROM qc_pedigree") == [
        ("f", *pair) for pair in (("ann", "cat"), ("bob", "cat"), ("cat", "dad"), ("cat", "mum"))
    ]


def test_group_confounded_with_chip(db):
    db.execute("""
        CREATE TABLE samples AS
        SELECT
            format('2001444500{:02}_R0{}C01', i // 8, i % 8 + 1) AS sample_id,
            if(i < 48, 'tumour', 'normal') AS tissue,
            i % 4 AS plate,
            if(i % 6 = 0, i < 48, i >= 48) AS batch
        FROM range(96) r(i)""")
    actual = db.sql("FROM qc_confounding").df().set_index("batch")
    assert actual.flagged.to_dict() == {"batch": True, "chip in sample_id": True, "plate": False}
    assert list(actual.n_unmixed) == [0, 96, 0]
    np.testing.assert_allclose(actual.explained, (np.array([4 / 9, 1, 0]) * 95 - [1, 11, 3]) / [94, 84, 92])


def test_random_layouts_are_not_confounded(db):
    rng = np.random.default_rng(0)
    chips = {f"chip{i}": rng.permutation(96) // 8 for i in range(100)}
    db.register("samples", pd.DataFrame({"sample_id": range(96), "tissue": np.arange(96) % 3, **chips}))
    actual = db.sql("FROM qc_confounding").df()
    assert len(actual) == 100 and not actual.flagged.any()
    assert abs(actual.explained.mean()) < 0.02 and (actual.p_value < 0.05).sum() <= 11


def test_every_confounded_column_is_listed(store, shared):
    store.ingest("samples", shared / "cases/design/conf_names.csv")
    store.ingest("methylation", shared / "cases/design/plate_betas.csv")
    listed = store.sql("SELECT item FROM qc_problems WHERE found_by = 'qc_confounding'").fetchall()
    assert listed == [("case_control",), ("diagnosis",), ("smoking",)]


def test_confounding_is_checked_among_the_samples_that_have_data(db):
    db.execute("""
        CREATE TABLE samples AS
        SELECT
            format('TCGA-AA-{:04}-01A-11D-A00{}-05', i, i % 4) AS sample_id, i AS case_id, 'note ' || i AS remark,
            (i % 4 < 2) = (i < 40) AS smoker, 10 * (i % 4) + i % 7 AS age, (i * 37) % 41 AS height
        FROM range(80) r(i)""")
    query = "SELECT factor, flagged FROM qc_confounding"
    assert db.sql(query).fetchall() == [("age", True), ("height", False), ("smoker", False)]
    db.execute("CREATE TABLE table_samples AS SELECT sample_id FROM samples WHERE case_id < 40")
    assert db.sql(query).fetchall() == [("age", True), ("height", False), ("smoker", True)]


def test_a_failed_array_is_listed(store, shared):
    store.ingest("methylation", shared / "cases/design/failed_array.txt")
    [(item, problem)] = store.sql("SELECT item, problem FROM qc_problems").fetchall()
    assert item == "S6" and "failed detection" in problem


def test_failed_arrays_are_flagged_when_they_are_the_majority(db):
    db.execute("""
        CREATE TABLE methylation AS
        SELECT 'cg' || i AS probe_id, 's' || j AS sample_id, 0.5 AS beta, if(j > 0 AND i < 30, 0.5, 0) AS detection_p
        FROM range(100) r(i), range(3) s(j)""")
    assert db.sql("SELECT n_failed, flagged FROM qc_missingness").fetchall() == [(0, False), (30, True), (30, True)]


def test_the_half_sibling_assumption_is_listed(store, shared):
    store.ingest("pedigree", shared / "cases/readers/oneparent.ped")
    expected = ("F", "a", "b", "assumed to be half-siblings, since the father is not given")
    assert store.sql("FROM qc_pedigree").fetchall() == [expected]


def test_platelets_column_is_not_a_batch(db):
    db.execute("CREATE TABLE samples AS SELECT n sample_id, n < 20 status, n // 2 platelets FROM range(40) t(n)")
    assert db.sql("FROM qc_confounding").fetchall() == []


def test_a_duplicate_is_found_across_epic_and_epicv2(load_tables):
    setup_sql = """
        INSERT INTO methylation BY NAME SELECT probe_id || design AS probe_id, 'again' AS sample_id, beta
        FROM methylation, (VALUES ('_TC11'), ('_BC21')) t(design) WHERE sample_id = 'p05'"""
    query = load_tables("methylation", setup_sql=setup_sql)
    actual = query("SELECT sample_id, other_sample_id, n_snps > 55 FROM qc_identity WHERE problem = 'duplicate'")
    assert actual == [("again", "p05", True)]


def test_snp_selection_is_independent_of_block_size(load_tables, monkeypatch):
    query = load_tables("allele_counts", "genotypes", setup_sql="DELETE FROM pedigree")
    expected = query(pairs := "FROM qc_relatedness(max_snps := 100, min_depth := 22) ORDER BY ALL")
    monkeypatch.setattr(matrix, "BLOCK_CELLS", 1)
    assert query(pairs) == expected
    assert 150 < max(row[6] for row in expected) <= 200
