"""IDAT ingest, on simulated arrays and manifests of the sizes of the 450K and EPICv2."""

from harness import benchmark
from support.idat_data import simulate_design, simulate_scan, write_manifest, write_pair


@benchmark
def time_arrays(run):
    n_probes, n_pairs = run.select_by_size((2_000, 2), (485_577, 12), (937_055, 62))
    probes, controls = simulate_design(n_probes)
    manifest = write_manifest(run.directory / "manifest.csv", probes, controls)
    for index in range(n_pairs + 1):
        scan, _ = simulate_scan(probes, controls, index)
        write_pair(run.directory / ("batch" if index else "one"), f"2000000000{index:02}_R01C01", scan)
    # The first ingest also loads the readers.
    with run.open_store("first") as store:
        store.ingest("idat", run.directory / "one", manifest=manifest, normalisation="swan")
    with (
        run.open_store("from_file") as store,
        run.time_block(f"ingest idat, one pair and its manifest, {n_probes:,} probes"),
    ):
        store.ingest("idat", run.directory / "one", manifest=manifest)
    with run.open_store() as store:
        with run.time_block(f"ingest probes, {n_probes:,} probes"):
            store.ingest("probes", manifest)
        for method in ("noob", "illumina", "swan"):
            with run.time_block(f"ingest idat, one pair, {method}, {n_probes:,} probes"):
                store.ingest("idat", run.directory / "one", normalisation=method, table=method)
        with run.time_block(f"ingest idat, {n_pairs} pairs, noob, {n_probes:,} probes") as timing:
            store.ingest("idat", run.directory / "batch")
        timing.add_note(f"{timing.cpu / n_pairs:.2f} s a pair")
