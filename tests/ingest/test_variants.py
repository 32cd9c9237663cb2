"""VCF, MAF and plain tables. Files written here are synthetic."""

import gzip

import numpy as np
import pysam
import pytest
from support.ingest_files import fetch_rows

from epiduck.common.messages import EpiduckError

HEADER = "#CHROM POS ID REF ALT QUAL FILTER INFO FORMAT"


def write_lines(directory, name, *lines):
    """Spaces become tabs, but for lines of ##."""
    path = directory / name
    path.write_text("".join((line if line.startswith("##") else line.replace(" ", "\t")) + "\n" for line in lines))
    return path


def write_vcf(directory, samples, *records, meta=(), name="calls.vcf"):
    return write_lines(directory, name, "##fileformat=VCFv4.2", *meta, f"{HEADER} {samples}", *records)


def test_gdc_maf(store, shared):
    store.ingest("variants", shared / "formats/variants/gdc.wxs.aliquot_ensemble_masked.maf.gz")
    assert fetch_rows(store, "SELECT count(*), bool_and(somatic), bool_and(ref <> alt), min(build) FROM variants") == [
        (37, True, True, "GRCh38")
    ]
    query = "SELECT ref, alt, ref_count, alt_count, vaf, dbsnp FROM variants WHERE HGVSp_Short = 'p.Q61R'"
    assert fetch_rows(store, query) == [("T", "C", 38, 12, 0.24, True)]


def test_laml_maf(store, shared):
    store.ingest("variants", shared / "formats/variants/tcga_laml.maf")
    query = (
        "SELECT count(*), count(DISTINCT sample_id), count_if(alt = '-'), count_if(ref = '-'), min(build) FROM variants"
    )
    assert fetch_rows(store, query) == [(300, 133, 10, 9, "GRCh37")]
    assert fetch_rows(store, "SELECT chrom, vaf FROM variants WHERE pos = 67170917") == [
        ("chr17", pytest.approx(0.4566))
    ]


def test_laml_bins_match_exactly(store, shared):
    directory = shared / "reference/variants"
    store.ingest("variants", directory / "tcga_laml_somatic.tsv.gz", label="somatic")
    expected = fetch_rows(
        store,
        f"""SELECT 'chr' || replace(chrom, '23', 'X'), start + 1, "end", n_snv, n_samples
        FROM read_csv('{directory}/tcga_laml_bins_expected.tsv.gz', types = {{chrom: VARCHAR}}) ORDER BY ALL""",
    )
    assert sum(row[3] for row in expected) == 2002
    for bins in ("mutation_density()", "lincrna_mutation_density"):
        assert (
            fetch_rows(store, f"SELECT chrom, start_pos, end_pos, n_snvs, n_samples FROM {bins} ORDER BY ALL")
            == expected
        )


def test_mutect2_pair(store, shared):
    store.ingest("variants", shared / "formats/variants/mutect2_tumor_normal.vcf")
    query = "SELECT list(DISTINCT sample_id), count(DISTINCT pos), count(filter), min(build) FROM variants"
    assert fetch_rows(store, query) == [(["SM-612V3"], 150, 0, "GRCh37")]
    assert fetch_rows(store, "SELECT count(*) FROM (SELECT pos FROM variants GROUP BY pos HAVING count(*) > 1)") == [
        (27,)
    ]
    query = "SELECT ref_count, alt_count, vaf, normal_alt_count, somatic FROM variants WHERE pos = 324592"
    assert fetch_rows(store, query) == [(30, 2, 2 / 32, 0, True)]


def test_mutect2_tumour_only(store, shared):
    store.ingest("variants", shared / "formats/variants/mutect2_tumor_only.vcf.gz")
    assert fetch_rows(store, "SELECT count(*), count(somatic), count(dbsnp), min(build) FROM variants") == [
        (11, 0, 11, "GRCh38")
    ]
    assert fetch_rows(store, "SELECT ref_count, alt_count, dbsnp FROM variants WHERE pos = 17614") == [(40, 3, True)]


def test_mutect_pair_whose_header_names_no_normal(store, shared):
    store.ingest("variants", shared / "reference/variants/mutect_pair.vcf.gz")
    [(samples, records, somatic, germline)] = fetch_rows(
        store, "SELECT list(DISTINCT sample_id), count(*), count_if(somatic), count_if(NOT somatic) FROM variants"
    )
    assert (samples, records, somatic) == (["LIB-02240e4"], 2331, 9) and germline > 2200


