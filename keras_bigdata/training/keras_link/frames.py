"""Finds Keras's calls on the stack, and reads the local variables of `fit`."""

from collections.abc import Iterator
from types import FrameType
from typing import Any

FIT_LOCALS = ("self", "epoch_iterator", "callbacks", "epoch", "epochs", "initial_epoch", "validation_data")


def is_keras(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__", "").startswith("keras.")


def frames_from(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def fit_locals(frame: FrameType) -> Any:
    """The frame's `FIT_LOCALS`. Never read `f_locals` of `fit` in another way."""
    names = frame.f_locals
    # Before Python 3.13 the frame keeps this snapshot, and with it an old copy of JAX's training state.
    # A debugger would write the gaps back into the frame.
    if isinstance(names, dict) and frame.f_trace is None:
        for name in set(names).difference(FIT_LOCALS):
            names.pop(name, None)
    return names


def running_fits(frame: FrameType | None) -> Iterator[dict[str, Any]]:
    return (fit_locals(f) for f in frames_from(frame) if f.f_code.co_name == "fit" and is_keras(f))
