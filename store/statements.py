"""Classifying SQL statements and finding the objects that they write, from DuckDB's tokens.

DuckDB exposes a syntax tree only for SELECT, so other statements are matched by keyword. A missed write target is
safe: a stored table is a view until it is identified as a target, and DuckDB rejects writes to a view.
"""

from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import NamedTuple

from epiduck.store.tokenizer import Token, remove_comments, tokenize_sql

# Any other qualifier names an attached database, which the store does not manage.
STORE_QUALIFIERS = frozenset({"memory", "main", "ingested", "assays"})
_WRITE_KEYWORDS = frozenset(
    {"ALTER", "COPY", "CREATE", "DELETE", "DROP", "INSERT", "MERGE", "RENAME", "TRUNCATE", "UPDATE"}
)
_CREATE = ("CREATE OR REPLACE", "CREATE")
_TEMPORARY = ("TEMP", "TEMPORARY", "LOCAL TEMP", "LOCAL TEMPORARY")
# The statements that read no relation other than their write target.
_KEYWORDS_WITHOUT_INPUT = frozenset(
    {"ABORT", "ALTER", "BEGIN", "COMMIT", "CREATE", "DROP", "END", "RESET", "ROLLBACK", "SET", "START", "TRUNCATE"}
)
_PIVOT_TERMINATORS = ("USING", "GROUP", "ORDER", "LIMIT", ")")
_EXISTENCE_CLAUSES = ("IF EXISTS", "IF NOT EXISTS")


class _QualifiedName(NamedTuple):
    """An object's name and its catalog and schema, unquoted and in lower case."""

    qualifiers: list[str]
    name: str


class CreatedObject(NamedTuple):
    # TABLE, VIEW, MACRO or FUNCTION
    kind: str
    name: str
    # The text after the name.
    definition: str


class _TokenCursor:
    """A position in a token sequence, which advances past whatever it matches."""

    def __init__(self, tokens: Sequence[Token], index: int = 0) -> None:
        self.tokens, self.index = tokens, index

    @property
    def offset(self) -> int:
        """The character offset of the end of the last matched token."""
        return self.tokens[self.index - 1].end if self.index else 0

    def peek_words(self, count: int) -> list[str]:
        """Return the next `count` tokens in upper case. Quotes remain, so a quoted name never equals a keyword."""
        return [token.text.upper() for token in self.tokens[self.index : self.index + count]]

    def accept_phrase(self, *phrases: str) -> str | None:
        """Consume and return the first of `phrases` (space-separated tokens) that matches, if any."""
        for phrase in phrases:
            words = phrase.split()
            if self.peek_words(len(words)) == words:
                self.index += len(words)
                return phrase
        return None

    def skip_parentheses(self) -> None:
        """Consume a balanced group of parentheses, if one starts here."""
        depth = 1 if self.accept_phrase("(") else 0
        while depth and self.index < len(self.tokens):
            depth += {"(": 1, ")": -1}.get(self.tokens[self.index].text, 0)
            self.index += 1

    def read_name(self) -> _QualifiedName | None:
        """Consume `[IF [NOT] EXISTS] [qualifier.]… name`. DuckDB also accepts a string as a name."""
        self.accept_phrase(*_EXISTENCE_CLAUSES)
        components = []
        while self.index < len(self.tokens) and self.tokens[self.index].kind not in ("operator", "numeric_const"):
            components.append(unquote_name(self.tokens[self.index].text).lower())
            self.index += 1
            if not self.accept_phrase("."):
                return _QualifiedName(components[:-1], components[-1])
        return None

    def read_unqualified_name(self) -> str | None:
        qualified_name = self.read_name()
        return qualified_name.name if qualified_name else None


@lru_cache(maxsize=2)
def _get_code_tokens(statement: str) -> Sequence[Token]:
    return remove_comments(tokenize_sql(statement))


def _open_cursor(statement: str) -> _TokenCursor:
    return _TokenCursor(_get_code_tokens(statement))


def mask_literals(statement: str) -> str:
    """Return `statement` with comments and string literals replaced by spaces, which preserves offsets."""
    fragments, offset = [], 0
    for token in tokenize_sql(statement):
        if token.kind in ("comment", "string_const"):
            fragments += [statement[offset : token.start], " " * len(token.text)]
            offset = token.end
    return "".join(fragments) + statement[offset:]


