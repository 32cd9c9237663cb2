"""Read counts with planted subtypes and BRCA1/2 signatures, synthetic centroids, and a few two-colour arrays."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from epiduck.demo import cohort
from epiduck.demo.imprinting_study import compute_expression_fold_changes
from epiduck.demo.study import Finding, IngestSpec, QueryRunner, Study, write_matrix, write_tsv

# Rows of the cohort's genes. Other studies plant their effects in other rows.
_INTRINSIC = np.arange(1, cohort.N_GENES, 7)[:40]
_SIGNATURES = {"BRCA1": np.arange(2, cohort.N_GENES, 7)[:30], "BRCA2": np.arange(3, cohort.N_GENES, 7)[:30]}
_CENTROIDS = (*cohort.SUBTYPES, "Normal")
# Each receptor's gene, and the fraction of each subtype that is positive.
_RECEPTORS = {
    "er": ("ESR1", (0.05, 0.25, 1, 1)),
    "pr": ("PGR", (0, 0.15, 0.9, 0.6)),
    "her2": ("ERBB2", (0, 0.9, 0.05, 0.1)),
}
_N_ARRAYS = 4


def write_inputs(directory: Path) -> Sequence[IngestSpec]:
    rng, sheet = np.random.default_rng(60), cohort.simulate_samples()
    ids, genes = sheet["sample_id"].to_pylist(), cohort.build_genes()["gene"].to_pylist()
    centroid_index = np.array([_CENTROIDS.index(name or "Normal") for name in sheet["subtype"].to_pylist()])
    is_tumour = centroid_index < len(cohort.SUBTYPES)

    centroids = rng.normal(0, 0.9, (len(_INTRINSIC), len(_CENTROIDS)))
    centroids -= centroids[:, :-1].mean(axis=1, keepdims=True)
    log2_expression = rng.normal(8, 1.5, (len(genes), 1)) + rng.normal(0, 0.45, (len(genes), len(ids)))
    log2_expression[_INTRINSIC] += centroids[:, centroid_index]
    for carrier, rows in _SIGNATURES.items():
        log2_expression[rows] += np.outer(rng.choice([-0.6, 0.6], len(rows)), np.asarray(sheet["germline"]) == carrier)
    for gene, folds in compute_expression_fold_changes().items():
        log2_expression[genes.index(gene)] += np.log2([folds[sample] for sample in ids])

    receptor_columns = {"sample_id": ids}
    for receptor, (gene, positive_fractions) in _RECEPTORS.items():
        positive = rng.random(len(ids)) < np.array([*positive_fractions, 0])[centroid_index]
        log2_expression = np.vstack(
            [log2_expression, np.where(is_tumour, 6 + 4 * positive, 8) + rng.normal(0, 0.7, len(ids))]
        )
        genes.append(gene)
        receptor_columns[receptor] = pa.array(np.where(positive, "positive", "negative"), mask=~is_tumour)

    counts = rng.poisson(2**log2_expression * rng.uniform(0.5, 2, len(ids)))
    table = {"gene": np.array(genes)[_INTRINSIC], **dict(zip(_CENTROIDS, centroids.round(4).T, strict=True))}
    array_sample_indices = np.flatnonzero(is_tumour)[:_N_ARRAYS]
    spots = _simulate_spots(
        rng,
        genes,
        np.array(ids)[array_sample_indices],
        log2_expression[:, array_sample_indices],
        log2_expression.mean(axis=1),
    )
    return [
        IngestSpec("samples", [write_tsv(directory / "receptors.tsv", receptor_columns)]),
        IngestSpec("expression", [write_matrix(directory / "counts.tsv", {"gene": genes}, ids, counts)]),
        IngestSpec("table", [write_tsv(directory / "centroids.tsv", table)], {"table": "centroids"}),
        IngestSpec("spots", [write_tsv(directory / "spots.tsv", spots)]),
    ]


def _simulate_spots(
    rng: np.random.Generator, genes: list[str], ids: np.ndarray, log2_expression: np.ndarray, reference_pool: np.ndarray
) -> dict[str, Any]:
    """Two spots of one probe for each gene. The red dye is weaker in dim spots."""
    array, spot_index = np.divmod(np.arange(len(ids) * 2 * len(genes)), 2 * len(genes))
    gene, background = spot_index // 2, rng.normal(80, 4, (2, len(spot_index)))
    signal = 4 * 2 ** np.array([1.1 * log2_expression[gene, array] - 1, reference_pool[gene]])
    red, green = signal * rng.lognormal(0, 0.05, signal.shape) + background + rng.normal(0, 8, signal.shape)
    return {
        "sample_id": ids[array],
        "spot": spot_index + 1,
        "probe_id": [f"A_{gene_index + 1:04}" for gene_index in gene],
        "gene": np.array(genes)[gene],
        "red": red.round(1),
        "green": green.round(1),
        "red_background": background[0].round(1),
        "green_background": background[1].round(1),
        "is_control": np.zeros(len(spot_index), bool),
    }


def compute_findings(run_query: QueryRunner) -> Sequence[Finding]:
    [(correct_count, n_tumours)] = run_query(
        "SELECT count_if(s.subtype = samples.subtype), count(*) FROM subtypes s JOIN samples USING (sample_id)"
    )
    findings = [Finding("Intrinsic subtypes", f"{correct_count} of {n_tumours} tumours get their planted subtype")]
    for carrier, subtype, true_positive_count, carrier_count, false_positive_count, sporadic_count in run_query(
        """
        SELECT carrier, subtype, count_if(predicted AND is_case), count_if(is_case),
            count_if(predicted AND NOT is_case), count_if(NOT is_case)
        FROM brcaness
        WHERE scope = 'within subtype' AND carrier || ' ' || subtype IN ('BRCA1 Basal', 'BRCA2 LumB')
        GROUP BY ALL ORDER BY ALL"""
    ):
        answer = (
            f"{true_positive_count} of {carrier_count} planted carriers found; "
            f"{false_positive_count} of {sporadic_count} sporadic tumours mistaken for one"
        )
        findings.append(Finding(f"{carrier} status among {subtype} tumours", answer))
    return findings


STUDY = Study(
    "Subtypes and BRCA1/2 status (Larsen et al. 2013)", write_inputs, compute_findings, ("subtypes", "brcaness")
)
