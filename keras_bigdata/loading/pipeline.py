"""One view's way through its data: its order, its position, and the batches under way."""

import os
import time
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from keras_bigdata.loading import state as states
from keras_bigdata.loading.cursor import Meter
from keras_bigdata.loading.functions import Batch
from keras_bigdata.data.labels import Labels
from keras_bigdata.loading.batch_builder import Maker
from keras_bigdata.loading.options import Options
from keras_bigdata.loading.planning import Shuffle, choose_shuffle, make_order, warn_of_weakness
from keras_bigdata.loading.position import Progress
from keras_bigdata.data.columns import Store
from keras_bigdata.loading.prefetcher import Stream
from keras_bigdata.workers.threads import close_with
from keras_bigdata.loading.window_feed import idle_parts
from keras_bigdata.order.balance import Balance
from keras_bigdata.order.plans import Order, WindowShuffle
from keras_bigdata.order.schedule import Point
from keras_bigdata.base.rows import Rows
from keras_bigdata.base.errors import DataError
from keras_bigdata.base.forks import Lock


class Run:
    """Nothing on a background thread refers to this, so dropping a loader ends its workers."""

    def __init__(
        self, store: Store, rows: Rows, balance: Balance | None, labels: Labels | None, options: Options
    ) -> None:
        self.store, self.rows, self.balance, self.labels, self.options = store, rows, balance, labels, options
        self.meter = Meter()
        self.shuffle = choose_shuffle(store, options, balance)
        self.order = make_order(store, rows, balance, options, self.shuffle)
        warn_of_weakness(store, self.order, self.shuffle)
        self.progress = Progress(self.order.schedule, options.steps_per_epoch)
        # Two locks, since the user's functions may ask for `indices` while a loop waits for them.
        self._lock, self._serving = Lock(), Lock()
        self._maker: Maker | None = None
        self._stream: Stream | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_maker": None, "_stream": None, "_finalizer": None}

    @property
    def maker(self) -> Maker:
        with self._lock:
            if self._maker is None:
                self._maker = Maker(self.store, self.order, self.options, self.labels, self.meter)
                self._finalizer = close_with(self, self._maker)
            return self._maker

    def batch(self, point: Point, remaining: int) -> Batch:
        """The batch at `point`, from a stream that goes on for `remaining` batches, or by itself if that is 0."""
        began = time.perf_counter()
        number, offset, _ = point
        if not remaining:
            maker = self.maker
            batch = maker.read_one(number, offset, idle_parts(maker, number, offset))
            return maker.finish(number, offset, batch, maker.processes())
        with self._serving:
            # Taken out while in use: after an error or an interrupt, its queues are not to be trusted.
            stream, self._stream = self._stream, None
            due = offset, number, os.getpid(), self._maker
            if stream is None or (stream.offset, stream.pass_number, stream.process, stream.maker) != due:
                if stream is not None:
                    stream.close()
                stream = Stream(self.maker, number, offset)
            try:
                batch = stream.next(remaining)
            except Exception:
                stream.close()
                if stream.maker is self._maker:
                    raise
                # Another thread closed the loader under this batch. As after any close, it opens again.
                return self.batch(point, remaining)
            except BaseException:
                stream.maker.replace_threads()
                stream.close()
                raise
            if stream.offset < stream.end:
                self._stream = stream
        self.meter.samples += self.order.schedule.size_at(offset)
        self.meter.wait_s += time.perf_counter() - began
        return batch

    def rest(self) -> None:
        # No lock: another thread may be waiting for a batch under it.
        stream, self._stream = self._stream, None
        if stream is not None:
            stream.close()

    def close(self) -> None:
        self.rest()
        with self._lock:
            maker, self._maker = self._maker, None
            if maker is None:
                return
            self._finalizer.detach()
        maker.close()

    def change(self, options: Options, shuffle: Shuffle | None = None, order: Order | None = None) -> None:
        """Go on from the same place with other workers or, given an order, with another shuffle."""
        self.close()
        self.options, self.shuffle, self.order = options, shuffle or self.shuffle, order or self.order

    @cached_property
    def _described_rows(self) -> dict[str, Any]:
        return states.describe_rows(self.rows, self.balance)

    def describe(self, *, saving: bool = True) -> dict[str, Any]:
        return {
            "data": states.describe_data(self.store, saving=saving),
            "rows": self._described_rows,
            "class_names": None if self.labels is None else list(self.labels.names),
            "options": states.describe_options(self.options),
            "shuffle": {**self.shuffle._asdict(), "blocks": _blocks(self.order)},
        }

    def load(self, state: Any, *, steps: tuple[int | None, ...] = ()) -> None:
        """Seek to `state`. If `steps` is given, its epochs must have had that length."""
        shuffle, progress = states.read_state(state, self.progress)
        found = states.differences(state, self.describe(saving=False), self.store)
        free = self.options.shuffle is True and {shuffle.kind, self.shuffle.kind} <= {"global", "window"}
        if not found and shuffle.kind != self.shuffle.kind and not free:
            found.append(f"the shuffle was {shuffle.kind!r} and is now {self.shuffle.kind!r}")
        if not found and steps and progress.steps not in steps:
            found.append(f"steps_per_epoch was {progress.steps} and is now {steps[0]}")
        order = self.order
        if not found and shuffle != self.shuffle:
            order = make_order(self.store, self.rows, self.balance, self.options, shuffle)
        if not found and state["shuffle"].get("blocks") != _blocks(order):
            found.append("the files are now in chunks of another size, which changes the shuffle")
        if found:
            raise DataError(
                f"This state does not belong to this loader: {'; '.join(found)}. Build the loader as it was "
                "when the state was saved, or start afresh."
            )
        _check_ranks(order, state["options"].get("world_size"), progress.anchor)
        self.rest()
        if order is not self.order:
            self.change(self.options, shuffle, order)
            warn_of_weakness(self.store, order, shuffle)
        self.progress = progress

    def shard(self, rank: int, world_size: int) -> None:
        """Become one rank's share, at the same position."""
        options = replace(self.options, rank=rank, world_size=world_size)
        order = make_order(self.store, self.rows, self.balance, options, self.shuffle)
        progress = self.progress.next_epoch() if self.progress.batch >= len(self.progress) else self.progress
        _check_ranks(order, self.options.world_size, progress.anchor)
        self.change(options, None, order)
        self.progress = replace(progress, schedule=order.schedule, batch=progress.first)