def test_allele_counts_of_a_trio(store, shared):
    store.ingest("allele-counts", shared / "formats/allele-counts/ceu_trio_AD.vcf")
    query = "SELECT count(DISTINCT pos), count(DISTINCT sample_id), count(*) FROM allele_counts"
    assert fetch_rows(store, query) == [(250, 3, 750 - 4)]
    query = "SELECT ref_count, alt_count FROM allele_counts WHERE pos = 718555 AND sample_id = 'NA12878'"
    assert fetch_rows(store, query) == [(5, 58)]


def test_allele_counts_at_multiallelic_sites(store, shared):
    path = shared / "formats/allele-counts/na12878_AD_multiallelic.vcf"
    store.ingest("allele-counts", path)
    query = "SELECT count(DISTINCT pos), count(*), count(DISTINCT pos) FILTER (len(ref) <> len(alt)) FROM allele_counts"
    assert fetch_rows(store, query) == [(250, 254, 53)]
    query = "SELECT alt, ref_count, alt_count FROM {} WHERE pos = 10009875 ORDER BY alt"
    assert fetch_rows(store, query.format("allele_counts")) == [("AGGGAGG", 2, 13), ("G", 2, 15)]
    store.ingest("allele-counts", path, table="hets", sites="heterozygous")
    assert fetch_rows(store, "SELECT count(*) FROM hets") == [
        (path.read_text().count("\t0/1:") + path.read_text().count("\t0|1:"),)
    ]


@pytest.mark.parametrize("mode", ["w", "wz", "wb"])
@pytest.mark.reference
def test_agrees_with_htslib_as_text_bgzip_and_bcf(store, tmp_path, mode, monkeypatch):
    monkeypatch.setattr("epiduck.ingest.tabular.delimited.CHUNK_BYTES", 2**12)
    rng, records = np.random.default_rng(1), []
    for pos in range(1, 2500):
        alts = rng.choice(list("CGT"), rng.integers(1, 4), replace=False)
        with_depth = rng.random() < 0.5

        def simulate_cell(n, with_depth):
            called = rng.choice(["/", "|"]).join(map(str, rng.integers(0, n, 2)))
            complete = called + ":9" * with_depth + ":" + ",".join(map(str, rng.integers(0, 50, n)))
            return rng.choice([complete, called, "./."], p=[0.8, 0.1, 0.1])

        cells = " ".join(simulate_cell(len(alts) + 1, with_depth) for _ in range(3))
        records.append(f"7 {pos} . A {','.join(alts)} . . . GT{':DP' * with_depth}:AD {cells}")
    meta = ["##contig=<ID=7>"] + [
        f'##FORMAT=<ID={key},Number={number},Type={kind},Description="">'
        for key, number, kind in (("GT", 1, "String"), ("DP", 1, "Integer"), ("AD", "R", "Integer"))
    ]
    path, counts, dosages = tmp_path / "rewritten", {}, {}
    written = write_vcf(tmp_path, "007 b a", *records, meta=meta)
    with pysam.VariantFile(written) as file, pysam.VariantFile(path, mode, header=file.header) as rewritten:
        for record in file:
            rewritten.write(record)
            for number, alt in enumerate(record.alts, 1):
                for sample, call in record.samples.items():
                    if None not in call["GT"]:
                        dosages[sample, record.pos, alt] = call["GT"].count(number)
                    if call["AD"] and call["AD"][0] is not None:
                        counts[sample, record.pos, alt] = (call["AD"][0], call["AD"][number])
    for kind in ("variants", "genotypes", "allele-counts"):
        store.ingest(kind, path)

    def read_stored(values, table):
        return {row[:3]: row[3:] for row in fetch_rows(store, f"SELECT sample_id, pos, alt, {values} FROM {table}")}

    assert read_stored("dosage", "genotypes") == {key: (dosage,) for key, dosage in dosages.items()}
    assert read_stored("ref_count, alt_count", "allele_counts") == counts
    carried = {key: counts.get(key, (None, None)) for key, dosage in dosages.items() if dosage}
    assert read_stored("ref_count, alt_count", "variants") == carried


