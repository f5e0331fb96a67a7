"""The group on torch: the sums on the device, the counters on the host."""

from collections.abc import Callable
from typing import Any

import keras
import torch
import torch.distributed as dist

from keras_bigdata.training.accumulation.group import AccumulationGroup, Gradients
from keras_bigdata.training.host_group import host_group


class BackendGroup(AccumulationGroup):
    def _build_counters(self, owner: Any) -> None:
        # Python reads them at every step, which on a GPU would wait for all queued work.
        with keras.device("cpu"):
            super()._build_counters(owner)

    @staticmethod
    def sample_counter() -> Callable[[Any], tuple[Any, Any]]:
        if not (dist.is_available() and dist.is_initialized()) or dist.get_world_size() == 1:
            return AccumulationGroup.sample_counter()
        # Ranks that weighted one averaged gradient differently would drift apart, so they agree on a count.
        group = host_group()

        def count(array: Any) -> tuple[Any, Any]:
            total = torch.tensor(array.shape[0], device="cpu")
            dist.all_reduce(total, group=group)
            return int(total), array.shape[0] * dist.get_world_size() / max(int(total), 1)

        return count

    @staticmethod
    def untraced(function: Callable[..., Any]) -> Callable[..., Any]:
        return torch.compiler.disable(function)

    @torch.no_grad()
    def _accumulate(self, gradients: Gradients, samples: Any, gain: int) -> None:
        weight = 1.0
        if samples is not None:
            unit = self.unit.value.item() or samples
            self.unit.value.fill_(unit)
            weight = samples / (unit or 1)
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
        if len(gradients) == len(self.sums):
            self.reached.value.fill_(1)
        else:
            self.reached.value[list(gradients)] = 1

    @torch.no_grad()
    def _close_from(self, count: int) -> None:
        if self.count.value.item() >= count:
            self._close(self._reached_now())

    def _mean(self, total: Any) -> Any:
        # In place, or closing would hold a second copy of the weights.
        return total.value.div_(self.weight.value.item() or 1.0)

    def _clear(self, variables: list[Any]) -> None:
        torch._foreach_zero_([variable.value for variable in variables])
