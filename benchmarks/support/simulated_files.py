"""Simulated files in the formats that ingest reads. Each writer takes `path` and `row_count`."""

import gzip
import shutil
import zipfile

import duckdb
import numpy as np
import pandas as pd
from support.bigwig_files import write_bigwig

# For row i of n: deterministic random values, one stream per k, and sorted positions across the genome.
MACROS = """
CREATE MACRO uniform(i, k) AS hash(i * 1009 + k) % 1000003 / 1000003;
CREATE MACRO uniform_int(i, k, upper_bound) AS floor(uniform(i, k) * upper_bound)::BIGINT;
CREATE MACRO log_uniform(i, k, upper_bound) AS floor(pow(upper_bound, uniform(i, k)) - 1)::BIGINT;
CREATE MACRO signed(i, k) AS round(uniform(i, k) + uniform(i, k + 500) - 1, 4);
CREATE MACRO one_of(i, k, choices) AS choices[1 + uniform_int(i, k, len(choices))];
CREATE MACRO base(i, shift) AS ['A', 'C', 'G', 'T'][1 + (uniform_int(i, 7, 4) + shift) % 4];
CREATE MACRO chromosome(i, n) AS 'chr' || 1 + i * 22 // n;
CREATE MACRO site_position(i, n) AS 1 + i % (n // 22 + 1) * 100 + uniform_int(i, 8, 50);
"""
# The columns that a query can use: the row index `i`, `chrom` and `pos`.
ROWS = "(SELECT i, chromosome(i, {0}) AS chrom, site_position(i, {0}) AS pos FROM range({0}) _rows(i))"


def simulate_rows(columns, row_count):
    connection = duckdb.connect(config={"threads": 1})
    connection.execute(MACROS)
    return connection.sql(f"SELECT {columns} FROM {ROWS.format(row_count)}")


def make_tsv_writer(columns, preamble="", header=True):
    """Return a writer of the SQL `columns` as tab-separated text after `preamble`, in which {n} is the row count."""

    def write(path, row_count):
        body_path = path.with_name("rows")
        simulate_rows(columns, row_count).write_csv(str(body_path), sep="\t", header=header, quotechar="", na_rep="NA")
        with (
            gzip.open(path, "wb", 1) if path.suffix == ".gz" else path.open("wb") as file,
            body_path.open("rb") as body,
        ):
            file.write(preamble.replace("{n}", str(row_count)).encode())
            shutil.copyfileobj(body, file)
        body_path.unlink()

    return write


def make_sample_columns(expression, count, prefix="S"):
    """SQL for `count` columns of `expression`, in which `k` is replaced by a distinct integer per sample."""
    return ", ".join(f"{expression.replace('k', str(10 + index))} AS {prefix}{index:04}" for index in range(count))


def make_parquet_writer(columns):
    return lambda path, row_count: simulate_rows(columns, row_count).write_parquet(str(path))


def make_frame_builder(columns):
    return lambda path, row_count: simulate_rows(columns, row_count).df()


