"""Finding every id of a sample or subject, and the tombstones that withdraw them all."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from epiduck.common.messages import format_list, notify
from epiduck.store.format import tombstones
from epiduck.store.format.manifest import Entry
from epiduck.store.format.tombstones import hash_withdrawn_id, link_tombstones, list_sample_keys
from epiduck.store.format.transactions import Transaction
from epiduck.store.samples.identity import ALIAS_COLUMNS, SheetIndex

# Text columns by their name in lower case without punctuation.
type IdColumns = Mapping[str, Sequence[str | None]]

_ID_COLUMNS = frozenset({"sampleid", "subjectid", "canonicalid", "familyid", "individualid", *ALIAS_COLUMNS})


def read_id_columns(path: Path) -> IdColumns:
    """Read the id and alias columns of a sample sheet, a table of subjects or a pedigree."""
    with pq.ParquetFile(path) as file:
        name_by_key = {re.sub(r"[\W_]", "", name.lower()): name for name in reversed(file.schema_arrow.names)}
        names = {key: name for key, name in name_by_key.items() if key in _ID_COLUMNS}
        table = file.read(list(names.values()), use_threads=False)
    return {key: table[name].cast(pa.string()).to_pylist() for key, name in names.items()}


def list_row_aliases(sheet: IdColumns) -> dict[str, set[str]]:
    """Return each row's aliases by its sample id, without the labels (such as the title 'tumour') and small numbers."""
    aliases: dict[str, set[str]] = {str(name): set() for name in sheet["sampleid"]}
    for column in sheet.keys() & {*ALIAS_COLUMNS, "canonicalid"}:
        for name, cell in zip(sheet["sampleid"], sheet[column], strict=True):
            alias = (cell or "").rpartition("/")[2]
            if re.search(r"\d", alias) and not re.fullmatch(r"\d{1,5}", alias):
                aliases[str(name)].add(alias)
    return aliases


def build_sample_tombstones(ids: Collection[str], retained_keys: Collection[str]) -> set[str]:
    """Return the tombstones of `ids`. A key that a retained sample shares is left out."""
    keys = {key for name in ids for key in list_sample_keys(name) if key not in retained_keys}
    return {*map(hash_withdrawn_id, ids), *(hash_withdrawn_id(key, "sample key") for key in keys)}


def _find_ambiguous_keys(entry: Entry) -> set[str]:
    """Return the keys of the similar ids that a table holds as different samples.

    The exception is an id that R's make.names has rewritten in another input of the table.
    """
    verbatim_ids = [name for name in entry.samples if entry.kind == "samples" or not re.search(r"\.|^X\d", name)]
    id_lists = [verbatim_ids, *(origin.samples for origin in entry.origins)]
    key_counts = (Counter(key for name in ids for key in list_sample_keys(name)) for ids in id_lists)
    return {key for counts in key_counts for key, count in counts.items() if count > 1}


