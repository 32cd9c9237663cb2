"""`ingest probes`: real excerpts of manifests, and synthetic ones in the layouts of which no real file is at hand."""

import gzip

import pandas as pd
import pytest
from support.idat_data import HEADING, simulate_design, write_manifest

from epiduck.common.messages import EpiduckError
from epiduck.ingest.tabular import delimited

SYNTHETIC_27K = f"""{HEADING}\
IlmnID,Name,IlmnStrand,AddressA_ID,AlleleA_ProbeSeq,AddressB_ID,AlleleB_ProbeSeq,GenomeBuild,Chr,MapInfo,Color_Channel,Symbol
cg00000001,cg00000001,TOP,990001,ACACA,6660001,ACGCG,36,16,2800,Red,GENE1
cg00000002,cg00000002,BOT,990002,ATTCA,6660002,ATTCG,36,X,5700,Grn,
[Controls]
4570001,Negative,Green,Negative 1
4570002,Normalization-Red,Red,Norm 1
"""
SYNTHETIC_EPIC = f"""{HEADING}\
IlmnID,Name,AddressA_ID,AlleleA_ProbeSeq,AddressB_ID,AlleleB_ProbeSeq,Color_Channel,Genome_Build,CHR,MAPINFO,\
UCSC_RefGene_Name,SNP_ID,SNP_DISTANCE
cg00000001,cg00000001,0085713262,ACRACRC,,,,37,19,5236,GENE1;GENE1;GENE2,rs1;rs2;rs3,14;2;50
cg00000002,cg00000002,0048805411,ACACA,0015000001,ACGCG,Grn,37,20,6184,,rs4,0
ch.2.300F,ch.2.300F,0041785412,ACTAC,,,,36,2,300,,,
rs0000001,rs0000001,0041785413,ACTAC,,,,,,,,,
[Controls],,,,,,,,,,,,
0021630339,NEGATIVE,-99,Negative 1,,,,,,,,,
"""
SYNTHETIC_EPICV2 = f"""{HEADING}\
IlmnID,Name,AddressA_ID,AlleleA_ProbeSeq,AddressB_ID,AlleleB_ProbeSeq,Next_Base,Color_Channel,col,Probe_Type,\
Infinium_Design,Infinium_Design_Type,CHR,MAPINFO,Genome_Build,SNP_ID,SNP_DISTANCE
cg00000001_BC11,cg00000001,1001,ACACA,1002,ACGCG,A,Red,R,cg,1,I,chr19,3769,GRCh38,rs1,33
cg00000001_BC21,cg00000001,1003,ACRAC,,,,,,cg,2,II,chr19,3769,GRCh38,,
cg00000002_TC21,cg00000002,1004,ACTAC,,,,,,cg,2,II,chr0,0,GRCh38,,
[Controls],,,,,,,,,,,,,,,,
2001,NORM_A,Red,Norm_A1,,,,,,,,,,,,,
"""
SYNTHETIC_SESAME = """\
CpG_chrm CpG_beg CpG_end address_A address_B target nextBase channel Probe_ID type
chr1 10524 10526 1001 1002 CG A Red cg00000001_BC11 I
NA NA NA 2001 NA NA NA NA ctl_2001_NEGATIVE NA
* 0 0 1003 NA CG R NA cg00000002_TC21 II
""".replace(" ", "\t")
COLUMNS = "probe_id, chrom, pos, gene, snp_distance, build, design, colour, address_a, address_b"


def fetch_probes(store, columns=COLUMNS, rest=""):
    return store.sql(f"SELECT {columns} FROM probes {rest} ORDER BY probe_id").fetchall()


def ingest_text(store, tmp_path, text, name="manifest.csv"):
    (tmp_path / name).write_text(text)
    store.ingest("probes", tmp_path / name)


