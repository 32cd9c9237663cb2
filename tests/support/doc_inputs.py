"""The input files and stores that the manual's shell, console and Python examples name."""

import gzip
import hashlib
import shutil

import pandas as pd
import rdata
from support.bigwig_files import write_bigwig
from support.idat_data import simulate_design, simulate_scan, write_manifest, write_pair

from epiduck.demo.runner import get_files_directory

_VCF_HEADER = "##fileformat=VCFv4.2\n##reference=GRCh38\n#CHROM|POS|ID|REF|ALT|QUAL|FILTER|INFO"
_GENE_ATTRIBUTES = 'gene_id "G1"; gene_name "GENE1"; gene_type "protein_coding";'
_GTF = f"""##description: annotation of the human genome (GRCh38)
chr1|test|gene|1|900|.|+|.|{_GENE_ATTRIBUTES}
chr1|test|exon|1|300|.|+|.|{_GENE_ATTRIBUTES} transcript_id "T1";"""
_DBSNP_VCF = f"{_VCF_HEADER}\nchr1|100|rs1|A|G|.|.|."


def read_demo_input(demo_path, name):
    return pd.read_csv(get_files_directory(demo_path) / "inputs" / name, sep="\t", dtype=str)


def write_tab_separated(path, text):
    """Write `text` with each `|` replaced by a tab, compressed if `path` ends in .gz."""
    path.parent.mkdir(parents=True, exist_ok=True)
    content = f"{text}\n".replace("|", "\t").encode()
    path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)
    return path


def _write_methylation_study(directory, demo_path):
    read_demo_input(demo_path, "samples.tsv").to_csv(directory / "sheet.csv", index=False)
    betas = read_demo_input(demo_path, "betas.tsv")
    betas.to_csv(directory / "betas.tsv.gz", sep="\t", index=False, compression={"method": "gzip", "compresslevel": 1})


def _write_readme_inputs(directory, demo_path):
    _write_methylation_study(directory, demo_path)
    (directory / "counts").mkdir()
    for sample_id, counts in read_demo_input(demo_path, "allele_counts.tsv").groupby("sample_id"):
        counts.to_csv(directory / f"counts/{sample_id}.tsv", sep="\t", index=False)


def _write_array_inputs(directory, demo_path):
    probes, controls = simulate_design(1500)
    write_manifest(directory / "humanmethylation450_15017482_v1-2.csv", probes, controls)
    write_pair(directory / "scans", "200000000001_R01C01", simulate_scan(probes, controls, 0)[0])


def _write_cell_reference(directory, demo_path):
    reference = pd.DataFrame({"Epi": [0.1, 0.9], "Fib": [0.8, 0.2]}, index=pd.Index(["cg1", "cg2"], dtype=object))
    rdata.write_rda(directory / "centEpiFibFatIC.m.rda", {"centEpiFibFatIC.m": reference})


def _copy_demo_store(directory, demo_path):
    shutil.copytree(demo_path, directory / "study")


def _write_downloads(directory, demo_path):
    name = "a.methylation_array.sesame.level3betas.txt"
    content = write_tab_separated(directory / "gdc_download/id1" / name, "cg00000001|0.5\ncg00000002|0.25").read_bytes()
    write_tab_separated(
        directory / "gdc_sample_sheet.tsv",
        "File ID|File Name|Data Type|Case ID|Sample ID|Sample Type\n"
        f"id1|{name}|Methylation Beta Value|TCGA-AA-0001|TCGA-AA-0001-01A|Primary Tumor",
    )
    write_tab_separated(
        directory / "gdc_manifest.txt",
        f"id|filename|md5|size|state\nid1|{name}|{hashlib.md5(content).hexdigest()}|{len(content)}|released",
    )
    write_tab_separated(
        directory / "GSE00000_series_matrix.txt.gz",
        '!Series_title|"A series"\n!Sample_title|"first"\n!Sample_geo_accession|"GSM1"\n'
        '!Sample_characteristics_ch1|"tissue: normal"\n!series_matrix_table_begin\n'
        '"ID_REF"|"GSM1"\n"cg00000001"|0.75\n"cg00000002"|0.5\n!series_matrix_table_end',
    )


def _write_imprinting_inputs(directory, demo_path):
    for demo_name, name in [("samples.tsv", "sheet.tsv"), ("allele_counts.tsv", "counts.tsv.gz")]:
        read_demo_input(demo_path, demo_name).to_csv(directory / name, sep="\t", index=False)


def _write_conservation(path):
    write_bigwig(path, {"chr1": 248_956_422}, [("chr1", 0, 200, 1.5), ("chr1", 500, 600, -0.5)])


def _write_interval_inputs(directory, demo_path):
    write_tab_separated(directory / "gencode.v44.annotation.gtf.gz", _GTF)
    write_tab_separated(directory / "lncipedia.bed", "chr1|0|900|lnc-A:1|0|+|0|0|0|2|100,100|0,800")
    write_tab_separated(directory / "H3K4me3.narrowPeak", "chr1|50|250|peak1|900|.|7.5|9.1|6.2|100")
    write_tab_separated(directory / "dbsnp.vcf.gz", _DBSNP_VCF)
    write_tab_separated(directory / "exons.bed", "chr1|0|300")
    _write_conservation(directory / "hg38.phyloP100way.bw")


def _write_variant_inputs(directory, demo_path):
    record = "chr1|100|.|A|G|.|PASS|.|GT:AD|0/1:30,20"
    write_tab_separated(directory / "pairs/T1.vcf", f"{_VCF_HEADER}|FORMAT|T1|NORMAL\n{record}|0/0:40,0")
    write_tab_separated(directory / "tumour_only/T2.vcf", f"{_VCF_HEADER}|FORMAT|T2\n{record}")
    write_tab_separated(directory / "dbsnp.vcf.gz", _DBSNP_VCF)
    write_tab_separated(directory / "targets.bed", "chr1|0|300")
    write_tab_separated(directory / "gencode.gtf.gz", _GTF)
    _write_conservation(directory / "phyloP.bw")


def _write_caller_inputs(directory, demo_path):
    _write_variant_inputs(directory, demo_path)
    _write_downloads(directory, demo_path)
    study = directory / "brca_tcga"
    write_tab_separated(study / "meta_study.txt", "type_of_cancer: brca\ncancer_study_identifier: brca_tcga")
    write_tab_separated(
        study / "meta_cna.txt",
        "genetic_alteration_type: COPY_NUMBER_ALTERATION\ndatatype: DISCRETE\ndata_filename: data_cna.txt",
    )
    write_tab_separated(study / "data_cna.txt", "Hugo_Symbol|S1|S2\nERBB2|2|0")


# Each function takes the example's working directory and the path of the demo store.
INPUT_WRITER_BY_PAGE = {
    "README.md": _write_readme_inputs,
    "arrays.md": _write_array_inputs,
    "callers.md": _write_caller_inputs,
    "cell-types.md": _write_cell_reference,
    "figures.md": _copy_demo_store,
    "formats.md": _write_downloads,
    "imprinting.md": _write_imprinting_inputs,
    "intervals.md": _write_interval_inputs,
    "using.md": _write_methylation_study,
    "variants.md": _write_variant_inputs,
}
