"""The state that a job persists between runs."""

import hashlib
import json
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from typing import Any

from epiduck.store.format import files, locks
from epiduck.store.format.manifest import Manifest, iter_manifests

_RESTORES_KEY = "restores"


def make_state_key(*components: object) -> str:
    """Hash `components` into a key for a file or step, so that the key exposes no sample id."""
    return hashlib.sha256(json.dumps(components, default=str).encode()).hexdigest()[:24]


class JobState:
    """The last observed state of each file and step. It is a cache: a run without it computes the same results."""

    def __init__(self, root: Path, job: str) -> None:
        self.root, self.path = root, root / "jobs" / f"{make_state_key(job)}.json"
        self.entries: dict[str, dict[str, Any]] = {}
        with suppress(FileNotFoundError, ValueError, AttributeError):
            stored_entries = json.loads(self.path.read_bytes()).items()
            self.entries = {key: entry for key, entry in stored_entries if isinstance(entry, dict)}

    def invalidate_restored_files(self, manifest: Manifest, dry_run: bool) -> None:
        """Mark for re-ingestion the files that were ingested after a commit that has since been restored."""
        updates: dict[str, dict[str, Any]] = {_RESTORES_KEY: {"commit": manifest.commit}}
        last_checked = self.entries.get(_RESTORES_KEY, {}).get("commit", 0) if self.entries else manifest.commit
        for _, later in takewhile(lambda pair: pair[0] > last_checked, iter_manifests(self.root, manifest.commit)):
            if isinstance(later, Manifest) and later.action == "restore":
                updates |= {
                    key: entry | {"settings": None}
                    for key, entry in self.entries.items()
                    if "stamp" in entry and later.options["commit"] < entry["commit"] < later.commit
                }
        if dry_run:
            self.entries |= updates
        else:
            self.update(updates)

    def update(self, updates: dict[str, dict[str, Any]]) -> None:
        if any(self.entries.get(key) != value for key, value in updates.items()):
            self.entries |= updates
            # Vacuum holds this lock while it redacts the file and deletes abandoned temporary files.
            with locks.hold_lock(self.root, locks.COMMIT_LOCK), files.replace_atomically(self.path) as temporary_path:
                temporary_path.write_text(json.dumps(self.entries), encoding="utf-8")