class AliasIndex:
    """Groups the stored sample ids, and `other_ids`, by the biological sample that they name."""

    def __init__(self, entries: Sequence[Entry], locate: Callable[[str], Path], other_ids: Iterable[str]) -> None:
        self.stored = {sample for entry in entries for sample in entry.samples}
        self._measured = {sample for entry in entries if entry.kind != "samples" for sample in entry.samples}
        names = self.stored.union(other_ids)
        self.subjects: dict[str, set[str]] = defaultdict(set)
        self._aliases: dict[str, set[str]] = defaultdict(set)
        # The other ids that each sheet row describes, as a patient's row describes each of their TCGA barcodes.
        self._described: dict[str, set[str]] = defaultdict(set)
        # Two ids name the same sample if they share a label.
        self._labels = {name: {("id", name)} for name in names}
        sheets = [read_id_columns(locate(part.file)) for e in entries if e.kind == "samples" for part in e.parts]
        for sheet in sheets or [{"sampleid": []}]:
            self._add_sheet(sheet, names)
        ambiguous_keys = {key for entry in entries for key in _find_ambiguous_keys(entry)}
        self._names_by_label: dict[tuple[str, str], set[str]] = defaultdict(set)
        for name, labels in self._labels.items():
            labels.update(("key", key) for key in list_sample_keys(name) - ambiguous_keys)
            for label in labels:
                self._names_by_label[label].add(name)
            # The default subject is the sample itself, which counts only if no sheet names another.
            self.subjects[name] = self.subjects[name] - {name} or {name}

    def _add_sheet(self, sheet: IdColumns, names: set[str]) -> None:
        for name, identity in SheetIndex([str(row) for row in sheet["sampleid"]], sheet).resolve_samples(names).items():
            self._labels[name].add(("id", identity.canonical_id))
            self.subjects[name].add(identity.subject_id)
            for row in set(identity.rows) - {name}:
                self._described[row].add(name)
        for name, aliases in list_row_aliases(sheet).items():
            self._aliases[name] |= aliases

    def find_groups(self, ids: Collection[str]) -> list[set[str]]:
        """Return the ids of each sample that one of `ids` names or describes."""
        groups: list[set[str]] = []
        grouped: set[str] = set()
        described = {other for row in ids for other in self._described.get(row, ())}
        for name in sorted(described.union(ids)):
            group, frontier = set[str](), {name} - grouped
            while frontier:
                group |= frontier
                labels = {label for member in frontier for label in self._labels[member]}
                frontier = {other for label in labels for other in self._names_by_label[label]} - group
            groups += [group] if group else []
            grouped |= group
        return groups

    def find_exclusive_rows(self, ids: set[str]) -> dict[str, set[str]]:
        """Return the other sheet rows that describe only samples in `ids`, with the samples that each describes."""
        return {
            row: described
            for row, described in self._described.items()
            if row not in ids and row not in self._measured and described <= ids
        }

    def build_tombstones(self, groups: Sequence[set[str]]) -> tuple[set[str], set[str]]:
        """Return all ids of the samples `groups`, including their sheet rows' aliases, and their tombstones."""
        root_by_id = {name: hash_withdrawn_id(min(group)) for group in groups for name in group}
        rows = self.find_exclusive_rows(set(root_by_id))
        retained = self.stored - root_by_id.keys() - rows.keys()
        retained_keys = {
            key
            for name in retained
            for alias in (name, *self._aliases.get(name, ()))
            for key in list_sample_keys(alias)
        }
        all_ids, hashes = set[str](), set[str]()
        for ids, owners in [*((group, group) for group in groups), *(({row}, rows[row]) for row in rows)]:
            aliases = {alias for name in ids for alias in self._aliases.get(name, ())}
            ids = ids | {alias for alias in aliases if tombstones.make_id_key(alias) not in retained_keys}
            all_ids |= ids
            hashes |= link_tombstones(
                {*map(root_by_id.__getitem__, owners)}, build_sample_tombstones(ids, retained_keys)
            )
        return all_ids, hashes


def withdraw_new_aliases(transaction: Transaction, sheet_paths: Iterable[Path], stored: Iterable[str]) -> None:
    """Add tombstones for the ids that incoming sheets give to withdrawn samples and subjects."""
    hashes = transaction.tombstones
    for path in sheet_paths:
        hashes = _extend_tombstones(read_id_columns(path), hashes)
    if hashes != transaction.tombstones:
        transaction.withdrawn = sorted(hashes)
    if names := sorted(name for name in stored if tombstones.is_withdrawn_sample(name, hashes)):
        notify(f"The stored samples {format_list(names, 20)} belong to a withdrawal. Remove them: `epiduck withdraw`.")


def _extend_tombstones(sheet: IdColumns, hashes: set[str]) -> set[str]:
    """Return `hashes` with the ids that an incoming `sheet` newly gives to withdrawn samples and subjects."""
    aliases, roots_by_id = list_row_aliases(sheet), {}
    for index, name in enumerate(map(str, sheet["sampleid"])):
        subject, canonical, family = (
            sheet[key][index] if key in sheet else None for key in ("subjectid", "canonicalid", "familyid")
        )
        candidates = tombstones.list_sample_tombstones(name) | tombstones.list_sample_tombstones(canonical or name)
        candidates |= {tombstones.hash_whole_subject(subject, scope) for scope in (None, family) if subject}
        if roots := hashes & candidates:
            # Link to the roots of the matching tombstones, so that one readmission lifts them all.
            links = (tombstone.partition(":") for tombstone in hashes)
            roots_by_id[name] = {root for root, _, linked in links if linked in roots} or roots
    retained_keys = {
        key
        for name in aliases.keys() - roots_by_id
        for alias in (name, *aliases[name])
        for key in list_sample_keys(alias)
    }
    extended = set(hashes)
    for name, roots in roots_by_id.items():
        ids = {name, *(alias for alias in aliases[name] if tombstones.make_id_key(alias) not in retained_keys)}
        new_ids = {candidate for candidate in ids if not tombstones.is_withdrawn_sample(candidate, hashes)}
        extended |= link_tombstones(roots, build_sample_tombstones(new_ids, retained_keys))
    return extended
