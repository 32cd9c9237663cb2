"""Function declarations, from which the UDF, the SQL macro, help and completion are derived."""

import importlib
import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any, Literal

import duckdb
import pyarrow as pa

from epiduck.common import parallel
from epiduck.common.arrays import make_contiguous, to_arrow, to_struct
from epiduck.common.quoting import quote_identifier, quote_literal
from epiduck.genomics.assays import KEY_COLUMNS
from epiduck.genomics.context import activate_study_context
from epiduck.udfs.core.connections import CONNECTION_KEY, QUERY_ID, activate_state
from epiduck.udfs.core.parameters import REQUIRED, Parameter
from epiduck.udfs.core.sources import StoredAssays, build_columns_pattern
from epiduck.udfs.core.study_arguments import StudyArguments

type Kind = Literal["table function", "aggregate", "scalar"]

_KEY_TYPE = f"STRUCT({', '.join(f'{name} {sql_type}' for name, sql_type in KEY_COLUMNS.items())})"
_declared: dict[str, Function] = {}


def table_function[F: Callable[..., Any]](topic: str, columns: str, keyed: bool = False) -> Callable[[F], F]:
    """Declare a whole analysis, called once, that returns the `columns` ("name TYPE, …") by name.

    A `keyed` result starts with the key columns of `source`, whichever assay that is. The body returns those too.
    """
    return _make_decorator("table function", topic, f"STRUCT({columns})", keyed)


def aggregate[F: Callable[..., Any]](topic: str, returns: str) -> Callable[[F], F]:
    """Declare a statistic that SQL calls on a group's columns or on lists.

    Each column argument arrives as a list array with one row per group, NULL elements included and in
    unspecified order. The function returns one value per group: columns by name if it `returns` a STRUCT.
    """
    return _make_decorator("aggregate", topic, returns)


def scalar[F: Callable[..., Any]](topic: str, returns: str) -> Callable[[F], F]:
    """Declare a function of each row, which gets up to 2,048 rows at a time as Arrow arrays."""
    return _make_decorator("scalar", topic, returns)


def _make_decorator[F: Callable[..., Any]](
    kind: Kind, topic: str, returns: str, keyed: bool = False
) -> Callable[[F], F]:
    def declare_function(body: F) -> F:
        if body.__name__ in _declared:
            raise ValueError(f"{body.__name__} is declared twice")
        _declared[body.__name__] = Function(body.__name__, kind, topic, returns, body, keyed)
        return body

    return declare_function


@cache
def load_functions() -> Mapping[str, Function]:
    """Import every module of bindings, and return the functions that they declare."""
    root = Path(__file__).parents[2]
    for path in sorted((root / "udfs").rglob("*functions.py")):
        importlib.import_module(".".join(["epiduck", *path.relative_to(root).with_suffix("").parts]))
    return _declared


