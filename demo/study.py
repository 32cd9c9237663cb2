"""The interface that each simulated study implements, and writers for its input files."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv

type QueryRunner = Callable[[str], list[tuple[Any, ...]]]


@dataclass(frozen=True)
class IngestSpec:
    """The arguments of one `epiduck ingest` call."""

    kind: str
    paths: Sequence[Path]
    options: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Finding:
    """One line of the demo's summary, which compares a result with the planted truth."""

    question: str
    answer: str


@dataclass(frozen=True)
class Study:
    """One topic of the demo. `STUDIES` in `demo/runner.py` lists them."""

    title: str
    # Writes input files into a directory, from fixed seeds, and returns how to ingest them.
    write_inputs: Callable[[Path], Sequence[IngestSpec]]
    # Its argument runs a query on the populated store and returns the rows.
    compute_findings: Callable[[QueryRunner], Sequence[Finding]]
    # Views whose rows the demo exports.
    exports: Sequence[str] = ()


def write_tsv(path: Path, columns: pa.Table | Mapping[str, Any]) -> Path:
    """Write a table as TSV."""
    options = pyarrow.csv.WriteOptions(delimiter="\t", quoting_style="none", quoting_header="none")
    pyarrow.csv.write_csv(pa.table(columns), path, options)
    return path


def write_matrix(path: Path, keys: Mapping[str, Any], sample_ids: Sequence[str], values: np.ndarray) -> Path:
    """Write features by samples as TSV, with empty cells for NaN."""
    columns = {sample: pa.array(values[:, index], from_pandas=True) for index, sample in enumerate(sample_ids)}
    return write_tsv(path, {**keys, **columns})
