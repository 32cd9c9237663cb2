"""The type of a sheet's column in a model: numeric or categorical."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from epiduck.common.arrays import Bools, Floats, Ints, to_floats
from epiduck.common.messages import EpiduckError, format_list
from epiduck.genomics.context import record_decision
from epiduck.genomics.sheets import get_column, normalise_level

# An integer covariate is categorical if it has at most this many values, with this many samples each on average.
MAX_INTEGER_LEVELS, MIN_SAMPLES_PER_LEVEL = 6, 3
_BATCH_NAME = re.compile(
    r"(?:\w+_)?(?:batch|plate|slide|chip|beadchip|array|sentrix|lane|flowcell|run|pool|lot|cent(?:er|re)|site|tss"
    r"|subject|patient|donor|individual|pair|family)(?:_?(?:id|no|nr|num|number|code|barcode|position))?_?\d*"
)
_MISSING_TEXT = re.compile(r"|n/?a|nan|null|'?--|\.|\[(?:not \w+|unknown|discrepancy)\]")
_NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?"
# A number with a unit, a bound or a decimal comma. Stages such as 2a and ranges such as 40-49 are levels.
_MEASUREMENT = re.compile(rf"[<>≤≥=~ ]*{_NUMBER}(?:,\d+)?(?![a-c]\d?$)(?:\s*[^\d\s.,-]\D*\d?)?")


@dataclass(frozen=True)
class CategoricalVariable:
    """The first level is the reference. `codes` indexes `levels`, with -1 for missing."""

    levels: list[str]
    codes: Ints

    def build_indicators(self) -> Floats:
        """Samples by levels, with NaN in the rows of missing values."""
        return np.where(self.codes[:, None] < 0, np.nan, self.codes[:, None] == np.arange(len(self.levels)))


def is_batch_name(name: str) -> bool:
    """Whether a column's name says that its values label batches or other groups, as with `Sample_Plate`."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|\W+", "_", name).strip("_").lower()
    is_measurement = re.search(r"(?:^|_)(?:n|num|age|days?|years?|per|of|at|in|to)_", words)
    return bool(_BATCH_NAME.fullmatch(words)) and not is_measurement


def is_continuous(variable: CategoricalVariable) -> bool:
    """Whether the levels are many distinct numbers."""
    return len(variable.levels) > MAX_INTEGER_LEVELS and all(re.fullmatch(_NUMBER, level) for level in variable.levels)


def find_missing(sheet: pa.Table, name: str) -> Bools:
    column = get_column(sheet, name)
    if _has_number_type(column):
        return np.isnan(to_floats(column))
    labels, indices = _encode_labels(column)
    return np.array([label is None for label in labels], bool)[indices]


def read_categories(sheet: pa.Table, name: str) -> CategoricalVariable:
    """Any column as levels, in ascending order. Labels that differ only in letter case or padding are one level."""
    labels, indices = _encode_labels(get_column(sheet, name))
    label_by_key = {normalise_level(label): label for label in sorted(set(filter(None, labels)), reverse=True)}
    keys = sorted(label_by_key)
    if all(re.fullmatch(_NUMBER, key) for key in keys):
        keys.sort(key=float)
    code_by_key = {key: code for code, key in enumerate(keys)}
    codes = [-1 if label is None else code_by_key[normalise_level(label)] for label in labels]
    return CategoricalVariable([label_by_key[key] for key in keys], np.array(codes, np.int64)[indices])


def read_numbers(sheet: pa.Table, name: str) -> Floats:
    """A column of numbers or booleans, also if stored as text, with NaN for missing."""
    column = get_column(sheet, name)
    if _has_number_type(column) or pa.types.is_boolean(column.type):
        return to_floats(column)
    if pa.types.is_date(column.type):
        return to_floats(column.cast(pa.date32()).cast(pa.int32()))
    labels, indices = _encode_labels(column)
    if invalid := sorted({label for label in labels if label and not re.fullmatch(_NUMBER, label.lower())}):
        raise EpiduckError(f"The sheet's column {name} must hold numbers, but has: {format_list(invalid, 4)}.")
    return np.array([float(label or "nan") for label in labels])[indices]


def read_variable(sheet: pa.Table, name: str, is_tested: bool = False) -> Floats | CategoricalVariable:
    """A column as a model uses it. Integers with few values are categorical, unless the column `is_tested`."""
    column, categories = get_column(sheet, name), read_categories(sheet, name)
    levels, n_present = categories.levels, int((categories.codes >= 0).sum())
    has_few_levels = len(levels) <= min(MAX_INTEGER_LEVELS, n_present / MIN_SAMPLES_PER_LEVEL)
    is_integer = all(re.fullmatch(r"[-+]?\d+", level) for level in levels)
    if _has_number_type(column) or all(re.fullmatch(_NUMBER, level.lower()) for level in levels):
        if is_integer and (is_batch_name(name) or (has_few_levels and len(levels) > 2 and not is_tested)):
            if len(levels) > 2:
                record_decision(f"{name} is categorical, with {len(levels):,} levels.")
            return categories
        return read_numbers(sheet, name)
    if has_few_levels or is_batch_name(name) or len(levels) <= 2:
        return categories
    if pa.types.is_date(column.type):
        return read_numbers(sheet, name)
    if 2 * sum(bool(_MEASUREMENT.fullmatch(level.lower())) for level in levels) > len(levels):
        examples = [level for level in levels if not re.fullmatch(_NUMBER, level.lower())]
        raise EpiduckError(
            f"The sheet's column {name} mixes numbers with text, as in {format_list(map(repr, examples[:3]))}. "
            f"Convert it to numbers. If its {len(levels):,} values are categories, write factor({name}) in a formula."
        )
    return categories


def build_covariate_columns(sheet: pa.Table, covariates: Sequence[str]) -> tuple[list[str], Floats]:
    """Names and columns for a regression. Categories become indicators against the first level; missing is NaN."""
    names: list[str] = []
    columns = [np.empty((len(sheet), 0))]
    for covariate in covariates:
        variable = read_variable(sheet, covariate)
        if isinstance(variable, CategoricalVariable):
            names += [f"{covariate}={level}" for level in variable.levels[1:]]
            columns.append(variable.build_indicators()[:, 1:])
        else:
            names.append(covariate)
            columns.append(variable[:, None])
    return names, np.hstack(columns)


def _has_number_type(column: pa.Array) -> bool:
    return any(test(column.type) for test in (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal))


def _encode_labels(column: pa.Array) -> tuple[list[str | None], Ints]:
    """The label of each distinct value, and each row's index into them."""
    if pa.types.is_nested(column.type) or pa.types.is_null(column.type) or pa.types.is_dictionary(column.type):
        return _read_labels(column), np.arange(len(column))
    encoded = column.dictionary_encode(null_encoding="encode")
    return _read_labels(encoded.dictionary), np.asarray(encoded.indices, np.int64)


def _read_labels(column: pa.Array) -> list[str | None]:
    values = column.to_pylist()
    if pa.types.is_floating(column.type) or pa.types.is_decimal(column.type):
        values = [None if value is None else normalise_level(float(value)) for value in values]
    elif pa.types.is_boolean(column.type):
        values = column.cast(pa.string()).to_pylist()
    labels = ("" if value is None else str(value).strip() for value in values)
    return [None if _MISSING_TEXT.fullmatch(label.lower()) else label for label in labels]
