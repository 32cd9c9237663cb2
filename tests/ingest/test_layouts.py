"""Layouts as their tools describe them, and the rules of each kind. Every file here is synthetic."""

import hashlib
import shutil
import subprocess
import zipfile

import pandas as pd
import pytest
from support.ingest_files import (
    fetch_sorted_rows,
    write_table,
)

from epiduck.common.messages import EpiduckError
from epiduck.ingest.readers import get_readers
from epiduck.store.format.schemas import KINDS

SELECTED_COLUMNS = {
    "methylation": "probe_id, sample_id, beta, depth",
    "expression": "gene, sample_id, value, scale",
    "segments": "sample_id, chrom, start_pos, end_pos, n_markers, seg_mean",
    "allele_counts": "sample_id, chrom, pos, ref_count, alt_count, sites",
    "log_ratios": "sample_id, chrom, pos, marker, log2_ratio",
    "pedigree": "individual_id, father_id, sex, affected",
}
BED = "chr1 9 10 {} 4 + 9 10 255,0,0 4"
SYNTHETIC_FILES = {
    "phASER": (
        "allele_counts",
        "contig position variantID refAllele altAllele refCount altCount totalCount\n1 5 v A G 3 4 7",
        [("s", "chr1", 5, 3, 4, "heterozygous")],
    ),
    "GDC's sesame betas": ("methylation", "cg00000029 NA\ncg00000108 0.5", [("cg00000108", "s", 0.5, None)]),
    "conumee": (
        "segments",
        "ID chrom loc.start loc.end num.mark bstat pval seg.mean seg.median\na chr1 1e+05 2e+05 7 NA NA 0.1 0.2",
        [("a", "chr1", 100000, 200000, 7, 0.1)],
    ),
    "Firehose's merged RSEM": (
        "expression",
        "Hybridization~REF a a b b\ngene_id raw_count scaled_estimate raw_count scaled_estimate\nESR1|2099 1.5 0 2 0",
        [("ESR1", "a", 1.5, "counts"), ("ESR1", "b", 2, "counts")],
    ),
    "Firehose's normalised RSEM": (
        "expression",
        "Hybridization~REF a\ngene_id normalized_count\n?|1 3",
        [("?|1", "a", 3, "linear")],
    ),
    "GCT 1.3": (
        "expression",
        "#1.3\n1 2 1 1\nid entrez_number a b\ndose na 5 10\ng 77 -1 2",
        [("g", "a", -1, "log"), ("g", "b", 2, "log")],
    ),
    "STAR": ("expression", "N_unmapped 9 9 9\nN_noFeature 1 2 3\ng 5 1 4", [("g", "s", 5, "counts")]),
    "Salmon": ("expression", "Name Length EffectiveLength TPM NumReads\nt 9 8.5 1.2 6.5", [("t", "s", 6.5, "counts")]),
    "featureCounts over STAR's folders": (
        "expression",
        "Geneid Length x/a/Aligned.out.bam x/b/Aligned.out.bam\ng 99 1 2",
        [("g", "a", 1, "counts"), ("g", "b", 2, "counts")],
    ),
    "htseq-count with names": ("expression", "ENSG01 A 5\n__ambiguous  3", [("ENSG01", "s", 5, "counts")]),
    "GenomeStudio with annotation": (
        "methylation",
        "Index TargetID a.AVG_Beta a.Intensity COORDINATE_36 COLOR_CHANNEL\n1 cg1 0.5 900 77 Red",
        [("cg1", "a", 0.5, None)],
    ),
    "a bedGraph of fractions": ("methylation", "chr1 4 5 0.25", [("chr1:5", "s", 0.25, None)]),
    "a .ped with many markers": ("pedigree", "f~1~0~0~2~2" + "~A" * 300_000, [("1", None, "female", True)]),
    "R's single column": ("methylation", "a\ncg1 0.5", [("cg1", "a", 0.5, None)]),
    "M beside an empty β": ("methylation", "probe_id beta m_value\ncg1 NA 0", [("cg1", "s", 0.5, None)]),
    "a total": ("expression", "a gene\n7 g\n7 Total", [("g", "a", 7, "counts")]),
    "long TPM": ("expression", "sample_id gene_id TPM\na g 7", [("g", "a", 7, "linear")]),
    "parents as floats": ("pedigree", "id father mother\n2 1.0 0.0", [("2", "1", None, None)]),
    "numbered samples": ("expression", "gene 1 2\ng 7 8", [("g", "1", 7, "counts"), ("g", "2", 8, "counts")]),
    "Bismark's cytosine report": ("methylation", "1 5 + 1 3 CG CGA\n1 6 - 0 0 CG CGT", [("chr1:5", "s", 0.25, 4)]),
    "MethylDackel": ("methylation", 'track~type="bedGraph"\nchr1 4 5 25 1 3', [("chr1:5", "s", 0.25, 4)]),
    "ENCODE's bedMethyl": ("methylation", BED.format("name") + " 75", [("chr1:10", "s", 0.75, 4)]),
    "early modkit": (
        "methylation",
        "\n".join(BED.format(code) + "~25.00~1~3~0~0~0~0~0" for code in ("h", "m")),
        [("chr1:10", "s", 0.25, 4)],
    ),
    "DSS": ("methylation", "chr pos N X\nchrMT 5 8 2", [("chrM:5", "s", 0.25, 8)]),
    "methylKit": (
        "methylation",
        "chrBase chr base strand coverage freqC freqT\nchr2.7 chr2 7 F 10 20.00 80.00",
        [("chr2:7", "s", 0.2, 10)],
    ),
    "p-values that name no sample": (
        "methylation",
        "ID_REF a Detection~Pval b Detection~Pval\ncg1 0.5 0.01 0.25 0",
        [("cg1", "a", 0.5, None), ("cg1", "b", 0.25, None)],
    ),
    "samples named like columns": (
        "methylation",
        "probe_id islet islet2_beta fully_methylated\ncg1 0 0.5 1",
        [("cg1", "fully_methylated", 1, None), ("cg1", "islet", 0, None), ("cg1", "islet2_beta", 0.5, None)],
    ),
    "markers at one position": (
        "log_ratios",
        "sample_id chrom pos log2_ratio\na 1 0 0.5\nb 1 0 0.1\na chr1 0 NA\na 1 0 0.2",
        [("a", "chr1", 0, 1, 0.5), ("a", "chr1", 0, 3, 0.2), ("b", "chr1", 0, 1, 0.1)],
    ),
    "a matrix of log ratios": (
        "log_ratios",
        "Clone Chromosome Position a\nx 23 5 0.5\ny 23 5 0.1",
        [("a", "chrX", 5, 1, 0.5), ("a", "chrX", 5, 2, 0.1)],
    ),
    "0/1 pedigree": (
        "pedigree",
        "family id father mother sex affected\nf 1 0 0 M 0\nf 2 1 NA F 1",
        [("1", None, "male", False), ("2", "1", "female", True)],
    ),
    "1/2 pedigree": (
        "pedigree",
        "f~1 0~0 1 1\nf~2 1~0 0 2\nf~3 1~0 2 0",
        [("1", None, "male", False), ("2", "1", None, True), ("3", "1", "female", None)],
    ),
}
COUNTS = "sample_id chrom pos ref alt ref_count alt_count\n"
INVALID_FILES = {
    "β above 1": ("methylation", "probe_id a b\ncg1 0.1 0.2\n\ncg2 0.3 1.2", r"s.tsv, line 4: beta of b is 1.2"),
    "β below 0": ("methylation", "probe_id sample_id beta\ncg1 a -0.1", r"line 2: beta is -0.1.*between 0 and 1"),
    "percentages": ("methylation", "probe_id a\ncg1 55\ncg2 12", "--scale percent"),
    "a word": ("methylation", "probe_id a\ncg1 0.5\ncg2 high", r"line 3, column a: 'high' is not a number"),
    "a repeated probe": ("methylation", "probe_id a b\ncg1 0 0\ncg1 1 1", "line 3: cg1 is also in line 2"),
    "a repeated sample": ("methylation", "probe_id a a\ncg1 0 0", "more than one column for sample a"),
    "no header": ("methylation", "cg00000029 0.1 0.2\ncg00000108 0.1 0.2", "has no header"),
    "transposed": ("methylation", "id cg00000029 cg00000108\na 0.1 0.2", "Transpose"),
    "a row cut short": ("methylation", "probe_id a b\ncg1 0 0\ncg2 0", "line 3 has 2 cells where 3"),
    "only a header": ("methylation", "probe_id a b", "no rows"),
    "a negative count": ("allele_counts", COUNTS + "a 1 5 A G -1 2", "line 2: ref_count is -1, which is negative"),
    "half a read": ("allele_counts", COUNTS + "a 1 5 A G 1.5 2", "line 2, column ref_count: '1.5' is not an integer"),
    "half a pair of counts": ("allele_counts", COUNTS + "a 1 5 A G 1 NA", "line 2: alt_count is missing"),
    "no position": ("allele_counts", COUNTS + "a 1 NA A G 1 2", "line 2: pos is missing"),
    "a repeated site": ("allele_counts", COUNTS + "a 1 5 A G 1 2\na chr1 5 a g 1 3", "line 3: duplicate of.*line 2"),
    "another kind": ("allele_counts", "gene a\ng 1", "no column chrom"),
    "a backward segment": ("segments", "ID chrom start end seg.mean\na 1 9 5 0", "line 2: the end is before"),
    "a rounded chip": (
        "samples",
        "Sample_Name Sentrix_ID Sentrix_Position\na 2.00144E+11 R01C01",
        "line 2.*spreadsheet",
    ),
    "a rounded id": ("samples", "sample_id\n2.00144E+11_R01C01", "line 2.*spreadsheet"),
    "a total": ("samples", "sample_id n\na 1\nTotal 1", "line 3.*summary"),
    "no features": ("methylation", "a b\n0.1 0.2", "first column contains values"),
    "points in counts": ("expression", "g 1.456\nh 419\ni 18", "--decimal ,"),
    "a total of segments": ("segments", "ID chrom start end seg.mean\na 1.0 1 5 0\na Total 1 5 0", "line 3.*summary"),
    "no ids": ("samples", "tube arm\na 1", "--id-column"),
    "their own parent": ("pedigree", "f 1 1 0 1 1", "1 would be their own ancestor"),
    "0 and 1 in PLINK": ("pedigree", "f 1 0 0 1 0\nf 2 0 0 1 1", "--affected 0/1"),
    "a doubtful comma": ("expression", "gene a\ng 1,234\nh 12", r"line 2, column a: '1,234'.*--decimal"),
}


