"""The EM algorithm for two normal components with membership given by a circuit. Each SIMD lane runs one fit.

Values are standardised, with NaN for missing. Parameters are (mu0, sd0, mu1, sd1). The kernels use the
dtype of their input: float32 for the search, float64 for the final evaluation.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from epiduck.common.arrays import Floats, Ints
from epiduck.udfs.core.jit import kernel
from epiduck.udfs.core.simd import (
    allocate_rows,
    broadcast_scalar,
    clamp_underflow,
    compute_log2_1p,
    compute_min_max_ratio,
    load_row,
    mask_nan,
    select_if_greater,
    store_row,
)
from epiduck.udfs.heritability.circuit import END, Circuit

type Values = NDArray[Any]

# The columns of `limits`, which has a row for each probe.
COUNT, MIN_SD, TOLERANCE = range(3)
# Without a minimum sd, a start is discarded when an sd falls below this value.
_COLLAPSED_SD = 1e-6
_HALF_LOG2_E = math.sqrt(0.5 / math.log(2))
_INITIAL_MAX_STEP = 4.0


@kernel(inline="always")
def _add_log2(a: Any, b: Any, odds: Any) -> tuple[Any, Any, Any]:
    """log2(2^a + 2^b), and each term's fraction of that sum. `odds` is 2^-|a - b|."""
    one, larger = broadcast_scalar(a, 1.0), select_if_greater(a, b, a, b)
    larger_fraction = one / (one + odds)
    smaller_fraction = odds * larger_fraction
    return (
        larger + compute_log2_1p(odds),
        select_if_greater(a, b, larger_fraction, smaller_fraction),
        select_if_greater(a, b, smaller_fraction, larger_fraction),
    )


@kernel(inline="always")
def _sum_listed_rows(rows: Values, row_indices: Any, index: Any, total: Any) -> tuple[Any, Any]:
    """Add the rows of one END-terminated list. LLVM would unroll a counted loop, but most lists have one entry."""
    while row_indices[index] != END:
        total = total + load_row(rows, row_indices[index])
        index += np.uint64(1)
    return total, index + np.uint64(1)


@kernel(no_cpython_wrapper=True)
def _evaluate_lanes(circuit: Any, n: int, value: Values, flow: Values) -> None:
    """Replace log2 λ in the first n rows of `value` by carrier probabilities; write log2 of the result to its last.

    A person's carrier probability is the derivative of the log result by their log λ.
    """
    scales, factors, uses = circuit
    sums, zero, index = len(scales) // 2, broadcast_scalar(value, 0.0), np.uint64(0)
    for k in range(sums):
        first, index = _sum_listed_rows(value, factors, index, broadcast_scalar(value, scales[2 * k]))
        second, index = _sum_listed_rows(value, factors, index, broadcast_scalar(value, scales[2 * k + 1]))
        total, first, second = _add_log2(first, second, compute_min_max_ratio(first, second))
        store_row(value, n + k, total)
        store_row(flow, 2 * k, first)
        store_row(flow, 2 * k + 1, second)
    store_row(value, n + sums, _sum_listed_rows(value, factors, index, broadcast_scalar(value, scales[2 * sums]))[0])
    store_row(flow, 2 * sums, broadcast_scalar(value, 1.0))
    index = np.uint64(0)
    for k in range(sums - 1, -1, -1):
        weight, index = _sum_listed_rows(flow, uses, index, zero)
        weight = clamp_underflow(weight)
        store_row(flow, 2 * k, weight * load_row(flow, 2 * k))
        store_row(flow, 2 * k + 1, weight * load_row(flow, 2 * k + 1))
    for i in range(n - 1, -1, -1):
        weight, index = _sum_listed_rows(flow, uses, index, zero)
        store_row(value, i, weight)


@kernel(inline="always")
def _compute_log_ratio(x: Any, exchange: Values) -> Any:
    distance0, distance1 = (
        x * load_row(exchange, 1) - load_row(exchange, 0),
        x * load_row(exchange, 3) - load_row(exchange, 2),
    )
    return mask_nan(x, distance0 * distance0 + load_row(exchange, 4) - distance1 * distance1)


