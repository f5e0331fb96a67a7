"""From rows to finished batches: reading, labels, padding, and the user's functions."""

import sys
import time
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import product
from typing import Any

import numpy as np

from keras_bigdata.arrays.layout import Layout
from keras_bigdata.base.errors import DataError
from keras_bigdata.base.forks import Lock
from keras_bigdata.base.nests import map_nest
from keras_bigdata.base.threads import cores
from keras_bigdata.data.columns import Columns
from keras_bigdata.data.labels import Labels
from keras_bigdata.data.padding import pad
from keras_bigdata.loading.functions import Batch, Functions
from keras_bigdata.loading.options import Options
from keras_bigdata.loading.row_cache import RowBuffers, RowCache
from keras_bigdata.loading.warm_up import WarmUp
from keras_bigdata.order.permutation import derive
from keras_bigdata.order.plans import BatchPlan
from keras_bigdata.storage.buffers import split_rows
from keras_bigdata.storage.retries import without_pauses
from keras_bigdata.storage.stats import InputStats, counting_reads
from keras_bigdata.workers.pool import WorkerPool, again_if_killed
from keras_bigdata.workers.processes import Processes

_MOST_READERS = 8
#: For each shuffle window that some rows come from, in their order: how many, and the window.
WindowRuns = list[tuple[int, RowBuffers]]


def leaf_bytes(value: Any) -> int:
    """The bytes of one leaf of a batch, the objects in it included."""
    if isinstance(value, np.ndarray) and value.dtype == object:
        return value.nbytes + sum(getattr(item, "nbytes", 0) or sys.getsizeof(item) for item in value.flat)
    return getattr(value, "nbytes", 0)


