"""The sample sheet: its columns, and the rows at a level of a factor."""

from collections.abc import Sequence
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from epiduck.common.arrays import Bools, make_contiguous
from epiduck.common.messages import EpiduckError, format_list
from epiduck.genomics.sex import parse_sheet_sexes
from epiduck.genomics.tissues import classify_tumour, select_tumours


def get_column(table: pa.Table, name: str, table_name: str = "The sheet") -> pa.Array:
    """A column by its name in any letter case, or an error that lists the columns."""
    for candidate in table.column_names:
        if candidate.lower() == name.lower():
            return make_contiguous(table[candidate])
    raise EpiduckError(f"{table_name} has no column {name!r}. Its columns are: {format_list(table.column_names, 40)}.")


def has_column(table: pa.Table, name: str) -> bool:
    return name.lower() in map(str.lower, table.column_names)


def get_labels(sheet: pa.Table, *names: str) -> list[str | None]:
    """Each row's text in the first of the columns `names` that exists and is not NULL there."""
    columns = [get_column(sheet, name).cast(pa.string()) for name in names if has_column(sheet, name)]
    return pc.coalesce(*columns).to_pylist() if columns else [None] * len(sheet)


def align_labels(sheet: pa.Table, labels: Sequence[str | None], samples: Sequence[str]) -> list[str | None]:
    """Reorder `labels`, which has one value per row of `sheet`, to `samples`. A sample with no row gets None."""
    label_by_sample = dict(zip(get_labels(sheet, "sample_id"), labels, strict=True))
    return [label_by_sample.get(sample) for sample in samples]


def get_sexes(sheet: pa.Table) -> list[str | None]:
    """'male', 'female' or None for each row, from the column `sex` or else `gender`."""
    return parse_sheet_sexes(get_labels(sheet, "sex", "gender"))


def get_sample_sexes(sheet: pa.Table, samples: Sequence[str]) -> NDArray[np.str_]:
    """'male', 'female' or the empty string for each of `samples`."""
    return np.array([sex or "" for sex in align_labels(sheet, get_sexes(sheet), samples)], str)


def find_tumours(sheet: pa.Table) -> Bools:
    """The rows that an analysis of tumours alone uses."""
    return select_tumours(get_labels(sheet, "tissue"))


def require_same_build(**builds: str | None) -> str | None:
    """The genome build that the named inputs share, if any is known."""
    known = {name: build for name, build in builds.items() if build is not None}
    if len(set(known.values())) > 1:
        descriptions = " but ".join(f"{name} is on {build}" for name, build in known.items())
        raise EpiduckError(f"Genome builds differ: {descriptions}. Lift one over, or use data of one build.")
    return next(iter(known.values()), None)


def normalise_level(value: object) -> str:
    """A level as it is compared: ignoring letter case, padding, 1 against 1.0, and tumor against tumour."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return str(value).strip().casefold().replace("tumor", "tumour")


def match_level(sheet: pa.Table, factor: str, level: str, exact: bool = False) -> Bools:
    """Which rows have `level` in the column `factor`, or an error that lists the levels.

    Unless `exact`, the tissue 'tumour' also matches every other label of a tumour, such as 'Primary Tumor'.
    """
    values = get_column(sheet, factor).to_pylist()
    name = str if exact else normalise_level
    matches = np.array([value is not None and name(value) == name(level) for value in values], bool)
    if not exact and is_tumour_level(factor, level):
        matches |= np.array([bool(classify_tumour(label)) for label in get_labels(sheet, factor)], bool)
    if not matches.any() and (number := _parse_number(level)) is not None:
        # Errors list a numeric level as 1.0, and a sheet's 0 and 1 may encode false and true.
        matches = np.array(
            [isinstance(value, int | float | Decimal) and float(value) == number for value in values], bool
        )
    if not matches.any():
        levels = sorted({str(value) for value in values if value is not None})
        raise EpiduckError(f"No sample has {factor} = {level!r}. Its values are: {format_list(levels, 20)}.")
    return matches


def is_tumour_level(factor: str, level: str) -> bool:
    return factor.casefold() == "tissue" and normalise_level(level) == "tumour"


def _parse_number(level: str) -> float | None:
    try:
        return float({"true": "1", "false": "0"}.get(normalise_level(level), level))
    except ValueError:
        return None