@kernel(no_cpython_wrapper=True)
def _run_e_step(circuit: Any, weight: float, x: Values, exchange: Values, value: Values, flow: Values) -> None:
    """The E step. Rows 0 to 4 of `exchange` describe the densities, and rows 5 to 8 receive the sums.

    If `weight` is nonzero, each person is in group 1 with that probability, independently, and the circuit is not used.
    """
    zero = weights = first_moments = second_moments = total = broadcast_scalar(x, 0.0)
    for i in range(len(x)):
        store_row(value, i, _compute_log_ratio(load_row(x, i), exchange))
    if weight:
        odds, base = broadcast_scalar(x, math.log2(weight / (1 - weight))), broadcast_scalar(x, math.log2(1 - weight))
        # Short loops, because the processor cannot pipeline iterations with a long dependency chain.
        for i in range(len(x)):
            store_row(flow, i, compute_min_max_ratio(load_row(value, i) + odds, zero))
        for i in range(len(x)):
            term, share, _ = _add_log2(load_row(value, i) + odds, zero, load_row(flow, i))
            total = total + (term + base)
            store_row(value, i, share)
    else:
        _evaluate_lanes(circuit, len(x), value, flow)
        total = load_row(value, len(value) - 1)
    for i in range(len(x)):
        observed = load_row(x, i)
        share, observed = mask_nan(observed, load_row(value, i)), mask_nan(observed, observed)
        weights, first_moments, second_moments = (
            weights + share,
            first_moments + share * observed,
            second_moments + share * observed * observed,
        )
    store_row(exchange, 5, weights)
    store_row(exchange, 6, first_moments)
    store_row(exchange, 7, second_moments)
    store_row(exchange, 8, total)


@kernel
def _evaluate_rows(circuit: Any, rows: Floats, results: Floats, value: Floats, flow: Floats) -> None:
    n, width = rows.shape[1], value.shape[1]
    for start in range(0, len(rows), width):
        count = min(width, len(rows) - start)
        for lane in range(count):
            for i in range(n):
                value[i, lane] = rows[start + lane, i]
        _evaluate_lanes(circuit, n, value, flow)
        for lane in range(count):
            results[start + lane] = value[-1, lane]
            for i in range(n):
                rows[start + lane, i] = value[i, lane]


def _prepare_circuit(circuit: Circuit, dtype: Any) -> tuple[tuple[Values, ...], Values, Values]:
    """Return the circuit's arrays and two buffers. Unsigned indices avoid numba's negative-index check."""
    nodes = int(np.count_nonzero(circuit.uses == END))
    program = (circuit.scales.astype(dtype), *(indices.astype(np.uint32) for indices in circuit[1:]))
    return program, allocate_rows(nodes + 1, dtype), allocate_rows(max(len(circuit.scales), nodes), dtype)


def evaluate_circuit(circuit: Circuit, log_ratios: Floats) -> tuple[Floats, Floats]:
    """For each row of log λ, return the log of the circuit's result and each person's carrier probability."""
    program, value, flow = _prepare_circuit(circuit, np.float64)
    rows, results = np.ascontiguousarray(log_ratios / math.log(2)), np.empty(len(log_ratios))
    _evaluate_rows(program, rows, results, value, flow)
    return results * math.log(2), np.minimum(rows, 1)


def run_em(
    circuit: Circuit, weight: float, z: Values, limits: Floats, starts: Floats, steps: int, accelerate: bool = True
) -> tuple[Floats, Floats]:
    """Run EM from `starts` (probes by starts by 4) until the change is within tolerance, or for `steps` updates.

    Returns the parameters, and the log-likelihood before their last update, less its constant. That is -inf for
    a start that was NaN or collapsed.
    """
    program, value, flow = _prepare_circuit(circuit, z.dtype)
    parameters, loglik = np.array(starts, order="C"), np.full(starts.shape[:2], -np.inf)
    tasks = np.flatnonzero(~np.isnan(parameters[..., 0]))
    scratch = (
        value,
        flow,
        allocate_rows(z.shape[1], z.dtype),
        allocate_rows(9, z.dtype),
        np.zeros((value.shape[1], 4, 4)),
    )
    counters = np.zeros((value.shape[1], 4), np.int64)
    _run_em_tasks(program, weight, z, limits, tasks, parameters, loglik, steps, accelerate, *scratch, counters)
    return parameters, loglik


