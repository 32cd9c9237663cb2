"""The kinds of argument that a function declares: how each is written in SQL, and what Python receives."""

import inspect
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from types import NoneType
from typing import Annotated, Any, Literal, TypeAliasType, Union, get_args, get_origin

import pyarrow as pa

from epiduck.common.messages import EpiduckError, format_list
from epiduck.common.quoting import quote_identifier, quote_literal
from epiduck.genomics.assays import ASSAYS
from epiduck.udfs.core.connections import CONNECTION_KEY, QUERY_ID, get_active_state
from epiduck.udfs.core.sources import ANY_ASSAY, StoredAssays, build_columns_pattern, convert_list_to_table, open_matrix

REQUIRED = inspect.Parameter.empty
# The placeholder for an omitted relation, since query_table() cannot take NULL.
OMITTED_RELATION = "_nothing"


@dataclass(frozen=True)
class Range:
    """The values that a numeric option allows, as in `Annotated[float, Range(0, 0.5)]`."""

    low: float
    high: float = float("inf")
    low_included: bool = True

    def __contains__(self, value: float) -> bool:
        return self.low < value <= self.high or (self.low_included and value == self.low)

    def __str__(self) -> str:
        low = f"at least {self.low:g}" if self.low_included else f"above {self.low:g}"
        return low if self.high == float("inf") else f"{low} and at most {self.high:g}"


type Probability = Annotated[float, Range(0, 1)]
type Positive = Annotated[float, Range(0, low_included=False)]
type Count = Annotated[int, Range(1)]

# A column of the query. A scalar function gets its values; an aggregate gets one list of them per group.
type Numbers = Annotated[pa.Array, "DOUBLE"]
type Integers = Annotated[pa.Array, "BIGINT"]
type Flags = Annotated[pa.Array, "BOOLEAN"]
type Labels = Annotated[pa.Array, "VARCHAR"]
type Vectors = Annotated[pa.Array, "DOUBLE[]"]

_SQL_TYPES = {str: "VARCHAR", float: "DOUBLE", int: "DOUBLE", bool: "BOOLEAN"}


@dataclass(frozen=True)
class RelationArgument:
    default: Any
    assay: str | None = None
    columns: Sequence[str] = ()
    prepare: Callable[[pa.Table], Any] | None = None
    optional: bool = False
    raw: bool = False


def rows(
    default: Any = REQUIRED, *, columns: Sequence[str] = (), prepare: Callable[[pa.Table], Any] | None = None
) -> Any:
    """Declare an argument that names a table, view or CTE, and arrives as an Arrow table in unspecified order.

    With a default of None it may be omitted, and is then None. `columns` keeps only those of the named
    columns that exist. `prepare` converts the table, once per statement.
    """
    return RelationArgument(default, columns=columns, prepare=prepare)


def matrix(assay: str | None, default: Any = ..., *, optional: bool = False, raw: bool = False) -> Any:
    """Declare an argument that names a relation with an assay's columns, and arrives as a Matrix.

    With `assay` None, the relation's columns identify the assay. An `optional` one arrives as None if it is NULL or has
    no rows. A `raw` one keeps the values that failed detection, and each probe's stored name.
    """
    return RelationArgument(assay if default is ... else default, assay=assay or ANY_ASSAY, optional=optional, raw=raw)


def _resolve_alias(hint: Any) -> Any:
    return _resolve_alias(hint.__value__) if isinstance(hint, TypeAliasType) else hint


