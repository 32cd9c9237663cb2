"""Removing samples from every object in a store, as when consent is withdrawn."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from epiduck.common.messages import EpiduckError, format_list
from epiduck.common.quoting import quote_identifier, quote_literal
from epiduck.genomics.assays import ASSAYS
from epiduck.store.catalog.session import Session
from epiduck.store.engine import copy_to_parquet, read_parquet
from epiduck.store.format import locks, tombstones
from epiduck.store.format.history import redact_history
from epiduck.store.format.integrity import verify_files
from epiduck.store.format.manifest import MACRO, RESULT, USER_TABLE, Entry, Part
from epiduck.store.format.schemas import DEFAULT_TABLES
from epiduck.store.format.tombstones import hash_withdrawn_id, is_withdrawn_table, link_tombstones, redact_ids
from epiduck.store.format.transactions import Transaction, begin_transaction
from epiduck.store.samples.redaction import REDACTED_KINDS, Redactor
from epiduck.store.samples.selection import WithdrawalSelection, select_withdrawn
from epiduck.store.write.assay_writer import remove_samples
from epiduck.store.write.entries import update_origins
from epiduck.store.write.row_writer import remove_units
from epiduck.store.write.saved_tables import save_rows

_MAX_LISTED_NAMES = 1000


@dataclass
class WithdrawalSummary:
    selection: WithdrawalSelection
    # The tables, views and stored results that changed, including those that were dropped.
    changed: list[str] = field(default_factory=list)
    dropped: list[str] = field(default_factory=list)
    # The inputs that supplied only withdrawn samples.
    input_names: list[str] = field(default_factory=list)
    # The entries that still mention a withdrawn id.
    mentions: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        names_by_heading = {
            "Withdrawn samples": sorted(self.selection.samples),
            "Their other ids": sorted(self.selection.ids - self.selection.samples),
            "Withdrawn subjects": sorted(self.selection.subjects),
            "Removed from": [name for name in self.changed if name not in self.dropped],
            "Dropped, since they hold or are named for only these samples": self.dropped,
            "Retained samples of the same subjects, which --subject removes": sorted(self.selection.related_samples),
            "Retained samples with a similar id": sorted(self.selection.similar_samples),
            "Input files that held only these samples (the history keeps their paths, less the ids)": self.input_names,
        }
        lines = [f"{key}: {format_list(names, _MAX_LISTED_NAMES)}." for key, names in names_by_heading.items() if names]
        lines += [f"{name} still contains the id of a withdrawn sample; remove it manually." for name in self.mentions]
        return "\n".join(lines)


def withdraw_samples(root: Path, ids: Sequence[str], subject: bool = False) -> WithdrawalSummary:
    """Remove the samples, or with `subject` their whole subjects, in one commit. Later ingests skip them."""
    if not ids:
        raise EpiduckError("Specify at least one sample to withdraw.")
    with begin_transaction(root, "withdraw", {"subjects" if subject else "samples": len(set(ids))}) as transaction:
        summary = remove_withdrawn(transaction, ids, subject)
    with locks.hold_lock(root, locks.COMMIT_LOCK):
        redact_history(root)
    return summary


def remove_withdrawn(transaction: Transaction, ids: Sequence[str] = (), subject: bool = False) -> WithdrawalSummary:
    """Stage the removal of `ids`, and of whatever the transaction's tombstones already match."""
    with Session(transaction.root, commit=transaction.base.commit or None) as session:
        selection = select_withdrawn(transaction, ids, subject)
        withdrawal = _Withdrawal(transaction, session, selection)
        withdrawal.redact_entries()
    transaction.withdrawn = sorted(withdrawal.hashes)
    return withdrawal.summary


