"""From numpy to torch, and on to an accelerator."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from keras_bigdata.base.errors import require
from keras_bigdata.formats.dtypes import is_extension

if TYPE_CHECKING:
    import torch
else:
    torch = require("torch", extra="torch", purpose="to_torch()")

# Those with streams and page-locked memory. Pinning fails on Apple's MPS.
_PINNING_DEVICES = ("cuda", "xpu")


def tensor(leaf: Any) -> Any:
    """A tensor on the array's own memory. What torch has no dtype for, such as text, stays as it is."""
    if not isinstance(leaf, np.ndarray | np.generic):
        return leaf
    array = np.asarray(leaf)
    if is_extension(array.dtype):
        bits, dtype = array.view(f"i{array.itemsize}"), getattr(torch, array.dtype.name, None)
        return tensor(bits).view(dtype) if dtype is not None and dtype.is_floating_point else leaf
    if array.dtype.kind not in "biufc" or array.dtype.char in "gG":
        return leaf
    if not (array.flags.writeable and array.dtype.isnative) or any(step < 0 for step in array.strides):
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    return torch.from_numpy(array)


def pinning_module() -> Any:
    """`torch.cuda` or `torch.xpu`, whichever has a device, or None."""
    modules = (getattr(torch, name, None) for name in _PINNING_DEVICES)
    return next((module for module in modules if module is not None and module.is_available()), None)


def pinner() -> Callable[[Any], Any]:
    """A function for any thread that pins a tensor for this thread's device."""
    module = pinning_module()
    index = None if module is None else module.current_device()

    def pin(leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return leaf
        if module is not None:
            # A new thread starts on device 0, where every rank would then make a context.
            module.set_device(index)
        return leaf.pin_memory()

    return pin


def uploader(device: Any) -> Callable[[Any], Any] | None:
    """A function for another thread that copies a tensor to `device` while this thread's kernels run."""
    if device.type not in _PINNING_DEVICES:
        return None
    module = getattr(torch, device.type)
    computing, copying = module.current_stream(device), module.Stream(device)

    def upload(host: Any) -> Any:
        module.set_device(device)
        with module.stream(copying):
            pinned = host.pin_memory()
            moved = pinned.to(device, non_blocking=True)
        # After this wait, no copy is in flight from memory that is let go, and the model can read at once.
        copying.synchronize()
        # Otherwise a later copy could take this memory while a queued kernel has yet to read it.
        moved.record_stream(computing)
        return moved

    return upload
