"""Heritable methylation marks in families, and their association with disease."""

from collections.abc import Sequence
from typing import Annotated, Literal

import numpy as np
import pyarrow as pa

from epiduck.common.arrays import Columns, to_floats
from epiduck.genomics.matrix import Matrix
from epiduck.genomics.pedigrees import Pedigree
from epiduck.udfs.core import Count, Positive, Range, matrix, rows, table_function
from epiduck.udfs.heritability.inputs import append_absent_probes, select_probes
lazy from epiduck.udfs.heritability.analysis import FamilyStudy, build_mask_columns, join_notes, rank_marks
lazy from epiduck.udfs.heritability.shared_effects import is_batch
lazy from epiduck.udfs.stats.adjustment import adjust_p_values

TOPIC = "heritability"
type Method = Literal["maximum", "paper"]
type Frequency = Annotated[float, Range(0, 0.5, low_included=False)]
type Distance = Annotated[int, Range(0, 10**9)]
type Mean = Annotated[float, Range(-1e6, 1e6)]

_ANNOTATION = ("probe_id", "chrom", "snp_distance")
_PARAMETERS = [f"{name}_{model}" for model in ("mendel", "mix") for name in ("mu0", "sd0", "mu1", "sd1")]
_SAVED = ("probe_id", "delta_l", "explained_by", "masked", "method", "allele_frequency", *_PARAMETERS[:4])
_FITS = ("ll_mendel", "ll_mix", "ll_null", *_PARAMETERS, "mu_null", "sd_null")


@table_function(
    TOPIC,
    f"probe_id VARCHAR, delta_l DOUBLE, rank BIGINT, masked BOOLEAN, n BIGINT, {' DOUBLE, '.join(_FITS)} DOUBLE, "
    "method VARCHAR, allele_frequency DOUBLE, note VARCHAR, explained_by VARCHAR, ll_shared DOUBLE",
)
def heritable_marks(
    *,
    probe_ids: Sequence[str] | None = None,
    method: Method = "maximum",
    allele_frequency: Frequency = 0.01,
    min_sd: Positive = 0.1,
    mask: bool = True,
    snp_bp: Distance = 10,
    pedigree: pa.Table = rows("pedigree"),
    sheet: pa.Table = rows("samples"),
    source: Matrix = matrix("methylation"),
    probes: pa.Table = rows("probes", columns=_ANNOTATION),
) -> Columns:
    """How Mendelian each probe's M-values are in families, beyond how bimodal. One row per probe.

    `delta_l` is the log-likelihood of two normal groups that follow a rare allele, less that of two groups with
    independent membership. Group 1 is the carriers. A missing value excludes that person. Masked probes
    are fitted but have no `rank`, and so are not among the top marks of later steps. `masked` is NULL, and `note`
    says so, where there is no annotation to mask by.

    An offset of whole families or batches, or two peaks unrelated to kinship, also raises that difference. Where
    such a model fits better than the Mendelian one, `explained_by` names it, `delta_l` is measured against its
    `ll_shared` and so is negative. Batches are columns of the sheet named like one, or `platform`. A probe that
    one explains has no `rank`. A mark that segregates within the groups gets its `delta_l` without their offsets.

    Arguments:
        probe_ids: fit only these probes; a WHERE on the result still fits every probe
        method: 'maximum' has 24 starts, a minimum sd and those other models; 'paper' follows heritEWAS
        allele_frequency: of the allele, which also fixes the mixture's weight at p(1 - p)
        min_sd: the minimum sd of a group on the M scale, lowered to a quarter of the probe's sd where that is less
        mask: whether probes on sex chromosomes or near SNPs are excluded from the ranking
        snp_bp: a probe is near a SNP if its `snp_distance` is at most this
        pedigree: the families, with family_id, individual_id, father_id, mother_id and, for identical twins, twin_id
        probes: the annotation, with probe_id, chrom and snp_distance

    Paper: Joo et al. 2018

    Example:
        SELECT probe_id, delta_l, mu0_mendel, mu1_mendel FROM heritable_marks() WHERE rank <= 5 ORDER BY rank;
    """
    study = FamilyStudy.from_tables(pedigree, sheet, source, method, allele_frequency)
    selected, absent = select_probes(study.source, probe_ids)
    masked, reason = build_mask_columns(selected.keys["probe_id"].combine_chunks(), probes if mask else None, snp_bp)
    fits = study.fit_marks(selected, min_sd)
    is_excluded = (to_floats(masked) == 1) | is_batch(fits["explained_by"])
    rank = rank_marks(fits["probe_id"], np.where(is_excluded, np.nan, fits["delta_l"]))
    settings = {"method": method, "allele_frequency": allele_frequency}
    result = {**fits, **settings, "rank": rank, "masked": masked, "note": join_notes(fits["note"], reason)}
    return append_absent_probes(result, absent, source)  # type: ignore[no-any-return]


