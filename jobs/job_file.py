"""Parses JOB.toml, and reports every error that is detectable without running the job."""

import difflib
import tomllib
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import duckdb

from epiduck.common.messages import EpiduckError, format_list
from epiduck.ingest.options import Options
from epiduck.store.export.exporter import infer_export_format
from epiduck.store.format.schemas import KINDS


@dataclass(frozen=True)
class WatchSpec:
    """One [[ingest]] section: a watched directory and the options to ingest its files with."""

    kind: str
    directory: Path
    pattern: str
    table: str | None
    replace: bool
    options: dict[str, Any]


@dataclass(frozen=True)
class ExportSpec:
    """One [[export]] section. The field names are hashed into the job state's keys, so they must not change."""

    query: str
    path: Path
    partition_by: list[str]
    wide: bool | str


@dataclass(frozen=True)
class Job:
    name: str
    store: Path
    settle_seconds: float
    watches: list[WatchSpec]
    functions: list[Path]
    sql: str
    materialize: list[str]
    exports: list[ExportSpec]
    report: Path | None
    scheduler: str | None
    log: Path | None


_TYPE_NAMES = {str: "a quoted string", bool: "true or false", list: "a list", int: "a number", float: "a number"}


class _JobSection:
    """A TOML table that tracks which keys were read, in order to reject unknown keys."""

    def __init__(self, values: Any, label: str, directory: Path) -> None:
        if not isinstance(values, dict):
            raise EpiduckError(f"{label} must be a table of keys and values.")
        self.values, self.label, self.directory = values, label, directory
        self.known_keys: list[str] = []

    def get(self, key: str, allowed_types: tuple[type, ...], default: Any = ...) -> Any:
        self.known_keys.append(key)
        if key not in self.values and default is ...:
            close_matches = difflib.get_close_matches(key, self.values, 1)
            raise EpiduckError(
                f"{self.label} requires `{key}`" + (f", but has `{close_matches[0]}`." if close_matches else ".")
            )
        if key in self.values and type(self.values[key]) not in allowed_types:
            raise EpiduckError(f"{self.label}: `{key}` must be {_TYPE_NAMES[allowed_types[0]]}.")
        return self.values.get(key, default)

    def get_strings(self, key: str) -> list[str]:
        value = self.get(key, (list, str), [])
        strings = [value] if isinstance(value, str) else value
        if not all(isinstance(item, str) for item in strings):
            raise EpiduckError(f"{self.label}: `{key}` must be a list of quoted strings.")
        return list(strings)

    def get_path(self, key: str, default: Any = ...) -> Any:
        """Resolve a path against the job file's directory, since a scheduler's working directory is arbitrary."""
        value = self.get(key, (str,), default)
        return None if value is None else self.directory / Path(value).expanduser()

    def get_sections(self, key: str) -> list[_JobSection]:
        if isinstance(self.values.get(key), dict):
            raise EpiduckError(f"{self.label}: write [[{key}]], with double brackets.")
        return [
            _JobSection(values, f"[[{key}]] {number}", self.directory)
            for number, values in enumerate(self.get(key, (list,), []), 1)
        ]

    def reject_unknown_keys(self) -> None:
        for key in self.values.keys() - set(self.known_keys):
            close_matches = difflib.get_close_matches(key, self.known_keys, 1)
            hint = (
                f"Did you mean `{close_matches[0]}`?"
                if close_matches
                else "Top-level keys must precede the first [[section]]."
            )
            raise EpiduckError(f"{self.label} has no key `{key}`. {hint}")


def read_job(path: Path) -> Job:
    try:
        values = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        return _parse_job(_JobSection(values, "The job", path.resolve().parent), path.stem)
    except (EpiduckError, ValueError) as error:
        raise EpiduckError(f"{path}: {error}") from None


