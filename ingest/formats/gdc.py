"""Genomic Data Commons downloads: the sample sheet maps files to samples, and the manifest has their checksums."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

import pyarrow as pa

from epiduck.common.messages import EpiduckError, format_list, notify
from epiduck.genomics.tissues import classify_tumour
from epiduck.ingest.inputs import Input, gather_inputs
from epiduck.ingest.options import Options
from epiduck.ingest.protocol import ReaderOutput
from epiduck.ingest.tabular.cells import INTEGER, TEXT
from epiduck.ingest.tabular.containers import open_table
from epiduck.ingest.tabular.layouts import ColumnLayout, parse_aliases
from epiduck.ingest.tabular.tables import Table, map_in_parallel
from epiduck.store.samples.identity import parse_barcode
from epiduck.store.write.sources import LongSource

SHEET = ColumnLayout(
    "samples",
    "file_id file_name sample_id subject_id=case_id",
    "data_type project_id sample_type tissue_type tumor_descriptor specimen_type preservation_method",
)
MANIFEST = ColumnLayout("table", "id filename md5 size")
_TISSUE_COLUMNS = ("sample_type", "tissue_type", "tumor_descriptor", "specimen_type")
_FILE_COLUMNS = ("file_id", "file_name", "data_type")
# A download may contain several kinds of data. These patterns match the sheet's Data Type column.
# The first of a kind's data types that is present fills its table, and each other one a table with its suffix.
_DATA_TYPES = {
    "methylation": {"": "beta value"},
    "idat": {"": "intensities"},
    "expression": {"": "^gene expression quant", "_mirna": "^mirna expression quant", "_other": "^expression quant"},
    "segments": {
        "": "^masked copy number segment",
        "_unmasked": "^copy number segment",
        "_allele_specific": "^allele.specific copy number segment",
    },
    "gene_copy_number": {"": "gene level copy number scores"},
    "variants": {
        "": "^masked.*mutation",
        "_aggregated": "^aggregated.*mutation",
        "_annotated": "^annotated.*mutation",
        "_raw": "mutation",
        "_germline": "nucleotide variation",
    },
    "genotypes": {"": "germline|nucleotide variation"},
    "allele_counts": {"": "aligned reads|nucleotide variation"},
}
# The tissues of samples that are not tumours, in the order tried.
_NORMAL_TISSUES = {
    "marrow": "bone marrow",
    "buccal": "buccal",
    "saliva": "saliva",
    "fibroblast": "fibroblast",
    "cell line|ebv": "cell line",
    "blood|buffy|granulocyte|lymphocyte|lymphoid|mononuclear|plasma|serum": "blood",
    "solid|adjacent": "adjacent",
    "normal": "normal",
}
_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")

type GdcSample = dict[str, str | None]


@dataclass(frozen=True)
class GdcFile:
    file_id: str
    file_name: str
    data_type: str
    # One sample, or a tumour followed by its matched normal.
    samples: list[GdcSample]


def read_file_list(table: Table) -> list[GdcFile]:
    column_indices = {
        canonical_name: table.find_column(names)
        for canonical_name, names in parse_aliases(f"{SHEET.required} {SHEET.optional}").items()
    }
    rows = table.read_all(
        {
            canonical_name: (column_index, TEXT)
            for canonical_name, column_index in column_indices.items()
            if column_index is not None
        }
    ).to_pylist()
    files = []
    for number, row in enumerate(rows):
        if absent := [name for name in ("file_id", "file_name", "sample_id") if not row[name]]:
            raise EpiduckError(f"{table.name}, {table.describe_row(number)}: {absent[0]} is missing.")
        count = row["sample_id"].count(",") + 1
        cells = {name: _split_cell(cell, count) for name, cell in row.items() if name not in _FILE_COLUMNS}
        samples = [
            _add_tissue({name: values[column_index] for name, values in cells.items()}) for column_index in range(count)
        ]
        samples.sort(key=lambda sample: not _is_tumour(sample))
        files.append(GdcFile(row["file_id"], row["file_name"], row.get("data_type") or "", samples))
    return files


def _is_tumour(sample: GdcSample) -> bool:
    barcode = parse_barcode(str(sample["sample_id"]))
    return barcode[13:14] == "0" if barcode and not sample["tissue"] else bool(classify_tumour(sample["tissue"]))


def _split_cell(cell: str | None, count: int) -> list[str | None]:
    parts = [part.strip() for part in (cell or "").split(",")]
    return [*parts] if cell and len(parts) == count else [cell] * count


def _add_tissue(sample: GdcSample) -> GdcSample:
    words = " ".join(sample.get(name) or "" for name in _TISSUE_COLUMNS).lower()
    is_tumour = classify_tumour(sample.get("tissue_type"))
    if is_tumour is None:
        is_tumour = classify_tumour(re.sub("primary|recurren|xenograft", "tumour", words))
    if is_tumour:
        return {**sample, "tissue": "metastasis" if "metasta" in words else "tumour"}
    # Older sheets have no specimen type, and without one a normal is taken to be solid tissue.
    words += " solid" * ("normal" in words and "specimen_type" not in sample)
    tissues = (name for pattern, name in _NORMAL_TISSUES.items() if re.search(pattern, words))
    return {**sample, "tissue": next(tissues, None) if is_tumour is False else None}


def build_sample_sheet(sheet: Input, files: Iterable[GdcFile]) -> ReaderOutput:
    rows = {sample["sample_id"]: sample for file in files for sample in file.samples}
    # A barcode encodes the tissue more precisely than the sheet's text, and the user's own sheet overrides it.
    sheet_rows = [{**row, "tissue": None} if parse_barcode(str(name)) else row for name, row in rows.items()]
    columns = {
        name: [row.get(name) for row in sheet_rows]
        for name in dict.fromkeys(name for row in sheet_rows for name in row)
    }
    table = pa.table({name: pa.array(cells, TEXT) for name, cells in columns.items() if any(cells)})
    return ReaderOutput("samples", LongSource(name=sheet.name, batches=[table]))


def apply_gdc_metadata(inputs: list[Input], kind: str, options: Options) -> tuple[list[Input], list[ReaderOutput]]:
    """The inputs with data of `kind`, verified and assigned to samples, and the sheet rows of those samples."""
    if kind not in _DATA_TYPES:
        return inputs, []
    sheets, manifests = (
        _find_metadata_files(inputs, input_file, layout, options)
        for input_file, layout in ((options.sheet, SHEET), (options.manifest, MANIFEST))
    )
    inputs = [
        input_file for input_file in inputs if input_file not in (table.input_file for table in sheets + manifests)
    ]
    if options.sheet and not sheets and kind != "idat":
        raise EpiduckError(f"{options.sheet} is not a GDC sample sheet. Ingest any other sheet as samples.")
    outputs = []
    if sheets:
        listed = {file.file_id: file for table in sheets for file in read_file_list(table)}
        files = _rename_replicates([file for file in listed.values() if _find_table_suffix(file, kind) is not None])
        file_by_input = _match_inputs(inputs, files, {file.file_name for file in listed.values()}, sheets[0].name)
        _separate_data_types(file_by_input, kind)
        inputs, outputs = list(file_by_input), [build_sample_sheet(sheets[0].input_file, file_by_input.values())]
    elif kind in ("methylation", "expression") and any(_UUID.match(input_file.sample or "") for input_file in inputs):
        notify("The file names are GDC UUIDs. To map them to sample barcodes, pass the GDC sample sheet with --sheet.")
    if manifests:
        _verify_checksums(inputs, manifests)
    return inputs, outputs


def _find_table_suffix(file: GdcFile, kind: str) -> str | None:
    """The key in `_DATA_TYPES` of the file's data type, or None if it is not of `kind`."""
    suffixes = (suffix for suffix, pattern in _DATA_TYPES[kind].items() if re.search(pattern, file.data_type, re.I))
    return next(suffixes, None) if file.data_type else ""


