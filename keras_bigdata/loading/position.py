"""How far a loader has come, in the terms of its files."""

from typing import NamedTuple

import numpy as np

from keras_bigdata.arrays.layout import Layout
from keras_bigdata.base.rows import SLAB, Rows, ascending, rows_before, slices
from keras_bigdata.loading.cursor import Epoch
from keras_bigdata.order.plans import BatchPlan


class Position(NamedTuple):
    """`batch` batches of `epoch` have been served, and `samples` samples since the start.

    `file` and `row` are those of the next sample.
    """

    epoch: int
    batch: int
    samples: int
    file: str | None
    row: int


def position(epoch: Epoch, step: int, plan: BatchPlan, layout: Layout) -> Position:
    number, offset, samples = epoch.point(step)
    return Position(epoch.number, step, samples, *layout.locate(plan.batch_rows(number, offset)[0]))


def files_read(
    epoch: Epoch, step: int, plan: BatchPlan, layout: Layout, rows: Rows
) -> dict[str, tuple[int, int]]:
    (number, offset, _), schedule, starts = epoch.point(step), plan.schedule, layout.file_starts
    if step and not offset:
        # The pass that has just been finished is still this one.
        number, offset = number - 1, schedule.end_from(0)
    served = np.zeros(len(starts) - 1, np.int64)
    for run in slices(offset, schedule.global_batch_size * max(SLAB // schedule.batch_size, 1)):
        np.add.at(served, starts.searchsorted(plan.rows(number, run.start, run.stop), "right") - 1, 1)
    totals = np.diff(rows_before(ascending(rows), starts)).tolist()
    found: dict[str, tuple[int, int]] = {}
    for path, count, total in zip(layout.files, served.tolist(), totals, strict=False):
        before = found.get(path, (0, 0))
        found[path] = before[0] + count, before[1] + total
    return found
