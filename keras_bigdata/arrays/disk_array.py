"""Many files as one lazy, read-only array."""

import math
import operator
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np

from keras_bigdata.arrays.layout import Reader
from keras_bigdata.formats.shard import Piece
from keras_bigdata.storage.cache import BlockCache

# Enough that a loop over single rows decodes each block once. A Loader brings a cache of its own.
_CACHE_BYTES = 32 << 20


def row_numbers(rows: Any, n: int) -> np.ndarray:
    """Row numbers, which may be negative, or a mask, as checked int64 values in range(n)."""
    values = np.asarray(rows)
    if values.dtype == bool:
        if values.shape != (n,):
            raise IndexError(f"A mask needs one value for each of the {n:,} rows, not shape {values.shape}.")
        return np.flatnonzero(values)
    if not values.size:
        return np.empty(values.shape, np.int64)
    if values.dtype.kind not in "iu":
        raise IndexError(f"Rows are chosen by integers, a slice or a mask, not by {values.dtype} values.")
    low, high = int(values.min()), int(values.max())
    if low < -n or high >= n:
        raise IndexError(f"Row {high if high >= n else low:,} is out of range: there are {n:,} rows.")
    numbers = values.astype(np.int64, order="C")
    if low < 0:
        numbers[numbers < 0] += n
    return numbers


class DiskArray:
    """A read-only array whose rows stay in their files until they are asked for. `open_array` makes one.

    Index it with an integer, a slice, a mask, or rows in any order, to get a new numpy array.

    >>> frames = kbd.open_array("part_*.h5", "frames")
    >>> frames[[7, 2, 7]].shape
    (3, 64, 64)
    >>> frames.locate(1000)
    ('part_3.h5', 24)
    """

    def __init__(self, pieces: Sequence[Piece], *, dtype: Any = None) -> None:
        self._pieces = list(pieces)
        dtype = np.dtype(self._pieces[0].dtype if dtype is None else dtype)
        self._dtype = dtype if dtype.isnative else dtype.newbyteorder("=")
        self._reader = Reader(self._pieces, self._dtype)
        self._starts = self._reader.starts
        self._shape = (int(self._starts[-1]), *self._reader.sample_shape)
        self._cache = BlockCache(max(_CACHE_BYTES, 2 * self._block_bytes))

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def dtype(self) -> np.dtype:
        return self._dtype

    @property
    def ndim(self) -> int:
        return len(self._shape)

    @property
    def files(self) -> list[str]:
        """The paths behind the array, in the order of their rows."""
        return [path for piece in self._pieces for path in piece.paths]

    @cached_property
    def _row_bytes(self) -> int:
        if self._dtype.hasobject:
            return max(piece.row_bytes for piece in self._pieces)
        return math.prod(self._shape[1:]) * self._dtype.itemsize

    @cached_property
    def _cached_row_bytes(self) -> int:
        """What each row adds to a cache."""
        return self._row_bytes

    @cached_property
    def _block_bytes(self) -> int:
        """The decoded size of the largest block; 0 where every row can be read cheaply."""
        rows = (min(piece.block_rows, len(piece)) for piece in self._pieces if piece.block_rows > 1)
        return max(rows, default=0) * self._row_bytes

    @cached_property
    def _file_starts(self) -> np.ndarray:
        """The first row of each file, then the number of rows. Rows in memory count as one file."""
        counts = [max(len(piece.paths), 1) for piece in self._pieces]
        firsts = np.repeat(self._starts[:-1], counts)
        within = np.arange(len(firsts)) - np.repeat(np.cumsum(counts) - counts, counts)
        return np.append(firsts + within, len(self))

    def _uneven(self) -> "DiskArray":
        """This array with each sample as an object of its own length, if its files allow that."""
        pieces = [piece.uneven(self._dtype) for piece in self._pieces]
        same = all(new is old for new, old in zip(pieces, self._pieces, strict=True))
        return self if same else DiskArray(pieces, dtype=object)

    def _check(self) -> None:
        """Raise DataError if a file has changed since it was opened."""
        for piece in self._pieces:
            if piece.file is not None:
                piece.file.check()

    def __len__(self) -> int:
        return self._shape[0]

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, tuple):
            return self._with_sample_axes(index)
        if index is Ellipsis:
            index = slice(None)
        rows = (
            np.arange(*index.indices(len(self)))
            if isinstance(index, slice)
            else row_numbers(index, len(self))
        )
        out = np.empty((rows.size, *self._shape[1:]), self._dtype)
        self._reader.take(rows.reshape(-1), out, self._cache)
        return out.reshape(rows.shape + self._shape[1:]) if rows.ndim else out[0]

    def _with_sample_axes(self, index: tuple[Any, ...]) -> Any:
        if not index or index[0] is Ellipsis or index[0] is None:
            return self[:][index]
        if isinstance(index[0], slice):
            return self[index[0]][(slice(None), *index[1:])]
        # Index arrays broadcast against each other, so numpy must still see one in first place.
        rows = row_numbers(index[0], len(self))
        slots = np.arange(rows.size).reshape(rows.shape) if rows.ndim else 0
        return self[rows.reshape(-1)][(slots, *index[1:])]

    def __iter__(self) -> Iterator[Any]:
        step = max((1 << 20) // max(self._row_bytes, 1), 1)
        for start in range(0, len(self), step):
            yield from self[start : start + step]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("A DiskArray becomes a numpy array only by being read, which is a copy.")
        return np.asarray(self[:], dtype)

    def locate(self, row: int) -> tuple[str | None, int]:
        """The file that holds `row`, and the row's number in it. Rows in memory have no file."""
        row = int(row_numbers(operator.index(row), len(self)))
        number = int(np.searchsorted(self._starts, row, "right")) - 1
        paths, local = self._pieces[number].paths, row - int(self._starts[number])
        if len(paths) > 1:
            return paths[local], 0
        return (paths[0] if paths else None), local

    def close(self) -> None:
        """Close the files and drop cached blocks. A later read opens them again."""
        self._reader.close()
        self._cache.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _where(self) -> str:
        files = self.files
        if len(files) > 1:
            return f"{len(files):,} files, {files[0]} to {files[-1]}"
        return files[0] if files else "memory"

    def __repr__(self) -> str:
        return f"<DiskArray {self._shape} {self._dtype} in {self._where()}>"