def _separate_data_types(file_by_input: dict[Input, GdcFile], kind: str) -> None:
    suffixes = {input_file: _find_table_suffix(file, kind) or "" for input_file, file in file_by_input.items()}
    first = next(suffix for suffix in _DATA_TYPES[kind] if suffix in suffixes.values())
    for input_file, suffix in suffixes.items():
        input_file.table_suffix = "" if suffix == first else suffix


def _find_metadata_files(
    inputs: list[Input], option_path: Path | None, layout: ColumnLayout, options: Options
) -> list[Table]:
    """The tables that match `layout`, among `inputs` or at `option_path`."""
    pattern = rb"(?i)file.name.*case.id" if layout is SHEET else rb"(?i)filename\W+md5"
    among_inputs = [input_file for input_file in inputs if re.search(pattern, input_file.head[:1024])]
    candidates = among_inputs + (
        gather_inputs(option_path) if isinstance(option_path, Path) and option_path.is_file() else []
    )
    tables = (
        open_table(input_file, options, layout.matches_header)
        for input_file in candidates
        if input_file in among_inputs or _is_metadata_file(input_file, pattern)
    )
    return [table for table in tables if layout.matches_header(table.names)]


def _is_metadata_file(input_file: Input, pattern: bytes) -> bool:
    return input_file.head.startswith(b"PK") or re.search(pattern, input_file.head) is not None


