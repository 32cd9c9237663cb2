"""Store maintenance: integrity checks, dropping a table, restoring a commit, and vacuum. None runs a store's SQL."""

from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path

from epiduck.common.messages import EpiduckError, format_list, notify
from epiduck.store.format import files, locks
from epiduck.store.format.history import LOST_ACTION, redact_history, replace_lost_manifests
from epiduck.store.format.integrity import find_damaged_files, validate_layout, verify_files
from epiduck.store.format.manifest import (
    REPAIR_ADVICE,
    DamagedStoreError,
    Manifest,
    iter_manifests,
    list_commits,
    make_entry_key,
    read_latest_manifest,
    read_manifest,
)
from epiduck.store.format.transactions import begin_transaction
lazy from epiduck.store.withdrawal import remove_withdrawn

GRACE_HOURS = 24.0


@dataclass(frozen=True)
class IntegrityReport:
    commit: int
    file_count: int
    problems: list[str]


def check_integrity(root: Path, commit: int | None = None) -> IntegrityReport:
    """Check the data files of `commit` (by default the newest), and its manifest and all earlier ones."""
    validate_layout(root)
    if not (numbers := list_commits(root)) and commit is None:
        return IntegrityReport(read_latest_manifest(root).commit, 0, [])
    commit = numbers[-1] if commit is None else commit
    if commit not in numbers:
        raise EpiduckError(f"{root} has no commit {commit}. `epiduck history` lists the commits.")
    problems, file_count, expected = [], 0, commit
    with locks.hold_lease(root, commit):
        for number, manifest in iter_manifests(root, commit):
            if number < expected:
                problems.append(_describe_gap(root, number + 1, expected))
            expected = number - 1
            if isinstance(manifest, DamagedStoreError):
                problems.append(str(manifest).removesuffix(f" {REPAIR_ADVICE}"))
            elif number == commit and manifest.vacuumed:
                problems.append(f"Commit {commit} has been vacuumed away. Only its history is left.")
            elif number == commit:
                file_count = len(manifest.files)
                problems += find_damaged_files(root, manifest, manifest.files, use_cache=False)
    return IntegrityReport(commit, file_count, problems + [_describe_gap(root, 1, expected)] * bool(expected))


def _describe_gap(root: Path, first: int, last: int) -> str:
    return f"{root / 'commits'} has no manifest for commit {first}" + f" to {last}" * (last > first) + "."


def find_intact_commit(root: Path) -> int | None:
    """Return the newest commit whose manifest and data files are intact."""
    for commit, manifest in iter_manifests(root):
        if not isinstance(manifest, Manifest) or manifest.vacuumed:
            continue
        if not find_damaged_files(root, manifest, manifest.files):
            return commit
    return None


def restore_commit(root: Path, commit: int) -> int:
    """Commit the contents of the earlier `commit` again, without the samples withdrawn since. Return the new number."""
    validate_layout(root)
    with locks.hold_lock(root, locks.DATA_LOCK):
        source = read_manifest(root, commit)
        if source.vacuumed:
            raise EpiduckError(f"Commit {commit} has been vacuumed away. Only its history is left.")
        verify_files(root, source, source.files)
        newest = next(manifest for _, manifest in iter_manifests(root) if isinstance(manifest, Manifest))
        with begin_transaction(root, "restore", {"commit": commit}, base=source) as transaction:
            transaction.superseded, transaction.withdrawn = newest, newest.withdrawn
            if newest.withdrawn and (summary := remove_withdrawn(transaction)).selection.samples:
                notify(str(summary))
        with locks.hold_lock(root, locks.COMMIT_LOCK):
            replace_lost_manifests(root)
            redact_history(root)
    assert transaction.commit
    return transaction.commit


def drop_table(root: Path, name: str) -> None:
    """Remove an ingested table. Earlier commits retain it until they are vacuumed."""
    with begin_transaction(root, "drop", {"table": name}) as transaction:
        entry = transaction.get_entry(make_entry_key(name))
        if not entry or not entry.is_ingested:
            tables = [candidate.name for candidate in transaction.base.entries.values() if candidate.is_ingested]
            raise EpiduckError(f"{name} is not an ingested table. The ingested tables are: {format_list(tables, 20)}.")
        transaction.drop_entry(entry.key)


