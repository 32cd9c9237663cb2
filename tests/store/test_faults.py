"""After writers are killed, run out of disk or race, the store has the old state or the new one, with no loss."""

import errno
import itertools
import json
import os
import random
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

import epiduck
from epiduck.api import Store
from epiduck.ingest import pipeline
from epiduck.store.format import locks

PROBES = 50
WRITER = Path(__file__).with_name("faulty_writer.py")
pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")


class WriterServer:
    """A process that has imported everything, and forks a writer for each request."""

    def __init__(self):
        self.server = subprocess.Popen(
            [sys.executable, WRITER], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )

    def run(self, **request):
        """Return the batches that the writer acknowledged, whether it was killed, and its run time."""
        print(json.dumps(request, default=str), file=self.server.stdin, flush=True)
        return json.loads(self.server.stdout.readline())


@pytest.fixture(scope="module")
def writers():
    server = WriterServer()
    yield server
    server.server.communicate("")


def read_stored_batches(root):
    """Return the stored batches, and assert that each is complete in both tables."""
    with Store(root) as store:
        assert store.check() == []
        cells = dict(store.sql("SELECT sample_id, count(*) FROM methylation GROUP BY ALL").fetchall())
        sheet = store.sql("FROM samples").fetchall()
    assert set(cells.values()) <= {PROBES}
    assert sorted(sheet) == sorted((sample, f"subject of {sample}") for sample in cells)
    return {int(sample) for sample in cells}


@pytest.mark.slow
def test_a_writer_killed_at_200_random_moments(writers, tmp_path):
    rng = random.Random(0)
    root, batch_count, kill_count = tmp_path / "store", 2, 0
    seconds = writers.run(root=root, batches=[0, 1])["seconds"]
    while kill_count < 200:
        # Each writer starts again from the first batch that was not acknowledged, which may be stored already.
        response = writers.run(
            root=root, batches=list(range(batch_count, batch_count + 50)), kill_after=rng.uniform(0, seconds)
        )
        kill_count += response["killed"]
        batch_count += len(response["acknowledged"])
        # Adapt to machine load, so that kills cover every phase of a commit and one writer in three completes it.
        seconds *= 0.8 ** len(response["acknowledged"]) * 1.08
        assert read_stored_batches(root) in (set(range(batch_count)), set(range(batch_count + 1)))
    assert not writers.run(root=root, batches=list(range(batch_count - 2, batch_count + 1)))["killed"]
    assert read_stored_batches(root) == set(range(batch_count + 1))
    with Store(root) as store:
        assert store.manifest.commit == batch_count + 1
        store.vacuum(grace_hours=0)
        assert {path.name for path in (root / "data").iterdir()} == set(store.manifest.files)
        assert not list((root / "staging").iterdir())


@pytest.mark.parametrize("fault", ["kill", "full"])
@pytest.mark.slow
def test_a_fault_at_each_step_of_a_commit(writers, tmp_path, fault):
    """The eighth batch also triggers compaction of the first seven."""
    writers.run(root=tmp_path / "base", batches=list(range(7)))
    states = []
    for step in itertools.count():
        root = shutil.copytree(tmp_path / "base", tmp_path / f"step{step}")
        response = writers.run(root=root, batches=[7], fault=fault, step=step)
        states.append(read_stored_batches(root))
        if response["acknowledged"]:
            break
        writers.run(root=root, batches=[7])
        assert read_stored_batches(root) == set(range(8))
    old = states.count(set(range(7)))
    assert old >= 6 and states[old:] == [set(range(8))] * (len(states) - old)


def test_a_disk_that_fills_midway(tmp_path, command):
    resource = pytest.importorskip("resource")
    (tmp_path / "big.tsv").write_text(
        "probe_id\ts\n" + "".join(f"cg{index}\t{index / 1e5}\n" for index in range(100_000))
    )
    with epiduck.connect(tmp_path / "store") as store:
        store.ingest("methylation", {"probe_id": ["cg0"], "first": [0.5]})

        def limit_file_size():
            resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

        failed = command("ingest", store.root, "methylation", tmp_path / "big.tsv", code=1, preexec_fn=limit_file_size)
        assert os.strerror(errno.EFBIG) in failed.stderr
        assert store.sql("SELECT count(*) FROM methylation").fetchall() == [(1,)]
        assert store.check() == [] and not list((store.root / "staging").iterdir())
        command("ingest", store.root, "methylation", tmp_path / "big.tsv")
        assert store.sql("SELECT count(*) FROM methylation").fetchall() == [(100_001,)]


@pytest.mark.slow
def test_four_writers_race_four_readers_and_a_vacuum(tmp_path):
    root = tmp_path / "store"
    roles = [["write", *map(str, range(first, 40, 4))] for first in range(4)] + [["read", "40"]] * 4
    running = [subprocess.Popen([sys.executable, WRITER, root, *role]) for role in roles]
    try:
        with Store(root) as store:
            deadline = time.monotonic() + 300
            while any(process.poll() is None for process in running) and time.monotonic() < deadline:
                store.vacuum(grace_hours=0)
                time.sleep(0.2)
    finally:
        for process in running:
            process.kill()
    assert [process.wait() for process in running] == [0] * 8
    assert read_stored_batches(root) == set(range(40))


def test_an_ingest_blocks_neither_a_reader_nor_a_saved_view(store, command):
    pipeline.ingest(store.root, "methylation", {"probe_id": ["cg0"], "s": [0.5]})
    with locks.hold_lock(store.root, locks.DATA_LOCK):
        completed = command(
            "sql", store.root, "CREATE VIEW v AS FROM methylation; SELECT beta FROM v", "--format=csv", timeout=60
        )
    assert completed.stdout == "beta\n0.5\n"
