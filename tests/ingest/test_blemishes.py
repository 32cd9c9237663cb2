"""Flaws that follow a stated rule, values that are refused, and --column. Every file here is synthetic."""

import gzip
import shutil
import subprocess

import pytest
from support.ingest_files import fetch_sorted_rows, write_table

from epiduck.common.messages import EpiduckError
from epiduck.ingest.tabular import r_objects
from epiduck.jobs.job_file import read_job

COUNTS = "sample_id chrom pos ref alt ref_count alt_count\n"
REFUSED_FILES = {
    "T read as logical": ("allele-counts", COUNTS + "a 1 4 A G 1 2\na 1 5 C TRUE 1 2", "line 3: alt is TRUE"),
    "equal alleles": ("variants", COUNTS + "a 1 4 A G 1 2\na 1 5 C c 1 2", "line 3: alt equals ref"),
    "a position from Excel": ("variants", COUNTS + "a 1 1.23E+08 A G 1 2", "line 2, column pos.*rounded"),
    "a position from awk": ("methylation", "chr1 1.23457e+08 1.23457e+08 75 3 1", "line 1.*rounded"),
    "β beyond the tolerance": ("methylation", "probe_id a b\ncg1 1.002 1.02", "beta of b is 1.02"),
    "conflicting rows": ("variants", COUNTS + "a 1 4 A G 1 2\na 1 4 A G 1 2\na 1 4 A G 1 3", "line 4.*line 2"),
    "an unknown header": ("intensities", "cpg green red\ncg1 1 2", "cpg, green, red.*--column methylated=HEADER"),
    "an unknown format": ("methylation", "chr1 4 5 0.5 9\nchr1 8 9 0.5 9", "no header.*no known format"),
    "discrete calls": ("expression", "gene a b\ng -2 0\nh 1 2", "gene-copy-number"),
    "unnamed samples": ("expression", "gene patient TPM\ng a 1\nh a 2\ng b 3\nh b 4", "--column sample_id=HEADER"),
    "a total of cytosines": (
        "methylation",
        "1 5 5 75 3 1\n1 6 6 75 3 1\nTotal 11 11 150 6 2",
        "line 3: Total is a summ",
    ),
    "unknown counts": ("methylation", "chr start end percentage reads\n1 5 5 1 1", "not recognised: chr, start"),
    "an unknown long table": ("methylation", "Name Sample Score\ncg1 a 0.5", "Name, Sample, Score.*--column"),
    "a clash of repeated genes": ("expression", "gene a b\ng 1 2\ng 3 4\ng#2 5 6", "also has a gene g#2"),
    "tiles": ("methylation", "chr start end numCs numTs\nchr1 1 1000 3 1", "regions, such as 1-1000"),
    "only another context": ("methylation", "1 5 + 1 3 CHH CAA", "not in CG context"),
    "ditto marks": ("samples", 'sample_id arm n\na " 1\nb " 2\nc x 3', "line 2: a quote would merge 2"),
    "two stray quotes": ("samples", 'sample_id note\na "left\nb x\nc "right', "line 2: a quote is never closed"),
    "a shifted row": ("samples", "sample_id age note\na 5 x\nb y 6 z", "line 3 has 4 cells"),
    "an extra number": ("samples", "sample_id age\na 5\nb 6 7", "line 3 has 3 cells"),
}


@pytest.mark.parametrize("name", REFUSED_FILES)
def test_a_refusal_names_its_cause(store, tmp_path, name):
    kind, text, message = REFUSED_FILES[name]
    with pytest.raises(EpiduckError, match=message):
        store.ingest(kind, write_table(tmp_path, "s.tsv", text))


@pytest.mark.parametrize(
    "text", ["probe_id a b\ncg1 -0.002 1.002", "probe_id sample_id beta\ncg1 a -0.002\ncg1 b 1.002"]
)
def test_beta_just_out_of_range_is_clipped_and_counted(store, tmp_path, text):
    [summary] = store.ingest("methylation", write_table(tmp_path, "m.tsv", text))
    assert fetch_sorted_rows(store, "SELECT sample_id, beta FROM methylation") == [("a", 0), ("b", 1)]
    assert "2 β values just outside 0 to 1 were clipped" in str(summary)


@pytest.mark.parametrize("separator", ["\t", ","])
@pytest.mark.parametrize("note", ["one\ntwo", "\n\n# x\nsample_id\n", 'say ""a""\r\nb, c', "\n".join("abcdef" * 9)])
def test_quoted_line_breaks_lose_nothing(store, tmp_path, separator, note):
    rows = [["sample_id", '"age\n(years)"', "note"], ["a", "1", f'"{note}"'], ["b", "2", f'"{note}"'], ["c", "3", "x"]]
    (tmp_path / "s.txt").write_text("\n".join(map(separator.join, rows)), newline="")
    store.ingest("table", tmp_path / "s.txt", table="t")
    expected = note.replace('""', '"').strip()
    actual = fetch_sorted_rows(store, 'SELECT sample_id, "age (years)", note FROM t')
    assert actual == [("a", 1, expected), ("b", 2, expected), ("c", 3, "x")]


def test_a_ragged_last_column_is_padded_or_joined(store, tmp_path):
    store.ingest("samples", write_table(tmp_path, "s.tsv", "sample_id age note\na 5 x\nb 6\nc 7 y z"))
    assert fetch_sorted_rows(store, "SELECT age, note FROM samples") == [(5, "x"), (6, None), (7, "y z")]
    with pytest.raises(EpiduckError, match="line 3 has 4 cells"):
        store.ingest("samples", write_table(tmp_path, "s.csv", "sample_id site arm\na x y\nb left upper y", ","))


