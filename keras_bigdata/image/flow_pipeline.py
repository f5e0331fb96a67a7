"""A flow as `fit`, `evaluate` and `predict` see it.

Training takes the batches that endless `next(flow)` calls on a new flow give. Batch t of that stream draws
from `seed + t`, and the first of each pass draws the pass's order too. So any batch can be made ahead of
time, and resuming is a seek.
"""

import hashlib
import itertools
import time
from abc import abstractmethod
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from keras_bigdata.base.arguments import overridden
from keras_bigdata.image import randomness
from keras_bigdata.image.prefetcher import Job
from keras_bigdata.image.randomness import State
from keras_bigdata.loading.cursor import Epoch, Pipeline, SharedPosition
from keras_bigdata.loading.iteration import following
from keras_bigdata.order.plans import Point, Schedule
from keras_bigdata.storage.stats import InputStats
from keras_bigdata.training.keras_link import running_call

_FORMAT, _VERSION = "image flow", 1
BATCH_METHOD = "_get_batches_of_transformed_samples"


@dataclass
class FlowState:
    """What a flow remembers between calls of `fit`."""

    progress: SharedPosition = field(default_factory=lambda: SharedPosition(Epoch(Schedule(0, 1), None)))
    hidden_seed: int | None = None
    pinned: tuple[int, np.ndarray] | None = None  # a pass whose order a subclass has set by hand
    evaluated: int = 0  # batches of earlier evaluation passes, so that each predict draws anew
    stats: InputStats = field(default_factory=InputStats)


