"""Numbering a table's features in order of first occurrence."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from epiduck.common.arrays import Ints, make_contiguous


class FeatureEncoder:
    """Assigns feature numbers. They are stable, so parts from different commits align without a join."""

    def __init__(self, known: pa.Table) -> None:
        self._chunks = [known]
        self._is_indexed = False
        self._string_encoders = {
            field.name: StringEncoder() for field in known.schema if pa.types.is_string(field.type)
        }
        self._pair_encoders = [_IntegerEncoder() for _ in known.column_names[1:]]

    def __len__(self) -> int:
        return sum(map(len, self._chunks))

    @property
    def table(self) -> pa.Table:
        self._chunks = [pa.concat_tables(self._chunks).combine_chunks()]
        return self._chunks[0]

    @property
    def batch_rows(self) -> int:
        """The batch size that amortises a lookup, which rehashes all known strings."""
        return max(2**19, *(len(encoder.known) // 4 for encoder in self._string_encoders.values()))

    def encode_keys(self, keys: pa.Table, distinct: bool = False, row_offset: int = 0) -> Ints:
        """Return the feature number of each row of `keys`, which starts at `row_offset` in its input.

        If `distinct` is true, the first features of a table are numbered without a lookup.
        """
        if distinct and not len(self) and not self._is_indexed:
            self._chunks.append(keys)
        count = len(self)
        # Batches from one array or pipeline list the same features in the same order.
        if row_offset + len(keys) <= count and keys.equals(pa.concat_tables(self._chunks).slice(row_offset, len(keys))):
            return np.arange(row_offset, row_offset + len(keys))
        if not self._is_indexed:
            self._is_indexed = True
            self._look_up_keys(self.table)
        numbers = self._look_up_keys(keys)
        running_max = np.maximum.accumulate(np.concatenate([[count - 1], numbers]))
        new_rows = np.flatnonzero(np.diff(running_max))
        self._chunks.append(keys if len(new_rows) == len(keys) else keys.take(new_rows))
        return numbers

    def _look_up_keys(self, keys: pa.Table) -> Ints:
        # Chromosomes and alleles have few combinations, so only the distinct ones are looked up.
        numbers, *codes = (encoder.encode_strings(keys[name]) for name, encoder in self._string_encoders.items())
        for code, pair_encoder in zip(codes, self._pair_encoders, strict=False):
            numbers = pair_encoder.encode_repeated_keys(numbers << 32 | code)
        # Positions are the high bits of a key: files are sorted by position, and ordered lookups are cache-friendly.
        integer_columns = (keys[name].to_numpy() for name in keys.column_names if name not in self._string_encoders)
        for code, pair_encoder in zip(integer_columns, self._pair_encoders[len(codes) :], strict=True):
            numbers = pair_encoder.encode_keys(code << 31 | numbers)
        return numbers


class StringEncoder:
    def __init__(self) -> None:
        self.known = pa.nulls(0, pa.string())

    def encode_strings(self, texts: pa.Array | pa.ChunkedArray) -> Ints:
        encoded = make_contiguous(texts).dictionary_encode(null_encoding="encode")
        indices = np.from_dlpack(encoded.indices).astype(np.int64)
        if not len(self.known):
            self.known = encoded.dictionary
            return indices
        numbers: Any = pc.index_in(encoded.dictionary, value_set=self.known).fill_null(-1).to_numpy().astype(np.int64)
        is_new = numbers < 0
        numbers[is_new] = len(self.known) + np.arange(is_new.sum())
        self.known = pa.concat_arrays([self.known, encoded.dictionary.filter(is_new)])
        return np.asarray(numbers[indices])


class _IntegerEncoder:
    def __init__(self) -> None:
        # A sentinel above every real key keeps the result of searchsorted in bounds.
        self._keys = np.array([np.iinfo(np.int64).max])
        self._numbers = np.array([-1])

    def encode_keys(self, keys: Ints) -> Ints:
        indices = np.searchsorted(self._keys, keys)
        numbers = self._numbers[indices]
        unknown = self._keys[indices] != keys
        if unknown.any():
            new_keys, first_indices, inverse = np.unique(keys[unknown], return_index=True, return_inverse=True)
            new_numbers = len(self._keys) - 1 + np.argsort(np.argsort(first_indices))
            numbers[unknown] = new_numbers[inverse]
            insertion_indices = np.searchsorted(self._keys, new_keys)
            self._keys, self._numbers = (
                np.insert(self._keys, insertion_indices, new_keys),
                np.insert(self._numbers, insertion_indices, new_numbers),
            )
        return numbers

    def encode_repeated_keys(self, keys: Ints) -> Ints:
        """Equivalent to `encode_keys`, and faster if few keys are distinct."""
        encoded = pa.array(keys).dictionary_encode()
        return np.asarray(self.encode_keys(encoded.dictionary.to_numpy())[encoded.indices.to_numpy()])
