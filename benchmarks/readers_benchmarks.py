"""Every reader, compared with a peer that only reads the file. An ingest also checks, hashes, stores and syncs it."""

import resource
import shutil
import subprocess
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import pandas as pd
from harness import benchmark, measure_cpu_seconds
from simulated_files import (
    format_vcf_header,
    make_directory_writer,
    make_frame_builder,
    make_parquet_writer,
    make_sample_columns,
    make_tsv_writer,
    make_workbook_writer,
    write_alignments,
    write_bigwig_scores,
    write_cohort_vcf,
    write_gdc_download,
    write_r_data,
)

from epiduck.api import Store


def make_pandas_peer(skip_rows=0, pattern="*", **options):
    def measure_read_table(run, path):
        paths = sorted(path.glob(pattern)) if path.is_dir() else [path]
        return "pandas' read_csv", measure_cpu_seconds(
            lambda: [pd.read_table(p, skiprows=skip_rows, **options) for p in paths]
        )

    return measure_read_table


def measure_read_parquet(run, path):
    return "pandas' read_parquet", measure_cpu_seconds(lambda: pd.read_parquet(path))


def measure_read_excel(run, path):
    return "pandas' read_excel with calamine", measure_cpu_seconds(lambda: pd.read_excel(path, engine="calamine"))


def measure_to_parquet(run, source):
    return "pandas' to_parquet", measure_cpu_seconds(lambda: source.to_parquet(run.directory / "frame.parquet"))


def make_r_peer(call):
    return lambda run, path: (f"R's {call}", run.measure_r("", f"{call}('{path}')"))


def measure_pysam_calls(run, path):
    import pysam

    def read_calls():
        with pysam.VariantFile(path) as file:
            for record in file:
                [(call["GT"], call["AD"]) for call in record.samples.values()]

    return "pysam reading GT and AD and keeping nothing", measure_cpu_seconds(read_calls)


def measure_pysam_sites(run, path):
    import pysam

    return "pysam", measure_cpu_seconds(
        lambda: [(record.chrom, record.pos, record.stop, record.id) for record in pysam.VariantFile(path)]
    )


def measure_oxbow(run, path):
    import oxbow

    return "oxbow", measure_cpu_seconds(lambda: list(oxbow.from_bigwig(str(path)).batches()))


def get_child_cpu_seconds():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def measure_samtools(run, path):
    if not shutil.which("samtools"):
        return "samtools", None
    before = get_child_cpu_seconds()
    command = ["samtools", "mpileup", "-B", "-l", path.with_name("sites.txt"), path]
    subprocess.run(command, check=True, capture_output=True)
    return "samtools mpileup", get_child_cpu_seconds() - before


@dataclass
class ReaderCase:
    kinds: str
    description: str
    file_name: str
    # At the size `paper`.
    row_count: int
    write: Callable
    peer: Callable
    options: dict = field(default_factory=dict)