def unquote_name(word: str) -> str:
    """Return the name that a bare, double-quoted or single-quoted `word` denotes."""
    quote = word[:1]
    return word[1:-1].replace(quote * 2, quote) if quote in ('"', "'") else word


def find_write_targets(statement: str) -> set[str]:
    """Return the lower-case names of the store's tables and views that `statement` may create, modify or drop."""
    tokens = _get_code_tokens(statement)
    # A write can be nested in WITH, EXPLAIN or PREPARE. A keyword after a dot is a column name.
    targets = (
        _read_write_target(_TokenCursor(tokens, index))
        for index, token in enumerate(tokens)
        if token.text.upper() in _WRITE_KEYWORDS and (not index or tokens[index - 1].text != ".")
    )
    return {target.name for target in targets if target and STORE_QUALIFIERS.issuperset(target.qualifiers)}


def _read_write_target(cursor: _TokenCursor) -> _QualifiedName | None:
    """Return the relation that is written by the clause at `cursor`, if such a clause starts there."""
    if cursor.index == 0 and cursor.accept_phrase("TRUNCATE TABLE", "TRUNCATE"):
        return cursor.read_name()
    if cursor.accept_phrase("MERGE INTO", "DELETE FROM", "RENAME TO"):
        return cursor.read_name()
    if cursor.accept_phrase("INSERT OR REPLACE", "INSERT OR IGNORE", "INSERT"):
        return cursor.read_name() if cursor.accept_phrase("INTO") else None
    if cursor.accept_phrase("UPDATE"):
        # `[AS] alias` may precede SET. The UPDATE SET of an upsert or a MERGE has no name.
        target = cursor.read_name()
        return target if "SET" in cursor.peek_words(3) else None
    if cursor.accept_phrase("COPY"):
        target = cursor.read_name()
        cursor.skip_parentheses()
        return target if cursor.accept_phrase("FROM") else None
    keyword = cursor.accept_phrase("ALTER", "DROP", *_CREATE)
    if keyword and cursor.accept_phrase("TABLE", "VIEW", "RECURSIVE VIEW"):
        return cursor.read_name()
    if keyword in _CREATE and cursor.accept_phrase("INDEX", "UNIQUE INDEX") and cursor.read_name():
        return cursor.read_name() if cursor.accept_phrase("ON") else None
    return None


def get_dropped_index(statement: str) -> str | None:
    """Return the lower-case name in DROP INDEX."""
    cursor = _open_cursor(statement)
    return cursor.read_unqualified_name() if cursor.accept_phrase("DROP INDEX") else None


def get_temporary_macro_name(statement: str) -> str | None:
    """Return the lower-case name in CREATE TEMP MACRO."""
    cursor = _open_cursor(statement)
    clauses = (_CREATE, _TEMPORARY, ("MACRO", "FUNCTION"))
    return cursor.read_unqualified_name() if all(cursor.accept_phrase(*phrases) for phrases in clauses) else None


def get_prepared_name(statement: str) -> str | None:
    """Return the lower-case name in PREPARE or EXECUTE."""
    cursor = _open_cursor(statement)
    return cursor.read_unqualified_name() if cursor.accept_phrase("PREPARE", "EXECUTE") else None


def is_drop_table(statement: str) -> bool:
    return bool(_open_cursor(statement).accept_phrase("DROP TABLE"))


def copies_rows(statement: str) -> bool:
    """Return whether `statement`, which is not a query, may copy the rows that it reads to a table or file."""
    created = get_created_object(statement)
    if created:
        return created.kind == "TABLE" and bool(get_view_query(created.definition))
    if get_first_keyword(statement) in ("INSERT", "UPDATE", "DELETE"):
        # Analysing a statement takes longer than a typical INSERT of constants.
        words = [token.text.upper() for token in _get_code_tokens(statement)]
        return any(word in ("FROM", "USING", "TABLE", "SELECT", "PIVOT", "UNPIVOT") for word in words[2:])
    return get_first_keyword(statement) in ("WITH", "MERGE", "COPY", "EXECUTE", "EXPORT")


def is_show_tables(statement: str) -> bool:
    """Return whether `statement` is exactly SHOW TABLES."""
    return _open_cursor(statement).peek_words(3) == ["SHOW", "TABLES"]


def strip_terminator(statement: str) -> str:
    """Return `statement` without its trailing semicolons and the comments that follow them."""
    end = len(statement)
    for token in reversed(_get_code_tokens(statement)):
        if token.text != ";":
            break
        end = token.start
    return statement[:end]


