"""Transactions: files are staged, then published atomically by renaming one manifest."""

import uuid
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from filelock import Timeout

from epiduck.common.messages import EpiduckError
from epiduck.genomics.assays import ASSAYS
from epiduck.store.errors import is_interrupt
from epiduck.store.format import files, locks
from epiduck.store.format.integrity import validate_layout, verify_files
from epiduck.store.format.manifest import (
    REPAIR_ADVICE,
    DamagedStoreError,
    Entry,
    Manifest,
    get_manifest_path,
    is_on_disk,
    list_commits,
    read_latest_manifest,
)
from epiduck.store.format.tombstones import redact_ids
from epiduck.version import VERSION


def create_store(root: Path) -> None:
    """Create a store at `root` if that is absent or an empty directory. An existing store is left unchanged."""
    # `commits` is created first and checked last, so that two processes can create one store concurrently.
    occupied = root.exists() and (not root.is_dir() or any(root.iterdir()))
    if not occupied:
        (root / "commits").mkdir(parents=True, exist_ok=True)
    elif not (root / "commits").is_dir():
        raise EpiduckError(f"{root} exists and is not a store. Specify an existing store or a new directory.")
    validate_layout(root)
    # DuckDB rejects a glob that matches no file, so the run log starts as an empty file. The store may be read-only.
    if not (run_log := root / "jobs" / "runs.jsonl").exists():
        with suppress(OSError):
            run_log.parent.mkdir(exist_ok=True)
            run_log.touch()


@dataclass
class Transaction:
    """Staged updates, which become visible when the `begin_transaction` block exits."""

    root: Path
    base: Manifest
    staging: Path
    options: dict[str, Any]
    inputs: list[dict[str, Any]] = field(default_factory=list)
    updates: dict[str, Entry | None] = field(default_factory=dict)
    # The new list of withdrawn hashes, if it changes.
    withdrawn: list[str] | None = None
    # The commit's number once it is published; None if nothing changed.
    commit: int | None = None
    # The committed files that the transaction may have read.
    located_files: set[str] = field(default_factory=set)
    # In a restore, the newest readable commit, whose contents are replaced by those of the earlier commit `base`.
    superseded: Manifest | None = None

    @property
    def tombstones(self) -> set[str]:
        return set(self.base.withdrawn if self.withdrawn is None else self.withdrawn)

    def get_entry(self, key: str) -> Entry | None:
        return self.updates.get(key, self.base.entries.get(key))

    def put_entry(self, entry: Entry) -> None:
        self.updates[entry.key] = entry

    def drop_entry(self, key: str) -> None:
        self.updates[key] = None

    def allocate_file(self) -> Path:
        """Return a new path in the staging directory. The file is committed only if an entry references it."""
        return self.staging / f"{uuid.uuid4().hex}.parquet"

    def locate_file(self, name: str) -> Path:
        """Return the path of the file `name`, whether it is staged or committed."""
        staged = self.staging / name
        if staged.exists():
            return staged
        self.located_files.add(name)
        return self.root / "data" / name


@contextmanager
def begin_transaction(
    root: Path, action: str, options: dict[str, Any] | None = None, base: Manifest | None = None
) -> Iterator[Transaction]:
    """Begin a transaction, and commit it if the block exits without an exception and changed something.

    Without `base`, the transaction waits for the data lock and starts from the latest commit. With `base`, it does not
    wait, and fails on commit if another process has changed the same entries since `base`.
    """
    validate_layout(root)
    with ExitStack() as stack:
        if base is None:
            stack.enter_context(locks.hold_lock(root, locks.DATA_LOCK))
            base = read_latest_manifest(root)
            if base.vacuumed:
                raise DamagedStoreError(
                    f"The manifests after commit {base.commit} of {root} are missing. {REPAIR_ADVICE}"
                )
        else:
            # This fails with a clear message on a file system without locks.
            with suppress(Timeout), locks.hold_lock(root, locks.COMMIT_LOCK, wait=False):
                _reject_replaced_store(root, base)
        lease = locks.Lease(root, base.commit)
        stack.callback(lease.release)
        transaction = Transaction(root, base, root / "staging" / lease.path.name, options or {})
        transaction.staging.mkdir(parents=True)
        stack.callback(files.remove_path, transaction.staging)
        try:
            yield transaction
        except Exception as error:
            # A reader's error on a damaged file names neither the file nor the cause.
            if not isinstance(error, EpiduckError) and not is_interrupt(error):
                verify_files(root, base, transaction.located_files)
            raise
        _commit_transaction(transaction, action)


