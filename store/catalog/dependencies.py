"""What a query reads, from DuckDB's syntax trees, and the fingerprint of those inputs at a commit.

Macros are expanded as DuckDB expands them. The arguments of query() and query_table() are then constants, which DuckDB
evaluates, so a relation that is named by a string argument or its default is found like any other.
"""

import hashlib
import json
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from epiduck.genomics.assays import ASSAYS
from epiduck.store import statements
from epiduck.store.catalog import syntax
from epiduck.store.catalog.builtins import CATALOG, EMPTY_RELATIONS
from epiduck.store.catalog.definitions import (
    compute_methods_digest,
    get_definition,
    is_built_in_view,
    list_built_in_names,
)
from epiduck.store.catalog.syntax import Macro, Node, UnknownSyntaxError
from epiduck.store.catalog.user_functions import UserFunctions
from epiduck.store.format.manifest import MACRO, RESULT, VIEW, Entry, Manifest, make_entry_key
from epiduck.store.format.schemas import STORE_VIEWS
from epiduck.udfs.core.sources import build_source_macro
from epiduck.version import VERSION

# Stands for every object of the store.
ALL_OBJECTS = "<all objects>"

_QUALIFIERS = frozenset({*statements.STORE_QUALIFIERS, CATALOG, "empty"})
# The system table functions whose rows depend on their arguments alone.
_PURE_TABLE_FUNCTIONS = frozenset(
    {"generate_series", "json_each", "json_tree", "range", "repeat", "repeat_row", "summary", "unnest"}
)
# DuckDB parses these as column names, and binds them to functions.
_CLOCK_KEYWORDS = frozenset({"current_date", "current_time", "current_timestamp", "localtime", "localtimestamp"})
# Built-in macros call these to pass state to their UDFs, which does not affect their results.
_STATE_FUNCTIONS = frozenset({"getvariable", "current_query_id", "uuid"})
# The views that match the sample ids of every table against the sheets.
_SAMPLE_VIEWS = frozenset({"samples", "subjects", "unmatched_samples"})
_MAX_MACRO_DEPTH = 40


@dataclass
class Dependencies:
    """What a query reads, directly or through views and macros. Names are in lower case."""

    relations: set[str] = field(default_factory=set)
    # Every function and macro that is called: the user's, the built-in ones and DuckDB's.
    functions: set[str] = field(default_factory=set)
    # Descriptions of the inputs whose changes the store cannot detect, such as a file or the clock.
    external_inputs: list[str] = field(default_factory=list)

    @property
    def names(self) -> list[str]:
        """The names to fingerprint. A macro that is saved later can shadow any of the functions."""
        return sorted(self.relations | self.functions)

    def list_entries(self, manifest: Manifest) -> list[Entry]:
        """Return the tables, views, macros and stored results of `manifest` that the query may read."""
        return _select_entries(self.relations | self.functions, manifest)


@dataclass(frozen=True)
class _Scope:
    # The expression that each parameter of the enclosing macro stands for.
    arguments: Mapping[str, Node] = field(default_factory=dict)
    ctes: frozenset[str] = frozenset()
    is_built_in: bool = False
    depth: int = 0


def find_dependencies(
    text: str, manifest: Manifest, functions: UserFunctions, served_results: Collection[str] = ()
) -> Dependencies:
    """Return the dependencies of the statements in `text`. The views in `served_results` are not expanded."""
    finder = _DependencyFinder(manifest, functions, served_results)
    try:
        for statement in syntax.split_statements(text):
            finder.visit_statement(statements.strip_terminator(statement))
    except UnknownSyntaxError as error:
        finder.add_unknown_input(f"SQL that cannot be analysed ({error})")
    return finder.dependencies


def is_self_contained_macro(name: str, manifest: Manifest, functions: UserFunctions) -> bool:
    """Return whether the saved macro `name` can be bound without reading anything outside the store."""
    finder = _DependencyFinder(manifest, functions, ())
    try:
        finder.visit_macro(name)
    except UnknownSyntaxError:
        return False
    return not finder.dependencies.external_inputs