def make_directory_writer(write, count, name_template):
    """Return a writer of `count` per-sample files. Their contents are identical, which speeds up no reader."""

    def write_all(path, row_count):
        path.mkdir()
        write(first_path := path / name_template.format(0), row_count // count)
        for index in range(1, count):
            shutil.copy(first_path, path / name_template.format(index))

    return write_all


def write_gdc_download(path, row_count):
    """Write STAR counts in the layout of a GDC download, with its sample sheet."""
    counts = ", ".join(
        f"log_uniform(i, 1, 50000) AS {name}" for name in ("unstranded", "stranded_first", "stranded_second")
    )
    rates = ", ".join(f"round(uniform(i, 2) * 90, 4) AS {name}_unstranded" for name in ("tpm", "fpkm", "fpkm_uq"))
    names = "printf('ENSG%011d.4', i) AS gene_id, 'GENE' || i AS gene_name, 'protein_coding' AS gene_type"
    count = max(row_count // 60_000, 2)
    make_directory_writer(
        make_tsv_writer(f"{names}, {counts}, {rates}", "# gene-model: GENCODE v36\n"), count, "{}.counts.tsv"
    )(path, row_count)
    lines = [f"{index}\t{index}.counts.tsv\tTCGA-AA-{index:04}\tTCGA-AA-{index:04}-01A\n" for index in range(count)]
    (path / "gdc_sample_sheet.tsv").write_text("File ID\tFile Name\tCase ID\tSample ID\n" + "".join(lines))


def make_workbook_writer(columns):
    def write(path, row_count):
        rows = simulate_rows(columns, row_count)
        text_cell, number_cell = '<c t="inlineStr"><is><t>{}</t></is></c>', "<c><v>{}</v></c>"
        cells = (
            ((text_cell if isinstance(value, str) else number_cell).format(value) for value in row)
            for row in rows.fetchall()
        )
        body = "".join(f"<row>{''.join(row)}</row>" for row in [map(text_cell.format, rows.columns), *cells])
        namespace = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"
        relationship = '<Relationships><Relationship Id="r" Type="' + namespace + '/{}" Target="{}"/></Relationships>'
        sheets = f'<workbook xmlns:r="{namespace}"><sheets><sheet name="s" r:id="r"/></sheets></workbook>'
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
            archive.writestr("_rels/.rels", relationship.format("officeDocument", "xl/workbook.xml"))
            archive.writestr("xl/_rels/workbook.xml.rels", relationship.format("worksheet", "worksheets/s.xml"))
            archive.writestr("xl/workbook.xml", sheets)
            archive.writestr("xl/worksheets/s.xml", f"<worksheet><sheetData>{body}</sheetData></worksheet>")

    return write


def write_r_data(path, row_count):
    """Write an R data frame of β for 40 samples, as .rds or .rda according to the suffix of `path`."""
    import rdata

    betas = pd.DataFrame(np.random.default_rng(1).random((row_count, 40)), columns=[f"S{index}" for index in range(40)])
    betas.index = pd.Index([f"cg{index:08}" for index in range(row_count)], dtype=object)
    if path.suffix == ".rds":
        rdata.write_rds(path, betas, compression=None)
    else:
        rdata.write_rda(path, {"betas": betas}, compression=None)


def write_bigwig_scores(path, row_count):
    rows = simulate_rows("chrom, i * 10, i * 10 + 10, signed(i, 1)", row_count)
    lengths = {f"chr{number}": 10 * row_count for number in range(1, 23)}
    write_bigwig(path, lengths, rows.fetchall())


def write_cohort_vcf(path, row_count, sample_count=100):
    rng = np.random.default_rng(1)
    genotypes = [("0/0", 0)] * 8 + [("0/1", 14), ("1/1", 30)]
    cells = np.array([f"{gt}:{30 - alt},{alt}:30" for gt, alt in genotypes] + ["./."], object)
    with path.open("w") as file:
        file.write(format_vcf_header(*(f"S{index}" for index in range(sample_count))))
        for pos in range(1, row_count + 1):
            file.write(
                f"chr1\t{pos}\t.\tA\tG\t50\tPASS\t.\tGT:AD:DP\t" + "\t".join(rng.choice(cells, sample_count)) + "\n"
            )


def format_vcf_header(*names):
    keys = (("GT", 1, "String"), ("AD", "R", "Integer"), ("DP", 1, "Integer"), ("AF", "A", "Float"))
    lines = ["##fileformat=VCFv4.2", *(f"##contig=<ID=chr{number}>" for number in range(1, 23))]
    lines += [f'##FORMAT=<ID={key},Number={number},Type={kind},Description="">' for key, number, kind in keys]
    lines += [f'##INFO=<ID={key},Number=1,Type=Float,Description="">' for key in ("FS", "TLOD")]
    lines += ['##INFO=<ID=DP,Number=1,Type=Integer,Description="">', '##FILTER=<ID=weak_evidence,Description="">']
    columns = ["#CHROM", "POS", "ID", "REF", "ALT", "QUAL", "FILTER", "INFO", *["FORMAT"] * bool(names), *names]
    return "\n".join([*lines, "\t".join(columns), ""])


def write_alignments(path, row_count):
    """Write a BAM of 100-base reads at depth 20, and SNP lists with one site every 1,000 bases."""
    import pysam

    bases = "repeat(base(i, 0) || base(i, 1), 50), repeat('I', 100)"
    sam_header = f"@HD\tVN:1.6\tSO:coordinate\n@SQ\tSN:chr1\tLN:{5 * row_count + 100}\n"
    write_sam = make_tsv_writer(
        f"'r' || i, 0, 'chr1', 1 + 5 * i, 60, '100M', '*', 0, 0, {bases}", sam_header, header=False
    )
    write_sam(sam := path.with_suffix(".sam"), row_count)
    pysam.view("-1", "-o", str(path), str(sam), catch_stdout=False)
    pysam.index(str(path))
    sam.unlink()
    make_tsv_writer("'chr1' AS chrom, 1 + 1000 * i AS pos, 'A' AS ref, 'C' AS alt")(
        path.with_name("snps.tsv"), row_count // 200
    )
    make_tsv_writer("'chr1', 1 + 1000 * i", header=False)(path.with_name("sites.txt"), row_count // 200)
