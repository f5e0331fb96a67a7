"""Loading the next window of a shuffle while the current one is served."""

from collections import deque
from concurrent.futures import Future

from keras_bigdata.loading.row_cache import Held
from keras_bigdata.loading.batch_builder import Maker
from keras_bigdata.data.columns import Holdings
from keras_bigdata.order.plans import WindowShuffle

# The next window is whole by the time that this share of the current one has been read.
_DUE = 0.75


class WindowFeed:
    """The windows of one pass, for one stream. Offsets count the rows of all ranks, as everywhere.

    Two views that run side by side get one window each. One that rests between two epochs gives
    its windows up when another starts.
    """

    def __init__(self, maker: Maker, pass_number: int) -> None:
        assert isinstance(maker.order, WindowShuffle)
        self._maker, self._order, self._ranks = maker, maker.order, maker.schedule.world_size
        self._windows = self._order.windows(pass_number)
        self._fitting = self._allowed = maker.store.reserve_windows(self._order.most_rows)
        self.resting = False
        self._held: dict[int, Holdings] = {}
        self._asked: dict[int, float] = {}
        self._loads: deque[Future[None]] = deque()
        for other in maker.store.other_feeds(self):
            if other.resting:
                other.close()

    def reach(self, offset: int) -> int:
        """Let go of the windows before `offset`; return how far reads may run ahead of it."""
        current = self._windows.holding(offset // self._ranks)
        if self._held and min(self._held) < current:
            self._keep_from(current)
        self.resting = False
        shared = any(other._held for other in self._maker.store.other_feeds(self))
        self._allowed = min(self._fitting, 1) if shared else self._fitting
        last = min(current + self._allowed, len(self._windows)) if self._allowed else len(self._windows)
        return int(self._windows.bounds[last]) * self._ranks

    def _keep_from(self, first: int) -> None:
        self._held = {number: window for number, window in self._held.items() if number >= first}
        self._asked = {number: share for number, share in self._asked.items() if number >= first}

    def parts(self, start: int, stop: int) -> list[tuple[int, Holdings]]:
        """The windows of the rows between two offsets, and how many rows each gives.

        Only the last stays here, so the others are freed one by one as they are read.
        """
        if not self._allowed:
            return []
        first, end, bounds = start // self._ranks, -(-stop // self._ranks), self._windows.bounds
        numbers = range(self._windows.holding(first), self._windows.holding(end - 1) + 1)
        parts = [(int(min(end, bounds[n + 1]) - max(first, bounds[n])), self._window(n)) for n in numbers]
        if len(numbers) > 1:
            self._keep_from(numbers[-1])
        return parts

    def prefetch(self, offset: int, submitted: int) -> None:
        """Queue the next window's lots in step with the reads of this one, so that neither waits for the other."""
        current = self._windows.holding(offset // self._ranks)
        if self._allowed < 2 or current + 1 >= len(self._windows) or not self._maker.readers.count:
            return
        low, high = self._windows.bounds[current : current + 2].tolist()
        if submitted // self._ranks >= self._windows.bounds[current + 2]:
            return
        share = min((submitted // self._ranks - low) / (high - low) / _DUE, 1)
        asked = self._asked.get(current + 1, 0.0)
        for held in self._window(current + 1).values():
            for lot in range(int(asked * held.lots), int(share * held.lots)):
                self._loads.append(self._maker.readers.submit(_load, self._maker, held, lot))
        self._asked[current + 1] = max(asked, share)
        while self._loads and self._loads[0].done():
            self._loads.popleft()

    def _window(self, number: int) -> Holdings:
        window = self._held.get(number)
        if window is None:
            key = self._order, self._windows.pass_number, number
            ranges = self._order.ranges(self._windows, number)
            window = self._held[number] = self._maker.store.window(key, *ranges, self._allowed)
        return window

    def close(self) -> None:
        """Let go of all windows. They are fetched again if the feed goes on."""
        self._held, self._asked = {}, {}
        for load in self._loads.copy():
            load.cancel()


def idle_parts(maker: Maker, pass_number: int, offset: int) -> list[tuple[int, Holdings]]:
    """The windows for one batch by itself, if loops have taken the cache's room for windows and none runs."""
    store = maker.store
    if not (isinstance(maker.order, WindowShuffle) and store.block_rows and store.has_idle_windows()):
        return []
    return WindowFeed(maker, pass_number).parts(
        offset, min(offset + maker.schedule.step, maker.schedule.rows)
    )


def _load(maker: Maker, held: Held, lot: int) -> None:
    with maker.metered():
        held.load([lot])