def _rename_replicates(files: list[GdcFile]) -> list[GdcFile]:
    """Append .2, .3, ... to the sample id of each further file of one sample and data type, in file id order."""
    seen: Counter[tuple[str | None, ...]] = Counter()
    renamed = []
    for file in sorted(files, key=lambda file: file.file_id):
        sample, *others = file.samples
        key = sample["sample_id"], file.data_type, file.file_name[-8:] if file.file_name.endswith(".idat") else ""
        seen[key] += 1
        if seen[key] > 1:
            name = str(sample["sample_id"])
            sample = {
                **sample,
                "sample_id": f"{name}.{seen[key]}",
                "canonical_id": None if parse_barcode(name) else name,
            }
        renamed.append(replace(file, samples=[sample, *others]))
    return renamed


def _match_inputs(inputs: list[Input], files: list[GdcFile], all_names: set[str], sheet: str) -> dict[Input, GdcFile]:
    by_name = {file.file_name.removesuffix(".gz"): file for file in files}
    by_id_and_name = {(file.file_id, file.file_name): file for file in files}
    file_by_input, unlisted = {}, []
    for input_file in inputs:
        path = input_file.path or Path(input_file.name)
        if file := by_id_and_name.get((path.parent.name, path.name)) or by_name.get(path.name.removesuffix(".gz")):
            input_file.sample, input_file.has_explicit_sample, file_by_input[input_file] = (
                file.samples[0]["sample_id"],
                True,
                file,
            )
        elif path.name not in all_names and path.name != "annotations.txt":
            unlisted.append(input_file)
    if not file_by_input or not all(input_file.from_directory for input_file in unlisted):
        names = format_list((input_file.name for input_file in unlisted or inputs), 3)
        raise EpiduckError(
            f"{sheet} lists no data of this kind in {names}. "
            "Check the kind, and that the sheet belongs to this download."
        )
    if unlisted:
        notify(
            f"Skipped {len(unlisted):,} files that {sheet} does not list: {format_list((g.name for g in unlisted), 3)}."
        )
    present_ids = {file.file_id for file in file_by_input.values()}
    if absent := [file.file_name for file in files if file.file_id not in present_ids]:
        notify(
            f"{len(absent):,} of the {len(files):,} files in {sheet} are missing from the inputs: "
            f"{format_list(absent, 3)}."
        )
    return file_by_input


def _verify_checksums(inputs: list[Input], manifests: list[Table]) -> None:
    checksums: dict[str, set[tuple[int, str]]] = {}
    for table in manifests:
        kinds = {"filename": TEXT, "size": INTEGER, "md5": TEXT}
        for row in table.read_all(
            {name: (table.find_column(name) or 0, kind) for name, kind in kinds.items()}
        ).to_pylist():
            checksums.setdefault(str(row["filename"]).rpartition("/")[2], set()).add(
                (row["size"], str(row["md5"]).lower())
            )
    files = {input_file: input_file.path for input_file in inputs if input_file.path}
    if unlisted := [input_file.name for input_file, path in files.items() if path.name not in checksums]:
        notify(f"{manifests[0].name} has no md5 sum for {len(unlisted):,} files: {format_list(unlisted, 3)}.")

    def is_intact(input_file: Input) -> bool:
        path = files[input_file]
        return (
            path.name not in checksums
            or (path.stat().st_size, input_file.compute_digest("md5")) in checksums[path.name]
        )

    if corrupt := [
        input_file.name
        for input_file, is_valid in zip(files, map_in_parallel(is_intact, files), strict=True)
        if not is_valid
    ]:
        raise EpiduckError(
            f"{format_list(corrupt, 3)}: the md5 sum does not match {manifests[0].name}. Download the file again."
        )
