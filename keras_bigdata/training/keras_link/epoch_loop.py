"""The loop over an epoch's steps that runs in place of Keras's own."""

import functools
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain, islice, repeat
from typing import Any

import keras

from keras_bigdata.training import tf_feed
from keras_bigdata.training.call import Call
from keras_bigdata.training.distribution import finish_evaluation
from keras_bigdata.training.keras_link.frames import (
    fit_locals,
)


@functools.cache
def linked(base: type) -> type:
    class Linked(base):
        def __iter__(self) -> Iterator[Any]:
            # Keras also starts a loop to build the model on one batch; only fit's own loop is an epoch.
            frame = sys._getframe(1)
            if not self.call.training or frame.f_code.co_name != "fit":
                return _evaluate(self)
            return _train(self, *(fit_locals(frame)[name] for name in ("self", "callbacks", "epoch")))

        def _get_iterator(self) -> Any:
            if keras.backend.backend() == "tensorflow" and not self.over_tf_data:
                return tf_feed.plain_batches(self.data_adapter._get_iterator(), self.call)
            return super()._get_iterator()

        @contextmanager
        def catch_stop_iteration(self) -> Iterator[None]:
            try:
                with super().catch_stop_iteration():
                    yield
            except Exception:
                if self.over_tf_data:
                    self.relay.raise_original()
                if keras.backend.backend() == "jax":
                    # The weights are out of the model between steps, and only fit would put them back.
                    with suppress(RuntimeError):
                        self.call.model.jax_state_sync()
                raise

    return Linked


def _steps(iterator: Any) -> Iterator[tuple[int, int, Any]]:
    """The epoch as the trainer takes it: the first step of an execution, the last, and their data."""
    call, stride = iterator.call, iterator.steps_per_execution
    data = iter(iterator._get_iterator())
    # A resumed step must fetch its batch at the moment at which any other step in mid-epoch does.
    if not _resumes(call) and keras.backend.backend() == "jax":
        # A failure inside the first step would come after JAX has taken the weights out of the model.
        data = chain(iter([next(data)]), data)
    listed = keras.backend.backend() not in ("jax", "tensorflow")
    for begin in range(min(call.first, call.length - 1), call.length, stride):
        end = min(begin + stride, call.length)
        yield begin, end - 1, list(islice(data, end - begin)) if listed else data


def _resumes(call: Call) -> bool:
    """Run the call's `on_resumed_loop`, and tell whether it had one."""
    action, call.on_resumed_loop = call.on_resumed_loop, None
    if action is not None:
        action()
    return action is not None


def _evaluate(iterator: Any) -> Iterator[Any]:
    call = iterator.call
    call.start_at(0)
    try:
        yield from _steps(iterator)
        if call.length == len(call.cursor):
            finish_evaluation(call.cursor, call.model)
    finally:
        if iterator.over_tf_data or not call.training:
            call.stop_prefetch()


def _train(iterator: Any, model: Any, callbacks: Any, epoch: int) -> Iterator[Any]:
    call = iterator.call
    if not hasattr(iterator, "watching"):
        iterator.watching = True
        _watch_end(callbacks, call)

    def step_ended(batch: int, logs: Any = None) -> None:
        call.trained(batch + 1)
        call.last_logs = logs
        type(callbacks).on_train_batch_end(callbacks, batch, logs)
        for action in call.after_step:
            action()
        if model.stop_training and call.step == call.length:
            call.end_epoch()

    # Python closes this generator as soon as fit leaves its loop, be it by a break or by an exception.
    try:
        call.begin_epoch(epoch)
        if call.first >= call.length:
            call.trained(call.length)
            _resumes(call)
            with _idle_step(model, callbacks, call.last_logs):
                yield 0, 0, repeat(None)
        else:
            # The list's own method always runs in step with training; a callback's may run on a thread.
            with _replaced(callbacks, on_train_batch_end=step_ended):
                yield from _steps(iterator)
        call.end_epoch()
    except BaseException as reason:
        call.stop_prefetch()
        if not (isinstance(reason, GeneratorExit) and model.stop_training):
            call.exit()
        raise


def _watch_end(callbacks: Any, call: Call) -> None:
    listeners, ended = weakref.ref(callbacks), weakref.ref(call)

    def on_train_end(logs: Any = None) -> None:
        callbacks, call = listeners(), ended()
        assert callbacks is not None
        del callbacks.on_train_end
        if call is not None:
            call.stop_prefetch()
        callbacks.on_train_end(logs)

    callbacks.on_train_end = on_train_end


@contextmanager
def _replaced(target: Any, **methods: Callable[..., Any]) -> Iterator[None]:
    before = {name: vars(target)[name] for name in methods if name in vars(target)}
    vars(target).update(methods)
    try:
        yield
    finally:
        for name in methods:
            del vars(target)[name]
        vars(target).update(before)


@contextmanager
def _idle_step(model: Any, callbacks: Any, logs: dict[str, Any]) -> Iterator[None]:
    """Make the next step do nothing, unseen. Keras cannot end an epoch without a step's logs."""

    def idle(*arguments: Any) -> Any:
        return (logs, arguments[0]) if keras.backend.backend() == "jax" else logs

    with (
        _replaced(model, train_function=idle),
        _replaced(callbacks, on_train_batch_begin=lambda *_: None, on_train_batch_end=lambda *_: None),
    ):
        yield
