"""MAF and VCF export."""

import pysam
import pytest
from support.ingest_files import fetch_sorted_rows, quick_store, write_table  # noqa: F401

from epiduck.common.messages import EpiduckError

CALLS = """sample_id chrom pos end_pos ref alt ref_count alt_count somatic filter Hugo_Symbol build
    a 10 5 NA C T 6 2 true PASS KRAS hg38
    b 10 5 NA C T 5 5 false weak~call KRAS hg38
    a 2 10 NA CTT C 6 2 NA NA NA hg38
    b 2 20 NA G GA NA NA true NA NA hg38
    b X 31 NA AA - 1 3 true NA NA hg38
    b X 40 90 A <DEL> 1 3 true NA NA hg38"""
VALUES = "sample_id, chrom, end_pos, ref_count, alt_count, vaf, somatic, build"


@pytest.fixture
def calls(store, tmp_path):
    store.ingest("variants", write_table(tmp_path, "calls.tsv", CALLS))
    return store


def test_maf_has_dashes_and_reads_back(calls, tmp_path):
    calls.export("variants", tmp_path / "out.maf")
    calls.ingest("variants", tmp_path / "out.maf", table="again")
    assert fetch_sorted_rows(calls, f"SELECT {VALUES} FROM again") == fetch_sorted_rows(
        calls, f"SELECT {VALUES} FROM variants"
    )
    query = "SELECT DISTINCT pos, End_Position, ref, alt, Variant_Type, Hugo_Symbol FROM again WHERE alt <> '<DEL>'"
    assert sorted(fetch_sorted_rows(calls, query)) == [
        (5, 5, "C", "T", "SNP", "KRAS"),
        (11, 12, "TT", "-", "DEL", "Unknown"),
        (20, 21, "-", "A", "INS", "Unknown"),
        (31, 32, "AA", "-", "DEL", "Unknown"),
    ]


@pytest.mark.parametrize("name", ["out.vcf", "out.vcf.gz"])
def test_htslib_and_ingest_read_the_vcf(calls, tmp_path, name):
    calls.export("variants", path := tmp_path / name)
    with pysam.VariantFile(path) as file:
        records = [(record.chrom, record.pos, *record.alleles, record.samples["b"]["AD"][-1]) for record in file]
    assert records == [
        ("chr2", 10, "CTT", "C", None),
        ("chr2", 20, "G", "GA", None),
        ("chr10", 5, "C", "T", 5),
        ("chrX", 30, "NAA", "N", 3),
        ("chrX", 40, "A", "<DEL>", 3),
    ]
    calls.ingest("variants", path, table="again")
    assert fetch_sorted_rows(calls, f"SELECT {VALUES} FROM again") == fetch_sorted_rows(
        calls, f"SELECT {VALUES} FROM variants"
    )


def test_genotypes_and_sites_as_vcf(store, tmp_path):
    store.ingest(
        "genotypes", write_table(tmp_path, "g.tsv", "chrom pos ref alt a b c\n1 5 A G 2 0.5 NA\n1 6 A G 0 1 1")
    )
    store.export("genotypes", tmp_path / "out.vcf")
    store.ingest("genotypes", tmp_path / "out.vcf", table="again")
    assert fetch_sorted_rows(store, "FROM again") == fetch_sorted_rows(store, "FROM genotypes")
    store.export("SELECT chrom, pos, ref, alt FROM genotypes", tmp_path / "sites.vcf")
    assert (tmp_path / "sites.vcf").read_text().endswith("INFO\nchr1\t5\t.\tA\tG\t.\t.\t.\nchr1\t6\t.\tA\tG\t.\t.\t.\n")


@pytest.mark.parametrize(
    ("query", "message"),
    [
        ("FROM variants UNION ALL FROM variants", "several rows"),
        ("SELECT * REPLACE ('a' || chr(9) AS sample_id) FROM variants", "not a valid VCF sample"),
        ("SELECT chrom, pos FROM variants", "requires a column ref"),
    ],
)
def test_rows_that_vcf_cannot_hold_are_refused(calls, tmp_path, query, message):
    with pytest.raises(EpiduckError, match=message):
        calls.export(query, tmp_path / "out.vcf")
    assert not (tmp_path / "out.vcf").exists()
