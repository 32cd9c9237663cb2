"""Computation of β, intensities and detection p-values from an Infinium array's IDAT pair and manifest."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from epiduck.common.arrays import Floats, Ints, to_floats
from epiduck.common.messages import EpiduckError, notify
from epiduck.common.parallel import check_cancelled
from epiduck.genomics.assays import ASSAYS
from epiduck.ingest.formats.idat import Idat, read_idat
from epiduck.ingest.inputs import Input
from epiduck.ingest.options import Options
from epiduck.store.format.parts import Values
from epiduck.udfs.methylation import normalisation as methods
from epiduck.udfs.methylation.normalisation import GREEN, RED, TYPE_II, BeadIntensities, InfiniumLayout
lazy from epiduck.udfs.core.seeds import derive_seeds

# Early chips lack a few of a manifest's probes. Another array's manifest shares few addresses.
_MIN_PRESENT_FRACTION = 0.9
_DYE_CONTROLS = (("NORM_C", "NORM_G", "NORMALIZATION-GREEN"), ("NORM_A", "NORM_T", "NORMALIZATION-RED"))
_UNDETECTED_P, _MAX_UNDETECTED_FRACTION = 0.01, 0.05
# Intensities are written after all β values. This many arrays are cached until then; the others are recomputed.
_MAX_CACHED_ARRAYS = 32


@dataclass(frozen=True)
class ArrayDesign:
    """A manifest's probes, with `manifests.DESIGN_COLUMNS`, and its controls."""

    name: str
    probes: pa.Table
    controls: pa.Table | None


@dataclass(frozen=True)
class Chip:
    """The probes of a manifest that are present on one array type."""

    addresses: np.ndarray
    probes: pa.Table
    layout: InfiniumLayout

    @cached_property
    def swan_subset(self) -> np.ndarray:
        known = "n_cpg" in self.probes.column_names
        n_cpg = to_floats(self.probes["n_cpg"]) if known else np.full(len(self.probes), np.nan)
        # Seeded by a hash of each probe id, so the subset is the same for every sample and run.
        return methods.select_swan_subset(self.layout, n_cpg, derive_seeds(self.probes.select(["probe_id"]), 0))