def _parse_job(root_section: _JobSection, name: str) -> Job:
    statements = [
        (root_section.directory / file).read_text(encoding="utf-8-sig")
        for file in root_section.get_strings("sql_files")
    ]
    statements += root_section.get_strings("sql")
    job = Job(
        name=root_section.get("name", (str,), name),
        store=root_section.get_path("store"),
        settle_seconds=root_section.get("settle_seconds", (int, float), 60),
        watches=[_parse_watch(section) for section in root_section.get_sections("ingest")],
        functions=[root_section.directory / Path(name).expanduser() for name in root_section.get_strings("functions")],
        sql="\n;".join(statements),
        materialize=root_section.get_strings("materialize"),
        exports=[_parse_export(section) for section in root_section.get_sections("export")],
        report=root_section.get_path("report", None),
        scheduler=root_section.get("scheduler", (str,), None),
        log=root_section.get_path("log", None),
    )
    root_section.reject_unknown_keys()
    if missing := [path for path in job.functions if not path.is_file()]:
        raise EpiduckError(f"`functions` names {missing[0]}, which is not a file.")
    if not job.settle_seconds >= 0:
        raise EpiduckError(f"`settle_seconds` must be 0 or more, not {job.settle_seconds}.")
    if any(statement.type == duckdb.StatementType.TRANSACTION for statement in _parse_sql(job.sql, "`sql`")):
        raise EpiduckError("`sql` runs as one transaction, so it must not contain BEGIN or COMMIT.")
    outputs = [*(export.path for export in job.exports), *filter(None, [job.report, job.log])]
    for output in outputs:
        if outputs.count(output) > 1:
            raise EpiduckError(f"{output} would be written twice.")
    for watch in job.watches:
        for path in (job.store, *outputs):
            if path.resolve().is_relative_to(watch.directory.resolve()) and (
                path == job.store or path.match(watch.pattern)
            ):
                raise EpiduckError(f"{path} is inside the watched directory {watch.directory}, and would be ingested.")
    return job


def _parse_watch(section: _JobSection) -> WatchSpec:
    option_values = {
        option.name: section.get_path(option.name, None)
        if "Path" in str(option.type)
        else section.get(option.name, (str, dict, list) if option.name == "column" else (str, int, float, bool), None)
        for option in fields(Options)
    }
    watch = WatchSpec(
        kind=section.get("kind", (str,)).lower().replace("_", "-"),
        directory=section.get_path("folder"),
        pattern=section.get("pattern", (str,), "*"),
        table=section.get("table", (str,), None),
        replace=section.get("replace", (bool,), False),
        options={name: value for name, value in option_values.items() if value is not None},
    )
    section.reject_unknown_keys()
    Options.from_dict(watch.options)
    if watch.kind not in KINDS:
        raise EpiduckError(f"{section.label}: unknown kind {watch.kind!r}. Valid kinds: {format_list(KINDS, 20)}.")
    if watch.kind == "table" and not watch.table:
        raise EpiduckError(f"{section.label} requires `table`, the name of the destination table.")
    if not watch.directory.is_dir():
        raise EpiduckError(f"{section.label}: `folder` is {watch.directory}, which is not a directory.")
    for name, value in watch.options.items():
        if isinstance(value, Path) and not value.exists():
            raise EpiduckError(f"{section.label}: `{name}` names {value}, which does not exist.")
    return watch


def _parse_export(section: _JobSection) -> ExportSpec:
    export = ExportSpec(
        query=section.get("query", (str,)),
        path=section.get_path("path"),
        partition_by=section.get_strings("partition_by"),
        wide=section.get("wide", (bool, str), False),
    )
    section.reject_unknown_keys()
    infer_export_format(export.path, export.partition_by)
    if export.query.split(maxsplit=1)[0:1] in (["SELECT"], ["FROM"], ["WITH"]):
        _parse_sql(export.query, section.label)
    return export


def _parse_sql(sql: str, label: str) -> list[duckdb.Statement]:
    try:
        return duckdb.extract_statements(sql)
    except duckdb.ParserException as error:
        raise EpiduckError(f"{label}: {error}") from None
