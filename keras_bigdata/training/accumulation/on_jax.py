"""The window on JAX, where a branch may have no side effects."""

from typing import Any

import jax
import keras

from keras_bigdata.training.accumulation import keras_private
from keras_bigdata.training.accumulation.window import Gradients, Window


class BackendWindow(Window):
    def flush(self) -> None:
        # `fit` also finalizes after an error that lost the state; a second error would hide the first.
        if keras_private.is_detached(self.count):
            return
        count = self.count.value
        if _is_traced(count) or not count.is_deleted():
            super().flush()

    def _close_from(self, count: int) -> None:
        due = self.count.value >= count
        if not _is_traced(due):
            if due:
                self._close(self._reached_now())
            return

        counters = [self.count, self.weight, self.unit, self.reached]
        state = [*self.variables, *self.updater.variables, *self.sums, *counters]

        def closed(values: list[Any]) -> list[Any]:
            with keras.StatelessScope(list(zip(state, values, strict=True))):
                self._close(self._has_gradient)
                return [variable.value for variable in state]

        _assign(state, jax.lax.cond(due, closed, lambda values: values, [v.value for v in state]))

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