class _DependencyFinder:
    def __init__(self, manifest: Manifest, functions: UserFunctions, served_results: Collection[str]) -> None:
        self.manifest, self.user_functions, self.served_results = manifest, functions, served_results
        self.dependencies = Dependencies()
        self._visited_relations: set[str] = set()
        # The relations and macros that earlier statements of the script created.
        self._script_relations: set[str] = set()
        self._script_macros: dict[str, str] = {}

    def add_unknown_input(self, description: str) -> None:
        self.dependencies.external_inputs.append(description)
        self.dependencies.relations.add(ALL_OBJECTS)

    def visit_statement(self, statement: str) -> None:
        created = statements.get_created_object(statement)
        if created and created.kind in ("MACRO", "FUNCTION"):
            self._script_macros[created.name] = created.definition
            self.dependencies.functions.add(created.name)
            return
        if query := statements.convert_to_query(statement):
            self._visit(syntax.parse_query(query), _Scope())
        if created:
            self._script_relations.add(created.name)
        self.dependencies.relations |= statements.find_write_targets(statement)

    def visit_macro(self, name: str) -> None:
        """Visit each overload with NULL for its parameters, as DuckDB binds a macro that it creates."""
        for macro in self._find_macros(name, _Scope())[0]:
            self._visit(list(macro.parameters.values()), _Scope())
            self._visit(macro.body, _Scope(dict.fromkeys(macro.parameters, syntax.parse_expression("NULL"))))

    def _visit(self, node: Any, scope: _Scope) -> None:
        if isinstance(node, list):
            for element in node:
                self._visit(element, scope)
        if not isinstance(node, dict):
            return
        if "cte_name" in node:
            scope = replace(scope, ctes=scope.ctes | {node["cte_name"].lower()})
        for cte in node.get("cte_map", {}).get("map", ()):
            self._visit(cte["value"], scope)
            scope = replace(scope, ctes=scope.ctes | {cte["key"].lower()})
        if "sample" in node:
            self.dependencies.external_inputs.append("a random sample of rows")
        match node:
            case {"type": "BASE_TABLE"}:
                self._visit_relation(node["qualified_name"]["path"], scope)
            case {"info_type": "COPY_INFO"} if node["table"]:
                self._visit_relation(node["qualified_name"]["path"], scope)
            case {"type": "SHOW_REF"} if "query" not in node:
                self.dependencies.external_inputs.append("DuckDB's catalog")
            case {"type": "TABLE_FUNCTION"}:
                return self._visit_call(node["function"], scope, is_table=True)
            case {"class": "FUNCTION" | "WINDOW"}:
                return self._visit_call(node, scope, is_table=False)
            case {"class": "COLUMN_REF", "column_names": [name]} if name.lower() in _CLOCK_KEYWORDS:
                self.dependencies.external_inputs.append(name)
        return self._visit([child for key, child in node.items() if key != "cte_map"], scope)

    def _visit_relation(self, path: Sequence[str], scope: _Scope) -> None:
        *qualifiers, name = map(str.lower, path)
        entry = self.manifest.get_relation(name)
        is_stored = bool(entry) or is_built_in_view(name) or name in EMPTY_RELATIONS or name in STORE_VIEWS
        is_cte = name in scope.ctes and not qualifiers
        if is_cte or (name in self._script_relations and not is_stored):
            return
        if not is_stored or not _QUALIFIERS.issuperset(qualifiers) or name == "job_runs":
            self.dependencies.external_inputs.append(".".join(path))
        elif name not in self._visited_relations:
            self.dependencies.relations.add(name)
            self._visited_relations.add(name)
            if name in self.served_results:
                return
            if entry and entry.kind == VIEW:
                self._visit(syntax.parse_query(statements.get_view_query(entry.sql)), _Scope())
            # Built-in views resolve a name to the built-in view, even where the user's relation shadows it.
            if is_built_in_view(name):
                query = statements.get_view_query(get_definition(name).sql.removeprefix(name))
                self._visit(syntax.parse_query(query), _Scope(is_built_in=True))

    def _visit_call(self, node: Node, scope: _Scope, is_table: bool) -> None:
        name = node["function_name"].lower()
        self.dependencies.functions.add(name)
        self._visit(list(node.values()), scope)
        if expansions := self._expand_macro(node, scope, is_table):
            for body, macro_scope in expansions:
                self._visit(body, macro_scope)
        elif is_table and name in ("query", "query_table"):
            self._visit_computed_relation(name, node["arguments"][0]["expression"], scope)
        elif not self._is_pure(node, scope, is_table):
            self.dependencies.external_inputs.append(f"{name}()")

    def _is_pure(self, node: Node, scope: _Scope, is_table: bool) -> bool:
        name = node["function_name"].lower()
        if is_table:
            return name in _PURE_TABLE_FUNCTIONS
        if scope.is_built_in and (name in _STATE_FUNCTIONS or name.startswith("_")):
            return True
        if name == "age":
            # With one argument it subtracts from the current date, though the catalog calls it consistent.
            return len(_list_arguments(node)) > 1
        function = syntax.load_system_functions().get(name)
        # The binder handles these itself, so the catalog does not list them.
        return not function.is_unstable if function else name in ("unlist", "if", "ifnull", "row_number")

    def _find_macros(self, name: str, scope: _Scope) -> tuple[list[Macro], bool]:
        """Return the overloads of the macro `name`, if there is one, and whether they are built in."""
        entry = self.manifest.entries.get(make_entry_key(name, MACRO))
        if text := self._script_macros.get(name) or (entry and entry.sql):
            return syntax.parse_macro(text), False
        if name in list_built_in_names() and not is_built_in_view(name):
            text = get_definition(name).sql
        elif name in self.user_functions:
            text = self.user_functions[name].declaration.build_macro()
        elif name.startswith("_") and name[1:] in ASSAYS:
            text = build_source_macro(ASSAYS[name[1:]])
        else:
            function = syntax.load_system_functions().get(name)
            return syntax.parse_macro(
                function.macro_text
            ) if function and function.macro_text else [], scope.is_built_in
        return syntax.parse_macro(text[text.index("(") :]), True

    def _expand_macro(self, node: Node, scope: _Scope, is_table: bool) -> list[tuple[Node, _Scope]]:
        """Return the body and scope of each overload that the call `node` may refer to."""
        macros, is_built_in = self._find_macros(node["function_name"].lower(), scope)
        if not macros:
            return []
        if scope.depth > _MAX_MACRO_DEPTH:
            raise UnknownSyntaxError(f"the macro {node['function_name']} is recursive")
        arguments = [(name, _substitute(value, scope.arguments)) for name, value in _list_arguments(node)]
        positional = [value for name, value in arguments if not name]
        expansions = []
        for macro in macros:
            values = {name: default for name, default in macro.parameters.items() if default}
            values |= dict(zip(macro.parameters, positional, strict=False))
            values |= {name: value for name, value in arguments if name}
            is_match = len(positional) <= len(macro.parameters) and values.keys() == macro.parameters.keys()
            if is_match and macro.is_table == is_table:
                self._visit(list(macro.parameters.values()), scope)
                expansions.append((macro.body, _Scope(values, scope.ctes, is_built_in, scope.depth + 1)))
        return expansions

    def _visit_computed_relation(self, function: str, argument: Node, scope: _Scope) -> None:
        value = syntax.evaluate_constant(self._inline_macros(_substitute(argument, scope.arguments), scope))
        for text in value if isinstance(value, list) else [value]:
            if text is None:
                continue
            if function == "query":
                self._visit(syntax.parse_query(statements.complete_pivots(str(text))), scope)
            else:
                path = [statements.unquote_name(part) for part in re.findall(r'(?:"[^"]*")+|[^.]+', str(text))]
                self._visit_relation(path or [""], scope)

    def _inline_macros(self, node: Any, scope: _Scope) -> Any:
        """Return a constant expression that a connection without the store's macros can evaluate."""
        if isinstance(node, list):
            return [self._inline_macros(element, scope) for element in node]
        if not isinstance(node, dict):
            return node
        match node:
            case {"class": "COLUMN_REF", "column_names": names}:
                # DuckDB reads an identifier in a table function's argument as a string.
                return syntax.make_string_node(".".join(names))
            case {"class": "LAMBDA"}:
                return node
            case {"class": "FUNCTION"} if expansions := self._expand_macro(node, replace(scope, arguments={}), False):
                body, macro_scope = expansions[0]
                return self._inline_macros(_substitute(body, macro_scope.arguments), macro_scope)
        return {key: self._inline_macros(child, scope) for key, child in node.items()}


