"""Pileups, BAM and CRAM. The alignments are simulated."""

import random
import re
import shutil
import subprocess
from collections import Counter

import pysam
import pytest
from support.ingest_files import (
    fetch_sorted_rows,
    write_table,
)

from epiduck.common.messages import EpiduckError

COUNTS = "SELECT sample_id, pos, ref, alt, ref_count, alt_count FROM allele_counts"
PILEUP = """
chr1 10 A 5 .,^+C+2TT$c-1a* IIIII 1 . "
chr1 11 c 0 * * 3 ><N ###
chr1 12 G 2 ^$.T[+m12] II 2 gT II
"""


def test_the_real_pileup_of_two_files(store, shared):
    store.ingest("allele-counts", shared / "formats/allele-counts/samtools_two_bams.mpileup", sample="normal,tumour")
    assert fetch_sorted_rows(store, "SELECT count(DISTINCT pos) FROM allele_counts") == [(301,)]
    assert [row[3:] for row in fetch_sorted_rows(store, f"{COUNTS} WHERE pos = 14982")] == [("C", 6, 5)] * 2
    assert {row[4:] for row in fetch_sorted_rows(store, f"{COUNTS} WHERE pos = 15110")} == {(9, 0)}


def test_the_real_pileup_with_no_reference(store, shared):
    path = shared / "formats/allele-counts/samtools_no_reference.pileup"
    with pytest.raises(EpiduckError, match=r"every reference base is N.*--snps.*--reference.*--ref-allele commonest"):
        store.ingest("allele-counts", path)
    store.ingest("allele-counts", path, ref_allele="commonest")
    assert fetch_sorted_rows(store, "SELECT count(*), count(DISTINCT chrom) FROM allele_counts") == [(668, 4)]
    at_200 = "SELECT ref, a_count, c_count + g_count + t_count FROM allele_counts WHERE chrom = 'chr1' AND pos = 200"
    assert fetch_sorted_rows(store, at_200) == [("A", 1, 0)]


@pytest.mark.parametrize("ending", ["\n", "\r", "\r\n\r\n", "\t\n", "\n  \n"])
def test_marks_indels_and_skips_are_no_alleles(store, tmp_path, ending):
    path = write_table(tmp_path, "x.pileup", PILEUP)
    path.write_bytes(path.read_text().replace("\n", ending).rstrip("\n").encode("utf-8-sig"))
    store.ingest("allele-counts", path)
    first = [("x_1", 10, "A", "C", 2, 2), ("x_1", 11, "C", "N", 0, 0), ("x_1", 12, "G", "T", 1, 1)]
    assert fetch_sorted_rows(store, COUNTS) == [
        *first,
        ("x_2", 10, "A", "C", 1, 0),
        ("x_2", 11, "C", "N", 0, 0),
        ("x_2", 12, "G", "T", 1, 1),
    ]


@pytest.mark.parametrize("options", [{}, {"ref_allele": "commonest"}])
def test_pileups_of_one_sample_each_share_their_sites(store, tmp_path, options):
    for sample, bases in {"aa": "....", "ag": "..GG", "gg": "GGGT", "aat": "...T"}.items():
        write_table(tmp_path, f"first/{sample}.pileup", f"chr1 10 A 4 {bases} IIII")
    store.ingest("allele-counts", tmp_path / "first", **options)
    store.ingest("allele-counts", write_table(tmp_path, "later.pileup", "1 10 A 3 TTG III"), **options)
    counts = {"aa": (4, 0), "aat": (3, 0), "ag": (2, 2), "gg": (0, 3), "later": (0, 1)}
    assert fetch_sorted_rows(store, COUNTS) == [(sample, 10, "A", "G", *pair) for sample, pair in counts.items()]


