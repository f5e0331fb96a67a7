"""Filling the page cache in file order, while a full shuffle takes small rows from all over the files.

A disk gives a small row by itself many times slower than it gives the same bytes in a sequential read. The
pages stay outside this process, so neither its RSS nor its batches change.
"""

import threading
from bisect import bisect_right
from collections.abc import Iterable

import numpy as np

from keras_bigdata.arrays.layout import Layout
from keras_bigdata.base.memory_limits import free_memory
from keras_bigdata.base.rows import slices
from keras_bigdata.base.threads import Threads
from keras_bigdata.formats.strided import ContiguousShard
from keras_bigdata.storage.buffers import PAGE

#: A row this large is read about as fast by itself.
_LARGE_ROW_BYTES = 64 << 10
#: Less than this is soon read in any order.
_LEAST_BYTES = 8 << 20
_STEP_BYTES = 8 << 20
_PROBES = 32


class WarmUp:
    """One sweep over the arrays that are read row by row, on a thread of its own."""

    def __init__(self, layouts: Iterable[Layout], rows_a_pass: int) -> None:
        small = [each for each in layouts if each.cheap_rows and each.row_bytes < _LARGE_ROW_BYTES]
        # A view or a rank that takes only a few rows would leave most pages unused.
        dense = [
            each
            for each in small
            if 4 * rows_a_pass * max(each.row_bytes, PAGE) >= each.shape[0] * each.row_bytes
        ]
        self._shards = [
            shard for each in dense for shard in each.shards if isinstance(shard, ContiguousShard)
        ]
        self._thread = Threads(1)
        self._stopped = False

    def start(self) -> None:
        size = sum(len(shard) * shard.stride for shard in self._shards)
        # With more, the end of the sweep could push its own start out, or what other programs have cached.
        if _LEAST_BYTES <= size <= free_memory() // 2:
            self._thread.submit(self._sweep)

    def _is_cached(self) -> bool:
        """Judged from places spread over the data. Sweeping cached pages would only take time from the readers."""
        starts = np.cumsum([0, *(len(shard) * shard.stride for shard in self._shards)]).tolist()
        for place in range(starts[-1] // _PROBES - 1, starts[-1], starts[-1] // _PROBES or 1):
            number = bisect_right(starts, place) - 1
            shard = self._shards[number]
            if not shard.source.is_warm(shard.offset + place - starts[number]):
                return False
        return True

    def _sweep(self) -> None:
        if self._is_cached():
            return
        for shard in self._shards:
            for run in slices(len(shard) * shard.stride, _STEP_BYTES):
                if self._stopped or not threading.main_thread().is_alive():
                    return
                shard.source.warm(shard.offset + run.start, run.stop - run.start)

    def close(self, *, wait: bool = True) -> None:
        self._stopped = True
        self._thread.close(wait=wait)
