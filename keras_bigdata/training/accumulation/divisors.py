"""Finds what a loss divides by: its entries, those that a mask leaves, or the sum of their weights."""

import math
from typing import Any, NamedTuple

import keras
from keras import ops

from keras_bigdata.training.accumulation import keras_private
from keras_bigdata.training.accumulation.group import group_class

MEANS = ("mean", "sum_over_batch_size", "mean_with_sample_weight")


class Reduction(NamedTuple):
    """How one loss turned the entries of one micro-batch into a number."""

    length: Any = None  # the entries of one sample; None if it has one, or if they cannot be seen
    divisor: Any = None  # None if that is simply the number of entries
    skips_padding: bool = False  # a mask, or a weight for each step, can keep padding out of the loss
    hidden: bool = False  # the loss has steps, but reduced them itself


def observed_call(loss: Any, y_true: Any, y_pred: Any, sample_weight: Any) -> tuple[Any, Reduction]:
    """The value of the loss, computed once, and how it was reduced."""
    if loss.reduction not in MEANS:
        return loss(y_true, y_pred, sample_weight), Reduction()
    if type(loss).__call__ is not keras.losses.Loss.__call__:
        return loss(y_true, y_pred, sample_weight), _unseen(y_pred)
    recorder = _Recorder(loss)
    mask = keras_private.mask_of(y_pred)
    value = recorder(y_true, y_pred, sample_weight)
    if not len(getattr(recorder.entries, "shape", ())):
        return value, _unseen(y_pred)
    masks = [each for each in (mask, keras_private.mask_of(recorder.entries)) if each is not None]
    mask = ops.logical_and(masks[0], masks[-1]) if masks else None
    return value, _reduction(loss.reduction, recorder.entries, mask, sample_weight)


def arrays_in(nest: Any) -> list[Any]:
    """The leaves that have a first axis."""
    return [leaf for leaf in keras.tree.flatten(nest) if hasattr(leaf, "shape") and leaf.shape != ()]


class _Recorder(keras.losses.Loss):
    """Stands in for a loss and keeps its entries. The user's own object may be in use elsewhere."""

    def __init__(self, loss: Any) -> None:
        super().__init__(name=loss.name, reduction=loss.reduction, dtype=loss.dtype)
        self._loss = loss

    def call(self, y_true: Any, y_pred: Any) -> Any:
        self.entries = self._loss.call(y_true, y_pred)
        return self.entries


def _unseen(y_pred: Any) -> Reduction:
    return Reduction(hidden=any(len(array.shape) > 2 for array in arrays_in(y_pred)))


def _reduction(kind: str, entries: Any, mask: Any, weights: Any) -> Reduction:
    number = group_class().number

    def size(array: Any, first_axis: int = 0) -> Any:
        return math.prod(map(number, ops.shape(array)[first_axis:]))

    has_steps = len(entries.shape) > 1
    weight_shape = tuple(getattr(weights, "shape", ()))
    step_weights = has_steps and len(weight_shape) > 1 and (weight_shape[1] != 1 or entries.shape[1] == 1)
    divisor = None
    if kind == "mean_with_sample_weight" and (mask is not None or weights is not None):
        divisor = number(ops.sum(keras_private.masked_weights(weights, mask)))
    elif mask is not None:
        # One flag of the mask may cover several entries.
        flags = size(mask)
        covered = size(entries) / group_class().choose(flags > 0, flags, 1.0)
        divisor = number(ops.sum(ops.cast(mask, "float32"))) * covered
    return Reduction(size(entries, 1) if has_steps else None, divisor, mask is not None or step_weights)
