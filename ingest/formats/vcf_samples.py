"""The sample columns of a VCF: their ids, which are normals, and which normal matches each tumour."""

import re
from collections import Counter
from collections.abc import Collection

from epiduck.common.messages import EpiduckError, format_list
from epiduck.genomics.tissues import classify_tumour
from epiduck.ingest.formats.vcf import VcfFile

# Names that callers give to the columns of every file, and that so identify no sample.
_ROLE = re.compile(r"(?i)([dr]na_)?(normal|tumou?r|primary)|unknown|default|-|")
_BARCODE = re.compile(r"(TCGA-\w\w-\w{4}|TARGET-\d\d-\w+)-(\d\d)")
_NORMAL_WORD = re.compile(r"(?i)(?<!ab)normal|germline")
# A suffix such as -N counts only beside a sample with the same stem and a suffix such as -T.
_NORMAL_SUFFIX = re.compile(r"((?i:[-_.](n|blood|pbmc|buffy|ctrl|control))|(?<=\d)N)(?=\d?$)")
_TUMOUR_SUFFIX = re.compile(r"((?i:[-_.](t|met))|(?<=\d)T)(?=\d?$)")
_ROLE_WORDS = re.compile(r"(?i)normal|germline|tumou?r|primary|metasta[a-z]*|relapse|(?<![a-z])[dr]na(?![a-z])")


def resolve_sample_names(vcf: VcfFile, normals: Collection[int] = ()) -> list[str]:
    """Each column's sample id. A role name, such as TUMOR, is replaced from the header or the file name."""
    input_file, is_single_tumour = vcf.input_file, len(vcf.samples) - len(normals) <= 1
    described = {
        match[1]: match[2]
        for line in vcf.get_meta_values("SAMPLE")
        if (match := re.match(r'(?i)<ID=([^,]+),(?:.*,)?(?:Sample)?Name="?([^,>"]+)', line))
    }
    name_counts = Counter(described.values())

    def resolve_name(column_index: int, column: str) -> str:
        is_only_tumour = is_single_tumour and column_index not in normals
        if is_only_tumour and input_file.has_explicit_sample and input_file.sample:
            return input_file.sample
        if not _ROLE.fullmatch(column):
            return column
        if name_counts[described.get(column, "")] == 1:
            return described[column]
        return str(input_file.sample) if is_only_tumour else f"{input_file.sample}-{column}"

    return [resolve_name(column_index, column) for column_index, column in enumerate(vcf.samples or [""])]


def match_normals(vcf: VcfFile) -> dict[int, int | None]:
    """The column index of each sample that gets rows, and that of its matched normal. Other columns are normals."""
    samples, requested = vcf.samples, vcf.options.normal
    unmatched: dict[int, int | None] = dict.fromkeys(range(max(len(samples), 1)))
    if (requested or "").lower() == "none" or (len(samples) < 2 and not requested):
        return unmatched
    parents = _parse_pedigree(vcf)
    tumours = {*vcf.get_meta_values("tumor_sample"), *parents, *(name for name in samples if _is_named_tumour(name))}
    declared = _parse_normal_option(vcf) or [name for name in vcf.get_meta_values("normal_sample") if name in samples]
    normals = declared or _infer_normals(vcf, tumours, set(parents.values()))
    if len(normals) == len(samples) or (not normals and (tumours >= {*samples} or not _has_somatic_calls(vcf))):
        return unmatched
    normals = normals or _infer_mutect_normal(vcf)
    subjects = {name: _get_subject_key(name) for name in samples}
    others = [name for name in samples if name not in normals]

    def find_normal(name: str) -> str | None:
        ancestors = [name]
        while (parent := parents.get(ancestors[-1])) and parent not in ancestors:
            ancestors.append(parent)
        candidates = [normal for normal in normals if normal in ancestors]
        candidates += sorted(
            (normal for normal in normals if _has_stem(subjects[name], subjects[normal])),
            key=lambda normal: -len(subjects[normal]),
        )
        return next(iter(candidates), None)

    normal_by_name = {name: find_normal(name) for name in others}
    is_paired = any(normal_by_name.values())
    if normals and not is_paired and not declared and all(map(_BARCODE.match, samples)):
        return unmatched
    is_shared = len(normals) == 1 and (declared or len(samples) == 2 or not subjects[normals[0]])
    # Mutect2's normals all belong to the subject of its tumours.
    if (declared and not requested) or is_shared:
        normal_by_name = {name: normal or normals[0] for name, normal in normal_by_name.items()}
    elif not is_paired:
        raise EpiduckError(
            f"{vcf.name} does not identify which of {format_list(samples)} is the matched normal of each tumour. "
            "Pass --normal SAMPLE, or --normal none to read each as a tumour."
        )
    elif not declared:
        # In a cohort's file, a normal whose subject has no tumour is a sample like any other.
        paired_subjects = {subjects[normal] for normal in normal_by_name.values() if normal}
        normal_by_name |= {name: None for name in normals if subjects[name] not in paired_subjects}
    return {samples.index(name): samples.index(normal) if normal else None for name, normal in normal_by_name.items()}


