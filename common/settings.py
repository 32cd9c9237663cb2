"""The process's thread count, memory limit and cache directory."""

import math
import os
import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path, PurePosixPath

from epiduck.common.messages import EpiduckError

CGROUP_ROOT = Path("/sys/fs/cgroup")
CGROUP_MEMBERSHIP_PATH = Path("/proc/self/cgroup")

_BYTES_PER_UNIT = {"": 1, "K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}
# DuckDB's own default, which leaves the rest for Python and the kernels.
_DUCKDB_MEMORY_FRACTION = 0.8


def get_thread_count() -> int:
    """EPIDUCK_THREADS, else the minimum of the CPU affinity, SLURM_CPUS_PER_TASK and the cgroup CPU quotas."""
    if value := os.environ.get("EPIDUCK_THREADS"):
        if not value.isdecimal() or int(value) < 1:
            raise EpiduckError(f"EPIDUCK_THREADS is {value!r}; it must be an integer of at least 1.")
        return int(value)
    limits = [os.process_cpu_count() or 1, _get_slurm_limit("SLURM_CPUS_PER_TASK"), _read_cgroup_cpu_limit()]
    return min(filter(None, limits))


def get_memory_limit() -> int:
    """DuckDB's limit in bytes: EPIDUCK_MEMORY, else 80% of the minimum of the physical, Slurm and cgroup limits.

    DuckDB's own detection misses a limit on a parent cgroup, lets Slurm override a lower cgroup limit, and reads
    `sbatch --mem=0` (the whole node) as 0 bytes.
    """
    if value := os.environ.get("EPIDUCK_MEMORY"):
        size = re.fullmatch(r"(\d+(?:\.\d+)?) *([KMGT]?)I?B?", value.upper())
        if not size or not (byte_count := int(float(size[1]) * _BYTES_PER_UNIT[size[2]])):
            raise EpiduckError(f"EPIDUCK_MEMORY is {value!r}; it must be a positive size such as 8GB.")
        return byte_count
    slurm_megabytes = _get_slurm_limit("SLURM_MEM_PER_NODE") or _get_slurm_limit("SLURM_MEM_PER_CPU") * (
        _get_slurm_limit("SLURM_CPUS_ON_NODE") or os.process_cpu_count() or 1
    )
    physical_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    limits = [physical_bytes, slurm_megabytes * 10**6, _read_cgroup_memory_limit()]
    return int(min(filter(None, limits)) * _DUCKDB_MEMORY_FRACTION)


def get_cache_directory() -> Path:
    """The directory of compiled kernels and downloaded references."""
    if value := os.environ.get("EPIDUCK_CACHE"):
        return Path(value)
    try:
        return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "epiduck"
    except RuntimeError:
        raise EpiduckError("The user has no home directory; set EPIDUCK_CACHE to a writable directory.") from None


def _get_slurm_limit(variable: str) -> int:
    """The value of a Slurm environment variable, or 0 for no limit."""
    value = os.environ.get(variable, "")
    return int(value) if value.isdecimal() else 0


@cache
def _read_cgroup_cpu_limit() -> int:
    """The lowest CPU quota of the process's cgroup and its ancestors, rounded up to whole CPUs, or 0 for no limit."""
    limits = []
    for directory in _iterate_cgroup_directories("cpu"):
        match _read_integers(directory, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"):
            # An unlimited quota is "max" or -1, which leaves only the period.
            case [quota, period]:
                limits.append(math.ceil(quota / period))
    return min(limits, default=0)


@cache
def _read_cgroup_memory_limit() -> int:
    """The lowest memory limit in bytes of the process's cgroup and its ancestors, or 0 for no limit."""
    limits = []
    for directory in _iterate_cgroup_directories("memory"):
        limits += _read_integers(directory, "memory.max", "memory.limit_in_bytes")
    return min(limits, default=0)


def _iterate_cgroup_directories(controller: str) -> Iterator[Path]:
    """Yield the process's cgroup for `controller` and its ancestors, in both v1 and v2.

    A container may mount its own cgroup as the root, in which case only the last directory exists.
    """
    for line in _read_optional_text(CGROUP_MEMBERSHIP_PATH).splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount_point = CGROUP_ROOT / controller if controllers else CGROUP_ROOT
            relative_path = PurePosixPath(group.lstrip("/"))
            yield from (mount_point / path for path in (relative_path, *relative_path.parents))


def _read_integers(directory: Path, *file_names: str) -> list[int]:
    """The non-negative integers in those of the files that exist."""
    fields = (field for name in file_names for field in _read_optional_text(directory / name).split())
    return [int(field) for field in fields if field.isdecimal()]


def _read_optional_text(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""
