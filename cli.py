"""The `epiduck` command. Each subcommand imports only what it needs, which keeps start-up short."""

import os
import re
import shutil
import sys
from collections.abc import Sequence
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from epiduck.api import Store
from epiduck.common.messages import EpiduckError, format_list
from epiduck.console.functions_option import build_command, get_function_files
from epiduck.console.ingest_command import ingest
from epiduck.console.output import OUTPUT_FORMATS, print_rows
from epiduck.console.terminal import print_message, show_notices, show_progress
from epiduck.plots.catalog import FIGURES
from epiduck.plots.table_format import escape_control_characters
from epiduck.store.errors import format_error, is_interrupt
from epiduck.version import VERSION
lazy from epiduck.console import manual
lazy from epiduck.console.runner import run_repl
lazy from epiduck.demo.runner import run_demo
lazy from epiduck.ingest import references
lazy from epiduck.jobs.runner import run_job
lazy from epiduck.plots.text_plots import TERMINAL_FIGURES, render_text_plot
lazy from epiduck.store import maintenance
lazy from epiduck.store.catalog.history import open_history
lazy from epiduck.store.catalog.user_functions import UserFunctions

app = typer.Typer(
    help="An embedded analytical store for cancer genomics and epigenomics. For research, not diagnosis.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

OutputFormat = StrEnum("Format", OUTPUT_FORMATS)  # type: ignore[misc]
StorePath = Annotated[Path, typer.Argument(metavar="STORE", help="The store's directory.")]
CommitOption = Annotated[int | None, typer.Option(help="Read this earlier commit.")]
FormatOption = Annotated[OutputFormat, typer.Option("--format", case_sensitive=False, help="The output format.")]


def open_store(context: typer.Context, path: Path, commit: int | None = None, create: bool = False) -> Store:
    """Open the store at `path`. Within the REPL, return its open store, so that TEMP objects and `_` are visible."""
    store: Store = context.obj or context.with_resource(Store(path, commit=commit, create=create))
    if files := get_function_files(context):
        store.load_functions(*files)
    return store


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"epiduck {VERSION}")
        raise typer.Exit


@app.callback()
def _declare_global_options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass


@app.command()
def demo(store: StorePath = Path("epiduck-demo")) -> None:
    """Simulate a study, ingest and score it, and compare the results with the simulated truth."""
    for line in run_demo(store, show_progress):
        print(line, flush=True)


@app.command()
def repl(context: typer.Context, store: StorePath, commit: CommitOption = None) -> None:
    """Open the SQL prompt."""
    if not run_repl(open_store(context, store, commit, create=True), run_subcommand):
        raise typer.Exit(1)


app.command()(ingest)


@app.command()
def sql(
    context: typer.Context,
    store: StorePath,
    query: Annotated[
        str | None, typer.Argument(help="SQL statements. Without these or --file, standard input is read.")
    ] = None,
    file: Annotated[Path | None, typer.Option("--file", "-f", help="A file of statements.")] = None,
    printed: FormatOption = OutputFormat("table"),  # noqa: B008
    commit: CommitOption = None,
) -> None:
    """Run statements and print the last result."""
    if query and file:
        raise EpiduckError("Specify either QUERY or --file, not both.")
    text = file.read_text(encoding="utf-8-sig") if file else sys.stdin.read() if query in (None, "-") else str(query)
    session = open_store(context, store, commit)
    with show_progress():
        rows = session.sql(text)
    if rows is not None and not session.returned_status:
        print_rows(rows, printed)


@app.command()
def export(
    context: typer.Context,
    store: StorePath,
    name_or_query: Annotated[str, typer.Argument(help="A table, a view or a query.")],
    path: Annotated[
        Path,
        typer.Argument(help="Ends in .parquet, .csv, .tsv, .json, .seg, .bed, .ped, .maf or .vcf; text may add .gz."),
    ],
    partition_by: Annotated[
        list[str] | None, typer.Option(help="Write a directory of Parquet files, partitioned by this column.")
    ] = None,
    wide: Annotated[bool, typer.Option("--wide", help="Write a matrix, with one column per sample.")] = False,
    value: Annotated[str | None, typer.Option(help="The column that supplies the matrix's values.")] = None,
    commit: CommitOption = None,
) -> None:
    """Write a table, view or query to a file."""
    with show_progress():
        rows = open_store(context, store, commit).export(
            name_or_query, path, partition_by=partition_by or (), wide=value or wide
        )
    print_message(f"Wrote {rows:,} rows to {path}.")


