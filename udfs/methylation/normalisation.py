"""From one Infinium array's bead intensities to methylated and unmethylated signal.

Each method uses only that array, so a sample's values never depend on which others are loaded.
Intensities are 16-bit integers: robust statistics are computed from their histogram, and corrections are tables
with an entry for every possible intensity.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from scipy import special

from epiduck.common.arrays import Bools, Floats, Ints
from epiduck.common.messages import EpiduckError

BeadIntensities = NDArray[np.uint16]

GREEN, RED = 0, 1
TYPE_II = 2
_INTENSITY_VALUES = np.arange(2.0**16)
_MAD_TO_SD = 1.4826


@dataclass(frozen=True)
class InfiniumLayout:
    """Indices of probes and controls into an array's addresses. A type II probe's two addresses are equal."""

    n_addresses: int
    address_a: Ints
    address_b: Ints
    # GREEN or RED for type I probes, else TYPE_II.
    probe_type: NDArray[np.int8]
    # SNP probes are corrected like the others, but take no part in fitting.
    is_snp: Bools
    negative: Ints
    # The normalisation controls of the green and of the red channel.
    dye: tuple[Ints, Ints]

    @cached_property
    def methylated(self) -> Ints:
        """Indices into the concatenated green and red intensities."""
        return np.asarray(self.address_b + self.n_addresses * (self.probe_type == RED))

    @cached_property
    def unmethylated(self) -> Ints:
        return np.asarray(self.address_a + self.n_addresses * (self.probe_type != GREEN))

    @cached_property
    def addresses_by_type(self) -> list[Ints]:
        """The addresses of the green type I, the red type I and the type II probes."""
        probes_by_type = [np.flatnonzero((self.probe_type == kind) & ~self.is_snp) for kind in (GREEN, RED, TYPE_II)]
        return [
            *(np.concatenate([self.address_a[indices], self.address_b[indices]]) for indices in probes_by_type[:2]),
            self.address_a[probes_by_type[2]],
        ]


def extract_signals(layout: InfiniumLayout, channels: NDArray[Any]) -> tuple[Floats, Floats]:
    """Each probe's methylated and unmethylated value, from channels × addresses."""
    flat = channels.ravel()
    return flat[layout.methylated].astype(float, copy=False), flat[layout.unmethylated].astype(float, copy=False)


def compute_detection_p(layout: InfiniumLayout, channels: BeadIntensities) -> Floats:
    """The probability of a total signal this high from background alone, as in minfi's detectionP."""
    green, red = (
        _Histogram.from_intensities(channel[layout.negative]).compute_median_and_mad() for channel in channels
    )
    mean, sd = (np.array([2 * g, 2 * r, g + r])[layout.probe_type] for g, r in zip(green, red, strict=True))
    methylated, unmethylated = extract_signals(layout, channels)
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.asarray(special.ndtr((mean - methylated - unmethylated) / sd))


def normalise_noob(layout: InfiniumLayout, channels: BeadIntensities) -> Floats:
    """Normal-exponential background correction from out-of-band probes, then red scaled to green (Triche 2013)."""
    tables = []
    for colour, channel in enumerate(channels):
        in_band = np.concatenate(
            [channel[layout.addresses_by_type[colour]], channel[layout.addresses_by_type[TYPE_II]]]
        )
        mu, sigma = _Histogram.from_intensities(channel[layout.addresses_by_type[1 - colour]]).estimate_huber()
        if not sigma > 0:
            raise EpiduckError("noob needs type I probes of both colours whose background varies")
        alpha = max(_Histogram.from_intensities(np.maximum(in_band, 1)).estimate_huber()[0] - mu, 10)
        z = (np.maximum(_INTENSITY_VALUES, 1) - mu) / sigma - sigma / alpha
        # φ(z)/Φ(z) through the scaled erfc, which is accurate far into the lower tail.
        tables.append(sigma * (z + np.sqrt(2 / np.pi) / special.erfcx(-z / np.sqrt(2))) + 15)
    corrected = np.stack([table[channel] for table, channel in zip(tables, channels, strict=True)])
    # Type I probes read both alleles in one colour, so an array of these alone has no dye bias in β.
    if len(layout.addresses_by_type[TYPE_II]) or all(map(len, layout.dye)):
        green, red = _average_dye_controls(layout, corrected)
        corrected[RED] *= green / red
    return corrected