@pytest.mark.parametrize(
    ("text", "name", "probes", "controls"),
    [
        (
            SYNTHETIC_27K,
            "27k.csv",
            [
                ("cg00000001", "chr16", 2800, "GENE1", None, "NCBI36", "I", "red", 990001, 6660001),
                ("cg00000002", "chrX", 5700, None, None, "NCBI36", "I", "green", 990002, 6660002),
            ],
            [(4570001, "Negative"), (4570002, "Normalization-Red")],
        ),
        (
            SYNTHETIC_EPIC,
            "epic.csv",
            [
                ("cg00000001", "chr19", 5236, "GENE1", 2, "GRCh37", "II", None, 85713262, None),
                ("cg00000002", "chr20", 6184, None, 0, "GRCh37", "I", "green", 48805411, 15000001),
                ("ch.2.300F", None, None, None, None, "GRCh37", "II", None, 41785412, None),
                ("rs0000001", None, None, None, None, "GRCh37", "II", None, 41785413, None),
            ],
            [(21630339, "NEGATIVE")],
        ),
        (
            SYNTHETIC_EPICV2,
            "epicv2.csv",
            [
                ("cg00000001_BC11", "chr19", 3769, None, 33, "GRCh38", "I", "red", 1001, 1002),
                ("cg00000001_BC21", "chr19", 3769, None, None, "GRCh38", "II", None, 1003, None),
                ("cg00000002_TC21", None, None, None, None, "GRCh38", "II", None, 1004, None),
            ],
            [(2001, "NORM_A")],
        ),
        (
            SYNTHETIC_SESAME,
            "EPICv2.hg38.manifest.tsv",
            [
                ("cg00000001_BC11", "chr1", 10525, None, None, "GRCh38", "I", "red", 1001, 1002),
                ("cg00000002_TC21", None, None, None, None, "GRCh38", "II", None, 1003, None),
            ],
            [(2001, "NEGATIVE")],
        ),
    ],
    ids=["27K", "EPIC", "EPICv2", "sesame"],
)
def test_synthetic_manifests(store, tmp_path, text, name, probes, controls):
    ingest_text(store, tmp_path, text, name)
    assert fetch_probes(store) == probes
    assert store.sql("SELECT address, type FROM probes_controls ORDER BY address").fetchall() == controls


def test_a_type_i_probe_with_one_address_is_rejected(store, tmp_path):
    with pytest.raises(EpiduckError, match="line 7: cg00000001_BC11 is of type I, but has only one address"):
        ingest_text(store, tmp_path, SYNTHETIC_EPICV2.replace(",1002,", ",,"))


def test_a_450k_excerpt_with_its_controls(store, shared):
    store.ingest("probes", shared / "reference/field_defects/idat/hm450_illumina_layout_excerpt.csv")
    actual = fetch_probes(store, "probe_id, chrom, pos, design, colour, address_a, address_b, n_cpg")
    assert len(actual) == 18
    assert ("cg03653856", "chr3", 197500859, "I", "green", 64649502, 71783336, 3) in actual
    assert ("cg03738331", "chr4", 3076305, "II", None, 29800410, None, 2) in actual
    assert ("rs715359", None, None, "I", "green", 18796328, 48710462, 0) in actual
    assert store.sql("SELECT count(*), count(*) FILTER (type = 'NEGATIVE') FROM probes_controls").fetchall() == [
        (24, 5)
    ]


def test_all_the_450k_columns_give_genes_snp_distances_and_minfis_cpg_counts(store, shared):
    directory = shared / "reference/field_defects/idat"
    store.ingest("probes", directory / "hm450_annotation_33_columns.tsv.gz")
    actual = store.sql("FROM probes").df().set_index("probe_id")
    manifest = pd.read_csv(directory / "hm450_annotation_33_columns.tsv.gz", sep="\t", index_col=0)
    assert len(actual) == 330
    assert actual.loc["cg00000108", ["chrom", "pos", "gene", "snp_distance"]].tolist() == [
        "chr3",
        37459206,
        "C3orf35",
        50,
    ]
    assert (
        set(actual.index[actual.snp_distance.fillna(99) <= 10]) == set(manifest.PROBE_SNPS_10.dropna().index) != set()
    )
    assert (set(actual.build), actual.UCSC_REFGENE_GROUP["cg00000029"]) == ({"GRCh37"}, "TSS1500")
    counted = pd.read_csv(directory / "hm450_swan.tsv.gz", sep="\t").groupby("probe_id").n_cpg.first()
    both = counted.index.intersection(actual.index)
    assert len(both) > 100
    assert actual.n_cpg[both].tolist() == counted[both].tolist()


def test_a_genotyping_manifest_is_named_by_locus(store, shared):
    store.ingest("probes", shared / "formats/annotation/illumina_manifest_HumanExome.csv")
    actual = fetch_probes(store, "probe_id, chrom, pos, build")
    assert (len(actual), actual[0]) == (4, ("exm-rs1000026", "chr21", 38934599, "GRCh37"))