@app.command()
def plot(
    context: typer.Context,
    store: StorePath,
    figure: Annotated[str, typer.Argument(help=f"One of: {', '.join(FIGURES)}.")],
    query: Annotated[str | None, typer.Argument(help="A table, view or query. Most figures have a default.")] = None,
    path: Annotated[Path | None, typer.Argument(help="Ends in .png, .svg or .pdf.")] = None,
) -> None:
    """Draw a figure from a query. With no path, a histogram or scatter plot is drawn in the terminal."""
    if query and not path and query.lower().endswith((".png", ".svg", ".pdf")):
        path, query = Path(query), None
    session, in_terminal = open_store(context, store), figure in TERMINAL_FIGURES and not path
    path = path or Path(f"{figure}.png")
    with show_progress():
        if in_terminal:
            lines = list(render_text_plot(session, figure, query, shutil.get_terminal_size().columns))
        else:
            session.plot(figure, query, path)
    print(*map(escape_control_characters, lines), sep="\n") if in_terminal else print_message(f"Wrote {path}.")


@app.command()
def report(
    context: typer.Context,
    store: StorePath,
    path: Annotated[Path | None, typer.Argument(help="STORE-report.html by default.")] = None,
    commit: CommitOption = None,
) -> None:
    """Write one HTML page: the store's contents, quality control, analyses, figures and provenance."""
    session = open_store(context, store, commit)
    path = path or Path(f"{session.root.name}-report.html")
    with show_progress():
        session.report(path)
    print_message(f"Wrote {path}.")


@app.command()
def run(
    context: typer.Context,
    job: Annotated[Path, typer.Argument(metavar="JOB.toml")],
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Report the planned actions without changing anything.")
    ] = False,
) -> None:
    """Execute one scheduled ingest-and-score run, and print its record as JSON."""
    with show_progress():
        record = run_job(job, dry_run, get_function_files(context))
    print(record.to_json())
    raise typer.Exit(record.exit_code)


@app.command()
def materialize(
    context: typer.Context,
    store: StorePath,
    views: Annotated[list[str] | None, typer.Argument(help="If omitted, every stored result is refreshed.")] = None,
    forget: Annotated[bool, typer.Option("--forget", help="Drop the stored results instead.")] = False,
) -> None:
    """Store the rows of views, which are then served without recomputation until their inputs change."""
    if forget:
        return open_store(context, store).forget(*views or ())
    with show_progress():
        computed = open_store(context, store).materialize(*views or ())
    print_message(f"Stored {format_list(computed, 20)}." if computed else "Already up to date.")


@app.command()
def history(store: StorePath, printed: FormatOption = OutputFormat("table")) -> None:  # noqa: B008
    """List the commits, with their inputs."""
    summary_query = """SELECT "commit", date_trunc('second', time) AS "time (UTC)", action,
        array_to_string(changed, ', ') AS changed,
        concat(inputs[1].name, if(len(inputs) > 1, ' and ' || len(inputs) - 1 || ' more', '')) AS inputs FROM history"""
    with open_history(store.expanduser()) as connection:
        if connection:
            print_rows(connection.sql(summary_query if printed == "table" else "FROM history"), printed)


@app.command()
def check(store: StorePath, commit: CommitOption = None) -> None:
    """Read every file of the store, and list those that are missing or corrupt."""
    with show_progress():
        result = maintenance.check_integrity(store.expanduser(), commit)
        intact_commit = maintenance.find_intact_commit(store.expanduser()) if result.problems else None
    if not result.problems:
        return print_message(f"Commit {result.commit} is intact: {result.file_count:,} files checked.")
    if intact_commit == result.commit:
        repair = "run `epiduck vacuum`, which marks the damaged commits as lost"
    elif intact_commit:
        repair = f"return to the newest intact commit: epiduck restore STORE --commit {intact_commit}"
    else:
        repair = "drop the tables and ingest them again"
    raise EpiduckError("\n".join([*result.problems, f"Copy these files from a backup, or {repair}."]))


@app.command()
def restore(store: StorePath, commit: Annotated[int, typer.Option(help="The earlier commit.")]) -> None:
    """Make an earlier, intact commit the newest. Withdrawn samples stay withdrawn."""
    with show_progress():
        new_commit = maintenance.restore_commit(store.expanduser(), commit)
    print_message(f"Restored commit {commit} as commit {new_commit}.")