@table_function(
    TOPIC,
    "probe_id VARCHAR, family_id VARCHAR, individual_id VARCHAR, probability DOUBLE, typed BOOLEAN, delta_l DOUBLE, "
    "note VARCHAR",
)
def carrier_probabilities(
    top: Count = 1000,
    *,
    marks: pa.Table | None = rows(None, columns=_SAVED),
    method: Method = "maximum",
    allele_frequency: Frequency = 0.01,
    min_sd: Positive = 0.1,
    mask: bool = True,
    snp_bp: Distance = 10,
    pedigree: pa.Table = rows("pedigree"),
    sheet: pa.Table = rows("samples"),
    source: Matrix = matrix("methylation"),
    probes: pa.Table = rows("probes", columns=_ANNOTATION),
) -> Columns:
    """The probability that each person carries the allele behind each top mark. One row per probe and person.

    Everyone in the pedigree has a row, typed or not. Disease and age are not used.

    Arguments:
        top: how many of the unmasked marks with the highest Δl
        marks: a saved heritable_marks(), whose fits and settings are used; or any relation of probe_ids to fit
        method: as in heritable_marks()
        allele_frequency: as in heritable_marks()
        min_sd: as in heritable_marks()
        mask: whether probes on sex chromosomes or near SNPs are excluded
        snp_bp: as in heritable_marks()
        pedigree: the families
        probes: the annotation, with probe_id, chrom and snp_distance

    Paper: Joo et al. 2018

    Example:
        FROM carrier_probabilities(top := 1) WHERE family_id = 'F01' ORDER BY individual_id;
    """
    study = FamilyStudy.from_tables(pedigree, sheet, source, method, allele_frequency)
    study, top_marks = study.select_top_marks(marks, probes if mask else None, snp_bp, min_sd, top)
    typed = np.isin(np.arange(len(study.pedigree.ids)), study.typed.person_indices)
    output_people = np.flatnonzero(study.pedigree.listed | typed)
    mark, person = np.repeat(np.arange(len(top_marks)), len(output_people)), np.tile(output_people, len(top_marks))
    return {
        **{name: top_marks[name].take(mark) for name in ("probe_id", "delta_l", "note")},
        **study.pedigree.keys(person),
        "probability": study.compute_carrier_probabilities(top_marks)[mark, person],
        "typed": typed[person],
    }


@table_function(
    TOPIC,
    "probe_id VARCHAR, delta_l DOUBLE, rank BIGINT, n BIGINT, events BIGINT, statistic DOUBLE, p_value DOUBLE, "
    "p_bonferroni DOUBLE, q_value DOUBLE, lrt DOUBLE, p_lrt DOUBLE, note VARCHAR",
)
def mark_association(
    top: Count = 1000,
    *,
    marks: pa.Table | None = rows(None, columns=_SAVED),
    carriers: pa.Table | None = rows(None),
    covariates: Sequence[str] = (),
    people: Literal["all", "typed"] = "all",
    method: Method = "maximum",
    allele_frequency: Frequency = 0.01,
    min_sd: Positive = 0.1,
    mask: bool = True,
    snp_bp: Distance = 10,
    pedigree: pa.Table = rows("pedigree"),
    sheet: pa.Table = rows("samples"),
    source: Matrix = matrix("methylation"),
    probes: pa.Table = rows("probes", columns=_ANNOTATION),
) -> Columns:
    """Whether carriers of each top mark have earlier disease onset, with sex as a stratum. One row per probe.

    `p_value` is a score test that allows for kinship, and controls type I error when disease clusters in families for
    other reasons. `statistic` is its z, positive where carriers are at higher risk. `p_lrt` is the paper's Cox
    likelihood ratio test, which treats relatives as independent and rejects too often. People with no `affected`,
    `age` or covariate are excluded. There is no hazard ratio, since families are recruited for their cases.

    Arguments:
        top: how many of the unmasked marks with the highest Δl
        marks: a saved heritable_marks(), whose fits and settings are used; or any relation of probe_ids to fit
        carriers: a saved carrier_probabilities(), used instead of marks
        covariates: columns of the pedigree or, for typed people only, of the sheet
        people: whose outcomes are used: 'all' people in the pedigree, or only 'typed' ones
        method: how marks are fitted, as in heritable_marks()
        allele_frequency: as in heritable_marks()
        min_sd: as in heritable_marks()
        mask: whether probes on sex chromosomes or near SNPs are excluded
        snp_bp: as in heritable_marks()
        pedigree: the families, with sex, affected, and age at onset or last follow-up
        probes: the annotation, with probe_id, chrom and snp_distance

    Paper: Joo et al. 2018

    Example:
        SELECT probe_id, statistic, p_value, p_lrt FROM mark_association(top := 50) ORDER BY p_value LIMIT 5;
    """
    study = FamilyStudy.from_tables(pedigree, sheet, source, method, allele_frequency)
    # Built first, so that invalid outcomes in the pedigree raise an error before the slow fit.
    outcomes = study.build_outcomes(covariates, people == "typed")
    if carriers is None:
        study, top_marks = study.select_top_marks(marks, probes if mask else None, snp_bp, min_sd, top)
        probabilities = study.compute_carrier_probabilities(top_marks)
    else:
        top_marks, probabilities = (part[:top] for part in study.parse_saved_carriers(carriers))
    result = outcomes.test_marks(probabilities)
    return {
        **result,
        **{name: top_marks[name] for name in ("probe_id", "delta_l", "rank")},
        "p_bonferroni": adjust_p_values(result["p_value"], "bonferroni"),
        "q_value": adjust_p_values(result["p_value"]),
        "note": join_notes(result["note"], top_marks["note"].combine_chunks()),
    }