@pytest.mark.parametrize("name", SYNTHETIC_FILES)
def test_synthetic_layout(store, tmp_path, name):
    kind, text, expected = SYNTHETIC_FILES[name]
    store.ingest(kind, write_table(tmp_path, "s.tsv", text))
    assert fetch_sorted_rows(store, f"SELECT {SELECTED_COLUMNS[kind]} FROM {kind}") == expected


@pytest.mark.parametrize("name", INVALID_FILES)
def test_an_invalid_file_is_reported_and_nothing_is_stored(store, tmp_path, name):
    kind, text, message = INVALID_FILES[name]
    with pytest.raises(EpiduckError, match=message):
        store.ingest(kind, write_table(tmp_path, "s.tsv", text))
    assert not store.refresh()


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "study"])
def test_every_kind_has_readers_and_only_the_last_accepts_any_input(kind):
    *specific, last = get_readers(kind.replace("-", "_"))
    assert callable(last.read) and all(reader.accepts for reader in specific)


def test_collected_counts_keep_homozygotes_and_heterozygotes_at_one_site(store, tmp_path):
    header = "@RG ID:x SM:{}\nCONTIG POSITION REF_COUNT ALT_COUNT REF_NUCLEOTIDE ALT_NUCLEOTIDE\n"
    counts = {"a": "1 5 30 0 A N", "b": "1 5 14 16 A G", "c": "1 5 29 1 A T", "later": "1 5 9 0 A N"}
    *first, later = (write_table(tmp_path, f"{name}1.tsv", header.format(name) + row) for name, row in counts.items())
    store.ingest("allele-counts", first)
    store.ingest("allele-counts", later)
    actual = fetch_sorted_rows(store, "SELECT sample_id, alt, alt_count, t_count, sites FROM allele_counts")
    assert actual == [(s, "G", g, t, "all") for s, g, t in (("a", 0, 0), ("b", 16, 0), ("c", 0, 1), ("later", 0, 0))]