def extract_definition(statement: str) -> str | None:
    """Return the text after the name in CREATE VIEW or CREATE MACRO, which DuckDB's catalog does not preserve."""
    cursor = _open_cursor(statement)
    if cursor.accept_phrase(*_CREATE) and cursor.accept_phrase("VIEW", "MACRO", "FUNCTION") and cursor.read_name():
        return statement[cursor.offset :].strip()
    return None


def get_created_object(statement: str) -> CreatedObject | None:
    """Return the table, view or macro that `statement` creates, whether or not it is TEMP."""
    cursor = _open_cursor(statement)
    if not cursor.accept_phrase(*_CREATE):
        return None
    cursor.accept_phrase(*_TEMPORARY)
    kind, name = cursor.accept_phrase("TABLE", "VIEW", "MACRO", "FUNCTION"), cursor.read_unqualified_name()
    return CreatedObject(kind, name, statement[cursor.offset :]) if kind and name else None


def get_view_query(definition: str) -> str:
    """Return the query in the text after the name in CREATE VIEW or CREATE TABLE, or '' if it has none."""
    cursor = _open_cursor(definition)
    cursor.skip_parentheses()
    if cursor.accept_phrase("WITH"):
        cursor.skip_parentheses()
    return definition[cursor.offset :] if cursor.accept_phrase("AS") else ""


def convert_to_query(statement: str) -> str:
    """Return a SELECT statement that reads what `statement` reads, or '' if that reads nothing."""
    keyword = get_first_keyword(statement)
    if created := get_created_object(statement):
        return complete_pivots(get_view_query(created.definition))
    if keyword in _KEYWORDS_WITHOUT_INPUT or not keyword:
        return ""
    # DuckDB serialises INSERT, UPDATE, DELETE and COPY TO only as the body of a CTE.
    is_write = keyword in ("INSERT", "UPDATE", "DELETE", "COPY") or find_write_targets(statement)
    return complete_pivots(f"WITH _write AS ({statement}\n) SELECT 1" if is_write else statement)


def complete_pivots(query: str) -> str:
    """Add a list of values to each PIVOT column that has none, since DuckDB cannot serialise it without one."""
    # By depth of parentheses: 'source' before ON, 'column' within an unlisted column, or 'listed' after its IN.
    state_by_depth: dict[int, str] = {}
    depth, offsets = 0, []
    tokens = _get_code_tokens(query)
    for token, next_token in zip(tokens, [*tokens[1:], None], strict=False):
        word, state = token.text.upper(), state_by_depth.get(depth)
        if word in ("PIVOT", "PIVOT_WIDER"):
            state_by_depth[depth] = "source"
        elif (state, word) in (("source", "ON"), ("listed", ","), ("column", ",")):
            state_by_depth[depth] = "column"
        elif (state, word) == ("column", "IN"):
            state_by_depth[depth] = "listed"
        elif word in _PIVOT_TERMINATORS:
            state_by_depth.pop(depth, None)
        depth += {"(": 1, ")": -1}.get(word, 0)
        ends_column = not next_token or next_token.text.upper() in (",", *_PIVOT_TERMINATORS)
        if ends_column and state_by_depth.get(depth) == "column":
            offsets.append(token.end)
    return " IN (0)".join(query[start:end] for start, end in pairwise([0, *offsets, len(query)]))


def split_macro_overloads(definition: str) -> list[tuple[dict[str, str], str, bool]]:
    """Split the text after a macro's name into overloads: each parameter's default, the body, and if it is a table."""
    overloads: list[tuple[dict[str, str], str, bool]] = []

    def join_tokens(tokens: Sequence[Token]) -> str:
        return definition[tokens[0].start : tokens[-1].end] if tokens else ""

    for tokens in _split_at_commas(_get_code_tokens(definition)):
        cursor = _TokenCursor(tokens)
        cursor.skip_parentheses()
        head = tokens[1 : cursor.index - 1]
        keyword = cursor.accept_phrase("AS TABLE", "AS")
        if overloads and overloads[-1][2] and keyword != "AS TABLE":
            # The comma is part of a table macro's query.
            parameters, body, _ = overloads.pop()
            overloads.append((parameters, f"{body}, {join_tokens(tokens)}", True))
            continue
        parameters = {}
        for name, *rest in _split_at_commas(head):
            start = next((index + 1 for index, token in enumerate(rest) if token.text in (":=", "=>")), len(rest))
            parameters[unquote_name(name.text).lower()] = join_tokens(rest[start:])
        overloads.append((parameters, join_tokens(tokens[cursor.index :]), keyword == "AS TABLE"))
    return overloads


