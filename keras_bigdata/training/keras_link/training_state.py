"""Reaches the training state that a checkpoint must save and restore, but that Keras keeps private."""

import sys
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import keras

from keras_bigdata.training import tf_feed
from keras_bigdata.training.call import Call
from keras_bigdata.training.keras_link.frames import running_fits


def _next_tensors() -> Any:
    return tf_feed.tensors(
        next(next(running_fits(sys._getframe()))["epoch_iterator"].data_adapter._get_iterator())
    )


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
