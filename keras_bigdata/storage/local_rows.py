"""Reading rows of one size from many local files, straight into a batch."""

import errno
import os
import time
from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise

import numpy as np

from keras_bigdata.storage import native
from keras_bigdata.storage.buffers import PAGE, aligned
from keras_bigdata.storage.local import Descriptor, LocalFile, descriptors_left, start_reads
from keras_bigdata.storage.source import bytes_of
from keras_bigdata.storage.stats import io_stats

_BIG_ROW_BYTES = 1 << 20


class RowTable:
    """Where each row lies. A run is (file, number of rows, offset of the first, stride)."""

    def __init__(
        self, runs: Sequence[tuple[LocalFile, int, int, int]], row_bytes: int, dtype: np.dtype
    ) -> None:
        self.dtype = dtype
        self._files = [run[0] for run in runs]
        counts, self._offsets, self._strides = np.array([run[1:] for run in runs], np.int64).T
        self._first_rows = np.cumsum(counts) - counts
        self._row_bytes = row_bytes
        self._big = BigReader(int(counts.sum()) * row_bytes) if row_bytes >= _BIG_ROW_BYTES else None
        self._opened: tuple[np.ndarray, bytes, list[Descriptor | None]] | None = None

    def close(self) -> None:
        self._opened = None

    def read(self, rows: np.ndarray, out: np.ndarray) -> None:
        """Fill `out` with `rows`, a C-ordered int64 array whose values are in range."""
        view = bytes_of(out)
        if not view.nbytes:
            return
        if self._big is None and native.module is not None and self._read_natively(rows, view):
            return
        runs = np.searchsorted(self._first_rows, rows, "right") - 1
        offsets = self._offsets[runs] + (rows - self._first_rows[runs]) * self._strides[runs]
        size = self._row_bytes
        if self._big is not None:
            for slot, (run, offset) in enumerate(zip(runs.tolist(), offsets.tolist(), strict=True)):
                self._big.read(self._files[run], offset, view[slot * size : (slot + 1) * size])
            return
        breaks = np.flatnonzero((np.diff(offsets) != size) | (np.diff(runs) != 0)) + 1
        wanted: dict[int, list[tuple[int, memoryview]]] = {}
        run_of, offset_of = runs.tolist(), offsets.tolist()
        for first, end in pairwise([0, *breaks.tolist(), len(rows)]):
            wanted.setdefault(run_of[first], []).append((offset_of[first], view[first * size : end * size]))
        self._read_in_python(wanted, view.nbytes)

    def _read_in_python(self, wanted: dict[int, list[tuple[int, memoryview]]], size: int) -> None:
        began, totals, late = time.perf_counter(), io_stats(), []
        for run, ranges in wanted.items():
            file = self._files[run]
            try:
                descriptor = file.descriptor()
                left = start_reads(descriptor, ranges)
                if not left:
                    file.verify(descriptor)
            except OSError:
                left = ranges
            if left:
                late.append((file, left))
        totals.read_s += time.perf_counter() - began
        for file, ranges in late:
            _finish(file, ranges)
        totals.bytes_read += size

    def _read_natively(self, rows: np.ndarray, view: memoryview) -> bool:
        began = time.perf_counter()
        # This reference keeps the table's descriptors open until the call is over.
        opened = self._opened = self._opened or self._open()
        if not native.module.read_rows(opened[0], opened[1], rows, self._row_bytes, view):
            self._opened = None
            return False
        totals = io_stats()
        totals.read_s += time.perf_counter() - began
        totals.bytes_read += view.nbytes
        return True

    def _open(self) -> tuple[np.ndarray, bytes, list[Descriptor | None]]:
        for file in [file for file in self._files if file.kept() is None][: max(descriptors_left(), 0)]:
            # The read that needs this file will meet the fault again, and report it.
            with suppress(OSError):
                file.descriptor()
        held = [file.kept() for file in self._files]
        names = [os.fsencode(file.location) + b"\0" for file in self._files]
        lengths = np.array([len(name) for name in names])
        table = np.empty((len(held), 8), np.int64)
        table[:, 0] = [-1 if descriptor is None else descriptor.number for descriptor in held]
        table[:, 1:4] = [file.stamp() for file in self._files]
        table[:, 4:] = np.transpose(
            [lengths.cumsum() - lengths, self._first_rows, self._offsets, self._strides]
        )
        return table, b"".join(names), held


def _finish(file: LocalFile, ranges: list[tuple[int, memoryview]]) -> None:
    def action(descriptor: Descriptor) -> None:
        for offset, view in ranges:
            file.fill(descriptor, offset, view)

    file.visit(0, action)


_BOUNCE_BYTES = 2 << 20
_TRIAL_BYTES = 256 << 20
_FAST_BYTES_PER_S = 500e6


class BigReader:
    """Reads ranges of a megabyte or more from data of `total` bytes.

    A direct read leaves nothing in the page cache for the next pass. So it is used where the data
    would not fit there anyway, or where the disk proves so fast that it hardly matters.
    """

    def __init__(self, total: int) -> None:
        self._possible = hasattr(os, "O_DIRECT") and hasattr(os, "RWF_NOWAIT")
        self._cacheable = (
            self._possible and total < os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2
        )
        self._bytes = 0
        self._seconds = 0.0

    def read(self, file: LocalFile, offset: int, view: memoryview) -> None:
        def action(descriptor: Descriptor) -> None:
            done = 0
            if not self._cached(descriptor, offset, view):
                if self._pays():
                    done = self._read_direct(file, offset, view)
                descriptor.hint(offset + done, view.nbytes - done)
            file.fill(descriptor, offset + done, view[done:])

        file.visit(view.nbytes, action)

    def _pays(self) -> bool:
        slow = self._bytes > _TRIAL_BYTES and self._bytes < self._seconds * _FAST_BYTES_PER_S
        return self._possible and not (slow and self._cacheable)

    def _cached(self, descriptor: Descriptor, offset: int, view: memoryview) -> bool:
        if not self._possible:
            return False
        # Asking about a page fetches it, so a fixed spot would look cached on the next pass.
        spot = offset + time.perf_counter_ns() * 2654435761 % view.nbytes
        try:
            return os.preadv(descriptor.number, [view[:1]], spot, os.RWF_NOWAIT) > 0
        except (NotImplementedError, OSError) as error:
            if getattr(error, "errno", errno.EOPNOTSUPP) == errno.EOPNOTSUPP:
                self._possible = False
            return False

    def _read_direct(self, file: LocalFile, offset: int, view: memoryview) -> int:
        """Read from the start of the range, and return how far that got; an ordinary read does the rest."""
        began, done, size = time.perf_counter(), 0, view.nbytes
        try:
            descriptor = Descriptor(file.location, os.O_DIRECT)
            if offset % PAGE == 0 and np.frombuffer(view, np.uint8).ctypes.data % PAGE == 0:
                done = descriptor.read(offset, view[: size - size % PAGE])
            if done < size:
                bounce, target = aligned(_BOUNCE_BYTES), np.frombuffer(view, np.uint8)
                while done < size:
                    skip = (offset + done) % PAGE
                    wanted = min(-(-(skip + size - done) // PAGE) * PAGE, _BOUNCE_BYTES)
                    count = min(
                        descriptor.read(offset + done - skip, bounce.data[:wanted]) - skip, size - done
                    )
                    if count <= 0:
                        break
                    target[done : done + count] = bounce[skip : skip + count]
                    done += count
            file.verify(descriptor)
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise
            self._possible = False
            return 0
        self._bytes += done
        self._seconds += time.perf_counter() - began
        return done