def test_alleles_are_split_and_trimmed(store, tmp_path):
    records = [
        "1 10 . CTT C,CT,ATT,*,<NON_REF> . . . GT 1/2/3/4",
        "1 20 . GCA GTA . . . GT ./1",
        "1 30 . a <DEL> . . . GT 1",
    ]
    store.ingest("variants", write_vcf(tmp_path, "s", *records, "1 40 . A . . . . GT 0/0"))
    assert fetch_rows(store, "SELECT pos, ref, alt FROM variants ORDER BY ALL") == [
        *[(10, "C", "A"), (10, "CT", "C"), (10, "CTT", "C")],
        *[(21, "C", "T"), (30, "A", "<DEL>")],
    ]


def test_an_indel_is_one_variant_in_vcf_and_maf(store, tmp_path):
    store.ingest("variants", write_vcf(tmp_path, "a", "1 10 . CTT C . . . GT 0/1", "1 20 . G GA . . . GT 0/1"))
    header = "Chromosome Start_Position Reference_Allele Tumor_Seq_Allele1 Tumor_Seq_Allele2 Tumor_Sample_Barcode"
    store.ingest("variants", write_lines(tmp_path, "b.maf", header, "1 11 TT TT - b", "1 20 - A - b"))
    assert fetch_rows(store, "SELECT count(*), min(frequency) FROM somatic_features()") == [(4, 1.0)]


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ("A G . PASS SOMATIC DP:AU:CU:GU:TU 30:30,31:0,0:0,0:0,0 41:30,33:1,1:9,12:0,0", (30, 9, 0.225, True, None)),
        ("AT A . PASS SOMATIC DP:TAR:TIR 30:30,31:0,0 40:30,33:10,11", (30, 10, 0.25, True, None)),
        ("A G . PASS SS=1 GT:RD:AD:FREQ:DP4 0/1:9:9:50%:4,5,4,5 0/1:6:2:25%:1,5,2,0", (6, 2, 0.25, False, 2)),
        ("A G . . . GT:RO:AO 0/1:9:9 0/1:6:2", (6, 2, 0.25, False, None)),
        ("A G . . . GT:AD:ADF:ADR 0/0:9,0:5,0:4,0 0/1:6,4:3,1:3,3", (6, 4, 0.4, True, 1)),
        ("A G . . . GT:AD:SB 0/0:4,0:. 0/1:6,4:3,3,4,0", (6, 4, 0.4, None, 4)),
        ("A G . weak_evidence . GT:AD 0/0:50,0 0/1:6,4", (6, 4, 0.4, None, None)),
        ("A G . . . GT:AF 0/0 0/1:0.3", (None, None, 0.3, True, None)),
    ],
)
def test_each_callers_counts_and_labels(module_store, tmp_path, record, expected):
    module_store.ingest("variants", write_vcf(tmp_path, "NORMAL TUMOR", f"1 5 . {record}", name="P1.vcf"), replace=True)
    assert fetch_rows(
        module_store, "SELECT sample_id, ref_count, alt_count, vaf, somatic, alt_forward FROM variants"
    ) == [("P1", *expected)]


def test_an_ambiguous_normal_requires_the_normal_option(store, tmp_path):
    path = write_vcf(tmp_path, "x y", "1 5 . A G . . . GT:AD 0/1:5,5 0/1:5,5", meta=["##INFO=<ID=SOMATIC,Type=Flag>"])
    with pytest.raises(EpiduckError, match="Pass --normal"):
        store.ingest("variants", path)
    store.ingest("variants", path, normal="x")
    store.ingest("variants", path, normal="none", table="both_columns")
    assert fetch_rows(store, "SELECT sample_id, somatic FROM variants") == [("y", False)]
    assert fetch_rows(store, "SELECT count(*), count(somatic) FROM both_columns") == [(2, 0)]


def test_samples_with_no_variant_count_in_frequencies(store, tmp_path):
    store.ingest("variants", write_vcf(tmp_path, "a b", "1 5 . A G . . . GT 0/1 0/0"))
    store.ingest("variants", write_vcf(tmp_path, "c", name="empty.vcf"))
    store.ingest("variants", write_lines(tmp_path, "plain.tsv", "sample_id chrom pos ref alt", "d 1 9 C T", "e    "))
    assert fetch_rows(store, "SELECT DISTINCT frequency FROM somatic_features()") == [(1 / 5,)]


