"""Holding SIGTERM back until the step is over and saved."""

import os
import signal
import sys
import threading
from contextlib import suppress
from types import FrameType
from typing import NoReturn

from keras_bigdata.callbacks.checkpoint.watchdog import Watchdog
from keras_bigdata.training.call import Call
from keras_bigdata.training.keras_link import is_running


class Sigterm:
    """Notes the signal while `call` runs, and passes it on to the handler that was there before.

    A second signal ends the process with no save.
    """

    def __init__(self, call: Call) -> None:
        self.pending = False
        self._call = call
        self._process = os.getpid()
        self._previous = signal.getsignal(signal.SIGTERM) or signal.SIG_DFL
        self._watchdog: Watchdog | None = None
        if _on_main_thread() and self._previous != signal.SIG_IGN:
            self._watchdog = Watchdog()
            signal.signal(signal.SIGTERM, self._note)
            call.at_exit.append(self._stand_down)

    def note_saving(self) -> None:
        if self._watchdog is not None:
            self._watchdog.saving = True

    def _note(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() == self._process and is_running(self._call):
            self.pending = True
            if self._watchdog is not None and self._watchdog.expired:
                self.end_process()
        else:
            self.pending = False
            self._stand_down()
            self._pass_on()

    def _stand_down(self) -> None:
        if _on_main_thread():
            if signal.getsignal(signal.SIGTERM) == self._note:
                signal.signal(signal.SIGTERM, self._previous)
            if self._watchdog is not None:
                self._watchdog.close()
            if self.pending:
                self.end_process()

    def _pass_on(self) -> None:
        if callable(self._previous):
            self._previous(signal.SIGTERM, None)
        elif _on_main_thread():
            signal.signal(signal.SIGTERM, self._previous)
            signal.raise_signal(signal.SIGTERM)

    def end_process(self) -> NoReturn:
        self.pending = False
        self._call.exit()
        # The signal may have come in the middle of a print.
        with suppress(RuntimeError):
            sys.stdout.flush()
        self._pass_on()
        # A container's first process survives the signal, as does one whose own handler returns.
        raise SystemExit(128 + signal.SIGTERM)


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
