"""Writing rows to the ingested tables that are not assays."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import duckdb

from epiduck.common.messages import EpiduckError
from epiduck.common.quoting import quote_identifier, quote_literal
from epiduck.genomics.consequences import CLASSES
from epiduck.store.engine import copy_to_parquet, open_duckdb, read_parquet
from epiduck.store.format.manifest import Entry, Origin, Part
from epiduck.store.format.schemas import RowKind, build_empty_query
from epiduck.store.format.tombstones import is_withdrawn_sample
from epiduck.store.format.transactions import Transaction
from epiduck.store.samples.aliases import withdraw_new_aliases
from epiduck.store.samples.redaction import REDACTED_KINDS, Redactor
from epiduck.store.write.accounting import ALREADY_STORED, DUPLICATE, WITHDRAWN
from epiduck.store.write.entries import reject_differences, reject_mixed_attributes, resolve_entry, update_origins
from epiduck.store.write.row_staging import StagedRows, stage_rows
from epiduck.store.write.sources import LongSource, WriteSummary

# COMPACTION_FAN_IN parts with fewer than SMALL_PART_ROWS rows each are merged into one.
COMPACTION_FAN_IN, SMALL_PART_ROWS = 16, 1_000_000


@dataclass
class _RowWriter:
    """The state of one write. In `db`, the view `incoming` has the input rows and `stored` the table's rows."""

    transaction: Transaction
    kind: RowKind
    entry: Entry
    db: duckdb.DuckDBPyConnection
    files: list[StagedRows]
    summary: WriteSummary
    # The staged file, if it contains exactly the incoming rows and can be committed without a rewrite.
    reusable_file: StagedRows | None = None

    def fetch_column(self, query: str) -> list[str]:
        return [row[0] for row in self.db.execute(query).fetchall()]

    def count_rows(self, relation: str) -> int:
        return int(self.fetch_column(f"SELECT count(*) FROM {relation}")[0])

    def list_columns(self, relation: str) -> list[str]:
        return [name for name in self.db.sql(f"FROM {relation}").columns if name not in ("_input", "_row")]

    @property
    def unit(self) -> str:
        return f"concat_ws('/', {', '.join(self.kind.unit)})" if self.kind.unit else quote_literal(self.entry.name)

    def write_part(self, query: str, samples: Iterable[str] = ()) -> Part:
        path = self.transaction.allocate_file()
        # The kind's standard columns come first with their declared types, even if the input lacks them.
        rows = copy_to_parquet(
            self.db,
            f"{build_empty_query(self.kind.columns)} UNION ALL BY NAME ({query})" if self.kind.columns else query,
            path,
        )
        return self.build_part(path, rows, samples)

    def build_part(self, path: Path, rows: int, samples: Iterable[str]) -> Part:
        attributes: dict[str, str | None] = {}
        if "build" in self.kind.columns:
            builds = self.fetch_column(
                f"SELECT DISTINCT build FROM {read_parquet([path])} WHERE build NOTNULL ORDER BY 1"
            )
            reject_mixed_attributes(self.entry, [Part("", 0, attributes={"build": build}) for build in builds])
            attributes["build"] = builds[0] if builds else None
        return Part(path.name, rows, [*sorted(samples)], self.list_columns(read_parquet([path])), attributes)

    def describe_row(self, file: str, row: int) -> str:
        return next(staged for staged in self.files if str(staged.path) == file).describe_row(row)


def write_rows(
    transaction: Transaction, name: str, kind: RowKind, sources: Iterable[LongSource], overwrite: bool
) -> WriteSummary:
    return write_entry_rows(transaction, resolve_entry(transaction, name, kind.name), kind, sources, overwrite)


def write_entry_rows(
    transaction: Transaction, entry: Entry, kind: RowKind, sources: Iterable[LongSource], overwrite: bool
) -> WriteSummary:
    summary = WriteSummary(entry.name)
    files, origins = stage_rows(transaction, kind, sources)
    summary.rows_read = sum(file.rows for file in files)
    with open_duckdb(transaction.staging / "spill") as db:
        scans = (
            f"SELECT *, {quote_literal(str(path))} AS _input, file_row_number AS _row FROM {read_parquet([path])}"
            for path in (file.path for file in files)
        )
        typed = [build_empty_query(kind.columns)] if kind.columns else []
        db.execute(f"CREATE VIEW scanned AS {' UNION ALL BY NAME '.join([*typed, *scans])}")
        writer = _RowWriter(transaction, kind, entry, db, files, summary)
        _exclude_duplicates(writer)
        origins = _exclude_withdrawn(writer, origins)
        if transaction.base.withdrawn:
            summary.rows_skipped[WITHDRAWN] = writer.count_rows("staged") - writer.count_rows("incoming")
        stored = (
            f"FROM {read_parquet(transaction.locate_file(part.file) for part in entry.parts)}" if entry.parts else ""
        )
        db.execute(f"CREATE VIEW stored AS {stored or 'SELECT * EXCLUDE (_input, _row) FROM incoming LIMIT 0'}")
        parts = (_merge_cells if kind.merges else _replace_units)(writer, origins, overwrite)
    if parts is not None:
        reject_mixed_attributes(entry, parts)
        written_units = {*summary.added, *summary.replaced} if kind.unit == ("sample_id",) else set()
        transaction.put_entry(_record_origins(replace(entry, parts=parts), kind, origins, written_units))
    return summary


