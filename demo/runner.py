"""The demo: write each study's files, ingest them, score them, and summarise the results."""

import gc
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from epiduck.api import Store
from epiduck.common.messages import EpiduckError, collect_notices
from epiduck.demo import (
    cohort,
    copy_number_study,
    expression_study,
    field_defects_study,
    heritability_study,
    imprinting_study,
    variants_study,
)
from epiduck.demo.study import IngestSpec, write_tsv

# In the order of ingest and of the printed summary.
STUDIES = (
    copy_number_study.STUDY,
    expression_study.STUDY,
    field_defects_study.STUDY,
    heritability_study.STUDY,
    imprinting_study.STUDY,
    variants_study.STUDY,
)


def get_files_directory(store: Path) -> Path:
    """Return the directory for the demo's inputs, exports and report, which is a sibling of the store."""
    return store.absolute().with_name(f"{store.absolute().name}-files")


def populate_store(store: Store) -> None:
    directory = get_files_directory(store.root) / "inputs"
    directory.mkdir(parents=True, exist_ok=True)
    ingest_specs = [
        IngestSpec("samples", [write_tsv(directory / "samples.tsv", cohort.simulate_samples())]),
        IngestSpec("probes", [write_tsv(directory / "probes.tsv", cohort.build_probes())], {"build": cohort.BUILD}),
        *(spec for study in STUDIES for spec in study.write_inputs(directory)),
    ]
    if not any(spec.kind == "genes" for spec in ingest_specs):
        genes = cohort.build_genes().append_column("feature", [["gene"] * cohort.N_GENES])
        ingest_specs.append(IngestSpec("genes", [write_tsv(directory / "genes.tsv", genes)], {"build": cohort.BUILD}))
    for spec in ingest_specs:
        store.ingest(spec.kind, spec.paths, **spec.options)


def run_demo(path: Path, show_progress: Callable[[], AbstractContextManager[None]] = nullcontext) -> Iterator[str]:
    """Run the demo, yielding output lines as it proceeds. `show_progress` wraps each long step."""
    directory = get_files_directory(path)
    # The libraries that the demo loads allocate many long-lived objects, which each full collection traverses.
    gc.set_threshold(100_000)
    # Notices, such as one study excluding another's samples, are suppressed to keep the summary readable.
    with Store(path) as store, collect_notices():
        # Simulated samples must never be ingested into a real store.
        if store.manifest.commit and not (directory / "inputs" / "samples.tsv").exists():
            raise EpiduckError(f"{path} is a store that the demo did not make. Specify a new directory.")
        yield f"Simulating a study in {directory / 'inputs'} and ingesting it into {path}."
        with show_progress():
            populate_store(store)
            store.materialize(*(view for study in STUDIES for view in study.exports))
        for study in STUDIES:
            with show_progress():
                findings = study.compute_findings(lambda query: store.sql(query).fetchall())
                for view in study.exports:
                    store.export(view, directory / "results" / f"{view}.parquet")
            yield f"\n{study.title}"
            yield from (f"  {finding.question}: {finding.answer}" for finding in findings)
        with show_progress():
            store.report(directory / "report.html")
    yield f"\nReport:  {directory / 'report.html'}"
    yield f"Results: {directory / 'results'}"
    yield f"Explore: epiduck repl {path}"
