"""Fetching the metadata of a remote HDF5 file before HDF5 asks for it.

HDF5 reads its metadata in small pieces, one after the other, and serves one thread at a time. At 30 ms a request,
the chunk table of one large file would take a minute, and all other files would wait. Here it only gets the pieces
sooner: it still parses every one itself.
"""

import io
from typing import Any

import numpy as np

from keras_bigdata.storage.cache import BlockCache
from keras_bigdata.storage.source import ByteSource, Stream, bytes_of

MAGIC = b"\x89HDF\r\n\x1a\n"
_PAGE_BYTES = 2048
#: What HDF5 wants next often lies just behind.
_AHEAD_BYTES = 8192
#: A larger read is of values, not of metadata.
_LARGE_BYTES = 1 << 17
#: The children that a node of the chunk index has room for, unless its writer chose otherwise.
_CHILDREN = 64
_pages = BlockCache(32 << 20)


class MetadataStream(Stream):
    """A file object for h5py. With `wait=False`, a read that needs a request fails, and says in `missed` what for."""

    def __init__(self, source: ByteSource, *, wait: bool = True) -> None:
        super().__init__(source)
        self.missed: list[int] = []
        self._wait, self._user_block = wait, 0
        # x and y are mostly opened from one file, each with a source of its own.
        self._file = source.identity or source

    def readinto(self, buffer: Any) -> int:
        start = self.tell()
        view = bytes_of(buffer)[: max(self._source.size - start, 0)]
        if view.nbytes > _LARGE_BYTES and self._wait:
            return super().readinto(buffer)
        wanted = self._pages_of(start, view.nbytes)
        pages = {page: _pages.find((self._file, page)) for page in wanted}
        if any(data is None for data in pages.values()):
            pages |= self._get(self._absent(self._pages_of(start, max(view.nbytes, _AHEAD_BYTES))), pages)
        skip = start % _PAGE_BYTES
        view[:] = b"".join(pages[page] for page in wanted)[skip : skip + view.nbytes]  # type: ignore[misc]
        if view[: len(MAGIC)] == MAGIC:
            self._user_block = start
        children = (self._user_block + address for address in _children(view))
        self._get(self._absent({page for at in children for page in self._pages_of(at, view.nbytes)}), {})
        self.seek(start + view.nbytes)
        return view.nbytes

    def _pages_of(self, offset: int, size: int) -> range:
        return range(offset // _PAGE_BYTES, -(-min(offset + size, self._source.size) // _PAGE_BYTES))

    def _absent(self, pages: Any) -> set[int]:
        return {page for page in pages if _pages.find((self._file, page)) is None}

    def _get(self, pages: set[int], needed: dict[int, Any]) -> dict[int, np.ndarray]:
        pages = pages | {page for page, data in needed.items() if data is None}
        if pages and not self._wait:
            self.missed = self.missed or sorted(pages)
            raise BlockingIOError("These bytes have not been fetched yet.")
        return self.fetch(sorted(pages))

    def fetch(self, pages: list[int]) -> dict[int, np.ndarray]:
        """Read the ascending `pages`, all at once, and keep them for any stream on this file."""
        offsets = np.array(pages, np.int64) * _PAGE_BYTES
        data = np.zeros((len(pages), _PAGE_BYTES), np.uint8)
        self._source.read_ranges(offsets, np.minimum(self._source.size - offsets, _PAGE_BYTES), data)
        fetched = {page: row.copy() for page, row in zip(pages, data, strict=True)}
        for page, row in fetched.items():
            _pages.put((self._file, page), row)
        return fetched


def stream_of(source: ByteSource) -> io.IOBase:
    """What h5py should read `source` through."""
    return MetadataStream(source) if source.read_size else source.stream()


def _children(node: memoryview) -> list[int]:
    """The addresses of the nodes below, if these bytes are an inner node of a chunk index (a version 1 B-tree)."""
    header_bytes, address_bytes = 24, 8
    key_bytes, over = divmod(len(node) - header_bytes - _CHILDREN * address_bytes, _CHILDREN + 1)
    if node[:5] != b"TREE\x01" or key_bytes <= 0 or over or not node[5]:
        return []
    count = min(int.from_bytes(node[6:8], "little"), _CHILDREN)
    return np.ndarray(count, "<u8", node, header_bytes + key_bytes, (key_bytes + address_bytes,)).tolist()
