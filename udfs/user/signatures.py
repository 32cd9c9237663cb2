"""The SQL parameters of a user's function, from its Python signature."""

import inspect
from collections.abc import Callable, Collection
from typing import Any, get_origin

import numpy as np
import pyarrow as pa

from epiduck.common.messages import EpiduckError
from epiduck.common.quoting import quote_identifier
from epiduck.udfs.core.parameters import REQUIRED, Parameter, rows


class UntypedColumn(Parameter):
    """A column that keeps the SQL type that the query gives it."""

    def format_expression(self, once: bool) -> str:
        return quote_identifier(self.name)


def list_parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    try:
        parameters = list(inspect.signature(function, eval_str=True).parameters.values())
    except NameError as error:
        raise EpiduckError(f"{function.__name__} has an annotation that cannot be evaluated: {error}.") from None
    for parameter in parameters:
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise EpiduckError(f"{function.__name__}: SQL passes arguments by name, so {parameter} is not supported.")
    return parameters


def is_numpy(parameter: inspect.Parameter) -> bool:
    return np.ndarray in (parameter.annotation, get_origin(parameter.annotation)) or (
        get_origin(parameter.annotation) is np.typing.NDArray
    )


def is_data_frame(parameter: inspect.Parameter) -> bool:
    return getattr(parameter.annotation, "__name__", "") == "DataFrame"


def is_array(parameter: inspect.Parameter) -> bool:
    """Whether `parameter` takes an array: it is annotated as one, or has neither an annotation nor a default."""
    is_plain = parameter.annotation is parameter.empty and parameter.default is REQUIRED
    return is_plain or is_numpy(parameter) or parameter.annotation in (pa.Array, pa.ChunkedArray)


def convert_parameter(function_name: str, parameter: inspect.Parameter, reserved: Collection[str] = ()) -> Parameter:
    """An option, a relation or a typed column. Without an annotation, the default's type is the type."""
    name, annotation, default = parameter.name, parameter.annotation, parameter.default
    if name in reserved:
        raise EpiduckError(f"{function_name}: epiduck adds the argument {name} itself. Rename the parameter.")
    if annotation in (pa.Table, pa.Table | None) or is_data_frame(parameter):
        return Parameter(name, default, relation=rows(default))
    try:
        return Parameter.from_annotation(name, type(default) if annotation is parameter.empty else annotation, default)
    except KeyError, IndexError, TypeError, ValueError:
        raise EpiduckError(
            f"{function_name}: the parameter {parameter} has no SQL type. Annotate it as str, float, int, bool, "
            "Literal[…], a list of one of those, or pyarrow.Table."
        ) from None
