"""Giving Keras's backend the memory of a batch, in place of a copy.

Only large arrays are shared. The others, and anything that is not plain numbers, are converted as usual.
"""

import math
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np

from keras_bigdata.bridges.background import one_ahead
from keras_bigdata.storage.buffers import POOLED_BYTES, BufferPool, aligned, views_of

# On less than this, JAX copies an array and TensorFlow aborts the process.
_ALIGNMENT = 64
# The model has one batch, the next is being made, and an asynchronous step may still hold the last.
_BATCHES_IN_USE = 3


def _holds_numbers(leaf: Any) -> bool:
    if type(leaf) is not np.ndarray:
        return False
    return (leaf.dtype.char in "?bBhHiIlLqQefdFD" or leaf.dtype.name == "bfloat16") and leaf.dtype.isnative


def _is_large(leaf: Any) -> bool:
    if not _holds_numbers(leaf) or leaf.nbytes < POOLED_BYTES:
        return False
    return leaf.flags.c_contiguous and min(leaf.strides) >= 0


def _map_large(function: Callable[[np.ndarray], Any], batch: Any) -> Any:
    # Not keras.tree: on torch it is slow, and in Keras 3.12 it leaves references to the arrays behind.
    if type(batch) in (tuple, list):
        return type(batch)([_map_large(function, part) for part in batch])
    if type(batch) in (dict, OrderedDict):
        return type(batch)({key: _map_large(function, part) for key, part in batch.items()})
    if isinstance(batch, tuple) and hasattr(batch, "_make"):
        return batch._make([_map_large(function, part) for part in batch])
    return function(batch) if _is_large(batch) else batch


def _large(batch: Any) -> list[np.ndarray]:
    arrays: list[np.ndarray] = []
    _map_large(arrays.append, batch)
    return arrays


def _shared_with_tensorflow(array: np.ndarray) -> Any:
    import tensorflow as tf

    if array.dtype.kind == "V":
        # numpy cannot export bfloat16.
        return tf.bitcast(_shared_with_tensorflow(array.view(np.uint16)), tf.bfloat16)
    return tf.experimental.dlpack.from_dlpack(array.__dlpack__())


def tensorflow_copy(leaf: Any) -> Any:
    """`tf.convert_to_tensor`, which for a small array takes several times as long as this."""
    import tensorflow as tf

    if not (_holds_numbers(leaf) and leaf.size):
        return tf.convert_to_tensor(leaf)
    copy = aligned(leaf.nbytes).view(leaf.dtype).reshape(leaf.shape)
    copy[...] = leaf
    return _shared_with_tensorflow(copy)


