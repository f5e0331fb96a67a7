"""A way for torch's processes to exchange a few numbers without waiting for their GPUs."""

from typing import Any
from weakref import WeakKeyDictionary

import torch.distributed as dist

_GROUPS: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()


def host_group() -> Any:
    """The `group` for collectives on CPU tensors among all processes. Every process must ask for it."""
    world = dist.group.WORLD
    if dist.get_backend() != "gloo" and world not in _GROUPS:
        _GROUPS[world] = dist.new_group(backend="gloo")
    return _GROUPS.get(world)