def test_a_site_whose_alt_arrives_later_is_reported_and_fixed_by_replace(store, tmp_path, caplog):
    header = "CONTIG POSITION REF_COUNT ALT_COUNT REF_NUCLEOTIDE ALT_NUCLEOTIDE\n"
    files = (
        write_table(tmp_path, "a.tsv", header + "1 5 30 0 A N"),
        write_table(tmp_path, "b.tsv", header + "1 5 9 9 A G"),
    )
    for path in files:
        store.ingest("allele-counts", path)
    assert "1 sites were stored with alt = 'N'" in caplog.text
    store.ingest("allele-counts", files, replace=True)
    assert fetch_sorted_rows(store, "SELECT sample_id, alt FROM allele_counts") == [("a", "G"), ("b", "G")]


def test_seg_columns_are_identified_by_position(store, tmp_path):
    store.ingest("segments", write_table(tmp_path, "a.seg", "#type=COPY_NUMBER\ntrack c from to lrr\na 1 1 9 0.5"))
    store.ingest("segments", write_table(tmp_path, "b.seg", "b 1 1 9 4 0.25"))
    assert fetch_sorted_rows(store, "SELECT sample_id, n_markers, seg_mean FROM segments") == [
        ("a", None, 0.5),
        ("b", 4, 0.25),
    ]
    with pytest.raises(EpiduckError, match="no column seg_mean"):
        store.ingest("segments", write_table(tmp_path, "c.seg", "ID chrom start end nMinor\nc 1 1 9 2"))


