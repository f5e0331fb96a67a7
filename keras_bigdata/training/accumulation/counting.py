"""Tells an optimizer how many samples its gradients stand for, which Keras does not."""

import threading
from typing import Any, NamedTuple
from weakref import WeakSet

import keras

from keras_bigdata.training.accumulation import keras_private
from keras_bigdata.training.accumulation.group import group_class


class MicroBatch(NamedTuple):
    samples: Any  # on all replicas together
    share: Any  # this replica's part of them over an even part, or None if it is alone


class _Running(threading.local):
    """Per thread, because `tf.distribute` traces each replica on a thread of its own."""

    batch: MicroBatch | None = None


_running = _Running()
_counting_functions: WeakSet[Any] = WeakSet()


def running_batch() -> MicroBatch | None:
    """The micro-batch of the train step being run or traced, if that step is counted."""
    return _running.batch


def count_samples(model: Any) -> None:
    """Make each train step of the model announce its micro-batch, until the next `compile()`."""
    if model.train_function in _counting_functions:
        return
    backend = group_class()
    count = backend.sample_counter()
    # A step that is itself a tf.function would reuse a trace made without the count.
    train_step = getattr(model.train_step, "python_function", model.train_step)

    @backend.untraced
    def announce(data: Any) -> None:
        array = _leading_array(data)
        _running.batch = None if array is None else MicroBatch(*count(array))

    @backend.untraced
    def forget() -> None:
        _running.batch = None

    def counted_step(*state_and_data: Any) -> Any:
        announce(state_and_data[-1])
        try:
            return train_step(*state_and_data)
        finally:
            forget()

    keras_private.remake_train_function(model, counted_step)
    _counting_functions.add(model.train_function)


def _leading_array(data: Any) -> Any:
    # The loss is a mean over the targets' rows. An input may have other rows, such as a graph's edges.
    targets = data[1] if isinstance(data, tuple | list) and len(data) > 1 else None
    for array in keras.tree.flatten([targets, data]):
        if hasattr(array, "shape") and array.shape != ():
            return array
    return None
