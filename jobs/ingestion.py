"""Ingests a run's inputs in one commit. An invalid file is rejected without blocking the others."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

from epiduck.common.messages import EpiduckError, format_list, notify
from epiduck.genomics.assays import ASSAYS
from epiduck.ingest.inputs import Input, gather_inputs
from epiduck.ingest.pipeline import ingest_into
from epiduck.jobs.discovery import WatchedInput, record_rejection, scan_directory
from epiduck.jobs.job_file import Job, WatchSpec
from epiduck.jobs.records import RunRecord
from epiduck.jobs.state import JobState
from epiduck.store.engine import open_duckdb
from epiduck.store.errors import format_error, is_interrupt, is_resource_exhausted
from epiduck.store.format.manifest import Entry, Origin, make_entry_key
from epiduck.store.format.schemas import ROW_KINDS
from epiduck.store.format.tombstones import hash_withdrawn_id, redact_ids
from epiduck.store.format.transactions import Transaction, begin_transaction
from epiduck.store.samples.registry import SampleRegistry
from epiduck.store.write.assay_writer import remove_samples
from epiduck.store.write.entries import SampleConflictError, update_origins
from epiduck.store.write.row_writer import remove_units
from epiduck.store.write.sources import WriteSummary


def ingest_inputs(job: Job, pending_inputs: Sequence[WatchedInput], state: JobState, record: RunRecord) -> None:
    options: dict[str, Any] = {"job": job.name, "ingests": []}
    with begin_transaction(job.store, "ingest", options) as transaction:
        ingester = _JobIngester(transaction)
        processed_inputs: list[WatchedInput] = []
        for watch, group in groupby(pending_inputs, lambda watched_input: watched_input.watch):
            processed_inputs += ingester.ingest_directory(watch, list(group), scan_directory(watch, state))
            option_strings = {name: str(value) for name, value in watch.options.items()}
            options["ingests"].append({"kind": watch.kind, "table": watch.table, **option_strings})
        if any(watched_input.watch.kind == "samples" for watched_input in pending_inputs):
            for watch in (candidate for candidate in job.watches if candidate.kind == "idat"):
                directory_inputs = scan_directory(watch, state)
                if renamed_arrays := ingester.find_renamed_arrays(watch, directory_inputs):
                    processed_inputs += ingester.ingest_directory(watch, renamed_arrays, directory_inputs)
    record.ingested += dict.fromkeys(ingester.ingested)
    state_updates = {}
    for watched_input in processed_inputs:
        if watched_input.key not in ingester.results:
            record.waiting += watched_input.names
            continue
        result = {"cause": None, "tables": [], **watched_input.previous_state, **ingester.results[watched_input.key]}
        if result["cause"]:
            notify(f"Set aside: {result['cause']}")
            record_rejection(record, watched_input, result["cause"])
        commit = transaction.commit or transaction.base.commit
        state_updates[watched_input.key] = result | {
            "stamp": watched_input.file_stats,
            "settings": watched_input.settings_hash,
            "commit": commit,
        }
    state.update(redact_ids(state_updates, transaction.base.withdrawn))


class _JobIngester:
    def __init__(self, transaction: Transaction) -> None:
        self.transaction = transaction
        self.ingested: list[str] = []
        # By input key: its tables and hashes, or the cause of its rejection. A file still being written has no entry.
        self.results: dict[str, dict[str, Any]] = {}
        self.inputs: dict[str, Input] = {}
        # The current name of each file in the directory, by its SHA-256 at the previous ingest.
        self._name_by_hash: dict[str | None, str] = {}
        self._has_removed_rows = False

    def ingest_directory(
        self, watch: WatchSpec, pending_inputs: list[WatchedInput], directory_inputs: list[WatchedInput]
    ) -> list[WatchedInput]:
        """Ingest `pending_inputs`, a subset of `directory_inputs`, and return every input that was processed."""
        # Sample ids derived from file names depend on all files in the directory, not only on the pending ones.
        self.inputs = {
            item.name: item for item in gather_inputs([path for item in directory_inputs for path in item.paths])
        }
        self._name_by_hash = {
            digest: name
            for item in directory_inputs
            for digest, name in zip(item.previous_state.get("sha256", ()), item.names, strict=False)
        }
        self._has_removed_rows = False
        stored_names = {origin.name for entry in self.transaction.base.entries.values() for origin in entry.origins}
        new_inputs, corrected_inputs = [], []
        if watch.replace:
            # Of two conflicting files, the one ingested last takes precedence.
            pending_inputs = sorted(pending_inputs, key=lambda watched_input: watched_input.modified_ns)
        for watched_input in pending_inputs:
            if not watched_input.previous_state.get("tables") and stored_names.isdisjoint(watched_input.names):
                new_inputs.append(watched_input)
            elif self._has_unchanged_content(watched_input):
                self.results[watched_input.key] = {"cause": None}
            else:
                corrected_inputs.append(watched_input)
        if corrected_inputs:
            # One batch, since a sample may have moved between the files.
            self._ingest_with_bisection(corrected_inputs, corrected=True)
        if new_inputs:
            self._ingest_with_bisection(new_inputs, corrected=_requires_full_rebuild(watch.kind))
        # Samples removed from a corrected file may be duplicated in another file, which must then be re-ingested.
        pending_keys = {watched_input.key for watched_input in pending_inputs}
        duplicate_inputs = [
            item
            for item in directory_inputs
            if self._has_removed_rows and not watch.replace and item.key not in pending_keys
            if item.previous_state.get("repeats")
            and item.previous_state["stamp"] == item.file_stats
            and not item.previous_state["cause"]
        ]
        if duplicate_inputs:
            self._ingest_with_bisection(duplicate_inputs, corrected=_requires_full_rebuild(watch.kind))
        return pending_inputs + duplicate_inputs

    def find_renamed_arrays(self, watch: WatchSpec, directory_inputs: list[WatchedInput]) -> list[WatchedInput]:
        """Return the stored arrays whose sample_id a corrected sample sheet has changed."""
        entry = self.transaction.get_entry(make_entry_key(watch.table or "methylation"))
        samples_by_file = {origin.name: origin.samples for origin in entry.origins} if entry else {}
        samples = SampleRegistry(
            filter(None, [self.transaction.get_entry(make_entry_key("samples"))]), self.transaction.locate_file
        )
        sample_id_by_array = samples.match_sheet_rows([array.array_name for array in directory_inputs])
        return [
            replace(array, previous_state=array.previous_state | {"settings": None})
            for array in directory_inputs
            if array.array_name in sample_id_by_array
            if any(
                set(samples_by_file.get(name, ())) - {array.array_name, sample_id_by_array[array.array_name]}
                for name in array.names
            )
        ]

    def _has_unchanged_content(self, watched_input: WatchedInput) -> bool:
        previous_state = watched_input.previous_state
        if (
            previous_state.get("settings") != watched_input.settings_hash
            or previous_state.get("cause")
            or not watched_input.is_unchanged()
        ):
            return False
        tables_exist = all(map(self.transaction.base.get_relation, previous_state["tables"]))
        return tables_exist and previous_state["sha256"] == [
            self.inputs[name].compute_digest() for name in watched_input.names
        ]

    def _ingest_with_bisection(self, pending_inputs: list[WatchedInput], corrected: bool) -> None:
        """Ingest the inputs as one batch, which is fastest. On failure, bisect to isolate the invalid inputs."""
        transaction = self.transaction
        updates, inputs = dict(transaction.updates), list(transaction.inputs)
        try:
            names = [name for watched_input in pending_inputs for name in watched_input.names]
            outcomes = (self._ingest_corrected if corrected else self._ingest_new)(pending_inputs[0].watch, names)
            if not all(watched_input.is_unchanged() for watched_input in pending_inputs):
                raise EpiduckError("An input file was modified during the ingest.")
        except Exception as error:
            if is_interrupt(error) or is_resource_exhausted(error):
                raise
            transaction.updates, transaction.inputs = updates, inputs
            if midpoint := len(pending_inputs) // 2:
                self._ingest_with_bisection(pending_inputs[:midpoint], corrected)
                self._ingest_with_bisection(pending_inputs[midpoint:], corrected)
            elif pending_inputs[0].is_unchanged():
                self.results[pending_inputs[0].key] = {"cause": format_error(error)}
            return
        notify("\n".join(map(str, outcomes)))
        self.ingested += names
        hashes = {item["name"]: item["sha256"] for item in transaction.inputs}
        tables = [outcome.table for outcome in outcomes if transaction.get_entry(make_entry_key(outcome.table))]
        has_duplicates = any(
            outcome.unchanged for outcome in outcomes if outcome.table != "samples" or len(outcomes) == 1
        )
        watch, samples_by_file = pending_inputs[0].watch, defaultdict[str, set[str]](set)
        for entry in filter(None, (transaction.get_entry(make_entry_key(table)) for table in tables)):
            for origin in entry.origins:
                samples_by_file[origin.name].update(origin.samples)
        # In these cases the origins do not list every sample in the file.
        has_unlisted_samples = (
            has_duplicates or watch.replace or _is_pooled(watch.kind) or any(outcome.withdrawn for outcome in outcomes)
        )
        for watched_input in pending_inputs:
            self.results[watched_input.key] = {
                "cause": None,
                "tables": tables,
                "sha256": [*map(hashes.get, watched_input.names)],
                "repeats": has_duplicates,
                "holds": None
                if has_unlisted_samples
                else sorted(
                    {hash_withdrawn_id(item) for name in watched_input.names for item in samples_by_file[name]}
                ),
            }

    def _ingest_files(self, watch: WatchSpec, names: list[str], replacing: bool = False) -> list[WriteSummary]:
        inputs = [self.inputs[name] for name in names]
        options = {"table": watch.table, "replace": watch.replace or replacing, **watch.options}
        return ingest_into(self.transaction, watch.kind, inputs, **options)

    def _ingest_new(self, watch: WatchSpec, names: list[str]) -> list[WriteSummary]:
        """Ingest new files. One that extends a stored sample is ingested together with that sample's earlier files."""
        try:
            return self._ingest_files(watch, names)
        except SampleConflictError as conflict:
            hash_by_name = {self._get_current_name(origin): origin.sha256 for origin in conflict.origins}
            if not hash_by_name or any(
                name not in self.inputs or self.inputs[name].compute_digest() != hash_by_name[name]
                for name in hash_by_name
            ):
                raise
            try:
                return self._ingest_corrected(watch, [*names, *hash_by_name])
            except EpiduckError:
                raise conflict from None

    def _get_current_name(self, origin: Origin) -> str:
        """Return the origin's current path, which differs if the file was moved or renamed after its ingest."""
        return origin.name if origin.name in self.inputs else self._name_by_hash.get(origin.sha256, origin.name)

    def _ingest_corrected(self, watch: WatchSpec, names: list[str]) -> list[WriteSummary]:
        """Ingest corrected files, replacing only the rows that came from their previous versions."""
        affected_entries = []
        for entry in self._find_tables_from_files(watch, names):
            sources = dict.fromkeys(origin.name for origin in entry.origins)
            missing_files = sorted(sources.keys() - (names if watch.replace else self.inputs.keys()))
            if _is_pooled(entry.kind) and not missing_files:
                # The table's rows do not record their source file, so it is rebuilt from all of its files.
                self.transaction.drop_entry(entry.key)
                names, self._has_removed_rows = list(dict.fromkeys([*sources, *names])), True
            elif _requires_full_rebuild(entry.kind) and not watch.replace:
                raise EpiduckError(
                    f"{names[0]} shares table {entry.name} with files that are no longer in the directory. "
                    f"Restore {format_list(missing_files)}."
                )
            else:
                self.transaction.put_entry(entry)
                affected_entries.append(entry)
        names = self._add_related_files(names, affected_entries)
        samples_by_table = {entry.key: _get_samples_from_files(entry, names) for entry in affected_entries}
        outcomes = self._ingest_files(watch, names, replacing=bool(affected_entries))
        for outcome in outcomes:
            if not (table := self.transaction.get_entry(make_entry_key(outcome.table))) or not table.samples:
                continue
            previous_samples = samples_by_table.get(table.key, set())
            if (
                (conflicting_samples := set(outcome.replaced) - previous_samples)
                and table.kind != "samples"
                and not watch.replace
            ):
                raise EpiduckError(
                    f"{names[0]}: {table.name} has different values for {format_list(sorted(conflicting_samples))} "
                    "from another file."
                )
            samples_in_other_files = {
                sample for origin in table.origins if origin.name not in names for sample in origin.samples
            }
            if removed_samples := previous_samples - {
                *outcome.added,
                *outcome.replaced,
                *outcome.unchanged,
                *samples_in_other_files,
            }:
                self._has_removed_rows = True
                notify(
                    f"{names[0]} no longer contains {format_list(sorted(removed_samples))}; removed from {table.name}."
                )
                self.transaction.put_entry(
                    update_origins(self._remove_samples(table, removed_samples), [], removed_samples)
                )
        return outcomes

    def _find_tables_from_files(self, watch: WatchSpec, names: list[str]) -> Iterator[Entry]:
        """Yield the tables that contain rows from the named files."""
        for key in sorted({*self.transaction.base.entries, *self.transaction.updates}):
            if entry := self.transaction.get_entry(key):
                origins = [replace(origin, name=self._get_current_name(origin)) for origin in entry.origins]
                is_rebuild_target = _requires_full_rebuild(entry.kind) and key == make_entry_key(
                    watch.table or watch.kind
                )
                if any(origin.name in (self.inputs if is_rebuild_target else names) for origin in origins):
                    yield replace(entry, origins=origins)

    def _add_related_files(self, names: list[str], entries: list[Entry]) -> list[str]:
        """Extend `names` with every file that shares a sample with them, such as one file per chromosome."""
        while True:
            related_names = {
                origin.name
                for entry in entries
                if entry.kind != "samples"
                for origin in entry.origins
                if not _get_samples_from_files(entry, names).isdisjoint(origin.samples)
            }
            if not (added_names := sorted(related_names - set(names))):
                return names
            if missing_files := [name for name in added_names if name not in self.inputs]:
                raise EpiduckError(
                    f"{names[0]} shares samples with files that are no longer in the directory. "
                    f"Restore {format_list(missing_files)}."
                )
            names = names + added_names

    def _remove_samples(self, entry: Entry, samples: set[str]) -> Entry:
        if entry.kind in ASSAYS:
            return remove_samples(self.transaction, entry, samples)
        with open_duckdb() as db:
            return replace(entry, parts=remove_units(self.transaction, db, entry.parts, "sample_id", samples))


def _is_pooled(kind: str) -> bool:
    """Whether tables of this kind have rows that cannot be attributed to one sample's files."""
    return kind in ROW_KINDS and (ROW_KINDS[kind].merges or ROW_KINDS[kind].unit != ("sample_id",))


def _requires_full_rebuild(kind: str) -> bool:
    """Whether tables of this kind must be ingested from all of their files at once."""
    return kind in ROW_KINDS and not ROW_KINDS[kind].unit


def _get_samples_from_files(entry: Entry, names: Sequence[str]) -> set[str]:
    return {sample for origin in entry.origins if origin.name in names for sample in origin.samples}
