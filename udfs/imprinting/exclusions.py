"""Genomic regions where expression is monoallelic for reasons other than imprinting."""

import re

import numpy as np
import pyarrow as pa

from epiduck.common.arrays import Ints, make_contiguous
from epiduck.genomics.chromosomes import normalise_chromosomes

REASONS = (None, "sex chromosome", "mitochondrial", "HLA region")
_SEX, _MITOCHONDRIAL, _HLA = 1, 2, 3

# The MHC as defined by the Genome Reference Consortium. Without a build, the union of both intervals.
_MHC = {"GRCh37": (28_477_797, 33_448_354), "GRCh38": (28_510_120, 33_480_577)}
_ANY_MHC = (28_477_797, 33_480_577)
_CONTIGS = {
    _SEX: r"(chr)?(X|Y|XY)(_.*)?",
    _MITOCHONDRIAL: r"(chr)?MT?",
    _HLA: r"(chr)?(6_\w+_hap\d|6_GL00025[0-6]v\d_alt|HLA-.*|HSCHR6_MHC_.*)",
}


def classify_excluded_regions(keys: pa.Table, build: str | None) -> Ints:
    """Return each position's index in REASONS."""
    chrom = make_contiguous(normalise_chromosomes(keys["chrom"])).fill_null("").dictionary_encode()
    names, name_indices = chrom.dictionary.to_pylist(), chrom.indices.to_numpy()
    reasons = [next((code for code, pattern in _CONTIGS.items() if re.fullmatch(pattern, x, re.I)), 0) for x in names]
    is_mouse = bool(re.match(r"GRCm|mm\d", build or ""))
    on_chr6 = np.array([name == "chr6" and not is_mouse for name in names], bool)[name_indices]
    start, end = _MHC.get(build or "", _ANY_MHC)
    pos = np.asarray(keys["pos"])
    return np.where(on_chr6 & (pos >= start) & (pos <= end), _HLA, np.array(reasons, np.int64)[name_indices])
