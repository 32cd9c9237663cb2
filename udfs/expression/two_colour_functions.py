"""Two-colour arrays, from a table of spots."""

from dataclasses import dataclass
from typing import Annotated, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from epiduck.common.arrays import Columns, Floats, to_floats
from epiduck.common.messages import EpiduckError
from epiduck.common.parallel import parallel_map
from epiduck.genomics.sheets import get_column, has_column
from epiduck.udfs.core import Range, rows, table_function
lazy from epiduck.udfs.expression import normexp, two_colour
lazy from epiduck.udfs.expression.normexp import fit_normexp
lazy from epiduck.udfs.stats.regression.lowess import fit_lowess

SPOTS_LABEL = "The table of spots"
CHANNELS = ("red", "green")
REQUIRED_COLUMNS = ("sample_id", "spot", "red", "green", "red_background", "green_background")
MIN_SPOTS = 10


@dataclass(frozen=True)
class SpotIntensities:
    """Spot intensities, sorted by array and spot number."""

    sample_id: pa.Array
    spot: pa.Array
    slice_by_array: dict[str, slice]
    # Red and green by spots.
    intensity: Floats

    @classmethod
    def from_table(cls, table: pa.Table, subtract: bool) -> SpotIntensities:
        if missing_columns := [
            name for name in REQUIRED_COLUMNS[: 6 if subtract else 4] if not has_column(table, name)
        ]:
            hint = " Without backgrounds, pass background := 'none'." if "background" in missing_columns[0] else ""
            raise EpiduckError(
                f"{SPOTS_LABEL} has no column {missing_columns[0]}. "
                f"Required columns: {', '.join(REQUIRED_COLUMNS)}.{hint}"
            )
        ids, spot = get_column(table, "sample_id").cast(pa.string()), get_column(table, "spot")
        if not len(table) or ids.null_count or spot.null_count or not pa.types.is_integer(spot.type):
            raise EpiduckError(
                f"{SPOTS_LABEL} must be non-empty, with a non-NULL sample_id and integer spot in each row."
            )
        names = ids.unique().sort()
        array, spot_number = pc.index_in(ids, names).to_numpy().astype(np.int64), spot.to_numpy()
        order = np.lexsort((spot_number, array))
        array, spot_number = array[order], spot_number[order]
        for index in np.flatnonzero((np.diff(array) == 0) & (np.diff(spot_number) == 0))[:1]:
            raise EpiduckError(
                f"{SPOTS_LABEL} has spot {spot_number[index]} of {names[array[index]]} twice; remove the duplicate."
            )
        intensity = np.array([to_floats(get_column(table, name)) for name in CHANNELS])
        if subtract:
            intensity -= [to_floats(get_column(table, f"{name}_background")) for name in CHANNELS]
        intensity[np.isinf(intensity)] = np.nan
        boundaries = np.searchsorted(array, np.arange(len(names) + 1))
        arrays = {name: slice(boundaries[index], boundaries[index + 1]) for index, name in enumerate(names.to_pylist())}
        return cls(names.take(array), pa.array(spot_number), arrays, intensity.take(order, axis=1))


@table_function("expression", "sample_id VARCHAR, channel VARCHAR, mu DOUBLE, sigma DOUBLE, alpha DOUBLE")
def normexp_parameters(spots: pa.Table = rows("spots", columns=REQUIRED_COLUMNS)) -> Columns:
    """The normexp fit to foreground minus background of two-colour arrays. One row per array and channel.

    The noise is normal, with mean `mu` and standard deviation `sigma`; the signal is exponential, with mean `alpha`.

    Arguments:
        spots: as in normalise_two_colour()

    Paper: Silver et al. 2009

    Example:
        FROM normexp_parameters('spots');
    """
    intensities = SpotIntensities.from_table(spots, subtract=True)
    channels = [
        channel
        for array_slice in intensities.slice_by_array.values()
        for channel in intensities.intensity[:, array_slice]
    ]
    mu, sigma, alpha = np.array(list(parallel_map(fit_normexp, channels, "Fitting normexp"))).T
    names = {
        "sample_id": np.repeat(list(intensities.slice_by_array), 2),
        "channel": CHANNELS * len(intensities.slice_by_array),
    }
    return names | {"mu": mu, "sigma": sigma, "alpha": alpha}


@table_function(
    "expression", "sample_id VARCHAR, spot BIGINT, m DOUBLE, a DOUBLE, red_corrected DOUBLE, green_corrected DOUBLE"
)
def normalise_two_colour(
    spots: pa.Table = rows("spots", columns=REQUIRED_COLUMNS),
    *,
    background: Literal["normexp", "subtract", "none"] = "normexp",
    within_arrays: Literal["loess", "none"] = "loess",
    between_arrays: Literal["quantile", "none"] = "quantile",
    offset: Annotated[float, Range(0)] = 0.0,
    span: Annotated[float, Range(0, 1, low_included=False)] = 0.3,
) -> Columns:
    """Correct the background of two-colour arrays, and normalise within and between them, as limma. One row per spot.

    `m` is log2(red / green) and `a` the mean log2 intensity, after every step. They are NULL where a channel is
    missing or not positive.

    Arguments:
        spots: a table of sample_id, spot (a number), red, green, red_background and green_background
        background: 'normexp' (the expected signal, given foreground minus background), 'subtract' or 'none'
        within_arrays: 'loess' subtracts each array's trend of M on A from M
        between_arrays: 'quantile' gives all red and green channels one distribution
        offset: added to the corrected intensities, to stabilise the ratios of low-intensity spots
        span: the fraction of an array's spots in each local fit

    Paper: Larsen et al. 2013; Silver et al. 2009

    Example:
        SELECT sample_id, median(m), stddev(m) FROM normalise_two_colour('spots') GROUP BY ALL ORDER BY ALL;
    """
    intensities = SpotIntensities.from_table(spots, subtract=background != "none")

    def normalise_array(item: tuple[str, Floats]) -> tuple[Floats, Floats]:
        name, intensity = item
        if background == "normexp":
            intensity = np.array([normexp.compute_expected_signal(x, *normexp.fit_normexp(x)) for x in intensity])
        intensity = intensity + offset
        usable = (intensity > 0).all(axis=0)
        if usable.sum() < MIN_SPOTS:
            raise EpiduckError(
                f"Array {name} has under {MIN_SPOTS} spots with positive intensity in both channels; exclude it."
            )
        logs = np.log2(np.where(usable, intensity, np.nan))
        if within_arrays == "loess":
            red, green = logs[:, usable]
            logs[:, usable] -= np.outer([0.5, -0.5], fit_lowess((red + green) / 2, red - green, span))
        return intensity, logs

    items = [(name, intensities.intensity[:, array_slice]) for name, array_slice in intensities.slice_by_array.items()]
    corrected, logs = zip(*parallel_map(normalise_array, items, "Normalising arrays"), strict=True)
    if between_arrays == "quantile":
        n_quantiles = max(array.shape[1] for array in logs)
        target = np.mean([two_colour.compute_quantiles(x, n_quantiles) for array in logs for x in array], axis=0)
        logs = tuple(parallel_map(lambda array: [two_colour.map_to_quantiles(x, target) for x in array], logs))
    (red, green), (red_corrected, green_corrected) = np.hstack(logs), np.hstack(corrected)
    return {
        "sample_id": intensities.sample_id,
        "spot": intensities.spot,
        "m": red - green,
        "a": (red + green) / 2,
        "red_corrected": red_corrected,
        "green_corrected": green_corrected,
    }
