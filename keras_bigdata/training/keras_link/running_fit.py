"""Finds the fit that is under way and its callbacks."""

import sys
import weakref
from collections.abc import Iterator
from typing import Any, Literal

import keras

from keras_bigdata.training.call import Call
from keras_bigdata.training.keras_link.frames import frames_from, running_fits

# The calls of fit that are still in memory, oldest first.
fit_calls: weakref.WeakValueDictionary[int, Call] = weakref.WeakValueDictionary()


def flatten_callbacks(callbacks: Any) -> Iterator[Any]:
    for callback in keras.tree.flatten(callbacks):
        if isinstance(callback, keras.callbacks.CallbackList):
            yield from flatten_callbacks(callback.callbacks)
        elif callback is not None:
            yield callback


def running_call() -> Call | None:
    """From a callback's hook: the running fit's view of its training data, if that is one of ours."""
    return getattr(next(running_fits(sys._getframe()), {}).get("epoch_iterator"), "call", None)


def is_running(call: Call) -> bool:
    """Whether the fit is still under way. Only its thread's stack tells: an exception ends one with no hook."""
    fits = running_fits(sys._current_frames().get(call.thread))
    return any(getattr(names.get("epoch_iterator"), "call", None) is call for names in fits)


def fit_on(source: Any) -> Call | None:
    """The fit that is training on `source`, on any thread."""
    calls = (known() for known in reversed(fit_calls.valuerefs()))
    return next(
        (call for call in calls if call is not None and call.source is source and is_running(call)), None
    )


def siblings() -> list[Any]:
    """From a callback's hook: all callbacks of the running fit, in order."""
    return list(flatten_callbacks(next(running_fits(sys._getframe()), {}).get("callbacks")))


def move_callback(callback: Any, to: Literal["first", "last"]) -> None:
    """From `set_model` or a hook: give `callback` that place among the others for all later hooks."""
    for frame in frames_from(sys._getframe()):
        holder = frame.f_locals.get("self") if frame.f_code.co_name.startswith(("set_model", "on_")) else None
        if isinstance(holder, keras.callbacks.CallbackList) and any(c is callback for c in holder.callbacks):
            others = [other for other in holder.callbacks if other is not callback]
            # A new list, since Keras is looping over the old one.
            holder.callbacks = [callback, *others] if to == "first" else [*others, callback]
            callback = holder


def fit_donates_state() -> bool:
    """On JAX: whether a fit is running on this thread whose steps write their results over their inputs."""
    model = next(running_fits(sys._getframe()), {}).get("self")
    return model is not None and model.jit_compile and not model.run_eagerly
