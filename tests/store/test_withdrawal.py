"""Which rows and columns a withdrawal removes, and which it retains."""

import pandas as pd
import pytest

from epiduck.common.messages import EpiduckError

SHEET = pd.DataFrame({"sample_id": ["S1", "S2", "S3"], "subject_id": ["P1", "P2", "P2"]})


def fetch_rows(store, query):
    return store.sql(query).fetchall()


def test_ids_are_found_under_other_names(store, caplog):
    store.ingest("samples", SHEET)
    store.ingest("table", pd.DataFrame({"array": ["S1", "S2"], "bmi": [22, 23]}), table="weights")
    store.sql("""CREATE TABLE pairs AS SELECT 'S2' AS tumour_id, 'S1' AS normal_id;
        CREATE TABLE pivoted AS SELECT 1 AS S1_beta, 2 AS S2_beta;
        CREATE TABLE alone AS SELECT 1 AS S1;
        CREATE TABLE lists AS SELECT ['S1', 'S2'] AS members""")
    store.withdraw(["S1"])
    assert [fetch_rows(store, f"FROM {name}") for name in ("weights", "pairs", "pivoted")] == [[("S2", 23)], [], [(2,)]]
    assert not store.manifest.get_relation("alone")
    assert "lists still contains the id of a withdrawn sample" in caplog.text


def test_a_number_is_not_taken_for_an_id(store):
    store.ingest("samples", pd.DataFrame({"sample_id": ["1", "2"]}))
    store.sql("CREATE TABLE counts AS SELECT '1' AS chrom, 1 AS n_samples")
    store.withdraw("1")
    assert fetch_rows(store, "FROM counts") == [("1", 1)]
    with pytest.raises(EpiduckError, match="at least one"):
        store.withdraw()


def test_a_withdrawn_subject_is_skipped_until_readmitted(store):
    clinical = pd.DataFrame({"subject_id": ["P1", "P2"], "er": ["pos", "neg"]})
    matrix = pd.DataFrame({"gene": ["g"], "S1": [1], "S2": [2]})
    store.ingest("samples", SHEET)
    for _ in range(2):
        store.ingest("subjects", clinical)
        store.ingest("table", matrix, table="matrix")
        if not store.manifest.withdrawn:
            store.withdraw("S1")
        assert (fetch_rows(store, "FROM subjects"), fetch_rows(store, "FROM matrix")) == ([("P2", "neg")], [("g", 2)])
    store.readmit("S1")
    store.ingest("subjects", clinical)
    assert len(fetch_rows(store, "FROM subjects")) == 2
    assert not store.manifest.withdrawn


def test_only_the_individual_in_that_family_is_pseudonymised(store, tmp_path):
    (path := tmp_path / "families.fam").write_text("1 1 0 0 1 2\n1 2 0 0 2 1\n1 3 1 2 2 1\n2 1 0 0 1 2\n")
    store.ingest("pedigree", path)
    store.ingest("samples", pd.DataFrame({"sample_id": ["a", "b"], "subject_id": ["1", "1"], "family_id": ["1", "2"]}))
    store.withdraw("a")
    store.ingest("pedigree", path, replace=True)
    people = "SELECT family_id, individual_id[:9], father_id[:9], affected FROM pedigree ORDER BY ALL"
    assert fetch_rows(store, people) == [
        ("1", "2", None, False),
        ("1", "3", "withdrawn", False),
        ("1", "withdrawn", None, None),
        ("2", "1", None, True),
    ]