@dataclass(frozen=True)
class Parameter:
    name: str
    default: Any = REQUIRED
    sql_type: str = ""
    python_type: type | None = None
    nullable: bool = False
    choices: tuple[str, ...] = ()
    allowed: Range | None = None
    relation: RelationArgument | None = None

    @classmethod
    def from_annotation(cls, name: str, hint: Any, default: Any) -> Parameter:
        if isinstance(default, RelationArgument):
            return cls(name, default.default, relation=default)
        hint = _resolve_alias(hint)
        nullable = get_origin(hint) is Union
        if nullable:
            (hint,) = (_resolve_alias(option) for option in get_args(hint) if option is not NoneType)
        extra = None
        if get_origin(hint) is Annotated:
            hint, extra = get_args(hint)
        if isinstance(extra, str):
            return cls(name, default, extra)
        if get_origin(hint) is Literal:
            return cls(name, default, "VARCHAR", str, nullable, get_args(hint))
        if get_origin(hint) is not None:
            return cls(name, default, _SQL_TYPES[get_args(hint)[0]] + "[]", get_args(hint)[0], nullable)
        return cls(name, default, _SQL_TYPES[hint], hint, nullable, allowed=extra)

    @property
    def is_column(self) -> bool:
        return self.python_type is None and self.relation is None

    def format_declaration(self, sql_type: str = "") -> str:
        default = "" if self.default is REQUIRED else f" := {quote_literal(self.default)}"
        return f"{quote_identifier(self.name)} {sql_type}{default}"

    def format_expression(self, once: bool) -> str:
        """The SQL that passes the argument. Unless the function is called `once`, a relation is passed as a token."""
        name = quote_identifier(self.name)
        if self.relation is None:
            return f"{name}::{self.sql_type}"
        named = f"coalesce({name}::VARCHAR, '{OMITTED_RELATION}')"
        if self.relation.assay:
            return f"_{self.relation.assay}({named})"
        columns = self.relation.columns
        source = f"query_table({named})"
        if columns:
            # The added column keeps the pattern from matching nothing, which is an error in DuckDB.
            pattern = quote_literal(build_columns_pattern([*columns, "_any", OMITTED_RELATION]))
            source = f"(SELECT COLUMNS({pattern}) FROM (SELECT *, 0 AS _any FROM {source}))"
        value = "list(_r)" if once else f"_keep({CONNECTION_KEY}, {QUERY_ID}, list(_r))"
        return f"(SELECT {value} FROM {source} _r)"

    def convert_value(self, array: pa.Array, stored: StoredAssays | None) -> Any:
        """What the function receives, from the first row of what DuckDB sent."""
        if self.relation is None:
            return self._validate_option(array[0].as_py())
        if self.relation.assay:
            optional = self.relation.optional
            is_omitted = (optional or self.default is None) and array.field("name")[0].as_py() == OMITTED_RELATION
            return None if is_omitted else open_matrix(array, ASSAYS.get(self.relation.assay), stored, optional)
        if pa.types.is_integer(array.type):
            return get_active_state().get_entry(array[0].as_py()).get_value(self.relation.prepare)
        return _prepare_table(convert_list_to_table(array), self.relation.prepare)

    def _validate_option(self, value: Any) -> Any:
        if value is None:
            if not self.nullable:
                raise EpiduckError(f"{self.name} cannot be NULL.")
            return None
        if isinstance(value, list):
            return [self._validate_option(item) for item in value]
        if self.choices:
            if value.lower() not in self.choices:
                raise EpiduckError(f"{self.name} is {value!r}. Choose from: {format_list(self.choices, 20)}.")
            return value.lower()
        if self.allowed and value not in self.allowed:
            raise EpiduckError(f"{self.name} is {value:g}, but must be {self.allowed}.")
        if self.python_type is int:
            if not value.is_integer():
                raise EpiduckError(f"{self.name} is {value:g}, but must be a whole number.")
            return int(value)
        return value


class _RetainedRelation:
    """A relation argument of a scalar function or aggregate, prepared once for all of the statement's batches."""

    def __init__(self, table: pa.Table) -> None:
        self._prepare = cache(partial(_prepare_table, table))
        self._lock = threading.Lock()

    def get_value(self, prepare: Callable[[pa.Table], Any] | None) -> Any:
        # DuckDB's other threads wait for the first to prepare it.
        with self._lock:
            return self._prepare(prepare)


def retain_relation(lists: pa.ChunkedArray) -> pa.Array:
    """The UDF `_keep`: retain a relation for a statement, so that it is not copied into every row."""
    return pa.array([get_active_state().add_entry(_RetainedRelation(convert_list_to_table(lists.combine_chunks())))])


def _prepare_table(table: pa.Table, prepare: Callable[[pa.Table], Any] | None) -> Any:
    if OMITTED_RELATION in table.column_names:
        return None
    table = table.drop_columns([name for name in table.column_names if name == "_any"])
    return prepare(table) if prepare else table
