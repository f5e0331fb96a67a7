"""The rows at any place of any pass. Saved states rest on these exact orders."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from keras_bigdata.order.balance import Balance
from keras_bigdata.order.window_shuffle import rows_before
from keras_bigdata.order.permutation import derive, permutation, permute
from keras_bigdata.order.schedule import Schedule
from keras_bigdata.base.rows import Rows, ascending, at


class Order:
    """The rows as they are given, in every pass."""

    def __init__(self, rows: Rows, schedule: Schedule) -> None:
        self._rows = rows
        self.schedule = schedule

    def rows(self, pass_number: int, start: int, stop: int) -> np.ndarray:
        """This rank's rows for the steps from offset `start` to `stop`."""
        return self._at(self.schedule.places(start, stop))

    def _at(self, places: np.ndarray) -> np.ndarray:
        identity = isinstance(self._rows, range) and self._rows.start == 0 and self._rows.step == 1
        return places if identity else at(self._rows, places)


class FullShuffle(Order):
    """A new permutation of all rows in each pass."""

    def __init__(self, rows: Rows, schedule: Schedule, seed: int) -> None:
        super().__init__(rows, schedule)
        self._seed = seed

    def rows(self, pass_number: int, start: int, stop: int) -> np.ndarray:
        key = derive("full", self._seed, pass_number)
        return self._at(permute(self.schedule.places(start, stop), len(self._rows), key))


class BalancedShuffle(Order):
    """The passes that a `Balance` draws."""

    def __init__(self, balance: Balance, schedule: Schedule, seed: int) -> None:
        super().__init__(range(0), schedule)
        self._balance, self._seed = balance, seed
        self._latest: tuple[int, np.ndarray] | None = None

    def rows(self, pass_number: int, start: int, stop: int) -> np.ndarray:
        latest = self._latest
        if latest is None or latest[0] != pass_number:
            latest = self._latest = pass_number, self._balance.rows(self._seed, pass_number)
        return at(latest[1], self.schedule.places(start, stop))


@dataclass(frozen=True)
class Windows:
    """One rank's blocks for one pass, in the order that it reads them."""

    pass_number: int
    blocks: np.ndarray  # the number of each block
    firsts: np.ndarray  # the place, among the view's rows, of the first row that it gives
    before: np.ndarray  # the rows that come before each block, then the total
    cuts: np.ndarray  # the first block of each window, then the total
    bounds: np.ndarray  # the rows that come before each window, then the total

    def __len__(self) -> int:
        return len(self.cuts) - 1

    def holding(self, served: int) -> int:
        """The window of the row that comes after `served` others."""
        return int(self.bounds.searchsorted(served, "right")) - 1


class WindowShuffle(Order):
    """Shuffles the rows of up to `width` blocks at a time, drawn from all over the data.

    The blocks are cut into contiguous strata, each in an order of its own. Taking one block from each
    stratum in turn gives a sequence in which any stretch spans the data. Every rank takes an equal share
    of that sequence and cuts it into windows: of `width` blocks if `exact`, else of about equal size.
    """

    def __init__(
        self, rows: Rows, schedule: Schedule, seed: int, edges: np.ndarray, width: int, *, exact: bool = False
    ) -> None:
        super().__init__(ascending(rows), schedule)
        self._seed, self._exact = seed, exact
        places = rows_before(self._rows, edges)
        used = np.flatnonzero(np.diff(places))
        self.edges = edges
        self._used, self._places = used, np.append(places[used], len(rows))
        self.blocks = len(used)
        self.width = min(width, self.blocks)
        sizes = np.sort(np.diff(edges)[used])
        #: The stored rows of the largest block, and the most that a window can have.
        self.largest, self.most_rows = int(sizes[-1]), int(sizes[-self.width :].sum())
        self._latest: Windows | None = None

    def rows(self, pass_number: int, start: int, stop: int) -> np.ndarray:
        windows, ranks = self.windows(pass_number), self.schedule.world_size
        first, end = start // ranks, -(-stop // ranks)
        parts = []
        for number in range(windows.holding(first), windows.holding(end - 1) + 1):
            low, high = windows.bounds[number : number + 2].tolist()
            key = derive("window", self._seed, pass_number, self.schedule.rank, number)
            picks = permute(np.arange(max(first, low) - low, min(end, high) - low), high - low, key) + low
            own = slice(*windows.cuts[number : number + 2])
            before = windows.before[own]
            parts.append(picks + (windows.firsts[own] - before)[before.searchsorted(picks, "right") - 1])
        return self._at(parts[0] if len(parts) == 1 else np.concatenate(parts))

    def ranges(self, windows: Windows, number: int) -> tuple[np.ndarray, np.ndarray]:
        """The first row and the end of each block of a window, in file order."""
        blocks = self._used[np.sort(windows.blocks[slice(*windows.cuts[number : number + 2])])]
        return self.edges[blocks], self.edges[blocks + 1]

    def windows(self, pass_number: int) -> Windows:
        latest = self._latest
        if latest is None or latest.pass_number != pass_number:
            latest = self._latest = self._share(pass_number, self._sequence(pass_number))
        return latest

    def _sequence(self, pass_number: int) -> np.ndarray:
        count = self.blocks
        strata = self.width if self._exact else -(-count // -(-count // self.width))
        turns = permutation(strata, derive("strata", self._seed, pass_number))
        # The strata whose turn comes first get the blocks that are left over.
        sizes = np.full(strata, count // strata)
        sizes[turns[: count % strata]] += 1
        shuffled = permutation(count, derive("blocks", self._seed, pass_number))
        shuffled = shuffled[np.argsort(np.repeat(np.arange(strata), sizes)[shuffled], kind="stable")]
        rounds = np.arange(-(-count // strata))[:, None]
        return shuffled[((np.cumsum(sizes) - sizes)[turns] + rounds).ravel()[:count]]

    def _share(self, pass_number: int, sequence: np.ndarray) -> Windows:
        plan = self.schedule
        if plan.drop_remainder:
            size = plan.rows // plan.world_size
            low = plan.rank * size
        else:
            # A rank whose share is a row short takes its neighbour's first row too.
            size = -(-plan.rows // plan.world_size)
            low = min(plan.rows * plan.rank // plan.world_size, plan.rows - size)
        before = np.concatenate([[0], np.cumsum(np.diff(self._places)[sequence])])
        first, end = int(before.searchsorted(low, "right")) - 1, int(before.searchsorted(low + size))
        blocks = sequence[first:end]
        firsts = self._places[blocks]
        firsts[0] += low - before[first]
        before = np.clip(before[first : end + 1] - low, 0, size)
        count = -(-len(blocks) // self.width)
        steps = np.arange(count + 1)
        cuts = np.minimum(steps * self.width, len(blocks)) if self._exact else steps * len(blocks) // count
        return Windows(pass_number, blocks, firsts, before, cuts, before[cuts])


def rows_by_file(order: Order, pass_number: int, start: int, stop: int, files: np.ndarray) -> np.ndarray:
    """How many of this rank's rows between two offsets lie in each file; `files` has their first rows."""
    counts, step = np.zeros(len(files) - 1, np.int64), order.schedule.step
    for low, high in pairwise([*range(start, stop, step * max(65536 // order.schedule.batch_size, 1)), stop]):
        np.add.at(counts, files.searchsorted(order.rows(pass_number, low, high), "right") - 1, 1)
    return counts
