"""Shared helpers of the ingest tests."""

import pytest

from epiduck.api import Store


@pytest.fixture(name="store")
def quick_store(tmp_path):
    """A new store that installs functions only as they are named, as the command line's does."""
    with Store(tmp_path / "store") as opened:
        yield opened


def write_table(directory, name, text, separator="\t"):
    """A synthetic file. Cells are written with one space between them, and rows may be indented."""
    path = directory / name
    path.parent.mkdir(parents=True, exist_ok=True)
    rows = (line.strip().replace(" ", separator).replace("~", " ") for line in text.strip().splitlines())
    path.write_text("\n".join(rows) + "\n")
    return path


def fetch_sorted_rows(store, query):
    """The sorted rows of a query, with floats rounded past single precision's noise."""
    results = store.sql(query).fetchall()
    return sorted((tuple(round(x, 5) if isinstance(x, float) else x for x in row) for row in results), key=str)


def fetch_rows(store, query):
    return store.sql(query).fetchall()
