"""A user's np.memmap, or any view of one, read by position from the file behind it."""

import mmap
import os
from contextlib import suppress
from typing import Any

import numpy as np

from keras_bigdata.formats.container import MemoryArray, StoredArray
from keras_bigdata.formats.shard import SLAB_BYTES, Shard
from keras_bigdata.formats.sliced import SlicedShard
from keras_bigdata.formats.strided import ContiguousShard, PlainArray, read_strided
from keras_bigdata.storage.access import current_access
from keras_bigdata.storage.buffers import PAGE
from keras_bigdata.storage.local import Descriptor, LocalFile
from keras_bigdata.storage.retries import retrying
from keras_bigdata.storage.source import ByteSource


def numpy_array(array: np.ndarray) -> StoredArray:
    """A stored array for any numpy array. One in RAM, or mapped copy-on-write, is used where it is."""
    root: Any = array
    while root is not None and not isinstance(getattr(root, "base", None), mmap.mmap):
        root = getattr(root, "base", None)
    if not isinstance(root, np.memmap) or not root.filename:
        return MemoryArray("", "", np.asarray(array))
    path = os.fspath(root.filename)
    if root.mode == "c" or not array.size or not _still_at(root, path):
        return MemoryArray(path, "", np.asarray(array))
    # A view keeps its parent's `.offset`, so only the addresses say where it starts.
    offset = root.offset + array.ctypes.data - root.ctypes.data
    return _Mapped(_Pinned(path, watch=root.mode == "r" and current_access().watch), array, offset)


def _still_at(root: Any, path: str) -> bool:
    """Whether `path` is still the file that was mapped, as far as the system tells."""
    with suppress(OSError), open("/proc/self/maps", "rb") as regions:
        for line in regions:
            low, high = (int(address, 16) for address in line.split(maxsplit=1)[0].split(b"-"))
            if low <= root.ctypes.data < high and line.rstrip().endswith(b"(deleted)"):
                return False
    try:
        with open(path, "rb") as file:
            file.seek(root.offset)
            start = root.offset % mmap.ALLOCATIONGRANULARITY
            if os.fstat(file.fileno()).st_size != root.base.size():
                return False
            head = root.base[start : start + PAGE]
            return bool(file.read(len(head)) == head)
    except OSError:
        return False


class _Pinned(LocalFile):
    """Like the map, stays with its file when that is deleted, renamed or replaced."""

    def __init__(self, path: str, *, watch: bool) -> None:
        super().__init__(path, watch=watch)
        self._named = self.location
        self._pin = retrying(path, lambda: Descriptor(self._named))
        if os.path.isfile(alias := f"/dev/fd/{self._pin.number}"):
            self.location = alias

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "location": self._named, "_pin": None}


class _Mapped(StoredArray):
    def __init__(self, file: ByteSource, array: np.ndarray, offset: int) -> None:
        super().__init__(file.path, "", array.shape, array.dtype)
        self.file, self.offset, self.strides = file, offset, array.strides
        self.order = sorted(range(array.ndim), key=lambda axis: -array.strides[axis])
        self.gapless = array.transpose(self.order).flags.c_contiguous
        self.whole_rows = array.ndim > 0 and array[:1].flags.c_contiguous and array.strides[0] > 0

    def _shard(self, axis: int | None, field: tuple[str, ...]) -> Shard:
        shard: Shard
        if self.gapless:
            shard = PlainArray(self.file, "", self.shape, self.dtype, self.offset, order=self.order).shard(
                axis, field
            )
        elif self.whole_rows and axis == 0 and not field:
            shard = ContiguousShard(self.file, self.shape, self.dtype, self.offset, self.strides[0])
        else:
            shard = SlicedShard(self, self, axis, field)
            shard.source = self.file
            if axis is not None and abs(self.strides[axis]) < min(PAGE, max(map(abs, self.strides))):
                shard.block_rows = max(1, min(len(shard), SLAB_BYTES // shard.row_bytes))
        shard.cacheable = self.file.version is not None
        return shard

    def __getitem__(self, index: Any) -> np.ndarray:
        parts = index if isinstance(index, tuple) else (index,)
        parts += (slice(None),) * (len(self.shape) - len(parts))
        box = tuple(range(size)[part] for size, part in zip(self.shape, parts, strict=True))
        out = np.empty(tuple(map(len, box)), self.dtype)
        if out.size:
            read_strided(self.file, self.offset, self.strides, self.dtype, box, out, free_gap=8 * PAGE)
        return out
