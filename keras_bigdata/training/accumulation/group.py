"""The open group: the gradients added up since the last update."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple

import keras
from keras import ops

from keras_bigdata.training.accumulation import keras_private

FLOAT16_OVERFLOW = 65520.0
# The weight of a fully masked micro-batch. It is lost in rounding beside any other, yet a group of only
# such micro-batches still has the regularizers' gradient, as its big batch does.
EMPTY_WEIGHT = 2.0**-40

# By the position of the variable; None where the loss does not depend on it.
Gradients = dict[int, Any]


class Counts(NamedTuple):
    """What decides a micro-batch's weight. Each figure is of the backend's `number` kind."""

    samples: Any
    divisor: Any  # what its loss divided by
    length: Any = 1.0  # the entries of one sample's loss
    padded: bool = False  # whether the big batch would also divide by the padding up to the greatest length
    share: Any = None  # this replica's part of `divisor` over an even part; None if it is alone


class AccumulationGroup:
    """Holds Σ w·g and Σ w, and hands their ratio to `updater` when it closes.

    A micro-batch's weight w is what it adds to the big batch's divisor, over what the group's first counted
    one added, and 1 where nobody counted. So a group opened with counts can go on without them, and the
    reverse.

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
        # 0 for a variable with no gradient yet. Else 1, plus the greatest length if any was counted:
        # stored optimizers have no other variable to hold that.
        self.reached = owner.add_variable((len(self.variables),), dtype="float32", name="window_reached")
        self.counters = [self.count, self.weight, self.unit, self.reached]

    @staticmethod
    def number(value: Any) -> Any:
        """A scalar in the form in which this backend counts, with no gradient."""
        return ops.stop_gradient(ops.cast(value, "float32"))

    @staticmethod
    def choose(condition: Any, if_true: Any, if_false: Any) -> Any:
        """A choice between two numbers."""
        return ops.where(condition, if_true, if_false)

    @classmethod
    def rows(cls, array: Any) -> Any:
        return cls.number(array.shape[0])

    @staticmethod
    def same_trace(nest: Any, array: Any) -> bool:
        """Whether the numbers can be used beside the array: not those of a user's compiled `compute_loss`."""
        return True

    @staticmethod
    def untraced_scope() -> AbstractContextManager[Any]:
        """Where an assignment happens once, even if a train step is being traced."""
        return nullcontext()

    @staticmethod
    def replica_pool() -> Callable[[Counts], Counts]:
        """A function from this replica's counts to those of all replicas."""
        return lambda counts: counts

    @classmethod
    def _pooled(cls, own: Counts, samples: Any, divisor: Any, length: Any, replicas: int) -> Counts:
        share = cls._ratio(own.divisor * replicas, divisor, 1.0)
        return Counts(samples, divisor, length, own.padded, share)

    @classmethod
    def _ratio(cls, numerator: Any, denominator: Any, if_zero: float) -> Any:
        usable = denominator != 0
        return cls.choose(usable, numerator / cls.choose(usable, denominator, 1.0), if_zero)

    @staticmethod
    def untraced(function: Callable[..., Any]) -> Callable[..., Any]:
        """The function, hidden from compilers that rewrite Python code."""
        return function

    @staticmethod
    def read(counter: Any) -> Any:
        """A counter's value as Python numbers."""
        return counter.value.tolist()

    def add(self, gradients: Gradients, counts: Counts | None, gain: int) -> None:
        """Add `gain` times one micro-batch's gradients, and close the group if that fills it."""
        if self.steps == 1:
            self._update(gradients)
            return
        self._has_gradient = {i: gradient is not None for i, gradient in gradients.items()}
        self._accumulate({i: g for i, g in gradients.items() if g is not None}, counts, gain)
        self._close_from(self.steps)

    def flush(self) -> None:
        """Close the group unless it is empty."""
        self._close_from(1)

    def unpadded_share(self, counts: Counts) -> Any:
        """The part of the next micro-batch's weight that is its own entries, and not padding."""
        return self._ratio(counts.divisor, self._growth(counts)[0], 1.0)

    def _growth(self, counts: Counts) -> tuple[Any, Any]:
        """How much the micro-batch adds to the big batch's divisor, and the group's unit so far."""
        longest, unit = self._longest(), self.number(self.unit.value)
        # A group that was stored without lengths has its unit in samples.
        unit = self.choose(longest > 0, unit, unit * counts.length)
        if not counts.padded:
            return counts.divisor, unit
        longest = self.choose(longest > 0, longest, counts.length)
        length = self.choose(longest > counts.length, longest, counts.length)
        # A longer micro-batch brings padding to all samples before it.
        padding = self.number(self.weight.value) * unit * self._ratio(length - longest, longest, 0.0)
        return counts.samples * length + padding, unit

    def _longest(self) -> Any:
        return ops.max(self.reached.value, initial=0.0) - 1

    def _weigh(self, counts: Counts) -> tuple[Any, Any]:
        """The micro-batch's weight, and the group's unit from now on."""
        growth, unit = self._growth(counts)
        unit = self.choose(unit != 0, unit, growth)
        return self.choose(growth != 0, self._ratio(growth, unit, 0.0), EMPTY_WEIGHT), unit

    def _accumulate(self, gradients: Gradients, counts: Counts | None, gain: int) -> None:
        weight, mark = 1.0, 1.0
        if counts is not None:
            weight, unit = self._weigh(counts)
            self.unit.assign(unit)
            mark += counts.length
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
        self.reached.assign(ops.maximum(self.reached, ops.convert_to_tensor(reached, "float32") * mark))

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
        weight = ops.where(self.weight.value != 0, self.weight.value, 1.0)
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