def _list_arguments(call: Node) -> list[tuple[str, Node]]:
    """Return each argument's name ('' if positional) and expression. In `x.f()`, x is the first argument."""
    arguments = [(argument.get("name", "").lower(), argument["expression"]) for argument in call.get("arguments", ())]
    qualifiers = call.get("qualified_name", {}).get("path", [])[:-1]
    if {*_QUALIFIERS, "system", "temp"}.issuperset(map(str.lower, qualifiers)):
        return arguments
    return [("", syntax.parse_expression("x") | {"column_names": qualifiers}), *arguments]


def _substitute(node: Any, arguments: Mapping[str, Node]) -> Any:
    """Return `node` with each reference to a macro's parameter replaced by its argument."""
    if isinstance(node, list):
        return [_substitute(element, arguments) for element in node]
    if not isinstance(node, dict) or not arguments:
        return node
    if node.get("class") == "COLUMN_REF" and len(node["column_names"]) == 1:
        return arguments.get(node["column_names"][0].lower(), node)
    return {key: _substitute(child, arguments) for key, child in node.items()}


def _select_entries(names: Collection[str], manifest: Manifest) -> list[Entry]:
    """Return the entries whose contents the objects `names` expose, ordered by key."""
    names = {*names, *(("samples", "subjects") if _SAMPLE_VIEWS.intersection(names) else ())}
    entries = (manifest.entries[key] for key in sorted(manifest.entries))
    return [entry for entry in entries if ALL_OBJECTS in names or entry.name.lower() in names]


