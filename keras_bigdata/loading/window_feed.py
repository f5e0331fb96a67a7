"""Loading the next window of a shuffle while the current one is served."""

from collections import deque
from concurrent.futures import Future

from keras_bigdata.loading.held import Held
from keras_bigdata.loading.making import Maker
from keras_bigdata.loading.store import Holdings
from keras_bigdata.order.orders import WindowShuffle

# The next window is whole by the time that this share of the current one has been read.
_DUE = 0.75


class WindowFeed:
    """The windows of one pass, for one stream. Offsets count the rows of all ranks, as everywhere."""

    def __init__(self, maker: Maker, pass_number: int) -> None:
        assert isinstance(maker.order, WindowShuffle)
        self._maker, self._order, self._ranks = maker, maker.order, maker.schedule.world_size
        self._windows = self._order.windows(pass_number)
        self._allowed = maker.store.reserve_windows(self._order.most_rows)
        self._held: dict[int, Holdings] = {}
        self._asked: dict[Held, int] = {}
        self._loads: deque[Future[None]] = deque()

    def reach(self, offset: int) -> int:
        """Let go of the windows before `offset`; return how far reads may run ahead of it."""
        current = self._windows.holding(offset // self._ranks)
        for number in [number for number in self._held if number < current]:
            for held in self._held.pop(number).values():
                self._asked.pop(held, None)
        last = min(current + self._allowed, len(self._windows)) if self._allowed else len(self._windows)
        return int(self._windows.bounds[last]) * self._ranks

    def parts(self, start: int, stop: int) -> list[tuple[int, Holdings]]:
        """The windows of the rows between two offsets, and how many rows each gives."""
        if not self._allowed:
            return []
        first, end, bounds = start // self._ranks, -(-stop // self._ranks), self._windows.bounds
        numbers = range(self._windows.holding(first), self._windows.holding(end - 1) + 1)
        return [(int(min(end, bounds[n + 1]) - max(first, bounds[n])), self._window(n)) for n in numbers]

    def prefetch(self, offset: int, submitted: int) -> None:
        """Queue the next window's lots in step with the reads of this one, so that neither waits for the other."""
        current = self._windows.holding(offset // self._ranks)
        if self._allowed < 2 or current + 1 >= len(self._windows) or not self._maker.readers.count:
            return
        low, high = self._windows.bounds[current : current + 2].tolist()
        share = min((submitted // self._ranks - low) / (high - low) / _DUE, 1)
        for held in self._window(current + 1).values():
            asked, due = self._asked.get(held, 0), int(share * held.lots)
            self._loads.extend(
                self._maker.readers.submit(_load, self._maker, held, n) for n in range(asked, due)
            )
            self._asked[held] = max(asked, due)
        while self._loads and self._loads[0].done():
            self._loads.popleft()

    def _window(self, number: int) -> Holdings:
        if number not in self._held:
            key = self._order, self._windows.pass_number, number
            ranges = self._order.ranges(self._windows, number)
            self._held[number] = self._maker.store.window(key, *ranges, self._allowed)
        return self._held[number]

    def close(self) -> None:
        for load in self._loads:
            load.cancel()


def _load(maker: Maker, held: Held, lot: int) -> None:
    with maker.metered():
        held.load([lot])
