"""Matching sample ids to sample sheet rows. Assays retain the ids of their input files."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

# Sheet columns that contain aliases of the sample id, in lower case and without punctuation.
ALIAS_COLUMNS = frozenset(
    {"alias", "chipposition", "geoaccession", "gsm", "title", "samplename", "barcode", "samplebarcode", "basename"}
    | {"aliquot", "aliquotid", "aliquotbarcode", "gdcaliquot", "uuid", "sampleuuid", "aliquotuuid"}
)
# R's make.names replaces the dashes with dots.
_BARCODE = re.compile(r"(?i)TCGA[-._]\w\w[-._][^\W_]{4}(?:[-._]\d\d[A-Z]?(?:[-._][^\W_]+)*)?")
_EMBEDDED_ID = re.compile(r"gsm\d+|\d{10,12}_r\d\dc\d\d")
_R_PREFIX, _NON_WORD = re.compile(r"^x(?=\d)"), re.compile(r"\W")
_PATIENT_LENGTH, _SAMPLE_LENGTH = 12, 15
_TISSUES = {
    **dict.fromkeys(("01", "02", "03", "04", "05", "08", "09", "40"), "tumour"),
    **dict.fromkeys(("06", "07"), "metastasis"),
    **{"10": "blood", "11": "adjacent", "12": "buccal", "13": "cell line", "14": "bone marrow", "20": "control"},
}


def parse_barcode(name: str) -> str | None:
    """Return `name` in TCGA's spelling if it is a barcode of any length, otherwise None."""
    return name.upper().replace(".", "-").replace("_", "-") if _BARCODE.fullmatch(name) else None


def _normalise_id(name: str) -> str:
    """Return the comparison key of an id, which is invariant under R's make.names."""
    return _R_PREFIX.sub("", _NON_WORD.sub("_", name.lower()))


@dataclass
class SampleIdentity:
    # The ids of the sheet rows that describe the sample, the most specific first.
    rows: list[str]
    subject_id: str
    # The id of the biological sample, which its aliquots and replicates share.
    canonical_id: str
    # The tissue that a TCGA barcode encodes.
    tissue: str | None = None


@dataclass
class SheetIndex:
    """An index of a sheet's ids, with its `subject_id`, `canonical_id` and alias columns."""

    ids: Sequence[str]
    columns: Mapping[str, Sequence[str | None]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._index_by_id = {name: index for index, name in enumerate(self.ids)}
        self._ids_by_key, self._ids_by_alias, self._ids_by_prefix = (defaultdict[str, set[str]](set) for _ in range(3))
        for name in self.ids:
            self._ids_by_key[_normalise_id(name)].add(name)
            for prefix in _list_barcode_prefixes(parse_barcode(name)):
                if len(prefix) > _PATIENT_LENGTH:
                    self._ids_by_prefix[prefix].add(name)
        for column in ALIAS_COLUMNS & self.columns.keys():
            for name, alias in zip(self.ids, self.columns[column], strict=True):
                if alias:
                    self._ids_by_alias[_normalise_id(alias.rpartition("/")[2])].add(name)

    def resolve_samples(self, assayed: Iterable[str]) -> dict[str, SampleIdentity]:
        """Return each sample's identity in sheet order. A row that only describes other assayed ids is omitted."""
        measured = set(assayed)
        identities = {
            name: self._resolve_sample(name) for name in [*self.ids, *sorted(measured - self._index_by_id.keys())]
        }
        superseded = {row for name, identity in identities.items() for row in identity.rows if row != name} - measured
        sample_ids = [name for name in identities if name not in superseded]
        sample_ids.sort(
            key=lambda name: self._index_by_id[identities[name].rows[0]] if identities[name].rows else len(self.ids)
        )
        return {name: identities[name] for name in sample_ids}

    def _resolve_sample(self, name: str) -> SampleIdentity:
        matched_row = name if name in self._index_by_id else self._find_aliased_row(name)
        code = parse_barcode(name) or parse_barcode(matched_row or "")
        prefix_rows = (
            row
            for prefix in _list_barcode_prefixes(code)
            for row in sorted(self._ids_by_key.get(_normalise_id(prefix), ()))
        )
        rows = list(dict.fromkeys([*filter(None, [matched_row]), *prefix_rows]))
        subject, canonical = (self._get_first_value(column, rows) for column in ("subjectid", "canonicalid"))
        if code:
            return SampleIdentity(
                rows, subject or code[:_PATIENT_LENGTH], canonical or code[:_SAMPLE_LENGTH], _TISSUES.get(code[13:15])
            )
        return SampleIdentity(rows, subject or matched_row or name, canonical or matched_row or name)

    def _find_aliased_row(self, name: str) -> str | None:
        """Return the sheet row that has `name` as an alias, or None if no row or several rows do."""
        key = _normalise_id(name)
        for rows in (
            *(
                ids_by_key.get(candidate)
                for candidate in (key, *_EMBEDDED_ID.findall(key))
                for ids_by_key in (self._ids_by_key, self._ids_by_alias)
            ),
            self._ids_by_prefix.get(parse_barcode(name) or ""),
        ):
            if rows:
                return next(iter(rows)) if len(rows) == 1 else None
        return None

    def _get_first_value(self, column: str, rows: list[str]) -> str | None:
        cells = self.columns.get(column)
        return next(filter(None, (cells[self._index_by_id[row]] for row in rows)), None) if cells else None


def _list_barcode_prefixes(code: str | None) -> list[str]:
    """Return the prefixes of `code` that identify its analyte, portion, vial, sample and patient."""
    return [code[:length] for length in (20, 19, 16, _SAMPLE_LENGTH, _PATIENT_LENGTH) if code and length < len(code)]