def _record_origins(entry: Entry, kind: RowKind, origins: Sequence[Origin], written_units: set[str]) -> Entry:
    if written_units and not kind.merges:
        return update_origins(entry, origins, written_units)
    # Every sheet that describes a sample is one of its origins. Replacing a whole table discards its earlier origins.
    names = {origin.name for origin in origins}
    earlier = [origin for origin in entry.origins if kind.unit and origin.name not in names]
    by_sample = kind.unit == ("sample_id",)
    return replace(
        entry, origins=[*earlier, *(origin if by_sample else replace(origin, samples=[]) for origin in origins)]
    )


def _exclude_duplicates(writer: _RowWriter) -> None:
    """Create the view `staged` with one of each set of duplicate rows. Raise if rows share a key but differ."""
    kind = writer.kind
    keys = ", ".join(kind.key)
    # A key may occur once in each sheet. In other kinds it must be unique across all inputs.
    groups = keys + ", _input" * kind.merges
    # Counting distinct hashes takes half the time of counting distinct keys.
    if not keys or not writer.fetch_column(f"SELECT count(*) > count(DISTINCT hash({groups})) FROM scanned")[0]:
        writer.db.execute("CREATE VIEW staged AS FROM scanned")
        return
    # A variant that is listed under two genes differs only in annotation. The most severe is retained.
    names = kind.columns if kind.name == "variants" else writer.list_columns("scanned")
    compared = ", ".join([*map(quote_identifier, names), *["_input"] * kind.merges])
    severity = ""
    if kind.name == "variants" and "variant_classification" in map(str.lower, writer.list_columns("scanned")):
        matches = f"[starts_with(variant_classification::VARCHAR, name) FOR name IN {quote_literal(list(CLASSES))}]"
        severity = f"list_position({matches}, true) NULLS LAST, "
    paths = quote_literal([str(file.path) for file in writer.files])
    writer.db.execute(
        f"""CREATE TABLE repeats AS SELECT {keys}, _input, _row, (list_position({paths}, _input), _row) AS _order,
            row_number() OVER (PARTITION BY {compared} ORDER BY {severity}_order) > 1 AS _is_duplicate
        FROM scanned WHERE hash({groups}) IN (SELECT hash({groups}) FROM scanned GROUP BY 1 HAVING count(*) > 1)"""
    )
    conflict = writer.db.execute(
        f"""SELECT concat_ws(':', {keys}), arg_min((_input, _row), _order, 2), min(_order, 2)[2] AS _second
        FROM repeats WHERE NOT _is_duplicate GROUP BY {groups} HAVING count(*) > 1 ORDER BY _second LIMIT 1"""
    ).fetchone()
    if conflict:
        key, (first, second), _ = conflict
        raise EpiduckError(
            f"{writer.describe_row(*second)}: {key} is a duplicate of {writer.describe_row(*first)}, "
            "with different values; remove one row."
        )
    writer.summary.rows_skipped[DUPLICATE] = writer.count_rows("repeats WHERE _is_duplicate")
    writer.db.execute(
        f"""CREATE VIEW staged AS FROM scanned ANTI JOIN (FROM repeats WHERE _is_duplicate) USING (_input, _row)
        ORDER BY list_position({paths}, _input), _row"""
    )


