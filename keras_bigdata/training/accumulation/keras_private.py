"""All that accumulation takes from Keras and JAX beyond their documented APIs.

tests/training/accumulation/test_keras_private.py checks each function against the installed Keras.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from keras import ops
from keras.src.backend.common.masking import get_keras_mask
from keras.src.losses.loss import apply_mask


def built_variables(optimizer: Any) -> list[Any]:
    """The variables that the optimizer was built on, in order."""
    return list(optimizer._trainable_variables)


def positions(optimizer: Any, variables: list[Any]) -> list[int]:
    """Where each variable stands in `built_variables`; a ValueError for a stranger."""
    optimizer._check_variables_are_known(variables)
    return [optimizer._get_variable_index(variable) for variable in variables]


def build_keeping_state(optimizer: Any, variables: list[Any]) -> None:
    """Build the optimizer. A loss scaler would build a used inner one again, and so lose its moments."""
    inner = getattr(optimizer, "inner_optimizer", None)
    if inner is None or not inner.built:
        optimizer.build(variables)
        return
    vars(inner)["build"] = lambda variables: None
    try:
        optimizer.build(variables)
    finally:
        del vars(inner)["build"]


def layout(variable: Any) -> Any:
    """How `keras.distribution` shards the variable, or None."""
    return getattr(variable, "_layout", None)


def is_detached(variable: Any) -> bool:
    """Whether JAX's `fit` has taken the value away, as it does for the length of an epoch."""
    return variable._value is None


def jax_trace(value: Any) -> Any:
    """The JAX trace that the value belongs to, or None for a concrete one."""
    return getattr(value, "_trace", None)


def layers_in(model: Any) -> list[Any]:
    """The model and every layer below it."""
    return list(model._flatten_layers())


def float16_variables(model: Any) -> list[Any]:
    """The trainable variables whose gradients are computed in float16."""
    return [
        variable
        for layer in layers_in(model)
        if layer.compute_dtype == "float16"
        for variable in layer._trainable_variables
        if variable._autocast
    ]


def mask_of(tensor: Any) -> Any:
    """The mask that a layer or a loss has attached to the tensor, or None."""
    return get_keras_mask(tensor)


def masked_weights(weights: Any, mask: Any) -> Any:
    """The weights whose sum `reduction="mean_with_sample_weight"` divides by."""
    return ops.cast(apply_mask(weights, mask, "float32", "mean_with_sample_weight"), "float32")


def intercept_losses(model: Any, intercept: Callable[[Callable[[Any], Any]], Any]) -> None:
    """Make the compiled loss return `intercept(compute)`, until the model is compiled with another.

    `compute(call)` gives the usual total, with `call(loss, y_true, y_pred, sample_weight)` for each loss.
    """
    compiled = model._compile_loss
    if compiled is None:
        return

    def total(*arguments: Any, **named: Any) -> Any:
        return intercept(lambda call: type(compiled).call(_Rerouted(compiled, call), *arguments, **named))

    vars(compiled)["call"] = total


class _Rerouted:
    """A view of a compiled loss. Its own list must stay as it is, since saving a model walks it."""

    def __init__(self, compiled: Any, call: Callable[..., Any]) -> None:
        self._compiled, self._call = compiled, call

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._compiled, name)
        if name == "_flat_losses":
            return [entry._replace(loss=partial(self._call, entry.loss)) for entry in value]
        return value


def remake_train_function(model: Any, train_step: Callable[..., Any]) -> None:
    """Make `fit` run another train step, until the next `compile()`.

    `make_train_function` looks `train_step` up once, so the model is left with its own.
    """
    attributes = vars(model)
    own = attributes.get("train_step")
    attributes["train_step"] = train_step
    try:
        model.make_train_function(force=True)
    finally:
        del attributes["train_step"]
        if own is not None:
            attributes["train_step"] = own
