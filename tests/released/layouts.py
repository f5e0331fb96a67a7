"""The same numbered rows in every kind of file. Each value of a sample is its row number.

The fixtures rest on these sizes. Add layouts, but change none.
"""

import pickle
import shutil
from functools import cache
from itertools import pairwise
from typing import Any, NamedTuple

import h5py
import numpy as np

import keras_bigdata as kbd

EDGES = [0, 90, 290, 301, 470, 603]
ROWS = EDGES[-1]
#: Rows of this many float32 fill several of the blocks that Fortran and deflated files are read in.
WIDE = 1024


class Layout(NamedTuple):
    x: Any
    y: Any
    #: A `memory` that holds only part of the data.
    small: int = 12_000
    ids: np.ndarray = np.arange(ROWS)
    sample_weight: Any = None
    pad_to: Any = None

    def loader(self, **options):
        return kbd.Loader(self.x, self.y, self.sample_weight, **{"pad_to": self.pad_to, **options})


def labels_of(ids):
    """Four classes of uneven size, in no simple order."""
    return np.array([0, 1, 0, 2, 0, 1, 3, 0, 1, 0, 2], np.int64)[(ids * ids + ids // 7) % 11]


def ids_of(x):
    """The row number of each sample in a batch."""
    x = next(iter(x.values())) if isinstance(x, dict) else x[0] if isinstance(x, tuple) else x
    return x.reshape(len(x), -1)[:, 0].astype(np.int64)


def samples(width=8, start=0, stop=ROWS):
    return np.arange(start, stop, dtype="<f4")[:, None].repeat(width, 1)


Y = labels_of(np.arange(ROWS))


def _parts(folder, suffix, width=8, edges=EDGES):
    for number, (start, stop) in enumerate(pairwise(edges)):
        yield folder / f"part_{number}{suffix}", samples(width, start, stop), Y[start:stop]


def _keyed(folder, small=12_000, **options):
    return Layout(kbd.open_array(folder, "x", **options), kbd.open_array(folder, "y"), small)


def _npy_shards(folder):
    for side in "xy":
        (folder / side).mkdir()
    for path, x, y in _parts(folder, ".npy"):
        np.save(folder / "x" / path.name, x)
        np.save(folder / "y" / path.name, y)
    return Layout(folder / "x", folder / "y")


def _label_shards(folder):
    np.save(folder / "x.npy", samples())
    return _npy_shards(folder)._replace(x=folder / "x.npy")


def _raw(folder, **options):
    (folder / "x.dat").write_bytes(bytes(5) + samples().astype(">f4").tobytes())
    return Layout(kbd.open_array(folder / "x.dat", dtype=">f4", shape=(-1, 8), offset=5, **options), Y)


def _memmap(folder, stored, view, small=12_000):
    np.save(folder / "x.npy", stored)
    return Layout(view(np.load(folder / "x.npy", mmap_mode="r")), Y, small)


def _fortran(folder, width, small):
    np.save(folder / "x.npy", np.asfortranarray(samples(width)))
    return Layout(folder / "x.npy", Y, small)


def _npz(folder, save, width, small, order="C"):
    for path, x, y in _parts(folder, ".npz", width):
        save(path, x=np.asarray(x, order=order), y=y)
    return _keyed(folder, small)


def _npy_dicts(folder):
    for path, x, y in _parts(folder, ".npy"):
        np.save(path, {"x": x, "y": y})
    return _keyed(folder)


def _pickles(folder, protocol, width, small):
    for path, x, y in _parts(folder, ".pkl", width):
        path.write_bytes(pickle.dumps({"x": x, "y": y}, protocol))
    return _keyed(folder, small)


def _hdf5(folder, width=8, small=12_000, turned=False, label_chunks=None, **storage):
    for path, x, y in _parts(folder, ".h5", width):
        with h5py.File(path, "w") as file:
            file.create_dataset("x", data=x.T if turned else x, **storage)
            file.create_dataset("y", data=y, chunks=label_chunks, compression=label_chunks and "gzip")
    return _keyed(folder, small, sample_axis=-1 if turned else 0)


def _hdf5_pair(folder, chunks, other_chunks):
    with h5py.File(folder / "pair.h5", "w") as file:
        file.create_dataset("a", data=samples(8), chunks=(chunks, 8), compression="gzip")
        file.create_dataset("b", data=samples(6), chunks=(other_chunks, 6), compression="gzip")
    return Layout(tuple(kbd.open_array(folder / "pair.h5", key) for key in "ba"), Y, 30_000)


def _hdf5_virtual(folder):
    _hdf5(folder, chunks=(5, 8), compression="gzip")
    whole = h5py.VirtualLayout((ROWS, 8), "<f4")
    for number, (start, stop) in enumerate(pairwise(EDGES)):
        whole[start:stop] = h5py.VirtualSource(f"part_{number}.h5", "x", (stop - start, 8))
    with h5py.File(folder / "whole.h5", "w") as file:
        file.create_virtual_dataset("x", whole)
    return Layout(folder / "whole.h5", Y)


def _hdf5_vlen(folder):
    with h5py.File(folder / "x.h5", "w") as file:
        rows = file.create_dataset("x", (150,), h5py.vlen_dtype(np.dtype("<f4")))
        for row in range(150):
            rows[row] = np.full(2 + row % 5, row, "<f4")
    return Layout(folder / "x.h5", Y[:150], 3_000, np.arange(150), pad_to="longest")


def _stacked_files(folder, pad_to=None):
    for row in range(150):
        np.save(folder / f"{row}.npy", np.full((4 if pad_to is None else 2 + row % 5, 2), row, "<f4"))
    return Layout(kbd.open_array(folder, stack=True), Y[:150], 3_000, np.arange(150), pad_to=pad_to)


def _stacked_keys(folder):
    with h5py.File(folder / "x.h5", "w") as file:
        for row, sample in enumerate(samples(stop=150)):
            file[f"clips/{row}"] = sample
    return Layout(kbd.open_array(folder / "x.h5", "clips/*", stack=True), Y[:150], 3_000, np.arange(150))


def _windows(series, length, stride):
    """A window's id is its first row, and its target is that row's label."""
    x, y = kbd.windows(series.x, length, stride=stride, horizon=2, targets=np.roll(Y, length + 1))
    ids = np.concatenate([np.arange(start, stop - length - 1, stride) for start, stop in pairwise(EDGES)])
    return Layout(x, y, series.small, ids)


def _table(folder):
    (folder / "table.csv").write_text("x,y\n" + "".join(f"{row},{y}\n" for row, y in enumerate(Y)))
    return _keyed(folder / "table.csv", 4_000)


class Sliced:
    """An array that can only be sliced, as zarr's."""

    def __init__(self, chunks):
        self.values, self.chunks = samples(), chunks
        self.shape, self.dtype = self.values.shape, self.values.dtype

    def __len__(self):
        return ROWS

    def __getitem__(self, index):
        return self.values[index]


_GZIP = {"chunks": (5, 8), "compression": "gzip"}
LAYOUTS = {
    "npy shards": _npy_shards,
    "one npy, labels in shards": _label_shards,
    "raw": _raw,
    "raw, cast": lambda folder: _raw(folder, astype="float64"),
    "memmap": lambda folder: _memmap(folder, samples(), lambda x: x),
    "memmap, turned view": lambda folder: _memmap(
        folder, samples(WIDE).T.copy(), lambda x: x.T[:, ::2], 1_000_000
    ),
    "fortran": lambda folder: _fortran(folder, 8, 12_000),
    "fortran, wide": lambda folder: _fortran(folder, WIDE, 2_400_000),
    "npz, stored": lambda folder: _npz(folder, np.savez, 8, 12_000),
    "npz, deflated": lambda folder: _npz(folder, np.savez_compressed, WIDE, 2_400_000),
    "npz, deflated fortran": lambda folder: _npz(folder, np.savez_compressed, 8, 20_000, "F"),
    "dicts in npy": _npy_dicts,
    "pickle 2": lambda folder: _pickles(folder, 2, WIDE // 2, 1_200_000),
    "pickle 5": lambda folder: _pickles(folder, 5, 8, 12_000),
    "hdf5, contiguous": _hdf5,
    "hdf5, chunks of whole rows": lambda folder: _hdf5(folder, chunks=(5, 8)),
    "hdf5, narrow chunks": lambda folder: _hdf5(folder, chunks=(10, 4)),
    "hdf5, wide chunks": lambda folder: _hdf5(folder, WIDE, 600_000, chunks=(10, WIDE // 2)),
    "hdf5, gzip": lambda folder: _hdf5(folder, **_GZIP),
    "hdf5, gzip of single rows": lambda folder: _hdf5(folder, chunks=(1, 8), compression="gzip"),
    "hdf5, gzip labels": lambda folder: _hdf5(folder, label_chunks=(7,)),
    "hdf5, lzf": lambda folder: _hdf5(folder, chunks=(11, 8), compression="lzf"),
    "hdf5, samples last": lambda folder: _hdf5(folder, turned=True, chunks=(8, 6), compression="gzip"),
    "hdf5, chunks that line up": lambda folder: _hdf5_pair(folder, 4, 6),
    "hdf5, chunks that do not line up": lambda folder: _hdf5_pair(folder, 9, 11),
    "hdf5, virtual": _hdf5_virtual,
    "hdf5, uneven rows": _hdf5_vlen,
    "stacked files": _stacked_files,
    "stacked files, uneven": lambda folder: _stacked_files(folder, "longest"),
    "stacked keys": _stacked_keys,
    "windows of npy": lambda folder: _windows(_npy_shards(folder), 6, 1),
    "windows of gzip": lambda folder: _windows(_hdf5(folder, **_GZIP), 6, 2),
    "windows of gzip, apart": lambda folder: _windows(_hdf5(folder, **_GZIP), 2, 4),
    "table": _table,
    "in memory": lambda _: Layout(samples(), Y),
    "in memory, dict and weights": lambda _: Layout(
        {"b": samples(3), "a": samples(5)}, Y, sample_weight=np.ones(ROWS, "<f4")
    ),
    "array-like": lambda _: Layout(Sliced(None), Y),
    "array-like in chunks": lambda _: Layout(Sliced((7, 8)), Y),
}


def _many_rows(folder):
    with open(folder / "x.dat", "wb") as file:
        file.truncate(40_000_003)
    return Layout(kbd.open_array(folder / "x.dat", dtype="uint8", shape=(-1,)), None, 100_000)


def _much_deflated(folder, shape, small):
    np.savez_compressed(folder / "0.npz", np.zeros(shape, np.uint8))
    for number in range(1, 80):
        shutil.copy(folder / "0.npz", folder / f"{number}.npz")
    return Layout(folder, None, small)


#: Sizes at which blocks are cut by other rules. They hold zeros, so only their order is of interest.
LARGE_LAYOUTS = {
    "forty million rows": _many_rows,
    "600 MB deflated": lambda folder: _much_deflated(folder, (2000, 4096), 80_000_000),
    "600 MB deflated, large rows": lambda folder: _much_deflated(folder, (30, 1 << 18), 80_000_000),
}


@cache
def layout(name, root):
    """The layout of that name, written under `root` on first use."""
    folder = root / name
    folder.mkdir()
    return (LAYOUTS | LARGE_LAYOUTS)[name](folder)
