"""One scheduled run: ingest new files, then refresh stored results and exports."""

import time
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

from filelock import Timeout

from epiduck.common.messages import EpiduckError, notify
from epiduck.jobs.discovery import find_pending_inputs
from epiduck.jobs.job_file import Job, read_job
from epiduck.jobs.records import RunRecord, RunStatus
from epiduck.jobs.scoring import ScoringRunner
from epiduck.jobs.state import JobState, make_state_key
from epiduck.store.catalog.definitions import is_built_in_view
from epiduck.store.catalog.mentions import find_mentioned_names
from epiduck.store.errors import format_error, is_interrupt
from epiduck.store.format import locks
from epiduck.store.format.integrity import validate_layout
from epiduck.store.format.manifest import VIEW, DamagedStoreError, read_latest_manifest
from epiduck.store.format.transactions import create_store
lazy from epiduck.jobs.ingestion import ingest_inputs


def run_job(path: Path, dry_run: bool = False, functions: Sequence[Path] = ()) -> RunRecord:
    """Run a job file, with `functions` beside its own. Errors are returned in the record, with their exit code."""
    start_time, record = time.perf_counter(), RunRecord(path.stem, dry_run)
    try:
        job = read_job(path)
        job = replace(job, functions=[*job.functions, *functions])
        _validate_view_names(job, path)
    except (EpiduckError, OSError) as error:
        _record_failure(record, RunStatus.bad_job_file, format_error(error))
        return record
    record.job = job.name
    try:
        if not dry_run:
            create_store(job.store)
        elif (job.store / "commits").exists():
            validate_layout(job.store)
        with nullcontext() if dry_run else locks.hold_lock(job.store, f"job-{make_state_key(job.name)}", wait=False):
            _run_steps(job, record)
    except Timeout:
        _record_failure(
            record,
            RunStatus.busy,
            "Another run of this job is in progress. The next run will ingest any remaining files.",
        )
    except Exception as error:
        if is_interrupt(error):
            raise
        _record_failure(record, RunStatus.failed, format_error(error))
    record.seconds = round(time.perf_counter() - start_time, 3)
    if not dry_run:
        _save_record(job, record)
    return record


def _validate_view_names(job: Job, path: Path) -> None:
    try:
        manifest = read_latest_manifest(job.store) if job.materialize else None
    except DamagedStoreError:
        # The job file is not at fault, and the run reports the damage.
        return
    for name in map(str.lower, job.materialize):
        entry = manifest and manifest.get_relation(name)
        if not (entry.kind == VIEW if entry else is_built_in_view(name) or find_mentioned_names(job.sql, [name])):
            raise EpiduckError(
                f"{path}: `materialize` names {name}, which is not a view of the store or of the job's SQL."
            )


def _run_steps(job: Job, record: RunRecord) -> None:
    state = JobState(job.store, job.name)
    manifest = read_latest_manifest(job.store)
    state.invalidate_restored_files(manifest, record.dry_run)
    pending_inputs = find_pending_inputs(job, manifest, state, record)
    if record.dry_run:
        record.ingested = [name for watched_input in pending_inputs for name in watched_input.names]
    elif pending_inputs:
        # Importing the readers is slow, so a run with no new files skips it.
        ingest_inputs(job, pending_inputs, state, record)
    ScoringRunner(job, state, record).run()
    record.commit = read_latest_manifest(job.store).commit


def _record_failure(record: RunRecord, status: RunStatus, message: str) -> None:
    notify(f"Error: {message}")
    record.update_status(status, message)


def _save_record(job: Job, record: RunRecord) -> None:
    try:
        if job.log:
            job.log.parent.mkdir(parents=True, exist_ok=True)
            with job.log.open("a", encoding="utf-8") as log:
                log.write(record.to_json() + "\n")
        if (job.store / "jobs").is_dir():
            validate_layout(job.store)
            record.save(job.store)
    except (EpiduckError, OSError) as error:
        _record_failure(record, RunStatus.failed, f"The run could not be recorded. {format_error(error)}")
