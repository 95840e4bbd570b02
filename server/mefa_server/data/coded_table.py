"""Represents a table as 64-bit codes, which are equal for cells that have the same meaning."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mefa_server.serialization import serialized_keys
from mefa_server.stats.arrays import Floats, Ints

Codes = NDArray[np.uint64]
ColumnPairs = dict[str, str]  # Maps the new table's column names to the stored table's.

ALL_ROWS = slice(None)
MISSING_CODE = np.float64("nan").view(np.uint64)
_SKETCH_SIZE = 256
# 2^64 divided by the golden ratio, which mixes bits well.
_GOLDEN_RATIO_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


@serialized_keys(name="name", values="values", indices="places")
@dataclass(frozen=True)
class CodedColumn:
    """A column of codes.

    Numbers are stored as they are, which takes less memory. A number's code is the bit pattern of
    its float64 value.
    """

    name: str
    values: NDArray[Any]  # numbers, or codes if of type uint64
    indices: Ints | None = None  # each row's index in `values`, if those are the distinct values

    def __len__(self) -> int:
        return len(self.values if self.indices is None else self.indices)

    def get_codes(self, rows: Ints | slice = ALL_ROWS) -> Codes:
        """Return the code of each of `rows`."""
        values = self.values[rows if self.indices is None else self.indices[rows]]
        return values if values.dtype == np.uint64 else values.astype(np.float64).view(np.uint64)

    def take(self, rows: Ints) -> CodedColumn:
        """Return a column of only `rows`, without the distinct values that they do not use."""
        if self.indices is None:
            return CodedColumn(self.name, self.values[rows])
        used = np.bincount(self.indices[rows], minlength=len(self.values)) > 0
        indices = (used.cumsum() - 1).astype(self.indices.dtype)[self.indices[rows]]
        return CodedColumn(self.name, self.values[used], indices)


@dataclass(frozen=True)
class RowGroups:
    """Rows grouped by their values in some columns."""

    hashes: Codes  # one per group, in ascending order
    group_ids: Ints  # each row's index in `hashes`

    def __len__(self) -> int:
        return len(self.hashes)

    def find_groups(self, hashes: Codes) -> Ints:
        """Return the index of the group that has each of `hashes`, or -1 if there is none."""
        ascending, indices = np.argsort(hashes), np.empty(len(hashes), np.int32)
        indices[ascending] = self.hashes.searchsorted(hashes[ascending]).clip(max=len(self) - 1)
        return np.where(self.hashes[indices] == hashes, indices, np.int32(-1))


class CodedTable:
    """A set of named `CodedColumn`s of equal length."""

    def __init__(self, columns: Sequence[CodedColumn]) -> None:
        self.columns = {column.name: column for column in columns}
        self.names, self.size = list(self.columns), len(columns[0])
        self._groups: dict[tuple[str, ...], RowGroups] = {}
        self._sketches: dict[str, tuple[Codes, Floats]] = {}

    def hash_rows(self, names: Iterable[str], rows: Ints | slice = ALL_ROWS) -> Codes:
        """Return one hash for each of `rows`, over the columns `names`."""
        return combine_hashes(self.columns[name].get_codes(rows) for name in names)

    def group_rows(self, names: Iterable[str]) -> RowGroups:
        """Group the rows by their values in the columns `names`.

        The result is cached, because each stored table is compared on mostly the same columns.
        """
        if (key := tuple(names)) not in self._groups:
            distinct, group_ids = np.unique(self.hash_rows(key), return_inverse=True)
            self._groups[key] = RowGroups(distinct, group_ids.astype(np.int32))
        return self._groups[key]

    def get_sketch(self, name: str) -> tuple[Codes, Floats]:
        """Return the column's smallest hashes and their relative frequencies.

        This bottom-k sample selects the same values in every table.
        """
        if name not in self._sketches:
            hashes, counts = np.unique(self.hash_rows([name]), return_counts=True)
            counts = counts[:_SKETCH_SIZE]
            self._sketches[name] = hashes[:_SKETCH_SIZE].copy(), counts / counts.sum()
        return self._sketches[name]


def combine_hashes(columns: Iterable[Codes]) -> Codes:
    """Return one hash for each row of `columns`. These hashes are never stored."""
    hashes: Any = _GOLDEN_RATIO_MULTIPLIER
    for codes in columns:
        hashes = hashes ^ codes
        for _ in range(2):
            hashes ^= hashes >> np.uint64(32)
            hashes *= _GOLDEN_RATIO_MULTIPLIER
    return np.asarray(hashes)


def find_first_rows(group_ids: Ints, group_count: int) -> Ints:
    """Return the first row of each group, or -1 if it has none. Rows of group -1 are ignored."""
    first, rows = np.full(group_count, -1, np.int32), np.flatnonzero(group_ids >= 0)[::-1]
    first[group_ids[rows]] = rows  # for a repeated index, NumPy keeps the last value
    return first


def sample_evenly(rows: Ints, max_count: int) -> Ints:
    """Return at most `max_count` evenly spaced entries of `rows`.

    The sample is deterministic, so that the same upload is always accepted or always rejected.
    """
    return rows.take(np.linspace(0, len(rows) - 1, min(max_count, len(rows))).astype(np.int64))
