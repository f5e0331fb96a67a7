"""The rows of the table."""

from dataclasses import dataclass, field

from benchmarks.reading import data as sets
from benchmarks.reading.contenders import light, to_floats

PEERS = ("hand Sequence", "Keras workers", "torch DataLoader", "tf.data", "Grain")


@dataclass(frozen=True)
class Case:
    title: str
    data: sets.Data
    cold: bool = False
    whole_pass: bool = False
    fits: bool = False
    busy: bool = False
    options: dict = field(default_factory=dict)
    peers: tuple = PEERS

    @property
    def dtype(self):
        """Of a batch's x."""
        return "float32" if self.options.get("transform") is to_floats else self.data.dtype

    @property
    def memory(self):
        size = self.data.rows * self.data.row_bytes
        return 2 * size if self.fits else min(size // 4, 10**9)


_SLABS = (*PEERS, "h5py unshuffled")
_PROCESSES = {"workers": 2, "use_multiprocessing": True, "transform": light}
CASES = {
    "video": Case("9 MB video rows", sets.VIDEO),
    "video-cold": Case("9 MB video rows, cold", sets.VIDEO, cold=True),
    "processes": Case("video through 2 processes", sets.VIDEO, options=_PROCESSES, peers=PEERS[1:3]),
    "few": Case("792 B rows, 200 files", sets.FEW),
    "fits": Case("792 B rows that fit in `memory`", sets.FEW, fits=True),
    "busy": Case("792 B rows beside a busy thread", sets.FEW, busy=True),
    "few-cold": Case("792 B rows, 200 files, cold", sets.FEW, cold=True),
    "first-pass": Case(
        "the same, the whole first pass", sets.FEW, cold=True, whole_pass=True, peers=PEERS[:2]
    ),
    "window": Case("792 B rows, cold, window shuffle", sets.FEW, cold=True, options={"shuffle": "window"}),
    "many": Case("792 B rows, 5,000 files", sets.MANY),
    "many-cold": Case("792 B rows, 5,000 files, cold", sets.MANY, cold=True),
    "npy": Case("128 KiB rows, .npy", sets.NPY),
    "pictures": Case("224 px images", sets.PICTURES),
    "floats": Case("224 px images, scaled by a `transform`", sets.PICTURES, options={"transform": to_floats}),
    "stored": Case("128 KiB rows, stored .npz", sets.STORED),
    "dict": Case("128 KiB rows, pickled dict", sets.DICT),
    "deflated": Case("128 KiB rows, deflated .npz", sets.DEFLATED),
    "hdf5": Case("HDF5 contiguous", sets.CONTIGUOUS),
    "gzip-1": Case("HDF5 gzip, a row a chunk", sets.ROW_CHUNKS),
    "gzip-64": Case("HDF5 gzip, 64 rows a chunk", sets.BLOCK_CHUNKS, peers=_SLABS),
    "gzip-auto": Case("HDF5 gzip, `chunks=True`", sets.AUTO_CHUNKS, peers=_SLABS),
}