class BatchBuilder:
    """Builds any batch of one plan, on any thread, and owns the threads on which that is done ahead.

    `readers` run `read`. `workers` run `apply_functions`, and pass the call on to a process if the options say so.
    """

    def __init__(
        self,
        columns: Columns,
        cache: RowCache,
        plan: BatchPlan,
        labels: Labels | None,
        options: Options,
        stats: InputStats,
    ) -> None:
        self.columns, self.cache, self.plan, self.options = columns, cache, plan, options
        self._labels, self._stats = labels, stats
        self._flat = all(isinstance(part, str) for part in columns.nest)
        #: The size of a batch as read, and of the latest from the user's functions, as far as they are known.
        self.batch_bytes = max(options.batch_size * columns.row_bytes, 1)
        self.transformed_bytes: int | None = None
        #: Whether samples have turned out to be arrays that each have a length of their own.
        self.meets_sequences = False
        self.functions = None
        if options.augment is not None or options.transform is not None:
            self.functions = Functions(options.augment, options.transform)
        count = options.workers
        #: The readers that can work at once. Any more are there to wait for a distant store.
        self.copying_readers = max(min(cores(), _MOST_READERS), count or 2)
        self.readers = WorkerPool(0 if count == 0 else max(self.copying_readers, columns.concurrency))
        remote = self.functions if options.use_multiprocessing else None
        self.workers = WorkerPool(1 if count is None else count, remote)
        self._warm_up: WarmUp | None = None
        self._lock = Lock()
        self._one_at_a_time = Lock() if self.workers.count <= 1 else nullcontext()

    def close(self, *, wait: bool = True) -> None:
        """End all threads and processes. They start again if more batches are asked for."""
        self.workers.close(wait=False)
        if self._warm_up is not None:
            self._warm_up.close(wait=wait)
        self.readers.close(wait=wait)
        self.workers.close(wait=wait)

    def warm_up(self) -> None:
        """Before the first loop that takes rows from all over the files, start to fill the page cache."""
        if self._warm_up is None and self.readers.count and self.plan.scatters_reads:
            streamed = (layout for layout in self.columns.layouts if layout not in self.cache.budget.resident)
            self._warm_up = WarmUp(streamed, self.plan.schedule.rows // self.plan.schedule.world_size)
            self._warm_up.start()

    def counting_reads(self) -> AbstractContextManager[None]:
        return counting_reads(self._stats, self._lock)

    def read(self, rows: np.ndarray, windows: WindowRuns, processes: Processes | None = None) -> list[Batch]:
        """`rows` as batches, before the user's functions; in memory shared with `processes`, if given.

        `windows` is emptied, to free each before the next is loaded.
        """
        arrays, size, values = self.columns.arrays, self.options.batch_size, {}
        empty = self.cache.batch_buffers.empty if processes is None else processes.empty
        with self.counting_reads():
            resident = self.cache.resident()
            outs = {name: empty((len(rows), *array.shape[1:]), array.dtype) for name, array in arrays.items()}
            # With no shuffle windows, all the rows are one run.
            windows, done = windows or [(len(rows), resident)], 0
            while windows:
                count, window = windows.pop(0)
                run = slice(done, done + count)
                for layout, out in zip(self.columns.layouts, outs.values(), strict=True):
                    reader = resident.get(layout) or window.get(layout) or layout
                    reader.take_into(rows[run], out[run], self.cache.blocks)
                done += count
            for name, out in outs.items():
                if self._labels is not None and name in self.columns.y_names:
                    out = self._labels.encode(out)
                values[name] = split_rows(out, size)
                if out.dtype == object and isinstance(out.flat[0] if out.size else None, np.ndarray):
                    self.meets_sequences = True
                    values[name] = [
                        self._pad(arrays[name].layout, part, rows[i * size :])
                        for i, part in enumerate(values[name])
                    ]
        if self.columns.ragged:
            self.batch_bytes = max(self.batch_bytes, sum(leaf_bytes(each[0]) for each in values.values()))
        if self._flat:
            return list(zip(*values.values(), strict=True))
        batches = (dict(zip(values, parts, strict=True)) for parts in zip(*values.values(), strict=True))
        return [map_nest(batch.__getitem__, self.columns.nest) for batch in batches]

    def _pad(self, layout: Layout, samples: np.ndarray, rows: np.ndarray) -> np.ndarray:
        return pad(samples, self.options.pad_to, self.options.pad_value, lambda i: layout.where(rows[i]))

    def read_one(
        self, pass_number: int, offset: int, windows: WindowRuns | None = None, *, has_failed: bool = False
    ) -> Batch:
        """One batch on the calling thread. An error names the row that cannot be read."""
        rows = self.plan.batch_rows(pass_number, offset)
        try:
            with without_pauses() if has_failed else nullcontext():
                return self.read(rows, windows or [])[0]
        except DataError as error:
            failure = error
        with without_pauses():
            for layout, row in product(self.columns.layouts, rows.tolist()):
                try:
                    layout.take(np.array([row]), self.cache.blocks)
                except DataError as error:
                    raise DataError(f"{layout.where(row)} cannot be served. {error}") from error
        raise failure

    def apply_functions(
        self, pass_number: int, offset: int, batch: Batch, processes: Processes | None
    ) -> Batch:
        """Put a batch through the user's `augment` and `transform`."""
        if self.functions is None:
            return batch
        key = derive("augment", self.options.seed, pass_number, self.plan.schedule.first_place(offset))
        try:
            with self._one_at_a_time:
                began = time.perf_counter()
                if processes is None:
                    batch = self.functions(batch, key)
                else:
                    batch = again_if_killed(partial(self._send, processes, pass_number, offset, batch, key))
        except Exception as error:
            rows = self.plan.batch_rows(pass_number, offset)
            error.add_note(f"While making the batch of {self._describe(rows)}.")
            raise
        with self._lock:
            self._stats.transform_s += time.perf_counter() - began
        return batch

    def _send(
        self, processes: Processes, pass_number: int, offset: int, batch: Batch, key: int, again: bool
    ) -> Any:
        return processes.call(self.read_one(pass_number, offset) if again else batch, key)

    def _describe(self, rows: np.ndarray) -> str:
        numbers = ", ".join(map(str, rows[:256].tolist())) + (", ..." if len(rows) > 256 else "")
        layout = self.columns.primary.layout
        places = "; ".join(map(layout.where, rows[:4])) + ("; ..." if len(rows) > 4 else "")
        return f"rows [{numbers}] ({places})" if layout.files else f"rows [{numbers}]"
