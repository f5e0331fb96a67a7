"""A user's `np.memmap`, read from its file by position, so that its pages never count against RSS."""

import mmap
import os
from typing import Any

import numpy as np

from keras_bigdata.formats.entry import Entry
from keras_bigdata.formats.piece import Extent, Piece, Values
from keras_bigdata.formats.strided import InMemory, Stored
from keras_bigdata.storage.files import File


class Resident(InMemory):
    """A user's ndarray. If it is a view of a memmap, its rows come from the file where they can."""

    def __init__(self, values: np.ndarray) -> None:
        self._root = _root(values)
        super().__init__(str(getattr(self._root, "filename", None) or ""), "", np.asarray(values))

    @property
    def label(self) -> str:
        return self.path or "The array"

    def _piece(self, axis: int | None, field: tuple[str, ...]) -> Piece:
        held = super()._piece(axis, field)
        assert isinstance(held, Values)
        held.path = self.path or None
        root, rows = self._root, held.values
        # Changes to a copy-on-write map are in no file.
        if root is None or root.mode == "c" or not rows.size or not _still_there(root):
            return held
        file = File(self.path, watch=root.mode == "r")
        piece = _by_position(file, rows, root.offset + rows.ctypes.data - root.ctypes.data)
        if piece is None:
            return held
        piece.cacheable = file.watch
        return piece


def _root(values: Any) -> Any:
    """The memmap that was opened. Its slices keep its `offset`, wherever they start."""
    while isinstance(values, np.ndarray):
        if isinstance(values, np.memmap) and isinstance(values.base, mmap.mmap):
            return values
        values = values.base
    return None


def _still_there(root: Any) -> bool:
    """Whether the map's file name still leads to the file that is mapped."""
    try:
        status = os.stat(root.filename or "")
        if not os.path.exists("/proc/self/maps"):
            size = min(root.nbytes, 4096)
            return (
                File(root.filename).read(root.offset, size) == root.ravel("K").view(np.uint8)[:size].tobytes()
            )
        with open("/proc/self/maps", "rb") as maps:
            for line in maps:
                span, _, _, _, inode = line.split()[:5]
                low, high = (int(address, 16) for address in span.split(b"-"))
                if low <= root.ctypes.data < high:
                    return int(inode) == status.st_ino
    except (OSError, ValueError):
        pass
    return False


def _by_position(file: File, rows: np.ndarray, offset: int) -> Piece | None:
    if rows[:1].flags.c_contiguous:
        return Extent(file, rows.shape, rows.dtype, offset, rows.strides[0] if len(rows) > 1 else None)
    order = sorted(range(rows.ndim), key=lambda axis: -rows.strides[axis])
    if rows.transpose(order).flags.c_contiguous:
        stored: Entry = Stored(file, "", rows.shape, rows.dtype, offset, order=order)
        return stored.piece()
    spread = _Spread(file, rows, offset)
    return spread if spread.span <= abs(rows.strides[0]) else None


class _Spread(Piece):
    """Rows whose values are flipped or have gaps between them, as in `video[:, ::2]`."""

    file: File

    def __init__(self, file: File, rows: np.ndarray, offset: int) -> None:
        super().__init__(file.path, rows.shape, rows.dtype)
        self.file, self._offset, self._strides = file, offset, rows.strides
        reaches = [(size - 1) * stride for size, stride in zip(rows.shape[1:], rows.strides[1:], strict=True)]
        self._before = -sum(min(reach, 0) for reach in reaches)
        self.span = sum(map(abs, reaches)) + rows.itemsize

    def read_into(self, start: int, stop: int, out: np.ndarray) -> None:
        for row in range(start, stop):
            data = self.file.read(self._offset + row * self._strides[0] - self._before, self.span)
            out[row - start] = np.ndarray(self.shape[1:], self.dtype, data, self._before, self._strides[1:])