def readmit_samples(root: Path, ids: Sequence[str], subject: bool = False) -> None:
    """Allow later ingests to store the samples or subjects, under every id that was withdrawn with them."""
    with begin_transaction(root, "readmit", {"subjects" if subject else "samples": len(ids)}) as transaction:
        hashes = transaction.tombstones
        matches = {name: hashes & _list_tombstones(name, subject) for name in ids}
        if not_withdrawn := [name for name in ids if not matches[name]]:
            kind = "subjects" if subject else "samples"
            raise EpiduckError(f"These {kind} are not withdrawn: {format_list(not_withdrawn)}.")
        transaction.withdrawn = sorted(tombstones.lift_tombstones(set().union(*matches.values()), hashes))


def _list_tombstones(name: str, subject: bool) -> set[str]:
    if subject:
        return {*tombstones.list_subject_tombstones(name), hash_withdrawn_id(name, "person")}
    return tombstones.list_sample_tombstones(name)


class _Withdrawal:
    def __init__(self, transaction: Transaction, session: Session, selection: WithdrawalSelection) -> None:
        self.transaction, self.session, self.db = transaction, session, session.connection
        self.entries = list(transaction.base.entries.values())
        self.stored_samples = {sample for entry in self.entries for sample in entry.samples}
        self.samples, self.hashes = selection.samples, set(selection.hashes)
        self.summary = WithdrawalSummary(selection)

    def redact_entries(self) -> None:
        self._withdraw_table_names()
        for entry in self.entries:
            if (redacted := self._redact_entry(entry)) is None:
                self.transaction.drop_entry(entry.key)
                self.summary.dropped += [entry.name] * (entry.kind != RESULT)
                continue
            redacted = update_origins(redacted, [], self.samples) if entry.samples and self.samples else redacted
            origins = [replace(origin, name=redact_ids(origin.name, self.hashes)) for origin in redacted.origins]
            self.transaction.put_entry(replace(redacted, origins=origins))
            if entry.kind != RESULT and self._mentions_withdrawn_id(redacted):
                self.summary.mentions.append(entry.name)
        self.summary.changed = sorted({e.name for e in self.entries if self.transaction.get_entry(e.key) != e})
        origins = [origin for entry in self.entries for origin in entry.origins if origin.sha256 and origin.samples]
        shared_inputs = {origin.name for origin in origins if not self.samples.issuperset(origin.samples)}
        self.summary.input_names = sorted({origin.name for origin in origins} - shared_inputs)

    def _withdraw_table_names(self) -> None:
        """Add a tombstone for each table whose name is a withdrawn id. Case must match: t1 need not be sample T1."""
        id_by_spelling = {re.sub(r"\W", "_", name): name for name in self.summary.selection.ids}
        for entry in self.entries:
            name = id_by_spelling.get(re.sub(r"\W", "_", entry.name))
            is_exclusive = entry.name.lower() not in DEFAULT_TABLES and self.samples.issuperset(entry.samples)
            if name and is_exclusive and entry.kind != MACRO:
                name_hash = hash_withdrawn_id(name)
                roots = {tombstone.partition(":")[0] for tombstone in self.hashes if tombstone.endswith(name_hash)}
                self.hashes |= link_tombstones(roots, [hash_withdrawn_id(entry.name.lower(), "table")])

    def _redact_entry(self, entry: Entry) -> Entry | None:
        if entry.kind != MACRO and is_withdrawn_table(entry.name, self.hashes):
            return None
        if entry.kind == RESULT:
            # Any row or column name of a stored result may depend on the samples, so all of it is discarded.
            return Entry(entry.name, RESULT)
        if entry.kind == USER_TABLE:
            verify_files(self.transaction.root, self.transaction.base, entry.files)
            return self._redact_user_table(entry)
        if entry.kind in REDACTED_KINDS:
            parts = (self._redact_part(entry, part) for part in entry.parts)
            return replace(
                entry, parts=[part for part in parts if part.rows or entry.kind not in ("samples", "regions")]
            )
        if self.samples.isdisjoint(entry.samples):
            return entry
        if entry.kind in ASSAYS:
            return remove_samples(self.transaction, entry, self.samples)
        # A part that holds no other sample is not read, so it may be damaged.
        parts = (part for part in entry.parts if not self.samples.issuperset(part.samples))
        return replace(entry, parts=remove_units(self.transaction, self.db, list(parts), "sample_id", self.samples))

    def _redact_part(self, entry: Entry, part: Part) -> Part:
        scan = read_parquet([self.transaction.locate_file(part.file)])
        query = Redactor(self.db, scan, self.hashes, self.stored_samples).build_query(entry.kind, entry.name)
        columns = self.db.sql(query).columns
        if columns == part.columns and not self.db.execute(f"FROM {scan} EXCEPT ({query}) LIMIT 1").fetchall():
            return part
        path, samples = self.transaction.allocate_file(), [name for name in part.samples if name not in self.samples]
        row_count = copy_to_parquet(self.db, query, path)
        return replace(part, file=path.name, rows=row_count, samples=samples, columns=columns)

    def _redact_user_table(self, entry: Entry) -> Entry | None:
        table = f"memory.main.{quote_identifier(entry.name)}"
        redactor = Redactor(self.db, table, self.hashes, self.stored_samples)
        condition, columns = redactor.build_row_condition(), redactor.find_withdrawn_columns()
        if len(columns) == len(entry.types):
            return None
        parents = redactor.build_parent_expressions()
        affected = " OR ".join([condition, *(f"{name} <> {cell}" for name, cell in parents.items())])
        if not columns and not self.db.execute(f"FROM {table} WHERE {affected} LIMIT 1").fetchall():
            return entry
        self.session.synchronizer.load_table(entry)
        self.db.execute(f"DELETE FROM {table} WHERE {condition}")
        for name, cell in parents.items():
            self.db.execute(f"UPDATE {table} SET {name} = {cell}")
        for name in columns:
            self.db.execute(f"ALTER TABLE {table} DROP COLUMN {quote_identifier(name)}")
        sql = next(
            catalog_object.sql
            for catalog_object in self.session.synchronizer.list_objects(macros=False)
            if catalog_object.name == entry.name
        )
        return save_rows(self.transaction, self.db, replace(entry, sql=sql), table)

    def _mentions_withdrawn_id(self, entry: Entry) -> bool:
        """Return whether a withdrawn id remains in a name, SQL, a list or free text, which only the user can edit."""
        selection = self.summary.selection
        ids = [name for name in sorted(selection.ids | selection.subjects) if not name.isdigit()]
        if not ids:
            return False
        spellings = "|".join("[^A-Za-z0-9]".join(re.split(r"[\W_]", name)) for name in ids)
        pattern = f"(^|[^A-Za-z0-9])X?({spellings})($|[^A-Za-z0-9])"
        retained_samples = self.stored_samples - self.samples
        columns = {name for part in entry.parts for name in part.columns}
        if any(re.search(pattern, text) for text in {entry.name, entry.sql, *columns} - retained_samples):
            return True
        if entry.kind in (*ASSAYS, "probes", "genes") or not entry.parts:
            return False
        scan = read_parquet(self.transaction.locate_file(part.file) for part in entry.parts)
        rows = self.db.sql(f"FROM {scan}")
        text_columns = [
            f"{quote_identifier(name)}::VARCHAR"
            for name, sql_type in zip(rows.columns, rows.types, strict=True)
            if re.search("VARCHAR|JSON|BLOB|UUID|VARIANT", str(sql_type))
        ]
        cells = f"SELECT DISTINCT unnest([{', '.join(text_columns)}]::VARCHAR[]) AS cell FROM {scan}"
        is_retained = f"list_contains({quote_literal(sorted(retained_samples))}::VARCHAR[], cell)"
        query = f"FROM ({cells}) WHERE regexp_matches(cell, {quote_literal(pattern)}) AND NOT {is_retained} LIMIT 1"
        return bool(self.db.execute(query).fetchall())