@table_function(TOPIC, "probe_id VARCHAR, family_id VARCHAR, loglik DOUBLE")
def mendelian_loglik(
    mu0: Mean,
    sd0: Positive,
    mu1: Mean,
    sd1: Positive,
    *,
    probe_ids: Sequence[str] | None = None,
    method: Method = "maximum",
    allele_frequency: Frequency = 0.01,
    pedigree: pa.Table = rows("pedigree"),
    sheet: pa.Table = rows("samples"),
    source: Matrix = matrix("methylation"),
) -> Columns:
    """The Mendelian model's exact log-likelihood at given parameters. One row per probe and family.

    Arguments:
        mu0: the mean M-value of non-carriers
        sd0: the sd of non-carriers
        mu1: the mean M-value of carriers
        sd1: the sd of carriers
        probe_ids: only these probes
        method: 'maximum' counts every founder; 'paper' first trims untyped relatives, as heritEWAS does
        allele_frequency: as in heritable_marks()
        pedigree: the families

    Paper: Joo et al. 2018

    Example:
        FROM mendelian_loglik(-2, 0.5, 1, 0.7, probe_ids := ['cg00000008']) ORDER BY family_id;
    """
    study = FamilyStudy.from_tables(pedigree, sheet, source, method, allele_frequency)
    selected = select_probes(study.source, probe_ids)[0]
    result = study.compute_logliks(selected, (mu0, sd0, mu1, sd1))
    probe, family = np.indices(result.shape).reshape(2, -1)
    names = pa.array([pedigree_family.name for pedigree_family in study.pedigree.families])
    return {
        "probe_id": selected.keys["probe_id"].take(probe),
        "family_id": names.take(family),
        "loglik": result.ravel(),
    }


@table_function(TOPIC, "family_id VARCHAR, individual_id VARCHAR, relative_id VARCHAR, kinship DOUBLE")
def kinship(pedigree: pa.Table = rows("pedigree")) -> Columns:
    """The probability that an allele drawn from each of two people is identical by descent. One row per ordered pair.

    Every pair within a family is listed, and each person with themselves: 0.5, or more if inbred.

    Arguments:
        pedigree: the families, with family_id, individual_id, father_id, mother_id and, for identical twins, twin_id

    Example:
        FROM kinship() WHERE individual_id = 'F01-0003' AND kinship > 0 ORDER BY kinship DESC, relative_id;
    """
    people = Pedigree.from_table(pedigree)
    pairs = [np.meshgrid(list(family.genome), list(family.genome), indexing="ij") for family in people.families]
    first, second = np.concatenate([np.reshape(pair, (2, -1)) for pair in pairs], axis=1)
    values = np.concatenate([family.compute_kinship().ravel() for family in people.families])
    return {**people.keys(first), "relative_id": people.keys(second)["individual_id"], "kinship": values}
