"""numpy's indexing on several axes, reading little more than it returns.

The index is parted in two: the values that it touches along each axis, which are read as a small array, and
an index of the same form into that array, which numpy applies. So every rule of numpy holds.
"""

import math
from typing import Any

import numpy as np

from keras_bigdata.arrays.layout import Layout
from keras_bigdata.base.rows import SLAB, ascending, at, row_numbers, runs_of, slices
from keras_bigdata.formats.shard import SLAB_BYTES, as_slices
from keras_bigdata.storage.buffers import PAGE
from keras_bigdata.storage.cache import BlockCache

#: The ascending, distinct indices that are read along one axis.
_Picks = range | np.ndarray
# A call for part of a row costs more than reading this much.
_SMALL_ROW_BYTES = 1 << 14


def read_index(layout: Layout, index: tuple[Any, ...], cache: BlockCache) -> Any:
    """`array[index]`."""
    items: list[Any] = [
        item if item is None or item is Ellipsis or isinstance(item, slice) else np.asarray(item)
        for item in index
    ]
    shape, used = layout.shape, sum(map(_axes_used, items))
    if used > len(shape) or sum(item is Ellipsis for item in items) > 1:
        raise IndexError(f"An array of shape {shape} takes up to {len(shape)} indices, and one ellipsis.")
    picks: list[_Picks] = []
    rest: list[Any] = []
    for item in items:
        sizes = shape[len(picks) :]
        if item is Ellipsis:
            picks += map(range, sizes[: len(shape) - used])
        if not _axes_used(item):
            rest.append(item)
        elif isinstance(item, slice):
            chosen = range(sizes[0])[item]
            picks.append(ascending(chosen))
            rest.append(slice(None, None, 1 if chosen.step > 0 else -1))
        else:
            for numbers in _numbers(item, sizes, len(picks)):
                distinct, places = np.unique(numbers, return_inverse=True)
                picks.append(_evenly_spaced(distinct))
                rest.append(places.reshape(numbers.shape)[()])
    picks += map(range, shape[len(picks) :])
    return _read_picks(layout, picks, cache)[tuple(rest)]


def _axes_used(item: Any) -> int:
    if isinstance(item, np.ndarray):
        return item.ndim if item.dtype == bool else 1
    return int(isinstance(item, slice))


def _numbers(item: np.ndarray, sizes: tuple[int, ...], axis: int) -> tuple[np.ndarray, ...]:
    """Integers or a mask as checked indices, one array for each axis that they take."""
    if item.dtype == bool and item.shape == sizes[: item.ndim]:
        return item.nonzero()
    try:
        return (row_numbers(item, sizes[0]),)
    except IndexError:
        if not axis:
            raise
        raise IndexError(
            f"The index {item!s:.60} does not fit axis {axis}, whose size is {sizes[0]:,}."
        ) from None


def _evenly_spaced(distinct: np.ndarray) -> _Picks:
    """The same indices as a range, if they make one."""
    steps = np.diff(distinct)
    if not len(distinct) or (steps != steps[:1]).any():
        return distinct
    return range(distinct[0], distinct[-1] + 1, steps[0] if len(steps) else 1)


def _read_picks(layout: Layout, picks: list[_Picks], cache: BlockCache) -> np.ndarray:
    """The grid that `picks` span, read a slab of rows at a time."""
    out = np.empty(tuple(map(len, picks)), layout.dtype)
    if not out.size:
        return out
    rows, *others = picks
    box = tuple(axis if isinstance(axis, range) else range(axis[0], axis[-1] + 1) for axis in others)
    # The disk gives no less than a page anyway.
    least = _SMALL_ROW_BYTES if not isinstance(rows, range) else PAGE if layout.cheap_rows else 0
    whole = layout.row_bytes <= least or tuple(map(len, box)) == layout.sample_shape
    row_bytes = layout.row_bytes if whole else math.prod(map(len, box)) * out.itemsize
    for run in slices(len(rows), max(min(SLAB_BYTES // row_bytes, SLAB), 1)):
        if whole:
            values = layout.take(at(rows, run), cache)[(slice(None), *as_slices(box))]
        else:
            values = np.empty((run.stop - run.start, *map(len, box)), out.dtype)
            for some, places in _ranges(rows[run]):
                layout.read_box((some, *box), values[places], cache)
        for axis, chosen in enumerate(others, 1):
            if not isinstance(chosen, range):
                values = values.take(chosen - chosen[0], axis)
        out[run] = values
    return out


def _ranges(rows: _Picks) -> list[tuple[range, slice]]:
    """`rows` as ranges, each with its places among them."""
    if isinstance(rows, range):
        return [(rows, slice(None))]
    runs = runs_of(rows - np.arange(len(rows)))
    return [(range(rows[first], rows[end - 1] + 1), slice(first, end)) for first, end in runs]
