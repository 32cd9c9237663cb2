"""Verifying that a store's paths stay inside it, and that its data files match their checksums."""

import os
from collections.abc import Collection, Iterable
from functools import lru_cache
from pathlib import Path

from epiduck.common.messages import EpiduckError
from epiduck.common.parallel import parallel_map
from epiduck.store.format import files
from epiduck.store.format.manifest import REPAIR_ADVICE, DamagedStoreError, Manifest

_DIRECTORIES = ("commits", "data", "jobs", "leases", "locks", "staging")


def validate_layout(root: Path) -> None:
    """Raise unless `root` is a store with no symbolic link or special file, through which I/O could leave it."""
    if not (root / "commits").is_dir():
        raise EpiduckError(f"There is no store at {root}. `epiduck ingest` or `epiduck demo` makes one.")
    for directory in map(root.joinpath, _DIRECTORIES):
        if directory.is_symlink():
            raise _make_link_error(directory)
        if directory.is_dir():
            with os.scandir(directory) as children:
                for child in children:
                    is_regular = child.is_file(follow_symlinks=False) or child.is_dir(follow_symlinks=False)
                    # Another process may have deleted the file since it was listed.
                    if not is_regular and os.path.lexists(child.path):
                        raise _make_link_error(child.path)


def _make_link_error(path: Path | str) -> EpiduckError:
    return EpiduckError(
        f"{path} is a symbolic link or special file, which a store must not contain. Delete it, or put a copy there."
    )


def find_damaged_files(root: Path, manifest: Manifest, names: Collection[str], use_cache: bool = True) -> list[str]:
    """Return one message for each of the data files `names` that is missing or does not match its checksum."""
    if not use_cache:
        _compute_checksum.cache_clear()

    def check_file(table_file: tuple[str, str]) -> str | None:
        table, name = table_file
        path = root / "data" / name
        if not path.is_file():
            return f"{table}: {path} is missing."
        status = path.stat()
        checksum = _compute_checksum(path, (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))
        return None if checksum == manifest.files[name] else f"{table}: {path} does not match its checksum."

    table_files = [(entry.name, name) for entry in manifest.entries.values() for name in entry.files if name in names]
    return [message for message in parallel_map(check_file, table_files, "Checking") if message] if table_files else []


def verify_files(root: Path, manifest: Manifest, names: Iterable[str]) -> None:
    """Raise if one of the data files `names` is damaged, so that nothing derived from it is committed or exported."""
    if problems := find_damaged_files(root, manifest, set(names)):
        raise DamagedStoreError(f"{problems[0]} Nothing was written. {REPAIR_ADVICE}")


@lru_cache(maxsize=4096)
def _compute_checksum(path: Path, file_status: tuple[int, ...]) -> list[int]:
    """Return the checksum of `path`, which is read once per process while its `file_status` is unchanged."""
    return files.compute_checksum(path)