@pytest.mark.slow
def test_a_fuzzed_pileup_loads_or_is_rejected_with_its_line(store, tmp_path):
    clean, rng, rejected_count = write_table(tmp_path, "x.pileup", PILEUP).read_bytes(), random.Random(0), 0
    for _ in range(300):
        damaged = bytearray(clean)
        for _ in range(rng.randint(1, 3)):
            position = rng.randrange(14, len(damaged))
            damaged[position : position + rng.randint(0, 3)] = rng.choice(
                [b"", b"\t", b"\n", b"+99999999999", b"^", b"[", rng.randbytes(2)]
            )
        (tmp_path / "x.pileup").write_bytes(damaged)
        try:
            store.ingest("allele-counts", tmp_path / "x.pileup", replace=True)
        except EpiduckError as error:
            assert "x.pileup" in str(error), damaged
            # One whose first line is unrecognisable is rejected as a table, with no line.
            rejected_count += bool(re.search(r"line \d", str(error)))
    assert rejected_count > 200


@pytest.fixture(scope="module", params=[0, 120], ids=["mates overlap", "mates apart"])
def reads(tmp_path_factory, request):
    """Pairs with errors, splices, deletions, duplicates and every quality, and their SNPs."""
    directory, rng = tmp_path_factory.mktemp("reads"), random.Random(1)
    genome = "".join(rng.choices("ACGT", k=2000))
    (directory / "genome.fa").write_text(f">1\n{genome}\n")
    snps = {pos: rng.choice([base for base in "ACGT" if base != genome[pos - 1]]) for pos in range(50, 1900, 37)}
    listed = "".join(f"chr1\t{pos}\t.\t{genome[pos - 1]}\t{alt}\t.\t.\t.\n" for pos, alt in snps.items())
    (directory / "snps.vcf").write_text(
        f"##fileformat=VCFv4.2\n#CHROM\tPOS\tID\tREF\tALT\tQUAL\tFILTER\tINFO\n{listed}"
    )
    lines = ["@SQ\tSN:1\tLN:2000", "@RG\tID:a\tSM:patient"]
    for pair in range(900):
        starts, duplicate = (
            [start := rng.randrange(1, 1600), start + request.param + rng.randrange(80)],
            1024 * (rng.random() < 0.1),
        )
        for flag, start, mate in ((99, *starts), (147, *starts[::-1])):
            gap, kind = rng.choice([(0, ""), (0, ""), (3, "D"), (60, "N")])
            positions = [*range(start, start + 30), *range(start + 30 + gap, start + 60 + gap)]
            bases = [
                snps[position] if position in snps and pair % 3 else genome[position - 1] for position in positions
            ]
            bases = "".join(rng.choice("ACGT") if rng.random() < 0.03 else base for base in bases)
            qualities = "".join(chr(33 + rng.randrange(5, 41)) for _ in positions)
            cigar = f"30M{gap}{kind}30M" if gap else "60M"
            fields = [
                pair,
                flag + duplicate,
                1,
                start,
                rng.choice([0, 20, 60]),
                cigar,
                "=",
                mate,
                0,
                bases,
                qualities,
                "RG:Z:a",
            ]
            lines.append("\t".join(map(str, fields)))
    (directory / "reads.sam").write_text("\n".join(lines) + "\n")
    for name in ("reads.bam", "reads.cram"):
        pysam.sort(
            "--reference", str(directory / "genome.fa"), "-o", str(directory / name), str(directory / "reads.sam")
        )
        pysam.index(str(directory / name))
    return directory, snps, request.param


@pytest.mark.skipif(not shutil.which("samtools"), reason="needs samtools")
@pytest.mark.parametrize(("name", "base", "mapping"), [("reads.bam", None, None), ("reads.cram", 25, 10)])
@pytest.mark.reference
def test_counts_from_alignments_are_those_of_samtools(store, reads, name, base, mapping):
    directory, snps, apart = reads
    options = {"snps": directory / "snps.vcf", "reference": directory / "genome.fa"}
    store.ingest("allele-counts", directory / name, min_base_quality=base, min_mapping_quality=mapping, **options)
    flags = ["-Q", str(base), "-q", str(mapping)] if base else []
    flags += ["-B", "--no-output-ends", "--no-output-del", "--no-output-del"]
    flags += ["-f", str(directory / "genome.fa"), str(directory / "reads.bam")]
    # Releases of samtools differ on overlapping mates with gaps, so those are compared with the one inside pysam.
    pileup_text = (
        subprocess.check_output(["samtools", "mpileup", *flags], text=True) if apart else pysam.mpileup(*flags)
    )
    expected = []
    for line in pileup_text.splitlines():
        _, pos, ref, _, bases, *_ = line.split("\t")
        if alt := snps.get(int(pos)):
            seen = Counter(bases.upper())
            expected.append(("patient", int(pos), ref, alt, seen["."] + seen[","], seen[alt]))
    assert len(expected) > 45 and fetch_sorted_rows(store, COUNTS) == sorted(expected, key=str)


