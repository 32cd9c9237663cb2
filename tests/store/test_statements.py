"""Tokenizing and classifying SQL statements."""

import duckdb
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from epiduck.store import statements
from epiduck.store.tokenizer import tokenize_sql

# Each contains a semicolon and a write clause that are not code.
LITERALS = [
    "'; DROP TABLE x'",
    "'é字 '' ; DROP TABLE x'",
    r"E'\' ; DROP TABLE x'",
    "$$'; DROP TABLE x$$",
    "$é$ $$ ; DROP TABLE x $é$",
]
COMMENTS = ["-- é'; DROP TABLE x\n", "/* ' */", "/* a /* 字 */ ; DROP TABLE x */"]


def test_tokens_have_character_offsets():
    tokens = tokenize_sql(" SELECT '🧬é', größe /* a /* b */ c */\u00a0>= 'open ")
    assert [(token.kind, token.text, token.start, token.is_terminated) for token in tokens] == [
        ("keyword", "SELECT", 1, True),
        ("string_const", "'🧬é'", 8, True),
        ("operator", ",", 12, True),
        ("identifier", "größe", 14, True),
        ("comment", "/* a /* b */ c */", 20, True),
        ("operator", ">=", 38, True),
        ("string_const", "'open ", 41, False),
    ]


@settings(max_examples=500, deadline=None, derandomize=True)
@given(
    st.lists(st.sampled_from([*"'\"$;\\ \n\r\t\f\v\u00a0é🧬e1.(+`", "--", "/*", "*/", "$a$", "select"])).map("".join)
)
def test_tokens_cover_any_text_in_order(text):
    offset = 0
    for token in tokenize_sql(text):
        assert token.start >= offset and not text[offset : token.start].strip()
        assert text[token.start : token.end] == token.text
        offset = token.end
    assert not text[offset:].strip()
    assert len(statements.mask_literals(text)) == len(text)


@pytest.mark.parametrize("literal", LITERALS)
@pytest.mark.parametrize("comment", COMMENTS)
def test_literals_and_comments_are_not_code(literal, comment):
    statement = f"{comment} INSERT INTO {comment} größe VALUES ({literal}) "
    assert len(duckdb.extract_statements(statement)) == 1
    assert statements.find_write_targets(statement) == {"größe"}
    assert statements.get_first_keyword(statement) == "INSERT"
    assert statements.mask_literals(statement).split() == ["INSERT", "INTO", "größe", "VALUES", "(", ")"]
    assert (
        statements.strip_terminator(statement) == statements.strip_terminator(f"{statement}; {comment};") == statement
    )
    assert not statements.is_complete(statement) and statements.is_complete(f"{statement};{comment}")
    assert statements.is_blank(comment) and not statements.is_blank(literal)


@pytest.mark.parametrize("text", ["'a;", "'a'';", r"E'a\';", '"a;', "$$a;", "$a$ $b$;", "/* a;", "/* /* */ ;"])
def test_an_unterminated_token_leaves_the_statement_incomplete(text):
    assert not statements.is_complete(f"SELECT {text}")
    assert not statements.is_complete(f"SELECT 1; {text}")
    assert not statements.is_blank(text)


@pytest.mark.parametrize(
    ("statement", "expected"),
    [
        ("insert or replace into T values (1)", {"t"}),
        ("INSERT INTO t VALUES (1) ON CONFLICT DO UPDATE SET x = 1", {"t"}),
        ("WITH c AS (FROM u) UPDATE memory.main.t AS a SET x = 1", {"t"}),
        ("MERGE INTO t USING u ON t.x = u.x WHEN MATCHED THEN UPDATE SET x = 1 WHEN NOT MATCHED THEN INSERT", {"t"}),
        ('DELETE FROM "main" . "A ""b"".c"', {'a "b".c'}),
        ("\ufeffDELETE\u00a0FROM\u2003t", {"t"}),
        ("TRUNCATE TABLE t", {"t"}),
        ("ALTER TABLE IF EXISTS t RENAME TO u", {"t", "u"}),
        ("CREATE OR REPLACE VIEW 'it''s' AS FROM t", {"it's"}),
        ("CREATE UNIQUE INDEX IF NOT EXISTS i ON t (x)", {"t"}),
        ("COPY t (x, y) FROM 'a.csv'", {"t"}),
        ("PREPARE p AS DELETE FROM t", {"t"}),
        ("COPY t TO 'a.csv'", set()),
        ("COPY (FROM t) TO 'a.csv'", set()),
        ("CREATE TEMP TABLE t (x INTEGER)", set()),
        ("DROP TABLE attached.t", set()),
        ('SELECT t.delete FROM t WHERE "DROP TABLE u"', set()),
    ],
)
def test_write_targets(statement, expected):
    assert duckdb.extract_statements(statement)
    assert statements.find_write_targets(statement) == expected


@pytest.mark.parametrize(
    ("function", "statement", "expected"),
    [
        (statements.get_dropped_index, 'DROP INDEX IF EXISTS main."Ü x"', "ü x"),
        (statements.get_dropped_index, "DROP TABLE i", None),
        (statements.get_temporary_macro_name, "CREATE OR REPLACE TEMPORARY FUNCTION M(x) AS x", "m"),
        (statements.get_temporary_macro_name, "CREATE MACRO m(x) AS x", None),
        (statements.get_prepared_name, "/* a */ EXECUTE Add(1)", "add"),
        (statements.extract_definition, "/* é */ CREATE MACRO größe(x := 'é') AS x", "(x := 'é') AS x"),
        (statements.extract_definition, "CREATE TEMP VIEW v AS SELECT 1", None),
        (statements.is_show_tables, "show /* all */ tables", True),
        (statements.is_show_tables, "SHOW TABLES FROM attached", False),
        (statements.get_unsupported_keyword, "CREATE OR REPLACE SEQUENCE s", "SEQUENCE"),
        (statements.get_unsupported_keyword, "CREATE TEMP SEQUENCE s", None),
        (statements.get_unsupported_keyword, "SET SESSION \"search_path\" = 'main'", "SEARCH_PATH"),
        (statements.get_unsupported_keyword, "SET threads = 1", None),
        (statements.get_unsupported_keyword, "COMMENT ON TABLE t IS 'x'", "COMMENT"),
        (statements.get_unsupported_keyword, "use attached", "USE"),
    ],
)
def test_statement_properties(function, statement, expected):
    assert function(statement) == expected


@pytest.mark.parametrize("prefix", ["", "-- é\n", '("a)" /* ) */)', "(a) WITH (defer_binding = false)"])
def test_a_deferred_view_can_precede_its_table(prefix):
    with duckdb.connect() as db:
        db.execute(f"CREATE VIEW v {statements.add_defer_binding(f'{prefix} AS WITH c AS (FROM t) FROM c')}")
        assert db.execute("CREATE TABLE t AS SELECT 1; FROM v").fetchall() == [(1,)]


def test_a_view_with_nested_comments_and_non_ascii_text_persists(store):
    store.sql("/* a /* é */ CREATE VIEW decoy AS */ CREATE VIEW größe AS SELECT $$'字;$$ AS s; -- ü")
    assert [entry.name for entry in store.manifest.entries.values()] == ["größe"]
    assert store.sql("FROM größe").fetchall() == [("'字;",)]
