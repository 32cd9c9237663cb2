"""Variant calls of the tumours, some with a matched normal, and a lincRNA that mutates far more than the rest."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from epiduck.demo import cohort
from epiduck.demo.study import Finding, IngestSpec, QueryRunner, Study, write_tsv

N_MATCHED, N_WITH_RNA = 60, 12
N_POLYMORPHISMS, N_PRIVATE, N_SOMATIC = 500, 4, 36
HOTSPOT_GENE = "GENE250"
# Each gene has three exons, at these offsets from its start.
_EXON_STARTS, _EXON_BP = np.array([0, 30_000, 58_000]), 2_000
# Conservation is constant over blocks of this length, and mutations favour blocks where it is low.
_BLOCK_BP = 250
_BASES = np.array(list("ACGT"))


@cache
def simulate_conservation_blocks() -> pa.Table:
    genes = cohort.build_genes()
    offsets = (_EXON_STARTS[:, None] + np.arange(0, _EXON_BP, _BLOCK_BP)).ravel()
    block_genes = genes.take(np.repeat(np.arange(len(genes)), len(offsets)))
    start = block_genes["start_pos"].to_numpy() + np.tile(offsets, len(genes))
    score = np.random.default_rng(70).normal(0.5, 1.5, len(start)).round(2)
    return (
        block_genes.select(["gene", "chrom", "biotype"]).append_column("start", [start]).append_column("score", [score])
    )


def _sample_sites(rng: np.random.Generator, count: int, weights: np.ndarray) -> dict[str, np.ndarray]:
    block = rng.choice(len(weights), count, p=weights / weights.sum())
    pos = simulate_conservation_blocks()["start"].to_numpy()[block] + rng.integers(0, _BLOCK_BP, count)
    ref = pos * 7 // 3 % 4
    alt = (ref + rng.choice([2, 1, 3], count, p=[0.6, 0.2, 0.2])) % 4
    return {
        "chrom": np.asarray(simulate_conservation_blocks()["chrom"])[block],
        "pos": pos,
        "ref": _BASES[ref],
        "alt": _BASES[alt],
    }


@cache
def simulate_calls() -> pa.Table:
    """Every call with its true status, and whether dbSNP lists it."""
    rng = np.random.default_rng(71)
    sheet = cohort.simulate_samples()
    tumours = np.asarray(sheet.filter(pc.equal(sheet["tissue"], "tumour"))["sample_id"])
    germline_weights = np.where(np.asarray(simulate_conservation_blocks()["biotype"]) == "lincRNA", 9.0, 1.0)
    somatic_weights = germline_weights * np.exp(-0.7 * simulate_conservation_blocks()["score"].to_numpy())
    somatic_weights[np.asarray(simulate_conservation_blocks()["gene"]) == HOTSPOT_GENE] *= 12
    purity = rng.uniform(0.35, 0.85, len(tumours))

    def build_calls(
        sites: dict[str, np.ndarray], patient_index: np.ndarray, vaf: np.ndarray, somatic: bool, known: Any
    ) -> pa.Table:
        depth = 20 + rng.poisson(60, len(patient_index))
        alt = np.maximum(rng.binomial(depth, vaf), 3)
        counts = {"ref_count": depth - alt, "alt_count": alt, "somatic": np.full(len(patient_index), somatic)}
        return pa.table(
            {"sample_id": tumours[patient_index], **sites, **counts, "dbsnp": known, "patient": patient_index}
        )

    common = _sample_sites(rng, N_POLYMORPHISMS, germline_weights)
    dosage = rng.binomial(2, rng.beta(0.4, 5, (N_POLYMORPHISMS, 1)), (N_POLYMORPHISMS, len(tumours)))
    site, patient_index = np.nonzero(dosage)
    in_dbsnp = rng.random(N_POLYMORPHISMS) < 0.95
    polymorphic_sites = {name: values[site] for name, values in common.items()}
    groups = [
        build_calls(
            polymorphic_sites,
            patient_index,
            np.where(dosage[site, patient_index] == 2, 0.99, 0.5),
            False,
            in_dbsnp[site],
        )
    ]
    patient_index = np.repeat(np.arange(len(tumours)), N_PRIVATE)
    groups.append(
        build_calls(
            _sample_sites(rng, len(patient_index), germline_weights),
            patient_index,
            np.full(len(patient_index), 0.5),
            False,
            rng.random(len(patient_index)) < 0.3,
        )
    )
    patient_index = np.repeat(np.arange(len(tumours)), N_SOMATIC)
    vaf = purity[patient_index] / 2 * rng.choice([1, 0.5], len(patient_index))
    groups.append(
        build_calls(
            _sample_sites(rng, len(patient_index), somatic_weights),
            patient_index,
            vaf,
            True,
            rng.random(len(patient_index)) < 0.02,
        )
    )
    table = pa.concat_tables(groups)
    keys = np.array([f"{row['sample_id']} {row['chrom']} {row['pos']}" for row in table.select([0, 1, 2]).to_pylist()])
    return table.take(np.unique(keys, return_index=True)[1])


def _write_genes(path: Path) -> Path:
    lines = []
    for gene in cohort.build_genes().to_pylist():
        name, start = gene["gene"], gene["start_pos"]
        attributes = f'gene_id "{name}"; gene_name "{name}"; gene_type "{gene["biotype"]}";'
        spans = [("gene", start, gene["end_pos"], attributes)]
        for exon_start in start + _EXON_STARTS:
            spans.append(("exon", exon_start, exon_start + _EXON_BP - 1, f'{attributes} transcript_id "{name}-201";'))
        lines += [
            f"{gene['chrom']}\tdemo\t{kind}\t{span_start}\t{span_end}\t.\t{gene['strand']}\t.\t{span_attributes}\n"
            for kind, span_start, span_end, span_attributes in spans
        ]
    path.write_text("".join(lines))
    return path


def _write_bed(path: Path, chrom: Any, start_pos: Any, length: int, *extra_columns: Any) -> Path:
    start = np.asarray(start_pos) - 1
    rows = zip(np.asarray(chrom), start, start + length, *map(np.asarray, extra_columns), strict=True)
    path.write_text("".join("\t".join(map(str, row)) + "\n" for row in rows))
    return path


def _simulate_rna_calls(exome: pa.Table) -> pa.Table:
    """Return RNA calls: 80% of the first patients' exome variants, plus RNA-editing sites absent from the exome."""
    rng = np.random.default_rng(72)
    exome = exome.filter(pc.less(exome["patient"], N_WITH_RNA))
    expressed = exome.filter(rng.random(len(exome)) < 0.8).select(range(7))
    edited = expressed.take(rng.choice(len(expressed), len(expressed) // 5, replace=False)).to_pydict()
    forward = np.asarray(cohort.build_genes()["strand"])[np.asarray(edited["pos"]) // 400_000] == "+"
    edited |= {
        "pos": np.asarray(edited["pos"]) + 101,
        "ref": np.where(forward, "A", "T"),
        "alt": np.where(forward, "G", "C"),
    }
    return pa.concat_tables([expressed, pa.table(edited)])


def write_inputs(directory: Path) -> Sequence[IngestSpec]:
    table, scored, build = simulate_calls(), simulate_conservation_blocks(), {"build": cohort.BUILD}
    label = pc.if_else(pc.less(table["patient"], N_MATCHED), table["somatic"], None)
    known = table.filter(table["dbsnp"]).group_by(["chrom", "pos"], use_threads=False).aggregate([])
    marked = scored.filter(np.random.default_rng(73).random(len(scored)) < 0.2)
    tracks = [
        _write_bed(directory / "dbsnp.bed", known["chrom"], known["pos"], 1),
        _write_bed(directory / "conservation.bedGraph", scored["chrom"], scored["start"], _BLOCK_BP, scored["score"]),
        _write_bed(directory / "H3K4me3.bed", marked["chrom"], marked["start"], _BLOCK_BP),
    ]
    exomes = write_tsv(directory / "variants.tsv", table.select(range(7)).append_column("somatic", label))
    return [
        IngestSpec("genes", [_write_genes(directory / "genes.gtf")], build),
        IngestSpec("regions", tracks, build),
        IngestSpec("variants", [exomes], build),
        IngestSpec(
            "variants",
            [write_tsv(directory / "rna_variants.tsv", _simulate_rna_calls(table))],
            build | {"table": "rna_variants"},
        ),
    ]


def compute_findings(run_query: QueryRunner) -> Sequence[Finding]:
    truth = {(row["sample_id"], row["chrom"], row["pos"]): row["somatic"] for row in simulate_calls().to_pylist()}
    unmatched = run_query("SELECT sample_id, chrom, pos, status FROM somatic_calls WHERE somatic IS NULL")
    planted = sum(truth[row[:3]] for row in unmatched)
    called = [truth[row[:3]] for row in unmatched if row[3] == "somatic"]
    [(chrom, start, end, gene)] = run_query("""
        WITH top AS (FROM lincrna_mutation_density WHERE rank = 1)
        SELECT DISTINCT chrom, start_pos, end_pos, gene FROM interval_overlaps('top', 'lincrna_exons')""")
    return [
        Finding(
            "Somatic variants in tumours with no matched normal",
            f"{sum(called):,} of {planted:,} planted were confident calls, and {called.count(False)} others",
        ),
        Finding("The most mutated lincRNA", f"{gene}, in {chrom}:{start:,}-{end:,} (planted: {HOTSPOT_GENE})"),
    ]


STUDY = Study(
    "Somatic variants and lincRNAs", write_inputs, compute_findings, ("somatic_calls", "lincrna_mutation_density")
)
