"""Images that are already arrays, left in the dtype and the place where they are."""

import functools
import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from keras_bigdata.arrays.disk_array import DiskArray
from keras_bigdata.arrays.opening import as_array
from keras_bigdata.arrays.scan import scan
from keras_bigdata.base.rows import row_numbers
from keras_bigdata.loading.loader import Loader
from keras_bigdata.storage.cache import BlockCache


class RowRange:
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
    if isinstance(x, DiskArray | RowRange):
        return x
    if isinstance(x, np.memmap | str | os.PathLike) or hasattr(x, "chunks"):
        return as_array(x)
    # numpy would gather every batch, and a flow has no last one.
    if isinstance(x, Iterator | Loader):
        raise TypeError(
            f"An array is needed here, but a {type(x).__name__} gives batches. Pass the array itself, which "
            "may be a path or on disk. For picture files pass a sample, from the flow of a plain "
            "ImageDataGenerator(): np.concatenate([next(flow)[0] for _ in range(20)])."
        )
    return np.asarray(x)


def part(x: Any, rows: range) -> Any:
    if len(rows) == len(x):
        return x
    if isinstance(x, RowRange):
        return RowRange(x.whole, range(x.start + rows.start, x.start + rows.stop))
    return x[rows.start : rows.stop] if isinstance(x, np.ndarray) else RowRange(x, rows)


def column(y: Any, rows: range) -> Any:
    """Labels and weights are read at once. Masks may be as large as the images, and stay on disk."""
    return np.asarray(part(y, rows)) if y.ndim <= 2 else part(y, rows)


def take(x: DiskArray | RowRange, rows: Any, cache: BlockCache) -> np.ndarray:
    """`x[rows]`, with compressed blocks kept in `cache`."""
    whole, start = (x.whole, x.start) if isinstance(x, RowRange) else (x, 0)
    return whole.layout.take(row_numbers(rows, len(x)) + start, cache)


def slabs(x: Any, rows: range, values: int) -> Iterator[np.ndarray]:
    """A run of the rows of what `lazy` gave, about so many values at a time."""
    whole, start = (x.whole, x.start) if isinstance(x, RowRange) else (as_array(x), 0)
    rows = range(start + rows.start, start + rows.stop)
    return (slab for _, slab in scan(whole.layout, rows, size=values * x.dtype.itemsize))


def distinct(y: Any, rows: range) -> np.ndarray:
    return functools.reduce(np.union1d, slabs(y, rows, 1 << 22), np.empty(0, y.dtype))


def check_rank(shape: tuple[int, ...]) -> None:
    if len(shape) != 4:
        raise ValueError(
            f"The images must have rank 4 (samples, and each one's rows, columns and channels), but their "
            f"shape is {shape}. Grey images need a channel axis too: x[..., None]."
        )


def subset_rows(count: int, subset: str | None, generator: Any) -> range:
    if subset is None:
        return range(count)
    if subset not in ("training", "validation"):
        raise ValueError(f"subset={subset!r} is unknown. Use 'training' or 'validation'.")
    cut = int(count * (generator._validation_split or 0))
    return range(cut) if subset == "validation" else range(cut, count)