CLINICAL_COLUMNS = "one_of(i, 1, ['tumour', 'normal', 'adjacent']) AS tissue, "
CLINICAL_COLUMNS += "20 + uniform_int(i, 2, 60) AS age, uniform(i, 3) AS purity"
SHEET = f"'S' || i AS sample_id, 'P' || i // 2 AS subject_id, {CLINICAL_COLUMNS}, "
SHEET += make_sample_columns("uniform_int(i, k, 9)", 15, "fact")
PARENTS = "if(i % 10 < 2, 0, i // 10 * 10 + 1), if(i % 10 < 2, 0, i // 10 * 10 + 2)"
FAM = f"'F' || i // 10, i + 1, {PARENTS}, 1 + i % 2, 1 + uniform_int(i, 1, 2)"
PROBE, GENE = "printf('cg%08d', i)", "'GENE' || i"
BETAS = (
    f"{PROBE} AS ID_REF, {make_sample_columns('if(uniform(i, k) < 0.002, NULL, round(uniform(i, k), 4))', 40, 'GSM')}"
)
GEO = "\t".join(["!Series_title\tSimulated\n!Sample_geo_accession", *(f"GSM{index:04}" for index in range(40))])
GEO += "\n!Sample_characteristics_ch1" + "\ttissue: tumour" * 40 + "\n!series_matrix_table_begin\n"
SIGNALS = "log_uniform(i, 1, 30000) AS methylated, log_uniform(i, 2, 30000) AS unmethylated"
READS = "log_uniform(i, 1, 40) AS m, 1 + log_uniform(i, 2, 40) AS un"
BISMARK = make_tsv_writer("chrom, pos, pos, 50.0, " + READS, header=False)
BEDMETHYL = "chrom, pos - 1, pos, 'm', 9, '+', pos - 1, pos, '255,0,0', "
BEDMETHYL += "1 + log_uniform(i, 1, 60), round(uniform(i, 2) * 100, 2)"
COUNTS = f"{GENE} AS gene, {make_sample_columns('log_uniform(i, k, 50000)', 150)}"
GCT = f"{GENE} AS Name, 'na' AS Description, {make_sample_columns('round(8 + 4 * signed(i, k), 4)', 150)}"
SALMON = "'ENST' || i AS Name, 900 AS Length, 700.5 AS EffectiveLength, "
SALMON += "uniform(i, 1) AS TPM, round(uniform(i, 2) * 999, 3) NumReads"
SPOTS = "'DATA' AS FEATURES, i + 1 AS FeatureNum, 'A_23_P' || i // 2 AS ProbeName, 'GENE' || i // 3 AS GeneName, "
SPOTS += "(i % 50 = 0)::INT AS ControlType, signed(i, 1) AS LogRatio, "
SPOTS += ", ".join(f"log_uniform(i, 2, 60000) AS {name}MedianSignal" for name in ("r", "g", "rBG", "gBG"))
AGILENT = make_directory_writer(
    make_tsv_writer(f"{SPOTS}, {make_sample_columns('signed(i, k)', 30, 'Other')}"), 4, "array{}.txt"
)
SEG = "'S' || i % 500 AS ID, chrom, pos AS start, pos + 40 AS end, "
SEG += "log_uniform(i, 1, 9000) AS num_mark, signed(i, 2) AS seg_mean"
CNR = (
    "chrom AS chromosome, pos AS start, pos + 40 AS \"end\", '-' AS gene, signed(i, 1) AS log2, uniform(i, 2) AS weight"
)
SITE = "chrom, pos, base(i, 0) AS ref, base(i, 1) AS alt"
RECORD = "chrom, pos, if(i % 3, 'rs' || i, '.'), base(i, 0), base(i, 1), '.', one_of(i, 1, ['PASS', 'weak_evidence']), "
RECORD += (
    "concat('DP=', uniform_int(i, 2, 200), ';FS=', round(uniform(i, 3), 3), ';TLOD=', round(uniform(i, 4) * 99, 2))"
)
CALL = "concat('0/{0}:', uniform_int(i, 5, 90), ',', {0} * uniform_int(i, 6, 40), ':', "
CALL += "round(uniform(i, 9), 3), ':', uniform_int(i, 10, 130))"
PAIR = make_tsv_writer(
    f"{RECORD}, 'GT:AD:AF:DP', {CALL.format(0)}, {CALL.format(1)}", format_vcf_header("NORMAL", "TUMOR"), False
)
MAF = f"""'GENE' || i // 50 AS Hugo_Symbol, 'GRCh38' AS NCBI_Build, chrom AS Chromosome, pos AS Start_Position,
    one_of(i, 1, ['Missense_Mutation', 'Silent']) AS Variant_Classification, base(i, 0) AS Reference_Allele,
    base(i, 0) AS Tumor_Seq_Allele1, base(i, 1) AS Tumor_Seq_Allele2, 'T' || i % 500 AS Tumor_Sample_Barcode,
    uniform_int(i, 2, 90) AS t_ref_count, uniform_int(i, 3, 40) AS t_alt_count,
    {make_sample_columns("'note' || log_uniform(i, k, 5000)", 15, "text")},
    {make_sample_columns("signed(i, k)", 10, "score")}"""
