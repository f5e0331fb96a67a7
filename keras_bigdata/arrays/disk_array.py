"""Many files as one lazy, read-only array."""

import operator
from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np

from keras_bigdata.arrays.indexing import read_index
from keras_bigdata.arrays.layout import Layout
from keras_bigdata.arrays.scan import scan
from keras_bigdata.base.rows import row_numbers
from keras_bigdata.formats.shard import Shard
from keras_bigdata.storage.cache import BlockCache

# Enough that a loop over single rows decodes each block once. Only indexing fills it: a Loader has its own.
_CACHE_BYTES = 32 << 20


class DiskArray:
    """A read-only array whose rows stay in their files until they are asked for. `open_array` makes one.

    Index it with an integer, a slice, a mask, or rows in any order, to get a new numpy array. With an
    index for later axes too, only that part of the samples is read.

    >>> frames = kbd.open_array("part_*.h5", "frames")
    >>> frames[[7, 2, 7]].shape
    (3, 64, 64)
    >>> frames.locate(1000)
    ('part_3.h5', 24)
    """

    def __init__(self, pieces: Sequence[Shard] | Layout, *, dtype: Any = None) -> None:
        #: For the rest of the package, and no part of the public interface.
        self.layout = pieces if isinstance(pieces, Layout) else Layout(pieces, dtype)
        self._cache = BlockCache(max(_CACHE_BYTES, 2 * self.layout.block_bytes))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.layout.shape

    @property
    def dtype(self) -> np.dtype:
        return self.layout.dtype

    @property
    def ndim(self) -> int:
        return len(self.layout.shape)

    @property
    def files(self) -> list[str]:
        """The paths behind the array, in the order of their rows."""
        return list(self.layout.files)

    def __len__(self) -> int:
        return self.layout.shape[0]

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, tuple):
            return read_index(self.layout, index, self._cache)
        if index is Ellipsis:
            index = slice(None)
        count = len(self)
        rows = np.arange(*index.indices(count)) if isinstance(index, slice) else row_numbers(index, count)
        values = self.layout.take(rows.reshape(-1), self._cache)
        return values.reshape(rows.shape + self.shape[1:]) if rows.ndim else values[0]

    def __iter__(self) -> Iterator[Any]:
        for _, values in scan(self.layout, size=1 << 20):
            yield from values

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("A DiskArray becomes a numpy array only by being read, which is a copy.")
        return np.asarray(self[:], dtype)

    def locate(self, row: int) -> tuple[str | None, int]:
        """The file that holds `row`, and the row's number in it. Rows in memory have no file."""
        return self.layout.locate(int(row_numbers(operator.index(row), len(self))))

    def close(self) -> None:
        """Close the files and drop cached blocks. A later read opens them again."""
        self.layout.close()
        self._cache.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<DiskArray {self.layout.shape} {self.layout.dtype} in {self.layout.where()}>"
