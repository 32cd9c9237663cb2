"""The record and exit code of one job run."""

import json
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from enum import IntEnum
from pathlib import Path

from epiduck.store.format import files, locks
from epiduck.store.format.manifest import read_latest_manifest
from epiduck.store.format.tombstones import redact_ids
from epiduck.version import VERSION


class RunStatus(IntEnum):
    """Exit codes in order of precedence: a run reports the first that applies."""

    failed = 1
    bad_job_file = 2
    busy = 5
    step_failed = 4
    files_set_aside = 3
    ok = 0


@dataclass
class RunRecord:
    job: str
    dry_run: bool = False
    started: str = field(default_factory=lambda: datetime.now(UTC).isoformat(timespec="milliseconds"))
    seconds: float = 0.0
    status: str = RunStatus.ok.name
    exit_code: int = 0
    commit: int | None = None
    version: str = VERSION
    ingested: list[str] = field(default_factory=list)
    waiting: list[str] = field(default_factory=list)
    set_aside: list[dict[str, str]] = field(default_factory=list)
    refreshed: list[str] = field(default_factory=list)
    exported: list[str] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)

    def update_status(self, status: RunStatus, error: str | None = None) -> None:
        effective_status = min(status, RunStatus(self.exit_code), key=list(RunStatus).index)
        self.status, self.exit_code = effective_status.name, effective_status.value
        self.errors += [error] if error else []

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    def save(self, root: Path) -> None:
        """Append the run to `job_runs`. The month's file is replaced atomically, so a crash leaves no partial line."""
        path = root / "jobs" / f"runs-{self.started[:7]}.jsonl"
        with locks.hold_lock(root, locks.COMMIT_LOCK), files.replace_atomically(path) as temporary_path:
            line = json.dumps(redact_ids(asdict(self), read_latest_manifest(root).withdrawn))
            lines = path.read_bytes().splitlines() if path.exists() else []
            temporary_path.write_bytes(b"\n".join([*lines, line.encode(), b""]))
