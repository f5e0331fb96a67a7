"""Where random numbers come from.

A seed gives a private `RandomState`, so the caller's `np.random` is never left reseeded. User code can only
draw from `np.random`, so the private state is lent to it for as long as that code runs.
"""

import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from keras_bigdata.base.forks import Lock

Rng = Any  # a RandomState, or the np.random module, which has the same methods
State = Any  # what get_state() gives

_thread = threading.local()
_lending = Lock()


def current() -> Rng:
    """What a draw without a seed uses on this thread."""
    return getattr(_thread, "rng", np.random)


def scratch() -> Rng:
    """This thread's spare generator: seeding one takes 3 µs, and making one 150."""
    if not hasattr(_thread, "scratch"):
        _thread.scratch = np.random.RandomState(0)
    return _thread.scratch


@contextmanager
def using(rng: Rng) -> Iterator[None]:
    before = current()
    _thread.rng = rng
    try:
        yield
    finally:
        _thread.rng = before


@contextmanager
def lent(rng: Rng) -> Iterator[None]:
    """Make `np.random` go on from where `rng` stands, then advance `rng` and put `np.random` back."""
    if rng is np.random:
        yield
        return
    with _lending, using(np.random):
        theirs = np.random.get_state()
        np.random.set_state(rng.get_state())
        try:
            yield
        finally:
            rng.set_state(np.random.get_state())
            np.random.set_state(theirs)


def same(one: State, other: State) -> bool:
    return one[2:] == other[2:] and np.array_equal(one[1], other[1])


class BatchNumbering:
    """Numbers a batch by its index and by how often that was asked for.

    Threads reach an image flow and its mask flow in different orders, so a running count would give the
    two different seeds. For whole passes in order, both ways of counting agree.
    """

    def __init__(self) -> None:
        self._maker = threading.get_ident()
        self._visits: Counter[int] = Counter()
        #: The random state after drawing the first order, from which batch number 0 goes on.
        self.opening: State | None = None

    def is_pooled(self) -> bool:
        thread = threading.current_thread()
        # tf.data calls one at a time, on threads that Python did not start.
        foreign = type(thread).__name__ == "_DummyThread"
        return not (foreign or thread.ident == self._maker or thread is threading.main_thread())

    def take(self, index: int, length: int) -> int:
        self._visits[index] += 1
        return (self._visits[index] - 1) * length + index