class FlowPipeline(Pipeline):
    """Its schedule counts whole batches, as the original's seeds do. A flow's `batch_size` can be set at any time."""

    overridable = (*Pipeline.overridable, BATCH_METHOD)

    def __init__(self, flow: Any, state: FlowState) -> None:
        self._flow, self._state, self.stats = flow, state, state.stats

    @property
    def schedule(self) -> Schedule:  # type: ignore[override]
        return Schedule(self._pass_length, 1)

    @property
    def num_samples(self) -> int:
        return self._flow.n

    @property
    def _pass_length(self) -> int:
        return -(-self._flow.n // self._flow.batch_size)

    @abstractmethod
    def order(self, epoch: Epoch, step: int) -> np.ndarray:
        """The rows of the pass that is under way."""

    def pin(self, epoch: Epoch, step: int, rows: Any) -> None:
        """Serve the coming pass in this order."""

    @abstractmethod
    def _jobs(self, epoch: Epoch, index: int) -> Iterator[Job]:
        """Batch `index`, and then those that may be made ahead of it."""

    def prepare(self) -> None:
        pass

    def fetch(self, epoch: Epoch, index: int, ahead: bool) -> Any:
        flow, jobs = self._flow, self._jobs(epoch, index)
        job = next(jobs, None) if index >= 0 and flow.n else None
        if job is None or not len(job.rows):
            raise ValueError(f"There is no batch {index}: this flow has {epoch.length}.")
        if overridden(flow, BATCH_METHOD):
            began = time.perf_counter()
            with flow._lent(job.seeded(np.random.RandomState())):
                batch = flow._get_batches_of_transformed_samples(job.rows)
            spent = time.perf_counter() - began
            self.stats.add(InputStats(samples=len(job.rows), wait_s=spent, transform_s=spent))
        else:
            x, state = flow._prefetcher.ahead(
                type(self).__name__, flow._recipe(), job, jobs if ahead else (), self.stats
            )
            source = randomness.scratch()
            if flow.save_to_dir:
                source.set_state(state)
            batch = flow._finish(x, job.rows, source)
        # Keras 3 takes several inputs only as a tuple, and would read a bare list of them as (x, y).
        if isinstance(batch, list) and getattr(flow, "x_misc", None):
            batch = (batch,)
        if isinstance(batch, tuple | list):
            return tuple(tuple(part) if isinstance(part, list) else part for part in batch)
        return batch

    def stop_prefetch(self) -> None:
        self._flow._prefetcher.stop_prefetch(type(self).__name__)

    def for_evaluation(self, steps: int | None) -> Pipeline:
        seed = self._flow.seed
        if seed is None:
            seed = int(np.random.randint(1 << 31))
            if running_call() is not None:
                # A resumed run reaches its first validation with np.random in another state.
                seed = self._flow._birth_seed
        return EvaluationPipeline(self._flow, self._state, seed, steps)

    def evaluation_state(self) -> Any:
        return {"evaluated": self._state.evaluated, "birth_seed": self._flow._birth_seed}

    def load_evaluation_state(self, state: Any) -> None:
        self._state.evaluated, self._flow._birth_seed = state["evaluated"], state["birth_seed"]

    def recount(self, epoch: Epoch, step: int, steps: int | None) -> tuple[Epoch, int]:
        return self._epoch(steps, epoch.number, _start(epoch), epoch.resume_batch), step

    def _epoch(self, steps: int | None, number: int, start: int, first: int) -> Epoch:
        """The epoch that begins at batch `start` of the stream or, if it is a pass, with the next whole one."""
        origin = self.schedule.advance(Point(), start)
        return Epoch(self.schedule, steps).starting(number, origin).of_length(steps).from_batch(first)

    @cached_property
    def _digest(self) -> str:
        digest = hashlib.sha256()
        for part in self._flow._contents():
            plain = isinstance(part, np.ndarray) and not part.dtype.hasobject
            digest.update(part.tobytes() if plain else repr(np.asarray(part, object).tolist()).encode())
        return digest.hexdigest()[:16]

    def _describe(self, steps: int | None) -> dict[str, Any]:
        flow = self._flow
        return {
            "samples": int(flow.n),
            "contents": self._digest,
            "batch_size": int(flow.batch_size),
            "shuffle": bool(flow.shuffle),
            "seed": None if flow.seed is None else int(flow.seed),
            "steps_per_epoch": steps and int(steps),
        }

    def write_state(self, epoch: Epoch, count: int, committed: int) -> dict[str, Any]:
        pinned = self._state.pinned
        return {
            "format": _FORMAT,
            "version": _VERSION,
            "flow": self._describe(epoch.steps),
            "epoch": int(epoch.number),
            "start": int(_start(epoch)),
            "batch": int(count),
            "total_batches_seen": int(self._flow.total_batches_seen + count - committed),
            "hidden_seed": self._state.hidden_seed,
            "pinned": pinned and [int(pinned[0]), pinned[1].tolist()],
        }

    def read_state(self, state: Any, steps: Collection[int | None] | None) -> Epoch:
        if state.get("format") != _FORMAT:
            raise ValueError(
                "This state was not saved from an image flow. Resume with the data it came from."
            )
        if state["version"] > _VERSION:
            raise ValueError(f"This state has version {state['version']}. Upgrade keras_bigdata to read it.")
        length = next(iter(steps)) if steps else state["flow"]["steps_per_epoch"]
        changes = [
            "the images, their names or their labels are not the same"
            if name == "contents"
            else f"{name} was {state['flow'][name]!r} and is now {now!r}"
            for name, now in self._describe(length).items()
            if state["flow"][name] != now
        ]
        if changes:
            raise ValueError(
                f"The saved state does not fit this flow: {'; '.join(changes)}. Undo that, or start afresh."
            )
        self._state.hidden_seed = state["hidden_seed"]
        self._state.pinned = state["pinned"] and (state["pinned"][0], np.array(state["pinned"][1]))
        self._flow.total_batches_seen = state["total_batches_seen"]
        return self._epoch(length, state["epoch"], state["start"], state["batch"])


def _start(epoch: Epoch) -> int:
    """The number of the epoch's first batch in the endless stream."""
    return epoch.origin.pass_number * epoch.schedule.rows + epoch.origin.offset


class TrainingPipeline(FlowPipeline):
    def __init__(self, flow: Any, state: FlowState) -> None:
        super().__init__(flow, state)
        self._orders: dict[int, tuple[np.ndarray, State]] = {}

    def prepare(self) -> None:
        # An unseeded flow takes its seed from np.random now, before anything else that fit draws.
        self._flow._first_seed()

    def _drawn(self, number: int) -> tuple[np.ndarray, State]:
        """The order of a pass, and the random state after drawing it."""
        flow = self._flow
        seed = flow._first_seed() + number * self._pass_length
        if (drawn := self._orders.get(seed)) is None:
            source = np.random.RandomState(seed)
            if overridden(flow, "_set_index_array"):
                kept = flow._index_array
                with following(flow, None), flow._lent(source):
                    flow._set_index_array()
                rows, flow._index_array = np.asarray(flow._index_array), kept
            else:
                rows = source.permutation(flow.n) if flow.shuffle else np.arange(flow.n)
            drawn = rows, source.get_state()
            self._orders = dict([*self._orders.items()][-2:]) | {seed: drawn}
        pinned = self._state.pinned
        return (pinned[1], drawn[1]) if pinned and pinned[0] == number else drawn

    def order(self, epoch: Epoch, step: int) -> np.ndarray:
        return self._drawn(epoch.point(min(step, epoch.length - 1)).pass_number)[0]

    def pin(self, epoch: Epoch, step: int, rows: Any) -> None:
        self._state.pinned = epoch.point(step).pass_number, np.asarray(rows)

    def _job(self, number: int, index: int) -> Job:
        rows, state = self._drawn(number)
        size, seed = self._flow.batch_size, self._flow._first_seed() + number * self._pass_length + index
        return Job(rows[index * size : (index + 1) * size], seed, None if index else state)

    def _jobs(self, epoch: Epoch, index: int) -> Iterator[Job]:
        # A subclass's order may be longer than ours, and its epochs with it.
        yield (
            self._job(*epoch.point(index)[:2]) if epoch.steps else self._job(epoch.origin.pass_number, index)
        )
        for number, within, _ in map(epoch.point, itertools.count(index + 1)):
            # A subclass's order may depend on how the running epoch turns out.
            if not within and overridden(self._flow, "_set_index_array"):
                return
            yield self._job(number, within)

    def on_commit(self, epoch: Epoch, before: int, count: int) -> None:
        if count > before:
            self._flow.total_batches_seen += count - before
            self._flow.batch_index = epoch.point(count).offset
            self._flow._index_array = self._drawn(epoch.point(count - 1).pass_number)[0]


class EvaluationPipeline(FlowPipeline):
    """One pass in file order. It keeps the generator's transforms, on which test-time augmentation rests."""

    def __init__(self, flow: Any, training: FlowState, seed: int, steps: int | None) -> None:
        super().__init__(flow, FlowState())
        self._seed = seed + training.evaluated
        self._rows = np.arange(flow.n)
        if flow.shuffle and steps and steps < self._pass_length:
            # Folders are sorted by class, so their first batches would be no fair sample.
            self._rows = np.random.RandomState(seed).permutation(flow.n)
        training.evaluated += self._pass_length
        if not flow.shuffle and flow._index_array is None and not overridden(flow, "_set_index_array"):
            # Scripts line predictions up with `classes[index_array]`.
            flow._index_array = np.arange(flow.n)

    def order(self, epoch: Epoch, step: int) -> np.ndarray:
        return self._rows

    def write_state(self, epoch: Epoch, count: int, committed: int) -> dict[str, Any]:
        return super().write_state(epoch, count, committed) | {"total_batches_seen": 0}

    def _jobs(self, epoch: Epoch, index: int) -> Iterator[Job]:
        size = self._flow.batch_size
        for each in range(index, epoch.length):
            yield Job(self._rows[each * size : (each + 1) * size], self._seed + each)
