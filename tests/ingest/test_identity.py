"""Sample identity resolution. Every file here is synthetic."""

import hashlib

import pytest
from support.ingest_files import (
    fetch_sorted_rows,
    write_table,
)

from epiduck.common.messages import EpiduckError

TUMOUR, AGAIN, BLOOD = "TCGA-AA-0001-01A-11D-A001-05", "TCGA-AA-0001-01B-11D-A009-05", "TCGA-AA-0001-10A-01D-A001-05"


def make_betas(*samples):
    return {"probe_id": ["cg1"], **{name: [(index + 1) / 16] for index, name in enumerate(samples)}}


def test_a_barcode_of_any_length_fills_subject_and_tissue(store):
    store.ingest(
        "methylation", make_betas("TCGA-AA-0001-01", "TCGA.AA.0001.06A", "TCGA-AA-0002-11A-01D", BLOOD, "other")
    )
    assert fetch_sorted_rows(store, "SELECT subject_id, tissue FROM samples") == [
        ("TCGA-AA-0001", "blood"),
        ("TCGA-AA-0001", "metastasis"),
        ("TCGA-AA-0001", "tumour"),
        ("TCGA-AA-0002", "adjacent"),
        ("other", None),
    ]


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (3, 2, 1, 0), (2, 0, 3, 1)])
def test_patients_samples_and_aliquots_join_in_any_order(store, order):
    steps = [
        ("methylation", make_betas(TUMOUR, BLOOD)),
        ("samples", {"SAMPLE_ID": ["TCGA-AA-0001-01"], "subtype": ["Basal"]}),
        ("samples", {"sample_id": ["TCGA-AA-0001-01A"], "purity": [0.5]}),
        ("samples", {"PATIENT_ID": ["TCGA-AA-0001", "TCGA-AA-0009"], "age": [51, 60]}),
    ]
    for step in order:
        store.ingest(*steps[step])
    expected = [(TUMOUR, "tumour", "Basal", 0.5, 51), (BLOOD, "blood", None, None, 51)]
    assert fetch_sorted_rows(store, "SELECT sample_id, tissue, subtype, purity, age FROM samples") == expected
    assert fetch_sorted_rows(store, "FROM unmatched_samples") == [("TCGA-AA-0009", "subjects", "samples")]


def test_the_sheet_overrides_the_barcode(store):
    store.ingest("samples", {"sample_id": ["TCGA-AA-0001-01"], "tissue": ["normal"], "subject_id": ["p"]})
    store.ingest("methylation", make_betas(TUMOUR))
    assert fetch_sorted_rows(store, "SELECT sample_id, subject_id, tissue FROM samples") == [(TUMOUR, "p", "normal")]


def test_aliases_match_and_the_rest_are_counted_and_listed(store, caplog):
    sheet = {
        "sample_id": ["GSM10", "a", "b", "7-x", "c", "d", "spare"],
        "alias": [None, "0b32-uuid", "200144450018_R04C01", None, "twice", "twice", None],
        "arm": [1, 2, 3, 4, 5, 6, 7],
    }
    store.ingest("samples", sheet)
    store.ingest(
        "methylation", make_betas("GSM10_lung", "0B32-UUID", "GSM9_200144450018_R04C01", "X7.x", "twice", "GSM1")
    )
    assert fetch_sorted_rows(store, "SELECT arm FROM methylation JOIN samples USING (sample_id)") == [
        (arm,) for arm in (1, 2, 3, 4, None, None)
    ]
    assert "2 of 6 samples match no row of the sheet: GSM1, twice" in caplog.text
    unmatched = fetch_sorted_rows(store, "SELECT found_in, list(id ORDER BY id) FROM unmatched_samples GROUP BY ALL")
    assert unmatched == [("methylation", ["GSM1", "twice"]), ("samples", ["c", "d", "spare"])]