@pytest.mark.parametrize("names", [["ordering"], ["hg38.coord"], ["hg38.coord", "ordering"]])
def test_sesames_ordering_and_coordinates(store, shared, names):
    store.ingest("probes", [shared / f"formats/annotation/sesame_HM27.{name}.tsv" for name in names])
    actual = store.sql("FROM probes").df()
    assert (len(actual), actual.probe_id[0]) == (300, "cg00000292")
    if "ordering" in names:
        assert actual.loc[0, ["address_a", "address_b", "colour"]].tolist() == [990370, 6660678, "red"]
    if "hg38.coord" in names:
        assert actual.loc[0, ["chrom", "pos", "build"]].tolist() == ["chr16", 28878779, "GRCh38"]


def test_coordinates_keep_their_lines_and_need_their_ordering(store, tmp_path):
    coordinates = "CpG_chrm\tCpG_beg\nNA\tNA\nchr2\t99\n"
    with pytest.raises(EpiduckError, match=r"no probe ids.*EPIC\.ordering"):
        ingest_text(store, tmp_path, coordinates, "EPIC.hg38.coord.tsv")
    (tmp_path / "EPIC.ordering.tsv.gz").write_bytes(
        gzip.compress(b"Probe_ID\tM\tU\tcol\ncg1\tNA\t5\t2\ncg2\t6\t7\tG\n")
    )
    with pytest.raises(EpiduckError, match="join by line number"):
        ingest_text(store, tmp_path, coordinates + "chr3\t1\n", "EPIC.hg38.coord.tsv")
    ingest_text(store, tmp_path, coordinates, "EPIC.hg38.coord.tsv")
    assert fetch_probes(store, "probe_id, chrom, pos") == [("cg1", None, None), ("cg2", "chr2", 100)]


def test_sesames_epicv2_variants_keep_their_suffixes_and_leave_a_manifests_positions(store, shared):
    path = shared / "formats/annotation/sesame_EPICv2.hg38.snp.tsv"
    store.ingest("probes", path)
    ids = [probe for (probe,) in fetch_probes(store, "probe_id")]
    assert (len(ids), len({probe.partition("_")[0] for probe in ids})) == (400, 395)
    assert [probe[10:] for probe in ids if probe.startswith("cg09358422")] == ["_BC11", "_BC12", "_BC13"]
    assert fetch_probes(store, "pos, snp_pos, build", "WHERE probe_id = 'cg00381604_BC11'") == [
        (29434, 29434, "GRCh38")
    ]
    store.ingest("probes", pd.DataFrame({"probe_id": ["cg00381604_BC11"], "chrom": "1", "pos": 29435}), table="v2")
    store.ingest("probes", path, table="v2")
    assert store.sql("SELECT pos, snp_pos FROM v2 WHERE pos NOTNULL").fetchall() == [(29435, 29434)]


def test_a_long_manifest_loads_and_its_export_loads_again(store, tmp_path, monkeypatch):
    monkeypatch.setattr(delimited, "CHUNK_BYTES", 1)
    probes, controls = simulate_design(4000)
    store.ingest("probes", write_manifest(tmp_path / "made_up.csv", probes, pd.concat([controls] * 10)))
    assert fetch_probes(store, "probe_id, address_a, pos") == list(
        probes.sort_values("IlmnID")[["IlmnID", "AddressA_ID", "MAPINFO"]].itertuples(False)
    )
    assert store.sql("SELECT count(*) FROM probes_controls").fetchall() == [(4000,)]
    store.export("probes", tmp_path / "probes.csv")
    store.ingest("probes", tmp_path / "probes.csv", table="again")
    assert store.sql("FROM again ORDER BY probe_id").fetchall() == fetch_probes(store, "*")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (",Grn,", ",,", "line 8: cg00000002 has two addresses"),
        ("14;2;50", "14;near", "line 7: the SNP distance '14;near' is not a number"),
        ("0021630339", "Negative", "does not start with an address"),
        ("ch.2.300F,", "cg00000001,", "line 9: cg00000001 is a duplicate"),
        ("IlmnID", "Locus", "no column probe_id"),
    ],
)
def test_a_faulty_manifest_is_rejected(store, tmp_path, old, new, message):
    with pytest.raises(EpiduckError, match=message):
        ingest_text(store, tmp_path, SYNTHETIC_EPIC.replace(old, new))
