"""The kinship of a cohort's samples, from the pedigree."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from epiduck.common.arrays import Floats, Ints
from epiduck.common.messages import EpiduckError, format_list
from epiduck.genomics.pedigrees import Pedigree, read_ids


def compute_relationships(
    pedigree: pa.Table, subject_ids: Sequence[str], family_ids: Sequence[str | None]
) -> Floats | None:
    """Twice the kinship coefficient of each pair of subjects, or None if no two are related.

    A subject's element of `family_ids` is needed only if its id occurs in several families.
    """
    row_families = read_ids(pedigree, "family_id")
    families_by_id: dict[str, set[str]] = defaultdict(set)
    for column in ("individual_id", "father_id", "mother_id"):
        for family, person in zip(row_families, read_ids(pedigree, column), strict=True):
            if family and person and (person != "0" or column == "individual_id"):
                families_by_id[person].add(family)
    members_by_family: dict[str, list[int]] = defaultdict(list)
    for index, (subject, family) in enumerate(zip(subject_ids, family_ids, strict=True)):
        matches = [match for match in families_by_id.get(subject, ()) if family in (None, match)]
        if len(matches) > 1:
            raise EpiduckError(
                f"Subject {subject} is in each of the pedigree's families {format_list(sorted(matches))}. "
                "Give its family_id in the sheet, or pass pedigree := NULL."
            )
        for match in matches:
            members_by_family[match].append(index)
    is_needed = [len(members_by_family.get(family, ())) > 1 for family in row_families]
    if not any(is_needed):
        return None
    parsed, relationships = Pedigree.from_table(pedigree.filter(is_needed)), np.eye(len(subject_ids))
    for parsed_family in parsed.families:
        index_by_id = {parsed.ids[person][1]: index for index, person in enumerate(parsed_family.genome)}
        members = members_by_family[parsed_family.name]
        indices = [index_by_id[subject_ids[member]] for member in members]
        relationships[np.ix_(members, members)] = 2 * parsed_family.compute_kinship()[np.ix_(indices, indices)]
    return relationships if np.count_nonzero(relationships) > len(relationships) else None


def label_components(relationships: Floats) -> Ints:
    """Number the groups that chains of non-zero relationships connect, in order of their first member."""
    first, second = np.nonzero(relationships)
    labels = np.arange(len(relationships))
    while (labels[first] != labels[second]).any():
        np.minimum.at(labels, first, labels[second])
    return np.unique(labels, return_inverse=True)[1].astype(np.int64)
