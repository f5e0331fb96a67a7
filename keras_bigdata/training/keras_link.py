"""Every private name and undocumented call order of Keras that the sequences and callbacks rest on.

Keras tells a sequence neither which call is reading it nor how far training has got, permutes its
batches, and calls its hooks at the wrong times. But its data adapter reads `workers` while being built, and
the calling frames then hold the adapter, the epoch iterator and the call. From there on the loop over an
epoch is ours. tests/training/test_keras_link.py checks each assumption.
"""

import functools
import math
import sys
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from itertools import chain, islice, repeat
from types import FrameType
from typing import Any, Literal

import keras
import numpy as np

from keras_bigdata.bridges.handover import hand_over
from keras_bigdata.training import tf_feed
from keras_bigdata.training.call import Call
from keras_bigdata.training.distribution import finish_evaluation

ADAPTER_NAMES = ("py_dataset", "_get_iterator", "_standardize_batch", "_output_signature")
ITERATOR_NAMES = ("_get_iterator", "catch_stop_iteration", "steps_per_epoch", "steps_per_execution")
FIT_LOCALS = ("self", "epoch_iterator", "callbacks", "epoch", "epochs", "initial_epoch", "validation_data")
# The calls of fit that are still in memory, oldest first.
_fit_calls: weakref.WeakValueDictionary[int, Call] = weakref.WeakValueDictionary()


class FitLink:
    """Makes a loader or a flow that is a `keras.utils.Sequence` follow its own order under Keras. List it first."""

    _workers: Any

    @property
    def workers(self) -> Any:
        """How many workers run. Keras is told of one, because its own pool repeats and drops batches."""
        reader = sys._getframe(1)
        if not _is_keras(reader):
            return self._workers
        if _link(self, reader):
            return 1
        warnings.warn(
            f"Keras {keras.__version__} is reading this {type(self).__name__} in a way that keras_bigdata "
            "does not recognise, so it falls back on plain indexing. Each epoch still serves every row once, "
            "but Keras picks the order of the batches, and evaluate and predict get the training order and "
            "augmentation: give them a view with shuffle=False and no augment. Upgrade keras_bigdata, or "
            "install Keras 3.12 to 3.16.",
            stacklevel=2,
        )
        # Keras would start a pool of one process for workers=1.
        return 0 if getattr(self, "use_multiprocessing", False) else 1

    @workers.setter
    def workers(self, value: Any) -> None:
        super(FitLink, type(self)).workers.fset(self, value)  # type: ignore[misc]


