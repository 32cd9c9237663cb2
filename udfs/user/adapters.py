"""The bodies that run each kind of user's function. Each takes the arguments that a built-in function would."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from epiduck.common.arrays import Columns, Floats, flatten_lists, to_floats
from epiduck.common.messages import format_list
from epiduck.common.parallel import check_cancelled, parallel_map
from epiduck.genomics.assays import VALUE_COLUMNS
from epiduck.genomics.design import select_cohort
from epiduck.genomics.matrix import Matrix
from epiduck.udfs.user.results import ResultSchema, call_user_code
from epiduck.udfs.user.signatures import is_data_frame, is_numpy

# The parameters that receive data frames, in feature and sample functions.
FRAME_PARAMETERS = ("samples", "features")


@dataclass(frozen=True)
class Adapter:
    function: Callable[..., Any]
    parameters: Sequence[inspect.Parameter]
    # The parameters that receive arrays.
    array_names: Sequence[str]
    result: ResultSchema

    def map_features(self, source: Matrix, sheet: pa.Table, **options: Any) -> Columns:
        cohort = select_cohort(sheet, source)
        source = cohort.select_samples(source)
        samples = cohort.sheet.to_pandas() if self._has_parameter("samples") else None

        def process_block(rows: slice, *blocks: Floats) -> pa.Table:
            keys = source.features[rows]
            arguments = dict(zip(self.array_names, blocks, strict=True)) | options
            if samples is not None:
                arguments["samples"] = samples.copy(deep=False)
            if self._has_parameter("features"):
                arguments["features"] = keys.to_pandas()
            result = call_user_code(self.function, arguments, lambda: f" on {_describe_features(keys)}")
            return self.result.convert_columns(result, len(keys), "feature")

        table = self.result.schema.empty_table()
        if len(source.features):
            value_columns = self._get_value_columns(source)
            table = pa.concat_tables(list(source.map(process_block, *value_columns, label=self.result.name)))
        return {**source.keys, **_to_columns(table)}

    def map_samples(self, source: Matrix, sheet: pa.Table, **options: Any) -> Columns:
        cohort = select_cohort(sheet, source)
        source = cohort.select_samples(source)
        features = source.features.to_pandas() if self._has_parameter("features") else None
        samples = cohort.sheet.to_pandas() if self._has_parameter("samples") else None
        sample_ids, results = cohort.samples, list[Any]()

        def process_sample(item: tuple[int, list[Floats]]) -> Any:
            index, columns = item
            arguments = {name: np.array(column) for name, column in zip(self.array_names, columns, strict=True)}
            if samples is not None:
                arguments["samples"] = samples.iloc[[index]]
            if features is not None:
                arguments["features"] = features.copy(deep=False)
            return call_user_code(self.function, arguments | options, lambda: f" on the sample {sample_ids[index]}")

        for batch in source.split_sample_batches():
            matrices = [batch.load(value) for value in self._get_value_columns(source)]
            items = [(len(results) + i, [values[:, i] for values in matrices]) for i in range(len(batch.samples))]
            results += list(parallel_map(process_sample, items, self.result.name))
        return {"sample_id": sample_ids, **_to_columns(self.result.convert_rows(results))}

    def map_rows(self, **arguments: Any) -> Any:
        row_count = len(arguments[self.array_names[0]])
        for parameter in self.parameters:
            if parameter.name in self.array_names:
                array = _convert_decimals(arguments[parameter.name])
                arguments[parameter.name] = _to_numpy(array) if is_numpy(parameter) else array
        result = call_user_code(self.function, self._convert_tables(arguments), str)
        return _to_values(self.result.convert_columns(result, row_count))

    def map_groups(self, **arguments: Any) -> Any:
        """Call the function on each group, without the rows that have a NULL. A group with no row gives NULL."""
        offsets = flatten_lists(arguments[self.array_names[0]])[0]
        columns = {name: _convert_decimals(arguments.pop(name).flatten()) for name in self.array_names}
        is_complete = np.logical_and.reduce([np.asarray(column.is_valid()) for column in columns.values()])
        offsets = np.concatenate([[0], np.cumsum(is_complete)])[offsets]
        for parameter in self.parameters:
            if parameter.name in columns:
                column = columns[parameter.name].filter(is_complete)
                columns[parameter.name] = column if parameter.annotation is pa.Array else _to_numpy(column)
        arguments, results = self._convert_tables(arguments), []
        for start, end in zip(offsets[:-1].tolist(), offsets[1:].tolist(), strict=True):
            check_cancelled()
            group = {name: column[start:end] for name, column in columns.items()}
            results.append(call_user_code(self.function, group | arguments, str) if end > start else None)
        return _to_values(self.result.convert_rows(results))

    def compute_table(self, **arguments: Any) -> Columns:
        result = call_user_code(self.function, self._convert_tables(arguments), str)
        return _to_columns(self.result.convert_columns(result, None))

    def _has_parameter(self, name: str) -> bool:
        return any(parameter.name == name for parameter in self.parameters)

    def _get_value_columns(self, source: Matrix) -> list[str]:
        """A parameter named after a value column receives that column, and any other the assay's first."""
        return [name if name in VALUE_COLUMNS else next(iter(source.assay.values)) for name in self.array_names]

    def _convert_tables(self, arguments: dict[str, Any]) -> dict[str, Any]:
        names = [p.name for p in self.parameters if is_data_frame(p) and arguments[p.name] is not None]
        return arguments | {name: arguments[name].to_pandas() for name in names}


def _describe_features(keys: pa.Table) -> str:
    names = [":".join(map(str, row.values())) for row in keys.to_pylist()]
    return f"the block of features {format_list(names, 5)}" + f" (the last is {names[-1]})" * (len(names) > 5)


def _convert_decimals(array: pa.Array) -> pa.Array:
    """A SQL literal such as 0.8 is a DECIMAL, which NumPy cannot compute with."""
    return array.cast(pa.float64()) if pa.types.is_decimal(array.type) else array


def _to_numpy(array: pa.Array) -> Any:
    return to_floats(array) if pa.types.is_floating(array.type) else np.array(array)


def _to_columns(table: pa.Table) -> Columns:
    return dict(zip(table.column_names, table.columns, strict=True))


def _to_values(table: pa.Table) -> Any:
    """The result of a scalar function or aggregate: its one value, or the fields of its STRUCT."""
    return table["result"] if table.column_names == ["result"] else _to_columns(table)
