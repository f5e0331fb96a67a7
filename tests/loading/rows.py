"""Data whose x is the row's own number, so that a batch says which rows it holds."""

import numpy as np

import keras_bigdata as kbd


def numbered(labels, **options):
    return kbd.Loader(np.arange(len(labels)), labels, **options)


def save_parts(folder, sizes, names=None):
    """One .npy file for each size, numbered on from file to file."""
    paths, first = [], 0
    for number, size in enumerate(sizes):
        path = folder / (f"part_{number}.npy" if names is None else names[number])
        path.parent.mkdir(parents=True, exist_ok=True)
        np.save(path, np.arange(first, first + size))
        paths.append(str(path))
        first += size
    return paths


def served(loader, item=0):
    """One epoch of x, or of another item of the batches."""
    return np.concatenate([batch[item] for batch in loader])


def row_set(loader):
    return set(served(loader).tolist())