def test_an_ancestry_cycle_across_two_ingests_is_rejected(store):
    store.ingest("pedigree", {"individual_id": ["a"], "father_id": ["b"], "mother_id": ["0"]})
    with pytest.raises(EpiduckError, match="own ancestor"):
        store.ingest("pedigree", {"individual_id": ["b"], "father_id": ["a"], "mother_id": ["0"]})
    assert fetch_sorted_rows(store, "SELECT individual_id FROM pedigree") == [("a",)]


def test_m_values_are_recognised_and_bounded(store, tmp_path):
    store.ingest("methylation", write_table(tmp_path, "m.tsv", "probe_id a b\ncg1 -3 2\ncg2 0.5 Inf"))
    assert fetch_sorted_rows(store, "SELECT round(m_value::DOUBLE, 2) FROM methylation") == [
        (-3,),
        (0.5,),
        (19.93,),
        (2,),
    ]


def test_beta_among_m_values_is_rejected(store):
    mixed = {"probe_id": [f"cg{i}" for i in range(80)], "m": [-3.0, 2.0] * 40, "b": [0.2, 0.9] * 40}
    with pytest.raises(EpiduckError, match="those of b all lie between 0 and 1"):
        store.ingest("methylation", mixed)


def test_builds_have_one_spelling_and_must_agree(store, tmp_path):
    path = write_table(tmp_path, "a.tsv", "sample_id chrom start end seg_mean build\na 1 1 9 0 hg19")
    with pytest.raises(EpiduckError, match="is on GRCh37, but --build is GRCh38"):
        store.ingest("segments", path, build="hg38")
    store.ingest("segments", path, build="b37")
    assert fetch_sorted_rows(store, "SELECT build FROM segments") == [("GRCh37",)]


def test_identically_named_files_use_directory_names_and_record_provenance(store, tmp_path):
    files = [write_table(tmp_path, f"run/{sample}/counts.txt", f"g {count}") for count, sample in enumerate("ab")]
    write_table(tmp_path, "run/.hidden", "not data")
    store.ingest("expression", tmp_path / "run", scale="counts")
    traced = fetch_sorted_rows(store, "SELECT sample_id, input, sha256, options.scale::VARCHAR FROM provenance")
    digests = [hashlib.sha256(path.read_bytes()).hexdigest() for path in files]
    assert traced == [(s, str(path), digest, '"counts"') for s, path, digest in zip("ab", files, digests, strict=True)]
    assert store.ingest("expression", tmp_path / "run/*/counts.txt")[0].unchanged == ["a", "b"]


def test_a_data_frames_index_names_its_features(store, tmp_path):
    frame = pd.DataFrame({200144450018: [0.5, None]}, index=["cg1", "cg2"])
    store.ingest("methylation", frame)
    frame.set_axis(["b"], axis=1).to_parquet(tmp_path / "b.parquet")
    store.ingest("methylation", tmp_path / "b.parquet")
    assert fetch_sorted_rows(store, "SELECT probe_id, sample_id FROM methylation") == [
        ("cg1", "200144450018"),
        ("cg1", "b"),
    ]


def test_an_in_memory_table_is_stored_verbatim(store):
    store.ingest("table", pd.DataFrame({"_row": [1, None], "code": ["NA", None], "mixed": [1, "x"]}), table="t")
    store.ingest("table", {"x": [1, None]}, table="u")
    assert fetch_sorted_rows(store, "FROM t") == [(1, "NA", "1"), (None, None, "x")]
    assert fetch_sorted_rows(store, "FROM u") == [(1,), (None,)]


