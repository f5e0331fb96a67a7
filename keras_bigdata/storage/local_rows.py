"""Reading rows of one size from many files, straight into a batch."""

import os
import time
from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise

import numpy as np

from keras_bigdata.storage import descriptors, native
from keras_bigdata.storage.descriptors import Descriptor
from keras_bigdata.storage.direct import BigReader
from keras_bigdata.storage.local import File, bytes_of, start_reads
from keras_bigdata.storage.tally import tally

_BIG_ROW_BYTES = 1 << 20


def copy_rows(values: np.ndarray, rows: np.ndarray, out: np.ndarray) -> None:
    """`out[:] = values[rows]`, for C-ordered arrays of one dtype and int64 rows that are in range."""
    plain = native.module is not None and not out.dtype.hasobject
    if not (plain and native.module.copy_rows(bytes_of(values), rows, bytes_of(out))):
        np.take(values, rows, axis=0, out=out, mode="clip")


class RowTable:
    """Where each row lies. A run is (file, number of rows, offset of the first, stride)."""

    def __init__(self, runs: Sequence[tuple[File, int, int, int]], row_bytes: int) -> None:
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
        began, totals, late = time.perf_counter(), tally(), []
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
        totals = tally()
        totals.read_s += time.perf_counter() - began
        totals.bytes_read += view.nbytes
        return True

    def _open(self) -> tuple[np.ndarray, bytes, list[Descriptor | None]]:
        for file in [file for file in self._files if file.kept() is None][: max(descriptors.room(), 0)]:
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


def _finish(file: File, ranges: list[tuple[int, memoryview]]) -> None:
    def action(descriptor: Descriptor) -> None:
        for offset, view in ranges:
            file.fill(descriptor, offset, view)

    file.visit(0, action)
