"""What keeps a model from equalling the big batch, in words for its user."""

import warnings
from collections.abc import Iterator
from typing import Any

import keras

from keras_bigdata.training.accumulation import keras_private
from keras_bigdata.training.accumulation.divisors import MEANS, Reduction, arrays_in


def known_departures(model: Any) -> Iterator[str]:
    """A message for each cause that shows before any batch is seen."""
    layers = keras_private.layers_in(model)
    if any(isinstance(layer, keras.layers.BatchNormalization) and layer.trainable for layer in layers):
        yield (
            "BatchNormalization sees one micro-batch at a time, so accumulation cannot equal the big "
            "batch. Use GroupNormalization or LayerNormalization, or freeze it with trainable=False."
        )
    for loss in keras.tree.flatten(getattr(model, "loss", None)):
        reduction = getattr(loss, "reduction", "mean")
        if reduction not in MEANS:
            yield (
                f"A loss has reduction={reduction!r}, but accumulation averages micro-batches, so it will "
                "not equal the big batch. Use reduction='sum_over_batch_size'."
            )
    if any(layer.activity_regularizer is not None for layer in layers) and _activity_is_summed():
        yield (
            f"Keras {keras.__version__} sums activity regularizers over the batch, but accumulation averages "
            "micro-batches, so it will not equal the big batch. Upgrade Keras."
        )
    if keras.config.is_nnx_enabled():
        yield "With Flax NNX enabled, samples cannot be counted: all micro-batches get the same weight."


def _activity_is_summed() -> bool:
    probe = keras.layers.ActivityRegularization(l1=1.0, name="probe", dtype="float32")
    probe(keras.ops.ones((2, 1)))
    return float(probe.losses[0]) > 1


def has_own_step(model: Any) -> bool:
    """Whether the gradients may be of something else than the compiled loss plus `model.losses`."""
    return any(
        getattr(getattr(model, name), "__func__", None) is not getattr(keras.Model, name)
        for name in ("train_step", "compute_loss")
    )


class StepReview:
    """Gives one warning for the causes that show only in a train step: masks and lengths."""

    def __init__(self, model: Any) -> None:
        self._own_step = has_own_step(model)
        self._makes_masks = any(
            isinstance(layer, keras.layers.Masking) or getattr(layer, "mask_zero", False)
            for layer in keras_private.layers_in(model)
        )
        self._adds_losses: bool | None = None
        self._sizes: dict[tuple[int, int], Any] = {}
        self._varying: set[tuple[int, int]] = set()  # (target, axis)
        self._warned = False

    def note_losses(self, model: Any) -> None:
        """Call this beside the compiled loss: on JAX, `model.losses` can be read only there."""
        if self._adds_losses is None and not self._own_step:
            penalties = sum(weight.regularizer is not None for weight in model.trainable_weights)
            self._adds_losses = len(model.losses) > penalties

    def review(self, targets: Any, reductions: list[Reduction]) -> None:
        if self._warned:
            return
        for i, array in enumerate(arrays_in(targets)):
            # TensorFlow traces once for all lengths, with None for their axis, and may know no shape at all.
            for axis, size in enumerate(array.shape[1:] if array.shape[1:] else ()):
                if size is None or self._sizes.setdefault((i, axis), size) != size:
                    self._varying.add((i, axis))
        if cause := self._cause(reductions):
            self._warned = True
            warnings.warn(cause, stacklevel=2)

    def _cause(self, reductions: list[Reduction]) -> str | None:
        counted = any(reduction.divisor is not None for reduction in reductions)
        uneven = counted or bool(self._varying)
        given = "With masks, sums of sample weights or batches of different lengths, accumulation"
        if any(reduction.hidden for reduction in reductions):
            return (
                "A loss reduces the whole batch itself, so accumulation cannot see what it divides by. It "
                "equals the big batch only if that loss is a plain mean, with no mask or padding. Return one "
                "value for each sample or step, and mask with mask_zero, Masking or ignore_class."
            )
        if self._own_step and (uneven or (self._makes_masks and not reductions)):
            return (
                f"{given} cannot see all that this model's own train_step or compute_loss divides by, and "
                "may not equal the big batch. Give the loss to compile(), and leave both methods to Keras."
            )
        if uneven and len(reductions) > 1:
            return (
                f"{given} cannot equal the big batch for several losses, since each has a divisor of its "
                "own. Pad to one length, and use sample_weight with the default reduction in place of masks."
            )
        if uneven and self._adds_losses:
            return (
                f"{given} cannot equal the big batch for activity regularizers and add_loss terms, which "
                "have another divisor than the loss. Regularize the weights instead."
            )
        if self._varying and not all(reduction.skips_padding for reduction in reductions):
            return (
                "These batches differ in length, and the loss has no mask and no weight for each step. The "
                "big batch would also train on its padding, so accumulation cannot equal it. Mask the "
                "padding, give it a sample_weight of 0, or pad to one length."
            )
        if len(self._varying) > 1 and not counted:
            return (
                "These batches differ in size along several axes, so accumulation cannot tell how much "
                "padding the big batch would divide by. Use a mask, or reduction='mean_with_sample_weight'."
            )
        return None
