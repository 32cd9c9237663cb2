"""Thread and memory limits under cgroups and Slurm, as DuckDB receives them in a new process."""

import os
import subprocess
import sys

import pytest

from epiduck.common import settings
from epiduck.common.messages import EpiduckError

# The process sees 64 CPUs, and a mock cgroup file system in its working directory.
SCRIPT = """
from pathlib import Path
from epiduck.store.engine import open_duckdb
from epiduck.common import settings
settings.CGROUP_ROOT, settings.CGROUP_MEMBERSHIP_PATH = Path("root"), Path("membership")
print(*open_duckdb().sql("SELECT current_setting('threads'), current_setting('memory_limit')").fetchall()[0])
"""
LIMIT = 1000 * 2**20
V1_UNLIMITED = 9223372036854771712
V1_MEMBERSHIP = "4:memory:/job/task\n3:cpuset:/other\n2:cpu,cpuacct:/job/task\n0::/\n"
V2_MEMBERSHIP = "0::/job/task\n"


def make_v1_files(group, quota, memory):
    return {
        f"cpu/{group}/cpu.cfs_quota_us": quota,
        f"cpu/{group}/cpu.cfs_period_us": 100000,
        f"memory/{group}/memory.limit_in_bytes": memory,
    }


def make_v2_files(group, quota, memory):
    return {f"{group}/cpu.max": f"{quota} 100000", f"{group}/memory.max": memory}


def query_limits(directory, membership, files, **variables):
    if membership:
        (directory / "membership").write_text(membership)
    for name, content in files.items():
        path = directory / "root" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{content}\n")
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("SLURM_", "EPIDUCK_"))}
    environment |= {"PYTHON_CPU_COUNT": "64"} | variables
    output = subprocess.check_output([sys.executable, "-c", SCRIPT], cwd=directory, env=environment, text=True)
    return output.strip()


CGROUP_CASES = {
    "v1": (V1_MEMBERSHIP, make_v1_files("job/task", 250000, LIMIT) | make_v1_files("other", 100000, 1)),
    "v1-parent": (V1_MEMBERSHIP, make_v1_files("job/task", -1, V1_UNLIMITED) | make_v1_files("job", 300000, LIMIT)),
    "v1-container": (V1_MEMBERSHIP, make_v1_files(".", 300000, LIMIT)),
    "v2": (V2_MEMBERSHIP, make_v2_files("job/task", 250000, LIMIT) | make_v2_files("job", 800000, 2 * LIMIT)),
    "v2-parent": (V2_MEMBERSHIP, make_v2_files("job/task", "max", "max") | make_v2_files("job", 300000, LIMIT)),
    "v2-lower-parent": (
        V2_MEMBERSHIP,
        make_v2_files("job/task", 800000, 2 * LIMIT) | make_v2_files(".", 300000, LIMIT),
    ),
    "v2-container": ("0::/\n", make_v2_files(".", 300000, LIMIT)),
}


@pytest.mark.parametrize("case", CGROUP_CASES)
def test_duckdb_receives_the_lowest_cgroup_limits(tmp_path, case):
    assert query_limits(tmp_path, *CGROUP_CASES[case]) == "3 800.0 MiB"


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"SLURM_CPUS_PER_TASK": "8", "SLURM_MEM_PER_NODE": "4000"}, "3 800.0 MiB"),
        ({"SLURM_CPUS_PER_TASK": "2", "SLURM_CPUS_ON_NODE": "2", "SLURM_MEM_PER_CPU": "500"}, "2 762.9 MiB"),
        ({"EPIDUCK_THREADS": "5", "EPIDUCK_MEMORY": "2GB"}, "5 2.0 GiB"),
    ],
)
def test_slurm_lowers_and_epiduck_variables_override_cgroup_limits(tmp_path, variables, expected):
    assert query_limits(tmp_path, *CGROUP_CASES["v2"], **variables) == expected


def test_slurm_memory_of_zero_without_cgroups_means_the_whole_node(tmp_path):
    thread_count, size, unit = query_limits(tmp_path, None, {}, SLURM_MEM_PER_NODE="0").split()
    physical_gib = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    assert (thread_count, unit) == ("64", "GiB")
    assert float(size) == pytest.approx(0.8 * physical_gib, abs=0.1)


@pytest.mark.parametrize("value", ["0", "-1", "many"])
@pytest.mark.parametrize("variable", ["EPIDUCK_THREADS", "EPIDUCK_MEMORY"])
def test_an_invalid_limit_names_its_variable(monkeypatch, variable, value):
    monkeypatch.setenv(variable, value)
    with pytest.raises(EpiduckError, match=f"{variable} is '{value}'"):
        settings.get_thread_count(), settings.get_memory_limit()
