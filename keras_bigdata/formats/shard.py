"""What every format hands to the reader: the rows that one file holds of one array."""

import math
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from keras_bigdata.storage.local import File


class Piece:
    """A run of rows, with the sample axis first. A format subclasses this and gives `read_into`.

    Pieces are used from many threads at once, survive a fork, and pickle as a description.
    """

    #: How many rows must be decoded to get one. Blocks start at multiples of this; 1 means cheap rows.
    block_rows = 1
    #: Whether a block is reached from a saved decoder state, of which only so many are kept.
    checkpointed = False
    #: False where a copy in RAM would gain nothing, or could go stale.
    cacheable = True
    #: Read through this, if at all. The reader checks it for changes and closes it.
    file: File | None = None

    def __init__(self, path: str | None, shape: Sequence[int], dtype: np.dtype) -> None:
        self.path = path
        self.shape = tuple(int(size) for size in shape)
        self.dtype = np.dtype(dtype)

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def row_bytes(self) -> int:
        """The decoded size of a row; an estimate where rows are Python objects."""
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    @property
    def paths(self) -> Sequence[str]:
        """The files behind these rows: none, one, or one for each row."""
        return () if self.path is None else (self.path,)

    def read_into(self, start: int, stop: int, out: np.ndarray) -> None:
        """Fill `out` with rows start to stop, which may cover several blocks or part of one.

        `out` is C-ordered and has the array's final dtype, which may differ from the stored one.
        """
        raise NotImplementedError

    def take_into(self, rows: np.ndarray, out: np.ndarray, slots: np.ndarray) -> None:
        """Put row `rows[i]` at `out[slots[i]]`. Only asked of cheap rows; they come sorted, with repeats."""
        breaks = np.flatnonzero((np.diff(rows) != 1) | (np.diff(slots) != 1)) + 1
        edges = [0, *breaks.tolist(), len(rows)]
        for first, end in pairwise(edges):
            row, slot = int(rows[first]), int(slots[first])
            self.read_into(row, row + end - first, out[slot : slot + end - first])

    def uneven(self, dtype: np.dtype | None = None) -> "Piece":
        """These rows as objects, each a `dtype` array of its own length, if lengths can differ."""
        return self

    def close(self) -> None:
        """Give up descriptors. A later read opens them again."""
        if self.file is not None:
            self.file.close()


class Extent(Piece):
    """Rows that lie as plain C-ordered bytes: row i starts at `offset + i * stride`."""

    file: File

    def __init__(
        self, file: File, shape: Sequence[int], dtype: np.dtype, offset: int, stride: int | None = None
    ) -> None:
        super().__init__(file.path, shape, dtype)
        self.file = file
        self.offset = offset
        self.stride = self.row_bytes if stride is None else stride

    def read_into(self, start: int, stop: int, out: np.ndarray) -> None:
        stored = out if out.dtype == self.dtype else np.empty(out.shape, self.dtype)
        if self.stride == self.row_bytes:
            self.file.read_into(self.offset + start * self.stride, stored)
        else:
            self.file.gather(self.offset + np.arange(start, stop) * self.stride, self.row_bytes, stored)
        if stored is not out:
            out[...] = stored


class Values(Piece):
    """Rows that are already in memory."""

    cacheable = False

    def __init__(self, values: np.ndarray, path: str | None = None) -> None:
        super().__init__(path, values.shape, values.dtype)
        self.values = values

    def read_into(self, start: int, stop: int, out: np.ndarray) -> None:
        out[...] = self.values[start:stop]

    def take_into(self, rows: np.ndarray, out: np.ndarray, slots: np.ndarray) -> None:
        out[slots] = self.values[rows]