def _exclude_withdrawn(writer: _RowWriter, origins: Sequence[Origin]) -> list[Origin]:
    """Create the view `incoming` without withdrawn samples, and return `origins` without them."""
    transaction, incoming_samples = writer.transaction, {sample for origin in origins for sample in origin.samples}
    stored_samples = {sample for entry in transaction.base.entries.values() for sample in entry.samples}
    if transaction.tombstones and writer.kind.name == "samples":
        withdraw_new_aliases(transaction, [file.path for file in writer.files], stored_samples)
    hashes = transaction.tombstones
    withdrawn = {sample for sample in incoming_samples if is_withdrawn_sample(sample, hashes)}
    writer.summary.withdrawn = sorted(withdrawn)
    rows = "FROM staged"
    if hashes and writer.kind.name in REDACTED_KINDS:
        redactor = Redactor(writer.db, "staged", hashes, stored_samples | incoming_samples)
        rows = redactor.build_query(writer.kind.name, writer.entry.name)
    elif withdrawn:
        rows += f" WHERE ({_build_membership_sql('sample_id::VARCHAR', withdrawn)}) IS NOT TRUE"
    elif len(writer.files) == 1 and writer.files[0].is_final and not writer.summary.rows_skipped[DUPLICATE]:
        [writer.reusable_file] = writer.files
    writer.db.execute(f"CREATE VIEW incoming AS {rows}")
    return [
        replace(origin, samples=[sample for sample in origin.samples if sample not in withdrawn]) for origin in origins
    ]


def _replace_units(writer: _RowWriter, origins: Sequence[Origin], overwrite: bool) -> list[Part] | None:
    """Add or replace whole units (a sample, a track or the table). Return the new parts, or None if unchanged."""
    by_sample = writer.kind.unit == ("sample_id",)
    if by_sample:
        new, old = {sample for origin in origins for sample in origin.samples}, set(writer.entry.samples)
    else:
        new, old = (
            set(writer.fetch_column(f"SELECT DISTINCT {writer.unit} FROM {rows}")) for rows in ("incoming", "stored")
        )
    differing = sorted(_find_differing_units(writer, new & old))
    reject_differences(writer.entry, differing, origins, overwrite)
    writer.summary.added, writer.summary.replaced = sorted(new - old), differing
    writer.summary.unchanged = sorted((new & old) - set(differing))
    if unchanged := writer.summary.unchanged:
        unchanged_rows = f"incoming WHERE {_build_membership_sql(writer.unit, unchanged)}"
        writer.summary.rows_skipped[ALREADY_STORED] = writer.count_rows(unchanged_rows)
    written_units = (new - old) | set(differing)
    if not written_units:
        return None
    parts = (
        remove_units(writer.transaction, writer.db, writer.entry.parts, writer.unit, differing)
        if differing
        else list(writer.entry.parts)
    )
    condition = _build_membership_sql(writer.unit, written_units) if writer.summary.unchanged else "true"
    samples = written_units if by_sample else ()
    if writer.reusable_file and not writer.summary.unchanged:
        parts.append(writer.build_part(writer.reusable_file.path, writer.reusable_file.rows, samples))
    else:
        parts.append(writer.write_part(f"SELECT * EXCLUDE (_input, _row) FROM incoming WHERE {condition}", samples))
    writer.summary.rows_stored = parts[-1].rows
    small = [part for part in parts if part.rows < SMALL_PART_ROWS]
    if len(small) < COMPACTION_FAN_IN:
        return parts
    reject_mixed_attributes(writer.entry, parts)
    scan = read_parquet(writer.transaction.locate_file(part.file) for part in small)
    compacted = writer.write_part(f"FROM {scan}", replace(writer.entry, parts=small).samples)
    return [*(part for part in parts if part not in small), compacted]


def _build_membership_sql(unit: str, units: Collection[str]) -> str:
    return f"{unit} IN (SELECT unnest({quote_literal(sorted(units))}::VARCHAR[]))"


def _find_differing_units(writer: _RowWriter, units: set[str]) -> list[str]:
    if not units:
        return []
    condition = _build_membership_sql(writer.unit, units)
    signed_rows = f"""(SELECT 1 AS _side, * EXCLUDE (_input, _row) FROM incoming WHERE {condition})
        UNION ALL BY NAME (SELECT -1 AS _side, * FROM stored WHERE {condition})"""
    unmatched = f"SELECT * EXCLUDE (_side), sum(_side) AS _excess FROM ({signed_rows}) GROUP BY ALL HAVING _excess <> 0"
    return writer.fetch_column(f"SELECT DISTINCT {writer.unit} FROM ({unmatched})")


def remove_units(
    transaction: Transaction, db: duckdb.DuckDBPyConnection, parts: Sequence[Part], unit: str, units: Collection[str]
) -> list[Part]:
    """Return `parts`, rewritten without the rows whose `unit` expression is in `units`."""
    remaining_parts = []
    for part in parts:
        scan, condition = read_parquet([transaction.locate_file(part.file)]), _build_membership_sql(unit, units)
        remainder = replace(part, samples=[sample for sample in part.samples if sample not in units])
        if db.execute(f"FROM {scan} WHERE {condition} LIMIT 1").fetchone():
            path = transaction.allocate_file()
            remainder = replace(
                remainder,
                file=path.name,
                rows=copy_to_parquet(db, f"FROM {scan} WHERE ({condition}) IS NOT TRUE", path),
            )
        if remainder.rows or remainder.samples:
            remaining_parts.append(remainder)
    return remaining_parts


