"""How much has been read, and where the time went."""

import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any


@dataclass
class InputStats:
    """Running totals over the batches handed out. Times of work are summed over all workers."""

    samples: int = 0
    bytes_read: int = 0
    wait_s: float = 0.0
    read_s: float = 0.0
    decode_s: float = 0.0
    transform_s: float = 0.0

    def add(self, other: "InputStats") -> None:
        for name, amount in vars(other).items():
            vars(self)[name] += amount


class IOStats(threading.local):
    """The totals of one thread, which the byte sources keep up to date."""

    bytes_read = 0
    read_s = 0.0
    #: Time spent waiting for another thread's read.
    idle_s = 0.0


_io_stats = IOStats()


def io_stats() -> IOStats:
    """The running totals of the calling thread."""
    return _io_stats


@contextmanager
def counting_reads(stats: InputStats, lock: AbstractContextManager[Any]) -> Iterator[None]:
    """Add the work inside to `stats`: as reading or, for the time not spent on the disk, as decoding."""
    totals, began = io_stats(), time.perf_counter()
    size, read_s, idle_s = totals.bytes_read, totals.read_s, totals.idle_s
    yield
    read_s, busy_s = totals.read_s - read_s, time.perf_counter() - began - (totals.idle_s - idle_s)
    with lock:
        stats.bytes_read += totals.bytes_read - size
        stats.read_s += read_s
        stats.decode_s += max(busy_s - read_s, 0)
