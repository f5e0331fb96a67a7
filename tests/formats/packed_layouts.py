"""Loaders over packed files. Run as a script on the release, in an empty folder, it prints packed_states.json."""

import hashlib
import json
from itertools import islice

import h5py
import numpy as np

import keras_bigdata as kbd


def write_packed():
    for number in range(2):
        with h5py.File(f"{number}.nc", "w") as file:
            values = (np.arange(800 * 50) % 997 + number).astype("int16").reshape(800, 50)
            variable = file.create_dataset("v", data=values, chunks=(8, 50), compression="gzip")
            variable.attrs.update(scale_factor=0.5, add_offset=float(number), _FillValue=np.int16(7))


def packed(**options):
    return kbd.open_array("*.nc", "v", **options)


LOADERS = {
    "chunks": lambda: kbd.Loader(packed(), np.arange(1600), memory="200kB"),
    "cast": lambda: kbd.Loader(packed(astype="float32"), memory="200kB"),
    "series": lambda: kbd.Loader(*kbd.windows(packed(), 4), memory="300kB"),
    "stack": lambda: kbd.Loader(
        kbd.open_array(["0.nc", "1.nc"] * 20, "v", stack=True), batch_size=2, shuffle="window", memory="4MB"
    ),
}


def rows_of(loader):
    rows = [loader.indices(step).tolist() for step in range(len(loader))]
    return hashlib.sha256(json.dumps(rows).encode()).hexdigest()[:16]


if __name__ == "__main__":
    write_packed()
    records = {}
    for name, make in LOADERS.items():
        loader = make()
        list(islice(loader, 3))
        records[name] = {"rows": rows_of(loader), "state": loader.state_dict()}
    print(json.dumps(records))
