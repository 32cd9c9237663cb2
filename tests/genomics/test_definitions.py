"""Every method reads tumours, sex and chromosomes from one sheet in the same way."""

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import epiduck
from epiduck.genomics.chromosomes import normalise_chromosome

TUMOUR_LABELS = ["Primary Tumor", "metastasis", "TUMOUR", "Recurrent Tumor", "Primary Blood Derived Cancer"]
# A label of the demo's sheet, and its other spellings in this test.
RESPELL_SHEET = f"""
    CREATE TEMP TABLE samples AS
    SELECT * REPLACE (
        if(tissue = 'tumour', {TUMOUR_LABELS}[1 + (hash(sample_id) % {len(TUMOUR_LABELS)})::INT], tissue) AS tissue,
        CASE sex WHEN 'male' THEN 1 WHEN 'female' THEN 2 END AS sex
    ) FROM samples"""


@pytest.mark.parametrize(
    ("expected", "labels"),
    [
        (True, [*TUMOUR_LABELS, "Metastatic", "ductal carcinoma", "tumor_1"]),
        (False, ["normal", "Solid Tissue Normal", "tumour-adjacent", "non-tumor", "tumour_free", "blood", "saliva"]),
        (None, ["breast", "", None]),
    ],
)
def test_is_tumour_classifies_labels(db, labels, expected):
    rows = db.sql("SELECT is_tumour(unnest(?))", params=[labels]).fetchall()
    assert rows == [(expected,)] * len(labels)


@pytest.mark.slow
@pytest.mark.parametrize(
    "query",
    [
        "SELECT gene, statistic FROM differential_expression('tissue', 'tumour', 'normal')",
        "SELECT chrom, pos, ratio_diff FROM imprinting_changes",
        "SELECT sample_id, _is_tumour FROM _imprinting_samples",
        "SELECT sample_id, subtype FROM subtypes",
        "SELECT sample_id, chrom, start_pos, state FROM segment_states(sex_chromosomes := true)",
        "FROM copy_number_progression",
        "SELECT sample_id, sex FROM _qc_samples",
    ],
)
def test_respelling_tissue_and_sex_changes_no_result(demo_store, query):
    expected = demo_store.sql(f"FROM ({query}) ORDER BY ALL").fetchall()
    demo_store.sql(RESPELL_SHEET)
    assert expected and demo_store.sql(f"FROM ({query}) ORDER BY ALL").fetchall() == expected


def test_a_specific_label_can_be_compared_with_tumour(store):
    tissues = ["Primary Tumor"] * 4 + ["metastasis"] * 4
    values = np.array([0.1, 0.2, 0.1, 0.2, 0.7, 0.8, 0.7, 0.8])
    store.ingest("methylation", {"probe_id": ["cg1"] * 8, "sample_id": list("abcdefgh"), "beta": values})
    store.ingest("samples", {"sample_id": list("abcdefgh"), "tissue": tissues})
    query = "SELECT statistic FROM differential_methylation('tissue', 'metastasis', '{}', test := 'welch')"
    assert store.sql(query.format("tumour")).fetchall() == store.sql(query.format("Primary Tumor")).fetchall()


@pytest.mark.parametrize(
    ("labels", "expected"),
    [([1, 2, 0], ["male", "female", None]), ([0, 1, 1], [None] * 3), (["M", " woman", "?"], ["male", "female", None])],
)
def test_sex_codes_are_plinks_only_where_a_2_occurs(db, labels, expected):
    db.register("sheet", pa.table({"sample_id": ["a", "b", "c"], "Gender": labels}))
    assert [sex for (sex,) in db.sql("SELECT sex FROM classify_samples(sheet := 'sheet')").fetchall()] == expected


@pytest.mark.parametrize("name", ["23", "chr23", "X", "chrx", "NC_000023.11", "2.3E+01", "\uff12\uff13"])
def test_any_spelling_of_a_chromosome_matches_stored_rows(store, name):
    segment = {"chrom": ["23"], "start_pos": [1], "end_pos": [100], "n_markers": [9], "seg_mean": [0.5]}
    store.ingest("segments", {"sample_id": ["s"], **segment})
    sites = f"WITH sites AS (SELECT '{name}' AS chrom, 50 AS pos, 'g' AS gene) "
    for call in ("interval_overlaps('sites', 'segments')", "position_states('sites')"):
        assert store.sql(f"{sites} SELECT seg_mean FROM {call}").fetchall() == [(0.5,)]


def test_sql_and_python_spell_chromosomes_alike(tmp_path):
    parts = st.tuples(st.sampled_from(["", "chr", "CHR", "chrom"]), st.text("0123459XYMTx_. ", max_size=3))

    with epiduck.connect(tmp_path) as store:

        @settings(derandomize=True, deadline=None, max_examples=30)
        @given(st.lists(parts.map("".join), min_size=20, max_size=50))
        def check_names(names):
            rows = store.sql("SELECT normalise_chromosome(n) FROM unnest(?) t(n)", [names]).fetchall()
            assert [name for (name,) in rows] == [normalise_chromosome(name) for name in names]

        check_names()
