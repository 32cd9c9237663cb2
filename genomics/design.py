"""The study design: which samples an analysis of a cohort uses, which are independent, and which values count."""

import re
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from epiduck.common.arrays import Bools, Floats, Ints
from epiduck.common.messages import EpiduckError, format_list
from epiduck.genomics.context import get_study_context, record_decision
from epiduck.genomics.covariates import (
    CategoricalVariable,
    build_covariate_columns,
    find_missing,
    is_batch_name,
    is_continuous,
    read_categories,
    read_numbers,
)
from epiduck.genomics.matrix import Matrix
from epiduck.genomics.sheets import (
    get_column,
    get_labels,
    has_column,
    is_tumour_level,
    match_level,
    normalise_level,
)
from epiduck.genomics.tissues import choose_tissue_samples, group_tissues, is_tissue_determined
lazy from epiduck.genomics.relatedness import compute_relationships, label_components
lazy from epiduck.genomics.sex_linkage import mask_sex_chromosomes

_SEX_NAME = re.compile(r"(?i)(?:^|[\W_])(?:sex|gender|male|female)(?:$|[\W_])")


@dataclass(frozen=True)
class Cohort:
    """Samples sorted by id, with their rows of the sheet in the same order."""

    samples: list[str]
    sheet: pa.Table
    _: KW_ONLY
    # The sheet's columns in the model. A cohort with no tested column is only described or scored.
    tested: tuple[str, ...] = ()
    covariates: tuple[str, ...] = ()
    pedigree: pa.Table | None = field(default_factory=lambda: get_study_context().pedigree)

    @cached_property
    def _subject_keys(self) -> list[tuple[str, str]]:
        """Each sample's subject id and family id. Ids such as 1, 2, 3 can repeat across families."""
        subjects, families = get_labels(self.sheet, "subject_id"), get_labels(self.sheet, "family_id")
        ids = [subject or sample for subject, sample in zip(subjects, self.samples, strict=True)]
        known = {subject: family for subject, family in zip(ids, families, strict=True) if family}
        return [(subject, family or known.get(subject, "")) for subject, family in zip(ids, families, strict=True)]

    @cached_property
    def subjects(self) -> Ints:
        """A number for each sample's subject. A sample with no subject_id is a separate subject."""
        number_by_key = {key: number for number, key in enumerate(sorted(set(self._subject_keys)))}
        return np.array([number_by_key[key] for key in self._subject_keys], np.int64)

    @cached_property
    def _subject_relationships(self) -> Floats | None:
        if self.pedigree is None:
            return None
        keys = sorted(set(self._subject_keys))
        return compute_relationships(self.pedigree, [key[0] for key in keys], [key[1] or None for key in keys])

    @property
    def kinship(self) -> Floats | None:
        """Twice the kinship coefficient of each pair of samples, or None if no two subjects are related."""
        relationships = self._subject_relationships
        return None if relationships is None else relationships[np.ix_(self.subjects, self.subjects)]

    @cached_property
    def units(self) -> Ints:
        """A number for each sample's independent unit: its family if the pedigree relates subjects, or its subject."""
        relationships = self._subject_relationships
        return self.subjects if relationships is None else label_components(relationships)[self.subjects]

    def select_samples(self, source: Matrix) -> Matrix:
        """The matrix of these samples, in this order, with sex chromosomes masked where they could mimic an effect."""
        index_by_sample = {sample: index for index, sample in enumerate(source.samples)}
        source = source.take_samples(np.array([index_by_sample[sample] for sample in self.samples], np.int64))
        if not self.tested or any(map(self._is_sex_column, (*self.tested, *self.covariates))):
            return source
        return mask_sex_chromosomes(source, self.sheet, self._read_tested_variables())

    def take(self, selection: NDArray[Any]) -> Self:
        indices = np.arange(len(self.samples))[selection]
        return replace(self, samples=[self.samples[i] for i in indices], sheet=self.sheet.take(indices))

    def select_independent(self, levels: NDArray[Any] | None = None, relatives: bool = True) -> Self:
        """The first sample by id of each unit, or of each unit at each of `levels`, for methods that need independence.

        Without `relatives`, the unit is the subject.
        """
        units = self.units if relatives else self.subjects
        codes = np.zeros_like(units) if levels is None else np.unique(levels, return_inverse=True)[1]
        order = np.argsort(self.samples)
        indices = order[np.unique((codes * len(units) + units)[order], return_index=True)[1]]
        if len(indices) == len(units):
            return self
        unit = "subject" if np.array_equal(units, self.subjects) else "family"
        scope = "" if levels is None else " in each group"
        record_decision(f"One sample per {unit}{scope} is used: {len(indices):,} of {len(units):,}.")
        return self.take(np.sort(indices))

    def select_tissue(self) -> Self:
        """The samples of one tissue, tumours if possible, unless a column of the model distinguishes the tissues."""
        tissues = group_tissues(get_labels(self.sheet, "tissue"))
        if len(set(tissues) - {""}) < 2:
            return self
        # A batch that happens to hold one tissue is no request to pool tissues.
        names = [*self.tested, *(name for name in self.covariates if not is_batch_name(name))]
        if "tissue" in map(str.lower, names) or any(
            is_tissue_determined(tissues, read_categories(self.sheet, name).codes) for name in names
        ):
            return self
        is_used = choose_tissue_samples(tissues, self._encode_tested_levels())
        if not is_used.all():
            used, unused = (format_list(sorted(set(tissues[mask]) - {""})) for mask in (is_used, ~is_used))
            record_decision(
                f"Tissues are not pooled: {is_used.sum():,} samples are used ({used}), "
                f"and {(~is_used).sum():,} are left out ({unused})."
            )
        return self.take(is_used)

    def build_covariates(self, covariates: Sequence[str]) -> tuple[list[str], Floats]:
        """Names and columns for a regression. Categories become indicators against the first level; missing is NaN."""
        return build_covariate_columns(self.sheet, covariates)

    def _is_sex_column(self, name: str) -> bool:
        return bool(_SEX_NAME.search(name)) and len(read_categories(self.sheet, name).levels) <= 3

    def _read_tested_variables(self) -> list[Floats | CategoricalVariable]:
        """Each tested column as numbers if it has many, and otherwise as levels."""
        variables = {name: read_categories(self.sheet, name) for name in self.tested}
        return [
            read_numbers(self.sheet, name) if is_continuous(variable) else variable
            for name, variable in variables.items()
        ]

    def _encode_tested_levels(self) -> Ints:
        """A number for each distinct combination of the tested columns' values."""
        codes = [np.zeros(len(self.samples), np.int64), *(read_categories(self.sheet, n).codes for n in self.tested)]
        return np.unique(np.column_stack(codes), axis=0, return_inverse=True)[1].astype(np.int64)

    def _drop_incomplete(self, covariates: Sequence[str]) -> Self:
        is_incomplete = np.zeros(len(self.samples), bool)
        for name in covariates:
            is_incomplete |= find_missing(self.sheet, name)
        if is_incomplete.all():
            raise EpiduckError(f"No sample has a value in every column of the model ({format_list(covariates)}).")
        if is_incomplete.any():
            record_decision(
                f"{is_incomplete.sum():,} of {len(is_incomplete):,} samples lack a covariate and are excluded: "
                f"{format_list(np.array(self.samples)[is_incomplete], 4)}."
            )
        return self.take(~is_incomplete)