def _merge_cells(writer: _RowWriter, origins: Sequence[Origin], overwrite: bool) -> list[Part] | None:
    """Merge a sheet: add rows and columns, and fill NULL cells. Other cells change only if `overwrite` is true."""
    keys = ", ".join(writer.kind.unit)
    if writer.reusable_file and not writer.entry.parts:
        writer.summary.added = writer.fetch_column(f"SELECT {writer.unit} FROM incoming")
        writer.summary.rows_stored = writer.reusable_file.rows
        return [
            writer.build_part(
                writer.reusable_file.path,
                writer.reusable_file.rows,
                writer.summary.added if keys == "sample_id" else (),
            )
        ]
    input_columns = {name.lower() for file in writer.files for name in file.input_schema.names}
    writer.db.execute(
        """CREATE TABLE combined AS SELECT *, row_number() OVER () AS _order FROM (
            (SELECT *, false AS _new FROM stored) UNION ALL BY NAME (SELECT *, true AS _new FROM incoming))"""
    )
    names = [name for name in writer.list_columns("combined") if name not in ("_new", "_order")]
    values = [name for name in names if name.lower() in input_columns and name not in writer.kind.unit]
    duplicates = f"SELECT {writer.unit} FROM combined GROUP BY ALL HAVING count(*) > 1"
    writer.db.execute(f"CREATE TABLE repeated AS FROM combined WHERE {writer.unit} IN ({duplicates})")
    for name in values:
        _reject_conflicting_values(writer, name, overwrite)
    cells, changes = [], ["false"]
    for name, column in ((name, quote_identifier(name)) for name in names):
        old, new = (f"any_value({column}) FILTER ({side})" for side in ("NOT _new", "_new"))
        cells.append(f"{new if overwrite and name in values else f'any_value({column})'} AS {column}")
        changes.append(f"{cells[-1].removesuffix(f' AS {column}')} IS DISTINCT FROM {old}")
    writer.db.execute(
        f"""CREATE TABLE merged AS SELECT {", ".join(cells)}, min(_order) AS _order, bool_and(_new) AS _added,
        {" OR ".join(changes)} AS _changed FROM repeated GROUP BY {writer.unit}"""
    )
    unique_rows = "FROM combined ANTI JOIN repeated USING (_order)"
    writer.summary.added = writer.fetch_column(
        f"SELECT {writer.unit} {unique_rows} WHERE _new UNION ALL SELECT {writer.unit} FROM merged WHERE _added"
    )
    writer.summary.replaced = writer.fetch_column(f"SELECT {writer.unit} FROM merged WHERE _changed AND NOT _added")
    writer.summary.unchanged = writer.fetch_column(f"SELECT {writer.unit} FROM merged WHERE NOT _changed")
    writer.summary.rows_stored = len(writer.summary.added) + len(writer.summary.replaced)
    writer.summary.rows_skipped[ALREADY_STORED] = len(writer.summary.unchanged)
    merged_count = writer.count_rows("repeated WHERE _new") - writer.count_rows("merged")
    writer.summary.rows_skipped["merged with a row of another input"] = merged_count
    if not writer.summary.rows_stored and len(names) == len(writer.list_columns("stored")):
        return None
    select_list = ", ".join(map(quote_identifier, names))
    rows = f"SELECT {select_list} FROM (SELECT * {unique_rows} UNION ALL BY NAME FROM merged) ORDER BY _order"
    return [
        writer.write_part(
            rows, writer.fetch_column(f"SELECT DISTINCT {keys} FROM combined") if keys == "sample_id" else ()
        )
    ]


def _reject_conflicting_values(writer: _RowWriter, name: str, overwrite: bool) -> None:
    column = quote_identifier(name)
    conflict = writer.db.execute(
        f"""SELECT {writer.unit}, list(DISTINCT {column}::VARCHAR ORDER BY {column}::VARCHAR),
            max((_input, _row)) FILTER (_new), bool_and(_new)
        FROM repeated WHERE {column} NOTNULL AND (_new OR {quote_literal(not overwrite)})
        GROUP BY 1 HAVING count(DISTINCT {column}) > 1 ORDER BY 3 LIMIT 1"""
    ).fetchone()
    if conflict:
        unit, values, location, all_new = conflict
        advice = (
            "The inputs conflict; correct one of them."
            if all_new
            else f"{writer.entry.name} already holds one of them. Use --replace to overwrite it."
        )
        raise EpiduckError(
            f"{writer.describe_row(*location)}: {unit} would have two values of {name}, "
            f"{values[0]!r} and {values[1]!r}. {advice}"
        )
