"""Segments, log ratios, gene calls and snp-pileup. Files written here are synthetic."""

from itertools import combinations

import numpy as np
import pytest
from support.ingest_files import fetch_sorted_rows, write_table

from epiduck.common.messages import EpiduckError

SEG = "ID chrom loc.start loc.end num.mark seg.mean"
BATTENBERG = "chr startpos endpos LogR ntot nMaj1_A nMin1_A frac1_A nMaj2_A nMin2_A frac2_A"
TITAN = "Sample Chromosome Start_Position.bp. End_Position.bp. Median_logR Copy_Number MinorCN MajorCN"
# Each file's text, and its sample, seg_mean, total_cn, major_cn, minor_cn and caller_state. All start at 5.
CALLERS = {
    "ascat.seg.txt": ("sample chr startpos endpos nMajor nMinor\nA 2 5 90 1 0", ("A", None, 1, 1, 0, None)),
    "B_cncf.tsv": (
        "chrom seg num.mark cnlr.median cnlr.median.clust start end tcn.em lcn.em\n23 1 9 -0.9 -1 5 90 3 NA",
        ("B", -0.9, 3, None, None, None),
    ),
    "C_subclones.txt": (f"{BATTENBERG}\n1 5 90 0.1 2.6 1 0 0.2 2 1 0.8", ("C", 0.1, 3, 2, 1, None)),
    "titan.txt": (
        f"{TITAN} Corrected_Copy_Number Corrected_MajorCN Corrected_MinorCN\nD 1 5 90 2 8 1 7 12 11 1",
        ("D", 2, 12, 11, 1, None),
    ),
    "E.purple.cnv.somatic.tsv": (
        "#chromosome start end copyNumber bafCount minorAlleleCopyNumber majorAlleleCopyNumber\n1 5 90 1.8 2 -0.01 1.8",
        ("E", None, 1.8, 1.8, 0, None),
    ),
    "F_segments.txt": ("chromosome start.pos end.pos depth.ratio CNt A B\n1 5 90 2 4 3 1", ("F", 1, 4, 3, 1, None)),
    "ichor.seg": (
        "sample chr start end event copy.number bins median\nG 1 5 90 GAIN 3 9 0.1",
        ("G", 0.1, 3, None, None, None),
    ),
    "ichor.seg.txt": (
        "ID chrom start end num.mark seg.median.logR copy.number call Corrected_Copy_Number\nH 1 5 90 9 1 5 HLAMP 7",
        ("H", 1, 7, None, None, 2),
    ),
    "absolute.txt": (
        "sample Chromosome Start.bp End.bp modal.a1 modal.a2\nI 1 5 90 2 0",
        ("I", None, 2, 2, 0, None),
    ),
    "J.called.seg": ("CONTIG START END MEAN_LOG2_COPY_RATIO CALL\n1 5 90 -0.7 -", ("J", -0.7, None, None, None, -1)),
    "K.call.cns": ("chromosome start end gene log2 cn\n1 4 90 G -21.5 0", ("K", None, 0, None, None, None)),
    "gdc.seg.txt": (
        "GDC_Aliquot Chromosome Start End Copy_Number Major_Copy_Number Minor_Copy_Number\nL 1 5 90 3 2 1",
        ("L", None, 3, 2, 1, None),
    ),
}


def test_each_callers_segments(store, tmp_path):
    store.ingest("segments", [write_table(tmp_path, name, text) for name, (text, _) in CALLERS.items()])
    query = "SELECT sample_id, seg_mean, total_cn, major_cn, minor_cn, caller_state FROM segments WHERE start_pos = 5"
    assert fetch_sorted_rows(store, query) == [expected for _, expected in CALLERS.values()]


def join_rows(header, template):
    return "\n".join([header, *(template.format(10 * index + 1, 10 * index + 9) for index in range(60))])


