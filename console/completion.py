"""Context-dependent completion from the live catalog."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from prompt_toolkit.completion import CompleteEvent, Completer, Completion, PathCompleter
from prompt_toolkit.document import Document

from epiduck.api import Store
from epiduck.common.quoting import quote_identifier
from epiduck.console import manual
from epiduck.console.commands import COMMANDS
from epiduck.console.context import CursorContext, FunctionCall, parse_context, split_tokens
from epiduck.console.output import OUTPUT_FORMATS
from epiduck.store.catalog.definitions import Definition
from epiduck.store.errors import USER_ERRORS
from epiduck.store.format.manifest import MACRO, VIEW
from epiduck.store.format.schemas import KINDS, STORE_VIEWS
from epiduck.store.statements import unquote_name
from epiduck.udfs.core.declare import load_functions
lazy from epiduck.plots.catalog import FIGURES

# A candidate's text and its description.
Choice = tuple[str, str]
_KEYWORDS = (
    "ALL AND AS ASC BETWEEN BY CASE CREATE DELETE DESC DESCRIBE DISTINCT DROP ELSE END EXCLUDE EXPLAIN FILTER FROM "
    "GROUP HAVING IN INSERT INTO IS JOIN LEFT LIKE LIMIT MACRO NOT NULL ON OR ORDER OVER PARTITION PIVOT QUALIFY "
    "REPLACE SELECT SET SUMMARIZE TABLE TEMP THEN UNION UPDATE USING VALUES VIEW WHEN WHERE WITH"
)
_BEFORE_RELATION = ("from", "join", "describe", "summarize", "table", "view", "into", "update", "pivot")
_SHEET_COLUMNS = ("factor", "covariates", "strata", "by", "pair")


class SqlCompleter(Completer):
    def __init__(self, store: Store) -> None:
        self.store = store
        self._query_cache: dict[str, list[Any]] = {}

    def clear_cache(self) -> None:
        """Clear the cached query results, except DuckDB's function list. Any statement may change the catalog."""
        self._query_cache = {query: rows for query, rows in self._query_cache.items() if "duckdb_functions" in query}

    def get_completions(self, document: Document, complete_event: CompleteEvent) -> Iterator[Completion]:
        text = document.text_before_cursor
        if text.lstrip().startswith("."):
            word = re.split(r"\s", text)[-1]
            choices = self._complete_command(text.split(), word)
        else:
            context = parse_context(text)
            word = context.word
            if not word and not context.in_string and not complete_event.completion_requested:
                return
            choices = (
                self._complete_string(context, document.text)
                if context.in_string
                else self._complete_sql(context, document.text)
            )
        if choices is None:
            yield from PathCompleter(expanduser=True).get_completions(Document(word), complete_event)
            return
        offered = set()
        for name, kind in choices:
            if name.lstrip('"').lower().startswith(word.lower()) and name not in offered:
                offered.add(name)
                yield Completion(name, -len(word), display_meta=kind)

    def get_signature(self, text: str) -> tuple[str, str | None] | None:
        """Return the signature of the function at the cursor, and the name of the current argument."""
        context = parse_context(text)
        if not context.in_string and (definition := self._find_definition(context.word)):
            return definition.signature, None
        for call in reversed(context.calls):
            if definition := self._find_definition(call.function):
                return definition.signature, _get_current_argument(call, definition)
        return None

    def _complete_command(self, words: list[str], word: str) -> Iterable[Choice] | None:
        complete_words = words[: -1 if word else None]
        if not complete_words:
            return [(f".{candidate.name}", candidate.summary) for candidate in COMMANDS.values()]
        usage = COMMANDS[complete_words[0][1:]].usage if complete_words[0][1:] in COMMANDS else ""
        placeholders = re.findall(r"[A-Z]+|on\|off", usage) or [""]
        match placeholders[min(len(complete_words), len(placeholders)) - 1]:
            case "PATH":
                return None
            case "NAME":
                return self._list_relations("")
            case "VIEW":
                return [choice for choice in self._list_relations("") if choice[1] == VIEW]
            case "FUNCTION":
                return [(candidate.name, candidate.kind) for candidate in self._list_definitions()]
            case "FIGURE":
                return [(name, figure.summary) for name, figure in FIGURES.items()]
            case other:
                fixed = {"KIND": KINDS, "MODE": OUTPUT_FORMATS, "TOPIC": manual.list_topics(), "on|off": ("on", "off")}
                return [(candidate, "") for candidate in fixed.get(other, ())]

    def _complete_sql(self, context: CursorContext, statement: str) -> Iterator[Choice]:
        relations = _find_relations(statement)
        if context.get_previous_token(1) == ".":
            yield from self._list_columns(relations.get(context.get_previous_token(2), context.get_previous_token(2)))
            return
        if context.get_previous_token(1) in _BEFORE_RELATION:
            yield from self._list_relations(statement)
            yield from (
                (f"{candidate.name}(", candidate.kind)
                for candidate in self._list_definitions()
                if candidate.kind == "table function"
            )
            yield from self._list_macros()
            return
        if (
            context.calls
            and context.get_previous_token(1) in ("(", ",")
            and (definition := self._find_definition(context.calls[-1].function))
        ):
            argument_names = re.findall(r"(\w+) :=", definition.signature)
            yield from ((f"{name} := ", "argument") for name in argument_names)
        for relation in dict.fromkeys(relations.values()):
            yield from self._list_columns(relation)
        yield from (
            (f"{candidate.name}(", candidate.kind)
            for candidate in self._list_definitions()
            if candidate.kind in ("aggregate", "scalar")
        )
        yield from self._list_macros()
        yield from ((word.lower() if context.word.islower() else word, "") for word in _KEYWORDS.split())
        if len(context.word) > 1:
            duckdb_functions = "SELECT DISTINCT function_name FROM duckdb_functions() WHERE internal ORDER BY 1"
            yield from ((f"{name}(", "DuckDB") for name in self._fetch_column(duckdb_functions) if name[0].isalpha())

    def _complete_string(self, context: CursorContext, statement: str) -> Iterable[Choice] | None:
        """Return the valid values of the argument or of the compared column, or None to complete a path."""
        call = context.calls[-1] if context.calls else FunctionCall("")
        compared = context.get_previous_token(2) if context.get_previous_token(1) in ("=", "<>", "!=") else None
        if call.function == "in":
            compared = context.get_previous_token(
                next(index for index in range(1, len(context.before)) if context.get_previous_token(index) == "in") + 1
            )
        if compared:
            return self._list_values("samples", unquote_name(compared))
        if not (definition := self._find_definition(call.function)):
            return None
        argument, names = _get_current_argument(call, definition) or "", manual.list_argument_names(definition)
        sheet = call.get_string_argument(None, "sheet") or "samples"
        declarations = {name: function.declaration for name, function in self.store.functions.items()}
        declarations |= load_functions()
        parameters = declarations[definition.name].parameters if definition.name in declarations else []
        parameter = next((candidate for candidate in parameters if candidate.name == argument), None)
        if parameter and parameter.choices:
            return [(choice, argument) for choice in parameter.choices]
        if argument.endswith("level"):
            position = names.index("factor") if "factor" in names else None
            return self._list_values(sheet, call.get_string_argument(position, "factor") or "tissue")
        if argument in _SHEET_COLUMNS:
            return [(unquote_name(name), kind) for name, kind in self._list_columns(sheet)]
        return [(unquote_name(name), kind) for name, kind in self._list_relations(statement)]

    def _list_relations(self, statement: str) -> list[Choice]:
        choices = [(name, "CTE") for name in re.findall(r"(\w+)\s+AS\s*\(", statement, re.I)]
        saved = [candidate for candidate in self.store.manifest.entries.values() if candidate.kind != MACRO]
        choices += [
            (_quote_if_needed(candidate.name), "table" if candidate.parts and not candidate.fingerprint else VIEW)
            for candidate in saved
        ]
        choices += [(name, "table") for name in ("samples", *STORE_VIEWS)]
        choices += [
            (_quote_if_needed(name), "temporary")
            for name in self.store.synchronizer.list_temporary_relations()
            if not name.startswith("_r")
        ]
        return choices + [(candidate.name, VIEW) for candidate in self._list_definitions() if candidate.kind == "view"]

    def _list_definitions(self) -> list[Definition]:
        return manual.list_public_definitions(self.store.functions.list_definitions())

    def _find_definition(self, name: str) -> Definition | None:
        return next((candidate for candidate in self._list_definitions() if candidate.name == name.lower()), None)

    def _list_macros(self) -> list[Choice]:
        return [
            (f"{candidate.name}(", MACRO)
            for candidate in self.store.manifest.entries.values()
            if candidate.kind == MACRO
        ]

    def _list_columns(self, relation: str) -> list[Choice]:
        definition = self._find_definition(relation)
        names = list(definition.columns) if definition else []
        call = "()" * bool(definition and definition.kind == "table function")
        return [
            (_quote_if_needed(name), "column")
            for name in names or self._fetch_column(f"DESCRIBE FROM {quote_identifier(relation)}{call}")
        ]

    def _list_values(self, sheet: str, column: str) -> list[Choice]:
        value = f"{quote_identifier(column)}::VARCHAR"
        query = f"SELECT DISTINCT {value} FROM {quote_identifier(sheet)} WHERE {value} NOTNULL ORDER BY 1 LIMIT 5000"
        return [(candidate.replace("'", "''"), column) for candidate in self._fetch_column(query)]

    def _fetch_column(self, query: str) -> list[Any]:
        """Return the cached first column of `query`, or [] if it fails, as it often does on incomplete input."""
        if query not in self._query_cache:
            self._query_cache[query] = []
            with suppress(*USER_ERRORS):
                self._query_cache[query] = [row[0] for row in self.store.read_query(query).fetchall()]
        return self._query_cache[query]


def _get_current_argument(call: FunctionCall, definition: Definition) -> str | None:
    return call.argument_name or "".join(manual.list_argument_names(definition)[len(call.arguments) - 1 :][:1]) or None


def _find_relations(statement: str) -> dict[str, str]:
    """Map each relation name and alias in `statement` to its relation."""
    words = [unquote_name(token).lower() for token in split_tokens(statement)]
    relation_by_alias: dict[str, str] = {}
    for index, word in enumerate(words[:-1]):
        if word in ("from", "join"):
            relation, alias = words[index + 1], [token for token in words[index + 2 : index + 4] if token != "as"][:1]
            relation_by_alias |= dict.fromkeys([relation, *alias], relation)
    return relation_by_alias


def _quote_if_needed(name: str) -> str:
    return (
        name
        if re.fullmatch(r"[A-Za-z_]\w*", name) and name.upper() not in _KEYWORDS.split()
        else quote_identifier(name)
    )
