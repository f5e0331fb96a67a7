"""Sequences under several processes: sharded exactly once, and measured with every row counted once.

Ranks must take equal steps, which is why a shard repeats rows at a ragged end. A zero sample weight would
hide those from the loss, but not from `metrics=`. So a measuring pass stops where the rows still divide
evenly. Every rank then runs the few that are left, and one copy's worth is added to the metrics' variables.
Keras itself takes those variables to be sums when it combines replicas.
"""

from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

from keras_bigdata.bridges.engines import process_and_count
from keras_bigdata.loading.cursor import Course
from keras_bigdata.loading.loader import Loader
from keras_bigdata.loading.pipeline import RunCourse
from keras_bigdata.loading.views import MEASURING
from keras_bigdata.order.schedule import Schedule
from keras_bigdata.base.rows import Rows, at

__all__ = ["course_for", "finish_measuring"]


@dataclass
class _Ragged:
    """The rows that do not divide among the ranks, each `copies` times in a global batch."""

    sequence: Loader
    copies: int
    rank: int
    is_everything: bool


class _EvenCourse(RunCourse):
    ragged: _Ragged | None = None


def course_for(source: Any, kind: str, steps: int | None) -> Course:
    """The way through `source` that a "fit", "validation", "evaluate" or "predict" takes in this process."""
    if kind == "predict":
        # Views copy the attribute, but not the run that it names.
        if isinstance(source, Loader) and getattr(source, "_sharded_by_fit", None) is source._run:
            return _measuring(source, source._rows)
        return source._course(measuring=True)
    rank, world_size = (0, 1) if hasattr(source, "_same_on_all_ranks") else _share(source)
    if kind == "fit":
        if world_size > 1 and source._options.world_size == 1:
            # In place, so that its position, its state and the callbacks that hold it follow the training.
            source._become_shard(rank, world_size)
            source._sharded_by_fit = source._run
        return source._course(steps=steps)
    if world_size == 1:
        return source._course(measuring=True, steps=steps)
    if _in_step():
        return _even(source, rank, world_size)
    # Nobody waits for this process, so it can simply leave its repeats out.
    schedule = Schedule(len(source._rows), source._options.batch_size, False, rank, world_size)
    places = schedule.places(0, schedule.rows)
    repeats = schedule.repeats_at((schedule.rows - 1) // schedule.step * schedule.step)
    return _measuring(source, at(source._rows, places[: len(places) - repeats]))


def _distribution() -> Any:
    """The active `keras.distribution`, if it spans several processes."""
    distribution = keras.distribution.distribution()
    if distribution is None:
        return None
    # Older versions of Keras keep the count to themselves.
    count = getattr(distribution, "num_processes", None) or process_and_count()[1]
    return distribution if count > 1 else None


def _share(source: Any) -> tuple[int, int]:
    own = (source._options.rank, source._options.world_size) if isinstance(source, Loader) else (0, 1)
    distribution = _distribution()
    if distribution is None or not distribution.auto_shard_dataset:
        return own
    due = int(distribution.data_shard_id), int(distribution.num_data_shards)
    if own == due:
        return own
    if not isinstance(source, Loader):
        raise ValueError(
            f"A {type(source).__name__} cannot be divided among processes. Give each process as many images "
            "of its own and pass auto_shard_dataset=False to the distribution, or use an ArraySequence "
            "with augment=generator."
        )
    if own != (0, 1):
        raise ValueError(
            f"This sequence is rank {own[0]} of {own[1]}, but keras.distribution makes this process rank "
            f"{due[0]} of {due[1]}. Pass the whole sequence, or set auto_shard_dataset=False."
        )
    return due


def _in_step() -> bool:
    """Whether each of Keras's steps waits for the other processes."""
    if keras.backend.backend() != "torch":
        return _distribution() is not None
    import torch.distributed as distributed

    return distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1


def _view(source: Loader, rows: Rows, **options: Any) -> Any:
    changes: dict[str, Any] = {**MEASURING, "rank": 0, "world_size": 1, **options}
    return source._view(rows=rows, **changes)


def _measuring(source: Loader, rows: Rows, **options: Any) -> _EvenCourse:
    return _EvenCourse(_view(source, rows, **options)._run, None)


def _even(source: Loader, rank: int, world_size: int) -> Course:
    # JAX divides each process's batch again, among its devices.
    devices = max(getattr(_distribution(), "num_model_replicas", 1) // world_size, 1)
    rows, copies = source._rows, world_size * devices
    even = len(rows) - len(rows) % copies
    # Keras cannot take a pass of no steps, so one row stands in and its result is thrown away.
    course = _measuring(
        source, rows[:even] if even else np.full(copies, rows[0]), rank=rank, world_size=world_size
    )
    if even < len(rows):
        left = _view(source, np.repeat(rows[even:], devices), workers=0, use_multiprocessing=False)
        left._same_on_all_ranks = True
        course.ragged = _Ragged(left, copies, rank, is_everything=not even)
    return course


def finish_measuring(course: Course, model: Any) -> None:
    """After the last step of a whole measuring pass: add the rows that `course_for` held back."""
    ragged = getattr(course, "ragged", None)
    if ragged is None:
        return
    shared = keras.backend.backend() == "jax"
    if shared:
        model.jax_state_sync()

    def sums() -> list[np.ndarray]:
        return [np.array(keras.ops.convert_to_numpy(variable)) for variable in model.metrics_variables]

    totals = [np.zeros_like(total) for total in sums()] if ragged.is_everything else sums()
    # test_on_batch would hand a custom test_step three parts, whatever the batches have.
    keras.Model.evaluate(model, ragged.sequence, verbose=0)
    for variable, total, part in zip(model.metrics_variables, totals, sums(), strict=True):
        # On JAX a variable holds the sum over all processes. On torch each holds its own, summed later.
        if shared or ragged.rank == 0:
            total += (part / ragged.copies if shared else part).astype(total.dtype)
        variable.assign(total)
