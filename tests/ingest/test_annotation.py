"""Genes and regions. Files written here are synthetic."""

import pytest
from support.bigwig_files import write_bigbed, write_bigwig
from support.ingest_files import fetch_rows

from epiduck.common.messages import EpiduckError

GENE = "gene, gene_id, feature, start_pos, end_pos, strand, biotype, transcript_id"


def write_lines(directory, name, *lines):
    """Bars become tabs."""
    path = directory / name
    path.write_text("".join(line.replace("|", "\t") + "\n" for line in lines))
    return path


def test_gencode_gtf(store, shared):
    store.ingest("genes", shared / "formats/annotation/gencode.v19.PIK3CA.gtf")
    assert fetch_rows(store, "SELECT count(*), count_if(feature = 'exon'), min(build) FROM genes") == [
        (48, 21, "GRCh37")
    ]
    assert fetch_rows(store, f"SELECT chrom, {GENE} FROM genes WHERE feature = 'gene'") == [
        ("chr3", "PIK3CA", "ENSG00000121879.3", "gene", 178865902, 178957881, "+", "protein_coding", None)
    ]


@pytest.mark.parametrize(("kind", "name"), [("regions", "name"), ("genes", "gene")])
def test_conumee_bed(store, shared, kind, name):
    store.ingest(kind, shared / "formats/annotation/conumee_detail_regions.bed")
    assert fetch_rows(store, f"SELECT count(*), count(build), count_if({name} = 'CDKN2A/B') FROM {kind}") == [
        (20, 0, 1)
    ]
    query = f"SELECT chrom, start_pos, end_pos, strand FROM {kind} WHERE {name} = 'ERBB2'"
    assert fetch_rows(store, query) == [("chr17", 37856255, 37884915, "+")]


def test_baits_that_overlap_and_baits_that_only_touch(store, shared):
    store.ingest("regions", shared / "formats/annotation/cnvkit_baits.bed")
    assert fetch_rows(
        store,
        """
        SELECT count(*), count_if(start_pos <= before), count_if(start_pos = before + 1), count_if(name LIKE '%,%')
        FROM (SELECT *, lag(end_pos) OVER (PARTITION BY chrom ORDER BY start_pos, end_pos) AS before FROM regions)
    """,
    ) == [(63, 9, 4, 6)]


def test_gtf_with_only_exons_gets_gene_rows(store, tmp_path):
    facts = 'havana_gene_id "no"; gene_id G1; transcript_id "T1"; gene_name "A; B"; note "gene_type x";'
    store.ingest(
        "genes",
        write_lines(tmp_path, "a.gtf", f"1|x|exon|10|20|.|-|.|{facts}", f"1|x|exon|40|50|.|-|.|{facts}"),
        biotype="lincRNA",
    )
    assert fetch_rows(store, f"SELECT {GENE} FROM genes") == [
        ("A; B", "G1", "gene", 10, 50, "-", "lincRNA", None),
        ("A; B", "G1", "exon", 10, 20, "-", "lincRNA", "T1"),
        ("A; B", "G1", "exon", 40, 50, "-", "lincRNA", "T1"),
    ]


def test_gff3_features_inherit_gene_and_transcript(store, tmp_path, caplog):
    path = write_lines(
        tmp_path,
        "a.gff3",
        *("##gff-version 3", "#!genome-build GRCh38.p14", "1|x|chromosome|1|999|.|.|.|ID=chromosome:1"),
        "1|x|exon|10|20|.|+|.|Parent=transcript:T1,transcript:T2;Name=E1",
        "1|x|ncRNA_gene|10|90|.|+|.|ID=gene:G1;Name=A%3BB;biotype=lncRNA",
        "1|x|lnc_RNA|10|90|.|+|.|ID=transcript:T1;Parent=gene:G1;Name=A-201;biotype=retained_intron",
        "1|x|lnc_RNA|10|20|.|+|.|ID=transcript:T2;Parent=gene:G1",
        *("###", "##FASTA", ">1 first", "ACGTACGT"),
    )
    store.ingest("genes", path)
    assert fetch_rows(store, "SELECT DISTINCT gene, gene_id, biotype, build FROM genes") == [
        ("A;B", "G1", "lncRNA", "GRCh38")
    ]
    assert fetch_rows(store, "SELECT feature, transcript_id, end_pos FROM genes ORDER BY ALL") == [
        *[("exon", "T1", 20), ("exon", "T2", 20), ("gene", None, 90)],
        *[("transcript", "T1", 90), ("transcript", "T2", 20)],
    ]
    assert "1 chromosome" in caplog.text


def test_bed12_blocks_are_exons(store, tmp_path):
    store.ingest("genes", write_lines(tmp_path, "a.bed", "chr1|100|400|lnc-A-1:2|0|-|100|100|0|2|20,50,|0,250,"))
    assert fetch_rows(store, "SELECT gene, feature, start_pos, end_pos FROM genes") == [
        ("lnc-A-1", feature, *span)
        for feature, span in (
            ("gene", (101, 400)),
            ("transcript", (101, 400)),
            ("exon", (101, 120)),
            ("exon", (351, 400)),
        )
    ]


