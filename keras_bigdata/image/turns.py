"""Batch numbers for a flow that a pool of threads indexes, as Keras's does for a wrapper with `workers`."""

import threading
from collections import Counter

from keras_bigdata.image.rng import State


class Turns:
    """Numbers a batch by its index and by how often that was asked for.

    Threads reach an image flow and its mask flow in different orders, so a running count would give the
    two different seeds. For whole passes in order, both ways of counting agree.
    """

    def __init__(self) -> None:
        self._maker = threading.get_ident()
        self._visits: Counter[int] = Counter()
        #: The dice after drawing the first order, from which batch number 0 goes on.
        self.opening: State | None = None

    def is_pooled(self) -> bool:
        thread = threading.current_thread()
        # tf.data calls one at a time, on threads that Python did not start.
        foreign = type(thread).__name__ == "_DummyThread"
        return not (foreign or thread.ident == self._maker or thread is threading.main_thread())

    def take(self, index: int, length: int) -> int:
        self._visits[index] += 1
        return (self._visits[index] - 1) * length + index
