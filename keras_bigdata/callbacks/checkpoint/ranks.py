"""What the processes of one run settle together. Every process must make each of these calls."""

from typing import Any

import keras
import numpy as np

from keras_bigdata.bridges.engines import process_and_count


class Ranks:
    def __init__(self, model: Any, sequence: Any) -> None:
        process, count = process_and_count()
        self._engine = _engine(model) if count > 1 or keras.backend.backend() == "tensorflow" else None
        if self._engine == "tensorflow":
            self._strategy = model.distribute_strategy
            self.writes = bool(self._strategy.extended.should_checkpoint)
        elif self._engine:
            self.writes = process == 0
        else:
            # With no engine to ask, a shard still says which process this is.
            self.writes = not getattr(getattr(sequence, "_options", None), "rank", 0)

    def largest(self, *numbers: int) -> list[int]:
        """Each number's maximum over all processes. It waits for all of them."""
        if self._engine is None:
            return list(numbers)
        return self._gather(np.array(numbers, "int32")).max(axis=0).tolist()

    def _gather(self, numbers: np.ndarray) -> np.ndarray:
        if self._engine == "jax":
            from jax.experimental import multihost_utils

            return np.asarray(multihost_utils.process_allgather(numbers))
        if self._engine == "torch":
            import torch.distributed

            mine = keras.ops.convert_to_tensor(numbers)
            everyone = [mine.clone() for _ in range(torch.distributed.get_world_size())]
            torch.distributed.all_gather(everyone, mine)
            return np.stack([keras.ops.convert_to_numpy(part) for part in everyone])
        mine = self._strategy.experimental_distribute_values_from_function(
            lambda _: keras.ops.convert_to_tensor(numbers[None])
        )
        return self._strategy.gather(mine, axis=0).numpy()

    def value(self, variable: Any) -> np.ndarray:
        """The whole of a variable, which may be spread over the processes."""
        if self._engine == "jax" and not variable.value.is_fully_addressable:
            from jax.experimental import multihost_utils

            return np.array(multihost_utils.process_allgather(variable.value, tiled=True))
        return np.asarray(variable.numpy())

    def metric_value(self, variable: Any) -> np.ndarray:
        """The same for a metric, of which each torch process holds a summand."""
        if self._engine != "torch":
            return self.value(variable)
        import torch.distributed

        total = variable.value.detach().clone()
        torch.distributed.all_reduce(total)
        return keras.ops.convert_to_numpy(total)

    def metric_share(self, value: np.ndarray) -> np.ndarray:
        return np.zeros_like(value) if self._engine == "torch" and not self.writes else value


def _engine(model: Any) -> str | None:
    """The backend's name if its processes can reach each other."""
    backend = keras.backend.backend()
    if backend == "jax":
        import jax

        linked = jax.process_count() > 1
    elif backend == "torch":
        import torch.distributed

        linked = torch.distributed.is_available() and torch.distributed.is_initialized()
    elif backend == "tensorflow":
        import tensorflow as tf

        strategy = model.distribute_strategy
        linked = isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy) and (
            strategy.num_replicas_in_sync > len(strategy.extended.worker_devices)
        )
    else:
        linked = False
    return backend if linked else None
