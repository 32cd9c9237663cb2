"""Matching a reference's genes to an assay that may use other identifiers."""

from collections.abc import Sequence

import numpy as np

from epiduck.common.arrays import Floats
from epiduck.genomics.matching import match_features
from epiduck.genomics.matrix import Matrix
from epiduck.udfs.features.log_transform import Transform

# Each tuple names one gene: intrinsic genes renamed after 2009, and the receptors' alternative ids.
SYNONYMS = (
    ("NUF2", "CDCA1"),
    ("NDC80", "KNTC2"),
    ("ORC6", "ORC6L"),
    ("ESR1", "ENSG00000091831", "2099"),
    ("PGR", "ENSG00000082175", "5241"),
    ("ERBB2", "HER2", "ENSG00000141736", "2064"),
)
_SYNONYMS_BY_NAME = {name: names for names in SYNONYMS for name in names}


def load_genes(source: Matrix, names: Sequence[Sequence[str | None]], transform: Transform) -> Floats:
    """Load log expression as genes by samples, NaN if absent. Each gene uses its first matching entry of `names`.

    Letter case and Ensembl versions are ignored where no name matches exactly. Several matches are averaged.
    """
    available = source.features["gene"].to_pylist()
    rows_by_name = {name: [row] for row, name in enumerate(available)}
    requested_names = [[name for name in entries if name] for entries in names]
    candidate_names = [
        entries + [synonym for name in entries for synonym in _SYNONYMS_BY_NAME.get(name.upper(), ())]
        for entries in requested_names
    ]
    unmatched_names = sorted({name for entries in candidate_names for name in entries} - rows_by_name.keys())
    normalised_names = [(name or "").strip().upper() for name in available]
    for name_index, row_index in zip(
        *match_features([name.strip().upper() for name in unmatched_names], normalised_names), strict=True
    ):
        rows_by_name.setdefault(unmatched_names[name_index], []).append(int(row_index))
    rows_by_gene = [
        next((rows_by_name[name] for name in entries if name in rows_by_name), []) for entries in candidate_names
    ]
    required_rows = np.unique(np.array([row for entries in rows_by_gene for row in entries], np.int64))
    values = transform(source.take_features(required_rows).load("value"))
    result = np.full((len(names), len(source.samples)), np.nan)
    for gene, entries in enumerate(rows_by_gene):
        matches = values[np.searchsorted(required_rows, entries)]
        with np.errstate(invalid="ignore"):
            result[gene] = np.nansum(matches, axis=0) / np.count_nonzero(~np.isnan(matches), axis=0)
    return result