@dataclass(frozen=True)
class Comparison(Cohort):
    is_case: Bools

    def take(self, selection: NDArray[Any]) -> Self:
        return replace(super().take(selection), is_case=self.is_case[selection])

    def _read_tested_variables(self) -> list[Floats | CategoricalVariable]:
        return [CategoricalVariable(["control", "case"], self._encode_tested_levels())]

    def _encode_tested_levels(self) -> Ints:
        return self.is_case.astype(np.int64)


def select_cohort(
    sheet: pa.Table, source: Matrix | Sequence[str], factor: str | None = None, level: str | None = None
) -> Cohort:
    """The samples of an assay, or of a list of ids, that are in the sheet: all, or those at one level."""
    if factor is None or level is None:
        return _match_samples(sheet, source, {"in the sheet": np.ones(len(sheet), bool)})
    return _match_samples(sheet, source, {f"with {factor} = {level!r}": match_level(sheet, factor, level)})


def select_comparison(
    sheet: pa.Table,
    source: Matrix | Sequence[str],
    factor: str,
    case_level: str,
    control_level: str,
    covariates: Sequence[str] = (),
) -> Comparison:
    """The design of a two-group comparison, among the samples of an assay or of a list of ids."""
    if case_level == control_level:
        raise EpiduckError(f"case_level and control_level are both {case_level!r}. Give two values of {factor}.")
    exact = normalise_level(case_level) == normalise_level(control_level)
    is_case, is_control = (match_level(sheet, factor, level, exact) for level in (case_level, control_level))
    # In a comparison such as metastasis against tumour, the more specific label keeps its samples.
    if is_tumour_level(factor, case_level):
        is_case &= ~is_control
    elif is_tumour_level(factor, control_level):
        is_control &= ~is_case
    if (is_case & is_control).any() or not (is_case.any() and is_control.any()):
        raise EpiduckError(f"{case_level!r} and {control_level!r} are one value of {factor}. Give two values.")
    groups = {f"with {factor} = {case_level!r}": is_case, f"with {factor} = {control_level!r}": is_control}
    cohort = _match_samples(sheet, source, groups)
    cases = set(get_labels(sheet.filter(is_case), "sample_id"))
    labels = np.array([sample in cases for sample in cohort.samples], bool)
    comparison = Comparison(cohort.samples, cohort.sheet, labels, tested=(factor,), covariates=tuple(covariates))
    comparison = comparison.select_tissue()._drop_incomplete(covariates)
    if comparison.is_case.all() or not comparison.is_case.any():
        raise EpiduckError(
            f"One group has no sample with values for all covariates ({format_list(covariates)}); "
            "remove the incomplete covariate."
        )
    return comparison


