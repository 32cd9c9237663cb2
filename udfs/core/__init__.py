"""What a module of bindings needs to declare SQL functions. Kernels use `epiduck.udfs.core.jit`, which loads numba."""

from epiduck.udfs.core.declare import aggregate, scalar, table_function
from epiduck.udfs.core.parameters import (
    Count,
    Flags,
    Integers,
    Labels,
    Numbers,
    Positive,
    Probability,
    Range,
    Vectors,
    matrix,
    rows,
)

__all__ = [
    "Count",
    "Flags",
    "Integers",
    "Labels",
    "Numbers",
    "Positive",
    "Probability",
    "Range",
    "Vectors",
    "aggregate",
    "matrix",
    "rows",
    "scalar",
    "table_function",
]
