"""Rows of anything that can be sliced like an array: zarr, dask, or a dataset that h5py must read."""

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
        values = self.sliced(start, stop)
        if values.shape != out.shape:
            raise DataError(
                f"{self.path or 'An array'} gave shape {values.shape} for rows {start:,} to {stop:,}, not "
                f"{out.shape}. If it was resized while in use, open it again."
            )
        self.put(values, out)

    def put(self, values: np.ndarray, out: np.ndarray) -> None:
        """Copy what `array` gave to its place."""
        out[...] = values

    def sliced(self, start: int, stop: int) -> np.ndarray:
        """Rows start to stop, in whatever dtype `array` gives them."""
        axis, rows = self.axis or 0, slice(start, stop)
        values = self.array[(*[slice(None)] * axis, rows) if axis else rows]
        return np.moveaxis(select_field(values, self.field), axis, 0)

    def read_box(self, box: Box, out: np.ndarray, cache: BlockCache) -> None:
        if not self.slices_boxes:
            super().read_box(box, out, cache)
        elif self.axis is None:
            out[0] = self.array[as_slices(box[1:])]
        else:
            self.put(np.moveaxis(self.array[as_slices(in_stored_order(box, self.axis))], self.axis, 0), out)
