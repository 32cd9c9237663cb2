"""The quality-control views, on a store with arrays, allele counts and families."""

import numpy as np
import pyarrow as pa
from harness import benchmark

from epiduck.genomics.assays import ASSAYS
from epiduck.store.format.transactions import begin_transaction
from epiduck.store.write.assay_writer import write_assay
from epiduck.store.write.sources import WideSource

N_SAMPLES, BLOCK_SIZE = 198, 20_000
VIEWS = ("qc_missingness", "qc_sex", "qc_identity", "qc_pedigree", "qc_confounding", "qc_problems")
FUNCTIONS = ("qc_missing_values()", "qc_predicted_sex()", "qc_relatedness()", "qc_batch_association()")


@benchmark
def time_checks(run):
    n_probes, n_sites = run.select_by_size((2_000, 1_000), (485_000, 50_000), (4_850_000, 500_000))
    rng = np.random.default_rng(0)
    sample_index = np.arange(N_SAMPLES)
    samples, is_child = np.array([f"s{i:03}" for i in sample_index]), sample_index % 3 == 2
    ids = pa.array([f"rs{i}" if i < 65 else f"cg{i:08}" for i in range(n_probes)])

    def simulate_dosages(size):
        alleles = rng.random((2, size, N_SAMPLES)) < 0.4
        alleles[0, :, 2::3], alleles[1, :, 2::3] = alleles[0, :, 0::3], alleles[1, :, 1::3]
        return alleles.sum(axis=0)

    def generate_beta_blocks():
        for start in range(0, n_probes, BLOCK_SIZE):
            names = ids[start : start + BLOCK_SIZE]
            beta = rng.random((len(names), N_SAMPLES))
            if not start:
                beta[:65] = 0.05 + 0.45 * simulate_dosages(65)
            beta[rng.random(beta.shape) < 0.005] = np.nan
            yield pa.table({"probe_id": names}), {"beta": beta}

    def generate_count_blocks():
        for start in range(0, n_sites, BLOCK_SIZE):
            pos = np.arange(start, min(start + BLOCK_SIZE, n_sites)) * 100 + 1
            depth = rng.poisson(rng.uniform(1, 40, (len(pos), 1)), (len(pos), N_SAMPLES))
            alt = np.where(depth > 0, rng.binomial(depth, simulate_dosages(len(pos)) / 2), np.nan)
            sites = {"chrom": ["chr1"] * len(pos), "pos": pos, "ref": ["A"] * len(pos), "alt": ["G"] * len(pos)}
            yield pa.table(sites), {"ref_count": depth - alt, "alt_count": alt}

    sex = np.where(sample_index % 3, "female", "male")
    parents = {
        name: pa.array(np.roll(samples, shift), mask=~is_child) for name, shift in (("father_id", 2), ("mother_id", 1))
    }
    with run.open_store() as store:
        store.ingest(
            "samples",
            pa.table({"sample_id": samples, "sex": sex, "group": sample_index % 2, "chip": sample_index // 12}),
        )
        store.ingest(
            "pedigree", pa.table({"family_id": sample_index // 3, "individual_id": samples, "sex": sex, **parents})
        )
        chrom = rng.choice(["chr1", "chrX", "chrY"], n_probes, p=[0.976, 0.023, 0.001])
        store.ingest("probes", pa.table({"probe_id": ids, "chrom": chrom, "pos": np.arange(n_probes) + 1}))
        with begin_transaction(store.root, "ingest") as transaction:
            for kind, blocks in (("methylation", generate_beta_blocks()), ("allele_counts", generate_count_blocks())):
                write_assay(
                    transaction,
                    kind,
                    ASSAYS[kind],
                    [WideSource(name=kind, samples=samples.tolist(), blocks=blocks)],
                    False,
                )
    for view in (*VIEWS, *FUNCTIONS):
        run.time_query(f"{view}, {n_probes:,} probes and {n_sites:,} sites × {N_SAMPLES}", f"FROM {view}")
    run.time_query(f"canonical_samples, {N_SAMPLES} samples", "FROM canonical_samples")
    run.time_query(
        f"by_canonical_id('allele_counts'), {n_sites:,} sites × {N_SAMPLES}",
        "SELECT sample_id, sum(ref_count) FROM by_canonical_id('allele_counts') GROUP BY sample_id",
    )
