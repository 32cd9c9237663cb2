"""Random numbers inside kernels that depend on a feature's name, not on threads or row order."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from epiduck.common.arrays import make_contiguous
from epiduck.udfs.core.jit import kernel

Seeds = NDArray[np.uint64]


def derive_seeds(keys: pa.Table, seed: int) -> Seeds:
    """One generator state for each row of `keys`. A kernel draws from `seeds[i : i + 1].copy()`."""
    parts = [part.cast(pa.string()).fill_null("") for part in keys.columns]
    text = make_contiguous(pc.binary_join_element_wise(*parts, "\t")).cast(pa.large_binary())
    offsets = np.frombuffer(text.buffers()[1], np.int64, len(text) + 1, 8 * text.offset).copy()
    return _hash_keys(offsets, np.frombuffer(text.buffers()[2] or b"", np.uint8).copy(), np.uint64(seed % 2**64))


@kernel
def draw_bits(state: Seeds) -> Any:
    """64 random bits from SplitMix64, whose state is a one-element array."""
    state[0] += np.uint64(0x9E3779B97F4A7C15)
    z = state[0]
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return z ^ (z >> np.uint64(31))


@kernel
def draw_uniform(state: Seeds) -> float:
    """Uniform on [0, 1)."""
    return float(np.int64(draw_bits(state) >> np.uint64(11))) * 2.0**-53


@kernel
def draw_index(state: Seeds, n: int) -> int:
    """Uniform on 0 … n - 1."""
    return int(draw_uniform(state) * n)


@kernel
def shuffle_values(state: Seeds, values: NDArray[Any]) -> None:
    for i in range(len(values) - 1, 0, -1):
        j = draw_index(state, i + 1)
        values[i], values[j] = values[j], values[i]


@kernel
def _hash_keys(offsets: NDArray[np.int64], text: NDArray[np.uint8], seed: np.uint64) -> Seeds:
    seeds = np.empty(len(offsets) - 1, np.uint64)
    state = np.empty(1, np.uint64)
    for row in range(len(seeds)):
        state[0] = seed
        state[0] = draw_bits(state)
        for index in range(offsets[row], offsets[row + 1]):
            state[0] = (state[0] ^ text[index]) * np.uint64(0x100000001B3)
        seeds[row] = draw_bits(state)
    return seeds
