"""Sample identity and relatedness from genotypes."""

from typing import Any

import numpy as np
import pyarrow as pa

from epiduck.common.arrays import Bools, Columns, Floats, decode_notes
from epiduck.common.messages import notify
from epiduck.genomics.matrix import Matrix
from epiduck.genomics.sheets import get_column, has_column
from epiduck.udfs.core import Count, matrix, rows, table_function
from epiduck.udfs.quality.fingerprints import Fingerprints, call_sites, call_snp_probes, compare_samples

_SAMPLE_COLUMNS = "{0}assay VARCHAR, {0}sample_id VARCHAR"
_COLUMNS = (
    f"{_SAMPLE_COLUMNS.format('')}, {_SAMPLE_COLUMNS.format('other_')}, "
    "same_subject BOOLEAN, same_person BOOLEAN, n_snps INTEGER, "
    "n_heterozygous INTEGER, n_opposite INTEGER, concordance DOUBLE, kinship DOUBLE, match DOUBLE, note VARCHAR"
)
# The first is KING's kinship threshold for duplicates. The others apply to `match`, about 0.6 for siblings.
DUPLICATE_KINSHIP, MIN_MATCH_IF_SAME, MAX_MATCH_IF_DIFFERENT = 0.354, 0.9, 0.6


@table_function("quality", _COLUMNS)
def qc_relatedness(
    *,
    min_kinship: float = 0.177,
    families_only: bool = False,
    min_heterozygous: Count = 15,
    min_depth: Count = 10,
    max_snps: Count = 20_000,
    sheet: pa.Table = rows("samples", columns=["sample_id", "subject_id", "family_id"]),
    pedigree: pa.Table = rows("pedigree", columns=["family_id", "individual_id"]),
    methylation: Matrix | None = matrix("methylation", optional=True),
    allele_counts: Matrix | None = matrix("allele_counts", optional=True),
    genotypes: Matrix | None = matrix("genotypes", optional=True),
) -> Columns:
    """Genotype similarity. One row per pair of samples that share a subject or a family, or appear related.

    Methylation samples are compared with each other at the array's rs probes. Allele counts and genotypes are
    compared within and between the two at autosomal SNPs. `kinship` is 0.5 for one person and 0.25 for a parent or
    sibling. `match` is 1 for one person even if a tumour has lost heterozygosity, and 0 if unrelated.
    `same_person` is NULL where the SNPs are inconclusive.

    Arguments:
        min_kinship: the minimum kinship at which a nominally unrelated pair is listed
        families_only: compare only the samples of people in the pedigree
        min_heterozygous: the minimum number of heterozygous SNPs in each sample, among those called in both
        min_depth: the minimum read depth for a genotype from allele counts
        max_snps: the maximum number of SNPs per assay, selected by call rate
        pedigree: the families
        methylation: the β values, or NULL to exclude them
        allele_counts: the read counts, or NULL
        genotypes: the dosages, or NULL

    Paper: Manichaikul et al. 2010

    Example:
        FROM qc_relatedness() ORDER BY kinship DESC LIMIT 5;
    """
    if families_only:
        sources = (methylation, allele_counts, genotypes)
        methylation, allele_counts, genotypes = (
            source and _select_pedigree_samples(source, sheet, pedigree) for source in sources
        )
    fingerprint_sets = [call_snp_probes(methylation)] if methylation else []
    if allele_counts or genotypes:
        fingerprint_sets.append(call_sites(allele_counts, genotypes, min_depth, max_snps))
    tables = [
        _build_pair_columns(source, sheet, pedigree, min_kinship, min_heterozygous)
        for source in fingerprint_sets
        if len(source.calls)
    ]
    if not tables:
        if not families_only:
            notify("Identity was not checked: there are no rs probes, allele counts or genotypes.")
        elif len(pedigree):
            notify("Relationships were not checked: no one in the pedigree has rs probes, allele counts or genotypes.")
        return {declaration.split()[0]: [] for declaration in _COLUMNS.split(",")}
    return {name: pa.chunked_array([table[name] for table in tables]) for name in tables[0]}


