"""Families with heritable methylation marks, two of which raise risk, and matched pairs for replication."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

from epiduck.demo import cohort
from epiduck.demo.families import simulate_paper_design
from epiduck.demo.study import Finding, IngestSpec, QueryRunner, Study, write_matrix, write_tsv
from epiduck.genomics.assays import convert_m_to_beta

# Zero-based probe indices. All are autosomal, and none is near a SNP.
HERITABLE = np.arange(7, 5_600, 140)
RISK = HERITABLE[:2]
# Bimodal, but not inherited.
DECOYS = HERITABLE + 35
N_PAIRS = 300


def write_inputs(directory: Path) -> Sequence[IngestSpec]:
    rng, probes = np.random.default_rng(4), cohort.build_probes()
    families, typed = simulate_paper_design(rng)
    shifted = np.zeros((cohort.N_PROBES, len(families)))
    shifted[HERITABLE] = families.simulate_carriers(len(HERITABLE), 0.7, rng)
    shifted[DECOYS] = rng.random((len(DECOYS), len(families))) < 0.3
    # Half of the probes near a SNP measure its genotype.
    artefacts = np.flatnonzero(np.asarray(probes["snp_distance"]) <= 10)[::2]
    shifted[artefacts] = families.drop_alleles(rng.random((len(artefacts), len(families))) < 0.15, rng)
    affected, age = families.simulate_disease(
        3 * shifted[RISK].max(axis=0) + 0.3 * families.simulate_polygenic_scores(1, rng)[0] - 1.2, rng
    )
    level = np.where(shifted.any(axis=1), -2.5, rng.uniform(-4, 4, cohort.N_PROBES))[:, None]
    m_values = level + 2.5 * shifted[:, typed] + rng.normal(0, 0.35, (cohort.N_PROBES, len(typed)))
    inactivated = (np.asarray(probes["chrom"]) == "chrX") & (np.arange(cohort.N_PROBES) % 35 >= 21)
    m_values[inactivated] += np.where(families.female[typed], -0.3, -4.2) - level[inactivated]
    m_values[rng.random(m_values.shape) < 0.002] = np.nan
    table = families.to_table(affected=affected.astype(int), age=age)
    members = table.take(typed)
    samples = [f"{person}-B" for person in families.ids[typed]]
    sheet = {"sample_id": samples, "subject_id": members["individual_id"], "sex": members["sex"]}
    beta = convert_m_to_beta(m_values).round(3)
    return [
        IngestSpec("pedigree", [write_tsv(directory / "pedigree.tsv", table)]),
        IngestSpec("samples", [write_tsv(directory / "family_samples.tsv", sheet)]),
        IngestSpec(
            "methylation",
            [write_matrix(directory / "family_beta.tsv", {"probe_id": probes["probe_id"]}, samples, beta)],
        ),
        *_write_matched_pairs(directory, rng),
    ]


def _write_matched_pairs(directory: Path, rng: np.random.Generator) -> Sequence[IngestSpec]:
    """A nearby variant sets each mark. The first raises the risk of any tumour, the second of ER-positive ones."""
    marks = cohort.build_probes().take(HERITABLE[:6])
    alleles = rng.binomial(2, 0.3, (len(marks), N_PAIRS, 2))
    positive = rng.random(N_PAIRS) < 0.65
    liability = 0.7 * alleles[0] + 1.0 * alleles[1] * positive[:, None] + rng.gumbel(size=(N_PAIRS, 2))
    is_case, alleles = (liability == liability.max(axis=1, keepdims=True)).ravel(), alleles.reshape(len(marks), -1)
    samples = [f"R{index + 1:03}" for index in range(2 * N_PAIRS)]
    sheet = {
        "sample_id": samples,
        "status": np.where(is_case, "case", "control"),
        "pair": np.arange(2 * N_PAIRS) // 2 + 1,
        "er_status": pa.array(np.where(positive, "positive", "negative").repeat(2), mask=~is_case),
        "bmi": rng.normal(26, 4, 2 * N_PAIRS).round(1),
    }
    beta = convert_m_to_beta(2.5 * (alleles - 1) + rng.normal(0, 0.35, alleles.shape)).round(3)
    mark, sample = np.indices(alleles.shape).reshape(2, -1)
    genotypes = {"sample_id": np.take(samples, sample), "chrom": marks["chrom"].take(mark)}
    genotypes |= {"pos": np.asarray(marks["pos"])[mark] + 200, "ref": ["C"] * len(mark), "alt": ["T"] * len(mark)}
    return [
        IngestSpec("table", [write_tsv(directory / "pairs.tsv", sheet)], {"table": "pairs"}),
        IngestSpec(
            "methylation",
            [write_matrix(directory / "pair_beta.tsv", {"probe_id": marks["probe_id"]}, samples, beta)],
            {"table": "pair_methylation"},
        ),
        IngestSpec(
            "genotypes",
            [write_tsv(directory / "pair_genotypes.tsv", genotypes | {"dosage": alleles.ravel()})],
            {"table": "pair_genotypes", "build": cohort.BUILD},
        ),
    ]


def compute_findings(run_query: QueryRunner) -> Sequence[Finding]:
    def format_recovery(sql: str, planted: np.ndarray) -> str:
        detected, truth = (
            {probe for (probe,) in run_query(sql)},
            set(cohort.build_probes()["probe_id"].take(planted).to_pylist()),
        )
        return f"{len(detected & truth)} of {len(truth)} planted marks, and {len(detected - truth)} others"

    replicated = """
        SELECT probe_id FROM mark_replication(
            'status', 'case', 'control', 'pair', marks := 'heritable_risk_marks',
            sheet := 'pairs', source := 'pair_methylation'
        ) WHERE p_value < 0.05"""
    heritable = "SELECT probe_id FROM top_heritable_marks WHERE delta_l > 20"
    return [
        Finding("Heritable (Δl above 20)", format_recovery(heritable, HERITABLE)),
        Finding(
            "Associated with disease in the families",
            format_recovery("SELECT probe_id FROM heritable_risk_marks", RISK),
        ),
        Finding("Replicated in matched pairs", format_recovery(replicated, RISK)),
    ]


STUDY = Study("Heritable methylation", write_inputs, compute_findings, ("top_heritable_marks", "heritable_risk_marks"))
