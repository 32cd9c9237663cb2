"""DuckDB's syntax trees and its catalog of system functions, from a connection that can reach no file."""

import json
import threading
from collections import defaultdict
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

import duckdb

from epiduck.common.quoting import quote_literal
from epiduck.store.statements import split_macro_overloads

# A node of the tree that json_serialize_sql returns. Trees are cached, so they must not be modified.
type Node = dict[str, Any]

_lock = threading.Lock()


class UnknownSyntaxError(Exception):
    """DuckDB cannot serialise a statement, or cannot evaluate an expression as a constant."""


@dataclass(frozen=True)
class Macro:
    """One overload of a macro."""

    # Each parameter's default, or None if it is required.
    parameters: dict[str, Node | None]
    body: Node
    is_table: bool


@dataclass(frozen=True)
class SystemFunction:
    # Whether the value can change between queries that pass the same arguments.
    is_unstable: bool
    # The text after the name in CREATE MACRO, or '' if the function is not a macro.
    macro_text: str


@cache
def _open_parser() -> duckdb.DuckDBPyConnection:
    return duckdb.connect(config={"threads": 1, "enable_external_access": False, "autoload_known_extensions": False})


def _fetch_rows(query: str) -> list[Any]:
    with _lock:
        try:
            return _open_parser().execute(query).fetchall()
        except duckdb.Error as error:
            raise UnknownSyntaxError(str(error).splitlines()[0]) from None


def split_statements(text: str) -> list[str]:
    with _lock:
        try:
            return [statement.query for statement in _open_parser().extract_statements(text)]
        except duckdb.Error as error:
            raise UnknownSyntaxError(str(error).splitlines()[0]) from None


@lru_cache(maxsize=1024)
def parse_query(query: str) -> Node:
    """Return the tree of one SELECT statement."""
    [(text,)] = _fetch_rows(f"SELECT json_serialize_sql({quote_literal(query)}, skip_null := true)")
    tree = json.loads(text)
    if tree["error"] or len(tree["statements"]) != 1:
        raise UnknownSyntaxError(tree.get("error_message", "Expected one statement"))
    node: Node = tree["statements"][0]["node"]
    return node


def parse_expression(text: str) -> Node:
    node: Node = parse_query(f"SELECT {text}")["select_list"][0]
    return node


@lru_cache(maxsize=1024)
def parse_macro(text: str) -> list[Macro]:
    """Return the overloads in the text after the name in CREATE MACRO."""
    return [
        Macro(
            {name: parse_expression(default) if default else None for name, default in parameters.items()},
            parse_query(body) if is_table else parse_expression(body),
            is_table,
        )
        for parameters, body, is_table in split_macro_overloads(text)
    ]


def make_string_node(text: str) -> Node:
    return parse_expression(quote_literal(text))


def evaluate_constant(expression: Node) -> Any:
    """Return the value of an expression that uses only constants and system functions."""
    if (literal := expression.get("literal", {})).get("kind") == "STRING":
        return literal["text"]
    node = parse_query("SELECT 1") | {"select_list": [expression | {"alias": ""}]}
    return _evaluate_tree(json.dumps({"statements": [{"node": node}]}))


@lru_cache(maxsize=1024)
def _evaluate_tree(tree: str) -> Any:
    [(query,)] = _fetch_rows(f"SELECT json_deserialize_sql({quote_literal(tree)})")
    return _fetch_rows(query)[0][0]


@cache
def load_system_functions() -> dict[str, SystemFunction]:
    # DuckDB also calls an overload unstable if it only converts its argument with the session's time zone.
    rows = _fetch_rows(
        """SELECT lower(function_name), function_type, parameters, macro_definition,
            stability = 'VOLATILE' AND function_name <> 'error' OR stability = 'CONSISTENT_WITHIN_QUERY' AND (
                len(parameters) = 0 OR NOT contains(concat(parameter_types::VARCHAR, return_type), 'TIME'))
        FROM duckdb_functions()"""
    )
    unstable = {name for name, *_, is_unstable in rows if is_unstable}
    overloads = defaultdict[str, list[str]](list)
    for name, kind, parameters, body, _ in rows:
        if body:
            # The catalog omits the defaults.
            head = ", ".join(f'"{parameter}" := NULL' for parameter in parameters)
            overloads[name].append(f"({head}) AS {'TABLE ' * (kind == 'table_macro')}{body}")
    return {name: SystemFunction(name in unstable, ", ".join(overloads[name])) for name, *_ in rows}