@dataclass(frozen=True)
class VacuumSummary:
    commits: int
    files: int
    size: int
    # Earlier commits whose files remain.
    retained_commits: list[int]

    def __str__(self) -> str:
        text = f"Removed {self.files:,} files ({self.size / 1e6:,.1f} MB) and emptied {self.commits:,} old commits."
        if self.retained_commits:
            text += (
                f" Retained commits {format_list(self.retained_commits)}, which are open, within the grace period, "
                "or needed to restore a damaged store."
            )
        return text


def vacuum_store(root: Path, grace_hours: float | None = None) -> VacuumSummary:
    """Delete the files that only old commits use.

    A commit is retained if it is leased, was the latest within `grace_hours`, or is the newest intact one. Commits that
    precede a withdrawal contain the withdrawn data, so they get a grace period only if `grace_hours` is given.
    """
    if grace_hours is not None and not grace_hours >= 0:
        raise EpiduckError(f"grace_hours is {grace_hours}, but must be 0 or greater.")
    validate_layout(root)
    with locks.hold_lock(root, locks.DATA_LOCK):
        newest = read_latest_manifest(root)
        if newest.vacuumed:
            raise DamagedStoreError(
                f"The manifests after commit {newest.commit} of {root} are missing. {REPAIR_ADVICE}"
            )
        # If the newest commit is damaged, an earlier one may hold the only intact copy of the data.
        intact_commit = find_intact_commit(root) if _select_commits(root, grace_hours, None).expired else None
        with locks.hold_lock(root, locks.COMMIT_LOCK):
            selection = _select_commits(root, grace_hours, intact_commit)
            unused = [path for path in (root / "data").glob("*") if path.name not in selection.used_files]
            size = sum(path.stat().st_size for path in unused)
            # List staging before the leases, so that a writer that starts in between keeps its directory.
            staged = list((root / "staging").glob("*"))
            leases = locks.list_live_leases(root)
            temporary_paths = [*(root / "commits").glob(".*"), *(root / "jobs").glob(".*")]
            # Files are deleted before manifests are rewritten, which on a full disk needs the space.
            for path in [*unused, *temporary_paths, *(path for path in staged if path.name not in leases)]:
                files.remove_path(path)
            replace_lost_manifests(root)
            redact_history(root, selection.expired)
    return VacuumSummary(len(selection.expired), len(unused), size, sorted(selection.retained[1:]))


@dataclass(frozen=True)
class _CommitSelection:
    # Newest first.
    retained: list[int]
    expired: set[int]
    used_files: set[str]


def _select_commits(root: Path, grace_hours: float | None, intact_commit: int | None) -> _CommitSelection:
    leased_commits = set(locks.list_live_leases(root).values())
    grace_start = datetime.now(UTC) - timedelta(hours=GRACE_HOURS if grace_hours is None else grace_hours)
    selection = _CommitSelection([], set(), set())
    successor, precedes_withdrawal = None, False
    for commit, manifest in iter_manifests(root):
        if isinstance(manifest, DamagedStoreError):
            if commit in leased_commits or not successor:
                # The files that its readers need are unknown.
                selection.used_files.update(path.name for path in (root / "data").glob("*"))
            precedes_withdrawal |= bool(successor and successor.withdrawn)
            continue
        has_grace = not precedes_withdrawal or grace_hours is not None
        is_recent = not successor or (has_grace and datetime.fromisoformat(successor.time) > grace_start)
        if manifest.vacuumed:
            pass
        elif is_recent or commit in leased_commits or (commit == intact_commit and not precedes_withdrawal):
            selection.used_files.update(manifest.files)
            selection.retained.append(commit)
        else:
            selection.expired.add(commit)
        successor = manifest
        precedes_withdrawal |= manifest.action == "withdraw" or (
            manifest.action == LOST_ACTION and bool(manifest.withdrawn)
        )
    return selection
