"""How files are reached: the options that hold for every file that an array opens, now or later."""

import os
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from keras_bigdata.base.arguments import parse_bytes
from keras_bigdata.storage.disk_cache import DiskCache


@dataclass(frozen=True)
class Access:
    """Code that opens files after `open_array` has returned keeps `current_access()`, and applies it again."""

    watch: bool = True
    cache: DiskCache | None = None
    storage_options: Mapping[str, Any] = field(default_factory=dict, repr=False)
    #: Whether each file is opened for one sample and then dropped.
    briefly: bool = False

    @contextmanager
    def applied(self) -> Iterator[None]:
        """These options hold for each file that the block opens, those that other files link to included."""
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)


_DEFAULT = Access()
_current = ContextVar("access", default=_DEFAULT)


def current_access() -> Access:
    return _current.get()


def accessing(
    watch: bool = True,
    cache: str | os.PathLike[str] | None = None,
    cache_size: int | str | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> AbstractContextManager[None]:
    """Apply the user's options of these names. Those left at their defaults stay as they are."""
    outer = current_access()
    if cache is None and cache_size is not None:
        raise ValueError("cache_size= bounds the folder that cache= names. Give that folder too.")
    if not isinstance(storage_options, Mapping | None):
        raise TypeError(f"storage_options must be a dict, not a {type(storage_options).__name__}.")
    size = None if cache_size is None else parse_bytes(cache_size, "cache_size")
    return Access(
        bool(watch) and outer.watch,
        outer.cache if cache is None else DiskCache.at(cache, size),
        outer.storage_options if storage_options is None else dict(storage_options),
    ).applied()
