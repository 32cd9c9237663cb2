"""Every data line of a file is stored or counted. Every file here is synthetic."""

import gzip
import resource
import subprocess
import sys
from dataclasses import dataclass

import numpy as np
import pytest
from support.ingest_files import fetch_sorted_rows, write_table

from epiduck.common.messages import EpiduckError
from epiduck.ingest.tabular import delimited
from epiduck.store.format.schemas import KINDS

VCF = "##fileformat=VCFv4.2\n#CHROM POS ID REF ALT QUAL FILTER INFO FORMAT a"
MAF = "Chromosome Start_Position Reference_Allele Tumor_Seq_Allele2 Tumor_Sample_Barcode"


@dataclass(frozen=True)
class LineFormat:
    """Templates of a format's lines by their fate. {i} is a number that is unique to a line, and {j} is i + 1."""

    kind: str
    header: str
    stored: str
    missing: str | None = None
    skipped: str | None = None
    rejected: str | None = None
    # The number of stored rows that one line yields.
    width: int = 1
    loads_duplicates_once: bool = True


FORMATS = {
    "a methylation matrix": LineFormat("methylation", "probe_id a b", "cg{i} 0.5 1", "cg{i} NA NA", None, "NA 0 0", 2),
    "long methylation": LineFormat(
        "methylation", "probe_id sample_id beta", "cg{i} a 0.5", "cg{i} a NA", None, ". a 0"
    ),
    "a cytosine report": LineFormat(
        "methylation", "", "1 {i} + 1 3 CG CGA", "1 {i} + 0 0 CG CGA", "1 {i} + 1 3 CHH CAA", "NA {i} + 1 3 CG CGA"
    ),
    "allc": LineFormat("methylation", "", "1 {i} + CGA 1 4 1", skipped="1 {i} + CAG 1 4 1"),
    "bedMethyl": LineFormat(
        "methylation", "", "1 {i} {j} m 4 + 0 0 0,0,0 4 25", skipped="1 {i} {j} h 4 + 0 0 0,0,0 4 25"
    ),
    "intensities": LineFormat("intensities", "probe_id methylated unmethylated", "cg{i} 1 2", rejected="NA 1 2"),
    "an expression matrix": LineFormat("expression", "gene a b", "g{i} 5 6", "g{i} NA NA", "__x{i} 1 1", "NA 1 1", 2),
    "htseq-count": LineFormat("expression", "", "ENSG{i} 5", skipped="__x{i} 1"),
    "spots": LineFormat("spots", "spot R G Rb Gb", "{i} 1 2 3 4"),
    "allele counts": LineFormat(
        "allele-counts",
        "chrom pos ref alt ref_count alt_count",
        "1 {i} A G 1 2",
        "1 {i} A G NA NA",
        None,
        "1 {i} A ? 1 2",
    ),
    "genotypes": LineFormat("genotypes", "chrom pos ref alt a b", "1 {i} A G 1 2", None, None, "1 NA A G 1 2", 2),
    "genotypes in VCF": LineFormat("genotypes", VCF, "1 {i} . A G . . . GT 0/1", "1 {i} . A G . . . GT ./."),
    "variants in VCF": LineFormat("variants", VCF, "1 {i} . A G . . . GT 0/1", skipped="1 {i} . A G . . . GT 0/0"),
    "allele counts in VCF": LineFormat(
        "allele-counts", VCF, "1 {i} . A G . . . AD 1,2", "1 {i} . A G . . . AD .", "1 {i} . A . . . . AD 1"
    ),
    "a pileup": LineFormat("allele-counts", "", "1 {i} A 2 .G II 1 . I", width=2),
    "snp-pileup": LineFormat(
        "allele-counts", "Chromosome Position Ref Alt File1R File1A", "1 {i} A G 1 2", rejected="1 NA A G 1 2"
    ),
    "sites in VCF": LineFormat(
        "regions", VCF, "1 {i} . A G . . . GT 0/1", rejected="1 . . A G . . . GT 0/1", loads_duplicates_once=False
    ),
    "ASCAT": LineFormat("segments", "chr startpos endpos nMajor nMinor", "1 {i} {j} 2 1", rejected="1 NA 5 2 1"),
    "a matrix of gene calls": LineFormat("gene-copy-number", "gene a b", "g{i} 1 -2", width=2),
    "MAF": LineFormat("variants", MAF, "1 {i} A G a", rejected="1 NA A G a"),
    "segments": LineFormat("segments", "ID chrom start end seg.mean", "a 1 {i} {i} 0.1", rejected="a 1 NA NA 0.1"),
    "log ratios": LineFormat(
        "log-ratios", "chrom pos log2_ratio", "1 {i} -0.5", "1 {i} NA", None, "1 NA 0.5", loads_duplicates_once=False
    ),
    "gene calls": LineFormat("gene-copy-number", "sample_id gene state", "a g{i} 1", rejected="a NA 1"),
    "samples": LineFormat("samples", "sample_id note", 's{i} "two\nlines"'),
    "subjects": LineFormat("subjects", "subject_id age", "p{i} 50"),
    "PLINK": LineFormat("pedigree", "", "f p{i} 0 0 1 2"),
    "probes": LineFormat("probes", "probe_id chrom pos", "cg{i} 1 {i}", rejected="NA 1 {i}"),
    "genes": LineFormat(
        "genes", "gene chrom start_pos end_pos", "g{i} 1 {i} {j}", rejected="g NA 1 2", loads_duplicates_once=False
    ),
    "BED": LineFormat("regions", "", "chr1 {i} {j} x", loads_duplicates_once=False),
    "a plain table": LineFormat("table", "x y", "{i} a", skipped="NA NA", loads_duplicates_once=False),
}


