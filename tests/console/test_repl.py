"""The REPL: its completion, and its behaviour at a real terminal."""

import os
import re
import sys

import pexpect
import pytest
from prompt_toolkit.completion import CompleteEvent
from prompt_toolkit.document import Document

import epiduck
from epiduck.console.completion import SqlCompleter
from epiduck.plots import table_format

# pexpect forks while DuckDB's threads exist, but the child only calls exec.
pytestmark = pytest.mark.filterwarnings("ignore:.*use of forkpty:DeprecationWarning")


@pytest.fixture(scope="module")
def completer(demo_path):
    with epiduck.connect(demo_path) as store:
        yield SqlCompleter(store)


@pytest.mark.parametrize(
    ("typed", "first"),
    [
        ("FROM methy|", ["methylation"]),
        ("SELECT m_v| FROM methylation", ["m_value"]),
        ("SELECT s.tis| FROM methylation JOIN samples s USING (sample_id)", ["tissue"]),
        ("FROM imprinted_snps WHERE i_h|", ["i_hat"]),
        ("FROM ievora('tissue', 'a', 'b') ORDER BY p_var|", ["p_variance"]),
        ("FROM ievo|", ["ievora("]),
        ("SELECT rank_sum|", ["rank_sum_test("]),
        ("FROM ievora('tis|", ["tissue"]),
        ("FROM ievora('tissue', '|", ["adjacent", "normal", "tumour"]),
        ("FROM ievora('germline', 'BRCA1', 'sp|", ["sporadic"]),
        ("FROM ievora('tissue', 'tumour', 'normal', she|", ["sheet := "]),
        ("WITH young AS (FROM samples) FROM ievora('a', 'b', 'c', sheet := 'yo|", ["young"]),
        ("FROM differential_methylation('a', 'b', 'c', test := 'wel|", ["welch"]),
        ("FROM differential_methylation('a', 'b', 'c', covariates := ['sex', 'ag|", ["age"]),
        ("FROM samples WHERE subtype = 'Lum|", ["LumA", "LumB"]),
        ("FROM samples WHERE subtype IN ('LumA', 'B|", ["Basal"]),
        ("/* é /* ' */ */ SELECT $$'字$$, m_v| FROM methylation", ["m_value"]),
        ("FROM ievora('tissue', control_level=>'tum|", ["tumour"]),
        (".mat|", [".materialize"]),
        (".ingest all|", ["allele-counts"]),
        (".show field_defects|", ["field_defects"]),
        (f".read {__file__[:-2]}|", ["py"]),
        (f"FROM '{__file__[:-2]}|", ["py"]),
    ],
)
def test_completion_depends_on_context(completer, typed, first):
    document = Document(typed.replace("|", ""), typed.index("|"))
    offered = [
        completion.text for completion in completer.get_completions(document, CompleteEvent(completion_requested=True))
    ]
    assert offered[: len(first)] == first


def test_the_toolbar_follows_the_argument(completer):
    signature, argument = completer.get_signature("FROM ievora('tissue', lower('a, (b'), ")
    assert signature.startswith("ievora(factor, case_level, control_level") and argument == "control_level"
    assert completer.get_signature("FROM ievora('a', 'b', 'c') WHERE ") is None


def test_numbers_are_rounded_and_control_characters_escaped():
    formatted = [
        table_format.format_cell(value)
        for value in (0.123456, 1234567.8, 3.14159e-138, 0.000123456, 2.0, 0.0, "a\x1b[2J\n")
    ]
    assert formatted == ["0.1235", "1234568", "3.14e-138", "1.23e-04", "2", "0", "a\\x1b[2J\\n"]
    lines = list(table_format.format_table(["a", "b", "c"], [("字" * 100, 1, "x" * 30)], max_width=70))
    assert lines[2] == "字" * 29 + "…   1" and lines[3].startswith("Omitted columns: c")


