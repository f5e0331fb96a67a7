"""The group on JAX, where a branch may have no side effects."""

from functools import partial
from typing import Any

import jax
import keras

from keras_bigdata.training import keras_link
from keras_bigdata.training.accumulation import keras_private
from keras_bigdata.training.accumulation.group import AccumulationGroup, Gradients


class BackendGroup(AccumulationGroup):
    def __init__(self, updater: Any, steps: int) -> None:
        super().__init__(updater, steps)
        self._compiled_closes: dict[tuple[tuple[int, bool], ...], Any] = {}

    @staticmethod
    def same_trace(nest: Any, array: Any) -> bool:
        # A count does not depend on the weights, so it belongs to the step's trace and outlives `jax.grad`.
        trace = keras_private.jax_trace(array)
        return all(keras_private.jax_trace(leaf) in (None, trace) for leaf in jax.tree.leaves(nest))

    def flush(self) -> None:
        # `fit` also finalizes after an error that lost the state; a second error would hide the first.
        if keras_private.is_detached(self.count):
            return
        count = self.count.value
        if _is_traced(count):
            super().flush()
        elif not count.is_deleted() and count:
            # Outside `fit`, the caller may still be using the arrays that the variables hold.
            if keras_link.fit_donates_state():
                self._close_in_place(self._reached_now())
            else:
                super().flush()

    def _close_in_place(self, has_gradient: dict[int, bool]) -> None:
        """`fit` holds on to the old state until its next step, so new arrays would double the memory."""
        state = self._state()
        values = [variable.value for variable in state]
        key = tuple(has_gradient.items())
        if key not in self._compiled_closes:
            # Naming a single device would pin the arrays to it, and the train step would be compiled again.
            shardings = [value.sharding if len(value.sharding.device_set) > 1 else None for value in values]
            self._compiled_closes[key] = jax.jit(
                partial(self._closed, has_gradient),
                donate_argnums=0,
                keep_unused=True,
                out_shardings=shardings,
            )
        _assign(state, self._compiled_closes[key](values))

    def _close_from(self, count: int) -> None:
        due = self.count.value >= count
        if not _is_traced(due):
            if due:
                self._close(self._reached_now())
            return
        # A new trace of the step may come with new Python settings of the inner optimizer.
        self._compiled_closes.clear()
        state, closed = self._state(), partial(self._closed, self._has_gradient)
        _assign(state, jax.lax.cond(due, closed, lambda values: values, [v.value for v in state]))

    def _state(self) -> list[Any]:
        return [*self.variables, *self.updater.variables, *self.sums, *self.counters]

    def _closed(self, has_gradient: dict[int, bool], values: list[Any]) -> list[Any]:
        """The values of `_state` after closing, as a pure function of those before."""
        state = self._state()
        with keras.StatelessScope(list(zip(state, values, strict=True))):
            self._close(has_gradient)
            return [variable.value for variable in state]

    def _update(self, gradients: Gradients) -> None:
        if not isinstance(self.updater, keras.optimizers.LossScaleOptimizer):
            super()._update(gradients)
            return
        # Its `apply` assigns inside a cond, which JAX forbids. Outside a trace, each cond would be compiled.
        with jax.disable_jit(not _is_traced(self.updater.dynamic_scale.value)):
            weights, own = self.updater.stateless_apply(
                [variable.value for variable in self.updater.variables],
                [gradients.get(i) for i in range(len(self.variables))],
                [variable.value for variable in self.variables],
            )
        _assign([*self.variables, *self.updater.variables], [*weights, *own])


def _is_traced(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer)


def _assign(variables: list[Any], values: list[Any]) -> None:
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value)