class InfiniumReader:
    """Reads pairs of IDATs, each with the first manifest that matches its addresses."""

    def __init__(self, designs: Callable[[], Iterator[ArrayDesign]], options: Options) -> None:
        self._designs, self._options = designs, options
        self._chips: list[Chip] = []
        self._cache: dict[Input, tuple[pa.Table, Values]] = {}

    def iter_blocks(self, green: Input, red: Input, kind: str) -> Iterator[tuple[pa.Table, Values]]:
        """Lazily yield the array as a single-sample block of the assay `kind`."""
        check_cancelled()
        cached = self._cache.pop(green, None)
        probes, values = cached or self._read_pair(green, red, detect=kind == "methylation")
        if kind == "methylation" and len(self._cache) < _MAX_CACHED_ARRAYS:
            self._cache[green] = (
                probes,
                {name: values[name].astype(np.float32) for name in ASSAYS["intensities"].values},
            )
        yield probes, {name: column[:, None] for name, column in values.items() if name in ASSAYS[kind].values}

    def _read_pair(self, green: Input, red: Input, detect: bool) -> tuple[pa.Table, Values]:
        scans = read_idat(green), read_idat(red)
        _check_pair(green, red, *scans)
        chip = next(
            (cached_chip for cached_chip in self._chips if np.array_equal(cached_chip.addresses, scans[0].addresses)),
            None,
        )
        if chip is None:
            self._chips.append(chip := self._match_design(green, scans[0]))
        layout, channels = chip.layout, np.stack([scan.mean for scan in scans])
        if all(
            len(control_indices)
            and channels[channel, control_indices].sum() < channels[1 - channel, control_indices].sum()
            for channel, control_indices in enumerate(layout.dye)
        ):
            raise EpiduckError(
                f"{green.name} and {red.name} are swapped: each channel's controls are brighter in the other file."
            )
        try:
            methylated, unmethylated = self._normalise_signals(chip, channels)
        except EpiduckError as error:
            advice = "Pass a complete manifest, or its controls with --controls, or choose another --normalisation"
            raise EpiduckError(f"{green.name}: {error}. {advice}.") from None
        # An address with no beads was not measured, although the scanner writes 0.
        for scan in scans:
            if scan.n_beads is not None and not scan.n_beads.all():
                unmeasured = (scan.n_beads[layout.address_a] == 0) | (scan.n_beads[layout.address_b] == 0)
                methylated[unmeasured] = unmethylated[unmeasured] = np.nan
        values = {"methylated": methylated, "unmethylated": unmethylated}
        if detect:
            with np.errstate(invalid="ignore"):
                beta = methylated / (methylated + unmethylated + (self._options.beta_offset or 0))
            values |= self._add_detection(green, layout, channels, beta)
        return chip.probes.select(["probe_id"]), values

    def _normalise_signals(self, chip: Chip, channels: BeadIntensities) -> tuple[Floats, Floats]:
        layout, options = chip.layout, self._options
        method = options.normalisation or "noob"
        if method == "noob":
            return methods.extract_signals(layout, methods.normalise_noob(layout, channels))
        if method == "illumina":
            scaled = methods.normalise_illumina(layout, channels, options.dye_target, options.background_rank)
            return methods.extract_signals(layout, scaled)
        raw = methods.extract_signals(layout, channels)
        if method != "swan":
            return raw
        subset, background = chip.swan_subset, methods.estimate_swan_background(layout, channels)
        methylated, unmethylated = (
            methods.normalise_swan(intensities, layout.probe_type == TYPE_II, subset, background) for intensities in raw
        )
        return methylated, unmethylated

    def _add_detection(
        self, green: Input, layout: InfiniumLayout, channels: BeadIntensities, beta: Floats
    ) -> dict[str, Floats]:
        limit = self._options.max_detection_p
        if not len(layout.negative):
            if limit is not None:
                raise EpiduckError("--max-detection-p requires negative controls. Pass them with --controls.")
            return {"beta": beta}
        p_value = methods.compute_detection_p(layout, channels)
        if (undetected := np.mean(~(p_value <= _UNDETECTED_P))) > _MAX_UNDETECTED_FRACTION:
            notify(
                f"{green.name}: {undetected:.0%} of probes have a detection p above {_UNDETECTED_P}, "
                "so the array may have failed." + " Use --max-detection-p to exclude those values." * (limit is None)
            )
        return {"beta": beta if limit is None else np.where(p_value <= limit, beta, np.nan), "detection_p": p_value}

    def _match_design(self, green: Input, scan: Idat) -> Chip:
        tried = []
        for design in self._designs():
            probes = design.probes
            if probes["address_a"].null_count:
                probes = probes.filter(probes["address_a"].is_valid())
            controls = design.controls or pa.table(
                {"address": pa.nulls(0, pa.int64()), "type": pa.nulls(0, pa.string())}
            )
            is_type_i = np.asarray(probes["address_b"].is_valid())
            a, second, control = _locate_addresses(
                scan, probes["address_a"], probes["address_b"].drop_null(), controls["address"]
            )
            b = a.copy()
            b[is_type_i] = second
            present = (a >= 0) & (b >= 0)
            if present.sum() < max(_MIN_PRESENT_FRACTION * len(present), 1):
                tried.append(f"{present.sum():,} of the {len(present):,} probes of {design.name}")
                continue
            is_red = np.asarray(pc.equal(probes["colour"].cast(pa.string()), "red").fill_null(False))
            kind = np.where(is_type_i, np.where(is_red, RED, GREEN), TYPE_II).astype(np.int8)
            if not present.all():
                notify(f"{(~present).sum():,} probes of {design.name} are not on arrays like {green.name}.")
                probes, a, b, kind = probes.filter(present), a[present], b[present], kind[present]
            if len(probes) + is_type_i.sum() < len(scan.addresses) / 2:
                notify(f"{design.name} lists fewer than half of the array's addresses; normalisation uses only those.")
            types = np.array([str(name).upper() for name in controls["type"].to_pylist()], str)
            negative, *dye = (
                control[np.isin(types, names) & (control >= 0)] for names in (["NEGATIVE"], *_DYE_CONTROLS)
            )
            if not len(negative):
                notify(f"{design.name} lists no negative controls, so there is no detection_p. See --controls.")
            is_snp = np.asarray(pc.starts_with(probes["probe_id"], "rs").fill_null(False))
            layout = InfiniumLayout(len(scan.addresses), a, b, kind, is_snp, negative, (dye[GREEN], dye[RED]))
            return Chip(scan.addresses, probes, layout)
        if not tried:
            raise EpiduckError(
                "IDAT files require the array's manifest. Pass it with --manifest, or ingest it as probes first."
            )
        raise EpiduckError(
            f"{green.name}, with {len(scan.addresses):,} addresses, contains only {' and '.join(tried)}. "
            "Pass the manifest of this array type with --manifest."
        )


def _locate_addresses(scan: Idat, *address_columns: pa.ChunkedArray) -> list[Ints]:
    """For each column, the index in `scan` of each address, or -1 if it is absent."""
    addresses = np.concatenate([np.asarray(column.cast(pa.int64()).fill_null(-1)) for column in address_columns])
    # Searching in ascending order is cache-friendly, and several times faster than a hash table.
    # Each address's index is packed into the low bits, because sort is faster than argsort.
    packed = np.sort(addresses.clip(-1, 2**31 - 1) << 32 | np.arange(len(addresses)))
    ascending, scan_order = (packed >> 32).astype(np.int32), np.argsort(scan.addresses, kind="stable")
    scan_indices = scan_order[np.searchsorted(scan.addresses[scan_order][:-1], ascending)]
    indices = np.empty(len(addresses), np.int64)
    indices[packed & 0xFFFFFFFF] = np.where(scan.addresses[scan_indices] == ascending, scan_indices, -1)
    return np.split(indices, np.cumsum([len(column) for column in address_columns])[:-1])


def _check_pair(green: Input, red: Input, one: Idat, other: Idat) -> None:
    pair = f"{green.name} and {red.name}"
    if (one.barcode, one.position) != (other.barcode, other.position):
        raise EpiduckError(
            f"{pair} are scans of different arrays, {one.barcode}_{one.position} and {other.barcode}_{other.position}."
        )
    if not np.array_equal(one.addresses, other.addresses):
        raise EpiduckError(f"{pair} list different addresses, so one is corrupt or they are not a pair.")
    if np.array_equal(one.mean, other.mean):
        raise EpiduckError(f"{pair} have identical intensities, so one is a copy of the other, or the scan is blank.")
