"""The element spec of a tf.data.Dataset, from a few of its batches."""

from collections.abc import Collection, Sequence
from typing import Any


def leaf_spec(leaves: Sequence[Any], dtype: Any, open_axes: Collection[int]) -> Any:
    """The spec of one leaf, given as it is in several batches. `open_axes` and any that differ have no size."""
    import tensorflow as tf

    axes = zip(*(leaf.shape for leaf in leaves), strict=True)
    shape = [
        sizes[0] if len(set(sizes)) == 1 and axis not in open_axes else None
        for axis, sizes in enumerate(axes)
    ]
    first = leaves[0]
    if isinstance(first, tf.SparseTensor):
        return tf.SparseTensorSpec(shape, dtype)
    if isinstance(first, tf.RaggedTensor):
        return tf.RaggedTensorSpec(shape, dtype, first.ragged_rank, first.row_splits.dtype)
    return tf.TensorSpec(shape, dtype)
