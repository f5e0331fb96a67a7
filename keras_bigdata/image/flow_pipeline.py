"""A flow as `fit`, `evaluate` and `predict` see it.

Training takes the batches that endless `next(flow)` calls on a new flow give. Batch t of that stream draws
from `seed + t`, and the first of each pass draws the pass's order too. So any batch can be made ahead of
time, and resuming is a seek.
"""

import hashlib
import itertools
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from keras_bigdata.image import dice
from keras_bigdata.image.rng import State
from keras_bigdata.image.prefetcher import Job
from keras_bigdata.image.renderer import replaced
from keras_bigdata.loading.cursor import Meter, following

_FORMAT, _VERSION = "image flow", 1
_BATCHES = "_get_batches_of_transformed_samples"


@dataclass
class Position:
    """Where training stands. The current epoch begins at batch `start` of the stream."""

    epoch: int = 0
    start: int = 0
    first: int = 0
    served: int = 0
    used: bool = False
    hidden_seed: int | None = None
    pinned: tuple[int, np.ndarray] | None = None  # a pass whose order a subclass has set by hand
    measured: int = 0  # batches of earlier measuring passes, so that each predict draws anew
    meter: Meter = field(default_factory=Meter)


class FlowCourse:
    def __init__(self, flow: Any, position: Position, steps: int | None) -> None:
        self._flow, self._position, self._steps = flow, position, steps
        self.meter = position.meter

    @property
    def _pass_length(self) -> int:
        return -(-self._flow.n // self._flow.batch_size)

    @property
    def epoch(self) -> int:
        return self._position.epoch

    @property
    def first(self) -> int:
        return self._position.first

    @property
    def unused(self) -> bool:
        return not self._position.used

    def __len__(self) -> int:
        return self._steps if self._steps and self._flow.n else self._pass_length

    def order(self) -> np.ndarray:
        raise NotImplementedError

    def pin(self, rows: Any) -> None:
        """Serve the coming pass in this order."""

    def _job(self, index: int) -> Job:
        raise NotImplementedError

    def _upcoming(self, index: int) -> Iterator[Job]:
        return map(self._job, range(index + 1, len(self)))

    def serve(self, index: int, *, ahead: bool) -> Any:
        """The batch in the form that the flow gives it."""
        flow, job = self._flow, self._job(index)
        if index < 0 or not len(job.rows):
            raise ValueError(f"There is no batch {index}: this flow has {len(self)}.")
        if replaced(flow, _BATCHES):
            began = time.perf_counter()
            with flow._lent(job.dice(np.random.RandomState())):
                batch = flow._get_batches_of_transformed_samples(job.rows)
            spent = time.perf_counter() - began
            self.meter.samples += len(job.rows)
            self.meter.wait_s += spent
            self.meter.transform_s += spent
        else:
            upcoming = self._upcoming(index) if ahead else iter(())
            x, state = flow._feeder.ahead(type(self).__name__, flow._recipe(), job, upcoming, self.meter)
            source = dice.scratch()
            if flow.save_to_dir:
                source.set_state(state)
            batch = flow._finish(x, job.rows, source)
        # Keras 3 takes several inputs only as a tuple, and would read a bare list of them as (x, y).
        if isinstance(batch, list) and getattr(flow, "x_misc", None):
            batch = (batch,)
        if isinstance(batch, tuple | list):
            return tuple(tuple(part) if isinstance(part, list) else part for part in batch)
        return batch

    def batch(self, index: int, *, ahead: bool = False) -> Any:
        batch = self.serve(index, ahead=ahead)
        return batch if isinstance(batch, tuple) else (batch,)

    def begin(self) -> None:
        if self._position.served >= len(self) > 0:
            self.next_epoch()
        self._position.served = self._position.first

    def served(self, count: int) -> None:
        self._position.served = count

    def _move(self, epoch: int, start: int, first: int = 0) -> None:
        position = self._position
        position.epoch, position.start, position.used = epoch, start, True
        position.first = position.served = first

    def next_epoch(self) -> None:
        self._move(self.epoch + 1, self._position.start + len(self))

    def set_epoch(self, epoch: int) -> None:
        self._move(epoch, epoch * len(self))

    def rest(self) -> None:
        self._flow._feeder.rest(type(self).__name__)

    def _description(self) -> dict[str, Any]:
        flow = self._flow
        if not hasattr(self, "_digest"):
            self._digest = hashlib.sha256()
            for part in flow._contents():
                plain = isinstance(part, np.ndarray) and not part.dtype.hasobject
                self._digest.update(
                    part.tobytes() if plain else repr(np.asarray(part, object).tolist()).encode()
                )
        return {
            "samples": int(flow.n),
            "contents": self._digest.hexdigest()[:16],
            "batch_size": int(flow.batch_size),
            "shuffle": bool(flow.shuffle),
            "seed": None if flow.seed is None else int(flow.seed),
            "steps_per_epoch": self._steps and int(self._steps),
        }

    def state(self, count: int | None = None) -> dict[str, Any]:
        position = self._position
        count = position.served if count is None else count
        return {
            "format": _FORMAT,
            "version": _VERSION,
            "flow": self._description(),
            "epoch": int(position.epoch),
            "start": int(position.start),
            "batch": int(count),
            "total_batches_seen": int(self._flow.total_batches_seen + count - position.served),
            "hidden_seed": position.hidden_seed,
            "pinned": position.pinned and [int(position.pinned[0]), position.pinned[1].tolist()],
        }

    def load_state(self, state: dict[str, Any]) -> None:
        if state.get("format") != _FORMAT:
            raise ValueError(
                "This state was not saved from an image flow. Resume with the data it came from."
            )
        if state["version"] > _VERSION:
            raise ValueError(f"This state has version {state['version']}. Upgrade keras_bigdata to read it.")
        changes = [
            "the images, their names or their labels are not the same"
            if name == "contents"
            else f"{name} was {state['flow'][name]!r} and is now {now!r}"
            for name, now in self._description().items()
            if state["flow"][name] != now
        ]
        if changes:
            raise ValueError(
                f"The saved state does not fit this flow: {'; '.join(changes)}. Undo that, or start afresh."
            )
        self._move(state["epoch"], state["start"], state["batch"])
        self._position.hidden_seed = state["hidden_seed"]
        self._position.pinned = state["pinned"] and (state["pinned"][0], np.array(state["pinned"][1]))
        self._flow.total_batches_seen = state["total_batches_seen"]


class TrainingCourse(FlowCourse):
    def __init__(self, flow: Any, steps: int | None) -> None:
        super().__init__(flow, flow._position, steps)
        self._orders: dict[int, tuple[np.ndarray, State]] = {}
        flow._first_seed()

    def begin(self) -> None:
        super().begin()
        if not self._steps and self._flow.n:
            # An earlier fit with steps_per_epoch may have stopped in the middle of a pass.
            self._position.start += -self._position.start % self._pass_length

    def _drawn(self, number: int) -> tuple[np.ndarray, State]:
        """The order of a pass, and the dice as they stand after drawing it."""
        flow = self._flow
        seed = flow._first_seed() + number * self._pass_length
        if (drawn := self._orders.get(seed)) is None:
            source = np.random.RandomState(seed)
            if replaced(flow, "_set_index_array"):
                kept = flow._index_array
                with following(None, self), flow._lent(source):  # type: ignore[arg-type]
                    flow._set_index_array()
                rows, flow._index_array = np.asarray(flow._index_array), kept
            else:
                rows = source.permutation(flow.n) if flow.shuffle else np.arange(flow.n)
            drawn = rows, source.get_state()
            self._orders = dict([*self._orders.items()][-2:]) | {seed: drawn}
        pinned = self._position.pinned
        return (pinned[1], drawn[1]) if pinned and pinned[0] == number else drawn

    def _pass_at(self, count: int) -> int:
        return (self._position.start + count) // self._pass_length

    def order(self) -> np.ndarray:
        return self._drawn(self._pass_at(min(self._position.served, len(self) - 1)))[0]

    def pin(self, rows: Any) -> None:
        self._position.pinned = self._pass_at(self._position.served), np.asarray(rows)

    def _job_at(self, number: int, index: int) -> Job:
        rows, state = self._drawn(number)
        size, seed = self._flow.batch_size, self._flow._first_seed() + number * self._pass_length + index
        return Job(rows[index * size : (index + 1) * size], seed, None if index else state)

    def _job(self, index: int) -> Job:
        if self._steps:
            return self._job_at(*divmod(self._position.start + index, self._pass_length))
        return self._job_at(self._pass_at(0), index)

    def _upcoming(self, index: int) -> Iterator[Job]:
        for place in itertools.count(self._position.start + index + 1):
            number, within = divmod(place, self._pass_length)
            # A subclass's order may depend on how the running epoch turns out.
            if not within and replaced(self._flow, "_set_index_array"):
                return
            yield self._job_at(number, within)

    def served(self, count: int) -> None:
        flow, position = self._flow, self._position
        if count > position.served:
            flow.total_batches_seen += count - position.served
            flow.batch_index = (position.start + count) % self._pass_length
            flow._index_array = self._drawn(self._pass_at(count - 1))[0]
        position.served = count


class MeasuringCourse(FlowCourse):
    """One pass in file order. It keeps the generator's transforms, on which test-time augmentation rests."""

    def __init__(self, flow: Any, seed: int, steps: int | None) -> None:
        super().__init__(flow, Position(), None)
        self._seed = seed + flow._position.measured
        self._rows = np.arange(flow.n)
        if flow.shuffle and steps and steps < len(self):
            # Folders are sorted by class, so their first batches would be no fair sample.
            self._rows = np.random.RandomState(seed).permutation(flow.n)
        flow._position.measured += len(self)
        if not flow.shuffle and flow._index_array is None and not replaced(flow, "_set_index_array"):
            # Scripts line predictions up with `classes[index_array]`.
            flow._index_array = np.arange(flow.n)

    def order(self) -> np.ndarray:
        return self._rows

    def state(self, count: int | None = None) -> dict[str, Any]:
        return super().state(count) | {"total_batches_seen": 0}

    def _job(self, index: int) -> Job:
        size = self._flow.batch_size
        return Job(self._rows[index * size : (index + 1) * size], self._seed + index)
