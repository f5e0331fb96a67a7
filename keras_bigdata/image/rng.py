"""Where random numbers come from.

A seed gives a private `RandomState`, so the caller's `np.random` is never left reseeded. User code can only
draw from `np.random`, so the private state is lent to it for as long as that code runs.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from keras_bigdata.base.forks import Lock

Dice = Any  # a RandomState, or the np.random module, which has the same methods
State = Any  # what get_state() gives

_thread = threading.local()
_lending = Lock()


def current() -> Dice:
    """What a draw without a seed uses on this thread."""
    return getattr(_thread, "dice", np.random)


def scratch() -> Dice:
    """This thread's spare generator: seeding one takes 3 µs, and making one 150."""
    if not hasattr(_thread, "scratch"):
        _thread.scratch = np.random.RandomState(0)
    return _thread.scratch


@contextmanager
def using(dice: Dice) -> Iterator[None]:
    before = current()
    _thread.dice = dice
    try:
        yield
    finally:
        _thread.dice = before


@contextmanager
def lent(dice: Dice) -> Iterator[None]:
    """Make `np.random` go on from where `dice` stands, then advance `dice` and put `np.random` back."""
    if dice is np.random:
        yield
        return
    with _lending, using(np.random):
        theirs = np.random.get_state()
        np.random.set_state(dice.get_state())
        try:
            yield
        finally:
            dice.set_state(np.random.get_state())
            np.random.set_state(theirs)


def same(one: State, other: State) -> bool:
    return one[2:] == other[2:] and np.array_equal(one[1], other[1])
