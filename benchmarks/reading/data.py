"""The files that the benchmarks read. Each set is built once and kept."""

import os
import shutil
from dataclasses import dataclass
from pathlib import Path

import h5py
import numpy as np

ROOT = Path(os.environ.get("BENCH_DATA", Path(__file__).parents[2] / ".bench-data"))


@dataclass(frozen=True)
class Data:
    name: str
    kind: str
    files: int
    rows_per_file: int
    shape: tuple
    dtype: str
    batch_size: int
    chunks: object = None
    #: Whether the files are links to the first, and so take no room.
    linked: bool = False

    @property
    def rows(self):
        return self.files * self.rows_per_file

    @property
    def row_bytes(self):
        return int(np.prod(self.shape)) * np.dtype(self.dtype).itemsize

    @property
    def paths(self):
        suffix = {"raw": "dat", "stored": "npz", "deflated": "npz", "hdf5": "h5"}.get(self.kind, "npy")
        return [f"{ROOT}/{self.name}/part_{number}.{suffix}" for number in range(self.files)]

    @property
    def labels(self):
        """Ten classes, sorted."""
        return (np.arange(self.rows) * 10 // self.rows).astype("int32")

    def build(self):
        done = ROOT / f"{self.name}.done"
        if done.exists():
            return self
        print(f"building {self.name} ({self.rows * self.row_bytes / 1e9:.1f} GB)", flush=True)
        (ROOT / self.name).mkdir(parents=True, exist_ok=True)
        # Sixteen levels of noise: gzip roughly halves uint8, as it does photographs.
        rows = 8 if self.kind == "raw" else self.rows_per_file
        values = np.random.default_rng(0).integers(0, 16, (rows, *self.shape), np.uint8).astype(self.dtype)
        first, *others = self.paths
        self._write(first, values)
        for path in others:
            (os.link if self.linked else shutil.copyfile)(first, path)
        os.sync()
        done.touch()
        return self

    def _write(self, path, values):
        if self.kind == "raw":
            with open(path, "wb") as file:
                for start in range(0, self.rows_per_file, len(values)):
                    file.write(values[: self.rows_per_file - start])
        elif self.kind == "hdf5":
            with h5py.File(path, "w") as file:
                file.create_dataset("x", data=values, chunks=self.chunks, compression=self.chunks and "gzip")
        elif self.kind in ("stored", "deflated"):
            (np.savez if self.kind == "stored" else np.savez_compressed)(path, x=values)
        else:
            np.save(path, {"x": values} if self.kind == "dict" else values)

    def warm(self):
        buffer = bytearray(1 << 22)
        for path in self.paths:
            with open(path, "rb", buffering=0) as file:
                while file.readinto(buffer):
                    pass

    def chill(self):
        """Drop the files from the page cache."""
        for path in self.paths:
            with open(path, "rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


CLIP, SMALL, WIDE, IMAGE = (60, 224, 224, 3), (99, 2), (512, 64), (64, 64, 3)
VIDEO = Data("video", "raw", 1, 448, CLIP, "uint8", 8)
FEW = Data("small_200", "npy", 200, 6400, SMALL, "float32", 256)
PICTURES = Data("pictures", "npy", 10, 1280, (224, 224, 3), "uint8", 64)
MANY = Data("small_5000", "npy", 5000, 256, SMALL, "float32", 256)
NPY, STORED, DICT = (Data(kind, kind, 10, 800, WIDE, "float32", 256) for kind in ("npy", "stored", "dict"))
DEFLATED = Data("deflated", "deflated", 20, 400, WIDE, "float32", 256)
CONTIGUOUS, ROW_CHUNKS, BLOCK_CHUNKS, AUTO_CHUNKS = (
    Data(f"hdf5_{name}", "hdf5", 10, 8192, IMAGE, "uint8", 64, chunks)
    for name, chunks in {"flat": None, "1": (1, *IMAGE), "64": (64, *IMAGE), "auto": True}.items()
)
