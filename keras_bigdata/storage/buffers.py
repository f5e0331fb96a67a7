"""Memory for batches. Filling a buffer again is much faster than faulting in a fresh one."""

import math
import mmap
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from keras_bigdata.base.forks import Lock

PAGE = 4096
POOLED_BYTES = 128 << 10


def aligned(size: int) -> np.ndarray:
    """Bytes that start on a page, as direct reads need."""
    raw = np.empty(size + PAGE, np.uint8)
    return raw[-raw.ctypes.data % PAGE :][:size]


def _pages(size: int) -> np.ndarray:
    # Freed heap memory stays with the thread that used it; a mapping goes back to the system at once.
    if sys.platform == "win32":
        return np.frombuffer(mmap.mmap(-1, size), np.uint8)
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    if hasattr(mmap, "MADV_HUGEPAGE"):
        with suppress(OSError):
            pages.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(pages, np.uint8)


def _holders(buffers: list[np.ndarray], index: int) -> int:
    return sys.getrefcount(buffers[index])


_UNHELD = _holders([np.empty(0)], 0)


class Loan:
    """One use of memory that we manage. numpy makes the array on it the `base` of all further views."""

    def __init__(self, memory: np.ndarray) -> None:
        self._memory = memory
        self.__array_interface__ = memory.__array_interface__


def _lend(memory: np.ndarray, shape: Sequence[int], dtype: np.dtype) -> np.ndarray:
    return np.asarray(Loan(memory)).view(dtype).reshape(shape)


def split_rows(array: np.ndarray, rows: int) -> list[np.ndarray]:
    """`array` in parts of that many rows. For `views_of`, a large part of a pool's array stands alone."""
    parts = [array[start : start + rows] for start in range(0, len(array), rows)]
    if (
        len(parts) < 2
        or parts[0].nbytes < POOLED_BYTES
        or type(getattr(array.base, "base", None)) is not Loan
    ):
        return parts
    return [_lend(part.reshape(-1).view(np.uint8), part.shape, part.dtype) for part in parts]


def _base_references(view: np.ndarray) -> int:
    return sys.getrefcount(view.base)


_ONE_VIEW = _base_references(np.empty(1).view())


def views_of(view: np.ndarray) -> int | None:
    """How many references lead to the memory of `view`, itself included. None if that cannot be known."""
    if not isinstance(view.base, np.ndarray):
        return None
    if not (view.base.flags.owndata or isinstance(view.base.base, Loan)):
        return None
    return _base_references(view) - _ONE_VIEW + 1


class BufferPool:
    """Hands out arrays, and keeps up to `capacity` bytes of them for another use."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._buffers: list[np.ndarray] = []
        self._lock = Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return BufferPool, (self.capacity,)

    def empty(self, shape: Sequence[int], dtype: np.dtype) -> np.ndarray:
        dtype = np.dtype(dtype)
        size = math.prod(shape) * dtype.itemsize
        if size < POOLED_BYTES or dtype.hasobject:
            return np.empty(shape, dtype)
        return _lend(self._buffer(size)[:size], shape, dtype)

    def _buffer(self, size: int) -> np.ndarray:
        with self._lock:
            buffers = self._buffers
            # JAX aliases numpy memory, so a buffer is reused only once nobody else holds it.
            for index in reversed(range(len(buffers))):
                if size <= len(buffers[index]) <= size * 1.25 and _holders(buffers, index) == _UNHELD:
                    buffers.append(buffers.pop(index))
                    return buffers[-1]
            fresh = _pages(size)
            buffers.append(fresh)
            excess = sum(map(len, buffers)) - self.capacity
            while excess > 0:
                excess -= len(buffers.pop(0))
            return fresh

    def clear(self) -> None:
        with self._lock:
            self._buffers.clear()
