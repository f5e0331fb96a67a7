"""Images that are already arrays, left in the dtype and the place where they are."""

import os
from typing import Any

import numpy as np

from keras_bigdata.arrays.disk_array import DiskArray, row_numbers
from keras_bigdata.storage.cache import BlockCache


class Rows:
    """A run of the rows of a DiskArray, which stay on disk."""

    def __init__(self, whole: DiskArray, rows: range) -> None:
        self.whole, self.start = whole, rows.start
        self.shape, self.dtype, self.ndim = (len(rows), *whole.shape[1:]), whole.dtype, whole.ndim

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> Any:
        count = len(self)
        rows = np.arange(*index.indices(count)) if isinstance(index, slice) else row_numbers(index, count)
        return self.whole[rows + self.start]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:], dtype)


def lazy(x: Any) -> Any:
    """An ndarray for what is in RAM, and a lazy array for what may be larger than it."""
    if isinstance(x, DiskArray | Rows):
        return x
    if isinstance(x, np.memmap | str | os.PathLike) or hasattr(x, "chunks"):
        from keras_bigdata.arrays.opening import as_array

        return as_array(x)
    return np.asarray(x)


def part(x: Any, rows: range) -> Any:
    if len(rows) == len(x):
        return x
    if isinstance(x, Rows):
        return Rows(x.whole, range(x.start + rows.start, x.start + rows.stop))
    return x[rows.start : rows.stop] if isinstance(x, np.ndarray) else Rows(x, rows)


def column(y: Any, rows: range) -> Any:
    """Labels and weights are read at once. Masks may be as large as the images, and stay on disk."""
    return np.asarray(part(y, rows)) if y.ndim <= 2 else part(y, rows)


def take(x: DiskArray | Rows, rows: Any, cache: BlockCache) -> np.ndarray:
    """`x[rows]`, with compressed blocks kept in `cache`."""
    whole, start = (x.whole, x.start) if isinstance(x, Rows) else (x, 0)
    out = np.empty((len(rows), *x.shape[1:]), x.dtype)
    whole._reader.take(row_numbers(rows, len(x)) + start, out, cache)
    return out


def distinct(y: Any, rows: range) -> np.ndarray:
    step = max(1, (1 << 22) // max(1, int(np.prod(y.shape[1:]))))
    found = np.empty(0, y.dtype)
    for start in rows[::step]:
        found = np.union1d(found, y[start : min(start + step, rows.stop)])
    return found


def check_rank(shape: tuple[int, ...]) -> None:
    if len(shape) != 4:
        raise ValueError(
            f"The images must have rank 4 (samples, and each one's rows, columns and channels), but their "
            f"shape is {shape}. Grey images need a channel axis too: x[..., None]."
        )
