"""The state of a REPL, and the execution of its input."""

import pydoc
import re
import shutil
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from epiduck.api import Store
from epiduck.console.output import PLAN_COLUMNS, format_plan, print_rows
from epiduck.console.terminal import print_message, show_progress
from epiduck.plots import table_format
from epiduck.store.errors import format_error, is_interrupt
from epiduck.store.statements import is_blank, is_complete
lazy from epiduck.console.results import ResultCache

# Runs an `epiduck` subcommand, given the open store, the subcommand's name and its arguments.
type CliRunner = Callable[[Store, str, Sequence[str]], None]


@dataclass
class Shell:
    store: Store
    # The dot commands and the subcommands both depend on the shell, so the caller supplies them.
    run_dot_command: Callable[[Shell, str], None]
    run_cli_command: CliRunner
    # Results are truncated only on a terminal. A pipe receives every row.
    interactive: bool
    mode: str = "table"
    # None for as many as fit the terminal, up to 40.
    max_rows: int | None = None
    timer: bool = False
    history: list[str] = field(default_factory=list)
    # The initial text of the next prompt.
    initial_text: str = ""
    running: bool = True

    def __post_init__(self) -> None:
        self._results: ResultCache | None = None
        if self.interactive:
            self.store.connection.execute("SET enable_progress_bar = true; SET enable_progress_bar_print = false")

    def try_input(self, text: str) -> bool:
        """Run `text`, print any error instead of raising it, and return whether it succeeded."""
        try:
            self.run_input(text)
        except BrokenPipeError:
            raise
        except (Exception, KeyboardInterrupt) as error:
            print_message("Cancelled." if is_interrupt(error) else f"Error: {format_error(error)}")
            return False
        return True

    def run_input(self, text: str) -> None:
        for unit in split_input(text.splitlines()):
            started = time.perf_counter()
            if self.store.refresh():
                manifest = self.store.manifest
                changed = f": {manifest.action} of {', '.join(manifest.changed)}" * bool(manifest.changed)
                print_message(f"Another process has committed. Now at commit {manifest.commit}{changed}.")
            if unit.startswith("."):
                self.run_dot_command(self, unit)
            else:
                for statement in self.store.connection.extract_statements(unit):
                    self._run_statement(statement.query)
            if self.timer:
                print_message(f"{time.perf_counter() - started:.3f} s")
            if not self.running:
                return

    def _run_statement(self, statement: str) -> None:
        self._results = self._results or ResultCache(self.store)
        is_truncated = self.interactive and self.mode in ("table", "vertical")
        max_rows = self.max_rows or min(max(shutil.get_terminal_size().lines - 7, 5), 40)
        with show_progress(self.store.connection.query_progress):
            preview = self._results.run_statement(statement, max_rows if is_truncated else 0)
        if preview is None:
            return
        if not is_truncated:
            return print_rows(self.store.sql("FROM _"), self.mode, self.store.connection.query_progress)
        if preview.columns == PLAN_COLUMNS:
            return self.show_lines(format_plan(preview.rows))
        if self.mode == "vertical":
            self.show_lines(table_format.format_vertical(preview.columns, preview.rows))
        else:
            self.show_lines(
                table_format.format_table(preview.columns, preview.rows, shutil.get_terminal_size().columns)
            )
        count = f"{preview.count:,} row{'s' * (preview.count != 1)}"
        if not preview.is_count_exact:
            print_message(
                f"The first {len(preview.rows):,} of at least {count}. SELECT count(*) FROM _; counts them all."
            )
        else:
            print_message(
                f"The first {len(preview.rows):,} of {count}. .rows shows more." if preview.count > max_rows else count
            )

    def show_lines(self, lines: Iterable[str]) -> None:
        """Print `lines`, through the pager if they exceed the terminal's height."""
        text = "\n".join(lines)
        if self.interactive and text.count("\n") + 3 > shutil.get_terminal_size().lines:
            pydoc.pager(text + "\n")
        elif text:
            print(text, file=sys.stdout, flush=True)


def split_input(lines: Iterable[str]) -> Iterator[str]:
    """Split input into one-line dot commands and semicolon-terminated SQL."""
    pending_sql = ""
    for line in lines:
        if re.match(r"\s*\.[a-z]", line) and is_blank(pending_sql):
            pending_sql = ""
            yield line.strip()
            continue
        pending_sql += line.rstrip("\n") + "\n"
        if ";" in line and is_complete(pending_sql):
            yield pending_sql
            pending_sql = ""
    if not is_blank(pending_sql):
        yield pending_sql
