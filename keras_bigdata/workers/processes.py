"""Worker processes for functions that hold the GIL.

cloudpickle carries the function, but the processes are plain `subprocess` children and not loky's. In loky
one killed worker breaks the whole executor, its resource trackers outlive the pool, results are pickled
through a pipe, and like all of `multiprocessing` it cannot start inside a daemonic DataLoader worker.
A fresh interpreter also copies no lock from JAX's or TensorFlow's threads, and never runs `__main__` again.
"""

import math
import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import numpy as np

from keras_bigdata.workers import messages
from keras_bigdata.workers.shared_memory import Arena, Lease, Place, lease_of

_PROGRAM = (
    f"import sys; sys.path[:] = sys.argv[3:]; from {__package__}.worker import main; "
    "main(int(sys.argv[1]), int(sys.argv[2]))"
)
# A worker whose function imports a framework must not claim the GPU's memory from the trainer.
_ENVIRONMENT = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "TF_FORCE_GPU_ALLOW_GROWTH": "true"}
_CLOSED = "The worker processes have been closed."

# Held while pipes are made and across a fork, so that the child knows of every pipe that it must close.
_starting = threading.RLock()
_pools: weakref.WeakSet["_Pool"] = weakref.WeakSet()


class WorkerDied(RuntimeError):
    """A worker process ended in the middle of a call. Shared arguments may be half changed."""


class _Worker:
    """One process and its two pipes."""

    def __init__(self, memory: int | None) -> None:
        self.talking = threading.RLock()
        self.greeted = False
        self.kept: dict[int, Lease] = {}
        inherited = [] if memory is None else [memory]
        output = 2
        with ExitStack() as stack:
            if os.name == "posix":
                with suppress(OSError):
                    output = os.dup(1)
                    stack.callback(os.close, output)
                    inherited.append(output)
            path = [*map(str, sys.path), str(Path(__file__).parents[2])]
            self.process: Any = subprocess.Popen(
                [sys.executable, "-c", _PROGRAM, str(-1 if memory is None else memory), str(output), *path],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                pass_fds=inherited,
                env={**_ENVIRONMENT, **os.environ},
                # Ctrl-C is for the parent alone, which may well catch it and go on.
                start_new_session=True,
                creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
            )

    def ask(self, message: object) -> Any:
        messages.send(self.process.stdin, message)
        return pickle.loads(messages.receive(self.process.stdout))

    def greet(self, function: bytes) -> None:
        while not (line := self.process.stdout.readline()).endswith(messages.GREETING):
            if not line:
                raise EOFError
        self.ask((sys.argv, function))
        self.greeted = True

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()
        # Whoever is talking to it now meets the end of the pipe, and lets go.
        with self.talking:
            self.close_pipes()
            self.kept = {}

    def close_pipes(self) -> None:
        self.process.stdin.close()
        self.process.stdout.close()

    def cause_of_death(self) -> str:
        # Its pipe closes a moment before its exit code can be had.
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(1)
        code = self.process.returncode
        if code is None or code >= 0:
            return "closed its pipe" if code is None else f"exited with code {code}"
        name = next((known.name for known in signal.Signals if known == -code), f"signal {-code}")
        hint = ", as happens when memory runs out" if name == "SIGKILL" else ""
        return f"was killed by {name}{hint}"


class _Pool:
    """All that a pool must give back. It does not refer to the pool, so a finalizer can hold it."""

    def __init__(self, count: int) -> None:
        self.arena = Arena(spare=2 * count + 2)
        self.closed = False
        self.workers: list[_Worker | None] = [None] * count
        self.free: queue.SimpleQueue[int] = queue.SimpleQueue()
        for slot in range(count):
            self.free.put(slot)

    def worker(self, slot: int) -> _Worker:
        """The living worker of a slot. All slots are filled at once, so that their starts overlap."""
        worker = self.workers[slot]
        if worker is not None and worker.process.poll() is not None:
            worker.stop()
            self.workers[slot] = worker = None
        if worker is None:
            with _starting:
                for vacant, other in enumerate(self.workers):
                    if other is None and not self.closed:
                        self.workers[vacant] = _Worker(self.arena.descriptor)
                worker = self.workers[slot]
        if worker is None or self.closed:
            raise RuntimeError(_CLOSED)
        return worker

    def close(self) -> None:
        with _starting:
            self.closed = True
            workers, self.workers = self.workers, [None] * len(self.workers)
        for worker in filter(None, workers):
            worker.stop()
        self.arena.close()

    def abandon(self) -> None:
        """After a fork: let go of what is the parent's, and harm none of it."""
        self.closed = True
        for worker in filter(None, self.workers):
            worker.close_pipes()
            worker.process.returncode = 0
        self.workers = []
        self.arena.abandon()


