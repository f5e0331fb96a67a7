"""Our h5py handles, and the links between HDF5 files.

h5py reads through `ByteSource.stream()`, never by name. So it takes no file lock and no descriptor, its reads are
retried like any other, and HDF5 cannot confuse our handle with one that the user holds on the same file.
The price is that HDF5 cannot open a second file from the first, so we follow external links ourselves.
"""

import atexit
import functools
import os
import posixpath
import threading
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from typing import Any

from keras_bigdata.base.errors import DataError
from keras_bigdata.formats.hdf5.filters import load_plugins
from keras_bigdata.formats.hdf5.metadata import MetadataStream, stream_of
from keras_bigdata.storage.locations import folder_of, inside, is_file, open_source
from keras_bigdata.storage.remote.redaction import is_url
from keras_bigdata.storage.source import ByteSource

MAX_HANDLES = 64
_MAX_DATASETS = 8
_MAX_LINKS = 16
_MAX_TRIALS = 24

# h5py serves one thread at a time anyway. Holding this across a fork keeps HDF5's state whole in the child.
_lock = threading.RLock()
_handles: "OrderedDict[int, Handle]" = OrderedDict()
_exiting = threading.Event()


class BrokenLink(DataError):
    """A link leads nowhere, though the file that holds it is sound."""


class Handle:
    """One file open in h5py. Use it only inside `opened`."""

    def __init__(self, file: ByteSource) -> None:
        import h5py

        self.file = file
        # The reader caches whole blocks within its budget, so HDF5's chunk cache would only add memory.
        self.root = h5py.File(stream_of(file), "r", rdcc_nbytes=0)
        self._datasets: dict[str, Any] = {}

    def dataset(self, name: str) -> Any:
        """The dataset at `name`, a path of hard links."""
        import h5py

        if name not in self._datasets:
            if len(self._datasets) >= _MAX_DATASETS:
                del self._datasets[next(iter(self._datasets))]
            self._datasets[name] = h5py.Dataset(h5py.h5d.open(self.root.id, encoded(name)), readonly=True)
        return self._datasets[name]

    def close(self) -> None:
        self._datasets.clear()
        with suppress(Exception):
            self.root.close()


@contextmanager
def opened(file: ByteSource, what: str = "") -> Iterator[Handle]:
    """A handle on `file`. Whatever h5py raises in the block becomes a DataError about `what`."""
    with turn():
        # Out of the pool while in use, so that opening other files in the block cannot close it.
        handle = _handles.pop(id(file), None)
        try:
            handle = handle or Handle(file)
            yield handle
        except Exception as error:
            if handle is not None:
                handle.close()
                handle = None
            if isinstance(error, DataError):
                raise
            raise explained(error, file, what) from error
        finally:
            if handle is not None:
                if nested := _handles.pop(id(file), None):
                    nested.close()
                _handles[id(file)] = handle
            _trim(0 if _exiting.is_set() else MAX_HANDLES)


def prefetch_metadata(file: ByteSource, key: str) -> None:
    """Fetch what HDF5 will read to open `key` of a remote file, without holding up the threads on other files.

    Each trial gets as far as the bytes at hand allow. What it missed is then fetched outside the lock.
    With no key, it fetches what the listing of a small file needs.
    """
    import h5py

    for _ in range(_MAX_TRIALS if file.read_size else 0):
        stream = MetadataStream(file, wait=False)
        # Any real fault is met again, and reported, when the file is opened in earnest.
        with turn(), suppress(Exception), h5py.File(stream, "r") as root:
            for name in [key] if key else islice(root, _MAX_DATASETS):
                if not isinstance(root.get(encoded(name), getlink=True), h5py.ExternalLink):
                    node = root[encoded(name)]
                    list(node.attrs)
                    if key and isinstance(node, h5py.Dataset) and not node.is_virtual and node.chunks:
                        node.id.get_num_chunks()
        if not stream.missed:
            return
        stream.fetch(stream.missed)


def explained(error: Exception, file: ByteSource, what: str) -> DataError:
    """HDF5's complaint, with the file and the way out."""
    cause = error.__cause__ or error.__context__
    if isinstance(cause, DataError):
        return cause
    if "truncated file" in str(error):
        return DataError(
            f"{file.path} is truncated: it ends after {file.size:,} bytes, before its data does. Download "
            f"or copy it again, or wait until it is written. HDF5 says: {error}"
        )
    if "already open for write" in str(error):
        return DataError(
            f"{file.path} is marked as open for writing. Close it in the program that writes it; if that "
            "program died, clear the mark with `h5clear -s`."
        )
    return DataError(
        f"{what or file.path} cannot be read: the file is damaged or truncated. Copy or write it again. "
        f"HDF5 says: {error}"
    )


