"""Classifies the files in a job's directories as new, modified, incomplete or previously rejected."""

import re
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from epiduck.ingest.inputs import expand_paths
from epiduck.jobs.job_file import Job, WatchSpec
from epiduck.jobs.records import RunRecord, RunStatus
from epiduck.jobs.state import JobState, make_state_key
from epiduck.store.format.manifest import DamagedStoreError, Manifest, read_manifest

_IDAT_CHANNEL_SUFFIX = re.compile(r"_(Grn|Red)\.idat(\.gz)?$", re.I)
_ARRAY_SHEET_PATTERN = "<sample sheets>"
_READMISSIONS_KEY = "readmissions"
_SAMPLE_SHEET_NAME = re.compile(r"sample[_ -]?sheet.*\.(csv|tsv|txt|xlsx?)(\.gz)?$", re.I)


@dataclass(frozen=True)
class WatchedInput:
    """One input file, or the two files of an IDAT pair."""

    watch: WatchSpec
    paths: list[Path]
    file_stats: list[list[int]]
    # The job state's entry from the previous run; empty for a new file.
    previous_state: dict[str, Any]

    @property
    def key(self) -> str:
        return _make_input_key(self.watch, self.paths)

    @property
    def names(self) -> list[str]:
        return [str(path) for path in self.paths]

    @property
    def array_name(self) -> str:
        return _IDAT_CHANNEL_SUFFIX.sub("", self.paths[0].name)

    @property
    def settings_hash(self) -> str:
        return make_state_key(self.watch.options, self.watch.replace)

    @property
    def modified_ns(self) -> int:
        return max((mtime_ns for _, mtime_ns, _ in self.file_stats), default=0)

    def is_unchanged(self) -> bool:
        return _read_file_stats(self.paths) == self.file_stats


def _make_input_key(watch: WatchSpec, paths: list[Path]) -> str:
    return make_state_key(watch.kind, watch.table, paths)


def _read_file_stats(paths: list[Path]) -> list[list[int]]:
    """Return each file's size, mtime and ctime, or [] if one is missing. A copy can preserve mtime but not ctime."""
    try:
        return [[stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns] for stat in map(Path.stat, paths)]
    except FileNotFoundError:
        return []


def list_watched_files(watch: WatchSpec) -> list[Path]:
    if watch.pattern == _ARRAY_SHEET_PATTERN:
        is_explicit_file = watch.directory.is_file()
        return [
            path for path in expand_paths([watch.directory]) if is_explicit_file or _SAMPLE_SHEET_NAME.search(path.name)
        ]
    paths = [path for path in expand_paths([watch.directory]) if path.match(watch.pattern)]
    return [path for path in paths if watch.kind != "idat" or _IDAT_CHANNEL_SUFFIX.search(path.name)]


def scan_directory(watch: WatchSpec, state: JobState) -> list[WatchedInput]:
    paths_by_stem = defaultdict(list)
    for path in list_watched_files(watch):
        paths_by_stem[_IDAT_CHANNEL_SUFFIX.sub("", str(path))].append(path)
    return [
        WatchedInput(watch, paths, _read_file_stats(paths), state.entries.get(_make_input_key(watch, paths), {}))
        for paths in paths_by_stem.values()
    ]


def _add_sheet_watches(watches: list[WatchSpec]) -> Iterator[WatchSpec]:
    """Add a watch for each IDAT directory's sample sheet, which can be created or modified after the arrays."""
    for watch in watches:
        if watch.kind == "idat":
            yield WatchSpec(
                "samples", watch.options.get("sheet", watch.directory), _ARRAY_SHEET_PATTERN, None, watch.replace, {}
            )
        yield watch


def find_pending_inputs(job: Job, manifest: Manifest, state: JobState, record: RunRecord) -> list[WatchedInput]:
    """Return the inputs to ingest now. Incomplete and still rejected inputs are added to `record`."""
    pending_inputs = []
    _invalidate_readmitted_files(job, manifest, state, record.dry_run)
    sheet_paths = {path for watch in job.watches if watch.kind == "samples" for path in list_watched_files(watch)}
    for watch in _add_sheet_watches(job.watches):
        for watched_input in scan_directory(watch, state):
            if watch.pattern == _ARRAY_SHEET_PATTERN and watched_input.paths[0] in sheet_paths:
                continue
            previous_state = watched_input.previous_state
            is_unchanged = (
                previous_state.get("stamp") == watched_input.file_stats
                and previous_state.get("settings") == watched_input.settings_hash
            )
            if (
                is_unchanged
                and not previous_state["cause"]
                and all(map(manifest.get_relation, previous_state["tables"]))
            ):
                continue
            # A rejection can depend on the store's contents, so the file is retried after any newer commit.
            if is_unchanged and previous_state["cause"] and previous_state["commit"] == manifest.commit:
                record_rejection(record, watched_input, previous_state["cause"])
            elif _is_complete(watched_input, job.settle_seconds):
                pending_inputs.append(watched_input)
            else:
                record.waiting += watched_input.names
    return pending_inputs


def _invalidate_readmitted_files(job: Job, manifest: Manifest, state: JobState, dry_run: bool) -> None:
    """Invalidate the state of each file that may contain a readmitted sample, so that the file is re-ingested."""
    file_entries = {key: entry for key, entry in state.entries.items() if "stamp" in entry}
    last_checked_commit = state.entries.get(_READMISSIONS_KEY, {}).get("commit", 0) if file_entries else manifest.commit
    updates: dict[str, dict[str, Any]] = {_READMISSIONS_KEY: {"commit": manifest.commit}}
    for commit in range(last_checked_commit + 1, manifest.commit + 1):
        if readmitted := _list_readmitted_hashes(job.store, commit):
            affected_keys = (
                key
                for key, entry in file_entries.items()
                if not readmitted.isdisjoint(entry.get("holds") or readmitted)
            )
            updates |= {key: file_entries[key] | {"settings": None} for key in affected_keys}
    if dry_run:
        state.entries |= updates
    else:
        state.update(updates)


def _list_readmitted_hashes(root: Path, commit: int) -> set[str]:
    # A damaged old manifest must not stop the job.
    with suppress(DamagedStoreError):
        if (manifest := read_manifest(root, commit)).action == "readmit":
            return set(read_manifest(root, commit - 1).withdrawn) - set(manifest.withdrawn)
    return set()


def _is_complete(watched_input: WatchedInput, settle_seconds: float) -> bool:
    if not watched_input.file_stats or (watched_input.watch.kind == "idat" and len(watched_input.paths) < 2):
        return False
    return (
        not settle_seconds
        or time.time() - max(ctime_ns for *_, ctime_ns in watched_input.file_stats) / 1e9 >= settle_seconds
    )


def record_rejection(record: RunRecord, watched_input: WatchedInput, cause: str) -> None:
    record.set_aside.append({"file": watched_input.names[0], "cause": cause})
    record.update_status(RunStatus.files_set_aside)