def test_every_kind_of_text_has_a_line_format():
    assert {line_format.kind for line_format in FORMATS.values()} == set(KINDS) - {"idat", "study"}


@pytest.mark.parametrize("name", FORMATS)
def test_rows_read_equal_rows_stored_plus_rows_accounted_for(store, tmp_path, monkeypatch, name):
    line_format, rng = FORMATS[name], np.random.default_rng([*name.encode()])
    monkeypatch.setattr(delimited, "COLUMN_BYTES", 1)
    for table, chunk_bytes in (("t1", 2**9), ("t2", 2**20)):
        monkeypatch.setattr(delimited, "CHUNK_BYTES", chunk_bytes)
        fates = [fate for fate in ("missing", "skipped", "rejected") if getattr(line_format, fate)]
        fates = [*fates, "blank", *["duplicate"] * line_format.loads_duplicates_once] * int(rng.integers(1, 5))
        fates = ["stored", *rng.permutation(fates + ["stored"] * int(rng.integers(30, 90))).tolist()]
        lines = [
            "" if fate == "blank" else getattr(line_format, fate, line_format.stored).format(i=i, j=i + 1)
            for number, fate in enumerate(fates, 1)
            for i in [10 if fate == "duplicate" else 10 * number]
        ]
        path = write_table(tmp_path, f"{table}.txt", "\n".join([line_format.header, *lines]))
        [summary] = store.ingest(line_format.kind, path, table=table)
        counts = {fate: fates.count(fate) * line_format.width for fate in (*fates, "missing", "skipped", "rejected")}
        assert summary.rows_read == sum(counts.values()) - counts["blank"]
        assert summary.rows_stored == counts["stored"] == len(store.sql(f"FROM {table}"))
        assert (summary.rows_missing, summary.rows_rejected) == (counts["missing"], counts["rejected"])
        assert summary.rows_skipped.total() == counts["skipped"] + counts.get("duplicate", 0)
        first_line = len(line_format.header.splitlines()) + 1
        assert store.sql(f"SELECT line FROM rejected_rows WHERE table_name = '{table}' ORDER BY line").fetchall() == [
            (number,) for number, fate in enumerate(fates, first_line) if fate == "rejected"
        ]
    [again] = store.ingest(line_format.kind, path, table=table)
    assert (again.rows_read, again.rows_stored) == (summary.rows_read, 0)
    assert again.rows_skipped.total() == summary.rows_skipped.total() + summary.rows_stored