def compute_fingerprint(names: Iterable[str], manifest: Manifest, functions: UserFunctions) -> str:
    """Return a hash that changes when the code of the methods, or any object in `names`, changes."""
    names = set(names)
    components: list[object] = [VERSION, compute_methods_digest()]
    called = functions.describe_sources(functions if ALL_OBJECTS in names else names)
    components += [(source["name"], source["sha256"]) for source in called]
    components += [entry for entry in _select_entries(names, manifest) if entry.kind != RESULT]
    tables = [entry for _, entry in sorted(manifest.entries.items()) if entry.is_ingested]
    if names & _SAMPLE_VIEWS:
        # Any table can add a sample to the `samples` view.
        components.append(sorted({sample for entry in tables if entry.kind != "samples" for sample in entry.samples}))
    if names & {"table_samples", "unmatched_samples"}:
        components += [(entry.name, entry.kind, entry.samples) for entry in tables if entry.samples]
    if "provenance" in names:
        components += [(entry.name, entry.origins) for entry in tables]
    if "history" in names:
        components.append(manifest.commit)
    return hashlib.sha256(json.dumps(components, default=vars).encode()).hexdigest()


def is_fresh(result: Entry, manifest: Manifest, functions: UserFunctions) -> bool:
    return result.fingerprint == compute_fingerprint(result.reads, manifest, functions)
