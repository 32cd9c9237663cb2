"""The subjects, samples, probes and genes that all simulated studies share."""

from functools import cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv

BUILD = "GRCh38"
CHROMOSOMES = {f"chr{name}": 40_000_000 for name in ("1", "2", "3", "7", "11", "17", "X")}
N_NORMAL, N_PATIENTS, N_ADJACENT = 60, 96, 48
N_PROBES, N_GENES = 7_000, 700
SUBTYPES = ("Basal", "Her2", "LumA", "LumB")


@cache
def simulate_samples() -> pa.Table:
    """Healthy donors, then patients' tumours, then the adjacent tissue of the first patients."""
    rng = np.random.default_rng(1)
    germline = rng.choice(["BRCA1", "BRCA2", "sporadic"], N_PATIENTS, p=[0.22, 0.2, 0.58])
    subtype_probabilities = {
        "BRCA1": [0.7, 0.05, 0.05, 0.2],
        "BRCA2": [0.05, 0.05, 0.2, 0.7],
        "sporadic": [0.22, 0.2, 0.33, 0.25],
    }
    subtype = [rng.choice(SUBTYPES, p=subtype_probabilities[status]) for status in germline]
    age = rng.integers(32, 80, N_NORMAL + N_PATIENTS)
    death_time, follow_up = rng.exponential(9, N_PATIENTS), rng.uniform(2, 12, N_PATIENTS)

    def build_row(subject: str, tissue: str, age: int, **attributes: Any) -> dict[str, Any]:
        tumour_defaults = dict.fromkeys(("subtype", "germline", "survival_time", "died"))
        sample_id = f"{subject}-{tissue[0].upper()}"
        common_columns = {
            "sample_id": sample_id,
            "subject_id": subject,
            "tissue": tissue,
            "sex": "female",
            "age": int(age),
        }
        return common_columns | tumour_defaults | attributes

    rows = [build_row(f"D{i + 1:03}", "normal", age[i]) for i in range(N_NORMAL)]
    for i in range(N_PATIENTS):
        attributes = {
            "subtype": str(subtype[i]),
            "germline": str(germline[i]),
            "died": bool(death_time[i] < follow_up[i]),
        }
        years = round(float(min(death_time[i], follow_up[i])), 2)
        rows.append(build_row(f"P{i + 1:03}", "tumour", age[N_NORMAL + i], survival_time=years, **attributes))
    rows += [build_row(f"P{i + 1:03}", "adjacent", age[N_NORMAL + i]) for i in range(N_ADJACENT)]
    return pa.Table.from_pylist(rows)


@cache
def build_genes() -> pa.Table:
    """Evenly spaced genes of 60 kb, of which every tenth is a lincRNA."""
    chrom, start = _compute_even_positions(N_GENES)
    index = np.arange(N_GENES)
    names = [f"GENE{i + 1:03}" for i in index]
    biotype = np.where(index % 10 == 9, "lincRNA", "protein_coding")
    columns = {"gene": names, "chrom": chrom, "start_pos": start, "end_pos": start + 59_999}
    return pa.table(columns | {"strand": np.where(index % 2, "-", "+"), "biotype": biotype})


@cache
def build_probes() -> pa.Table:
    """Evenly spaced probes. Two fall in each gene, and every fiftieth is within 10 bp of a SNP."""
    chrom, pos = _compute_even_positions(N_PROBES)
    index = np.arange(N_PROBES)
    gene, index_in_gene = np.divmod(index, N_PROBES // N_GENES)
    return pa.table(
        {
            "probe_id": [f"cg{i + 1:08}" for i in index],
            "chrom": chrom,
            "pos": pos + 500,
            "gene": pa.array(np.asarray(build_genes()["gene"])[gene], mask=index_in_gene > 1),
            "snp_distance": np.where(index % 50 == 49, 2, 500),
        }
    )


def _compute_even_positions(count: int) -> tuple[np.ndarray, np.ndarray]:
    count_per_chromosome = count // len(CHROMOSOMES)
    starts = [np.arange(count_per_chromosome) * (length // count_per_chromosome) + 1 for length in CHROMOSOMES.values()]
    return np.repeat(list(CHROMOSOMES), count_per_chromosome), np.concatenate(starts)
