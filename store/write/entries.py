"""Validation and provenance updates that all ingested tables share."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from epiduck.common.messages import EpiduckError, format_list
from epiduck.store.format.manifest import Entry, Origin, Part, make_entry_key
from epiduck.store.format.schemas import DEFAULT_TABLES, STORE_VIEWS
from epiduck.store.format.tombstones import is_withdrawn_table
from epiduck.store.format.transactions import Transaction


class SampleConflictError(EpiduckError):
    """The input has different values for stored samples. `origins` are the inputs of the stored values."""

    origins: Sequence[Origin] = ()


def resolve_entry(transaction: Transaction, name: str, kind: str) -> Entry:
    """Return the entry of table `name`, empty if the table is new. Raise if `name` is invalid for `kind`."""
    entry = transaction.get_entry(make_entry_key(name))
    if entry is not None and entry.kind != kind:
        raise EpiduckError(f"{entry.name} already holds another kind ({entry.kind}). Specify a new table with --table.")
    if entry is None:
        if not name.strip() or name.startswith("_") or "." in name:
            raise EpiduckError(
                f"{name!r} is not a valid table name: it must not be blank, contain a dot or start with _."
            )
        if is_withdrawn_table(name, transaction.base.withdrawn):
            raise EpiduckError(f"The table {name} is named for a withdrawn sample. Readmit that, or change --table.")
        # A plain table, like a user table, may shadow a default table. Other kinds may use only their own default name.
        reserved_names = {*STORE_VIEWS, "samples", "subjects", *(() if kind == "table" else DEFAULT_TABLES)} - {kind}
        if name.lower() in reserved_names:
            raise EpiduckError(f"{name} is the name of a built-in table or view. Choose another with --table.")
    return entry or Entry(name, kind)


def reject_differences(entry: Entry, samples: Sequence[str], origins: Sequence[Origin], overwrite: bool) -> None:
    if samples and not overwrite:
        inputs = [origin.name for origin in origins if set(origin.samples) & set(samples)]
        error = SampleConflictError(
            f"{format_list(inputs or (origin.name for origin in origins), 3)}: {entry.name} already holds different "
            f"values for {format_list(samples, 5)}. Use --replace to overwrite them, or --table to keep both."
        )
        error.origins = [origin for origin in entry.origins if not set(samples).isdisjoint(origin.samples)]
        raise error


def reject_mixed_attributes(entry: Entry, parts: Sequence[Part]) -> None:
    """Raise if `parts` differ in build, scale, design or normalisation."""
    for name in {name for part in parts for name in part.attributes}:
        distinct_values = list(dict.fromkeys(value for part in parts if (value := part.attributes.get(name))))
        if len(distinct_values) > 1:
            raise EpiduckError(
                f"{entry.name} cannot mix {name} {distinct_values[0]} with {distinct_values[1]}. "
                f"Check --{name}, or ingest into a separate table with --table."
            )


def update_origins(entry: Entry, new_origins: Sequence[Origin], samples: Collection[str]) -> Entry:
    """Return `entry` with `samples` attributed to `new_origins` instead of their earlier origins.

    `samples` is empty for a table that is not stored by sample, which lists every input that changed it.
    """
    earlier = [
        replace(origin, samples=[sample for sample in origin.samples if sample not in samples])
        for origin in entry.origins
    ]
    later = [
        replace(origin, samples=[sample for sample in origin.samples if sample in samples]) for origin in new_origins
    ]
    if not samples:
        return replace(entry, origins=[*entry.origins, *(replace(origin, samples=[]) for origin in new_origins)])
    return replace(entry, origins=[origin for origin in earlier + later if origin.samples])
