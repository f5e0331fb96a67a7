"""Decoded blocks, kept while they fit."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from keras_bigdata.base.forks import after_fork

_ENTRY_BYTES = 400  # the key, the array's header and the link in the list


class BlockCache:
    """Keeps the most recently used arrays within `capacity` bytes. Each is loaded by one thread."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._blocks: OrderedDict[Hashable, tuple[np.ndarray, int]] = OrderedDict()
        self._after_fork()
        after_fork(self)

    def _after_fork(self) -> None:
        self._lock = threading.Lock()
        self._loading: dict[Hashable, threading.Lock] = {}
        self.size = sum(size for _, size in self._blocks.values())

    def __reduce__(self) -> tuple[Any, ...]:
        return BlockCache, (self.capacity,)

    def get(self, key: Hashable, load: Callable[[], np.ndarray]) -> np.ndarray:
        """The block under `key`, which callers must not change."""
        with self._lock:
            if key in self._blocks:
                self._blocks.move_to_end(key)
                return self._blocks[key][0]
            turn = self._loading.setdefault(key, threading.Lock())
        with turn:
            try:
                if (entry := self._blocks.get(key)) is not None:
                    return entry[0]
                block = load()
                self.put(key, block)
                return block
            finally:
                self._loading.pop(key, None)

    def find(self, key: Hashable) -> np.ndarray | None:
        """The block under `key`, if it is here."""
        with self._lock:
            if key not in self._blocks:
                return None
            self._blocks.move_to_end(key)
            return self._blocks[key][0]

    def put(self, key: Hashable, block: np.ndarray) -> None:
        size = block.nbytes + _ENTRY_BYTES
        if block.dtype == object:
            size += sum(item.__sizeof__() + getattr(item, "nbytes", 0) for item in block.flat)
        with self._lock:
            if key not in self._blocks and size <= self.capacity:
                self._blocks[key] = block, size
                self.size += size
                self._shrink()

    def resize(self, capacity: int) -> None:
        with self._lock:
            self.capacity = capacity
            self._shrink()

    def _shrink(self) -> None:
        while self._blocks and self.size > self.capacity:
            self.size -= self._blocks.popitem(last=False)[1][1]

    def clear(self) -> None:
        with self._lock:
            self._blocks.clear()
            self.size = 0


#: For reads that come to each block once.
NO_CACHE = BlockCache(0)
