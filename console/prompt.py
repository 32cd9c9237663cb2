"""The interactive prompt: editing, highlighting, history and the toolbar."""

import os
import re
import shutil
import textwrap
import threading
from collections.abc import Iterator
from pathlib import Path

from prompt_toolkit import PromptSession
from prompt_toolkit.application import get_app
from prompt_toolkit.filters import Condition
from prompt_toolkit.formatted_text import StyleAndTextTuples
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.lexers import PygmentsLexer
from prompt_toolkit.styles import Style
from pygments.lexers.sql import SqlLexer

from epiduck.console import manual
from epiduck.console.completion import SqlCompleter
from epiduck.console.shell import Shell
from epiduck.console.terminal import print_message
from epiduck.plots import table_format
from epiduck.plots.report_sections import select_sections
from epiduck.store.catalog import contents
from epiduck.store.statements import is_blank, is_complete
from epiduck.version import VERSION

# The terminal's ANSI palette suits both light and dark backgrounds.
STYLE = Style.from_dict(
    {
        "prompt": "ansigreen bold",
        "pygments.keyword": "ansiblue bold",
        "pygments.literal.string": "ansigreen",
        "pygments.literal.number": "ansicyan",
        "pygments.comment": "ansibrightblack",
        "argument": "bold underline",
    }
)


def format_greeting(shell: Shell) -> Iterator[str]:
    store, width = shell.store, shutil.get_terminal_size().columns - 1
    yield f"epiduck {VERSION} · {store.root} · commit {store.manifest.commit}"
    tables = [
        (name, size)
        for name, kind, size in contents.list_contents(store.manifest, set())
        if size and "result" not in kind
    ]
    if not tables:
        yield "The store is empty. Start with: .ingest KIND PATH"
    yield from (f"  {line}" for line in list(table_format.format_table(["", ""], tables[:12]))[2:])
    if len(tables) > 12:
        yield f"  and {len(tables) - 12} more, which .tables lists"
    if views := [view for section in select_sections(store.manifest) for view in section.views]:
        yield from textwrap.wrap(f"Available analyses: {', '.join(views)}", width, subsequent_indent="  ")
    yield "End SQL with a semicolon. .help lists commands and .functions the methods."


def _open_history() -> History:
    try:
        state_directory = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state") / "epiduck"
        state_directory.mkdir(parents=True, exist_ok=True)
        # Statements can contain patient data.
        (state_directory / "history").touch(mode=0o600)
    except OSError, RuntimeError:
        return InMemoryHistory()
    return FileHistory(state_directory / "history")


def _create_key_bindings() -> KeyBindings:
    keys = KeyBindings()

    @Condition
    def is_ready() -> bool:
        text = get_app().current_buffer.text
        return is_blank(text) or text.lstrip().startswith(".") or is_complete(text)

    @keys.add("enter", filter=is_ready)
    def accept_input(event: KeyPressEvent) -> None:
        event.current_buffer.validate_and_handle()

    return keys


def _format_toolbar(completer: SqlCompleter) -> StyleAndTextTuples:
    active_call = completer.get_signature(get_app().current_buffer.document.text_before_cursor)
    if not active_call:
        return [("", " Tab completes · Ctrl-C cancels · Ctrl-R searches history · Ctrl-D exits")]
    width = shutil.get_terminal_size().columns - 1
    signature = "\n".join(textwrap.wrap(active_call[0], width, initial_indent=" ", subsequent_indent="   "))
    fragments = (
        re.split(rf"(?<=[(\s])({re.escape(active_call[1])})\b", signature, maxsplit=1)
        if active_call[1]
        else [signature]
    )
    return [("class:argument" if index == 1 else "", fragment) for index, fragment in enumerate(fragments)]


def run_prompt_loop(shell: Shell) -> None:
    completer, history = SqlCompleter(shell.store), _open_history()
    shell.history = list(history.load_history_strings())[::-1]
    session: PromptSession[str] = PromptSession(
        [("class:prompt", "epiduck> ")],
        multiline=True,
        prompt_continuation="     ... ",
        lexer=PygmentsLexer(SqlLexer),
        style=STYLE,
        include_default_pygments_style=False,
        completer=completer,
        history=history,
        key_bindings=_create_key_bindings(),
        bottom_toolbar=lambda: _format_toolbar(completer),
        enable_open_in_editor=True,
        tempfile_suffix=".sql",
    )
    print_message("\n".join(format_greeting(shell)))
    # Completion needs every declaration. Preloading them in the background avoids a delay at the first keystroke.
    threading.Timer(0.1, manual.list_public_definitions).start()
    while shell.running:
        initial_text, shell.initial_text = shell.initial_text, ""
        try:
            text = session.prompt(default=initial_text)
        except KeyboardInterrupt:
            continue
        except EOFError:
            return
        shell.try_input(text)
        shell.history += [text] if text.strip() else []
        completer.clear_cache()
