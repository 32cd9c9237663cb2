import shutil
import subprocess
import sys
from pathlib import Path

import duckdb
import pytest

import epiduck

SHARED = Path(__file__).parents[2] / "shared"


def pytest_itemcollected(item):
    if "shared" in item.fixturenames:
        item.add_marker("reference")


@pytest.fixture(scope="session")
def shared():
    """The directory of reference answers and real files, which is not part of the project."""
    if not SHARED.is_dir():
        pytest.skip("needs the reference data in ../shared")
    return SHARED


@pytest.fixture(scope="session")
def registered_connection():
    with epiduck.register(duckdb.connect()) as connection:
        yield connection


@pytest.fixture
def db(registered_connection):
    """A plain DuckDB cursor with epiduck's functions, on a new database."""
    with registered_connection.cursor() as cursor:
        cursor.execute("ATTACH ':memory:' AS test; USE test").fetchall()
        yield epiduck.register(cursor)
    registered_connection.execute("DETACH test; RESET threads").fetchall()


@pytest.fixture
def store(tmp_path):
    """A new, empty store."""
    with epiduck.connect(tmp_path / "store") as opened:
        yield opened


@pytest.fixture(scope="session")
def demo_path(tmp_path_factory):
    """The demo's store, with its files ingested and nothing else. Tests must not change it."""
    from epiduck.demo.runner import populate_store

    with epiduck.connect(tmp_path_factory.mktemp("demo") / "store") as opened:
        populate_store(opened)
        return opened.root


@pytest.fixture
def demo_store(demo_path, tmp_path):
    """A copy of the demo's store."""
    with epiduck.connect(shutil.copytree(demo_path, tmp_path / "demo")) as opened:
        yield opened


@pytest.fixture
def command():
    """Runs `epiduck` in a new process, and checks its exit code."""

    def run_command(*arguments, code=0, **options):
        process = subprocess.run(
            [sys.executable, "-m", "epiduck", *map(str, arguments)], capture_output=True, text=True, **options
        )
        assert process.returncode == code, process.stderr
        assert "Traceback" not in process.stderr
        return process

    return run_command
