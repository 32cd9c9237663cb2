"""Which values of the sheet's `tissue` column are tumours, and which tissue an analysis uses."""

import re
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from epiduck.common.arrays import Bools, Ints

# The first pattern that matches decides: "tumour-adjacent" is no tumour, but "blood derived cancer" is one.
_PATTERNS = (
    (False, r"(?<!ab)normal|adjacent|healthy|benign|control|(non|peri|para)\W*(tumo|cancer|malig|neopl)|\Wfree\b"),
    (True, r"tumou?r|metasta|cancer|carcinoma|malignan|neoplas|(sarc|melan|lymph|gli|blast|myel)oma|leuka?emia"),
    (False, r"blood|buccal|saliva|marrow|fibroblast|germline"),
)


@lru_cache(1024)
def classify_tumour(label: str | None) -> bool | None:
    """Whether a tissue label names a tumour, primary or metastatic. None if it does not say, as with "breast"."""
    text = (label or "").casefold().replace("_", " ")
    return next((is_tumour for is_tumour, pattern in _PATTERNS if re.search(pattern, text)), None)


def is_primary_tumour(label: str | None) -> bool:
    """Whether a tissue label names a tumour that is neither a metastasis nor a recurrence."""
    return bool(classify_tumour(label)) and not re.search(r"(?i)metasta|recurr|relaps", label or "")


def select_tumours(labels: Sequence[str | None]) -> Bools:
    """Which samples an analysis of tumours alone uses.

    A sample with no label is included. So is one whose label does not say, unless another label names a tumour.
    """
    classes = [classify_tumour(label) for label in labels]
    has_named_tumour = any(classes)
    return np.array(
        [
            not (label and label.strip() and has_named_tumour) if is_tumour is None else is_tumour
            for label, is_tumour in zip(labels, classes, strict=True)
        ],
        bool,
    )


def group_tissues(labels: Sequence[str | None]) -> NDArray[np.str_]:
    """Each sample's tissue: 'tumour' for every label of a tumour, and the empty string if it is missing."""
    return np.array(["tumour" if classify_tumour(label) else (label or "").strip().casefold() for label in labels], str)


def is_tissue_determined(tissues: NDArray[np.str_], codes: Ints) -> bool:
    """Whether a column with these level `codes` is categorical, and each of its levels has one tissue."""
    is_known = (tissues != "") & (codes >= 0)
    n_levels = len(set(codes[is_known]))
    return 0 < 2 * n_levels <= is_known.sum() and n_levels == len(
        set(zip(codes[is_known], tissues[is_known], strict=True))
    )


def choose_tissue_samples(tissues: NDArray[np.str_], levels: Ints) -> Bools:
    """Select one tissue in which the tested `levels` vary: tumour, or else the largest. A missing tissue is selected.

    If the levels vary in no tissue, as with patients against healthy donors, each level gets its own tissue.
    """
    names = sorted(set(tissues) - {""}, key=lambda name: (name != "tumour", -(tissues == name).sum(), name))
    is_selected = np.asarray(tissues == "")
    for name in names:
        counts = np.bincount(levels[tissues == name], minlength=levels.max() + 1)
        # One mislabelled sample does not make a group.
        if counts.sum() - counts.max() >= min(2, len(levels) - int(np.bincount(levels).max())):
            return np.asarray(is_selected | (tissues == name))
    for level in np.unique(levels):
        counts_by_name = {name: ((levels == level) & (tissues == name)).sum() for name in names}
        largest = max(names, key=counts_by_name.__getitem__)
        is_selected |= (levels == level) & (tissues == ("tumour" if counts_by_name.get("tumour", 0) > 1 else largest))
    return is_selected