PILEUP = "chrom, pos, base(i, 0), 30, repeat('.,', 14) || base(i, uniform_int(i, 1, 2)) || '.', repeat('I', 30)"
INTERVAL = "chrom, pos, pos + 40"
FEATURE = "chrom, 'HAVANA', if(i % 12 = 0, 'gene', if(i % 12 = 1, 'transcript', 'exon')), pos, pos + 40, '.', '+', '.'"
GTF = """printf('gene_id "ENSG%011d"; transcript_id "ENST%011d"; gene_type "protein_coding"; gene_name "G%d"; \
level 2; tag "basic";', i // 12, i // 12, i // 12)"""
GFF3 = """if(i % 12 = 0, printf('ID=g%d;Name=G%d;biotype=lncRNA', i, i), if(i % 12 = 1,
    printf('ID=t%d;Parent=g%d', i, i - 1), printf('Parent=t%d;rank=%d', i // 12 * 12 + 1, i % 12)))"""
HEADERLESS_PEER = make_pandas_peer(header=None)

CASES = [
    ReaderCase("samples", "a sheet of 20 columns", "sheet.tsv", 10_000, make_tsv_writer(SHEET), make_pandas_peer()),
    ReaderCase(
        "samples", "a workbook of 20 columns", "sheet.xlsx", 10_000, make_workbook_writer(SHEET), measure_read_excel
    ),
    ReaderCase(
        "subjects",
        "clinical facts",
        "cases.tsv",
        10_000,
        make_tsv_writer(f"'P' || i AS patient_id, {CLINICAL_COLUMNS}"),
        make_pandas_peer(),
    ),
    ReaderCase(
        "table",
        "a plain table of 20 columns",
        "any.tsv",
        100_000,
        make_tsv_writer(SHEET),
        make_pandas_peer(),
        {"table": "plain"},
    ),
    ReaderCase("pedigree", "a .fam file", "people.fam", 10_000, make_tsv_writer(FAM, header=False), HEADERLESS_PEER),
    ReaderCase(
        "methylation",
        "GEO's gzipped matrix of 40",
        "series.txt.gz",
        50_000,
        make_tsv_writer(BETAS, GEO),
        make_pandas_peer(4),
    ),
    ReaderCase(
        "methylation",
        "a Parquet matrix of 40",
        "betas.parquet",
        100_000,
        make_parquet_writer(BETAS),
        measure_read_parquet,
    ),
    ReaderCase("methylation", "a data frame of 40", "", 100_000, make_frame_builder(BETAS), measure_to_parquet),
    ReaderCase("methylation", ".rds of 40", "betas.rds", 20_000, write_r_data, make_r_peer("readRDS")),
    ReaderCase("methylation", ".rda of 40", "betas.rda", 20_000, write_r_data, make_r_peer("load")),
    ReaderCase(
        "methylation",
        "4 files of Bismark's",
        "cov",
        1_000_000,
        make_directory_writer(BISMARK, 4, "S{}.cov"),
        HEADERLESS_PEER,
    ),
    ReaderCase(
        "methylation", "bedMethyl", "S1.bedmethyl", 500_000, make_tsv_writer(BEDMETHYL, header=False), HEADERLESS_PEER
    ),
    ReaderCase(
        "intensities",
        "long rows",
        "signals.tsv",
        1_000_000,
        make_tsv_writer(f"printf('cg%08d', i // 8) AS probe_id, 'S' || i % 8 AS sample_id, {SIGNALS}"),
        make_pandas_peer(),
    ),
    ReaderCase(
        "expression", "a matrix of 150 counts", "counts.tsv", 22_000, make_tsv_writer(COUNTS), make_pandas_peer()
    ),
    ReaderCase(
        "expression", "GCT of 150", "logs.gct", 22_000, make_tsv_writer(GCT, "#1.2\n{n}\t150\n"), make_pandas_peer(2)
    ),
    ReaderCase("expression", "a GDC download", "gdc", 600_000, write_gdc_download, make_pandas_peer(1, "*.counts.tsv")),
    ReaderCase(
        "expression",
        "8 files of Salmon's",
        "salmon",
        600_000,
        make_directory_writer(make_tsv_writer(SALMON), 8, "S{}.sf"),
        make_pandas_peer(),
    ),
    ReaderCase("expression spots", "4 files of Agilent's", "agilent", 100_000, AGILENT, make_pandas_peer()),
    ReaderCase("segments", ".seg", "cohort.seg", 300_000, make_tsv_writer(SEG), make_pandas_peer()),
    ReaderCase(
        "log-ratios",
        "a matrix of 20",
        "lrr.tsv",
        200_000,
        make_tsv_writer(f"chrom, pos, {make_sample_columns('signed(i, k)', 20)}"),
        make_pandas_peer(),
    ),
    ReaderCase(
        "log-ratios",
        "4 files of CNVkit's",
        "cnr",
        800_000,
        make_directory_writer(make_tsv_writer(CNR), 4, "S{}.cnr"),
        make_pandas_peer(),
    ),
    ReaderCase(
        "variants genotypes allele-counts",
        "a VCF of 100 samples",
        "cohort.vcf",
        20_000,
        write_cohort_vcf,
        measure_pysam_calls,
    ),
    ReaderCase("variants", "a VCF of a tumour and its normal", "pair.vcf", 100_000, PAIR, measure_pysam_calls),
    ReaderCase("variants", "a MAF of 36 columns", "calls.maf", 100_000, make_tsv_writer(MAF), make_pandas_peer()),
    ReaderCase(
        "genotypes",
        "a matrix of 100",
        "dosages.tsv",
        30_000,
        make_tsv_writer(f"{SITE}, {make_sample_columns('uniform_int(i, k, 3)', 100)}"),
        make_pandas_peer(),
    ),
    ReaderCase(
        "allele-counts", "a pileup", "S1.pileup", 500_000, make_tsv_writer(PILEUP, header=False), HEADERLESS_PEER
    ),
    ReaderCase(
        "allele-counts", "BAM", "S1.bam", 200_000, write_alignments, measure_samtools, {"snps": Path("snps.tsv")}
    ),
    ReaderCase(
        "genes", "GTF", "genes.gtf", 200_000, make_tsv_writer(f"{FEATURE}, {GTF}", header=False), HEADERLESS_PEER
    ),
    ReaderCase(
        "genes", "GFF3", "genes.gff3", 198_000, make_tsv_writer(f"{FEATURE}, {GFF3}", header=False), HEADERLESS_PEER
    ),
    ReaderCase(
        "regions",
        "BED",
        "peaks.bed",
        500_000,
        make_tsv_writer(f"{INTERVAL}, 'p' || i, uniform_int(i, 1, 999), '+'", "", False),
        HEADERLESS_PEER,
    ),
    ReaderCase(
        "regions",
        "bedGraph",
        "scores.bedgraph",
        1_000_000,
        make_tsv_writer(f"{INTERVAL}, signed(i, 1)", header=False),
        HEADERLESS_PEER,
    ),
    ReaderCase("regions", "bigWig", "scores.bw", 500_000, write_bigwig_scores, measure_oxbow),
    ReaderCase(
        "regions",
        "a VCF of sites",
        "sites.vcf",
        300_000,
        make_tsv_writer(RECORD, format_vcf_header(), False),
        measure_pysam_sites,
    ),
]