def test_a_workbook_is_read_as_its_export_would_be(store, tmp_path):
    cells = [
        ["Our samples"],
        [],
        ["Sample ID", "Sentrix_ID", "Sentrix_Position", "age"],
        ["007", 200144450018, "R01C01", 5.5],
    ]
    text, number = '<c t="inlineStr"><is><t>{}</t></is></c>', "<c><v>{}</v></c>"
    body = "".join(
        f"<row>{''.join((text if isinstance(c, str) else number).format(c) for c in row)}</row>" for row in cells
    )
    office = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"
    link = '<Relationships><Relationship Id="r" Type="' + office + '/{}" Target="{}"/></Relationships>'
    with zipfile.ZipFile(tmp_path / "sheet.xlsx", "w") as book:
        book.writestr("_rels/.rels", link.format("officeDocument", "xl/workbook.xml"))
        book.writestr("xl/_rels/workbook.xml.rels", link.format("worksheet", "worksheets/s.xml"))
        book.writestr(
            "xl/workbook.xml", f'<workbook xmlns:r="{office}"><sheets><sheet name="s" r:id="r"/></sheets></workbook>'
        )
        book.writestr("xl/worksheets/s.xml", f"<worksheet><sheetData>{body}</sheetData></worksheet>")
    store.ingest("samples", tmp_path / "sheet.xlsx")
    assert fetch_sorted_rows(store, "SELECT sample_id, chip_position, age FROM samples") == [
        ("007", "200144450018_R01C01", 5.5)
    ]


@pytest.mark.skipif(not shutil.which("Rscript"), reason="needs R to write its own files")
def test_rs_matrices_and_data_frames(store, tmp_path):
    script = """beta <- matrix(c(.25, NA, .5, 1), 2, dimnames = list(c('cg1', 'cg2'), c('a', 'b')))
        counts <- matrix(c(1L, NA), 1, dimnames = list('g', c('a', 'b')))
        sheet <- data.frame(arm = factor(c('x', NA)), n = c(NA, 2L), row.names = c('a', 'b'))
        saveRDS(beta, 'beta.rds'); save(counts, sheet, file = 'both.rda', compress = 'xz'); saveRDS(sum, 'f.rds')"""
    subprocess.run(["Rscript", "-e", script], cwd=tmp_path, check=True)
    store.ingest("methylation", tmp_path / "beta.rds")
    with pytest.raises(EpiduckError, match=r"counts, sheet.*--member"):
        store.ingest("samples", tmp_path / "both.rda")
    with pytest.raises(EpiduckError, match="no matrix"):
        store.ingest("methylation", tmp_path / "f.rds")
    store.ingest("samples", tmp_path / "both.rda", member="sheet")
    store.ingest("expression", tmp_path / "both.rda", member="counts")
    actual = fetch_sorted_rows(store, "SELECT probe_id, beta, arm, n FROM methylation JOIN samples USING (sample_id)")
    assert actual == [("cg1", 0.25, "x", None), ("cg1", 0.5, None, 2), ("cg2", 1, None, 2)]
    assert fetch_sorted_rows(store, "FROM expression") == [("g", "a", 1, "counts")]


def test_a_row_with_no_symbol_and_no_value_shifts_no_other_gene(store, tmp_path):
    text = "Hugo_Symbol Entrez_Gene_Id a b\nESR1 2099 1 2\nNA 100134869 NA NA\nTP53 7157 3 4\nNA 10357 5 6"
    store.ingest("expression", write_table(tmp_path, "data_mrna.txt", text))
    actual = fetch_sorted_rows(store, "SELECT gene, value FROM expression WHERE sample_id = 'a'")
    assert actual == [("?|10357", 5), ("ESR1", 1), ("TP53", 3)]


def test_a_first_count_that_is_missing_names_no_sample(store, tmp_path):
    store.ingest("expression", write_table(tmp_path, "a.txt", "ENSG00000000003 NA\nENSG00000000005 7"))
    assert fetch_sorted_rows(store, "SELECT gene, sample_id, value FROM expression") == [("ENSG00000000005", "a", 7)]


def test_star_counts_must_be_integers(store, tmp_path):
    with pytest.raises(EpiduckError, match=r"line 2, column unstranded: '3.025' is not an integer"):
        store.ingest("expression", write_table(tmp_path, "a.tsv", "gene_id unstranded\ng 3.025\nh 7"))


def test_positions_as_a_spreadsheet_writes_them(store, tmp_path):
    store.ingest("methylation", write_table(tmp_path, "a.cov", "chr1 9.10856E+05 910856 75 3 1"))
    assert fetch_sorted_rows(store, "SELECT probe_id, beta FROM methylation") == [("chr1:910856", 0.75)]
