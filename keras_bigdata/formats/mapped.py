"""A user's np.memmap, or any view of one, read by position from the file behind it."""

import math
import mmap
import os
from contextlib import suppress
from typing import Any

import numpy as np

from keras_bigdata.formats.container import Entry
from keras_bigdata.formats.indexable import Indexable
from keras_bigdata.formats.shard import Extent, Piece
from keras_bigdata.formats.strided import InMemory, Stored
from keras_bigdata.storage.descriptors import Descriptor
from keras_bigdata.storage.local import File, retrying

_PAGE = 4096
_STEP_BYTES = 1 << 22


def entry(array: np.ndarray) -> Entry:
    """An entry for any numpy array. One in RAM, or mapped copy-on-write, is used where it is."""
    root: Any = array
    while root is not None and not isinstance(getattr(root, "base", None), mmap.mmap):
        root = getattr(root, "base", None)
    if not isinstance(root, np.memmap) or not root.filename:
        return InMemory("", "", np.asarray(array))
    path = os.fspath(root.filename)
    if root.mode == "c" or not array.size or not _still_at(root, path):
        return InMemory(path, "", np.asarray(array))
    # A view keeps its parent's `.offset`, so only the addresses say where it starts.
    offset = root.offset + array.ctypes.data - root.ctypes.data
    return _Mapped(_Pinned(path, watch=root.mode == "r"), array, offset)


def _still_at(root: Any, path: str) -> bool:
    """Whether `path` is still the file that was mapped, as far as the system tells."""
    with suppress(OSError), open("/proc/self/maps", "rb") as regions:
        for line in regions:
            low, high = (int(address, 16) for address in line.split(maxsplit=1)[0].split(b"-"))
            if low <= root.ctypes.data < high and line.rstrip().endswith(b"(deleted)"):
                return False
    try:
        with open(path, "rb") as file:
            file.seek(root.offset)
            start = root.offset % mmap.ALLOCATIONGRANULARITY
            if os.fstat(file.fileno()).st_size != root.base.size():
                return False
            head = root.base[start : start + _PAGE]
            return bool(file.read(len(head)) == head)
    except OSError:
        return False


class _Pinned(File):
    """Like the map, stays with its file when that is deleted, renamed or replaced."""

    def __init__(self, path: str, *, watch: bool) -> None:
        super().__init__(path, watch=watch)
        self._named = self.location
        self._pin = retrying(path, lambda: Descriptor(self._named))
        if os.path.isfile(alias := f"/dev/fd/{self._pin.number}"):
            self.location = alias

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "location": self._named, "_pin": None}


class _Mapped(Entry):
    def __init__(self, file: File, array: np.ndarray, offset: int) -> None:
        super().__init__(file.path, "", array.shape, array.dtype)
        self.file, self.offset, self.strides = file, offset, array.strides
        self.order = sorted(range(array.ndim), key=lambda axis: -array.strides[axis])
        self.gapless = array.transpose(self.order).flags.c_contiguous
        self.whole_rows = array.ndim > 0 and array[:1].flags.c_contiguous and array.strides[0] > 0

    def _piece(self, axis: int | None, field: tuple[str, ...]) -> Piece:
        piece: Piece
        if self.gapless:
            piece = Stored(self.file, "", self.shape, self.dtype, self.offset, order=self.order).piece(
                axis, field
            )
        elif self.whole_rows and axis == 0 and not field:
            piece = Extent(self.file, self.shape, self.dtype, self.offset, self.strides[0])
        else:
            piece = Indexable(self, self, axis, field)
            piece.file = self.file
            if axis is not None and abs(self.strides[axis]) < min(_PAGE, max(map(abs, self.strides))):
                piece.block_rows = max(1, min(len(piece), _STEP_BYTES // piece.row_bytes))
        piece.cacheable = self.file.watch
        return piece

    def __getitem__(self, index: Any) -> np.ndarray:
        shape, offset = list(self.shape), self.offset
        for axis, part in enumerate(index if isinstance(index, tuple) else (index,)):
            start, stop, _ = part.indices(shape[axis])
            shape[axis], offset = stop - start, offset + start * self.strides[axis]
        out = np.empty(shape, self.dtype)
        self._read(offset, out)
        return out

    def _read(self, offset: int, out: np.ndarray) -> None:
        """Read the bytes that span `out`, halving it while they are too many or mostly gaps."""
        reach = [(size - 1) * stride for size, stride in zip(out.shape, self.strides, strict=True)]
        span = sum(map(abs, reach)) + out.itemsize
        axis = max(range(out.ndim), key=lambda each: abs(self.strides[each]) * (out.shape[each] > 1))
        gap = abs(self.strides[axis]) - (span - abs(reach[axis]))
        if math.prod(out.shape) > 1 and reach[axis] and (span > _STEP_BYTES or gap > 8 * _PAGE):
            half = out.shape[axis] // 2
            first, second = np.split(out, [half], axis)
            self._read(offset, first)
            self._read(offset + half * self.strides[axis], second)
            return
        low = sum(min(0, each) for each in reach)
        out[...] = np.ndarray(out.shape, self.dtype, self.file.read(offset + low, span), -low, self.strides)
