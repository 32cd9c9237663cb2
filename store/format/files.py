"""Atomic, durable file writes: a crash leaves either the old state or the new one."""

import fcntl
import glob
import os
import shutil
import signal
import threading
import time
import uuid
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_ABANDONED_SECONDS = 24 * 3600


def sync_path(path: Path) -> None:
    """Flush a file, or a directory's entries, to disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
        # On macOS fsync leaves the data in the drive's cache. Network file systems there reject the full sync.
        if full_sync := getattr(fcntl, "F_FULLFSYNC", None):
            with suppress(OSError):
                fcntl.fcntl(descriptor, full_sync)
    finally:
        os.close(descriptor)


def remove_path(path: Path) -> None:
    if path.is_dir(follow_symlinks=False):
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


@contextmanager
def replace_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path for a file or directory, and rename it to `path` if the block succeeds."""
    temporary_path = path.with_name(f".{uuid.uuid4().hex}.{path.name}")
    try:
        with _remove_on_termination(temporary_path):
            yield temporary_path
            for written in [*temporary_path.rglob("*"), temporary_path]:
                sync_path(written)
        if temporary_path.is_dir() and path.is_dir():
            # A rename cannot replace a non-empty directory, so the old one is renamed first.
            previous_path = path.rename(temporary_path.with_name(temporary_path.name + ".old"))
            temporary_path.rename(path)
            remove_path(previous_path)
        else:
            temporary_path.replace(path)
        sync_path(path.parent)
    finally:
        remove_path(temporary_path)


@contextmanager
def _remove_on_termination(path: Path) -> Iterator[None]:
    """Remove `path` before SIGTERM or SIGHUP ends the process, unless the program handles that signal itself."""

    def remove_and_terminate(signal_number: int, _: object) -> None:
        # Other threads may still be adding files to a directory.
        for _attempt in range(100):
            with suppress(OSError):
                remove_path(path)
                break
        signal.signal(signal_number, signal.SIG_DFL)
        signal.raise_signal(signal_number)

    is_main_thread = threading.current_thread() is threading.main_thread()
    signal_numbers = [
        number
        for number in (signal.SIGTERM, signal.SIGHUP)
        if is_main_thread and signal.getsignal(number) == signal.SIG_DFL
    ]
    for number in signal_numbers:
        signal.signal(number, remove_and_terminate)
    try:
        yield
    finally:
        for number in signal_numbers:
            signal.signal(number, signal.SIG_DFL)


def remove_abandoned_files(path: Path) -> None:
    """Remove the temporary files that killed writers of `path` left, once they are too old to be in use."""
    for temporary_path in path.parent.glob(f".{'[0-9a-f]' * 32}.{glob.escape(path.name)}"):
        with suppress(OSError):
            if time.time() - temporary_path.lstat().st_mtime > _ABANDONED_SECONDS:
                remove_path(temporary_path)


def compute_checksum(path: Path) -> list[int]:
    """Return the file's size and CRC-32."""
    crc = 0
    with path.open("rb") as file:
        while chunk := file.read(2**20):
            crc = zlib.crc32(chunk, crc)
        return [file.tell(), crc]