def select_design(
    sheet: pa.Table, source: Matrix | Sequence[str], variables: Sequence[str], covariates: Sequence[str] = ()
) -> Cohort:
    """The design of a model that tests the sheet's columns `variables`. `covariates` may repeat them."""
    cohort = select_cohort(_select_rows_with_values(sheet, variables), source)
    covariates = tuple(name for name in covariates if name not in variables)
    return replace(cohort, tested=tuple(variables), covariates=covariates).select_tissue()._drop_incomplete(covariates)


def select_labelled_samples(sheet: pa.Table, factor: str) -> tuple[Cohort, NDArray[np.str_]]:
    """The sheet's samples of any tissue that have a value of `factor`, and those values as text."""
    samples = get_column(sheet, "sample_id").cast(pa.string()).drop_null().to_pylist()
    cohort = select_cohort(_select_rows_with_values(sheet, [factor]), samples)
    return cohort, np.array(get_column(cohort.sheet, factor).cast(pa.string()).to_pylist())


def _select_rows_with_values(sheet: pa.Table, names: Sequence[str]) -> pa.Table:
    for name in names:
        sheet = sheet.filter(~find_missing(sheet, name))
        if not len(sheet):
            raise EpiduckError(f"No sample has a value of {' and '.join(names)}.")
    return sheet


def _match_samples(sheet: pa.Table, source: Matrix | Sequence[str], groups: dict[str, Bools]) -> Cohort:
    name, assayed = (source.name, source.samples) if isinstance(source, Matrix) else ("the data", source)
    ids = get_column(sheet, "sample_id").cast(pa.string()).to_pylist()
    known, subjects = set(assayed), get_labels(sheet, "subject_id")
    row_by_sample: dict[str, int] = {}
    for description, members in groups.items():
        rows = [int(row) for row in np.flatnonzero(members)]
        absent = [ids[row] for row in rows if ids[row] not in known]
        if len(absent) == len(rows):
            raise EpiduckError(
                f"No sample {description} is in {name}. The sheet has {format_list(absent, 3)}; "
                f"{name} has {format_list(assayed, 3)}. Check that both use the same sample ids."
            )
        # A subject's aliquots for other assays are not missing data.
        subjects_with_data = {subjects[row] for row in rows if ids[row] in known} - {None}
        if absent := [ids[row] for row in rows if ids[row] not in known and subjects[row] not in subjects_with_data]:
            record_decision(
                f"{len(absent):,} of {len(rows):,} samples {description} are not in {name}: {format_list(absent, 4)}."
            )
        for row in _select_aliquots(sheet, ids, [row for row in rows if ids[row] in known]):
            if row_by_sample.setdefault(ids[row], row) != row:
                raise EpiduckError(f"The sheet has more than one row for sample {ids[row]}. Keep one of each.")
    samples = sorted(row_by_sample)
    return Cohort(samples, sheet.take([row_by_sample[sample] for sample in samples]))


def _select_aliquots(sheet: pa.Table, ids: list[str], rows: list[int]) -> list[int]:
    """Of the replicates that share a `canonical_id`, analyses use the one whose id sorts last, as Firehose does."""
    if not has_column(sheet, "canonical_id"):
        return rows
    names = get_column(sheet, "canonical_id").to_pylist()
    last = {names[row] or ids[row]: ids[row] for row in sorted(rows, key=ids.__getitem__)}
    used = set(last.values())
    if excluded := [ids[row] for row in rows if ids[row] not in used]:
        record_decision(
            f"{len(excluded):,} replicates were left out in favour of a later aliquot: {format_list(excluded, 4)}."
        )
    return [row for row in rows if ids[row] in used]
