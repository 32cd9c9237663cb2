"""Redacting withdrawn samples and subjects from a relation, given only the hashes of their ids."""

import re
from collections.abc import Callable, Collection

import duckdb

from epiduck.common.quoting import quote_identifier, quote_literal
from epiduck.store.format.schemas import REJECTED_ROWS
from epiduck.store.format.tombstones import (
    hash_withdrawn_id,
    is_withdrawn_sample,
    is_withdrawn_subject,
    list_sample_keys,
    make_id_key,
    redact_ids,
)

# The kinds of table that a Redactor rewrites. The others are rewritten by sample, or describe no sample.
REDACTED_KINDS = ("table", "samples", "subjects", "pedigree", "regions")
_MAX_TESTED_VALUES, _MAX_SHORT_NAME_LENGTH = 2000, 3
_INDIVIDUAL_COLUMNS = ("individual_id", "father_id", "mother_id")
_ID_COLUMN_PATTERNS = {"sample": "sample|barcode", "subject": "subject|individual|patient|donor"}
_CANDIDATE_ID_COLUMN = re.compile(r"(?<!father)(?<!mother)(?<!family)[\W_]id$|name|normal|tumou?r", re.I)


class Redactor:
    """Builds the SQL that redacts `relation`. `samples` are the sample ids in the store."""

    def __init__(
        self, db: duckdb.DuckDBPyConnection, relation: str, hashes: Collection[str], samples: Collection[str]
    ) -> None:
        self.db, self.relation, self.hashes = db, relation, set(hashes)
        self._sample_keys = {key for sample in samples for key in list_sample_keys(sample)}
        rows = db.sql(f"FROM {relation}")
        self.types = {name: str(kind) for name, kind in zip(rows.columns, rows.types, strict=True)}

    def build_query(self, kind: str, table_name: str) -> str:
        """Return a query of the rows and columns that a table of `kind` may retain."""
        cells = {name: quote_identifier(name) for name in self.types}
        condition = "false"
        if kind == "pedigree":
            cells |= {
                name: self._build_pseudonym_sql(name) for name in cells.keys() - {"sex", "twin_id", "_input", "_row"}
            }
        elif kind in ("samples", "subjects"):
            condition = self._build_withdrawn_condition(f"{kind[:-1]}_id", kind[:-1])
            # A retained row may refer to a withdrawn sample, as its matched normal.
            for name in cells.keys() - {"sample_id", "subject_id", "canonical_id", "_input"}:
                if self.types[name] == "VARCHAR" and self._contains_sample_ids(name):
                    cells[name] = f"if({self._build_withdrawn_condition(name)}, NULL, {cells[name]})"
        elif kind == "regions":
            condition = self._build_condition("track", self._is_named_for_withdrawn)
        elif table_name == REJECTED_ROWS and self.types.keys() >= {"input", "table_name"}:
            mentions = (self._build_condition(name, self._mentions_withdrawn) for name in ("input", "table_name"))
            condition = " OR ".join([self.build_row_condition(), *mentions])
        else:
            condition = self.build_row_condition()
            for name in self.find_withdrawn_columns():
                del cells[name]
        select_list = (
            ", ".join(f"{cell} AS {quote_identifier(name)}" for name, cell in cells.items()) or "NULL AS withdrawn"
        )
        return f"SELECT {select_list} FROM (FROM {self.relation} WHERE ({condition}) IS NOT TRUE)"

    def build_parent_expressions(self) -> dict[str, str]:
        """For a user's copy of a pedigree, map each parent column to SQL that pseudonymises withdrawn parents."""
        text_columns = [name for name in _INDIVIDUAL_COLUMNS[1:] if self.types.get(name) == "VARCHAR"]
        return {name: self._build_pseudonym_sql(name) for name in text_columns}

    def _build_pseudonym_sql(self, name: str) -> str:
        """Return SQL for the pedigree column `name`. A withdrawn person retains only a pseudonym, relatives and sex."""
        id_column = name if name in _INDIVIDUAL_COLUMNS else "individual_id"
        family = "family_id" if "family_id" in self.types else "''"
        global_hash, family_hash = (
            f"sha256('withdrawn person ' || {scope} || '/' || {id_column})" for scope in ("''", family)
        )
        is_withdrawn = f"list_has_any({quote_literal(sorted(self.hashes))}::VARCHAR[], [{global_hash}, {family_hash}])"
        if name == "family_id":
            is_withdrawn += " AND family_id = individual_id AND count(*) OVER (PARTITION BY family_id) = 1"
        pseudonym = (
            f"'withdrawn-' || left({global_hash}, 12)" if name in (*_INDIVIDUAL_COLUMNS, "family_id") else "NULL"
        )
        return f"if({is_withdrawn}, {pseudonym}, {quote_identifier(name)})"

    def build_row_condition(self) -> str:
        """Return a SQL condition that is true if an id column of the row contains a withdrawn id."""
        conditions = ["false"]
        for index, (name, kind) in enumerate(self.types.items()):
            for id_kind, word in _ID_COLUMN_PATTERNS.items():
                # A numeric column is an id only if its whole name says so: n_samples is a count.
                pattern = word if kind == "VARCHAR" or kind.startswith("ENUM") else rf"^({word})[\W_]?(id|name)?$"
                if re.search(pattern, name, re.I):
                    conditions.append(self._build_withdrawn_condition(name, id_kind))
            if name.lower() == "id" or (kind == "VARCHAR" and (not index or _CANDIDATE_ID_COLUMN.search(name))):
                conditions += (
                    [self._build_withdrawn_condition(name), self._build_withdrawn_condition(name, "subject")]
                    if self._contains_sample_ids(name)
                    else []
                )
        return " OR ".join(conditions)

    def find_withdrawn_columns(self) -> list[str]:
        """Return the columns that are named for a withdrawn sample, with or without a PIVOT suffix."""
        has_sample_columns = any(make_id_key(name) in self._sample_keys for name in self.types)
        return [name for name in self.types if self._is_named_for_withdrawn(name, has_sample_columns)]

    def _is_named_for_withdrawn(self, name: str, is_likely_id: bool = False) -> bool:
        """Return whether the longest sample id that `name` starts with is withdrawn."""
        for stem in (name, *(name[: separator.start()] for separator in reversed(list(re.finditer("[_.]", name))))):
            # A short name, such as t1, is not taken for another spelling of an id without further evidence.
            is_distinctive = is_likely_id or len(stem) > _MAX_SHORT_NAME_LENGTH
            if hash_withdrawn_id(stem) in self.hashes or (is_distinctive and is_withdrawn_sample(stem, self.hashes)):
                return stem == name or not stem.isdigit()
            if make_id_key(stem) in self._sample_keys:
                break
        return False

    def _mentions_withdrawn(self, text: str) -> bool:
        return bool(redact_ids(text, self.hashes) != text)

    def _list_values(self, name: str, limit: str = "ALL") -> list[str]:
        value = f"{quote_identifier(name)}::VARCHAR"
        values = f"SELECT DISTINCT {value} AS value FROM {self.relation} WHERE {value} NOTNULL"
        return [row[0] for row in self.db.execute(f"FROM ({values}) ORDER BY hash(value) LIMIT {limit}").fetchall()]

    def _contains_sample_ids(self, name: str) -> bool:
        """Return whether most of the column's distinct values are sample ids. Numbers count only in a column `id`."""
        values = self._list_values(name, str(_MAX_TESTED_VALUES))
        id_count = sum(
            not self._sample_keys.isdisjoint(list_sample_keys(value)) or is_withdrawn_sample(value, self.hashes)
            for value in values
            if name.lower() == "id" or not value.isdigit()
        )
        return 2 * id_count > len(values)

    def _build_withdrawn_condition(self, name: str, id_kind: str = "sample") -> str:
        is_withdrawn = is_withdrawn_sample if id_kind == "sample" else is_withdrawn_subject
        return self._build_condition(name, lambda value: is_withdrawn(value, self.hashes))

    def _build_condition(self, name: str, predicate: Callable[[str], bool]) -> str:
        values = [value for value in self._list_values(name) if predicate(value)]
        return f"list_contains({quote_literal(values)}::VARCHAR[], {quote_identifier(name)}::VARCHAR)"
