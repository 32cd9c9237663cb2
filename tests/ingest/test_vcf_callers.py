"""The conventions of variant callers and annotators. Files written here are synthetic."""

import numpy as np
import pytest
from support.ingest_files import fetch_sorted_rows, write_table

from epiduck.common.messages import EpiduckError

SOMATIC = "##INFO=<ID=SOMATIC,Number=0,Type=Flag>"
MAF = "Chromosome Start_Position Reference_Allele Tumor_Seq_Allele2 Tumor_Sample_Barcode"
ANNOTATION = "alt, Hugo_Symbol, Variant_Classification, HGVSp, HGVSp_Short"


def write_vcf(directory, samples, *records, meta=(), name="calls.vcf"):
    header = "#CHROM POS ID REF ALT QUAL FILTER INFO" + f" FORMAT {samples}" * bool(samples)
    lines = ["##fileformat=VCFv4.5", *meta, *(line.replace(" ", "\t") for line in (header, *records))]
    (directory / name).write_text("\n".join(lines) + "\n")
    return directory / name


def test_each_callers_read_counts(store, tmp_path):
    cases = {
        "A C,T . . . GT:LAA:LAD 0/0:.:30 0/2:2:15,25": (15, 25, 0.625, 0),
        "A T . . . GT:FAZ:FCZ:FGZ:FTZ:RAZ:RCZ:RGZ:RTZ 0|0:20:0:0:0:20:0:0:0 0|1:20:0:0:10:20:0:0:10": (
            40,
            20,
            0.33333,
            0,
        ),
        "A T . . . GT:NR:NV 0/0:30:1 0/1:40:10": (30, 10, 0.25, 1),
        "A <DEL> . . END=900 PR:SR 41,0:45,0 14,25:30,50": (30, 50, 0.625, 0),
        "A <DUP> . . END=900 PR 41,0 15,5": (15, 5, 0.25, 0),
        "A <INV> . . END=900 GT:DR:DV:RR:RV 0/0:9:0:0:0 0/1:6:2:0:0": (6, 2, 0.25, 0),
        "A C,G . . . GT:DP4:BCOUNT 0/0:5,5,0,0:10,0,0,0 0/2:3,3,1,1:6,0,2,0": (6, 2, 0.25, 0),
        "A T . . . GT:AD:DP 0/0:.,.:0 0/1:.,20:50": (None, 20, 0.4, None),
        "A AT . . . GT:AD:TAR:TIR 0/0:0:4,4:0,0 0/1:3:1,1:3,3": (1, 3, 0.75, 0),
        "A T . . . GT:AF 0/0:1,0 0/1:0.9,0.1": (None, None, 0.1, None),
    }
    records = (f"1 {pos} . {record}" for pos, record in enumerate(cases, 1))
    store.ingest("variants", write_vcf(tmp_path, "NORMAL T1", *records))
    query = "SELECT pos, ref_count, alt_count, vaf, normal_alt_count FROM variants"
    assert sorted(fetch_sorted_rows(store, query)) == [(pos, *row) for pos, row in enumerate(cases.values(), 1)]


def test_reads_decide_only_where_no_genotype_is_called(store, tmp_path):
    records = ["1 100 . A T . PASS . GT:AD ./.:40,0 ./.:50,30", "1 200 . C G . PASS . GT:AD ./.:35,0 ./.:60,20"]
    store.ingest("variants", write_vcf(tmp_path, "NORMAL sage", *records))
    store.ingest("variants", write_vcf(tmp_path, "joint", "1 1 . A T . . . GT:AD ./.:1,1", "1 2 . A T . . . GT 0/1"))
    pindel = "1 5 . AC A . PASS SOMATIC GT:AD 0/0:46,0 0/0:43,4"
    store.ingest("variants", write_vcf(tmp_path, "NORMAL pindel", pindel, meta=[SOMATIC]))
    assert fetch_sorted_rows(store, "SELECT sample_id, pos, somatic FROM variants") == [
        ("joint", 2, None),
        ("pindel", 5, True),
        ("sage", 100, True),
        ("sage", 200, True),
    ]


@pytest.mark.parametrize(("samples", "cells"), [("T1", "GT ./."), ("NORMAL T1", "GT:AD 0/1:9,9 0/0:20,0")])
def test_records_without_a_call_are_not_a_sample_without_variants(store, tmp_path, samples, cells):
    with pytest.raises(EpiduckError, match="has records, but no GT or read count"):
        store.ingest("variants", write_vcf(tmp_path, samples, f"1 5 . A T . . . {cells}"))


