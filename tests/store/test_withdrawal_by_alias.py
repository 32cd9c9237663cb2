"""Withdrawal finds every id of a sample or subject, and leaves none of them in the store."""

import pytest
from support.store_files import find_traces, list_sample_ids, make_betas

from epiduck.api import Store
from epiduck.common.messages import EpiduckError
from epiduck.store import withdrawal

ARRAY, OTHER_ARRAY = "200144450018_R04C01", "200144450018_R05C01"
SHEET = {"sample_id": ["P1-T", "P1-N", "P2-T"], "subject_id": ["PAT1", "PAT1", "PAT2"]}


@pytest.fixture
def store(tmp_path):
    """A store that installs functions on demand, which these tests do not need."""
    with Store(tmp_path / "store") as opened:
        yield opened


@pytest.mark.parametrize("given_id", ["P1-T", ARRAY, "P1.T"])
def test_a_sample_is_withdrawn_by_any_of_its_ids(store, tmp_path, caplog, given_id):
    (path := tmp_path / f"{ARRAY}_betas.tsv").write_text(f"probe_id\t{ARRAY}\ncg1\t0.8125\n")
    store.ingest("methylation", path)
    store.ingest("methylation", make_betas(OTHER_ARRAY))
    store.ingest("methylation", make_betas("P1.T", "P2.T"), table="from_r")
    store.ingest("samples", SHEET | {"chip_position": [ARRAY, None, OTHER_ARRAY], "pair": ["P1-N", "P1-T", None]})
    store.sql("""CREATE TABLE mine AS SELECT 1 AS "P1.T", 2 AS "P2.T"; CREATE VIEW v AS FROM mine""")
    store.materialize("v")
    store.withdraw(given_id)
    assert f"Withdrawn samples: {ARRAY}, P1-T, P1.T." in caplog.text
    assert "which --subject removes: P1-N." in caplog.text
    store.vacuum()
    assert not find_traces(store.root, [ARRAY, "P1-T", "P1.T", "0.8125"])
    assert list_sample_ids(store, "samples") == [OTHER_ARRAY, "P1-N", "P2.T"]
    spellings = [f"GSM7_{ARRAY}", f"X{ARRAY}", "p1_t"]
    assert store.ingest("methylation", make_betas(*spellings))[0].withdrawn == spellings
    store.readmit(given_id)
    assert store.manifest.withdrawn == []


def test_a_barcode_takes_all_aliquots_of_its_sample(store):
    aliquots, normal = ["TCGA-AA-0001-01A-11D-A10B-05", "TCGA-AA-0001-01B-21D-A10B-05"], "TCGA-AA-0001-11A"
    store.ingest("methylation", make_betas(*aliquots, normal))
    store.ingest("methylation", make_betas("TCGA.AA.0001.01A"), table="from_r")
    store.withdraw("TCGA-AA-0001-01")
    assert list_sample_ids(store, "samples") == [normal]
    assert store.ingest("methylation", make_betas("TCGA-AA-0001-01C"))[0].added == []
    store.withdraw("TCGA-AA-0001", subject=True)
    assert store.ingest("methylation", make_betas("TCGA-AA-0001-06A", "TCGA-AA-0002-01"))[0].added == [
        "TCGA-AA-0002-01"
    ]
    store.vacuum()
    assert not find_traces(store.root, ["AA-0001", "AA.0001"])


def test_similar_ids_in_one_table_are_different_samples(store, caplog):
    store.ingest("samples", {"sample_id": ["ER+", "ER-"], "title": ["tumour", "normal"]})
    store.sql("CREATE TABLE kinds AS SELECT 'tumour' AS sample_type")
    store.withdraw("ER+")
    assert "Retained samples with a similar id: ER-." in caplog.text
    assert store.ingest("methylation", make_betas("ER+", "ER-"))[0].added == ["ER-"]
    assert store.sql("FROM kinds").fetchall() == [("tumour",)]


def test_a_subject_is_withdrawn_with_their_future_samples(store, command):
    store.ingest("samples", SHEET)
    store.ingest("subjects", {"subject_id": ["PAT1", "PAT2", "PAT3"], "age": [61, 62, 63]})
    store.ingest("methylation", make_betas("P1-T", "P1-N", "P2-T"))
    with pytest.raises(EpiduckError, match="PAT1 is a subject: add --subject"):
        store.withdraw("PAT1")
    printed = command("withdraw", store.root, "--subject", "PAT1", "PAT3").stderr
    assert "Withdrawn samples: P1-N, P1-T." in printed and "Withdrawn subjects: PAT1, PAT3." in printed
    later_sheet = {"sample_id": ["P1-M", "P2-M"], "subject_id": ["PAT1", "PAT2"], "chip_position": [ARRAY, OTHER_ARRAY]}
    store.ingest("samples", later_sheet)
    assert store.ingest("methylation", make_betas(ARRAY, OTHER_ARRAY))[0].added == [OTHER_ARRAY]
    store.vacuum()
    assert not find_traces(store.root, ["PAT1", "PAT3", "P1-", ARRAY])
    store.readmit("PAT1", "PAT3", subject=True)
    assert store.manifest.withdrawn == []