@pytest.mark.skipif(not shutil.which("samtools"), reason="needs samtools")
def test_a_pileup_with_extra_columns_or_no_reference_gives_the_same(store, reads, tmp_path):
    directory, *_ = reads
    for table, flags, options in (
        ("plain", ["-f", directory / "genome.fa"], {}),
        ("extra", ["-f", directory / "genome.fa", "-s", "-O", "--output-QNAME"], {}),
        ("bare", [], {"reference": directory / "genome.fa"}),
    ):
        subprocess.run(
            ["samtools", "mpileup", "-B", *flags, "-o", tmp_path / "s.pileup", directory / "reads.bam"], check=True
        )
        store.ingest("allele-counts", tmp_path / "s.pileup", table=table, **options)
    assert (
        fetch_sorted_rows(store, "FROM plain")
        == fetch_sorted_rows(store, "FROM extra")
        == fetch_sorted_rows(store, "FROM bare")
    )


def test_uncountable_alignments_report_the_cause(store, reads, tmp_path):
    directory, *_ = reads
    shutil.copy(directory / "reads.bam", tmp_path / "bare.bam")
    for path, options, message in (
        (directory / "reads.bam", {}, "--snps"),
        (directory / "reads.cram", {"snps": directory / "snps.vcf"}, "--reference"),
        (tmp_path / "bare.bam", {"snps": directory / "snps.vcf"}, "no index"),
        (
            directory / "reads.bam",
            {"snps": write_table(tmp_path, "2.tsv", "chrom pos ref alt\n2 5 A C")},
            "none of the chromosomes",
        ),
        (
            directory / "reads.bam",
            {"snps": write_table(tmp_path, "far.tsv", "chrom pos ref alt\n1 1999 A C")},
            "no read at any SNP",
        ),
    ):
        with pytest.raises(EpiduckError, match=message):
            store.ingest("allele-counts", path, **options)


def write_uniform_bam(path, contig_length):
    """One read of 40 Cs, from position 1 of chr1."""
    with pysam.AlignmentFile(path, "wb", header={"SQ": [{"SN": "chr1", "LN": contig_length}]}) as file:
        line = f"r\t0\tchr1\t1\t60\t40M\t*\t0\t0\t{'C' * 40}\t{'I' * 40}"
        file.write(pysam.AlignedSegment.fromstring(line, file.header))
    pysam.index(str(path))
    return path


def test_snps_of_another_genome_are_refused(store, tmp_path):
    header = "##fileformat=VCFv4.2\n##contig=<ID=1,length=249250621>\n#CHROM POS ID REF ALT QUAL FILTER INFO"
    grch37_snps = write_table(tmp_path, "snps.vcf", f"{header}\n1 5 . C G . . .")
    with pytest.raises(EpiduckError, match=r"aligned to GRCh38, but --snps .* is on GRCh37"):
        store.ingest("allele-counts", write_uniform_bam(tmp_path / "r.bam", 248956422), snps=grch37_snps)
    bam, genome = write_uniform_bam(tmp_path / "c.bam", 40), write_table(tmp_path, "g.fa", f">chr1\n{'C' * 40}")
    snps = write_table(
        tmp_path, "snps.tsv", "\n".join(["chrom pos ref alt", *(f"1 {pos} A T" for pos in range(5, 35))])
    )
    with pytest.raises(EpiduckError, match="chr1:5: the reference base C is neither allele"):
        store.ingest("allele-counts", bam, snps=snps, reference=genome)
    with pytest.raises(EpiduckError, match="at 30 of 30 sites, most reads show neither allele"):
        store.ingest("allele-counts", bam, snps=snps)