@pytest.mark.parametrize(
    ("kind", "name", "text", "message"),
    [
        ("segments", "T1.af.igv.seg", f"{SEG}\nT1 1 1 9 5 0.497", "minor allele fractions"),
        ("segments", "renamed.seg", join_rows(SEG, "T1 1 {} {} 5 0.47"), "allele fractions.*--scale log2"),
        ("segments", "a.seg", "ID chrom start end BAF\na 1 1 9 0.5", "Its columns are: .*BAF"),
        ("segments", "a.seg", f"{SEG}\nA 1 1 1000 10 0.5\nA chr1 501 2000 10 0", "line 3: .* overlaps .*line 2"),
        ("log-ratios", "a.targetcoverage.cnn", "chromosome start end gene depth log2\n1 0 9 G 50 5.6", "raw coverage"),
        ("log-ratios", "a.tsv", "CONTIG START END COUNT\n1 1 9 50", "COUNT is not a sample's log ratios"),
        ("log-ratios", "a.txt", join_rows("chrom pos S1 S2", "1 {} 0.5 1"), "allele fractions.*--scale log2"),
        ("gene-copy-number", "a.txt", "Hugo_Symbol a b\nA 0 inf", "line 2: inf is not a call"),
        ("gene-copy-number", "a.txt", "Hugo_Symbol a b\nA 0 1\nB 0 0.31", "line 3: 0.31 is not a call"),
    ],
)
def test_other_quantities_are_refused(store, tmp_path, kind, name, text, message):
    with pytest.raises(EpiduckError, match=message):
        store.ingest(kind, write_table(tmp_path, name, text))


@pytest.mark.parametrize("seed", range(8))
def test_segments_are_refused_exactly_if_two_overlap(store, tmp_path, seed):
    rng = np.random.default_rng(seed)
    starts = rng.choice(np.arange(1, 30), 6, replace=False)
    rows = [(rng.choice(["a", "b"]), rng.integers(1, 3), start, start + rng.integers(1, 15)) for start in starts]
    lines = [" ".join(map(str, row)) + " 5 0" for row in rows]
    paths = [write_table(tmp_path, f"{half}.seg", "\n".join([SEG, *lines[half::2]])) for half in range(2)]
    if any(a[:2] == b[:2] and min(a[3], b[3]) > max(a[2], b[2]) for a, b in combinations(rows, 2)):
        with pytest.raises(EpiduckError, match="overlaps"):
            store.ingest("segments", paths)
    else:
        assert store.ingest("segments", paths)[0].rows_stored == 6


def test_bins_without_coverage_are_missing(store, tmp_path):
    text = "chromosome start end gene depth log2 weight\n1 0 9 G 50 0.1 1\n1 10 19 G 0 -20 1\n1 20 29 G 0 -22.4 1"
    [summary] = store.ingest("log-ratios", write_table(tmp_path, "a.cnr", text))
    assert summary.rows_missing == 2
    assert fetch_sorted_rows(store, "SELECT pos, log2_ratio FROM log_ratios") == [(1, 0.1)]


def test_log_ratio_columns_are_selected_by_name(store, tmp_path):
    text = "Name Chr Position a.GType a.Log~R~Ratio a.B~Allele~Freq b.logR\nrs1 1 5 AB -0.2 0.5 0.1"
    store.ingest("log-ratios", write_table(tmp_path, "report.txt", text))
    assert fetch_sorted_rows(store, "SELECT sample_id, log2_ratio FROM log_ratios") == [("a", -0.2), ("b", 0.1)]


def test_gene_calls_wide_and_long(store, tmp_path):
    wide = "Gene~Symbol Locus~ID Cytoband a b\nMYC 4609 8q24 2 -1\nX 1 1p1 0 NA\nX 2 1p2 -2 0"
    long = "Hugo_Symbol Entrez_Gene_Id Sample_Id Value\nMYC 4609 c -1.5\nNA 7157 c 1"
    store.ingest("gene-copy-number", [write_table(tmp_path, "wide.txt", wide), write_table(tmp_path, "long.txt", long)])
    assert fetch_sorted_rows(store, "SELECT sample_id, gene, state FROM gene_copy_number") == [
        *[("a", "MYC", 2), ("a", "X|1", 0), ("a", "X|2", -2)],
        *[("b", "MYC", -1), ("b", "X|1", None), ("b", "X|2", 0)],
        *[("c", "7157", 1), ("c", "MYC", -2)],
    ]


def test_snp_pileup(store, tmp_path):
    header = "Chromosome Position Ref Alt File1R File1A File1E File1D File2R File2A File2E File2D"
    rows = "1 5 A G 10 9 1 0 15 3 0 0\n1 5 A G 9 9 1 0 14 3 0 0\n1 100 . . 20 0 0 0 30 0 0 0"
    path = write_table(tmp_path, "p.csv", f"{header}\n{rows}", ",")
    store.ingest("allele-counts", path, sample="N,T")
    assert fetch_sorted_rows(store, "SELECT sample_id, alt, ref_count, alt_count, sites FROM allele_counts") == [
        ("N", "G", 10, 9, "all"),
        ("N", "N", 20, 0, "all"),
        ("T", "G", 15, 3, "all"),
        ("T", "N", 30, 0, "all"),
    ]
