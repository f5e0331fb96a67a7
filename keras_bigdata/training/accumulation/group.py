"""The open group: the gradients added up since the last update."""

from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import Any

import keras
from keras import ops

from keras_bigdata.training.accumulation import keras_private

FLOAT16_OVERFLOW = 65520.0

# By the position of the variable; None where the loss does not depend on it.
Gradients = dict[int, Any]


class AccumulationGroup:
    """Holds Σ w·g and Σ w, and hands their ratio to `updater` when it closes.

    A micro-batch's weight w is its sample count over that of the group's first counted one, and
    1 where nobody counted. So a group opened with counts can go on without them, and the reverse.

    All state is in variables of `owner`: whatever saves an optimizer saves an open group.
    One subclass for each backend supplies the branching and the reductions across replicas.
    """

    def __init__(self, updater: Any, steps: int) -> None:
        self.updater = updater
        self.steps = steps
        self.float16_ids: frozenset[int] = frozenset()

    def build(self, owner: Any, variables: list[Any]) -> None:
        self.variables = variables
        if self.steps == 1:
            return
        self._build_counters(owner)
        self.sums = [
            owner.add_variable(
                variable.shape,
                dtype=_sum_dtype(variable),
                layout=keras_private.layout(variable),
                name=f"window_sum_{i}",
            )
            for i, variable in enumerate(variables)
        ]
        # Float8 layers pass their running maxima as gradients; a mean of those would be too low.
        self.maxima = {i for i, v in enumerate(variables) if getattr(v, "overwrite_with_gradient", False)}
        self._has_gradient = dict.fromkeys(range(len(variables)), True)

    def _build_counters(self, owner: Any) -> None:
        # Stored checkpoints hold these names.
        self.count = owner.add_variable((), dtype="int", name="window_count")
        self.weight = owner.add_variable((), dtype="float32", name="window_weight")
        self.unit = owner.add_variable((), dtype="float32", name="window_unit")
        self.reached = owner.add_variable((len(self.variables),), dtype="float32", name="window_reached")
        self.counters = [self.count, self.weight, self.unit, self.reached]

    @staticmethod
    def sample_counter() -> Callable[[Any], tuple[Any, Any]]:
        """A function from one array of a batch to (samples on all replicas, this replica's share).

        The share is relative to an even split, and None where there is just one replica.
        """
        return lambda array: (array.shape[0], None)

    @staticmethod
    def untraced(function: Callable[..., Any]) -> Callable[..., Any]:
        """The function, hidden from compilers that rewrite Python code."""
        return function

    @staticmethod
    def read(counter: Any) -> Any:
        """A counter's value as Python numbers."""
        return counter.value.tolist()

    def add(self, gradients: Gradients, samples: Any, gain: int) -> None:
        """Add `gain` times one micro-batch's gradients, and close the group if that fills it."""
        if self.steps == 1:
            self._update(gradients)
            return
        self._has_gradient = {i: gradient is not None for i, gradient in gradients.items()}
        self._accumulate({i: g for i, g in gradients.items() if g is not None}, samples, gain)
        self._close_from(self.steps)

    def flush(self) -> None:
        """Close the group unless it is empty."""
        self._close_from(1)

    def _accumulate(self, gradients: Gradients, samples: Any, gain: int) -> None:
        weight = 1.0
        if samples is not None:
            samples = ops.cast(samples, "float32")
            unit = ops.where(self.unit.value > 0, self.unit.value, samples)
            self.unit.assign(unit)
            weight = ops.divide_no_nan(samples, unit)
        factor = weight * gain
        for i, gradient in gradients.items():
            total = self.sums[i]
            if i in self.maxima:
                total.assign(ops.maximum(total, ops.cast(gradient, total.dtype)))
            else:
                self._add_to(total, gradient, factor)
        self.count.assign_add(1)
        self.weight.assign_add(weight)
        reached = [float(i in gradients) for i in range(len(self.sums))]
        self.reached.assign(ops.maximum(self.reached, ops.convert_to_tensor(reached, "float32")))

    def _add_to(self, total: Any, gradient: Any, factor: Any) -> None:
        total.assign_add(ops.cast(gradient, total.dtype) * ops.cast(factor, total.dtype))

    def _close_from(self, count: int) -> None:
        """Close the group if it holds `count` micro-batches or more."""
        raise NotImplementedError

    def _reached_now(self) -> dict[int, bool]:
        """Which variables got a gradient anywhere in the group. Traced code cannot ask."""
        reached = self.read(self.reached)
        skipped = {i for i, has_gradient in self._has_gradient.items() if not has_gradient}
        return {i: bool(flag) for i, flag in enumerate(reached) if flag or i in skipped}

    def _close(self, has_gradient: dict[int, bool]) -> None:
        # A variable that got no gradient must get None, not zeros: momentum and decay would move it.
        self._update({i: self._gradient(i) if has else None for i, has in has_gradient.items()})
        self._clear([self.sums[i] for i, has in has_gradient.items() if has])
        # Apart from the sums: torch's ModelParallel would move counters to the device, and clear the copies.
        self._clear(self.counters)

    def _gradient(self, i: int) -> Any:
        variable = self.variables[i]
        gradient = self.sums[i].value if i in self.maxima else self._mean(self.sums[i])
        if id(variable) in self.float16_ids and i not in self.maxima:
            # The big batch forms this sum in float16, and skips the update if it does not fit.
            gradient = ops.where(ops.abs(gradient) < FLOAT16_OVERFLOW, gradient, float("inf"))
        return ops.cast(gradient, variable.dtype)

    def _mean(self, total: Any) -> Any:
        weight = ops.where(self.weight.value > 0, self.weight.value, 1.0)
        return total.value / ops.cast(weight, total.dtype)

    def _update(self, gradients: Gradients) -> None:
        self.updater.apply(list(gradients.values()), [self.variables[i] for i in gradients])

    def _clear(self, variables: list[Any]) -> None:
        for variable in variables:
            variable.assign(ops.zeros_like(variable.value))


def _sum_dtype(variable: Any) -> str:
    dtype = keras.backend.standardize_dtype(variable.dtype)
    return dtype if dtype == "float64" or dtype.startswith("complex") else "float32"


@cache
def group_class() -> type[AccumulationGroup]:
    """The group for the running backend."""
    backend = keras.backend.backend()
    if backend not in ("jax", "tensorflow", "torch"):
        raise ValueError(
            f"GradientAccumulation cannot train on the {backend} backend. "
            "Set KERAS_BACKEND to jax, tensorflow or torch."
        )
    return import_module(f"{__package__}.on_{backend}").BackendGroup
