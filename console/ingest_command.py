"""`epiduck ingest`."""

import inspect
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any

import typer

from epiduck.console.terminal import print_message, show_progress
from epiduck.ingest.options import Options
from epiduck.store.format.schemas import KINDS
lazy from epiduck.ingest import pipeline


def ingest(
    store: Annotated[Path, typer.Argument(help="The store's directory, created if absent.")],
    kind: Annotated[str, typer.Argument(help=f"One of: {', '.join(KINDS)}.")],
    paths: Annotated[list[str], typer.Argument(help="Files, directories or glob patterns.")],
    table: Annotated[str | None, typer.Option(help="The destination table, instead of the kind's default.")] = None,
    replace: Annotated[bool, typer.Option("--replace", help="Overwrite samples whose stored values differ.")] = False,
    **options: Any,
) -> None:
    """Ingest files into a store in one commit."""
    with show_progress():
        summaries = pipeline.ingest(store, kind, paths, table=table, replace=replace, **options)
    for summary in summaries:
        print_message(str(summary))


def _build_parameters() -> list[inspect.Parameter]:
    """Return the command's declared parameters, followed by one for each reader option."""
    *parameters, _ = inspect.signature(ingest).parameters.values()
    for option in fields(Options):
        choices = " or ".join(f"'{choice}'" for choice in option.metadata["choices"])
        typer_option = typer.Option(
            help=f"{option.metadata['help']} {choices}", rich_help_panel="Options for ambiguous input"
        )
        annotation: Any = Annotated[option.type, typer_option]
        parameters.append(
            inspect.Parameter(option.name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
        )
    return parameters


ingest.__signature__ = inspect.Signature(_build_parameters())  # type: ignore[attr-defined]