def _is_keras(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__", "").startswith("keras.")


def _frames(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def _fit_locals(frame: FrameType) -> Any:
    """The frame's `FIT_LOCALS`. Never read `f_locals` of `fit` in another way."""
    names = frame.f_locals
    # Before Python 3.13 the frame keeps this snapshot, and with it an old copy of JAX's training state.
    # A debugger would write the gaps back into the frame.
    if isinstance(names, dict) and frame.f_trace is None:
        for name in set(names).difference(FIT_LOCALS):
            names.pop(name, None)
    return names


def _link(source: Any, reader: FrameType) -> bool:
    """Take over the epoch iterator that is being built, or change nothing if anything is unfamiliar."""
    adapter, iterator, caller = reader.f_locals.get("self"), None, None
    for frame in islice(filter(_is_keras, _frames(reader)), 1, 6):
        if frame.f_code.co_name == "__init__":
            iterator = frame.f_locals.get("self")
        elif frame.f_code.co_name in ("fit", "evaluate", "predict"):
            caller = frame
            break
    if (
        caller is None
        or not all(hasattr(adapter, name) for name in ADAPTER_NAMES)
        or not all(hasattr(iterator, name) for name in ITERATOR_NAMES)
        or (caller.f_code.co_name == "fit" and not set(FIT_LOCALS) <= set(caller.f_code.co_varnames))
    ):
        return False
    names = _fit_locals(caller)
    fit = getattr(names.get("epoch_iterator"), "call", None)
    with nullcontext() if fit is None else fit.drawing("validation"):
        _take_over(source, adapter, iterator, caller.f_code.co_name, names)
    return True


def _take_over(source: Any, adapter: Any, iterator: Any, kind: str, names: dict[str, Any]) -> None:
    if kind == "fit" and "epoch_iterator" in names:
        kind = "validation"
    if isinstance(iterator.steps_per_epoch, float | np.floating):
        # Scripts for Keras 2 pass n / batch_size, or np.ceil of it.
        iterator.steps_per_epoch = math.ceil(iterator.steps_per_epoch)
    span = (names["initial_epoch"], names["epochs"]) if kind == "fit" else ()
    call = Call(source, kind, iterator.steps_per_epoch, *span)
    call.model = names["self"]
    if not call.training and _has_fixed_batch_size(call.model, kind):
        call.heed_drop_remainder()
    if call.training:
        call.validation_data = names["validation_data"]
        _fit_calls[id(call)] = call
        weakref.finalize(iterator, call.exit)
        for callback in _flatten(names["callbacks"]):
            if hasattr(callback, "_before_fit"):
                callback._before_fit(call)
    standardize = functools.partial(type(adapter)._standardize_batch, weakref.proxy(adapter))
    adapter.py_dataset = _StandIn(call)
    over_tf_data = keras.backend.backend() == "tensorflow" and not tf_feed.takes_plain_batches(call)

    def batches() -> Iterator[Any]:
        backend = hand_over(early=call.may_fetch_early, on_host=over_tf_data)
        return backend.batches(map(standardize, call.batches()))

    adapter._get_iterator = batches
    # Sharding is the cursor's job: Keras would stride the batches without evening the counts.
    adapter._num_data_shards, adapter._data_shard_id = 1, 0
    iterator.__class__ = _linked(iterator.__class__)
    iterator.call = call
    iterator.over_tf_data = over_tf_data
    if keras.backend.backend() == "tensorflow":
        if over_tf_data:
            adapter._output_signature = tf_feed.signature(adapter._get_iterator(), source)
            adapter._get_iterator = iterator.relay = tf_feed.ErrorRelay(adapter._get_iterator)
        else:
            adapter.get_tf_dataset = lambda: None


def _has_fixed_batch_size(model: Any, kind: str) -> bool:
    if any(getattr(layer, "stateful", False) is True for layer in model._flatten_layers()):
        return True
    # Other models mostly take a short batch all the same, and a prediction is wanted for every row.
    # A Sequential with no Input notes the size of its first batch, just as if it had been given one.
    if kind == "predict" or not isinstance(model, keras.Function):
        return False
    return any(each.shape and each.shape[0] is not None for each in model.inputs)


class _StandIn(keras.utils.PyDataset):
    """What the adapter holds in place of the sequence, so that its ill-timed hooks reach nothing."""

    def __init__(self, call: Call) -> None:
        super().__init__()
        self._call = call

    def __len__(self) -> int:
        return self._call.length


@functools.cache
def _linked(base: type) -> type:
    class Linked(base):
        def __iter__(self) -> Iterator[Any]:
            # Keras also starts a loop to build the model on one batch; only fit's own loop is an epoch.
            frame = sys._getframe(1)
            if not self.call.training or frame.f_code.co_name != "fit":
                return _evaluate(self)
            return _train(self, *(_fit_locals(frame)[name] for name in ("self", "callbacks", "epoch")))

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


def _flatten(callbacks: Any) -> Iterator[Any]:
    for callback in keras.tree.flatten(callbacks):
        if isinstance(callback, keras.callbacks.CallbackList):
            yield from _flatten(callback.callbacks)
        elif callback is not None:
            yield callback


def _fits(frame: FrameType | None) -> Iterator[dict[str, Any]]:
    return (_fit_locals(f) for f in _frames(frame) if f.f_code.co_name == "fit" and _is_keras(f))


def running_call() -> Call | None:
    """From a callback's hook: the running fit's view of its training data, if that is one of ours."""
    return getattr(next(_fits(sys._getframe()), {}).get("epoch_iterator"), "call", None)


def is_running(call: Call) -> bool:
    """Whether the fit is still under way. Only its thread's stack tells: an exception ends one with no hook."""
    fits = _fits(sys._current_frames().get(call.thread))
    return any(getattr(names.get("epoch_iterator"), "call", None) is call for names in fits)


def fit_on(source: Any) -> Call | None:
    """The fit that is training on `source`, on any thread."""
    calls = (known() for known in reversed(_fit_calls.valuerefs()))
    return next(
        (call for call in calls if call is not None and call.source is source and is_running(call)), None
    )


def siblings() -> list[Any]:
    """From a callback's hook: all callbacks of the running fit, in order."""
    return list(_flatten(next(_fits(sys._getframe()), {}).get("callbacks")))


def move_callback(callback: Any, to: Literal["first", "last"]) -> None:
    """From `set_model` or a hook: give `callback` that place among the others for all later hooks."""
    for frame in _frames(sys._getframe()):
        holder = frame.f_locals.get("self") if frame.f_code.co_name.startswith(("set_model", "on_")) else None
        if isinstance(holder, keras.callbacks.CallbackList) and any(c is callback for c in holder.callbacks):
            others = [other for other in holder.callbacks if other is not callback]
            # A new list, since Keras is looping over the old one.
            holder.callbacks = [callback, *others] if to == "first" else [*others, callback]
            callback = holder


def fit_donates_state() -> bool:
    """On JAX: whether a fit is running on this thread whose steps write their results over their inputs."""
    model = next(_fits(sys._getframe()), {}).get("self")
    return model is not None and model.jit_compile and not model.run_eagerly


def _next_tensors() -> Any:
    return tf_feed.tensors(next(next(_fits(sys._getframe()))["epoch_iterator"].data_adapter._get_iterator()))


def build_for_fit(model: Any) -> None:
    """From `on_train_begin`: create the variables that TensorFlow would leave to the first step."""
    # There, a model with its own train step needs no `call`.
    if keras.backend.backend() == "tensorflow" and type(model).call is not keras.Model.call:
        with variable_scope(model):
            model._symbolic_build(data_batch=_next_tensors())


def variable_scope(model: Any) -> AbstractContextManager[Any]:
    """Where variables must be made to lie on the model's devices."""
    return model.distribute_strategy.scope() if keras.backend.backend() == "tensorflow" else nullcontext()


def trained_by(optimizer: Any) -> list[Any]:
    """The variables that `optimizer` was built for."""
    return list(optimizer._trainable_variables)


def retrace(call: Call, shapes: list[Any]) -> None:
    """From `on_train_begin`: give TensorFlow the graphs of an earlier run that saw these shapes."""
    if shapes and keras.backend.backend() == "tensorflow" and tf_feed.takes_plain_batches(call):
        call.shapes = shapes
        if not call.model.run_eagerly:
            tf_feed.retrace(call, _next_tensors())


def set_initial_epoch(model: Any, epoch: int | None) -> None:
    """From `on_train_begin`: override fit's `initial_epoch`. It stays until it is set to None."""
    model._initial_epoch = epoch


def global_seed_state(*, create: bool) -> Any:
    """The variable behind unseeded `keras.random` calls, or None if there has been none."""
    from keras.src.backend.common import global_state
    from keras.src.random import seed_generator

    if create or global_state.get_global_attribute("global_seed_generator") is not None:
        return seed_generator.global_seed_generator().state
    return None


# What the callbacks of Keras and KerasTuner carry from one epoch to the next.
CALLBACK_STATE = {
    "History": ("epoch", "history"),
    "EarlyStopping": ("wait", "stopped_epoch", "best", "best_epoch", "best_weights"),
    "ReduceLROnPlateau": ("wait", "best", "cooldown_counter"),
    "ModelCheckpoint": ("best", "_batches_seen_since_last_saving", "_last_batch_seen"),
    "SwapEMAWeights": ("_ema_weights_in_model",),
    "SaveBestEpoch": ("best_value",),
}
