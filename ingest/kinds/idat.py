"""Raw methylation arrays: pairing of IDAT files, and lookup of their manifest and sample ids."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from epiduck.common.messages import EpiduckError, format_list, notify
from epiduck.ingest.formats.manifests import DESIGN_COLUMNS, ProbeManifest, read_manifest
from epiduck.ingest.inputs import Input, gather_inputs
from epiduck.ingest.kinds.probes import get_controls_table_name
from epiduck.ingest.kinds.samples import read_sheets
from epiduck.ingest.options import Options
from epiduck.ingest.protocol import IngestRequest, ReaderOutput
from epiduck.ingest.tabular.cells import find_first, fold_name
from epiduck.store.engine import open_duckdb
from epiduck.store.format.manifest import Entry, make_entry_key
from epiduck.store.samples.identity import SheetIndex
from epiduck.store.write.sources import LongSource, WideSource
lazy from epiduck.ingest.formats.infinium import ArrayDesign, InfiniumReader

_CHANNEL = re.compile(r"(?i)(.+)[_.-](grn|red)\.idat(\.gz)?")
_SHEET = re.compile(r"(?i)(?![.~]).*sample[_ -]?sheet.*\.(csv|tsv|txt|xlsx?)(\.gz)?")
_LIMITS = {"beta_offset": (0, 1e5), "max_detection_p": (0, 1), "dye_target": (1, 1e6), "background_rank": (1, 1e5)}


def _is_idat(input_file: Input) -> bool:
    return input_file.path is not None and (
        ".idat" in input_file.path.name.lower() or input_file.head.startswith(b"IDAT")
    )


def _is_sheet(input_file: Input) -> bool:
    return input_file.path is not None and bool(_SHEET.fullmatch(input_file.path.name))


def _is_manifest(input_file: Input) -> bool:
    return re.search(rb"(?i)address_?a", input_file.head[:4096]) is not None


def is_idat_input(input_file: Input) -> bool:
    return _is_idat(input_file) or _is_sheet(input_file) or _is_manifest(input_file)


def read_idats(inputs: list[Input], request: IngestRequest) -> Iterator[ReaderOutput]:
    options = request.options
    for name, (low, high) in _LIMITS.items():
        if (value := getattr(options, name)) is not None and not low <= value <= high:
            raise EpiduckError(f"--{name.replace('_', '-')} is {value:g}, but must be from {low:g} to {high:g}.")
    pairs = _pair_channels([input_file for input_file in inputs if _is_idat(input_file)])
    others = [input_file for input_file in inputs if not _is_idat(input_file)]
    if not pairs:
        raise EpiduckError(f"There is no IDAT file among {format_list(input_file.name for input_file in inputs)}.")
    if options.sample and len(pairs) > 1:
        raise EpiduckError(f"--sample names one array, but there are {len(pairs):,}. Name them in a --sheet.")
    tables = {"methylation": request.table or "methylation"}
    tables["intensities"] = f"{request.table}_intensities" if tables["methylation"] != "methylation" else "intensities"
    stems = [stem for stem, _, _ in pairs]
    # Sample ids that --sample or a GDC sample sheet has already assigned.
    explicit_ids = {
        stem: str(candidate.sample)
        for stem, *files in pairs
        for candidate in reversed(files)
        if candidate.has_explicit_sample
    }
    sheets = (
        gather_inputs(options.sheet) if options.sheet else _find_sample_sheets(pairs, list(filter(_is_sheet, others)))
    )
    sample_by_stem: dict[str, str] = {}
    for sheet in () if explicit_ids else sheets:
        yield from _name_arrays(sheet, stems, sample_by_stem, request)
    if sample_by_stem and (unnamed := [stem for stem in stems if stem not in sample_by_stem]):
        notify(
            f"{len(unnamed):,} arrays are not in any sample sheet, so their file names are used as sample ids: "
            f"{format_list(unnamed, 4)}."
        )
    samples = list(
        map(
            explicit_ids.get,
            stems,
            _resolve_sample_ids(stems, sample_by_stem, tables["methylation"], request),
            strict=True,
        )
    )
    arrays = InfiniumReader(
        lambda: _iter_designs([candidate for candidate in others if not _is_sheet(candidate)], request), options
    )
    for kind, table in tables.items():
        for sample, (_, green, red) in zip(samples, pairs, strict=True):
            blocks = arrays.iter_blocks(green, red, kind)
            source = WideSource(name=green.name, samples=[sample], blocks=blocks, distinct=True)
            source.attributes["normalisation"] = _describe_normalisation(options)
            yield ReaderOutput(kind, source, table)


def _describe_normalisation(options: Options) -> str:
    """The method, with the settings that change its values."""
    method = {None: "noob", "raw": "none"}.get(options.normalisation, str(options.normalisation))
    names = ["beta_offset", *(["dye_target", "background_rank"] if method == "illumina" else [])]
    settings = [f"--{name.replace('_', '-')} {value:g}" for name in names if (value := getattr(options, name))]
    return method + f" ({', '.join(settings)})" * bool(settings)


def _pair_channels(inputs: list[Input]) -> list[tuple[str, Input, Input]]:
    """(stem, green file, red file) for each array. `inputs` needs to include only one file of a pair."""
    input_by_path = {input_file.path.absolute(): input_file for input_file in inputs if input_file.path}
    siblings = {path for directory in {path.parent for path in input_by_path} for path in directory.iterdir()}
    files: dict[tuple[Path, str], dict[str, Input]] = {}
    for path in [*sorted(input_by_path), *sorted(siblings - input_by_path.keys())]:
        if match := _CHANNEL.fullmatch(path.name):
            if path in input_by_path or (path.parent, match[1]) in files:
                channels = files.setdefault((path.parent, match[1]), {})
                channels.setdefault(match[2].lower(), input_by_path.get(path) or Input(str(path), path))
        elif path in input_by_path:
            raise EpiduckError(
                f"{input_by_path[path].name} has no colour channel in its name. "
                "The name must end in _Grn.idat or _Red.idat."
            )
    # GDC puts each file in a separate directory.
    unpaired: dict[str, tuple[Path, str]] = {}
    for key in [key for key, channels in files.items() if len(channels) < 2]:
        if files[first_key := unpaired.setdefault(key[1], key)].keys().isdisjoint(files[key]):
            files[first_key] |= files.pop(key)
    for (_, stem), channels in files.items():
        if len(channels) < 2:
            [(colour, single_file)] = channels.items()
            partner = f"{stem}_{'Red' if colour == 'grn' else 'Grn'}.idat"
            raise EpiduckError(
                f"{single_file.name} has no {partner} in its directory. An array requires the files of both channels."
            )
    return [(stem, channels["grn"], channels["red"]) for (_, stem), channels in files.items()]


def _find_sample_sheets(pairs: list[tuple[str, Input, Input]], sheets: list[Input]) -> list[Input]:
    if sheets:
        return sheets
    directories = {(stem, green.path.absolute().parent) for stem, green, _ in pairs if green.path}
    # Scanners write each chip's files to a subdirectory, named for the chip, of the sheet's directory.
    searched = {directory for _, directory in directories} | {
        f.parent for stem, f in directories if stem.startswith(f"{f.name}_")
    }
    paths = sorted(path for directory in searched for path in directory.iterdir() if _SHEET.fullmatch(path.name))
    return [Input(str(path), path, from_directory=True) for path in paths]


def _name_arrays(
    sheet: Input, stems: list[str], sample_by_stem: dict[str, str], request: IngestRequest
) -> Iterator[ReaderOutput]:
    """Add the arrays that `sheet` describes to `sample_by_stem`, and yield its rows if any array matches."""
    for output in read_sheets([sheet], replace(request, kind="samples", table=None)):
        assert isinstance(output.source, LongSource)
        batches = output.source.batches = list(output.source.batches)
        rows = pa.concat_tables(batches).to_pydict() if batches else {}
        columns = {fold_name(name): [cell and str(cell) for cell in cells] for name, cells in rows.items()}
        ids = [cell or "" for cell in columns.get("sampleid", [])]
        identities = SheetIndex(ids, columns).resolve_samples(stems)
        matched = {stem: identities[stem].rows[0] for stem in stems if identities[stem].rows}
        if not matched:
            fault = f"{sheet.name} describes none of the arrays {format_list(stems, 3)}"
            if not sheet.from_directory:
                raise EpiduckError(
                    f"{fault}. It requires Sentrix_ID and Sentrix_Position, or Basename, matching the file names."
                )
            notify(f"{fault}, and was skipped.")
            continue
        for stem, sample in matched.items():
            if sample_by_stem.setdefault(stem, sample) != sample:
                raise EpiduckError(
                    f"The sample sheets map {stem} to both {sample_by_stem[stem]} and {sample}. "
                    "Select one sheet with --sheet."
                )
        yield output


def _resolve_sample_ids(
    stems: list[str], sample_by_stem: dict[str, str], table: str, request: IngestRequest
) -> list[str]:
    """The sample id of each stem. An array that is already stored keeps its id, so it is never duplicated."""
    entry = request.change.get_entry(make_entry_key(table)) or Entry(table, "methylation")
    files = ((_CHANNEL.fullmatch(Path(origin.name).name), origin.samples) for origin in entry.origins)
    stored = {file[1]: samples[0] for file, samples in files if file and samples}
    array_counts = Counter(sample_by_stem.values())
    sample_by_stem = {
        stem: sample
        for stem, sample in sample_by_stem.items()
        if array_counts[sample] == 1 and stored.get(stem) != stem
    }
    return [sample_by_stem.get(stem) or stored.get(stem, stem) for stem in stems]


def _check_probe_ids(input_file: Input, manifest: ProbeManifest) -> None:
    assert manifest.probes is not None
    ids = manifest.probes["probe_id"].combine_chunks()
    # Fast path: sorting the hashes shows uniqueness in a third of the time of dictionary encoding.
    with open_duckdb() as db:
        hashes = np.sort(db.from_arrow(pa.table({"id": ids})).project("hash(id) AS h").fetchnumpy()["h"])
    if not ids.null_count and (hashes[1:] != hashes[:-1]).all():
        return
    # Dictionary indices follow first appearance, so they equal the row index up to the first duplicate.
    if (
        row := find_first(np.asarray(ids.dictionary_encode().indices.fill_null(-1)) != np.arange(len(ids)))
    ) is not None:
        fault = f"{ids[row]} is listed twice" if ids[row].is_valid else "the probe has no id"
        raise EpiduckError(f"{input_file.name}, {manifest.describe_row(row)}: {fault}. Correct or remove that line.")


def _iter_designs(among_inputs: list[Input], request: IngestRequest) -> Iterator[ArrayDesign]:
    """Yield the design from --manifest; without it, those of the stored probe tables, then of `among_inputs`."""
    options, change = request.options, request.change
    controls = read_manifest(gather_inputs(options.controls)[0], options).controls if options.controls else None
    if options.controls and not controls:
        raise EpiduckError(f"{options.controls} lists no controls. It requires the columns address and type.")
    # --manifest may instead be a GDC download's list of md5 sums.
    explicit_manifests = (
        [candidate for candidate in gather_inputs(options.manifest) if b"md5" not in candidate.head[:64]]
        if options.manifest
        else []
    )

    def read_entry(entry: Entry, columns: list[str]) -> pa.Table:
        return pa.concat_tables(pq.ParquetFile(change.locate_file(part.file)).read(columns) for part in entry.parts)

    for key in () if explicit_manifests else sorted({*change.base.entries, *change.updates}):
        entry = change.get_entry(key)
        if entry and entry.kind == "probes" and {*DESIGN_COLUMNS} <= {*entry.parts[0].columns}:
            controls_entry = change.get_entry(make_entry_key(get_controls_table_name(entry.name)))
            probes = read_entry(entry, [*DESIGN_COLUMNS, *["n_cpg"] * (options.normalisation == "swan")])
            yield ArrayDesign(
                f"the table {entry.name}",
                probes,
                controls or (controls_entry and read_entry(controls_entry, ["address", "type"])),
            )
    for input_file in explicit_manifests or among_inputs:
        manifest = read_manifest(input_file, options, design_only=True)
        if manifest.probes is not None and {*DESIGN_COLUMNS} <= {*manifest.probes.column_names}:
            _check_probe_ids(input_file, manifest)
            yield ArrayDesign(input_file.name, manifest.probes, controls or manifest.controls)
        elif explicit_manifests:
            raise EpiduckError(
                f"{input_file.name} lacks the probe address and colour columns: AddressA_ID, AddressB_ID and "
                "Color_Channel. Use the methylation array's own manifest."
            )