class HandOver:
    """Turns one loop's batches into what the backend takes as it is. Make it on the thread of that loop.

    `early` says that nobody can tell if a batch is fetched one step before it is due. A copy that cannot be
    avoided is then made in the background, during that step.
    """

    #: Whether the model can write to the memory that it is given.
    writes = False
    alignment = _ALIGNMENT
    #: Copies a tensor to the accelerator, where there is one and Keras does not do so ahead of time.
    upload: Callable[[Any], Any] | None = None

    def __init__(self, early: bool) -> None:
        self._early = early
        self._pool = BufferPool(0)
        self._dtypes: dict[np.dtype, np.dtype | None] = {}

    def batches(self, batches: Iterator[Any]) -> Iterator[Any]:
        """`batches` for the model. Their iterator must keep no reference to them, or they are copied."""
        return (converted for _, converted in self.pairs(batches))

    def pairs(self, batches: Iterator[Any]) -> Iterator[tuple[Any, Any]]:
        """Each batch with its values and dtypes as they came, and for the model."""
        if self._needs_own_memory():
            # Two steps, since `map` holds its argument: the arrays that came must be let go before counting.
            batches = map(self._own, map(lambda batch: _map_large(np.ndarray.view, batch), batches))
        return one_ahead(batches, self._pair, self._is_slow) if self._early else map(self._pair, batches)

    def _needs_own_memory(self) -> bool:
        # A __getitem__ may fill one array again and again, while the model still has the last batch.
        return self.writes or not self._early

    def _own(self, batch: Any) -> Any:
        """`batch`, with a copy of each array that somebody else can still reach."""
        arrays = _large(batch)
        ours = Counter(id(array.base) for array in arrays)
        owned: list[np.ndarray] = []

        def own(array: np.ndarray) -> np.ndarray:
            shared = views_of(array) != ours[id(array.base)]
            if shared or any(np.may_share_memory(array, other) for other in owned):
                return self._copy(array, array.dtype)
            owned.append(array)
            return array

        self._reserve(arrays)
        return _map_large(own, batch)

    def _is_slow(self, batch: Any) -> bool:
        # A list, so that every dtype is looked up on this thread, under its settings.
        return any([self._needs_copy(array) or self.upload is not None for array in _large(batch)])

    def _needs_copy(self, array: np.ndarray) -> bool:
        if array.dtype not in self._dtypes:
            self._dtypes[array.dtype] = self._dtype_for(array.dtype)
        dtype = self._dtypes[array.dtype]
        if dtype is None:
            return False
        return dtype != array.dtype or not array.flags.writeable or array.ctypes.data % self.alignment != 0

    def _pair(self, batch: Any) -> tuple[Any, Any]:
        self._reserve(_large(batch))
        return batch, _map_large(self._convert, batch)

    def _convert(self, array: np.ndarray) -> Any:
        needs_copy, dtype = self._needs_copy(array), self._dtypes[array.dtype]
        if dtype is None:
            return array
        tensor = self._tensor(self._copy(array, dtype) if needs_copy else array)
        return self.upload(tensor) if self.upload is not None and self._early else tensor

    def _reserve(self, arrays: list[np.ndarray]) -> None:
        # A cast can double the width.
        size = 2 * sum(array.nbytes for array in arrays)
        self._pool.capacity = max(self._pool.capacity, _BATCHES_IN_USE * size)

    def _copy(self, array: np.ndarray, dtype: np.dtype) -> np.ndarray:
        # A narrower dtype could leave the copy too small for the pool, which alone aligns it.
        size = max(array.size, math.ceil(POOLED_BYTES / dtype.itemsize))
        copy = self._pool.empty((size,), dtype)[: array.size].reshape(array.shape)
        with np.errstate(all="ignore"):
            np.copyto(copy, array, casting="unsafe")
        return copy

    def _dtype_for(self, dtype: np.dtype) -> np.dtype | None:
        """What Keras makes of this dtype, or None if the cast must be left to it."""
        once = keras.ops.convert_to_tensor(np.zeros(1, dtype))
        # Keras converts our tensor again. On torch, uint32 becomes int64, and int64 may become int32.
        if keras.ops.convert_to_tensor(once).dtype != once.dtype:
            return None
        return np.dtype(keras.backend.standardize_dtype(once.dtype))

    def _tensor(self, array: np.ndarray) -> Any:
        return array


class _Jax(HandOver):
    """JAX shares an aligned numpy array by itself, and Keras sends it to an accelerator one step ahead."""

    def __init__(self, early: bool) -> None:
        import jax

        super().__init__(early)
        if jax.default_backend() != "cpu":
            self.alignment = 1

    def _needs_own_memory(self) -> bool:
        return False


class _TensorFlow(HandOver):
    """TensorFlow writes a result over its input only in memory of its own, which DLPack's is not."""

    def __init__(self, early: bool, device: str | None) -> None:
        import tensorflow as tf

        super().__init__(early)

        def upload(tensor: Any) -> Any:
            with tf.device(device):
                return tf.identity(tensor)

        self.upload = None if device is None else upload

    def _dtype_for(self, dtype: np.dtype) -> np.dtype:
        return dtype

    def _tensor(self, array: np.ndarray) -> Any:
        return _shared_with_tensorflow(array)


class _Torch(HandOver):
    writes = True
    # Enough for its widest dtype, and what numpy gives in any case.
    alignment = 16

    def __init__(self, early: bool) -> None:
        from keras_bigdata.bridges import torch_tensors

        super().__init__(early)
        self.upload = torch_tensors.uploader(_keras_device())

    def _tensor(self, array: np.ndarray) -> Any:
        from keras_bigdata.bridges import torch_tensors

        return torch_tensors.tensor(array)


class _Untouched(HandOver):
    def pairs(self, batches: Iterator[Any]) -> Iterator[tuple[Any, Any]]:
        return ((batch, batch) for batch in batches)


def _keras_device() -> Any:
    """Where Keras computes for this thread. Asking an operation heeds device scopes and each rank's choice."""
    return keras.ops.add(np.zeros(1, "float32"), 0.0).device


def hand_over(*, early: bool, on_host: bool = False) -> HandOver:
    """The hand-over for Keras's backend. `on_host` is for batches that tf.data will take to their devices."""
    backend = keras.backend.backend()
    if backend == "jax":
        return _Jax(early)
    if backend == "tensorflow":
        device = None if on_host else _keras_device()
        return _TensorFlow(early, device if device and "GPU" in device else None)
    # Under ModelParallel, Keras would turn torch's tensors back into numpy.
    if backend == "torch" and not isinstance(
        keras.distribution.distribution(), keras.distribution.ModelParallel
    ):
        return _Torch(early)
    return _Untouched(early)