@dataclass(frozen=True)
class Function:
    name: str
    kind: Kind
    topic: str
    returns: str
    body: Callable[..., Any]
    keyed: bool = False

    @cached_property
    def parameters(self) -> list[Parameter]:
        """The parameters in SQL: those of the body, and then those that the study design adds."""
        return [*self._declared_parameters, *self._study.added]

    @cached_property
    def _study(self) -> StudyArguments:
        return StudyArguments(self._declared_parameters if self.kind == "table function" else [])

    @cached_property
    def _declared_parameters(self) -> list[Parameter]:
        signature_parameters = inspect.signature(self.body, eval_str=True).parameters.values()
        return [
            Parameter.from_annotation(parameter.name, parameter.annotation, parameter.default)
            for parameter in signature_parameters
        ]

    @property
    def signature(self) -> str:
        formatted = (
            p.name if p.default is REQUIRED else f"{p.name} := {quote_literal(p.default)}" for p in self.parameters
        )
        return f"{self.name}({', '.join(formatted)})"

    @cached_property
    def columns(self) -> dict[str, str]:
        """The result's columns or fields with their types; none for a single value."""
        if not re.fullmatch(r"STRUCT\(.*\)", self.returns, re.S):
            return {}
        return {name: str(kind) for name, kind in duckdb.sqltype(self.returns).children}

    def build_macro(self) -> str:
        """The text after CREATE MACRO and a schema."""
        name, udf = quote_identifier(self.name), f"_udf_{self.name}"
        head = ", ".join(p.format_declaration() for p in self.parameters)
        values = [p.format_expression(once=self.kind == "table function") for p in self.parameters]
        if self.kind == "table function":
            arguments = [CONNECTION_KEY, QUERY_ID, *values, *self._study.format_annotation_expressions()]
            query = f"SELECT unnest({udf}({', '.join(arguments)}), max_depth := 2)"
            if self.keyed:
                # Casting a struct keeps the fields that the target type has, here the keys among the source's columns.
                pattern = quote_literal(build_columns_pattern(list(KEY_COLUMNS)))
                keys = f"(SELECT _k FROM (SELECT COLUMNS({pattern}) FROM query_table(source)) _k)"
                query = f"SELECT unnest(cast_to_type(_t._key, {keys})), _t.* EXCLUDE (_key) FROM ({query}) _t"
            return f"{name}({head}) AS TABLE {query}"
        if self.kind == "scalar":
            return f"{name}({head}) AS {udf}({CONNECTION_KEY}, {', '.join(values)})"
        pairs = list(zip(self.parameters, values, strict=True))
        grouped = ", ".join(f"list({value})" if p.is_column else value for p, value in pairs)
        listed = ", ".join(f"{value}[]" if p.is_column else value for p, value in pairs)
        first, *others = self.parameters
        list_head = ", ".join(
            [first.format_declaration(first.sql_type + "[]"), *(p.format_declaration() for p in others)]
        )
        call = f"{udf}({CONNECTION_KEY}"
        return f"{name}({head}) AS {call}, {grouped}), ({list_head}) AS {call}, {listed})"

    def register_udf(self, connection: duckdb.DuckDBPyConnection, stored: StoredAssays | None) -> None:
        def call_function(*arguments: pa.ChunkedArray) -> pa.Array:
            arrays = [make_contiguous(argument) for argument in arguments]
            if is_table_function:
                return parallel.run_interruptibly(partial(self._call_table_function, arrays, stored))
            return self._call_body(arrays, stored)

        is_table_function = self.kind == "table function"
        returns = self.returns.replace("STRUCT(", f"STRUCT(_key {_KEY_TYPE}, ", 1) if self.keyed else self.returns
        create_udf(
            connection,
            f"_udf_{self.name}",
            call_function,
            returns + "[]" * is_table_function,
            volatile=is_table_function,
        )

    def _call_table_function(self, arguments: Sequence[pa.Array], stored: StoredAssays | None) -> pa.Array:
        if arguments and len(arguments[0]) > 1:
            return _call_by_row(partial(self._call_table_function, stored=stored), arguments)
        count = len(self.parameters)
        values = {
            p.name: p.convert_value(array, stored) for p, array in zip(self.parameters, arguments[:count], strict=True)
        }
        with activate_study_context(self._study.build_context(values, arguments[count:])):
            result = self.body(**self._study.prepare_values(values))
        names = list(self.columns)
        if self.keyed:
            keys = dict.fromkeys(KEY_COLUMNS) | {key: result[key] for key in values["source"].features.column_names}
            result, names = {**result, "_key": to_struct(keys, list(keys))}, ["_key", *names]
        array = to_struct(result, names)
        return pa.LargeListArray.from_arrays([0, len(array)], array)

    def _call_body(self, arguments: Sequence[pa.Array], stored: StoredAssays | None) -> pa.Array:
        pairs = list(zip(self.parameters, arguments, strict=True))
        if len(arguments[0]) > 1 and any(not p.is_column and not _is_constant(array) for p, array in pairs):
            return _call_by_row(partial(self._call_body, stored=stored), arguments)
        result = self.body(**{p.name: array if p.is_column else p.convert_value(array, stored) for p, array in pairs})
        return to_struct(result, list(self.columns)) if self.columns else to_arrow(result)


def _call_by_row(call: Callable[[Sequence[pa.Array]], pa.Array], arguments: Sequence[pa.Array]) -> pa.Array:
    results = [call([array.slice(row, 1) for array in arguments]) for row in range(len(arguments[0]))]
    return pa.concat_tables([pa.table([part], ["x"]) for part in results], promote_options="permissive")["x"]


def _is_constant(array: pa.Array) -> bool:
    return bool(array[1:].equals(array[:-1]))


def create_udf(
    connection: duckdb.DuckDBPyConnection, name: str, call: Callable[..., Any], returns: str, volatile: bool
) -> None:
    """Register `call` as a UDF whose SQL arguments start with CONNECTION_KEY and, if it is `volatile`, QUERY_ID."""

    def call_with_state(*arguments: pa.ChunkedArray) -> Any:
        state_count = 1 + volatile
        with activate_state(*(argument[0].as_py() for argument in arguments[:state_count])):
            return call(*arguments[state_count:])

    connection.create_function(  # type: ignore[call-overload]
        name,
        call_with_state,
        None,
        connection.sqltype(returns),
        type="arrow",
        null_handling="special",
        side_effects=volatile,
    )
