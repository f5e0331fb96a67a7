"""Arrays that lie as plain bytes, in any order of axes, with the samples along any of them."""

import math
from collections.abc import Sequence

import numpy as np

from keras_bigdata.storage.decoded import Decoded, Inflated, Source, file_of
from keras_bigdata.formats.container import Entry
from keras_bigdata.formats.shard import Extent, Piece, Values

MAX_AXES = 32
_PAGE = 4096
_SMALL_BLOCK = 1 << 18
_BLOCK = 1 << 20
_LARGE_BLOCK = 1 << 24
_RUNS_AT_ONCE = 1 << 16


def is_shape(shape: object) -> bool:
    """Whether a file's claim could be an array's shape. Its byte count is the caller's to check."""
    if not isinstance(shape, tuple | list) or len(shape) > MAX_AXES:
        return False
    if not all(type(size) is int and 0 <= size < 1 << 63 for size in shape):
        return False
    # An array without elements takes no bytes, so the file's size puts no bound on its other axes.
    return all(shape) or math.prod(size for size in shape if size) < 1 << 31


def is_sound(dtype: np.dtype) -> bool:
    """Whether every field lies within its record. numpy's own check overflows, and a copy then crashes."""
    if dtype.subdtype:
        return dtype.itemsize == math.prod(dtype.shape) * dtype.base.itemsize and is_sound(dtype.base)
    fields = (dtype.fields or {}).values()
    inside = all(0 <= at <= dtype.itemsize - inner.itemsize and is_sound(inner) for inner, at, *_ in fields)
    return inside and dtype.itemsize >= 0


class Stored(Entry):
    """An array at `offset`. `order` lists its axes from slowest to fastest, where neither C nor Fortran."""

    def __init__(
        self,
        file: Source,
        key: str,
        shape: Sequence[int],
        dtype: np.dtype,
        offset: int,
        fortran: bool = False,
        order: Sequence[int] | None = None,
    ) -> None:
        super().__init__(file.path, key, shape, dtype)
        self.source = file
        self.offset = offset
        self.order = tuple(order or range(len(self.shape))[:: -1 if fortran else 1])
        if isinstance(file, Decoded):
            self.compression = "deflate" if isinstance(file, Inflated) else "pickled text"

    def _piece(self, axis: int | None, field: tuple[str, ...]) -> Piece:
        shape, order = self.shape, self.order
        if axis is None:
            shape, order, axis = (1, *shape), (0, *(each + 1 for each in order)), 0
        wanted = [axis, *(each for each in range(len(shape)) if each != axis)]
        element = self.field_dtype(field)
        rows = (*(shape[each] for each in wanted), *element.shape)
        in_order = [each for each in order if shape[each] > 1] == [each for each in wanted if shape[each] > 1]
        if not isinstance(self.source, Decoded) and (in_order or 0 in shape):
            if not field:
                return Extent(self.source, rows, self.dtype, self.offset)
            # Small records are cheaper to read whole than field by field.
            start = _field_offset(self.dtype, field)
            if start is not None and math.prod(shape) == shape[axis] and self.dtype.itemsize >= 256:
                return Extent(self.source, rows, element.base, self.offset + start, self.dtype.itemsize)
        stored = [shape[each] for each in order]
        return Strided(self, rows, element.base, stored, [order.index(each) for each in wanted], field)


class Strided(Piece):
    """Rows that need decoding, gathering or transposing.

    The bytes are a C-ordered array of shape `stored`, and the rows are `array.transpose(axes)[field]`.
    So a range of rows is `runs` byte ranges, one for each index of the axes before the sample axis.
    """

    def __init__(
        self,
        entry: Stored,
        shape: Sequence[int],
        dtype: np.dtype,
        stored: list[int],
        axes: list[int],
        field: tuple[str, ...],
    ) -> None:
        super().__init__(entry.path, shape, dtype)
        self.source = entry.source
        self.file = file_of(entry.source)
        self.offset = entry.offset
        self.element = entry.dtype
        self.stored = stored
        self.axes = axes
        self.field = field
        self.runs = math.prod(stored[: axes[0]])
        self.run_bytes = math.prod(stored[axes[0] + 1 :]) * self.element.itemsize
        self.block_rows = max(1, min(len(self), self._block_rows()))
        if isinstance(self.source, Decoded) and self.runs == 1 and self.run_bytes:
            self.source = self.source.aligned(self.offset, self.block_rows * self.run_bytes)
            self.checkpointed = True

    def _block_rows(self) -> int:
        row = self.runs * self.run_bytes
        if not row:
            return 1
        if isinstance(self.source, Decoded):
            if self.runs > 1:
                return min(self.runs * _SMALL_BLOCK, _LARGE_BLOCK) // row
            return min(max(len(self) * row // 256, _SMALL_BLOCK), _BLOCK) // row
        if self.runs == 1 or self.run_bytes >= _PAGE:
            return 1
        # Wide rows get larger blocks, or every read would fetch only a few bytes.
        return min(max(self.runs * 256, _BLOCK // 2), _LARGE_BLOCK) // row

    def read_into(self, start: int, stop: int, out: np.ndarray) -> None:
        if not out.size:
            return
        if self.runs == 1 and self.axes == sorted(self.axes) and not self.field and out.dtype == self.element:
            self.source.read_into(self.offset + start * self.run_bytes, out)
            return
        step = max(1, _LARGE_BLOCK // (self.runs * self.run_bytes))
        for first in range(start, stop, step):
            end = min(first + step, stop)
            shape = list(self.stored)
            shape[self.axes[0]] = end - first
            rows = self._read_runs(first, end).reshape(-1).view(self.element).reshape(shape)
            out[first - start : end - start] = _select(rows.transpose(self.axes), self.field)

    def _read_runs(self, start: int, stop: int) -> np.ndarray:
        first, size = start * self.run_bytes, (stop - start) * self.run_bytes
        stride = len(self) * self.run_bytes
        runs = np.empty((self.runs, size), np.uint8)
        if self.runs == 1 or size == stride:
            self.source.read_into(self.offset + first, runs)
        elif stride - size <= (_SMALL_BLOCK if isinstance(self.source, Decoded) else _PAGE):
            # Reading across a short gap costs less than another call.
            count = max(1, _BLOCK // stride)
            for run in range(0, self.runs, count):
                slab = np.empty((min(count, self.runs - run), stride), np.uint8)
                self.source.read_into(self.offset + run * stride, slab)
                runs[run : run + count] = slab[:, first : first + size]
        else:
            for run in range(0, self.runs, _RUNS_AT_ONCE):
                part = runs[run : run + _RUNS_AT_ONCE]
                self.source.gather(self.offset + first + np.arange(run, run + len(part)) * stride, size, part)
        return runs


class InMemory(Entry):
    """An array that is already in RAM."""

    def __init__(self, path: str, key: str, values: np.ndarray) -> None:
        super().__init__(path, key, values.shape, values.dtype)
        self.values = values

    def _piece(self, axis: int | None, field: tuple[str, ...]) -> Piece:
        rows = self.values[None] if axis is None else np.moveaxis(self.values, axis, 0)
        return Values(_select(rows, field), self.path)


def _select(rows: np.ndarray, field: Sequence[str]) -> np.ndarray:
    for name in field:
        rows = rows[name]
    return rows


def _field_offset(dtype: np.dtype, field: Sequence[str]) -> int | None:
    """Where a field starts in its record; None if it is spread over an array of inner records."""
    offset = 0
    for name in field:
        if dtype.fields is None:
            return None
        offset += dtype.fields[name][1]
        dtype = dtype[name]
    return offset