def test_repeated_genes_get_names_that_align_across_files(store, tmp_path):
    values = {"a": (0, 0, 7, 7), "b": (1, 2, 3, 4)}
    paths = [write_table(tmp_path, f"{name}.txt", "Y {}\nY {}\nZ {}\nZ {}".format(*values[name])) for name in values]
    assert store.ingest("expression", paths)[0].rows_skipped["duplicate"] == 1
    actual = fetch_sorted_rows(store, "SELECT gene, list(value ORDER BY sample_id) FROM expression GROUP BY gene")
    assert dict(actual) == {"Y": [0, 1], "Y#2": [0, 2], "Z": [7, 3], "Z#2": [4]}


def test_a_variant_under_two_genes_loads_once_with_the_more_severe_class(store, tmp_path):
    header = "Hugo_Symbol Variant_Classification Chromosome Start_Position Reference_Allele Tumor_Seq_Allele2"
    text = f"{header}\nA Intron 1 5 C T\nB Frame_Shift_Del 1 5 C T\nC Other 1 5 C T\nD Silent 1 4 C T"
    store.ingest("variants", write_table(tmp_path, "a.maf", text))
    assert store.sql("SELECT Hugo_Symbol FROM variants").fetchall() == [("B",), ("D",)]


def test_one_scale_applies_to_all_files(store, tmp_path):
    low, high = (
        write_table(tmp_path, "low.bedGraph", "chr1 4 5 0.8"),
        write_table(tmp_path, "high.bedGraph", "chr1 4 5 80"),
    )
    store.ingest("methylation", [low, high])
    assert fetch_sorted_rows(store, "SELECT sample_id, beta FROM methylation") == [("high", 0.8), ("low", 0.008)]
    paths = [write_table(tmp_path, f"{name}.tsv", f"probe_id {name}\ncg1 {x}") for name, x in (("a", 0.5), ("b", -3))]
    with pytest.raises(EpiduckError, match=r"b.tsv contains M-values, but .*a.tsv looks like β"):
        store.ingest("methylation", paths)


def test_column_maps_a_header_to_a_standard_name(store, tmp_path):
    path = write_table(tmp_path, "a.tsv", "A~title\nassay who beta adjusted\ncg1 a 0.5 0.25")
    store.ingest("methylation", path, column={"probe_id": "assay", "sample_id": "who", "beta": "adjusted"})
    store.ingest("expression", write_table(tmp_path, "e.tsv", "gene_id label a\nE1 g 5"), column="gene=label")
    store.ingest("pedigree", {"kid": ["k"], "father": ["0"], "mother": ["m"]}, column=["individual_id=kid"])
    assert fetch_sorted_rows(store, "SELECT probe_id, sample_id, beta FROM methylation") == [("cg1", "a", 0.25)]
    assert fetch_sorted_rows(store, "SELECT gene, sample_id, value FROM expression") == [("g", "a", 5)]
    assert fetch_sorted_rows(store, "SELECT individual_id, mother_id FROM pedigree") == [("k", "m")]
    for column, message in (
        ("beta=absent", "no column absent. Its columns are: assay, who"),
        ("beta", "must be NAME=HEADER"),
        (["probe_id=assay", "bta=adjusted"], "--column names bta"),
    ):
        with pytest.raises(EpiduckError, match=message):
            store.ingest("methylation", path, column=column)


def test_column_is_an_option_of_the_command_and_of_jobs(command, tmp_path):
    path = write_table(tmp_path, "in/a.tsv", "assay who x\ncg1 a 0.5")
    pairs = ("--column", "probe_id=assay", "--column", "sample_id=who", "--column", "beta=x")
    assert "1 stored" in command("ingest", tmp_path / "store", "methylation", path, *pairs).stderr
    (tmp_path / "job.toml").write_text(
        'store = "store"\nsettle_seconds = 0\n[[ingest]]\nkind = "methylation"\nfolder = "in"\ntable = "t"\n'
        'column = {probe_id = "assay", sample_id = "who", beta = "x"}'
    )
    assert read_job(tmp_path / "job.toml").watches[0].options["column"]["beta"] == "x"
    assert "t: 1 rows read, 1 stored" in command("run", tmp_path / "job.toml").stderr


@pytest.mark.skipif(not shutil.which("Rscript"), reason="needs R to write its own files")
def test_an_s4_object_is_refused_without_being_parsed(store, tmp_path, monkeypatch):
    script = """x <- setClass('Arrays', representation(beta = 'matrix'))(beta = matrix(0.5))
        saveRDS(x, 'a.rds'); saveRDS(x, 'b.rds', version = 2, compress = 'bzip2')
        save(x, file = 'c.rda', compress = 'xz')"""
    subprocess.run(["Rscript", "-e", script], cwd=tmp_path, check=True)
    monkeypatch.setattr(r_objects, "rdata", None)
    for name in ("a.rds", "b.rds", "c.rda"):
        with pytest.raises(EpiduckError, match=r"holds an S4 object.*getBeta"):
            store.ingest("methylation", tmp_path / name)


def test_a_compressed_file_of_distinct_rows_is_not_taken_for_repeats(store, tmp_path):
    rows = b"".join(b"%d,%s\n" % (number, b"x" * 4000) for number in range(3000))
    (tmp_path / "t.gz").write_bytes(gzip.compress(b"n,text\n" + rows))
    assert store.ingest("table", tmp_path / "t.gz", table="t")[0].rows_stored == 3000
