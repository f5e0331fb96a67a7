"""A Loader as a tf.data.Dataset."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from keras_bigdata.bridges.structure import map_leaves
from keras_bigdata.storage.optional import require

if TYPE_CHECKING:
    import tensorflow as tf

    from keras_bigdata.loading.loader import Loader
else:
    tf = require("tensorflow", extra="tensorflow", purpose="to_tf()")

__all__ = ["dataset"]


def dataset(loader: "Loader") -> "tf.data.Dataset":
    """One epoch of `loader` for each iteration. The two share one position."""
    spec = _element_spec(loader)

    def batches() -> Iterator[Any]:
        for batch in loader:
            yield map_leaves(_checked, batch, spec, lists=tuple)

    epoch = tf.data.Dataset.from_generator(batches, output_signature=spec)
    nothing = tf.data.Dataset.from_generator(tuple, output_signature=spec)
    # This declares the length. assert_cardinality would raise at the end of a resumed, shorter epoch.
    epoch = epoch.concatenate(nothing.repeat()).take(len(loader))
    options = tf.data.Options()
    # The loader reads ahead by itself, and a second look-ahead would move its position past the loop.
    options.experimental_optimization.inject_prefetch = False
    if loader._options.world_size > 1:
        options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF
    return epoch.with_options(options)


def _element_spec(loader: "Loader") -> Any:
    options, last = loader._options, len(loader) - 1
    if last < 0:
        raise ValueError(f"{loader!r} has no batches. Use a smaller batch_size, or turn drop_remainder off.")
    # The files fix the shapes, unless a function has its say: then only looking can tell.
    changed = options.augment is not None or options.transform is not None
    probes = [loader[i] for i in (sorted({0, min(1, last), last // 2, last}) if changed else [0])]
    # A batch holds the store's arrays in the store's order.
    uneven = iter([array.dtype == object for array in loader._data.arrays.values()])

    def spec(*leaves: Any) -> Any:
        if leaves[0] is None:
            return tf.type_spec_from_value(None)
        if isinstance(leaves[0], tf.RaggedTensor | tf.SparseTensor):
            raise TypeError("to_tf() takes dense arrays. Make ragged or sparse tensors in a later .map().")
        arrays = [np.asarray(leaf) for leaf in leaves]
        axes = zip(*(array.shape for array in arrays), strict=True)
        shape = [sizes[0] if len(set(sizes)) == 1 else None for sizes in axes]
        if shape and not options.drop_remainder:
            shape[0] = None
        if options.pad_to == "longest" and (changed or next(uneven)) and len(shape) > 1:
            shape[1] = None
        return tf.TensorSpec(shape, _dtype(arrays[0].dtype))

    return map_leaves(spec, *probes, lists=tuple)


def _dtype(dtype: np.dtype) -> "tf.DType":
    if dtype.kind in "OSU":
        return tf.string
    if dtype.kind in "mM" or dtype.names:
        raise TypeError(
            f"TensorFlow has no dtype for {dtype}. Cast it with astype= or in a transform, or open one "
            'field at a time, as in key="table/field".'
        )
    return tf.as_dtype(dtype)


def _checked(leaf: Any, spec: Any) -> Any:
    if leaf is None:
        return None
    array = np.asarray(leaf)
    # TensorFlow would cast to the spec's dtype without a word.
    if not spec.shape.is_compatible_with(array.shape) or _dtype(array.dtype) != spec.dtype:
        raise ValueError(
            f"A batch holds an array of {array.shape} {array.dtype}, but the batches that to_tf() looked at "
            f"gave {spec.shape} {spec.dtype.name}. Return one shape and dtype from your functions, and leave "
            "what varies to a later .map()."
        )
    return array
