"""Where each batch lies in the endless run of passes."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np


class Point(NamedTuple):
    """The start of a batch. Offsets and samples count the rows of all ranks together."""

    pass_number: int = 0
    offset: int = 0
    samples: int = 0


@dataclass(frozen=True)
class Schedule:
    """Cuts passes of `rows` rows into steps. At each step, every rank takes a batch of the same size."""

    rows: int
    batch_size: int
    drop_remainder: bool = False
    rank: int = 0
    world_size: int = 1

    @property
    def step(self) -> int:
        return self.batch_size * self.world_size

    def batches_from(self, offset: int) -> int:
        """The steps from `offset` to the end of its pass."""
        left = self.rows - offset
        return left // self.step if self.drop_remainder else -(-left // self.step)

    def end_from(self, offset: int) -> int:
        """The offset at which the pass ends."""
        return min(offset + self.batches_from(offset) * self.step, self.rows)

    def advance(self, point: Point, steps: int) -> Point:
        number, offset, samples = point
        left = self.batches_from(offset)
        if steps < left:
            return Point(number, offset + steps * self.step, samples + steps * self.step)
        passes, steps = divmod(steps - left, self.batches_from(0))
        samples += self.end_from(offset) - offset + passes * self.end_from(0) + steps * self.step
        return Point(number + 1 + passes, steps * self.step, samples)

    def size_at(self, offset: int) -> int:
        """The size of each rank's batch at the step that starts at `offset`."""
        return -(-min(self.step, self.rows - offset) // self.world_size)

    def first_place(self, offset: int) -> int:
        """Where this rank's batch starts, with the ranks' batches side by side."""
        return offset + self.rank * self.size_at(offset)

    def repeats_at(self, offset: int) -> int:
        """How many rows at the end of this rank's batch only fill it up."""
        size = self.size_at(offset)
        return min(max(self.first_place(offset) + size - self.rows, 0), size)

    def places(self, start: int, stop: int) -> np.ndarray:
        """This rank's places in the pass, for the steps from offset `start` to `stop`."""
        if self.world_size == 1:
            return np.arange(start, stop, dtype=np.int64)
        last = start + (stop - start - 1) // self.step * self.step
        whole = np.arange(start, last, self.step, dtype=np.int64) + self.rank * self.batch_size
        ragged = (self.first_place(last) + np.arange(self.size_at(last), dtype=np.int64)) % self.rows
        return np.concatenate([(whole[:, None] + np.arange(self.batch_size)).ravel(), ragged])
