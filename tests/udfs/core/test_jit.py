"""The kernel cache, in new processes."""

import os
import subprocess
import sys

import pytest

from epiduck.udfs.core import jit

IMPORT_KERNEL = f"from {jit.__name__} import kernel\n"
SOURCES = {
    "__init__.py": "from .constants import OFFSET\nfrom .unrelated import NAME\n",
    "constants.py": "OFFSET = 1\n",
    "unrelated.py": "NAME = 'a'\n",
    "callee.py": IMPORT_KERNEL + "from example import OFFSET\n@kernel\ndef shift(x): return x + OFFSET\n",
    "caller.py": IMPORT_KERNEL + "from example.callee import shift\n@kernel\ndef scale(x): return 2 * shift(x)\n",
}
CALL = "from example.caller import scale\nprint(scale(1))\n"
COMPILED, CACHED, UNCACHED = "compiled", "cached", "uncached"


class KernelPackage:
    """A package of two kernels, and processes that call them with a home directory of their own."""

    def __init__(self, directory):
        self.directory = directory
        self.cache_directory = directory / "home" / ".cache" / "epiduck" / "kernels"
        excluded = ("EPIDUCK_CACHE", "XDG_CACHE_HOME", "NUMBA_")
        self.environment = {name: value for name, value in os.environ.items() if not name.startswith(excluded)}
        self.environment["HOME"] = str(directory / "home")
        (directory / "example").mkdir()
        for name, source in SOURCES.items():
            self.write_module(name, source)

    def write_module(self, name, source):
        (self.directory / "example" / name).write_text(source)

    def start_process(self, script):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        arguments = [sys.executable, "-B", "-c", script]
        return subprocess.Popen(arguments, cwd=self.directory, env=self.environment, text=True, **pipes)

    def run_script(self, script=CALL):
        return wait_for_result(self.start_process(script))


def wait_for_result(process):
    """The process's output, and whether it compiled."""
    stdout, stderr = process.communicate(timeout=300)
    assert process.returncode == 0, stderr
    if not stderr:
        return stdout.strip(), CACHED
    [notice] = stderr.splitlines()
    assert notice.startswith("Compiling kernels")
    return stdout.strip(), UNCACHED if "EPIDUCK_CACHE" in notice else COMPILED


@pytest.fixture
def package(tmp_path):
    return KernelPackage(tmp_path)


def test_a_cached_kernel_does_not_load_the_compiler(package):
    script = CALL + "import sys\nprint('numba.np.linalg' in sys.modules)"
    assert package.run_script(script) == ("4\nTrue", COMPILED)
    assert package.run_script(script) == ("4\nFalse", CACHED)
    # A new signature then compiles in a process that has loaded another.
    assert package.run_script(CALL + "print(scale(0.25))") == ("4\n2.5", COMPILED)


def test_kernels_compile_without_a_cache_in_an_unwritable_home(package):
    # Not even root can create a directory below a regular file.
    (package.directory / "home").touch()
    assert package.run_script() == ("4", UNCACHED)
    assert not list(package.directory.rglob("*.nb[ic]"))


def test_a_command_runs_in_an_unwritable_home(package, command, store):
    (package.directory / "home").touch()
    query = "SELECT round(welch_test([1, 2, 4, 9], [1, 1, 0, 0]).df, 2) AS df"
    result = command("sql", store.root, query, "--format=csv", env=package.environment)
    assert result.stdout.split() == ["df", "1.08"] and "EPIDUCK_CACHE" in result.stderr


def test_kernels_compile_for_a_user_with_no_home(package):
    del package.environment["HOME"]
    remove_user = "import pwd\npwd.getpwuid = {}.__getitem__\n"
    assert package.run_script(remove_user + CALL) == ("4", UNCACHED)
    assert not list(package.directory.rglob("*.nb[ic]"))


def test_a_failed_cache_write_does_not_fail_the_call(package):
    exceed_quota = "import resource\nresource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))\n"
    assert package.run_script(exceed_quota + CALL) == ("4", COMPILED)
    assert not list(package.directory.rglob("*.nbc*"))


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
def test_a_truncated_cache_file_is_a_miss_and_is_replaced(package, suffix):
    package.run_script()
    for fraction in (0, 0.5):
        paths = list(package.cache_directory.rglob(f"*.{suffix}"))
        assert len(paths) == 2
        for path in paths:
            os.truncate(path, int(path.stat().st_size * fraction))
        assert package.run_script() == ("4", COMPILED)
    assert package.run_script() == ("4", CACHED)


