"""Matching the features of a reference or model with those of an assay."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from epiduck.common.arrays import Bools, Floats, Ints, make_contiguous
from epiduck.genomics.matrix import Matrix

type FeatureNames = pa.Array | pa.ChunkedArray | Sequence[str]

# An EPICv2 probe's design suffix, or an Ensembl id's version.
SUFFIXED = r"^(?:((?:cg|ch|rs|nv)\S+)_[TB][CON]\d+|(ENS[A-Z]*\d+)\.\d+)$"


def may_contain(text: pa.Array, character: bytes) -> bool:
    """False if no string has `character`. Searching the array's buffer is far faster than searching each string."""
    buffer = text.buffers()[2]
    return buffer is not None and character in buffer.to_pybytes()


def get_base_ids(names: FeatureNames) -> pa.Array:
    """Probe and gene ids without their EPICv2 suffix or Ensembl version."""
    text = _to_strings(names)
    if not (may_contain(text, b"_") or may_contain(text, b".")):
        return text
    suffixed = pc.or_(pc.match_substring(text, "_"), pc.starts_with(text, "ENS")).fill_null(False)
    return pc.replace_with_mask(text, suffixed, pc.replace_substring_regex(text.filter(suffixed), SUFFIXED, r"\1\2"))


def match_features(requested: FeatureNames, available: FeatureNames) -> tuple[Ints, Ints]:
    """Index pairs into `requested` and `available`. A name with no exact match matches all that share its base id."""
    requested_text, available = _to_strings(requested), _to_strings(available)
    exact = pc.index_in(requested_text, value_set=available).fill_null(-1).to_numpy().astype(np.int64)
    matched, unmatched = np.flatnonzero(exact >= 0), np.flatnonzero(exact < 0)
    if not len(unmatched):
        return matched, exact
    pairs = pa.table({"id": get_base_ids(available), "available": np.arange(len(available))}).join(
        pa.table({"id": get_base_ids(requested_text.take(unmatched)), "requested": unmatched}),
        "id",
        join_type="inner",
        use_threads=False,
    )
    requested_indices = np.concatenate([matched, pairs["requested"].to_numpy()])
    available_indices = np.concatenate([exact[matched], pairs["available"].to_numpy()])
    order = np.lexsort((available_indices, requested_indices))
    return requested_indices[order], available_indices[order]


def find_listed_features(requested: FeatureNames, available: FeatureNames) -> Bools:
    """Which of `available` `match_features` would match. It hashes only `requested`, so it is faster."""
    requested_text, available_text = _to_strings(requested).drop_null(), _to_strings(available)
    is_listed = pc.is_in(available_text, value_set=requested_text)
    if is_listed.true_count < len(requested_text):
        unmatched = requested_text.filter(pc.invert(pc.is_in(requested_text, available_text.filter(is_listed))))
        is_listed = pc.or_(is_listed, pc.is_in(get_base_ids(available_text), value_set=get_base_ids(unmatched)))
    return np.array(is_listed, bool)


def load_features(source: Matrix, requested: FeatureNames, value: str) -> Floats:
    """The named features by samples, in the requested order: NaN where absent, the mean of replicate probes."""
    requested_indices, available_indices = match_features(requested, source.features.column(0))
    values = source.take_features(available_indices).load(value)[np.unique(available_indices, return_inverse=True)[1]]
    result = np.full((len(requested), len(source.samples)), np.nan)
    if len(requested_indices):
        first = np.flatnonzero(np.diff(requested_indices, prepend=-1))
        with np.errstate(invalid="ignore"):
            present = np.add.reduceat(~np.isnan(values), first, dtype=np.int64)
            result[requested_indices[first]] = np.add.reduceat(np.nan_to_num(values), first) / present
    return result


def _to_strings(names: FeatureNames) -> pa.Array:
    array = names if isinstance(names, pa.Array | pa.ChunkedArray) else pa.array(names, pa.string())
    return make_contiguous(array).cast(pa.string())