def _split_at_commas(tokens: Sequence[Token]) -> list[list[Token]]:
    groups: list[list[Token]] = [[]]
    depth = 0
    for token in tokens:
        depth += (token.text in ("(", "[", "{")) - (token.text in (")", "]", "}"))
        if token.text == "," and not depth:
            groups.append([])
        else:
            groups[-1].append(token)
    return [group for group in groups if group]


@lru_cache(maxsize=1024)
def is_single_fragment(text: str) -> bool:
    """Return whether `text` cannot end the statement or the parentheses that it is inserted in."""
    tokens = tokenize_sql(text)
    depths = [0, *accumulate({"(": 1, ")": -1}.get(token.text, 0) for token in tokens)]
    return min(depths) == depths[-1] == 0 and all(token.is_terminated and token.text != ";" for token in tokens)


@lru_cache(maxsize=1024)
def is_type_name(text: str) -> bool:
    """Return whether `text`, as the type in a cast, can add no clause, column or subquery to the query."""
    words = {token.text.upper() for token in tokenize_sql(text)}
    tokens = _get_code_tokens(text)
    has_comment = len(tokens) < len(tokenize_sql(text))
    is_single_item = is_single_fragment(text) and len(_split_at_commas(tokens)) == 1 and not has_comment
    return is_single_item and words.isdisjoint({"AS", "FROM", "SELECT"})


def is_definition(text: str) -> bool:
    """Return whether `text` can follow the name in a single CREATE VIEW or CREATE MACRO statement."""
    return is_single_fragment(text) and bool(_open_cursor(text).accept_phrase("(", "AS", "WITH"))


def is_table_definition(script: str, name: str) -> bool:
    """Return whether `script` only creates the empty table `name` and indexes on it."""
    cursor = _open_cursor(script)
    if not cursor.accept_phrase("CREATE TABLE"):
        return False
    while True:
        target = cursor.read_name()
        if not target or target.name != name.lower() or not STORE_QUALIFIERS.issuperset(target.qualifiers):
            return False
        if cursor.accept_phrase("USING"):
            cursor.read_name()
        start = cursor.offset
        cursor.skip_parentheses()
        if not is_single_fragment(script[start : cursor.offset]) or not cursor.accept_phrase(";"):
            return False
        if not cursor.peek_words(1):
            return True
        if not (cursor.accept_phrase("CREATE INDEX", "CREATE UNIQUE INDEX") and cursor.read_name()):
            return False
        cursor.accept_phrase("ON")


def add_defer_binding(view_text: str) -> str:
    """Set the options in the text after a view's name to `defer_binding`, so that views restore in any order."""
    cursor = _open_cursor(view_text)
    cursor.skip_parentheses()
    column_list = view_text[: cursor.offset]
    if cursor.accept_phrase("WITH"):
        cursor.skip_parentheses()
    return f"{column_list} WITH (defer_binding) {view_text[cursor.offset :]}"


def get_unsupported_keyword(statement: str) -> str | None:
    """Return the keyword of the object or setting that `statement` creates, if a store cannot persist it."""
    cursor = _open_cursor(statement)
    if cursor.accept_phrase(*_CREATE):
        return cursor.accept_phrase("SCHEMA", "SEQUENCE", "TYPE", "TRIGGER", "RECURSIVE")
    if cursor.accept_phrase("SET SESSION", "SET", "RESET SESSION", "RESET"):
        setting = cursor.read_unqualified_name()
        return setting.upper() if setting in ("search_path", "schema") else None
    return "COMMENT" if cursor.accept_phrase("COMMENT ON") else cursor.accept_phrase("USE")


def get_first_keyword(statement: str) -> str:
    """Return the first keyword or identifier in upper case, or '' if there is none."""
    words = (token.text for token in _get_code_tokens(statement) if token.kind in ("keyword", "identifier"))
    return next(words, "").upper()


def is_blank(text: str) -> bool:
    """Return whether `text` contains only whitespace and terminated comments."""
    return not _get_code_tokens(text)


def is_complete(text: str) -> bool:
    """Return whether `text` ends with a semicolon that is outside any comment, string or quoted name."""
    tokens = _get_code_tokens(text)
    return bool(tokens) and tokens[-1].text == ";"
