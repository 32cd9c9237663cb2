"""Damage does not spread, and the repair tools work on a damaged store."""

import errno
import fcntl
import os
import shutil
import signal
import struct
import subprocess
import sys
import time

import duckdb
import pytest
from support.store_files import find_traces, get_part_path, list_sample_ids, make_betas, replace_bytes

from epiduck import cli
from epiduck.api import Store
from epiduck.common.messages import EpiduckError
from epiduck.store import maintenance
from epiduck.store.format import files, history
from epiduck.store.format.manifest import get_manifest_path


@pytest.fixture
def store(tmp_path):
    """Commit 1 is a sheet, and commit 2 adds one part with two samples."""
    with Store(tmp_path / "store") as opened:
        opened.ingest("samples", {"sample_id": ["s1", "gone7"]})
        opened.ingest("methylation", make_betas(s1=0.8125, gone7=0.25))
        yield opened


def run_command(*arguments):
    cli.app(list(map(str, arguments)), standalone_mode=False)


def corrupt_a_value(store):
    """Change one β, which leaves the file readable."""
    replace_bytes(get_part_path(store, "methylation"), struct.pack("<f", 0.8125), struct.pack("<f", 0.875))


def test_nothing_derived_from_a_corrupt_part_is_written(store, tmp_path):
    for number in range(6):
        store.ingest("methylation", make_betas(f"t{number}"))
    store.sql("CREATE VIEW v AS FROM methylation; CREATE TEMP VIEW w AS FROM v; CREATE TABLE t AS FROM v LIMIT 0")
    corrupt_a_value(store)
    commit = store.manifest.commit
    for write in (
        lambda: store.ingest("methylation", make_betas("eighth")),
        lambda: store.withdraw("gone7"),
        lambda: store.materialize("v"),
        lambda: store.sql("CREATE TABLE copy AS FROM w"),
        lambda: store.sql("INSERT INTO t FROM v"),
        lambda: store.sql(f"COPY v TO '{tmp_path}/out.csv'"),
        lambda: store.export("v", tmp_path / "out.parquet"),
        lambda: store.report(tmp_path / "out.html"),
    ):
        with pytest.raises(EpiduckError, match="does not match its checksum"):
            write()
    assert (store.manifest.commit, len(store.check()), list(tmp_path.glob("*out*"))) == (commit, 1, [])
    assert store.export("samples", tmp_path / "samples.csv") == 8
    store.ingest("methylation", make_betas(s1=0.8125, gone7=0.5), replace=True)
    assert store.check() == []


def test_a_corrupt_user_table_can_be_dropped_but_not_rewritten(store):
    store.sql("CREATE TABLE t AS SELECT 1 AS x")
    replace_bytes(get_part_path(store, "t"), b"DuckDB", b"duckDB")
    with pytest.raises(EpiduckError, match="does not match its checksum"):
        store.sql("INSERT INTO t VALUES (2)")
    store.sql("DROP TABLE t")
    assert store.check() == []


@pytest.mark.parametrize("in_transaction", [False, True])
def test_an_open_session_does_not_overwrite_a_rebuilt_store(store, in_transaction):
    store.sql("BEGIN; CREATE VIEW v AS SELECT 1" if in_transaction else "SELECT 1")
    shutil.rmtree(store.root)
    with Store(store.root) as rebuilt:
        for name in ("new1", "new2"):
            rebuilt.ingest("methylation", make_betas(name))
        if in_transaction:
            with pytest.raises(EpiduckError, match="deleted or replaced"):
                store.sql("COMMIT")
        store.sql("CREATE VIEW v AS SELECT 1")
        rebuilt.vacuum(grace_hours=0)
        assert rebuilt.check() == []
        assert list_sample_ids(rebuilt, "methylation") == list_sample_ids(store, "samples") == ["new1", "new2"]


def test_data_without_manifests_is_not_taken_for_an_empty_store(store):
    data_files = set((store.root / "data").iterdir())
    for path in (store.root / "commits").iterdir():
        path.unlink()
    for action in (store.check, store.vacuum, lambda: store.ingest("methylation", make_betas("s9"))):
        with pytest.raises(EpiduckError, match="manifests are missing"):
            action()
    assert set((store.root / "data").iterdir()) == data_files


def test_a_missing_sheet_stops_no_repair_tool(store, capfd):
    store.ingest("methylation", make_betas("unlisted"))
    get_part_path(store, "samples").unlink()
    with pytest.raises(EpiduckError, match=r"samples: .* is missing"):
        run_command("check", store.root)
    run_command("history", store.root)
    assert capfd.readouterr().out.count("ingest") == 3
    with Store(store.root) as damaged:
        assert len(list_sample_ids(damaged, "methylation")) == 3
        with pytest.raises(duckdb.Error, match="is missing"):
            damaged.sql("SELECT count(*) FROM samples").fetchall()
    run_command("drop", store.root, "samples")
    assert store.check() == []


