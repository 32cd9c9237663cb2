"""The inputs of an ingest: files, directories, glob patterns, data frames and Arrow tables."""

import glob
import hashlib
import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import pyarrow as pa

from epiduck.common.messages import EpiduckError
from epiduck.ingest.tabular.frames import from_pandas
from epiduck.store.write.accounting import RowLedger

# Auxiliary and partly written files, which are skipped when a directory is expanded.
_COMPANION = re.compile(
    r"(?i)^(\.|~\$|readme|md5sum|__macosx$)|\.(tbi|csi|bai|crai|fai|gzi|md5|summary|log|part|tmp)$"
    # The auxiliary output of Salmon, kallisto and STAR.
    r"|^((cmd_info|lib_format_counts|run_info)\.json|aux_info|libParams|abundance\.h5)$"
    r"|(Log(\.final|\.progress|\.std)?\.out|SJ\.out\.tab|\.out\.(junction|mate\d)|_STAR(tmp|genome|pass1))$"
)
_SUFFIXES = re.compile(
    r"(?i)(\.(gz|bgz|bz2|zst|txt|tsv|csv|tab|table|parquet|xlsx?|rds|rda|seg|cns|cnr|call|called|modelFinal|cr|hets"
    r"|allelicCounts|allelic_counts|denoisedCR|cov|bismark|bed|bedmethyl|bedgraph|bw|bigwig|vcf|bcf|maf|gtf|gff3?"
    r"|m?pileup|bam|cram|counts?|htseq|rsem|genes|results|sf|gct|ped|fam|allc|cgmap)|[._]?ReadsPerGene\.out)+$"
)
_BARCODE = re.compile(r"TCGA-\w\w-\w{4}-\d\d[A-Z]?(-\d\d[A-Z](-\w{4}-\d\d)?)?")


class EmptyInputError(EpiduckError):
    """The input `name` has no rows of data. `detail` continues the message."""

    def __init__(self, name: str, detail: str = "") -> None:
        super().__init__(f"{name} has no rows of data{detail}.")
        self.name = name


@dataclass(eq=False)
class Input:
    """A file, or a table in memory."""

    name: str
    path: Path | None = None
    table: pa.Table | None = None
    # The sample id to use if the content has none. It is None only for an in-memory table.
    sample: str | None = None
    # Whether `sample` comes from an option or a sheet rather than from the file name.
    has_explicit_sample: bool = False
    # Whether the file comes from expanding a directory rather than from an explicit path.
    from_directory: bool = False
    # What to append to the table's name, where a download has several data types of one kind.
    table_suffix: str = ""
    # Whether the input is skipped with a notice if it has no rows. Otherwise that is an error.
    may_be_empty: bool = False
    # The header that --column maps to each standard column name.
    header_by_column: Mapping[str, str] = field(default_factory=dict)
    # The rows that the most recent pass over the input's table excluded.
    ledger: RowLedger = field(default_factory=RowLedger)

    def open(self, raw_file: pa.NativeFile | None = None) -> pa.NativeFile:
        """The file's bytes, decompressed. `raw_file` is the opened path, for a caller that tracks its position."""
        assert self.path
        with self.path.open("rb") as file:
            zipped = file.read(2) == b"\x1f\x8b"
        codec = "gzip" if zipped else {".bz2": "bz2", ".zst": "zstd"}.get(self.path.suffix)
        return pa.input_stream(raw_file or str(self.path), compression=codec)

    @cached_property
    def head(self) -> bytes:
        """The first 16 kB, decompressed, for format detection. Empty for an in-memory table."""
        if self.path is None:
            return b""
        try:
            with self.open() as stream:
                return bytes(stream.read(2**14))
        except OSError as error:
            raise make_read_error(self.name, error) from None

    def compute_digest(self, algorithm: str = "sha256") -> str | None:
        if self.path is None:
            return None
        with self.path.open("rb") as file:
            return hashlib.file_digest(file, algorithm).hexdigest()


def make_read_error(name: str, error: BaseException) -> EpiduckError:
    return EpiduckError(f"{name} cannot be read ({error}). It may be corrupt or truncated; copy or download it again.")


def expand_paths(paths: Iterable[str | os.PathLike[str]]) -> list[Path]:
    """The distinct files that `paths` (files, directories and glob patterns) expand to."""
    return list(_resolve_paths(paths))


def _resolve_paths(paths: Iterable[str | os.PathLike[str]]) -> dict[Path, bool]:
    files: dict[Path, tuple[Path, bool]] = {}
    for pattern in paths:
        path = Path(pattern).expanduser()
        matches = [path] if path.exists() else sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
        if not matches:
            raise EpiduckError(f"There is no file or directory {pattern}. Check the path.")
        for match in matches:
            if not match.is_dir() and not match.is_file():
                raise EpiduckError(f"{match} is not a regular file. Save the data to a file and pass its path.")
            for file in _list_data_files(match) if match.is_dir() else [match]:
                files.setdefault(file.resolve(), (file, file != match))
    return dict(files.values())


def _list_data_files(directory: Path) -> list[Path]:
    files = (path for path in sorted(directory.rglob("*")) if path.is_file())
    return [path for path in files if not any(map(_COMPANION.search, path.relative_to(directory).parts))]


def gather_inputs(paths_or_tables: Any) -> list[Input]:
    """Build inputs from a path, a table, or an iterable of them."""
    single = isinstance(paths_or_tables, str | os.PathLike | dict) or hasattr(paths_or_tables, "__arrow_c_stream__")
    items = [paths_or_tables] if single or not isinstance(paths_or_tables, Iterable) else list(paths_or_tables)
    paths = [item for item in items if isinstance(item, str | os.PathLike)]
    files = _resolve_paths(paths)
    # Pipelines often write one directory per sample, with the same file name in each.
    stems = Counter(stem for stem, _ in {(get_file_stem(path), path.absolute().parent) for path in files})
    inputs = [
        Input(
            str(path),
            path,
            sample=get_file_stem(path) if stems[get_file_stem(path)] == 1 else _get_parent_name(path),
            from_directory=from_directory,
        )
        for path, from_directory in files.items()
    ]
    inputs += [_wrap_table(item) for item in items if not isinstance(item, str | os.PathLike)]
    if not inputs:
        raise EpiduckError(f"There are no files to read in {', '.join(map(str, paths)) or 'an empty list'}.")
    return inputs


def get_file_stem(path: Path) -> str:
    """The sample id or track name implied by the file name."""
    if barcode := _BARCODE.search(path.name):
        return barcode[0]
    stem = _SUFFIXES.sub("", path.name)
    return _get_parent_name(path) if stem in ("quant", "abundance", "genes.fpkm_tracking", "") else stem


def _get_parent_name(path: Path) -> str:
    return path.absolute().parent.name


def _wrap_table(item: Any) -> Input:
    if isinstance(item, Input):
        return item
    try:
        table = from_pandas(item) if hasattr(item, "iloc") else pa.table(item)
    except (TypeError, ValueError, pa.ArrowException) as error:
        raise EpiduckError(f"A {type(item).__name__} cannot be read as a table: {error}") from None
    return Input(f"<{type(item).__name__}>", table=table)
