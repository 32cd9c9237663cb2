"""The options of an ingest. Each field is a keyword of `Store.ingest` and an option of `epiduck ingest`."""

# ruff: noqa: RUF009

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Self

from epiduck.common.messages import EpiduckError, format_list


def _declare_option(description: str, *choices: str) -> Any:
    return field(default=None, metadata={"help": description, "choices": choices})


@dataclass(frozen=True)
class Options:
    """None means that the value is inferred from the file, or that the reader's default applies."""

    build: str | None = _declare_option("The genome build, such as GRCh38 or hg19.")
    scale: str | None = _declare_option(
        "Methylation: beta, m or percent. Expression: counts, linear or log. Segments and log ratios: log2 or log10."
    )
    sites: str | None = _declare_option(
        "Whether the allele counts cover all sites or only heterozygous ones.", "all", "heterozygous"
    )
    sample: str | None = _declare_option("The sample id for a file that contains none. Defaults to the file name.")
    value: str | None = _declare_option("The column to read where a file has several values for each sample.")
    context: str | None = _declare_option("For sequenced methylation: the cytosine context.", "cg", "chg", "chh")
    id_column: str | None = _declare_option("The column with a sheet's sample ids or a matrix's feature ids.")
    affected: str | None = _declare_option("How a pedigree codes unaffected/affected.", "0/1", "1/2")
    column: list[str] | None = _declare_option(
        "NAME=HEADER: read the file's column HEADER as the standard column NAME. May be repeated."
    )
    decimal: str | None = _declare_option("The decimal mark, for ambiguous numbers such as 1,234.", ".", ",")
    encoding: str | None = _declare_option("The encoding of text that is not UTF-8, such as cp1252 or utf-16.")
    member: str | None = _declare_option("The worksheet of a workbook, or the object of an .rda file.")
    rows: int | None = _declare_option("The row count of a GCT file, overriding its second line.")
    sheet: Path | None = _declare_option("The sample sheet that maps files to sample ids.")
    manifest: Path | None = _declare_option("The array's manifest, or a GDC download's.")
    normalisation: str | None = _declare_option(
        "For IDATs; noob by default.", "noob", "illumina", "swan", "none", "raw"
    )
    controls: Path | None = _declare_option("For IDATs: a table of the array's controls, if the manifest lists none.")
    beta_offset: float | None = _declare_option("For IDATs: added to M + U in β. 0 by default; GenomeStudio adds 100.")
    max_detection_p: float | None = _declare_option("For IDATs: exclude β values whose detection p exceeds this.")
    dye_target: float | None = _declare_option(
        "For --normalisation illumina: the intensity to which controls are scaled."
    )
    background_rank: int | None = _declare_option(
        "For --normalisation illumina: the ascending rank of the negative control to subtract."
    )
    track: str | None = _declare_option("The track name for regions. Defaults to the file name.")
    snps: Path | None = _declare_option("The sites at which to count alleles.")
    reference: Path | None = _declare_option("The reference genome, as FASTA.")
    ref_allele: str | None = _declare_option(
        "For a pileup made with no reference: which base to call ref.", "commonest"
    )
    min_base_quality: int | None = _declare_option("For BAM and CRAM: the minimum base quality. 13 by default.")
    min_mapping_quality: int | None = _declare_option("For BAM and CRAM: the minimum mapping quality. 0 by default.")
    normal: str | None = _declare_option("The sample of a VCF that is the matched normal, or none.")
    label: str | None = _declare_option("The label for variants that the file does not label.", "somatic", "germline")
    biotype: str | None = _declare_option("The biotype of genes that have none, such as lincRNA.")
    within: Path | None = _declare_option("A file of regions. Only the rows of a track that overlap them are kept.")

    @classmethod
    def from_dict(cls, arguments: dict[str, Any]) -> Self:
        known = {option.name: option for option in fields(cls)}
        values = {name: value for name, value in arguments.items() if value is not None}
        for name, value in values.items():
            if name not in known:
                raise EpiduckError(f"There is no ingest option {name!r}. The options are: {format_list(known, 40)}.")
            if choices := known[name].metadata["choices"]:
                values[name] = validate_choice(name, value, choices)
            elif known[name].type == Path | None and isinstance(value, str):
                values[name] = Path(value)
        if "column" in values:
            values["column"] = _normalise_column_pairs(values["column"])
        return cls(**values)

    @property
    def header_by_column(self) -> dict[str, str]:
        return {name: header for name, _, header in (pair.partition("=") for pair in self.column or ())}


def _normalise_column_pairs(column: object) -> list[str]:
    """Convert a mapping, one "NAME=HEADER" string or a list of them to a validated list."""
    if isinstance(column, Mapping):
        column = [f"{name}={header}" for name, header in column.items()]
    header_by_name: dict[str, str] = {}
    for pair in column if isinstance(column, list | tuple) else [column]:
        name, _, header = (part.strip() for part in str(pair).partition("="))
        if not name or not header:
            raise EpiduckError(f"--column is {pair!r}. It must be NAME=HEADER, such as seg_mean=cnlr.median.")
        if header_by_name.setdefault(name, header) != header:
            raise EpiduckError(f"--column maps {name} to both {header_by_name[name]} and {header}. Keep one.")
    if len(set(header_by_name.values())) < len(header_by_name):
        raise EpiduckError("--column maps one header to several names. Keep one.")
    return [f"{name}={header}" for name, header in header_by_name.items()]


def validate_choice(option: str, value: object, choices: tuple[str, ...]) -> str:
    if (choice := str(value).lower()) not in choices:
        raise EpiduckError(f"--{option} is {value!r}. It must be one of: {' '.join(choices)}")
    return choice
