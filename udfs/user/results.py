"""Calling a user's code, and checking its result against the declared columns."""

import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import duckdb
import numpy as np
import pyarrow as pa

from epiduck.common.arrays import to_arrow
from epiduck.common.messages import EpiduckError, format_list
from epiduck.common.parallel import Cancelled


def format_user_error(error: BaseException) -> str:
    """The traceback without its first frame, which is epiduck's call of the user's code."""
    frames = error.__traceback__ and error.__traceback__.tb_next
    return "".join(traceback.format_exception(type(error), error, frames)).rstrip()


def call_user_code(
    function: Callable[..., Any], arguments: Mapping[str, Any], describe_input: Callable[[], str]
) -> Any:
    try:
        return function(**arguments)
    except Cancelled:
        raise
    except (Exception, SystemExit) as error:
        raise EpiduckError(f"{function.__name__} failed{describe_input()}:\n{format_user_error(error)}") from None


@dataclass(frozen=True)
class ResultSchema:
    """The declared columns of the function `name`. A function of one value has the one column `result`."""

    name: str
    schema: pa.Schema

    @classmethod
    def parse(cls, name: str, sql_type: str) -> ResultSchema:
        try:
            with duckdb.connect(config={"threads": 1}) as connection:
                query = f"SELECT NULL::{connection.sqltype(sql_type)} AS result"
                [field] = connection.sql(query).to_arrow_table().schema
        except duckdb.Error as error:
            raise EpiduckError(f"{name} declares the invalid type {sql_type!r}: {error}") from None
        return cls(name, pa.schema(list(field.type) if pa.types.is_struct(field.type) else [field]))

    def convert_columns(self, result: Any, row_count: int | None, unit: str = "row") -> pa.Table:
        """A result with one value per `unit`. With `row_count` None, the columns must only agree in length."""
        arrays = []
        for field, values in zip(self.schema, self._select_columns(result), strict=True):
            if np.isscalar(values) or not hasattr(values, "__len__") or getattr(values, "ndim", 1) == 0:
                raise EpiduckError(
                    f"{self.name} returned a single {type(values).__name__} for {field.name}, "
                    f"but must return an array of length one per {unit}."
                )
            row_count = len(values) if row_count is None else row_count
            if len(values) != row_count:
                raise EpiduckError(
                    f"{self.name} returned length {len(values):,} for {field.name}, "
                    f"but the expected length is {row_count:,}: one value per {unit}."
                )
            arrays.append(self._cast_values(field, values))
        return pa.Table.from_arrays(arrays, schema=self.schema)

    def convert_rows(self, results: list[Any]) -> pa.Table:
        """Results that are one row each. None is a row of NULL."""
        rows = [[None] * len(self.schema) if result is None else self._select_columns(result) for result in results]
        columns = [[_to_python(row[index]) for row in rows] for index in range(len(self.schema))]
        return pa.Table.from_arrays(list(map(self._cast_values, self.schema, columns, strict=True)), schema=self.schema)

    def _select_columns(self, result: Any) -> list[Any]:
        expected = self.schema.names
        if isinstance(result, pa.Table | pa.RecordBatch):
            names = result.column_names
        elif isinstance(result, Mapping) or hasattr(result, "columns"):
            names = list(result)
        elif len(expected) == 1:
            return [result]
        else:
            raise EpiduckError(f"{self.name} returned a {type(result).__name__}, but must return a dict of {expected}.")
        if set(names) != set(expected):
            raise EpiduckError(
                f"{self.name} returned the columns {format_list(names, 20)}, but declares {format_list(expected, 20)}."
            )
        return [result[name] for name in expected]

    def _cast_values(self, field: pa.Field, values: Any) -> pa.Array:
        try:
            array = to_arrow(values)
            # Arrow would parse text as a number, and take any number but 0 as true.
            is_text, is_boolean = pa.types.is_string, pa.types.is_boolean
            actual = pa.string() if pa.types.is_large_string(array.type) else array.type
            is_mismatch = (is_text(actual) and not is_text(field.type)) or (
                is_boolean(field.type) and not is_boolean(actual)
            )
            if is_mismatch and array.null_count < len(array):
                raise TypeError(f"its values have the type {array.type}")
            return array.cast(field.type)
        except (pa.ArrowException, TypeError, ValueError, OverflowError) as error:
            raise EpiduckError(
                f"{self.name} returned the wrong type for {field.name}, which is declared as {field.type}: {error}."
            ) from None


def _to_python(value: Any) -> Any:
    if isinstance(value, pa.Scalar):
        return value.as_py()
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value