def _blocks(order: Order) -> str | None:
    return states.digest([order.edges.astype(np.int64)]) if isinstance(order, WindowShuffle) else None


def _check_ranks(order: Order, before: Any, point: Point) -> None:
    if isinstance(order, WindowShuffle) and point.offset and before != order.schedule.world_size:
        raise DataError(
            f"This pass of a window shuffle began with world_size={before}, and cannot go on with "
            f"{order.schedule.world_size}: each rank was given blocks of its own. Finish the pass with "
            f'{before}, resume from a state saved between passes, or use shuffle="global".'
        )


class RunCourse:
    """A run in epochs of `steps` batches (None: a pass). `course.Course` says what each method does."""

    def __init__(self, run: Run, steps: int | None) -> None:
        self.run, self.steps, self.meter = run, steps, run.meter

    @property
    def _progress(self) -> Progress:
        return self.run.progress.counted_in(self.steps)

    @property
    def epoch(self) -> int:
        return self._progress.epoch

    @property
    def first(self) -> int:
        return self._progress.first

    @property
    def unused(self) -> bool:
        progress = self._progress
        return progress.unused and progress.batch < len(progress)

    def __len__(self) -> int:
        return len(self._progress)

    def begin(self) -> None:
        self.run.store.check()
        progress = self._progress
        if progress.batch >= len(progress):
            progress = progress.next_epoch()
        progress.batch = progress.first
        self.run.progress = progress

    def _locate(self, index: int) -> tuple[Point, int]:
        """Where a batch lies, and how many are left in the epoch from there."""
        progress = self._progress
        count = len(progress)
        if not -count <= index < count:
            raise IndexError(f"Batch {index} is out of range: this epoch has {count:,} batches.")
        return progress.point(index % count), count - index % count

    def batch(self, index: int, *, ahead: bool = False) -> Batch:
        point, remaining = self._locate(index)
        return self.run.batch(point, remaining if ahead else 0)

    def indices(self, index: int) -> np.ndarray:
        return self.run.maker.rows(*self._locate(index)[0][:2])

    def served(self, count: int) -> None:
        progress = self.run.progress = self._progress
        progress.batch = count

    def next_epoch(self) -> None:
        self.run.progress = self._progress.next_epoch()

    def set_epoch(self, epoch: int) -> None:
        self.run.rest()
        self.run.progress = self._progress.at_epoch(epoch)

    def state(self, count: int | None = None) -> dict[str, Any]:
        progress = self._progress
        return states.write_state(self.run.describe(), progress, progress.batch if count is None else count)

    def load_state(self, state: dict[str, Any]) -> None:
        self.run.load(state, steps=(self.steps,))

    def rest(self) -> None:
        self.run.rest()
