"""Reading ahead through one pass."""

import os
from collections import deque
from concurrent.futures import Future
from typing import Any, NamedTuple

from keras_bigdata.loading.ahead import Ahead
from keras_bigdata.loading.functions import Batch
from keras_bigdata.loading.making import Maker, weight
from keras_bigdata.loading.nests import leaves
from keras_bigdata.loading.store import Holdings
from keras_bigdata.loading.window_feed import WindowFeed
from keras_bigdata.order.orders import WindowShuffle

_GROUP_BYTES = 4 << 20
_GROUP_ROWS = 16384
_GROUP_BATCHES = 512
# What a queued batch costs besides its values: an array object for each leaf, and the numbers of its rows.
_LEAF_BYTES = 200
_ROW_BYTES = 48


class _Group(NamedTuple):
    start: int
    stop: int
    batches: "Future[list[Batch]]"


class Stream:
    """The batches of a pass from `offset` on, each handed out once, in order.

    Small batches are read in groups: each hand-over between threads costs as much as reading many
    rows, and far more beside a thread that holds the GIL. Groups start at one batch and double, so
    the first batch is quick. The user's functions run as a second stage, a batch at a time.
    """

    def __init__(self, maker: Maker, pass_number: int, offset: int) -> None:
        self.maker, self.pass_number, self.offset = maker, pass_number, offset
        self.process = os.getpid()
        self._step = maker.schedule.step
        self.end = maker.schedule.end_from(offset)
        self._submitted = offset
        self._groups: deque[_Group] = deque()
        self._ready: list[Batch] = []
        self._finishing: Ahead[int, Batch] = Ahead()
        self._processes = maker.processes()
        self._windows = WindowFeed(maker, pass_number) if isinstance(maker.order, WindowShuffle) else None
        if self._windows is None:
            maker.store.reserve_cache()
        self._size = 1
        self._started = offset
        self._fit()

    def _fit(self) -> None:
        """Size the queues. Two batches of the budget are those that the consumer has just been given."""
        maker, size = self.maker, self.maker.schedule.batch_size
        cost = maker.batch_bytes + _LEAF_BYTES * len(maker.store.arrays) + _ROW_BYTES * size
        allowed = max(maker.store.batches.capacity // (cost + (maker.finished_bytes or 0)) - 2, 2)
        allowed = min(allowed, maker.options.max_queue_size or allowed) if maker.readers.count else 1
        slots = 2 * max(maker.readers.count, 1)
        wanted = min(_GROUP_BYTES // maker.batch_bytes, _GROUP_ROWS // size, _GROUP_BATCHES)
        self._largest = max(min(max(wanted, maker.store.block_rows // size), allowed // (slots + 2)), 1)
        # A batch that is a group by itself takes long enough for one spare to hide the hand-over.
        self._depth = min(slots if wanted > 1 else slots // 2 + 1, allowed // self._largest)
        # Until the first comes back, nothing is known of how large the user's functions make a batch.
        callers = maker.callers.count
        self._finishing_depth = min(
            max(callers, 1) if maker.finished_bytes is None else 2 * callers + 1, allowed
        )

    def next(self, remaining: int) -> Batch:
        """The batch at `offset`. The user's functions run on no more than `remaining` batches from here.

        Those of the next epoch must wait: they may depend on what a hook does between the two.
        """
        offset = self.offset
        if self._ready:
            batch = self._ready.pop()
        elif self.maker.functions is None:
            self._top_up(offset, self._reach())
            batch = _pick(self.maker, self.pass_number, self._groups[0], offset)
            if self._groups[0].batches.exception() is None:
                self._ready = self._groups.popleft().batches.result()[:0:-1]
            self._fit()
        else:
            limit = self._reach()
            stop = min(offset + self._finishing_depth * self._step, limit)
            # A call that has started is never dropped, or the function would see its batch twice.
            stop = min(max(stop, self._started, offset + 1), offset + remaining * self._step)
            self._started = stop
            self._top_up(stop - 1, limit)
            batch = self._finishing.get(range(offset, stop, self._step), self._start_finishing)
            self.maker.finished_bytes = sum(map(weight, leaves(batch)))
            # A batch that something else still refers to is copied for torch.
            group = self._groups[0]
            if group.batches.exception() is None:
                group.batches.result()[(offset - group.start) // self._step] = ()
            self._fit()
        if remaining == 1 and self._windows is not None:
            self._windows.resting = True
        self.offset = offset + self._step
        return batch

    def _reach(self) -> int:
        """Where the batches end that may be read early. One that needs a further window waits for its turn."""
        limit = self.end if self._windows is None else self._windows.reach(self.offset)
        return self.end if limit >= self.end else limit - (limit - self.offset) % self._step

    def _top_up(self, needed: int, limit: int) -> None:
        groups = self._groups
        while groups and groups[0].stop <= self.offset:
            groups.popleft()
        while self._submitted <= needed or (len(groups) < self._depth and self._submitted < limit):
            start = self._submitted
            size = min(self._size, self._largest, max((limit - start) // self._step, 1))
            stop = self._submitted = min(start + size * self._step, self.end)
            self._size = 2 * size
            parts = [] if self._windows is None else self._windows.parts(start, stop)
            task = (self.maker, self.pass_number, start, stop, parts, self._processes)
            groups.append(_Group(start, stop, self.maker.readers.submit(_read, *task)))
            if self._windows is not None:
                self._windows.prefetch(self.offset, stop)

    def _start_finishing(self, offset: int) -> "Future[Batch]":
        group = next(group for group in self._groups if offset < group.stop)
        maker, number, processes = self.maker, self.pass_number, self._processes
        return maker.callers.submit(
            lambda: maker.finish(number, offset, _pick(maker, number, group, offset), processes)
        )

    def close(self) -> None:
        if self.process == os.getpid():
            self._finishing.clear()
            for group in self._groups:
                group.batches.cancel()
            if self._windows is not None:
                self._windows.close()


def _read(
    maker: Maker, number: int, start: int, stop: int, parts: list[tuple[int, Holdings]], processes: Any
) -> list[Batch]:
    return maker.read(maker.order.rows(number, start, stop), parts, processes)


def _pick(maker: Maker, pass_number: int, group: _Group, offset: int) -> Batch:
    """A batch of a group. If the group failed, its batches are read singly, so that only the bad one fails."""
    if group.batches.exception() is not None:
        return maker.read_one(pass_number, offset, has_failed=True)
    return group.batches.result()[(offset - group.start) // maker.schedule.step]