def test_replicates_are_stored_and_analyses_use_the_last(store, caplog):
    others = [f"TCGA-AA-000{person}-{code}A" for person in (2, 3, 4) for code in ("01", "11")]
    store.ingest("methylation", make_betas(TUMOUR, AGAIN, *others))
    store.ingest("expression", {"gene": ["g"], "TCGA-AA-0001-01A-11R-A001-07": [5]})
    actual = fetch_sorted_rows(
        store, "SELECT delta_beta FROM differential_methylation('tissue', 'tumour', 'adjacent', test := 'welch')"
    )
    assert actual == [(round(((2 + 3 + 5 + 7) / 4 - (4 + 6 + 8) / 3) / 16, 5),)]
    assert f"replicates were left out in favour of a later aliquot: {TUMOUR}" in caplog.text
    joined = """SELECT sample_id, beta, value, tissue FROM by_canonical_id('methylation')
        JOIN by_canonical_id('expression') USING (sample_id) JOIN canonical_samples USING (sample_id)"""
    assert fetch_sorted_rows(store, joined) == [("TCGA-AA-0001-01", 0.125, 5, "tumour")]


def test_one_name_on_two_arrays_is_a_replicate(store, tmp_path):
    sheet = "[Data]\nSample_Name Sentrix_ID Sentrix_Position\na 200144450018 R01C01\na 200144450018 R02C01\nb 7 R01C01"
    store.ingest("samples", write_table(tmp_path, "sheet.csv", sheet, ","))
    expected = [("200144450018_R01C01", "a", "a"), ("200144450018_R02C01", "a", "a"), ("b", "b", "b")]
    assert fetch_sorted_rows(store, "SELECT sample_id, subject_id, canonical_id FROM samples") == expected


def test_withdrawing_a_sample_removes_sheet_rows_under_its_aliases(store):
    store.ingest("methylation", make_betas(TUMOUR, "kept"))
    store.ingest("samples", {"sample_id": ["TCGA-AA-0001-01"], "subtype": ["Basal"]}, {"patient_id": ["TCGA-AA-0001"]})
    store.withdraw(TUMOUR)
    assert fetch_sorted_rows(store, "SELECT sample_id FROM samples UNION SELECT subject_id FROM subjects") == [
        ("kept",)
    ]


@pytest.fixture
def cart(tmp_path):
    """A GDC download, with its sheet beside it: β for a tumour twice and a normal, and one file of segments."""
    files = [
        ("id1", "n1.sesame.level3betas.txt", "Methylation~Beta~Value", "01A", "cg00000001 NA\ncg00000002 0.25"),
        ("id2", "n2.sesame.level3betas.txt", "Methylation~Beta~Value", "01A", "cg00000001 0.5\ncg00000002 0.5"),
        ("id3", "n3.sesame.level3betas.txt", "Methylation~Beta~Value", "11A", "cg00000001 1\ncg00000002 0"),
        ("id4", "n4.seg.txt", "Copy~Number~Segment", "01A", "GDC_Aliquot Chromosome Start End Segment_Mean\nu 1 1 9 0"),
    ]
    sheet, manifest = ["File~ID File~Name Data~Type Case~ID Sample~ID Tissue~Type"], ["id filename md5 size state"]
    for directory, name, data_type, vial, text in files:
        written = write_table(tmp_path, f"cart/{directory}/{name}", text).read_bytes()
        sheet.append(f"{directory} {name} {data_type} TCGA-AA-0001 TCGA-AA-0001-{vial} Tumor")
        manifest.append(f"{directory} {directory}/{name} {hashlib.md5(written).hexdigest()} {len(written)} validated")
    write_table(tmp_path, "cart/MANIFEST.txt", "\n".join(manifest))
    write_table(tmp_path, "cart/id1/annotations.txt", "id note")
    write_table(tmp_path, "cart/id1/logs/n1.parcel", "log")
    return tmp_path / "cart", write_table(tmp_path, "gdc_sample_sheet.tsv", "\n".join(sheet))


