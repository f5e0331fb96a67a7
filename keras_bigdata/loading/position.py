"""How far a loader has come, and the arithmetic of its epochs."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from keras_bigdata.arrays.disk_array import DiskArray
from keras_bigdata.order.window_shuffle import rows_before
from keras_bigdata.order.plans import Order, rows_by_file
from keras_bigdata.order.schedule import Point, Schedule
from keras_bigdata.base.rows import Rows, ascending

_START = Point()


class Position(NamedTuple):
    """`batch` batches of `epoch` have been served, and `samples` samples since the start.

    `file` and `row` are those of the next sample.
    """

    epoch: int
    batch: int
    samples: int
    file: str | None
    row: int


@dataclass
class Progress:
    """An epoch of `steps` batches (None: one pass) that began at `origin`, of which `batch` are served.

    A loop starts at batch `first`, which lies at `anchor`. Counting on from there, and not from the
    origin, lets an epoch go on with another number of ranks.
    """

    schedule: Schedule
    steps: int | None
    epoch: int = 0
    origin: Point = _START
    first: int = 0
    anchor: Point = _START
    batch: int = 0
    unused: bool = True

    def __len__(self) -> int:
        if self.steps is not None:
            return self.steps
        within = self.anchor.pass_number == self.origin.pass_number
        return self.first + (self.schedule.batches_from(self.anchor.offset) if within else 0)

    def point(self, index: int) -> Point:
        if index < self.first:
            return self.schedule.advance(self.origin, index)
        return self.schedule.advance(self.anchor, index - self.first)

    def starting(self, epoch: int, origin: Point) -> "Progress":
        return Progress(self.schedule, self.steps, epoch, origin, 0, origin, 0, False)

    def next_epoch(self) -> "Progress":
        return self.starting(self.epoch + 1, self.point(len(self)))

    def at_epoch(self, epoch: int) -> "Progress":
        steps = self.steps or self.schedule.batches_from(0)
        return self.starting(epoch, self.schedule.advance(_START, epoch * steps))

    def pin(self, index: int) -> None:
        """Have the next loop over this epoch start at batch `index`."""
        self.first, self.anchor = index, self.point(index)

    def counted_in(self, steps: int | None) -> "Progress":
        """The same place for a reader whose epochs have another length, as under fit(steps_per_epoch=)."""
        if steps == self.steps:
            return self
        base = self.next_epoch() if self.batch >= len(self) else self
        origin = base.anchor
        if steps is None and origin.offset:
            # An epoch that is a pass must be a whole one.
            origin = Point(origin.pass_number + 1, 0, origin.samples)
        return Progress(self.schedule, steps, base.epoch, origin, 0, origin, 0, base.unused)


def position(progress: Progress, order: Order, array: DiskArray) -> Position:
    number, offset, samples = progress.point(progress.batch)
    stop = min(offset + order.schedule.step, order.schedule.rows)
    return Position(
        progress.epoch, progress.batch, samples, *array.locate(order.rows(number, offset, stop)[0])
    )


def files_read(progress: Progress, order: Order, array: DiskArray, rows: Rows) -> dict[str, tuple[int, int]]:
    number, offset, _ = progress.point(progress.batch)
    if progress.batch and not offset:
        # The pass that has just been finished is still this one.
        number, offset = number - 1, order.schedule.end_from(0)
    served = rows_by_file(order, number, 0, offset, array._file_starts).tolist()
    totals = np.diff(rows_before(ascending(rows), array._file_starts)).tolist()
    found: dict[str, tuple[int, int]] = {}
    for path, count, total in zip(array.files, served, totals, strict=False):
        before = found.get(path, (0, 0))
        found[path] = before[0] + count, before[1] + total
    return found
