"""The Python interface to a store. The command line and the REPL call these same methods."""

from collections.abc import Iterable, Mapping, Sequence
from html import escape
from pathlib import Path
from typing import Any

import duckdb
lazy import pandas as pd
lazy from matplotlib.figure import Figure

from epiduck.common.messages import EpiduckError, notify
from epiduck.store.catalog.session import Session
from epiduck.store.format.integrity import verify_files
lazy from epiduck.ingest.pipeline import ingest
lazy from epiduck.plots.drawing import draw_figure
lazy from epiduck.plots.report import write_report
lazy from epiduck.store import maintenance
lazy from epiduck.store.catalog import results
lazy from epiduck.store.catalog.contents import list_contents
lazy from epiduck.store.export import frames
lazy from epiduck.store.export.exporter import export_relation
lazy from epiduck.store.maintenance import VacuumSummary
lazy from epiduck.store.withdrawal import readmit_samples, withdraw_samples
lazy from epiduck.store.write.sources import WriteSummary

Names = str | Iterable[str]


def _flatten_names(groups: Iterable[Names]) -> list[str]:
    return [str(name) for group in groups for name in ([group] if isinstance(group, str | int) else group)]


class Store(Session):
    """An open store. Each method imports its implementation on first use, which keeps start-up short."""

    def ingest(
        self, kind: str, *inputs: Any, table: str | None = None, replace: bool = False, **options: Any
    ) -> list[WriteSummary]:
        """Ingest files, directories, globs, data frames or Arrow tables in one commit, with the command's options."""
        flattened = [
            item for argument in inputs for item in (argument if isinstance(argument, list | tuple) else [argument])
        ]
        return self._refresh_and_return(
            ingest(self._get_writable_root(), kind, flattened, table=table, replace=replace, **options)
        )

    def sql(self, text: str, params: Any = None) -> duckdb.DuckDBPyRelation:
        """Run statements, and return the last one's result as a relation: None if it has none, as in DuckDB.

        A data frame or Arrow table in `params` stands for the name of a relation, as in `sheet := $sheet`.
        """
        values = params if isinstance(params, Mapping) else dict(enumerate(params or ()))
        if not any(map(frames.is_frame, values.values())):
            return super().sql(text, params)
        with frames.register_frames(self.connection, values) as bound:
            relation = super().sql(text, bound if isinstance(params, Mapping) else list(bound.values()))
            # A relation would run again when read, after its frames are unregistered.
            return relation if relation is None else relation.materialize()

    def read_matrix(
        self, name: Any, *, features: Any = None, sheet: Any = "samples", value: str | None = None
    ) -> pd.DataFrame:
        """Return the assay `name` as a data frame of features × samples, with NaN for missing or failed values.

        `features` and `sheet` select rows and columns. Each is a relation's name or a data frame, and `features` can be
        a list of probes or genes. `value` is the assay's column to read, by default its first.
        """
        return frames.read_matrix(self, name, features, sheet, value)

    def __repr__(self) -> str:
        return f"<epiduck store {self.root} at commit {self.manifest.commit}>"

    def _repr_html_(self) -> str:
        rows = "".join(
            "<tr>" + "".join(f"<td>{escape(str(cell))}</td>" for cell in row) + "</tr>"
            for row in list_contents(self.manifest, self.synchronizer.fresh)
        )
        header = "<tr><th>name</th><th>kind</th><th>size</th></tr>"
        return f"<table><caption>{escape(repr(self)[1:-1])}</caption>{header}{rows}</table>"

    def export(
        self, name_or_query: str, path: str | Path, *, partition_by: Sequence[str] = (), wide: bool | str = False
    ) -> int:
        """Write the format of `path`'s extension (Parquet if it has none), and return the row count.

        `wide` writes one column per sample. A string also names the value column.
        """
        columns = [partition_by] if isinstance(partition_by, str) else partition_by
        return export_relation(self, name_or_query, Path(path).expanduser(), columns, wide)

    def plot(self, figure: str, query: str | None = None, path: str | Path | None = None) -> Figure:
        """Draw `figure` from `query` or its default query, and save it to `path` (PNG, SVG or PDF) if given."""
        if path:
            self._verify_query(query)
        return draw_figure(self, figure, query, Path(path).expanduser() if path else None)

    def report(self, path: str | Path) -> None:
        """Write the self-contained HTML report."""
        self._verify_query(None)
        write_report(self, Path(path).expanduser())

    def materialize(self, *views: Names) -> list[str]:
        """Store the rows of `views`, by default refreshing all stored results. Return the names of those computed."""
        self.refresh()
        names = _flatten_names(views) if views else results.list_refreshable_results(self)
        return self._refresh_and_return(results.materialize_views(self._get_writable_root(), names, self.functions))

    def forget(self, *views: Names) -> None:
        """Drop stored results. The views remain."""
        self.refresh()
        results.drop_results(self._get_writable_root(), self.manifest, _flatten_names(views))
        self.refresh()

    def drop(self, table: str) -> None:
        """Remove an ingested table."""
        maintenance.drop_table(self._get_writable_root(), table)
        self.refresh()

    def withdraw(self, *sample_ids: Names, subject: bool = False) -> list[str]:
        """Remove samples, named by any of their ids, from every table and stored result. Return those that changed.

        With `subject`, each id names a subject or one of its samples, and the whole subject is removed.
        """
        summary = withdraw_samples(self._get_writable_root(), _flatten_names(sample_ids), subject)
        notify(str(summary) or "These ids were already withdrawn.")
        return self._refresh_and_return(summary.changed)

    def readmit(self, *sample_ids: Names, subject: bool = False) -> None:
        """Allow withdrawn samples, or with `subject` withdrawn subjects, to be ingested again."""
        readmit_samples(self._get_writable_root(), _flatten_names(sample_ids), subject)
        self.refresh()

    def check(self) -> list[str]:
        """Read every file, and return one message for each that is corrupt or missing."""
        return maintenance.check_integrity(self.root, self.manifest.commit if self.pinned else None).problems

    def restore(self, commit: int) -> int:
        """Make an earlier, intact `commit` the newest, without the samples withdrawn since. Return its new number.

        This also works on a store that was opened at an earlier commit because its newest cannot be read.
        """
        new_commit = maintenance.restore_commit(self.root, commit)
        self.refresh()
        return new_commit

    def vacuum(self, grace_hours: float | None = None) -> VacuumSummary:
        """Delete the files that only old commits use, except for open commits and those within `grace_hours` (24)."""
        self.refresh()
        return maintenance.vacuum_store(self._get_writable_root(), grace_hours)

    def _verify_query(self, query: str | None) -> None:
        """Raise if a file that `query` reads is damaged. Without a query, every file is verified."""
        self.refresh()
        if query:
            self.verify_inputs(self.to_query(query))
        else:
            verify_files(self.root, self.manifest, self.manifest.files)

    def _get_writable_root(self) -> Path:
        if self.pinned:
            raise EpiduckError(f"Commit {self.manifest.commit} is open for reading only.")
        return self.root

    def _refresh_and_return(self, result: list[Any]) -> list[Any]:
        self.refresh()
        return result
