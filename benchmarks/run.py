"""Time epiduck beside its peers, and print Markdown: python benchmarks/run.py [NAME…] [--size SIZE]…"""

import argparse
import importlib
import logging
import re
import sys
import tempfile
import traceback
from pathlib import Path

# Benchmarks import the harness, and reuse the tests' file writers.
sys.path += [str(Path(__file__).parent / "support"), str(Path(__file__).parents[1] / "tests")]

from harness import BENCHMARKS, SIZES, BenchmarkRun

TABLE_HEADER = "| What | CPU s | Wall s | Peak MB | Command s | Beside |\n|---|--:|--:|--:|--:|---|"


def format_row(timing):
    numbers = (timing.cpu, 2), (timing.wall, 2), (timing.peak_mb, 0), (timing.command and timing.command.wall, 2)
    cells = [f"{number:,.{digits}f}" if number else "" for number, digits in numbers]
    return f"| {' | '.join([timing.name, *cells, '; '.join(timing.notes)])} |"


def run_benchmark(benchmark, size, **options):
    """Return the run with the timings that it completed, and whether it succeeded."""
    with tempfile.TemporaryDirectory() as directory:
        run = BenchmarkRun(size, Path(directory), **options)
        try:
            benchmark(run)
        except Exception:
            traceback.print_exc()
            return run, False
    return run, True


def list_untimed_definitions(benchmarks):
    from epiduck.store.catalog.definitions import list_definitions

    queries = " ".join(query for each in benchmarks for query in run_benchmark(each, "tiny", dry_run=True)[0].queries)
    identifiers = set(re.findall(r"\w+", queries))
    return [
        f"{each.topic}: {each.name}" for each in list_definitions() if each.is_public and each.name not in identifiers
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="run the benchmarks whose names contain one of these")
    parser.add_argument("--size", action="append", choices=SIZES, help="all three by default")
    parser.add_argument("--untimed", action="store_true", help="list the functions and views that no benchmark names")
    parser.add_argument("--no-r", action="store_true", help="skip the R peers, which takes most of the time at tenfold")
    arguments = parser.parse_args()
    logging.getLogger("epiduck").setLevel(logging.ERROR)
    for path in sorted(Path(__file__).parent.glob("*_benchmarks.py")):
        importlib.import_module(path.stem)
    selected = {
        name: function for name, function in BENCHMARKS.items() if any(part in name for part in arguments.names or [""])
    }
    if arguments.untimed:
        print(*sorted(list_untimed_definitions(selected.values())), sep="\n")
        return
    failures = []
    for size in arguments.size or SIZES:
        print(f"\n## {size}\n\n{TABLE_HEADER}", flush=True)
        for name, benchmark in selected.items():
            run, succeeded = run_benchmark(benchmark, size, with_r=not arguments.no_r)
            failures += [] if succeeded else [f"{name} at {size}"]
            for timing in run.timings:
                print(format_row(timing), flush=True)
    sys.exit(f"Failed: {', '.join(failures)}" if failures else 0)


if __name__ == "__main__":
    main()
