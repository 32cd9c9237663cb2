"""Running the REPL on a terminal or on piped input."""

import sys

from epiduck.api import Store
from epiduck.console.commands import run_dot_command
from epiduck.console.shell import CliRunner, Shell, split_input
lazy from epiduck.console.prompt import run_prompt_loop


def run_repl(store: Store, run_cli_command: CliRunner) -> bool:
    """Run the prompt loop on a terminal, or piped input up to its first error. Return False after such an error."""
    shell = Shell(store, run_dot_command, run_cli_command, interactive=sys.stdin.isatty() and sys.stdout.isatty())
    if shell.interactive:
        run_prompt_loop(shell)
        return True
    for unit in split_input(sys.stdin):
        if not shell.try_input(unit):
            return False
        if not shell.running:
            break
    return True