@kernel
def _run_em_tasks(
    circuit: Any,
    weight: float,
    z: Values,
    limits: Floats,
    tasks: Ints,
    parameters: Floats,
    loglik: Floats,
    steps: int,
    accelerate: bool,
    value: Values,
    flow: Values,
    x: Values,
    exchange: Values,
    state: Floats,
    counters: Ints,
) -> None:
    """Run `tasks`, assigning the next to each idle lane. Acceleration is SQUAREM (Varadhan and Roland 2008).

    A lane's `state` is the point to evaluate, the point before it, the plain update that an extrapolation
    replaced, and then the previous log-likelihood and the maximum step length. `counters` holds its probe, start,
    updates so far (0 when idle), and phase: 0 and 1 for a cycle's two updates, 2 after extrapolating.
    """
    n, next_task = z.shape[1], 0
    while True:
        busy = False
        for lane in range(len(state)):
            if counters[lane, 2] == 0:
                if next_task == len(tasks):
                    continue
                probe, start = tasks[next_task] // parameters.shape[1], tasks[next_task] % parameters.shape[1]
                next_task += 1
                counters[lane, 0], counters[lane, 1], counters[lane, 2], counters[lane, 3] = probe, start, 1, 0
                for i in range(n):
                    x[i, lane] = z[probe, i]
                for j in range(4):
                    state[lane, 0, j] = parameters[probe, start, j]
                state[lane, 3, 1] = _INITIAL_MAX_STEP
            busy = True
            for group in range(2):
                inverse_scale = _HALF_LOG2_E / state[lane, 0, 2 * group + 1]
                exchange[2 * group, lane] = state[lane, 0, 2 * group] * inverse_scale
                exchange[2 * group + 1, lane] = inverse_scale
            exchange[4, lane] = math.log2(state[lane, 0, 1] / state[lane, 0, 3])
        if not busy:
            return
        _run_e_step(circuit, weight, x, exchange, value, flow)
        for lane in range(len(state)):
            probe, start, update_count, phase = (
                counters[lane, 0],
                counters[lane, 1],
                counters[lane, 2],
                counters[lane, 3],
            )
            if update_count == 0:
                continue
            count, min_sd = limits[probe, COUNT], limits[probe, MIN_SD]
            mean, sd = state[lane, 0, 0], state[lane, 0, 1]
            current_loglik = exchange[8, lane] * math.log(2) - count * (
                math.log(sd) + (1 + mean * mean) / (2 * sd * sd)
            )
            # The values sum to 0 and their squares to `count`, which gives group 0's sums from group 1's.
            share1, share0 = 1 / np.float64(exchange[5, lane]), 1 / (count - exchange[5, lane])
            mean0, mean1 = -exchange[6, lane] * share0, exchange[6, lane] * share1
            sd0 = math.sqrt(max((count - exchange[7, lane]) * share0 - mean0 * mean0, min_sd * min_sd))
            sd1 = math.sqrt(max(exchange[7, lane] * share1 - mean1 * mean1, min_sd * min_sd))
            update = (mean0, sd0, mean1, sd1)
            is_valid = (
                sd0 > _COLLAPSED_SD and sd1 > _COLLAPSED_SD and share0 > 0 and math.isfinite(current_loglik + sd0 + sd1)
            )
            counters[lane, 2] = update_count + 1 if update_count < steps else 0
            if phase == 2 and not (is_valid and current_loglik > state[lane, 3, 0] - 1e-3):
                for j in range(4):
                    state[lane, 0, j] = state[lane, 2, j]
                counters[lane, 3], state[lane, 3, 1] = 0, max(state[lane, 3, 1] / 16, 2.0)
                continue
            if not is_valid:
                counters[lane, 2] = 0
                if steps == 1 and math.isfinite(current_loglik):
                    loglik[probe, start] = current_loglik
                elif min_sd == 0:
                    loglik[probe, start], parameters[probe, start, 0] = -np.inf, np.nan
                continue
            loglik[probe, start] = current_loglik
            max_change = step_squares = curvature = 0.0
            for j in range(4):
                parameters[probe, start, j] = update[j]
                step, before = update[j] - state[lane, 0, j], state[lane, 0, j] - state[lane, 1, j]
                max_change, step_squares, curvature = (
                    max(max_change, abs(step)),
                    step_squares + before * before,
                    curvature + (step - before) ** 2,
                )
            if max_change <= limits[probe, TOLERANCE]:
                counters[lane, 2] = 0
            elif accelerate and phase == 1:
                step_length = min(max(math.sqrt(step_squares / curvature), 1.0), state[lane, 3, 1])
                if step_length == state[lane, 3, 1]:
                    state[lane, 3, 1] *= 4
                for j in range(4):
                    step, before = update[j] - state[lane, 0, j], state[lane, 0, j] - state[lane, 1, j]
                    extrapolated = state[lane, 1, j] + step_length * (2 * before + step_length * (step - before))
                    state[lane, 0, j], state[lane, 2, j] = (
                        max(extrapolated, min_sd) if j % 2 else extrapolated,
                        update[j],
                    )
                counters[lane, 3], state[lane, 3, 0] = 2, current_loglik
            else:
                for j in range(4):
                    state[lane, 1, j], state[lane, 0, j] = state[lane, 0, j], update[j]
                counters[lane, 3] = 1