class ReplProcess:
    def __init__(self, store, directory):
        environment = os.environ | {"TERM": "xterm", "XDG_STATE_HOME": str(directory), "PROMPT_TOOLKIT_NO_CPR": "1"}
        environment |= {"LINES": "50", "COLUMNS": "110"}
        environment |= {"PAGER": "sed 's/^/paged:/'", "VISUAL": "sed -i s/41/42/"}
        arguments = ["-m", "epiduck", "repl", str(store)]
        self.child = pexpect.spawn(
            sys.executable,
            arguments,
            env=environment,
            cwd=directory,
            dimensions=(50, 110),
            encoding="utf-8",
            timeout=60,
        )
        self.greeting = self.read_until_prompt()

    def read_until_prompt(self):
        # The prompt turns bracketed paste on as it starts, and off as it ends.
        self.child.expect_exact("\x1b[?2004h")
        return re.sub(r"\x1b\[[?\d;]*[a-zA-Z]", "", self.child.before.rpartition("\x1b[?2004l")[2])

    def send_line(self, keys):
        self.child.send(keys + "\r")
        return self.read_until_prompt()


@pytest.fixture
def terminal(demo_store, tmp_path):
    process = ReplProcess(demo_store.root, tmp_path)
    yield process
    with process.child:
        process.child.sendcontrol("d")
        process.child.expect(pexpect.EOF, timeout=15)
        assert process.child.wait() == 0


@pytest.mark.slow
def test_a_session_at_a_terminal(terminal, demo_store, tmp_path):
    assert re.search(r"methylation +7,000 features", terminal.greeting) and "Available analyses" in terminal.greeting
    assert "42" in terminal.send_line("SELECT 40 +\r2 AS answer;")
    assert "43" in terminal.send_line("SELECT answer + 1 FROM _;")
    [(cells,)] = demo_store.sql("SELECT count(*) FROM methylation").fetchall()
    assert f"The first 40 of {cells:,} rows" in terminal.send_line("SELECT * FROM methylation;")
    assert "of at least" in terminal.send_line("FROM range(1000000000000);")
    assert "5 rows" in terminal.send_line("FROM _ LIMIT 5;")
    terminal.send_line(".export _ five.csv")
    assert (tmp_path / "five.csv").read_text().split() == ["range", *"01234"]
    assert "5 rows read" in terminal.send_line(".ingest table five.csv --table five")
    assert re.search(r"five +table +5 rows", terminal.send_line(".tables"))
    assert re.search(r"beta +FLOAT", terminal.send_line(".schema methylation"))
    assert all(part in terminal.send_line(".help imprinting") for part in ("Goovaerts", "Columns:", "Example:"))
    assert "CREATE VIEW imprinted_snps" in terminal.send_line(".show imprinted_snps")
    assert "imprinting()" in terminal.send_line(".functions imprinting")
    assert "Error: No sample has tissue = 'x'. Its values are: adjacent" in terminal.send_line(
        "FROM imprinting('tissue', 'x');"
    )
    terminal.send_line(".mode vertical")
    assert "paged:── row 40" in terminal.send_line("FROM samples;")
    terminal.send_line("CREATE VIEW v AS SELECT 41 AS n;")
    assert "Stored v" in terminal.send_line(".materialize v")
    terminal.send_line("SELECT 41 AS edited;")
    terminal.send_line(".edit")
    assert "edited  42" in terminal.send_line("")
    assert "SELECT 42 AS edited;" in terminal.send_line(".history")
    demo_store.sql("CREATE TABLE news AS SELECT 1")
    terminal.send_line(".timer on")
    demo_store.sql("DROP TABLE news")
    assert re.search(r"(?s)Another process has committed.*\d\.\d{3} s", terminal.send_line("SELECT 1;"))


@pytest.mark.slow
@pytest.mark.parametrize(
    "long_query",
    [
        "SELECT sum(hash(range)) FROM range(1000000000000);",
        "FROM svm_permutation_test('germline', 'BRCA1', 'sporadic', permutations := 9999);",
    ],
)
def test_ctrl_c_cancels_the_query_and_keeps_the_prompt(terminal, long_query):
    terminal.child.send(long_query + "\r")
    terminal.child.expect(r"\d s")
    terminal.child.sendintr()
    assert "Cancelled." in terminal.read_until_prompt()
    assert "42" in terminal.send_line("SELECT 6 * 7;")
