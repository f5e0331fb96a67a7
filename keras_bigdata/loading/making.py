"""From rows to finished batches: reading, labels, padding, and the user's functions."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import numpy as np

from keras_bigdata.arrays.disk_array import DiskArray
from keras_bigdata.loading.ahead import again_if_killed
from keras_bigdata.loading.course import Meter
from keras_bigdata.loading.functions import Batch, Functions
from keras_bigdata.loading.labels import Labels
from keras_bigdata.loading.nests import map_nest
from keras_bigdata.loading.options import Options
from keras_bigdata.loading.padding import pad
from keras_bigdata.loading.processes import Processes
from keras_bigdata.loading.slabs import where
from keras_bigdata.loading.store import Holdings, Store
from keras_bigdata.loading.threads import Threads, cores
from keras_bigdata.order.orders import Order
from keras_bigdata.order.permutation import derive
from keras_bigdata.storage.buffers import split
from keras_bigdata.storage.errors import DataError
from keras_bigdata.storage.forks import Lock
from keras_bigdata.storage.retries import without_pauses
from keras_bigdata.storage.tally import tally

_MOST_READERS = 8


def weight(value: Any) -> int:
    """The bytes of one leaf of a batch, the objects in it included."""
    if isinstance(value, np.ndarray) and value.dtype == object:
        return value.nbytes + sum(getattr(item, "nbytes", 0) or sys.getsizeof(item) for item in value.flat)
    return getattr(value, "nbytes", 0)


class Maker:
    """Makes the batches of one order. It has no position, so any thread may use it."""

    def __init__(
        self, store: Store, order: Order, options: Options, labels: Labels | None, meter: Meter
    ) -> None:
        self.store, self.order, self.options, self.meter = store, order, options, meter
        self.schedule = order.schedule
        self._labels = labels
        self._flat = all(isinstance(part, str) for part in store.nest)
        self._sizes_vary = any(array.dtype == object for array in store.arrays.values())
        #: The size of a batch as read, and of the latest from the user's functions, as far as they are known.
        self.batch_bytes = max(self.schedule.batch_size * store.row_bytes, 1)
        self.finished_bytes: int | None = None
        workers = options.workers
        self.readers = Threads(0 if workers == 0 else max(min(cores(), _MOST_READERS), workers or 2))
        self.callers = Threads(1 if workers is None else workers)
        self.functions = None
        if options.augment is not None or options.transform is not None:
            self.functions = Functions(options.augment, options.transform)
        self._processes: Processes | None = None
        self._lock = Lock()
        self._turn = Lock() if self.callers.count <= 1 else nullcontext()

    def processes(self) -> Processes | None:
        if self.functions is None or not (self.options.use_multiprocessing and self.callers.count):
            return None
        with self._lock:
            self._processes = self._processes or Processes(self.functions, self.callers.count)
            return self._processes

    def close(self, *, wait: bool = True) -> None:
        """End all threads and processes. They start again if more batches are asked for."""
        self.callers.close(wait=False)
        processes, self._processes = self._processes, None
        if processes is not None:
            processes.close()
        self.readers.close(wait=wait)
        self.callers.close(wait=wait)

    def replace_threads(self) -> None:
        """After Ctrl-C, which can leave a future locked and the thread that would complete it stuck."""
        old = self.readers, self.callers
        self.readers, self.callers = (Threads(pool.count) for pool in old)
        for pool in old:
            pool.close(wait=False)

    def rows(self, pass_number: int, offset: int) -> np.ndarray:
        """The rows of the batch at `offset`."""
        return self.order.rows(pass_number, offset, min(offset + self.schedule.step, self.schedule.rows))

    @contextmanager
    def metered(self) -> Iterator[None]:
        """Count the work inside as reading or, for the time that is not spent on the disk, as decoding."""
        totals, began = tally(), time.perf_counter()
        size, read_s, idle_s = totals.bytes_read, totals.read_s, totals.idle_s
        yield
        read_s, busy_s = totals.read_s - read_s, time.perf_counter() - began - (totals.idle_s - idle_s)
        with self._lock:
            self.meter.bytes_read += totals.bytes_read - size
            self.meter.read_s += read_s
            self.meter.decode_s += max(busy_s - read_s, 0)

    def read(
        self, rows: np.ndarray, parts: list[tuple[int, Holdings]], processes: Processes | None = None
    ) -> list[Batch]:
        """`rows` as batches, before the user's functions.

        `parts` gives each window and its number of rows. It is emptied, to free each before the next is loaded.
        """
        store, size, values = self.store, self.schedule.batch_size, {}
        empty = store.batches.empty if processes is None else processes.empty
        with self.metered():
            resident = store.resident()
            outs = {name: empty((len(rows), *a.shape[1:]), a.dtype) for name, a in store.arrays.items()}
            parts, done = parts or [(len(rows), resident)], 0
            while parts:
                count, held = parts.pop(0)
                for name, array in store.arrays.items():
                    source = resident.get(name) or held.get(name) or array._reader
                    source.take(rows[done : done + count], outs[name][done : done + count], store.cache)
                done += count
            for name, array in store.arrays.items():
                out = outs[name]
                if self._labels is not None and name in store.y_names:
                    out = self._labels.encode(out)
                values[name] = split(out, size)
                if out.dtype == object and isinstance(out.flat[0] if out.size else None, np.ndarray):
                    values[name] = [
                        self._pad(array, part, rows[i * size :]) for i, part in enumerate(values[name])
                    ]
        if self._sizes_vary:
            self.batch_bytes = max(self.batch_bytes, sum(weight(batches[0]) for batches in values.values()))
        if self._flat:
            return list(zip(*values.values(), strict=True))
        batches = (dict(zip(values, arrays, strict=True)) for arrays in zip(*values.values(), strict=True))
        return [map_nest(batch.__getitem__, store.nest) for batch in batches]

    def _pad(self, array: DiskArray, samples: np.ndarray, rows: np.ndarray) -> np.ndarray:
        return pad(samples, self.options.pad_to, self.options.pad_value, lambda i: where(array, rows[i]))

    def read_one(
        self,
        pass_number: int,
        offset: int,
        parts: list[tuple[int, Holdings]] | None = None,
        *,
        has_failed: bool = False,
    ) -> Batch:
        """One batch on the calling thread. An error names the row that cannot be read."""
        rows = self.rows(pass_number, offset)
        try:
            with without_pauses() if has_failed else nullcontext():
                return self.read(rows, parts or [])[0]
        except DataError as error:
            failure = error
        with without_pauses():
            for array in self.store.arrays.values():
                for row in rows.tolist():
                    try:
                        self.store.take(array, np.array([row]))
                    except DataError as error:
                        raise DataError(f"{where(array, row)} cannot be served. {error}") from error
        raise failure

    def finish(self, pass_number: int, offset: int, batch: Batch, processes: Processes | None) -> Batch:
        """Put a batch through the user's functions."""
        if self.functions is None:
            return batch
        key = derive("augment", self.options.seed, pass_number, self.schedule.first_place(offset))
        try:
            with self._turn:
                began = time.perf_counter()
                if processes is None:
                    batch = self.functions(batch, key)
                else:
                    batch = again_if_killed(partial(self._send, processes, pass_number, offset, batch, key))
        except Exception as error:
            error.add_note(f"While making the batch of {self._describe(self.rows(pass_number, offset))}.")
            raise
        with self._lock:
            self.meter.transform_s += time.perf_counter() - began
        return batch

    def _send(
        self, processes: Processes, number: int, offset: int, batch: Batch, key: int, again: bool
    ) -> Any:
        return processes.call(self.read_one(number, offset) if again else batch, key)

    def _describe(self, rows: np.ndarray) -> str:
        numbers = ", ".join(map(str, rows[:256].tolist())) + (", ..." if len(rows) > 256 else "")
        if not self.store.lead.files:
            return f"rows [{numbers}]"
        places = "; ".join(where(self.store.lead, row) for row in rows[:4]) + (
            "; ..." if len(rows) > 4 else ""
        )
        return f"rows [{numbers}] ({places})"
