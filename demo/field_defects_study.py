"""Breast methylation: mixtures of four cell types, with defects in adjacent tissue that grow in the matched tumour."""

from pathlib import Path

import numpy as np

from epiduck.demo import cohort
from epiduck.demo.imprinting_study import IMPRINTED_GENES
from epiduck.demo.study import Finding, IngestSpec, QueryRunner, Study, write_matrix, write_tsv

CELL_TYPES = ("epithelial", "fibroblast", "fat", "immune")
# Planted probes are selected by their index modulo 35, which distributes them over the genome.
_IMPRINTED = np.isin(np.asarray(cohort.build_probes()["gene"].fill_null("")), IMPRINTED_GENES)
_CANDIDATE_INDICES = np.flatnonzero(~_IMPRINTED)
DEFECTS = _CANDIDATE_INDICES[_CANDIDATE_INDICES % 35 == 3]
MARKERS = _CANDIDATE_INDICES[_CANDIDATE_INDICES % 35 == 11]
TUMOUR_CHANGES = _CANDIDATE_INDICES[_CANDIDATE_INDICES % 35 == 20]
_INACTIVATED = _CANDIDATE_INDICES[
    (_CANDIDATE_INDICES % 35 > 20) & (np.asarray(cohort.build_probes()["chrom"])[_CANDIDATE_INDICES] == "chrX")
]
N_PURIFIED = 6


def simulate_cell_fractions() -> np.ndarray:
    """Samples × cell types. Adjacent tissue has the composition of normal tissue; tumours are mostly epithelial."""
    rng = np.random.default_rng(50)
    tissues = cohort.simulate_samples()["tissue"].to_pylist()
    return np.array([rng.dirichlet([16, 3, 1, 3] if tissue == "tumour" else [6, 3, 6, 2]) for tissue in tissues])


def _simulate_cell_profiles() -> np.ndarray:
    """β of probes × cell types. A marker differs in one type. Imprinted genes and parts of X are half methylated."""
    rng = np.random.default_rng(51)
    level = np.where(rng.random(cohort.N_PROBES) < 0.45, -2.3, 1.8) + rng.normal(0, 0.5, cohort.N_PROBES)
    level[_IMPRINTED] = 0
    level[_INACTIVATED] = -0.2
    logits = np.repeat(level[:, None], len(CELL_TYPES), axis=1)
    logits[MARKERS, np.arange(len(MARKERS)) % len(CELL_TYPES)] *= -1
    return np.asarray(1 / (1 + np.exp(-logits)))


