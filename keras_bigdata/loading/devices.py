"""Keeping a worker thread on the GPU of the thread that starts it."""

import sys
from collections.abc import Callable


def on_current_device(function: Callable[[], None]) -> Callable[[], None]:
    """`function`, for a new thread. There torch would be on GPU 0, whichever one this rank has chosen."""
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    # Asking for the device would start CUDA in a program that has no use for it.
    if cuda is None or not cuda.is_initialized():
        return function
    device = cuda.current_device()

    def run() -> None:
        cuda.set_device(device)
        function()

    return run