def test_three_samples_and_two_alleles(store, tmp_path):
    record = "1 100 . A G,C . PASS SOMATIC GT:AD 1/1:0,60,0 1/2:0,50,10 ./.:."
    store.ingest("variants", write_vcf(tmp_path, "DNA_NORMAL DNA_TUMOR RNA_TUMOR", record, meta=[SOMATIC]))
    assert fetch_sorted_rows(store, "SELECT alt, somatic FROM variants") == [("C", True), ("G", False)]
    assert fetch_sorted_rows(store, "SELECT sample_id FROM table_samples") == [("calls-DNA_TUMOR",)]


@pytest.mark.parametrize(
    ("samples", "meta", "normal", "expected"),
    [
        (
            "Primary1 Met1",
            ["PEDIGREE=<ID=Primary1,Original=B>", "PEDIGREE=<ID=Met1,Original=Primary1>"],
            None,
            "0:- 1:-",
        ),
        ("a b c", ["PEDIGREE=<ID=b,Original=a>", "PEDIGREE=<ID=c,Original=b>"], None, "1:0 2:0"),
        ("TCGA-AA-0001-01A TCGA-AA-0002-10A TCGA-AA-0001-11A TCGA-AA-0002-06A", [], None, "0:2 3:1"),
        ("TCGA-AA-0001-01A TCGA-AA-0002-10A", [], None, "0:- 1:-"),
        ("P1_N P1_T1 P1_T2 P10_T P2_normal", [], None, "1:0 2:0 3:- 4:-"),
        ("a b c", ["normal_sample=b", "tumor_sample=a", "tumor_sample=c"], None, "0:1 2:1"),
        ("x_1 x y_1 y", [], "x,y", "0:1 2:3"),
        ("normal1 normal2 tumor2 tumor1 S_N1 S_N2 S_T2", [], None, "2:1 3:0 4:- 6:5"),
        ("mother father child_N", [], None, "0:- 1:- 2:-"),
    ],
)
def test_each_tumour_gets_its_own_normal(store, tmp_path, samples, meta, normal, expected):
    names = samples.split()
    # Each column's reference count is its index.
    record = "1 5 . A T . . . GT:AD " + " ".join(f"0/1:{index},9" for index in range(len(names)))
    store.ingest("variants", write_vcf(tmp_path, samples, record, meta=[f"##{line}" for line in meta]), normal=normal)
    query = "SELECT ref_count || ':' || coalesce(normal_ref_count::VARCHAR, '-') FROM variants"
    assert [pair for (pair,) in fetch_sorted_rows(store, query)] == expected.split()


@pytest.mark.parametrize(
    ("samples", "meta"),
    [("a b c", SOMATIC), ("a b c", "##sageVersion=3"), ("normal1 c b_normal", ""), ("a b x_normal", "")],
)
def test_an_unidentified_normal_is_refused(store, tmp_path, samples, meta):
    path = write_vcf(tmp_path, samples, "1 5 . A T . . . GT 0/1 0/1 0/1", meta=[meta])
    with pytest.raises(EpiduckError, match="Pass --normal"):
        store.ingest("variants", path)


def test_structural_variants_at_one_start(store, tmp_path):
    records = [f"1 1000 . A <DEL> . . {info} GT 0/1" for info in ("END=2000", "SVLEN=5000", "SVLEN=-8000")]
    path = write_vcf(tmp_path, "s", *records, "1 1000 . A ]2:9000000]A . . END=9000000 GT 0/1")
    for kind in ("variants", "regions", "genotypes"):
        store.ingest(kind, path)
    assert fetch_sorted_rows(store, "SELECT end_pos FROM variants") == [(2000,), (6000,), (9000,), (None,)]
    assert fetch_sorted_rows(store, "SELECT end_pos FROM regions") == [(1000,), (2000,), (6000,), (9000,)]
    assert fetch_sorted_rows(store, "SELECT count(DISTINCT alt) FROM genotypes") == [(4,)]


def test_vep_annotation_and_info_by_allele(store, tmp_path):
    meta = [
        '##INFO=<ID=CSQ,Number=.,Description="From VEP. Format: Allele|Consequence|SYMBOL|HGVSp|CANONICAL">',
        "##INFO=<ID=TLOD,Number=A,Type=Float>",
    ]
    entries = "T|stop_gained|KRAS|p.Gly9Ter|,T|upstream_gene_variant|X||YES,T|missense_variant|KRAS|P1.2:p.Gly12Asp|YES"
    records = [
        f"1 5 . C T . . TLOD=99;CSQ={entries} GT 0/1",
        "1 9 . CA C,CAC . . TLOD=1,2;CSQ=AC|frameshift_variant|B||,-|intron_variant&frameshift_variant|A|| GT 1/2",
        "1 20 . A G . . . GT 0/1",
    ]
    store.ingest("variants", write_vcf(tmp_path, "s", *records, meta=meta))
    assert fetch_sorted_rows(store, f"SELECT {ANNOTATION}, get_info_field(info, 'TLOD') FROM variants") == [
        ("AC", "B", "Frame_Shift_Ins", None, None, "2"),
        ("C", "A", "Frame_Shift_Del", None, None, "1"),
        ("G", None, None, None, None, None),
        ("T", "KRAS", "Missense_Mutation", "p.Gly12Asp", "p.G12D", "99"),
    ]


