"""A numba SIMD type of 128 bytes of floats, with arithmetic, selection and approximate exp2 and log2.

Numba vectorises neither `exp` nor a loop with loops inside it. LLVM splits these vectors to suit the
processor, and no lane's result depends on another's.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable
from numpy.polynomial import Chebyshev, Polynomial
from numpy.typing import NDArray

from epiduck.udfs.core.jit import kernel

LANE_BYTES = 128
# By bit width: polynomial degrees that give 2^x and log2(1 + x) within 2e-4, for 32 bits, or 1e-14 for 64.
_EXP_DEGREE, _LOG_DEGREE = {32: 3, 64: 11}, {32: 4, 64: 18}
# The minimum base-2 exponent, by bit width. It prevents subnormal products, which are slow on some processors.
_MIN_EXPONENT = {32: -40.0, 64: -500.0}
_CONTRACT_FLAGS = ("contract",)
# An intrinsic is called without its first parameter, and returns a signature and a code generator.
intrinsic: Callable[[Callable[..., Any]], Callable[..., Any]] = extending.intrinsic


class SimdVector(types.Type):  # type: ignore[misc]
    def __init__(self, dtype: Any) -> None:
        self.dtype, self.bits = dtype, dtype.bitwidth
        self.count = 8 * LANE_BYTES // self.bits
        super().__init__(f"Lanes({dtype})")


@register_model(SimdVector)
class _SimdVectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, value_type: SimdVector) -> None:
        super().__init__(
            manager, value_type, ir.VectorType(manager.lookup(value_type.dtype).get_value_type(), value_type.count)
        )


def _define_operator(symbol: Callable[..., Any], instruction: str) -> None:
    type_callable(symbol)(lambda context: lambda a, b: a if isinstance(a, SimdVector) and a == b else None)
    lower_builtin(symbol, SimdVector, SimdVector)(
        lambda _, builder, __, pair: getattr(builder, instruction)(*pair, flags=_CONTRACT_FLAGS)
    )


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")


def _get_row_pointer(context: Any, builder: Any, value_type: Any, array: Any, row: Any) -> Any:
    data = context.make_array(value_type)(context, builder, array).data
    return builder.gep(builder.bitcast(data, context.get_value_type(SimdVector(value_type.dtype)).as_pointer()), [row])


def _make_constant(value_type: Any, value: float) -> Any:
    return ir.Constant(value_type, [value] * value_type.count)


def _emit_maximum(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


def _emit_polynomial(builder: Any, x: Any, function: Callable[..., Any], degree: int) -> Any:
    """Emit a Chebyshev approximation of `function` on [-1/2, 1/2]."""
    terms = Chebyshev.interpolate(function, degree, [-0.5, 0.5]).convert(kind=Polynomial).coef
    total = _make_constant(x.type, float(terms[-1]))
    for term in terms[-2::-1]:
        total = builder.fadd(
            builder.fmul(total, x, flags=_CONTRACT_FLAGS), _make_constant(x.type, float(term)), flags=_CONTRACT_FLAGS
        )
    return total


@intrinsic
def load_row(typing_context: Any, array: Any, row: Any) -> Any:
    """Load a row of a C-ordered array whose rows are LANE_BYTES long."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_get_row_pointer(context, builder, array, *arguments), align=4)

    return SimdVector(array.dtype)(array, types.intp), generate_code


@intrinsic
def store_row(typing_context: Any, array: Any, row: Any, lanes: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(arguments[2], _get_row_pointer(context, builder, array, *arguments[:2]), align=4)

    return types.void(array, types.intp, SimdVector(array.dtype)), generate_code


@intrinsic
def broadcast_scalar(typing_context: Any, like: Any, value: Any) -> Any:
    """Broadcast `value` to every lane, with the dtype of `like` (an array or a vector)."""
    lanes = SimdVector(like.dtype)

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        empty = ir.Constant(context.get_value_type(lanes), ir.Undefined)
        first = builder.insert_element(empty, arguments[1], cgutils.int32_t(0))
        return builder.shuffle_vector(first, empty, _make_constant(ir.VectorType(cgutils.int32_t, lanes.count), 0))

    return lanes(like, like.dtype), generate_code


@intrinsic
def select_if_greater(typing_context: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.select(builder.fcmp_ordered(">", *arguments[:2]), *arguments[2:])

    return a(a, a, a, a), generate_code


@intrinsic
def mask_nan(typing_context: Any, x: Any, then: Any) -> Any:
    """Select `then`, or 0 in the lanes where `x` is NaN."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.select(
            builder.fcmp_ordered("ord", arguments[0], arguments[0]), arguments[1], _make_constant(arguments[1].type, 0)
        )

    return x(x, x), generate_code


@intrinsic
def clamp_underflow(typing_context: Any, x: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _emit_maximum(builder, arguments[0], _make_constant(arguments[0].type, 2 ** _MIN_EXPONENT[x.bits]))

    return x(x), generate_code


@intrinsic
def _compute_exp2(typing_context: Any, x: Any) -> Any:
    """2^x for x ≤ 0."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        value_type, integer_type = arguments[0].type, ir.VectorType(ir.IntType(x.bits), x.count)
        mantissa = int(np.finfo(f"float{x.bits}").nmant)
        power, shift = (
            _emit_maximum(builder, arguments[0], _make_constant(value_type, _MIN_EXPONENT[x.bits])),
            _make_constant(value_type, 1.5 * 2**mantissa),
        )
        # Adding the shift rounds to an integer and leaves it in the lowest bits.
        rounded = builder.fadd(power, shift)
        fraction_power = _emit_polynomial(
            builder, builder.fsub(power, builder.fsub(rounded, shift)), np.exp2, _EXP_DEGREE[x.bits]
        )
        exponent = builder.shl(builder.bitcast(rounded, integer_type), _make_constant(integer_type, mantissa))
        return builder.bitcast(builder.add(builder.bitcast(fraction_power, integer_type), exponent), value_type)

    return x(x), generate_code


@intrinsic
def compute_log2_1p(typing_context: Any, x: Any) -> Any:
    """log2(1 + x) for x in [0, 1], as a multiple of x so that the many tiny x add no error."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        centred = builder.fsub(arguments[0], _make_constant(arguments[0].type, 0.5))
        ratio = _emit_polynomial(
            builder, centred, lambda u: np.log1p(u + 0.5) / (u + 0.5) / np.log(2), _LOG_DEGREE[x.bits]
        )
        return builder.fmul(ratio, arguments[0], flags=_CONTRACT_FLAGS)

    return x(x), generate_code


@kernel(inline="always")
def compute_min_max_ratio(a: Any, b: Any) -> Any:
    """Return min(2^a, 2^b) / max(2^a, 2^b)."""
    return _compute_exp2(select_if_greater(b, a, a, b) - select_if_greater(a, b, a, b))


def allocate_rows(count: int, dtype: Any) -> NDArray[Any]:
    """Allocate `count` zeroed rows of LANE_BYTES each, aligned to a cache line."""
    buffer = np.zeros((count + 1) * LANE_BYTES, np.uint8)
    return np.ndarray((count, LANE_BYTES // np.dtype(dtype).itemsize), dtype, buffer, -buffer.ctypes.data % 64)
