"""The views `samples` and `subjects`, which combine the sample sheets, the clinical tables and the TCGA barcodes."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from epiduck.common.quoting import quote_identifier, quote_literal
from epiduck.genomics.tissues import is_primary_tumour
from epiduck.store.engine import read_parquet
from epiduck.store.format.manifest import Entry
from epiduck.store.format.schemas import build_empty_query
from epiduck.store.samples.identity import ALIAS_COLUMNS, SampleIdentity, SheetIndex, parse_barcode

_ID_COLUMNS = {"sample_id": "VARCHAR", "subject_id": "VARCHAR"}


def build_samples_query(sheet: str, columns: list[str], include_assayed: bool = False) -> str:
    """Build a samples query from the query `sheet`. `include_assayed` adds the assayed samples that `sheet` lacks."""
    rows = f"({sheet})"
    if include_assayed:
        unlisted = f"SELECT DISTINCT sample_id FROM ingested.table_samples ANTI JOIN {rows} USING (sample_id)"
        rows = f"({rows} UNION ALL BY NAME ({unlisted} ORDER BY sample_id))"
    others = "".join(f", {quote_identifier(name)}" for name in columns if name not in _ID_COLUMNS)
    return f"SELECT sample_id, coalesce(subject_id, sample_id) AS subject_id{others} FROM {rows}"


class SampleRegistry:
    """The samples of a commit or a transaction. `locate` maps a file name to its path."""

    def __init__(self, entries: Iterable[Entry], locate: Callable[[str], Path]) -> None:
        ingested = [entry for entry in entries if entry.is_ingested]
        default_tables = {entry.kind: entry for entry in ingested if entry.name.lower() == entry.kind}
        self.sheet, self.subjects = (default_tables.get(kind) or Entry(kind, kind) for kind in ("samples", "subjects"))
        self.tables = [entry for entry in ingested if entry.kind != "samples" and entry.samples]
        self._locate = locate
        sheet_samples = self.sheet.samples
        self.measured = {sample for entry in self.tables for sample in entry.samples}
        # In most stores every sample id occurs verbatim in the sheet, so no matching is needed.
        matches_verbatim = not self.subjects.parts and (not sheet_samples or self.measured.issubset(sheet_samples))
        self.identities: dict[str, SampleIdentity] | None = None
        self.subject_ids: dict[str, str] = {}
        if not matches_verbatim or any(
            parse_barcode(name) for name in {*sheet_samples, *self.measured} if name[:4].upper() == "TCGA"
        ):
            self._resolve_identities()

    def _resolve_identities(self) -> None:
        columns = self._read_columns(self.sheet, {"sampleid", "subjectid", "canonicalid", *ALIAS_COLUMNS})
        self.subject_ids = {
            parse_barcode(subject_id) or subject_id: subject_id
            for subject_id in self._read_columns(self.subjects, {"subjectid"}).get("subjectid", [])
        }
        self.identities = SheetIndex(columns.get("sampleid", []), columns).resolve_samples(self.measured)

    def match_sheet_rows(self, names: Collection[str]) -> dict[str, str]:
        """Map each of `names` that matches a sheet row, such as an array position, to that row's id."""
        columns = self._read_columns(self.sheet, {"sampleid", *ALIAS_COLUMNS})
        identities = SheetIndex(columns.get("sampleid", []), columns).resolve_samples(names)
        return {name: identities[name].rows[0] for name in names if identities[name].rows}

    def _read_columns(self, entry: Entry, selected_columns: Collection[str]) -> dict[str, list[Any]]:
        if not entry.parts:
            return {}
        [part] = entry.parts
        name_by_key = {re.sub(r"[\W_]", "", name.lower()): name for name in reversed(part.columns)}
        names = {key: name for key, name in name_by_key.items() if key in selected_columns}
        with pq.ParquetFile(self._locate(part.file)) as file:
            table = file.read(list(names.values()), use_threads=False)
        return {key: table[name].cast(pa.string()).to_pylist() for key, name in names.items()}

    def _find_subject_row(self, identity: SampleIdentity) -> str | None:
        return self.subject_ids.get(parse_barcode(identity.subject_id) or identity.subject_id)

    def list_undescribed_samples(self) -> list[str]:
        """Return the assayed samples that match neither a sample row nor a subject row."""
        if self.identities is None:
            return sorted(self.measured.difference(self.sheet.samples))
        return [
            name
            for name, identity in self.identities.items()
            if not identity.rows and not self._find_subject_row(identity)
        ]

    def list_unmeasured_samples(self) -> list[str]:
        """Return the sheet's samples that occur in no table."""
        return [name for name in self.identities or self.sheet.samples if name not in self.measured]

    def build_views(self) -> dict[str, str]:
        """Return the queries of `unmatched_samples` and, unless the store is empty, of `samples` and `subjects`."""
        undescribed = set(self.list_undescribed_samples())
        unmatched = [
            (sample, table.name, "samples")
            for table in self.tables
            for sample in table.samples
            if sample in undescribed
        ]
        unmatched += [(name, "samples", "data") for name in self.list_unmeasured_samples()]
        sampled = {self._find_subject_row(identity) for identity in (self.identities or {}).values()}
        unmatched += [(name, "subjects", "samples") for name in self.subject_ids.values() if name not in sampled]
        views = {"unmatched_samples": _build_values_query(["id", "found_in", "missing_from"], unmatched)}
        if self.sheet.parts or self.subjects.parts or self.measured:
            views |= {"samples": self._build_samples_view(), "subjects": self._build_subjects_view()}
        return views

    def _build_scan(self, entry: Entry, columns: Mapping[str, str]) -> tuple[str, list[str]]:
        if not entry.parts:
            return build_empty_query(columns), []
        return f"FROM {read_parquet(self._locate(part.file) for part in entry.parts)}", entry.parts[0].columns

    def _list_derived_columns(self) -> list[str]:
        identities = (self.identities or {}).items()
        derived = ["tissue"] * any(identity.tissue for _, identity in identities)
        return derived + ["canonical_id"] * any(identity.canonical_id != name for name, identity in identities)

    def _build_samples_view(self) -> str:
        sheet, columns = self._build_scan(self.sheet, _ID_COLUMNS)
        subjects, clinical = self._build_scan(self.subjects, {"subject_id": "VARCHAR"})
        if self.identities is None:
            return build_samples_query(sheet, columns, include_assayed=True)
        if not self.identities:
            # While the store has no samples, each subject is listed as one sample.
            return build_samples_query(f"SELECT subject_id AS sample_id, * {subjects}", clinical)
        links = [f"_row{rank}" for rank in range(max(len(identity.rows) for identity in self.identities.values()))]
        ids = _build_values_query(
            ["sample_id", "subject_id", "canonical_id", "tissue", "_subject", *links],
            [
                (name, item.subject_id, item.canonical_id, item.tissue, self._find_subject_row(item), *item.rows)
                for name, item in self.identities.items()
            ],
        )
        # Each cell is the first non-NULL value among the sample's rows, its subject's row and its barcode.
        sources = {link: _ColumnSource(sheet, columns) for link in links}
        sources["_clinical"] = _ColumnSource(subjects, clinical)
        sources["_ids"] = _ColumnSource(
            f"SELECT *, row_number() OVER () AS _order FROM ({ids})", self._list_derived_columns()
        )
        cells, relations = _coalesce_sources(sources)
        joins = "".join(f" LEFT JOIN {relations[link]} ON {link}.sample_id = _ids.{link}" for link in links)
        return f"""SELECT _ids.sample_id, _ids.subject_id{cells} FROM {relations["_ids"]}{joins}
            LEFT JOIN {relations["_clinical"]} ON _clinical.subject_id = _ids._subject ORDER BY _ids._order"""

    def _build_subjects_view(self) -> str:
        """A cell is the clinical table's, or else the value on which the subject's primary tumours or samples agree."""
        subjects, clinical = self._build_scan(self.subjects, {"subject_id": "VARCHAR"})
        if not self.sheet.samples and not self.measured:
            return subjects
        names = [*self._build_scan(self.sheet, _ID_COLUMNS)[1], *self._list_derived_columns()]
        names = list(
            {name.lower(): name for name in names if name.lower() not in (*_ID_COLUMNS, "canonical_id")}.values()
        )
        lower_names = [name.lower() for name in names]
        labels = {*self._read_columns(self.sheet, {"tissue"}).get("tissue", []), "tumour"}
        primary_labels = quote_literal(sorted(filter(is_primary_tumour, labels)))
        is_primary = f"tissue::VARCHAR IN {primary_labels}" if "tissue" in lower_names else "false"
        # Ids such as 1, 2, 3 can repeat across families.
        family = "coalesce(family_id, max(family_id) OVER (PARTITION BY subject_id))"
        cell = "COLUMNS(* EXCLUDE (subject_id, _order, _family, _is_primary))"
        agreed = ", ".join(
            f"CASE WHEN min({value}) = max({value}) THEN min({value}) END"
            for value in (f"CASE WHEN _is_primary THEN {cell} END", cell)
        )
        sampled = f"""SELECT subject_id, min(_order) AS _order{f", coalesce({agreed})" * bool(names)}
            FROM (
                SELECT {", ".join(["subject_id", *map(quote_identifier, names)])}, _order, {is_primary} AS _is_primary,
                    {family if "family_id" in lower_names else "0"} AS _family
                FROM (SELECT *, row_number() OVER () AS _order FROM ingested.samples))
            GROUP BY subject_id, _family"""
        row_by_subject = {item.subject_id: self._find_subject_row(item) for item in (self.identities or {}).values()}
        links = _build_values_query(["subject_id", "_subject"], list(row_by_subject.items()))
        numbered = f"SELECT *, row_number() OVER () AS _order FROM ({subjects})"
        sources = {"_clinical": _ColumnSource(numbered, clinical), "_sampled": _ColumnSource(sampled, names)}
        cells, relations = _coalesce_sources(sources)
        return f"""SELECT coalesce(_sampled.subject_id, _clinical.subject_id) AS subject_id{cells}
            FROM {relations["_sampled"]} LEFT JOIN ({links}) _links ON _links.subject_id = _sampled.subject_id
            FULL JOIN {relations["_clinical"]} ON _clinical.subject_id = _links._subject
            ORDER BY _clinical._order, _sampled._order"""