def _after_fork() -> None:
    _starting.release()
    for pool in list(_pools):
        pool.abandon()
    _pools.clear()


def _close(pool: _Pool) -> None:
    if pool in _pools:
        pool.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_starting.acquire, after_in_parent=_starting.release, after_in_child=_after_fork
    )


class Processes:
    """Runs `function` in `count` processes, which start at the first call and stay until `close`.

    A copy made by a fork or by pickling starts processes of its own.
    """

    def __init__(self, function: Callable[..., Any], count: int) -> None:
        if count < 1:
            raise ValueError(f"A pool needs at least one process, not {count}.")
        self.count = count
        self._function = messages.dump_function(function)
        self._closed = False
        self._pool: _Pool | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_pool": None}

    def _started(self) -> _Pool:
        with _starting:
            if self._closed:
                raise RuntimeError(_CLOSED)
            if self._pool is None or self._pool.closed:
                self._pool = _Pool(self.count)
                _pools.add(self._pool)
                weakref.finalize(self, _close, self._pool)
            return self._pool

    def empty(self, shape: int | tuple[int, ...], dtype: Any) -> np.ndarray:
        """An array that reaches a worker with no copy, if it is large and there is shared memory for it."""
        dtype = np.dtype(dtype)
        size = math.prod(shape if isinstance(shape, tuple | list) else (shape,)) * dtype.itemsize
        shared = size >= messages.SHARED_FROM and not dtype.hasobject
        lease = self._started().arena.lease(int(size)) if shared else None
        return np.empty(shape, dtype) if lease is None else lease.array(shape, dtype)

    def call(self, *args: Any) -> Any:
        """`function(*args)` from the next free worker. Many threads may call at once."""
        pool = self._started()
        leases: dict[int, Lease] = {}
        skeleton, arrays = messages.take_apart(args)
        request = skeleton, [_share(array, pool.arena, leases) for array in arrays]
        slot = pool.free.get()
        try:
            kind, outcome = self._converse(pool, pool.worker(slot), request, leases)
        finally:
            pool.free.put(slot)
        if kind == "error":
            raise messages.load_error(*outcome)
        skeleton, parts = outcome
        return messages.put_together(skeleton, [_array(part, leases) for part in parts])

    def _converse(
        self, pool: _Pool, worker: _Worker, request: object, leases: dict[int, Lease]
    ) -> tuple[str, Any]:
        with worker.talking:
            try:
                if not worker.greeted:
                    worker.greet(self._function)
                leases.update(worker.kept)
                reply = worker.ask(request)
                if reply[0] == "room":
                    reply = worker.ask([_room(size, pool.arena, leases) for size in reply[1]])
            except BaseException as error:
                cut_off = isinstance(error, EOFError | OSError)
                cause = worker.cause_of_death() if cut_off else ""
                # An interrupted worker would answer the wrong call, and write to memory that is recycled.
                worker.stop()
                if pool.closed and isinstance(error, Exception):
                    raise RuntimeError(_CLOSED) from None
                if cut_off:
                    raise WorkerDied(f"Worker process {worker.process.pid} {cause}.") from None
                raise
            kind, outcome, kept = reply
            worker.kept = {offset: leases[offset] for offset in kept}
            return kind, outcome

    def close(self) -> None:
        """End the processes for good. Calls under way raise; arrays that were handed out stay valid."""
        with _starting:
            self._closed = True
        if self._pool is not None:
            _close(self._pool)


def _share(array: np.ndarray, arena: Arena, leases: dict[int, Lease]) -> Place | np.ndarray:
    """The place of an array in shared memory, to which it is copied if need be; itself if there is none."""
    lease = lease_of(array)
    if lease is None or not arena.holds(lease):
        if (lease := arena.lease(array.nbytes)) is None:
            return array
        original, array = array, lease.array(array.shape, array.dtype)
        array[...] = original
    leases[lease.segment.offset] = lease
    return lease.place(array)


def _room(size: int, arena: Arena, leases: dict[int, Lease]) -> tuple[int, int] | None:
    if (lease := arena.lease(size)) is None:
        return None
    leases[lease.segment.offset] = lease
    return lease.segment.offset, lease.segment.size


def _array(part: Place | np.ndarray, leases: dict[int, Lease]) -> np.ndarray:
    if isinstance(part, Place):
        return leases[part.offset].array(part.shape, part.dtype, part.start, part.strides)
    return part
