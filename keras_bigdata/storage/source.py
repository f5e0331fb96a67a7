"""The interface through which every format reads its bytes."""

import errno
import io
import os
from abc import ABC, abstractmethod
from collections.abc import Hashable
from typing import Any

import numpy as np

from keras_bigdata.base.errors import DataError


class ByteSource(ABC):
    """Bytes that can be read by position, as they were when this was made: a read gives those or raises.

    An implementation gives `read_ranges`. It is used from many threads at once, survives a fork, and pickles
    as a description.
    """

    #: The name that the user gave, for messages, and the one under which it can be opened again from anywhere.
    path: str
    location: str
    size: int
    #: A smaller read costs about as much as one of this many bytes, so smaller rows are best read in blocks.
    read_size = 0
    #: How many threads should read at once, where that is more than the cores would keep busy.
    concurrency = 1
    #: When the bytes were last written, in nanoseconds, if that and `size` are what `version` rests on.
    modified_ns: int | None = None

    @property
    def version(self) -> Hashable | None:
        """Differs between two openings if the bytes have changed. None if they may change unnoticed."""
        return None

    @property
    def identity(self) -> tuple[str, str] | None:
        """A name and a version that stand for just these bytes in any process; None if there are none."""
        return None

    @abstractmethod
    def read_ranges(self, offsets: np.ndarray, sizes: np.ndarray | int, out: Any) -> None:
        """Read many ranges, back to back, into the start of `out`."""

    def read_into(self, offset: int, out: Any) -> None:
        """Fill `out`, a C-ordered array or another buffer, from `offset` on."""
        self.read_ranges(np.array([offset]), bytes_of(out).nbytes, out)

    def read(self, offset: int, size: int) -> bytearray:
        self._require(offset, size)
        data = bytearray(size)
        self.read_into(offset, data)
        return data

    def stream(self, buffer_size: int = io.DEFAULT_BUFFER_SIZE) -> io.BufferedReader:
        """A file object with a position of its own, for parsers."""
        return io.BufferedReader(Stream(self), buffer_size)

    def warm(self, offset: int, size: int) -> None:  # noqa: B027
        """Bring a range nearer, if there is a cache for it outside this process. It may wait, but never raises."""

    def is_warm(self, offset: int) -> bool:
        """Whether `warm` would gain nothing for the byte at `offset`. It never waits and never raises."""
        return True

    def check(self) -> None:  # noqa: B027
        """Raise DataError if the bytes have changed since this was made."""

    def close(self) -> None:  # noqa: B027
        """Give up descriptors and connections. A later read opens them again."""

    def _checked(self, offsets: np.ndarray, sizes: np.ndarray | int) -> tuple[np.ndarray, np.ndarray]:
        """The arguments of `read_ranges` as two int64 arrays, if all the ranges lie within the bytes."""
        starts = np.ascontiguousarray(offsets, np.int64)
        lengths = np.empty_like(starts)
        lengths[:] = sizes
        if len(starts):
            self._require(int(starts.min()), int(lengths.min()))
            self._require(0, int((starts + lengths).max()))
        return starts, lengths

    def _require(self, offset: int, size: int) -> None:
        if offset < 0 or size < 0 or offset + size > self.size:
            raise DataError(
                f"{self.path} has {self.size:,} bytes, but its data should reach byte {offset + size:,}. "
                "It is truncated or damaged: copy or download it again."
            )


#: The steps in which file systems keep time, in nanoseconds. storage/_native.c has the same.
_TIME_STEPS = (100, 10**3, 10**6, 10**7, 10**9, 2 * 10**9)


def same_time(before: int, now: int) -> bool:
    """Whether `now` is the time `before`, or that time rounded, as some mounts give it once a file is uploaded."""
    # Where times are whole seconds, the next second is a later write.
    rounded = (now % step == 0 and abs(now - before) < step for step in _TIME_STEPS)
    return now == before or (before % 10**9 != 0 and any(rounded))


def changed(path: str, how: str) -> DataError:
    """The error for a file that is no longer as it was."""
    return DataError(
        f"{path} changed {how}. Leave data files alone while they are in use, and open the data again to read "
        "the new contents. If only its time has changed, as happens on some mounts, open it with watch=False."
    )


def bytes_of(buffer: Any) -> memoryview:
    """The bytes of a C-ordered array of any dtype, or of any other buffer, without a copy."""
    if isinstance(buffer, np.ndarray):
        if not buffer.flags.c_contiguous:
            raise ValueError("Reads need a C-ordered array to fill.")
        return buffer.reshape(-1).view(np.uint8).data if buffer.nbytes else memoryview(bytearray())
    return memoryview(buffer).cast("B")


class Stream(io.RawIOBase):
    """A source as a file object without a buffer."""

    def __init__(self, source: ByteSource) -> None:
        self._source = source
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self._source.size)[whence]
        if position < 0:
            raise OSError(errno.EINVAL, "negative position")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        view = bytes_of(buffer)[: max(self._source.size - self._position, 0)]
        if view.nbytes:
            self._source.read_into(self._position, view)
        self._position += view.nbytes
        return view.nbytes
