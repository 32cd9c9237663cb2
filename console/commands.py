"""The REPL's dot commands. One declaration provides each command's handler, help and completion."""

import difflib
import os
import shlex
import shutil
import subprocess
import tempfile
import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from epiduck.common.messages import EpiduckError, format_list
from epiduck.console import manual
from epiduck.console.output import OUTPUT_FORMATS
from epiduck.console.shell import Shell
from epiduck.console.terminal import print_message, show_progress
from epiduck.plots import table_format
from epiduck.store.catalog import contents
from epiduck.store.errors import USER_ERRORS
from epiduck.store.format.manifest import MACRO, VIEW, make_entry_key

type Handler = Callable[[Shell, str], None]


@dataclass(frozen=True)
class DotCommand:
    name: str
    # The upper-case placeholders (NAME, VIEW, PATH, KIND…) select the completions.
    usage: str
    summary: str
    handler: Handler


COMMANDS: dict[str, DotCommand] = {}


def declare_command(name: str, usage: str = "") -> Callable[[Handler], Handler]:
    def register_handler(handler: Handler) -> Handler:
        COMMANDS[name] = DotCommand(name, usage, handler.__doc__ or "", handler)
        return handler

    return register_handler


def run_dot_command(shell: Shell, line: str) -> None:
    name, *rest = line.removeprefix(".").removesuffix(";").split(maxsplit=1)
    name = {"exit": "quit", "materialise": "materialize"}.get(name, name)
    if name not in COMMANDS:
        suggestions = difflib.get_close_matches(name, COMMANDS, 1)
        raise EpiduckError(
            f"There is no command .{name}. " + (f"Did you mean .{suggestions[0]}?" if suggestions else "Try .help.")
        )
    dot_command, argument = COMMANDS[name], "".join(rest).strip()
    if not argument and dot_command.usage and not dot_command.usage.startswith("["):
        raise EpiduckError(f"Usage: .{name} {dot_command.usage}")
    dot_command.handler(shell, argument)


def _split_arguments(argument: str) -> list[str]:
    try:
        return shlex.split(argument)
    except ValueError as error:
        raise EpiduckError(f"{error}. Quote arguments as in a shell.") from None


def _delegate_to_cli(name: str) -> Handler:
    def run_subcommand(shell: Shell, argument: str) -> None:
        shell.run_cli_command(shell.store, name, _split_arguments(argument))

    return run_subcommand


for _name, _usage, _summary in (
    ("ingest", "KIND PATH… [options]", "Ingest files in one commit."),
    ("export", "NAME PATH [options]", "Write a table, a view, _ or a quoted query to a file."),
    ("plot", "FIGURE [NAME] [PATH] [options]", "Draw a figure to a file or, with no path, in the terminal."),
    ("report", "[PATH]", "Write the HTML report."),
):
    COMMANDS[_name] = DotCommand(_name, _usage, _summary, _delegate_to_cli(_name))


@declare_command("help", "[FUNCTION]")
def _show_help(shell: Shell, name: str) -> None:
    """List the commands, or describe a function or view."""
    if dot_command := COMMANDS.get(name.removeprefix(".")):
        return shell.show_lines([f".{dot_command.name} {dot_command.usage}", dot_command.summary])
    if not name:
        rows = [
            (f".{listed_command.name} {listed_command.usage}", listed_command.summary)
            for listed_command in sorted(COMMANDS.values(), key=lambda listed_command: listed_command.name)
        ]
        keys = (
            "SQL runs when it ends in a semicolon. Tab completes, Ctrl-C cancels, Ctrl-D exits. _ is the last result."
        )
        return shell.show_lines([*table_format.format_table(["command", "description"], rows), "", keys])
    definition, columns = manual.find_definition(name, shell.store.functions.list_definitions()), ""
    if not definition.columns and definition.kind in ("view", "table function"):
        # The columns of a SQL view or macro are known only after binding.
        call = definition.name if definition.kind == "view" else f"{definition.name}()"
        try:
            columns = ", ".join(shell.store.select_rows(call).columns)
        except USER_ERRORS:
            columns = ""
    shell.show_lines(manual.format_help(definition, columns))


@declare_command("functions", "[TOPIC]")
def _list_functions(shell: Shell, topic: str) -> None:
    """List the functions and views by topic, or describe those of one topic."""
    width, lines = shutil.get_terminal_size().columns, []
    for name, members in manual.group_by_topic(topic, shell.store.functions.list_definitions()):
        summary_by_call = {
            definition.name + "()" * (definition.kind != "view"): definition.summary for definition in members
        }
        lines.append(name)
        if topic:
            lines += [
                textwrap.shorten(f"{call}: {summary}", width - 3, placeholder="…")
                for call, summary in summary_by_call.items()
            ]
            lines[-len(summary_by_call) :] = [f"  {line}" for line in lines[-len(summary_by_call) :]]
        else:
            lines += textwrap.wrap(" ".join(summary_by_call), width - 1, initial_indent="  ", subsequent_indent="  ")
    shell.show_lines(lines)