def _add_measurement_noise(beta: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    odds = beta / (1 - beta) * np.exp(rng.normal(0, 0.15, beta.shape))
    return np.where(rng.random(beta.shape) < 0.002, np.nan, np.round(odds / (1 + odds), 4))


def _simulate_tissue_betas() -> np.ndarray:
    rng = np.random.default_rng(52)
    sheet = cohort.simulate_samples()
    tissue = np.asarray(sheet["tissue"])
    subject = np.unique(np.asarray(sheet["subject_id"]), return_inverse=True)[1]
    beta = _simulate_cell_profiles() @ simulate_cell_fractions().T
    defect_beta = np.where(beta.mean(axis=1, keepdims=True) < 0.5, 0.95, 0.05)
    # Each subject has private defects, in a minority of adjacent cells and in most tumour cells.
    # A fifth of the patients have none in their adjacent tissue, so the risk score is good but not perfect.
    shape = (len(DEFECTS), subject.max() + 1)
    defect_rate = rng.uniform(0.08, 0.4, shape[1]) * (rng.random(shape[1]) > 0.2)
    has_defect = (rng.random(shape) < defect_rate)[:, subject]
    has_tumour_only_defect = rng.random(has_defect.shape) < 0.15
    adjacent_fraction, tumour_fraction = (
        rng.uniform(0.12, 0.35, has_defect.shape),
        rng.uniform(0.45, 0.8, has_defect.shape),
    )
    cell_fraction = (
        has_defect * (tissue == "adjacent") * adjacent_fraction
        + (has_defect | has_tumour_only_defect) * (tissue == "tumour") * tumour_fraction
    )
    beta[DEFECTS] += cell_fraction * (defect_beta - beta)[DEFECTS]
    purity = rng.uniform(0.25, 0.6, len(tissue)) * (tissue == "tumour")
    beta[TUMOUR_CHANGES] += purity * (defect_beta - beta)[TUMOUR_CHANGES]
    return _add_measurement_noise(beta, rng)


def write_inputs(directory: Path) -> list[IngestSpec]:
    keys = {"probe_id": cohort.build_probes()["probe_id"]}
    betas = write_matrix(
        directory / "betas.tsv", keys, cohort.simulate_samples()["sample_id"].to_pylist(), _simulate_tissue_betas()
    )
    markers = {"probe_id": keys["probe_id"].take(MARKERS)}
    reference = write_matrix(
        directory / "cell_reference.tsv", markers, CELL_TYPES, _simulate_cell_profiles()[MARKERS].round(4)
    )
    cell_type = np.repeat(CELL_TYPES, N_PURIFIED)
    ids = [f"{name}-{index % N_PURIFIED + 1}" for index, name in enumerate(cell_type)]
    purified_betas = _add_measurement_noise(
        np.repeat(_simulate_cell_profiles(), N_PURIFIED, axis=1), np.random.default_rng(53)
    )
    sheet = {"sample_id": ids, "cell_type": cell_type, "donor": np.arange(len(ids)) % N_PURIFIED + 1}
    return [
        IngestSpec("methylation", [betas]),
        IngestSpec("table", [reference], {"table": "cell_reference"}),
        IngestSpec("samples", [write_tsv(directory / "purified_samples.tsv", sheet)]),
        IngestSpec(
            "methylation", [write_matrix(directory / "purified.tsv", keys, ids, purified_betas)], {"table": "purified"}
        ),
    ]


def compute_findings(run_query: QueryRunner) -> list[Finding]:
    comparison = "'tissue', 'adjacent', 'normal'"
    planted = set(cohort.build_probes()["probe_id"].take(DEFECTS).to_pylist())
    detected = {probe for (probe,) in run_query("SELECT probe_id FROM field_defects")}
    [(null_count,)] = run_query(f"SELECT expected FROM ievora_shuffled({comparison}) WHERE step = 'hypervariable'")
    [(auc,)] = run_query(f"SELECT auc(score, is_case) FROM field_defect_cv({comparison})")
    [(progressed_count, reversed_count)] = run_query(
        "SELECT n_progressed, n_reversed FROM field_defect_progression_test"
    )
    estimated = {
        (sample_id, cell_type): fraction
        for sample_id, cell_type, fraction in run_query(
            "SELECT sample_id, cell_type, fraction FROM cell_fractions('cell_reference')"
        )
    }
    fractions = [
        [estimated[sample, name] for name in CELL_TYPES]
        for sample in cohort.simulate_samples()["sample_id"].to_pylist()
    ]
    return [
        Finding(
            "Field defects in adjacent tissue",
            f"{len(detected & planted)} of {len(planted)} planted probes and {len(detected - planted)} others; "
            f"shuffled labels give {null_count:.1f}",
        ),
        Finding(
            "Risk score, by nested cross-validation",
            f"AUC {auc['auc']:.2f} ({auc['ci_low']:.2f} to {auc['ci_high']:.2f}); "
            "a fifth of the patients were given no defect",
        ),
        Finding(
            "Defects in the matched tumour",
            f"{progressed_count:,} went further, as planted, and {reversed_count:,} went back",
        ),
        Finding(
            "Cell fractions",
            f"within {np.abs(fractions - simulate_cell_fractions()).mean():.3f} of the truth, on average",
        ),
    ]


STUDY = Study("Field defects and cell types", write_inputs, compute_findings, exports=("field_defects",))
