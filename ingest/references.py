"""Public references that epiduck may not bundle, downloaded from their owners and kept in the cache."""

import csv
import shutil
import zipfile
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

lazy import pooch

from epiduck.common import settings
from epiduck.common.messages import EpiduckError, format_list
from epiduck.store.format.files import replace_atomically
lazy from epiduck.ingest.pipeline import ingest

TIMEOUT_SECONDS, RETRY_COUNT = 60, 2


def _extract_manifest(archive: Path, target: Path) -> None:
    """Illumina's archives contain release notes too. The manifest is the largest CSV, and its CRC is checked."""
    with zipfile.ZipFile(archive) as zip_file:
        tables = [member for member in zip_file.infolist() if member.filename.lower().endswith(".csv")]
        if not tables:
            raise zipfile.BadZipFile("it contains no CSV file")
        with zip_file.open(max(tables, key=lambda member: member.file_size)) as source, target.open("wb") as file:
            shutil.copyfileobj(source, file)


def _extract_centroids(model: Path, target: Path) -> None:
    """genefu keeps each centroid in a comment line, in the order of the genes below."""
    lines = model.read_text(encoding="utf-8").splitlines()
    centroid_lines = (line.removeprefix("# centroid.").split(":") for line in lines if line.startswith("# centroid."))
    centroids = {name: values.split() for name, values in centroid_lines}
    genes = [row["probe"] for row in csv.DictReader(line for line in lines if not line.startswith("#"))]
    with target.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([["gene", *centroids], *zip(genes, *centroids.values(), strict=True)])


@dataclass(frozen=True)
class DownloadableReference:
    description: str
    url: str
    terms: str
    kind: str
    table: str
    # None where the owner publishes no checksum and may revise the file.
    sha256: str | None = None
    # Turns the download into a CSV file that ingest reads.
    unpack: Callable[[Path, Path], None] | None = None


def _define_epidish_reference(name: str, description: str, sha256: str) -> DownloadableReference:
    url = (
        f"https://raw.githubusercontent.com/sjczheng/EpiDISH/1b9a3e7d5d0ab82e15ca3957fa2565cefce52fd0/data/{name}.m.rda"
    )
    terms = "Part of the R package EpiDISH, under the GPL, version 2. Cite EpiDISH when you use it."
    return DownloadableReference(f"EpiDISH cell types: {description}", url, terms, "table", "cell_reference", sha256)


def _define_illumina_reference(array: str, url: str) -> DownloadableReference:
    terms = "Illumina's product file, subject to the terms of use of Illumina's website. For research use only."
    unpack = _extract_manifest if url.endswith(".zip") else None
    return DownloadableReference(f"Illumina's {array} manifest", url, terms, "probes", "probes", unpack=unpack)


_PRODUCT_FILES = "https://webdata.illumina.com/downloads/productfiles"
REFERENCES = {
    "450k": _define_illumina_reference(
        "450K", f"{_PRODUCT_FILES}/humanmethylation450/humanmethylation450_15017482_v1-2.csv"
    ),
    "epic": _define_illumina_reference(
        "EPIC", f"{_PRODUCT_FILES}/methylationEPIC/infinium-methylationepic-v-1-0-b5-manifest-file-csv.zip"
    ),
    "epicv2": _define_illumina_reference(
        "EPIC v2",
        "https://support.illumina.com.cn/content/dam/illumina-support/documents/downloads/productfiles/"
        "methylationepic/InfiniumMethylationEPICv2.0ProductFiles(ZIPFormat).zip",
    ),
    "breast-cells": _define_epidish_reference(
        "centEpiFibFatIC",
        "epithelial, fibroblast, fat, immune",
        "c9ce6282368f4c2604998753bf619ea389bb13a7b5d58341a82614af144db6b8",
    ),
    "epithelial-cells": _define_epidish_reference(
        "centEpiFibIC",
        "epithelial, fibroblast, immune",
        "5bd51e4c9d8727d1cf443dbcb7709a42190a81904c7079c604f6e83a60fd63e1",
    ),
    "blood-cells": _define_epidish_reference(
        "centDHSbloodDMC", "7 of blood", "a24f37e87e15789da7103d57c186ca7e102998c8a9e564e2cf89093129f16e3b"
    ),
    "blood-12-cells": _define_epidish_reference(
        "cent12CT", "12 of blood, EPIC", "4a6bc14ab354242f9be49824366bbecba5ee851626880ee00a66c2c7ac47c469"
    ),
    "blood-12-cells-450k": _define_epidish_reference(
        "cent12CT450k", "12 of blood, 450K", "9bbf8979e3e4729c3777162ce31ca4938c8c6608b0a37f182995c7bffa84d555"
    ),
    "pam50": DownloadableReference(
        "PAM50 centroids, from the R package genefu",
        "https://raw.githubusercontent.com/bhklab/genefu/9c9b66d1ef22cbfda1df75b626d2dbc68fb9b25c/inst/extdata/pam50_model.csv",
        "genefu is under Artistic-2.0, but this file's header reserves all rights, and the method is patented "
        "(US 9,631,239; EP 2664679) and sold as Prosigna. Check that your use is allowed.",
        "table",
        "centroids",
        "a189eb07569ee25b9aebd189c466faab4e4886559bae97ee5ad8e72a3c0aba4e",
        _extract_centroids,
    ),
}


