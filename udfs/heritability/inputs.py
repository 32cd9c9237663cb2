"""Matching samples to people, selecting probes, and masking sex-chromosome and SNP artefacts."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from epiduck.common.arrays import Columns, Floats, Ints, to_floats, to_struct
from epiduck.common.messages import EpiduckError, format_list, notify
from epiduck.genomics.chromosomes import match_chromosomes
from epiduck.genomics.context import record_decision
from epiduck.genomics.design import Cohort, select_cohort
from epiduck.genomics.matching import match_features
from epiduck.genomics.matrix import Matrix
from epiduck.genomics.pedigrees import Pedigree, read_ids
from epiduck.genomics.sheets import get_column, get_labels, has_column
from epiduck.genomics.tissues import classify_tumour

# Indexed by a probe's code from `compute_mask_codes`.
MASK_NOTES = (
    None,
    "masked: on a sex chromosome",
    "masked: near a SNP",
    "unmasked: there is no probes table",
    "unmasked: not in the probes table",
    "unmasked for SNPs: the probes table has no snp_distance",
)
MASKED = (False, True, True, None, None, None)


@dataclass(frozen=True)
class SamplesByPerson:
    """Samples sorted by person. `starts` is the index of each person's first sample."""

    cohort: Cohort
    starts: Ints
    person_indices: list[int]

    @classmethod
    def from_cohort(cls, cohort: Cohort, person: Ints) -> SamplesByPerson:
        order = np.argsort(person, kind="stable")
        numbers, starts, counts = np.unique(person[order], return_index=True, return_counts=True)
        cohort = cohort.take(order)
        repeated = [slice(start, start + count) for start, count in zip(starts, counts, strict=True) if count > 1]
        if repeated:
            record_decision(
                f"Averaged the samples of {len(repeated):,} people, such as {format_list(cohort.samples[repeated[0]])}."
            )
        return cls(cohort, starts, numbers.tolist())

    def average_replicates(self, block: Floats) -> Floats:
        """Average `block` (features by samples) over each person's samples."""
        if len(self.starts) == block.shape[1]:
            return block
        is_finite = np.isfinite(block)
        sums, counts = (
            np.add.reduceat(x, self.starts, axis=1, dtype=float) for x in (np.where(is_finite, block, 0), is_finite)
        )
        with np.errstate(invalid="ignore"):
            return sums / counts


def resolve_sheet(sheet: pa.Table, *sources: Matrix) -> pa.Table:
    """Return `sheet`, or if it is empty, a sheet in which each sample is its own subject."""
    return sheet if len(sheet) else pa.table({"sample_id": sorted({s for source in sources for s in source.samples})})


def get_subject_ids(sheet: pa.Table) -> list[str]:
    sample_ids = read_ids(sheet, "sample_id", "The sheet")
    named = read_ids(sheet, "subject_id") if has_column(sheet, "subject_id") else sample_ids
    return [subject or sample for subject, sample in zip(named, sample_ids, strict=True)]