def test_plain_table(store, tmp_path):
    header = "sample_id chrom pos ref alt ref_count alt_count vaf somatic"
    store.ingest("variants", write_lines(tmp_path, "a.tsv", header, "a 1 5 T A 6 2 NA Somatic", "a X 6 T C 6 2 0.5 0"))
    assert fetch_rows(store, "SELECT vaf, somatic FROM variants ORDER BY pos") == [(0.25, True), (0.5, False)]
    percent = write_lines(tmp_path, "b.tsv", header, "b 1 5 T C NA NA 45 NA")
    with pytest.raises(EpiduckError, match=r"line 2: vaf is 45.*--scale percent"):
        store.ingest("variants", percent)
    store.ingest("variants", percent, scale="percent", label="germline")
    assert fetch_rows(store, "SELECT vaf, somatic FROM variants WHERE sample_id = 'b'") == [(0.45, False)]


def test_genotypes_of_any_ploidy_and_imputed(store, tmp_path):
    store.ingest("genotypes", write_vcf(tmp_path, "a b c d e", "X 5 . A G . . . GT:DS 1 0 ./1 ./.:0.4 |0|1"))
    assert fetch_rows(store, "SELECT sample_id, dosage FROM genotypes ORDER BY ALL") == [
        ("a", 2),
        ("b", 0),
        ("d", 0.4),
        ("e", 1),
    ]


@pytest.mark.parametrize(
    "lines",
    [
        ["sample_id chrom pos ref alt dosage", "a 1 5 A G 1", "b 1 5 A G NA"],
        ["CHROM POS ID REF ALT a b", "1 5 rs1 A G 1 NA"],
        ["a CHROM POS REF ALT b", "1 1 5 A G NA"],
        ["site a b", "chr1_5_A_G_b38 1 NA"],
    ],
)
def test_genotypes_from_tables(module_store, tmp_path, lines):
    module_store.ingest("genotypes", write_lines(tmp_path, "genotypes.tsv", *lines), replace=True)
    assert fetch_rows(module_store, "SELECT sample_id, chrom, pos, ref, alt, dosage FROM genotypes") == [
        ("a", "chr1", 5, "A", "G", 1)
    ]


@pytest.mark.parametrize("kind", ["variants", "allele-counts"])
@pytest.mark.parametrize(
    ("record", "message"),
    [
        ("1 6 . A G . . . GT:AD 0/1:5,x", "line 4: AD: 'x' is not a number"),
        ("1 6 . A G . . . GT:AD 0/1:5,-2", "line 4: .*-2"),
        ("1 6 . A G,T . . . GT:AD 0/1:5,2", "line 4: AD does not have one count"),
        ("1 six . A G . . . GT:AD 0/1:5,2", "line 4, column POS"),
        ("1 6 . A G . .", "line 4 has 7 cells"),
        ("1 5 . A G . . . GT:AD 0/1:5,3", "also in line 3|duplicate"),
    ],
)
def test_bad_records_are_rejected_by_line(module_store, tmp_path, kind, record, message):
    with pytest.raises(EpiduckError, match=message):
        module_store.ingest(kind, write_vcf(tmp_path, "s", "1 5 . A G . . . GT:AD 0/1:5,2", record))
    assert fetch_rows(module_store, "FROM table_samples WHERE sample_id = 's'") == []


@pytest.mark.parametrize(("genotype", "message"), [("0/2", "ALT does not list"), ("A/G", "is not a genotype")])
def test_bad_genotypes_are_rejected(module_store, tmp_path, genotype, message):
    with pytest.raises(EpiduckError, match=f"line 3: .*{message}"):
        module_store.ingest("genotypes", write_vcf(tmp_path, "s", f"1 6 . A G . . . GT {genotype}"))


def test_a_truncated_file_is_rejected(store, tmp_path):
    path = write_vcf(tmp_path, "s", *(f"1 {pos} . A G . . . GT 0/1" for pos in range(1, 9000)))
    pysam.tabix_compress(str(path), f"{path}.gz")
    complete = (tmp_path / "calls.vcf.gz").read_bytes()
    for cut in (complete[:-28], gzip.compress(path.read_bytes())[:-2000]):
        path.write_bytes(cut)
        with pytest.raises(EpiduckError, match="truncated"):
            store.ingest("variants", path)
