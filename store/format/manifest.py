"""The manifest: a store's contents at one commit. `docs/store.md` describes the format."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime
from functools import lru_cache
from pathlib import Path
from typing import Any

from epiduck.common.messages import EpiduckError
from epiduck.genomics.assays import ASSAYS
from epiduck.store import statements
from epiduck.store.format.field_types import validate_fields
from epiduck.store.format.schemas import ROW_KINDS

FORMAT = 1
# The entry kinds that SQL statements create. All other kinds are ingested.
USER_TABLE, VIEW, MACRO, RESULT = "user table", "view", "macro", "result"
REPAIR_ADVICE = "Copy it from a backup, or return to an intact commit with `epiduck restore STORE --commit N`."
_FILE_NAME = re.compile(r"[\w-]+\.parquet", re.ASCII)


class DamagedStoreError(EpiduckError):
    """A file of the store is missing or corrupt."""


@dataclass(frozen=True)
class Part:
    file: str
    rows: int
    # In an assay, the order of the values in each row's lists. None marks a replaced sample.
    samples: list[str | None] = field(default_factory=list)
    columns: list[str] = field(default_factory=list)
    attributes: dict[str, str | None] = field(default_factory=dict)
    sparse: bool = False
    # The file with each row's feature number. None if row i is feature i.
    index: str | None = None
    # The number of non-missing cells that an assay part had when it was written.
    cells: int = 0


@dataclass(frozen=True)
class Origin:
    """An input, and the samples whose stored values came from it."""

    name: str
    sha256: str | None
    commit: int = 0
    samples: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Entry:
    """A table, view, macro or stored result."""

    name: str
    kind: str
    parts: list[Part] = field(default_factory=list)
    features: str | None = None
    origins: list[Origin] = field(default_factory=list)
    # The text after the name in CREATE VIEW or CREATE MACRO, or the statements that create a user table.
    sql: str = ""
    # The SQL column types of a user table or a stored result.
    types: dict[str, str] = field(default_factory=dict)
    # The dependencies of a stored result, and their hash at the time it was computed.
    reads: list[str] = field(default_factory=list)
    fingerprint: str = ""

    @property
    def key(self) -> str:
        return make_entry_key(self.name, self.kind)

    @property
    def is_ingested(self) -> bool:
        return self.kind not in (USER_TABLE, VIEW, MACRO, RESULT)

    @property
    def samples(self) -> list[str]:
        return [sample for part in self.parts for sample in part.samples if sample is not None]

    @property
    def files(self) -> list[str]:
        names = [self.features, *(name for part in self.parts for name in (part.file, part.index))]
        return [name for name in names if name]


def make_entry_key(name: str, kind: str = USER_TABLE) -> str:
    """Return an entry's case-insensitive key. The namespaces are relations, macros and stored results."""
    return f"{kind if kind in (MACRO, RESULT) else 'relation'}:{name.lower()}"


@dataclass(frozen=True)
class Manifest:
    format: int = FORMAT
    commit: int = 0
    time: str = ""
    version: str = ""
    action: str = ""
    options: dict[str, Any] = field(default_factory=dict)
    inputs: list[dict[str, Any]] = field(default_factory=list)
    changed: list[str] = field(default_factory=list)
    entries: dict[str, Entry] = field(default_factory=dict)
    # The size and CRC-32 of each data file.
    files: dict[str, list[int]] = field(default_factory=dict)
    # Hashes of withdrawn ids. `a:b` records that b, a subject or another id, was withdrawn with sample a.
    withdrawn: list[str] = field(default_factory=list)
    # Vacuum keeps an old commit's provenance and drops its contents.
    vacuumed: bool = False

    def get_relation(self, name: str) -> Entry | None:
        return self.entries.get(make_entry_key(name))

    def to_json(self) -> str:
        return json.dumps({**vars(self), "entries": list(self.entries.values())}, default=vars)


_EMPTY_MANIFEST = Manifest()


def get_manifest_path(root: Path, commit: int) -> Path:
    return root / "commits" / f"{commit:08}.json"


def list_commits(root: Path) -> list[int]:
    return sorted(int(path.stem) for path in (root / "commits").glob("[0-9]" * 8 + ".json"))


