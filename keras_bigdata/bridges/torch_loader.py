"""A Loader as a PyTorch DataLoader."""

import warnings
from collections.abc import Iterator
from contextlib import closing
from typing import TYPE_CHECKING, Any

from keras_bigdata.base.errors import require
from keras_bigdata.base.nests import map_nest
from keras_bigdata.bridges import torch_tensors
from keras_bigdata.workers.threads import Threads

if TYPE_CHECKING:
    import torch

    from keras_bigdata.loading.loader import Loader
else:
    torch = require("torch", extra="torch", purpose="to_torch()")

__all__ = ["TorchLoader"]


def _can_pin() -> bool:
    return torch_tensors.pinning_module() is not None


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
            warnings.warn(
                "pin_memory=True has no effect: PyTorch finds no accelerator that pins memory.", stacklevel=3
            )
            pin_memory = False
        super().__init__(loader, batch_size=None, pin_memory=pin_memory)

    def __len__(self) -> int:
        return len(self.dataset)

    def __iter__(self) -> Iterator[Any]:
        if self.pin_memory:
            yield from self._pinned()
        else:
            # The loader reads ahead by itself. Taking a batch early would move the position past the loop.
            for batch in self.dataset:
                yield map_nest(torch_tensors.tensor, batch, lists=list)

    def _pinned(self) -> Iterator[Any]:
        pin, loop = torch_tensors.pinner(), iter(self.dataset)

        def pinned(batch: Any) -> Any:
            return map_nest(lambda leaf: pin(torch_tensors.tensor(leaf)), batch, lists=list)

        # A subclass's own __iter__ cannot show its next batch.
        peek, following = getattr(loop, "peek", lambda: None), None
        with closing(Threads(1)) as thread:
            for batch in loop:
                # Finished first, since a __getitem__ may fill the same array again.
                current = (following or thread.submit(pinned, batch)).result()
                following = None if (coming := peek()) is None else thread.submit(pinned, coming)
                yield current

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of an epoch. A loop needs no such call: each one gets the next epoch."""
        self.dataset.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """The place after the last batch that a loop was handed, whatever has been read ahead."""
        return self.dataset.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Make the next loop go on from a `state_dict()`."""
        self.dataset.load_state_dict(state)
