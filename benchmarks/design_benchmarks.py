"""What the study design's rules add to one light analysis."""

import numpy as np
import pyarrow as pa
from harness import benchmark

from epiduck.genomics.assays import ASSAYS
from epiduck.store.format.transactions import begin_transaction
from epiduck.store.write.assay_writer import write_assay
from epiduck.store.write.sources import WideSource

N_SAMPLES, BLOCK_SIZE = 200, 20_000


@benchmark
def time_rules(run):
    n_probes = run.select_by_size(2_000, 485_000, 4_850_000)
    rng, index = np.random.default_rng(0), np.arange(N_SAMPLES)
    samples, ids = [f"s{i:03}" for i in index], pa.array([f"cg{i:08}" for i in range(n_probes)])

    def generate_blocks():
        for start in range(0, n_probes, BLOCK_SIZE):
            names = ids[start : start + BLOCK_SIZE]
            yield pa.table({"probe_id": names}), {"beta": rng.random((len(names), N_SAMPLES))}

    with run.open_store() as store, begin_transaction(store.root, "benchmark") as transaction:
        write_assay(
            transaction,
            "methylation",
            ASSAYS["methylation"],
            [WideSource(name="betas", samples=samples, blocks=generate_blocks(), distinct=True)],
            overwrite=False,
        )
    with run.open_store() as store:
        sheet = {"sample_id": samples, "sex": np.where(index % 2, "male", "female"), "balanced": index < 100}
        store.ingest("samples", {**sheet, "unbalanced": (index < 100) & (index % 4 != 1)})
        store.ingest(
            "probes",
            {
                "probe_id": ids,
                "chrom": np.where(rng.random(n_probes) < 0.023, "chrX", "chr1"),
                "pos": np.arange(n_probes) + 1,
            },
        )
        for name, count in (("ten", 10), ("half", n_probes // 2), ("most", n_probes * 9 // 10)):
            store.ingest("table", {"probe_id": ids.take(rng.choice(n_probes, count, replace=False))}, table=name)

    def time_test(name, factor="balanced", features="NULL"):
        call = f"differential_methylation('{factor}', 'true', 'false', test := 'welch', features := {features})"
        return run.time_query(name, f"SELECT min(p_value) FROM {call}")

    unfiltered = time_test(f"Welch test, {n_probes:,} × {N_SAMPLES}")
    timings = [time_test(f"features := '{name}'", features=f"'{name}'") for name in ("most", "half", "ten")]
    for timing in [*timings, time_test("with X masked in one sex", "unbalanced")]:
        timing.add_note(f"{timing.cpu / unfiltered.cpu:.2f}× the time of the plain test")
