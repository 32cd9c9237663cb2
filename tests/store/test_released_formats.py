"""Every release reads all data of the stores that earlier ones wrote. Add one fixture per format; never rewrite one."""

import shutil

import pytest

import epiduck

CONTENTS = {
    "SELECT sample_id, subject_id, tissue, age FROM samples": [
        ("s1", "p1", "tumour", 50),
        ("s2", "p2", "normal", 61),
        ("s3", "p3", "normal", 44),
    ],
    "SELECT sample_id, probe_id, round(beta::DOUBLE, 4) FROM methylation": [
        ("s1", "cg1", 0.125),
        *[("s2", "cg1", 0.5), ("s2", "cg2", 0.75), ("s2", "cg3", 1.0)],
        *[("s3", "cg2", 0.8), ("s3", "cg4", 0.2)],
    ],
    # Functions and views read the parts through different code paths.
    "SELECT probe_id, round(median_beta, 4) FROM median_methylation('tissue', 'normal')": [
        *[("cg1", 0.5), ("cg2", 0.775), ("cg3", 1.0), ("cg4", 0.2)]
    ],
    "SELECT gene, sample_id, value, scale FROM expression": [("G1", "s1", 10, "counts"), ("G2", "s1", 0, "counts")],
    "SELECT sample_id, chrom, pos, ref, alt, ref_count, alt_count, build, sites FROM allele_counts": [
        ("s1", "chr1", 100, "A", "G", 5, 6, "GRCh38", "all"),
        ("s2", "chrX", 7, "C", "T", 0, 9, "GRCh38", "all"),
    ],
    "SELECT pos, marker, log2_ratio FROM log_ratios": [(5, 1, 0.5), (5, 2, -0.5)],
    "SELECT sample_id, end_pos, seg_mean FROM segments": [("s1", 900, 0.5)],
    "SELECT individual_id, mother_id, sex, affected FROM pedigree": [
        ("p2", None, "female", True),
        ("p3", "p2", "male", False),
    ],
    "FROM notes": [(1, 9007199254740993)],
    "FROM scores": [("s1", 0.5), ("s2", 2.0)],
    "SELECT sample_id, input FROM provenance WHERE table_name = 'methylation'": [
        *[("s1", "mended.tsv"), ("s2", "betas.tsv"), ("s3", "m.tsv")]
    ],
    "SELECT count(*), min(action) FROM history": [(13, "ingest")],
}


@pytest.fixture
def released(tmp_path, pytestconfig):
    source = pytestconfig.rootpath / "tests/stores/format-1"
    with epiduck.connect(shutil.copytree(source, tmp_path / "store")) as store:
        yield store


def test_a_format_1_store_reads_completely(released):
    assert released.check() == []
    assert {query: sorted(released.sql(query).fetchall()) for query in CONTENTS} == CONTENTS
    with epiduck.connect(released.root, commit=5) as earlier:
        assert earlier.sql("SELECT beta FROM methylation WHERE sample_id = 's1' ORDER BY 1").fetchall() == [
            (0,),
            (0.25,),
        ]


def test_a_format_1_store_is_writable(released):
    released.ingest("methylation", {"probe_id": ["cg1"], "s4": [0.25], "left": [0.5]})
    assert released.sql("INSERT INTO notes (id) VALUES (2) RETURNING n").fetchall() == [(7,)]
    assert released.materialize() == ["scores"]
    assert sorted(released.sql("FROM scores").fetchall()) == [("s1", 0.5), ("s2", 2.0), ("s4", 1.0)]
