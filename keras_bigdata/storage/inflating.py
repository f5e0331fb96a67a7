"""Inflating many chunks in one call, without the GIL and without a copy."""

import ctypes
import functools
from importlib import import_module

import numpy as np

from keras_bigdata.storage import native

_NAMES = ("libdeflate_alloc_decompressor", "libdeflate_zlib_decompress", "libdeflate_free_decompressor")


@functools.cache
def _functions() -> tuple[int | None, ...] | None:
    """The addresses of libdeflate's C interface, where this build of `deflate` exports it."""
    try:
        library = ctypes.CDLL(import_module("deflate._deflate").__file__)
        return tuple(ctypes.cast(library[name], ctypes.c_void_p).value for name in _NAMES)
    except (ImportError, OSError, AttributeError):
        return None


def inflate_chunks(stored: memoryview, sizes: np.ndarray, out: memoryview) -> bool:
    """Inflate zlib streams that lie back to back into equal parts of `out`.

    False means that it cannot be done here or that a chunk is bad: the caller then takes them one by one.
    """
    functions = None if native.module is None else _functions()
    return functions is not None and native.module.inflate_chunks(
        functions, stored, sizes.astype(np.int64), out
    )
