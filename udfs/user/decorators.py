"""The decorators that declare a user's function. Each returns the function itself, which stays callable in Python."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

from epiduck.common.messages import EpiduckError
from epiduck.common.quoting import quote_identifier
from epiduck.genomics.assays import KEY_COLUMNS, VALUE_COLUMNS
from epiduck.udfs.core.connections import CONNECTION_KEY
from epiduck.udfs.core.declare import Function, Kind
from epiduck.udfs.core.parameters import Parameter, matrix, rows
from epiduck.udfs.user.adapters import FRAME_PARAMETERS, Adapter
from epiduck.udfs.user.results import ResultSchema
from epiduck.udfs.user.signatures import UntypedColumn, convert_parameter, is_array, list_parameters

TOPIC = "your functions"
# The attribute of a decorated function that holds its declaration.
DECLARATION_ATTRIBUTE = "__epiduck_declaration__"

type Decorator[F] = Callable[[F], F]


@dataclass(frozen=True)
class UserDeclaration(Function):
    sql_parameters: Sequence[Parameter] = field(default=())

    @cached_property
    def _declared_parameters(self) -> list[Parameter]:
        return list(self.sql_parameters)

    def build_macro(self) -> str:
        if self.kind != "aggregate" or not any(isinstance(p, UntypedColumn) for p in self.parameters):
            return super().build_macro()
        # The overload that takes lists needs the columns' types.
        head = ", ".join(p.format_declaration() for p in self.parameters)
        values = [("list({})" if p.is_column else "{}").format(p.format_expression(False)) for p in self.parameters]
        return f"{quote_identifier(self.name)}({head}) AS _udf_{self.name}({CONNECTION_KEY}, {', '.join(values)})"


def feature_function[F: Callable[..., Any]](columns: str) -> Decorator[F]:
    """Declare a SQL table function with one row per feature: its key, and then `columns` ("name TYPE, …").

    The first parameter receives a block of features × samples, as a NumPy array with NaN for missing. Parameters named
    `samples` and `features` receive the sheet and the block's keys as data frames, and one named after a column of the
    assay, such as `m_value` or `depth`, receives that column's block. Any other is an argument in SQL, beside `source`,
    `sheet` and `features`. Return a dict with an array for each column.
    """
    return lambda function: _declare_assay_function(function, columns, "feature")


def sample_function[F: Callable[..., Any]](columns: str) -> Decorator[F]:
    """Declare a SQL table function with one row per sample: `sample_id`, and then `columns` ("name TYPE, …").

    As `feature_function`, but the arrays hold one sample's values, `features` has every feature's key, and `samples`
    has the sample's one row. Return a dict with a value for each column.
    """
    return lambda function: _declare_assay_function(function, columns, "sample")


def scalar_function[F: Callable[..., Any]](returns: str) -> Decorator[F]:
    """Declare a SQL function of each row, with the SQL type `returns`.

    A parameter with no annotation and no default receives up to 2,048 rows as an Arrow array, and one annotated
    `np.ndarray` receives them as that. Return an Arrow or NumPy array of the same length, or a dict for a STRUCT.
    """
    return lambda function: _declare_column_function(function, returns, "scalar")


def aggregate_function[F: Callable[..., Any]](returns: str) -> Decorator[F]:
    """Declare a SQL aggregate, with the SQL type `returns`.

    The function is called once per group, with each column as a NumPy array in unspecified order. Rows with a NULL are
    skipped. Return one value, or a dict for a STRUCT.
    """
    return lambda function: _declare_column_function(function, returns, "aggregate")


def table_function[F: Callable[..., Any]](columns: str) -> Decorator[F]:
    """Declare a SQL table function that is called once, and returns `columns` ("name TYPE, …").

    A parameter annotated `pyarrow.Table` or `pandas.DataFrame` takes the name of a table, view or CTE in SQL, and
    receives its rows. Return an Arrow table, a data frame or a dict of arrays.
    """

    def declare_function(function: F) -> F:
        name, parameters, returns = function.__name__, list_parameters(function), f"STRUCT({columns})"
        adapter = Adapter(function, parameters, (), ResultSchema.parse(name, returns))
        sql_parameters = [convert_parameter(name, parameter) for parameter in parameters]
        return _attach_declaration(function, "table function", returns, adapter.compute_table, sql_parameters)

    return declare_function


def _declare_assay_function[F: Callable[..., Any]](function: F, columns: str, unit: Literal["feature", "sample"]) -> F:
    name, parameters = function.__name__, list_parameters(function)
    inputs = [parameter for parameter in parameters if parameter.name not in FRAME_PARAMETERS]
    if not inputs or not is_array(inputs[0]):
        raise EpiduckError(f"{name} needs a first parameter for the values, as in {name}(values: np.ndarray).")
    array_names = [inputs[0].name, *(p.name for p in inputs[1:] if p.name in VALUE_COLUMNS and is_array(p))]
    result = ResultSchema.parse(name, f"STRUCT({columns})")
    key_columns = KEY_COLUMNS if unit == "feature" else ["sample_id"]
    if repeated := [column for column in result.schema.names if column.lower() in key_columns]:
        raise EpiduckError(f"{name} declares the column {repeated[0]}, which epiduck adds as a key. Rename it.")
    sql_parameters = [
        *(convert_parameter(name, p, ("source", "sheet", "pedigree")) for p in inputs if p.name not in array_names),
        Parameter.from_annotation("source", None, matrix(None, "methylation")),
        Parameter.from_annotation("sheet", None, rows("samples")),
    ]
    adapter = Adapter(function, parameters, array_names, result)
    if unit == "feature":
        returns, body = f"STRUCT({columns})", adapter.map_features
    else:
        returns, body = f"STRUCT(sample_id VARCHAR, {columns})", adapter.map_samples
    return _attach_declaration(function, "table function", returns, body, sql_parameters, keyed=unit == "feature")


def _declare_column_function[F: Callable[..., Any]](function: F, returns: str, kind: Kind) -> F:
    name, parameters = function.__name__, list_parameters(function)
    sql_parameters = [UntypedColumn(p.name) if is_array(p) else convert_parameter(name, p) for p in parameters]
    if not sql_parameters or not sql_parameters[0].is_column:
        raise EpiduckError(f"{name} needs a column as its first parameter: no annotation, pa.Array or np.ndarray.")
    array_names = [parameter.name for parameter in sql_parameters if parameter.is_column]
    adapter = Adapter(function, parameters, array_names, ResultSchema.parse(name, returns))
    body = adapter.map_rows if kind == "scalar" else adapter.map_groups
    return _attach_declaration(function, kind, returns, body, sql_parameters)


def _attach_declaration[F: Callable[..., Any]](
    function: F, kind: Kind, returns: str, body: Callable[..., Any], parameters: list[Parameter], keyed: bool = False
) -> F:
    name = function.__name__.lower()
    if not (name.isascii() and name.isidentifier()) or name.startswith("_"):
        raise EpiduckError(f"{name} cannot be a SQL function's name. Start with a letter, and use a-z, 0-9 and _.")
    # SQL needs the required parameters first, which Python's keyword-only ones need not be.
    parameters.sort(key=lambda parameter: parameter.default is not inspect.Parameter.empty)
    setattr(function, DECLARATION_ATTRIBUTE, UserDeclaration(name, kind, TOPIC, returns, body, keyed, parameters))
    return function
