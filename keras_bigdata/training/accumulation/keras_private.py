"""All that accumulation takes from Keras beyond its documented API.

tests/training/accumulation/test_keras_private.py checks each function against the installed Keras.
"""

from collections.abc import Callable
from typing import Any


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