@pytest.mark.parametrize(
    ("name", "lines", "expected"),
    [
        ("t.bed", ["browser position chr1", 'track name=x description="a b c"', "1|9|20"], (None, None, None)),
        ("t.bed", ["track name=x", "1 9 20 007 5 -"], ("007", 5, "-")),
        ("t.bed", ["#chrom|start|end|name", "1|9|20|a"], ("a", None, None)),
        ("t.bed", ["chrom|start|end", "1|9|20"], (None, None, None)),
        ("t.txt", ["#bin|chrom|chromStart|chromEnd", "585|1|9|20"], (None, None, None)),
        ("t.txt", ["track type=bedGraph", "1|9|20|-1.5"], (None, -1.5, None)),
        ("t.bedGraph", ["1|9|20|2"], (None, 2, None)),
        ("t.narrowPeak", ["1|9|20|p|1000|.|7.5|3|2|4"], ("p", 7.5, None)),
        ("t.tsv", ["chrom|start|end|score", "1|10|20|3"], (None, 3, None)),
        (
            "t.vcf",
            ["##fileformat=VCFv4.3", "#CHROM|POS|ID|REF|ALT|QUAL|FILTER|INFO", "1|10|v|A|<DEL>|.|.|CIEND=1;END=20"],
            ("v", None, None),
        ),
    ],
)
def test_each_form_of_one_region(module_store, tmp_path, name, lines, expected):
    module_store.ingest("regions", write_lines(tmp_path, name, *lines), replace=True)
    query = "SELECT track, chrom, start_pos, end_pos, name, score, strand FROM regions"
    assert fetch_rows(module_store, query) == [("t", "chr1", 10, 20, *expected)]


def test_dbsnp_is_detected_from_the_header(store, tmp_path):
    header = [
        "##fileformat=VCFv4.0",
        "##dbSNP_BUILD_ID=156",
        "##reference=GRCh38.p14",
        "#CHROM|POS|ID|REF|ALT|QUAL|FILTER|INFO",
    ]
    store.ingest("regions", write_lines(tmp_path, "00-All.vcf", *header, "NC_000001.11|5|rs1|A|G,T|.|.|RS=1"))
    store.ingest(
        "variants", {"sample_id": ["a", "a"], "chrom": ["1", "1"], "pos": [5, 6], "ref": ["A", "A"], "alt": ["G", "G"]}
    )
    assert fetch_rows(store, "SELECT track, build FROM regions") == [("dbsnp", "GRCh38")]
    assert fetch_rows(store, "SELECT dbsnp FROM somatic_features() ORDER BY pos") == [(True,), (False,)]


def test_an_empty_interval_is_kept_and_overlaps_nothing(store, tmp_path):
    store.ingest("regions", write_lines(tmp_path, "t.bed", "1|5|5", "1|0|9"))
    assert fetch_rows(store, "SELECT start_pos, start_pos_1 FROM interval_overlaps('regions', 'regions')") == [(1, 1)]


def test_bigwig_whole_and_within_regions(store, tmp_path):
    path = tmp_path / "phyloP.bw"
    write_bigwig(path, {"1": 249250621, "2": 500}, [("1", 0, 10, 0.1), ("1", 50, 51, -2.5), ("2", 5, 9, 1.0)])
    store.ingest("regions", path)
    query = "SELECT track, chrom, start_pos, end_pos, score, build FROM {} ORDER BY ALL"
    assert [row[1:5] for row in fetch_rows(store, query.format("regions"))] == [
        ("chr1", 1, 10, 0.1),
        ("chr1", 51, 51, -2.5),
        ("chr2", 6, 9, 1),
    ]
    store.ingest(
        "regions",
        path,
        table="part",
        within=write_lines(tmp_path, "wanted.bed", "chr1|2|4", "chr1|3|6", "chr2|900|990"),
    )
    assert fetch_rows(store, query.format("part")) == [("phyloP", "chr1", 3, 6, 0.1, "GRCh37")]
    path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(EpiduckError, match=r"phyloP\.bw is truncated"):
        store.ingest("regions", path, table="damaged")


def test_bigbed(store, tmp_path):
    write_bigbed(tmp_path / "t.bb", {"chr1": 500}, [("chr1", 9, 20, "a\t7\t+")])
    store.ingest("regions", tmp_path / "t.bb")
    assert fetch_rows(store, "SELECT track, start_pos, end_pos, name, score, strand FROM regions") == [
        ("t", 10, 20, "a", 7, "+")
    ]


@pytest.mark.parametrize(
    ("rest", "expected"),
    [("", (None, None, None)), ("a b", ("a b", None, None)), (".\t1.5\t.\t9\t20", (None, 1.5, None))],
)
def test_bigbed_with_other_field_counts(store, tmp_path, rest, expected):
    store.ingest("regions", write_bigbed(tmp_path / "t.bb", {"chr1": 500}, [("chr1", 9, 20, rest)]))
    assert fetch_rows(store, "SELECT name, score, strand FROM regions") == [expected]