def test_vacuum_and_history_survive_damaged_old_manifests(store):
    store.ingest("methylation", make_betas(s1=0.5, gone7=0.5), replace=True)
    get_manifest_path(store.root, 1).unlink()
    os.truncate(get_manifest_path(store.root, 2), 100)
    assert len(store.check()) == 2
    assert store.sql('SELECT "commit" FROM history').fetchall() == [(3,)]
    assert store.vacuum(grace_hours=0).files == 1
    assert store.check() == []
    assert store.sql("SELECT action FROM history").fetchall() == [("lost",), ("lost",), ("ingest",)]


def test_vacuum_frees_space_on_a_full_disk(store, monkeypatch):
    store.ingest("methylation", make_betas(s1=0.5, gone7=0.5), replace=True)
    file_count, write_manifest = len(list((store.root / "data").iterdir())), history.write_manifest

    def write_if_space_was_freed(root, manifest):
        if len(list((root / "data").iterdir())) == file_count:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        write_manifest(root, manifest)

    monkeypatch.setattr(history, "write_manifest", write_if_space_was_freed)
    summary = store.vacuum(grace_hours=0)
    assert (summary.files, summary.commits) == (1, 2)


def test_a_damaged_commit_is_undone_by_restore_even_after_vacuum(store):
    store.ingest("methylation", make_betas("s3"))
    get_part_path(store, "methylation", 1).write_bytes(b"")
    assert store.vacuum(grace_hours=0).retained_commits == [2]
    with pytest.raises(EpiduckError, match="restore STORE --commit 2"):
        run_command("check", store.root)
    for commit, message in ((3, "checksum"), (1, "vacuumed"), (9, "no commit 9")):
        with pytest.raises(EpiduckError, match=message):
            store.restore(commit)
    run_command("restore", store.root, "--commit", 2)
    assert (store.check(), list_sample_ids(store, "methylation")) == ([], ["gone7", "s1"])
    assert store.sql("SELECT action, changed FROM history").fetchall()[-1] == ("restore", ["methylation"])


@pytest.mark.parametrize("loses_withdrawal", [False, True])
def test_restore_does_not_bring_back_a_withdrawn_sample(store, loses_withdrawal):
    store.sql("CREATE TABLE mine AS FROM methylation")
    store.withdraw("gone7")
    store.close()
    if loses_withdrawal:
        get_manifest_path(store.root, 4).write_bytes(b"")
        with pytest.raises(EpiduckError, match="epiduck restore"):
            maintenance.vacuum_store(store.root)
    assert maintenance.restore_commit(store.root, 3) == 5
    with Store(store.root) as restored:
        restored.vacuum()
        assert restored.check() == []
        assert [list_sample_ids(restored, table) for table in ("samples", "methylation", "mine")] == [["s1"]] * 3
    assert not find_traces(store.root, ["gone7"])


def test_an_export_that_is_terminated_leaves_no_file(store, tmp_path):
    (output_directory := tmp_path / "out").mkdir()
    query = "SELECT hash(range) FROM range(1_000_000_000_000) WHERE hash(range) % 100 = 0"
    arguments = [sys.executable, "-m", "epiduck", "export", store.root, query, output_directory / "x.parquet"]
    with subprocess.Popen(arguments) as process:
        try:
            deadline = time.monotonic() + 120
            while not any(output_directory.iterdir()):
                assert process.poll() is None and time.monotonic() < deadline
                time.sleep(0.05)
            process.terminate()
            assert process.wait(60) == -signal.SIGTERM
        finally:
            process.kill()
    assert list(output_directory.iterdir()) == []


def test_an_export_removes_the_old_temporary_files_of_killed_ones(store, tmp_path):
    abandoned, in_use = (tmp_path / f".{digit * 32}.x.csv" for digit in "01")
    in_use.touch()
    abandoned.touch()
    os.utime(abandoned, (0, 0))
    store.export("samples", tmp_path / "x.csv")
    assert list(tmp_path.glob(".*")) == [in_use]


def test_a_file_system_without_locks_is_read_only(store, monkeypatch):
    def fail_to_lock(*_):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    with monkeypatch.context() as patch:
        patch.setattr(fcntl, "flock", fail_to_lock)
        with Store(store.root) as unlocked:
            assert list_sample_ids(unlocked, "samples") == ["gone7", "s1"]
            for write in (
                unlocked.vacuum,
                lambda: unlocked.drop("samples"),
                lambda: unlocked.sql("CREATE MACRO m() AS 1"),
            ):
                with pytest.raises(EpiduckError, match="without file locks"):
                    write()


def test_a_full_sync_is_used_where_it_exists(tmp_path, monkeypatch):
    commands = []
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", lambda descriptor, command: commands.append(command))
    files.sync_path(tmp_path)
    assert commands == [51]