@app.command()
def vacuum(
    context: typer.Context,
    store: StorePath,
    grace_hours: Annotated[
        float | None, typer.Option(help="Retain commits superseded within this many hours (24).")
    ] = None,
) -> None:
    """Delete the files that only old commits use. Open commits are retained."""
    with show_progress():
        # The REPL's store first moves its lease to the newest commit.
        vacuum_store = context.obj.vacuum if context.obj else partial(maintenance.vacuum_store, store.expanduser())
        summary = vacuum_store(grace_hours)
    print_message(str(summary))


@app.command()
def withdraw(
    context: typer.Context,
    store: StorePath,
    sample_ids: Annotated[list[str], typer.Argument(metavar="SAMPLE_ID...", help="Any id or alias of each sample.")],
    subject: Annotated[
        bool,
        typer.Option("--subject", help="Each id names a subject, or one of its samples: remove the whole subject."),
    ] = False,
    readmit: Annotated[bool, typer.Option("--readmit", help="Allow withdrawn samples to be ingested again.")] = False,
) -> None:
    """Remove samples from every table and stored result, and exclude them from later ingests."""
    if readmit:
        return open_store(context, store).readmit(*sample_ids, subject=subject)
    with show_progress():
        open_store(context, store).withdraw(*sample_ids, subject=subject)
    print_message("Earlier commits retain the data until you run `epiduck vacuum`.")


@app.command()
def drop(context: typer.Context, store: StorePath, table: str) -> None:
    """Remove an ingested table."""
    open_store(context, store).drop(table)


@app.command()
def reference(
    context: typer.Context,
    name: Annotated[str | None, typer.Argument(help="If omitted, all are listed.")] = None,
    store: Annotated[
        Path | None, typer.Argument(help="The store to ingest into. If omitted, the path is printed.")
    ] = None,
    table: Annotated[str | None, typer.Option(help="The name of the destination table.")] = None,
    mirror: Annotated[str | None, typer.Option(help="Download from this base URL or directory instead.")] = None,
) -> None:
    """Download a public reference from its owner: an array manifest, cell types, or PAM50 centroids."""
    if not name:
        return print(*(f"{key:20} {entry.description}" for key, entry in references.REFERENCES.items()), sep="\n")
    selected = references.get_reference(name)
    print_message(f"{selected.description}\nFrom: {selected.url}\nTerms: {selected.terms}")
    with show_progress():
        path = references.fetch_reference(selected, mirror)
        summaries = (
            open_store(context, store, create=True).ingest(selected.kind, path, table=table or selected.table)
            if store
            else []
        )
    print_message("\n".join(map(str, summaries))) if store else print(path)


@app.command("help")
def show_help(
    context: typer.Context,
    name: Annotated[str | None, typer.Argument(help="A function or view. If omitted, all are listed.")] = None,
    markdown: Annotated[bool, typer.Option("--markdown", help="Print the whole reference page.")] = False,
) -> None:
    """Describe a function or view."""
    user_definitions = UserFunctions.load(get_function_files(context)).list_definitions()
    if markdown:
        print(manual.render_reference_page(), end="")
    elif name:
        print(*manual.format_help(manual.find_definition(name, user_definitions)), sep="\n")
    else:
        print(
            *(
                f"{topic}: {', '.join(definition.name for definition in members)}"
                for topic, members in manual.group_by_topic("", user_definitions)
            ),
            sep="\n",
        )


def run_subcommand(store: Store, command: str, arguments: Sequence[str]) -> None:
    """Run the subcommand `command` on the REPL's open store."""
    try:
        build_command(app)([command, str(store.root), *arguments], prog_name="epiduck", obj=store)
    except SystemExit as exit_request:
        if exit_request.code:
            raise KeyboardInterrupt if exit_request.code == 130 else EpiduckError(f".{command} failed.") from None
    finally:
        store.refresh()


def main(arguments: Sequence[str] | None = None) -> None:
    show_notices()
    # A query that starts with a `--` comment would be parsed as an option.
    arguments = [
        re.sub(r"^(?=--[^=]*\s)", " ", argument) for argument in (sys.argv[1:] if arguments is None else arguments)
    ]
    try:
        build_command(app)(arguments, prog_name="epiduck")
    except BaseException as error:
        is_cancelled = is_interrupt(error) or (isinstance(error, SystemExit) and error.code == 130)
        if is_cancelled:
            print_message("Cancelled.")
            # A thread may still be compiling, and sys.exit would wait for it.
            os._exit(130)
        if isinstance(error, SystemExit) or os.environ.get("EPIDUCK_TRACEBACK"):
            raise
        print_message(f"Error: {format_error(error)}")
        sys.exit(1)
