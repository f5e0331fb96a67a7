"""A source file, read by position and watched for changes."""

import errno
import io
import os
import stat
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from keras_bigdata.storage import native
from keras_bigdata.storage.descriptors import Descriptor
from keras_bigdata.base.errors import DataError
from keras_bigdata.storage.retries import retrying
from keras_bigdata.storage.tally import tally

__all__ = ["File", "bytes_of", "retrying"]


def bytes_of(buffer: Any) -> memoryview:
    """The bytes of a C-ordered array of any dtype, or of any other buffer, without a copy."""
    if isinstance(buffer, np.ndarray):
        if not buffer.flags.c_contiguous:
            raise ValueError("Reads need a C-ordered array to fill.")
        return buffer.reshape(-1).view(np.uint8).data if buffer.nbytes else memoryview(bytearray())
    return memoryview(buffer).cast("B")


class File:
    """A file as it was when this was made. A read gives those bytes or raises DataError.

    `watch=False` is for a file that its owner may go on writing.
    """

    def __init__(self, path: str | os.PathLike[str], *, watch: bool = True) -> None:
        self.path = os.fspath(path)
        self.location = os.path.abspath(self.path)
        self.watch = watch
        self._descriptor: Descriptor | None = None
        status = retrying(self.path, lambda: os.stat(self.location))
        if not stat.S_ISREG(status.st_mode):
            raise DataError(f"{self.path} is not a regular file, so it cannot be read by position.")
        self.size = status.st_size
        self._mtime_ns = status.st_mtime_ns
        self._linked = status.st_nlink > 0

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_descriptor": None}

    def close(self) -> None:
        self._descriptor = None

    def descriptor(self) -> Descriptor:
        """An open descriptor, which stays valid for as long as the caller holds it."""
        descriptor = self._descriptor
        if descriptor is None:
            descriptor = Descriptor(self.location)
            if descriptor.keep():
                self._descriptor = descriptor
        return descriptor

    def kept(self) -> Descriptor | None:
        """The descriptor that stays open for this file, if it has one."""
        return self._descriptor

    def stamp(self) -> tuple[int, int, int]:
        """What the C module compares after a read."""
        return self.size if self.watch else -1, self._mtime_ns, self._linked

    def check(self) -> None:
        """Raise DataError if the path no longer leads to the file that was opened."""
        if self.watch:
            self._compare(retrying(self.path, lambda: os.stat(self.location)))

    def _compare(self, status: os.stat_result) -> None:
        if status.st_size != self.size:
            change = f"its size went from {self.size:,} to {status.st_size:,} bytes"
        elif status.st_mtime_ns != self._mtime_ns:
            change = "it was rewritten or replaced"
        else:
            return
        raise DataError(
            f"{self.path} changed after it was opened: {change}. Leave data files alone while "
            "they are in use, and open the data again to read the new contents."
        )

    def verify(self, descriptor: Descriptor) -> None:
        """Raise if what was just read through `descriptor` may not be the original bytes."""
        if self.watch:
            status = os.fstat(descriptor.number)
            self._compare(status)
            if self._linked and not status.st_nlink:
                self.check()

    def visit(self, size: int, action: Callable[[Descriptor], object]) -> None:
        """Run a read of `size` bytes, with retries on a reopened file."""

        def attempt() -> None:
            descriptor = self.descriptor()
            action(descriptor)
            self.verify(descriptor)

        began = time.perf_counter()
        retrying(self.path, attempt, self.close)
        totals = tally()
        totals.read_s += time.perf_counter() - began
        totals.bytes_read += size

    def fill(self, descriptor: Descriptor, offset: int, view: memoryview) -> None:
        """Within a `visit`, read all of `view`."""
        while view.nbytes:
            count = descriptor.read(offset, view)
            if not count:
                self._compare(os.fstat(descriptor.number))
                raise OSError(errno.EIO, f"the read at byte {offset:,} came back empty")
            offset, view = offset + count, view[count:]

    def _require(self, offset: int, size: int) -> None:
        if offset < 0 or size < 0 or offset + size > self.size:
            raise DataError(
                f"{self.path} has {self.size:,} bytes, but its data should reach byte {offset + size:,}. "
                "It is truncated or damaged: copy or download it again."
            )

    def read(self, offset: int, size: int) -> bytearray:
        self._require(offset, size)
        data = bytearray(size)
        self.read_into(offset, data)
        return data

    def read_into(self, offset: int, out: Any) -> None:
        view = bytes_of(out)
        self._require(offset, view.nbytes)
        self.visit(view.nbytes, lambda descriptor: self.fill(descriptor, offset, view))

    def gather(self, offsets: np.ndarray, sizes: np.ndarray | int, out: Any) -> None:
        """Read many ranges, back to back, into the start of `out`."""
        starts = np.ascontiguousarray(offsets, np.int64)
        if not len(starts):
            return
        lengths = np.empty_like(starts)
        lengths[:] = sizes
        self._require(int(starts.min()), int(lengths.min()))
        self._require(0, int((starts + lengths).max()))
        view = bytes_of(out)

        def action(descriptor: Descriptor) -> None:
            if native.module is not None:
                source = np.array([descriptor.number, -1, 0, 0, 0, 0, 0, 0], np.int64)
                if native.module.read_ranges(source, starts, lengths, view):
                    return
            targets = np.cumsum(lengths) - lengths
            ranges = zip(starts.tolist(), lengths.tolist(), targets.tolist(), strict=True)
            for offset, rest in start_reads(descriptor, [(at, view[to : to + n]) for at, n, to in ranges]):
                self.fill(descriptor, offset, rest)

        total = int(lengths.sum())
        if total > view.nbytes:
            raise ValueError(f"{total} bytes do not fit a buffer of {view.nbytes}.")
        self.visit(total, action)

    def stream(self) -> io.BufferedReader:
        """A file object with a position of its own, for parsers."""
        return io.BufferedReader(_Stream(self))


def start_reads(descriptor: Descriptor, ranges: list[tuple[int, memoryview]]) -> list[tuple[int, memoryview]]:
    """Fill the ranges that are cached, ask the disk for the others, and return what is left of those."""
    left = []
    for offset, view in ranges:
        count = descriptor.read_cached(offset, view)
        if count < view.nbytes:
            descriptor.hint(offset + count, view.nbytes - count)
            left.append((offset + count, view[count:]))
    return left


class _Stream(io.RawIOBase):
    def __init__(self, file: File) -> None:
        self._file = file
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self._file.size)[whence]
        if position < 0:
            raise OSError(errno.EINVAL, "negative position")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        view = bytes_of(buffer)[: max(self._file.size - self._position, 0)]
        if view.nbytes:
            self._file.read_into(self._position, view)
        self._position += view.nbytes
        return view.nbytes
