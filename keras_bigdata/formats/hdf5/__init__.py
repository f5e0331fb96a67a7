"""HDF5 files, which netCDF4 and MATLAB v7.3 files also are."""

from keras_bigdata.formats.container import Candidate, Container, Format
from keras_bigdata.formats.hdf5 import datasets, live

MAGIC = b"\x89HDF\r\n\x1a\n"


class Hdf5Format(Format):
    name = "hdf5"
    suffixes = (".h5", ".hdf5", ".nc", ".mat")
    keys_may_be_samples = True

    def claims(self, file: Candidate) -> bool:
        """Whether there is a superblock, at the start or after a user block of 512, 1024... bytes."""
        offset = 0
        while offset + len(MAGIC) < file.source.size:
            head = file.source.read(offset, len(MAGIC) + 1)
            if head[:-1] == MAGIC and head[-1] <= 4:
                return True
            offset = max(512, 2 * offset)
        return False

    def open(self, file: Candidate) -> Container:
        owner = live.writer(file.source.location)
        return live.LiveListing(file.source, owner) if owner else datasets.Listing(file.source)