def test_rejected_rows_follow_corrections_and_withdrawal(store, tmp_path):
    assert store.sql("FROM rejected_rows").fetchall() == []
    path = write_table(tmp_path, "calls.maf", f"{MAF}\n1 5 A G P1\n1 NA A G P1\n1 6 A G P2\n1 7 A C/T P2")
    store.ingest("variants", path)
    query = "SELECT table_name, sample_id, line, cause FROM rejected_rows"
    expected = [("variants", "P1", 3, "pos is missing"), ("variants", "P2", 5, "alt is not an allele")]
    assert fetch_sorted_rows(store, query) == expected
    store.ingest("variants", path)
    assert len(store.sql("FROM history")) == 1
    store.withdraw(["P1"])
    store.ingest("variants", path)
    assert fetch_sorted_rows(store, query) == expected[1:]
    store.ingest("variants", write_table(tmp_path, "calls.maf", f"{MAF}\n1 6 A G P2"))
    assert fetch_sorted_rows(store, query) == []


def test_many_rejected_rows_are_an_error(store, tmp_path):
    lines = [f"1 {number if number % 5 else 'NA'} A G a" for number in range(1, 101)]
    with pytest.raises(EpiduckError, match=r"line 6: pos is missing\. 20 of 100 rows"):
        store.ingest("variants", write_table(tmp_path, "a.maf", "\n".join([MAF, *lines])))


def test_an_error_after_excluded_rows_reports_its_own_line(store, tmp_path):
    with pytest.raises(EpiduckError, match="line 5: beta of a is 7"):
        store.ingest("methylation", write_table(tmp_path, "m.tsv", "probe_id a b\ncg1 0 0\nNA 0 0\nNA 1 1\ncg2 7 0"))


def test_rows_above_the_header_are_counted(store, tmp_path):
    [summary] = store.ingest("methylation", write_table(tmp_path, "m.tsv", "cg1 0.5 0.5\nprobe_id a b\ncg2 0 1"))
    assert (summary.rows_read, +summary.rows_skipped) == (4, {"above the header": 2})


@pytest.mark.parametrize("text", ["probe_id a b", "", "# only a comment"])
def test_an_empty_file_does_not_block_the_others(store, tmp_path, caplog, text):
    paths = [write_table(tmp_path, "empty.tsv", text), write_table(tmp_path, "full.tsv", "probe_id c\ncg1 0.5")]
    assert store.ingest("methylation", paths)[0].added == ["c"]
    assert "empty.tsv has no rows" in caplog.text
    with pytest.raises(EpiduckError, match="has no rows"):
        store.ingest("methylation", [paths[0], write_table(tmp_path, "other.tsv", text)])


@pytest.mark.parametrize(
    ("kind", "header", "row"),
    [
        ("expression", b"gene,a,b\n", b"g,1,2\n"),
        ("variants", b"chrom,pos,ref,alt\n", b"1,5,A,G\n"),
        ("allele-counts", b"", b"chr1\t5\tA\t2\t.G\tII\n"),
    ],
)
def test_an_archive_of_repeated_rows_is_refused_in_bounded_memory(tmp_path, kind, header, row):
    member = gzip.compress(row * 2**20)
    (tmp_path / "rows.gz").write_bytes(gzip.compress(header) + member * (2**21 // len(member)))

    def limit_resources():
        resource.setrlimit(resource.RLIMIT_CPU, (15, 15))
        resource.setrlimit(resource.RLIMIT_DATA, (2**31, 2**31))

    program = (
        "import atexit, runpy; "
        "atexit.register(lambda: print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])); "
        "runpy.run_module('epiduck', run_name='__main__')"
    )
    process = subprocess.run(
        [sys.executable, "-c", program, "ingest", tmp_path / "store", kind, tmp_path / "rows.gz"],
        capture_output=True,
        text=True,
        preexec_fn=limit_resources,
    )
    assert process.returncode == 1 and "repeated rows" in process.stderr
    assert int(process.stdout) < 600_000