def _build_pair_columns(
    fingerprints: Fingerprints, sheet: pa.Table, pedigree: pa.Table, min_kinship: float, min_heterozygous: int
) -> dict[str, pa.Array]:
    subject, family = _encode_subjects(fingerprints.samples, sheet, pedigree)

    def select_pairs(batch: slice, other_batch: slice, kinship: Floats) -> Bools:
        is_declared_related = (family[batch, None] == family[other_batch]) | (
            subject[batch, None] == subject[other_batch]
        )
        return np.asarray((kinship >= min_kinship) | is_declared_related)

    statistics: dict[str, Any] = compare_samples(fingerprints.calls, select_pairs)
    first, second = statistics.pop("first"), statistics.pop("second")
    has_enough_snps = statistics["n_heterozygous"] >= min_heterozygous
    same = has_enough_snps & (statistics["match"] >= MIN_MATCH_IF_SAME) & (statistics["kinship"] >= DUPLICATE_KINSHIP)
    is_inconclusive = ~same & ~(has_enough_snps & (statistics["match"] < MAX_MATCH_IF_DIFFERENT))
    assays, samples = pa.array(fingerprints.assays), pa.array(fingerprints.samples)
    reasons = [None, "too alike for strangers, too unlike for one person", "too few heterozygous SNPs in common"]
    columns = {
        **{name: pa.array(values, from_pandas=True) for name, values in statistics.items()},
        "assay": assays.take(first),
        "sample_id": samples.take(first),
        "other_assay": assays.take(second),
        "other_sample_id": samples.take(second),
        "same_subject": pa.array(subject[first] == subject[second]),
        "same_person": pa.array(same, mask=is_inconclusive),
        "note": decode_notes(is_inconclusive + (~has_enough_snps).astype(np.int64), reasons),
    }
    # Unrelated pairs are not reported on a kinship estimated from too few SNPs.
    is_reported = has_enough_snps | (family[first] == family[second]) | (subject[first] == subject[second])
    return {name: values.filter(is_reported) for name, values in columns.items()}


def _get_text_column(table: pa.Table, name: str) -> list[Any]:
    return (
        list(get_column(table, name).cast(pa.string()).to_pylist()) if has_column(table, name) else [None] * len(table)
    )


def _select_pedigree_samples(source: Matrix, sheet: pa.Table, pedigree: pa.Table) -> Matrix | None:
    """Select the samples of pedigree members, or return None if there are none."""
    subjects = dict(zip(_get_text_column(sheet, "sample_id"), _get_text_column(sheet, "subject_id"), strict=True))
    individual_ids = set(_get_text_column(pedigree, "individual_id"))
    is_member = np.array([(subjects.get(sample) or sample) in individual_ids for sample in source.samples], bool)
    return source.take_samples(is_member) if is_member.any() else None


def _encode_subjects(samples: list[str], sheet: pa.Table, pedigree: pa.Table) -> tuple[Any, Any]:
    """Return integer codes for each sample's subject and family. A subject with no family is its own family."""
    ids = get_column(sheet, "sample_id").cast(pa.string()).to_pylist()
    ids_by_sample = dict(
        zip(
            ids,
            zip(_get_text_column(sheet, "subject_id"), _get_text_column(sheet, "family_id"), strict=True),
            strict=True,
        )
    )
    families_by_individual: dict[str, set[str]] = {}
    for individual, family in zip(
        _get_text_column(pedigree, "individual_id"), _get_text_column(pedigree, "family_id"), strict=True
    ):
        families_by_individual.setdefault(individual, set()).add(family)
    subjects, families = [], []
    for sample in samples:
        subject, family = ids_by_sample.get(sample, (None, None))
        subject = subject or sample
        candidate_families = families_by_individual.get(subject, set())
        # The sheet's family matters only where the pedigree uses one id in several families.
        resolved_family = (
            next(iter(candidate_families)) if len(candidate_families) == 1 else family if candidate_families else None
        )
        subjects.append(repr((subject, resolved_family)))
        families.append(repr(resolved_family or (subject,)))
    return np.unique(subjects, return_inverse=True)[1], np.unique(families, return_inverse=True)[1]
