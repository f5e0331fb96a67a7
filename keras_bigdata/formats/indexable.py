"""Rows of anything that can be sliced like an array: zarr, dask, or a dataset that h5py must read."""

import numbers
import os
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_bigdata.formats.container import Entry
from keras_bigdata.formats.shard import Piece
from keras_bigdata.base.errors import DataError


def row_layout(entry: Entry, axis: int | None, field: Sequence[str]) -> tuple[tuple[int, ...], np.dtype]:
    """The shape and the dtype of the piece that `entry.piece(axis, field)` must give."""
    dtype = entry.field_dtype(field)
    shape = list(entry.shape)
    rows = 1 if axis is None else shape.pop(axis)
    return (rows, *shape, *dtype.shape), dtype.base


class Indexable(Piece):
    """Rows read by slicing `source`, which `entry` describes."""

    def __init__(self, source: Any, entry: Entry, axis: int | None = 0, field: Sequence[str] = ()) -> None:
        super().__init__(entry.path or None, *row_layout(entry, axis, field))
        self.source = source
        self.axis = axis
        self.field = tuple(field)
        if entry.chunks and axis is not None:
            self.block_rows = max(1, min(entry.chunks[axis], len(self)))
        self._object_bytes = 0

    @property
    def row_bytes(self) -> int:
        return super().row_bytes + self._object_bytes

    def weigh_objects(self) -> None:
        """Estimate from the first rows what the objects in a row take, so that budgets can count them."""
        if self.dtype == object and self.axis is not None and len(self):
            rows = np.empty((min(len(self), 4), *self.shape[1:]), object)
            self.read_into(0, len(rows), rows)
            self._object_bytes = sum(100 + getattr(value, "nbytes", 0) for value in rows.flat) // len(rows)

    def read_into(self, start: int, stop: int, out: np.ndarray) -> None:
        if start == stop:
            return
        if self.axis is None:
            out[0] = self._selected(self.source[()])
            return
        rows = slice(start, stop)
        values = self.source[(*[slice(None)] * self.axis, rows) if self.axis else rows]
        values = np.moveaxis(self._selected(values), self.axis, 0)
        if values.shape != out.shape:
            raise DataError(
                f"{self.path or 'An array'} gave shape {values.shape} for rows {start:,} to {stop:,}, not "
                f"{out.shape}. If it was resized while in use, open it again."
            )
        out[...] = values

    def _selected(self, values: Any) -> Any:
        for name in self.field:
            values = values[name]
        return values


class Foreign(Entry):
    """An array of another library. It needs a shape or a length, and slices."""

    def __init__(self, source: Any) -> None:
        self.source = _Sliced(source)
        shape, dtype = getattr(source, "shape", None), getattr(source, "dtype", None)
        if shape is None or not isinstance(dtype, np.dtype):
            first = self.source[0:1]
            shape, dtype = (len(source), *first.shape[1:]), first.dtype
        super().__init__("", "", shape, dtype)
        chunks = getattr(source, "chunksize", None) or getattr(source, "chunks", None)
        if isinstance(chunks, tuple) and len(chunks) == len(self.shape):
            self.chunks = chunks if all(isinstance(size, numbers.Integral) for size in chunks) else None

    @property
    def label(self) -> str:
        return f"The {type(self.source.source).__name__}"

    def _piece(self, axis: int | None, field: tuple[str, ...]) -> Piece:
        piece = Indexable(self.source, self, axis, field)
        # A copy in RAM could go stale, so it is kept only where it saves decoding a block again.
        piece.cacheable = piece.block_rows > 1
        piece.weigh_objects()
        return piece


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
