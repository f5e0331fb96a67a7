"""Tells an optimizer how much of the big batch its gradients stand for, which Keras does not."""

import threading
from collections.abc import Callable
from typing import Any
from weakref import WeakSet

from keras_bigdata.training.accumulation import keras_private
from keras_bigdata.training.accumulation.departures import StepReview, has_own_step
from keras_bigdata.training.accumulation.divisors import Reduction, arrays_in, observed_call
from keras_bigdata.training.accumulation.group import Counts, group_class


class MicroBatch:
    """What one replica's train step has shown so far."""

    def __init__(self, array: Any, pool: Callable[[Counts], Counts], follows_loss: bool) -> None:
        self.reductions: list[Reduction] = []
        # The compiled loss, where it is known to be a term of what `scale_loss` gets.
        self.compiled_loss: Any = None
        self._pool, self._follows_loss = pool, follows_loss
        self._samples = group_class().rows(array)
        self._counts: Counts | None = None

    def counts(self) -> Counts:
        """Over all replicas, so each of them must ask."""
        if self._counts is None or not self._usable(self._counts):
            self._counts = self._pool(self._own_counts())
        return self._counts

    def _usable(self, numbers: Any) -> bool:
        return group_class().same_trace(numbers, self._samples)

    def _own_counts(self) -> Counts:
        samples = self._samples
        if not self._follows_loss or len(self.reductions) != 1 or not self._usable(self.reductions):
            return Counts(samples, samples)
        length, divisor = self.reductions[0].length, self.reductions[0].divisor
        if length is None:
            return Counts(samples, samples if divisor is None else divisor)
        if divisor is None:
            return Counts(samples, samples * length, length, padded=self.compiled_loss is not None)
        return Counts(samples, divisor, length)


class _Running(threading.local):
    """Per thread, because `tf.distribute` traces each replica on a thread of its own."""

    batch: MicroBatch | None = None


_running = _Running()
_counting_functions: WeakSet[Any] = WeakSet()


def running_batch() -> MicroBatch | None:
    """The micro-batch of the train step being run or traced, if that step is counted."""
    return _running.batch


def count_samples(model: Any, optimizers: list[Any]) -> None:
    """Make each train step of the model announce its micro-batch, until the next `compile()`."""
    if model.train_function in _counting_functions or all(each.steps == 1 for each in optimizers):
        return
    backend, review = group_class(), StepReview(model)
    pool = backend.replica_pool()
    # Nothing says which of several optimizers the compiled loss is for.
    follows_loss = len(set(map(id, optimizers))) == 1
    # A step that is itself a tf.function would reuse a trace made without the count.
    train_step = getattr(model.train_step, "python_function", model.train_step)

    @backend.untraced
    def announce(data: Any) -> None:
        # The loss is a mean over the targets' rows. An input may have other rows, such as a graph's edges.
        arrays = arrays_in([_targets(data), data])
        _running.batch = MicroBatch(arrays[0], pool, follows_loss) if arrays else None

    @backend.untraced
    def conclude(data: Any) -> None:
        if _running.batch is not None:
            review.review(_targets(data), _running.batch.reductions)

    @backend.untraced
    def forget() -> None:
        _running.batch = None

    def counted_step(*state_and_data: Any) -> Any:
        announce(state_and_data[-1])
        try:
            result = train_step(*state_and_data)
            conclude(state_and_data[-1])
            return result
        finally:
            forget()

    _observe_compiled_loss(model, review)
    keras_private.remake_train_function(model, counted_step)
    _counting_functions.add(model.train_function)


def _observe_compiled_loss(model: Any, review: StepReview) -> None:
    own_step = has_own_step(model)

    @group_class().untraced
    def observe(compute: Callable[[Any], Any]) -> Any:
        batch = _running.batch
        if batch is None:
            return compute(lambda loss, *arguments: loss(*arguments))

        def call(*loss_and_arguments: Any) -> Any:
            value, reduction = observed_call(*loss_and_arguments)
            batch.reductions.append(reduction)
            return value

        total = compute(call)
        review.note_losses(model)
        if not own_step:
            # `scale_loss` reads the open group, and TensorFlow's step would build it only afterwards.
            if not model.optimizer.built:
                model.optimizer.build(model.trainable_weights)
            batch.compiled_loss = total
        return total

    keras_private.intercept_losses(model, observe)


def _targets(data: Any) -> Any:
    return data[1] if isinstance(data, tuple | list) and len(data) > 1 else None
