"""Rows of anything that can be sliced like an array: zarr, dask, or a dataset that h5py must read."""

import numbers
import os
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_bigdata.base.errors import DataError
from keras_bigdata.formats.container import StoredArray, select_field
from keras_bigdata.formats.shard import Box, Shard, as_slices
from keras_bigdata.storage.cache import BlockCache


def row_layout(
    stored_array: StoredArray, axis: int | None, field: Sequence[str]
) -> tuple[tuple[int, ...], np.dtype]:
    """The shape and the dtype of the shard that `stored_array.shard(axis, field)` must give."""
    dtype = stored_array.field_dtype(field)
    shape = list(stored_array.shape)
    rows = 1 if axis is None else shape.pop(axis)
    return (rows, *shape, *dtype.shape), dtype.base


def in_stored_order(box: Box, axis: int) -> Box:
    """A box whose rows come first, for an array whose rows lie along `axis`."""
    return (*box[1 : axis + 1], box[0], *box[axis + 1 :])


class SlicedShard(Shard):
    """Rows read by slicing `array`, which `stored_array` describes."""

    def __init__(
        self, array: Any, stored_array: StoredArray, axis: int | None = 0, field: Sequence[str] = ()
    ) -> None:
        super().__init__(stored_array.path or None, *row_layout(stored_array, axis, field))
        self.array = array
        self.axis = axis
        self.field = tuple(field)
        if stored_array.chunks and axis is not None:
            self.block_rows = max(1, min(stored_array.chunks[axis], len(self)))
        self._object_bytes = 0
        # Chunks of whole rows are better decoded once and cached.
        chunks, shape = stored_array.chunks, stored_array.shape
        narrow = chunks and any(size < shape[each] for each, size in enumerate(chunks) if each != axis)
        #: Whether to hand `array` the slices of a box, and not those of whole rows.
        self.slices_boxes = bool(self.block_rows == 1 or narrow) and not (field or stored_array.dtype.shape)

    @property
    def row_bytes(self) -> int:
        return super().row_bytes + self._object_bytes

    def weigh_objects(self) -> None:
        """Estimate from the first rows what the objects in a row take, so that budgets can count them."""
        if self.dtype == object and self.axis is not None and len(self):
            rows = self.read_new(0, min(len(self), 4), self.dtype)
            self._object_bytes = sum(100 + getattr(value, "nbytes", 0) for value in rows.flat) // len(rows)

    def read_into(self, start: int, stop: int, out: np.ndarray) -> None:
        if start == stop:
            return
        if self.axis is None:
            out[0] = select_field(self.array[()], self.field)
            return
        rows = slice(start, stop)
        values = self.array[(*[slice(None)] * self.axis, rows) if self.axis else rows]
        values = np.moveaxis(select_field(values, self.field), self.axis, 0)
        if values.shape != out.shape:
            raise DataError(
                f"{self.path or 'An array'} gave shape {values.shape} for rows {start:,} to {stop:,}, not "
                f"{out.shape}. If it was resized while in use, open it again."
            )
        out[...] = values

    def read_box(self, box: Box, out: np.ndarray, cache: BlockCache) -> None:
        if not self.slices_boxes:
            super().read_box(box, out, cache)
        elif self.axis is None:
            out[0] = self.array[as_slices(box[1:])]
        else:
            out[...] = np.moveaxis(self.array[as_slices(in_stored_order(box, self.axis))], self.axis, 0)


class ArrayLike(StoredArray):
    """An array of another library. It needs a shape or a length, and slices."""

    def __init__(self, source: Any) -> None:
        self.array = _Sliced(source)
        shape, dtype = getattr(source, "shape", None), getattr(source, "dtype", None)
        if shape is None or not isinstance(dtype, np.dtype):
            first = self.array[0:1]
            shape, dtype = (len(source), *first.shape[1:]), first.dtype
        super().__init__("", "", shape, dtype)
        chunks = getattr(source, "chunksize", None) or getattr(source, "chunks", None)
        if isinstance(chunks, tuple) and len(chunks) == len(self.shape):
            self.chunks = chunks if all(isinstance(size, numbers.Integral) for size in chunks) else None

    @property
    def label(self) -> str:
        return f"The {type(self.array.source).__name__}"

    def _shard(self, axis: int | None, field: tuple[str, ...]) -> Shard:
        shard = SlicedShard(self.array, self, axis, field)
        # A copy in RAM could go stale, so it is kept only where it saves decoding a block again.
        shard.cacheable = shard.block_rows > 1
        # Only a library that has chunks is sure to take a slice for each axis.
        shard.slices_boxes &= self.chunks is not None
        shard.weigh_objects()
        return shard


class _Sliced:
    """Gives numpy arrays, one call at a time: PyTables and netCDF4 crash when two threads enter them."""

    turn = threading.RLock()

    def __init__(self, source: Any) -> None:
        self.source = source
        self.thread_safe = type(source).__module__.partition(".")[0] in ("zarr", "dask", "scipy")

    def __getitem__(self, index: Any) -> np.ndarray:
        if self.thread_safe:
            return self._read(index)
        with self.turn:
            return self._read(index)

    def _read(self, index: Any) -> np.ndarray:
        values = self.source[index]
        return np.asarray(values.toarray() if hasattr(values, "toarray") else values)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: setattr(_Sliced, "turn", threading.RLock()))
