"""Run one query or command, and print its CPU seconds, wall seconds and peak megabytes."""

import logging
import resource
import subprocess
import sys
import time
from pathlib import Path

# Start-up is negligible in a query that takes this long, so it runs only once.
SINGLE_RUN_SECONDS = 5


def measure_query(path, sql):
    import epiduck

    store, compile_notices = epiduck.connect(path), []
    logging.getLogger("epiduck.kernels").addFilter(compile_notices.append)
    for _ in range(2):
        cpu, wall = time.process_time(), time.perf_counter()
        store.sql(sql).to_arrow_table()
        cpu, wall = time.process_time() - cpu, time.perf_counter() - wall
        if wall > SINGLE_RUN_SECONDS and not compile_notices:
            break
    # getrusage() would count the memory of the process that started this one.
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return cpu, wall, int(status["VmHWM"].split()[0]) / 1024


def measure_command(*arguments):
    wall = time.perf_counter()
    subprocess.run([sys.executable, "-m", "epiduck", *arguments], check=True, stdout=subprocess.DEVNULL)
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime, time.perf_counter() - wall, usage.ru_maxrss / 1024


if __name__ == "__main__":
    print(*{"query": measure_query, "command": measure_command}[sys.argv[1]](*sys.argv[2:]))
