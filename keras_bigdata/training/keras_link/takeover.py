"""Takes over the epoch iterator that Keras builds for one of our sequences."""

import functools
import math
import sys
import warnings
import weakref
from collections.abc import Iterator
from contextlib import nullcontext
from itertools import islice
from types import FrameType
from typing import Any

import keras
import numpy as np

from keras_bigdata.bridges.handover import hand_over
from keras_bigdata.training import tf_feed
from keras_bigdata.training.call import Call
from keras_bigdata.training.keras_link.epoch_loop import linked
from keras_bigdata.training.keras_link.frames import (
    FIT_LOCALS,
    fit_locals,
    frames_from,
    is_keras,
)
from keras_bigdata.training.keras_link.running_fit import fit_calls, flatten_callbacks

ADAPTER_NAMES = ("py_dataset", "_get_iterator", "_standardize_batch", "_output_signature")
ITERATOR_NAMES = ("_get_iterator", "catch_stop_iteration", "steps_per_epoch", "steps_per_execution")


class FitLink:
    """Makes a loader or a flow that is a `keras.utils.Sequence` follow its own order under Keras. List it first."""

    _workers: Any

    @property
    def workers(self) -> Any:
        """How many workers run. Keras is told of one, because its own pool repeats and drops batches."""
        reader = sys._getframe(1)
        if not is_keras(reader):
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


def _link(source: Any, reader: FrameType) -> bool:
    """Take over the epoch iterator that is being built, or change nothing if anything is unfamiliar."""
    adapter, iterator, caller = reader.f_locals.get("self"), None, None
    for frame in islice(filter(is_keras, frames_from(reader)), 1, 6):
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
    names = fit_locals(caller)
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
        fit_calls[id(call)] = call
        weakref.finalize(iterator, call.exit)
        for callback in flatten_callbacks(names["callbacks"]):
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
    iterator.__class__ = linked(iterator.__class__)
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
