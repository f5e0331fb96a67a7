"""Small data sets in which a row's first value is its number."""

import h5py
import numpy as np


def table(rows, width=4):
    return (np.arange(rows)[:, None] + np.arange(width) / width).astype("float32")


def write_shards(folder, sizes, width=4):
    """Uneven .npy files in x/ and y/, where y is ten times the row's number."""
    x, edges = table(sum(sizes), width), np.cumsum([0, *sizes])
    for name, values in {"x": x, "y": np.arange(len(x)) * 10}.items():
        (folder / name).mkdir(parents=True)
        for number in range(len(sizes)):
            np.save(folder / name / f"part_{number}.npy", values[edges[number] : edges[number + 1]])
    return folder / "x", folder / "y"


def write_gzip(path, rows, width, chunk):
    with h5py.File(path, "w") as file:
        file.create_dataset("x", data=table(rows, width), chunks=(chunk, width), compression="gzip")
        file["y"] = np.arange(rows) * 10
    return path


def ids(batches):
    """The row numbers of each batch, once each row has been checked against its label."""
    found = []
    for x, y in batches:
        rows = x[:, 0].astype(int)
        assert np.array_equal(x, (rows[:, None] + np.arange(x.shape[1]) / x.shape[1]).astype("float32"))
        assert np.array_equal(y, rows * 10)
        found.append(rows.tolist())
    return found


def flat(batches):
    return [row for batch in ids(batches) for row in batch]
