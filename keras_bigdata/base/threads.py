"""Background threads that come when there is work and go when there is none."""

import atexit
import os
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from keras_bigdata.base.forks import after_fork

T = TypeVar("T")

_IDLE_S = 0.5
_PATIENCE_S = 5.0


def cores() -> int:
    """The cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def close_with(owner: object, workers: Any) -> weakref.finalize:
    """Call `workers.close(wait=False)` when `owner` is dropped."""

    def close(known: weakref.ref[Any]) -> None:
        if (alive := known()) is not None:
            alive.close(wait=False)

    # Weakly: a user's function may refer to the owner, which the finalizer would then keep for good.
    return weakref.finalize(owner, close, weakref.ref(workers))


class Threads:
    """Runs tasks in the order given, on up to `count` threads; with 0, at once on the caller's.

    The standard library's pool keeps idle threads for good, is dead after a fork, and holds up the
    end of the program until its whole queue is done.
    """

    def __init__(self, count: int) -> None:
        self.count = count
        self._after_fork()
        after_fork(self)
        _pools.add(self)

    def _after_fork(self) -> None:
        # Entered directly: Ctrl-C inside the condition's own __enter__ would leave it held.
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._tasks: deque[tuple[Future[Any], Callable[..., Any], tuple[Any, ...]]] = deque()
        self._threads: set[threading.Thread] = set()
        self._idle = 0
        self._closing = False

    def __reduce__(self) -> tuple[Any, ...]:
        return Threads, (self.count,)

    def submit(self, function: Callable[..., T], *args: Any) -> Future[T]:
        future: Future[T] = Future()
        if not self.count:
            _run(future, function, args, Exception)
            return future
        with self._lock:
            self._closing = False
            self._tasks.append((future, function, args))
            if len(self._tasks) > self._idle and len(self._threads) < self.count:
                work = _on_current_device(self._work)
                thread = threading.Thread(target=work, name="keras_bigdata", daemon=True)
                # In this order, a thread that could not start is not counted on.
                thread.start()
                self._threads.add(thread)
            self._changed.notify()
        return future

    def _work(self) -> None:
        while True:
            with self._lock:
                self._idle += 1
                self._changed.wait_for(lambda: self._tasks or self._closing, _IDLE_S)
                self._idle -= 1
                if not self._tasks:
                    self._threads.discard(threading.current_thread())
                    return
                task = self._tasks.popleft()
            _run(*task, BaseException)
            del task

    def close(self, *, wait: bool = True) -> None:
        """Drop the tasks that have not started and end the threads. A later task starts new ones."""
        with self._lock:
            self._closing = True
            dropped, self._tasks = self._tasks, deque()
            self._changed.notify_all()
        for future, _, _ in dropped:
            future.cancel()
        if wait:
            # A read from a dead drive cannot be interrupted, and must not hold up the caller for ever.
            self.join(_PATIENCE_S)

    def join(self, seconds: float) -> None:
        """After `close`: wait this long at most for the tasks under way."""
        with self._lock:
            threads = self._threads - {threading.current_thread()}
        deadline = time.monotonic() + seconds
        for thread in threads:
            thread.join(max(deadline - time.monotonic(), 0))


def _run(future: Future[T], function: Callable[..., T], args: Any, caught: type[BaseException]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(function(*args))
        except caught as error:
            future.set_exception(error)
            # The traceback holds this frame, which must not hold the future in turn.
            del future, function, args


_pools: weakref.WeakSet[Threads] = weakref.WeakSet()


@atexit.register
def _close_all() -> None:
    # A thread that is frozen at shutdown while it holds h5py's lock would hang the exit.
    for pool in list(_pools):
        pool.close()


def _on_current_device(function: Callable[[], None]) -> Callable[[], None]:
    """`function`, for a new thread. There torch would be on GPU 0, whichever one this rank has chosen."""
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    # Asking for the device would start CUDA in a program that has no use for it.
    if cuda is None or not cuda.is_initialized():
        return function
    device = cuda.current_device()

    def run() -> None:
        cuda.set_device(device)
        function()

    return run
