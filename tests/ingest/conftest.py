"""The ingest tests use few SQL functions, so their `store` installs them on demand."""

import pytest
from support.ingest_files import quick_store  # noqa: F401

import epiduck


@pytest.fixture(scope="module")
def module_store(tmp_path_factory):
    """One store for the many small cases of a module, each of which replaces what the last one wrote."""
    with epiduck.connect(tmp_path_factory.mktemp("reused") / "store") as opened:
        yield opened