def test_a_numbered_subject_is_not_taken_for_a_sample_or_another_family(store):
    store.ingest("samples", {"sample_id": ["1", "2", "3"], "subject_id": ["2", "1", "1"], "family_id": ["A", "A", "B"]})
    with pytest.raises(EpiduckError, match="A/1, B/1"):
        store.withdraw("1", subject=True)
    store.withdraw("A/1", subject=True)
    store.ingest("samples", {"sample_id": ["4", "5"], "subject_id": ["1", "1"], "family_id": ["A", "C"]})
    assert list_sample_ids(store, "samples") == ["1", "3", "5"]


def test_tracks_tables_and_files_named_for_a_sample_go_or_are_listed(store, tmp_path, caplog):
    store.ingest("samples", SHEET)
    tracks = [tmp_path / f"{name}_peaks.bed" for name in ("P1-T", "P2-T")]
    for path in tracks:
        path.write_text("chr1\t1\t9\n")
    store.ingest("regions", tracks)
    store.ingest("table", {"gene": ["g"]}, table="P1_T")
    (tmp_path / "smith.tsv").write_text("probe_id\tP1-T\ncg1\t0.5\n")
    store.ingest("methylation", tmp_path / "smith.tsv")
    store.sql("CREATE TABLE p2_t AS SELECT 1; CREATE VIEW chosen AS FROM samples WHERE sample_id = 'P1-T'")
    store.withdraw("P1-T")
    assert "smith.tsv" in caplog.text and "chosen still contains" in caplog.text
    store.ingest("regions", tracks)
    assert store.sql("SELECT track FROM regions").fetchall() == [("P2-T_peaks",)]
    with pytest.raises(EpiduckError, match="named for a withdrawn sample"):
        store.ingest("table", {"gene": ["g"]}, table="P1_T")
    store.sql("DROP VIEW chosen")
    store.vacuum(grace_hours=0)
    assert not find_traces(store.root, ["P1-T", "P1_T"])
    store.withdraw("P2-T")
    assert store.sql("FROM p2_t, (SELECT count(*) FROM regions)").fetchall() == [(1, 0)]


def test_rejected_rows_are_withdrawn(store, tmp_path):
    header = "##fileformat=VCFv4.2\n#CHROM POS ID REF ALT QUAL FILTER INFO FORMAT"
    for name, samples in (("a", ["P1.T"]), ("b", ["P2-T"]), ("P1-T_batch", ["P3-T", "P4-T"])):
        records = "".join(f"1 {pos} . A T . . . GT{' 0/1' * len(samples)}\n" for pos in (5, 6, "."))
        (path := tmp_path / f"{name}.vcf").write_text(f"{header} {' '.join(samples)}\n{records}".replace(" ", "\t"))
        store.ingest("genotypes", path)
    assert len(store.sql("SELECT DISTINCT input FROM rejected_rows").fetchall()) == 3
    store.withdraw("P1-T")
    store.ingest("genotypes", tmp_path / "a.vcf")
    store.vacuum(grace_hours=0)
    assert list_sample_ids(store, "rejected_rows") == ["P2-T"]
    assert not find_traces(store.root, ["P1-T", "P1.T"])


def test_the_sample_of_a_dropped_table_can_be_withdrawn(store):
    store.ingest("methylation", make_betas("P1-T"))
    store.drop("methylation")
    store.withdraw("P1-T")
    store.vacuum()
    assert not find_traces(store.root, ["P1-T"])


def test_vacuum_completes_a_withdrawal_that_was_killed_after_its_commit(store, tmp_path, monkeypatch):
    (path := tmp_path / "P1-T.tsv").write_text("probe_id\tP1-T\ncg1\t0.5\n")
    store.ingest("methylation", path)
    (store.root / "jobs/runs-2027-01.jsonl").write_text('{"ingested": ["P1-T.tsv"]}\n{"ingested": ["P1-T')
    (store.root / "jobs/.abandoned.json").write_text("P1-T")
    monkeypatch.setattr(withdrawal, "redact_history", lambda root: None)
    store.withdraw("P1-T")
    assert find_traces(store.root / "jobs", ["P1-T"])
    store.vacuum()
    assert not find_traces(store.root, ["P1-T"])