@declare_command("tables")
def _list_tables(shell: Shell, _: str) -> None:
    """List the store's tables, views, macros and stored results."""
    shell.show_lines(
        table_format.format_table(
            ["name", "kind", "size"], contents.list_contents(shell.store.manifest, shell.store.synchronizer.fresh)
        )
    )


@declare_command("schema", "[NAME]")
def _show_schema(shell: Shell, name: str) -> None:
    """Show the columns of a table or view, or of every table."""
    stored = [
        table_name
        for table_name, kind, _ in contents.list_contents(shell.store.manifest, set())
        if kind not in (VIEW, MACRO)
    ]
    lines: list[str] = []
    for table_name in [name] if name else stored:
        rows = shell.store.select_rows(table_name)
        lines += [table_format.escape_control_characters(table_name)] * (not name)
        lines += [
            *table_format.format_table(["column", "type"], zip(rows.columns, map(str, rows.types), strict=True)),
            "",
        ]
    shell.show_lines(lines[:-1])


@declare_command("show", "VIEW")
def _show_definition(shell: Shell, name: str) -> None:
    """Print the SQL of a view or macro, to read or adapt."""
    saved = (shell.store.manifest.entries.get(make_entry_key(name, kind)) for kind in (VIEW, MACRO))
    if entry := next((candidate for candidate in saved if candidate and candidate.kind in (VIEW, MACRO)), None):
        text = f"CREATE {entry.kind.upper()} {entry.name} {entry.sql};"
    else:
        definition = manual.find_definition(name, shell.store.functions.list_definitions())
        text = f"CREATE {'VIEW' if definition.kind == 'view' else 'MACRO'} {definition.sql};"
    shell.show_lines(map(table_format.escape_control_characters, text.expandtabs().splitlines()))


@declare_command("materialize", "[VIEW…]")
def _materialize_views(shell: Shell, names: str) -> None:
    """Store the rows of views, which are served until their inputs change. With no name, refresh all."""
    with show_progress():
        computed = shell.store.materialize(*_split_arguments(names))
    print_message(f"Stored {format_list(computed, 20)}." if computed else "Already up to date.")


@declare_command("read", "PATH")
def _run_files(shell: Shell, path: str) -> None:
    """Run a file of SQL and commands, stopping at the first error."""
    for file_name in _split_arguments(path):
        shell.run_input(Path(file_name).expanduser().read_text(encoding="utf-8-sig"))


@declare_command("load", "PATH")
def _load_functions(shell: Shell, paths: str) -> None:
    """Load the functions of a Python file, or load them again after an edit."""
    print_message(f"Loaded {format_list(shell.store.load_functions(*_split_arguments(paths)), 20)}.")


@declare_command("mode", "[MODE]")
def _set_mode(shell: Shell, mode: str) -> None:
    """Show results as table, vertical, csv, tsv or json."""
    if mode and mode.lower() not in OUTPUT_FORMATS:
        raise EpiduckError(f"There is no mode {mode}. Choose from: {format_list(OUTPUT_FORMATS)}.")
    shell.mode = mode.lower() or shell.mode
    if not mode:
        print_message(shell.mode)


@declare_command("rows", "COUNT")
def _set_max_rows(shell: Shell, count: str) -> None:
    """Set the maximum number of rows shown. Output taller than the terminal uses the pager."""
    if not count.isdecimal() or not int(count):
        raise EpiduckError(f"COUNT must be a positive integer, as in .rows 500, but is {count!r}.")
    shell.max_rows = int(count)


@declare_command("timer", "[on|off]")
def _set_timer(shell: Shell, state: str) -> None:
    """Show how long each statement takes."""
    if state.lower() not in ("", "on", "off"):
        raise EpiduckError("Usage: .timer [on|off]")
    shell.timer = state.lower() == "on" if state else not shell.timer


@declare_command("edit")
def _edit_last_statement(shell: Shell, _: str) -> None:
    """Edit the last statement in $VISUAL or $EDITOR, and load the result at the prompt."""
    last = next((text for text in reversed(shell.history) if not text.lstrip().startswith(".")), "")
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "query.sql"
        path.write_text(last + "\n", encoding="utf-8")
        editor = _split_arguments(os.environ.get("VISUAL") or os.environ.get("EDITOR") or "vi")
        if subprocess.run([*editor, path], check=False).returncode == 0:
            shell.initial_text = path.read_text(encoding="utf-8").strip()


@declare_command("history", "[COUNT]")
def _show_history(shell: Shell, count: str) -> None:
    """Show the most recent input. The store's commits are in the view `history`."""
    numbered = list(enumerate(shell.history, 1))[-(int(count) if count.isdecimal() else 20) :]
    shell.show_lines(
        f"{number:>5}  {table_format.escape_control_characters(' '.join(text.split()))}" for number, text in numbered
    )


@declare_command("quit")
def _stop_shell(shell: Shell, _: str) -> None:
    """Exit the REPL."""
    shell.running = False