def _parse_normal_option(vcf: VcfFile) -> list[str]:
    requested = vcf.options.normal
    names = [requested] if requested in vcf.samples else requested.split(",") if requested else []
    # One list may serve several files, but each must have one of its samples.
    if names and not any(name in vcf.samples for name in names):
        raise EpiduckError(f"{vcf.name} has no sample {requested}. Its samples are: {format_list(vcf.samples)}.")
    return [name for name in vcf.samples if name in names]


def _parse_pedigree(vcf: VcfFile) -> dict[str, str]:
    """The sample that each derived sample comes from."""
    lines = (dict(re.findall(r'(\w+)="?([^,>"]+)', line)) for line in vcf.get_meta_values("PEDIGREE"))
    return {line.get("Derived") or line.get("ID", ""): line["Original"] for line in lines if "Original" in line}


def _is_named_tumour(name: str) -> bool:
    if barcode := _BARCODE.match(name):
        return not barcode[2].startswith("1")
    return bool(classify_tumour(name) or re.search("(?i)primary|relapse", name)) and not _NORMAL_WORD.search(name)


def _infer_normals(vcf: VcfFile, tumours: set[str], originals: set[str]) -> list[str]:
    candidates = [name for name in vcf.samples if name not in tumours]
    tumour_subjects = {_get_subject_key(name) for name in vcf.samples if name in tumours or _TUMOUR_SUFFIX.search(name)}
    normals = [
        name
        for name in candidates
        if name in originals
        or _BARCODE.match(name)
        or _NORMAL_WORD.search(name)
        or (_NORMAL_SUFFIX.search(name) and any(_has_stem(key, _get_subject_key(name)) for key in tumour_subjects))
    ]
    names_one_tumour = len(vcf.samples) == 2 and len(candidates) == 1
    return normals or (candidates if names_one_tumour and vcf.get_meta_values("tumor_sample") else [])


def _get_subject_key(name: str) -> str:
    """`name` without the part that states its role. The samples of one subject share it."""
    if barcode := _BARCODE.match(name):
        return barcode[1]
    stem = _ROLE_WORDS.sub("_", _TUMOUR_SUFFIX.sub("_", _NORMAL_SUFFIX.sub("_", name)))
    return "_".join(re.findall(r"[^\W_]+", stem))


def _has_stem(key: str, stem: str) -> bool:
    return f"{key}_".startswith(f"{stem}_")


def _has_somatic_calls(vcf: VcfFile) -> bool:
    """Whether the file comes from a caller that compares tumours with a normal."""
    return vcf.flags_somatic or bool(re.search(r"(?im)^##(sageVersion=|source=.*(mutect|somatic))", vcf.meta))


def _infer_mutect_normal(vcf: VcfFile) -> list[str]:
    """MuTect names neither column, but never gives its normal a variant genotype."""
    if len(vcf.samples) == 2 and (records := vcf.read_first_records()):
        carried = (records.dosage > 0).any(axis=0)
        if carried.sum() == 1:
            return [vcf.samples[int(carried.argmin())]]
    return []
