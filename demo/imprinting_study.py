"""RNA allele counts in which twelve genes are imprinted, and some tumours lose that imprinting."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path

import numpy as np
import pyarrow as pa

from epiduck.demo import cohort
from epiduck.demo.study import Finding, IngestSpec, QueryRunner, Study, write_matrix, write_tsv

# Two clusters, on chr7 and chr11.
IMPRINTED_GENES = tuple(
    f"GENE{first_allele_fraction + 7 * i}" for first_allele_fraction in (302, 407) for i in range(6)
)
# The silenced allele is reactivated in 60% of tumours, or in every basal one; or the active allele is silenced.
REACTIVATED, REACTIVATED_IN_BASAL, SILENCED = IMPRINTED_GENES[:2], IMPRINTED_GENES[6], IMPRINTED_GENES[7]
_SNPS_PER_IMPRINTED_GENE = 2
_SILENCED_ALLELE_LEVEL, _REPRESSED_ALLELE_LEVEL, _ERROR_RATE = 0.025, 0.1, 0.002


@cache
def simulate_allele_levels() -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """For each imprinted gene, the expression of its active and its silenced allele in each sample."""
    sheet, rng = cohort.simulate_samples(), np.random.default_rng(21)
    tumour, basal = np.asarray(sheet["tissue"]) == "tumour", np.asarray(sheet["subtype"]) == "Basal"
    levels = {gene: (np.ones(len(sheet)), np.full(len(sheet), _SILENCED_ALLELE_LEVEL)) for gene in IMPRINTED_GENES}
    for gene in REACTIVATED:
        levels[gene][1][tumour & (rng.random(len(sheet)) < 0.6)] = 0.9
    levels[REACTIVATED_IN_BASAL][1][basal] = 0.9
    levels[SILENCED][0][tumour] = _REPRESSED_ALLELE_LEVEL
    return levels


def compute_expression_fold_changes() -> dict[str, dict[str, float]]:
    """Return the fold change in expression that altered imprinting causes, by gene and sample."""
    ids = cohort.simulate_samples()["sample_id"].to_pylist()
    return {
        gene: dict(zip(ids, (a + b) / (1 + _SILENCED_ALLELE_LEVEL), strict=True))
        for gene, (a, b) in simulate_allele_levels().items()
    }


def write_inputs(directory: Path) -> Sequence[IngestSpec]:
    rng, sheet, genes = np.random.default_rng(22), cohort.simulate_samples(), cohort.build_genes()
    imprinted = np.flatnonzero(np.isin(genes["gene"], IMPRINTED_GENES))
    biallelic = np.setdiff1d(np.arange(0, len(genes), 3), imprinted)
    host_genes = genes.take(np.concatenate([np.repeat(imprinted, _SNPS_PER_IMPRINTED_GENE), biallelic]))
    shape = len(host_genes), len(sheet)
    ref = rng.integers(4, size=len(host_genes))
    bases = np.array(list("ACGT"))
    sites = pa.table(
        {
            "chrom": host_genes["chrom"],
            "pos": np.asarray(host_genes["start_pos"]) + 1_000 + 10 * np.arange(len(host_genes)),
            "ref": bases[ref],
            "alt": bases[(ref + 2) % 4],
        }
    )

    is_imprinted = np.isin(host_genes["gene"], IMPRINTED_GENES)
    alt_freq = np.where(is_imprinted, rng.uniform(0.35, 0.6, len(host_genes)), rng.uniform(0.05, 0.6, len(host_genes)))
    subject = np.unique(sheet["subject_id"], return_inverse=True)[1]
    haplotypes = (rng.random((2, len(host_genes), subject.max() + 1)) < alt_freq[:, None])[:, :, subject]
    # Biallelic genes are overdispersed, as real ones are, and one X is silent in each woman.
    first_allele_fraction = rng.beta(30, 30, shape)
    first_allele_fraction[np.asarray(host_genes["chrom"]) == "chrX"] = 0.98
    levels = np.array([first_allele_fraction, 1 - first_allele_fraction])
    for row in np.flatnonzero(is_imprinted):
        levels[:, row] = simulate_allele_levels()[host_genes["gene"][row].as_py()]
    coverage = np.where(is_imprinted, rng.uniform(60, 140, len(host_genes)), rng.lognormal(3.4, 0.8, len(host_genes)))
    depth = rng.poisson(coverage[:, None] * levels.sum(axis=0) * rng.gamma(10, 0.1, shape))
    alt_fraction = (levels * haplotypes).sum(axis=0) / levels.sum(axis=0)
    alt = rng.binomial(depth, _ERROR_RATE + alt_fraction * (1 - 2 * _ERROR_RATE))

    def write_long_table(name: str, present: np.ndarray, **values: np.ndarray) -> Path:
        site, sample = np.nonzero(present)
        keys = {"sample_id": sheet["sample_id"].take(sample)} | {
            key: sites[key].take(site) for key in sites.schema.names
        }
        return write_tsv(directory / name, keys | {column: matrix[present] for column, matrix in values.items()})

    # Exomes cover only some of the SNPs.
    genotyped = is_imprinted[:, None] & (rng.random(shape) < 0.7)
    build = {"build": cohort.BUILD}
    return [
        IngestSpec(
            "allele-counts",
            [write_long_table("allele_counts.tsv", depth > 0, ref_count=depth - alt, alt_count=alt)],
            build,
        ),
        IngestSpec(
            "genotypes", [write_long_table("exome_genotypes.tsv", genotyped, dosage=haplotypes.sum(axis=0))], build
        ),
        IngestSpec("regions", [_write_dmrs(directory, genes.take(imprinted[:-2]))], build),
        IngestSpec("expression", [_write_exons(directory, genes.take(imprinted))], {"table": "exon_expression"}),
    ]


def _write_dmrs(directory: Path, genes: pa.Table) -> Path:
    starts, names = np.asarray(genes["start_pos"]), [f"{gene}-DMR" for gene in genes["gene"].to_pylist()]
    coordinates = {"chrom": genes["chrom"], "start_pos": starts, "end_pos": starts + 1_999}
    return write_tsv(directory / "dmrs.tsv", {"track": ["dmr"] * len(genes), **coordinates, "name": names})


def _write_exons(directory: Path, genes: pa.Table) -> Path:
    """Counts of a first and a last exon of each gene."""
    names, levels = [], []
    for gene in genes.to_pylist():
        for start in (gene["start_pos"], gene["end_pos"] - 1_999):
            names.append(f"{gene['chrom']}:{start}-{start + 1_999}")
            levels.append(sum(simulate_allele_levels()[gene["gene"]]))
    counts = np.random.default_rng(23).negative_binomial(10, 10 / (10 + 300 * np.array(levels)))
    return write_matrix(
        directory / "exons.tsv", {"gene": names}, cohort.simulate_samples()["sample_id"].to_pylist(), counts
    )


def compute_findings(run_query: QueryRunner) -> Sequence[Finding]:
    def find_genes(snps: str) -> set[str]:
        in_gene = "s.chrom = g.chrom AND s.pos BETWEEN g.start_pos AND g.end_pos"
        return {gene for (gene,) in run_query(f"SELECT g.gene FROM {snps} s LEFT JOIN genes g ON {in_gene}")}

    def format_recovery(detected: set[str], planted: set[str]) -> str:
        return f"{len(detected & planted)} of {len(planted)} planted genes, and {len(detected - planted)} others"

    changed = find_genes("(FROM imprinting_changes WHERE changed)")
    return [
        Finding("Imprinted in normal tissue", format_recovery(find_genes("imprinted_snps"), set(IMPRINTED_GENES))),
        Finding("More biallelic in tumours", format_recovery(changed, {*REACTIVATED, REACTIVATED_IN_BASAL, SILENCED})),
    ]


STUDY = Study("Imprinting", write_inputs, compute_findings, ("imprinted_snps", "imprinting_changes"))
