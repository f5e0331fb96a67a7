"""Mean, spread and range of data that does not fit in memory."""

import operator
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np

from keras_bigdata.arrays.disk_array import DiskArray
from keras_bigdata.arrays.opening import as_array
from keras_bigdata.loading.loader import Loader
from keras_bigdata.loading.moments import Moments, Statistics
from keras_bigdata.base.nests import leaves, map_nest, name_leaves
from keras_bigdata.loading.one_pass import OnePass
from keras_bigdata.base.progress import progress
from keras_bigdata.arrays.scan import slabs
from keras_bigdata.base.rows import Rows, ascending

Axis = int | tuple[int, ...] | None


def statistics(data: Any, axis: Axis = None, *, ddof: int = 0, verbose: bool = True) -> Any:
    """`count`, `mean`, `std`, `variance`, `min` and `max` in one pass; `axis` and `ddof` are as in numpy.

    `data` is anything that a Loader takes as x, or a loader. Of a loader it measures x as the model gets
    it: each of its own rows once, after `transform` and without `augment`. Several inputs give a tuple
    or dict of results.

    >>> stats = kbd.statistics(train, axis=(0, 1, 2))
    >>> keras.layers.Normalization(mean=stats.mean, variance=stats.variance)
    """
    places = None
    if not hasattr(data, "_course"):
        sources: dict[str, Any] = {}
        names = name_leaves(data, "data", sources)
        sums = _of_arrays(map_nest(lambda name: as_array(sources[name]), names), None, axis, verbose)
    elif type(data).__getitem__ is Loader.__getitem__ and data._options.transform is None:
        arrays = map_nest(data._data.arrays.__getitem__, data._data.nest[0])
        rows = ascending(data._rows)
        sums = _of_arrays(arrays, rows, axis, verbose)
        if rows is not data._rows:
            places = np.argsort(np.argsort(data._rows))
    else:
        sharded = isinstance(data, Loader) and data._options.world_size > 1
        sums = _of_batches(data._view(rank=0, world_size=1) if sharded else data, axis, verbose)
    return map_nest(lambda one: one.result(ddof, places), sums)


def _of_arrays(arrays: Any, rows: Rows | None, axis: Axis, verbose: bool) -> Any:
    def add_up(array: DiskArray, advance: Callable[[int], None]) -> "_Sums":
        sums = _Sums(axis)
        for numbers, values in slabs(array._uneven(), range(len(array)) if rows is None else rows):
            for batch in _unpadded(values):
                sums.add(batch)
            advance(len(numbers))
        return sums

    total = sum(len(array if rows is None else rows) for array in leaves(arrays))
    with progress("Statistics", total, show=verbose) as advance:
        return map_nest(lambda array: add_up(array, advance), arrays)


def _unpadded(values: np.ndarray) -> Iterator[np.ndarray]:
    """Samples of uneven length, each as a batch of one."""
    if values.dtype == object and values.ndim == 1:
        yield from (np.asarray(sample)[None] for sample in values)
    else:
        yield values


def _of_batches(source: Any, axis: Axis, verbose: bool) -> Any:
    sums = None
    with closing(OnePass(source)) as batches, progress("Statistics", batches.rows, show=verbose) as advance:
        for index in range(len(batches)):
            x = batches.x(index)
            x = map_nest(np.asarray, tuple(x) if isinstance(x, list) else x)
            sums = sums or map_nest(lambda _: _Sums(axis), x)
            map_nest(_Sums.add, sums, x)
            advance(len(leaves(x)[0]))
    return sums


class _Sums:
    """Moments over any axes. Where the samples' axis is kept, the batches' results are joined instead."""

    def __init__(self, axis: Axis) -> None:
        self._axis = axis
        self._parts: list[Moments] = []

    def add(self, batch: np.ndarray) -> None:
        if batch.dtype.kind not in "biuf":
            raise ValueError(f"statistics needs real numbers, and the data holds {batch.dtype}.")
        axes = _axes(self._axis, batch.ndim)
        if 0 not in axes or not self._parts:
            self._parts.append(Moments(axes))
        self._parts[-1].add(batch)

    def result(self, ddof: int, places: np.ndarray | None) -> Statistics:
        """`places` puts results for each sample, which were read in file order, in a subset's order."""
        first, *others = results = [part.result() for part in self._parts or [Moments(())]]
        if any(other.count != first.count for other in others):
            raise ValueError("The samples differ in length, so no one count fits them. Add 0 to axis=.")
        if 0 not in self._parts[0].axis:
            fields = ("mean", "variance", "min", "max")
            joined = (np.concatenate([vars(r)[name] for r in results]) for name in fields)
            first = Statistics(first.count, *(one if places is None else one[places] for one in joined))
        if not 0 <= ddof < first.count:
            raise ValueError(f"ddof={ddof!r} must be from 0 to below the count, which is {first.count:,}.")
        return replace(first, variance=first.variance * (first.count / (first.count - ddof)))


def _axes(axis: Axis, ndim: int) -> tuple[int, ...]:
    if axis is None:
        return tuple(range(ndim))
    given = [operator.index(one) for one in (axis if isinstance(axis, tuple | list) else (axis,))]
    axes = {one % ndim for one in given if -ndim <= one < ndim}
    if len(axes) < len(given):
        raise ValueError(
            f"axis={axis!r} must name different axes of {ndim}-dimensional data; 0 is the samples."
        )
    return tuple(sorted(axes))
