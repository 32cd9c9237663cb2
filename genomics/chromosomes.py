"""Chromosome names: their canonical spelling, sort order, integer codes, and the sex chromosomes."""

import re
import unicodedata
from collections.abc import Iterable

import numpy as np
import pyarrow as pa

from epiduck.common.arrays import Bools, Ints, make_contiguous

_NUMBERED = {"23": "X", "24": "Y", "26": "M", "MT": "M", "12920": "M"}
_CHROMOSOME = re.compile(
    r"(?i)(?:chr(?:om(?:osome)?)?[ _]?)?0?(\d\d?|X|Y|MT?)(?:\.0+)?|NC_0(?:000?0?(\d\d?)|(12920))\.\d+"
)


def normalise_chromosome(name: str) -> str:
    """The canonical form of `name`, such as chr1, chrX or chrM. Other contig names are unchanged."""
    text = unicodedata.normalize("NFKC", name).strip()
    # A spreadsheet may save chromosome 20 as 2.0E+01.
    if re.fullmatch(r"(?i)\d(\.\d*)?e\+0?[01]", text):
        text = f"{float(text):g}"
    if not (match := _CHROMOSOME.fullmatch(text)):
        return name
    core = match[match.lastindex or 0].upper()
    return f"chr{_NUMBERED.get(core, core)}"


def normalise_chromosomes(names: pa.Array | pa.ChunkedArray) -> pa.Array:
    coded = make_contiguous(names).dictionary_encode()
    original = coded.dictionary.cast(pa.string()).to_pylist()
    normalised = [normalise_chromosome(name) for name in original]
    return (
        names
        if normalised == original and names.type == pa.string()
        else pa.array(normalised, pa.string()).take(coded.indices)
    )


def sort_chromosomes(names: Iterable[str]) -> list[str]:
    return sorted(names, key=lambda name: (int(n[1]) if (n := re.fullmatch(r"(?:chr)?(\d+)", name)) else 1e9, name))


def encode_chromosomes(chrom: pa.Array | pa.ChunkedArray) -> tuple[list[str], Ints]:
    """The chromosomes in karyotype order, and each row's index into them, -1 for NULL."""
    encoded = make_contiguous(chrom).cast(pa.string()).dictionary_encode()
    distinct_names = encoded.dictionary.to_pylist()
    names = sort_chromosomes(distinct_names)
    rank = {name: index for index, name in enumerate(names)}
    return names, np.array([*(rank[name] for name in distinct_names), -1])[encoded.indices.fill_null(-1).to_numpy()]


def parse_sex_chromosome(name: str) -> str | None:
    """'X' or 'Y', however it is spelled, and otherwise None."""
    return {"chrX": "X", "chrY": "Y"}.get(normalise_chromosome(name))


def match_chromosomes(chrom: pa.Array | pa.ChunkedArray, pattern: str) -> Bools:
    """Which rows are on a chromosome whose canonical name, without "chr", matches `pattern` in any letter case."""
    names, codes = encode_chromosomes(chrom)
    is_match = [bool(re.fullmatch(f"(?i)(?:chr)?(?:{pattern})", normalise_chromosome(name))) for name in names]
    return np.array([*is_match, False])[codes]
