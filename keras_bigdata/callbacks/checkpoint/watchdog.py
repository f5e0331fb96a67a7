"""Ending a stuck process at the second SIGTERM.

Python runs a signal's handler only between two instructions of the main thread, and a stuck run is often
inside one call, waiting for a device or another process. So a thread counts the signals as they arrive.
"""

import ctypes
import os
import signal
import socket
import threading
import time
from contextlib import suppress
from typing import ClassVar

from keras_bigdata.base import forks

#: A launcher passes on a signal that its whole process group has had, so that one request comes twice.
_ECHO_S = 0.1
#: After such an echo, the step has this long to end.
_STEP_S = 10.0
#: The main thread has this long to end the process in good order.
_ORDERLY_S = 2.0


class Watchdog:
    """Make it and close it on the main thread."""

    # A process has one wakeup descriptor.
    _current: ClassVar["Watchdog | None"] = None

    def __init__(self) -> None:
        if Watchdog._current is not None:
            Watchdog._current.close()
        #: Whether the process must end without waiting for a save.
        self.expired = False
        #: Whether the step has ended, so that an echo must not cut the save short.
        self.saving = False
        self._closed = threading.Event()
        self._listening, self._telling = socket.socketpair()
        self._telling.setblocking(False)
        self._previous = signal.set_wakeup_fd(self._telling.fileno(), warn_on_full_buffer=False)
        Watchdog._current = self
        forks.after_fork(self)
        self._thread = threading.Thread(target=self._watch, name="keras_bigdata-sigterm", daemon=True)
        self._thread.start()

    def close(self) -> None:
        if Watchdog._current is self:
            Watchdog._current = None
            signal.set_wakeup_fd(self._previous)
            self._closed.set()
            self._telling.shutdown(socket.SHUT_WR)
            self._thread.join()
            self._telling.close()
            self._listening.close()

    def _after_fork(self) -> None:
        # A worker's signals are not this process's.
        if Watchdog._current is self:
            Watchdog._current = None
            signal.set_wakeup_fd(-1)

    def _watch(self) -> None:
        if not self._asked_again():
            return
        self.expired = True
        os.kill(os.getpid(), signal.SIGTERM)
        if not self._closed.wait(_ORDERLY_S):
            # signal.signal works on the main thread only.
            ctypes.pythonapi.PyOS_setsig(int(signal.SIGTERM), None)
            signal.raise_signal(signal.SIGTERM)
            os._exit(128 + signal.SIGTERM)

    def _asked_again(self) -> bool:
        """Wait for the second SIGTERM, or give False on being closed."""
        first = None
        while True:
            try:
                number = self._listening.recv(1)
            except TimeoutError:
                if not self.saving:
                    return True
                continue
            if not number or self._closed.is_set():
                return False
            if self._previous != -1:
                # An event loop learns of its signals in this way.
                with suppress(OSError):
                    os.write(self._previous, number)
            if number[0] != signal.SIGTERM:
                continue
            if first is None:
                first = time.monotonic()
            elif time.monotonic() - first > _ECHO_S:
                return True
            else:
                self._listening.settimeout(_STEP_S)
