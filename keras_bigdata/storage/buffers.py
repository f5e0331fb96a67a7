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
_POOLED_BYTES = 128 << 10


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
        if size < _POOLED_BYTES or dtype.hasobject:
            return np.empty(shape, dtype)
        return self._buffer(size)[:size].view(dtype).reshape(shape)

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
