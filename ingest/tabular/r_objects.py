"""Matrices and data frames in R's .rds and .rda files."""

import bz2
import gzip
import lzma
import re
import warnings
from typing import Any

lazy import rdata

from epiduck.common.messages import EpiduckError
from epiduck.ingest.inputs import Input, make_read_error

_OPENERS: dict[bytes, Any] = {b"\x1f\x8b": gzip.open, b"BZ": bz2.open, b"\xfd7": lzma.open}
# R's XDR header, then for .rda a pair list's first tag, then the flags of an object whose type is S4SXP (25).
_S4_START = re.compile(
    rb"(?s)(RDX[23]\n)?X\n\0\0\0(\x02.{8}|\x03.{8}\0\0\0.[\w.-]*)(?(1)\0\0\x04\x02\0\0\0\x01.{8}[^\0]+)\0\x01.\x19"
)
_ADVICE = "In R, save a matrix or data frame, such as getBeta(x) or assay(x)."


def read_r_tables(input_file: Input, member: str | None) -> dict[str, Any]:
    """The file's two-dimensional objects by name. `member` is the object that --member selects."""
    assert input_file.path
    try:
        with input_file.path.open("rb") as file:
            open_file = _OPENERS.get(file.read(2), open)
        with open_file(input_file.path, "rb") as file:
            s4_match = _S4_START.match(file.read(2**10))
    except (OSError, EOFError, lzma.LZMAError) as error:
        raise make_read_error(input_file.name, error) from None
    # Parsing a Bioconductor object takes minutes, so it is refused from its first bytes.
    if s4_match and not (s4_match[1] and member):
        other_objects = " If the file also has a table, name it with --member." if s4_match[1] else ""
        raise EpiduckError(
            f"{input_file.name} holds an S4 object, as Bioconductor writes, and no matrix that can be read. "
            f"{_ADVICE}{other_objects}"
        )
    try:
        with warnings.catch_warnings(action="ignore"):
            converted = rdata.conversion.convert(rdata.parser.parse_file(input_file.path))
    except Exception as error:
        raise EpiduckError(
            f"{input_file.name} cannot be read ({error}). It is corrupt, or holds an unsupported object. {_ADVICE}"
        ) from None
    objects = converted if isinstance(converted, dict) else {"": converted}
    tables = {str(name): r_object for name, r_object in objects.items() if getattr(r_object, "ndim", 0) == 2}
    if not tables:
        raise EpiduckError(f"{input_file.name} contains no matrix or data frame. {_ADVICE}")
    return tables
