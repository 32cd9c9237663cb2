"""Rewriting past manifests and job records, after a withdrawal, vacuum or restore. The caller holds the commit lock."""

import json
from collections.abc import Collection
from dataclasses import replace
from itertools import chain
from pathlib import Path

from epiduck.common.messages import format_list, notify
from epiduck.store.format import files
from epiduck.store.format.manifest import Manifest, iter_manifests, read_latest_manifest
from epiduck.store.format.tombstones import redact_ids
from epiduck.store.format.transactions import write_manifest

LOST_ACTION = "lost"


def redact_history(root: Path, expired_commits: Collection[int] = ()) -> None:
    """Redact withdrawn ids from the history and the job records, and empty the manifests of `expired_commits`.

    It is idempotent, so vacuum completes the redaction of a withdrawal that was killed after its commit.
    """
    latest = read_latest_manifest(root)
    hashes, current_names = set(latest.withdrawn), {entry.name for entry in latest.entries.values()}
    for commit, manifest in iter_manifests(root):
        if not isinstance(manifest, Manifest):
            continue
        inputs, options = redact_ids([manifest.inputs, manifest.options], hashes)
        changed = [name if name in current_names else redact_ids(name, hashes) for name in manifest.changed]
        redacted = replace(manifest, inputs=inputs, options=options, changed=changed)
        if commit in expired_commits:
            redacted = replace(redacted, entries={}, files={}, vacuumed=True)
        elif not manifest.vacuumed:
            # A commit that can be restored records the later withdrawals too, in case their manifests are lost.
            redacted = replace(redacted, withdrawn=sorted(hashes.union(manifest.withdrawn)))
        if redacted != manifest:
            write_manifest(root, redacted)
    for path in (root / "jobs").glob("[!.]*.json*") if hashes else ():
        lines = path.read_text(encoding="utf-8", errors="replace").splitlines()
        if (redacted_lines := [_redact_record(line, hashes) for line in lines]) != lines:
            with files.replace_atomically(path) as temporary_path:
                temporary_path.write_text("".join(f"{line}\n" for line in redacted_lines if line), encoding="utf-8")


def _redact_record(line: str, hashes: set[str]) -> str:
    try:
        return json.dumps(redact_ids(json.loads(line), hashes))
    except ValueError:
        # A truncated record may end in part of an id, which cannot be recognised.
        return ""


def replace_lost_manifests(root: Path) -> None:
    """Replace each missing or corrupt manifest before the newest by an empty one, with its successor's time."""
    successor, lost_commits = read_latest_manifest(root), []
    intact_manifests = (manifest for _, manifest in iter_manifests(root) if isinstance(manifest, Manifest))
    for manifest in chain(intact_manifests, [Manifest()]):
        for commit in range(manifest.commit + 1, successor.commit):
            lost = Manifest(commit=commit, time=successor.time, action=LOST_ACTION, vacuumed=True)
            write_manifest(root, replace(lost, withdrawn=successor.withdrawn))
            lost_commits.append(commit)
        successor = manifest
    if lost_commits:
        notify(f"Commits {format_list(sorted(lost_commits))} had no readable manifest, and are now marked as lost.")
