"""The program that a worker process runs: load the function, then answer calls until the pipe closes."""

import functools
import io
import os
import pickle
import queue
import random
import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from keras_bigdata.workers import messages
from keras_bigdata.workers.shared_memory import MAX_SEGMENTS, Lease, Place, Segment, lease_of


class _Server:
    def __init__(self, requests: io.FileIO, replies: io.FileIO, memory: int) -> None:
        self._replies = replies
        self._inbox: queue.SimpleQueue[bytearray] = queue.SimpleQueue()
        # Mappings are kept because a fresh one takes a fault for every page.
        self._segment = functools.lru_cache(MAX_SEGMENTS)(functools.partial(Segment, memory))
        self._leases: weakref.WeakSet[Lease] = weakref.WeakSet()
        threading.Thread(target=self._listen, args=(requests,), daemon=True).start()

    def _listen(self, requests: io.FileIO) -> None:
        """The pipe closes however the parent ends, and this thread sees it even in the middle of a call."""
        try:
            while True:
                self._inbox.put(messages.receive(requests))
        finally:
            os._exit(0)

    def _receive(self) -> Any:
        return pickle.loads(self._inbox.get())

    def _send(self, *message: object) -> None:
        try:
            messages.send(self._replies, message)
        except OSError:
            os._exit(0)

    def serve(self) -> None:
        sys.argv[:], pickled = self._receive()
        self._send("ready")
        function = None
        while True:
            request = self._inbox.get()
            try:
                function = _load(pickled) if function is None else function
                kind, outcome = "result", self._pack(function(*self._unpack(*pickle.loads(request))))
            except BaseException as error:
                kind, outcome = "error", messages.dump_error(error)
            for stream in (sys.stdout, sys.stderr):
                with suppress(Exception):
                    stream.flush()
            # The function may have kept an input, to mix it into the next batch: that must not be recycled.
            self._send(kind, outcome, [lease.segment.offset for lease in self._leases])
            del outcome

    def _array(self, place: Place) -> np.ndarray:
        lease = Lease(self._segment(place.offset, place.size))
        self._leases.add(lease)
        return lease.array(place.shape, place.dtype, place.start, place.strides)

    def _unpack(self, skeleton: bytes, parts: list[Any]) -> Any:
        arrays = [self._array(part) if isinstance(part, Place) else part for part in parts]
        return messages.put_together(skeleton, arrays)

    def _pack(self, result: object) -> tuple:
        skeleton, arrays = messages.take_apart(result)
        parts: list[Any] = [
            lease.place(array) if (lease := lease_of(array)) and lease in self._leases else array
            for array in arrays
        ]
        private = [i for i, part in enumerate(parts) if not isinstance(part, Place)]
        if private:
            self._send("room", [arrays[i].nbytes for i in private])
            for i, room in zip(private, self._receive(), strict=True):
                if room is not None:
                    parts[i] = Place(room[0], room[1], 0, arrays[i].shape, None, arrays[i].dtype)
                    self._array(parts[i])[...] = arrays[i]
        return skeleton, parts


def _load(pickled: bytes) -> Callable[..., Any]:
    try:
        function = pickle.loads(pickled)
    except Exception as error:
        raise RuntimeError(
            f"A worker process could not load your function ({type(error).__name__}: {error}). The modules "
            "that it uses must be importable in a fresh Python. Or use threads: use_multiprocessing=False."
        ) from error
    # Loading may have imported a module that seeds these, alike in every worker.
    random.seed()
    np.random.seed()
    return function


def main(memory: int, output: int) -> None:
    """Serve on standard input and output. `memory` is the shared file, `output` where prints should go."""
    requests, replies = io.FileIO(os.dup(0), "r"), io.FileIO(os.dup(1), "w")
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    sys.stdout.flush()
    os.dup2(output, 1)
    if hasattr(os, "register_at_fork"):
        # A child of the user's function that held this pipe would hide the worker's death.
        os.register_at_fork(after_in_child=replies.close)
    server = _Server(requests, replies, memory)
    replies.write(messages.GREETING)
    server.serve()