def get_reference(name: str) -> DownloadableReference:
    if name.lower() not in REFERENCES:
        raise EpiduckError(f"There is no reference {name}. Choose from: {format_list(REFERENCES, 20)}.")
    return REFERENCES[name.lower()]


def fetch_reference(reference: DownloadableReference, mirror: str | None = None) -> Path:
    """Download `reference` unless it is cached, and return an ingestible file. `mirror` is a base URL or directory."""
    name = reference.url.rpartition("/")[2]
    url = f"{mirror.rstrip('/')}/{name}" if mirror else reference.url
    path = settings.get_cache_directory() / "references" / name
    # If the owner publishes no checksum, the cache is valid only with the hash of a download that was parsed.
    parsed_hash = path.with_name(f"{name}.parsed.sha256")
    if not reference.sha256 and not (
        path.exists() and parsed_hash.exists() and parsed_hash.read_text() == pooch.file_hash(str(path))
    ):
        path.unlink(missing_ok=True)
    is_remote = url.lower().startswith(("http://", "https://"))

    def download_file(source: str, output_file: str, _: object) -> None:
        if is_remote:
            pooch.HTTPDownloader(timeout=TIMEOUT_SECONDS, chunk_size=2**20)(source, output_file, None)
        else:
            shutil.copyfile(
                Path.from_uri(source) if source.startswith("file:") else Path(source).expanduser(), output_file
            )
        digest = pooch.file_hash(output_file)
        if not reference.sha256:
            _check_parseable(reference, Path(output_file))
            parsed_hash.write_text(digest)
        elif digest != reference.sha256:
            raise ValueError(f"its SHA-256 is {digest}, not {reference.sha256}")

    pooch.get_logger().setLevel("WARNING")
    cache = pooch.Pooch(path.parent, "", {name: reference.sha256}, {name: url}, RETRY_COUNT if is_remote else 0)
    try:
        cache.fetch(name, downloader=download_file)
    except (OSError, ValueError) as error:
        raise EpiduckError(f"Could not download {url}: {error}. Retry, or pass --mirror.") from None
    if not reference.unpack:
        return path
    with replace_atomically(table := path.with_name(f"{path.stem}.table.csv")) as temporary_path:
        reference.unpack(path, temporary_path)
    return table


def _check_parseable(reference: DownloadableReference, download: Path) -> None:
    """Ingest `download` into a temporary store. pooch retries on ValueError, and then discards the file."""
    with TemporaryDirectory(dir=download.parent) as directory:
        table = Path(directory, "download.csv")
        try:
            (reference.unpack or shutil.copyfile)(download, table)
            ingest(Path(directory, "store"), reference.kind, table, table=reference.table)
        except (EpiduckError, zipfile.BadZipFile, zlib.error) as error:
            cause = str(error).replace(str(table), "the file").removesuffix(".")
            raise ValueError(f"the response is not {reference.description} ({cause})") from None