def match_typed_people(pedigree: Pedigree, sheet: pa.Table, source: Matrix) -> SamplesByPerson:
    """Match samples to the pedigree by subject_id, and by family_id where the sheet has one."""
    people_by_id: dict[str, list[int]] = defaultdict(list)
    for person, (_, name) in enumerate(pedigree.ids):
        people_by_id[name].append(person)
    sheet = resolve_sheet(sheet, source)
    samples, subjects, assayed = read_ids(sheet, "sample_id", "The sheet"), get_subject_ids(sheet), set(source.samples)
    families = read_ids(sheet, "family_id") if has_column(sheet, "family_id") else [None] * len(sheet)
    person_by_sample, unmatched_samples = {}, []
    for sample, subject, family in zip(samples, subjects, families, strict=True):
        if sample not in assayed:
            continue
        matches = [person for person in people_by_id.get(subject, ()) if family in (None, pedigree.ids[person][0])]
        if len(matches) > 1:
            family_ids = format_list(pedigree.ids[person][0] for person in matches)
            raise EpiduckError(
                f"Sample {sample} matches {subject} in each of families {family_ids}. Give its family_id in the sheet."
            )
        if matches:
            person_by_sample[sample] = matches[0]
        else:
            unmatched_samples.append(sample)
    if not person_by_sample:
        raise EpiduckError(
            f"No sample of {source.name} is in the pedigree. It has {format_list(source.samples, 3)}; the pedigree "
            f"has {format_list(people_by_id, 3)}. The sheet's subject_id must be the pedigree's individual_id."
        )
    if unmatched_samples:
        record_decision(
            f"{len(unmatched_samples):,} samples are in no pedigree and were excluded: "
            f"{format_list(sorted(unmatched_samples), 4)}."
        )
    cohort = select_cohort(sheet.filter([sample in person_by_sample for sample in samples]), source)
    # Somatic changes hide inherited methylation, so tumours are used only if there is no other tissue.
    is_tumour = np.array([bool(classify_tumour(label)) for label in get_labels(cohort.sheet, "tissue")])
    if is_tumour.any() and not is_tumour.all():
        record_decision(f"{is_tumour.sum():,} tumours are left out, since other samples show inherited methylation.")
        cohort = cohort.take(~is_tumour)
    cohort = cohort.select_tissue()
    return SamplesByPerson.from_cohort(cohort, np.array([person_by_sample[sample] for sample in cohort.samples]))


def get_probe_ids(table: pa.Table, relation_name: str = "marks") -> pa.Array:
    return get_column(table, "probe_id", relation_name).cast(pa.string())


def lookup_probe_rows(ids: pa.Array, table: pa.Table, relation_name: str) -> pa.Table:
    """Return each probe's row of `table`, matching with or without the EPICv2 suffix. All NULL if absent."""
    row, (query_indices, match_indices) = (
        np.full(len(ids), -1),
        match_features(ids, get_probe_ids(table, relation_name)),
    )
    row[query_indices] = match_indices
    return table.take(pa.array(row, mask=row < 0))


def select_probes(
    source: Matrix, probe_ids: Sequence[str] | None, marks: pa.Table | None = None
) -> tuple[Matrix, list[str]]:
    """Select the probes in `probe_ids` or `marks` (all if both are None), and list those `source` lacks."""
    if probe_ids is None and marks is None:
        return source, []
    listed = [] if marks is None else get_probe_ids(marks).to_pylist()
    requested = pa.array(sorted(set(filter(None, [*(probe_ids or ()), *listed]))), pa.string())
    query_indices, match_indices = match_features(requested, source.keys["probe_id"])
    return source.take_features(match_indices), requested.take(
        np.setdiff1d(np.arange(len(requested)), query_indices)
    ).to_pylist()


def append_absent_probes(result: Columns, absent: list[str], source: Matrix) -> pa.Table:
    """Append a row with a `note` for each requested probe in `absent`."""
    table = pa.Table.from_struct_array(to_struct(result, list(result)))
    extra = pa.table({"probe_id": absent, "note": [f"not in {source.name}"] * len(absent)})
    return pa.concat_tables([table, extra], promote_options="permissive") if absent else table


def compute_mask_codes(ids: pa.Array, probes: pa.Table, snp_bp: int) -> Ints:
    """Return each probe's index into MASK_NOTES and MASKED."""
    if not len(probes):
        notify("There is no probes table, so probes near SNPs or on sex chromosomes are unmasked. Ingest probes.")
        return np.full(len(ids), 3)
    names = get_probe_ids(probes, "probes")
    is_sex_chromosome = match_chromosomes(get_column(probes, "chrom", "probes"), "X|Y|XY")
    distance = (
        to_floats(get_column(probes, "snp_distance"))
        if has_column(probes, "snp_distance")
        else np.full(len(names), np.nan)
    )
    if unknown := bool(np.isnan(distance).all()):
        notify("The probes table has no snp_distance, so probes near SNPs are unmasked. Ingest a manifest that has it.")
    annotated, row = match_features(ids, names)
    on_sex, near, listed = (
        np.bincount(annotated, flags[row], len(ids)) > 0
        for flags in (is_sex_chromosome, np.abs(distance) <= snp_bp, np.ones(len(names)))
    )
    return np.select([on_sex, near, ~listed], [1, 2, 4], 5 if unknown else 0)
