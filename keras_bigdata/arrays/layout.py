"""The one reader: rows in any order, from pieces of any format."""

from collections.abc import Sequence
from functools import cached_property, partial
from itertools import pairwise
from typing import Any

import numpy as np

from keras_bigdata.formats.shard import Extent, Piece, Values
from keras_bigdata.storage.cache import BlockCache
from keras_bigdata.storage.local_rows import RowTable, copy_rows


def runs_of(values: np.ndarray) -> list[tuple[int, int]]:
    """The (first, end) of each run of equal values."""
    return list(pairwise([0, *(np.flatnonzero(values[1:] != values[:-1]) + 1).tolist(), len(values)]))


class Reader:
    """Reads the rows of `pieces`, laid end to end, into C-ordered arrays of `dtype`."""

    def __init__(self, pieces: Sequence[Piece], dtype: np.dtype) -> None:
        self.pieces = list(pieces)
        self.dtype = dtype
        self.sample_shape = next((p for p in self.pieces if len(p)), self.pieces[0]).shape[1:]
        self.starts = np.cumsum([0, *map(len, self.pieces)], dtype=np.int64)

    def __reduce__(self) -> tuple[Any, ...]:
        return Reader, (self.pieces, self.dtype)

    @cached_property
    def _table(self) -> tuple[RowTable, np.dtype] | None:
        """Where all rows are plain bytes of one dtype, a single call reads any of them."""
        filled = [piece for piece in self.pieces if len(piece)]
        plain = [p for p in filled if isinstance(p, Extent) and type(p).read_into is Extent.read_into]
        if len(plain) < len(filled) or len({piece.dtype for piece in plain}) != 1:
            return None
        runs = [(piece.file, len(piece), piece.offset, piece.stride) for piece in plain]
        return RowTable(runs, plain[0].row_bytes), plain[0].dtype

    def close(self) -> None:
        self.__dict__.pop("_table", None)
        for piece in self.pieces:
            piece.close()

    def __del__(self) -> None:
        # The pool of HDF5 handles outlives the arrays, and would keep their files open.
        for piece in self.pieces:
            if piece.file is not None:
                piece.file.close()

    def take(self, rows: np.ndarray, out: np.ndarray, cache: BlockCache) -> None:
        """Fill `out` with `rows`, a C-ordered int64 array whose values are in range."""
        if not len(rows):
            return
        only = self.pieces[0]
        if self._table is not None:
            table, dtype = self._table
            stored = out if dtype == out.dtype else np.empty(out.shape, dtype)
            table.read(rows, stored)
            if stored is not out:
                out[...] = stored
        elif len(self.pieces) == 1 and type(only) is Values:
            # np.take would first copy the whole of an array that is not C-ordered.
            if only.dtype == out.dtype and only.values.flags.c_contiguous and only.values.flags.aligned:
                copy_rows(only.values, rows, out)
            else:
                out[...] = only.values[rows]
        else:
            self._take_by_piece(rows, out, cache)

    def _take_by_piece(self, rows: np.ndarray, out: np.ndarray, cache: BlockCache) -> None:
        slots = np.argsort(rows, kind="stable")
        ordered = rows[slots]
        numbers = np.searchsorted(self.starts, ordered, "right") - 1
        ordered -= self.starts[numbers]
        for first, end in runs_of(numbers):
            piece, local, targets = self.pieces[numbers[first]], ordered[first:end], slots[first:end]
            if piece.block_rows == 1:
                piece.take_into(local, out, targets)
                continue
            for low, high in runs_of(local // piece.block_rows):
                start = int(local[low]) // piece.block_rows * piece.block_rows
                wanted, where = local[low:high] - start, targets[low:high]
                size = min(piece.block_rows, len(piece) - start)
                if len(wanted) == size and (np.diff(wanted) == 1).all() and (np.diff(where) == 1).all():
                    piece.read_into(start, start + size, out[where[0] : where[0] + size])
                elif piece.cacheable and size * piece.row_bytes <= cache.capacity:
                    block = cache.get((piece, self.dtype, start), partial(self._decode, piece, start, size))
                    out[where] = block[wanted]
                else:
                    span = int(wanted[-1] - wanted[0]) + 1
                    out[where] = self._decode(piece, int(local[low]), span)[wanted - wanted[0]]

    def _decode(self, piece: Piece, start: int, size: int) -> np.ndarray:
        block = np.empty((size, *self.sample_shape), self.dtype)
        piece.read_into(start, start + size, block)
        return block

    def read(self, start: int, stop: int, out: np.ndarray) -> None:
        """Fill `out` with rows start to stop, past any cache."""
        number = int(np.searchsorted(self.starts, start, "right")) - 1
        row = start
        while row < stop:
            first, end = int(self.starts[number]), min(int(self.starts[number + 1]), stop)
            if end > row:
                self.pieces[number].read_into(row - first, end - first, out[row - start : end - start])
            row, number = end, number + 1

    def read_ranges(self, starts: np.ndarray, stops: np.ndarray, out: np.ndarray) -> None:
        """Fill `out` with several ranges of rows, back to back, past any cache."""
        sizes = stops - starts
        slots = np.cumsum(sizes) - sizes
        # One call has the disk work on all of them at once, but takes a number for each row.
        if len(starts) > 1 and self._table is not None and out.nbytes >= 128 * len(out):
            self.take(np.repeat(starts - slots, sizes) + np.arange(len(out)), out, BlockCache(0))
            return
        for start, size, slot in zip(starts.tolist(), sizes.tolist(), slots.tolist(), strict=True):
            self.read(start, start + size, out[slot : slot + size])