def read_manifest(root: Path, commit: int) -> Manifest:
    path = get_manifest_path(root, commit)
    try:
        manifest = _parse_manifest(path.read_bytes(), root)
        if manifest.commit != commit:
            raise ValueError(f"its commit number is {manifest.commit}")
    except FileNotFoundError:
        raise DamagedStoreError(f"{root} has no commit {commit}. `epiduck history` lists the commits.") from None
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise DamagedStoreError(f"{path} is corrupt ({error}). {REPAIR_ADVICE}") from None
    return manifest


def is_on_disk(root: Path, manifest: Manifest) -> bool:
    """Return whether `manifest` is a commit of the store at `root`, which may have been replaced since it was read."""
    try:
        return not manifest.commit or read_manifest(root, manifest.commit).time == manifest.time
    except DamagedStoreError:
        return False


def read_latest_manifest(root: Path, cached_manifest: Manifest | None = None) -> Manifest:
    """Return the latest manifest: `cached_manifest` itself if that is still the latest, which takes no listing."""
    if (
        cached_manifest
        and cached_manifest.commit
        and not get_manifest_path(root, cached_manifest.commit + 1).exists()
        and is_on_disk(root, cached_manifest)
    ):
        return cached_manifest
    # A first commit moves its files into `data` before its manifest appears, and removes its staging directory last.
    # So `commits` is listed again after the other two.
    is_orphaned = not list_commits(root) and any(root.glob("data/*.parquet")) and not any(root.glob("staging/0-*"))
    if numbers := list_commits(root):
        return read_manifest(root, numbers[-1])
    if is_orphaned:
        raise DamagedStoreError(f"{root} has data files, but its manifests are missing. Copy commits/ from a backup.")
    return _EMPTY_MANIFEST


def iter_manifests(root: Path, last: int | None = None) -> Iterator[tuple[int, Manifest | DamagedStoreError]]:
    """Yield each commit's number and manifest, newest first, with the error for a manifest that cannot be read."""
    for commit in (number for number in reversed(list_commits(root)) if last is None or number <= last):
        try:
            yield commit, read_manifest(root, commit)
        except DamagedStoreError as error:
            yield commit, error


@lru_cache(maxsize=2)
def _parse_manifest(content: bytes, root: Path) -> Manifest:
    fields = json.loads(content)
    if fields["format"] > FORMAT:
        raise EpiduckError(
            f"{root} is in store format {fields['format']}, written by epiduck {fields.get('version')}. "
            f"This release reads formats up to {FORMAT}: upgrade epiduck."
        )
    entries = [_parse_entry(**entry) for entry in fields.pop("entries")]
    manifest = validate_fields(Manifest(**fields, entries={entry.key: entry for entry in entries}))
    if not datetime.fromisoformat(manifest.time).tzinfo:
        raise ValueError("its time has no UTC offset")
    for name in (name for entry in entries for name in entry.files):
        if not _FILE_NAME.fullmatch(name) or len(manifest.files.get(name, ())) != 2:
            raise ValueError(f"{name!r} is not the name of a file in data/ with a size and checksum")
    return manifest


def _parse_entry(parts: list[dict[str, Any]], origins: list[dict[str, Any]], **fields: Any) -> Entry:
    entry = validate_fields(
        Entry(
            parts=[validate_fields(Part(**part)) for part in parts],
            origins=[validate_fields(Origin(**origin)) for origin in origins],
            **fields,
        )
    )
    if not _is_well_formed(entry):
        raise ValueError(f"{entry.name!r} is not the definition of exactly one {entry.kind}")
    return entry


def _is_well_formed(entry: Entry) -> bool:
    """Return whether `entry` has the parts that its kind needs, and whether all its SQL is confined to defining it."""
    if entry.kind in (VIEW, MACRO):
        return statements.is_definition(entry.sql)
    if entry.kind in ASSAYS:
        values = ASSAYS[entry.kind].values.keys()
        return bool(entry.features) and all(part.columns and values >= {*part.columns} for part in entry.parts)
    if entry.kind not in (USER_TABLE, RESULT):
        return entry.kind in ROW_KINDS
    if entry.kind == RESULT and not entry.fingerprint:
        return True
    return (
        len(entry.parts) == 1
        and bool(entry.types)
        and all(map(statements.is_type_name, entry.types.values()))
        and (entry.kind == RESULT or statements.is_table_definition(entry.sql, entry.name))
    )
