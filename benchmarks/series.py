"""Shuffled windows a second: ours, keras.utils.timeseries_dataset_from_array, and numpy in RAM as the limit.

python benchmarks/series.py
"""

import os
import statistics
import tempfile
import time
from pathlib import Path

os.environ.setdefault("KERAS_BACKEND", "tensorflow")
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

import h5py
import keras
import numpy as np

import keras_bigdata as kbd

# The shape of the Jena climate data, on which Keras's own forecasting example trains.
ROWS, FEATURES, LENGTH, BATCH = 420_000, 14, 120, 256
SECONDS, ROUNDS = 1.0, 3


def rate(batches):
    """Windows a second after the first batch, for at most a pass."""
    batches = iter(batches)
    next(batches)
    count, began = 0, time.perf_counter()
    for x, _ in batches:
        count += len(x)
        if time.perf_counter() - began > SECONDS:
            break
    return count / (time.perf_counter() - began)


def gather_in_ram(series):
    view = np.lib.stride_tricks.sliding_window_view(series, (LENGTH, FEATURES))[:, 0]
    order = np.random.default_rng(0).permutation(ROWS - LENGTH)
    for start in range(0, len(order), BATCH):
        rows = order[start : start + BATCH]
        yield view[rows], series[rows + LENGTH]


def main(folder):
    series = np.random.default_rng(0).normal(size=(ROWS, FEATURES)).round(2).astype(np.float32)
    np.save(folder / "series.npy", series)
    with h5py.File(folder / "series.h5", "w") as file:
        file.create_dataset("series", data=series, chunks=(512, FEATURES), compression="gzip")

    def ours(source, **options):
        return kbd.Loader(*kbd.windows(source, LENGTH), batch_size=BATCH, **options)

    peer = keras.utils.timeseries_dataset_from_array(
        series[:-1], series[LENGTH:], LENGTH, batch_size=BATCH, shuffle=True
    )
    contenders = {
        "timeseries_dataset_from_array, in RAM": peer.as_numpy_iterator,
        "ours, an array in RAM": lambda: ours(series),
        "ours, .npy": lambda: ours(folder / "series.npy"),
        "ours, gzip HDF5": lambda: ours(folder / "series.h5"),
        "ours, gzip HDF5, memory a third of the series": lambda: ours(folder / "series.h5", memory="8MB"),
        "limit: numpy gather from RAM": lambda: gather_in_ram(series),
    }
    rounds = [[rate(make()) for make in contenders.values()] for _ in range(ROUNDS)]
    rates = [statistics.median(column) for column in zip(*rounds, strict=True)]
    print(f"{ROWS:,} rows of {FEATURES} float32, windows of {LENGTH}, batch {BATCH}, shuffled")
    for name, value in zip(contenders, rates, strict=True):
        print(f"{name:48}{value:12,.0f} windows/s {value / rates[0]:6.1f}x")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