def test_a_gdc_download_loads_through_its_sheet(store, cart):
    directory, sheet = cart
    store.ingest("methylation", directory, sheet=sheet)
    store.ingest("segments", directory, sheet=sheet)
    query = "SELECT sample_id, tissue, beta FROM methylation JOIN samples USING (sample_id) WHERE probe_id LIKE '%2'"
    expected = [("01A", "tumour", 0.25), ("01A.2", "tumour", 0.5), ("11A", "adjacent", 0)]
    assert fetch_sorted_rows(store, query) == [(f"TCGA-AA-0001-{vial}", *rest) for vial, *rest in expected]
    assert fetch_sorted_rows(store, "SELECT sample_id FROM segments") == [("TCGA-AA-0001-01A",)]


def test_a_corrupt_download_is_rejected_and_a_partial_one_reported(store, cart, caplog):
    directory, sheet = cart
    [damaged] = directory.glob("id2/*")
    damaged.write_text(damaged.read_text().replace("0.5", "0.6"))
    with pytest.raises(EpiduckError, match=r"n2.sesame.*md5"):
        store.ingest("methylation", directory, sheet=sheet)
    damaged.unlink()
    store.ingest("methylation", directory, sheet=sheet)
    assert "1 of the 3 files" in caplog.text


def test_subjects_lists_each_subject_once(store):
    sheet = {
        "sample_id": ["a-n", "a-t", "a-m", "b-1", "b-2"],
        "patient": ["a", "a", "a", "b", "b"],
        "tissue": ["normal", "Primary Tumor", "metastasis", "blood", "blood"],
        "subtype": ["none", "Basal", "Her2", None, None],
        "age": [50, None, None, 60, 61],
    }
    store.ingest("samples", sheet)
    store.ingest("methylation", make_betas("a-t", "c"))
    query = "SELECT subject_id, subtype, age FROM subjects"
    assert fetch_sorted_rows(store, query) == [("a", "Basal", 50), ("b", None, None), ("c", None, None)]
    store.ingest("samples", {"subject_id": ["b", "d"], "age": ["59", ">89"]})
    expected = [("a", "Basal", "50"), ("b", None, "59"), ("c", None, None), ("d", None, ">89")]
    assert fetch_sorted_rows(store, query) == expected


def test_subjects_of_different_families_may_share_an_id(store):
    store.ingest("samples", {"sample_id": list("abc"), "subject_id": ["1"] * 3, "family_id": ["f", "f", "g"]})
    assert fetch_sorted_rows(store, "SELECT subject_id, family_id FROM subjects") == [("1", "f"), ("1", "g")]


@pytest.mark.parametrize(
    ("name", "values", "subject_count"),
    [
        *(
            (name, [1, 1, 2, 2, 3, 3], 3)
            for name in ("Donor", "participant", "Patient No.", "USUBJID", "patient id:ch1")
        ),
        ("patient", ["yes", "no"] * 3, 6),
        ("donor", ["healthy", "patient"] * 3, 6),
    ],
)
def test_the_subject_column_is_recognised(store, name, values, subject_count):
    store.ingest("samples", {"sample_id": list("abcdef"), name: values})
    assert fetch_sorted_rows(store, f'SELECT count("{name}") FROM subjects') == [(subject_count,)]


def test_survival_is_derived_from_a_gdc_clinical_export(store, tmp_path):
    text = """cases.submitter_id demographic.vital_status demographic.days_to_death diagnoses.days_to_last_follow_up
a Dead 400 250
b Alive '-- 100
b Alive '-- 900
c Alive '-- -7
d Not~Reported '-- 30"""
    store.ingest("samples", write_table(tmp_path, "clinical.tsv", text))
    expected = [("a", 400, True), ("b", 900, False), ("c", None, False), ("d", None, None)]
    assert fetch_sorted_rows(store, "SELECT subject_id, survival_time, died FROM subjects") == expected
