"""Reading big rows past the page cache, which is several times faster when they are not in it."""

import errno
import os
import time

import numpy as np

from keras_bigdata.storage.buffers import PAGE, aligned
from keras_bigdata.storage.descriptors import Descriptor
from keras_bigdata.storage.local import File

_BOUNCE_BYTES = 2 << 20
_TRIAL_BYTES = 256 << 20
_FAST_BYTES_PER_S = 500e6


class BigReader:
    """Reads ranges of a megabyte or more from data of `total` bytes.

    A direct read leaves nothing in the page cache for the next pass. So it is used where the data
    would not fit there anyway, or where the disk proves so fast that it hardly matters.
    """

    def __init__(self, total: int) -> None:
        self._possible = hasattr(os, "O_DIRECT") and hasattr(os, "RWF_NOWAIT")
        self._cacheable = (
            self._possible and total < os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2
        )
        self._bytes = 0
        self._seconds = 0.0

    def read(self, file: File, offset: int, view: memoryview) -> None:
        def action(descriptor: Descriptor) -> None:
            done = 0
            if not self._cached(descriptor, offset, view):
                if self._pays():
                    done = self._read_direct(file, offset, view)
                descriptor.hint(offset + done, view.nbytes - done)
            file.fill(descriptor, offset + done, view[done:])

        file.visit(view.nbytes, action)

    def _pays(self) -> bool:
        slow = self._bytes > _TRIAL_BYTES and self._bytes < self._seconds * _FAST_BYTES_PER_S
        return self._possible and not (slow and self._cacheable)

    def _cached(self, descriptor: Descriptor, offset: int, view: memoryview) -> bool:
        if not self._possible:
            return False
        # Asking about a page fetches it, so a fixed spot would look cached on the next pass.
        spot = offset + time.perf_counter_ns() * 2654435761 % view.nbytes
        try:
            return os.preadv(descriptor.number, [view[:1]], spot, os.RWF_NOWAIT) > 0
        except (NotImplementedError, OSError) as error:
            if getattr(error, "errno", errno.EOPNOTSUPP) == errno.EOPNOTSUPP:
                self._possible = False
            return False

    def _read_direct(self, file: File, offset: int, view: memoryview) -> int:
        """Read from the start of the range, and return how far that got; an ordinary read does the rest."""
        began, done, size = time.perf_counter(), 0, view.nbytes
        try:
            descriptor = Descriptor(file.location, os.O_DIRECT)
            if offset % PAGE == 0 and np.frombuffer(view, np.uint8).ctypes.data % PAGE == 0:
                done = descriptor.read(offset, view[: size - size % PAGE])
            if done < size:
                bounce, target = aligned(_BOUNCE_BYTES), np.frombuffer(view, np.uint8)
                while done < size:
                    skip = (offset + done) % PAGE
                    wanted = min(-(-(skip + size - done) // PAGE) * PAGE, _BOUNCE_BYTES)
                    count = min(
                        descriptor.read(offset + done - skip, bounce.data[:wanted]) - skip, size - done
                    )
                    if count <= 0:
                        break
                    target[done : done + count] = bounce[skip : skip + count]
                    done += count
            file.verify(descriptor)
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise
            self._possible = False
            return 0
        self._bytes += done
        self._seconds += time.perf_counter() - began
        return done
