import h5py
import numpy as np


def rows_of(count, width=256, seed=0):
    """Noise, with each row's number in its first place."""
    values = np.random.default_rng(seed).integers(0, 2**31, (count, width), "int32")
    values[:, 0] = np.arange(count)
    return values


def save_npy(folder, x, files=4):
    folder.mkdir(exist_ok=True)
    for number, part in enumerate(np.array_split(x, files)):
        np.save(folder / f"part_{number + 8}.npy", part)


def save_hdf5(folder, x, files=4, chunk=8, **options):
    for number, part in enumerate(np.array_split(x, files)):
        with h5py.File(folder / f"part_{number + 8}.h5", "w", **options) as file:
            file.create_dataset("x", data=part, chunks=(chunk, *x.shape[1:]), compression="gzip")
            file["y"] = part[:, 0]


def one_pass(loader, x):
    """The rows that a pass serves, each checked against `x` and its label."""
    order = []
    for batch, *labels in loader:
        np.testing.assert_array_equal(batch, x[batch[:, 0]])
        for each in labels:
            np.testing.assert_array_equal(each, batch[:, 0])
        order += batch[:, 0].tolist()
    return order
