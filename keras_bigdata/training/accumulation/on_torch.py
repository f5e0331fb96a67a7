"""The group on torch: the sums on the device, the counters on the host."""

from collections.abc import Callable
from typing import Any

import keras
import torch
import torch.distributed as dist

from keras_bigdata.training.accumulation.group import AccumulationGroup, Counts, Gradients
from keras_bigdata.training.host_group import host_group


class BackendGroup(AccumulationGroup):
    def _build_counters(self, owner: Any) -> None:
        # Python reads them at every step, which on a GPU would wait for all queued work.
        with keras.device("cpu"):
            super()._build_counters(owner)

    @staticmethod
    def number(value: Any) -> float:
        # The sum of a mask is on the device, so a masked loss does wait for it, once a step.
        return float(keras.ops.convert_to_numpy(value) if isinstance(value, torch.Tensor) else value)

    @staticmethod
    def choose(condition: Any, if_true: Any, if_false: Any) -> Any:
        return if_true if condition else if_false

    @classmethod
    def replica_pool(cls) -> Callable[[Counts], Counts]:
        if not (dist.is_available() and dist.is_initialized()) or dist.get_world_size() == 1:
            return AccumulationGroup.replica_pool()
        # Ranks that weighted one averaged gradient differently would drift apart, so they agree on a count.
        group, ranks = host_group(), dist.get_world_size()

        def pool(own: Counts) -> Counts:
            row = torch.tensor([own.samples, own.divisor, own.length], dtype=torch.float64, device="cpu")
            table = [torch.empty_like(row) for _ in range(ranks)]
            dist.all_gather(table, row, group=group)
            samples, divisors, lengths = zip(*(each.tolist() for each in table), strict=True)
            return cls._pooled(own, sum(samples), sum(divisors), max(lengths), ranks)

        return pool

    @staticmethod
    def untraced(function: Callable[..., Any]) -> Callable[..., Any]:
        return torch.compiler.disable(function)

    def _longest(self) -> float:
        return max(self.read(self.reached), default=0.0) - 1

    @torch.no_grad()
    def _accumulate(self, gradients: Gradients, counts: Counts | None, gain: int) -> None:
        weight, mark = 1.0, 1.0
        if counts is not None:
            weight, unit = self._weigh(counts)
            self.unit.value.fill_(unit)
            mark += counts.length
        sums, terms = [], []
        for i, gradient in gradients.items():
            total = self.sums[i].value
            if not isinstance(gradient, torch.Tensor):
                gradient = keras.ops.convert_to_tensor(gradient, self.sums[i].dtype)
            if i in self.maxima:
                total.clamp_(min=gradient)
            else:
                sums.append(total)
                terms.append(gradient)
        if sums:
            torch._foreach_add_(sums, terms, alpha=weight * gain)
        self.count.value.add_(1)
        self.weight.value.add_(weight)
        mark = max(mark, self._longest() + 1)
        if len(gradients) == len(self.sums):
            self.reached.value.fill_(mark)
        else:
            self.reached.value[list(gradients)] = mark

    @torch.no_grad()
    def _close_from(self, count: int) -> None:
        if self.count.value.item() >= count:
            self._close(self._reached_now())

    def _mean(self, total: Any) -> Any:
        # In place, or closing would hold a second copy of the weights.
        return total.value.div_(self.weight.value.item() or 1.0)

    def _clear(self, variables: list[Any]) -> None:
        torch._foreach_zero_([variable.value for variable in variables])
