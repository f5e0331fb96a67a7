"""HDF5 files, which netCDF4 and MATLAB v7.3 files also are."""

import numpy as np

from keras_bigdata.formats.container import Candidate, Container, Format
from keras_bigdata.formats.hdf5 import listing, live
from keras_bigdata.formats.hdf5.metadata import MAGIC
from keras_bigdata.storage.remote.redaction import is_url


class Hdf5Format(Format):
    name = "hdf5"
    suffixes = (".h5", ".hdf5", ".nc", ".mat")
    keys_may_be_samples = True

    def claims(self, file: Candidate) -> bool:
        """Whether there is a superblock, at the start or after a user block of 512, 1024... bytes."""
        size = len(MAGIC) + 1
        heads = [file.head[:size]]
        if not file.head.startswith(MAGIC):
            offsets = 512 << np.arange((max(file.source.size - size, 0) // 512).bit_length())
            found = np.empty((len(offsets), size), np.uint8)
            file.source.read_ranges(offsets, size, found)
            heads = list(map(bytes, found))
        return any(head[:-1] == MAGIC and head[-1] <= 4 for head in heads)

    def open(self, file: Candidate) -> Container:
        owner = None if is_url(file.source.location) else live.writer(file.source.location)
        return live.LiveListing(file.source, owner) if owner else listing.Listing(file.source)
