"""The window shuffle, and the blocks that it moves whole. Saved states rest on these rules."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from keras_bigdata.base.errors import DataError
from keras_bigdata.base.rows import Rows, ascending, digest, rows_before
from keras_bigdata.order.permutation import derive, permutation, permute
from keras_bigdata.order.plans import InOrder, Point, Schedule, Shuffle

_BLOCKS_A_WINDOW = 256
_FEWEST_A_WINDOW = 32
_MOST_BLOCKS = 1 << 17
# Fewer than storage/decoded.py keeps, which leaves some for a validation set.
_CHECKPOINTS = 1024
#: Blocks grow by doubling, so this stands for "about 32".
FEWEST_WHEN_GROWN = 28


def target_rows(rows: int, row_bytes: int, window: int) -> int:
    """The rows of a block: small enough to mix well, large enough to keep the table of blocks short."""
    fitting = window // max(row_bytes, 1)
    for_mixing = min(fitting, rows) // _BLOCKS_A_WINDOW
    return max(for_mixing, min(rows // _MOST_BLOCKS, fitting // _FEWEST_A_WINDOW), 1)


def checkpoint_step(grains: np.ndarray) -> int:
    """Every how many grains a checkpoint can be kept, in streams of so many `grains` each: a power of two."""
    step = 1
    while ((grains - 1) // step).sum() > _CHECKPOINTS:
        step *= 2
    return step


def grown(grain: int, step: int, row_bytes: int, window: int) -> int:
    """`grain` rows, doubled toward `step` times as many for as long as a window holds enough such blocks."""
    while step > 1 and grain * step * row_bytes * FEWEST_WHEN_GROWN > window:
        step //= 2
    return grain * step


def block_edges(starts: np.ndarray, grains: np.ndarray, target: int) -> np.ndarray:
    """The first row of each block, then the number of rows.

    File i runs from `starts[i]` to `starts[i + 1]` and decodes `grains[i]` rows at a time. Its blocks are
    whole grains, about `target` rows long.
    """
    sizes = np.maximum(target // grains, 1) * grains
    counts = -(-np.diff(starts) // sizes)
    edges = np.arange(counts.sum() + 1, dtype=np.int64)
    edges[:-1] -= np.repeat(np.cumsum(counts) - counts, counts)
    edges[:-1] *= np.repeat(sizes, counts)
    edges[:-1] += np.repeat(starts[:-1], counts)
    edges[-1] = starts[-1]
    return edges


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


class WindowShuffle(InOrder):
    """Shuffles the rows of up to `width` blocks at a time, drawn from all over the data.

    The blocks are cut into contiguous strata, each in an order of its own. Taking one block from each
    stratum in turn gives a sequence in which any stretch spans the data. Every rank takes an equal share
    of that sequence and cuts it into windows: of `width` blocks if `exact`, else of about equal size.
    `window` is the size in bytes from which the blocks and `width` were chosen.
    """

    def __init__(
        self,
        rows: Rows,
        schedule: Schedule,
        seed: int,
        edges: np.ndarray,
        width: int,
        *,
        exact: bool = False,
        window: int = 0,
    ) -> None:
        super().__init__(ascending(rows), schedule)
        self._seed, self._exact = seed, exact
        self.shuffle = Shuffle("files" if exact else "window", window)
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

    def describe(self) -> dict[str, Any]:
        return {"blocks": digest([self.edges.astype(np.int64)])}

    def check_resume(self, world_size: Any, point: Point) -> None:
        if point.offset and world_size != self.schedule.world_size:
            raise DataError(
                f"This pass of a window shuffle began with world_size={world_size}, and cannot go on with "
                f"{self.schedule.world_size}: each rank was given blocks of its own. Finish the pass with "
                f'{world_size}, resume from a state saved between passes, or use shuffle="global".'
            )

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
        schedule = self.schedule
        if schedule.drop_remainder:
            size = schedule.rows // schedule.world_size
            low = schedule.rank * size
        else:
            # A rank whose share is a row short takes its neighbour's first row too.
            size = -(-schedule.rows // schedule.world_size)
            low = min(schedule.rows * schedule.rank // schedule.world_size, schedule.rows - size)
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
