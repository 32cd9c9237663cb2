"""The built-in functions and views with their help, from `udfs/` and `sql/`."""

import hashlib
import inspect
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from epiduck.udfs.core.declare import Function, load_functions

_PACKAGE_DIRECTORY = Path(__file__).parents[2]
# The directories whose code determines results.
METHOD_DIRECTORIES = ("common", "genomics", "sql", "udfs")

# A definition is its comment lines, then a statement that runs to the first line that ends in a semicolon.
_DEFINITION = re.compile(r"((?:^--.*\n)*)^CREATE (MACRO|VIEW) ((\w+)(?s:.*?));$", re.M)


@dataclass(frozen=True)
class Definition:
    name: str
    # 'table function', 'aggregate', 'scalar' or 'view'
    kind: str
    topic: str
    signature: str
    doc: str
    # The text after CREATE MACRO or CREATE VIEW.
    sql: str
    columns: Mapping[str, str] = field(default_factory=dict)

    @property
    def is_public(self) -> bool:
        return not self.name.startswith("_")

    @property
    def summary(self) -> str:
        return " ".join(self.doc.split("\n\n")[0].split())

    @property
    def example(self) -> str:
        return inspect.cleandoc("\n" + self.doc.partition("Example:")[2])


@cache
def list_built_in_names() -> frozenset[str]:
    return frozenset([*load_functions(), *_load_sql_definitions()])


def is_built_in_view(name: str) -> bool:
    return name in _load_sql_definitions() and _load_sql_definitions()[name].kind == "view"


@cache
def get_definition(name: str) -> Definition:
    if name in _load_sql_definitions():
        return _load_sql_definitions()[name]
    function = load_functions()[name]
    return describe_function(function, inspect.getdoc(function.body) or "")


def describe_function(function: Function, doc: str) -> Definition:
    sql = function.build_macro()
    return Definition(function.name, function.kind, function.topic, function.signature, doc, sql, function.columns)


def list_definitions() -> list[Definition]:
    return [get_definition(name) for name in sorted(list_built_in_names())]


@cache
def compute_methods_digest() -> str:
    """A hash of the methods' code, so that no result outlives a change to how it is computed."""
    paths = [
        path
        for directory in METHOD_DIRECTORIES
        for path in (_PACKAGE_DIRECTORY / directory).rglob("*")
        if path.suffix in (".py", ".sql")
    ]
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(paths))).hexdigest()


@cache
def _load_sql_definitions() -> dict[str, Definition]:
    return {
        parsed.name: parsed
        for path in sorted((_PACKAGE_DIRECTORY / "sql").rglob("*.sql"))
        for parsed in _parse_sql_file(path)
    }


def _parse_sql_file(path: Path) -> list[Definition]:
    text = path.read_text(encoding="utf-8")
    topic_match = re.match(r"-- Topic: (.*)", text)
    topic = topic_match[1] if topic_match else path.stem.replace("_", " ")
    parsed = []
    for comment, keyword, sql, name in _DEFINITION.findall(text):
        head, body = re.split(r"\sAS\s", sql, maxsplit=1)
        kind = "view" if keyword == "VIEW" else "table function" if re.match(r"\s*TABLE\b", body) else "scalar"
        signature = " ".join(head.split()).replace("( ", "(").replace(" )", ")")
        parsed.append(Definition(name, kind, topic, signature, re.sub(r"(?m)^-- ?", "", comment).strip(), sql))
    return parsed
