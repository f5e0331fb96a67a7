"""Fork and pickle safety for objects that hold locks or threads."""

import os
import threading
import weakref
from collections.abc import Callable
from typing import Any, Protocol


class _Resettable(Protocol):
    def _after_fork(self) -> None: ...


_registered: "weakref.WeakValueDictionary[int, _Resettable]" = weakref.WeakValueDictionary()


def after_fork(target: _Resettable) -> None:
    """Have `target._after_fork()` called in every forked child, for as long as `target` lives."""
    _registered[id(target)] = target


def _reset_all() -> None:
    for target in list(_registered.values()):
        target._after_fork()  # noqa: SLF001 - a hook that each class keeps out of its own interface


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_all)


class Lock:
    """A re-entrant lock that is free in a forked child and in a pickled copy."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        after_fork(self)

    def _after_fork(self) -> None:
        # The thread that held it does not exist in the child.
        self._lock = threading.RLock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Lock, ()

    # `with` gets the lock's own methods: Ctrl-C could strike inside a Python one, and leave it held.
    @property
    def __enter__(self) -> Callable[[], object]:
        return self._lock.__enter__

    @property
    def __exit__(self) -> Callable[..., None]:
        return self._lock.__exit__
