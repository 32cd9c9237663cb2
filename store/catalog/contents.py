"""A summary of a store's contents, computed from its manifest alone."""

from epiduck.store.format.manifest import MACRO, RESULT, VIEW, Entry, Manifest


def get_row_count(entry: Entry) -> int | None:
    """Return the row count, or None if the manifest does not determine it, as for a view or after a replacement."""
    if entry.kind in (VIEW, MACRO, "samples") or any(None in part.samples for part in entry.parts):
        return None
    return sum(part.cells if entry.features else part.rows for part in entry.parts)


def describe_size(entry: Entry, manifest: Manifest) -> str:
    if entry.kind == "samples":
        entries = manifest.entries.values() if entry.name.lower() == "samples" else [entry]
        return f"{len({sample for sample_table in entries for sample in sample_table.samples}):,} samples"
    if entry.features:
        return f"{max((part.rows for part in entry.parts), default=0):,} features × {len(entry.samples):,} samples"
    row_total = get_row_count(entry)
    return (
        "" if row_total is None else f"{row_total:,} rows" + f" of {len(entry.samples):,} samples" * bool(entry.samples)
    )


def list_contents(manifest: Manifest, fresh: set[str]) -> list[tuple[str, str, str]]:
    """Return the name, kind and size of each entry. `fresh` has the lower-case names of up-to-date stored results."""
    entries = list(manifest.entries.values())
    if not manifest.get_relation("samples") and any(entry.samples for entry in entries):
        entries.append(Entry("samples", "samples"))

    def describe_kind(entry: Entry) -> str:
        if entry.kind != RESULT:
            return entry.kind.replace("_", "-")
        return "stored result" + ", out of date" * (entry.name.lower() not in fresh)

    ordered = sorted(entries, key=lambda entry: (not entry.is_ingested, entry.name.lower()))
    return [(entry.name, describe_kind(entry), describe_size(entry, manifest)) for entry in ordered]