def prepare_input(case, directory, row_count):
    """Write the case's input in `directory`, and return it with its ingest options."""
    directory.mkdir()
    options = {name: directory / value if isinstance(value, Path) else value for name, value in case.options.items()}
    frame = case.write(directory / case.file_name, row_count)
    return (directory / case.file_name if case.file_name else frame), options


def time_case(run, case):
    row_count = run.select_by_size(2_640, case.row_count, 10 * case.row_count)
    warmup_source, warmup_options = prepare_input(case, run.directory / "small", 264)
    source, options = prepare_input(case, run.directory / "input", row_count)
    peer, seconds = case.peer(run, source)
    for kind in case.kinds.split():
        # The first ingest also loads the reader and its libraries.
        with Store(run.directory / "small" / kind) as store:
            store.ingest(kind, warmup_source, **warmup_options)
        with Store(run.directory / "input" / kind) as store:
            before = get_child_cpu_seconds()
            with run.time_block(f"ingest {kind}: {case.description}, {row_count:,} rows") as timing:
                store.ingest(kind, source, **options)
        timing.cpu += get_child_cpu_seconds() - before
        if seconds:
            timing.add_note(f"{timing.cpu / seconds:.1f}× the time of {peer} ({seconds:.2g} s)")
    for directory in ("small", "input"):
        shutil.rmtree(run.directory / directory)


@benchmark
def time_every_format(run):
    for case in CASES:
        time_case(run, case)