def normalise_illumina(
    layout: InfiniumLayout, channels: BeadIntensities, target: float | None, background_rank: int | None
) -> Floats:
    """Scale both channels' normalisation controls to `target`, then subtract a low negative control.

    Without a target the array keeps its own mean level; β does not depend on it. Illumina subtracts the 31st
    smallest of the 450K's 600 negative controls. The 27K has only 32, so there the default is their 5th percentile.
    """
    levels = _average_dye_controls(layout, channels)
    scaled = channels * ((target or levels.mean()) / levels)[:, None]
    n_negative = len(layout.negative)
    rank = background_rank or (31 if n_negative >= 200 else -(-n_negative // 20))
    if not 0 < rank <= n_negative:
        raise EpiduckError(f"the background needs {max(rank, 1)} negative controls, and there are {n_negative}")
    background = np.sort(scaled[:, layout.negative], axis=1)[:, rank - 1 : rank]
    return np.asarray(np.maximum(scaled - background, 0))


def select_swan_subset(layout: InfiniumLayout, n_cpg: Floats, priority: NDArray[Any]) -> Bools:
    """Equally many probes of each design with 1, 2 and 3 CpGs in their body: those of lowest `priority`."""
    classes = [
        np.flatnonzero(((layout.probe_type == TYPE_II) == is_type_ii) & (n_cpg == count) & ~layout.is_snp)
        for is_type_ii in (False, True)
        for count in (1, 2, 3)
    ]
    size = min(map(len, classes))
    if not size:
        raise EpiduckError(
            "SWAN needs probes of types I and II with 1, 2 and 3 CpGs, counted from the manifest's probe sequences"
        )
    subset = np.zeros(len(n_cpg), bool)
    for members in classes:
        subset[members[np.argsort(priority[members], kind="stable")[:size]]] = True
    return subset


def estimate_swan_background(layout: InfiniumLayout, channels: BeadIntensities) -> float:
    if not len(layout.negative):
        raise EpiduckError("SWAN needs negative controls")
    return float(np.median(channels[:, layout.negative], axis=1).mean())


def normalise_swan(raw: Floats, is_type_ii: Bools, subset: Bools, background: float) -> Floats:
    """Give both probe designs the mean distribution of their subsets (Maksimovic 2012). For M or for U."""
    intensities = raw.astype(np.uint16)
    designs = (~is_type_ii, is_type_ii)
    knots = [np.sort(intensities[design & subset]) for design in designs]
    target = np.mean(knots, axis=0)
    normalised = np.empty(len(raw))
    for design, design_knots in zip(designs, knots, strict=True):
        counts = np.bincount(intensities[design], minlength=len(_INTENSITY_VALUES))
        ranks = np.cumsum(counts) - counts / 2
        table = np.interp(ranks, ranks[design_knots], target)
        table[: design_knots[0]] = target[0] + (_INTENSITY_VALUES - design_knots[0])[: design_knots[0]]
        table[int(design_knots[-1]) + 1 :] = (
            target[-1] + (_INTENSITY_VALUES - design_knots[-1])[int(design_knots[-1]) + 1 :]
        )
        normalised[design] = np.where(table > 0, table, background)[intensities[design]]
    return normalised


def _average_dye_controls(layout: InfiniumLayout, channels: NDArray[Any]) -> Floats:
    if not all(map(len, layout.dye)):
        raise EpiduckError("dye correction needs the normalisation controls, which the manifest does not list")
    levels = np.array([channel[indices].mean() for channel, indices in zip(channels, layout.dye, strict=True)])
    if not levels.all():
        raise EpiduckError("the normalisation controls have no signal")
    return levels


@dataclass(frozen=True)
class _Histogram:
    values: Floats
    counts: Ints

    @classmethod
    def from_intensities(cls, intensities: BeadIntensities) -> Self:
        counts = np.bincount(intensities)
        values = np.flatnonzero(counts)
        return cls(values.astype(float), counts[values])

    def compute_median_and_mad(self) -> tuple[float, float]:
        if not len(self.values):
            return np.nan, np.nan
        median = self._compute_median(self.values)
        return median, _MAD_TO_SD * self._compute_median(np.abs(self.values - median))

    def estimate_huber(self) -> tuple[float, float]:
        """Huber's location with k = 1.5 and the scale fixed at the MAD, and that scale."""
        location, scale = self.compute_median_and_mad()
        while scale > 0:
            clipped = np.clip(self.values, location - 1.5 * scale, location + 1.5 * scale)
            new_location = float((clipped * self.counts).sum() / self.counts.sum())
            # MASS::huber, which minfi calls, stops here and keeps the earlier estimate.
            if abs(new_location - location) < 1e-6 * scale:
                break
            location = new_location
        return location, scale

    def _compute_median(self, values: Floats) -> float:
        order = np.argsort(values, kind="stable")
        cumulative_counts = np.cumsum(self.counts[order])
        return float(
            values[
                order[
                    np.searchsorted(
                        cumulative_counts, [(cumulative_counts[-1] + 1) // 2, cumulative_counts[-1] // 2 + 1]
                    )
                ]
            ].mean()
        )
