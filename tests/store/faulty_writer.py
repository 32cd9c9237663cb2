"""The subprocesses of the fault tests. A batch is one sample, committed to two tables at once."""

import errno
import json
import os
import signal
import sys
import time
from pathlib import Path

from epiduck.api import Store
from epiduck.ingest.pipeline import ingest_into
from epiduck.ingest.readers import get_readers
from epiduck.store.format.transactions import begin_transaction, create_store

PROBES = [f"cg{number}" for number in range(50)]


def write_batch(root, batch):
    create_store(root)
    with begin_transaction(root, "ingest") as transaction:
        ingest_into(transaction, "methylation", {"probe_id": PROBES, str(batch): [1 / (batch + 1)] * len(PROBES)})
        ingest_into(transaction, "samples", {"sample_id": [str(batch)], "subject_id": [f"subject of {batch}"]})


def verify_snapshots(root, batch_count):
    """Assert that every statement sees complete batches in both tables, and that their count never decreases."""
    seen = 0
    with Store(root) as store:
        while seen < batch_count:
            query = "SELECT (SELECT count(*) FROM methylation), count(*) FROM samples WHERE subject_id LIKE 'subject%'"
            [(cells, samples)] = store.sql(query).fetchall()
            assert cells == samples * len(PROBES) and samples >= seen
            seen = samples
            time.sleep(0.05)


def inject_fault(fault, step):
    """Fail at the nth sync or rename."""
    calls = iter(range(10**6))

    def wrap_with_fault(function):
        def call_or_fail(*arguments):
            if next(calls) == step:
                if fault == "kill":
                    os.kill(os.getpid(), signal.SIGKILL)
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return function(*arguments)

        return call_or_fail

    os.fsync, os.rename, os.replace = map(wrap_with_fault, (os.fsync, os.rename, os.replace))


def serve_requests():
    import pandas  # noqa: F401 (loaded once here rather than by each writer)

    get_readers("methylation")
    for line in sys.stdin:
        request, (read_descriptor, write_descriptor), started = json.loads(line), os.pipe(), time.monotonic()
        if not (child := os.fork()):
            try:
                if "fault" in request:
                    inject_fault(request["fault"], request["step"])
                for batch in request["batches"]:
                    write_batch(Path(request["root"]), batch)
                    os.write(write_descriptor, f"{batch} ".encode())
            finally:
                os._exit(0)
        os.close(write_descriptor)
        if "kill_after" in request:
            time.sleep(request["kill_after"])
            os.kill(child, signal.SIGKILL)
        killed = os.WIFSIGNALED(os.waitpid(child, 0)[1])
        with os.fdopen(read_descriptor) as pipe:
            response = {"acknowledged": pipe.read().split(), "killed": killed, "seconds": time.monotonic() - started}
        print(json.dumps(response), flush=True)


if __name__ == "__main__":
    if len(sys.argv) == 1:
        serve_requests()
    elif sys.argv[2] == "read":
        verify_snapshots(Path(sys.argv[1]), int(sys.argv[3]))
    else:
        for number in sys.argv[3:]:
            write_batch(Path(sys.argv[1]), int(number))
