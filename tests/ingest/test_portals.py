"""GDC carts and cBioPortal studies. Files written here are synthetic."""

import pytest
from support.ingest_files import fetch_sorted_rows, write_table

from epiduck.common.messages import EpiduckError

SHEET = "File~ID File~Name Data~Type Case~ID Sample~ID"


def test_a_blood_cancer_is_the_tumour_of_its_pair(store, tmp_path):
    pair = (
        "P,~P TCGA-AB-0001-11A,~TCGA-AB-0001-03A Solid~Tissue~Normal,~Primary~Blood~Derived~Cancer~-~Peripheral~Blood"
    )
    write_table(tmp_path, "cart/sheet.tsv", f"{SHEET} Sample~Type\nf1 x.vcf Raw~Simple~Somatic~Mutation {pair}")
    header = "##fileformat=VCFv4.2\n#CHROM POS ID REF ALT QUAL FILTER INFO FORMAT NORMAL TUMOR"
    write_table(tmp_path, "cart/f1/x.vcf", f"{header}\n1 5 . A T . PASS . GT:AD 0/0:40,0 0/1:50,30")
    store.ingest("variants", tmp_path / "cart")
    assert fetch_sorted_rows(store, "SELECT sample_id FROM variants") == [("TCGA-AB-0001-03A",)]


def test_each_specimen_keeps_its_tissue(store, tmp_path):
    tissues = {
        "Normal Not~Applicable Bone~Marrow~NOS": "bone marrow",
        "Normal Not~Applicable Buccal~Cells": "buccal",
        "Normal Not~Applicable Saliva": "saliva",
        "Normal Not~Applicable Peripheral~Blood~NOS": "blood",
        "Normal Not~Applicable Solid~Tissue": "adjacent",
        "Normal Not~Applicable Unknown": "normal",
        "Tumor Primary Bone~Marrow~NOS": "tumour",
        "Tumor Metastatic Solid~Tissue": "metastasis",
    }
    rows = (f"f{index} {index}.txt Beta~Value P S{index} {cells}" for index, cells in enumerate(tissues))
    header = f"{SHEET} Tissue~Type Tumor~Descriptor Specimen~Type"
    store.ingest("samples", write_table(tmp_path, "sheet.tsv", "\n".join([header, *rows])))
    assert [row[1] for row in fetch_sorted_rows(store, "SELECT sample_id, tissue FROM samples")] == [*tissues.values()]


def test_the_data_types_of_a_cart_stay_apart(store, tmp_path):
    rows = "f1 a.tsv Gene~Expression~Quantification P S\nf2 b.txt miRNA~Expression~Quantification P S"
    write_table(tmp_path, "cart/sheet.tsv", f"{SHEET}\n{rows}\nf3 c.txt Isoform~Expression~Quantification P S")
    write_table(tmp_path, "cart/f1/a.tsv", "gene_id gene_name unstranded\nENSG1.1 AAA 100")
    write_table(tmp_path, "cart/f2/b.txt", "miRNA_ID read_count cross-mapped\nhsa-mir-21 800 N")
    write_table(tmp_path, "cart/f3/c.txt", "miRNA_ID isoform_coords read_count\nhsa-mir-21 hg38:chr1:1-9:+ 5")
    store.ingest("expression", tmp_path / "cart")
    assert fetch_sorted_rows(store, "SELECT sample_id, gene FROM expression") == [("S", "AAA")]
    assert fetch_sorted_rows(store, "SELECT sample_id, gene FROM expression_mirna") == [("S", "hsa-mir-21")]


def write_study(directory):
    maf = "Chromosome Start_Position Reference_Allele Tumor_Seq_Allele2 Tumor_Sample_Barcode\n1 5 C T a"
    files = {
        "samples": ("CLINICAL", "SAMPLE_ATTRIBUTES", "#Patient Sample\nPATIENT_ID SAMPLE_ID\nP a\nP b"),
        "mutations": ("MUTATION_EXTENDED", "MAF", maf),
        "zscores": ("MRNA_EXPRESSION", "Z-SCORE", "Hugo_Symbol a b\nMYC -1.5 1.5"),
        "timeline": ("CLINICAL", "TIMELINE", "PATIENT_ID START_DATE\nP 3"),
    }
    for name, (alteration, datatype, text) in files.items():
        write_table(directory, f"data_{name}.txt", text)
        meta = f"genetic_alteration_type: {alteration}\ndatatype: {datatype}\ndata_filename: data_{name}.txt"
        write_table(directory, f"meta_{name}.txt", meta, " ")
    write_table(
        directory, "meta_study.txt", "type_of_cancer: x\ncancer_study_identifier: s\nreference_genome: hg38", " "
    )
    write_table(directory, "case_lists/cases_sequenced.txt", "stable_id:~s_sequenced\ncase_list_ids:~a b")
    return directory


def test_a_study_loads_in_one_commit_or_not_at_all(store, tmp_path):
    directory = write_study(tmp_path / "study")
    write_table(directory, "data_zscores.txt", "Hugo_Symbol a b\nMYC x 1.5")
    with pytest.raises(EpiduckError, match=r"data_zscores\.txt"):
        store.ingest("study", directory)
    assert fetch_sorted_rows(store, "FROM samples") == []
    tables = [summary.table for summary in store.ingest("study", write_study(directory))]
    assert sorted(tables) == ["samples", "study_timeline", "study_zscores", "variants"]
    assert fetch_sorted_rows(store, "SELECT sample_id, build FROM variants") == [("a", "GRCh38")]
    assert fetch_sorted_rows(store, "SELECT count(*) FROM table_samples WHERE table_name = 'variants'") == [(2,)]


def test_a_study_reads_only_its_own_directory(store, tmp_path):
    directory = write_study(tmp_path / "study")
    write_table(tmp_path, "outside.txt", "a\n1")
    write_table(directory, "meta_other.txt", "data_filename: ../outside.txt", " ")
    with pytest.raises(EpiduckError, match="not a file in"):
        store.ingest("study", directory)
    with pytest.raises(EpiduckError, match=r"one meta_study\.txt"):
        store.ingest("study", directory / "case_lists")


def test_the_real_study(store, shared):
    summaries = store.ingest("study", shared / "reference/tumour_genome/study_es_0")
    assert {summary.table: summary.rows_stored for summary in summaries} == {
        **{"subjects": 841, "samples": 845, "variants": 36, "segments": 9},
        **{"gene_copy_number": 8 * 788, "expression": 6 * 526, "methylation": 8 * 311},
    }
    query = "SELECT count_if(state = 2), count_if(state = -2) FROM gene_copy_number"
    assert fetch_sorted_rows(store, query) == [(49, 14)]
