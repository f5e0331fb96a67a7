"""Arrays in memory that a process shares with its workers.

All segments are ranges of one nameless file in RAM, whose descriptor the workers inherit. The kernel frees
it when the last process lets go, so nothing is left after SIGKILL and no tracker process is needed.
"""

import ctypes
import functools
import mmap
import os
import sys
import tempfile
import threading
import weakref
from collections import deque
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from keras_bigdata.storage.buffers import Loan

# Enough for any look-ahead. A caller that hoards batches gets ordinary memory from then on.
MAX_SEGMENTS = 1024


@functools.cache
def _libc() -> ctypes.CDLL:
    # Python's mmap keeps a descriptor for each mapping, which a kept batch would hold past `close`.
    libc = ctypes.CDLL(None, use_errno=True)
    span = (ctypes.c_void_p, ctypes.c_size_t)
    libc.mmap.argtypes = [*span, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64]
    libc.mmap.restype = ctypes.c_void_p
    libc.madvise.argtypes = [*span, ctypes.c_int]
    libc.munmap.argtypes = span
    return libc


class Segment:
    """A range of the shared file, mapped for as long as this object lives."""

    def __init__(self, descriptor: int, offset: int, size: int, *, owned: bool = False) -> None:
        access = mmap.PROT_READ | mmap.PROT_WRITE
        self.address: int = _libc().mmap(None, size, access, mmap.MAP_SHARED, descriptor, offset)
        if self.address == ctypes.c_void_p(-1).value:
            raise OSError(ctypes.get_errno(), "cannot map shared memory")
        self.offset, self.size = offset, size
        # At exit a thread or a handler may still be reading a batch.
        weakref.finalize(self, _unmap, self.address, size, os.getpid() if owned else None).atexit = False


def _unmap(address: int, size: int, owner: int | None) -> None:
    if owner == os.getpid():
        _libc().madvise(address, size, mmap.MADV_REMOVE)
    _libc().munmap(address, size)


class Place(NamedTuple):
    """Where an array lies in the shared file."""

    offset: int
    size: int
    start: int
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None
    dtype: np.dtype


class Lease(Loan):
    """One use of a segment. It is the base of every array on it, so it lives as long as the last of them."""

    def __init__(self, segment: Segment, home: deque[Segment] | None = None) -> None:
        self.segment = segment
        self._home = None if home is None else weakref.ref(home)
        self.__array_interface__ = {
            "version": 3,
            "typestr": "|u1",
            "shape": (segment.size,),
            "data": (segment.address, False),
        }

    def __del__(self) -> None:
        # This can run inside any allocation on any thread, so it takes no lock.
        if self._home is not None and (home := self._home()) is not None:
            home.append(self.segment)

    def array(self, shape: Any, dtype: Any, start: int = 0, strides: Any = None) -> np.ndarray:
        return np.ndarray(shape, dtype, np.asarray(self), start, strides)

    def place(self, array: np.ndarray) -> Place:
        start = array.__array_interface__["data"][0] - self.segment.address
        return Place(self.segment.offset, self.segment.size, start, array.shape, array.strides, array.dtype)


def lease_of(array: np.ndarray) -> Lease | None:
    """The lease behind an array or a view of it; None for ordinary memory."""
    base: object = array
    while isinstance(base, np.ndarray):
        base = base.base
    return base if isinstance(base, Lease) else None


def _open_nameless() -> int | None:
    if sys.platform != "linux" or sys.maxsize < 2**32:
        return None
    # This one is not bound by the size of /dev/shm, which containers keep at 64 MB.
    with suppress(AttributeError, OSError):
        return os.memfd_create("keras_bigdata")
    with suppress(OSError), tempfile.TemporaryFile(dir="/dev/shm") as file:
        return os.dup(file.fileno())
    return None


class Arena:
    """Hands out segments and takes them back. At most `spare` times the largest one lies idle."""

    def __init__(self, spare: int) -> None:
        self.descriptor = _open_nameless()
        self._spare = spare
        self._lock = threading.Lock()
        self._idle: deque[Segment] = deque()
        self._segments: weakref.WeakSet[Segment] = weakref.WeakSet()
        self._end = self._largest = 0

    def lease(self, size: int) -> Lease | None:
        """Room for `size` bytes, or None where shared memory is missing or full."""
        with self._lock:
            if self.descriptor is None:
                return None
            size = -(-size // mmap.ALLOCATIONGRANULARITY) * mmap.ALLOCATIONGRANULARITY
            self._largest = max(self._largest, size)
            idle = [self._idle.popleft() for _ in range(len(self._idle))]
            # Of equal ones the latest, whose pages are the likeliest to be mapped and cached.
            fitting = [segment for segment in reversed(idle) if size <= segment.size <= 2 * size]
            segment = min(fitting, key=lambda segment: segment.size, default=None)
            if segment is not None:
                idle.remove(segment)
            excess = sum(each.size for each in idle) - self._spare * self._largest
            while excess > 0:
                excess -= idle.pop(0).size
            self._idle.extendleft(reversed(idle))
            segment = segment or self._grow(self.descriptor, size)
            return None if segment is None else Lease(segment, self._idle)

    def _grow(self, descriptor: int, size: int) -> Segment | None:
        # Offsets are never used twice, so a worker's mapping of a dropped segment can mislead nobody.
        offset, self._end = self._end, self._end + size
        with suppress(OSError):
            if len(self._segments) < MAX_SEGMENTS:
                segment = Segment(descriptor, offset, size, owned=True)
                # Reserving the pages turns a lack of room into an error here, and not SIGBUS at a write.
                os.posix_fallocate(descriptor, offset, size)
                self._segments.add(segment)
                return segment
        self._idle.clear()
        return None

    def holds(self, lease: Lease) -> bool:
        return lease.segment in self._segments

    def close(self) -> None:
        """Free all that is idle. Arrays that were handed out stay valid until they are dropped."""
        with self._lock:
            self.abandon()

    def abandon(self) -> None:
        """Close without the lock, which a fork may have copied while it was held."""
        descriptor, self.descriptor = self.descriptor, None
        if descriptor is not None:
            os.close(descriptor)
        self._idle = deque()