def _commit_transaction(transaction: Transaction, action: str) -> None:
    root, base = transaction.root, transaction.base
    updates = {key: entry for key, entry in transaction.updates.items() if entry != base.entries.get(key)}
    if not updates and transaction.withdrawn is None:
        return
    _reject_replaced_store(root, base)
    verify_files(root, base, _list_source_files(transaction))
    referenced_files = {name for entry in updates.values() if entry for name in entry.files}
    staged = {name: files.compute_checksum(transaction.staging / name) for name in referenced_files - base.files.keys()}
    for name in staged:
        files.sync_path(transaction.staging / name)
    with locks.hold_lock(root, locks.COMMIT_LOCK):
        _reject_replaced_store(root, base)
        latest = replace(base, commit=list_commits(root)[-1]) if transaction.superseded else read_latest_manifest(root)
        _reject_conflicts(updates, base, latest)
        commit, hashes = latest.commit + 1, transaction.tombstones
        stamped = {key: entry and _stamp_origins(entry, commit, latest, hashes) for key, entry in updates.items()}
        entries = {key: entry for key, entry in (latest.entries | stamped).items() if entry}
        checksums = base.files | latest.files | staged
        previous = (transaction.superseded or latest).entries
        changed = {e.name for key, e in (previous | entries).items() if previous.get(key) != entries.get(key)}
        manifest = Manifest(
            commit=commit,
            time=datetime.now(UTC).isoformat(timespec="milliseconds"),
            version=VERSION,
            action=action,
            options=redact_ids(transaction.options, hashes),
            inputs=redact_ids(transaction.inputs, hashes),
            changed=sorted(changed),
            entries=entries,
            files={name: checksums[name] for entry in entries.values() for name in entry.files},
            withdrawn=sorted(hashes),
        )
        _publish_commit(root, manifest, [transaction.staging / name for name in staged])
    transaction.commit = commit


def _publish_commit(root: Path, manifest: Manifest, staged_paths: Sequence[Path]) -> None:
    """Move `staged_paths` into the store, then write `manifest`. The caller holds the commit lock."""
    try:
        (root / "data").mkdir(exist_ok=True)
        if manifest.commit == 1:
            # After a crash, the staging directory shows that the data files are not those of lost manifests.
            files.sync_path(root / "staging")
        for path in staged_paths:
            path.rename(root / "data" / path.name)
        files.sync_path(root / "data")
        files.sync_path(root)
        write_manifest(root, manifest)
    finally:
        if not get_manifest_path(root, manifest.commit).exists():
            for path in staged_paths:
                (root / "data" / path.name).unlink(missing_ok=True)


def _list_source_files(transaction: Transaction) -> set[str]:
    """Return the committed files that the staged files may be derived from.

    A writer opens every part of a table to compare samples, but copies only from the parts that it rewrites. Skipping
    the others keeps an ingest's cost proportional to its input, and lets --replace repair a damaged part.
    """
    sources = set(transaction.located_files)
    for entry in transaction.base.entries.values():
        updated = transaction.get_entry(entry.key) or Entry(entry.name, entry.kind)
        retained_files = set(updated.files)
        resupplied = {sample for origin in updated.origins if not origin.commit for sample in origin.samples}
        copied_samples = set(updated.samples) - resupplied if entry.kind in ASSAYS else set(updated.samples)
        for part in entry.parts if entry.kind != "samples" else ():
            if part.samples and (part.file in retained_files or copied_samples.isdisjoint(part.samples)):
                sources.discard(part.file)
    return sources


def _reject_replaced_store(root: Path, base: Manifest) -> None:
    if not is_on_disk(root, base):
        raise EpiduckError(
            f"Commit {base.commit} of {root} was deleted or replaced during this transaction, so nothing was committed."
        )


def write_manifest(root: Path, manifest: Manifest) -> None:
    with files.replace_atomically(get_manifest_path(root, manifest.commit)) as temporary_path:
        temporary_path.write_text(manifest.to_json(), encoding="utf-8")


def _reject_conflicts(updates: dict[str, Entry | None], base: Manifest, latest: Manifest) -> None:
    for key in updates:
        if latest.entries.get(key) != base.entries.get(key):
            name = key.partition(":")[2]
            raise EpiduckError(
                f"Another process changed {name} during this transaction, so nothing was committed. Retry."
            )
    if latest.withdrawn != base.withdrawn:
        raise EpiduckError(
            "Another process withdrew a sample during this transaction, so nothing was committed. Retry."
        )


def _stamp_origins(entry: Entry, commit: int, latest: Manifest, hashes: set[str]) -> Entry:
    """Set the commit number of the entry's new origins, and redact withdrawn ids from their names."""
    stored_names = {origin.name for origin in latest.entries.get(entry.key, Entry("", "")).origins}
    names = {
        origin.name: redact_ids(origin.name, hashes) for origin in entry.origins if origin.name not in stored_names
    }
    origins = [
        replace(origin, name=names.get(origin.name, origin.name), commit=origin.commit or commit)
        for origin in entry.origins
    ]
    return replace(entry, origins=origins)
