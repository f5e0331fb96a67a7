"""The group on TensorFlow, with or without a `tf.distribute` strategy.

Under a strategy each micro-batch is reduced across replicas before it is added. All replicas then
hold the same group, so a checkpoint of one is complete.
"""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from keras_bigdata.training.accumulation.group import AccumulationGroup, Counts, Gradients


class BackendGroup(AccumulationGroup):
    def __init__(self, updater: Any, steps: int) -> None:
        super().__init__(updater, steps)
        self._strategy = tf.distribute.get_strategy() if tf.distribute.has_strategy() else None
        self._traced_closes: dict[tuple[tuple[int, bool], ...], Any] = {}

    def build(self, owner: Any, variables: list[Any]) -> None:
        super().build(owner, variables)
        # tf.train.Checkpoint follows attributes, and would not find a loss scaler behind this plain object.
        link = tf.Module()
        link.updater = self.updater
        owner._checkpoint_link = link  # noqa: SLF001 - saved TensorFlow checkpoints hold this name

    @classmethod
    def rows(cls, array: Any) -> Any:
        return cls.number(array.nrows() if isinstance(array, tf.RaggedTensor) else tf.shape(array)[0])

    @staticmethod
    def same_trace(nest: Any, array: Any) -> bool:
        graph = array.graph if tf.is_symbolic_tensor(array) else None
        return all(leaf.graph is graph for leaf in tf.nest.flatten(nest) if tf.is_symbolic_tensor(leaf))

    @staticmethod
    def untraced_scope() -> Any:
        return tf.init_scope()

    @classmethod
    def replica_pool(cls) -> Callable[[Counts], Counts]:
        def pool(own: Counts) -> Counts:
            if _replicas() == 1:
                return own
            # Replicas can only add, so each fills one row of a table.
            context = tf.distribute.get_replica_context()
            row = tf.one_hot(context.replica_id_in_sync_group, _replicas())[:, None]
            table = context.all_reduce("SUM", row * tf.stack([own.samples, own.divisor, own.length]))
            sums = tf.reduce_sum(table, axis=0)
            return cls._pooled(own, sums[0], sums[1], tf.reduce_max(table[:, 2]), _replicas())

        return pool

    @staticmethod
    def untraced(function: Callable[..., Any]) -> Callable[..., Any]:
        return tf.autograph.experimental.do_not_convert(function)

    @staticmethod
    def read(counter: Any) -> Any:
        return counter.numpy().tolist()

    def flush(self) -> None:
        if self._strategy is None or not tf.executing_eagerly() or _in_replica():
            super().flush()
        elif self.read(self.count):
            reached = self._reached_now()
            key = tuple(reached.items())
            if key not in self._traced_closes:
                run = self._strategy.run
                self._traced_closes[key] = tf.function(lambda: run(self._close, (reached,)), autograph=False)
            self._traced_closes[key]()

    def _accumulate(self, gradients: Gradients, counts: Counts | None, gain: int) -> None:
        if not tf.executing_eagerly():
            # A new trace of the step may come with new Python settings of the inner optimizer.
            self._traced_closes.clear()
        if _replicas() > 1:
            dense = [tf.cast(tf.convert_to_tensor(g), self.sums[i].dtype) for i, g in gradients.items()]
            reduced = tf.distribute.get_replica_context().all_reduce("SUM", dense)
            gradients = dict(zip(gradients, reduced, strict=True))
        super()._accumulate(gradients, counts, gain)

    def _add_to(self, total: Any, gradient: Any, factor: Any) -> None:
        sparse = isinstance(gradient, tf.IndexedSlices)
        values = tf.cast(gradient.values if sparse else gradient, total.dtype)
        factor = tf.cast(factor, total.dtype)
        if sparse:
            total.value.scatter_add(tf.IndexedSlices(values * factor, gradient.indices))
        else:
            # One pass and no temporary, where a product and an assign_add take two and one.
            tf.raw_ops.ResourceApplyGradientDescent(var=total.value.handle, alpha=-factor, delta=values)

    def _clear(self, variables: list[Any]) -> None:
        for variable in variables:
            variable.value.assign(tf.zeros(variable.shape, variable.value.dtype))

    def _close_from(self, count: int) -> None:
        if tf.executing_eagerly():
            if self.count.value >= count:
                self._close(self._reached_now())
            return

        def close_if_due(strategy: Any) -> None:
            def close() -> None:
                if strategy is None:
                    _as_one_operation(lambda: self._close(self._has_gradient))
                else:
                    strategy.extended.call_for_each_replica(self._close, (self._has_gradient,))

            tf.cond(self.count.value >= count, close, lambda: None)

        if _in_replica():
            # The update synchronizes the replicas, which it may not do inside one replica's cond.
            tf.distribute.get_replica_context().merge_call(close_if_due)
        else:
            close_if_due(self._strategy)

    def _update(self, gradients: Gradients) -> None:
        if _replicas() > 1 and self.steps > 1:
            # The inner optimizer clips, then sums across replicas. With the whole gradient on one replica,
            # it clips the whole. The others pass g - g: zero, but still not finite after an overflow.
            first = tf.equal(tf.distribute.get_replica_context().replica_id_in_sync_group, 0)
            gradients = {
                i: g if g is None or i in self.maxima else tf.where(first, g, g - g)
                for i, g in gradients.items()
            }
        super()._update(gradients)


def _as_one_operation(action: Callable[[], None]) -> None:
    """A graph visits each operation of a branch that it does not take, so that branch had better be short."""
    function = tf.function(action, autograph=False, experimental_attributes={"_noinline": True})
    function.get_concrete_function()()


def _replicas() -> int:
    return tf.distribute.get_strategy().num_replicas_in_sync


def _in_replica() -> bool:
    return tf.distribute.has_strategy() and not tf.distribute.in_cross_replica_context()
