"""Ingest, from the command line: one large matrix, and many files of one sample each."""

import os
import subprocess
import sys
import time

import numpy as np
import pyarrow as pa
from harness import benchmark
from pyarrow import csv

TSV_OPTIONS = csv.WriteOptions(delimiter="\t", quoting_style="none", quoting_header="none")
READ_ONLY_SCRIPT = """import sys
from pyarrow import csv
csv.read_csv(sys.argv[1], parse_options=csv.ParseOptions(delimiter="\\t"))"""


def write_betas(path, probe_count, sample_count):
    rng, writer = np.random.default_rng(1), None
    for start in range(0, probe_count, 50_000):
        ids = [f"cg{number:08}" for number in range(start, min(start + 50_000, probe_count))]
        betas = rng.beta(0.6, 0.6, (sample_count, len(ids))).round(4)
        columns = {
            f"S{index:04}": pa.array(values, mask=rng.random(len(ids)) < 0.002) for index, values in enumerate(betas)
        }
        block = pa.table({"probe_id": ids, **columns})
        writer = writer or csv.CSVWriter(path, block.schema, write_options=TSV_OPTIONS)
        writer.write_table(block)
    writer.close()


def write_allele_counts(directory, sample_count, site_count, site_fraction=0.8):
    """Each sample has a random `site_fraction` of a common set of sites, in genomic order."""
    rng, total = np.random.default_rng(2), int(site_count / site_fraction)
    bases, ref = np.array(list("ACGT")), rng.integers(0, 4, total)
    all_sites = pa.table(
        {
            "contig": np.char.add("chr", (np.arange(total) * 22 // total + 1).astype(str)),
            "position": np.cumsum(rng.integers(1, 400, total)),
            "refAllele": bases[ref],
            "altAllele": bases[(ref + rng.integers(1, 4, total)) % 4],
        }
    )
    directory.mkdir()
    for sample in range(sample_count):
        rows = all_sites.take(np.sort(rng.permutation(total)[:site_count]))
        for name in ("refCount", "altCount"):
            rows = rows.append_column(name, pa.array(rng.geometric(0.05, site_count) - 1))
        csv.write_csv(rows, directory / f"S{sample:04}.tsv", TSV_OPTIONS)


@benchmark
def time_matrix(run):
    """The target is 1.5 times the wall time of pyarrow's reader alone, in under 1 GB."""
    probe_count, sample_count = run.select_by_size((2_000, 12), (485_000, 92), (935_000, 480))
    path = run.directory / "beta.tsv"
    write_betas(path, probe_count, sample_count)
    os.sync()
    start = time.perf_counter()
    subprocess.run([sys.executable, "-c", READ_ONLY_SCRIPT, path], check=True)
    read_seconds = time.perf_counter() - start
    timing = run.time_command(
        f"ingest {probe_count:,} × {sample_count} β", "ingest", run.directory / "store", "methylation", path
    )
    timing.add_note(
        f"{timing.wall / read_seconds:.2f}× the wall time of a script that only reads it with pyarrow "
        f"({read_seconds:.2f} s)"
    )
    with run.open_store("api") as store:
        with run.time_block("the same in a running process") as timing:
            store.ingest("methylation", path)
        start = time.perf_counter()
        csv.read_csv(path, parse_options=csv.ParseOptions(delimiter="\t"))
        read_seconds = time.perf_counter() - start
    timing.add_note(f"{timing.wall / read_seconds:.2f}× the wall time of pyarrow's read_csv ({read_seconds:.2f} s)")


@benchmark
def time_files_of_allele_counts(run):
    """The target is 90 s and 2 GB."""
    sample_count, site_count = run.select_by_size((6, 2_000), (600, 200_000), (2_000, 600_000))
    write_allele_counts(run.directory / "counts", sample_count, site_count)
    name = f"ingest {sample_count:,} files of {site_count:,} allele counts"
    run.time_command(name, "ingest", run.directory / "store", "allele-counts", run.directory / "counts")