class _ColumnSource(NamedTuple):
    query: str
    columns: Sequence[str]


def _coalesce_sources(sources: Mapping[str, _ColumnSource]) -> tuple[str, dict[str, str]]:
    """Return a select list of each column's first non-NULL value among `sources`, and their relations by alias."""
    aliases_by_name: dict[str, list[str]] = defaultdict(list)
    spellings: dict[str, str] = {}
    for alias, source in sources.items():
        for name in (name for name in source.columns if name.lower() not in _ID_COLUMNS):
            aliases_by_name[spellings.setdefault(name.lower(), quote_identifier(name))].append(alias)
    cells = "".join(
        f", coalesce({', '.join(f'{alias}.{name}' for alias in aliases)}) AS {name}"
        for name, aliases in aliases_by_name.items()
    )
    relations = {}
    for alias, source in sources.items():
        # A union with no rows gives a shared column one type. coalesce() would refuse numbers beside text.
        parts = [f"({source.query})"]
        for other in (other for other in sources if sources[other].query != source.query):
            if shared := [name for name, aliases in aliases_by_name.items() if alias in aliases and other in aliases]:
                parts.append(f"(SELECT {', '.join(shared)} FROM ({sources[other].query}) WHERE false)")
        relations[alias] = f"({' UNION ALL BY NAME '.join(dict.fromkeys(parts))}) {alias}"
    return cells, relations


def _build_values_query(names: Sequence[str], rows: Sequence[Sequence[str | None]]) -> str:
    """Build a query of text rows. One JSON literal parses much faster than thousands of SQL literals."""
    cells = ", ".join(f"_row[{position}] AS {name}" for position, name in enumerate(names, 1))
    return f"SELECT {cells} FROM (SELECT unnest({quote_literal(json.dumps(rows))}::JSON::VARCHAR[][]) AS _row)"
