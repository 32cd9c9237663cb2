"""The option --functions, which every command takes."""

from pathlib import Path
from typing import Annotated, Any

import typer

_META_KEY = "epiduck.functions"


def get_function_files(context: typer.Context) -> list[Path]:
    return list(context.meta.get(_META_KEY) or ())


def build_command(app: typer.Typer) -> Any:
    """Return the command line of `app`, with --functions added to each of its commands."""
    template = typer.Typer(add_completion=False)
    template.command()(_declare_option)
    [option] = typer.main.get_command(template).params
    option.expose_value = False
    group: Any = typer.main.get_command(app)
    for command in group.commands.values():
        command.params.append(option)
    return group


def _store_files(context: typer.Context, paths: list[Path] | None) -> None:
    context.meta[_META_KEY] = paths


def _declare_option(
    functions: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE", callback=_store_files, help="Load your own functions from this Python file."),
    ] = None,
) -> None:
    pass