def test_bigwig_and_bigbed_from_another_writer(store, shared):
    store.ingest("regions", [shared / "cases/readers" / name for name in ("scores.bw", "regions.bb")])
    assert fetch_rows(store, "SELECT track, chrom, start_pos, end_pos, score FROM regions ORDER BY ALL") == [
        ("regions", "chr1", 10, 20, 7),
        ("regions", "chr1", 101, 150, 900),
        ("scores", "chr1", 1, 10, 0.5),
        ("scores", "chr1", 11, 25, -1.25),
        ("scores", "chr2", 100, 100, 3.0),
    ]


def test_bigwig_with_several_batches_and_index_nodes(store, tmp_path):
    lengths = {"chr1": 10**6, "HLA-A*01:01": 10**6, "chr2": 10}
    intervals = [(chrom, 2 * i, 2 * i + 1, i % 7) for chrom in list(lengths)[:2] for i in range(140_000)]
    path = write_bigwig(tmp_path / "large [1].bw", lengths, intervals)
    store.ingest("regions", path)
    assert fetch_rows(store, "SELECT count(*), sum(score), max(end_pos) FROM regions") == [(280_000, 840_000, 279_999)]
    windows = write_lines(tmp_path, "windows.bed", "chr1|0|3", "chr1|279998|2000000", "HLA-A*01:01|10|11", "chr2|0|5")
    store.ingest("regions", path, table="part", within=windows)
    assert fetch_rows(store, "SELECT chrom, start_pos FROM part ORDER BY ALL") == [
        ("HLA-A*01:01", 11),
        ("chr1", 1),
        ("chr1", 3),
        ("chr1", 279_999),
    ]


@pytest.mark.parametrize(("write_file", "value"), [(write_bigwig, 0.5), (write_bigbed, "a")])
def test_truncated_or_corrupt_bigwig_and_bigbed_are_rejected(store, tmp_path, write_file, value):
    path = write_file(tmp_path / "track", {"chr1": 10**5}, [("chr1", i, i + 1, value) for i in range(3000)])
    content = path.read_bytes()
    middle = len(content) // 2
    for size in (4, 40, 100, middle, len(content) - 1):
        path.write_bytes(content[:size])
        with pytest.raises(EpiduckError, match="track is truncated"):
            store.ingest("regions", path)
    # The offsets are in the chromosome tree, a data block and the index.
    for offset in (70, middle, len(content) - 220):
        path.write_bytes(content[:offset] + bytes(60) + content[offset + 60 :])
        with pytest.raises(EpiduckError, match="track cannot be read"):
            store.ingest("regions", path)


@pytest.mark.parametrize(
    ("kind", "name", "lines", "message"),
    [
        ("regions", "t.bed", ["1|9|20", "1|30|20", "1|40|20"], "line 2: the end"),
        ("regions", "t.bed", ["1|9|20", "1|x|20"], "line 2, column 2: 'x' is not a number"),
        ("regions", "t.bed", ["1|-1|20"], "line 1"),
        ("regions", "t.bed", ["1|9x|20", "1|9|20"], "line 1 is neither"),
        ("regions", "t.bed", ["1|9|20", "track name=second", "1|9|20"], "more than one track"),
        ("regions", "t.tsv", ["chrom|from|to", "1|9|20"], "line 1 is neither"),
        ("genes", "t.tsv", ["chrom|start|end", "1|9|20"], "no column gene"),
        ("genes", "t.bed", ["1|9|20"], "Ingest it as regions"),
        ("genes", "t.gtf", ['1|x|exon|1|5|.|+|.|gene_id "a";', "1|x|exon|1|5"], "line 2: gene_id is missing"),
        ("genes", "t.gtf", ['1|x|exon|1|5x|.|+|.|gene_id "a";'], "line 1, column 5"),
        (
            "genes",
            "t.gff3",
            ["##gff-version 3", "1|x|gene|1|5|.|+|.|ID=a", "1|x|exon|1|5|.|+|.|Parent=b"],
            "line 3: .*Parent",
        ),
    ],
)
def test_bad_files_are_rejected(module_store, tmp_path, kind, name, lines, message):
    with pytest.raises(EpiduckError, match=message):
        module_store.ingest(kind, write_lines(tmp_path, name, *lines))


@pytest.mark.parametrize("query_cost", [0, 2**14])
def test_merged_bigwig_queries_are_clipped_to_each_window(store, tmp_path, monkeypatch, query_cost):
    monkeypatch.setattr("epiduck.ingest.formats.bigwig._QUERY_COST_BYTES", query_cost)
    intervals = [("chr1", start, start + 17, start) for start in range(0, 2000, 20)]
    windows = [(start, start + 1 + start % 6) for start in range(3, 2000, 7)]
    within = write_lines(tmp_path, "windows.bed", *(f"chr1|{start}|{end}" for start, end in windows))
    store.ingest("regions", write_bigwig(tmp_path / "t.bw", {"chr1": 2000}, intervals), within=within)
    assert fetch_rows(store, "SELECT start_pos, end_pos, score FROM regions ORDER BY ALL") == [
        (max(start, low) + 1, min(end, high), score)
        for _, start, end, score in intervals
        for low, high in windows
        if max(start, low) < min(end, high)
    ]
