"""A run's SQL, stored results, exports and report. Each step runs only if its inputs have changed."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from epiduck.api import Store
from epiduck.common.messages import notify
from epiduck.jobs.cluster import on_cluster
from epiduck.jobs.job_file import ExportSpec, Job
from epiduck.jobs.records import RunRecord, RunStatus
from epiduck.jobs.state import JobState, make_state_key
from epiduck.store.catalog import results
from epiduck.store.catalog.dependencies import ALL_OBJECTS, compute_fingerprint, find_dependencies
from epiduck.store.catalog.user_functions import UserFunctions
from epiduck.store.errors import format_error, is_interrupt
from epiduck.store.format.manifest import Manifest, read_latest_manifest, read_manifest


class ScoringRunner:
    def __init__(self, job: Job, state: JobState, record: RunRecord) -> None:
        self.job, self.state, self.record = job, state, record
        # In a dry run: whether an earlier step would have changed the store, which may invalidate later steps.
        self._assume_changed = record.dry_run and bool(record.ingested)
        self._resources = ExitStack()
        self._is_connected = False
        self._functions = UserFunctions()

    def run(self) -> None:
        job = self.job
        with self._resources:
            if not self._run_step("functions", self._load_functions):
                return
            if job.sql and not self._run_step("sql", self._run_sql):
                # Later steps may depend on the SQL's output, and must not publish stale rows.
                return
            # All views go in one commit. On failure each is retried separately, so that one cannot block the others.
            if not self._run_step("", partial(self._materialize_views, job.materialize)):
                for view in job.materialize:
                    self._run_step(view, partial(self._materialize_views, [view]))
            for export in job.exports:
                self._run_step(str(export.path), partial(self._write_export, export))
            if job.report:
                self._run_step(str(job.report), partial(self._write_report, job.report))

    def _run_step(self, name: str, step: Callable[[], None]) -> bool:
        try:
            step()
        except Exception as error:
            if is_interrupt(error):
                raise
            if name:
                notify(message := f"{name}: {format_error(error)}")
                self.record.update_status(RunStatus.step_failed, message)
            return False
        return True

    def _load_functions(self) -> None:
        self._functions = UserFunctions.load(self.job.functions)

    @property
    def _manifest(self) -> Manifest:
        return read_latest_manifest(self.job.store)

    def _prepare_step(self) -> bool:
        """Connect to the cluster on first use, and return whether to execute the step (False in a dry run)."""
        if self.job.scheduler and not self.record.dry_run and not self._is_connected:
            self._resources.enter_context(on_cluster(self.job.scheduler))
            self._is_connected = True
        return not self.record.dry_run

    def _is_stale(self, key: str) -> bool:
        entry = self.state.entries.get(key, {})
        return (
            self._assume_changed
            or "reads" not in entry
            or entry["sha256"] != compute_fingerprint(entry["reads"], self._manifest, self._functions)
        )

    def _mark_complete(self, key: str, text: str, manifest: Manifest) -> None:
        """Record a step's dependencies and their fingerprint. An empty `text` depends on every table."""
        dependencies = find_dependencies(text, manifest, self._functions)
        if dependencies.external_inputs:
            return self.state.update({key: {}})
        names = dependencies.names if text else [ALL_OBJECTS]
        self.state.update({key: {"reads": names, "sha256": compute_fingerprint(names, manifest, self._functions)}})

    def _run_sql(self) -> None:
        key = make_state_key("sql", self.job.sql)
        self._recover_sql_state(key)
        if not self._is_stale(key):
            return
        self._assume_changed = self.record.dry_run
        if self._prepare_step():
            with Store(self.job.store, functions=self._functions) as store:
                store.sql("BEGIN")
                self.state.update({key: {"after": (base_manifest := store.manifest).commit}})
                store.options = {"job": self.job.name, "sha256": key}
                store.sql(f"{self.job.sql}\n;COMMIT")
            if not self._recover_sql_state(key):
                self._mark_complete(key, self.job.sql, base_manifest)
        self.record.refreshed.append("sql")

    def _recover_sql_state(self, key: str) -> bool:
        """Mark the SQL as complete if its commit exists, so that no INSERT runs twice, even after a crash."""
        base_commit = self.state.entries.get(key, {}).get("after")
        if base_commit is None or self.record.dry_run:
            return False
        for commit in range(base_commit + 1, self._manifest.commit + 1):
            if (commit_manifest := read_manifest(self.job.store, commit)).options.get("sha256") == key:
                # The SQL did not see an intervening commit by another process, so in that case it stays stale.
                self._mark_complete(
                    key, self.job.sql, commit_manifest
                ) if commit == base_commit + 1 else self.state.update({key: {}})
                return True
        return False

    def _materialize_views(self, views: list[str]) -> None:
        stale_views = (
            views if self._assume_changed else results.list_stale_views(self._manifest, views, self._functions)
        )
        if stale_views and self._prepare_step():
            stale_views = results.materialize_views(self.job.store, stale_views, self._functions)
        self.record.refreshed += stale_views

    def _write_export(self, export: ExportSpec) -> None:
        def write(store: Store) -> None:
            store.export(export.query, export.path, partition_by=export.partition_by, wide=export.wide)

        self._write_output(export.path, make_state_key(vars(export)), export.query, write)

    def _write_report(self, path: Path) -> None:
        self._write_output(path, make_state_key("report", path), "", lambda store: store.report(path))

    def _write_output(self, path: Path, key: str, text: str, write: Callable[[Store], object]) -> None:
        if path.exists() and not self._is_stale(key):
            return
        if self._prepare_step():
            with Store(self.job.store, functions=self._functions) as store:
                query, base_manifest = store.to_query(text) if text else "", store.manifest
                write(store)
            self._mark_complete(key, query, base_manifest)
        self.record.exported.append(str(path))