def test_snpeff_and_annovar_annotation(store, tmp_path):
    entries = "T|intron_variant|M|B|||||||,T|synonymous_variant|L|A|||||||p.Leu5Leu,G|stop_gained|H|A|||||||p.Leu5*"
    store.ingest("variants", write_vcf(tmp_path, "a", f"1 5 . C T,G . . ANN={entries} GT 1/2"), table="snpeff")
    assert fetch_sorted_rows(store, f"SELECT {ANNOTATION} FROM snpeff") == [
        ("G", "A", "Nonsense_Mutation", "p.Leu5*", "p.L5*"),
        ("T", "A", "Silent", "p.Leu5Leu", "p.L5L"),
    ]
    block = "Func.refGene={};Gene.refGene={};ExonicFunc.refGene={};AAChange.refGene={};ALLELE_END"
    exonic = ("exonic", "KIT", "nonsynonymous_SNV", "KIT:NM_1:exon17:c.A2447T:p.D816V,KIT:NM_2:exon17:c.A1T:p.D812V")
    info = f"DP=9;{block.format(*exonic)};{block.format('UTR3', r'A\x3bB', '.', '.')}"
    store.ingest("variants", write_vcf(tmp_path, "a", f"1 5 . A T,G . . {info} GT 1/2"))
    header = "Chr Start End Ref Alt Func.refGene Gene.refGene ExonicFunc.refGene AAChange.refGene"
    store.ingest("variants", write_table(tmp_path, "b.txt", f"{header}\n1 5 5 A T {' '.join(exonic)}"))
    assert fetch_sorted_rows(store, f"SELECT {ANNOTATION} FROM variants") == [
        ("G", "A", "3'UTR", None, None),
        *[("T", "KIT", "Missense_Mutation", None, "p.D816V")] * 2,
    ]


def test_a_start_of_unknown_base_is_refused(store, tmp_path):
    with pytest.raises(EpiduckError, match="no column pos"):
        store.ingest("variants", write_table(tmp_path, "a.tsv", "chrom start end ref alt\n1 4 5 A T"))


def test_percent_is_decided_for_a_column_of_all_files(store, tmp_path):
    def write_maf(sample, vaf, column="tumor_vaf", counts=""):
        header = f"{MAF} {column}" + " t_ref_count t_alt_count" * bool(counts)
        return write_table(tmp_path, f"{sample}.maf", f"{header}\n2 5 C T {sample} {vaf} {counts}")

    store.ingest("variants", write_maf("a", 0.8, "i_TumorVAF_WU"), table="by_name")
    assert fetch_sorted_rows(store, "SELECT vaf FROM by_name") == [(0.008,)]
    store.ingest("variants", [write_maf("a", 0.8), write_maf("b", 45)])
    store.ingest("variants", [write_maf("c", 0.5, counts="199 1"), write_maf("d", 0.5, counts="10 10")])
    with pytest.raises(EpiduckError, match="other files of this table gave percentages"):
        store.ingest("variants", write_maf("e", 0.8))
    assert fetch_sorted_rows(store, "SELECT vaf FROM variants") == [(0.005,), (0.008,), (0.45,), (0.5,)]


@pytest.mark.parametrize("kind", ["variants", "genotypes", "allele-counts"])
@pytest.mark.parametrize("seed", range(2))
def test_every_record_is_stored_or_counted(store, tmp_path, kind, seed, monkeypatch):
    monkeypatch.setattr("epiduck.ingest.tabular.delimited.CHUNK_BYTES", 2**10)
    templates = ["{} . A T . . . GT:AD 0/1:5,5", "{} . A T . . . GT:AD 0/0:5,0", "{} . A . . . . GT:AD 0/0:5"]
    templates += ["{} . A T . . . GT:AD ./.:.", "{} . A A/T . . . GT:AD 0/1:5,5", ". . A T . . . GT:AD 0/1:5,5"]
    rng = np.random.default_rng(seed)
    choices = rng.permutation([*rng.integers(0, 4, 300), 4, 4, 5])
    records = (f"1 {templates[choice].format(pos)}" for pos, choice in enumerate(choices, 1))
    [summary] = store.ingest(kind, write_vcf(tmp_path, "s", *records))
    assert summary.rows_read == len(choices)
    assert summary.rows_read == summary.rows_stored + summary.rows_missing + 3 + summary.rows_skipped.total()
    assert summary.rows_stored == np.sum(choices <= (kind != "variants"))
    assert sorted(fetch_sorted_rows(store, "SELECT line, sample_id FROM rejected_rows")) == [
        (index + 3, "s") for index in np.flatnonzero(choices >= 4)
    ]
