"""The benchmark harness: registration, sizes, temporary stores, timing, and R peers."""

import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from probe import SINGLE_RUN_SECONDS

SIZES = ("tiny", "paper", "tenfold")
BENCHMARKS = {}


def benchmark(function):
    """Register `time_<name>(run)` as `<topic>.<name>`. It builds its input for `run.size` and times public calls."""
    topic = function.__module__.removesuffix("_benchmarks")
    BENCHMARKS[f"{topic}.{function.__name__.removeprefix('time_')}"] = function
    return function


@dataclass
class Timing:
    name: str
    cpu: float = 0.0
    wall: float = 0.0
    peak_mb: float | None = None
    # The timing of the same query through the command line.
    command: Timing | None = None
    notes: list[str] = field(default_factory=list)

    def compare_with(self, peer, cpu):
        """Add a note with the speed ratio to `peer`, which elapsed `cpu` seconds. None adds nothing."""
        if cpu is not None:
            self.notes.append(f"{cpu / self.cpu:,.1f}× the speed of {peer} ({cpu:,.3g} s)")

    def add_note(self, text):
        self.notes.append(text)


@dataclass
class BenchmarkRun:
    size: str
    directory: Path
    # A dry run records the queries without running them.
    dry_run: bool = False
    with_r: bool = True
    timings: list[Timing] = field(default_factory=list)
    queries: list[str] = field(default_factory=list)

    def select_by_size(self, tiny, paper, tenfold):
        return (tiny, paper, tenfold)[SIZES.index(self.size)]

    def open_store(self, name="store"):
        import epiduck

        return epiduck.connect(self.directory / name)

    @contextmanager
    def time_block(self, name):
        """Time a block in this process. Compile its kernels first, on a small input."""
        timing = Timing(name)
        cpu_start, wall_start = time.process_time(), time.perf_counter()
        yield timing
        timing.cpu, timing.wall = time.process_time() - cpu_start, time.perf_counter() - wall_start
        self.timings.append(timing)

    def time_query(self, name, query, store="store"):
        """Time a query through the Python API and as a whole command, each in a process of its own."""
        self.queries.append(query)
        store, result = self.directory / store, self.directory / "result.parquet"
        self.timings.append(timing := self._time_subprocess(name, "query", store, query))
        if timing.wall < SINGLE_RUN_SECONDS:
            timing.command = self._time_subprocess(name, "command", "export", store, query, result)
            result.unlink(missing_ok=True)
        return timing

    def time_command(self, name, *arguments):
        """Time a whole `epiduck` command, start-up included."""
        self.timings.append(self._time_subprocess(name, "command", *arguments))
        return self.timings[-1]

    def record_wall_time(self, name, seconds):
        """Record a latency, which has a wall time but no CPU time."""
        self.timings.append(Timing(name, wall=seconds))

    def _time_subprocess(self, name, *arguments):
        if self.dry_run:
            return Timing(name, 1, 1)
        command = [sys.executable, Path(__file__).with_name("probe.py"), *arguments]
        output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
        return Timing(name, *map(float, output.split()[-3:]))

    def measure_r(self, setup, expression, packages=()):
        """CPU seconds of the R `expression`, run in `directory` after `setup`. None if R or a package is missing."""
        if self.dry_run or not self.with_r or not shutil.which("Rscript"):
            return None
        load_packages = "".join(
            f"if (!suppressMessages(require({package}))) quit(status = 3)\n" for package in packages
        )
        script = self.directory / "peer.R"
        script.write_text(
            f"{load_packages}{setup}\nelapsed <- system.time({{{expression}}})\ncat('\\n', elapsed[1] + elapsed[2])\n"
        )
        process = subprocess.run(["Rscript", script], cwd=self.directory, stdout=subprocess.PIPE, text=True)
        if process.returncode == 3:
            return None
        process.check_returncode()
        return float(process.stdout.split()[-1])


def measure_cpu_seconds(function):
    """CPU seconds of a peer that runs in this process."""
    start = time.process_time()
    function()
    return time.process_time() - start
