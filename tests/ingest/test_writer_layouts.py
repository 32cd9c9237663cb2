"""The methylation, expression, pedigree and probe layouts of particular programs. Every file here is synthetic."""

import pytest
from support.ingest_files import fetch_sorted_rows, write_table

from epiduck.common.messages import EpiduckError
from epiduck.ingest.tabular import delimited

MODKIT = "chr2 {0} {1} m {3} {2} {0} {1} 255,0,0 {3} 0.00 1 0 0 0 0 0 0\n"
# By file name: the content, and the expected (probe_id, beta, depth).
CYTOSINE_FILES = {
    "CX_report.txt": ("2 7 + 4 1 CG CGT\n2 8 + 0 9 CHH CTT\n2 9 - 0 9 CHG CTG", [("chr2:7", 0.8, 5)]),
    "a.merged_CpG_evidence.cov": ("chr2 7 8 80 4 1", [("chr2:7", 0.8, 5)]),
    "renamed_merged.cov": ("chr2 7 8 80.000000 4 1", [("chr2:7", 0.8, 5)]),
    "a.zero.merged_CpG_evidence.cov": ("chr2 6 8 80.000000 4 1", [("chr2:7", 0.8, 5)]),
    "a.zero.cov": ("chr2 6 7 80 4 1", [("chr2:7", 0.8, 5)]),
    "bismark.bedGraph": (
        "track~type=bedGraph\nchr2 6 7 80\nchr2 8 9 1",
        [("chr2:7", 0.8, None), ("chr2:9", 0.01, None)],
    ),
    "modbam2bed.bed": ("chr2 6 7 5mC 625 + 6 7 0,0,0 8 80.00 1 4 3", [("chr2:7", 0.8, 5)]),
    "short_modbam2bed.bed": ("chr2 6 7 5mC 625 + 6 7 0,0,0 8 80.00", [("chr2:7", 0.8, 5)]),
    "allc_a.tsv": ("2 7 + CGC 4 5 1\n2 9 + CCG 1 5 1", [("chr2:7", 0.8, 5)]),
    "a.CGmap": ("chr2 C 7 CG CG 0.8 4 5\nchr2 G 9 CHH CA 0.0 0 5", [("chr2:7", 0.8, 5)]),
    "dnmtools.counts": ("chr2 6 + CpG 0.8 5\nchr2 8 + CXG 0 5", [("chr2:7", 0.8, 5)]),
    "methylkit_db.txt": ("chr2 7 7 - 5 4 1", [("chr2:7", 0.8, 5)]),
    "methylkit.txt": ("chr start end strand coverage numCs numTs\nchr2 7 7 + 5 4 1", [("chr2:7", 0.8, 5)]),
    "methylkit_generic.txt": ("chr start strand coverage freqC freqT\nchr2 7 + 5 80 20", [("chr2:7", 0.8, 5)]),
    "bsmap.txt": ("chr pos context ratio C_count CT_count\n2 7 CG 0.8 4 5\n2 9 CHH 0 0 5", [("chr2:7", 0.8, 5)]),
    "headed.cov": ("chr start end count_methylated count_unmethylated\n2 7 7 4 1", [("chr2:7", 0.8, 5)]),
    "matrix.tsv": ("chr pos a b\nchr2 7 0.8 NA\nchr2 9 NA 1", [("chr2:7", 0.8, None), ("chr2:9", 1, None)]),
    "motifs.bed": (
        "".join(
            MODKIT.format(i, i + 1, "+", 4).replace(" m ", f" m,{motif},0 ") for i, motif in ((6, "CG"), (8, "CHH"))
        ),
        [("chr2:7", 0.25, 4)],
    ),
}


@pytest.mark.parametrize("name", CYTOSINE_FILES)
def test_cytosine_layout(store, tmp_path, name):
    text, expected = CYTOSINE_FILES[name]
    store.ingest("methylation", write_table(tmp_path, name, text))
    assert fetch_sorted_rows(store, "SELECT probe_id, beta, depth FROM methylation") == expected


def test_contexts_have_separate_tables(store, tmp_path):
    report = write_table(tmp_path, "a.txt", CYTOSINE_FILES["CX_report.txt"][0])
    by_file = [write_table(tmp_path, f"b_{context}.bedGraph", "chr2 4 5 25 1 3") for context in ("CpG", "CHH")]
    assert store.ingest("methylation", [report, *by_file])[0].added == ["a", "b_CpG"]
    store.ingest("methylation", report, context="CHH")
    assert fetch_sorted_rows(store, "SELECT probe_id, beta FROM methylation_chh") == [("chr2:8", 0)]
    with pytest.raises(EpiduckError, match="holds CG context, and cannot mix it with CHG"):
        store.ingest("methylation", report, context="CHG", table="methylation")


def test_the_deeper_strand_of_a_position_is_stored(store, tmp_path, monkeypatch):
    monkeypatch.setattr(delimited, "CHUNK_BYTES", 150)
    monkeypatch.setattr(delimited, "COLUMN_BYTES", 1)
    rows = (
        MODKIT.format(i, i + 1, strand, 1 + 3 * (i % 2 == side)) for i in range(20) for side, strand in enumerate("+-")
    )
    [summary] = store.ingest("methylation", write_table(tmp_path, "a.bed", "".join(rows)))
    assert fetch_sorted_rows(store, "SELECT depth, count(*) FROM methylation GROUP BY ALL") == [(4, 20)]
    assert summary.rows_read == 40


