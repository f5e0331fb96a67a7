"""Virtual datasets, put together from their sources by us.

HDF5 gives the fill value, and no error, for a source that it fails to open, even for want of a descriptor.
"""

import math
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from keras_bigdata.base.errors import DataError
from keras_bigdata.formats.hdf5.handles import beside, opened, turn
from keras_bigdata.formats.hdf5.metadata import stream_of
from keras_bigdata.storage.remote.redaction import is_url
from keras_bigdata.storage.retries import retrying
from keras_bigdata.storage.source import ByteSource

#: The indices selected along each axis. HDF5 pairs the elements of two selections in C order.
Selection = tuple[range | np.ndarray, ...]


@dataclass
class _Part:
    target: Selection
    source: Any
    selection: Selection


class Virtual:
    """A virtual dataset that can be sliced. `open_source(path, key)` gives the stored array of one source."""

    def __init__(
        self, file: ByteSource, name: str, label: str, open_source: Callable[[str, str], Any]
    ) -> None:
        self.label = label
        with opened(file, label):
            self.shape, self.dtype, self.fill, mappings = retrying(
                file.path, lambda: _describe(file, name, label)
            )
        self.parts: list[_Part] = []
        #: The chunks of the first source, where it lies in the dataset unturned.
        self.chunks: tuple[int, ...] | None = None
        with opened(file, label):
            self._map(file, mappings, open_source)
        self._spans = np.array(
            [[(axis[0], axis[-1] + 1) for axis in part.target] for part in self.parts], np.int64
        ).reshape(len(self.parts), len(self.shape), 2)

    def _map(self, file: ByteSource, mappings: list[Any], open_source: Callable[[str, str], Any]) -> None:
        for space, file_name, key, source_space in mappings:
            for target, names in self._expanded(space, file_name, key):
                path = (
                    file.location if names[0] == "." else beside(file.location, names[0], "HDF5_VDS_PREFIX")
                )
                if path is None:
                    raise DataError(
                        f"{self.label} is a virtual dataset whose source file {names[0]} is missing, so its rows "
                        f"would read as zeros. Put that file in {os.path.dirname(file.location)}."
                    )
                self._add(target, open_source(path, names[1]), source_space)

    @property
    def unmapped(self) -> int:
        """How many values have no source, at least."""
        return max(0, math.prod(self.shape) - sum(_size(part.target) for part in self.parts))

    def _expanded(self, space: Any, *names: str) -> Iterator[tuple[Selection, list[str]]]:
        """A mapping whose names hold "%b" stands for one source for each block of its unlimited axis."""
        target = self._selection(space, self.shape)
        axis = _unlimited_axis(space)
        numbered = axis is not None and any("%b" in name.replace("%%", "") for name in names)
        targets = [target]
        if numbered:
            size = space.get_regular_hyperslab()[3][axis]
            targets = [
                _with(target, axis, target[axis][at : at + size]) for at in range(0, len(target[axis]), size)
            ]
        for number, part in enumerate(targets):
            if _size(part):
                yield part, [_numbered(name, number) for name in names]

    def _add(self, target: Selection, stored_array: Any, space: Any) -> None:
        selection = self._selection(space, stored_array.shape)
        if (axis := _unlimited_axis(space)) is not None and _size(selection) > _size(target):
            selection = _with(
                selection, axis, selection[axis][: len(selection[axis]) * _size(target) // _size(selection)]
            )
        if (
            _size(selection) != _size(target)
            or len(selection) != len(stored_array.shape)
            or any(axis[-1] >= size for axis, size in zip(selection, stored_array.shape, strict=True))
        ):
            raise DataError(
                f"{self.label} is a virtual dataset that does not fit its source {stored_array.label}, of shape "
                f"{stored_array.shape}. Restore that source, or make the virtual dataset again."
            )
        if not self.parts and stored_array.chunks and list(map(len, target)) == list(map(len, selection)):
            self.chunks = stored_array.chunks
        self.parts.append(_Part(target, stored_array.sliceable(), selection))

    def _selection(self, space: Any, shape: tuple[int, ...]) -> Selection:
        from h5py import h5s

        if space.get_select_type() == h5s.SEL_ALL:
            return tuple(map(range, shape))
        if space.get_select_type() == h5s.SEL_NONE:
            return tuple(range(0) for _ in shape)
        if space.is_regular_hyperslab():
            return tuple(_indices(*axis) for axis in zip(*space.get_regular_hyperslab(), shape, strict=False))
        boxes = space.get_select_hyper_blocklist().astype(np.int64)
        selection = tuple(
            np.unique(np.concatenate([np.arange(low, high + 1) for low, high in boxes[:, :, axis]]))
            for axis in range(boxes.shape[2])
        )
        if _size(selection) != space.get_select_npoints():
            raise DataError(
                f"{self.label} is a virtual dataset with a selection that is not a grid. Open its source "
                "files, or copy it to a plain dataset with h5py."
            )
        return selection

    def __getitem__(self, index: slice | tuple[slice, ...]) -> np.ndarray:
        slices = index if isinstance(index, tuple) else (index,)
        slices += (slice(None),) * (len(self.shape) - len(slices))
        box = np.array(
            [part.indices(size)[:2] for part, size in zip(slices, self.shape, strict=True)]
        ).reshape(-1, 2)
        out = np.full(box[:, 1] - box[:, 0], self.fill, self.dtype)
        touched = ((self._spans[..., 0] < box[:, 1]) & (self._spans[..., 1] > box[:, 0])).all(axis=1)
        for number in np.flatnonzero(touched):
            _copy(self.parts[number], box.tolist(), out)
        return out[tuple(slice(None, None, part.step) for part in slices)]


def _copy(part: _Part, box: list[list[int]], out: np.ndarray) -> None:
    """Put what `part` holds of `box` in `out`."""
    cuts = [
        slice(_rank(axis, low), _rank(axis, high)) for axis, (low, high) in zip(part.target, box, strict=True)
    ]
    target = tuple(axis[cut] for axis, cut in zip(part.target, cuts, strict=True))
    if not _size(target):
        return
    long = [(len(axis), cut) for axis, cut in zip(part.target, cuts, strict=True) if len(axis) > 1]
    if [size for size, _ in long] == [len(axis) for axis in part.selection if len(axis) > 1]:
        chosen = iter(cut for _, cut in long)
        values = _read(
            part.source, tuple(axis[next(chosen)] if len(axis) > 1 else axis for axis in part.selection)
        )
    else:
        # The mapping reshapes, so read whole slices of the source that cover the wanted run of elements.
        rows, per_row = cuts[0], _size(part.target[1:])
        per_slice = _size(part.selection[1:])
        first, end = rows.start * per_row // per_slice, -(-rows.stop * per_row // per_slice)
        values = _read(part.source, _with(part.selection, 0, part.selection[0][first:end])).reshape(-1)
        values = values[rows.start * per_row - first * per_slice :][: len(target[0]) * per_row]
        values = values.reshape(-1, *map(len, part.target[1:]))[(slice(None), *cuts[1:])]
    values = _converted(values, out.dtype)
    out[_index(target, [low for low, _ in box])] = values.reshape(tuple(map(len, target)))


def _converted(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """`values` as HDF5 converts them: it clamps a number that numpy would wrap round, and pairs fields by name."""
    from h5py import h5t

    if values.dtype == dtype or dtype.hasobject or not {values.dtype.kind, dtype.kind} <= set("iufV"):
        return values
    size = values.size * max(values.itemsize, dtype.itemsize)
    room, background = np.zeros(size, np.uint8), np.zeros(size, np.uint8)
    room[: values.nbytes].view(values.dtype)[:] = values.reshape(-1)
    with turn():
        h5t.convert(h5t.py_create(values.dtype), h5t.py_create(dtype), values.size, room, background)
    return room[: values.size * dtype.itemsize].view(dtype)


def _read(source: Any, selection: Selection) -> np.ndarray:
    values = np.asarray(source[tuple(slice(int(axis[0]), int(axis[-1]) + 1) for axis in selection)])
    return values[_index(selection, [axis[0] for axis in selection])]


def _index(selection: Selection, origin: list[int]) -> tuple[Any, ...]:
    pairs = list(zip(selection, origin, strict=True))
    slices = [
        slice(axis[0] - low, axis[-1] + 1 - low, axis.step) for axis, low in pairs if isinstance(axis, range)
    ]
    return (
        tuple(slices)
        if len(slices) == len(pairs)
        else np.ix_(*(np.asarray(axis) - low for axis, low in pairs))
    )


def _rank(indices: range | np.ndarray, value: int) -> int:
    """How many of `indices` are below `value`."""
    if isinstance(indices, range):
        return len(range(indices.start, min(indices.stop, value), indices.step))
    return int(np.searchsorted(indices, value))


def _indices(start: int, stride: int, count: int, block: int, size: int) -> range | np.ndarray:
    from h5py.h5s import UNLIMITED

    stop = size if UNLIMITED in (count, block) else start + (count - 1) * stride + block
    if count == 1 or stride == block:
        return range(start, stop)
    if block == 1:
        return range(start, stop, stride)
    indices = (np.arange(start, stop, stride)[:, None] + np.arange(block)).ravel()
    return indices[indices < stop]


def _unlimited_axis(space: Any) -> Any:
    from h5py import h5s

    if space.get_select_type() != h5s.SEL_HYPERSLABS or not space.is_regular_hyperslab():
        return None
    pairs = zip(*space.get_regular_hyperslab()[2:], strict=True)
    return next((axis for axis, pair in enumerate(pairs) if h5s.UNLIMITED in pair), None)


def _numbered(name: str, number: int) -> str:
    return re.sub("%[%b]", lambda match: "%" if match[0] == "%%" else str(number), name)


def _with(selection: Selection, axis: int, indices: range | np.ndarray) -> Selection:
    return (*selection[:axis], indices, *selection[axis + 1 :])


def _size(selection: Selection) -> int:
    return math.prod(map(len, selection))


def _describe(source: ByteSource, name: str, label: str) -> tuple[tuple[int, ...], np.dtype, Any, list[Any]]:
    import h5py

    # By name, since HDF5 opens the sources to find the size of an unlimited dataset. The stdio driver keeps
    # this handle apart from any of the user's.
    remote = is_url(source.location)
    by_name = partial(h5py.File, source.location, "r", driver="stdio", locking=False)
    with h5py.File(stream_of(source), "r") if remote else by_name() as file:
        dataset = file[name]
        if remote and _is_unlimited(dataset.id.get_create_plist()):
            raise DataError(
                f"{label} is a virtual dataset of unlimited size, which HDF5 can measure only on a drive. Open its "
                "source files instead, with a glob."
            )
        has_fill = dataset.id.get_create_plist().fill_value_defined() != h5py.h5d.FILL_VALUE_UNDEFINED
        fill = dataset.fillvalue if has_fill else np.zeros((), dataset.dtype)
        return dataset.shape, dataset.dtype, fill, dataset.virtual_sources()


def _is_unlimited(options: Any) -> bool:
    import h5py

    spaces = map(options.get_virtual_vspace, range(options.get_virtual_count()))
    slabs = (each for each in spaces if each.get_select_type() == h5py.h5s.SEL_HYPERSLABS)
    return any(
        h5py.h5s.UNLIMITED in part
        for each in slabs
        if each.is_regular_hyperslab()
        for part in each.get_regular_hyperslab()
    )
