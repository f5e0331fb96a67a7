"""How much each thread has read, and how long that took."""

import threading


class Tally(threading.local):
    bytes_read = 0
    read_s = 0.0
    #: Time spent waiting for another thread's read.
    idle_s = 0.0


_tally = Tally()


def tally() -> Tally:
    """The running totals of the calling thread."""
    return _tally
