"""A cBioPortal study: a directory in which each meta file describes one data file."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pyarrow as pa

from epiduck.common.messages import EpiduckError, format_list
from epiduck.ingest.inputs import Input

# The kind for each genetic_alteration_type and datatype. Any other file becomes a plain table.
_KINDS = {
    "CLINICAL (SAMPLE|PATIENT)_ATTRIBUTES": "samples",
    "MUTATION_EXTENDED MAF": "variants",
    "COPY_NUMBER_ALTERATION SEG": "segments",
    "COPY_NUMBER_ALTERATION DISCRETE(_LONG)?": "gene_copy_number",
    "MRNA_EXPRESSION (CONTINUOUS|Z-SCORE)": "expression",
    "METHYLATION CONTINUOUS": "methylation",
}
_SHARED_OPTIONS = ("build", "encoding", "decimal")


@dataclass(frozen=True)
class StudyFile:
    """The arguments of one ingest."""

    kind: str
    table: str | None
    inputs: list[Any]
    options: dict[str, Any] = field(default_factory=dict)


def list_study_files(inputs: list[Input], table: str | None, options: dict[str, Any]) -> list[StudyFile]:
    """The ingests that load the study in `inputs`, with its sheets first. `--scale` applies to its expression."""
    options = {name: value for name, value in options.items() if value is not None}
    if unsupported := [*(["table"] if table else []), *(options.keys() - {*_SHARED_OPTIONS, "scale"})]:
        raise EpiduckError(f"--{unsupported[0]} does not apply to a study. Ingest that file by its own kind.")
    paths = [input_file.path for input_file in inputs if input_file.path]
    descriptions = {path: _read_meta_file(path) for path in paths if re.search(r"(?i)(^|[._])meta[._]", path.name)}
    studies = [path for path, meta in descriptions.items() if {"type_of_cancer", "cancer_study_identifier"} <= {*meta}]
    if len(studies) != 1:
        raise EpiduckError(
            f"A study is a directory with one meta_study.txt, but the inputs have {len(studies)}: "
            f"{format_list(map(str, studies or paths), 3)}."
        )
    directory, files = studies[0].parent, list[StudyFile]()
    for meta_path, meta in sorted(descriptions.items(), key=lambda item: (len(item[1].get("stable_id", "")), item[0])):
        data_type = f"{meta.get('genetic_alteration_type')} {meta.get('datatype')}".upper()
        if "data_filename" not in meta or data_type.startswith("CANCER_TYPE"):
            continue
        path = meta_path.parent / meta["data_filename"]
        if (
            not path.is_file()
            or ".." in path.parts[len(meta_path.parent.parts) :]
            or not path.is_relative_to(directory)
        ):
            raise EpiduckError(f"{meta_path} names {meta['data_filename']}, which is not a file in {directory}.")
        kind = next((kind for pattern, kind in _KINDS.items() if re.fullmatch(pattern, data_type)), "table")
        file_options = {name: options[name] for name in _SHARED_OPTIONS if name in options}
        if build := meta.get("reference_genome_id") or descriptions[studies[0]].get("reference_genome"):
            file_options.setdefault("build", build)
        is_z_score = data_type.endswith("Z-SCORE")
        if kind == "expression":
            file_options["scale"] = "log" if is_z_score else options.get("scale")
        # The first profile of a kind fills its default table. Z-scores are relative to a cohort, so they never do.
        is_default = kind == "samples" or not (
            kind == "table" or is_z_score or any(file.kind == kind and not file.table for file in files)
        )
        name = re.sub(r"\W+", "_", path.stem.lower().removeprefix("data_")).strip("_")
        table_name = None if is_default else f"study_{name}"
        sequenced = _read_sequenced_samples(directory) if kind == "variants" and is_default else []
        files.append(StudyFile(kind, table_name, [path, *sequenced], file_options))
    if not files:
        raise EpiduckError(f"No meta file in {directory} names a data file.")
    return sorted(files, key=lambda file: file.kind != "samples")


def _read_meta_file(path: Path) -> dict[str, str]:
    lines = (line.partition(":") for line in path.read_text("utf-8-sig", "replace").splitlines())
    return {key.strip(): value.strip() for key, _, value in lines}


def _read_sequenced_samples(directory: Path) -> list[Input]:
    """Rows without a site for the case list `_sequenced`, which also has the samples with no mutation."""
    for path in sorted(directory.glob("case_lists/*.txt")):
        meta = _read_meta_file(path)
        samples = [sample.strip() for sample in meta.get("case_list_ids", "").split("\t") if sample.strip()]
        if meta.get("stable_id", "").endswith("_sequenced") and samples:
            sites = dict.fromkeys(("chrom", "pos", "ref", "alt"), pa.nulls(len(samples), pa.string()))
            return [Input(str(path), table=pa.table({"sample_id": samples, **sites}))]
    return []
