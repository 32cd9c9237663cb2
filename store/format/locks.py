"""Locks that serialise writers, and leases that protect commits from vacuum.

Both are file locks, which the operating system releases when a process exits.
"""

import errno
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from epiduck.common.messages import EpiduckError, notify

# Held throughout an ingest, withdrawal or vacuum, so that each starts from the result of the previous one.
DATA_LOCK = "data"
# Held only while a manifest is published, so saving a view never waits for an ingest.
COMMIT_LOCK = "commit"


@contextmanager
def hold_lock(root: Path, name: str, wait: bool = True) -> Iterator[None]:
    """Hold the lock `name`. If another process holds it, block, or raise Timeout if `wait` is false."""
    lock = FileLock(root / "locks" / f"{name}.lock", fallback_to_soft=False)
    try:
        lock.acquire(timeout=2 if wait else 0)
    except Timeout:
        if not wait:
            raise
        notify(f"Waiting for another process that is writing to {root}.")
        lock.acquire()
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
            raise
        raise EpiduckError(
            f"{root} is on a file system without file locks ({error.strerror}), so it can be read but not written. "
            "Move it, or mount the file system with locks (the option `flock` on Lustre)."
        ) from None
    try:
        yield
    finally:
        lock.release()


class Lease:
    """Marks a commit as in use until it is released."""

    def __init__(self, root: Path, commit: int) -> None:
        self.path = root / "leases" / f"{commit}-{uuid.uuid4().hex}"
        self._lock = FileLock(self.path, thread_local=False, fallback_to_soft=False)
        self._lock.acquire()

    def release(self) -> None:
        self.path.unlink(missing_ok=True)
        self._lock.release()


@contextmanager
def hold_lease(root: Path, commit: int) -> Iterator[None]:
    """Hold a lease on `commit`, unless the store is read-only or its disk is full."""
    with ExitStack() as stack:
        with suppress(OSError):
            stack.callback(Lease(root, commit).release)
        yield


def list_live_leases(root: Path) -> dict[str, int]:
    """Return the commit number of each held lease by lease name, and delete the leases of dead processes."""
    commit_by_lease = {}
    for path in (root / "leases").glob("*-*"):
        if not (path.is_file() and path.name.partition("-")[0].isdecimal()):
            continue
        try:
            with FileLock(path, blocking=False, fallback_to_soft=False):
                path.unlink(missing_ok=True)
        except Timeout, PermissionError:
            commit_by_lease[path.name] = int(path.name.partition("-")[0])
    return commit_by_lease
