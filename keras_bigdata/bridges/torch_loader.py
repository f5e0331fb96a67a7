"""A Loader as a PyTorch DataLoader."""

import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from keras_bigdata.base.errors import require
from keras_bigdata.base.nests import map_nest

if TYPE_CHECKING:
    import torch

    from keras_bigdata.loading.loader import Loader
else:
    torch = require("torch", extra="torch", purpose="to_torch()")

__all__ = ["TorchLoader"]


def _tensor(leaf: Any) -> Any:
    """A tensor on the array's own memory. What torch has no dtype for, such as text, stays as it is."""
    if not isinstance(leaf, np.ndarray | np.generic):
        return leaf
    array = np.asarray(leaf)
    if array.dtype.name == "bfloat16":
        return _tensor(array.view(np.int16)).view(torch.bfloat16)
    if array.dtype.kind not in "biufc" or array.dtype.char in "gG":
        return leaf
    if not (array.flags.writeable and array.dtype.isnative) or any(step < 0 for step in array.strides):
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    return torch.from_numpy(array)


def _pinned(leaf: Any) -> Any:
    return leaf.pin_memory() if isinstance(leaf, torch.Tensor) else leaf


def _can_pin() -> bool:
    return bool(getattr(torch, "accelerator", torch.cuda).is_available())


class TorchLoader(torch.utils.data.DataLoader):
    """The batches of a Loader as tensors. The two share one position.

    >>> batches = kbd.Loader("x.npy", "y.npy", batch_size=256).to_torch(pin_memory=True)
    >>> for epoch in range(10):
    ...     for x, y in batches:
    ...         loss = criterion(model(x.to("cuda", non_blocking=True)), y.to("cuda"))
    """

    dataset: "Loader"

    def __init__(self, loader: "Loader", *, pin_memory: bool = False) -> None:
        if pin_memory and not _can_pin():
            warnings.warn("pin_memory=True has no effect: PyTorch finds no accelerator.", stacklevel=3)
            pin_memory = False
        super().__init__(loader, batch_size=None, pin_memory=pin_memory)

    def __len__(self) -> int:
        return len(self.dataset)

    def __iter__(self) -> Iterator[Any]:
        # The loader reads ahead by itself. Taking a batch early here would move the position past the loop.
        for batch in self.dataset:
            batch = map_nest(_tensor, batch, lists=list)
            yield map_nest(_pinned, batch, lists=list) if self.pin_memory else batch

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of an epoch. A loop needs no such call: each one gets the next epoch."""
        self.dataset.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """The place after the last batch that a loop was handed, whatever has been read ahead."""
        return self.dataset.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Make the next loop go on from a `state_dict()`."""
        self.dataset.load_state_dict(state)