def test_methylkits_united_samples_need_names(store, tmp_path):
    path = write_table(tmp_path, "united.txt", "chr2 7 7 + 5 4 1 4 1 3")
    with pytest.raises(EpiduckError, match=r"counts for 2 samples.*--sample"):
        store.ingest("methylation", path)
    store.ingest("methylation", path, sample="a,b")
    header = "chr start end strand coverage1 numCs1 numTs1"
    store.ingest("methylation", write_table(tmp_path, "c.txt", f"#SI:c\n{header}\nchr2 7 7 + 2 1 1"))
    actual = fetch_sorted_rows(store, "SELECT sample_id, beta, depth FROM methylation")
    assert actual == [("a", 0.8, 5), ("b", 0.25, 4), ("c", 0.5, 2)]


SALMON = "Name Length EffectiveLength TPM NumReads\ng 9 8.5 1.2 6"
RSEM = "gene_id length expected_count TPM\ng 9 6 1.2"
EXPRESSION_DIRECTORIES = {
    "Salmon": {"{}/quant.sf": SALMON, "{}/quant.genes.sf": SALMON, "{}/cmd_info.json": "{", "{}/logs/x.txt": "x"},
    "STAR": {
        "{}_ReadsPerGene.out.tab": "N_unmapped 9 9 9\ng 6 1 5",
        "{}_Log.final.out": "x",
        "{}_Aligned.out.bam": "\0",
    },
    "STAR by sample": {"{}/ReadsPerGene.out.tab": "N_unmapped 9 9 9\ng 6 1 5", "{}/SJ.out.tab": "chr1 1 2"},
    "RSEM": {"{}.genes.results": RSEM, "{}.isoforms.results": RSEM.replace("gene_id", "transcript_id")},
    "htseq-count with attributes": {"{}.txt": "g TP53 protein_coding 6\n__no_feature   3"},
    "htseq-count with an empty attribute": {"{}.txt": "g  protein_coding 6\n__no_feature   3"},
}


@pytest.mark.parametrize("name", EXPRESSION_DIRECTORIES)
def test_expression_directory(store, tmp_path, name):
    for pattern, text in EXPRESSION_DIRECTORIES[name].items():
        for sample in "AB":
            write_table(tmp_path / "run", pattern.format(sample), text)
    store.ingest("expression", tmp_path / "run")
    assert fetch_sorted_rows(store, "FROM expression") == [("g", "A", 6, "counts"), ("g", "B", 6, "counts")]


def test_htseq_counts_header_names_only_the_samples(store, tmp_path):
    (tmp_path / "counts.tsv").write_text("\t\t\tA.bam\tB.bam\ng\tNAME\tlncRNA\t6\t7\n__no_feature\t\t\t1\t1\n")
    store.ingest("expression", tmp_path / "counts.tsv")
    assert fetch_sorted_rows(store, "FROM expression") == [("g", "A", 6, "counts"), ("g", "B", 7, "counts")]


@pytest.mark.parametrize("count", [0, 21, 300])
def test_gct_with_any_number_of_annotation_rows(store, tmp_path, count):
    annotation = "".join(f"a{number} na 1 2\n" for number in range(count))
    store.ingest("expression", write_table(tmp_path, "a.gct", f"#1.3\n1 2 1 {count}\nid sym A B\n{annotation}g x 6 7"))
    assert fetch_sorted_rows(store, "FROM expression") == [("g", "A", 6, "counts"), ("g", "B", 7, "counts")]


def test_canrisk_families_may_differ_in_separator(store, tmp_path):
    header = "##CanRisk~1.0\n##FamID Name Target IndivID FathID MothID Sex MZtwin Dead Age Yob BC1\n"
    row = " n 1 p 0 0 F 0 0 60 1960 52\n"
    store.ingest("pedigree", write_table(tmp_path, "a.txt", f"{header}A{row.replace(' ', '~~')}{header}B{row}"))
    assert fetch_sorted_rows(store, "SELECT family_id, affected, age FROM pedigree") == [
        ("A", True, 52),
        ("B", True, 52),
    ]


@pytest.mark.parametrize(("family", "phenotype"), [("#Kindred_ID", "Affection_Status"), ('"#Clan"', "Disease")])
def test_a_ped_header_may_name_its_family_and_phenotype_freely(store, tmp_path, family, phenotype):
    text = f"{family} Sample_ID Paternal_ID Maternal_ID Sex {phenotype}\nA p 0 0 1 2\nB q 0 0 2 1"
    store.ingest("pedigree", write_table(tmp_path, "a.ped", text))
    assert fetch_sorted_rows(store, "SELECT family_id, affected FROM pedigree") == [("A", True), ("B", False)]


def test_siblings_with_one_known_parent_are_listed_as_an_assumption(store, tmp_path):
    store.ingest("pedigree", write_table(tmp_path, "a.ped", "f m 0 0 2 1\nf a 0 m 2 2\nf b 0 m 1 2"))
    [(*people, problem)] = store.sql("FROM qc_pedigree").fetchall()
    assert people == ["f", "a", "b"] and "half-siblings" in problem


@pytest.mark.parametrize("options", [{}, {"id_column": "Name"}])
def test_minfis_annotation_keeps_all_the_genes_of_a_probe(store, tmp_path, options):
    text = '"" chr pos Name UCSC_RefGene_Name\ncg00000001 chr2 7 cg00000001 A;A;B\ncg00000002 chr2 9 cg00000002 ""'
    store.ingest("probes", write_table(tmp_path, "a.csv", text, ","), **options)
    actual = fetch_sorted_rows(store, "SELECT probe_id, pos, gene, genes FROM probes")
    assert actual == [("cg00000001", 7, "A", "A;B"), ("cg00000002", 9, None, None)]
