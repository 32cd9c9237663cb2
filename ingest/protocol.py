"""The argument and the result of a reader function."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from epiduck.ingest.inputs import Input
from epiduck.ingest.options import Options
from epiduck.store.format.transactions import Transaction
from epiduck.store.write.sources import Source


@dataclass(frozen=True)
class IngestRequest:
    """The arguments of an ingest. `kind` is the name of its default table, such as `allele_counts`."""

    kind: str
    table: str | None
    options: Options
    # For readers that consult the store, or need scratch space under `change.staging`.
    change: Transaction


@dataclass(frozen=True)
class ReaderOutput:
    """Rows for one table, read lazily. `checks` validates them and normalises chromosome and build names.

    Without `table`, rows of the requested kind go to `--table`, and other rows to their kind's default table.
    """

    kind: str
    source: Source
    table: str | None = None


type ReaderFunction = Callable[[list[Input], IngestRequest], Iterable[ReaderOutput]]