@pytest.mark.slow
def test_environments_and_cpus_share_a_home_without_sharing_entries(package):
    variants = [
        "import numba\nnumba.__version__ += '.1'\n",
        "import numba, llvmlite\nllvmlite.__version__ += '.1'\n",
        "import numba, sys, epiduck.udfs.core, scipy.linalg\nsys.implementation.cache_tag = 'cpython-399'\n",
        "import os\nos.environ['NUMBA_CPU_NAME'] = 'generic'\n",
    ]
    assert package.run_script() == ("4", COMPILED)
    for variant in variants:
        assert package.run_script(variant + CALL) == ("4", COMPILED)
    assert package.run_script() == ("4", CACHED)
    assert len(list(package.cache_directory.rglob("*.nbi"))) == 2 * (1 + len(variants))


@pytest.mark.slow
def test_concurrent_processes_cache_each_signature_separately(package):
    arguments = {"1": "4", "0.25": "2.5", "1j": "(2+2j)"}
    script = "from example.caller import scale\nprint(flush=True)\ninput()\nprint(*map(scale, [{}]))"
    orders = [list(arguments), list(arguments)[::-1]]
    processes = [package.start_process(script.format(", ".join(order))) for order in orders]
    for process in processes:
        process.stdout.readline()
    for process in processes:
        print(file=process.stdin, flush=True)
    for process, order in zip(processes, orders, strict=True):
        assert wait_for_result(process)[0].split() == [arguments[argument] for argument in order]
    script = "from example.caller import scale\nprint(scale(1), scale(0.25), scale(1j))"
    assert package.run_script(script) == ("4 2.5 (2+2j)", CACHED)
    # With one entry per index file, no interleaving of writes can mix up two signatures.
    assert [path.name.split(".")[-2] for path in package.cache_directory.rglob("*.nbc")] == ["1"] * 6


@pytest.mark.slow
@pytest.mark.parametrize(
    ("statement", "callee"),
    [
        ("from example.callee import shift", "shift"),
        ("lazy from example.callee import shift", "shift"),
        ("lazy from . import callee", "callee.shift"),
    ],
)
def test_a_change_in_an_imported_module_invalidates_the_caller(package, statement, callee):
    package.write_module("caller.py", f"{IMPORT_KERNEL}{statement}\n@kernel\ndef scale(x): return 2 * {callee}(x)\n")
    assert package.run_script() == ("4", COMPILED)
    package.write_module("unrelated.py", "NAME = 'b'\n")
    assert package.run_script() == ("4", CACHED)
    package.write_module("callee.py", SOURCES["callee.py"].replace("x + OFFSET", "x + 2 * OFFSET"))
    assert package.run_script() == ("6", COMPILED)
    package.write_module("constants.py", "OFFSET = 2\n")
    assert package.run_script() == ("10", COMPILED)


def test_a_kernel_without_a_source_file_compiles_without_a_cache(package):
    assert package.run_script(IMPORT_KERNEL + "print(kernel(lambda x: x + 1)(1))") == ("2", UNCACHED)


@pytest.mark.parametrize(
    ("locators", "expected_directory"), [("", "example/__pycache__"), ("UserWideCacheLocator", "home")]
)
def test_host_functions_keep_their_own_cache_locators(package, locators, expected_directory):
    package.environment["NUMBA_CACHE_LOCATOR_CLASSES"] = locators
    package.write_module("host.py", "import numba\n@numba.njit(cache=True)\ndef negate(x): return -x\n")
    script = "import numba\nfrom example.host import negate\nprint(negate(1), numba.config.CACHE_LOCATOR_CLASSES)"
    assert package.run_script(CALL + script) == (f"4\n-1 {locators}".strip(), COMPILED)
    [index_path] = package.directory.rglob("host.negate*.nbi")
    assert index_path.is_relative_to(package.directory / expected_directory)
    assert not index_path.is_relative_to(package.cache_directory)
    assert len(list(package.cache_directory.rglob("*.nbi"))) == 2
