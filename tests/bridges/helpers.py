import numpy as np

import keras_bigdata as kbd


def jitter(x, y, *, rng):
    return x + rng.random(x.shape, "float32") / 2, y


def numbered(folder, rows=23, **options):
    """A loader over files in which y, and every value of x, is the row's number."""
    if not (folder / "x.npy").exists():
        np.save(folder / "x.npy", np.arange(rows, dtype="float32").repeat(6).reshape(rows, 3, 2))
        np.save(folder / "y.npy", np.arange(rows))
    return kbd.Loader(folder / "x.npy", folder / "y.npy", **{"batch_size": 4, **options})


def listed(batches):
    return [[np.asarray(part).tolist() for part in batch] for batch in batches]
