"""Canonical names of genome builds."""

import re
from collections.abc import Iterable

from epiduck.genomics.chromosomes import normalise_chromosome

_BUILDS = {
    "NCBI36": "hg18|ncbi_?36|b36",
    "GRCh37": "hg19|grch_?37|b37|hs37d5|g1k_v37|assembly19",
    "GRCh38": "hg38|grch_?38|b38|hs38(?:dh|d1)?|assembly38",
    "T2T-CHM13": "chm13(?:v2)?|hs1",
}
_CHR1_LENGTHS = {247249719: "NCBI36", 249250621: "GRCh37", 248956422: "GRCh38", 248387328: "T2T-CHM13"}


def normalise_build(alias: object) -> str | None:
    """The canonical name for `alias`, such as GRCh37 for hg19 or 37. Non-human build names are unchanged."""
    if alias is None or not (text := str(alias).strip()):
        return None
    number = re.fullmatch(r"(?i)(?:build|ncbi)?[ _]?(3[678])(\.\w+)?", text)
    return detect_build(f"b{number[1]}" if number else text) or text


def detect_build(text: str) -> str | None:
    """The build that `text`, such as a file name, mentions; None unless there is exactly one."""
    builds = [name for name, aliases in _BUILDS.items() if re.search(rf"(?i)(?<![a-z\d])({aliases})(?![a-z\d])", text)]
    return builds[0] if len(builds) == 1 else None


def detect_build_from_contigs(lengths: Iterable[tuple[str, int]]) -> str | None:
    """The build identified by the length of chromosome 1 in `lengths`, or None."""
    return next((_CHR1_LENGTHS.get(length) for name, length in lengths if normalise_chromosome(name) == "chr1"), None)
