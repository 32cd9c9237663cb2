"""A column of numbers that may be too long for memory."""

import mmap
import tempfile
import weakref
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray


class SpilledArray:
    """An append-only array in an unnamed temporary file, which the operating system removes."""

    def __init__(self, dtype: DTypeLike, values: NDArray[Any] | None = None) -> None:
        self.dtype, self.size = np.dtype(dtype), 0
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        if values is not None:
            self.append(values)

    def __reduce__(self) -> tuple[Any, ...]:
        return SpilledArray, (self.dtype, np.array(self.map_values()))

    def append(self, values: NDArray[Any]) -> None:
        self._file.write(np.ascontiguousarray(values, self.dtype).data)
        self._file.flush()
        self.size += len(values)

    def pad_to_size(self, size: int) -> None:
        """Append NaN until the length is `size`."""
        while self.size < size:
            self.append(np.full(min(size - self.size, 2**20), np.nan, self.dtype))

    def map_values(self) -> NDArray[Any]:
        """A memory map of all values. Only the pages that are read occupy memory, while the array is referenced."""
        return np.frombuffer(mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ), self.dtype)