def _trim(count: int) -> None:
    while len(_handles) > count:
        _handles.popitem(last=False)[1].close()


@atexit.register
def _close_all() -> None:
    # HDF5 would otherwise close them after Python has gone, and crash calling the stream.
    _exiting.set()
    with _lock:
        _trim(0)


@functools.cache
def _guard_forks() -> None:
    """h5py also takes its lock at a fork. Later hooks run first, and readers take ours first."""
    import h5py  # noqa: F401

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


@contextmanager
def turn() -> Iterator[None]:
    """This thread's turn in HDF5."""
    _guard_forks()
    with _lock:
        # Python halts daemon threads wherever they are, and one halted inside h5py would hang the exit.
        if _exiting.is_set() and threading.current_thread().daemon:
            raise RuntimeError("Python is exiting, so HDF5 files are closed.")
        yield


def encoded(name: str) -> bytes:
    return name.encode("utf-8", "surrogateescape")


def decoded(name: bytes) -> str:
    return name.decode("utf-8", "surrogateescape")


def beside(path: str, name: str, variable: str) -> str | None:
    """The file that the HDF5 file `path` refers to as `name`, looked for where HDF5 itself would look."""
    if is_url(path):
        # A remote file can lead only to its own store, never to a file on this machine.
        steps = posixpath.normpath(posixpath.basename(name) if posixpath.isabs(name) else name).split("/")
        for _ in range(1 + steps.count("..")):
            path = folder_of(path)
        path = inside(path, "/".join(steps[steps.count("..") :]))
        return path if is_file(path) else None
    folder = os.path.dirname(path)
    prefixes = [prefix.replace("${ORIGIN}", folder) for prefix in os.getenv(variable, "").split(os.pathsep)]
    folders = [*filter(None, prefixes), folder, os.getcwd(), os.path.dirname(os.path.realpath(path))]
    if os.path.isabs(name):
        places = [name, *(os.path.join(place, os.path.basename(name)) for place in folders)]
    else:
        places = [os.path.join(place, name) for place in folders]
    return next((os.path.abspath(place) for place in places if os.path.isfile(place)), None)


def resolve(file: ByteSource, key: str, hops: int = 0) -> tuple[ByteSource, str, str]:
    """Follow the links in `key`: its file, its path of hard links, and "dataset", "group" or "" (absent)."""
    import h5py

    if hops > _MAX_LINKS:
        raise BrokenLink(f"The links to {key!r} in {file.path} go round in a circle. Pick another key.")
    parts = [part for part in key.split("/") if part not in ("", ".")]
    with opened(file, f"{key!r} in {file.path}") as handle:
        node = handle.root.id
        for depth, part in enumerate(map(encoded, parts)):
            if not isinstance(node, h5py.h5g.GroupID) or not node.links.exists(part):
                return file, key, ""
            kind = node.links.get_info(part).type
            if kind != h5py.h5l.TYPE_HARD:
                target, above, below = node.links.get_val(part), parts[:depth], parts[depth + 1 :]
                break
            node = h5py.h5o.open(node, part)
        else:
            kinds = {h5py.h5d.DatasetID: "dataset", h5py.h5g.GroupID: "group", h5py.h5f.FileID: "group"}
            return file, "/" + "/".join(parts), kinds.get(type(node), "")
    if kind == h5py.h5l.TYPE_SOFT:
        name = posixpath.join("/", *above, decoded(target))
    else:
        path, name = beside(file.location, os.fsdecode(target[0]), "HDF5_EXT_PREFIX"), decoded(target[1])
        if path is None:
            raise BrokenLink(
                f"{key!r} in {file.path} is a link to the file {os.fsdecode(target[0])}, which is missing. "
                "Put that file beside it."
            )
        file = open_source(path)
    return resolve(file, posixpath.join(name, *below), hops + 1)


class Dataset:
    """A dataset that h5py reads for us. It holds no handle, so it pickles and survives a fork."""

    def __init__(self, file: ByteSource, name: str, *, plugins: bool = False) -> None:
        self.file = file
        self.name = name
        self.plugins = plugins

    def __getitem__(self, index: Any) -> Any:
        if self.plugins:
            load_plugins()
        with opened(self.file, f"{self.name.lstrip('/')!r} in {self.file.path}") as handle:
            return handle.dataset(self.name)[index]
