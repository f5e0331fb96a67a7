"""Rows held in RAM: a whole array that fits, or one window of a shuffle."""

import threading
import time
from collections.abc import Iterable

import numpy as np

from keras_bigdata.arrays.disk_array import DiskArray
from keras_bigdata.storage.buffers import BufferPool
from keras_bigdata.storage.cache import BlockCache
from keras_bigdata.base.errors import DataError
from keras_bigdata.base.forks import after_fork
from keras_bigdata.storage.local_rows import copy_rows
from keras_bigdata.storage.tally import tally

_EMPTY, _LOADING, _BROKEN, _LOADED = range(4)
_RECHECK_S = 1.0


class Held:
    """The ascending row ranges `starts` to `stops` of an array, side by side in one buffer.

    They are loaded on first use, `together` ranges (a lot) at a time, by whichever threads need them.
    A lot that cannot be loaded is read row by row, so that the error comes with the batch that it is due to.
    """

    def __init__(
        self, array: DiskArray, starts: np.ndarray, stops: np.ndarray, together: int, pool: BufferPool
    ) -> None:
        self._reader, self._starts, self._stops, self._together = array._reader, starts, stops, together
        self._slots = np.concatenate([[0], np.cumsum(stops - starts)])
        self._shifts = self._slots[:-1] - starts
        self._whole = self._slots[-1] == len(array)
        self._values = pool.empty((int(self._slots[-1]), *array.shape[1:]), array.dtype)
        self.lots = -(-len(starts) // together)
        self._states = np.full(self.lots, _EMPTY, np.uint8)
        self._after_fork()
        after_fork(self)

    def _after_fork(self) -> None:
        # Entered directly: Ctrl-C inside the condition's own __enter__ would leave it held.
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._states[self._states == _LOADING] = _EMPTY
        self._missing = int(np.count_nonzero(self._states != _LOADED))

    def take(self, rows: np.ndarray, out: np.ndarray, cache: BlockCache) -> None:
        slots = rows
        if self._missing or not self._whole:
            ranges = self._starts.searchsorted(rows, "right") - 1
            slots = rows + self._shifts[ranges]
            if self._missing:
                lots = ranges // self._together
                self._await(np.unique(lots[self._states[lots] < _BROKEN]))
                if (unheld := self._states[lots] != _LOADED).any():
                    rest = np.empty((np.count_nonzero(unheld), *out.shape[1:]), out.dtype)
                    self._reader.take(rows[unheld], rest, cache)
                    out[unheld], out[~unheld] = rest, self._values[slots[~unheld]]
                    return
        copy_rows(self._values, slots, out)

    def _await(self, lots: np.ndarray) -> None:
        self.load(lots.tolist())
        began = time.perf_counter()
        with self._lock:
            while (self._states[lots] == _LOADING).any():
                self._changed.wait(_RECHECK_S)
        tally().idle_s += time.perf_counter() - began

    def load(self, lots: Iterable[int]) -> None:
        """Load those of `lots` that no other thread has taken on.

        A failure ends this: on a dead drive, each lot would wait out its own retries.
        """
        for lot in lots:
            claimed, outcome = False, _EMPTY
            try:
                with self._lock:
                    if claimed := self._states[lot] == _EMPTY:
                        self._states[lot] = _LOADING
                if claimed:
                    self._read(slice(lot * self._together, (lot + 1) * self._together))
                    outcome = _LOADED
            except DataError:
                outcome = _BROKEN
                return
            finally:
                if claimed:
                    # Before any call, where Ctrl-C could strike and leave the lot claimed for good.
                    self._states[lot] = outcome
                    with self._lock:
                        self._missing -= outcome == _LOADED
                        self._changed.notify_all()

    def try_again(self) -> None:
        """Give the lots that could not be loaded another chance."""
        with self._lock:
            self._states[self._states == _BROKEN] = _EMPTY

    def _read(self, ranges: slice) -> None:
        starts, stops = self._starts[ranges], self._stops[ranges]
        out = self._values[self._slots[ranges.start] : self._slots[ranges.start + len(starts)]]
        self._reader.read_ranges(starts, stops, out)
